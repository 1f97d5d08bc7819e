"""Pruning, tagging and removing on a remote."""

from command_line import put, steps
from remotes import (
    fails,
    listed,
    push_steps,
)
from s3_server import asks, refusal


def test_prune_keeps_what_a_policy_keeps(store, remote):
    push_steps(store, remote, 1, 2, 3, 4, 5)
    store.ckpt("tag", "run@1", "keep")
    store.ckpt("push", "run@1", remote.address)
    rules, keys = ["--remote", remote.address, "--keep-last=1", "--keep-best=loss"], remote.keys()
    planned = store.json("prune", "run", *rules, "--dry-run")
    assert remote.keys() == keys
    assert store.json("prune", *rules)["freed_bytes"] == planned["freed_bytes"] > 0
    assert steps(store, "run", "--remote", remote.address) == [1, 2, 5]
    assert (len(remote.keys()), len(steps(store, "run"))) == (7, 5)
    capped = store.json("prune", "--remote", remote.address, "--max-size=1", status=2)
    assert "max-size" in capped["runs"][0]["warning"]
    assert steps(store, "run", "--remote", remote.address) == [1, 5]


def test_a_misspelt_metric_prunes_nothing_there(store, other, remote):
    push_steps(store, remote, 1, 2, 3)
    for run in ["run"], []:
        said = fails(other, "prune", *run, "--remote", remote.address, "--keep-best=lost:min")
        assert 'did you mean "loss"?' in said and len(listed(other, remote)) == 3


def test_the_runs_policy_travels_to_the_remote_and_not_back(store, other, remote):
    store.ckpt("policy", "run", "--keep-last=2")
    push_steps(store, remote, 1, 2, 3)
    other.ckpt("prune", "--remote", remote.address)
    assert steps(other, "run", "--remote", remote.address) == [2, 3]
    other.ckpt("pull", "run", remote.address)
    assert other.json("policy", "run")["source"] == "none"

    other.ckpt("policy", "run", "--keep-last=1")
    assert "--tag" in fails(other, "pull", "run@2", remote.address)
    assert other.json("pull", "run@2", remote.address, "--tag=keep")["tags"] == ["keep"]


def test_unfinished_pushes_are_swept_only_below_a_complete_checkpoint(store, remote):
    push_steps(store, remote, 1)
    put(store, "run", 2)
    store.ckpt("push", "run", remote.address, "--no-commit")
    remote.begin_upload(remote.keys(".part")[1].replace(".0.0001", ".0.0002"))
    remote.write("run/parts/notes.txt", b"someone else's")
    before = remote.keys(), remote.unfinished()
    store.ckpt("prune", "--remote", remote.address)
    assert (remote.keys(), remote.unfinished()) == before and len(before[1]) == 1

    push_steps(store, remote, 3)
    store.ckpt("prune", "--remote", remote.address)
    assert (len(remote.keys(".part")), len(remote.keys()), remote.unfinished()) == (2, 5, [])
    assert steps(store, "run", "--remote", remote.address) == [1, 3]


def test_a_prune_deletes_the_commit_first_and_the_next_finishes_its_work(store, bucket, proxy):
    push_steps(store, bucket, 1, 2)
    proxy.handle = lambda r: (
        refusal(403, "AccessDenied") if asks("delete", ".part")(r) else r.forward()
    )
    assert "may not DELETE" in fails(store, "prune", "--remote", bucket.address, "--keep-last=1")
    assert [len(bucket.keys(suffix)) for suffix in (".commit", ".part", ".sweep")] == [1, 2, 1]
    proxy.handle = lambda request: request.forward()
    store.ckpt("prune", "--remote", bucket.address)
    assert len(bucket.keys()) == 2


def test_tags_change_on_a_remote_without_a_daemon(store, other, remote):
    push_steps(store, remote, 1, 2, 3)
    there, parts = ["--remote", remote.address], remote.keys(".part")
    for ref, tag in ("run@1", "a"), ("run@a", "b"), ("run@a", "b"), ("run@2", "c"):
        other.ckpt("tag", ref, tag, *there)
    assert other.json("tag", "run", "c", "--delete", *there)["step"] == 2
    assert "no tag" in fails(other, "tag", "run@2", "c", "--delete", *there, status=3)
    assert "it has 1, 2 and 3" in fails(other, "tag", "run@9", "c", *there, status=3)
    assert [c["tags"] for c in listed(other, remote)] == [["a", "b"], [], []]
    assert remote.keys(".part") == parts
    other.ckpt("prune", "--keep-last=1", *there)
    assert steps(other, "run", *there) == [1, 3] and not other.path.exists()


def test_rm_takes_a_checkpoint_off_a_remote_even_if_it_is_damaged(store, other, remote):
    push_steps(store, remote, 1, 2, 3, 4, 5)
    there = ["--remote", remote.address]
    other.ckpt("tag", "run@1", "keep", *there)
    assert "--force" in fails(other, "rm", "run@1", *there)
    fails(other, "rm", "--run=run", *there)
    remote.write(remote.keys(".commit")[4], b"garbled")
    remote.delete(remote.keys(".part")[2])  # as if its push had lost a race with a prune
    assert other.json("rm", "run@latest", "run@4", "run@keep", "--force", *there)["removed"] == 3
    assert [(c["step"], c["healthy"]) for c in listed(other, remote)] == [(2, True)]
    assert len(remote.keys()) == 2 and len(steps(store, "run")) == 5
