# What another process saved.

const MIRROR = mktempdir()
const JULIA = `$(Base.julia_cmd()) --project=$(Base.active_project()) --threads=1`

run(`$JULIA $(@__DIR__)/first_process.jl $SEED $MIRROR`)

@testset "training continues bit for bit" begin
    template = new_training(SEED + 1)
    resumed = train!(load(Run("training"); like=template), 5)
    straight = train!(new_training(SEED), 10)
    @test typeof(resumed) == typeof(straight)
    @test resumed.losses == straight.losses
    @test resumed.model.layers[1].weight == straight.model.layers[1].weight
    leaves = resumed.optimiser.layers
    @test leaves[1].weight.state == straight.optimiser.layers[1].weight.state
    @test leaves[1].weight === leaves[2].weight.parent
    @test parent(resumed.model.layers[2].weight) === resumed.model.layers[1].weight
    @test template.model.layers[1].weight == new_training(SEED + 1).model.layers[1].weight
end

@testset "without a template structs are named tuples" begin
    leaves = load(Run("training")).optimiser.layers
    @test leaves[1].weight.rule === (eta=0.01, beta=(0.9, 0.999), epsilon=1e-8)
    @test leaves[1].weight.state[3] isa Tuple{Float32,Float32}
    @test leaves[1].weight === leaves[2].weight.parent
    @test leaves[1].σ === ()
end

@testset "an array that holds a handle is saved by value" begin
    expected = indexed(Float32)[:, :, 1]
    plain = load(Run("device"))
    @test same(plain.weight, expected) && plain.tied === plain.weight
    @test plain.flipped == expected' && plain.row == expected[2, :]

    weight = device(zeros(Float32, 2, 3))
    like = (; weight, tied=weight, flipped=weight', row=view(weight, 2, :))
    back = load(Run("device"); like)
    @test typeof(back) == typeof(like)
    @test Array(back.weight) == expected && iszero(Array(weight))
    @test back.weight === back.tied === parent(back.flipped) === parent(back.row)
end
