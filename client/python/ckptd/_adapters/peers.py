"""The processes of a torch.distributed job whose first rank alone talks to the daemon."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..errors import Error

T = TypeVar("T")


class Peers:
    """All ranks must call the constructor and each method together. Without a process group there
    is one rank."""

    def __init__(self) -> None:
        self.count = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self.is_first = self.count == 1 or dist.get_rank() == 0
        self._group: Any = None
        if self.count > 1 and dist.get_backend() != "gloo":
            self._group = dist.new_group(backend="gloo")  # keeps checkpoints out of GPU memory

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

    def any(self, flag: bool) -> bool:
        if self.count == 1:
            return flag
        total = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(total, group=self._group)
        return bool(total)

    def barrier(self) -> None:
        self.any(False)

    def _broadcast(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]
