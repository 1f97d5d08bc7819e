"""A run as this node's daemon holds it: the calls by which ranks agree on its checkpoints."""

import contextlib
import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._ranks.group import Deadline
from ..errors import NotFound
from ..info import Checkpoint, parse_checkpoint
from .client import Client, Pending, timeout_field
from .library import ClientOptions, Proposal, call, library
from .lineage import Lineage


@dataclass
class Ticket:
    """This rank's part of one checkpoint."""

    id: int
    step: int
    pending: Pending | None = None  # None: it is durable
    uuid: str | None = None  # None: the id says enough
    rank: int = 0
    ranks: int = 1
    marks: bool = False  # this rank is the one to tell its daemon that the others are done
    tagged: bool = False  # as it was saved
    failed: bool = False  # and somebody has heard of it


def read_list(function: Any, *arguments: object) -> list[Checkpoint]:
    """Of a function that gives a ckpt_list. A run that does not exist has no checkpoints."""
    lib, handle = library(), ctypes.c_void_p()
    try:
        with contextlib.suppress(NotFound):
            call(function, *arguments, ctypes.byref(handle))
        indexes = range(lib.list_count(handle))
        return [parse_checkpoint(lib.list_get(handle, i).contents.json) for i in indexes]
    finally:
        lib.list_close(handle)


class Site:
    def __init__(
        self, name: str, c_name: bytes, options: Mapping[str, Any], lineage: Lineage
    ) -> None:
        self.name, self.c_name = name, c_name
        self.options = options
        self.lineage = lineage

    def connect(self, timeout: float | None = None) -> Client:
        """A client that has no saves: waiting for the trainer's could take for ever, since the
        next one may always begin before the last one ends."""
        return Client(ClientOptions(**self.options, timeout_ms=timeout_field(timeout)))

    def propose(self, client: Client, deadline: Deadline) -> dict[str, Any]:
        made = Proposal()
        client.call(library().propose, self.c_name, deadline.argument_ms, ctypes.byref(made))
        names = {"uuid": made.uuid.decode(), "writer": made.writer.decode()}
        return {"id": made.id, "daemon": made.daemon, "store": made.store} | names

    def checkpoints(self, deadline: Deadline) -> list[Checkpoint]:
        return self.listed_by(self.connect(deadline.left))

    def listed_by(self, client: Client) -> list[Checkpoint]:
        """Once that client's saves have ended."""
        with client as handle:
            return read_list(library().list_open, handle, self.c_name)

    def complete(self, id: int, uuid: str, nan: bool, deadline: Deadline) -> None:
        with contextlib.suppress(NotFound):  # it has been removed, or a newer one overtook it
            arguments = self.c_name, id, uuid.encode(), nan, deadline.argument_ms
            self.connect().call(library().complete, *arguments)
