"""Starts the ranks of a job as torchrun would."""

import concurrent.futures
import os

from jobs import job, loopback
from processes import preload

os.environ["DS_ACCELERATOR"] = "cpu"
preload("deepspeed.runtime.engine")  # which takes seconds


def ranks(count, target, folder, **options):
    """Calls `jobs.job` on each rank. One rank's failure makes the others fail, so all are shown."""
    shared = loopback() | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": "1"}
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count))
        ends = [pool.submit(job, target, folder, environment=shared | p, **options) for p in places]
    failures = [str(end.exception()) for end in ends if end.exception()]
    assert not failures, "\n".join(failures)
