"""A run: the checkpoints of one training job."""

import ctypes
import datetime
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

from ._client import Client, Pending
from ._flatten import Flattened
from ._keys import Globs, Patterns, as_list
from ._library import NEXT_STEP, ClientOptions, GetOptions, c_path, c_text, library
from ._options import (
    Meta,
    Metrics,
    Policy,
    policy_rules,
    save_options,
    step_number,
    texts,
    which_text,
)
from ._restore import Request, restore
from ._stored import Opened
from ._versions import current_versions
from .errors import Damaged, Invalid, NotFound, Skipped, Timeout
from .info import Checkpoint, parse_checkpoint

Path = str | os.PathLike[str]
Which = SupportsIndex | str


class Save:
    """A checkpoint that the daemon has taken over, and will finish even if this process dies."""

    def __init__(self, pending: Pending, step: int) -> None:
        self._pending = pending
        self.step = step
        self.id = pending.id

    def wait(self, timeout: float | None = None) -> None:
        """Returns once it is durable, or raises why it is not. After Timeout the save goes on."""
        self._pending.wait(timeout)

    def done(self) -> bool:
        """Whether it is durable yet. Raises if it failed."""
        try:
            self.wait(0)
        except Timeout:
            return False
        return True


class Run:
    """Saves to and restores from the run `name`. Creating one does not reach the daemon.

    The `keep_*`, `max_size` and `thin` options are those of `ckpt policy`, and replace the run's
    policy at the first save. `skip` has patterns of keys that are neither saved nor restored.
    `store` and `socket` override CKPT_STORE and CKPT_SOCKET. `staging_bytes` caps the shared
    memory through which a state passes.
    """

    def __init__(
        self,
        name: str,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: str | Iterable[str] | None = None,
        keep_within: str | float | datetime.timedelta | None = None,
        keep_daily: int | None = None,
        max_size: str | int | None = None,
        thin: str | Iterable[str] | Mapping[str, int] | None = None,
        skip: Globs = None,
        store: Path | None = None,
        socket: Path | None = None,
        staging_bytes: int | None = None,
    ) -> None:
        if staging_bytes is not None and staging_bytes <= 0:
            raise Invalid(f"staging_bytes must be positive, not {staging_bytes}")
        self.name = name
        self.restored: Checkpoint | None = None  # what the last load or resume read
        self.skipped: Skipped | None = None  # what it passed over, with strict=False
        self._name = c_text(name, "a run's name")
        self._policy = policy_rules(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            keep_within=keep_within,
            keep_daily=keep_daily,
            max_size=max_size,
            thin=thin,
        )
        self._skip = as_list(skip)
        self._client_options = {
            "store": None if store is None else c_path(store),
            "socket": None if socket is None else c_path(socket),
            "staging_bytes": staging_bytes or 0,
        }
        self._client: Client | None = None
        self._policy_sent_at: int | None = None  # the client's count of failures then

    def __repr__(self) -> str:
        return f"ckptd.Run({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy, in this process or another, connects anew."""
        return vars(self) | {"_client": None, "_policy_sent_at": None}

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connected(self) -> Client:
        with _connecting:
            if self._client is None:
                self._client = Client(ClientOptions(**self._client_options))
                weakref.finalize(self, _abandon, weakref.ref(self._client)).atexit = False
            return self._client

    def _unsent_policy(self, client: Client) -> Policy:
        """Sent once, so that `ckpt policy` can change it under a running job; but again after a
        failure, since a policy is stored only with its checkpoint."""
        return [] if self._policy_sent_at == client.failures else self._policy

    def _patterns_to_skip(self, skip: Globs) -> Patterns:
        return Patterns(self._skip + as_list(skip))

    def save(
        self,
        step: SupportsIndex,
        state: object,
        *,
        metrics: Metrics = None,
        meta: Meta = None,
        tags: Globs = None,
        skip: Globs = None,
        timeout: float | None = None,
    ) -> Save:
        """Copies `state` to the daemon, and returns when it may be modified again.

        If an earlier save failed and nobody has heard, this raises that and saves nothing.
        """
        number, client = step_number(step), self._connected()
        policy = self._unsent_policy(client)
        options = save_options(metrics, meta, tags, current_versions(), policy, timeout)
        with Flattened(self._patterns_to_skip(skip)) as flattened:
            flattened.set_root(state)
            pending = client.start_save(self._name, number, flattened.handle, options)
        self._policy_sent_at = client.failures
        return Save(pending, number)

    def warm(self, state: object, *, skip: Globs = None) -> None:
        """Prepares staging memory for `state`, so that the first save is as fast as later ones."""
        with Flattened(self._patterns_to_skip(skip)) as flattened:
            flattened.set_root(state)
            self._connected().call(library().warm, flattened.handle)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once every save is durable, or raises a failure that nobody has heard of."""
        if self._client:
            self._client.wait(timeout)

    def close(self) -> None:
        """Waits, then lets go of the run and its staging memory. It can be used again."""
        client, self._client, self._policy_sent_at = self._client, None, None
        if client:
            client.close()

    def load(
        self,
        which: Which = "latest",
        *,
        like: Any = None,
        only: Globs = None,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
        skip: Globs = None,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The tree of a checkpoint: a step, "latest", "healthy", "best", "id:N" or a tag.

        With `like`, the tree has the template's classes, and its arrays are new ones on the
        template's devices; only an object with load_state_dict() is restored in place. Without,
        `arrays` ("numpy", "torch" or "jax") overrides the kind of array that was saved.
        """
        patterns = _only(only), self._patterns_to_skip(skip)
        with self._open(which, timeout) as opened:
            return self._restore(opened, Request(like, False, *patterns, rename, strict, arrays))

    def resume(
        self,
        state: object,
        which: Which = "latest",
        *,
        only: Globs = None,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
        skip: Globs = None,
        timeout: float | None = None,
    ) -> int:
        """Restores `state` in place. Gives the saved step plus one, or 0 if the run is fresh."""
        request = Request(state, True, _only(only), self._patterns_to_skip(skip), rename, strict)
        try:
            opened = self._open(which, timeout, unthinned=True)
        except NotFound:
            if which not in ("latest", "healthy", "best") or self.checkpoints():
                raise
            self.restored = self.skipped = None
            return 0
        with opened:
            if which == "latest" and not opened.info.healthy:
                raise _unhealthy(opened.info)
            try:
                self._restore(opened, request)
            except Damaged as error:
                raise Damaged(f"{error}; the state may be partly restored. {_WAY_OUT}") from None
        return opened.info.step + 1

    def _open(self, which: Which, timeout: float | None, unthinned: bool = False) -> Opened:
        return Opened(self._connected(), self._name, which_text(which), timeout, unthinned)

    def _restore(self, opened: Opened, request: Request) -> Any:
        tree, self.skipped = restore(opened, request)
        self.restored = opened.info
        if self.skipped:
            warnings.warn(self.skipped, stacklevel=3)
        return tree

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first, once the saves under way have ended. A fresh run has none."""
        lib, handle = library(), ctypes.c_void_p()
        try:
            self._connected().call(lib.list_open, self._name, ctypes.byref(handle))
        except NotFound:
            return []
        try:
            indexes = range(lib.list_count(handle))
            return [parse_checkpoint(lib.list_get(handle, i).contents.json) for i in indexes]
        finally:
            lib.list_close(handle)

    def put(
        self,
        path: Path,
        step: SupportsIndex | None = None,
        *,
        metrics: Metrics = None,
        meta: Meta = None,
        tags: Globs = None,
        timeout: float | None = None,
    ) -> int:
        """Stores a file or a folder's contents as `ckpt put` does; gives its id once durable."""
        number, client = NEXT_STEP if step is None else step_number(step), self._connected()
        options = save_options(metrics, meta, tags, {}, self._unsent_policy(client), timeout)
        id = ctypes.c_int64()
        outputs = ctypes.byref(options), ctypes.byref(id)
        client.call(library().put, self._name, number, c_path(path), *outputs)
        self._policy_sent_at = client.failures
        return id.value

    def get(
        self,
        folder: Path,
        which: Which = "latest",
        *,
        only: Globs = None,
        overwrite: bool = False,
        timeout: float | None = None,
    ) -> Checkpoint:
        """Writes the files that were put under `folder`; a tree, as safetensors and JSON."""
        patterns = texts(only, "a pattern")
        options = GetOptions(only=patterns, only_count=len(patterns), overwrite=overwrite)
        with self._open(which, timeout) as opened:
            opened.write_files(c_path(folder), options)
        return opened.info

    def tag(self, which: Which, tag: str) -> None:
        """Names a checkpoint, which retention then keeps."""
        self._change(library().tag, which, c_text(tag, "a tag"))

    def untag(self, which: Which, tag: str) -> None:
        self._change(library().untag, which, c_text(tag, "a tag"))

    def remove(self, which: Which, *, force: bool = False) -> None:
        """Deletes a checkpoint. One that is tagged or being read needs `force`."""
        self._change(library().remove, which, force)

    def _change(self, function: Any, which: Which, argument: object) -> None:
        self.wait()  # the checkpoint meant may be one that is still being written
        name = c_text(which_text(which), "a checkpoint's name")
        self._connected().call(function, self._name, name, argument)


_connecting = threading.RLock()
os.register_at_fork(
    before=_connecting.acquire,
    after_in_parent=_connecting.release,
    after_in_child=_connecting.release,
)

_WAY_OUT = 'To go back to the newest sound checkpoint, call resume(state, "healthy").'


def _abandon(reference: "weakref.ref[Client]") -> None:
    if client := reference():
        client.abandon()


def _only(only: Globs) -> Patterns:
    patterns = Patterns(only)
    if only is not None and not patterns:
        raise Invalid("only= is empty, so it would match no key; pass None for every key")
    return patterns


def _unhealthy(info: Checkpoint) -> Damaged:
    if info.damaged:
        return Damaged(f"{info} is damaged; `ckpt verify` names the tensors. {_WAY_OUT}")
    return Damaged(
        f"{info} holds NaN; `ckpt doctor` names the tensors. {_WAY_OUT} "
        f"To use it all the same, call resume(state, {info.step})."
    )
