"""The command line on large files: the speed and memory of put, and what show reads."""

import filecmp
import json
import os
import shutil
import subprocess
from collections import defaultdict

import torch
from measure import CORES, MIB, check, disk_bytes, evict, files_under, sampling, timed
from safetensors.torch import save_file
from workloads import change, pretrain_state


def check_same_files(original, restored, who):
    """Compares two flat folders, and removes the second."""
    names = sorted(os.listdir(original))
    same, _, _ = filecmp.cmpfiles(original, restored, names, shallow=False)
    check(same == names == sorted(os.listdir(restored)), f"{who} did not restore {original}")
    shutil.rmtree(restored)


def warm(folder):
    """A checkpoint that was just written is in the page cache."""
    os.sync()
    subprocess.run(["cat", *files_under(folder)], stdout=subprocess.DEVNULL, check=True)


def copy_and_sync(source, target):
    subprocess.run(["cp", "--recursive", "--reflink=never", source, target], check=True)
    subprocess.run(["sync", target, *files_under(target)], check=True)


def put(bench, copies):
    daemon, source, scratch = bench.daemon, bench.folder / "source", bench.folder / "scratch"
    source.mkdir()
    state = pretrain_state(bench)
    for index in range(copies):
        change(state.values())
        save_file(state, source / f"model-{index}.safetensors")
    del state

    rows, busy, peaks = defaultdict(list), [], []
    for repeat in range(bench.repeats(5 if copies == 1 else 3)):
        if repeat:
            daemon.ckpt("rm", "--run", "bench")
            daemon.ckpt("gc")
        warm(source)
        with sampling(daemon.memory_mib, 0.02) as memory:
            cpu = daemon.cpu_seconds()
            seconds, _ = timed(daemon.ckpt, "put", "bench", source)
            busy.append((daemon.cpu_seconds() - cpu) / seconds)
        rows["ckpt put"].append(seconds)
        peaks.append(max(memory))
        warm(source)
        rows["cp and sync"].append(timed(copy_and_sync, source, scratch)[0])
        shutil.rmtree(scratch)
    with sampling(daemon.memory_mib, 0.02) as memory:
        daemon.ckpt("get", "bench", scratch)
    check_same_files(source, scratch, "ckptd")

    ours, theirs = bench.table(f"{disk_bytes(source) / 1e6:,.0f} MB", "s", rows).values()
    cores = bench.table("Cores kept busy", f"of {CORES}", {"ckpt put": busy})["ckpt put"]
    bench.table("Daemon's peak beside staging", "MiB", {"put": peaks, "get": [max(memory)]})
    bench.target("put over cp and sync", ours / theirs, at_most=1)
    bench.target("share of the cores kept busy", cores / CORES, at_least=0.8)
    bench.target("MiB of the daemon beside staging", max(peaks + memory), at_most=256)


def show(bench):
    shape = (64, 4096) if bench.quick else (2048, 4096)
    state = {f"layers.{n}.weight": torch.full(shape, n, dtype=torch.bfloat16) for n in range(300)}
    source, usage = bench.folder / "source", bench.folder / "usage"
    source.mkdir()
    rows = defaultdict(lambda: defaultdict(list))
    for name, write in {"model.safetensors": save_file, "model.pt": torch.save}.items():
        path = source / name
        write(state, path)
        for _ in range(bench.repeats(3)):
            evict(source)
            # A child of this process would inherit its peak memory; a child of time(1) does not.
            command = ["time", "-f", "%M %I", "-o", usage, "ckpt", "show", "--json", path]
            seconds, shown = timed(subprocess.check_output, command)
            keys = {tensor["key"] for tensor in json.loads(shown)["tensors"]}
            check(keys == set(state), f"show lists other tensors than {name} has")
            kib, sectors = map(int, usage.read_text().split())
            rows["s"][name].append(seconds)
            rows["read"][name].append(sectors * 512 / MIB)
            rows["memory"][name].append(kib / 1024)
        size = path.stat().st_size
        path.unlink()

    bench.table(f"show of {size / 1e9:.1f} GB with a cold cache", "s", rows["s"])
    read = bench.table("Read from the disk", "MiB", rows["read"])
    memory = bench.table("Peak memory", "MiB", rows["memory"])
    bench.target("percent of the file read", max(read.values()) * MIB / size * 100, at_most=1)
    bench.target("MiB of memory", max(memory.values()), at_most=64)
