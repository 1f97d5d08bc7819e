"""ckpt cat against NumPy."""

import io
import random
import subprocess

import ml_dtypes
import numpy as np
import pytest
from harness import BUILD, SAMPLES
from inspection import TORCH, noise, raw, value, write_pickle

NARROW_FLOATS = [np.float16, ml_dtypes.bfloat16] + [
    getattr(ml_dtypes, f"float8_{name}")
    for name in ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "e4m3", "e3m4", "e8m0fnu"]
]


def npy(store, src, key, *options):
    return np.load(io.BytesIO(store.ckpt("cat", src, key, "--npy", *options, text=False).stdout))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_bit_pattern_of_a_narrow_float_is_decoded(store, tmp_path, dtype):
    size = np.dtype(dtype).itemsize
    array = np.arange(256**size, dtype=f"u{size}").view(dtype)
    path = write_pickle(tmp_path / "a.pkl", {"x": array})
    np.testing.assert_array_equal([float(x) for x in value(store, path, "x")], array.astype(float))
    np.testing.assert_array_equal(npy(store, path, "x").astype(float), array.astype(float))


def test_integers_bools_and_complex_numbers_print_exactly(store, tmp_path):
    limits = [np.iinfo(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
    tree = {str(i.dtype): np.array([i.min, i.max], i.dtype) for i in limits}
    tree["bool"] = np.array([True, False])
    path = write_pickle(tmp_path / "a.pkl", tree | {"z": np.array([1 - 0.1j], np.complex64)})
    for key, array in tree.items():
        assert value(store, path, key) == array.tolist()
        assert npy(store, path, key).dtype == array.dtype
    assert store.ckpt("cat", path, "z").stdout == "[1.0-0.1j]\n"


def random_slice(rng, shape):
    def bound():
        return rng.choice([None, rng.randint(-40, 40)])

    index = [
        rng.randrange(-size, size)
        if rng.random() < 0.25
        else slice(bound(), bound(), rng.choice([None, 1, 2, 5, -1, -3]))
        for size in shape[: rng.randint(1, len(shape))]
    ]
    words = [f"{i.start}:{i.stop}:{i.step}" if isinstance(i, slice) else str(i) for i in index]
    return tuple(index), ",".join(words).replace("None", "")


@pytest.mark.parametrize(
    ("sample", "key"),
    [
        ("torch/views.pt", "transposed"),
        ("torch/dcp_2_ranks", "model.0.weight"),
        ("torch/dcp_2_ranks", "model.1.weight"),
        ("jax/orbax_manager", "params.dense.kernel"),
        ("jax/big_endian.npy", ""),
        ("julia/model-2021-07-14T22:10:34.674.bson", "extras.conv"),
    ],
)
def test_slices_are_those_of_python(store, seed, sample, key):
    rng = random.Random(seed)
    whole = npy(store, SAMPLES / sample, key)
    for index, text in [((..., -1), "...,-1")] + [
        random_slice(rng, whole.shape) for _ in range(25)
    ]:
        part = npy(store, SAMPLES / sample, key, f"--slice={text}")
        np.testing.assert_array_equal(part, whole[index], text, strict=True)


@pytest.mark.parametrize("text", ["33", "-34", "0,0,0", "::0", "a", "", "1:2:3:4", "...,...,0"])
def test_bad_slice_is_refused(store, text):
    done = store.ckpt("cat", TORCH / "views.pt", "base", f"--slice={text}", status=2)
    assert f'slice "{text}"' in done.stderr


def test_slice_reads_only_what_it_needs(store, tmp_path):
    array = noise(0, 2048, 1024)
    np.save(tmp_path / "big.npy", array)
    store.ckpt("put", "run", tmp_path / "big.npy")
    for src in (tmp_path / "big.npy", "run"):
        for text, index in {"1000:1002": np.s_[1000:1002], "::2047": np.s_[::2047]}.items():
            report = store.json("cat", src, "--slice", text)
            assert report["value"] == array[index].tolist()
            assert report["bytes_read"] < array.nbytes / 8


def test_large_tensor_shows_its_corners(store, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10_000).reshape(100, 100))
    lines = store.ckpt("cat", tmp_path / "a.npy").stdout.splitlines()
    assert lines[0] == "[[   0,    1,    2, ...,   97,   98,   99],"
    assert lines[3:5] == [" ...,", " [9700, 9701, 9702, ..., 9797, 9798, 9799],"]
    assert store.ckpt("cat", tmp_path / "a.npy", "--all").stdout.count(",") == 9999


def test_statistics_are_of_the_finite_elements(store, tmp_path):
    finite = np.append(noise(0, 5000) + 1000, 0)
    np.save(tmp_path / "a.npy", np.append(finite, [np.nan, np.inf, -np.inf]))
    stats = store.json("cat", tmp_path / "a.npy", "--stats")
    assert [stats[name] for name in ("count", "nan", "inf", "zeros")] == [5004, 1, 2, 1]
    for name in ("min", "max", "mean", "std"):
        assert stats[name] == pytest.approx(getattr(finite, name)())
    assert [bin["count"] for bin in stats["histogram"]] == np.histogram(finite)[0].tolist()
    assert store.json("cat", TORCH / "views.pt", "empty", "--stats")["mean"] is None


def test_values_and_subtrees(store):
    path = TORCH / "train_state.pt"
    assert store.ckpt("cat", path, "optimizer.param_groups.0.betas").stdout == "(0.9, 0.999)\n"
    assert "step_size: 2\n" in store.ckpt("cat", path, "scheduler").stdout
    assert raw(store, path, "step") == (3).to_bytes(8, "little")
    assert "needs a tensor" in store.ckpt("cat", path, "step", "--stats", status=2).stderr
    assert "no key" in store.ckpt("cat", path, "model.9.weight", status=3).stderr
    store.ckpt("cat", path, "step", "--raw", "--npy", status=2)


def test_ambiguous_key_says_how_to_choose(store, tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    write_pickle(folder / "a.pkl", {"x": 1, "a.b": 2, "a": {"b": 3}})
    write_pickle(folder / "b.pkl", {"x": 4, "y": 5})
    assert "a.pkl, b.pkl" in store.ckpt("cat", folder, "x", status=2).stderr
    assert (value(store, folder, "x", "--file", "b.pkl"), value(store, folder, "y")) == (4, 5)
    assert '["a", "b"]' in store.ckpt("cat", folder, "a.b", status=2).stderr
    assert value(store, folder, '["a.b"]') == 2
    assert "a.pkl, b.pkl" in store.ckpt("cat", folder, "x", "--file", "c", status=3).stderr


def test_a_key_that_is_nearly_right_is_suggested(store, tmp_path):
    path = write_pickle(tmp_path / "a.pkl", {"model": {"head": {"weight": np.eye(3)}}, "step": 1})
    for typed in ["model.head.wieght", "model/head/weight", "head.weight", "model.head.wei"]:
        assert 'mean "model.head.weight"?' in store.ckpt("cat", path, typed, status=3).stderr
    assert "lists its keys" in store.ckpt("cat", path, "optimizer", status=3).stderr
    assert "is dict" in store.ckpt("cat", path, "model", "--stats", status=2).stderr


def test_a_slice_may_keep_its_brackets(store, tmp_path):
    path = write_pickle(tmp_path / "a.pkl", {"x": np.eye(3)})
    np.testing.assert_array_equal(npy(store, path, "x", "--slice", "[0:2, 1]"), [0, 1])


@pytest.mark.parametrize("rewritten", [True, False])
def test_file_may_be_deleted_but_not_rewritten_while_it_is_read(store, tmp_path, rewritten):
    path = tmp_path / "a.npy"
    np.save(path, np.zeros(9 << 20, np.uint8))
    command = [BUILD / "ckpt", "cat", path, "--raw"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=store.env, **pipes) as cat:
        cat.stdout.read(1)  # it is now held up on the pipe, with its first block
        if rewritten:
            np.save(path, np.ones(9 << 20, np.uint8))
        else:
            path.unlink()
        _, said = cat.communicate()
    assert (cat.returncode != 0, b"changed while" in said) == (rewritten, rewritten)


def test_cut_array_of_records_is_not_read_as_shorter_records(store, tmp_path):
    path = tmp_path / "a.npy"
    records = np.ones(10, [("a", "<f4"), ("b", "<i8")])
    np.save(path, records)
    assert raw(store, path, "") == records.tobytes()
    path.write_bytes(path.read_bytes()[:-7])
    done = store.ckpt("cat", path, "--raw", status=None)
    assert done.returncode and "needs 120 bytes" in done.stderr


def test_deque_that_python_2_pickled_keeps_its_items(store, tmp_path):
    path = tmp_path / "a.pkl"
    path.write_bytes(b"\x80\x02}U\x01xccollections\ndeque\n](K\x01K\x02e\x85Rs.")
    assert value(store, path, "x") == [1, 2]
