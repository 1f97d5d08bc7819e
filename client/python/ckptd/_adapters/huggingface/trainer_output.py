"""Writes a run's checkpoints into the Trainer's `output_dir` when somebody needs them there."""

import concurrent.futures
import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...errors import NotFound
from ..base import replaced
from .folder_run import FolderRun
from .trainer_folders import Folders, stamps


class Output:
    """For the first rank. One thread does all the writing, so the folders change in order."""

    def __init__(self, stored: FolderRun, folders: Folders, written: dict[int, int]) -> None:
        self.spared: set[int] = set()  # the steps whose folders an upload is yet to read
        self.stamps: dict[str, tuple[int, int]] = {}  # of the last folder, as the run has it
        self._stored, self._folders = stored, folders
        self._written = written  # by step, the id of the checkpoint that its folder holds
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "ckptd-folders")
        self._latest: concurrent.futures.Future[None] | None = None

    def outlives_store(self) -> bool:
        """Whether output_dir may be all that is left of the job once its node is gone: there is no
        mirror, and the folder is on another filesystem than the store."""
        run = self._stored.run
        store = run._site._options["store"] or os.environ.get("CKPT_STORE") or os.sep
        known = next(path for path in _upwards(os.fsdecode(store)) if path.exists())
        return not run.mirror and known.stat().st_dev != self._folders.root.stat().st_dev

    def has(self, step: int, id: int) -> bool:
        return self._written.get(step) == id

    def folder(self, step: int) -> Path | None:
        return self._folders.of(step) if step in self._written else None

    def note(self, step: int, id: int) -> None:
        """The Trainer itself has written this folder."""
        self._written[step] = id

    def start(self, ids: dict[int, int], merge: int | None = None, skips: bool = False) -> None:
        """Writes the folders of these steps, the newest last, and then clears the run's others
        away. With `skips` it takes the place of a request that has not been begun."""
        if self._latest and (self._latest.done() or skips and self._latest.cancel()):
            self.wait()
        self._latest = self._thread.submit(self._write, ids, merge)

    def is_idle(self) -> bool:
        return not self._latest or self._latest.done()

    def wait(self) -> None:
        """Raises, once, why the last folders could not be written."""
        latest, self._latest = self._latest, None
        if latest and not latest.cancelled():
            latest.result()

    def close(self) -> None:
        """Waits only for a folder that is being written. It can be used again."""
        self._thread.shutdown(cancel_futures=True)
        self._thread, self._latest = concurrent.futures.ThreadPoolExecutor(1, "ckptd-folders"), None

    def _write(self, ids: dict[int, int], merge: int | None) -> None:
        folders, missing = self._folders, False
        for step, id in ids.items():
            if not self.has(step, id):
                missing = True
                # Retention may have been quicker, and a later request then follows.
                with contextlib.suppress(NotFound), self._stored.fetch(id, folders.root) as fetched:
                    own = stamps(fetched)
                    folders.install(fetched, step, merge=step == merge)
                    self._written[step], self.stamps, missing = id, own, False
        if not missing:
            self.clear(but=ids)

    def clear(self, but: Collection[int | None]) -> None:
        kept = {*but, *self.spared}
        self._folders.clear(but=kept)
        for step in self._written.keys() - kept:
            del self._written[step]


class Pushes:
    """Has the Trainer push a checkpoint to the Hub once its folder has been written."""

    def __init__(self, trainer: Any, output: Output) -> None:
        self._trainer, self._output = trainer, output
        self._waiting: dict[int, float] = {}  # the epoch of each step
        self._last: int | None = None

    def offer(self, step: int, always: bool = False) -> None:
        """As the Trainer does, passes over a checkpoint while the one before is on its way."""
        options = self._trainer.args
        is_due = always or options.hub_always_push or not (self._waiting or self._is_busy())
        if is_due and step != self._last and options.hub_strategy != "end":
            self._waiting[step], self._last = self._trainer.state.epoch, step
            self._output.spared.add(step)

    def send(self) -> None:
        """Call it at each step. It does not wait for a folder."""
        trainer, output = self._trainer, self._output
        if output.spared and not self._is_busy():
            output.spared = set(self._waiting)
        for step in list(self._waiting) if output.is_idle() else ():
            epoch, folder = self._waiting.pop(step), output.folder(step)
            if folder:
                with replaced(trainer.state, global_step=step, epoch=epoch):  # for the message
                    type(trainer)._push_from_checkpoint(trainer, str(folder))

    def finish(self, step: int) -> None:
        """Returns once the Hub has `step`, whose folder is written."""
        self.offer(step, always=True)
        with replaced(self._trainer.args, hub_always_push=True):
            self.send()
        self._trainer._finish_current_push()
        self._output.spared.clear()

    def _is_busy(self) -> bool:
        push = getattr(self._trainer, "push_in_progress", None)
        return push is not None and not push.is_done()


def _upwards(path: str) -> list[Path]:
    absolute = Path(path).absolute()
    return [absolute, *absolute.parents]
