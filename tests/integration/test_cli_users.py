"""Every command under real uids, on one daemon that runs as a user of its own."""

import grp
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from command_line import floats
from harness import BUILD, PATIENCE_S, Store

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="switching users needs root"
)

ALICE, BOB, OPERATOR, SERVICE = range(61001, 61005)

# Each names Alice's run, in an order in which all of them succeed.
READING = [
    "ls secret",
    "get secret out",
    "verify secret",
    "policy secret",
    "prune secret --keep-last 1 --dry-run",
    "show secret",
    "du secret",
    "cat secret w",
    "diff secret@2 secret@2",
    "doctor secret",
    "export secret out.safetensors",
]
CHANGING = [
    "tag secret@2 seen",
    "tag secret@2 seen --delete",
    "prune secret --keep-last 1",
    "rm secret@2",
    "rm --run secret",
]


class Node:
    """A daemon, and a copy of ckpt, in a folder that every user can reach."""

    def __init__(self, folder):
        self.folder = folder
        self.operators = next(group for group in grp.getgrall() if group.gr_gid != 0)
        self.store = Store(folder / str(SERVICE) / "store")
        self.socket = folder / str(SERVICE) / "socket"
        folder.chmod(0o755)
        for program in ["ckpt", "ckptd"]:
            shutil.copy(BUILD / program, folder)
        for uid in [0, ALICE, BOB, OPERATOR, SERVICE]:
            (folder / str(uid)).mkdir()
            os.chown(folder / str(uid), uid, uid)
        (folder / "config").write_text(f"operators = {self.operators.gr_name}\n")
        for step in [1, 2]:
            (folder / f"step_{step}").write_bytes(floats(step, 7)["model.safetensors"])

    def identity(self, uid):
        groups = [self.operators.gr_gid] if uid == OPERATOR else []
        return {"user": uid, "group": uid, "extra_groups": groups, "cwd": self.folder / str(uid)}

    def start(self):
        options = ["--socket", self.socket, "--config", self.folder / "config"]
        return self.store.start(
            *options, executable=self.folder / "ckptd", **self.identity(SERVICE)
        )

    def ckpt(self, uid, line, status=0):
        command = [self.folder / "ckpt", "--socket", self.socket, *shlex.split(line)]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE_S}
        done = subprocess.run(command, **options, **self.identity(uid))
        assert done.returncode == status, f"{uid}: {line}: {done.stderr}"
        return done

    def json(self, uid, line):
        return json.loads(self.ckpt(uid, f"--json {line}").stdout)


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory(prefix="ckptd-users-", dir="/tmp") as folder:
        made = Node(Path(folder))
        try:
            made.start()
            for step in [1, 2]:
                made.ckpt(ALICE, f"put secret ../step_{step} --metric secret_loss={3 - step}")
            yield made
        finally:
            made.store.close()


def test_another_users_run_does_not_exist_and_cannot_be_asked_for(node):
    before = node.json(ALICE, "ls secret")
    for line in [*READING, *CHANGING, "edit secret --into mine --drop w"]:
        node.ckpt(BOB, line, status=3)
        node.ckpt(BOB, f"{line} --owner {ALICE}", status=2)
    node.ckpt(BOB, f"policy secret --keep-last 1 --owner {ALICE}", status=2)
    node.ckpt(BOB, "policy secret --keep-last 1")
    node.ckpt(BOB, f"put secret ../step_1 --owner {ALICE}", status=2)
    node.ckpt(BOB, "prune --keep-last 1")
    node.ckpt(BOB, "gc")
    assert node.json(ALICE, "ls secret") == before
    assert node.json(ALICE, "policy secret")["source"] == "none"
    assert list((node.folder / str(BOB)).iterdir()) == []
    assert node.store.path.stat().st_mode & 0o077 == 0


def test_listings_and_queries_show_nothing_of_another_user(node):
    node.ckpt(ALICE, "tag secret secret-tag")
    views = [f"sql 'SELECT * FROM {view}'" for view in ["runs", "checkpoints", "metrics", "tags"]]
    for line in ["ls", "status", "status --json", "status --prometheus", "prune --dry-run", *views]:
        assert "secret" not in node.ckpt(BOB, line).stdout, line
        assert "secret" in node.ckpt(OPERATOR, line).stdout, line
    node.ckpt(BOB, f"ls --owner {ALICE}", status=2)
    assert node.json(BOB, "verify")["checkpoints"] == 0
    status = node.json(BOB, "status")
    assert (status["runs"], status["checkpoints"], status["logical_bytes"]) == (0, 0, 0)


def test_two_users_runs_of_one_name_share_nothing(node):
    again = node.json(ALICE, "put copy ../step_1")
    assert node.json(BOB, "put secret ../step_1")["new_bytes"] > again["new_bytes"]
    owners = [run["uid"] for run in node.json(OPERATOR, "ls --where run=secret")]
    assert owners == [ALICE, BOB]
    assert [run["uid"] for run in node.json(OPERATOR, f"ls --owner {BOB}")] == [BOB]

    assert "--owner" in node.ckpt(OPERATOR, "rm --run secret", status=2).stderr
    node.ckpt(OPERATOR, f"prune --keep-last 1 --owner {BOB}")
    node.ckpt(BOB, "rm --run secret")
    node.ckpt(BOB, "gc")
    node.ckpt(ALICE, "get secret@1 out")
    restored = node.folder / str(ALICE) / "out/step_1"
    assert restored.read_bytes() == (node.folder / "step_1").read_bytes()
    assert restored.stat().st_uid == ALICE


def test_a_prune_of_all_runs_takes_no_users_best_for_having_another_metric(node):
    for step in [1, 2]:
        node.ckpt(BOB, f"put secret ../step_{step} --metric val_loss={3 - step}")
    for metric, other in ("val_loss", "secret_loss"), ("secret_loss", "val_loss"):
        assert other in node.ckpt(OPERATOR, f"prune --keep-best {metric}", status=2).stderr
    assert [run["checkpoints"] for run in node.json(OPERATOR, "ls")] == [2, 2]
    node.ckpt(BOB, "prune --keep-best val_loss")
    node.ckpt(OPERATOR, f"prune --keep-best secret_loss --owner {ALICE}")
    assert [run["checkpoints"] for run in node.json(OPERATOR, "ls")] == [1, 1]


def test_folders_above_the_destination_need_only_be_searchable(node):
    inner = node.folder / "closed/read-only/own"
    inner.mkdir(parents=True)
    os.chown(inner, ALICE, ALICE)
    inner.parent.chmod(0o555)
    inner.parent.parent.chmod(0o111)
    node.ckpt(ALICE, f"get secret {inner}/new/out")
    node.ckpt(ALICE, f"export secret {inner}/out.safetensors")
    inner.parent.chmod(0o111)
    node.ckpt(ALICE, f"push secret {inner}")
    node.ckpt(ALICE, f"prune --keep-last 1 --remote {inner}")
    assert (inner / "new/out/step_2").read_bytes() == (node.folder / "step_2").read_bytes()


@pytest.mark.parametrize("uid", [ALICE, OPERATOR, 0])
def test_operators_and_root_can_do_all_that_the_owner_can_but_save(node, uid):
    edit = f"edit secret --into mine --rename w=v --owner {ALICE}"
    node.ckpt(uid, edit, status=0 if uid == ALICE else 2)
    for line in [*READING, "policy secret --keep-all", *CHANGING]:
        node.ckpt(uid, f"{line} --owner {ALICE}")
    assert node.ckpt(0, "ls --names").stdout == ("mine\n" if uid == ALICE else "")


@pytest.mark.parametrize("uid", [SERVICE, OPERATOR, 0])
def test_only_root_operators_and_its_own_user_stop_the_daemon(node, uid):
    node.ckpt(ALICE, "stop", status=2)
    assert node.store.pid
    node.ckpt(uid, "stop")
    assert node.store.children[0].wait(PATIENCE_S) == 0


def test_du_and_prune_say_whose_run_it_is_and_count_shared_data_once(node):
    node.ckpt(BOB, "put secret ../step_1")
    node.ckpt(BOB, "put copy ../step_1")
    node.ckpt(BOB, "policy secret --max-size 1")
    assert f"secret of {BOB}: the cap" in node.ckpt(OPERATOR, "prune").stderr
    assert f"secret of {ALICE}" in node.ckpt(OPERATOR, "du").stdout
    usage = node.json(BOB, "du")
    assert usage["disk_bytes"] == node.json(BOB, "status")["stored_bytes"]
    assert usage["disk_bytes"] < sum(run["stored_bytes"] for run in usage["runs"])
    assert node.json(OPERATOR, f"du --owner {BOB}") == usage
