"""Notices when a callback is about to look at a checkpoint's folder, so that the folder need be
written only then. Most callbacks never do, and nothing in them says which."""

import builtins
import contextlib
import functools
import io
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..base import replaced

_TAKE_PATHS = {
    builtins: ["open"],
    io: ["open"],
    os: ["open", "stat", "lstat", "mkdir", "listdir", "scandir", "system"],
    subprocess: ["run", "call"],
    torch: ["save"],
    safetensors.torch: ["safe_open", "serialize_file"],
}
_LISTS = "listdir", "scandir", "iterdir", "glob", "rglob"
_FOLDER = re.compile(r"checkpoint-[0-9]")


@contextlib.contextmanager
def watching(root: Path, touched: Callable[[], None], options: Any = None) -> Iterator[None]:
    """Calls `touched`, once, before this thread lists `root` or uses a path with "checkpoint-N".

    With the TrainingArguments `options`, it also does so when their output_dir is read, since the
    path may be handed to anything; and at a barrier, past which other ranks expect the folder."""
    thread, patches = [threading.get_ident()], contextlib.ExitStack()

    def touch() -> None:
        if thread == [threading.get_ident()]:
            thread.clear()
            patches.close()
            touched()

    def guarded(function: Any, is_sign: Callable[[Any], bool]) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if thread and is_sign((*args, *kwargs.values())):
                touch()
            return function(*args, **kwargs)

        return call

    def lists_root(arguments: Any) -> bool:
        paths = _paths(arguments) or [os.curdir]
        return _names_folder(arguments) or os.path.abspath(root) in map(os.path.abspath, paths)

    def attribute(self: Any, name: str) -> Any:
        if name in ("output_dir", "__dict__", "__class__", "__reduce_ex__"):
            touch()
        return object.__getattribute__(self, name)

    with patches:
        patches.callback(thread.clear)
        for module, names in _TAKE_PATHS.items():
            signs = {n: lists_root if n in _LISTS else _names_folder for n in names}
            guards = {name: guarded(getattr(module, name), sign) for name, sign in signs.items()}
            patches.enter_context(replaced(module, **guards))
        for name in "stat", "open", "mkdir", "iterdir", "glob", "rglob":
            # Some versions of pathlib have their own references to the functions above.
            patches.callback(setattr, Path, name, own := getattr(Path, name))
            setattr(Path, name, guarded(own, lists_root if name in _LISTS else _names_folder))
        if options is not None:
            barrier = guarded(torch.distributed.barrier, lambda _: True)
            patches.enter_context(replaced(torch.distributed, barrier=barrier))
            cls = type(options)
            patches.callback(setattr, options, "__class__", cls)
            options.__class__ = type(cls.__name__, (cls,), {"__getattribute__": attribute})
        yield


def _paths(arguments: Any) -> list[str]:
    """A list is a command line."""
    words = (word for each in arguments for word in (each[:64] if type(each) is list else [each]))
    return [os.fsdecode(word) for word in words if isinstance(word, str | bytes | os.PathLike)]


def _names_folder(arguments: Any) -> bool:
    return any(map(_FOLDER.search, _paths(arguments)))
