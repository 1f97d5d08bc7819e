"""Many trainers save under keep-last 3 while prune, gc and restores loop. Nothing may fail, and
the store's size and the daemon's memory and descriptors should stay flat."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import ckptd
import numpy as np
from measure import MIB, check, disk_bytes, sampling

TRAINERS, KEEP = 8, 3


def make_state(trainer, step):
    """4 MiB, of which a quarter never changes."""
    state = {"step": step}
    for index in range(4):
        rng = np.random.default_rng([trainer, index, step if index else 0])
        state[f"weight{index}"] = rng.random(1 << 18, dtype=np.float32)
    return state


def train(trainer, steps):
    with ckptd.Run(f"trainer-{trainer}", keep_last=KEEP) as run:
        for step in steps:
            run.save(step, make_state(trainer, step))
        run.wait()


def restore(trainer):
    with ckptd.Run(f"trainer-{trainer}") as run:
        loaded = run.load()
    for key, value in make_state(trainer, loaded["step"]).items():
        check(np.array_equal(loaded[key], value), f"trainer {trainer} got another {key}")


def repeat(chore, trainers):
    """Gives how often the chore was done before the trainers ended."""
    for count in itertools.count(1):
        chore(count)
        if all(trainer.done() for trainer in trainers):
            return count


def soak(bench):
    daemon, saves = bench.daemon, 12 if bench.quick else 200
    chores = {
        "prune": lambda _: daemon.ckpt("prune"),
        "gc": lambda _: daemon.ckpt("gc"),
        "restore": lambda count: restore(count % TRAINERS),
    }
    gauges = {
        "MiB on disk": lambda: disk_bytes(daemon.path) / MIB,
        "MiB of memory": daemon.memory_mib,
        "descriptors": daemon.process.num_fds,
    }
    with (
        ProcessPoolExecutor(TRAINERS, multiprocessing.get_context("fork")) as processes,
        ThreadPoolExecutor(len(chores)) as threads,
    ):
        list(processes.map(train, range(TRAINERS), [range(KEEP)] * TRAINERS))
        trainers = [processes.submit(train, n, range(KEEP, saves)) for n in range(TRAINERS)]
        with sampling(lambda: [gauge() for gauge in gauges.values()], 0.1) as readings:
            loops = {name: threads.submit(repeat, c, trainers) for name, c in chores.items()}
            for trainer in trainers:
                trainer.result()
    done = {"save": [TRAINERS * saves]} | {name: [loop.result()] for name, loop in loops.items()}

    for trainer in range(TRAINERS):
        steps = [info["step"] for info in daemon.json("ls", f"trainer-{trainer}")]
        check(steps == list(range(saves - KEEP, saves)), f"trainer {trainer} has steps {steps}")
        restore(trainer)
    daemon.ckpt("verify")

    bench.table("Done without a failure", "times", done)
    third = max(len(readings) // 3, 1)
    for name, values in zip(gauges, zip(*readings, strict=True), strict=True):
        rows = {"first third": values[:third], "last third": values[-third:]}
        first, last = bench.table("Over the run", name, rows).values()
        bench.target(f"{name}, last third over first", last / first, at_most=1.25)
