# Saves what runtests.jl resumes, and exits without waiting. It takes the seed and a mirror.

include("models.jl")

save(Run("training"), 5, train!(new_training(parse(Int, ARGS[1])), 5))
withenv("CKPT_MIRROR" => ARGS[2]) do
    run = Run("requeued"; keep_last=1, keep_best="loss")
    foreach(step -> save(run, step, [step]; metrics=(loss=step,)), 1:4)
end
weight = device(indexed(Float32)[:, :, 1])
save(Run("device"), 0, (; weight, tied=weight, flipped=weight', row=view(weight, 2, :)))
