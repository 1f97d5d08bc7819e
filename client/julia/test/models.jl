# A small model, an optimiser and a device array, shaped as Flux, Optimisers and CUDA shape theirs.

using Ckptd, LinearAlgebra, Random

"Holds only a handle. Like a GPU array it is a DenseArray, and cannot be indexed."
mutable struct DeviceArray{T,N} <: DenseArray{T,N}
    handle::Int
    dims::Dims{N}
end

const DEVICE_MEMORY = Array[]

device(host::Array{T,N}) where {T,N} =
    DeviceArray{T,N}(length(push!(DEVICE_MEMORY, copy(host))), size(host))

Base.size(array::DeviceArray) = array.dims
Base.getindex(::DeviceArray, ::Int...) = error("scalar indexing is disallowed")
Base.setindex!(::DeviceArray, _, ::Int...) = error("scalar indexing is disallowed")
Base.similar(::DeviceArray, ::Type{T}, dims::Dims) where {T} = device(Array{T}(undef, dims))
Base.copyto!(host::Array, array::DeviceArray) = copyto!(host, DEVICE_MEMORY[array.handle])
Base.copyto!(array::DeviceArray, host::Array) = (copyto!(DEVICE_MEMORY[array.handle], host); array)

struct Dense{F,M,B}
    weight::M
    bias::B
    σ::F
end

struct Adam
    eta::Float64
    beta::Tuple{Float64,Float64}
    epsilon::Float64
end

mutable struct Leaf{R,S}
    rule::R
    state::S
    frozen::Bool
end

leaf(x) = Leaf(Adam(0.01, (0.9, 0.999), 1e-8), (zero(x), zero(x), (0.9f0, 0.999f0)), false)

"An autoencoder whose decoder is its encoder transposed, so that both have one Leaf."
function new_training(seed)
    rng = Xoshiro(seed)
    weight, bias = randn(rng, Float32, 3, 5), zeros(Float32, 3)
    model = (layers=(Dense(weight, bias, tanh), Dense(transpose(weight), false, identity)),)
    tied = leaf(weight)
    encoder = (weight=tied, bias=leaf(bias), σ=())
    optimiser = (layers=(encoder, (weight=(parent=tied,), bias=(), σ=())),)
    return (; model, optimiser, rng, losses=Float32[])
end

function update!(leaf::Leaf, x, gradient)
    (; eta, beta, epsilon), (m, v, decay) = leaf.rule, leaf.state
    for i in eachindex(x)
        m[i] = beta[1] * m[i] + (1 - beta[1]) * gradient[i]
        v[i] = beta[2] * v[i] + (1 - beta[2]) * gradient[i]^2
        x[i] -= eta * m[i] / (1 - decay[1]) / (sqrt(v[i] / (1 - decay[2])) + epsilon)
    end
    leaf.state = (m, v, Float32.(decay .* beta))
end

function train!(state, steps)
    (encoder, decoder), leaves = state.model.layers, state.optimiser.layers
    for _ in 1:steps
        x = randn(state.rng, Float32, 5)
        hidden = map(encoder.σ, encoder.weight * x + encoder.bias)
        miss = decoder.weight * hidden - x
        back = map((g, h) -> g * (1 - h^2), encoder.weight * miss, hidden)
        gradient = [back[i] * x[j] + hidden[i] * miss[j] for i in 1:3, j in 1:5]
        update!(leaves[2].weight.parent, encoder.weight, gradient)
        update!(leaves[1].bias, encoder.bias, back)
        push!(state.losses, sum(abs2, miss))
    end
    return state
end

"Each element says its own index."
indexed(T) = T[100i + 10j + k for i in 1:2, j in 1:3, k in 1:4]
