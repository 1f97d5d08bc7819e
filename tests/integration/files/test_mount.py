"""ckpt mount, through a real kernel, on files that were put."""

import concurrent.futures
import contextlib
import errno
import mmap
import os
import random
import signal
import subprocess
import time

import pytest
from command_line import put, steps
from gate import Gate
from harness import BUILD, SAMPLES, wait_until
from mounting import UNSHARE, mounted

MIB = 1 << 20


@pytest.fixture
def mount(store, tmp_path):
    with mounted(store, tmp_path / "runs") as made:
        yield made


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and (path.read_bytes(), path.stat().st_mode)
        for path in folder.rglob("*")
    }


def failure(function, *arguments):
    with pytest.raises(OSError) as caught:
        function(*arguments)
    return caught.value.errno


def elsewhere(*command):
    """What another process sees, which has not begun to read through a link."""
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def test_a_folder_holds_what_get_writes(store, mount, tmp_path):
    source = tmp_path / "source"
    (source / "a/b/empty").mkdir(parents=True)
    for name in "a/b/c", "a.b", "a-b", "a0", *(f"a/{'long' * 50}{n}" for n in range(100)):
        (source / name).write_text(name)
    (source / "nothing").touch(0o700)
    for step, path in enumerate([source, SAMPLES / "torch/checkpoint-3", SAMPLES / "jax"]):
        store.ckpt("put", "gpt", path, "--step", step)
        store.ckpt("get", f"gpt@{step}", tmp_path / f"got{step}")
        subprocess.run(["rsync", "-a", f"{mount.path}/gpt/latest/", tmp_path / f"synced{step}"])
        assert contents(mount.path / f"gpt/{step}") == contents(tmp_path / f"got{step}")
        assert contents(tmp_path / f"synced{step}") == contents(tmp_path / f"got{step}")
    assert "latest -> 2" in elsewhere("ls", "-l", mount.path / "gpt")
    assert failure((mount.path / "gpt/0/a.b").write_text, "") == errno.EROFS
    for name in "other", "gpt/3", "gpt/-1", "gpt/best", "gpt/id:x", "gpt/%", "gpt/0/a/c":
        assert failure(os.lstat, mount.path / name) == errno.ENOENT
    assert mount.log == ""


def test_any_range_is_right_from_many_threads_and_checkpoints(store, mount, seed):
    """More checkpoints are open than the mount has readers for."""
    data = noise(seed, 23 * MIB + 5)
    wanted = [data if step == 0 else data[step : step + MIB] for step in range(11)]
    for step, each in enumerate(wanted):
        put(store, "gpt", step, files={"file": each})

    def sample(step):
        chance, path = random.Random(seed + step), mount.path / f"gpt/{step}/file"
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            for _ in range(8):
                at, size = chance.randrange(len(mapped)), chance.randrange(200_000)
                assert os.pread(file.fileno(), size, at) == wanted[step][at : at + size]
            assert mapped[:] == wanted[step]

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(sample, [0, *range(11)]))


def test_every_run_and_tag_has_a_name(store, mount):
    long = "é" * 512
    names = {"team/gpt": "team%2Fgpt", "team%2Fgpt": "team%252Fgpt", "..": "%2E.", ".": "%2E"}
    names |= {"50% lr=3e-4": "50% lr=3e-4", long: None, long[:-1] + "x": None}
    for name in names:
        put(store, name, 1, "--tag", name[:128], files={"name": name.encode()})
    found = {(each / "1/name").read_text(): each.name for each in mount.path.iterdir()}
    assert found.keys() == names.keys()
    for name, entry in found.items():
        assert entry == names[name] or names[name] is None and len(entry.encode()) <= 255
        links = [each for each in (mount.path / entry).iterdir() if each.is_symlink()]
        assert [os.readlink(each) for each in links] == ["1"] * 3


def test_a_step_that_is_saved_again_leaves_open_files_alone(store, mount):
    put(store, "gpt", 1, "--tag", "first", files={"file": b"old" * 5000})
    with open(mount.path / "gpt/1/file", "rb") as old:
        put(store, "gpt", 1, files={"file": b"newer" * 5000})
        assert (mount.path / "gpt/1/file").read_bytes() == b"newer" * 5000
        assert old.read() == b"old" * 5000
    assert sorted(os.listdir(mount.path / "gpt")) == ["1", "first", "healthy", "id:1", "latest"]
    assert (mount.path / "gpt/first/file").read_bytes() == b"old" * 5000


def test_an_open_file_holds_its_checkpoint_even_across_a_restart(store, mount):
    data = noise(1, 2 * MIB)
    put(store, "gpt", 1, files={"file": data})
    store.ckpt("policy", "gpt", "--keep-last", 1)
    with open(mount.path / "gpt/1/file", "rb") as file:
        put(store, "gpt", 2)
        store.kill()
        wait_until(lambda: store.json("status")["connections"] > 1, "the mount has pinned again")
        wait_until(lambda: "in use" in store.ckpt("prune", "gpt", "--dry-run").stdout, "it holds")
        store.ckpt("prune", "gpt")
        store.ckpt("gc")
        assert file.read() == data
    wait_until(lambda: store.ckpt("prune", "gpt") and steps(store, "gpt") == [2], "it lets go")
    assert failure(os.stat, mount.path / "gpt/1") == errno.ENOENT


def test_one_load_through_a_link_reads_one_step_and_the_next_load_moves_on(store, mount):
    def save(step):
        files = {name: str(step).encode() for name in ("index", "one", "two")}
        put(store, "gpt", step, "--metric", f"loss={-step}", files=files)

    store.ckpt("policy", "gpt", "--keep-last", 1)
    best = mount.path / "gpt/best"
    save(1)
    with open(best / "index") as index:
        save(2)
        assert (best / "index").read_text() == index.read() == "1"
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit((best / "one").read_text).result() == "1"
    save(3)
    assert (best / "two").read_text() == "1"
    assert elsewhere("cat", best / "two") == "3"
    assert [(best / name).read_text() for name in ("index", "one", "two")] == ["3"] * 3


def test_a_loader_may_pause_and_its_hold_ends_with_it(store, mount):
    def save(step):
        put(store, "gpt", step, files={name: str(step).encode() for name in ("one", "two")})

    store.ckpt("policy", "gpt", "--keep-last", 1)
    save(1)
    script = 'read a <"$0/one"; echo $a; read go; read b <"$0/two"; echo $b'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", script, mount.path / "gpt/latest"], **pipes) as loader:
        assert loader.stdout.readline() == "1\n"
        save(2)
        time.sleep(6)
        assert loader.communicate("\n")[0] == "1\n"
    wait_until(lambda: store.ckpt("prune") and steps(store, "gpt") == [2], "the end of the hold")


def test_a_save_that_is_being_written_holds_up_nothing(store, mount):
    """The third save must check the chunk that it shares, since that pack's time has changed."""
    put(store, "gpt", 1, files={"file": noise(1, 5000)})
    before = set((store.path / "packs").iterdir())
    put(store, "gpt", 2, files={"file": noise(2, 5000)})
    (pack,) = set((store.path / "packs").iterdir()) - before
    store.ckpt("tag", "gpt@1", "first")
    os.utime(pack, (1, 1))
    with concurrent.futures.ThreadPoolExecutor(1) as pool, Gate(pack) as checking:
        saving = pool.submit(put, store, "gpt", 3, files={"file": noise(2, 5000)})
        checking.await_arrival()
        assert (mount.path / "gpt/first/file").read_bytes() == noise(1, 5000)
        assert os.readlink(mount.path / "gpt/latest") == "2" and not saving.done()
    assert elsewhere("readlink", mount.path / "gpt/latest") == "3"


def test_damage_is_eio_and_only_where_it_lies(store, mount):
    data = noise(2, 12 * MIB)
    put(store, "gpt", 1, files={"file": data})
    store.stop()
    for pack in (store.path / "packs").iterdir():
        packed = bytearray(pack.read_bytes())
        if (at := packed.find(data[9 * MIB :][:32])) >= 0:
            packed[at] ^= 1
            pack.write_bytes(packed)
    with open(mount.path / "gpt/1/file", "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        assert file.read(6 * MIB) == data[: 6 * MIB]
        assert failure(os.pread, file.fileno(), 10, 9 * MIB) == errno.EIO
        assert os.pread(file.fileno(), 10, 12 * MIB - 10) == data[-10:]
    assert "gpt@1" in mount.log and "damaged" in mount.log


def test_a_daemon_that_hangs_is_eio_until_it_answers(store, tmp_path):
    data = noise(3, MIB)
    put(store, "gpt", 1, files={"file": data})
    with mounted(store, tmp_path / "runs", "--timeout", 1) as mount:

        def patiently(function, *arguments):
            try:
                return function(*arguments)
            except OSError:  # a busy machine can take a second too
                time.sleep(0.1)

        with wait_until(lambda: patiently(open, mount.path / "gpt/1/file", "rb"), "open") as file:
            os.kill(store.pid, signal.SIGSTOP)
            assert failure(file.read, 10) == errno.EIO
            assert failure(os.listdir, mount.path) == errno.EIO
            os.kill(store.pid, signal.SIGCONT)
            assert wait_until(lambda: patiently(os.pread, file.fileno(), MIB, 0), "read") == data
        assert "timed out" in mount.log
        os.kill(store.pid, signal.SIGSTOP)


def test_a_signal_ends_it_though_a_file_and_a_folder_are_open(store, tmp_path):
    put(store, "gpt", 1, files={"file": b"text"})
    with mounted(store, tmp_path / "runs") as mount:
        held = [os.open(mount.path / name, os.O_RDONLY) for name in ("gpt/1", "gpt/1/file")]
        assert os.read(held[1], 10) == b"text"
    for descriptor in held:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def test_unmounting_ends_it(mount):
    subprocess.run([*mount.enter(), "fusermount3", "-u", mount.folder], check=True)
    assert mount.process.wait(60) == 0


def test_what_keeps_it_from_mounting_is_named(store, tmp_path):
    put(store, "gpt", 1)
    assert "is not empty" in store.ckpt("mount", tmp_path, status=2).stderr
    assert "nobody-at-all" in store.ckpt("mount", "m", "--owner", "nobody-at-all", status=2).stderr
    script = 'mount -t tmpfs none /dev && "$@"'
    command = [*UNSHARE, "sh", "-c", script, "-", BUILD / "ckpt", "mount", tmp_path / "runs"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "no /dev/fuse" in done.stderr and "ckpt get" in done.stderr
