"""What `ckpt export` makes of a sharded job loads with from_pretrained.

CKPT_TEST_MODEL may name the folder of a real GPT-2, such as distilbert/distilgpt2."""

import os
from importlib.metadata import version

import pytest
from jobs import job, ranks
from packaging.version import Version
from processes import preload

preload("transformers.models.gpt2.modeling_gpt2", "torch.distributed.checkpoint.state_dict")
preload("deepspeed.runtime.engine")


@pytest.mark.skipif(Version(version("torch")) < Version("2.6"), reason="its FSDP2 needs a GPU")
def test_fsdp2_dcp_and_zero_give_the_logits_of_the_trained_model(store, tmp_path):
    if real := os.environ.get("CKPT_TEST_MODEL"):
        (tmp_path / "base").symlink_to(real)
    else:
        job("export_jobs.make_base", tmp_path)
    ranks(2, "export_jobs.train", tmp_path)
    job("export_jobs.check", tmp_path, shard_size="100MB" if real else "2kB")
