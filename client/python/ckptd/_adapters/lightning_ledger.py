"""Lightning knows a checkpoint by its file's path. This finds the one in a run that a path, "last"
or "best" stands for."""

import dataclasses
import json
import urllib.parse
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import NotFound
from ..info import Checkpoint
from ..run import Run
from .base import advising, on_line, read_healthy, to_resume
from .fork import is_from_other_run
from .listing import Listing
from .parts import find

T = TypeVar("T")

META = "lightning"  # the key of the ledger in a checkpoint's metadata, and the tag
_WAY_OUT = 'To go back to the newest sound checkpoint, pass ckpt_path="healthy".'


@dataclasses.dataclass
class Ledger:
    """Says which checkpoint each of Lightning's file paths stands for. Every checkpoint carries the
    ledger as metadata, so a job that resumes knows what to keep. There the id 0 stands for that
    checkpoint itself, whose id is not known before it is saved."""

    # By the state key of a ModelCheckpoint: the id of each path that it keeps, and its best path.
    held: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    best: dict[str, str] = dataclasses.field(default_factory=dict)
    dropped: list[int] = dataclasses.field(default_factory=list)  # ids that are to be removed
    path: str = ""  # the file that Lightning would have written for this checkpoint
    weights_only: bool = False
    objects: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # in hparams

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Ledger":
        given = json.loads(checkpoint.meta.get(META, "{}"))
        given = as_renamed(given, checkpoint)
        ledger = cls(**{name: given[name] for name in cls.__dataclass_fields__ if name in given})
        ledger.set_own_id(checkpoint.id)
        if is_from_other_run(checkpoint.run, checkpoint):  # a copy, whose ids mean nothing here
            ledger.held, ledger.best, ledger.dropped = {}, {}, []
        return ledger

    def set_own_id(self, own: int) -> None:
        for paths in self.held.values():
            paths.update({path: id or own for path, id in paths.items()})

    def ids(self) -> dict[str, int]:
        return {path: id for paths in self.held.values() for path, id in paths.items()}

    def kept(self) -> set[int]:
        """The ids that any callback keeps. Two callbacks may use one path for different ids."""
        return {id for paths in self.held.values() for id in paths.values()}

    def the_best(self) -> tuple[str, int | None]:
        """The path and id of the first callback's best. A file from before the run has no id."""
        key = next((key for key, path in self.best.items() if path), "")
        path = self.best.get(key, "")
        return path, self.held.get(key, {}).get(path, self.ids().get(path))

    def note_save(self, callback: Any, path: str, on_exception: bool) -> list[int]:
        """Records that `callback` saves to `path`, and gives the ids that it no longer wants.
        Lightning neither tracks nor removes a checkpoint that is saved on an exception."""
        keeps_all = callback.save_top_k == -1
        new = {} if on_exception else {path: 0}
        top = () if keeps_all else callback.best_k_models
        wanted = {callback.best_model_path, *top} - new.keys()
        before = self.held.get(callback.state_key, {})
        self.held[callback.state_key] = {p: before[p] for p in before if p in wanted} | new
        self.best[callback.state_key] = callback.best_model_path
        self.path, self.weights_only = path, callback.save_weights_only
        done = before.keys() - wanted
        return [before[p] for p in done if not keeps_all or p == callback.last_model_path]


def folder(run: Run) -> str:
    """Stands in for `dirpath`. Lightning forgets its top k if that changes between processes."""
    return _folder_of(run.name)


def _folder_of(name: str) -> str:
    return f"ckptd:{urllib.parse.quote(name, safe='')}"


def as_renamed(value: Any, checkpoint: Checkpoint) -> Any:
    """A ledger or a callback's state, with its paths moved to the folder of the run's present
    name. Without that, the top k from before a `ckpt mv` would be forgotten, and then removed."""
    old = json.loads(checkpoint.meta.get(META, "{}")).get("path", "").partition("/")[0]
    new = _folder_of(checkpoint.run)

    def moved(item: Any) -> Any:
        if type(item) is dict:
            return {moved(key): moved(each) for key, each in item.items()}
        is_path = isinstance(item, str) and item.partition("/")[0] == old
        return new + item.removeprefix(old) if is_path else item

    is_renamed = old.startswith("ckptd:") and old != new
    return (
        moved(value) if is_renamed and not is_from_other_run(checkpoint.run, checkpoint) else value
    )


def load(
    run: Run, listed: list[Checkpoint], which: str, read: Callable[[Checkpoint], T]
) -> tuple[Checkpoint, T]:
    """Reads the checkpoint that a `ckpt_path` means. Collective if the run has a group."""
    if not listed:
        raise NotFound(f'run "{run.name}" has no checkpoint, so none is "{which}"')
    if which == "healthy":
        return read_healthy(lambda: _resumable(Listing(run).together()), read)
    checkpoint = _choose(run, listed, which)
    with advising(_WAY_OUT):
        return checkpoint, read(checkpoint)


def _resumable(listed: list[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that have optimizer state, or all if none has."""
    return [each for each in on_line(listed) if not Ledger.of(each).weights_only] or listed


def _choose(run: Run, listed: list[Checkpoint], which: str) -> Checkpoint:
    if which in ("last", "latest", f"{folder(run)}/last.ckpt"):
        return to_resume(_resumable(listed), False, _WAY_OUT)
    ledger = Ledger.of(listed[-1])
    path, id = ledger.the_best()
    if which == "best" and path:
        if id is None and not path.startswith(f"{folder(run)}/"):
            raise NotFound(f'the best is older than run "{run.name}"; load the file {path}')
        which = path if id is None else f"id:{id}"
    if which in ledger.ids():
        return find(run, f"id:{ledger.ids()[which]}")
    named = [each for each in listed if Ledger.of(each).path == which]
    return (on_line(named) or named)[-1] if named else find(run, which)
