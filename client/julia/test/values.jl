# What comes back, what is refused, and what does not fit.

function survive(values::Vector{Any}, like)
    back = reloaded(values, like)
    @test length(back) == length(values)
    for index in eachindex(values)
        @test same(back[index], values[index])
    end
end

@testset "scalars and containers keep their types" begin
    values = Any[
        nothing, missing, true, :name, 'λ', "a\0b", "\xff", "", big(3), -big(2)^200, 0.1f0,
        Float16(0.1), -0.0, NaN32, -Inf, BigFloat("0.1"; precision=300), 1.5f0im, 2.5im, 1 + 2im,
        3 // 4, (), (;), (1, (a=2.0,)), Set([:a, :b]), ["a", "b"], [1.5, missing],
        ["a" "b" "c"; "d" "e" "f"], Dict{Any,Any}(0 => 1, "0" => 2, (1, :a) => 3, :b => 4),
    ]
    for T in Base.BitInteger_types
        push!(values, typemin(T), typemax(T))
    end
    survive(values, nothing)
    survive(values, deepcopy(values))
end

@testset "arrays of bits keep their elements" begin
    values = Any[
        indexed(Float16), indexed(Int128), indexed(ComplexF32), [true, false], ['a', 'λ'],
        fill(1.0), zeros(0, 3), [(1, 2.0f0)], [1 + 2im], [(a=0x01, b=(2.0, 'c'))],
    ]
    survive(values, nothing)
    survive(values, Any[similar(array) for array in values])
    @test reloaded([Point(1, 2)]) == [(x=1.0f0, tag=0x02)]
    survive(Any[[Point(1, 2)], [decay], decay], Any[[Point(0, 0)], [warmup], warmup])
end

@testset "any array comes back as the caller's kind" begin
    kinds(a, n) = Any[
        view(a, 2:-1:1, 2, 1:2:3), view(a, [2, 1], 1, 1), (a[:, :, 1] * im)',
        PermutedDimsArray(copy(a), (3, 1, 2)), reinterpret(UInt32, a[:, 1, 1]), a .> 200,
        Diagonal(a[:, 1, 1]), Symmetric(a[:, 1:2, 1]), n:(n + 3), 0.1n:0.1:1,
    ]
    values = kinds(indexed(Float32), 1)
    survive(values, kinds(zeros(Float32, 2, 3, 4), 2))
    for (back, value) in zip(load(SCRATCH), values)
        @test same(back, Array(value))
    end
end

@testset "structs keep undefined fields, and closures their captures" begin
    scaler(factor) = x -> factor * x
    back = reloaded((Cell(1), scaler(3), Float32), (Cell(0), scaler(0), Float32))
    @test back[1].id == 1 && !isdefined(back[1], :next)
    @test back[2](2) == 6 && back[3] === Float32
end

@testset "logs and empty containers take what is stored" begin
    state = Any[["a", "b"], [1.0, 2.0], Dict(:a => 1), Set([decay]), 5, [Ref(1), Ref(2)]]
    like = Any[["x"], Float64[], Dict{Symbol,Int}(), Set([warmup]), nothing, [Ref(0)]]
    back = reloaded(state, like)
    @test all(i -> same(back[i], state[i]), 1:5)
    @test getindex.(back[6]) == [1, 2]
    @test isempty(load(SCRATCH; like, skip="2.a")[3])
end

@testset "ties are kept, and never hide a difference" begin
    w, log = [1.0], ["a"]
    for like in (nothing, ([0.0], [0.0], [""], [""]))
        back = reloaded((w, w, log, log), like)
        @test back[1] === back[2] && back[3] === back[4]
    end
    @test thrown(() -> reloaded(([1.0], [2.0]), (w, w))).changed == ["1"]
    @test thrown(() -> reloaded((["a"], ["b"]), (log, log))).changed == ["1"]
end

@testset "what cannot be saved is refused by its key" begin
    loop = Cell(1)
    loop.next = loop
    for (value, key) in Any[
        (stdout, "a.1"), (C_NULL, "a.1"), ([C_NULL], "a.1"), (current_task(), "a.1"),
        (loop, "a.1.next"), (IdDict([1] => 2), "a.1"), (Vector{Any}(undef, 1), "a.1"),
        (Dict(:b => 1, "b" => 2), "a.1.b"),
    ]
        state = Dict(:a => Any[1, value])
        failure = thrown(() -> save(SCRATCH, 0, state))
        @test failure isa Ckptd.Unsupported && occursin("skip=\"$key\"", failure.message)
        save(SCRATCH, 0, state; skip=key)
        @test load(SCRATCH; like=state, skip=key)[:a][1] == 1
    end
end

@testset "a mismatch lists every difference and touches nothing" begin
    state = (fine=[1.0], shape=ones(2, 3), type=[1.0f0], old=1, kind="a", rate=0.5, deep=(1, 2))
    like = (fine=[0.0], shape=ones(3, 2), type=[1.0], new=1, kind=(1,), rate=0, deep=(1,))
    failure = thrown(() -> reloaded(state, like))
    @test failure.missing == ["new"] && failure.unused == ["deep.1", "old"]
    @test failure.changed == ["shape", "type", "kind", "rate"]
    @test occursin("float64[2, 3] in the checkpoint, float64[3, 2] here", failure.message)
    @test like.fine == [0.0]
    @test thrown(() -> reloaded((x=nothing, tag=1), Point(0, 0))).changed == ["x"]
end
