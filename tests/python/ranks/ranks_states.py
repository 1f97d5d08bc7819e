"""The states that the scenarios of test_ranks.py save, and their checks."""

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sharded(tensor, mesh, *placements):
    locally = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}
    return distribute_tensor(tensor, mesh, placements or [Shard(0)], **locally)


def own(job, step):
    return {"own": numbers(64, seed=100 * step + job.rank)}


def resumed(job, run, *which):
    """The step that was restored, once its values have been checked."""
    state = {"own": torch.zeros(64)}
    step = run.resume(state, *which) - 1
    assert torch.equal(state["own"], own(job, step)["own"])
    return step


class Loader:
    def __init__(self, position=0):
        self.state = {"epoch": 3, "position": position, "ahead": list(range(position))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


WHOLE = {"rows": numbers(13, 6), "columns": numbers(5, 7, seed=1), "few": numbers(2, seed=2)}


def shards(mesh, scale=1):
    state = {k: sharded(v * scale, mesh, Shard(int(k == "columns"))) for k, v in WHOLE.items()}
    return state | {"copied": sharded(WHOLE["rows"] * scale, mesh, Replicate())}


def check_shards(state, mesh):
    for key, expected in shards(mesh).items():
        assert isinstance(state[key], DTensor)
        assert torch.equal(state[key].to_local(), expected.to_local()), key
