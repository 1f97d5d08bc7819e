"""Any checkpoint, stored or on disk, as a mapping that reads a tensor only when it is asked for."""

import json
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ._native.client import Client
from ._native.library import ClientOptions, c_path
from ._tables import counted, printable, size_text, table
from ._tree.read import Reader, resolve, resolve_items
from ._tree.stored import OpenedSource
from ._warn import warn
from .errors import Invalid, NotFound
from .info import Checkpoint

Path = str | os.PathLike[str]


class _NoKey(NotFound, KeyError):
    """Is caught as either, as `Mapping.get` needs."""

    def __str__(self) -> str:
        return str(self.args[0])


def connect(store: Path | None, socket: Path | None) -> Client:
    places = {"store": store, "socket": socket}
    given = {name: c_path(path) for name, path in places.items() if path is not None}
    return Client(ClientOptions(**given, mirror=b""))


def src_of(source: object) -> bytes:
    """The name by which libckpt opens exactly that. A string may be a run or a path."""
    if isinstance(source, Source):
        return source._src
    if isinstance(source, Checkpoint):
        uid = json.loads(source.json).get("uid")
        return c_path(f"{'' if uid is None else f'@{uid}/'}{source.run}@id:{source.id}")
    if isinstance(source, os.PathLike):
        return c_path(os.path.join(os.getcwd(), source))
    if isinstance(source, str):
        return c_path(os.path.expanduser(source) if source.startswith("~/") else source)
    raise Invalid(f'a source is a name such as "gpt@best", a path or a Checkpoint, not {source!r}')


class Source(Mapping[str, Any]):
    """What `ckptd.open` gives. Its keys are dotted, and name tensors and values. A key above those,
    such as "model", gives that whole subtree.

    Retention leaves a stored checkpoint alone until the Source is closed or forgotten."""

    def __init__(
        self,
        source: "Path | Checkpoint | Source",
        *,
        arrays: str | None = None,
        store: Path | None = None,
        socket: Path | None = None,
    ) -> None:
        if isinstance(source, Source) and store is None and socket is None:
            store, socket = source._place
        self._place: tuple[Path | None, Path | None] = store, socket
        self._arrays = arrays
        self._lock = threading.Lock()
        self._opened = OpenedSource(connect(store, socket), src_of(source))
        self._close = weakref.finalize(self, self._opened.__exit__)
        self._close.atexit = False
        listing = json.loads(self._opened.keys_json())
        self._leaves = {leaf["key"]: leaf for leaf in listing["keys"]}
        self.name: str = listing["source"]
        self.checkpoint: Checkpoint | None = self._opened.stored_info  # None on disk
        self._src: bytes = (
            src_of(self.checkpoint)
            if self.checkpoint
            else os.path.join(os.getcwdb(), src_of(source))
        )
        for problem in listing["problems"]:
            warn(problem, RuntimeWarning)

    def __getitem__(self, key: str) -> Any:
        with self._lock:
            if not self._close.alive:
                raise Invalid(f"{self.name} has been closed")
            reader = Reader(self._opened, self._arrays)
            try:
                node = self._opened.lookup(key)
            except NotFound as error:
                # A state_dict has "h.0.weight" as one name, so "h.0" is no node of its tree.
                prefix = f"{key}."
                below = [
                    (leaf.removeprefix(prefix), reader.value(self._opened.lookup(leaf), (leaf,)))
                    for leaf in self._leaves
                    if leaf.startswith(prefix)
                ]
                if not below:
                    raise _NoKey(str(error)) from None
                reader.read()
                return dict(resolve_items(below))
            value = reader.value(node, (key,))
            reader.read()
            return resolve(value)

    def __contains__(self, key: object) -> bool:
        return key in self._leaves

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def keys(self) -> Any:
        return self._leaves.keys()

    # A Mapping would read every tensor to compare; `ckptd.diff` is for that.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        sizes = [leaf["bytes"] for leaf in self._leaves.values() if leaf["bytes"] is not None]
        title = (
            f"{printable(self.name)}: {counted(len(sizes), 'tensor')} of {size_text(sum(sizes))}, "
            f"{counted(len(self) - len(sizes), 'value')}"
        )
        rows = [(key or "(root)", leaf["text"]) for key, leaf in self._leaves.items()]
        return "\n  ".join([title, *table(rows, "<<")])

    def close(self) -> None:
        with self._lock:
            self._close()

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open(
    source: Path | Checkpoint | Source,
    *,
    arrays: str | None = None,
    store: Path | None = None,
    socket: Path | None = None,
) -> Source:
    """Opens "RUN", "RUN@WHICH", or a file or folder of any format that `ckpt` reads, and reads only
    its metadata. `arrays` ("numpy", "torch" or "jax") overrides the kind of array that was saved.
    """
    return Source(source, arrays=arrays, store=store, socket=socket)
