# Saves what runtests.jl resumes, and exits without waiting. The argument is the seed.

include("models.jl")

save(Run("training"), 5, train!(new_training(parse(Int, ARGS[1])), 5))
weight = device(indexed(Float32)[:, :, 1])
save(Run("device"), 0, (; weight, tied=weight, flipped=weight', row=view(weight, 2, :)))
