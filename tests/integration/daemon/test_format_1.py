"""Every later release opens the store and the remote that the first one wrote, and keeps its ABI.

The store's runs belong to the uid that made them. Whoever runs a daemon is its operator, and so can
name that owner."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from command_line import put, steps
from compatibility import (
    CODECS,
    abi,
    describe_files,
    expected,
    pack_codecs,
    part_codecs,
    sha256,
    unpack,
)
from harness import BUILD, ROOT, Store

EXPECTED = expected()
OWNER = f"--owner={EXPECTED['uid']}"


def check_listing(store, *place):
    assert {run["run"] for run in store.json("ls", *place)} == EXPECTED["runs"].keys()
    for run, wanted in EXPECTED["runs"].items():
        for found, each in zip(store.json("ls", run, *place), wanted, strict=True):
            facts = {key: each[key] for key in each.keys() - {"files", "tensors"}}
            assert {key: found[key] for key in facts} == facts, run


def check_contents(store, *owner):
    for run, wanted in EXPECTED["runs"].items():
        for each in wanted:
            ref = f"{run}@id:{each['id']}"
            for key, digest in each.get("tensors", {}).items():
                raw = store.ckpt("cat", ref, key, "--raw", *owner, text=False).stdout
                assert sha256(raw) == digest, (ref, key)
            with tempfile.TemporaryDirectory(dir=store.path.parent) as folder:
                store.ckpt("get", ref, folder, *owner)
                assert "files" not in each or describe_files(folder) == each["files"], ref
    assert store.json("verify")["damaged"] == []


def test_the_fixtures_have_every_codec(tmp_path):
    assert pack_codecs(unpack("store", tmp_path)) == set(CODECS)
    assert part_codecs(unpack("remote", tmp_path)) == {"raw", "zstd", "planes"}


@pytest.mark.parametrize("index", ["kept", "lost"])
def test_the_store_opens_whole_and_can_be_used(store, tmp_path, index):
    assert (unpack("store", tmp_path) / "index.db").exists()
    if index == "lost":
        (store.path / "index.db").unlink()
    check_listing(store, OWNER)
    for run, policy in EXPECTED["policies"].items():
        assert store.json("policy", run, OWNER)["policy"] == policy
    for which, step in {"best": 3, "paper": 2}.items():
        assert store.json("tag", f"series@{which}", "seen", OWNER)["step"] == step
    assert put(store, "tree", 4)["id"] == (4 if os.getuid() == EXPECTED["uid"] else 1)
    store.ckpt("gc")
    assert store.json("status")["warnings"] == []
    check_contents(store, OWNER)


@pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="switching users needs root"
)
def test_the_store_opens_for_a_user_who_did_not_write_it():
    stranger = EXPECTED["uid"] + 61001
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store = Store(unpack("store", folder))
        for program in "ckpt", "ckptd":  # the build may be out of that user's reach
            shutil.copy(BUILD / program, folder)
        for path in folder, *folder.rglob("*"):
            os.chown(path, stranger, stranger)
        try:
            command = [folder / "ckpt", "get", "series@paper", "out", OWNER]
            user = {"user": stranger, "group": stranger, "extra_groups": []}
            subprocess.run(command, check=True, cwd=folder, env=store.env, **user)
        finally:
            store.close()
        assert describe_files(folder / "out") == EXPECTED["runs"]["series"][1]["files"]


def test_the_remote_is_pulled_whole(store, tmp_path):
    remote = unpack("remote", tmp_path)
    before = describe_files(remote)
    check_listing(store, "--remote", remote)
    policies = {run["run"]: run["policy"] for run in store.json("ls", "--remote", remote)}
    assert {run: policy for run, policy in policies.items() if policy} == EXPECTED["policies"]
    for run, wanted in EXPECTED["runs"].items():
        for each in wanted:
            store.ckpt("pull", f"{run}@id:{each['id']}", remote)
    check_listing(store)
    check_contents(store)
    assert store.json("push", "ranks", remote)["transferred_bytes"] == 0
    assert store.json("prune", "--remote", remote)["freed_bytes"] == 0
    assert describe_files(remote) == before


def test_puts_go_on_in_the_remote_under_its_policy_and_leave_its_other_runs(store, tmp_path):
    remote = unpack("remote", tmp_path)
    env = store.env | {"CKPT_MIRROR": str(remote)}
    for step in range(5, 14):
        assert put(store, "series", step, "--metric=loss=9", env=env)["id"] == step

    # The policy keeps the last nine, and the best, which is step 3. Step 2 has tags.
    assert steps(store, "series", "--remote", remote) == [2, 3, *range(5, 14)]
    for each in EXPECTED["runs"]["series"][1:3]:
        folder = tmp_path / str(each["step"])
        store.ckpt("get", f"series@{each['step']}", folder, "--remote", remote)
        assert describe_files(folder) == each["files"]
    for run in EXPECTED["runs"].keys() - {"series"}:
        assert steps(store, run, "--remote", remote) == [c["step"] for c in EXPECTED["runs"][run]]


def test_libckpt_keeps_its_symbols_structs_and_constants():
    """A struct may grow at its end, and new symbols get a new version; docs/development.md says
    how to record that. No other line of the file ever changes."""
    assert abi() == (ROOT / "tests" / "data" / "abi.txt").read_text().splitlines()
