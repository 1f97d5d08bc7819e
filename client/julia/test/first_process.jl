# Saves what runtests.jl resumes, and exits without waiting. It takes the seed and a mirror.

include("models.jl")

save(Run("training"), 5, train!(new_training(parse(Int, ARGS[1])), 5))
withenv("CKPT_MIRROR" => ARGS[2]) do
    run = Run("requeued"; keep_last=1, keep_best="loss")
    save(run, 1, [1]; metrics=(loss=1.0,))
    while @lock run.client.mirror.lock run.client.mirror.busy # as a loop that never yields
        Libc.systemsleep(0.01)
        GC.safepoint()
    end
    foreach(step -> save(run, step, [step]; metrics=(loss=step,)), 2:4)
end
weight = device(indexed(Float32)[:, :, 1])
save(Run("device"), 0, (; weight, tied=weight, flipped=weight', row=view(weight, 2, :)))
