"""The installed units, under the systemd that they are written for."""

import json
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE_S, wait_until
from node import documented, enable_service, lines, remove_service, shell, start, steps


@pytest.fixture(autouse=True)
def service():
    enable_service()
    yield
    print(shell("journalctl --lines 30 --unit 'ckptd*'"))
    remove_service()


def put(user, text):
    shell(f"echo {text} >file; ckpt put run file", user)


def show(unit, name):
    return shell(f"systemctl show --value --property {name} {unit}")


def fire(timer):
    """Has the timer itself start its service, now, and gives the result."""
    service, folder = f"{timer}.service", f"/run/systemd/system/{timer}.timer.d"
    before = show(service, "ExecMainExitTimestampMonotonic")
    shell(f"""mkdir -p {folder}
        printf '[Timer]\nOnActiveSec=1ms\nRandomizedDelaySec=0\nAccuracySec=1ms' >{folder}/now.conf
        systemctl daemon-reload; systemctl restart {timer}.timer""")
    wait_until(
        lambda: show(service, "ExecMainExitTimestampMonotonic") not in ("0", before), "it has run"
    )
    return show(service, "Result")


def test_the_socket_starts_the_daemon():
    put("bob", "weights")
    shell("systemctl stop ckptd.service")
    assert show("ckptd.service", "ActiveState") == "inactive"
    status = json.loads(shell("ckpt status --json", "bob"))
    assert (status["store"], status["checkpoints"]) == ("/var/lib/ckptd", 1)
    assert str(status["pid"]) == show("ckptd.service", "MainPID")
    assert "run" in shell("ckpt sql 'select * from runs'", "bob")


def test_two_users_have_runs_of_their_own():
    for user in "alice", "alice", "bob":
        put(user, user)
    assert (steps("run", "alice"), steps("run", "bob")) == ([0, 1], [0])
    assert shell("ckpt get run $(mktemp -d /tmp/bob-XXX) >&2; cat /tmp/bob-*/file", "bob") == "bob"
    assert "operator" in shell("ckpt ls run --owner alice", "bob", fails=True)
    assert "operator" in shell("ckpt stop", "bob", fails=True)
    assert "Permission denied" in shell("ls /var/lib/ckptd", "bob", fails=True)
    assert steps("run", "root", "--owner alice") == [0, 1]


def test_the_prune_timer_applies_every_users_policy():
    for user in "alice", "bob":
        put(user, "first")
        put(user, "second")
        shell("ckpt policy run --keep-last 1", user)
        assert steps("run", user) == [0, 1]
    assert fire("ckptd-prune") == "success"
    assert steps("run", "alice") == steps("run", "bob") == [1]


def test_the_scrub_timer_fails_once_a_pack_has_rotted():
    shell("head -c 1M /dev/urandom >file; ckpt put run file", "bob")
    assert fire("ckptd-scrub") == "success"
    shell(
        "dd if=/dev/zero of=$(ls -S /var/lib/ckptd/packs/* | head -1) seek=9 count=1 conv=notrunc"
    )
    assert fire("ckptd-scrub") == "exit-code"


@pytest.mark.parametrize(
    "disturbance",
    [
        "systemctl restart ckptd.service",
        "systemctl restart ckptd.socket",
        "systemctl kill --signal KILL ckptd.service",
        "program=$(type -P ckptd); cp $program /tmp/upgrade; install /tmp/upgrade $program",
    ],
    ids=["restart", "restart of the socket", "kill", "upgrade"],
)
def test_a_trainer_outlasts_its_daemon(disturbance, tmp_path):
    log, pid = tmp_path / "log", show("ckptd.service", "MainPID")
    with open(log, "w") as output:
        script = "rm -f enough; python3 /src/tests/live/saver.py"
        trainer = start(script, "bob", stdout=output, stderr=subprocess.STDOUT)
    wait_until(lambda: json.loads(shell("ckpt status --json"))["saves"], "a save is in flight")
    shell(disturbance)
    wait_until(lambda: show("ckptd.service", "MainPID") not in ("0", pid), "another daemon runs")
    count = len(lines(log))
    wait_until(lambda: len(lines(log)) > count + 2 or trainer.poll(), "it saves again")
    Path("/home/bob/enough").touch()
    assert trainer.wait(PATIENCE_S) == 0, log.read_text()
    assert steps("run", "bob")[-1] == int(lines(log)[-1].split()[1])
    assert json.loads(shell("ckpt status --json", "bob"))["store"] == "/var/lib/ckptd"
    shell("ckpt verify")


def test_the_store_moves_to_another_disk_as_the_manual_says():
    put("bob", "weights")
    configuration = Path("/etc/ckptd.conf").read_text()
    try:
        shell(documented("service.md", "A store on another disk", "sh"))
        put("bob", "more")
        assert json.loads(shell("ckpt status --json"))["store"] == "/nvme/ckptd"
        assert steps("run", "bob") == [0, 1]
    finally:
        Path("/etc/ckptd.conf").write_text(configuration)
