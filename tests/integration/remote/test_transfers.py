"""Push and pull, on a folder and on a real S3 server."""

import random
import uuid

import numpy as np
from command_line import floats, put, steps
from remotes import (
    MIB,
    Folder,
    fails,
    get,
    listed,
    push_steps,
    tensors,
    weights,
)
from wire import Wire


def test_a_checkpoint_comes_back_on_another_node_as_it_was(store, other, remote, seed):
    files = tensors(w=weights(seed, 9), zeros=np.zeros(MIB, np.float32), none=weights(seed, 0))
    files |= {"empty": b"", "noise": random.Random(seed).randbytes(5 * MIB)}
    put(store, "run", 1)
    saved = put(store, "run", 7, "--metric=loss=0.5", "--meta=a=b", "--tag=t", files=files)
    pushed = store.json("push", "run", remote.address)
    assert pushed["transferred_bytes"] < saved["logical_bytes"] - 4 * MIB
    assert remote.unfinished() == []

    pulled = other.json("pull", "run@t", remote.address)
    (there,) = listed(other, remote)
    for field in saved.keys() - {"new_bytes", "uid"}:
        assert pulled[field] == there[field] == saved[field], field
    assert get(other, "run") == files
    assert put(other, "run", 8)["id"] == saved["id"] + 1


def test_pushing_and_pulling_again_move_nothing_but_tags(store, other, remote):
    put(store, "run", 1, "--tag=old")
    store.ckpt("push", "run", remote.address)
    other.ckpt("pull", "run", remote.address)
    keys = remote.keys()
    store.ckpt("tag", "run", "new")
    store.ckpt("tag", "run", "old", "--delete")
    assert store.json("push", "run", remote.address)["transferred_bytes"] == 0
    now = remote.keys()
    assert [key for key in now if not key.endswith(".tag")] == keys
    assert listed(store, remote)[0]["tags"] == ["new", "old"]
    again = other.json("pull", "run", remote.address)
    assert (again["transferred_bytes"], sorted(again["tags"])) == (0, ["new", "old"])


def test_any_run_name_works_and_stays_inside_the_remote(store, remote):
    names = ["..", ".", "a/../../b", "/", "é 日本 &<%20+?#", "x" * 1024, "x" * 1023 + "y", "-x"]
    for name in names:
        put(store, name, 1, files={"name": name.encode()})
        store.ckpt("push", "--", name, remote.address)
    runs = store.json("ls", "--remote", remote.address)
    assert sorted(run["run"] for run in runs) == sorted(names)
    assert len(remote.keys()) == 2 * len(names)
    for name in names:
        assert get(store, name, "--remote", remote.address) == {"name": name.encode()}


def test_references_and_health_mean_the_same_on_a_remote(store, other, remote):
    push_steps(store, remote, 1, 2, 3, 3)
    put(store, "run", 4, files=floats(1, float("nan")))
    store.ckpt("push", "run", remote.address)
    there = listed(store, remote)
    assert [c["healthy"] for c in there] == [True] * 4 + [False]
    assert [c["id"] for c in there if c["superseded"]] == [3]
    for which, id in {"latest": 5, "healthy": 4, "best": 2, "3": 4, "id:3": 3}.items():
        assert other.json("pull", f"run@{which}", remote.address)["id"] == id
    assert not other.json("ls", "run")[-1]["healthy"]
    assert "it has 1, 2, 3, 3 and 4" in fails(other, "pull", "run@9", remote.address, status=3)
    assert "no run" in fails(other, "pull", "else", remote.address, status=3)


def test_an_id_of_another_history_is_refused_both_ways(store, other, remote):
    push_steps(store, remote, 1)
    put(other, "run", 5)
    keys = remote.keys()
    assert "belongs to another checkpoint" in fails(other, "push", "run", remote.address)
    assert "belongs to another checkpoint" in fails(other, "pull", "run", remote.address)
    assert (remote.keys(), steps(other, "run")) == (keys, [5])


def test_nodes_push_their_own_parts_and_attempts_never_mix(store, other, remote):
    store.start(), other.start()
    attempt = {"id": 1, "step": 3, "ranks": 2, "uuid": str(uuid.uuid4())}
    with Wire(store) as wire:
        wire.save("run", b"zero", rank=0, **attempt)
    with Wire(other) as wire:
        wire.save("run", b"a dead attempt", rank=1, **attempt | {"uuid": str(uuid.uuid4())})
        other.ckpt("push", "run@id:1", remote.address, "--no-commit")
        assert "lacks the part of rank 1" in fails(store, "push", "run@id:1", remote.address)
        assert listed(store, remote) == []
        wire.call("remove", run="run", which="id:1")
        wire.save("run", b"one", rank=1, **attempt)
    other.ckpt("push", "run@id:1", remote.address)
    (there,) = listed(store, remote)
    assert (there["uuid"], there["parts"], there["logical_bytes"]) == (attempt["uuid"], [0, 1], 7)

    store.ckpt("prune", "--remote", remote.address)
    assert len(remote.keys(".part")) == 2
    pulled = other.json("pull", "run", remote.address)
    assert (pulled["complete"], pulled["parts"]) == (True, [0, 1])
    assert get(other, "run") == {"data": b"zero"}


def test_deltas_travel_whole(store, other, tmp_path, seed):
    base, files = weights(seed, 2), {}
    for step in range(4):
        files[step] = tensors(w=base * np.float32(1 + step * 1e-6))
        put(store, "run", step, files=files[step])
    before = store.json("push", "run@0", tmp_path / "before")["transferred_bytes"]
    stored = store.json("status")["stored_bytes"]
    store.ckpt("compact", "--all")
    assert store.json("status")["stored_bytes"] < stored
    assert store.json("push", "run@0", tmp_path / "after")["transferred_bytes"] == before
    other.ckpt("pull", "run", tmp_path / "after")
    assert get(other, "run") == files[0]


def test_a_thinned_checkpoint_stays_thinned(store, other, tmp_path):
    for step in (1, 2):
        put(store, "run", step, files={"model": b"m%d" % step, "optimizer": b"o%d" % step})
    store.ckpt("push", "run@1", tmp_path / "early")
    store.ckpt("prune", "run", "--thin=optimizer:1")
    for folder in ("early", "late"):
        store.ckpt("push", "run@1", tmp_path / folder)
    assert not listed(store, Folder(tmp_path / "early"))[0]["thinned"]
    assert other.json("pull", "run@1", tmp_path / "late")["thinned_by"] == ["optimizer"]


def test_a_thinned_copy_does_not_pass_for_the_whole_one_that_is_pulled(store, tmp_path):
    files = {"model": b"m", "optimizer": b"o"}
    put(store, "run", 1, files=files)
    store.ckpt("push", "run", tmp_path / "remote")
    store.ckpt("policy", "run", "--thin=optimizer:1")
    put(store, "run", 2)
    for options in [], ["--tag=whole"]:
        assert "ckpt rm run@id:1" in fails(store, "pull", "run@1", tmp_path / "remote")
        store.ckpt("rm", "run@id:1")
        store.ckpt("pull", "run@1", tmp_path / "remote", *options, status=0 if options else 2)
    assert get(store, "run@1") == files
