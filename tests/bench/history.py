"""The space that a series of checkpoints takes, as a share of its files' size.

ckptd and the backup tools store the files, and every byte of their folders counts. The other
peers are given the tensors alone. torch.save, safetensors and DCP write plain bytes: 1.
"""

import os
import shutil
import subprocess
from collections import defaultdict

import lmz
from files import check_same_files
from measure import disk_bytes, evict, release_heap, timed
from peers import Ckptd, Moonclip, Orbax, Zipnn, ZipnnChained
from workloads import check_exact, read_state, series

TARGETS = {"pretrain": 0.78, "mixed": 0.68, "finetune": 0.30, "frozen": 0.29}


def tensor_peer_bytes(bench, kind, folders):
    peer = kind(bench)
    for step, folder in folders.items():
        peer.save(step, read_state(folder))
        peer.wait()
    peer.close()
    size = disk_bytes(peer.folder)
    for step, folder in folders.items():
        check_exact(peer.load(step), read_state(folder), peer.name)
    shutil.rmtree(peer.folder)
    return size


def backup_bytes(bench, folders, create, add, extract):
    """The commands run in a folder to store or to fill. {} stands for the checkpoint's name."""
    home, restored = bench.folder / "backup", bench.folder / "restored"
    env = os.environ | {
        "RESTIC_REPOSITORY": f"{home}/repository",
        "RESTIC_CACHE_DIR": f"{home}/cache",
        "RESTIC_PASSWORD": "bench",
        "BORG_REPO": f"{home}/repository",
        "BORG_BASE_DIR": f"{home}/cache",
    }

    def run(command, folder, step=None):
        words = command.format(f"step-{step}").split()
        subprocess.run(words, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)

    home.mkdir()
    run(create, home)
    for step, folder in folders.items():
        run(add, folder, step)
    size = disk_bytes(home / "repository")
    for step, folder in folders.items():
        restored.mkdir()
        run(extract, restored, step)
        check_same_files(folder, restored, create.split()[0])
    shutil.rmtree(home)
    return size


def lmzip_bytes(bench, folders):
    """One archive of the whole series, in which it finds the deltas. Its smallest."""
    source, archive, restored = (bench.folder / name for name in ("lmz", "all.lmz", "restored"))
    for step, folder in folders.items():
        shutil.copytree(folder, source / f"checkpoint-{step:06}")
    lmz.compress(str(source), str(archive))
    shutil.rmtree(source)
    lmz.decompress(str(archive), str(restored))
    for step, folder in folders.items():
        check_same_files(folder, restored / f"checkpoint-{step:06}", "lmzip")
    restored.rmdir()
    return archive.stat().st_size


def settled_bytes(bench, folders):
    """Measures the store at rest, and restores every checkpoint from a new daemon."""
    bench.daemon.ckpt("gc")
    bench.daemon.stop()
    size = disk_bytes(bench.daemon.path)
    bench.daemon.start()
    for step, folder in folders.items():
        bench.daemon.ckpt("get", f"bench@{step}", bench.folder / "restored")
        check_same_files(folder, bench.folder / "restored", "ckptd")
    return size


def time_loads(bench, folders):
    peer, rows = Ckptd(bench), defaultdict(list)
    for _ in range(bench.repeats(5)):
        for name, step in {"newest": max(folders), "oldest": min(folders)}.items():
            evict(peer.folder)
            release_heap()
            rows[name].append(timed(peer.load, step)[0])
    load = bench.table("Load with a cold cache, after compaction", "s", rows)
    bench.target("oldest over newest", load["oldest"] / load["newest"], at_most=4)


def sizes(bench, name):
    folders = series(bench, name)
    (first_step, first), *later = folders.items()
    bench.daemon.ckpt("put", "bench", first)
    alone = settled_bytes(bench, {first_step: first}) / disk_bytes(first)
    for _, folder in later:
        bench.daemon.ckpt("put", "bench", folder)
    bench.daemon.ckpt("compact", "bench")
    ours = {"ckptd": settled_bytes(bench, folders)}
    bench.daemon.ckpt("compact", "bench", "--all")
    ours["ckptd, compact --all"] = settled_bytes(bench, folders)
    time_loads(bench, folders)

    kinds = [Zipnn, ZipnnChained, Moonclip, Orbax]
    theirs = {kind.name: tensor_peer_bytes(bench, kind, folders) for kind in kinds}
    theirs["lmzip"] = lmzip_bytes(bench, folders)
    theirs["restic"] = backup_bytes(
        bench,
        folders,
        "restic init --repository-version 2",
        "restic backup --force --tag {} .",
        "restic restore latest --tag {} --target .",
    )
    theirs["borg, zstd 3"] = backup_bytes(
        bench,
        folders,
        "borg init --encryption none",
        "borg create --compression zstd,3 --files-cache disabled ::{} .",
        "borg extract ::{}",
    )

    plain = sum(map(disk_bytes, folders.values()))
    rows = {who: [size / plain] for who, size in (ours | theirs).items()}
    title = f"{name}: {len(folders)} checkpoints, {plain / 1e6:,.0f} MB"
    share = bench.table(title, "share of that", rows, chart=True)
    bench.table("The first checkpoint alone", "share of its size", {"ckptd": [alone]})

    smallest, best = share["ckptd, compact --all"], min(theirs, key=theirs.get)
    bench.target(f"size after compact --all over that of {best}", smallest / share[best], at_most=1)
    if name in TARGETS:
        bench.target("size after compact --all", smallest, at_most=TARGETS[name])
    if name == "finetune":
        bench.target("size of one bf16 checkpoint", alone, at_most=0.68)
