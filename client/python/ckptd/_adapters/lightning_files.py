"""Finds the checkpoint files that Lightning wrote before a job had a run."""

import contextlib
import glob
import os
import re
import zipfile
from collections.abc import Iterable
from typing import Any


def file_patterns(callback: Any) -> list[str]:
    """Glob patterns for the files that a ModelCheckpoint has written. A logger gives each process a
    new version_N, and a `filename` with slashes makes subfolders, which last.ckpt stays out of."""
    folder = glob.escape(str(callback.dirpath).removeprefix("file://"))
    folder = re.sub(r"(?<![^/])version_[0-9]+(?=/checkpoints$)", "version_[0-9]*", folder)
    depths = range((callback.filename or "").count("/") + 1)
    return [f"{folder}/{'*/' * depth}*{callback.FILE_EXTENSION}" for depth in depths]


def newest_file(patterns: Iterable[str]) -> str | None:
    """The newest matching file that has optimizer state, or else the newest of all."""
    found = {path for pattern in patterns for path in glob.glob(pattern) if _state_file(path)}
    files = sorted(found, key=os.path.getmtime, reverse=True)
    return next((path for path in files if not _is_weights_only(path)), files[0] if files else None)


def _state_file(path: str) -> str | None:
    """The file that has the Trainer's state. A sharded strategy writes a folder, which lacks that
    file if the job was killed meanwhile."""
    inside = (f"{glob.escape(path)}/{name}" for name in ("meta.pt", "*/*_model_states.pt"))
    found = [path, *(each for pattern in inside for each in glob.glob(pattern))]
    return next(filter(os.path.isfile, found), None)


def _is_weights_only(path: str) -> bool:
    """Unpickles nothing. What is wrong with an unreadable file is left for Lightning to say."""
    file = _state_file(path) or path
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return not any(b"lr_schedulers" in archive.read(name) for name in pickles)
    return False
