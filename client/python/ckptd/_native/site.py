"""A run as this node's daemon holds it: the calls by which ranks agree on its checkpoints."""

import contextlib
import ctypes
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._ranks.group import Deadline
from ..errors import NotFound
from ..info import Checkpoint, parse_checkpoint
from .client import Client, Pending, timeout_field
from .library import ChooseOptions, ClientOptions, Proposal, c_array, c_path, library, take_text
from .lineage import Lineage


@dataclass
class Ticket:
    """This rank's part of one checkpoint."""

    id: int
    step: int
    pending: Pending
    uuid: str | None = None  # None: the id says enough
    rank: int = 0
    ranks: int = 1
    marks: bool = False  # this rank is the one to tell its daemon that the others are done
    failed: bool = False  # and somebody has heard of it


class Site:
    def __init__(
        self,
        name: str,
        c_name: bytes,
        options: Mapping[str, Any],
        mirror: str | None,
        lineage: Lineage,
        overlap: bool,
    ) -> None:
        """`mirror` is as libckpt takes it: with "", tags and removals reach no mirror, even one
        that the store has recorded for the run."""
        self.name, self.c_name = name, c_name
        self._options, self._overlap = options, overlap
        self.mirror = mirror
        self.lineage = lineage

    def open_client(self) -> Client:
        """A CKPT_MIRROR that was set after the Run was made does not count."""
        unset = self.mirror is None and not os.environ.get("CKPT_MIRROR")
        mirror = None if unset else c_path(self.mirror or "")
        return Client(ClientOptions(**self._options, mirror=mirror), self._overlap)

    def connect(self, timeout: float | None = None) -> Client:
        """A client for the store alone, which has no saves to wait for."""
        limit_ms = timeout_field(timeout)
        return Client(ClientOptions(**self._options, mirror=b"", timeout_ms=limit_ms))

    def propose(self, client: Client, deadline: Deadline) -> dict[str, Any]:
        made = Proposal()
        client.call(library().propose, self.c_name, deadline.argument_ms, ctypes.byref(made))
        names = {"uuid": made.uuid.decode(), "writer": made.writer.decode()}
        return {"id": made.id, "daemon": made.daemon, "store": made.store} | names

    def look(self, client: Client, places: int, deadline: Deadline) -> str:
        text = ctypes.c_void_p()
        client.call(library().look, self.c_name, places, deadline.argument_ms, ctypes.byref(text))
        client.tell()
        return take_text(text)

    def choose(self, client: Client, looks: list[str], options: ChooseOptions) -> dict[str, Any]:
        text = ctypes.c_void_p()
        given = c_array(ctypes.c_char_p, [each.encode() for each in looks]), len(looks)
        client.expect_copies()
        client.call(library().choose, self.c_name, *given, *map(ctypes.byref, (options, text)))
        client.tell()
        answer: dict[str, Any] = json.loads(take_text(text))
        return answer

    def listed_by(self, client: Client) -> list[Checkpoint]:
        """Once that client's saves have ended. A run that does not exist has no checkpoints."""
        lib, handle = library(), ctypes.c_void_p()
        try:
            with contextlib.suppress(NotFound):
                client.call(lib.list_open, self.c_name, ctypes.byref(handle))
            client.tell()
            indexes = range(lib.list_count(handle))
            return [parse_checkpoint(lib.list_get(handle, i).contents.json) for i in indexes]
        finally:
            lib.list_close(handle)

    def complete(self, id: int, uuid: str, nan: bool, deadline: Deadline) -> None:
        with contextlib.suppress(NotFound):  # it has been removed, or a newer one overtook it
            arguments = self.c_name, id, uuid.encode(), nan, deadline.argument_ms
            self.connect().call(library().complete, *arguments)
