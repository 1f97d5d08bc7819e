"""A torch.distributed group. Messages are JSON in byte tensors, on the CPU if the group has a
backend for it and else on this rank's current device. Nothing is pickled."""

import ctypes
import datetime
import struct
from typing import Any

import torch
import torch.distributed as dist

from .group import Deadline, Ranks

# Most messages fit, and take one collective. The rest of longer ones takes a second.
_SLOT_BYTES = 1024
_LENGTH = struct.Struct("<Q")


class TorchGroup(Ranks):
    def __init__(self, group: Any) -> None:
        self.process_group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        backends = dist.get_backend_config(group).split(",")
        self._device_types = [backend.partition(":")[0] for backend in backends]

    def aside(self) -> "TorchGroup":
        ranks = dist.get_process_group_ranks(self.process_group)
        alone = len(ranks) < dist.get_world_size()  # the job's other ranks do not make this call
        return TorchGroup(dist.new_group(ranks, backend="gloo", use_local_synchronization=alone))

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
        with self._in_step(deadline) as seconds:
            limit = () if seconds is None else (datetime.timedelta(seconds=seconds),)
            collective(*arguments, group=self.process_group, async_op=True).wait(*limit)
