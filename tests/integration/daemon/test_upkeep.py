"""Pruning, GC and compaction make way for saves, and one run's trouble is not another's."""

import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gate import Gate
from harness import PATIENCE_S, wait_until
from history import Chunks, check, save_series
from series import MIB, files, get, noise, put, steps, weights
from wire import Refused, Wire

SYS_IOPRIO_GET = 252 if platform.machine() == "x86_64" else 31
IOPRIO_WHO_PROCESS, IOPRIO_CLASS_IDLE = 1, 3

# Well within the time after which a gate opens by itself.
GATED_S = 30


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as made:
        yield made


@pytest.fixture
def two_runs(store):
    """The states of two runs that are yet to be compacted, with the daemon stopped."""
    store.start("--compaction", "off")
    states = {run: save_series(store, run, 4, seed=seed) for seed, run in enumerate("ab")}
    store.stop()
    return states


@pytest.mark.parametrize("background", [True, False])
def test_one_runs_failure_does_not_end_compaction_for_the_others(store, two_runs, background):
    manifest = files(store, "manifests")[0]
    manifest.rename(aside := store.path.parent / "aside")
    manifest.symlink_to(aside)
    if background:
        assert store.start("--idle-exit", "1s").wait(PATIENCE_S) == 0
    else:
        assert 'run "a"' in store.ckpt("compact", status=2).stderr
    assert not Chunks(store).is_whole(two_runs["b"][1])

    aside.replace(manifest)
    assert store.start("--idle-exit", "1s").wait(PATIENCE_S) == 0
    assert not Chunks(store).is_whole(two_runs["a"][1])


def test_background_compaction_yields_to_a_save_in_mid_pass_and_resumes(store, two_runs):
    packs = files(store, "packs")
    with Gate(files(store, "manifests")[4]) as first_of_b:
        daemon = store.start("--idle-exit", "1s")
        first_of_b.await_arrival()
        assert (halfway := files(store, "packs")) != packs
        with Wire(store) as saver:
            saver.begin("other", 4)
            first_of_b.open()
            overdue = saver.call("status")["uptime"] + 1
            wait_until(lambda: saver.call("status")["uptime"] > overdue, "it could have gone on")
            assert files(store, "packs") == halfway
            saver.send(b"done", last=True)
    assert daemon.wait(PATIENCE_S) == 0
    assert not Chunks(store).is_whole(two_runs["b"][1])
    check(store, "b", two_runs["b"])


def idle_threads(pid):
    """How many threads have their disk requests served last."""
    call = ctypes.CDLL(None).syscall
    tasks = map(int, os.listdir(Path("/proc", str(pid), "task")))
    return sum(
        call(SYS_IOPRIO_GET, IOPRIO_WHO_PROCESS, task) >> 13 == IOPRIO_CLASS_IDLE for task in tasks
    )


def test_gc_loses_its_idle_priority_while_a_save_waits_for_the_space(store, threads):
    daemon = store.start("--max-size", "10MB")
    put(store, "run", noise(1, 6 * MIB))
    store.ckpt("gc")
    at_rest = idle_threads(daemon.pid)
    keep = noise("kept", MIB // 8)
    put(store, "run", weights(keep=keep, drop=noise("dropped", MIB // 2)))
    put(store, "run", weights(keep=keep))
    pack = next(pack for pack in files(store, "packs") if keep[:32] in pack.read_bytes())

    with Gate(pack) as rewriting:
        store.ckpt("rm", "run@id:2")
        rewriting.await_arrival()
        assert idle_threads(daemon.pid) == at_rest + 1
        store.ckpt("rm", "run@id:1")
        saving = threads.submit(put, store, "run", data := noise(2, 6 * MIB))
        wait_until(lambda: idle_threads(daemon.pid) == 0, "GC is hurried")
    saving.result()
    assert get(store, "run") == data
    wait_until(lambda: idle_threads(daemon.pid) == at_rest, "background work is idle again")


def test_a_forced_removal_is_no_damage_to_a_reader(store):
    put(store, "run", b"data")
    with Wire(store) as reader:
        reader.call("open", run="run")
        store.ckpt("rm", "run@latest", "--force")
        with pytest.raises(Refused, match="removed while it was being read"):
            reader.call("layout")


def put_steps(store, *numbers):
    for step in numbers:
        put(store, "run", noise(step, 100_000), "--step", step)


@pytest.mark.parametrize("cause", ["prune", "save"])
def test_measuring_a_run_delays_no_commit_and_spares_what_is_protected_meanwhile(
    store, threads, cause
):
    store.start("--compaction", "off")
    put_steps(store, 1, 2, 3, 4, 5)
    store.ckpt("policy", "run", "--max-size", "150kB")
    with Gate(files(store, "manifests")[-1]) as measuring, Wire(store) as reader:
        if cause == "prune":
            pruning = threads.submit(store.ckpt, "prune", "run")
        else:
            pruning = threads.submit(put_steps, store, 6)
        measuring.await_arrival()
        put(store, "other", b"data", timeout=GATED_S)
        if cause == "prune":
            store.ckpt("tag", "run@1", "late")
            reader.call("open", run="run", which="2")
        measuring.open()
        pruning.result()
    assert steps(store, "run") == ([1, 2, 5] if cause == "prune" else [6])


def test_a_policy_that_is_lifted_while_its_run_is_measured_takes_nothing(store, threads):
    store.start("--compaction", "off")
    put_steps(store, 1, 2, 3)
    store.ckpt("policy", "run", "--max-size", "150kB")
    with Gate(files(store, "manifests")[-1]) as measuring:
        pruning = threads.submit(store.ckpt, "prune", "run")
        measuring.await_arrival()
        store.ckpt("policy", "run", "--unset", timeout=GATED_S)
    pruning.result()
    assert steps(store, "run") == [1, 2, 3]
