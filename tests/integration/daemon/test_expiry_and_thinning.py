"""Retention that needs a tree, or a clock that is set back."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from gate import Gate
from harness import SAMPLES
from series import files, flip, noise, steps
from wire import Wire

DAY_S = 86400


def keys(store, ref):
    return [tensor["key"] for tensor in store.json("show", ref)["tensors"]]


def test_thinning_a_tree_drops_keys_and_keeps_the_rest_exact(store):
    source = SAMPLES / "torch" / "train_state.pt"
    for step in (1, 2, 3):
        store.ckpt("edit", source, "--into", "run", "--set", f"epoch={step}", "--step", step)
    store.ckpt("tag", "run@1", "whole")
    everything = keys(store, "run@2")

    done = store.ckpt("prune", "run", "--thin", "optimizer:1", "--thin", "absent:1", status=2)
    assert '"absent" matches no key or file' in done.stderr
    store.stop()
    (store.path / "index.db").unlink()
    assert [entry["thinned_by"] for entry in store.json("ls", "run")] == [[], ["optimizer"], []]
    assert keys(store, "run@whole") == everything
    assert keys(store, "run@2") == [key for key in everything if not key.startswith("optimizer")]
    for key in keys(store, "run@2"):
        stored = store.ckpt("cat", "run@2", key, "--raw", text=False).stdout
        assert stored == store.ckpt("cat", source, key, "--raw", text=False).stdout
    store.ckpt("verify")


def put_pair(store, folder, step):
    folder.mkdir(exist_ok=True)
    for name in ("model", "optimizer"):
        (folder / name).write_bytes(noise(f"{name}{step}", 4000))
    store.ckpt("put", "run", folder, "--step", step)


def test_a_pattern_that_is_given_twice_still_marks_what_it_thinned(store, tmp_path):
    for step in (1, 2):
        put_pair(store, tmp_path / "files", step)
    store.ckpt("prune", "run", "--thin", "optimizer:1", "--thin", "optimizer:1")
    assert [entry["thinned"] for entry in store.json("ls", "run")] == [True, False]


def test_thinning_does_not_make_a_damaged_checkpoint_the_newest_healthy(store, tmp_path):
    for step in (1, 2, 3):
        put_pair(store, tmp_path / "files", step)
    for pack in files(store, "packs")[1:]:
        flip(pack, 1000)
    store.ckpt("verify", status=1)
    for _ in range(2):
        store.ckpt("prune", "run", "--keep-last", 2, "--thin", "optimizer:1")
    assert steps(store, "run") == [1, 2, 3]
    assert [entry["healthy"] for entry in store.json("ls", "run")] == [True, False, False]


def backdate_commits(store, days):
    for file in files(store, "commits"):
        os.utime(file, (then := time.time() - days * DAY_S, then))


def test_an_old_run_that_was_just_pulled_does_not_expire(store, tmp_path):
    store.start("--expire-idle-runs", "30d")
    with Wire(store) as wire:
        wire.save("old", b"data", time=time.time() - 40 * DAY_S)
    store.ckpt("push", "old", tmp_path / "remote")
    store.ckpt("rm", "--run", "old")
    store.ckpt("pull", "old", tmp_path / "remote")
    assert not store.json("prune")["runs"][0]["expired"]
    backdate_commits(store, 31)
    assert store.json("prune")["runs"][0]["expired"]


@pytest.mark.parametrize("use", ["a save", "a save that looks old", "an open save", "a tag"])
def test_a_run_that_is_used_while_its_expiry_is_planned_stays_whole(store, use):
    store.start("--expire-idle-runs", "30d", "--compaction", "off")
    long_ago = time.time() - 40 * DAY_S
    with Wire(store) as wire:
        for step in (1, 2):
            wire.save("run", noise(step, 100), step=step, time=long_ago)
    backdate_commits(store, 40)
    assert store.json("prune", "--dry-run")["runs"][0]["expired"]

    with ThreadPoolExecutor() as threads, Wire(store) as wire:
        with Gate(files(store, "manifests")[0]) as measuring:
            pruning = threads.submit(store.json, "prune")
            measuring.await_arrival()
            if use == "a save":
                wire.save("run", b"new", step=3)
            elif use == "a save that looks old":
                wire.save("run", b"new", step=3, time=long_ago)
                backdate_commits(store, 40)
            elif use == "an open save":
                wire.begin("run", 3, step=3)
            else:
                store.ckpt("tag", "run@2", "paper")
        report = pruning.result()
        if use == "an open save":
            wire.send(b"new", last=True)
            wire.call("wait")
    assert (report["runs"][0]["expired"], report["freed_bytes"]) == (False, 0)
    assert steps(store, "run") == ([1, 2] if use == "a tag" else [1, 2, 3])


def test_idle_runs_expire_only_when_the_operator_asks(store):
    def runs():
        store.ckpt("prune")
        return sorted(run["run"] for run in store.json("ls"))

    store.start()
    with Wire(store) as wire:
        for name, age_days in {"idle": 40, "tagged": 40, "held": 40, "recent": 20}.items():
            wire.save(name, b"data", time=time.time() - age_days * DAY_S)
    store.ckpt("tag", "tagged", "paper")
    backdate_commits(store, 40)
    assert runs() == ["held", "idle", "recent", "tagged"]

    store.stop()
    store.start("--expire-idle-runs", "30d")
    with Wire(store) as trainer:
        trainer.save("held", b"data", writer="job", time=time.time() - 39 * DAY_S)
        backdate_commits(store, 39)
        store.ckpt("prune", "idle")
        assert len(store.json("ls")) == 4
        assert runs() == ["held", "recent", "tagged"]
