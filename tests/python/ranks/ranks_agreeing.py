"""Scenarios for test_ranks.py: how ranks agree on a checkpoint, and on a failure."""

import os
import signal

import ckptd
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import scenario
from ranks_states import check_shards, numbers, own, resumed, shards


def fail_after_admission(run):
    """This rank's next save ends as if its node's disk had filled up."""

    def full(*arguments):
        del client.start_save
        raise ckptd.StoreFull("the disk is full")

    client = run._connected()
    client.start_save = full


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


def lag(saved):
    """Until somebody waits for it, this rank's part seems to be still on its way to the disk."""
    pending = saved._ticket.pending
    wait = pending.wait

    def lagging(timeout):
        if timeout == 0:
            raise ckptd.Timeout("not yet")
        wait(timeout)

    pending.wait = lagging


@scenario(2)
def the_best_stays_though_later_saves_are_durable_first(job):
    for name in "plain", "dcp":
        run = job.run(name, 2, keep_last=1, keep_best="loss")
        best = run.save(1, own(job, 1), metrics={"loss": 1})
        if job.rank:
            lag(best)
        run.save(2, own(job, 2), metrics={"loss": 2})._ticket.pending.wait(None)
        if name == "dcp":
            writer = run.writer(3, metrics={"loss": 3})
            dcp.save({"w": numbers(4)}, storage_writer=writer, process_group=job.group(2))
        else:
            run.save(3, own(job, 3), metrics={"loss": 3})
            run._teamed().marker.drain()
        run.wait()
        assert job.steps(job.rank, name, complete=True) == [1, 3]


@scenario(2)
def what_a_rule_would_keep_stays_though_no_daemon_was_told_of_it(job):
    run = job.run("r", 2, keep_last=1, keep_best="loss", keep_every=10)
    for step, loss in (1, 1), (2, 7), (10, 8):
        with run:
            run.save(step, own(job, step), metrics={"loss": loss})
    for step, loss in (11, 2), (12, 3):
        run.save(step, own(job, step), metrics={"loss": loss}).wait()
    assert job.steps(job.rank, "r", complete=True) == [11, 12]
    assert job.steps(job.rank, "r", complete=False) == [1, 10]
    assert resumed(job, run) == 12
    assert job.steps(job.rank, "r", complete=True) == [1, 10, 12]


@scenario(2)
def a_prune_with_rules_of_its_own_spares_a_best_that_no_daemon_was_told_of(job):
    with job.run("r", 2, keep_last=2, keep_best="loss") as run:
        run.save(1, own(job, 1), metrics={"loss": 1})
    for step in 2, 3, 4:
        run.save(step, own(job, step), metrics={"loss": 9 - step}).wait()
    job.node(job.rank).ckpt("prune", "r", "--keep-last", "1")
    assert job.steps(job.rank, "r") == [1, 4]
    job.meet(2)
    assert resumed(job, run, "best") == 1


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
    if job.rank:
        with pytest.raises(ckptd.Invalid, match="before init_process_group"):
            job.made_early.save(0, {})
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


@scenario(5)
def a_rank_that_never_calls_hangs_no_other(job):
    from ckptd._ranks import group as _group

    group, _group.GRACE_S = dist.new_group([0, 1]), 0.1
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
