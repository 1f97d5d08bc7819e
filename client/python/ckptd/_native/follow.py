"""libckpt's follower as an iterator."""

import ctypes
import math
import time
from collections.abc import Iterator

from .._warn import log
from ..errors import Unreachable
from ..info import Checkpoint, parse_checkpoint
from .client import Client, timeout_field
from .library import Info, call, library

# Python runs signal handlers only between calls, so the wait is cut into slices.
_SLICE_S = 1.0


def follow(client: Client, run: bytes, timeout: float | None) -> Iterator[Checkpoint]:
    lib, follower, info = library(), ctypes.c_void_p(), ctypes.POINTER(Info)()
    patience_s = timeout_field(timeout) / 1000 or math.inf

    def ask(seconds: float) -> None:
        try:
            call(lib.follow_next, follower, math.ceil(seconds * 1000), ctypes.byref(info))
        finally:
            client.tell()

    def await_next() -> None:
        deadline = time.monotonic() + patience_s
        while (left_s := deadline - time.monotonic()) > _SLICE_S:
            try:
                ask(_SLICE_S)
            except Unreachable:
                continue
            if info:
                return
        ask(max(left_s, 0))

    client.call(lib.follow_open, run, ctypes.byref(follower))
    try:
        ask(0)  # a mirror that cannot be reached at the start is an error at once
        if not info:
            log.warning('ckptd: run "%s" has no checkpoint to follow yet.', run.decode())
            await_next()
        while info:
            yield parse_checkpoint(info.contents.json)
            await_next()
    finally:
        lib.follow_close(follower)
