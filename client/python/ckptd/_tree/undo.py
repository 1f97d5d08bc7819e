"""Puts the caller's state back when a load fails after it has begun to write.

Checking the stored bytes first would not do: a `load_state_dict` may raise, and the second read may
time out. So what is about to be overwritten is copied, to the host and never to a device. Arrays
that the load makes, such as a fresh optimizer's moments, need no copy."""

import contextlib
import ctypes
import functools
import io
import mmap
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .._arrays.base import Arrays, Backup
from .._warn import warn
from .classes import walk
from .forms import Branch, Refusal, Stateful
from .keys import KeyPath, dotted

_IN_MEMORY_BYTES_MAX = 32 << 20

Step = tuple[KeyPath, Callable[[], object]]


class Undo:
    """Records what a load will change, as the Matcher reports it. The load then writes within
    `on_failure`, which puts everything back if an exception passes through."""

    def __init__(self) -> None:
        self._backups: dict[Hashable, list[Backup]] = {}
        self._put_back: list[Callable[[], object]] = []  # for the arrays that have been copied
        self._spool: Any = io.BytesIO()  # holds those copies
        self._steps: list[Step] = []  # for the containers and objects that writing has reached

    def keep_array(self, arrays: Arrays, array: Any) -> None:
        if arrays.spec(array) and (identity := arrays.identity(array)) is not None:
            self._backups[identity] = arrays.backups(array)

    def keep_arrays_in(self, value: Any) -> None:
        """Backs up every array in `value`, since a `load_state_dict` may copy into any of them."""
        for _, each, form in walk(value):
            if isinstance(form, Arrays):
                with contextlib.suppress(Refusal):  # then it has no elements to keep
                    self.keep_array(form, each)

    def before_assign(self, form: Branch, path: KeyPath) -> None:
        assign = form.assign
        assert assign
        self._steps.append((path, lambda: assign(form.items)))

    def before_attributes(self, owner: Any, path: KeyPath) -> None:
        self._steps.append((path, snapshot([getattr(owner, "__dict__", {})])))

    def before_set(self, owner: Any, form: Stateful, state: Any, path: KeyPath) -> None:
        """Records how to give an object its present `state` back. The containers in `state` are
        recorded too: they may be the object's own, which `load_state_dict` is about to change."""
        before = form.detach(state) if form.detach else state
        self._steps.append((path, lambda: form.set(before)))
        attributes = getattr(owner, "__dict__", {})
        self._steps.append((path, form.snapshot() if form.snapshot else snapshot([attributes])))
        for inner_path, _, inner in walk(before, path):
            if isinstance(inner, Branch) and inner.assign:
                self.before_assign(inner, inner_path)

    def copy_arrays(self) -> None:
        backups = [each for some in self._backups.values() for each in some if each.size_bytes]
        self._backups.clear()
        if not backups:
            return
        total_bytes = sum(each.size_bytes for each in backups)
        spool = self._spool = _open_spool(total_bytes)
        room = memoryview(mmap.mmap(-1, max(each.size_bytes for each in backups)))

        def put_back(offset: int, backup: Backup) -> None:
            spool.seek(offset)
            spool.readinto(room[: backup.size_bytes])
            backup.give(room[: backup.size_bytes])

        copied = []
        for each in backups:
            copied.append(functools.partial(put_back, spool.tell(), each))
            if each.address:
                spool.write((ctypes.c_char * each.size_bytes).from_address(each.address))
            else:
                each.take(room[: each.size_bytes])
                spool.write(room[: each.size_bytes])
        spool.flush()
        self._put_back += copied  # until now, a failure has nothing to undo

    @contextlib.contextmanager
    def on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._roll_back()
            raise
        finally:
            self._put_back.clear()
            self._spool.close()
            self._steps.clear()

    def _roll_back(self) -> None:
        """Puts arrays back before objects, because the state that an object gets holds arrays."""
        for put_back in self._put_back:
            put_back()
        failures = []
        for path, step in reversed(self._steps):
            try:
                step()
            except Exception as error:
                failures.append(f'"{dotted(path)}" ({error!r})')
        if failures:
            warn(
                f"the load failed, and {', '.join(failures)} would not take back its own earlier "
                "state; build that anew. All else is as it was.",
                RuntimeWarning,
            )


def snapshot(dicts: list[dict[Any, Any]]) -> Callable[[], None]:
    """A function that gives these dicts their present items again."""
    copies = [dict(each) for each in dicts]

    def put_back() -> None:
        for each, items in zip(dicts, copies, strict=True):
            each.clear()
            each.update(items)

    return put_back


def _open_spool(size_bytes: int) -> Any:
    """Opens the place for the backups. Large backups go to a nameless temporary file if the disk
    has room, so that a state which nearly fills memory can still be resumed."""
    with contextlib.suppress(OSError):
        has_room = shutil.disk_usage(tempfile.gettempdir()).free > 2 * size_bytes
        if size_bytes > _IN_MEMORY_BYTES_MAX and has_room:
            return tempfile.TemporaryFile()
    return io.BytesIO()
