# Retention, listing, failures and waits.

@testset "a run keeps its last, best and tagged checkpoints" begin
    Run("kept"; keep_last=1, keep_best="loss") do run
        @test isempty(checkpoints(run))
        @test_throws Ckptd.NotFound load(run)
        for (step, loss) in enumerate([3.0, 1.0, 4.0, 5.0])
            wait(save(run, step, [step]; metrics=(; loss), tags=step == 1 ? ["first"] : String[]))
        end
        @test [checkpoint.step for checkpoint in checkpoints(run)] == [1, 2, 4]
        @test load(run, :best) == [2] && run.restored.metrics == Dict("loss" => 1.0)
        @test load(run, "first") == load(run, 1) == [1]
        Ckptd.tag(run, 4, "last")
        @test_throws Ckptd.Error Ckptd.remove(run, "last")
        Ckptd.untag(run, 4, "last")
        Ckptd.remove(run, 4)
        @test load(run) == [2]
    end
end

@testset "NaN is never loaded in silence" begin
    run = Run("diverged")
    save(run, 1, [1.0])
    save(run, 2, [NaN])
    for which in ("latest", 2)
        @test_logs (:warn, r"diverged@2 holds NaN.*\"healthy\"") load(run, which; like=[0.0])
    end
    @test (@test_logs load(run, "healthy")) == [1.0]
end

"Flips a byte of a saved array of noise, which no codec will have changed."
function damage_in_store(noise::Vector{UInt8})
    for (folder, _, names) in walkdir(joinpath(ENV["CKPT_STORE"], "packs")), name in names
        pack = joinpath(folder, name)
        found = findfirst(noise[1:32], isfile(pack) ? read(pack) : UInt8[])
        found === nothing && continue
        chmod(pack, 0o600)
        open(file -> (seek(file, first(found) - 1); write(file, ~noise[1])), pack, "r+")
    end
end

@testset "healthy goes back past damage that only reading reveals" begin
    run, noise = Run("rotten-here"), rand(Xoshiro(SEED + 1), UInt8, 1 << 16)
    save(run, 1, [1])
    wait(save(run, 2, noise))
    damage_in_store(noise)
    @test (@test_logs (:warn, r"or the one before") load(run, "healthy")) == [1]
end

@testset "bad arguments are named" begin
    @test_throws Ckptd.Invalid save(SCRATCH, -1, 1)
    @test_throws Ckptd.Invalid save(SCRATCH, 0, 1; metrics=(loss="low",))
    @test_throws Ckptd.Invalid save(SCRATCH, 0, 1; timeout=-1)
    @test_throws Ckptd.Invalid save(Run("bad"; keep_last="many"), 0, 1)
    @test_throws Ckptd.Invalid Run("a\0b")
end

@testset "each task hears its own failure" begin
    heard(name) = all(_ -> occursin(name, thrown(() -> load(Run(name))).message), 1:20)
    @test all(fetch, [Threads.@spawn heard("absent-$i") for i in 1:4])
end
