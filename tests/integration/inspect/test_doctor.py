"""ckpt doctor finds each fault, and nothing in what merely looks like one."""

import json
import shutil

import numpy as np
import pytest
from command_line import save_described
from harness import SAMPLES
from inspection import TORCH, findings, noise, raw, tensors, value, write_pickle


@pytest.fixture
def examine(store, tmp_path):
    """The findings of a tree, which are the same on disk and in the store."""

    def tree(state):
        path = write_pickle(tmp_path / "state.pkl", state)
        store.ckpt("put", "run", path, "--step", 0)
        found = findings(store, path)
        assert findings(store, "run") == found
        return found

    return tree


def test_nan_is_found_in_any_encoding_and_an_infinite_buffer_is_sound(examine):
    tree = {dtype: np.array([1, np.nan], dtype) for dtype in ("f2", ">f4", "c16")}
    assert examine(tree | {"mask": np.float32([-np.inf, np.inf])}) == [("nan", k) for k in tree]


def test_infinity_is_found_in_weights_and_optimizer_state_but_not_in_masks(store, tmp_path):
    mask = np.triu(np.full((4, 4), -np.inf, np.float32), 1)
    diverged = {
        "fc.weight": np.float32([1, -np.inf]),
        "fc.bias": np.full(2, -np.inf, ">f2"),
        "opt_state.0.nu.kernel": np.float32([0, np.inf]),
    }
    sound = {"mask": mask + noise(0, 4), "attn.bias": mask, "optimizer.best": np.float32(np.inf)}
    path = write_pickle(tmp_path / "state.pkl", diverged | sound)
    assert findings(store, path) == [("inf", key) for key in diverged]


def test_copy_is_a_duplicate_but_a_tie_a_constant_or_a_mask_is_not(examine):
    weight = noise(0, 64, 64)
    constants = {f"{v}_{i}": np.full((64, 64), v, np.float32) for v in (0, 1) for i in (0, 1)}
    constants |= {f"mask_{i}": np.tri(64, dtype=np.float32) for i in (0, 1)}
    assert examine({"a": weight, "tied": weight, "other": noise(1, 64, 64)} | constants) == []
    assert examine({"a": weight, "b": weight.copy()}) == [("duplicate", "b")]


def optimizer(*entries, **group):
    state = {i: dict.fromkeys(names.split(), 1.0) for i, names in enumerate(entries)}
    return {"w": noise(0, 2), "optimizer": {"state": state, "param_groups": [{"lr": 0.1} | group]}}


def test_optimizer_entry_lacks_what_its_neighbours_have(examine):
    assert examine(optimizer("step exp_avg exp_avg_sq", "step exp_avg")) == [
        ("missing-field", "optimizer.state.1.exp_avg_sq")
    ]


def test_optimizers_without_such_fields_are_sound(examine):
    assert examine(optimizer("momentum_buffer", "momentum_buffer")) == []
    assert examine(optimizer("exp_avg", "exp_avg")) == []
    assert examine(optimizer("exp_avg exp_avg_sq", step=3)) == []
    assert examine(optimizer("step exp_avg row col", "step exp_avg exp_avg_sq")) == []


def test_module_is_a_wrapper_only_in_front_of_every_key(examine):
    w = noise(0, 2)
    assert examine({"model": {"module.a": w, "module.b": w}}) == [
        ("wrapper-prefix", "model.module")
    ]
    assert examine({"module.a": w, "n_averaged": 3, "conv.module.b": w, "submodule.c": w}) == []


def test_function_is_a_finding_and_is_not_called(examine):
    assert examine({"hook": shutil.rmtree, "w": noise(0, 2)}) == [("callable", "hook")]


def test_bound_method_is_blamed_with_its_bytes(store):
    (finding,) = store.json("doctor", TORCH / "scheduler_bound_method.pt", status=1)
    assert "bound method" in finding["message"] and "10 tensors of 6.7 kB" in finding["message"]


def test_device_tag_is_found(store, tmp_path):
    legacy = (TORCH / "legacy.pt").read_bytes()
    (tmp_path / "gpu.pt").write_bytes(legacy.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:3"))
    (finding,) = store.json("doctor", tmp_path / "gpu.pt", status=1)
    assert finding["kind"] == "device" and "cuda:3" in finding["message"]


@pytest.mark.parametrize(
    ("sample", "lost"),
    [("dcp_2_ranks", "__1_0.distcp"), ("sharded_safetensors", "model-00002-of-00003.safetensors")],
)
def test_lost_shard_is_named(store, tmp_path, sample, lost):
    copy = shutil.copytree(TORCH / sample, tmp_path / "copy", ignore=lambda *_: [lost])
    (finding,) = store.json("doctor", copy, status=1)
    assert finding["kind"] == "missing-file" and lost in finding["message"]
    assert lost in store.ckpt("export", copy, tmp_path / "out.safetensors", status=2).stderr


def test_folder_that_lost_its_weights_is_no_checkpoint(store, tmp_path):
    shutil.copy(TORCH / "checkpoint-3/config.json", tmp_path)
    assert findings(store, tmp_path) == [("unsupported", "")]


def test_checkpoint_that_lacks_a_rank_is_unfinished(store):
    save_described(store, "run", step=5, rank=0, ranks=2)
    assert ("unfinished", "") in findings(store, "run@5")


def save_steps(store, folder, state_at):
    for step in (9, 10):
        store.ckpt("put", "run", write_pickle(folder / f"step_{step}.pkl", state_at(step)))
    assert findings(store, "run@9") == findings(store, folder / "step_9.pkl") == []
    return "run", folder / "step_10.pkl"


def test_stale_weights_are_found_while_all_else_moves(store, tmp_path):
    def stale(step):
        rest = {"step": step, "rng": np.uint8([step, 1]), "opt_state": noise(step, 8)}
        return {"model": {"w": noise(0, 8)}} | rest

    for src in save_steps(store, tmp_path, stale):
        assert findings(store, src) == [("unchanged", "")]
        assert "nothing changed" in store.ckpt("doctor", src, status=1).stdout


def test_frozen_base_with_a_changing_adapter_is_sound(store, tmp_path):
    def lora(step):
        return {"base": noise(0, 64, 64), "adapter": noise(step, 2)}

    for src in save_steps(store, tmp_path, lora):
        assert findings(store, src) == []


def test_step_saved_again_is_not_compared_with_itself(store):
    for _ in range(2):
        store.ckpt("put", "run", TORCH / "checkpoint-3")
    assert findings(store, "run") == []


def test_previous_on_disk_must_be_unambiguous(store, tmp_path):
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(TORCH / "checkpoint-3", tmp_path / name)
    assert findings(store, tmp_path / "checkpoint-2/model.safetensors") == [("unchanged", "")]
    shutil.copytree(TORCH / "checkpoint-3", tmp_path / "checkpoint-01")
    assert findings(store, tmp_path / "checkpoint-2") == []


@pytest.mark.parametrize(
    ("sample", "old", "key"),
    [
        ("torch/zip.pt", np.float32([4, 5]).tobytes(), "w"),
        ("torch/zip.pt", (1234).to_bytes(2, "little"), ""),
        ("dcp", np.ones(4, np.float32).tobytes(), "a.0.w"),
        ("numpy/stored.npz", b"\1\1PK", "a"),
    ],
)
def test_flipped_bit_in_a_zip_member_is_found_by_its_crc(store, tmp_path, sample, old, key):
    copy = shutil.copytree(SAMPLES / "tiny", tmp_path / "tiny") / sample
    assert findings(store, copy) == []
    file = copy / "__0_0.distcp" if copy.is_dir() else copy
    file.write_bytes(file.read_bytes().replace(old, bytes([old[0] ^ 1]) + old[1:], 1))
    assert findings(store, copy) == [("damaged", key)]


@pytest.mark.parametrize(
    "dtype",
    [
        [("shape", "u1"), (("a title", "it's \"(x)]\\"), ">U3", (2, 1))],
        np.dtype([("a", "?"), ("b", [("c", "M8[ns]"), ("d", "S0")], 3)], align=True),
        {"names": ["a"], "formats": ["f4"], "offsets": [2], "itemsize": 9},
    ],
)
def test_records_have_the_size_that_their_fields_give(store, tmp_path, dtype):
    path, records = tmp_path / "a.npy", np.zeros(4, dtype)
    np.save(path, records)
    assert tensors(store, path)[""]["dtype"] == f"V{records.itemsize}"
    assert raw(store, path, "") == bytes(records.nbytes)
    path.write_bytes(path.read_bytes()[: -len(records)])
    assert findings(store, path) == [("truncated", "")]


def test_records_that_hold_objects_are_read_as_the_pickle_that_they_are(store, tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, "one")], [("a", "i4"), ("b", "O")]))
    assert value(store, tmp_path / "a.npy", "items.0.1") == "one"


def write_safetensors(path, arrays):
    """The header lists the tensors in the reverse of their order in the file."""
    header, data = {}, b""
    for key, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        header = {key: {"dtype": "F32", "shape": array.shape, "data_offsets": offsets}} | header
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def test_a_checkpoint_without_weights_is_found(store, tmp_path, examine):
    assert examine({}) == [("no-weights", "")]
    assert examine({"state_dict": {}, "rng": noise(0, 2)}) == [("no-weights", "state_dict")]
    assert examine({"last_epoch": 3, "hooks": {}}) == []

    folder = shutil.copytree(TORCH / "checkpoint-3", tmp_path / "trainer")
    write_safetensors(folder / "model.safetensors", {})
    assert store.json("doctor", folder, status=1)[0]["file"] == "model.safetensors"
    (folder / "model.safetensors").unlink()
    assert findings(store, folder) == [("no-weights", "")]


def test_placeholders_for_weights_are_found(store, tmp_path, examine):
    empty = np.empty(0, np.float32)
    assert examine({"observer.min_val": empty, "fc.weight": noise(0, 2)}) == []
    assert examine({"a.weight": noise(0, 2), "b.weight": empty, "b.bias": empty.copy()}) == [
        ("placeholder", "b.weight")
    ]
    meta = b"ctorch._utils\n_rebuild_meta_tensor_no_storage\n(ctorch\nfloat32\nK\2\x85K\1\x85\x89tR"
    (tmp_path / "meta.pkl").write_bytes(b"\x80\2}\x8c\6weight" + meta + b"s.")
    assert findings(store, tmp_path / "meta.pkl") == [("placeholder", "weight")]


@pytest.mark.parametrize(
    ("zero_bytes", "first"), [(5001, "3.weight"), (2 * 16384, "2.weight"), (40_000, "1.weight")]
)
def test_a_zeroed_tail_is_found(store, tmp_path, zero_bytes, first):
    weights = {f"{i}.weight": noise(i, 64, 64) for i in range(4)}
    path = write_safetensors(tmp_path / "model.safetensors", weights)
    path.write_bytes(path.read_bytes()[:-zero_bytes] + bytes(zero_bytes))
    store.ckpt("put", "run", path)
    assert findings(store, path) == findings(store, "run") == [("zeroed", first)]


def test_zeros_that_a_model_really_ends_in_are_sound(store, tmp_path):
    zeros, padded = np.zeros((64, 64), np.float32), noise(0, 64, 64)
    padded[40:] = 0
    endings = [
        {"lm_head.weight": padded},
        {"pruned.weight": np.where(noise(1, 64, 64) > 2, padded, 0)},
        {"q.lora_B.weight": zeros, "v.lora_B.weight": zeros},
        {"optimizer.0.exp_avg": zeros, "optimizer.0.exp_avg_sq": zeros},
        {"body.weight": noise(2, 512, 256), "gate.weight": zeros, "final.weight": zeros},
    ]
    for ending in endings:
        path = write_safetensors(tmp_path / "a.safetensors", {"a.weight": noise(3, 8, 8)} | ending)
        assert findings(store, path) == [], list(ending)
