"""A crowded store beside one of a tenth its size. Both have 100 runs; one run has 100 checkpoints
in either, so that listing it gives the same answer. What reads the whole store starts with its
files cached, since a kernel that drops idle pages would otherwise leave only the larger cold."""

import contextlib
import os
import threading
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import ckptd
import numpy as np
from measure import CORES, Daemon, cache, check, timed
from wire import Wire

RUNS = 100
LISTED_CHECKPOINTS = 100
TENSORS = 20  # each is a chunk of its own
CONNECTIONS = 256


def state_of(run, step):
    rows = np.random.default_rng([run, step]).random((TENSORS, 16), dtype=np.float32)
    return {f"layer.{index}": row for index, row in enumerate(rows)}


def fill_run(path, run, count):
    os.environ["CKPT_STORE"] = str(path)
    with ckptd.Run(f"run-{run}") as opened:
        for step in range(count):
            opened.save(step, state_of(run, step), metrics={"loss": 1 / (step + 1)})


class Crowd:
    """One store, and what is timed on it."""

    def __init__(self, path, checkpoints):
        self.daemon, self.checkpoints = Daemon(path), checkpoints
        self.name = f"{checkpoints:,} checkpoints"
        self.saved = 0
        self.daemon.stop()

        # Filling is not timed, so it does without its syncs.
        self.daemon.start(env=os.environ | {"LD_PRELOAD": "libeatmydata.so"})
        listed = min(LISTED_CHECKPOINTS, checkpoints // RUNS)
        each, extra = divmod(checkpoints - listed, RUNS - 1)
        self.counts = [listed] + [each + (run < extra) for run in range(RUNS - 1)]
        with ProcessPoolExecutor(CORES + 1) as pool:
            list(pool.map(fill_run, [path] * RUNS, range(RUNS), self.counts))
        self.settle()
        os.sync()
        self.start()

    def settle(self):
        """Does what the daemon would do in the background during some later timing."""
        self.daemon.ckpt("compact")
        self.daemon.stop()

    def start(self):
        self.daemon.start()
        self.daemon.ckpt("status")

    def restart(self):
        self.daemon.stop()
        return timed(self.start)[0]

    def restart_after_kill(self):
        self.daemon.kill()
        return timed(self.start)[0]

    def save(self):
        os.environ["CKPT_STORE"] = str(self.daemon.path)
        with ckptd.Run("run-1") as run:
            self.saved += 1
            step = self.counts[1] + self.saved
            return timed(lambda: run.save(step, state_of(1, step)).wait())[0]

    def list_runs(self):
        self.save()
        seconds, runs = timed(self.daemon.json, "ls")
        total = sum(run["checkpoints"] for run in runs)
        check(total == self.checkpoints + self.saved, f"ls counts {total} checkpoints")
        return seconds

    def list_checkpoints(self):
        return timed(self.daemon.json, "ls", "run-0")[0]

    def crowd_in(self):
        """Every connection is open at once, and saves and lists."""
        barrier = threading.Barrier(CONNECTIONS)

        def visit(number):
            with Wire(self.daemon) as wire:
                barrier.wait()
                wire.save(f"visitor-{number}", os.urandom(4096))
                wire.call("status")
                barrier.wait()

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return timed(lambda: list(pool.map(visit, range(CONNECTIONS))))[0]

    def verify(self):
        cache(self.daemon.path)
        seconds, result = timed(self.daemon.json, "verify")
        check(result["chunks"] >= self.checkpoints * TENSORS, "verify left chunks out")
        return seconds

    def rebuild(self):
        before = self.daemon.json("ls")
        self.daemon.stop()
        (self.daemon.path / "index.db").unlink()
        cache(self.daemon.path)
        seconds, _ = timed(self.start)
        check(self.daemon.json("ls") == before, "the new index lists other runs")
        return seconds

    def collect(self):
        """Deletes half of the runs, and waits until their space is back."""
        cache(self.daemon.path)
        before = self.daemon.json("status")["stored_bytes"]
        seconds = sum(
            timed(self.daemon.ckpt, "rm", "--run", f"run-{run}")[0]
            for run in range(RUNS // 2, RUNS)
        )
        seconds += timed(self.daemon.ckpt, "gc")[0]
        check(self.daemon.json("status")["stored_bytes"] < 0.6 * before, "gc left dead bytes")
        return seconds

    def check_restores(self):
        os.environ["CKPT_STORE"] = str(self.daemon.path)
        for run in range(RUNS // 2):
            with ckptd.Run(f"run-{run}") as opened:
                step = run % self.counts[run]
                loaded, state = opened.load(step), state_of(run, step)
            check(all(np.array_equal(loaded[key], state[key]) for key in state), "other bits")


# Title: method, samples, the most that ten times the size may cost.
MEASURES = {
    "Start-up": (Crowd.restart, 9, 2),
    "A small save, until durable": (Crowd.save, 31, 2),
    "ckpt ls, after a save": (Crowd.list_runs, 9, 2),
    "ckpt ls RUN": (Crowd.list_checkpoints, 9, 2),
    "Start-up after a kill": (Crowd.restart_after_kill, 3, 11),
    "ckpt verify": (Crowd.verify, 1, 11),
    "Rebuilding the index": (Crowd.rebuild, 3, 11),
    f"{CONNECTIONS} connections save at once": (Crowd.crowd_in, 3, 2),
    "ckpt rm of half, and ckpt gc": (Crowd.collect, 1, 11),
}


def crowd(bench):
    most = 2000 if bench.quick else 100_000
    with contextlib.ExitStack() as stack:
        stores = []
        for count in (most // 10, most):
            print(f"Saving {count:,} checkpoints of {TENSORS} chunks", flush=True)
            stores.append(Crowd(bench.folder / f"crowd-{count}", count))
            stack.callback(stores[-1].daemon.close)

        memory = defaultdict(list)
        for title, (method, samples, at_most) in MEASURES.items():
            rows = defaultdict(list)
            for _ in range(samples):
                for store in stores:
                    rows[store.name].append(method(store))
                memory[title].append(stores[-1].daemon.peak_memory_mib())
            small, large = bench.table(title, "s", rows).values()
            bench.target(f"{title}, at ten times the size", large / small, at_most=at_most)
        for store in stores:
            store.check_restores()
    bench.table("The most memory of the larger store's daemon since it started", "MiB", memory)
    bench.target("memory, MiB", max(map(max, memory.values())), at_most=256)
