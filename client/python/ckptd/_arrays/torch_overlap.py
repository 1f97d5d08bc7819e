"""Lets a save's copy of parameters and optimizer state run beside the next forward and backward.

Those tensors change only in an optimizer's `step`, so a hook holds back every step until the copy
has ended. Their version counters then show whether anything else has written to them."""

import ctypes
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._native.client import finish_copies, late_copies
from .._native.library import COPIED, RANGE_STRUCT, Overlap

# A smaller tensor is copied at once in less time than it takes to watch it.
_TENSOR_BYTES_MIN = 16 << 10

# A counter moves only when its operation has ended. So the counters are read once the training
# thread waits for the copy, or else so long after the copy that any operation has had its time.
_GRACE_S, _GRACE_COPIES = 1.0, 10

_PLAIN = (torch.Tensor, torch.nn.Parameter)

_stepped: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()
_stepping: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


@functools.cache
def watch_steps() -> None:
    """One hook serves all optimizers, so also those that a state has only as a state_dict."""

    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        _stepped.add(optimizer)
        _stepping.add(optimizer)

        # Lightning's forward and backward are a closure, which torch's own optimizers call first.
        closure = kwargs.get("closure")
        if late_copies and closure and type(optimizer).__module__.startswith("torch.optim."):
            return args, kwargs | {"closure": functools.partial(_call_and_finish, closure)}
        finish_copies(of_all_threads=True)
        return None

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(lambda optimizer, *_: _stepping.discard(optimizer))


def _call_and_finish(closure: Callable[[], object]) -> object:
    loss = closure()
    finish_copies(of_all_threads=True)
    return loss


def _tensors(optimizer: torch.optim.Optimizer) -> Iterator[Any]:
    # No hook holds back a step that has begun, or that a CUDA graph replays.
    if _stepping or any(group.get("capturable") for group in optimizer.param_groups):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            # FSDP1 and ZeRO-3 free a parameter's memory between steps.
            if "_fsdp_flattened" not in vars(parameter) and "ds_id" not in vars(parameter):
                yield parameter
    for state in optimizer.state.values():
        yield from state.values() if isinstance(state, dict) else ()


class LateCopy:
    """One save's copy. It keeps the tensors' memory alive until libckpt has read it."""

    def __init__(self, optimizers: Iterable[object]) -> None:
        watch_steps()
        self.thread = threading.get_ident()
        self._began_s = math.inf  # until the save has started
        self._is_awaited, self._has_ended = threading.Event(), threading.Event()
        found: dict[int, tuple[Any, ...]] = {}
        for optimizer in {
            *_stepped,
            *(o for o in optimizers if isinstance(o, torch.optim.Optimizer)),
        }:
            for tensor in _tensors(optimizer):
                local: Any = getattr(tensor, "_local_tensor", tensor)
                if (
                    type(local) in _PLAIN
                    and local.layout is torch.strided
                    and (size := local.nbytes) >= _TENSOR_BYTES_MIN
                    and local.is_contiguous()
                    and not local.is_inference()
                ):
                    versions = tensor._version + local._version
                    found[local.data_ptr()] = size, tensor, local, versions, local.untyped_storage()
        self._watched: list[tuple[Any, ...]] = []
        ranges, end = [], 1
        for address in sorted(found):
            if address >= end:  # libckpt takes ranges in order, and apart
                end = address + found[address][0]
                self._watched.append((address, *found[address]))
                ranges.append(RANGE_STRUCT.pack(address, end - address, False))
        self._ranges = ctypes.create_string_buffer(b"".join(ranges))
        self.argument = Overlap(ctypes.addressof(self._ranges), len(ranges), _on_copied, id(self))
        late_copies[id(self)] = self

    def started(self) -> None:
        """After ckpt_save_start, which may have failed or copied everything itself."""
        self._began_s = time.monotonic()
        if not any(self._late()):
            self._end()

    def finish(self) -> None:
        """Returns once the tensors may change."""
        # A signal's handler may run on the saving thread before `started` has.
        if self.thread != threading.get_ident() or any(self._late()):
            self._is_awaited.set()
            self._has_ended.wait()

    def _late(self) -> Iterator[bool]:
        return (each[2] for each in RANGE_STRUCT.iter_unpack(self._ranges.raw[:-1]))

    def find_change(self) -> int:
        try:
            self._is_awaited.wait(max(_GRACE_S, _GRACE_COPIES * (time.monotonic() - self._began_s)))
            for index, is_late in enumerate(self._late()):
                address, _, tensor, local, versions, _ = self._watched[index]
                now = tensor._version + local._version, local.data_ptr()
                if is_late and now != (versions, address):
                    return index
            return -1
        finally:
            self._end()

    def _end(self) -> None:
        self._watched = []
        self._has_ended.set()
        late_copies.pop(id(self), None)


def _find_change(context: int) -> int:
    """Runs on libckpt's thread. ctypes would swallow an exception, so one fails the save."""
    try:
        return late_copies[context].find_change()
    except BaseException:
        return 0


_on_copied = COPIED(_find_change)
