"""A run's lineage as libckpt keeps it: which program this is, and what it has restored and saved.
From that the daemon knows what each save continues."""

import ctypes
import json
import os
import sys
import sysconfig
import weakref
from typing import Any

from ..info import Checkpoint
from .client import Client
from .library import (
    FOUND_ELSEWHERE,
    FOUND_NOTHING,
    LOADED,
    RESUMED,
    LineageOptions,
    SaveOptions,
    c_path,
    check,
    library,
)


class Lineage:
    def __init__(self, run: bytes, restart: bool, adopt: bool, by_folder: bool = False) -> None:
        """With `by_folder`, the run's name stands for a path below the working folder."""
        self.restart, self.adopt = restart, adopt
        self.has_saved = self._has_restored = False
        self._run, self._by_folder = run, by_folder
        self._handle = ctypes.c_void_p()
        options = LineageOptions(**_entry_point(), by_folder=by_folder)
        check(library().lineage_new(run, ctypes.byref(options), ctypes.byref(self._handle)))
        weakref.finalize(self, library().lineage_free, self._handle).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._run, self.restarting, self.adopt, self._by_folder
        return Lineage, arguments, self._has_restored

    def __setstate__(self, has_restored: bool) -> None:
        """A copy may be one of many that each make one save. If each continued the checkpoint that
        was restored, it would abandon the saves of the others, so its step alone decides."""
        if has_restored:
            self.resumed(None)

    @property
    def restarting(self) -> bool:
        """Whether the new line that restart=True asks for has yet to be begun."""
        return self.restart and not self.has_saved

    def apply(self, options: SaveOptions) -> SaveOptions:
        options.lineage, options.restart, options.adopt = self._handle, self.restart, self.adopt
        return options

    def resumed(self, checkpoint: Checkpoint | None) -> None:
        """None stands for a state that came from outside the run, such as a framework's file.
        Another run's checkpoint counts as that too, and is recorded as the source of a fork."""
        if checkpoint and checkpoint.run.encode() != self._run:
            source = {name: getattr(checkpoint, name) for name in ("run", "step", "id", "uuid")}
            self._note(RESUMED, json.dumps({"lineage": {"forked_from": source}}))
        else:
            self._note(RESUMED, checkpoint.json if checkpoint else None)

    def loaded(self, checkpoint: Checkpoint) -> None:
        self._note(LOADED, checkpoint.json)

    def found_nothing(self) -> None:
        self._note(FOUND_NOTHING, None)

    def found_elsewhere(self, newest: Checkpoint) -> None:
        """`newest` is the newest checkpoint in all the ranks' stores."""
        self._note(FOUND_ELSEWHERE, newest.json)

    def check(self, client: Client) -> None:
        """Raises Conflict now if the next save would."""
        client.call(library().lineage_check, self._handle)

    def _note(self, event: int, text: str | None) -> None:
        self._has_restored |= event in (RESUMED, LOADED)
        check(library().lineage_note(self._handle, event, text and text.encode()))


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")


def _entry_point() -> dict[str, bytes]:
    """A notebook has no script. Nor does a launcher that was installed, such as pytest, tell one
    project from another."""
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    if not isinstance(path, str):
        return {}
    folders = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts"))
    is_installed = "site-packages" in path or path.startswith(tuple(f"{f}/" for f in folders))
    return {"program" if is_installed else "script": c_path(path)}
