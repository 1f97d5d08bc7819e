"""A series pushed one by one: the bytes sent and kept, the dearest pull, and a follower."""

import contextlib
import json
import shutil
import time
from collections import defaultdict

from files import check_same_files
from harness import Store
from measure import check, disk_bytes, timed
from remote import rclone, s3_server, through
from remotes import Bucket, Folder, start
from s3_server import BUCKET
from workloads import series

TARGETS = {"finetune": 0.36, "frozen": 0.31, "mixed": 0.76, "pretrain": 0.80}


def empty(store):
    store.ckpt("rm", "--run", "bench", status=None)
    store.ckpt("gc")


def pull_afresh(other, step, address):
    empty(other)
    seconds, pulled = timed(other.json, "pull", f"bench@{step}", address)
    return seconds, pulled["transferred_bytes"]


def push_and_follow(bench, other, folders, address, theirs):
    """Gives the bytes of each push. The follower must get each step bit for bit."""
    sent, sizes, times = [], defaultdict(list), defaultdict(list)
    empty(bench.daemon)
    empty(other)
    with start(other, "pull", "bench", address, "--follow", "--json") as following:
        try:
            for step, folder in folders.items():
                bench.daemon.ckpt("put", "bench", folder)
                began = time.perf_counter()
                seconds, pushed = timed(bench.daemon.json, "push", "bench", address)
                pulled = json.loads(following.stdout.readline())
                times["ckpt push, and the follower's pull"].append(time.perf_counter() - began)
                times["ckpt push alone"].append(seconds)
                sent.append(pushed["transferred_bytes"])
                sizes["plain"].append(disk_bytes(folder) / 1e6)
                sizes["fetched by the follower"].append(pulled["transferred_bytes"] / 1e6)
                other.ckpt("get", f"bench@{step}", bench.folder / "scratch")
                check_same_files(folder, bench.folder / "scratch", "the follower")
                up = timed(rclone, folder, f"{theirs}/{step}")[0]
                down = timed(rclone, f"{theirs}/{step}", bench.folder / "scratch")[0]
                times["rclone copy up and down"].append(up + down)
                shutil.rmtree(bench.folder / "scratch")
        finally:
            following.terminate()
    bench.table("One step", "MB", sizes)
    bench.table("Until another node has the step", "s", times)
    return sent


def compare(bench, name, kind, other, remote, theirs):
    folders = series(bench, name)
    print(f"\n==== {name}, {kind}")
    sent = push_and_follow(bench, other, folders, remote.address, theirs)
    plain = sum(map(disk_bytes, folders.values()))
    kept = sum(len(remote.read(key)) for key in remote.keys(".part"))
    shares = {"sent": [sum(sent) / plain], "kept": [kept / plain]}
    for what, share in bench.table(f"{name}, {kind}", "share of plain size", shares).items():
        bench.target(f"{name} {what}, {kind}", share, at_most=TARGETS[name])

    read = {step: pull_afresh(other, step, remote.address)[1] for step in folders}
    step, whole = max(read, key=read.get), f"{remote.address}-whole"
    bench.daemon.ckpt("push", f"bench@{step}", whole)
    times = defaultdict(list)
    for _ in range(bench.repeats(7)):
        seconds, whole_bytes = pull_afresh(other, step, whole)
        times["as a whole copy"].append(seconds)
        times["with its sources"].append(pull_afresh(other, step, remote.address)[0])
    alone, shared = bench.table("The dearest pull onto a clean node", "s", times).values()
    bench.target(f"its bytes over a whole copy's, {kind}", read[step] / whole_bytes, at_most=2)
    bench.target(f"its time over a whole copy's, {kind}", shared / alone, at_most=1.5)


def history(bench, name):
    check(shutil.which("weed") and shutil.which("rclone"), "this needs weed and rclone")
    share = bench.folder / "share"
    share.mkdir()
    with contextlib.closing(Store(bench.folder / "other")) as other, s3_server(bench) as seaweed:
        compare(bench, name, "folder", other, Folder(share / "ours"), share / "theirs")
        for kind, prefix, bits_per_s in ("S3", "fast", None), ("S3 at 1 Gbit/s", "slow", 1e9):
            with through(seaweed, bits_per_s):
                bucket = Bucket(seaweed, f"s3://{BUCKET}/{prefix}")
                compare(bench, name, kind, other, bucket, f":s3:{BUCKET}/rclone-{prefix}")
