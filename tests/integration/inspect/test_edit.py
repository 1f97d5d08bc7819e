"""ckpt edit and export."""

import json
import re
import shlex

import ml_dtypes
import numpy as np
import pytest
from inspection import TORCH, findings, noise, raw, tensors, value, write_pickle


@pytest.fixture
def edited(store, tmp_path):
    """The tree that results, or the message of a failure."""

    def tree(state, *options, status=0):
        path = write_pickle(tmp_path / "state.pkl", state | {"w": noise(0, 2)})
        done = store.ckpt("edit", path, "--into", "out", *options, status=status)
        if status:
            store.ckpt("show", "out", status=3)
            return done.stderr
        result = value(store, "out", "")
        del result["w"]
        return result

    return tree


@pytest.mark.parametrize(
    ("before", "rename", "after"),
    [
        ({"module.a": 1, "submodule.a": 2}, "module=", {"a": 1, "submodule.a": 2}),
        ({"module.a.module.b": 1}, "module.=", {"a.b": 1}),
        ({"m": {"_orig_mod": {"a": 1}, "b": 2}}, "_orig_mod=", {"m": {"a": 1, "b": 2}}),
        ({"m": {"module.a": 1}, "module.b": 2}, "m.module=m", {"m": {"a": 1}, "module.b": 2}),
        ({"old": {"a.b": 1}, "z": 2}, "old=new", {"new": {"a.b": 1}, "z": 2}),
        ({"a.x": 1}, "a=a.b", {"a.b.x": 1}),
        ({"a": {"x": 1}}, "a=b.a", {"b": {"a": {"x": 1}}}),
        ({"a": {"x.v": 1}, "b": {"y": 2}}, "a.x=b.z", {"b": {"y": 2, "z.v": 1}}),
        ({"l": [{"a": 1}, {"a": 2}]}, "l.1.a=l.1.b", {"l": [{"a": 1}, {"b": 2}]}),
    ],
)
def test_rename_works_on_whole_components(edited, before, rename, after):
    assert json.dumps(edited(before, "--rename", rename)) == json.dumps(after)


@pytest.mark.parametrize(
    ("state", "option", "status", "words"),
    [
        ({"module.a": 1, "a": 2}, "--rename=module=", 2, 'collide as "a"'),
        ({"a": {"b": 1}, "c.b": 2}, "--rename=c=a", 2, 'collide as "a.b"'),
        ({"a": 1}, "--rename=a=", 2, "without a name"),
        ({"l": [1]}, "--rename=0=first", 2, "position"),
        ({"submodule.a": 1}, "--rename=module=", 3, "no key"),
        ({"a": 1}, "--rename=a", 2, "OLD=NEW"),
        ({"a": 1}, "--drop=b*", 3, "no key"),
        ({"a": 1}, "--set=b.*.step=1", 3, "no key"),
        ({"a": 1}, "--set=a=adam", 2, "quotes"),
        ({"a": np.int8([1])}, "--set=a=128", 2, "int8"),
        ({"a": np.int8([1])}, "--set=a=0.5", 2, "int8"),
    ],
)
def test_refused_edit_stores_nothing(edited, state, option, status, words):
    assert words in edited(state, option, status=status)


def test_drop_takes_subtrees_prefixes_and_items(edited):
    state = {"opt": {"a": 1}, "ema.x": 2, "ema2": 3, "l": [{"a": 0}, {"a": 1, "b": 2}]}
    options = "--drop=opt", "--drop=ema", "--drop=l.*.b", "--drop=l.0"
    assert edited(state, *options) == {"ema2": 3, "l": [{"a": 1}]}


def test_set_replaces_and_adds(edited):
    state = {"s": {"0": {"n": {"m": 1}}, "1": {"m": 1, "step": 2}}, "s.2.m": 1, "a=b": 0}
    assert edited(state, "--set=s.*.step=7", '--set=a=b="c=d"', '--set=new={"x": [null]}') == {
        "s": {"0": {"n": {"m": 1, "step": 7}}, "1": {"m": 1, "step": 7}},
        "s.2.m": 1,
        "s.2.step": 7,
        "a=b": "c=d",
        "new": {"x": [None]},
    }


@pytest.mark.parametrize("dtype", [np.int16, np.float64, np.float16, ml_dtypes.bfloat16])
def test_set_keeps_the_dtype_and_shape_of_a_tensor(store, edited, dtype):
    edited({"t": np.zeros((2, 3), dtype)}, "--set=t=-2051")
    assert raw(store, "out", "t") == np.full((2, 3), -2051.0).astype(dtype).tobytes()


@pytest.mark.parametrize("sample", ["no_step.pt", "orig_mod.pt"])
def test_the_doctors_advice_mends_the_checkpoint(store, sample):
    advice = store.json("doctor", TORCH / sample, status=1)[0]["advice"]
    options = shlex.split(re.search(r"`ckpt edit SRC --into RUN (.*)`", advice)[1])
    store.ckpt("edit", TORCH / sample, "--into", "mended", *options)
    assert findings(store, "mended@3") == []
    store.ckpt("diff", TORCH / "train_state.pt", "mended")


def test_dropping_the_bound_method_drops_its_tensors(store):
    store.ckpt("edit", TORCH / "scheduler_bound_method.pt", "--into=out", "--drop=anneal_func")
    assert findings(store, "out") == [] and store.json("ls", "out")[0]["logical_bytes"] == 0


def test_copy_shares_chunks_and_keeps_step_metrics_and_ties(store, tmp_path):
    weight = noise(0, 700_000)
    path = write_pickle(tmp_path / "a.pkl", {"x": noise(1, 99), "old": weight, "tied": weight})
    store.ckpt("put", "run", path, "--step=40", "--metric=loss=0.5", "--meta=commit=abc")
    result = store.json("edit", "run", "--into=out", "--rename=old=new", "--drop=x")
    assert result["new_bytes"] < 10_000
    (copy,) = store.json("ls", "out")
    assert (copy["step"], copy["metrics"]) == (40, {"loss": 0.5})
    assert copy["meta"] == {"commit": "abc", "edited_from": "run@40"}
    assert tensors(store, "out")["tied"]["tied_to"] == "new"
    assert set(tensors(store, "run")) == {"x", "old", "tied"}

    store.ckpt("rm", "--run", "run")
    store.ckpt("gc")
    assert raw(store, "out", "new") == weight.tobytes()


def test_edit_into_its_own_run_supersedes_the_step(store):
    store.ckpt("put", "run", TORCH / "orig_mod.pt", "--step=3")
    store.ckpt("policy", "run", "--keep-last=1")
    store.ckpt("edit", "run", "--into=run", "--rename=_orig_mod=")
    store.ckpt("diff", "run@3", TORCH / "train_state.pt")


def test_export_selects_keys_and_replaces_no_file_unasked(store, tmp_path):
    path = tmp_path / "out.safetensors"
    store.ckpt("export", TORCH / "dcp_2_ranks", path, "--only", "model.1.*")
    assert set(tensors(store, path)) == {"model.1.weight", "model.1.bias"}
    store.ckpt("export", TORCH / "views.pt", path, status=2)
    store.ckpt("export", TORCH / "views.pt", path, "--force", "--only=nothing", status=3)
    store.ckpt("export", TORCH / "views.pt", path, "--force")
    store.ckpt("diff", TORCH / "views.pt", path)


def test_export_does_not_write_safetensors_under_another_formats_name(store, tmp_path):
    path = write_pickle(tmp_path / "state.pkl", {"w": noise(0, 2)})
    before = path.read_bytes()
    assert ".safetensors" in store.ckpt("export", path, path, "--force", status=2).stderr
    assert path.read_bytes() == before


def test_edit_says_that_a_run_named_like_a_file_is_no_file(store):
    assert "not a file" in store.ckpt("edit", TORCH / "views.pt", "--into", "small.pt").stderr
    assert not store.ckpt("edit", TORCH / "views.pt", "--into", "small").stderr


def test_edit_of_the_current_folder_takes_the_step_from_its_name(store, tmp_path):
    folder = tmp_path / "checkpoint-70"
    folder.mkdir()
    write_pickle(folder / "state.pkl", {"w": noise(0, 2)})
    assert store.json("edit", ".", "--into", "out", cwd=folder)["checkpoint"]["step"] == 70
