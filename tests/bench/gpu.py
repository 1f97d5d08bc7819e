"""How long a trainer on a GPU is blocked, beside the bare copy to pinned memory."""

import os
import shutil
from collections import defaultdict

import ckptd
import torch
import torch.distributed.checkpoint as dcp
from measure import timed
from workloads import change, check_exact, state_bytes


def stall(bench):
    if not torch.cuda.is_available():
        print("Left out: it needs an NVIDIA GPU.")
        return
    shape = (64, 64) if bench.quick else (1024, 2048)
    state = {f"layers.{n}.weight": torch.randn(shape, device="cuda") * 0.02 for n in range(500)}
    pinned = [torch.empty(shape, pin_memory=True) for _ in state]
    run, file, folder = ckptd.Run("bench", keep_last=1), bench.folder / "pt", bench.folder / "dcp"
    writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=True)

    def copy(_):
        for host, tensor in zip(pinned, state.values(), strict=True):
            host.copy_(tensor, non_blocking=True)
        torch.cuda.synchronize()

    savers = {
        "ckptd": lambda step: run.save(step, state).wait,
        "copy to pinned memory": copy,
        "DCP async_save": lambda _: dcp.async_save(state, storage_writer=writer).result,
        "torch.save": lambda _: torch.save(state, file),
    }
    rows = defaultdict(list)
    for step in range(bench.repeats(5) + 1):
        change(state.values())
        for name, save in savers.items():
            torch.cuda.synchronize()
            os.sync()
            seconds, wait = timed(save, step)
            rows[name].append(seconds)
            if wait:
                wait()
        shutil.rmtree(folder)

    size = f"{state_bytes(state) / 1e9:.1f} GB on an {torch.cuda.get_device_name()}"
    steady = bench.table(f"Trainer blocked, {size}", "s", {n: s[1:] for n, s in rows.items()})
    bench.table("First save, trainer blocked", "s", {name: s[:1] for name, s in rows.items()})
    restored = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    bench.table("Resume in place", "s", {"ckptd": [timed(run.resume, restored)[0]]})
    check_exact(restored, state, "ckptd")
    ratio = steady["ckptd"] / steady["copy to pinned memory"]
    bench.target("stall over the bare copy", ratio, at_most=1.15)
