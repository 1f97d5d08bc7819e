"""Saves a Trainer's checkpoints from memory, and writes a folder only for whoever needs one."""

import functools
import json
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ...errors import Invalid
from ...info import Checkpoint
from ..base import on_line, replaced
from ..keeper import Rule
from . import sharded
from .folder_run import FolderRun
from .trainer_files import Shortcuts, is_overridden
from .trainer_folders import STATE, Folders, details, stamps, step_of
from .trainer_output import Output, Pushes
from .trainer_resume import Start
from .watch import watching

_SAVERS = "save_model", "_save", "_save_optimizer_and_scheduler"
_LIBRARIES = "transformers", "trl"


class Saver:
    """Serves one call of `train`. Every rank goes through the same calls."""

    def __init__(
        self, trainer: Any, stored: FolderRun, start: Start, ids: dict[int, int], written: Any
    ) -> None:
        """`ids` and `written` are the Chooser's."""
        self.ids = ids  # by step, of the run's line
        self.folders = Folders(stored.run, trainer.args.output_dir)
        self.output = Output(stored, self.folders, written)
        self.pushes = Pushes(trainer, self.output)
        self._trainer, self._stored, self._peers = trainer, stored, stored.peers
        self._shortcuts = Shortcuts(trainer, stored)
        self._newest = start.checkpoint.step if start.checkpoint else None
        self._unstored: int | None = None  # the step whose folder is written, and not yet put
        self._awaits_callbacks = False
        self._is_heard = False  # at the latest save, some rank had a callback with `on_save`
        self._must_agree = False  # the ranks are yet to tell each other whether this step is saved
        # A subclass's `_save_checkpoint` is given no path, and so expects the folder in output_dir.
        self._writes_folders = is_overridden(trainer, "_save_checkpoint", by_others_than=_LIBRARIES)
        self._found = self.folders.steps()  # the folders that were there before training
        self._sent: set[int] = set()  # the steps whose folders this rank has sent to the first

    @property
    def _limit(self) -> int:
        return max(0, self._trainer.args.save_total_limit or 0)

    @property
    def _wanted(self) -> dict[int, int]:
        """The ids of the best and then of the newest step, whose folders belong in output_dir."""
        steps = step_of(self._trainer.state.best_model_checkpoint), self._newest
        return {step: self.ids[step] for step in steps if step is not None and step in self.ids}

    @functools.cached_property
    def _may_disagree(self) -> bool:
        """Whether a callback of the user's may ask for a save on only some ranks, by their clocks
        for instance. The Trainer's own saver allows that unless the state is sharded."""
        modules = (type(each).__module__ for each in self._trainer.callback_handler.callbacks)
        has_own = any(each.partition(".")[0] not in _LIBRARIES for each in modules)
        return not self._stored.group and self._peers.any(has_own)

    def _agree(self, saves: bool) -> bool:
        """Whether any rank saves this step. A rank that saves asks from within `save`, and the
        others meet it in `end_step`."""
        must, self._must_agree = self._must_agree, False
        return must and self._peers.any(saves)

    def end_step(self, own: Callable[[], object]) -> None:
        """`own` may save, and then calls the callbacks' `on_save`, which may add files. So a real
        folder is put only when it returns."""
        with replaced(self, _awaits_callbacks=True, _must_agree=self._may_disagree):
            own()
            if self._agree(saves=False):
                self._trainer.control.should_save = True
                own()
        self._put_written()
        self.pushes.send()

    def save(self, own: Callable[[], object]) -> None:
        """`own` is the Trainer's saver."""
        trainer, folders, state = self._trainer, self.folders, self._trainer.state
        step, stored = state.global_step, self._stored
        self._agree(saves=True)
        # The Trainer names as its best only a step whose folder it finds.
        best = getattr(state, "best_global_step", None)
        if best == step or best in self.ids:
            state.best_model_checkpoint = str(folders.of(best or 0))
        if self._writes_folders:
            self._peers.from_first(lambda: self._begin_folder(step))
            own()
            self._unstored = step
            return None if self._awaits_callbacks else self._put_written()

        def write(folder: Path) -> None:
            assert stored.capture
            with (
                replaced(trainer, _get_output_dir=lambda trial: str(folder.parent)),
                self._shortcuts.taken(stored.capture),
                sharded.deepspeed_seams(stored, trainer.model_wrapped),
            ):
                own()
            _unscratch(state, folder, folders.root)

        # What a subclass of the user's saves is really written, and needs a disk with room for it.
        spills = is_overridden(trainer, *_SAVERS, by_others_than=_LIBRARIES)
        room = folders.root if spills else None
        with stored.captured(folders.of(step).name, write, room) as held:
            if STATE not in held.files and self._peers.is_first:
                raise Invalid(f"the Trainer left no finished checkpoint of step {step}")
            id = stored.save(step, held, self._rule(step), **details(vars(state), self._limit > 0))
        self._note_saved(step, id)
        self._is_heard = self._awaits_callbacks and self._peers.any(self._listens("on_save"))
        if not self._is_heard:
            self._follow()

    def _begin_folder(self, step: int) -> None:
        self.output.wait()
        self.folders.begin(step)

    def _rule(self, step: int) -> Rule:
        """save_total_limit, for the Keeper."""
        best, limit = step_of(self._trainer.state.best_model_checkpoint), self._limit

        def rule(listed: list[Checkpoint]) -> tuple[Collection[int], Collection[int]]:
            line = on_line(listed)
            ids = {each.step: each.id for each in line}  # the latest save of each step
            again = {each.id for each in line if each.step == step} - {ids.get(step)}
            if not limit:
                return [id for each, id in ids.items() if each == best], again
            fixed = {step, best} - {None}
            others = [each for each in reversed(ids) if each not in fixed]
            kept = fixed.union(others[: max(0, limit - len(fixed))])
            keep = {id for each, id in ids.items() if each in kept}
            return keep, {each.id for each in line} - keep

        return rule

    def _note_saved(self, step: int, id: int) -> None:
        self.ids[step], self._newest = id, step
        named = self._trainer.state.best_model_checkpoint
        if named and (best := step_of(named)) is not None and best not in self.ids:
            # The job is older than its run, and its best is in a folder of the Trainer's own.
            put = self._peers.from_first(lambda: self.folders.put_best(named, self.ids))
            self.ids |= {best: put} if put else {}

    def _put(self, step: int) -> None:
        put = functools.partial(self.folders.put, self.folders.of(step), self._limit > 0)
        self._note_saved(step, id := self._stored.put(put, self._rule(step)))
        self.output.note(step, id)

    def _put_written(self) -> None:
        step, self._unstored = self._unstored, None
        if step is not None:
            self._collect(step)
            self._put(step)
            self._follow()

    def _collect(self, step: int) -> bool:
        """Completes the first rank's folder with the files that ranks have written into another
        output_dir. Gives whether there are such ranks. They too keep only the newest and best."""
        folders, peers = self.folders, self._peers
        apart = sorted(set(peers.sharers(folders.root)) - {0})
        peers.collect(folders.of(step), apart)
        if peers.rank in apart:
            for each in self._sent - {step, *self._wanted, *self._found}:
                shutil.rmtree(folders.of(each), ignore_errors=True)
            self._sent = self._sent & self._wanted.keys() | {step}
        return bool(apart)

    def _follow(self) -> None:
        """After a save, brings output_dir up to date in the background, if anything needs that."""
        if not self._peers.is_first or self._newest is None:
            return
        output, wanted, step = self.output, self._wanted, self._newest
        if output.has(step, wanted[step]) or step in output.spared or output.outlives_store():
            output.start(wanted, skips=not output.spared)
        elif any(each > step for each in self.folders.copies()):  # of a line that was abandoned
            output.wait()
            output.clear(but=wanted)

    def write_folders(self, merge: int | None = None) -> None:
        """Returns, on the first rank, once the newest and the best folder are in output_dir."""
        if self._peers.is_first and self._newest is not None:
            self.output.start(self._wanted, merge)
            self.output.wait()

    def _listens(self, event: str) -> bool:
        """Whether a callback that is not one of the Trainer's basic ones has this event."""
        basic = TrainerCallback.__module__, "ckptd.transformers", "functools"
        handlers = (getattr(each, event) for each in self._trainer.callback_handler.callbacks)
        return any(getattr(each, "__module__", "functools") not in basic for each in handlers)

    def call_event(self, event: str, call: Callable[[], Any]) -> Any:
        """Makes sure that the callbacks find the folders, if they look."""
        if self._newest is None or self._unstored is not None:
            return call()
        if event == "on_save" and self._is_heard:
            self._is_heard = False
            return self._on_save(call, self._newest)
        if not self._listens(event):
            return call()
        with watching(self.folders.root, self.write_folders):
            return call()

    def _on_save(self, call: Callable[[], Any], step: int) -> Any:
        """Writes the folder if a callback looks for it, and saves it again if one changes it."""
        folders, peers, touched = self.folders, self._peers, list[None]()

        def touch() -> None:
            touched.append(None)
            folders.of(step).mkdir(parents=True, exist_ok=True)
            self.write_folders(merge=step)

        peers.from_first(lambda: folders.begin(step))
        with watching(folders.root, touch, self._trainer.args):
            control = call()
        if peers.any(bool(touched)):
            self.write_folders(merge=step)
            apart = self._collect(step)
            if peers.from_first(lambda: stamps(folders.of(step)) != self.output.stamps):
                self._put(step)
            # To write a folder and put it is quicker than to save, and then write the folder.
            self._writes_folders = not apart and not self._stored.group
        elif peers.is_first:
            folders.end(step)
        self._follow()
        return control

    def finish(self, has_trained: bool) -> None:
        """On the first rank. The Hub gets the last checkpoint even if it was passed over."""
        self.write_folders()
        if self._trainer.args.push_to_hub and self._newest is not None and has_trained:
            self.pushes.finish(self._newest)
            self.write_folders()


def _unscratch(state: Any, folder: Path, root: Path) -> None:
    """If this step is the best, the Trainer has noted the scratch folder as where that is."""
    if state.best_model_checkpoint == str(folder):
        state.best_model_checkpoint = os.path.join(root, folder.name)
        if (path := folder / STATE).exists():
            old, new = (json.dumps(str(each)) for each in (folder, state.best_model_checkpoint))
            path.write_text(path.read_text().replace(old, new))
