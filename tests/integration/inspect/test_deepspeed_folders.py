"""A DeepSpeed ZeRO folder offers the weights that DeepSpeed's own zero_to_fp32 makes of it."""

import re
import shutil

import pytest
from harness import SAMPLES
from inspection import findings, raw, tensors

DEEPSPEED = SAMPLES / "deepspeed"
WEIGHTS = "fp32_weights"


def joined(store, src):
    shown = store.json("show", src)["tensors"]
    return {t["key"]: t for t in shown if t["file"].endswith(WEIGHTS)}


@pytest.mark.parametrize("stage", ["stage1", "stage2", "stage3"])
def test_joined_weights_equal_deepspeeds_own(store, tmp_path, stage):
    expected = DEEPSPEED / f"{stage}.safetensors"
    nested = shutil.copytree(DEEPSPEED / stage, tmp_path / "run/global_step2").parent
    store.ckpt("put", "run", nested)
    for src, name in (DEEPSPEED / stage, WEIGHTS), ("run", f"global_step2/{WEIGHTS}"):
        out = tmp_path / f"{len(name)}.safetensors"
        store.ckpt("export", src, out, "--only", name)
        report = store.json("diff", expected, out, status=None)
        # DeepSpeed's script loses the frozen weights of stage 1.
        lost = ["frozen.weight"] if stage == "stage1" else []
        assert (report["added"], report["same"]) == (lost, len(tensors(store, expected)))
        assert joined(store, src)["head.weight"]["tied_to"] == "embed.weight"
        assert raw(store, src, "conv.weight") == raw(store, expected, "conv.weight")
        assert findings(store, src) == []


@pytest.mark.parametrize(
    ("stage", "pattern"),
    [
        ("stage1", "zero_pp_rank_2_*"),
        ("stage2", "mp_rank_00_model_states.pt"),
        ("stage3", "*rank_0_*"),
        ("stage3", "*rank_1_*model*"),
        ("stage3", "*optim*"),
    ],
)
def test_each_lost_file_is_named_and_nothing_is_joined(store, tmp_path, stage, pattern):
    copy = shutil.copytree(DEEPSPEED / stage, tmp_path / "copy")
    lost = sorted(path.name.removeprefix("bf16_") for path in copy.glob(pattern))
    for path in copy.glob(pattern):
        path.unlink()
    found = store.json("doctor", copy, status=1)
    assert {finding["kind"] for finding in found} == {"missing-file"}
    assert sorted(finding["file"].removeprefix("bf16_") for finding in found) == lost
    assert "missing" in store.ckpt("export", copy, tmp_path / "a.safetensors", status=2).stderr


def test_stage_2_without_its_optimizer_still_has_whole_weights(store, tmp_path):
    shutil.copy(DEEPSPEED / "stage2/mp_rank_00_model_states.pt", tmp_path)
    assert findings(store, tmp_path) == []


@pytest.mark.parametrize(
    ("rank", "field", "kind"),
    [(1, b"global_steps", "inconsistent"), (0, b"mp_world_size", "missing-file")],
)
def test_file_of_another_step_or_of_a_larger_model_is_found(store, tmp_path, rank, field, kind):
    copy = shutil.copytree(DEEPSPEED / "stage3", tmp_path / "copy")
    path = copy / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
    path.write_bytes(re.sub(b"(%b(q.|r....)K)." % field, b"\\1\7", path.read_bytes(), flags=re.S))
    assert (kind, "") in findings(store, copy)
