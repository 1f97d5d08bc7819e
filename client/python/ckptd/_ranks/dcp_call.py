"""The call of torch.distributed.checkpoint that is using a writer or a reader.

DCP does not tell its storage which process group it runs on, and only that group may be used from
DCP's own thread. So the call's arguments are read off the stack."""

import inspect
from typing import Any

import torch.distributed as dist

from .group import ALONE, Group
from .torch_group import TorchGroup


def arguments_of(function: str) -> dict[str, Any] | None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function and module.startswith("torch.distributed.checkpoint"):
            return dict(frame.f_locals)
    return None


def group_of(arguments: dict[str, Any] | None, own: Group | None) -> Group:
    """`own` is the run's, which also stands in if the call was not found."""
    if arguments is None and own:
        return own
    arguments = arguments or {}
    if arguments.get("no_dist") or not dist.is_available() or not dist.is_initialized():
        return ALONE
    group = arguments.get("process_group") or dist.group.WORLD
    return own if isinstance(own, TorchGroup) and own.process_group is group else TorchGroup(group)
