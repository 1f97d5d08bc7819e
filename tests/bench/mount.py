"""A cold sequential read through `ckpt mount`, beside `ckpt get`."""

import concurrent.futures
import filecmp
import re
import shutil
from collections import defaultdict
from pathlib import Path

import ckptd
from measure import MIB, check, disk_bytes, evict, files_under, timed
from mounting import mounted
from safetensors.torch import save_file
from workloads import change, pretrain_state


def read_through(folder):
    room = bytearray(MIB)
    for path in files_under(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(room):
                pass


def peak_mib(mount):
    status = Path(f"/proc/{mount.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def read(bench):
    daemon, scratch, point = bench.daemon, bench.folder / "scratch", bench.folder / "runs"
    state = pretrain_state(bench)
    with ckptd.Run("tree") as run:
        run.save(0, state)
    change(state.values())
    save_file(state, bench.folder / "model.safetensors")
    daemon.ckpt("put", "files", bench.folder / "model.safetensors", "--step", 0)
    del state

    peaks = defaultdict(list)
    for name in "tree", "files":
        rows = defaultdict(list)
        for _ in range(bench.repeats(5)):
            evict(daemon.path)
            rows["ckpt get"].append(timed(daemon.ckpt, "get", name, scratch)[0])
            evict(daemon.path)
            with mounted(daemon, point) as mount:  # a new mount has nothing in the page cache
                rows["ckpt mount"].append(timed(read_through, mount.path / name / "0")[0])
                peaks["one file"].append(peak_mib(mount))
                for path in scratch.iterdir():
                    same = filecmp.cmp(path, mount.path / name / "0" / path.name, shallow=False)
                    check(same, f"the mount has other bytes for {path.name}")
            size = disk_bytes(scratch)
            shutil.rmtree(scratch)
        get, ours = bench.table(f"Cold read of {size / 1e6:,.0f} MB, {name}", "s", rows).values()
        bench.target(f"{name}: the mount's speed over that of get", get / ours, at_least=0.7)

    forks = [f"fork{number}" for number in range(12)]
    for fork in forks:
        daemon.ckpt("cp", "tree", fork)
    with mounted(daemon, point) as mount, concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(read_through, [mount.path / fork / "0" for fork in forks]))
        peaks["12 checkpoints at once"].append(peak_mib(mount))
    bench.table("Peak memory of the mount", "MiB", peaks)
    bench.target("MiB of the mount", max(map(max, peaks.values())), at_most=256)
    for name in "tree", "files", *forks:
        daemon.ckpt("rm", "--run", name, "--force")
