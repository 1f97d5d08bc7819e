"""Pushes, prunes and removals that are killed, or that race each other."""

import random
import subprocess
import threading

import pytest
from command_line import put
from harness import PATIENCE_S
from remotes import (
    MIB,
    assert_whole,
    fails,
    large,
    listed,
    push_steps,
    start,
)
from s3_server import Gate, asks


def test_pushes_that_are_killed_or_pruned_leave_what_is_listed_whole(store, remote, seed):
    chance, files, stop = random.Random(seed), {}, threading.Event()
    for step in range(6):
        files[step] = {"noise": chance.randbytes(MIB)}
        put(store, "run", step, files=files[step])
    store.ckpt("push", "run", remote.address)
    failures = []

    def prune():
        while not stop.is_set():
            done = store.ckpt("prune", "--remote", remote.address, "--keep-every=2", status=None)
            failures.extend([done.stderr] * (done.returncode != 0))

    pruners = [threading.Thread(target=prune) for _ in range(2)]
    promised = {5}
    try:
        for pruner in pruners:
            pruner.start()
        for step in chance.choices(range(5), k=16):
            push = start(store, "push", f"run@{step}", remote.address)
            try:
                push.communicate(timeout=chance.choice([0.005, 0.02, 0.05, 0.1, PATIENCE_S]))
            except subprocess.TimeoutExpired:
                push.kill()
                push.communicate()
            promised |= {step} if push.returncode == 0 and step % 2 == 0 else set()
            assert promised <= {checkpoint["step"] for checkpoint in listed(store, remote)}
    finally:
        stop.set()
        for pruner in pruners:
            pruner.join()
    assert failures == []
    assert_whole(store, remote, files)


@pytest.mark.parametrize("kind", ["create", "part", "complete", "put"])
def test_a_push_killed_after_any_write_is_whole_or_swept(store, bucket, proxy, seed, kind):
    files = {1: large(seed), 2: {"small": b"2"}}
    put(store, "run", 1, files=files[1])
    proxy.handle = gate = Gate(asks(kind), after=True)
    push = start(store, "push", "run", bucket.address)
    gate.wait()
    push.kill()
    push.communicate()
    gate.opened.set()
    assert len(listed(store, bucket)) == (kind == "put")

    put(store, "run", 2, files=files[2])
    store.ckpt("push", "run", bucket.address)
    store.ckpt("prune", "--remote", bucket.address)
    assert (len(bucket.keys()), bucket.unfinished()) == (4 if kind == "put" else 2, [])
    assert_whole(store, bucket, files)


@pytest.mark.parametrize(
    "pruner_waits",
    [asks("put", ".sweep"), asks("delete", ".part"), asks("delete", ".sweep"), asks("uploads")],
    ids=["before its notice", "before deleting", "after deleting", "at its end"],
)
def test_a_commit_that_races_a_sweep_keeps_its_parts(store, bucket, proxy, pruner_waits):
    files = {step: {"step": b"%d" % step} for step in (1, 2)}
    for step in files:
        put(store, "run", step, files=files[step])
    store.ckpt("push", "run", bucket.address)
    commit, sweep = Gate(asks("put", ".commit")), Gate(pruner_waits)
    proxy.handle = lambda request: commit(request, sweep)
    push = start(store, "push", "run@1", bucket.address)
    commit.wait()
    prune = start(store, "prune", "--remote", bucket.address)
    sweep.wait()
    for gate, process in ((commit, push), (sweep, prune)):
        gate.opened.set()
        assert process.communicate(timeout=PATIENCE_S)[1] == "" and process.returncode == 0
    assert (len(listed(store, bucket)), len(bucket.keys())) == (2, 4)
    assert_whole(store, bucket, files)


def test_a_prune_that_saw_a_commit_without_parts_spares_the_push_that_mends_it(
    store, bucket, proxy
):
    push_steps(store, bucket, 2, 3)
    bucket.delete(min(bucket.keys(".part")))
    proxy.handle = gate = Gate(lambda r: asks("delete", ".commit")(r) or asks("uploads")(r))
    prune = start(store, "prune", "--remote", bucket.address, "--keep-every=2")
    gate.wait()
    store.ckpt("push", "run@2", bucket.address)
    gate.opened.set()
    assert prune.communicate(timeout=PATIENCE_S)[1] == "" and prune.returncode == 0
    assert [checkpoint["step"] for checkpoint in listed(store, bucket)] == [2, 3]


def test_a_push_waits_for_a_daemon_that_someone_else_restarts(store, bucket, proxy):
    store.start()
    put(store, "run", 1, files={"a": b"1"})
    proxy.handle = gate = Gate(asks("list"), after=True)
    push = start(store, "push", "run", bucket.address, "--socket", store.socket)
    gate.wait()
    store.kill()
    gate.opened.set()
    store.start()
    assert push.communicate(timeout=PATIENCE_S)[1] == "" and push.returncode == 0
    assert_whole(store, bucket, {1: {"a": b"1"}})


def test_of_two_histories_that_race_for_an_id_one_wins(store, other, bucket, proxy):
    put(store, "run", 1)
    winner = put(other, "run", 2)
    proxy.handle = gate = Gate(asks("put", ".commit"))
    push = start(store, "push", "run", bucket.address)
    gate.wait()
    other.ckpt("push", "run", bucket.address)
    gate.opened.set()
    assert "belongs to another checkpoint" in push.communicate(timeout=PATIENCE_S)[1]
    assert [checkpoint["uuid"] for checkpoint in listed(store, bucket)] == [winner["uuid"]]


def test_a_tag_that_races_a_removal_leaves_no_damaged_checkpoint(store, bucket, proxy):
    push_steps(store, bucket, 1, 2)
    proxy.handle = gate = Gate(asks("put", ".commit"))
    tag = start(store, "tag", "run", "late", "--remote", bucket.address)
    gate.wait()
    assert "is tagged" in fails(store, "rm", "run@2", "--remote", bucket.address)
    store.ckpt("rm", "run@2", "--force", "--remote", bucket.address)
    gate.opened.set()
    assert "meanwhile" in tag.communicate(timeout=PATIENCE_S)[1] and tag.returncode == 3
    assert [c["step"] for c in listed(store, bucket)] == [1] and len(bucket.keys()) == 2


def test_a_tag_that_meets_a_late_sweep_loses_no_checkpoint(store, bucket, proxy):
    for step in 1, 2:
        put(store, "run", step)
    store.ckpt("push", "run", bucket.address)
    store.ckpt("push", "run@1", bucket.address, "--no-commit")
    proxy.handle = notice = Gate(asks("put", ".sweep"))
    prune = start(store, "prune", "--remote", bucket.address)
    notice.wait()
    store.ckpt("push", "run@1", bucket.address)

    commit, reprieve = Gate(asks("put", ".commit")), Gate(asks("get", ".commit"))
    proxy.handle = commit
    tag = start(store, "tag", "run@1", "keep", "--remote", bucket.address)
    commit.wait()
    proxy.handle = reprieve
    notice.opened.set()
    reprieve.wait()
    assert "try again" in fails(store, "tag", "run@1", "other", "--remote", bucket.address)
    commit.opened.set()
    assert "try again" in tag.communicate(timeout=PATIENCE_S)[1]
    reprieve.opened.set()
    assert prune.communicate(timeout=PATIENCE_S)[1] == ""
    assert [c["step"] for c in listed(store, bucket)] == [1, 2] and len(bucket.keys()) == 5


def test_of_two_tags_that_are_added_at_once_neither_is_lost(store, bucket, proxy):
    push_steps(store, bucket, 1, 2)
    proxy.handle = gate = Gate(asks("put", ".commit"))
    slow = start(store, "tag", "run@1", "brief", "--remote", bucket.address)
    gate.wait()
    store.ckpt("tag", "run@1", "paper", "--remote", bucket.address)
    gate.opened.set()
    assert slow.communicate(timeout=PATIENCE_S)[1] == ""
    store.ckpt("tag", "run@1", "brief", "--delete", "--remote", bucket.address)
    store.ckpt("prune", "run", "--keep-last=1", "--remote", bucket.address)
    assert [c["tags"] for c in listed(store, bucket)] == [["paper"], []]
