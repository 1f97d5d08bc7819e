"""Notices when a callback is about to look at a checkpoint's folder, so that the folder need be
written only then. Most callbacks never do, and nothing in them says which."""

import builtins
import contextlib
import functools
import io
import multiprocessing.process
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

_TAKE_PATHS: dict[Any, list[str]] = {
    builtins: ["open"],
    io: ["open"],
    os: ["open", "stat", "lstat", "mkdir", "listdir", "scandir", "system"],
    torch: ["save"],
    safetensors: ["safe_open"],
    safetensors.torch: ["safe_open", "serialize_file"],
    # Some versions of pathlib have their own references to the functions of `os`.
    Path: ["stat", "open", "mkdir", "iterdir", "glob", "rglob"],
    subprocess.Popen: ["__init__"],
}
# After each of these, code that is not watched may expect the folder.
_HAND_OVER = [
    (torch.distributed, "barrier"),
    (subprocess.Popen, "__init__"),
    (multiprocessing.process.BaseProcess, "start"),
    (threading.Thread, "start"),
    (ThreadPoolExecutor, "submit"),
    (ProcessPoolExecutor, "submit"),
]
_LISTS = "listdir", "scandir", "iterdir", "glob", "rglob"
_FOLDER = re.compile(r"checkpoint-[0-9]")


@contextlib.contextmanager
def watching(root: Path, touched: Callable[[], None], options: Any = None) -> Iterator[None]:
    """Calls `touched`, once, before this thread lists `root` or uses a path with "checkpoint-N".

    With the TrainingArguments `options`, it also does so when their output_dir is read, since the
    path may be handed to anything; and when other ranks, threads or processes are let go."""
    thread, patches = [threading.get_ident()], contextlib.ExitStack()

    def touch() -> None:
        if thread == [threading.get_ident()]:
            thread.clear()
            patches.close()
            touched()

    def guard(owner: Any, name: str, is_sign: Callable[[Any], bool]) -> None:
        function = getattr(owner, name)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if thread and is_sign((*args, *kwargs.values())):
                touch()
            return function(*args, **kwargs)

        patches.callback(setattr, owner, name, function)
        setattr(owner, name, call)

    def lists_root(arguments: Any) -> bool:
        paths = _paths(arguments) or [os.curdir]
        return _names_folder(arguments) or os.path.abspath(root) in map(os.path.abspath, paths)

    def attribute(self: Any, name: str) -> Any:
        if name in ("output_dir", "__dict__", "__class__", "__reduce_ex__"):
            touch()
        return object.__getattribute__(self, name)

    with patches:
        patches.callback(thread.clear)
        for owner, names in _TAKE_PATHS.items():
            for name in names:
                guard(owner, name, lists_root if name in _LISTS else _names_folder)
        if options is not None:
            for owner, name in _HAND_OVER:
                guard(owner, name, lambda _: True)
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
