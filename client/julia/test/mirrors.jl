# What the package adds to libckpt's mirror: its calls, warnings and exceptions. The scenarios that
# hold for every language are in tests/python/test_mirror_everywhere.py.

steps(run::Run) = [checkpoint.step for checkpoint in checkpoints(run)]

"Deletes the run from the store alone, as if the job had moved to a new node."
function lose_store(lost::Run)
    close(lost)
    run(pipeline(`ckpt rm --run $(lost.name) --force`; stdout=devnull))
end

"Flips bits in the tensors of the newest part on a mirror."
function damage(mirror::String)
    files = [joinpath(folder, name) for (folder, _, names) in walkdir(mirror) for name in names]
    part = argmax(mtime, filter(file -> filesize(file) > 1 << 15, files))
    bytes = read(part)
    bytes[(end ÷ 2):(end ÷ 2 + 64)] .⊻= 0xff
    chmod(part, 0o600)
    write(part, bytes)
end

@testset "a requeued job resumes from the mirror, and goes on above its ids" begin
    lose_store(Run("requeued"))
    withenv("CKPT_MIRROR" => MIRROR) do
        @test isempty(checkpoints(Run("requeued"; mirror="")))
        @test steps(Run("requeued")) == [1, 4]
        @test load(Run("requeued"); like=[0]) == [4]
    end
    Run("requeued"; mirror=MIRROR, keep_last=1, keep_best="loss", adopt=true) do run
        wait(save(run, 5, [5]; metrics=(loss=5.0,)))
        @test steps(run) == [1, 5] && checkpoints(run)[end].id == 5
        @test load(run) == [5] && load(run, "best") == load(run, 1) == load(run, "id:1") == [1]
        @test occursin("5, 1", thrown(() -> load(run, 4)).message)
    end
    Run(run -> save(run, 6, [6]), "requeued"; mirror="")
    @test load(Run("requeued"; mirror=MIRROR)) == [6]
end

@testset "a missing mirror is no fresh start, and stops no save" begin
    parent = joinpath(mktempdir(), "unmounted")
    run = Run("cut-off"; mirror=joinpath(parent, "mirror"), keep_last=1)
    @test_throws Ckptd.Unreachable checkpoints(run)
    first_save = save(run, 1, [1])
    @test_logs (:warn, r"was not copied") match_mode = :any timedwait(60; pollint=0.01) do
        save(run, 1, [1])
        !isempty(Base.CoreLogging.current_logger().logs)
    end
    @test_logs (:warn, r"only the store's") @test !isempty(checkpoints(run))
    @test_throws Ckptd.Unreachable load(run)
    @test_throws Ckptd.Unreachable wait(run)
    @test_throws Ckptd.Unreachable close(run)
    @test_throws Ckptd.Unreachable wait(first_save)
    save(run, 2, [2])
    @test_throws Ckptd.Unreachable wait(run)
    mkdir(parent)
    wait(run)
    lose_store(run)
    @test steps(run) == [2]
    refusal = thrown(() -> Run("cut-off"; mirror="https://me:secret@host"))
    @test refusal isa Ckptd.Invalid && !occursin("secret", refusal.message)
end

@testset "a reader that is not told the rule finds the best across both places" begin
    run = Run("ranked"; mirror=mktempdir(), keep_best="accuracy:max")
    wait(save(run, 1, [1]; metrics=(accuracy=0.9, loss=2.0)))
    lose_store(run)
    wait(save(run, 2, [2]; metrics=(accuracy=0.8, loss=1.0)))
    @test load(run, "best") == load(Run("ranked"; run.mirror), "best") == [1]
    close(run)
end

@testset "a folder that does not exist is not taken for new in silence" begin
    run = Run("mistyped"; mirror=joinpath(mktempdir(), "mirrer"))
    @test isempty(@test_logs (:warn, r"mirrer does not exist") checkpoints(run))

    run = Run("mistyped"; mirror=joinpath(mktempdir(), "mirror"))
    requeue(body) = withenv(body, "SLURM_RESTART_COUNT" => "1")
    @test_throws Ckptd.Unreachable requeue(() -> checkpoints(run))
    @test_logs (:warn,) checkpoints(run)
    @test isempty(requeue(() -> checkpoints(run)))
end

@testset "a damaged copy in the store gives way to the mirror's" begin
    run, noise = Run("twice"; mirror=mktempdir()), rand(Xoshiro(SEED + 2), UInt8, 1 << 16)
    wait(save(run, 1, noise))
    damage_in_store(noise)
    @test (@test_logs (:warn, r"Trying another copy") load(run)) == noise
end

@testset "healthy goes back past damage on the mirror" begin
    mirror, sound = mktempdir(), rand(Xoshiro(SEED), UInt8, 1 << 16)
    run = Run("rotten"; mirror)
    wait(save(run, 1, sound))
    wait(save(run, 2, reverse(sound)))
    lose_store(run)
    damage(mirror)
    @test_logs (:warn,) @test_throws Ckptd.Damaged load(run)
    close(run)
    @test (@test_logs (:warn, r"or the one before") load(run, "healthy")) == sound
end

@testset "tags and removals reach the mirror" begin
    Run(run -> save(run, 1, [1]), "revised"; mirror="")
    run = Run("revised"; mirror=mktempdir())
    save(run, 2, [2])
    Ckptd.tag(run, 2, "paper")
    wait(run)
    Ckptd.untag(run, 2, "paper"; mirror=false)
    @test_throws Ckptd.Busy Ckptd.remove(run, 2)
    Ckptd.untag(run, "paper", "paper")
    Ckptd.remove(run, "latest")
    lose_store(run)
    @test steps(run) == [1]
    Ckptd.tag(run, 1, "only")
    @test load(run, "only") == [1]
    Ckptd.remove(run, 1; force=true)
    @test isempty(checkpoints(run))
end
