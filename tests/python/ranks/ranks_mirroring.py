"""Scenarios for test_ranks.py: many ranks with a mirror."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import ckptd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import wait_until
from ranks import scenario
from ranks_states import own, resumed


def remote_steps(job, mirror):
    listing = job.node(job.rank).ckpt("ls", "--json", "r", "--remote", mirror, status=None)
    return [each["step"] for each in json.loads(listing.stdout or "[]")]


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
    job.meet(2)
    job.node(job.rank).ckpt("mirror", "r", "--off")
    with job.run("r", 2) as unmirrored:
        unmirrored.save(11, own(job, 11)).wait()
    wipe(job, 2) if job.rank else job.meet(2)
    with pytest.warns(RuntimeWarning, match="r@11 had not reached .* going back to r@10"):
        assert resumed(job, run) == 10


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
    with pytest.warns(RuntimeWarning, match="Trying"):
        assert resumed(job, run, "healthy") == 1
    state = {"own": torch.zeros(64)}
    with pytest.warns(RuntimeWarning, match="Trying"):
        dcp.load(state, storage_reader=run.reader("healthy"), process_group=job.group(2))
    assert torch.equal(state["own"], own(job, 1)["own"])


@contextlib.contextmanager
def slow_link(job):
    """Stops the agent of this rank's node for a while."""
    socket, agents = str(job.node(job.rank).path / "socket").encode(), []
    for each in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if {b"--agent", socket} <= set(each.read_bytes().split(b"\0")):
                agents.append(int(each.parent.name))
    (agent,) = agents
    os.kill(agent, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(agent, signal.SIGCONT)


@scenario(2)
def polling_gets_the_newest_copied_though_a_rank_lags(job):
    mirror = job.folder / "mirror"
    with job.run("r", 2, mirror=mirror) as run:
        run.save(0, own(job, 0)).wait()
        with slow_link(job) if job.rank else contextlib.nullcontext():
            for step in 1, 2, 3:
                saved = run.save(step, own(job, step))
                if not job.rank:
                    wait_until(saved.done, "the rank that is ahead is done")
        wait_until(saved.done, "the newest is copied")
        wait_until(lambda: 3 in remote_steps(job, mirror), "it is committed")


@scenario(2)
def what_must_be_kept_is_copied_though_a_slow_mirror_skipped_it(job):
    policy = {"keep_last": 1, "keep_best": "loss", "keep_every": 3}
    with job.run("r", 2, mirror=job.folder / "mirror", **policy) as run:
        run.save(0, own(job, 0), metrics={"loss": 5}).wait()
        with slow_link(job):
            for step, loss in enumerate([1, 3, 2, 4, 6], 1):
                tags = ["paper"] * (step == 2 and job.rank)
                run.save(step, own(job, step), metrics={"loss": loss}, tags=tags)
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


@scenario(2)
def a_removal_on_each_node_in_turn_takes_one_checkpoint(job):
    with job.run("r", 2, mirror=job.folder / "mirror") as run:
        for step in 1, 2, 3:
            run.save(step, own(job, step)).wait()
        for turn in range(2):
            if job.rank == turn:
                run.remove("latest")
            run.wait()
        assert remote_steps(job, run.mirror) == [1, 2]
        assert [each["step"] for each in job.node(job.rank).json("ls", "r")] == [1, 2]


@scenario(2)
def a_resume_sends_the_last_part_of_a_checkpoint_and_takes_it(job):
    with job.run("r", 2, mirror=job.folder / "mirror", keep_last=1) as run:
        run.save(1, own(job, 1)).wait()
    job.meet(2)
    job.node(job.rank).ckpt("mirror", "r", "--off")
    with job.run("r", 2) as unmirrored:
        unmirrored.save(2, own(job, 2)).wait()
    if job.rank:
        job.node(1).ckpt("push", "r", run.mirror, "--no-commit")
    wipe(job, 2) if job.rank else job.meet(2)
    assert resumed(job, run) == 2
