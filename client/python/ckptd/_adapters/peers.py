"""The processes of a torch.distributed job, and how they pass values and folders to each other."""

import datetime
import functools
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from .._ranks.group import Group
from .._ranks.torch_group import TorchGroup
from ..errors import Error

T = TypeVar("T")

_BLOCK_BYTES = 32 << 20


class Peers:
    """All ranks must call the constructor and each method together. Without a process group there
    is one rank. With `aside` they talk on a channel of their own, for a background thread."""

    def __init__(self, aside: bool = False) -> None:
        self._is_distributed = dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if self._is_distributed else 1
        self.rank = dist.get_rank() if self._is_distributed else 0
        self.is_first = self.rank == 0
        self._group: Any = None
        if self.count > 1 and aside:
            # The thread may wait for a message for as long as the job runs.
            self._group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=365))
        elif self.count > 1 and dist.get_backend() != "gloo":
            self._group = dist.new_group(backend="gloo")  # keeps checkpoints out of GPU memory

    @functools.cached_property
    def group(self) -> Group | None:
        """The same ranks, for a Run."""
        return TorchGroup(self._group or dist.group.WORLD) if self._is_distributed else None

    def from_first(self, function: Callable[[], T]) -> T:
        """Calls `function` on the first rank. Every rank gets its result, or fails with it."""
        if self.count == 1:
            return function()
        if not self.is_first:
            result, failure = self._broadcast(None)
            if failure:
                raise failure
            return cast(T, result)
        try:
            made = function()
        except Exception as error:
            kind = type(error) if isinstance(error, Error) else Error
            self._broadcast((None, kind(f"on rank 0: {error}")))
            raise
        self._broadcast((made, None))
        return made

    def to_first(self, value: T) -> list[T]:
        """Gives the first rank every rank's value, and the others an empty list."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count if self.is_first else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def gather(self, value: T) -> list[T]:
        values = self.to_first(value)
        return self.from_first(lambda: values)

    def any(self, flag: bool) -> bool:
        if self.count == 1:
            return flag
        total = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(total, group=self._group)
        return bool(total)

    def barrier(self) -> None:
        self.any(False)

    def sharers(self, room: Path) -> list[int]:
        """For each rank, the lowest rank that is seen to have the same folder as its `room`."""
        room.mkdir(parents=True, exist_ok=True)
        if self.count == 1:
            return [0]
        prefix = self.from_first(lambda: f"_ckptd-probe-{uuid.uuid4().hex}-")
        (probe := room / f"{prefix}{self.rank}").touch()
        try:
            self.barrier()
            seen = (rank for rank in range(self.rank + 1) if (room / f"{prefix}{rank}").exists())
            lowest = self.gather(next(seen))
        finally:
            probe.unlink()
        # A network filesystem may show a new file late, so a rank's choice may have chosen another.
        return [each if lowest[each] == each else rank for rank, each in enumerate(lowest)]

    def spread(self, name: str, room: Path) -> Path:
        """Gives every rank a path to what the first rank has as `room / name`. Ranks with another
        `room` get a copy there, which `remove_copy` removes."""
        sharers = self.sharers(room)
        own = sharers[self.rank]
        path = room / f"_ckptd-copy-{own}" / name if own else room / name
        if any(sharers):
            self.remove_copy(room)
            self._send(0, path, receives=0 < own == self.rank)
            self.barrier()
        return path

    def remove_copy(self, room: Path) -> None:
        shutil.rmtree(room / f"_ckptd-copy-{self.rank}", ignore_errors=True)

    def collect(self, folder: Path, senders: list[int]) -> None:
        """Adds to the first rank's `folder` the files that only the senders have in theirs."""
        for sender in senders:
            self._send(sender, folder, receives=self.is_first)

    def _send(self, sender: int, folder: Path, receives: bool) -> None:
        """Copies a folder in blocks, so that a checkpoint need not fit in memory."""
        sends, sizes = self.rank == sender, {}
        if sends:
            found = (path for path in folder.rglob("*") if path.is_file())
            sizes = {str(path.relative_to(folder)): path.stat().st_size for path in found}
        block = bytearray(_BLOCK_BYTES)
        tensor = torch.frombuffer(block, dtype=torch.uint8)
        for name, left in self._broadcast(sizes, sender).items():
            if takes := receives and not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            path = folder / name if sends or takes else Path(os.devnull)
            with open(path, "rb" if sends else "wb") as file:
                while size := min(left, _BLOCK_BYTES):
                    if sends:
                        cast(Any, file).readinto(memoryview(block)[:size])
                    dist.broadcast(tensor[:size], src=sender, group=self._group)
                    if not sends:
                        file.write(memoryview(block)[:size])
                    left -= size

    def _broadcast(self, value: Any, sender: int = 0) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=sender, group=self._group)
        return box[0]
