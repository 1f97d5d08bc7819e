"""The daemon under systemd and cron: activation, readiness, logs and the scheduled jobs."""

import re
import socket
import subprocess

import pytest
from harness import BUILD, PATIENCE_S, ROOT, wait_until


def spawn(store, *command, **options):
    child = subprocess.Popen(command, **options)
    store.children.append(child)
    return child


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "weights.bin"
    path.write_bytes(bytes(range(256)) * 64)
    return path


def test_first_client_activates_the_daemon_and_is_served(store, tmp_path, weights):
    path = tmp_path / "socket"
    command = ["systemd-socket-activate", "-l", path, BUILD / "ckptd", "--store", store.path]
    activator = spawn(store, *command, stderr=subprocess.PIPE)
    try:
        assert b"Listening" in activator.stderr.readline()
        assert store.pid is None
        store.ckpt("put", "run", weights, env=store.env | {"CKPT_SOCKET": str(path)})
        assert store.pid == activator.pid
    finally:
        activator.terminate()
    assert activator.wait(PATIENCE_S) == 0
    assert path.is_socket(), "the socket is systemd's, and must outlive the daemon"
    assert len(store.json("ls", "run")) == 1


@pytest.mark.parametrize("abstract", [False, True])
def test_ready_is_sent_once_the_recovered_store_is_served(store, tmp_path, weights, abstract):
    store.ckpt("put", "run", weights)
    store.kill()
    name, public = str(tmp_path / "notify"), tmp_path / "socket"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" + name if abstract else name)
        manager.settimeout(PATIENCE_S)
        env = store.env | {"NOTIFY_SOCKET": "@" + name if abstract else name}
        spawn(store, BUILD / "ckptd", "--store", store.path, "--socket", public, env=env)
        while b"READY=1" not in manager.recv(4096).split(b"\n"):
            pass
    assert public.stat().st_mode & 0o777 == 0o666
    assert store.path.stat().st_mode & 0o777 == 0o700
    assert len(store.json("ls", "run", env=store.env | {"CKPT_SOCKET": str(public)})) == 1


def test_ready_is_not_sent_by_a_daemon_that_cannot_serve(store, tmp_path):
    store.start()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
        manager.bind(str(tmp_path / "notify"))
        env = store.env | {"NOTIFY_SOCKET": str(tmp_path / "notify")}
        assert spawn(store, BUILD / "ckptd", "--store", store.path, env=env).wait(PATIENCE_S) == 75
        with pytest.raises(BlockingIOError):
            manager.recv(4096)


def test_log_lines_carry_priorities_under_journald(store, tmp_path):
    log = tmp_path / "journal"
    with open(log, "w") as stream:
        identity = f"{log.stat().st_dev}:{log.stat().st_ino}"
        store.start(stderr=stream, env=store.env | {"JOURNAL_STREAM": identity})
    store.stop()
    lines = wait_until(lambda: log.read_text().splitlines(), "the daemon logs")
    assert all(re.match(r"<[0-7]>\S", line) for line in lines), lines


def test_cron_jobs_are_silent_until_something_fails(store, weights):
    jobs = re.findall(r"^\d.* root +(.*)", (ROOT / "systemd/ckptd.cron").read_text(), re.M)
    assert len(jobs) == 2
    env = store.env | {"CKPT_SOCKET": str(store.socket)}

    def mail(job):
        return subprocess.run(
            job, shell=True, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ).stdout

    store.ckpt("put", "run", weights)
    assert [mail(job) for job in jobs] == [b"", b""]
    store.stop()
    assert all(bytes(store.socket) in mail(job) for job in jobs)
