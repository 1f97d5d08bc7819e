"""Exporting and averaging large checkpoints: their time, and their peak memory."""

import shutil
import subprocess
from collections import defaultdict

import ckptd
import torch
from measure import check, timed
from safetensors import safe_open


def export(bench):
    """The embedding alone is larger than the memory that an export may take."""
    rows, width, layers = (512, 64, 4) if bench.quick else (49152, 4096, 32)
    model = {"embed.weight": torch.randn(rows, width)}
    model |= {f"layers.{n}.weight": torch.randn(width, width) for n in range(layers)}
    size = sum(tensor.nbytes for tensor in model.values())
    file, out, usage = (bench.folder / name for name in ("state.pt", "model", "usage"))
    first = model["embed.weight"][-1].clone()
    with ckptd.Run("bench", store=bench.daemon.path, staging_bytes=256 << 20) as run:
        for step in range(3):
            run.save(step, {"model": model, "step": step})
            model["embed.weight"] += 1
    torch.save({"model": model}, file)
    del model

    half = "--dtype", "bfloat16", "--max-shard-size", "1GB"
    mean = ((first.double() + (first + 1).double() + (first + 1 + 1).double()) / 3).float()
    cases = {
        "export from the store": (["export", "bench@0", f"{out}/"], first),
        "export from the store, as bfloat16 shards": (
            ["export", "bench@0", f"{out}/", *half],
            first.bfloat16(),
        ),
        "export from a torch.save file": (["export", file, f"{out}/"], first + 1 + 1 + 1),
        "average of 3": (["average", "bench", "--last", "3", "--into", "mean"], mean),
    }
    times, peaks = defaultdict(list), defaultdict(list)
    for name, (arguments, expected) in cases.items():
        for _ in range(bench.repeats(3)):
            # A child of this process would inherit its peak memory; a child of time(1) does not.
            command = ["time", "-f", "%M", "-o", usage, "ckpt", *arguments]
            command += ["--store", bench.daemon.path]
            times[name].append(timed(subprocess.check_output, command)[0])
            peaks[name].append(int(usage.read_text()) / 1024)
            if arguments[0] == "average":
                bench.daemon.ckpt("export", "mean", f"{out}/", "--only", "model.embed")
                bench.daemon.ckpt("rm", "--run", "mean")
                bench.daemon.ckpt("gc")
            with safe_open(min(out.glob("*.safetensors")), "pt") as written:
                last_row = written.get_slice("embed.weight")[rows - 1 :][0]
                check(torch.equal(last_row, expected), f"{name} gave other weights")
            shutil.rmtree(out)

    bench.table(f"{size / 1e9:.1f} GB of float32", "s", times)
    bench.table("Peak memory of ckpt", "MiB", peaks)
    bench.target("MiB of memory", max(map(max, peaks.values())), at_most=512)
