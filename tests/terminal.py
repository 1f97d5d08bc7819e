"""Runs ckpt on a pseudo-terminal, and knows what must never reach one."""

import errno
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios

from harness import BUILD, PATIENCE_S

# Controls other than the newline, and the marks that reorder or break lines.
UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def on_terminal(store, *args, columns=100, status=0, **env):
    """All that ckpt writes to a terminal that is both its stdout and its stderr."""
    leader, follower = pty.openpty()
    fcntl.ioctl(follower, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = store.env | {"TERM": "xterm", "NO_COLOR": ""} | env
    command = [BUILD / "ckpt", *map(str, args)]
    child = subprocess.Popen(command, stdout=follower, stderr=follower, env=env)
    os.close(follower)
    written = b""
    try:
        while True:
            assert select.select([leader], [], [], PATIENCE_S)[0], f"{args} hangs"
            written += os.read(leader, 65536)
    except OSError as error:
        assert error.errno == errno.EIO
    finally:
        os.close(leader)
    assert child.wait(PATIENCE_S) == status, written
    return written.decode().replace("\r\n", "\n")
