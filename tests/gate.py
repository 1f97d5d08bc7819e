"""Stops the daemon at the very moment that it opens a file, by a lease of the kernel's."""

import fcntl
import os
import signal

from harness import wait_until

# Not every build of Python has these.
F_SETSIG, F_SETLEASE, F_GETLEASE = 10, 1024, 1025


class Gate:
    """Whoever opens `path` waits until the gate is opened, or for the kernel's 45 seconds."""

    def __init__(self, path):
        self.fd = os.open(path, os.O_RDONLY)
        fcntl.fcntl(self.fd, F_SETSIG, signal.SIGURG)  # which is ignored, unlike SIGIO
        wait_until(self.take_lease, f"no one else has {path} open")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()

    def take_lease(self):
        try:
            return fcntl.fcntl(self.fd, F_SETLEASE, fcntl.F_WRLCK) == 0
        except BlockingIOError:
            return False

    def await_arrival(self):
        wait_until(lambda: fcntl.fcntl(self.fd, F_GETLEASE) != fcntl.F_WRLCK, "it is opened")

    def open(self):
        if self.fd is not None:
            os.close(self.fd)
        self.fd = None
