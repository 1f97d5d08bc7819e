"""ckptd.deepspeed, with the real engine, beside DeepSpeed's own checkpointing."""

import ckptd
from jobs import KILLED, ranks
from processes import preload

# Once DeepSpeed is installed, every job of Hugging Face's Trainer imports it too.
preload("deepspeed.runtime.engine")


def test_a_killed_job_goes_on_bit_for_bit_with_ckptd_or_without(store, other, tmp_path):
    stores = [store.path, other.path]
    ranks(2, "deepspeed_jobs.until_killed", tmp_path, status=KILLED, stores=stores)
    for each in store, other:
        each.ckpt("rm", "--run", "mirrored", "--force")
    ranks(2, "deepspeed_jobs.resuming", tmp_path, stores=stores)
    assert [each.step for each in ckptd.Run("nodes").checkpoints()] == [3]
    ranks(3, "deepspeed_jobs.on_three_ranks", tmp_path)
