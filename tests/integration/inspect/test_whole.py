"""A reader accounts for every byte: it reads all of a file, or the commands that need all fail."""

import collections
import io
import json
import pickle
import shutil
import zipfile

import ckptd
import numpy as np
import pytest
from harness import SAMPLES
from inspection import TORCH, assert_partly_read, differences, findings, noise, only, raw, tensors

TINY = SAMPLES / "tiny"


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def npz(**arrays):
    out = io.BytesIO()
    np.savez(out, **arrays)
    return out.getvalue()


def zipped(method=zipfile.ZIP_STORED, **members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def written(path, content):
    path.write_bytes(content)
    return path


WRITERS = {
    "npy": npy,
    "pickle": pickle.dumps,
    "pickle 2": lambda array: pickle.dumps(array, protocol=2),
}


@pytest.mark.parametrize("first", WRITERS)
@pytest.mark.parametrize("then", WRITERS)
def test_values_end_to_end_are_a_list(store, tmp_path, first, then):
    head = WRITERS[first](noise(0, 4)) + WRITERS[then](np.array({"epoch": 1}))
    sound = written(tmp_path / "a.eqx", head + WRITERS[then](noise(1, 2, 3)))
    spoilt = written(tmp_path / "b.eqx", head + WRITERS[then](np.full((2, 3), np.nan, "f4")))
    assert raw(store, sound, "2") == noise(1, 2, 3).tobytes()
    assert differences(store, sound, spoilt) == only(changed=["2"])
    assert (findings(store, sound), findings(store, spoilt)) == ([], [("nan", "2")])
    assert store.json("export", sound, tmp_path / "out.safetensors")["tensors"] == 2
    cut = written(tmp_path / "cut.eqx", sound.read_bytes()[:-9])
    assert findings(store, cut) == [("truncated", "")]


ONE_OF_EACH = ["torch/legacy.pt", "*/*.msgpack", "*/*.bson"]


@pytest.mark.parametrize("pattern", ONE_OF_EACH)
def test_other_formats_are_read_end_to_end_too(store, tmp_path, pattern):
    sample = min(SAMPLES.glob(pattern))
    twice = written(tmp_path / sample.name, sample.read_bytes() * 2)
    keys = [f"{i}.{key}" for i in (0, 1) for key in tensors(store, sample)]
    assert keys and list(tensors(store, twice)) == keys


@pytest.mark.parametrize("pattern", [*ONE_OF_EACH, "torch/views.pt", "tiny/*/*.np[yz]"])
def test_bytes_after_the_last_value_are_not_passed_over(store, tmp_path, pattern):
    sample = min(SAMPLES.glob(pattern))
    path = written(tmp_path / sample.name, sample.read_bytes() + b"more than was read")
    assert_partly_read(store, path, "18 bytes")
    assert tensors(store, path).keys() == tensors(store, sample).keys()


def tagged_dict():
    state = collections.OrderedDict(w=noise(0, 2))
    state.ema = noise(1, 2)
    return pickle.dumps(state)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.npz", npz(w=noise(0, 2)) + npz(w=noise(1, 2)), "end to end"),
        ("a.pt", (TINY / "torch/zip.pt").read_bytes() * 2, "end to end"),
        ("a.npz", zipped(**{"w.npy": npy(noise(0, 2)) * 2}), 'of member "w.npy"'),
        ("a.npz", zipped(zipfile.ZIP_DEFLATED, **{"w.npy": npy(np.array({})) * 2}), "of member"),
        ("a.pt", zipped(**{"a/data.pkl": b"\x80\x02}.", "a/data/0": b"1234"}), "not read"),
        ("a.pt", zipped(**{"a/data.pkl": b"\x80\x02}." * 2}), "of member"),
        ("a.pkl", tagged_dict(), "attributes"),
        ("a.pkl", pickle.dumps({"w": 1}, protocol=0), "protocol 0"),
    ],
    ids=range(8),
)
def test_what_is_not_read_is_reported(store, tmp_path, name, content, words):
    assert_partly_read(store, written(tmp_path / name, content), words)


@pytest.mark.unsanitized("loads libckpt into Python")
def test_partly_read_file_is_stored_but_does_not_load(store, tmp_path):
    store.ckpt("put", "run", written(tmp_path / "a.pkl", tagged_dict()))
    store.ckpt("get", "run", tmp_path / "back")
    assert (tmp_path / "back/a.pkl").read_bytes() == tagged_dict()
    with ckptd.Run("run", store=store.path) as run, pytest.raises(Exception, match="attributes"):
        run.load()


@pytest.mark.parametrize("first", ["w.npy", "a/data.pkl"])
def test_other_members_of_an_archive_are_compared(store, tmp_path, first):
    members = {first: npy(noise(0, 2)) if first == "w.npy" else b"\x80\x02}.", "folder/": b""}
    a, b = (written(tmp_path / x, zipped(**members, note=x)) for x in "ab")
    assert findings(store, a) == []
    assert differences(store, a, b) == only(changed=["note"])


def test_numpy_scalars_are_keys_by_their_value(store, tmp_path):
    keys = [np.int8(-3), np.float32(0.5), np.str_("aé€😀"), (np.uint16(7), np.True_)]
    plain = [-3, 0.5, "aé€😀", (7, True)]
    a, b = (
        written(tmp_path / name, pickle.dumps(dict.fromkeys(each, 1)))
        for name, each in (("a.pkl", keys), ("b.pkl", plain))
    )
    assert store.json("diff", a, b)["same"] == 4


def test_member_that_fails_its_crc_is_not_copied(store, tmp_path):
    content = npz(good=noise(0, 4), bad=np.float32([1, 2])).replace(b"\0\0\x80?", b"\1\0\x80?")
    path, out = written(tmp_path / "a.npz", content), tmp_path / "out.safetensors"
    store.ckpt("put", "run", path)
    for src in (path, "run"):
        assert findings(store, src) == [("damaged", "bad")]
        assert "CRC" in store.ckpt("edit", src, "--into", "copy", status=2).stderr
        for options in ([], ["--only", "bad"]):
            assert "CRC" in store.ckpt("export", src, out, *options, status=2).stderr
    assert store.json("export", path, out, "--only", "good")["tensors"] == 1


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(TORCH / "sharded_safetensors", tmp_path / "model")


def test_shards_without_an_index_are_counted_by_their_names(store, sharded):
    (sharded / "model.safetensors.index.json").unlink()
    assert findings(store, sharded) == []
    (sharded / "model-00003-of-00003.safetensors").unlink()
    assert_partly_read(store, sharded, "only 2 are here", kind="missing-file")


def test_index_must_find_all_that_it_lists(store, tmp_path, sharded):
    path, out = sharded / "model.safetensors.index.json", tmp_path / "out.safetensors"
    index = json.loads(path.read_text())
    index["weight_map"]["model.gone"] = index["weight_map"]["model.norm.weight"]
    path.write_text(json.dumps(index))
    assert_partly_read(store, sharded, "model.gone", kind="inconsistent")
    store.ckpt("export", sharded, out, "--only", "model", status=2)
    assert store.json("export", sharded, out, "--only", "model.norm")["tensors"] == 1

    index["weight_map"]["model.gone"] = written(sharded / "rest.dat", b"no known format").name
    path.write_text(json.dumps(index))
    assert_partly_read(store, sharded, "rest.dat", kind="damaged")


def test_file_that_no_reader_opens_counts_unless_it_is_compared_or_left_out(
    store, tmp_path, sharded
):
    written(sharded / "head.ckpt", b"\x89HDF\r\n\x1a\n" + bytes(600))
    out = tmp_path / "out.safetensors"
    assert "HDF5" in store.ckpt("export", sharded, out, status=2).stderr
    store.ckpt("export", sharded, out, "--only", "model")
    store.ckpt("diff", sharded, out, status=2)
    store.ckpt("diff", sharded, sharded)


@pytest.mark.parametrize("sample", ["torch/dcp_2_ranks", "jax/orbax_default", "jax/orbax_no_ocdbt"])
def test_files_inside_a_folder_of_a_framework_are_compared(store, tmp_path, sample):
    for seed, name in enumerate("ab"):
        extra = shutil.copytree(SAMPLES / sample, tmp_path / name) / "extra"
        extra.mkdir()
        written(extra / "head.npz", npz(head=noise(seed, 2)))
        written(extra / "vocabulary.txt", name.encode())
    report = store.json("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert [change["key"] for change in report["changed"]] == ["head"]
    assert report["files"] == {"added": [], "removed": [], "changed": ["extra/vocabulary.txt"]}
