"""`ckpt mount`, in a mount namespace of its own, so that a test that dies leaves no mount."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from harness import BUILD, PATIENCE_S

UNSHARE = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]


class Mount:
    """`folder` is the mount point inside the namespace, and `path` reaches it from outside."""

    def __init__(self, store, folder, *options):
        store.ckpt("status")
        self.folder, self._log = Path(folder), Path(f"{folder}.log")
        command = [*UNSHARE, BUILD / "ckpt", "mount", folder, *map(str, options)]
        # libfuse 3.14 does not free the settings that it makes for its own loop.
        (leaks := Path(f"{folder}.leaks")).write_text("leak:fuse_loop_cfg_create\n")
        env = store.env | {"LSAN_OPTIONS": f"suppressions={leaks}:print_suppressions=0"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log)
        with self.process.stdout as said:
            assert said.readline(), self.log
        self.path = Path(f"/proc/{self.process.pid}/root{folder}")

    @property
    def log(self):
        return self._log.read_text()

    def enter(self):
        """The start of a command line that runs inside the namespace."""
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        return ["nsenter", "--mount", *user, f"--target={self.process.pid}"]

    def close(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(PATIENCE_S) == 0, self.log


def mounted(store, folder, *options):
    return contextlib.closing(Mount(store, folder, *options))
