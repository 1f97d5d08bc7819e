# Needs ckptd and ckpt on the PATH, and libckpt. Works in a store of its own.

using Test
include("models.jl")

const SEED = parse(Int, get(ENV, "CKPT_TEST_SEED", string(rand(UInt32))))
println("CKPT_TEST_SEED=$SEED")

delete!(ENV, "CKPT_SOCKET")
delete!(ENV, "CKPT_MIRROR")
ENV["CKPT_STORE"] = get(ARGS, 1) do
    joinpath(mktempdir(), "store")
end

const SCRATCH = Run("scratch"; keep_last=1)

function reloaded(@nospecialize(state), @nospecialize(like = nothing))
    save(SCRATCH, 0, state)
    return load(SCRATCH; like)
end

function thrown(@nospecialize(action))
    try
        action()
    catch failure
        return failure
    end
end

same(@nospecialize(a), @nospecialize(b)) = typeof(a) == typeof(b) && isequal(a, b)

@enum Phase warmup decay

struct Point
    x::Float32
    tag::UInt8
end

mutable struct Cell
    const id::Int
    next::Any
    Cell(id) = new(id)
end

try
    @testset "Ckptd" verbose = true begin
        include("processes.jl")
        include("values.jl")
        include("runs.jl")
        include("mirrors.jl")
    end
finally
    close(SCRATCH)
    run(pipeline(`ckpt stop`; stdout=devnull))
end
