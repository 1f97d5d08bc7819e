"""The Trainer and Accelerate under DDP, FSDP2 and DeepSpeed, on ranks that share nothing."""

from importlib.metadata import version

import pytest
from jobs import ALL_STACKS, KILLED, ranks
from processes import preload

preload("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft")
preload("deepspeed.runtime.engine")

HAS_FSDP2 = tuple(map(int, version("accelerate").split(".")[:2])) >= (1, 6)

USUAL = "trainer:ddp trainer:fsdp-sharded trainer:zero2 accelerate:fsdp-sharded"
FURTHER = (
    "trainer:fsdp trainer:fsdp-lora trainer:fsdp-sharded-lora",
    "trainer:zero1 trainer:zero3 trainer:zero2-lora trainer:ddp-lora",
    "trainer:fsdp1-sharded",
    "accelerate:ddp accelerate:fsdp accelerate:zero2 accelerate:zero3",
)


def runnable(kinds):
    """The oldest supported Accelerate has no FSDP2."""
    pairs = [each.split(":") for each in kinds.split()]
    return [(stack, kind) for stack, kind in pairs if HAS_FSDP2 or kind.split("-")[0] != "fsdp"]


@pytest.mark.parametrize("kinds", [USUAL, *(FURTHER if ALL_STACKS else ())])
def test_a_killed_job_goes_on_bit_for_bit_or_on_three_ranks(store, other, tmp_path, kinds):
    options = {"stores": [store.path, other.path], "kinds": runnable(kinds)}
    ranks(2, "sharded_jobs.until_killed", tmp_path, status=KILLED, **options)
    for stack, kind in options["kinds"]:
        for each in (store, other) if "sharded" in kind else ():  # these have a mirror
            each.ckpt("rm", "--run", f"{stack}-{kind}", "--force")
    ranks(2, "sharded_jobs.resuming", tmp_path, **options)
    ranks(3, "sharded_jobs.on_three_ranks", tmp_path, **options)


@pytest.mark.skipif(not HAS_FSDP2, reason="the oldest Accelerate has no FSDP2")
def test_callbacks_and_subclasses_may_differ_between_ranks_and_add_files(store, other, tmp_path):
    ranks(2, "sharded_jobs.users_code", tmp_path, stores=[store.path, other.path])
