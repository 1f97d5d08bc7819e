"""ckpt average equals NumPy's in float64, rounded once."""

import ml_dtypes
import numpy as np
import pytest
from inspection import (
    TORCH,
    noise,
    raw,
    read_safetensors,
    rounded_once,
    tensors,
    value,
    write_pickle,
)

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
FLOATS += [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz]


def mean(arrays, weights=None):
    stacked = np.stack(arrays).astype(np.float64)
    return rounded_once(np.average(stacked, axis=0, weights=weights), arrays[0].dtype)


def put(store, tmp_path, step, state, *options):
    store.ckpt("put", "run", write_pickle(tmp_path / "a.pkl", state), "--step", step, *options)


@pytest.mark.parametrize("weights", [None, [0.1, 3, 0, 1.7]])
def test_floats_are_rounded_once_and_the_rest_is_the_newests(store, tmp_path, seed, weights):
    states, paths = [], []
    for step in 20, 40, 10, 30:
        floats = {np.dtype(t).name: noise(seed + step, 70, 30).astype(t) for t in FLOATS}
        floats["strided"] = noise(seed + step, 30, 70).T
        rest = {"count": np.arange(step), "lr": step / 7, "empty": np.zeros((0, 2))}
        states.append(floats | rest | {"complex": noise(step, 8).view(np.complex64)})
        paths.append(write_pickle(tmp_path / f"step_{step}.pkl", states[-1]))
    options = ["--weights", ", ".join(map(str, weights))] if weights else []
    report = store.json("average", *paths, "--into", "mean", *options)

    assert report["checkpoint"]["step"] == 40
    for key in floats:
        assert raw(store, "mean", key) == mean([s[key] for s in states], weights).tobytes(), key
    parts = [state["complex"].view(np.float32) for state in states]
    assert raw(store, "mean", "complex") == mean(parts, weights).tobytes()
    assert value(store, "mean", "count") == list(range(40))
    assert value(store, "mean", "lr") == 40 / 7


def test_last_follows_the_line_and_passes_over_what_diverged(store, tmp_path):
    for step, number in (1, 1), (2, 2), (9, 90), (3, 30), (3, 4), (4, np.nan), (5, 8):
        put(store, tmp_path, step, {"weight": np.full(2, number, "f4")}, "--metric", "loss=1")
    report = store.json("average", "run", "--last", 3, "--weights=2,1,1", "--into", "mean")
    assert [each["source"] for each in report["sources"]] == ["run@2", "run@3", "run@5"]
    assert report["checkpoint"]["metrics"] == {}
    assert value(store, "mean", "weight") == [4, 4]

    store.ckpt("average", "run@2", "--last", 2, "--into", "early")
    assert value(store, "early", "weight") == [1.5, 1.5]
    assert "only 4" in store.ckpt("average", "run", "--last=5", "--into=x", status=3).stderr
    assert "another run" in store.ckpt("average", "run", "--last=2", "--into=run", status=2).stderr


def test_only_keeps_those_keys_and_a_tie_must_be_in_every_source(store, tmp_path):
    large = [noise(step, 2100, 2100) for step in (1, 2)]  # more than one batch
    for step, big in enumerate(large):
        a, b = noise(step, 4), noise(step + 5, 4)
        model = {"a": a, "tied": a, "b": b, "tied_later": b if step else -b, "big": big}
        put(store, tmp_path, step, {"parts": [noise(0, step + 1), model], "step": step, "x": 1})
    store.ckpt("average", "run@0", "run@1", "--into=mean", "--only=parts.1", "--only=step")

    ties = {key: each.get("tied_to") for key, each in tensors(store, "mean").items()}
    assert ties == {f"parts.1.{name}": None for name in model} | {"parts.1.tied": "parts.1.a"}
    assert raw(store, "mean", "parts.1.tied_later") == mean([-noise(5, 4), b]).tobytes()
    assert raw(store, "mean", "parts.1.big") == mean(large).tobytes()
    assert value(store, "mean", "step") == 1
    store.ckpt("cat", "mean", "x", status=3)


def test_folders_give_a_model_folder_however_they_are_sharded(store, tmp_path):
    sharded = tmp_path / "checkpoint-3"
    store.ckpt("export", TORCH / "checkpoint-3", f"{sharded}/", "--max-shard-size=5kB")
    older = TORCH / "sharded_safetensors"
    assert (
        "tells none"
        in store.ckpt("average", older, sharded, "--last=2", "--into=x", status=2).stderr
    )
    oldest = tmp_path / "checkpoint-1"
    oldest.symlink_to(older)
    store.ckpt("average", TORCH / "checkpoint-4", oldest, sharded, "--last=2", "--into", "mean")

    store.ckpt("get", "mean@4", out := tmp_path / "out")
    assert (out / "config.json").read_bytes() == (TORCH / "checkpoint-4/config.json").read_bytes()
    assert not (out / "optimizer.pt").exists()
    each = [read_safetensors(TORCH / f"checkpoint-{step}/model.safetensors") for step in (3, 4)]
    expected = {key: mean([each[0][key], each[1][key]]) for key in each[0]}
    np.testing.assert_equal(read_safetensors(out / "model.safetensors"), expected)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"w": noise(0, 2), "extra": noise(0, 1)}, '"m.extra" is float32 [1] in'),
        ({}, '"m.w" is float32 [2] in'),
        ({"w": noise(0, 3)}, "float32 [3]"),
        ({"w": np.zeros(2, np.float16)}, "float16 [2]"),
        ({"w": np.zeros(2, np.int32)}, "int32 [2]"),
    ],
)
def test_a_mismatch_names_its_key_in_either_order(store, tmp_path, other, words):
    a = write_pickle(tmp_path / "a.pkl", {"m": {"w": noise(0, 2)}, "b": noise(0, 2)})
    b = write_pickle(tmp_path / "b.pkl", {"m": other, "b": noise(0, 2)})
    for pair in (a, b), (b, a):
        said = store.ckpt("average", *pair, "--into", "mean", status=2).stderr
        assert words in said and '"m.' in said
    assert not store.path.exists()


@pytest.mark.parametrize("weights", ["1", "1,2,3", "1,", "1,x", "1,-2", "0,0", "1,nan", ""])
def test_bad_weights_are_refused(store, weights):
    pair = TORCH / "checkpoint-3", TORCH / "checkpoint-4"
    said = store.ckpt("average", *pair, "--into=mean", f"--weights={weights}", status=2).stderr
    assert "--weights" in said
