"""Three users' trainers move to another node, through S3."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import PATIENCE_S, ROOT
from remotes import start
from s3_server import Gate

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="switching users needs root"
)

USERS = [61001, 61002, 61003]

# The daemon sees the effective user. Files are still read as root, wherever this Python is.
TRAINER = """
import ctypes, os, sys
import ckptd, numpy as np

first, end, *users = map(int, sys.argv[2:])
for uid in users:
    os.seteuid(uid)
    ctypes.CDLL(None).setfsuid(0)
    start = np.random.default_rng(uid).standard_normal(1 << 16, np.float32)
    state = {"w": np.zeros_like(start), "count": 0}
    with ckptd.Run("gpt", keep_last=2 + uid % 2, socket=sys.argv[1]) as run:
        assert run.resume(state) == state["count"] == first
        assert (state["w"] == start * first).all()
        for step in range(first, end):
            state = {"w": start * (step + 1), "count": step + 1}
            run.save(step, state, metrics={"loss": 1 / (step + 1)}, tags=["first"] * (step == 0))
    os.seteuid(0)
"""


def train(socket, first, end, users=USERS):
    command = [sys.executable, "-c", TRAINER, socket, *map(str, [first, end, *users])]
    env = os.environ | {"PYTHONPATH": str(ROOT / "client/python")}
    subprocess.run(command, env=env, check=True, timeout=PATIENCE_S)


def contents(store):
    runs = "SELECT uid, run, policy FROM runs ORDER BY uid"
    checkpoints = """SELECT uid, id, step, uuid, time, tag FROM checkpoints
        LEFT JOIN tags USING (run, owner, id, step) ORDER BY uid, id"""
    return store.json("sql", runs), store.json("sql", checkpoints)


def test_a_node_is_drained_and_restored_with_a_kill_halfway_through_each(store, other, s3, proxy):
    def stop_at(method, step, *command, node):
        """Holds the command in the second user's checkpoint of that step."""
        key = f"~{USERS[1]}/gpt/parts/{step + 1:010}"
        gate = Gate(lambda request: request.command == method and key in request.key)
        proxy.handle = gate
        child = start(node, *command)
        gate.wait()
        return child, gate

    def kill(child, gate):
        child.kill()
        child.communicate()
        gate.opened.set()
        proxy.seen.clear()

    def parts(uid, kind):
        keys = [key for each, key in proxy.seen if each == kind]
        return [key for key in keys if f"~{uid}/" in key and key.endswith(".part")]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        old, new = Path(folder, "old"), Path(folder, "new")
        store.start("--socket", old)
        other.start("--socket", new, "--default-policy", "--keep-last 1")
        train(old, 0, 5)

        # Saves go on meanwhile, and prune what the push has yet to reach.
        held = stop_at("PUT", 3, "push", "--all", s3, node=store)
        train(old, 5, 8, USERS[1:])
        kill(*held)
        assert store.json("push", "--all", s3)["checkpoints"] == len(contents(store)[1]) == 12
        assert not parts(USERS[0], "put") and parts(USERS[2], "put")

        kill(*stop_at("GET", 6, "pull", "--all", s3, node=other))
        assert 0 < len(contents(other)[1]) < 12
        other.ckpt("pull", "--all", s3)
        assert sorted(bool(parts(uid, "get")) for uid in USERS) == [False, True, True]
        assert contents(other) == contents(store)

        train(new, 5, 9, USERS[:1])
        train(new, 8, 9, USERS[1:])
        moved_on = contents(other)
        other.ckpt("pull", "--all", s3)
        assert contents(other) == moved_on
