"""ckptd.lightning under FSDP, ModelParallelStrategy and DeepSpeed."""

from importlib.metadata import version

import pytest
from jobs import ALL_STACKS, KILLED, ranks
from packaging.version import Version
from processes import preload

preload("lightning.pytorch", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict")
preload("deepspeed.runtime.engine")

KINDS = ["fsdp", "fsdp2"]  # the second test has DeepSpeed, whose engine has tests of its own
if ALL_STACKS:
    KINDS += [f"fsdp-{kind}" for kind in ("grad_op", "no_shard", "flat", "tied-bf16", "hook")]
    KINDS += ["fsdp2-hook", "tensor", "zero1", "zero2-bf16", "zero3"]
if Version(version("torch")) < Version("2.6"):  # whose FSDP2 needs a GPU
    KINDS = sorted({"tensor" if "fsdp2" in kind else kind for kind in KINDS})


@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_job_goes_on_bit_for_bit_with_ckptd_or_without(store, other, tmp_path, kind):
    options = {"kind": kind, "stores": [store.path, other.path]}
    ranks(2, "lightning_sharded_jobs.until_killed", tmp_path, status=KILLED, **options)
    ranks(2, "lightning_sharded_jobs.resuming", tmp_path, **options)
    ranks(3, "lightning_sharded_jobs.on_three_ranks", tmp_path, kind=kind)


def test_a_job_moves_from_its_own_folders_and_between_strategies(store, tmp_path):
    ranks(2, "lightning_sharded_jobs.from_files_and_to_other_strategies", tmp_path)
