"""Push and pull beside rclone's copy of the same checkpoint, on SeaweedFS and through a folder."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

from files import check_same_files, warm
from measure import disk_bytes, fsync, sampling, timed
from s3_server import BUCKET, Seaweed
from safetensors.torch import save_file
from slow_link import SlowLink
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
    for file in [] if str(target).startswith(":s3:") else [*Path(target).iterdir(), target]:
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


@contextlib.contextmanager
def s3_server(bench):
    (bench.folder / "server").mkdir()
    with contextlib.closing(Seaweed(bench.folder / "server")) as seaweed:
        for name in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_"))]:
            if name != "AWS_EC2_METADATA_DISABLED":
                del os.environ[name]
        os.environ |= (settings := seaweed.environment()) | {
            "RCLONE_S3_PROVIDER": "SeaweedFS",
            "RCLONE_S3_ACCESS_KEY_ID": settings["AWS_ACCESS_KEY_ID"],
            "RCLONE_S3_SECRET_ACCESS_KEY": settings["AWS_SECRET_ACCESS_KEY"],
        }
        yield seaweed


@contextlib.contextmanager
def through(seaweed, bits_per_s):
    """Points ckpt and rclone at the server: directly, or over a link of that speed."""
    with (
        SlowLink(seaweed.port, bits_per_s) if bits_per_s else contextlib.nullcontext(seaweed) as way
    ):
        os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL", "RCLONE_S3_ENDPOINT"], way.url)
        yield


def buckets(tag, repeat):
    return f"s3://{BUCKET}/{tag}-{repeat}", f":s3:{BUCKET}/rclone-{tag}-{repeat}"


def push_and_pull(bench):
    if not (shutil.which("weed") and shutil.which("rclone")):
        print("Left out: this needs weed and rclone on the PATH.")
        return
    source, share = bench.folder / "source", bench.folder / "share"
    write_source(bench, source)
    bench.daemon.ckpt("put", "bench", source)
    share.mkdir()
    compare(bench, "folder", source, lambda n: (share / f"ckpt-{n}", share / f"rclone-{n}"))
    shutil.rmtree(share)

    with s3_server(bench) as seaweed:
        for kind, tag, bits_per_s in ("S3", "fast", None), ("S3 at 1 Gbit/s", "slow", 1e9):
            with through(seaweed, bits_per_s):
                compare(bench, kind, source, functools.partial(buckets, tag))
