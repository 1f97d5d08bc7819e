"""The built ckptd with shim.c under it, on a folder that stands for a disk."""

import os
import shutil
import struct
import subprocess
import time
from pathlib import Path

from disk import KEEP_ALL, Event, write_image
from harness import BUILD, PATIENCE_S, Store
from wire import Wire

STORE = "./data/store"
EVENT = struct.Struct("<HHiQQQ6Q128s128s")
KINDS = [
    "create",
    "mkdir",
    "write",
    "resize",
    "sync",
    "rename",
    "unlink",
    "link",
    "nameless",
    "reply",
]
PLAN = struct.Struct("<iiqQ")
ONCE, LASTING, WRITEBACK, UNTIL_FREED = range(4)

# One worker and no work on a timer, so that a scenario makes the same calls each time.
SETTINGS = ["--workers", "1", "--compaction", "off", "--background-priority", "normal"]


def build_shim(folder):
    source, shim = Path(__file__).with_name("shim.c"), folder / "shim.so"
    flags = ["-std=c11", "-D_GNU_SOURCE", "-O1", "-Wall", "-Wextra", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "-o", shim, source, "-ldl", "-pthread"], check=True)
    return shim


class NoStart(Exception):
    pass


class WiredStore(Store):
    """A daemon and one connection to it. Steps may keep files in `scratch`."""

    def __init__(self, path, scratch):
        super().__init__(path)
        self.scratch, self.daemon_env = scratch, {}
        self.daemon = self.wire = None
        (scratch / "log").write_text("")

    def start(self):
        ready, notify = os.pipe()
        command = [BUILD / "ckptd", "--store", self.path, "--ready-fd", str(notify), *SETTINGS]
        with open(self.scratch / "log", "ab") as log, open(ready, "rb") as pipe:
            self.daemon = subprocess.Popen(
                command, env=self.daemon_env, pass_fds=[notify], stderr=log
            )
            os.close(notify)
            said = pipe.read()
        if said != b"ready\n":
            status = self.daemon.wait(PATIENCE_S)
            self.daemon = None
            assert status == 1, f"ckptd ended with {status}"
            raise NoStart(said.decode())
        self.wire = Wire(self)

    def stop(self):
        self.wire.call("stop")
        assert self.daemon.wait(PATIENCE_S) == 0
        self.kill()

    def kill(self):
        if self.wire:
            self.wire.close()
        if self.daemon:
            self.daemon.kill()
            self.daemon.wait()
        self.daemon = self.wire = None

    def log(self):
        return (self.scratch / "log").read_text()


class Traced:
    """For a class with a `kill`. `disk` is the state before `events`, and `shimmed` is the
    environment of a program that adds to them. Killing one loses nothing that it wrote."""

    def __init__(self, shim, disk):
        self.disk, self.events = disk, []
        folder = shim.parent / "machine"
        self.root = folder / "root"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_image(disk.left_by(KEEP_ALL), self.root)
        self.plan = os.open(folder / "plan", os.O_RDWR | os.O_CREAT)
        self.trace = os.open(folder / "trace", os.O_RDONLY | os.O_CREAT)
        self.shimmed = {"LD_PRELOAD": shim, "CRASH_ROOT": self.root}
        self.shimmed |= {"CRASH_TRACE": folder / "trace", "CRASH_PLAN": folder / "plan"}
        self.set_fault(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        os.close(self.plan)
        os.close(self.trace)

    def set_fault(self, error, spell=ONCE, calls_before=0, skipped_caller=0):
        os.pwrite(self.plan, PLAN.pack(error, spell, calls_before, skipped_caller), 0)

    def catch_up(self):
        """Reads the trace into `events`."""
        while head := self._read(EVENT.size):
            kind, by_sqlite, error, when, offset, size, *callers, path, target = EVENT.unpack(head)
            data = self._read(size) if KINDS[kind] == "write" else b""
            if data is None:
                os.lseek(self.trace, -EVENT.size, os.SEEK_CUR)
                break
            names = (name.rstrip(b"\0").decode() for name in (path, target))
            self.events.append(
                Event(KINDS[kind], *names, when, offset, size, data, error, by_sqlite, (*callers,))
            )
        return len(self.events)

    def _read(self, size):
        data = os.read(self.trace, size)
        if len(data) == size:
            return data
        os.lseek(self.trace, -len(data), os.SEEK_CUR)
        return None


class Machine(Traced, WiredStore):
    def __init__(self, shim, disk):
        Traced.__init__(self, shim, disk)
        WiredStore.__init__(self, self.root / STORE, shim.parent)
        self.daemon_env = self.shimmed

    def _is_busy(self):
        try:
            tasks = Path(f"/proc/{self.daemon.pid}/task").iterdir()
            return any((task / "stat").read_text().rsplit(") ", 1)[1][0] in "RD" for task in tasks)
        except (FileNotFoundError, ProcessLookupError):
            return True  # a thread has just ended

    def settle(self):
        """Lets background GC finish. Only the tests' reach depends on it, not their verdict."""
        while self.daemon and (self._is_busy() or self._is_busy()):
            time.sleep(0.001)

    def last_reply(self):
        """How many events had happened when the client last heard from the daemon."""
        count = self.catch_up()
        return next(n for n in range(count, 0, -1) if self.events[n - 1].kind == "reply")
