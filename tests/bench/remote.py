"""Push and pull beside rclone's copy of the same checkpoint, on SeaweedFS and through a folder."""

import contextlib
import os
import shutil
import subprocess
from collections import defaultdict

from files import check_same_files, warm
from measure import disk_bytes, fsync, sampling, timed
from s3_server import BUCKET, Seaweed
from safetensors.torch import save_file
from workloads import change, pretrain_state


def write_source(bench, source):
    source.mkdir()
    state, left = pretrain_state(bench), 1e9
    for index in range(2):
        change(state.values())
        kept = {}
        for name, tensor in state.items():
            if tensor.nbytes <= left:
                kept[name], left = tensor, left - tensor.nbytes
        save_file(kept, source / f"model-{index}.safetensors")


def rclone(source, target):
    """A copy to a folder is synced, as a push's or a pull's is."""
    subprocess.run(["rclone", "copy", "--config", os.devnull, source, target], check=True)
    for file in [*target.iterdir(), target] if not isinstance(target, str) else []:
        fsync(file)


def ckpt(bench, *args):
    """Gives the seconds, and the MiB of the client with its windows and of the daemon together."""
    usage = bench.folder / "usage"
    command = ["time", "-f", "%M", "-o", usage, "ckpt", *args]
    os.sync()
    with sampling(bench.daemon.memory_mib, 0.02) as daemon_mib:
        seconds, _ = timed(subprocess.check_output, command)
    return seconds, int(usage.read_text()) / 1024 + max(daemon_mib)


def compare(bench, kind, source, places):
    """`places(n)` gives a fresh remote for ckpt, and one for rclone."""
    scratch, rows, peaks = bench.folder / "scratch", defaultdict(list), defaultdict(list)
    for repeat in range(bench.repeats(3)):
        ours, theirs = places(repeat)
        for verb, copy in {"push": (source, theirs), "pull": (theirs, scratch)}.items():
            if verb == "pull":
                bench.daemon.ckpt("rm", "--run", "bench")
                bench.daemon.ckpt("gc")
            seconds, mib = ckpt(bench, verb, "bench", ours)
            rows[verb, f"ckpt {verb}"].append(seconds)
            peaks[verb].append(mib)
            warm(source)
            rows[verb, "rclone copy"].append(timed(rclone, *copy)[0])
        shutil.rmtree(scratch)
    bench.daemon.ckpt("get", "bench", scratch)
    check_same_files(source, scratch, "ckptd")

    for verb in peaks:
        title = f"{verb} of {disk_bytes(source) / 1e6:,.0f} MB, {kind}"
        samples = {name: seconds for (own, name), seconds in rows.items() if own == verb}
        mine, other = bench.table(title, "s", samples).values()
        bench.target(f"{verb} over rclone, {kind}", mine / other, at_most=1.5)
        bench.target(f"MiB of a {verb}, {kind}", max(peaks[verb]), at_most=256)
    bench.table(f"Peak memory of client and daemon, {kind}", "MiB", peaks)


def push_and_pull(bench):
    if not (shutil.which("weed") and shutil.which("rclone")):
        print("Left out: this needs weed and rclone on the PATH.")
        return
    source, share, server = (bench.folder / name for name in ("source", "share", "server"))
    write_source(bench, source)
    bench.daemon.ckpt("put", "bench", source)
    share.mkdir()
    compare(bench, "folder", source, lambda n: (share / f"ckpt-{n}", share / f"rclone-{n}"))
    shutil.rmtree(share)

    server.mkdir()
    with contextlib.closing(Seaweed(server)) as seaweed:
        for name in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_"))]:
            del os.environ[name]
        os.environ |= (settings := seaweed.environment()) | {
            "RCLONE_S3_PROVIDER": "SeaweedFS",
            "RCLONE_S3_ENDPOINT": seaweed.url,
            "RCLONE_S3_ACCESS_KEY_ID": settings["AWS_ACCESS_KEY_ID"],
            "RCLONE_S3_SECRET_ACCESS_KEY": settings["AWS_SECRET_ACCESS_KEY"],
        }
        compare(bench, "S3", source, lambda n: (f"s3://{BUCKET}/{n}", f":s3:{BUCKET}/rclone-{n}"))
