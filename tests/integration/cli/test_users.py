"""Every command under real uids, on one daemon that runs as a user of its own."""

import grp
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from command_line import floats, row
from harness import BUILD, PATIENCE_S, Store
from wire import Refused, Wire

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
    "export secret model/",
]
CHANGING = [
    "tag secret@2 seen",
    "tag secret@2 seen --delete",
    "annotate secret@2 --meta by=operator",
    "prune secret --keep-last 1",
    "rm secret@2",
    "rm --run secret",
]
FORKING = ["cp secret@1 fork", "mv secret renamed"]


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
    for line in [*READING, *CHANGING, "edit secret --into mine --drop w", *FORKING]:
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
    assert node.ckpt(0, "ls --names").stdout == (f"@{ALICE}/mine\n" if uid == ALICE else "")


def test_what_an_operator_forks_or_renames_stays_its_owners(node):
    for line in FORKING:
        node.ckpt(OPERATOR, line, status=2)
        node.ckpt(OPERATOR, f"{line} --owner {ALICE}")
    assert node.ckpt(0, "ls --names").stdout.split() == [f"@{ALICE}/fork", f"@{ALICE}/renamed"]
    node.ckpt(ALICE, "get fork out")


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
    assert f"secret of {BOB}: the cap" in node.ckpt(OPERATOR, "prune", status=2).stderr
    assert f"secret of {ALICE}" in node.ckpt(OPERATOR, "du").stdout
    usage = node.json(BOB, "du")
    assert usage["disk_bytes"] == node.json(BOB, "status")["stored_bytes"]
    assert usage["disk_bytes"] < sum(run["stored_bytes"] for run in usage["runs"])
    assert node.json(OPERATOR, f"du --owner {BOB}") == usage


def test_listed_names_lead_to_the_listed_owners_run(node):
    for step in [1, 2]:
        node.ckpt(OPERATOR, f"put secret ../step_{step} --metric secret_loss=1")
    own = node.json(OPERATOR, "ls secret")
    names = node.ckpt(OPERATOR, "ls --names").stdout.split()
    assert names == [f"@{ALICE}/secret", "secret"]
    listed = node.ckpt(OPERATOR, f"ls {names[0]} --names").stdout.split()
    assert listed == [f"@{ALICE}/secret@id:{n}" for n in (1, 2)]

    for mixed in f"{listed[0]} secret@1", f"{listed[0]} @{BOB}/x@1", f"{listed[0]} --owner root":
        assert "one user's runs" in node.ckpt(OPERATOR, f"rm {mixed}", status=2).stderr
    node.ckpt(BOB, f"rm {listed[0]}", status=2)
    node.ckpt(OPERATOR, f"put {names[0]} ../step_1", status=2)
    assert len(node.json(ALICE, "ls secret")) == 2

    node.ckpt(OPERATOR, f"diff {listed[0]} ../step_1")
    for line in [*READING, *CHANGING]:
        node.ckpt(OPERATOR, line.replace("secret", names[0]))
    assert node.json(ALICE, "ls") == []
    assert node.json(OPERATOR, "ls secret") == own


def test_own_names_stay_bare_in_a_user_namespace(node):
    command = ["unshare", "--map-root-user", node.folder / "ckpt", "--socket", node.socket]
    listed = subprocess.check_output([*command, "ls", "--names"], **node.identity(ALICE))
    assert listed == b"secret\n"


@pytest.mark.parametrize("mode", [0o750, 0o770, 0o775, 0o2775])
def test_a_remote_that_is_open_to_a_group_serves_that_group_alone(node, mode):
    (team := node.folder / "team").mkdir()
    os.chown(team, ALICE, 61100)
    team.chmod(mode)

    def run(uid, groups, *words):
        command = [node.folder / "ckpt", "--socket", node.socket, *words]
        # All three have one primary group, as on many clusters.
        identity = {"user": uid, "group": 61101, "extra_groups": groups, "umask": 0o002}
        return subprocess.run(command, timeout=PATIENCE_S, **identity).returncode

    assert run(ALICE, [61100], "push", "secret", team) == 0
    assert run(OPERATOR, [], "pull", "secret", team) == 2
    assert run(BOB, [61100], "pull", "secret", team) == 0
    assert (run(BOB, [61100], "tag", "secret", "seen", "--remote", team) == 0) == (mode != 0o750)

    # An owner outside the group cannot hand files to it, and must not hand them to her own.
    assert run(ALICE, [], "put", "second", node.folder / "step_1") == 0
    assert run(ALICE, [], "push", "second", team) == 0
    assert run(OPERATOR, [], "pull", "second", team) == 2


def test_a_private_remote_stays_its_owners_after_root_has_tagged_in_it(node):
    node.ckpt(ALICE, "push secret remote")
    node.ckpt(0, f"tag secret kept --remote ../{ALICE}/remote")
    assert node.json(ALICE, "ls secret --remote remote")[0]["tags"] == ["kept"]


def test_space_and_failed_saves_are_counted_by_owner(node):
    (node.folder / "zeros").write_bytes(bytes(1 << 22))
    (node.folder / "noise").write_bytes(os.urandom(10**6))
    node.ckpt(ALICE, "put zeros ../zeros")
    for run in "one", "other":
        node.ckpt(BOB, f"put {run} ../noise")
    with Wire(node, uid=SERVICE) as wire, pytest.raises(Refused):
        wire.begin("huge", 1 << 43)
    with Wire(node, uid=BOB) as wire, pytest.raises(Refused):
        wire.begin("one", 1, step=-1)

    status = node.json(OPERATOR, "status")
    bob, alice, _ = owners = status["owners"]
    assert (bob["uid"], bob["runs"], alice["checkpoints"]) == (BOB, 2, 3)
    assert 10**6 < bob["stored_bytes"] < bob["logical_bytes"] < alice["logical_bytes"]
    assert bob["stored_bytes"] + alice["stored_bytes"] == status["stored_bytes"]
    assert node.json(OPERATOR, "du")["owners"] == owners
    assert row(node.ckpt(OPERATOR, "du").stdout.split("OWNER")[1], str(BOB), "1.0", "MB")
    assert node.json(OPERATOR, "sql 'SELECT uid, stored_bytes FROM owners'") == [
        {"uid": owner["uid"], "stored_bytes": owner["stored_bytes"]} for owner in owners
    ]
    metrics = node.ckpt(OPERATOR, "status --prometheus").stdout
    assert f'ckptd_owner_stored_bytes{{owner="{BOB}"}} {bob["stored_bytes"]}\n' in metrics
    failed = re.findall(r'_saves_failed_total\{owner="(\d+)",cause="(\w+)"\} 1\n', metrics)
    assert failed == [(str(BOB), "invalid"), (str(SERVICE), "full")]
    assert row(node.ckpt(OPERATOR, "status").stdout, str(SERVICE), "1", "full")

    assert node.json(ALICE, "status")["owners"] == [alice]
    assert node.json(ALICE, "sql 'SELECT uid FROM owners'") == [{"uid": ALICE}]
    for uid, count in (ALICE, 2), (OPERATOR, 4):
        assert node.json(uid, "report page.html")["runs"] == count


def test_one_command_removes_a_departed_users_runs(node):
    node.ckpt(ALICE, "put tagged ../step_1 --tag paper")
    node.ckpt(BOB, "put secret ../step_1")
    before, line = node.json(OPERATOR, "ls"), f"rm --all --owner {ALICE}"
    plan = node.ckpt(OPERATOR, f"{line} --dry-run").stdout
    assert "Would remove 2 runs" in plan and "3 checkpoints" in plan and "needs --force" in plan
    assert node.json(OPERATOR, f"{line} --dry-run --force")["removed"] == 3
    assert "1 tagged" in node.ckpt(OPERATOR, line, status=2).stderr
    node.ckpt(BOB, f"{line} --force", status=2)
    for mistake in "--all", "--all --owner '*'", "--all --owner ''", f"@{ALICE}/secret@1 --dry-run":
        node.ckpt(OPERATOR, f"rm --force {mistake}", status=2)
    assert node.json(OPERATOR, "ls") == before

    with Wire(node, uid=ALICE) as job:
        job.save("secret", b"data", writer="job")
        assert "is being written" in node.ckpt(OPERATOR, f"{line} --force", status=2).stderr
        assert node.ckpt(ALICE, "ls --names").stdout == "secret\n"
    assert node.json(OPERATOR, line)["removed"] == 3
    assert [run["uid"] for run in node.json(OPERATOR, "ls")] == [BOB]


def test_a_drained_node_keeps_its_owners_and_only_root_restores_for_others(node):
    (share := node.folder / "share").mkdir()
    share.chmod(0o777)
    node.ckpt(BOB, "put secret ../step_1")
    node.ckpt(OPERATOR, "put own ../step_1")
    before = node.json(OPERATOR, "sql 'SELECT uid, uuid FROM checkpoints ORDER BY uuid'")
    assert node.json(BOB, "push --all backup")["checkpoints"] == 1
    assert node.json(OPERATOR, f"push --all {share}")["checkpoints"] == 4
    assert {folder.name for folder in share.iterdir()} == {f"~{ALICE}", f"~{BOB}", "own"}
    for uid in ALICE, BOB, OPERATOR:
        node.ckpt(OPERATOR, f"rm --all --owner {uid}")

    def pulled(uid, line):
        return [(run["owner"], run["run"]) for run in node.json(uid, f"pull --all {line}")["runs"]]

    node.ckpt(BOB, f"pull --all {share} --owner {ALICE}", status=2)
    with Wire(node, uid=BOB) as wire, pytest.raises(Refused, match="only root and the daemon's"):
        wire.call("become", owner=str(ALICE))
    with Wire(node) as wire:
        wire.call("become", owner=str(BOB))
        for op, fields in ("become", {"owner": "root"}), ("runs", {"owner": "root"}), ("stop", {}):
            with pytest.raises(Refused, match="only root"):
                wire.call(op, **fields)
    assert "only root and" in node.ckpt(OPERATOR, f"pull --all {share}", status=2).stderr
    assert node.json(0, "ls") == []
    assert "Permission denied" in node.ckpt(ALICE, f"pull --all {share}", status=2).stderr
    subprocess.run(["chmod", "-R", "a+rX", share], check=True)
    assert pulled(ALICE, share) == [(str(ALICE), "secret")]
    assert pulled(0, f"../{BOB}/backup") == [(str(BOB), "secret")]
    assert pulled(0, f"{share} --owner {OPERATOR}") == [(str(OPERATOR), "own")]
    assert node.json(0, "sql 'SELECT uid, uuid FROM checkpoints ORDER BY uuid'") == before

    # Renaming a user's folder gives the runs to another.
    (share / f"~{BOB}").rename(share / "~no~20such~40user")
    assert 'no user "no such@user"' in node.ckpt(0, f"pull --all {share}", status=2).stderr
    (share / "~no~20such~40user").rename(share / "~root")
    assert ("root", "secret") in pulled(0, share)
