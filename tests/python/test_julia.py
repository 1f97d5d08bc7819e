"""The Julia package: its own tests, and what takes another language or a signal to see."""

import os
import re
import resource
import shutil
import signal
import subprocess

import ckptd
import ml_dtypes
import numpy as np
import pytest
from harness import PATIENCE_S, ROOT

PACKAGE = ROOT / "client" / "julia"

pytestmark = pytest.mark.skipif(not shutil.which("julia"), reason="julia is not on the PATH")


@pytest.fixture(scope="module")
def depot(tmp_path_factory):
    return tmp_path_factory.mktemp("depot")


@pytest.fixture
def julia(store, depot):
    """Starts Julia. Compiling is most of what it does here, so it compiles as little as it can."""
    children = []

    def start(*args, **variables):
        options = ["--startup-file=no", "-O0", "-g0", "--compile=min", "--threads=2"]
        child = subprocess.Popen(
            ["julia", *options, f"--project={PACKAGE}", *map(str, args)],
            env=os.environ | {"JULIA_DEPOT_PATH": f"{depot}:"} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        children.append(child)
        return child

    yield start
    for child in children:
        child.kill()
        child.wait()


def finish(child, status=0):
    out, err = child.communicate(timeout=PATIENCE_S)
    assert child.returncode == status, out + err
    return out + err


def test_the_packages_own_tests_pass(julia, store, seed):
    print(finish(julia(PACKAGE / "test" / "runtests.jl", store.path, CKPT_TEST_SEED=str(seed))))


def test_the_documented_example_resumes(julia):
    example = re.search(r"```julia\n(.*?)```", (ROOT / "docs" / "julia.md").read_text(), re.S)[1]
    assert "trained steps 1 to 10\ntrained steps 11 to 20\n" in finish(julia("-e", example))


EXCHANGE = """
using Ckptd
cube = Float32[100i + 10j + k for i in 1:2, j in 1:3, k in 1:4]
theirs = load(Run("python"))
@assert theirs["cube"] == cube && theirs["flipped"] == permutedims(cube, (3, 2, 1))
@assert theirs["plain"] == Any[nothing, big(2)^100, (1.5, "a")] && theirs["scalar"] === 0.5f0
@assert Float32(theirs["bits"][0x3fc0 + 1]) == 1.5
like = (cube=zero(cube), scalar=0.0f0, bits=Vector{Core.BFloat16}(undef, 2^16))
typed = load(Run("python"); like, skip=["flipped", "plain"])
@assert typed.cube == cube && reinterpret(UInt16, typed.bits) == 0:0xffff
ours = (; cube, part=view(cube, 2:-1:1, :, 2), tied=cube, words=["a" "b"; "c" "d"], name=:adam)
save(Run("julia"), 0, (; ours, theirs, typed))
"""


def test_every_element_keeps_its_index_and_bits_between_the_languages(julia):
    cube = np.fromfunction(lambda i, j, k: 100 * i + 10 * j + k + 111, (2, 3, 4), dtype="f4")
    bits, plain = np.arange(2**16, dtype="u2"), [None, 2**100, (1.5, "a")]
    state = {"cube": cube, "flipped": cube.T, "plain": plain, "scalar": np.float32(0.5)}
    with ckptd.Run("python") as run:
        run.save(0, state | {"bits": bits.view(ml_dtypes.bfloat16)})
    finish(julia("-e", EXCHANGE))

    back = ckptd.Run("julia").load()
    np.testing.assert_array_equal(back.ours.cube, cube, strict=True)
    np.testing.assert_array_equal(back.ours.part, cube[::-1, :, 1], strict=True)
    assert back.ours.tied is back.ours.cube and back.ours.name == "adam"
    assert back.ours.words.tolist() == [["a", "b"], ["c", "d"]]
    assert back.theirs["plain"] == plain
    for array in back.theirs["bits"], back.typed.bits:
        assert array.dtype == ml_dtypes.bfloat16 and array.tobytes() == bits.tobytes()


STALLED = """
using Ckptd
Base.exit_on_sigint(false)
run = Run("stalled")
failure(action) = try action() catch caught; nameof(typeof(caught)) end
wait(save(run, 0, [1]))
failure(() -> load(run, 7))
println("saved"); readline()
println(failure(() -> load(run; timeout=0.05)))
Threads.@spawn begin
    while isempty(run.client.callers) Libc.systemsleep(0.01) end
    Libc.systemsleep(0.3) # lets the load get into the library; the test holds either way
    GC.gc(false)
    ccall(:write, Int, (Cint, Cstring, Csize_t), 1, "collected\\n", 10)
end
println(failure(() -> load(run))); readline()
println(load(run))
"""


def test_a_stalled_daemon_blocks_neither_the_collector_nor_ctrl_c(julia, store):
    child = julia("-e", STALLED)
    assert child.stdout.readline() == "saved\n"
    os.kill(store.pid, signal.SIGSTOP)
    print(file=child.stdin, flush=True)
    assert child.stdout.readline() == "Timeout\n"
    assert child.stdout.readline() == "collected\n"
    child.send_signal(signal.SIGINT)
    assert child.stdout.readline() == "InterruptException\n"
    os.kill(store.pid, signal.SIGCONT)
    assert finish(child) == "[1]\n"


UNHEARD = """
using Ckptd
library = ENV["CKPT_LIBRARY"]
withenv("CKPT_LIBRARY" => library * ".absent") do
    try Run("full") catch failure; showerror(stdout, failure) end
end
save(Run("full"), 0, rand(UInt8, 3 << 20))
"""


def test_a_missing_library_and_a_failure_at_exit_are_reported(julia, store):
    daemon = store.start()
    ckptd.Run("earlier").save(0, {}).wait()
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (512 << 10, resource.RLIM_INFINITY))
    said = finish(julia("-e", UNHEARD), status=1)
    assert "CKPT_LIBRARY must be the path of libckpt.so" in said
    assert "ckptd: a checkpoint was not saved" in said
