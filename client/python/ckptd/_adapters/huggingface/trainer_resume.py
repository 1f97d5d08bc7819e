"""What the Trainer's `resume_from_checkpoint` means once it has a run. For the first rank."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ..._warn import warn
from ...errors import Damaged, Invalid, Mismatch, NotFound
from ...info import Checkpoint
from ..base import advising, on_line, read_healthy, to_resume
from ..fork import has_started, is_from_other_run, other_run
from .folder_run import FolderRun, sharded_in
from .trainer_folders import Folders, best_step, finished_state, forget_best, step_of

_WAY_OUT = 'To go back to the newest sound checkpoint, pass resume_from_checkpoint="healthy".'


class Start(NamedTuple):
    folder: str | None = None  # None: at step 0
    checkpoint: Checkpoint | None = None  # None: the folder is from outside the run
    best: int | None = None  # the step


def _has_optimizer(folder: Path) -> bool:
    """DeepSpeed keeps the optimizer's state in a subfolder that is named for the step."""
    return any(folder.glob("*optimizer*")) or any(folder.glob("global_step*"))


class Chooser:
    """Call `FolderRun.look` first."""

    def __init__(self, stored: FolderRun, folders: Folders, options: Any) -> None:
        self._stored, self._folders, self._options = stored, folders, options
        self._run = stored.run
        self.ids = {each.step: each.id for each in on_line(stored.listed())}
        self.written: dict[int, int] = {}  # by step, the id of each folder that it has written

    def start(self, asked: Any) -> Start:
        start = self._choose(asked)
        if start.folder is None:
            self._run._finder.start_fresh()
            self.ids.clear()
        if start.folder is None or _has_optimizer(Path(start.folder)):
            return start
        step = start.checkpoint.step if start.checkpoint else step_of(start.folder)
        name = start.checkpoint or start.folder
        fault = f"{name} has no optimizer or scheduler state, as with save_only_model=True"
        if asked in (None, True, "latest", "healthy"):
            raise Mismatch(
                f"{fault}. To go on from its weights with a fresh optimizer and schedule, pass "
                f'resume_from_checkpoint="{self._run.name}@{step}"'
            )
        warn(f"{fault}; both start afresh")
        return start

    def _choose(self, asked: Any) -> Start:
        listed = self._stored.listed()
        if asked in (None, True, False, "latest", "healthy"):
            return Start() if self._run._finder.restarts(None) else self._newest(listed, asked)
        name, prefix = os.fspath(asked), f"{self._run.name}@"
        if name in (f"{prefix}latest", f"{prefix}healthy") and listed:
            return self._newest(listed, name.removeprefix(prefix))
        if name == "best" or name.startswith(prefix):
            return self._restore(self._stored.describe(name.removeprefix(prefix)))
        if other := other_run(self._run, name):
            if has_started(self._run, *other, listed):
                return self._newest(listed, None)
            self.ids.clear()
            checkpoint = self._stored.of(other[0]).describe(other[1])
            return Start(str(self.get(checkpoint)), checkpoint)
        return self._folder(listed, Path(name))

    def _folder(self, listed: list[Checkpoint], folder: Path) -> Start:
        step, finished = step_of(folder), finished_state(folder) is not None
        is_all_there_is = finished and all(each.step != step for each in listed)
        if step is not None and self._folders.stands_for_step(folder) and not is_all_there_is:
            return self._restore(self._stored.describe(str(step)))
        if not finished:
            fault = "is not a finished checkpoint" if folder.exists() else "does not exist"
            raise NotFound(
                f'{folder} {fault}; pass "{self._run.name}@STEP" for a step of the run, '
                "or nothing for the newest"
            )
        self.ids.clear()
        return Start(str(folder))

    def _newest(self, listed: list[Checkpoint], asked: Any) -> Start:
        folders = self._folders
        later = self._later_folders(listed)
        own = [step for step in later if folders.is_own(folders.of(step))]
        if asked is False and (listed or own):
            raise Invalid(
                f"resume_from_checkpoint=False would start from step 0, but there is "
                f"{folders.of(own[-1]) if own else listed[-1]}; leave it out to resume, "
                "or begin again with Run(restart=True)"
            )
        if taken := later if asked else own:
            self._put(taken[-1], self.ids)
            listed = self._stored.listed(anew=True)
            self.ids = {each.step: each.id for each in on_line(listed)}
        if not listed:
            if later:
                warn(
                    f'run "{self._run.name}" starts at step 0. To go on from '
                    f"{folders.of(later[-1])} instead, pass resume_from_checkpoint=True"
                )
            return Start()
        if asked == "healthy":
            return self._with_best(*read_healthy(lambda: self._stored.listed(True), self.get))
        return self._restore(to_resume(listed, False, _WAY_OUT))

    def _later_folders(self, listed: list[Checkpoint]) -> list[int]:
        """The steps of the whole folders that go beyond the run's newest checkpoint. A folder that
        a rollback has left behind has a higher step too, but is in the run or older than that."""
        folders, later = self._folders, []
        for step in folders.steps():
            folder = folders.of(step)
            is_own = folders.is_own(folder)
            if not folders.is_usable(folder) or (listed or is_own) and self._may_lack_a_rank(step):
                continue
            if not listed:
                is_later = True
            elif folders.is_copy(folder):
                is_later = step > listed[-1].step and all(each.step != step for each in listed)
            else:
                is_later = step > listed[-1].step and folders.finished_at(step) > listed[-1].time
            later += [step] if is_later else []
        return later

    def _may_lack_a_rank(self, step: int) -> bool:
        """Whether some ranks' files are missing from the folder of `step`. It may look finished
        all the same, since the first rank writes its last file without waiting for the others."""
        folder = self._folders.of(step)
        written = len(list(folder.glob("rng_state_*.pth")))
        return 0 < written < self._stored.peers.count and not self._folders.is_copy(folder)

    def _put(self, step: int, in_run: Collection[int]) -> None:
        """Puts the folder of `step`. If the best step that it names is not among the steps
        `in_run`, as when the job is older than its run, that folder is put too."""
        folders = self._folders
        folders.put(folders.of(step), bool(self._options.save_total_limit))
        named = (finished_state(folders.of(step)) or {}).get("best_model_checkpoint")
        folders.put_best(named, {step, *in_run})

    def _restore(self, checkpoint: Checkpoint) -> Start:
        with advising(_WAY_OUT):
            return self._with_best(checkpoint, self.get(checkpoint))

    def get(self, checkpoint: Checkpoint) -> Path:
        """Writes the folder to load. That is a scratch one if the ranks read their own shards, or
        if the checkpoint is another run's."""
        folders, direct = self._folders, sharded_in(checkpoint, self._stored.engine)
        with self._stored.of(checkpoint.run).fetch(checkpoint.id, folders.root, direct) as fetched:
            if finished_state(fetched) is None:
                raise Mismatch(f"{checkpoint} is not a Trainer's; use another run's name")
            is_own = checkpoint.run == self._run.name
            is_best = is_own and best_step(checkpoint, fetched) == checkpoint.step
            if is_from_other_run(self._run.name, checkpoint) and not is_best:
                forget_best(fetched)
            if direct or not is_own:
                return folders.keep_as_scratch(fetched, checkpoint.step)
            self.written[checkpoint.step] = checkpoint.id
            return folders.install(fetched, checkpoint.step)

    def _with_best(self, checkpoint: Checkpoint, folder: Path) -> Start:
        """Makes sure of the best step that the checkpoint names, whose folder is needed later."""
        folders, best = self._folders, best_step(checkpoint, folder)
        if best is not None and best != checkpoint.step:
            try:
                found = self._stored.describe(str(best))
                if not sharded_in(found, self._stored.engine):
                    self.get(found)
                self.ids[best] = found.id
            except (NotFound, Damaged) as error:
                self.ids.pop(best, None)
                if self._options.load_best_model_at_end and not folders.is_usable(folders.of(best)):
                    raise NotFound(
                        f"load_best_model_at_end needs step {best}: {error}. Copy its folder to "
                        f"{folders.of(best)}, or turn that option off"
                    ) from None
        folders.clear(but=(checkpoint.step, best))
        self.ids[checkpoint.step] = checkpoint.id
        return Start(str(folder), checkpoint, best)
