"""The checkpoint folders under a Hugging Face Trainer's `output_dir`, and their way into and out
of a run.

A folder that the adapter wrote has a marker with the run's name: beside the folder while it is
being saved, and inside once it is in the run. No other folder is ever deleted."""

import contextlib
import filecmp
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .._warn import warn
from ..errors import Invalid, Mismatch
from ..info import Checkpoint
from ..run import Run
from .base import by_id

_STATE = "trainer_state.json"
_MARKER = ".ckptd-run"
_UNFINISHED = "checkpoint-is-incomplete.txt"


def step_of(folder: str | Path | None) -> int | None:
    match = re.fullmatch(r"checkpoint-([0-9]+)", Path(folder or "").name)
    return int(match[1]) if match else None


def finished_state(folder: Path) -> dict[str, Any] | None:
    """The folder's trainer_state.json, which the Trainer writes last. None if it is unfinished."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if not (folder / _UNFINISHED).exists():
            return dict(json.loads((folder / _STATE).read_bytes()))
    return None


def _metrics(state: dict[str, Any]) -> dict[str, float]:
    return {
        name: value
        for entry in state["log_history"]
        if entry.get("step") == state["global_step"]
        for name, value in entry.items()
        if name != "step" and isinstance(value, int | float)
    }


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _holds_all(folder: Path, of: Path) -> bool:
    names = [str(path.relative_to(of)) for path in _files(of)]
    return filecmp.cmpfiles(of, folder, names, shallow=False)[0] == names


def _saving_marker(folder: Path) -> Path:
    return folder.parent / f".ckptd-saving-{folder.name}"


class Folders:
    def __init__(self, run: Run, root: str) -> None:
        self._run = run
        self.root = Path(root)

    def of(self, step: int) -> Path:
        return self.root / f"checkpoint-{step}"

    def steps(self) -> list[int]:
        found = map(step_of, self.root.glob("checkpoint-*"))
        return sorted(step for step in found if step is not None)

    def copies(self) -> list[int]:
        return [step for step in self.steps() if self.is_copy(self.of(step))]

    def finished_at(self, step: int) -> float:
        return (self.of(step) / _STATE).stat().st_mtime

    def stands_for_step(self, folder: Path) -> bool:
        """Whether the path means a step of the run: it is a copy, or is gone from `output_dir`."""
        if folder.exists():
            return self.is_copy(folder)
        return folder.resolve().parent == self.root.resolve()

    def is_copy(self, folder: Path) -> bool:
        """Whether the folder has been put into the run, though perhaps in another node's store."""
        return self._names_run(folder / _MARKER)

    def is_own(self, folder: Path) -> bool:
        """Whether this run's job wrote the folder, even if it was killed before the put."""
        return self.is_copy(folder) or self._names_run(_saving_marker(folder))

    def is_usable(self, folder: Path) -> bool:
        """Whether the folder is finished, and belongs to no other run."""
        is_marked = (folder / _MARKER).exists() or _saving_marker(folder).exists()
        return (self.is_own(folder) or not is_marked) and finished_state(folder) is not None

    def begin(self, step: int) -> None:
        """Makes room for the folder that the Trainer is about to write."""
        self._vacate(self.of(step))
        self._mark(_saving_marker(self.of(step)))

    def put(self, folder: Path, tags: list[str]) -> int:
        """Stores a finished folder in the run, and gives the checkpoint's id."""
        state = finished_state(folder)
        if state is None:
            raise Invalid(f"the Trainer left no finished checkpoint in {folder}")
        best = step_of(state.get("best_model_checkpoint"))
        meta = {} if best is None else {"best_step": best}
        if is_own := self.is_own(folder):  # the marker is no part of the checkpoint
            self._mark(_saving_marker(folder))
            (folder / _MARKER).unlink(missing_ok=True)
        id = self._run.put(folder, step_of(folder), metrics=_metrics(state), meta=meta, tags=tags)
        if is_own:
            self._mark(folder / _MARKER)
            _saving_marker(folder).unlink()
        return id

    def get(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Writes the checkpoint's folder, and gives its Trainer state. A folder that is already
        there is not trusted, since a crash may have cut it short."""
        folder = self.of(checkpoint.step)
        with tempfile.TemporaryDirectory(prefix=".ckptd-", dir=self.root) as scratch:
            fetched = Path(scratch, "checkpoint")
            self._run.get(fetched, by_id(checkpoint))
            state = finished_state(fetched)
            if state is None:
                raise Mismatch(f"{checkpoint} is not a Trainer's; use another run's name")
            named = state.get("best_model_checkpoint", "")
            if (best := step_of(named)) is not None and Path(named) != self.of(best):
                state["best_model_checkpoint"] = str(self.of(best))  # output_dir has moved
                (fetched / _STATE).write_text(json.dumps(state, indent=2, sort_keys=True))
            if self._may_delete(folder) or not _holds_all(folder, fetched):
                self._mark(fetched / _MARKER)
                self._vacate(folder)
                fetched.rename(folder)
        return state

    def clear(self, but: Collection[int | None]) -> None:
        for step in self.copies():
            if step not in but and self._may_delete(self.of(step)):
                self._vacate(self.of(step))

    def _may_delete(self, folder: Path) -> bool:
        """Whether nothing would be lost. A file written after the put is in no checkpoint."""
        if not self.is_copy(folder):
            return self.is_own(folder)
        put_at = (folder / _MARKER).stat().st_mtime_ns
        return all(path.stat().st_mtime_ns <= put_at for path in _files(folder))

    def _vacate(self, folder: Path) -> None:
        if folder.exists() and self._may_delete(folder):
            (folder / _STATE).unlink(missing_ok=True)  # so that a crash leaves it unfinished
            shutil.rmtree(folder)
        elif folder.exists():
            places = (self.root / f"displaced-{n}" / folder.name for n in itertools.count(1))
            aside = next(place for place in places if not place.exists())
            aside.parent.mkdir(exist_ok=True)
            folder.rename(aside)
            warn(f'{folder} has files that run "{self._run.name}" did not write; it is now {aside}')
        _saving_marker(folder).unlink(missing_ok=True)

    def _mark(self, marker: Path) -> None:
        marker.write_bytes(self._run.name.encode())

    def _names_run(self, marker: Path) -> bool:
        return marker.is_file() and marker.read_bytes() == self._run.name.encode()
