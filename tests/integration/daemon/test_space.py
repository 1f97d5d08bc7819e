"""GC gives space back without taking what is in use, and a full store loses nothing."""

import errno
import itertools
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import BUILD, PATIENCE_S, ROOT, Store, folder_bytes, wait_until
from history import check, pack_bytes, save_series
from series import MIB, files, get, noise, put, steps, weights
from wire import Refused, Wire


def test_gc_returns_the_dead_part_of_a_pack(store):
    base = noise("base", MIB)
    put(store, "run", weights(base=base, head=noise(1, MIB // 4)), "--step", 1)
    put(store, "run", second := weights(base=base, head=noise(2, MIB // 4)), "--step", 2)
    before = folder_bytes(store.path / "packs")
    store.ckpt("rm", "run@1")
    store.ckpt("gc")
    assert before - folder_bytes(store.path / "packs") >= MIB // 4
    store.stop()
    assert get(store, "run") == second


def test_gc_keeps_the_chunks_that_a_paused_writer_counted_on(store):
    store.start()
    data = noise(1, 12 * MIB)
    with Wire(store) as wire:
        wire.save("old", data)
        wire.begin("new", len(data))
        wire.send(data[: 10 * MIB], need=6 * MIB)
        store.ckpt("rm", "--run", "old")
        store.ckpt("gc")
        wire.send(data[10 * MIB :], last=True)
        assert wire.call("wait")["new_bytes"] <= 6 * MIB
    store.ckpt("gc")
    store.stop()
    assert get(store, "new") == data


def test_a_checkpoint_that_is_being_read_is_not_taken(store):
    store.start()
    for step in (1, 2):
        put(store, "run", noise(step, 1000), "--step", step)
    with Wire(store) as reader:
        reader.call("open", run="run", which="1")
        store.ckpt("prune", "run", "--keep-last", 1)
        assert "being read" in store.ckpt("rm", "run@1", status=2).stderr
        assert steps(store, "run") == [1, 2]
    store.ckpt("prune", "run", "--keep-last", 1)
    assert steps(store, "run") == [2]


def test_gc_runs_beside_saves_and_restores(store):
    """Tensors keep coming back just as their last user goes, and packs move under readers."""
    tensors = [noise(i, MIB // 2) for i in range(5)]

    def train(run):
        store.ckpt("policy", run, "--keep-last", 1)
        for step in range(15):
            data = weights(a=tensors[step % 5], b=tensors[step * 2 % 5], c=noise(run, 400))
            put(store, run, data)
            assert get(store, run) == data

    with ThreadPoolExecutor() as threads:
        trainers = [threads.submit(train, run) for run in ("a", "b", "c")]
        while not all(trainer.done() for trainer in trainers):
            store.ckpt("gc")
        for trainer in trainers:
            trainer.result()
    store.ckpt("verify")


@pytest.mark.parametrize("limit", ["--max-size", "--user-quota"])
def test_a_full_store_says_what_is_needed_and_a_retry_works(store, limit):
    store.start(limit, "10MB")
    put(store, "run", old := noise(1, 6_000_000), "--step", 1)
    put(store, "small", b"data")
    failure = put(store, "run", new := noise(2, 6_000_000), "--step", 2, status=2).stderr
    assert "needs 6.1 MB" in failure and "is free" in failure
    assert get(store, "run") == old
    store.ckpt("rm", "run@1")
    put(store, "run", new, "--step", 2)
    assert get(store, "run") == new


def test_space_is_reserved_when_a_save_is_admitted(store):
    store.start("--max-size", "10MB")
    with Wire(store) as first, Wire(store) as second:
        first.begin("first", 6_000_000)
        with pytest.raises(Refused) as refusal:
            second.begin("second", 6_000_000)
        assert refusal.value.code == errno.ENOSPC
        first.close()
        wait_until(lambda: not store.json("status")["saves"], "the first is abandoned")
        assert second.begin("second", 6_000_000)["id"] == 1


def test_the_free_space_floor_holds(store):
    store.start("--min-free", "1000TB")
    assert "min_free" in put(store, "run", b"data", status=2).stderr


class SmallStore(Store):
    """A store on a filesystem of 48 MiB, which is mounted in a namespace of its own."""

    def __init__(self, folder, kind):
        self.mount = folder / "disk"
        self.mount.mkdir()
        script = 'mount -t tmpfs -o size=48m none "$1"'
        if kind == "ext4":
            script = 'mkfs.ext4 -q -m 0 -b 4096 "$1.img" 48M && mount -o loop "$1.img" "$1"'
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", "--mount", *user, "sh", "-c", f"({script}) >&2 && echo && cat"]
        self.holder = subprocess.Popen(
            [*command, "sh", self.mount], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not self.holder.stdout.readline():
            pytest.skip(f"this user cannot mount {kind}")
        self.enter = ["nsenter", "--target", str(self.holder.pid), "--mount"]
        self.enter += ["--user", "--preserve-credentials"] if user else []
        self.outside = Path(f"/proc/{self.holder.pid}/root{self.mount}")
        super().__init__(self.outside / "store")

    def ckpt(self, *args, status=0):
        env = self.env | {"CKPT_STORE": str(self.mount / "store")}
        command = [*self.enter, BUILD / "ckpt", *map(str, args)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
        assert done.returncode == status, f"{args}: {done.returncode}\n{done.stderr}"
        return done

    def start(self, *args):
        return super().start(*args, "--store", self.mount / "store", launcher=self.enter)

    def free_bytes(self):
        return os.statvfs(self.outside).f_bavail * os.statvfs(self.outside).f_frsize

    def fill(self):
        """Leaves no free block."""
        with open(self.outside / "filler", "ab", buffering=0) as filler:
            for size in (MIB, 4096, 4096, 1):
                try:
                    while filler.write(bytes(size)):
                        continue
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                os.fsync(filler.fileno())
        assert self.free_bytes() == 0

    def close(self):
        super().close()
        self.holder.communicate()


@pytest.fixture(params=["tmpfs", "ext4"])
def small(request, tmp_path):
    made = SmallStore(tmp_path, request.param)
    yield made
    made.close()


def state(step):
    return weights(base=noise("base", 3 * MIB), head=noise(step, 2 * MIB))


@pytest.mark.parametrize("daemon", ["stopped", "killed", "running", "without its index"])
def test_on_a_full_disk_start_list_restore_delete_and_gc_work(small, daemon):
    for step in (1, 2, 3):
        put(small, "run", state(step), "--step", step)
    small.ckpt("gc")
    if daemon == "killed":
        small.kill()
    elif daemon != "running":
        small.stop()
    if daemon == "without its index":
        (small.path / "index.db").unlink()
    small.fill()

    assert steps(small, "run") == [1, 2, 3]
    assert get(small, "run@1") == state(1)
    failure = put(small, "run", state(4), status=2).stderr
    assert "needs" in failure and "is free" in failure

    small.fill()
    small.ckpt("rm", "run@1")
    small.ckpt("prune", "run", "--keep-last", 1)
    small.ckpt("gc")
    assert folder_bytes(small.path / "packs") < 5.1 * MIB
    assert small.free_bytes() >= 3 * MIB
    put(small, "run", new := weights(head=noise(4, MIB)), "--step", 4)

    small.stop()
    assert (get(small, "run@3"), get(small, "run@4")) == (state(3), new)


def test_gc_does_not_take_the_space_that_a_save_was_promised(small):
    put(small, "run", state(1), "--step", 1)
    small.ckpt("gc")
    (small.path / "reserve").unlink()
    with open(small.outside / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, small.free_bytes() - 6 * MIB)
    small.socket = Path(f"/proc/self/fd/{(folder := os.open(small.path, os.O_RDONLY))}/socket")
    with Wire(small) as wire:
        wire.begin("run", 4 * MIB, step=2)
        small.ckpt("gc")
        wire.send(noise(2, 4 * MIB), last=True)
        assert wire.call("wait")["checkpoint"]["complete"]
    os.close(folder)


def test_on_a_full_disk_compaction_waits_and_a_deleted_base_is_freed(small):
    states = save_series(small, "run", 6, size=1 << 18)
    small.ckpt("compact")
    before = pack_bytes(small)
    small.fill()
    assert "no room" in small.json("compact", "--all")["warning"]

    small.fill()
    small.ckpt("rm", "run@4")
    small.ckpt("gc")
    assert pack_bytes(small) < before - MIB // 4
    del states[4]
    check(small, "run", states)


def test_a_disk_that_fills_during_a_save_costs_only_that_save(small):
    put(small, "run", state(1), "--step", 1)
    small.socket = Path(f"/proc/self/fd/{(folder := os.open(small.path, os.O_RDONLY))}/socket")
    with Wire(small) as wire:
        wire.begin("run", 4 * MIB, step=2)
        small.fill()
        with pytest.raises(Refused, match="needs .* is free") as refusal:
            wire.send(noise(2, 4 * MIB), last=True)
            wire.call("wait")
        assert refusal.value.code == errno.ENOSPC
        assert get(small, "run") == state(1)
        assert files(small, "drafts") == []

        (small.outside / "filler").unlink()
        os.fsync(folder)
        assert wire.save("run", noise(2, 4 * MIB), step=2)["complete"]
    os.close(folder)
    assert small.json("verify")["damaged"] == []


@pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="two users need root")
@pytest.mark.parametrize("limit", ["disk", "max_size"])
def test_a_run_that_keeps_to_its_size_outlasts_a_neighbour_who_fills_the_store(small, limit):
    """The configuration is the shipped one. The neighbour takes every byte that is on offer, in
    ever smaller saves, also while the other run's old checkpoint is being freed."""
    alice, bob, seeds = 61001, 61002, itertools.count()
    options = ["--config", ROOT / "systemd/ckptd.conf", "--socket", small.mount.parent / "socket"]
    options += ["--max-size", "36MB"] * (limit == "max_size")
    small.start(*options)
    small.socket = small.mount.parent / "socket"
    small.socket.parent.chmod(0o711)
    taken = []

    def fill():
        with Wire(small, uid=bob) as wire:
            for size in 2 * MIB, MIB // 2, MIB // 8:
                with pytest.raises(Refused, match="kept for other users' next saves"):
                    while True:
                        taken.append(wire.save("greedy", noise(next(seeds), size)))

    def train(count):
        with Wire(small, uid=alice) as wire:
            for _ in range(count):
                data = noise(next(seeds), 3 * MIB)
                wire.save("steady", data, writer="job", policy={"keep_last": 2})
                assert small.free_bytes() >= small.json("status")["min_free"] > 2_000_000
        return data

    train(2)
    for _ in range(4):
        fill()
        train(1)
    small.kill()
    small.start(*options)
    fill()
    with ThreadPoolExecutor() as threads:
        trainer = threads.submit(train, 4)
        while not trainer.done():
            fill()
    assert get(small, "steady") == trainer.result()
    assert len(steps(small, "greedy")) == len(taken)
    owners = {owner["uid"]: owner for owner in small.json("status")["owners"]}
    assert owners[bob]["stored_bytes"] > 15 * MIB and owners[bob]["saves_failed"]["full"] > 0
    assert not any(owners[alice]["saves_failed"].values())

    if limit == "disk":  # Runs without checkpoints take space there too.
        with Wire(small, uid=bob) as wire:
            with pytest.raises(Refused, match="no room for the new run"):
                for number in range(200):
                    wire.call("policy", run=f"empty {number}", policy={"keep_last": 1})
            with pytest.raises(Refused, match="no room for the new run"):
                wire.call("mirror", run="empty", address=str(small.mount / "mirror"), move=True)
            wire.call("policy", run="greedy", policy={"keep_last": 1000})

    # Root's restore may take her headroom while she has no job, and it ends with her run.
    with Wire(small, uid=bob) as himself, Wire(small) as root, Wire(small, uid=alice) as job:
        job.save("steady", b"data", writer="job")
        for wire in himself, root:
            wire.call("become", owner=str(bob))
        with pytest.raises(Refused, match="kept for other"):
            root.save("greedy", data := noise(next(seeds), 6 * MIB))
        job.close()
        with pytest.raises(Refused, match="kept for other"):
            himself.save("greedy", data)
        root.save("greedy", data)
    small.ckpt("rm", "--run", "steady", "--owner", alice)
    with Wire(small, uid=bob) as wire:
        wire.save("greedy", noise(next(seeds), 4 * MIB))


def test_a_filesystems_own_reserve_does_not_count_as_used(small):
    small.start()
    disk = os.statvfs(small.outside)
    usable_bytes = (disk.f_blocks - disk.f_bfree + disk.f_bavail) * disk.f_frsize
    assert small.json("status")["disk_bytes"] == usable_bytes


def test_headroom_is_for_runs_that_are_likely_to_save_again(store):
    def headroom():
        return round(store.json("status")["owners"][0]["headroom_bytes"] / (4 * MIB))

    store.start()
    with Wire(store) as wire:
        for run, days, saves, expected in [
            ("imported", 0, 1, 0),
            ("old", 8, 2, 0),
            ("waiting", 2, 2, 1),
            ("first", 0, 2, 2),
            ("second", 0, 2, 3),
        ]:
            for _ in range(saves):
                wire.save(run, bytes(4 * MIB), time=time.time() - days * 86400)
            assert headroom() == expected, run
