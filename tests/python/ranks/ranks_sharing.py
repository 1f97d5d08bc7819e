"""Scenarios for test_ranks.py: which rank writes what, and how it is resharded."""

import random

import ckptd
import pytest
import torch
from ranks import scenario
from ranks_states import WHOLE, Loader, check_shards, numbers, sharded, shards
from torch.distributed.tensor import Replicate, Shard


def ddp_state(job, size, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512), torch.nn.Linear(512, 512)
    )
    model[2].weight = model[0].weight
    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=job.group(size))
    torch.manual_seed(seed + job.rank)
    optimizer = torch.optim.AdamW(ddp.parameters())
    return {"model": ddp, "optimizer": optimizer, "rng": ckptd.RNG()}


@scenario(4)
def replicated_state_is_written_once_and_the_rest_stays_per_rank(job):
    state = ddp_state(job, 4, 1) | {"loader": Loader(job.rank), "almost": torch.ones(1 << 16)}
    state["almost"][-1] = job.rank == 3
    state["model"](torch.randn(8, 512)).square().mean().backward()
    state["optimizer"].step()
    once = 3 * 512 * 512 * 4 + 4 * 4 * (1 << 16)
    for name, per_node, mirror in ("a", 4, ""), ("b", 2, ""), ("c", 2, job.folder / "mirror"):
        run = job.run(name, 4, per_node, mirror=mirror)
        run.save(7, state).wait()
        expected = torch.rand(4), random.random()
        sizes = [job.node(n).json("ls", name)[0]["logical_bytes"] for n in range(4 // per_node)]
        assert once < sum(sizes) - (name == "b") * 3 * 512 * 512 * 4 < once * 1.05

        fresh = ddp_state(job, 4, 2) | {"loader": Loader(), "almost": torch.zeros(1 << 16)}
        assert run.resume(fresh) == 8
        for key in "model", "optimizer":
            found, saved = (each[key].state_dict() for each in (fresh, state))
            torch.testing.assert_close(
                found.get("state", found), saved.get("state", saved), rtol=0, atol=0
            )
        assert torch.equal(fresh["almost"], state["almost"])
        assert fresh["loader"].state == state["loader"].state
        assert torch.equal(torch.rand(4), expected[0]) and random.random() == expected[1]

    keys = {each["key"] for each in job.node(0).json("show", "a")["tensors"]}
    assert {"model.module.0.weight", "model.module.1.running_mean", "almost.3"} <= keys
    assert job.node(0).ckpt("cat", "a", "loader.2.position").stdout.strip() == "2"
    if job.rank < 2:
        fresh = ddp_state(job, 2, 3)
        with pytest.warns(ckptd.Skipped, match="running_mean: differed between ranks"):
            job.run("a", 2, 4).resume(fresh, skip=["loader", "almost"])
        assert torch.equal(fresh["model"].module[2].weight, state["model"].module[0].weight)


@scenario(5)
def four_uneven_shards_restore_on_one_three_or_five_ranks(job):
    places = {"shared": {"per_node": 5}, "mirrored": {"mirror": job.folder / "mirror"}}
    for name, place in places.items():
        if job.rank < 4:
            run = job.run(name, 4, per_rank="seen", **place)
            run.save(3, shards(job.mesh(4)) | {"seen": 10, "rng": ckptd.RNG()}).wait()
            run.close()
        for size in 1, 3, 5:
            job.meet(5)
            if job.rank >= size:
                continue
            run, mesh = job.run(name, size, **place), job.mesh(size)
            state = shards(mesh, 0) | {"seen": 0, "rng": ckptd.RNG()}
            with pytest.raises(ckptd.Mismatch, match=f"of 4, and it is {size} now") as refusal:
                run.resume(state)
            assert refusal.value.changed == ["seen"] and "skip=['seen']" in str(refusal.value)
            assert not state["rows"].to_local().any()
            with pytest.warns(ckptd.Skipped, match="rng: random generators"):
                assert run.resume(state, skip="seen") == 4
            check_shards(state, mesh)

    if job.rank == 0:
        from safetensors.torch import load_file

        job.node(0).ckpt("export", "shared", job.folder / "out.safetensors")
        exported = load_file(job.folder / "out.safetensors")
        assert all(torch.equal(exported[key], tensor) for key, tensor in WHOLE.items())
        tree = ckptd.Run("shared", store=job.node(0).path).load()
        assert tree["seen"] == dict.fromkeys(range(4), 10)
        with pytest.raises(ckptd.Unsupported, match="only a shard.*group="):
            ckptd.Run("alone", store=job.node(0).path).save(0, shards(job.mesh(1)))


@scenario(5)
def shards_keep_their_place_on_a_mesh_of_two_dimensions(job):
    from torch.distributed._shard.sharded_tensor import Shard as Box
    from torch.distributed._shard.sharded_tensor import init_from_local_shards
    from torch.distributed.device_mesh import DeviceMesh

    mesh, whole = DeviceMesh("cpu", [[0, 1], [2, 3]]), numbers(9, 70)
    layouts = [Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(0), Shard(0)]

    def state(scale, layouts):
        made = {str(n): sharded(whole * scale, mesh, *each) for n, each in enumerate(layouts)}
        rows = [row for row in range(9) if row % 4 == job.rank]  # rank 4 has none
        boxes = [Box.from_tensor_and_offsets(whole[[r]] * scale, [r, 0], job.rank) for r in rows]
        return made | {"old": init_from_local_shards(boxes, 9, 70)}

    run = job.run("r", 5, 5)
    run.save(0, state(1, layouts)).wait()
    assert run.checkpoints()[0].logical_bytes == 4 * whole.nbytes
    found, expected = state(0, layouts[::-1]), state(1, layouts[::-1])
    run.resume(found)
    for key in "012":
        assert torch.equal(found[key].to_local(), expected[key].to_local())
    for box, wanted in zip(
        *(each["old"].local_shards() for each in (found, expected)), strict=True
    ):
        assert torch.equal(box.tensor, wanted.tensor)
    tree = ckptd.Run("r", store=job.node(0).path).load()
    assert all(torch.equal(tensor, whole) for tensor in tree.values())


@scenario(5)
def strided_shards_keep_their_place(job):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Partial
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, whole = DeviceMesh("cpu", [[0, 1], [2, 3]]), numbers(12, 8)
    if job.rank == 4:
        return
    first, second = divmod(job.rank, 2)

    def fused(tensor, dim, parts, half):
        return torch.cat([part.chunk(2, dim)[half] for part in tensor.chunk(parts, dim)], dim)

    rows, columns = _StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)
    layouts = {
        "fused": ([Replicate(), rows], fused(whole, 0, 3, second)),
        "twice": ([columns, rows], fused(fused(whole, 1, 2, first), 0, 3, second)),
        "fsdp2_tp": (
            [_StridedShard(0, split_factor=2), Shard(0)],
            whole.chunk(2)[second].chunk(2)[first],
        ),
    }

    def placed(local, placements):
        return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())

    def state(scale):
        return {key: placed(local * scale, each) for key, (each, local) in layouts.items()}

    run, found = job.run("r", 4, 4), state(0)
    run.save(0, state(1)).wait()
    run.resume(found)
    assert all(torch.equal(found[key].to_local(), local) for key, (_, local) in layouts.items())
    tree = ckptd.Run("r", store=job.node(0).path).load()
    assert all(torch.equal(tensor, whole) for tensor in tree.values())
    with pytest.raises(ckptd.Unsupported, match="partial sums"):
        run.save(1, {"sum": placed(whole, [Partial(), Replicate()])})
    with pytest.raises(ckptd.Unsupported, match=r"its shard is \[0, 8\]"):
        run.save(1, {"hole": placed(whole[: 6 * first], [Shard(0), Replicate()])})


@scenario(2)
def optimizers_that_hold_a_ranks_slice_are_saved_by_all_or_refused(job):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(model):
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, job.group(2))

    def fsdp1(model):
        model = FullyShardedDataParallel(model, job.group(2), device_id=torch.device("cpu"))
        return model, torch.optim.Adam(model.parameters())

    def train(state):
        state["optimizer"].zero_grad()
        loss = state["model"](numbers(2, 3)).square().sum()
        loss.backward()
        state["optimizer"].step()
        return loss.item()

    def build(shard, seed):
        torch.manual_seed(seed)
        model, optimizer = shard(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)))
        return {"model": model, "optimizer": optimizer}

    for shard in zero, fsdp1:
        run, saved, found = job.run(shard.__name__, 2, 2), build(shard, 1), build(shard, 2)
        train(saved)
        saved["optimizer"].param_groups[0]["lr"] = 0.05
        run.save(0, saved)
        run.resume(found)
        assert [train(found) for _ in range(3)] == [train(saved) for _ in range(3)]
        with pytest.raises(ckptd.Unsupported, match='"optimizer".*only a shard.*group='):
            ckptd.Run("alone", store=job.node(0).path).save(0, saved)


@scenario(2)
def pipeline_stages_keep_their_own_keys(job):
    def state(scale):
        optimizer = {0: numbers(3 + job.rank) * scale}
        return {f"stage{job.rank}": numbers(4, seed=job.rank) * scale, "optimizer": optimizer}

    run, found = job.run("r", 2, 2), state(0)
    run.save(0, state(1))
    run.resume(found)
    torch.testing.assert_close(found, state(1), rtol=0, atol=0)


@scenario(4)
def warm_prepares_only_a_ranks_share(job):
    state = {str(seed): numbers(4 << 20, seed=seed) for seed in range(4)}
    with job.run("r", 4, 4) as run:
        run.warm(state)
        warmed = job.node(0).json("status")["staging_used_bytes"]
        assert 64 << 20 <= warmed < 128 << 20
        run.save(0, state).wait()
        assert job.node(0).json("status")["staging_used_bytes"] == warmed
        job.meet(4)
