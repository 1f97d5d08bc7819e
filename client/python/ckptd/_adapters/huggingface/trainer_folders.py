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
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ..._warn import warn
from ...errors import Invalid
from ...info import Checkpoint
from ...run import Run

TAG = "transformers"
STATE = "trainer_state.json"
_MARKER = ".ckptd-run"
_SCRATCH = "_ckptd-resume"  # the Trainer does not upload a name that starts with an underscore
_UNFINISHED = "checkpoint-is-incomplete.txt"


def step_of(folder: str | Path | None) -> int | None:
    match = re.fullmatch(r"checkpoint-([0-9]+)", Path(folder or "").name)
    return int(match[1]) if match else None


def finished_state(folder: Path) -> dict[str, Any] | None:
    """The folder's trainer_state.json, which the Trainer writes last. None if it is unfinished."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if not (folder / _UNFINISHED).exists():
            return dict(json.loads((folder / STATE).read_bytes()))
    return None


def forget_best(folder: Path) -> None:
    """For the start of a fork, whose run lacks the best step of its source."""
    state = finished_state(folder) or {}
    best = state.keys() & {"best_global_step", "best_metric", "best_model_checkpoint"}
    (folder / STATE).write_text(json.dumps(state | dict.fromkeys(best), indent=2, sort_keys=True))


def best_step(checkpoint: Checkpoint, folder: Path) -> int | None:
    named = step_of((finished_state(folder) or {}).get("best_model_checkpoint"))
    return int(checkpoint.meta["best_step"]) if "best_step" in checkpoint.meta else named


def details(state: dict[str, Any], is_kept: bool) -> dict[str, Any]:
    """The metrics, metadata and tags of the checkpoint with this Trainer state."""
    step, best = state["global_step"], step_of(state.get("best_model_checkpoint"))
    entries = (entry for entry in state["log_history"] if entry.get("step") == step)
    metrics = {
        name: value
        for entry in entries
        for name, value in entry.items()
        if name != "step" and isinstance(value, int | float)
    }
    meta = {} if best is None else {"best_step": best}
    return {"metrics": metrics, "meta": meta, "tags": [TAG] if is_kept or best == step else []}


def stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """Differs once a file has been added, changed or removed."""
    found = {str(path.relative_to(folder)): path.stat() for path in _files(folder)}
    return {name: (s.st_size, s.st_mtime_ns) for name, s in found.items() if name != _MARKER}


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _holds_all(folder: Path, of: Path) -> bool:
    names = [str(path.relative_to(of)) for path in _files(of)]
    return filecmp.cmpfiles(of, folder, names, shallow=False)[0] == names


def _saving_marker(folder: Path) -> Path:
    return folder.parent / f"_ckptd-saving-{folder.name}"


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
        return (self.of(step) / STATE).stat().st_mtime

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
        """Makes room for a folder that the Trainer or its callbacks are about to write."""
        self.root.mkdir(parents=True, exist_ok=True)
        self._vacate(self.of(step))
        self._mark(_saving_marker(self.of(step)))

    def end(self, step: int) -> None:
        """After `begin`, if nothing came to be written."""
        _saving_marker(self.of(step)).unlink(missing_ok=True)

    def put(self, folder: Path, is_kept: bool) -> int:
        """Stores a finished folder in the run, and gives the checkpoint's id."""
        state = finished_state(folder)
        if state is None:
            raise Invalid(f"the Trainer left no finished checkpoint in {folder}")
        if is_own := self.is_own(folder):  # the marker is no part of the checkpoint
            self._mark(_saving_marker(folder))
            (folder / _MARKER).unlink(missing_ok=True)
        id = self._run.put(folder, step_of(folder), **details(state, is_kept))
        if is_own:
            self._mark(folder / _MARKER)
            _saving_marker(folder).unlink()
        return id

    def put_best(self, named: str | None, in_run: Collection[int]) -> int | None:
        """Puts the best folder unless its step is `in_run`, and gives its id if it does."""
        if named is None or (best := step_of(named)) is None or best in in_run:
            return None
        found = [place for place in (self.of(best), Path(named)) if self.is_usable(place)]
        return self.put(found[0], True) if found else None

    def install(self, fetched: Path, step: int, merge: bool = False) -> Path:
        """Makes `fetched` the folder of `step`. One that is already there is not trusted, since a
        crash may have cut it short. With `merge` it has only what callbacks added since `begin`."""
        folder = self.of(step)
        if merge and folder.exists():
            for path in sorted(_files(fetched), key=lambda path: path.name == STATE):
                (target := folder / path.relative_to(fetched)).parent.mkdir(0o777, True, True)
                if not target.exists():
                    path.rename(target)
            self._mark(folder / _MARKER)
            self.end(step)
            return folder
        self._name_best(fetched, lambda best: str(self.of(best)))  # output_dir may have moved
        if self._may_delete(folder) or not _holds_all(folder, fetched):
            self._mark(fetched / _MARKER)
            self._vacate(folder)
            fetched.rename(folder)
        return folder

    def keep_as_scratch(self, fetched: Path, step: int) -> Path:
        """For a folder without its sharded files, which nothing must take for a checkpoint."""
        self._name_best(fetched, lambda best: None)  # or the Trainer would warn that it is gone
        shutil.rmtree(folder := self.root / _SCRATCH / self.of(step).name, ignore_errors=True)
        folder.parent.mkdir(exist_ok=True)
        return fetched.rename(folder)

    def remove_scratch(self) -> None:
        shutil.rmtree(self.root / _SCRATCH, ignore_errors=True)

    @staticmethod
    def _name_best(folder: Path, name_for: Callable[[int], str | None]) -> None:
        state = finished_state(folder) or {}
        named = state.get("best_model_checkpoint")
        if (best := step_of(named)) is not None and named != name_for(best):
            state["best_model_checkpoint"] = name_for(best)
            (folder / STATE).write_text(json.dumps(state, indent=2, sort_keys=True))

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
            (folder / STATE).unlink(missing_ok=True)  # so that a crash leaves it unfinished
            shutil.rmtree(folder)
        elif folder.exists():
            places = (self.root / f"_displaced-{n}" / folder.name for n in itertools.count(1))
            aside = next(place for place in places if not place.exists())
            aside.parent.mkdir(exist_ok=True)
            folder.rename(aside)
            warn(f'{folder} has files that run "{self._run.name}" did not write; it is now {aside}')
        _saving_marker(folder).unlink(missing_ok=True)

    def _mark(self, marker: Path) -> None:
        marker.write_bytes(self._run.name.encode())

    def _names_run(self, marker: Path) -> bool:
        return marker.is_file() and marker.read_bytes() == self._run.name.encode()
