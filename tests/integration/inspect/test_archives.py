"""Checkpoints inside tar, gzip and zip read as they do outside, and other formats are named."""

import gzip
import io
import json
import pickle
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest
from harness import SAMPLES, capped
from inspection import TORCH, differences, findings, noise, only, raw, tensors, value
from series import MIB

OTHER = SAMPLES / "other"
STATE = TORCH / "train_state.pt"


def tarred(members, **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", **options) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def written(path, content):
    path.write_bytes(content)
    return path


def causes(store, src):
    return [(each["kind"], each["message"]) for each in store.json("doctor", src, status=1)]


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.pt.gz", gzip.compress),
        ("two_streams.gz", lambda x: gzip.compress(x[:999]) + gzip.compress(x[999:]) + bytes(9)),
        ("a.tar.gz", lambda x: gzip.compress(tarred({"é" * 200 + "/a.pt": x}))),
        ("a.tar", lambda x: tarred({"d" * 120 + "/a.pt": x}, format=tarfile.USTAR_FORMAT)),
    ],
    ids=["gzip", "streams", "pax", "ustar"],
)
def test_a_packed_file_equals_the_plain_one(store, tmp_path, name, pack):
    path = written(tmp_path / name, pack(STATE.read_bytes()))
    assert not store.ckpt("put", "run", path, "--step", 0).stderr.count("warning")
    for src in (path, "run"):
        store.ckpt("diff", src, STATE)
        assert findings(store, src) == []
    store.ckpt("get", "run", tmp_path / "back")
    assert (tmp_path / "back" / name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("sample", ["torch/dcp_2_ranks", "jax/orbax_default", "deepspeed/stage3"])
def test_a_packed_folder_equals_the_plain_one(store, tmp_path, sample):
    folder = SAMPLES / sample
    subprocess.run(["tar", "-czf", tmp_path / "a.tgz", "-C", folder, "."], check=True)
    shutil.make_archive(tmp_path / "a", "zip", folder.parent, folder.name)
    for name in ("a.tgz", "a.zip"):
        assert store.json("diff", tmp_path / name, folder)["same"] >= len(tensors(store, folder))


def nemo(path, config):
    members = {"./model_config.yaml": config, "./model_weights.ckpt": STATE.read_bytes()}
    return written(path, tarred(members))


def test_every_member_of_an_archive_is_compared(store, tmp_path):
    a, b = nemo(tmp_path / "a.nemo", b"layers: 2"), nemo(tmp_path / "b.nemo", b"layers: 3")
    assert tensors(store, a).keys() == tensors(store, STATE).keys()
    assert differences(store, a, b) == only(changed=["model_config.yaml"])


def test_tensors_in_a_tar_are_stored_once_with_those_outside(store, tmp_path):
    np.save(plain := tmp_path / "w.npy", noise(0, 100_000))
    store.ckpt("put", "plain", plain)
    store.ckpt("put", "packed", written(tmp_path / "a.tar", tarred({"w.npy": plain.read_bytes()})))
    usage = store.json("du", "packed")
    assert usage["shared_bytes"] == usage["disk_bytes"] > 300_000


def test_a_large_gzip_file_is_read_in_any_order(store, tmp_path):
    arrays = {name: np.arange(MIB, dtype="i4") // 64 * at for at, name in enumerate("abc", 1)}
    path = written(tmp_path / "a.pkl.gz", gzip.compress(pickle.dumps(arrays), 1))
    backwards = written(tmp_path / "b.pkl", pickle.dumps(dict(reversed(arrays.items()))))
    assert store.json("diff", path, backwards)["same"] == 3


def test_a_hard_link_is_its_target(store):
    for name in ("gnu.tar", "pax.tar"):
        assert (
            raw(store, OTHER / "packed" / name, "", "--file", "tied.npy") == noise(0, 2).tobytes()
        )


def test_damage_to_an_archive_is_called_what_it_is(store, tmp_path):
    tar, packed = tarred({"a.pt": STATE.read_bytes()}), gzip.compress(STATE.read_bytes())
    for name, content, kind in [
        ("cut.nemo", tar[:2000], "truncated"),
        ("cut.pt.gz", packed[:-3], "truncated"),
        ("header.nemo", b"b" + tar[1:], "damaged"),
        ("crc.pt.gz", packed[:-8] + bytes(4) + packed[-4:], "damaged"),
        ("member.tar", tarred({"a.pt": STATE.read_bytes()[:2000]}), "truncated"),
        ("twice.tar", tar * 2, "unsupported"),
    ]:
        assert findings(store, written(tmp_path / name, content)) == [(kind, "")], name


@pytest.mark.unsanitized("caps memory below what ASan maps")
def test_archives_past_their_limits_are_refused(store, tmp_path):
    nested = STATE.read_bytes()
    for _ in range(3):
        nested = tarred({"a.nemo": nested})
    assert findings(store, written(tmp_path / "three.nemo", nested)) == []
    for name, content, words in [
        ("four.nemo", tarred({"a.nemo": nested}), "more than 3 deep"),
        ("name.nemo", tarred({"n" * 4096: b""}), "longer than 4095"),
        ("header.nemo", tarred({"n" * MIB: b""}), "larger than 1 MiB"),
        ("bomb.pt.gz", gzip.compress(bytes(MIB)) * 2000, "more than 100 times"),
        ("line.eqx", b"{" + b" " * MIB + b"}", "longer than 1 MiB"),
    ]:
        path = written(tmp_path / name, content)
        (finding,) = store.json("doctor", path, status=1, **capped(48 * MIB))
        assert finding["kind"] == "too-large" and words in finding["message"]


def test_gguf_has_its_metadata_and_counts_its_shards(store, tmp_path):
    values = {
        each["key"]: each["value"] for each in store.json("show", OTHER / "model.gguf")["values"]
    }
    assert values == {
        "general.architecture": "llama",
        "general.alignment": 64,
        "tokenizer.ggml.tokens": ["a", "é"],
        "tokenizer.ggml.scores": [0.5, -1.0],
        "test.negative": -3,
        "test.flag": True,
        "test.nested.0": [1, 2],
        "test.nested.1": [3],
    }
    (folder := tmp_path / "split").mkdir()
    shutil.copy(OTHER / "model.gguf", folder / "llama-q8-00001-of-00002.gguf")
    assert findings(store, folder) == [("missing-file", "")]


@pytest.mark.parametrize("name", json.loads((OTHER / "expected.json").read_text()))
def test_a_sound_file_of_another_library_is_sound_and_can_be_copied(store, name):
    store.ckpt("put", "run", OTHER / name, "--step", 0)
    assert findings(store, OTHER / name) == findings(store, "run") == []
    assert store.json("diff", "run", OTHER / name)["same"]
    store.ckpt("edit", "run", "--into", "tree")
    assert len(store.json("show", "tree")["tensors"]) == len(store.json("show", "run")["tensors"])


def test_the_arrays_of_a_long_joblib_file_are_not_taken_for_opcodes(store, tmp_path):
    """Before version 1.2, joblib put no padding in front of an array."""
    wrapper = (
        b"cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}(\x8c\5shapeK\5\x85"
        b"\x8c\5dtypecnumpy\ndtype\n\x8c\2u1\x85Rub"
    )
    content = b"\x80\4(" + b"N0" * 40_000 + wrapper + b"B\xff\xff\xff\x7f" + b"t."
    assert value(store, written(tmp_path / "a.pkl", content), "0") == [66, 255, 255, 255, 127]


FOREIGN = {
    "model.keras": ((OTHER / "model.keras").read_bytes(), "an HDF5 file"),
    "model.onnx": ((OTHER / "model.onnx").read_bytes(), "an ONNX model"),
    "onnx.ckpt": ((OTHER / "model.onnx").read_bytes(), "an ONNX model"),
    "model.ckpt.data-00000-of-00001": (bytes(range(99)), "a TensorFlow checkpoint"),
    "model.ckpt.index": (b"\0\0\6\x08\1\x1a\2\x08\1" + bytes(99), "a TensorFlow checkpoint"),
    "model.jld2": (b"HDF5-based Julia Data Format, version 0.2.0\0", "a JLD2 file"),
    "model.pt.zst": (b"\x28\xb5\x2f\xfd" + bytes(9), "a zstd file"),
    "text.pt.gz": (gzip.compress(b"\x89HDF\r\n\x1a\n"), "an HDF5 file"),
    "code.tar": (tarred({"train.py": b"pass"}), "holds no checkpoint"),
}


def test_a_format_that_is_not_read_is_named_and_not_called_damaged(store, tmp_path):
    for name, (content, words) in FOREIGN.items():
        ((kind, message),) = causes(store, written(tmp_path / name, content))
        assert kind == "unsupported" and words in message, name


def test_other_files_are_findings_only_if_there_is_no_checkpoint(store, tmp_path):
    (folder := tmp_path / "model").mkdir()
    written(folder / "b.h5", b"\x89HDF\r\n\x1a\n" + bytes(600))
    with zipfile.ZipFile(folder / "code.zip", "w") as archive:
        archive.writestr("train.py", "pass")
    assert not store.ckpt("put", "run", folder, "--step", 0).stderr.count("warning")
    assert findings(store, folder) == findings(store, "run") == [("unsupported", "")] * 2
    shutil.copy(TORCH / "checkpoint-3/model.safetensors", folder)
    written(folder / "older.tar", tarred({"nan.pt": (TORCH / "nan.pt").read_bytes()}))
    assert findings(store, folder) == []
    for command in (("doctor", folder), ("export", folder, tmp_path / "out.safetensors")):
        notes = store.ckpt(*command).stderr
        assert "b.h5 is an HDF5 file" in notes and "older.tar is a tar archive" in notes


def test_a_conversion_beside_the_weights_is_no_part_of_them(store, tmp_path):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(OTHER / "model.gguf", folder)
    shutil.copy(TORCH / "checkpoint-3/training_args.bin", folder)
    assert "blk.0.weight" in tensors(store, folder)
    for name in ("model.keras", "program.pt2", "plain.joblib"):
        shutil.copy(OTHER / name, folder)
    weights = shutil.copy(TORCH / "checkpoint-3/model.safetensors", folder)
    assert tensors(store, folder).keys() == tensors(store, weights).keys()
    assert "model.gguf is a GGUF file" in store.ckpt("doctor", folder).stderr
