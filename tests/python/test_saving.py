"""What a save promises the trainer: a snapshot, bounded waits and memory, and word of failure."""

import concurrent.futures
import contextlib
import os
import resource
import signal

import ckptd
import numpy as np
import pytest
from harness import PATIENCE_S, wait_until
from processes import python, start_python

MIB = 1 << 20


@contextlib.contextmanager
def frozen(store):
    pid = store.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_changing_the_state_right_after_save_changes_nothing_saved(store):
    run, state = ckptd.Run("r"), {"w": np.zeros(2 * MIB, np.int32), "log": []}
    run.warm(state)
    for step in range(5):
        run.save(step, state)
        state["w"] += 1
        state["log"].append(step)
    python(
        """
        for step in range(5):
            tree = ckptd.Run("r").load(step)
            assert (tree["w"] == step).all() and tree["log"] == list(range(step))
        """
    )


@pytest.fixture
def failing(store):
    """A daemon that takes a save, and then cannot write a pack of more than 512 KiB."""
    daemon = store.start()
    ckptd.Run("earlier").save(0, {}).wait()
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (MIB // 2, resource.RLIM_INFINITY))
    return store


def too_large():
    return np.random.default_rng(0).integers(0, 256, 3 * MIB, np.uint8)


def test_wait_and_the_next_save_each_report_a_background_failure(failing):
    run = ckptd.Run("r", keep_last=1)
    save = run.save(1, too_large())
    for wait in save.wait, save.done:
        with pytest.raises(ckptd.Error, match="step 1 .* not saved"):
            wait()

    run.save(2, too_large())
    with pytest.raises(ckptd.Error, match="step 2 .* not saved"):
        run.wait()

    run.save(3, too_large())
    assert run.checkpoints() == []
    with pytest.raises(ckptd.Error, match="step 3 .* not saved"):
        run.save(4, {})
    run.save(4, {}).wait()
    assert failing.json("policy", "r")["policy"] == {"keep_last": 1}

    with pytest.raises(ckptd.Error, match="step 5 .* not saved"), run:
        run.save(5, too_large())


SAVE_AND_LEAVE = """
    import atexit, multiprocessing, numpy
    def save():
        ckptd.Run("r").save(7, numpy.frombuffer(os.urandom(int(sys.argv[2])), "u1"))
    if sys.argv[1] == "main":
        atexit.register(print, "other handlers ran")
        save()
    else:
        child = multiprocessing.get_context("fork").Process(target=save)
        child.start()
        child.join()
        print("other handlers ran")
        sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("where", ["main", "child"])
def test_exit_drains_and_reports_a_background_failure(failing, where):
    out, err = python(SAVE_AND_LEAVE, where, 3 * MIB, status=1)
    assert 'step 7 of run "r" was not saved' in err and out == "other handlers ran\n"
    python(SAVE_AND_LEAVE, where, 1000)
    failing.kill()
    assert [each.step for each in ckptd.Run("r").checkpoints()] == [7]


def test_a_stuck_daemon_means_timeout_and_the_run_goes_on_afterwards(store):
    run = ckptd.Run("r")
    run.save(0, {"n": 0}).wait()
    with frozen(store):
        with pytest.raises(ckptd.Timeout):
            run.save(1, {"n": 1}, timeout=0.05)
        with pytest.raises(ckptd.Timeout):
            run.load(timeout=0.05)
    run.save(2, {"n": 2}).wait(PATIENCE_S)
    assert run.load() == {"n": 2}


def stall_a_save(run, store):
    """Freezes the daemon while it is writing, trying again if it was quicker."""
    state = np.random.default_rng(0).random(8 * MIB, np.float32)
    for step in range(100):
        state += 1
        save = run.save(step, state)
        with frozen(store):
            with contextlib.suppress(ckptd.Timeout):
                save.wait(0.05)
            if not save.done():
                yield save
                return
    pytest.fail("the daemon was never caught writing")


def test_a_wait_that_times_out_leaves_the_save_going(store):
    run = ckptd.Run("r")
    for save in stall_a_save(run, store):
        for wait in save.wait, run.wait:
            with pytest.raises(ckptd.Timeout, match="ckpt status"):
                wait(timeout=0.05)
    run.wait()
    assert save.done() and run.checkpoints()[-1].id == save.id


def test_the_queue_is_bounded_and_status_shows_phase_and_bytes(store):
    run, state = ckptd.Run("r"), np.random.default_rng(0).random(4 * MIB, np.float32)
    watching = concurrent.futures.ThreadPoolExecutor()
    seen = watching.submit(wait_until, lambda: store.json("status")["saves"], "a save shows")
    saves = []
    while not seen.done() or len(saves) < 4:
        state += 1
        saves.append(run.save(len(saves), state))
        assert sum(not save.done() for save in saves) <= 2
    entry = seen.result()[0]
    assert entry["phase"] in ("receiving", "writing", "committing")
    assert entry["total_bytes"] == state.nbytes
    run.close()


@pytest.mark.parametrize("call", ["run.save(1, {})", "run.load()", "run.checkpoints()"])
def test_ctrl_c_ends_a_call_that_waits(store, call):
    child = start_python(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run = ckptd.Run("r")
        run.save(0, {{}}).wait()
        print(flush=True)
        input()
        try:
            print(flush=True)
            {call}
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        input()
        run.save(2, {{}})
        """
    )
    child.stdout.readline()
    with frozen(store):
        print(file=child.stdin, flush=True)
        child.stdout.readline()
        wait_until(lambda: process_state(child.pid) == "S", "it waits")
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "interrupted\n"
    assert child.communicate("\n", PATIENCE_S) == ("", "")


def process_state(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


def test_a_large_state_passes_through_a_small_budget_and_nothing_grows(store):
    python(
        """
        import numpy, resource
        def peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10

        run = ckptd.Run("r", staging_bytes=64 << 20, keep_last=1)
        state = {i: numpy.full(16 << 20, i, "i4") for i in range(16)}
        before = peak_mib()
        run.save(0, state).wait()
        assert peak_mib() - before < 80, peak_mib() - before
        run.close()
        for array in state.values():
            array[...] = -1
        run.resume(state)
        assert all(array.min() == array.max() == i for i, array in state.items())
        assert peak_mib() - before < 80, peak_mib() - before

        state = {i: numpy.full(256, i) for i in range(2000)}
        def use():
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages >> 8, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
        for step in range(23):
            run.save(step, state).wait()
            if step == 2:
                settled = use()
        assert use()[0] <= settled[0] + 2 and use()[1:] == settled[1:], (use(), settled)
        """
    )
    with open(f"/proc/{store.pid}/status") as status:
        assert int(status.read().split("VmHWM:")[1].split()[0]) << 10 < 512 * MIB


def test_dev_shm_is_never_used(store):
    run = ckptd.Run("r")
    run.save(0, np.ones(MIB)).wait()
    for pid in os.getpid(), store.pid:
        with open(f"/proc/{pid}/maps") as maps:
            shared = [line for line in maps if line.split()[1] == "rw-s" and "ckpt" in line]
        assert any("/memfd:" in line for line in shared)
        assert not any("/dev/shm" in line for line in shared)


def test_forked_children_neither_disturb_the_save_nor_hold_the_run(store):
    trainer = start_python(
        """
        import numpy
        run = ckptd.Run("r")
        save = run.save(0, numpy.ones(1 << 21))
        if os.fork() == 0:
            assert run.load().sum() == 1 << 21
            ckptd.Run("child").save(0, {})
            sys.exit()
        assert os.wait()[1] == 0
        save.wait()
        run.save(1, numpy.ones(2))
        if os.fork() == 0:
            sys.stdin.read()
            print("the loader lived on")
            sys.exit()
        os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    assert trainer.wait(PATIENCE_S) == -signal.SIGKILL
    run = ckptd.Run("r")
    assert run.resume(np.zeros(2)) == 2
    run.save(2, {}).wait()
    assert trainer.communicate(timeout=PATIENCE_S)[0] == "the loader lived on\n"


def test_a_second_live_writer_is_busy_and_a_reader_is_not(store):
    second = 'assert ckptd.Run("r").load() == 1; ckptd.Run("r").save(1, 2)'
    with ckptd.Run("r") as run:
        run.save(0, 1).wait()
        _, err = python(second, status=1)
        assert "ckptd.errors.Busy" in err and str(os.getpid()) in err
    python(second)


def test_threads_share_a_run(store):
    run = ckptd.Run("r")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: run.save(step, np.full(1000, step)), range(12)))
        assert list(pool.map(lambda step: run.load(step)[0], range(12))) == list(range(12))
