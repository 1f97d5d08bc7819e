"""The recipes of docs/service.md and docs/monitoring.md, word for word, on the service."""

import json
from pathlib import Path

import pytest
from node import documented, enable_service, remove_service, shell, steps

TRAIN = """python3 - <<'END'
import ckptd, numpy as np
state = {"w": np.zeros(1 << 16, np.float32)}
with ckptd.Run("gpt", keep_last=2) as run:
    first = run.resume(state)
    assert (state["w"] == first).all()
    for step in range(first, first + 3):
        state["w"] += 1
        run.save(step, state, metrics={"loss": 1 / (1 + step)}, tags=["first"] * (step == 0))
END"""


@pytest.fixture(autouse=True)
def service():
    enable_service()
    for user in "alice", "bob":
        shell(TRAIN, user)
    yield
    remove_service()


def follow(heading):
    return shell(documented("service.md", heading, "sh"))


def test_the_daily_questions_are_answered():
    shell("head -c 3M /dev/urandom >file; ckpt put large file", "bob")
    ranking = follow("Who fills the disk?").split("stored_bytes\n")[1].split()
    assert ranking[0:4:2] == ["bob", "alice"] and int(ranking[1]) > 3 << 20

    script = "ckptd.Run('lost').save(0, {'fc.weight': numpy.full(4, numpy.nan)}).wait()"
    shell(f'python3 -c "import ckptd, numpy; {script}"', "alice")
    found = follow("Which runs are in trouble?").splitlines()[-1]
    assert found.split() == ["alice", "lost", "diverged,unmirrored"]

    shell("truncate -s 4T huge; ckpt put run huge", "bob", fails=True)
    answer = follow("Whose saves fail?")
    assert "1 full" in answer and 'run "run" of bob was not saved' in answer
    assert json.loads(shell("ckpt status --json"))["min_free"] > 0

    follow("How did a run go?")
    assert Path("/root/node.html").read_text().count("<section") == 4


def test_a_departed_users_runs_are_removed():
    assert "Would remove 1 run of alice" in follow("A user has left")
    assert shell("ckpt ls --json", "alice") == "[]" and steps("gpt", "bob") == [0, 1, 2]


def test_a_node_is_moved_and_its_users_resume():
    shell("mkdir -p /mnt/backup")
    drain, restore = documented("service.md", "Drain, back up or move a node", "sh").splitlines()
    shell(drain)
    remove_service()
    enable_service()
    assert shell("ckpt ls --json") == "[]"
    shell(restore)
    for user in "alice", "bob":
        assert shell("ckpt policy gpt", user).count("--keep-last 2") == 1
        shell(TRAIN, user)
        assert steps("gpt", user) == [0, 4, 5]


def test_the_metrics_reach_the_collectors_user_alone():
    folder = "/var/lib/prometheus/node-exporter"
    shell(f"useradd --system prometheus -d /; mkdir -p {folder}")
    *_, user, command = documented("monitoring.md", "Setup", "cron").split(maxsplit=6)
    shell(command, user)
    assert 'owner_stored_bytes{owner="bob"}' in shell(f"cat {folder}/ckptd.prom", "prometheus")
    shell(f"cat {folder}/ckptd.prom", "bob", fails=True)

    # Without the service the figures must grow old, and not become those of root's own store.
    remove_service()
    shell(command, user, fails=True)
    assert 'owner="bob"' in shell(f"cat {folder}/ckptd.prom")
    enable_service()
    shell("test -s /usr/local/share/ckptd/alerts.yml -a -s /usr/local/share/ckptd/dashboard.json")
