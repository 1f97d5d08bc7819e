"""Runs the built ckpt and ckptd. CKPT_BUILD names the build folder."""

import ctypes
import errno
import fcntl
import json
import os
import re
import resource
import select
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("CKPT_BUILD", ROOT / "build" / "release")).resolve()
SAMPLES = ROOT / "tests" / "data" / "samples"

# Only a hang waits this long.
PATIENCE_S = 120

SYS_PIDFD_OPEN = 434

# No test or benchmark may ask a cloud machine for its own credentials. A test of that lookup turns
# it on for a child process, together with the address of a mock.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in [name for name in os.environ if name.startswith("AWS_CONTAINER_")]:
    del os.environ[name]


def wait_until(condition, what):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def capped(size, open_files=None):
    """Options for subprocess that limit the child's memory."""

    def apply():
        resource.setrlimit(resource.RLIMIT_DATA, (size, size))
        if open_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

    return {"preexec_fn": apply}


def folder_bytes(path):
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


def end_process(pid, signal_number):
    """Signals a process, which need not be a child, and waits for its end."""
    # Some builds of Python, conda's among them, lack os.pidfd_open.
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(SYS_PIDFD_OPEN, pid, 0)
    if descriptor < 0:
        assert ctypes.get_errno() == errno.ESRCH, os.strerror(ctypes.get_errno())
        return
    try:
        os.kill(pid, signal_number)
        assert select.select([descriptor], [], [], PATIENCE_S)[0], f"process {pid} did not end"
    except ProcessLookupError:
        pass
    finally:
        os.close(descriptor)


class Store:
    """One store folder, and the daemon that serves it."""

    def __init__(self, path):
        self.path = Path(path)
        self.socket = self.path / "socket"
        self.children = []

    @property
    def env(self):
        env = {name: value for name, value in os.environ.items() if name != "CKPT_SOCKET"}
        return env | {"CKPT_STORE": str(self.path)}

    def ckpt(self, *args, status=0, **options):
        """Runs ckpt and checks its exit status, unless `status` is None."""
        options = {"env": self.env, "text": True, "timeout": PATIENCE_S} | options
        done = subprocess.run([BUILD / "ckpt", *map(str, args)], capture_output=True, **options)
        assert status in (None, done.returncode), f"{args}: {done.returncode}\n{done.stderr}"
        return done

    def json(self, *args, **options):
        return json.loads(self.ckpt(args[0], "--json", *args[1:], **options).stdout)

    def start(self, *args, launcher=(), **options):
        """Starts ckptd by hand, and returns once it listens."""
        ready, notify = os.pipe()
        command = [*launcher, BUILD / "ckptd", "--store", self.path, "--ready-fd", notify, *args]
        child = subprocess.Popen(list(map(str, command)), pass_fds=[notify], **options)
        self.children.append(child)
        os.close(notify)
        with open(ready, "rb") as pipe:
            said = pipe.read()
        assert said == b"ready\n", said
        return child

    @property
    def pid(self):
        """Of the daemon that holds the store's lock, or None."""
        try:
            with open(self.path / "lock") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return int(os.readlink(self.path / "pid"))
        except FileNotFoundError:
            pass
        return None

    def stop(self):
        self.ckpt("stop")

    def kill(self):
        if pid := self.pid:
            end_process(pid, signal.SIGKILL)

    def close(self):
        """Ends the daemon as a scheduler would, and fails if a sanitizer spoke."""
        if pid := self.pid:
            os.kill(pid, signal.SIGCONT)
            end_process(pid, signal.SIGTERM)
        for child in self.children:
            child.wait(PATIENCE_S)
        log = self.path / "daemon.log"
        text = log.read_text(errors="replace") if log.exists() else ""
        assert "Sanitizer" not in text and "runtime error" not in text, text
        assert not re.search(r"malloc\(\)|free\(\)|corrupted double", text), text
