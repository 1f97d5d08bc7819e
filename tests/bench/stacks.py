"""The stall of a save in each training stack, beside the stack's own saver and a bare copy.

Each stack_*.py here has ROWS, a dict from a title to a Row. A row's function runs in a new process
for each rank, with torchrun's environment: once with ckptd, and once with the stack's own saver in
its fastest mode. It builds a state, small if `job.quick`, and calls `job.measure` once."""

import dataclasses
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from measure import CORES, check, timed

WARM_UPS = 2  # saves that are not counted, in which memory is first touched


@dataclasses.dataclass
class Row:
    function: Callable
    ranks: int = 1
    own: str = "its own saver"
    fraction_of_own: float | None = None  # a further target for ckptd's stall


@dataclasses.dataclass
class Job:
    run: str | None  # the name of the run to save to, or None for the stack's own saver
    folder: str  # for the stack's own files; it is emptied after each save
    quick: bool
    repeats: int
    rank: int
    ranks: int
    result: str

    def measure(self, save, settle, arrays, barrier=lambda: None):
        """`save(step)` is the call that blocks training, and steps count from 1. `settle()` waits
        for whatever that left running. `arrays` is this rank's state, as CPU tensors or NumPy
        arrays. `barrier()` lines the ranks up before each timing."""
        import numpy

        def raw(array):
            if hasattr(array, "detach"):
                array = array.detach().contiguous().view(-1).view(sys.modules["torch"].uint8)
            return numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)

        arrays = list(arrays)
        targets = [numpy.ones_like(raw(array)) for array in arrays]
        found = {"stall": [], "copy": [], "bytes": sum(target.nbytes for target in targets)}
        for step in range(1, WARM_UPS + self.repeats + 1):
            sources = [raw(array) for array in arrays]  # a saver may move them to shared memory
            barrier()
            found["copy"].append(timed(list, map(numpy.copyto, targets, sources))[0])
            barrier()
            found["stall"].append(timed(save, step)[0])
            settle()
            barrier()
            if self.rank == 0 and not self.run:
                for path in Path(self.folder).iterdir():
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            os.sync()
        Path(self.result).write_text(json.dumps(found))


def launch(bench, stack, title, row, run):
    """Gives the slowest rank's figures for each repeat, in milliseconds, and a rank's bytes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
    shared["OMP_NUM_THREADS"] = max(1, CORES // row.ranks)
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    (folder := bench.folder / "own").mkdir()
    children, results = [], [bench.folder / f"rank{rank}.json" for rank in range(row.ranks)]
    with open(bench.folder / "ranks.log", "w+") as log:
        for rank, result in enumerate(results):
            place = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "GROUP_RANK": 0,
                "TORCHELASTIC_RUN_ID": "run",
            }
            place |= {"WORLD_SIZE": row.ranks, "LOCAL_WORLD_SIZE": row.ranks}
            extra = {k: str(v) for k, v in (shared | (place if row.ranks > 1 else {})).items()}
            job = run, str(folder), bench.quick, bench.repeats(5), rank, row.ranks, str(result)
            command = [sys.executable, __file__, stack, title, json.dumps(job)]
            options = {"stdout": log, "stderr": log, "cwd": bench.folder}
            children.append(subprocess.Popen(command, env=os.environ | extra, **options))
        failed = any([child.wait() for child in children])
        log.seek(0)
        check(not failed, f"{title} failed:\n{log.read()[-4000:]}")
    shutil.rmtree(folder)
    found = [json.loads(result.read_text()) for result in results]
    slowest = {
        kind: [1000 * max(times) for times in zip(*(each[kind] for each in found), strict=True)]
        for kind in ("stall", "copy")
    }
    return slowest["stall"][WARM_UPS:], slowest["copy"][WARM_UPS:], found[0]["bytes"]


def stalls(bench, stack):
    for number, (title, row) in enumerate(importlib.import_module(f"stack_{stack}").ROWS.items()):
        ours, copy, size = launch(bench, stack, title, row, run := f"{stack}-{number}")
        check(json.loads(bench.daemon.ckpt("ls", run, "--json").stdout), f"{title} saved nothing")
        bench.daemon.ckpt("rm", "--run", run, "--force")
        own = launch(bench, stack, title, row, None)[0]
        rows = {"a bare copy": copy, "ckptd": ours, row.own: own}
        bench.table(f"{title}, {size / 1e6:.0f} MB a rank", "ms", rows)
        beyond = max(0, median(ours) - 2 * median(copy))
        bench.target(f"{title}: ms beyond two copies", beyond, at_most=50)
        if row.fraction_of_own:
            share = median(ours) / median(own)
            bench.target(f"{title}: of its own stall", share, at_most=row.fraction_of_own)


if __name__ == "__main__":
    rows = importlib.import_module(f"stack_{sys.argv[1]}").ROWS
    rows[sys.argv[2]].function(Job(*json.loads(sys.argv[3])))
