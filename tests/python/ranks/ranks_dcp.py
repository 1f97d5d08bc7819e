"""Scenarios for test_ranks.py: torch.distributed.checkpoint on many ranks."""

import copy
import enum
import warnings

import ckptd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import scenario
from ranks_states import Loader, check_shards, numbers, shards


class Phase(enum.Enum):
    WARM = 1
    DECAY = 2


def dcp_state(job, size, scale):
    extras = {"lr": 0.1 * scale, "betas": (scale, 2), "phase": Phase(1 + scale), "log": [scale]}
    layers = [{"bias": numbers(3) * scale}]
    return {"model": shards(job.mesh(size), scale), "extras": extras, "layers": layers}


@scenario(4)
def dcp_saves_and_loads_on_any_number_of_ranks(job):
    options, group = {"per_node": 2, "mirror": job.folder / "mirror"}, job.group(4)
    run, state = job.run("r", 4, **options), dcp_state(job, 4, 1)
    state |= {"loader": Loader(job.rank), "rng": ckptd.RNG()}
    dcp.save(state, storage_writer=run.writer(1, metrics={"loss": 1}), process_group=group)
    assert job.steps(job.rank // 2, "r", complete=True) == [1]

    changing = copy.copy(state) | dcp_state(job, 4, 1)
    future = dcp.async_save(changing, storage_writer=run.writer(2), process_group=group)
    for tensor in changing["model"].values():
        tensor.to_local().zero_()
    assert "model.rows" in future.result().state_dict_metadata
    assert job.steps(job.rank // 2, "r", complete=True) == [1, 2]
    run.wait()

    for size, step in (4, 1), (4, 2), (3, 1), (3, 2):
        if job.rank >= size:
            continue
        loader = Loader(9)  # torch 2.5 replaces it in the dict with its state
        found = dcp_state(job, size, 0) | {"loader": loader, "rng": ckptd.RNG()}
        reader = job.run("r", size, **options).reader(step)
        if size != 4:
            with pytest.raises(dcp.CheckpointException, match="of 4, and it is 3 now"):
                only = {"loader": found.pop("loader")}
                dcp.load(only, storage_reader=reader, process_group=job.group(size))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ckptd.Skipped)
            dcp.load(found, storage_reader=reader, process_group=job.group(size))
        check_shards(found["model"], job.mesh(size))
        assert found["extras"] == state["extras"]
        assert torch.equal(found["layers"][0]["bias"], numbers(3))
        assert size != 4 or loader.state == state["loader"].state


class Halving(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return value / 2 if item.tensor_data else super().transform_object(item, value)


@scenario(2)
def dcp_needs_no_group_and_honours_a_planner(job):
    run, where = ckptd.Run("r", store=job.node(job.rank).path), {"process_group": job.group(2)}
    with pytest.raises(dcp.CheckpointException, match="NotFound"):
        dcp.load({}, storage_reader=run.reader(), **where)
    state = shards(job.mesh(2), 2) | {"step": 5}
    dcp.async_save(state, storage_writer=run.writer(5), planner=Halving(), **where).result()
    found = shards(job.mesh(2), 0) | {"step": 0}
    dcp.load(found, storage_reader=run.reader(), **where)
    check_shards(found, job.mesh(2))
    assert found["step"] == run.restored.step == 5
    if job.rank == 0:  # were anything collective, this would hang
        run.wait()
        alone = ckptd.Run("alone", store=job.node(0).path)
        alone.save(0, {"a": 1}).wait()
        assert alone.resume({"a": 0}) == 1
