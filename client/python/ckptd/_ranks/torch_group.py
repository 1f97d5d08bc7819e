"""A torch.distributed group. Messages are JSON in byte tensors, on the CPU if the group has a
backend for it and else on this rank's current device. Nothing is pickled."""

import ctypes
import datetime
import json
import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .. import errors
from .group import Deadline, Group, spell_ranks

# Most messages fit, and take one collective. The rest of longer ones takes a second.
_SLOT_BYTES = 1024
_LENGTH = struct.Struct("<Q")

# Past its own timeout a rank still waits this long, to hear from one that has just timed out too.
GRACE_S = 10.0


class TorchGroup(Group):
    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise errors.Invalid(
                "group must be a torch.distributed.ProcessGroup that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {type(group).__name__}"
            )
        self.process_group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        backends = dist.get_backend_config(group).split(",")
        self._device_types = [backend.partition(":")[0] for backend in backends]
        self._lost: str | None = None

    def gather(self, step: str, work: Callable[[], Any], deadline: Deadline) -> list[Any]:
        failure = None
        try:
            text = json.dumps([step, work(), None], separators=(",", ":"))
        except Exception as error:
            failure = error
            text = json.dumps([step, None, _describe(error)])
        replies = [json.loads(reply) for reply in self._exchange(text.encode(), deadline)]
        if failure:
            raise failure
        if failed := [rank for rank, reply in enumerate(replies) if reply[2]]:
            name, message = replies[failed[0]][2]
            others = f" (so did {spell_ranks(failed[1:])})" if failed[1:] else ""
            kind: type[errors.Error] = getattr(errors, name, errors.Error)
            raise kind(f"rank {failed[0]} failed{others}: {message}")
        for rank, reply in enumerate(replies):
            if reply[0] != replies[0][0]:
                raise errors.Invalid(
                    f"rank 0 is in {replies[0][0]} while rank {rank} is in {reply[0]}; with "
                    "group=, every rank calls save, wait, resume and warm in the same order"
                )
        return [reply[1] for reply in replies]

    def maximum(self, numbers: list[int], deadline: Deadline) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._device())
        self._run(deadline, dist.all_reduce, tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def _device(self) -> torch.device:
        if "cpu" in self._device_types:
            return torch.device("cpu")
        kind = self._device_types[0]
        return torch.device(kind, getattr(torch, kind).current_device())

    def _exchange(self, message: bytes, deadline: Deadline) -> list[bytes]:
        framed = _LENGTH.pack(len(message)) + message
        replies = self._all_gather(framed[:_SLOT_BYTES], _SLOT_BYTES, deadline)
        ends = [_LENGTH.size + _LENGTH.unpack_from(head)[0] for head in replies]
        if max(ends) > _SLOT_BYTES:
            tails = self._all_gather(framed[_SLOT_BYTES:], max(ends) - _SLOT_BYTES, deadline)
            replies = [head + tail for head, tail in zip(replies, tails, strict=True)]
        return [reply[_LENGTH.size : end] for reply, end in zip(replies, ends, strict=True)]

    def _all_gather(self, data: bytes, size: int, deadline: Deadline) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8).to(self._device())
        rows = own.new_empty(self.size, size)
        self._run(deadline, dist.all_gather, list(rows.unbind()), own)
        rows = rows.cpu()
        start = rows.data_ptr()
        return [ctypes.string_at(start + rank * size, size) for rank in range(self.size)]

    def _run(self, deadline: Deadline, collective: Any, *arguments: object) -> None:
        """After a collective that did not end, the ranks are out of step for good."""
        if self._lost:
            raise errors.Error(self._lost)
        self._lost = "the ranks lost touch in an earlier call; restart the job, and it resumes"
        left = deadline.left
        limit = () if left is None else (datetime.timedelta(seconds=min(left, 1e9) + GRACE_S),)
        try:
            collective(*arguments, group=self.process_group, async_op=True).wait(*limit)
        except RuntimeError as cause:
            kind = errors.Timeout if deadline.left == 0 else errors.Error
            raise kind(
                f"rank {self.rank} did not hear from all {self.size} ranks: one has died, or did "
                f"not make this call. Restart the job, and it resumes. ({cause})"
            ) from None
        self._lost = None


def _describe(error: Exception) -> list[str]:
    if isinstance(error, errors.Error):
        return [type(error).__name__, str(error)]
    return ["Error", f"{type(error).__name__}: {error}"]
