"""A libckpt client and its saves, and the promise that no background failure goes unheard: a
client whose saves may be unfinished outlives its Run, and is drained when the process exits."""

import atexit
import contextlib
import ctypes
import errno
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from .._warn import log, warn
from ..errors import Error, Invalid, Timeout
from .library import ClientOptions, MirrorOptions, SaveOptions, call, check, library

if TYPE_CHECKING:
    from .._arrays.torch_overlap import LateCopy
    from .._tree.flatten import Flattened

# Python runs signal handlers only between calls, so a wait is cut into slices.
_SLICE_MS = 100


class Drainable(Protocol):
    """What may still be at work when the process exits."""

    abandoned: bool

    def drain(self) -> list[Error]: ...

    def abandon(self) -> None: ...


_undrained: set[Drainable] = set()
policy_faults: dict[str, Error] = {}  # by run: a rule that cannot be applied, until it is raised
late_copies: "dict[int, LateCopy]" = {}  # of saves with overlap, until they have ended
_savers: "weakref.WeakSet[Client]" = weakref.WeakSet()
_hooked_pid = 0


def finish_copies(of_all_threads: bool = False) -> None:
    """Returns once the arrays that this thread has saved may change."""
    for copy in list(late_copies.values()):
        if of_all_threads or copy.thread == threading.get_ident():
            copy.finish()


def timeout_field(timeout: float | None) -> int:
    """Seconds as a `timeout_ms` field, where 0 means no limit."""
    if timeout is None or timeout == math.inf:
        return 0
    if not timeout >= 0:
        raise Invalid(f"timeout must be None or a number of seconds, not {timeout!r}")
    return max(1, math.ceil(min(timeout, 1e12) * 1000))


def _wait(function: Callable[[int, int], int], handle: int, timeout: float | None) -> int:
    if timeout == 0:
        return function(handle, 0)
    finish_copies()
    limit_ms = timeout_field(timeout)
    deadline = time.monotonic() + (limit_ms / 1000 if limit_ms else math.inf)
    while True:
        left_ms = max(0.0, deadline - time.monotonic()) * 1000
        status = function(handle, math.ceil(min(left_ms, _SLICE_MS)))
        if status != -errno.ETIMEDOUT or left_ms <= _SLICE_MS:
            return status


class Client:
    """As a context manager it gives its handle, which another thread's `close` leaves valid."""

    def __init__(self, options: ClientOptions, overlap: bool = False) -> None:
        handle = ctypes.c_void_p()
        check(library().client_open(ctypes.byref(options), ctypes.byref(handle)))
        self.failures = 0  # saves heard to have failed
        self.abandoned = False  # its Run is gone
        self._handle = handle.value or 0
        self._users: list[None] = []  # a count that changes atomically
        self._has_mirror = bool(options.mirror)
        self._overlap = overlap
        self._closing = False
        self._uncopied: Error | None = None  # why the last wait for the mirror failed
        self._started = 0
        self._unheard: Error | None = None
        self.on_durable: Callable[[int], None] | None = None  # is given the handle after a wait
        self._free = weakref.finalize(self, library().client_close, self._handle)
        self._free.atexit = False

    def __enter__(self) -> int:
        self._users.append(None)
        if self._closing:
            self.__exit__()
            raise Invalid("the run was closed by another thread")
        return self._handle

    def __exit__(self, *exception: object) -> None:
        self._users.pop()
        if self._closing and not self._users:
            self._free()

    def call(self, function: Any, *arguments: object) -> None:
        """Calls a function whose first argument is the client."""
        finish_copies()
        with self as handle:
            call(function, handle, *arguments)

    def tell(self) -> None:
        """Passes on what libckpt has to say of the mirror, though no call has failed."""
        with self as handle:
            while self._has_mirror and (status := library().mirror_notice(handle)):
                text = library().last_error().decode(errors="replace")
                if status == -errno.ENXIO:
                    log.warning("ckptd: %s", text)
                else:
                    warn(text, RuntimeWarning)

    def expect_copies(self) -> None:
        """Has the process wait at its exit for what this client has given the mirror to do."""
        if self._has_mirror:
            self._started += 1
            drain_at_exit(self)

    def start_save(
        self, run: bytes, step: int, state: "Flattened", options: SaveOptions
    ) -> "Pending":
        _hook_exit()
        _release_abandoned()
        finish_copies()
        _savers.add(self)
        pending, copy = Pending(self), None
        if self._overlap and "torch" in sys.modules:
            from .._arrays.torch_overlap import LateCopy

            copy = LateCopy(state.optimizers)
            options.overlap = ctypes.pointer(copy.argument)
        outputs = ctypes.byref(options), ctypes.byref(pending.handle)
        try:
            with self as handle:
                call(library().save_start, handle, run, step, state.handle, *outputs)
        except Error:
            self.failures += 1
            raise
        finally:
            if copy:
                copy.started()
            self._started += 1
            _undrained.add(self)
        return pending

    def check_wait(self, status: int) -> None:
        if status not in (0, -errno.ETIMEDOUT):
            self.failures += 1
        check(status)

    def wait(self, timeout: float | None) -> None:
        """Returns once every save is durable."""
        started = self._started
        with self as handle:
            self.check_wait(_wait(library().client_settle, handle, timeout))
            if self.on_durable:
                self.on_durable(handle)
        if started == self._started and not self._has_mirror:
            _undrained.discard(self)

    def wait_for_mirror(self, timeout: float | None, **enough: int) -> None:
        """As ckpt_mirror_wait, with its options. A closed client gives the result of closing."""
        if self._closing and self._uncopied:
            raise self._uncopied
        if self._has_mirror and not self._closing:
            options = ctypes.byref(MirrorOptions(**enough))
            with self as handle:
                check(_wait(lambda _, ms: library().mirror_wait(handle, options, ms), 0, timeout))

    def drain(self) -> list[Error]:
        """Waits for every save and its copy, and gives the failures that nobody has heard of."""
        failures = [self._unheard] if self._unheard else []
        self._unheard = None
        while self in _undrained and not self._closing:
            started = self._started
            try:
                self.wait(None)
            except Error as error:
                failures += [] if self._closing else [error]
                continue
            try:
                self.wait_for_mirror(None)
            except Error as error:
                self._uncopied = error
                failures.append(error)
            if started == self._started:
                _undrained.discard(self)
        return failures

    def close(self) -> None:
        self.abandoned = True  # in case Ctrl-C ends the wait
        failures = self.drain()
        with self:
            self._closing = True
        if failures:
            raise type(failures[0])("; ".join(map(str, failures)))

    def abandon(self) -> None:
        """Closes it if its saves are all durable and copied, and else leaves it for later."""
        self.abandoned = True
        if self._unheard is None and not self._closing and not self._users:
            try:
                self.wait(0)
                self.wait_for_mirror(0)
                self.close()
            except Timeout:
                pass
            except Error as error:
                self._unheard = error


class Pending:
    """One save of this process. It may outlive its client."""

    def __init__(self, client: Client) -> None:
        self.handle = ctypes.c_void_p()
        self.client = client
        weakref.finalize(self, library().save_free, self.handle).atexit = False

    @property
    def id(self) -> int:
        return int(library().save_id(self.handle))

    @property
    def has_nan(self) -> bool:
        return bool(library().save_has_nan(self.handle))

    def wait(self, timeout: float | None) -> None:
        self.client.check_wait(_wait(library().save_wait, self.handle.value or 0, timeout))
        _release_abandoned()


def drain_at_exit(worker: Drainable) -> None:
    _hook_exit()
    _undrained.add(worker)


def drained(worker: Drainable) -> None:
    _undrained.discard(worker)


def _release_abandoned() -> None:
    for client in list(_undrained):
        if client.abandoned:
            client.abandon()


def _drain_all() -> bool:
    """Reports each failure on stderr; true if there was one."""
    failures = [error for client in list(_undrained) for error in client.drain()]
    lines = [f"a checkpoint was not saved, or not mirrored: {error}" for error in failures]
    lines += [str(error) for error in policy_faults.values()]
    _undrained.clear()
    policy_faults.clear()
    if not hasattr(sys, "last_value"):  # after an uncaught exception, a restart is likely
        for saver in list(_savers):
            with contextlib.suppress(Invalid), saver as handle:
                library().client_finish(handle)
    for line in lines:
        print(f"ckptd: {line}", file=sys.stderr, flush=True)
    return bool(lines)


def _exit_now() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)


def _at_exit() -> None:
    if not _drain_all():
        return
    # An atexit handler cannot set the status, and os._exit would skip the other handlers. C's
    # own run after Python has finished, last registered first.
    libc = ctypes.CDLL(None)
    register = getattr(libc, "__cxa_atexit")
    if register(libc._exit, ctypes.c_void_p(1), None) or register(libc.fflush, None, None):
        _exit_now()


def _at_child_exit() -> None:
    if _drain_all():
        _exit_now()


def _hook_exit() -> None:
    """A multiprocessing child ends with os._exit, but runs that module's finalizers first."""
    global _hooked_pid
    if _hooked_pid == os.getpid():
        return
    _hooked_pid = os.getpid()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _at_child_exit, exitpriority=-1000)


# Registered on import, so that it runs after any handler of the user's that saves.
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_undrained.clear)
os.register_at_fork(after_in_child=policy_faults.clear)
os.register_at_fork(after_in_child=late_copies.clear)
