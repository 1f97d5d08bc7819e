"""Runs with a group, on one daemon and on many. One launch of five ranks plays every scenario."""

import copy
import enum
import json
import os
import random
import shutil
import signal
import threading
import warnings

import ckptd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import PATIENCE_S, wait_until
from ranks import Launch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

SCENARIOS = []


def scenario(ranks):
    """The other ranks sit it out."""

    def register(function):
        def play(job):
            if job.rank < ranks:
                function(job)

        play.__name__ = function.__name__
        SCENARIOS.append(play)
        return play

    return register


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sharded(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)


def own(job, step):
    return {"own": numbers(64, seed=100 * step + job.rank)}


def resumed(job, run, *which):
    """The step that was restored, once its values have been checked."""
    state = {"own": torch.zeros(64)}
    step = run.resume(state, *which) - 1
    assert torch.equal(state["own"], own(job, step)["own"])
    return step


def fail_after_admission(run):
    """This rank's next save ends as if its node's disk had filled up."""

    def full(*arguments):
        del client.start_save
        raise ckptd.StoreFull("the disk is full")

    client = run._connected()
    client.start_save = full


class Loader:
    def __init__(self, position=0):
        self.state = {"epoch": 3, "position": position, "ahead": list(range(position))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@scenario(4)
def three_parts_of_four_are_not_a_checkpoint(job):
    for name, per_node in ("one-daemon", 4), ("many", 1):
        run = job.run(name, 4, per_node)
        run.save(1, own(job, 1)).wait()
        for loser, step in (3, 2), (0, 2):  # between them, the attempts have every rank's part
            if job.rank == loser:
                fail_after_admission(run)
            with pytest.raises(ckptd.StoreFull, match="disk is full"):
                run.save(step, own(job, step))
            run.wait()
        assert resumed(job, job.run(name, 4, per_node)) == 1
        listed = job.node(0).json("ls", name)
        assert [each["complete"] for each in listed] == [True, False, False][: len(listed)]
        assert listed[1]["missing_ranks"] == ([3] if per_node == 4 else [1, 2, 3])
        job.meet(4)
        run.save(2, own(job, 2)).wait()
        assert resumed(job, run) == 2


@scenario(2)
def no_node_drops_the_last_step_that_all_hold(job):
    if job.rank == 1:
        job.node(1).start("--max-size", "8MB")
    run = job.run("r", 2, keep_last=1)
    for step in 1, 2:
        run.save(step, own(job, step))
    run.wait()
    assert job.steps(job.rank, "r") == [2]
    for step in 3, 4, 5:
        with pytest.raises(ckptd.StoreFull, match="rank 1 failed" if job.rank == 0 else None):
            run.save(step, own(job, step) | {"large": numbers(4 << 20, seed=step + 9 * job.rank)})
    run.wait()
    assert job.steps(job.rank, "r", complete=True) == [2]
    assert resumed(job, run) == 2
    run.save(6, own(job, 6)).wait()
    assert job.steps(job.rank, "r") == [6]


@scenario(2)
def resume_finds_parts_that_were_durable_but_never_marked(job):
    with job.run("r", 2) as run:
        run.save(1, own(job, 1)).wait()
        run.save(2, own(job, 2))
    assert job.steps(job.rank, "r", complete=True) == [1]
    assert resumed(job, run) == 2
    assert job.steps(job.rank, "r", complete=True) == [1, 2]

    with run:
        run.save(3, {"own": own(job, 3)["own"] * (float("nan") if job.rank else 1)})
    with pytest.raises(ckptd.Damaged, match="holds NaN"):
        resumed(job, run)
    assert job.steps(job.rank, "r", healthy=True) == [1, 2]
    assert resumed(job, run, "healthy") == 2


@scenario(2)
def a_failure_on_one_rank_is_raised_on_all(job):
    run = job.run("r", 2)
    assert run.resume(own(job, 0)) == 0
    with pytest.raises(ckptd.Unsupported, match='"bad"'):
        run.save(1, {"bad": object() if job.rank else 1})
    with pytest.raises(ckptd.Invalid, match="same step"):
        run.save(job.rank, {})
    with pytest.raises(ckptd.Invalid, match="same order"):
        run.wait() if job.rank else run.save(1, {})
    metrics = {"loss": 1.0 + job.rank, f"of{job.rank}": 7}
    run.save(1, own(job, 1), metrics=metrics).wait()
    assert run.checkpoints()[-1].metrics == {"loss": 1, "of0": 7, "of1": 7}

    state = {"own": torch.zeros(64 + job.rank)}
    with pytest.raises(ckptd.Mismatch):
        run.resume(state)
    assert not state["own"].any()

    daemon = job.node(job.rank).pid
    if job.rank:
        os.kill(daemon, signal.SIGSTOP)
    with pytest.raises(ckptd.Timeout):
        run.save(2, own(job, 2), timeout=0.3)
    os.kill(daemon, signal.SIGCONT)
    run.save(2, own(job, 2), metrics={"loss": 2}).wait()
    assert resumed(job, run, "best" if job.rank == 0 else "latest") == 1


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


WHOLE = {"rows": numbers(13, 6), "columns": numbers(5, 7, seed=1), "few": numbers(2, seed=2)}


def shards(mesh, scale=1):
    state = {k: sharded(v * scale, mesh, Shard(int(k == "columns"))) for k, v in WHOLE.items()}
    return state | {"copied": sharded(WHOLE["rows"] * scale, mesh, Replicate())}


def check_shards(state, mesh):
    for key, expected in shards(mesh).items():
        assert isinstance(state[key], DTensor)
        assert torch.equal(state[key].to_local(), expected.to_local()), key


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
        with pytest.raises(ckptd.Unsupported, match="DTensor.*group="):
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


@scenario(2)
def pipeline_stages_keep_their_own_keys(job):
    def state(scale):
        optimizer = {0: numbers(3 + job.rank) * scale}
        return {f"stage{job.rank}": numbers(4, seed=job.rank) * scale, "optimizer": optimizer}

    run, found = job.run("r", 2, 2), state(0)
    run.save(0, state(1))
    run.resume(found)
    torch.testing.assert_close(found, state(1), rtol=0, atol=0)


@scenario(2)
def a_part_that_is_elsewhere_or_lost_is_an_error(job):
    mesh = job.mesh(2)
    with job.run("r", 2) as run:
        run.save(1, shards(mesh)).wait()
    state = shards(mesh, 0)
    assert run.resume(state) == 2
    check_shards(state, mesh)

    swapped = {"group": job.group(2), "store": job.node(1 - job.rank).path}
    with pytest.raises(ckptd.PartMissing, match="on another node.*mirror="):
        ckptd.Run("r", **swapped).resume(state)
    state = shards(mesh, 0)
    assert ckptd.Run("r", mirror=job.folder / "mirror", **swapped).resume(state) == 2
    check_shards(state, mesh)

    with pytest.raises(ckptd.PartMissing, match="no store of this job has the part of rank 1"):
        ckptd.Run("r", group=job.group(2), store=job.node(2 * job.rank).path).resume(state)


def wipe(job, size):
    job.meet(size)
    job.node(job.rank).kill()
    shutil.rmtree(job.node(job.rank).path)


@scenario(2)
def a_job_on_clean_nodes_resumes_from_the_mirror(job):
    mirror = job.folder / "mirror"
    with job.run("r", 2, mirror=mirror, keep_last=2) as run:
        for step in range(8):
            run.save(step, own(job, step))
        run.wait()
        run.save(8, own(job, 8))  # it gets there with no further collective
        wait_until(lambda: 8 in remote_steps(job, mirror), "step 8 is copied")
    wipe(job, 2)
    assert remote_steps(job, mirror) == [7, 8]

    with pytest.raises(ckptd.Unreachable):
        resumed(job, job.run("r", 2, mirror=job.folder / "unmounted" / "mirror"))
    with pytest.raises(ckptd.Invalid, match="only one has a mirror"):
        resumed(job, job.run("r", 2, mirror=mirror if job.rank else ""))
    assert resumed(job, run) == 8
    saved = run.save(9, own(job, 9))
    saved.wait()
    assert saved.id == 10 and remote_steps(job, mirror) == [8, 9]
    run.close()

    with job.run("r", 2) as unmirrored:
        unmirrored.save(10, own(job, 10)).wait()
    assert resumed(job, run) == 10
    run.close()
    wipe(job, 2) if job.rank else job.meet(2)
    with pytest.warns(RuntimeWarning, match="r@10 had not reached .* going back to r@9"):
        assert resumed(job, run) == 9


@scenario(4)
def wait_copies_what_an_earlier_start_left_in_the_stores(job):
    with job.run("r", 4, 2) as unmirrored:
        unmirrored.save(1, own(job, 1)).wait()
    with job.run("r", 4, 2, mirror=job.folder / "mirror") as run:
        assert resumed(job, run) == 1
        run.wait()
        assert [each["step"] for each in job.node(0).json("ls", "r", "--remote", run.mirror)] == [1]


@scenario(2)
def all_ranks_go_back_together_from_a_part_that_has_rotted(job):
    with job.run("r", 2, mirror=job.folder / "mirror") as run:
        for step in 1, 2:
            run.save(step, own(job, step)).wait()
    wipe(job, 2)
    if job.rank:
        part = max(job.folder.glob("mirror/r/parts/*.1.*.part"))
        data = part.read_bytes()
        part.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ckptd.Damaged, match="rank 1"):
        resumed(job, run)
    with pytest.warns(RuntimeWarning, match="Trying r@1"):
        assert resumed(job, run, "healthy") == 1
    state = {"own": torch.zeros(64)}
    with pytest.warns(RuntimeWarning, match="Trying r@1"):
        dcp.load(state, storage_reader=run.reader("healthy"), process_group=job.group(2))
    assert torch.equal(state["own"], own(job, 1)["own"])


@scenario(2)
def polling_gets_the_newest_copied_though_a_rank_lags(job):
    mirror, go_on = job.folder / "mirror", threading.Event()
    with job.run("r", 2, mirror=mirror) as run:
        if job.rank:  # its node's link is slow
            pusher = run._teamed().mirror
            push = pusher.push
            pusher.push = lambda *arguments: go_on.wait(PATIENCE_S) and push(*arguments)
        for step in 1, 2, 3:
            saved = run.save(step, own(job, step))
            if not job.rank:
                wait_until(saved.done, "the rank that is ahead is done")
            elif step == 1:
                wait_until(lambda: pusher._pushing, "the slow push has begun")
        go_on.set()
        wait_until(saved.done, "the newest is copied")
        wait_until(lambda: 3 in remote_steps(job, mirror), "it is committed")


@scenario(2)
def wait_copies_what_must_be_kept_though_a_slow_mirror_skipped_it(job):
    go_on = threading.Event()
    policy = {"keep_last": 1, "keep_best": "loss", "keep_every": 3}
    with job.run("r", 2, mirror=job.folder / "mirror", **policy) as run:
        pusher = run._teamed().mirror
        push = pusher.push
        pusher.push = lambda *arguments: go_on.wait(PATIENCE_S) and push(*arguments)
        for step, loss in enumerate([5, 1, 3, 2, 4, 6]):
            tags = ["paper"] * (step == 2 and job.rank)
            run.save(step, own(job, step), metrics={"loss": loss}, tags=tags)
            wait_until(lambda: pusher._pushing, "the slow push has begun")
        go_on.set()
        run.wait()
    wipe(job, 2)
    assert remote_steps(job, run.mirror) == [0, 1, 2, 3, 5]
    assert resumed(job, run, "best") == 1 and resumed(job, run) == 5


@scenario(2)
def what_one_rank_puts_tags_or_removes_reaches_the_mirror(job):
    mirror = job.folder / "mirror"
    with job.run("r", 2, mirror=mirror) as run:
        run.save(1, own(job, 1))
        if job.rank:
            (job.folder / "notes").write_text("text")
            run.put(job.folder / "notes", 2)
        run.wait()
        assert remote_steps(job, mirror) == [1, 2]
        run.save(3, own(job, 3))
        run.tag(1, "first")
        run.remove(3)
        run.wait()
    listed = job.node(job.rank).json("ls", "r", "--remote", mirror)
    assert [(each["step"], each["tags"]) for each in listed] == [(1, ["first"]), (2, [])]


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


def remote_steps(job, mirror):
    listing = job.node(job.rank).ckpt("ls", "--json", "r", "--remote", mirror, status=None)
    return [each["step"] for each in json.loads(listing.stdout or "[]")]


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
        found = dcp_state(job, size, 0) | {"loader": Loader(9), "rng": ckptd.RNG()}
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
        assert size != 4 or found["loader"].state == state["loader"].state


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


@scenario(5)
def a_rank_that_never_calls_hangs_no_other(job):
    from ckptd import _torch_group

    group, _torch_group.GRACE_S = dist.new_group([0, 1]), 0.1
    if job.rank == 0:
        run = ckptd.Run("r", group=group, store=job.node(0).path)
        with pytest.raises(ckptd.Timeout, match="did not hear from all 2 ranks"):
            run.wait(timeout=0.1)
        with pytest.raises(ckptd.Error, match="lost touch"):
            run.wait()
    job.meet(5)
    if job.rank == 1:  # it comes too late, and is not left hanging either
        with pytest.raises(ckptd.Timeout):
            ckptd.Run("r", group=group, store=job.node(0).path).wait(timeout=0.1)
    job.meet(5)
    if job.rank == 0:  # ends the collective that is still open
        dist.all_gather(
            [torch.empty(1024, dtype=torch.uint8) for _ in "01"],
            torch.zeros(1024, dtype=torch.uint8),
            group,
        )


@pytest.fixture(scope="module")
def launch(tmp_path_factory, request):
    chosen = [
        item.callspec.params["play"]
        for item in request.session.items
        if item.module is request.module
    ]
    return Launch(tmp_path_factory.mktemp("ranks"), 5, chosen)


@pytest.mark.parametrize("play", SCENARIOS, ids=lambda play: play.__name__)
def test_ranks(launch, play):
    launch.check(play)
