"""ckpt diff, between sources of every kind."""

import pickle
import shutil

import numpy as np
import pytest
from command_line import row
from harness import SAMPLES
from inspection import TORCH, differences, noise, only, write_pickle


@pytest.fixture
def compare(store, tmp_path):
    def trees(before, after):
        paths = write_pickle(tmp_path / "a.pkl", before), write_pickle(tmp_path / "b.pkl", after)
        return differences(store, *paths)

    return trees


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("torch/train_state.pt", "torch/legacy.pt"),
        ("jax/fortran.npy", "jax/big_endian.npy"),
        ("jax/stored.npz", "jax/deflated.npz"),
        ("jax/orbax_default", "jax/orbax_zarr3"),
        ("torch/nan.pt", "torch/nan.pt"),
    ],
)
def test_one_state_in_two_encodings_is_equal(store, a, b):
    assert "0 changed" in store.ckpt("diff", SAMPLES / a, SAMPLES / b).stdout


def test_python_number_equals_the_array_that_orbax_made_of_it(store, tmp_path):
    tree = {"a": {"x": np.arange(4096), "y": np.arange(1024)}, "b": np.ones(8), "c": 42}
    orbax = SAMPLES / "jax/orbax_default"
    store.ckpt("diff", orbax, write_pickle(tmp_path / "a.pkl", tree))
    other = write_pickle(tmp_path / "b.pkl", tree | {"c": 43})
    assert differences(store, orbax, other) == only(changed=["c"])
    assert row(store.ckpt("show", orbax).stdout, "c", "int64", "42")


def test_sharded_set_equals_its_export(store, tmp_path):
    store.ckpt("export", TORCH / "sharded_safetensors", tmp_path / "one.safetensors")
    report = store.json("diff", TORCH / "sharded_safetensors", tmp_path / "one.safetensors")
    assert report["same"] == 20


def test_compile_prefix_is_one_line_of_renames(store):
    paths = TORCH / "orig_mod.pt", TORCH / "train_state.pt"
    found = differences(store, *paths)
    assert found == only(renamed={k: k.replace("_orig_mod.", "") for k in found["renamed"]})
    assert len(found["renamed"]) == 9
    lines = store.ckpt("diff", *paths, status=1).stdout.splitlines()
    assert lines[0].split() == ["renamed", "model._orig_mod.*", "->", "model.*", "(9", "keys)"]
    assert len(lines) == 2


def test_rename_is_found_though_training_went_on(compare):
    assert compare({"module.w": noise(0, 4)}, {"w": noise(1, 4)}) == only(
        renamed={"module.w": "w"}, changed=["w"]
    )
    before = {"enc.a.w": noise(0, 4), "enc.a.b": noise(1, 2), "enc.norm": noise(2, 3)}
    after = {"net.a.w": noise(3, 4), "net.a.b": noise(4, 2), "net.norm": noise(5, 3)}
    assert compare(before, after | {"net.head": noise(6, 9)}) == only(
        renamed=dict(zip(before, after, strict=True)), changed=list(after), added=["net.head"]
    )


def test_lone_tensor_is_renamed_only_if_its_elements_are_the_same(compare):
    before = {"gamma": noise(0, 4), "gone": noise(1, 4), "submodule.w": noise(2, 5)}
    after = {"new": noise(3, 4), "weight": noise(0, 4), "subw": noise(4, 5)}
    assert compare(before, after) == only(
        renamed={"gamma": "weight"}, removed=["gone", "submodule.w"], added=["new", "subw"]
    )


def test_missing_optimizer_fields_are_named(store):
    steps = [f"optimizer.state.{i}.step" for i in range(5)]
    assert differences(store, TORCH / "train_state.pt", TORCH / "no_step.pt") == only(removed=steps)


def test_both_versions_are_named(store, tmp_path):
    paths = [
        write_pickle(tmp_path / f"{v}.pkl", {"pytorch-lightning_version": v, "w": noise(0, 2)})
        for v in ("1.9.0", "2.6.0")
    ]
    assert '"1.9.0" -> "2.6.0"' in store.ckpt("diff", *paths, status=1).stdout


def test_each_change_says_what_and_how_far(store, tmp_path):
    w, moved = noise(0, 50), noise(0, 50)
    moved[[3, 7]] += np.float32([0.5, -2])
    exact = np.float32([1, -np.inf])
    before = {"w": w, "shape": w.copy(), "dtype": exact, "lr": 0.1, "kind": 3, "nan": np.nan}
    after = {"w": moved, "shape": w[:9], "dtype": exact.astype("f2"), "lr": 0.2, "kind": w}
    paths = [
        write_pickle(tmp_path / "a.pkl", before | {"state": {}}),
        write_pickle(tmp_path / "b.pkl", after | {"nan": np.nan, "state": {"x": 1}}),
    ]
    report = store.json("diff", *paths, status=1)
    changes = {change["key"]: change for change in report["changed"]}
    assert {key: change["change"] for key, change in changes.items()} == {
        "w": "elements",
        "shape": "shape",
        "dtype": "dtype",
        "lr": "value",
        "kind": "kind",
    }
    assert (report["added"], report["removed"]) == (["state.x"], [])
    assert changes["w"]["changed_elements"] == 2 and changes["dtype"]["max_abs"] == 0
    assert changes["w"]["max_abs"] == pytest.approx(2)
    assert changes["w"]["relative"] == pytest.approx(np.linalg.norm(moved - w) / np.linalg.norm(w))
    assert row(store.ckpt("diff", *paths, status=1).stdout, "lr", "0.1", "->", "0.2")


def test_change_in_the_last_element_of_a_large_tensor_is_seen(compare):
    before = np.zeros((3, 900_001), np.float32)
    after = np.asfortranarray(before)
    after[-1, -1] = 1
    assert compare({"w": before}, {"w": after}) == only(changed=["w"])


def test_trainer_folders_differ_only_where_training_moved(store):
    found = differences(store, TORCH / "checkpoint-3", TORCH / "checkpoint-4")
    assert {"model.layers.1.mlp.up_proj.weight", "global_step"} <= set(found["changed"])
    assert not [key for key in found["changed"] if key.startswith("model.layers.0.")]
    assert not found["renamed"] and not found["removed"]
    text = store.ckpt("diff", TORCH / "checkpoint-3", TORCH / "checkpoint-4", status=1).stdout
    assert row(text, "optimizer.pt:", "state.0.step", "3.0", "->", "4.0")


def test_files_without_a_tree_are_compared_too(store, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        shutil.copy(TORCH / "views.pt", tmp_path / name)
        (tmp_path / name / "merges.txt").write_text(name)
        (tmp_path / name / f"{name}.txt").write_text("")
    files = store.json("diff", tmp_path / "a", tmp_path / "b", status=1)["files"]
    assert files == {"added": ["b.txt"], "removed": ["a.txt"], "changed": ["merges.txt"]}


def test_tensors_with_equal_digests_are_not_read(store, tmp_path):
    base = noise(0, 2_000_000)
    for step, name in enumerate(["base", "base", "frozen"]):
        path = tmp_path / f"step_{step}.npz"
        np.savez(path, **{name: base, "adapter": noise(step, 100)})
        store.ckpt("put", "run", path)
    for src in ("run@1", "run@2"):
        report = store.json("diff", "run@0", src, status=1)
        assert [change["key"] for change in report["changed"]] == ["adapter"]
        assert report["bytes_read"] < base.nbytes / 8
    assert report["renamed"] == [{"from": "base", "to": "frozen"}]


def test_changed_byte_strings_are_told_by_their_length(store, tmp_path):
    for name, state in {"a": bytes(5056), "b": b"\1" + bytes(5055)}.items():
        (tmp_path / name).write_bytes(pickle.dumps({"rng": state}))
    shown = store.ckpt("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert "5056 bytes -> 5056 other bytes" in shown
