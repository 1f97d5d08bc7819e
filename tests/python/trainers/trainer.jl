# Obeys test_mirror_everywhere.py, which describes the commands, through the Julia package.

using .Ckptd

function new_run(store, mirror, rules...)
    ENV["CKPT_STORE"], ENV["CKPT_MIRROR"] = store, mirror
    names = [Symbol(replace(name, '-' => '_')) for name in rules[1:2:end]]
    return Run("run"; (names .=> rules[2:2:end])...)
end

const PLAIN_CALLS = (; wait, close, Ckptd.tag, Ckptd.untag, Ckptd.remove)

for line in eachline(stdin)
    command, words... = split(line, '\t')
    state = (step=0,)
    try
        if command == "open"
            global job = new_run(words...)
        elseif command == "resume"
            isempty(checkpoints(job)) || (state = load(job; like=state))
        elseif command in ("save", "save_and_die")
            step = parse(Int, words[1])
            save(job, step, (; step); metrics=(loss=step,))
            command == "save_and_die" && @ccall raise(Base.SIGKILL::Cint)::Cint
        else
            PLAIN_CALLS[Symbol(command)](job, words...)
        end
        println("ok ", state.step)
    catch failure
        failure isa Ckptd.Error || rethrow()
        println("error ", failure.message)
    end
    flush(stdout)
end
