"""Files go in through `ckpt put` and come back through `ckpt get`, byte for byte."""

import contextlib
import hashlib
import json
import os
import random
import resource
import signal
import socket
import struct
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness import BUILD, PATIENCE_S, SAMPLES, folder_bytes, wait_until

MIB = 1 << 20
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


def snapshot(folder):
    """Every name under a folder, with its permission bits and its contents."""
    return {
        str(path.relative_to(folder)): (
            path.stat().st_mode & 0o7777,
            hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None,
        )
        for path in Path(folder).rglob("*")
    }


def make(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def write_safetensors(path, tensors):
    header, at = {}, 0
    for name, data in tensors.items():
        offsets = [at, at := at + len(data)]
        header[name] = {"dtype": "I32", "shape": [len(data) // 4], "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(tensors.values()))
    return path


def read_safetensors(path):
    """The bytes of each tensor, by name."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    del header["__metadata__"]
    body = data[start:]
    return {name: body[slice(*entry["data_offsets"])] for name, entry in header.items()}


def write_pytorch(path, tensors):
    """As torch.save writes a dict of int32 vectors."""

    def text(value):
        return b"X" + struct.pack("<I", len(value)) + value.encode()

    pickled = bytearray(b"\x80\x02}(")
    for index, (name, data) in enumerate(tensors.items()):
        count = b"J" + struct.pack("<i", len(data) // 4)
        storage = b"(" + text("storage") + b"ctorch\nIntStorage\n" + text(str(index))
        pickled += text(name) + b"ctorch._utils\n_rebuild_tensor_v2\n("
        pickled += storage + text("cpu") + count + b"tQK\x00" + count + b"\x85K\x01\x85\x89"
        pickled += b"ccollections\nOrderedDict\n)RtR"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled + b"u.")
        for index, data in enumerate(tensors.values()):
            archive.writestr(f"archive/data/{index}", data)
        archive.writestr("archive/version", "3\n")
    return path


def round_trip(store, path, out, **options):
    put = store.ckpt("put", "--", "run", path, **options)
    store.ckpt("get", "run", out, **options)
    return put


def assert_nothing_stored(store):
    listing = store.ckpt("ls", "--json", "run", status=None)
    assert listing.returncode == 3 or json.loads(listing.stdout) == []


def limited(which, limit):
    return {"preexec_fn": lambda: resource.setrlimit(which, (limit, limit))}


def test_every_sample_comes_back_after_a_restart(store, tmp_path):
    samples = sorted(SAMPLES.glob("*/*"))
    assert {SAMPLES / name for name in EXPECTED if name.count("/") == 1} <= set(samples)
    for step, sample in enumerate(samples):
        put = store.ckpt("put", "run", sample, "--step", step)
        assert not put.stderr or "NaN" in put.stderr
    store.stop()
    for step, sample in enumerate(samples):
        out = tmp_path / str(step)
        store.ckpt("get", f"run@{step}", out)
        if sample.is_dir():
            assert snapshot(out) == snapshot(sample), sample
        else:
            assert os.listdir(out) == [sample.name]
            assert (out / sample.name).read_bytes() == sample.read_bytes(), sample


def test_the_same_weights_in_two_formats_are_stored_once(store, tmp_path, seed):
    generator = random.Random(seed)
    sizes = [4 * generator.randrange(2_000, 20_000) for _ in range(40)] + [3 * MIB + 4]
    tensors = {f"layer.{i}": generator.randbytes(size) for i, size in enumerate(sizes)}
    first = write_pytorch(tmp_path / "model.pt", tensors)
    second = write_safetensors(tmp_path / "model.safetensors", dict(reversed(tensors.items())))

    assert store.json("put", "run", first)["new_bytes"] >= sum(sizes)
    packs = folder_bytes(store.path / "packs")
    assert store.json("put", "run", second)["new_bytes"] < sum(sizes) / 100
    assert folder_bytes(store.path / "packs") - packs < sum(sizes) / 100
    for step, path in enumerate([first, second]):
        store.ckpt("get", f"run@{step}", tmp_path / "out")
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("inline", ["0", "1"])
def test_files_larger_than_every_buffer_come_back(store, tmp_path, seed, inline):
    generator = random.Random(seed)
    sizes = [19 * MIB + 4, 0, 4, 15 * MIB] + [8] * 3000
    tensors = {str(i): generator.randbytes(size) for i, size in enumerate(sizes)}
    folder = make(tmp_path / "in", {"a": generator.randbytes(2 * MIB + 1), "z": b"last"})
    write_pytorch(folder / "model.pt", tensors)
    env = store.env | {"CKPT_INLINE": inline}
    assert round_trip(store, folder, tmp_path / "out", env=env).stderr == ""
    assert snapshot(tmp_path / "out") == snapshot(folder)
    store.ckpt("export", "run", tmp_path / "all.safetensors", env=env)
    assert read_safetensors(tmp_path / "all.safetensors") == tensors


@pytest.mark.parametrize("name", ["train_state.pt", "checkpoint-3/model.safetensors"])
def test_a_truncated_checkpoint_is_stored_with_a_warning(store, tmp_path, name):
    data = (SAMPLES / "torch" / name).read_bytes()
    folder = make(tmp_path / "in", {name: data[: len(data) // 2]})
    put = round_trip(store, folder, tmp_path / "out")
    assert "warning" in put.stderr and name in put.stderr
    assert snapshot(tmp_path / "out") == snapshot(folder)


def test_unknown_and_empty_files_and_folders_come_back_in_silence(store, tmp_path, seed):
    files = {"noise.dat": b"?" + random.Random(seed).randbytes(70_000), "a/empty": b"", "z": b""}
    folder = make(tmp_path / "in", files)
    (folder / "a" / "b" / "hollow").mkdir(parents=True)
    assert round_trip(store, folder, tmp_path / "new" / "out").stderr == ""
    assert snapshot(tmp_path / "new" / "out") == snapshot(folder)


def test_an_empty_folder_is_stored_with_a_warning(store, tmp_path):
    (tmp_path / "in").mkdir()
    assert "holds nothing" in round_trip(store, tmp_path / "in", tmp_path / "out").stderr
    assert os.listdir(tmp_path / "out") == []


def test_permission_bits_come_back_but_not_setuid(store, tmp_path):
    modes = {"run.sh": 0o6755, "secret": 0o400, "locked/open": 0o666, "locked": 0o550}
    folder = make(tmp_path / "in", {name: b"x" for name in modes if name != "locked"})
    for name, mode in modes.items():
        (folder / name).chmod(mode)
    round_trip(store, folder, tmp_path / "out", umask=0o077)
    got = {name: mode for name, (mode, _) in snapshot(tmp_path / "out").items()}
    assert got == {name: mode & 0o777 for name, mode in modes.items()}


def test_links_are_stored_as_what_they_lead_to(store, tmp_path):
    make(tmp_path / "blobs", {"3f9a": b"weights", "extra/vocab": b"words"})
    folder = tmp_path / "snapshots" / "main"
    folder.mkdir(parents=True)
    (folder / "model").symlink_to("../../blobs/3f9a")
    (folder / "tokenizer").symlink_to("../../blobs/extra")
    round_trip(store, folder, tmp_path / "out")
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))
    assert (tmp_path / "out" / "model").read_bytes() == b"weights"
    assert (tmp_path / "out" / "tokenizer" / "vocab").read_bytes() == b"words"

    round_trip(store, folder / "model", tmp_path / "single")
    assert (tmp_path / "single" / "model").read_bytes() == b"weights"


def bind_socket(path):
    with socket.socket(socket.AF_UNIX) as listener, contextlib.chdir(path.parent):
        listener.bind(path.name)


@pytest.mark.parametrize(
    ("create", "words"),
    [
        (lambda path: path.symlink_to("nowhere"), "link to nowhere"),
        (lambda path: path.symlink_to(path.name), "leads to no file"),
        (lambda path: path.symlink_to("."), "folder that holds it"),
        (lambda path: path.symlink_to("../.."), "folder that holds it"),
        (lambda path: path.symlink_to(os.devnull), "a device"),
        (os.mkfifo, "a FIFO"),
        (bind_socket, "a socket"),
    ],
)
def test_what_is_no_file_or_folder_is_refused_by_name(store, tmp_path, create, words):
    folder = make(tmp_path / "in", {"sub/fine": b"x"})
    create(folder / "sub" / "odd")
    refusal = store.ckpt("put", "run", folder, status=2).stderr
    assert "in/sub/odd" in refusal and words in refusal
    assert_nothing_stored(store)


def test_a_fifo_given_as_the_path_does_not_block(store, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "a FIFO" in store.ckpt("put", "run", tmp_path / "pipe", status=2).stderr


def test_the_store_is_never_put_into_itself(store, tmp_path, tmp_path_factory):
    make(tmp_path, {"weights": b"x"})
    out = tmp_path_factory.mktemp("out")
    assert "is the store" in round_trip(store, tmp_path, out).stderr
    assert os.listdir(out) == ["weights"]
    assert "store itself" in store.ckpt("put", "run", store.path, status=2).stderr


def test_a_file_that_changes_during_put_is_an_error(store, tmp_path):
    path = make(tmp_path, {"growing": b"x" * 100_000}) / "growing"
    daemon = store.start()
    daemon.send_signal(signal.SIGSTOP)
    command = [BUILD / "ckpt", "put", "run", path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as put:

        def has_it_open():
            with contextlib.suppress(FileNotFoundError):
                return path in map(Path.readlink, Path(f"/proc/{put.pid}/fd").iterdir())

        wait_until(has_it_open, "put has opened the file")
        with path.open("ab") as file:
            file.write(b"more")
        daemon.send_signal(signal.SIGCONT)
        assert "growing changed" in put.communicate(timeout=PATIENCE_S)[1]
    assert put.returncode == 2
    assert_nothing_stored(store)


def test_odd_names_come_back(store, tmp_path):
    names = ["a:b", "k=v", "two words", "模型/é", "-rf", "..a/...", "a@b", "[x]*", "new\nline"]
    names += ["n" * 255, "/".join(["d" * 200] * 10), os.fsdecode(b"\xff\xfe"), "back\\slash"]
    folder = make(tmp_path / "in", {name: os.fsencode(name) for name in names})
    round_trip(store, folder, tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(folder)

    round_trip(store, "-rf", tmp_path / "dash", cwd=folder)
    assert os.listdir(tmp_path / "dash") == ["-rf"]


@pytest.mark.parametrize("run", ["../../up", "..", "-a:b=c d/模型", "r" * 300])
def test_a_run_name_never_becomes_a_path(store, tmp_path, run):
    folder = make(tmp_path / "in", {"w": b"x"})
    store.ckpt("put", "--", run, folder)
    store.ckpt("get", "--", run, tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(folder)
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "store"]


def test_the_name_gives_the_step(store, tmp_path):
    make(tmp_path, {"checkpoint-500/w": b"x", "step_700.pt": b"x", "resnet50": b"x"})
    assert store.json("put", "run", f"{tmp_path}/checkpoint-500//")["step"] == 500
    assert store.json("put", "run", tmp_path / "step_700.pt")["step"] == 700
    assert store.json("put", "run", tmp_path / "resnet50")["step"] == 701
    assert store.json("put", "run", ".", cwd=tmp_path / "checkpoint-500")["step"] == 500
    assert store.json("put", "run", tmp_path / "step_700.pt", "--step", 9)["step"] == 9


def test_more_files_than_descriptors_come_back(store, tmp_path):
    store.start()
    folder = make(tmp_path / "in", {f"{i % 7}/{i}": b"%d" % i for i in range(150)})
    round_trip(store, folder, tmp_path / "out", **limited(resource.RLIMIT_NOFILE, 32))
    assert snapshot(tmp_path / "out") == snapshot(folder)
    store.ckpt("get", "run", tmp_path / "out", "--force", **limited(resource.RLIMIT_NOFILE, 32))
    assert snapshot(tmp_path / "out") == snapshot(folder)


def test_one_taken_name_stops_get_before_it_writes_anything(store, tmp_path):
    store.ckpt("put", "run", make(tmp_path / "in", {"a": b"new", "sub/b": b"new", "z": b"new"}))
    out = make(tmp_path / "out", {"z": b"mine", "other": b"mine"})
    before = snapshot(out)
    assert "out/z already exists" in store.ckpt("get", "run", out, status=2).stderr
    assert snapshot(out) == before

    store.ckpt("get", "run", out, "--force")
    assert snapshot(out) == snapshot(tmp_path / "in") | {"other": before["other"]}


def test_get_follows_no_link_out_of_its_folder(store, tmp_path):
    store.ckpt("put", "run", make(tmp_path / "in", {"a": b"new", "sub/b": b"new"}))
    outside = make(tmp_path / "outside", {"a": b"theirs"})
    before = snapshot(outside)
    out = tmp_path / "out"
    out.mkdir()
    (out / "a").symlink_to(outside / "a")
    (out / "sub").symlink_to(outside)
    assert "out/sub is a link" in store.ckpt("get", "run", out, "--force", status=2).stderr

    (out / "sub").unlink()
    store.ckpt("get", "run", out, "--force")
    assert snapshot(out) == snapshot(tmp_path / "in")
    assert snapshot(outside) == before


def test_a_get_that_cannot_write_leaves_everything_as_it_was(store, tmp_path):
    files = {f"a/{i}": b"new" for i in range(80)} | {"b/large": bytes(2 * MIB)}
    store.ckpt("put", "run", make(tmp_path / "in", files))
    out = make(tmp_path / "out", {"a/0": b"old"})
    before = snapshot(tmp_path / "out")
    for folder in (out, tmp_path / "new" / "deep"):
        limit = limited(resource.RLIMIT_FSIZE, MIB)
        assert "b/large" in store.ckpt("get", "run", folder, "--force", status=2, **limit).stderr
    assert snapshot(out) == before
    assert not (tmp_path / "new").exists()


def test_a_damaged_tensor_is_named_and_no_file_appears(store, tmp_path, seed):
    weights = random.Random(seed).randbytes(2 * MIB)
    folder = make(tmp_path / "in", {"config": b"fine"})
    write_safetensors(folder / "model.safetensors", {"embedding": weights})
    store.ckpt("put", "run", folder)
    store.stop()
    pack = max((store.path / "packs").rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(data)

    assert "embedding" in store.ckpt("get", "run", tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()
    store.ckpt("get", "run", tmp_path / "out", "--only", "config")
    assert os.listdir(tmp_path / "out") == ["config"]


def test_only_picks_files_and_must_match(store, tmp_path):
    files = {"a.json": b"1", "x/y/b.json": b"2", "x/c.dat": b"3", "x-y/d": b"4", "z/e": b"5"}
    store.ckpt("put", "run", make(tmp_path / "in", files))
    store.ckpt("get", "run", tmp_path / "out", "--only", "*.json", "--only", "z")
    assert set(snapshot(tmp_path / "out")) == {"a.json", "x", "x/y", "x/y/b.json", "z", "z/e"}

    refusal = store.ckpt("get", "run", tmp_path / "none", "--only", "z", "--only", "*.pt", status=3)
    assert "*.pt" in refusal.stderr
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    "name",
    ["torch/views.pt", "torch/dcp_2_ranks", "torch/sharded_safetensors", "jax/deflated.npz"],
)
def test_export_has_the_same_tensors_from_disk_and_from_the_store(store, tmp_path, name):
    store.ckpt("put", "run", SAMPLES / name)
    store.ckpt("export", "run", tmp_path / "stored.safetensors")
    store.ckpt("export", SAMPLES / name, tmp_path / "disk.safetensors")
    got = read_safetensors(tmp_path / "stored.safetensors")
    assert got == read_safetensors(tmp_path / "disk.safetensors")
    for tensor in EXPECTED[name]:
        assert hashlib.sha256(got[tensor["key"]]).hexdigest() == tensor["sha256"], tensor["key"]


def test_export_prefixes_only_the_keys_that_two_files_share(store, tmp_path):
    write_safetensors(tmp_path / "a.safetensors", {"w": b"aaaa", "own": b"oooo"})
    write_pytorch(tmp_path / "b.pt", {"w": b"bbbb"})
    out = tmp_path / "out" / "all.safetensors"
    store.ckpt("export", tmp_path, out)
    assert read_safetensors(out) == {"a.safetensors.w": b"aaaa", "own": b"oooo", "b.pt.w": b"bbbb"}
