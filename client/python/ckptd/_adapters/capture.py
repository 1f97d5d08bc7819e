"""Runs a framework's own saver, and keeps in memory what that would write with torch.save or
safetensors. So the framework still decides which files there are and what they hold."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors.torch
import torch

from .base import replaced
from .files import Files, fits_safetensors

# These leave a tensor alone once they have saved it, and do not read their files back.
_LIBRARIES = ("ckptd", "contextlib", "torch", "transformers", "accelerate", "peft", "trl")

# The modules that have imported safetensors' writer under a name of their own.
_ALIASES = ("transformers.modeling_utils", "peft.peft_model", "accelerate.utils.other")


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class Capture:
    """The files that are written below `folder`, which is an empty scratch folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, Files()
        self.sharded: set[str] = set()  # files and folders from which each rank reads just its part
        self._held: list[str] = []  # an empty file stands for each
        self._rereads: dict[str, Callable[[str], None]] = {}
        self._torch_save, self._save_file = torch.save, safetensors.torch.save_file

    def run(self, write: Callable[[], object]) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(torch, save=self._save_torch))
            stack.enter_context(replaced(safetensors.torch, save_file=self._save_safetensors))
            for module in map(sys.modules.get, _ALIASES):
                if getattr(module, "safe_save_file", None) is self._save_file:
                    stack.enter_context(replaced(module, safe_save_file=self._save_safetensors))
            write()
        self._sweep()

    def may_hold(self) -> bool:
        """Whether only libraries have called, since `run`. The user's own code may swap averaged
        weights in for the length of one call, or go on to work on the file."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not Capture.run.__code__:
            if not is_library(frame.f_globals.get("__name__")):
                return False
            frame = frame.f_back
        return frame is not None

    def name_of(self, path: Any) -> str | None:
        """The path within the folder, or None if it is elsewhere."""
        if isinstance(path, str | os.PathLike) and Path(path).is_relative_to(self.folder):
            return os.path.relpath(path, self.folder)
        return None

    def _save_torch(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        name = self.name_of(f)
        if name and not args and not kwargs and self.may_hold():
            self.files.add_torch(name, obj)
            return self._stand_in(name)
        self._torch_save(obj, f, *args, **kwargs)
        if name:
            self._rereads[name] = self._reread_torch

    def _save_safetensors(self, tensors: Any, filename: Any, metadata: Any = None) -> None:
        name = self.name_of(filename)
        if name and fits_safetensors(tensors) and self.may_hold():
            self.files.add_safetensors(name, tensors, metadata)
            return self._stand_in(name)
        self._save_file(tensors, filename, metadata)
        if name:
            self._rereads[name] = self._reread_safetensors

    def _stand_in(self, name: str) -> None:
        (self.folder / name).write_bytes(b"")
        self._held.append(name)

    def _sweep(self) -> None:
        """Adds the files that were really written, and forgets those that were removed again."""
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        sizes = {str(path.relative_to(self.folder)): path.stat().st_size for path in paths}
        for name in set(self._held) - sizes.keys():
            del self.files[name]
        for name, size in sorted(sizes.items()):
            if name in self.files and not size:
                continue
            try:  # as tensors they compress better, and are checked for NaN
                self._rereads[name](name)
            except Exception:
                self.files.add_file(name, self.folder / name)

    def _reread_torch(self, name: str) -> None:
        path = str(self.folder / name)
        self.files.add_torch(name, torch.load(path, "cpu", weights_only=True, mmap=True))

    def _reread_safetensors(self, name: str) -> None:
        with safetensors.safe_open(self.folder / name, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            self.files.add_safetensors(name, tensors, file.metadata())
