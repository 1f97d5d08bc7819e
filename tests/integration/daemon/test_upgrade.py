"""A daemon or an agent of an older release gives way, and nobody who uses it is harmed."""

import json
import shutil
import subprocess

import pytest
from harness import BUILD, PATIENCE_S, wait_until
from series import MIB, get, noise, put, steps
from wire import Wire


class Release:
    """Copies of the built programs, in which only the release's number differs."""

    def __init__(self, folder, digit):
        own = subprocess.check_output([BUILD / "ckptd", "--version"]).split()[1]
        self.folder, self.number = folder, f"{digit}.0.".ljust(len(own), "0")
        folder.mkdir()
        for name in "ckpt", "ckptd":
            program = (BUILD / name).read_bytes()
            (folder / name).write_bytes(program.replace(own + b"\0", f"{self.number}\0".encode()))
            (folder / name).chmod(0o755)

    def ckpt(self, *args):
        command = [self.folder / "ckpt", *args, "--json"]
        return json.loads(subprocess.check_output(command, timeout=PATIENCE_S))


@pytest.fixture
def older(tmp_path):
    return Release(tmp_path / "older", 0)


@pytest.fixture
def newer(tmp_path):
    return Release(tmp_path / "newer", 9)


def test_the_newer_daemon_takes_over_once_the_saves_in_flight_are_durable(store, older, newer):
    assert older.ckpt("status")["daemon"] == older.number
    data = noise(1, 2 * MIB)
    with Wire(store) as writer:
        writer.begin("run", len(data), step=1)
        writer.send(data[:MIB])
        command = [newer.folder / "ckpt", "status", "--json"]
        clients = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
        wait_until(lambda: not store.socket.exists(), "the older daemon is stopping")
        writer.send(data[MIB:], last=True)
        assert writer.call("wait")["checkpoint"]["complete"]
    seen = [json.loads(client.communicate(timeout=PATIENCE_S)[0]) for client in clients]
    assert {(each["daemon"], each["pid"]) for each in seen} == {(newer.number, store.pid)}
    assert get(store, "run") == data

    put(store, "run", b"from an older client")
    assert steps(store, "run") == [1, 2] and store.pid == seen[0]["pid"]


def test_a_daemon_that_was_started_by_hand_keeps_its_options(store, newer):
    daemon = store.start("--max-size", "1GB")
    status = newer.ckpt("status")
    assert (status["pid"], status["max_size"]) == (daemon.pid, 10**9)


@pytest.mark.parametrize("obstacle", ["--no-start", "no newer daemon", "a bad configuration"])
def test_the_older_daemon_stays_if_no_other_can_start(store, older, newer, obstacle):
    pid = older.ckpt("status")["pid"]
    if obstacle == "no newer daemon":
        shutil.copy(older.folder / "ckptd", newer.folder)
    elif obstacle == "a bad configuration":
        (store.path / "ckptd.conf").write_text("nonsense\n")
    assert newer.ckpt("status", *[obstacle] * (obstacle == "--no-start"))["pid"] == pid


def test_an_older_agent_gives_way_and_not_the_reverse(store, older, newer, tmp_path):
    def agent():
        return trainer.call("mirror", run="run")["agent"].get("release")

    # An agent stays for as long as the run has a writer.
    store.start()
    with Wire(store) as trainer:
        trainer.save("run", b"data", writer="trainer")
        older.ckpt("mirror", "run", "--to", tmp_path / "mirror")
        assert agent() == older.number
        trainer.save("run", b"more", writer="trainer")
        for release in newer, older:
            release.ckpt("tag", "run", f"by-{release.folder.name}")
            release.ckpt("mirror", "run")
            assert agent() == newer.number
    assert len(store.json("ls", "run", "--remote", tmp_path / "mirror")) == 2
