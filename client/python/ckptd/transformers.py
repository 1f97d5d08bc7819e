"""Puts each checkpoint of a Hugging Face Trainer into a run, and resumes from there.

The Trainer has no storage hook, so it writes its folder as usual, and the first rank then stores
that folder with `Run.put`.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer

from ._adapters.base import (
    advising,
    as_run,
    check_project,
    describe,
    on_line,
    read_healthy,
    resuming,
    to_resume,
)
from ._adapters.keeper import Keeper
from ._adapters.peers import Peers
from ._adapters.trainer_folders import Folders, finished_state, step_of
from ._warn import warn
from .errors import Damaged, Invalid, Mismatch, NotFound, Unsupported
from .info import Checkpoint
from .run import Run

__all__ = ["attach"]

_TAG = "transformers"
_WAY_OUT = 'To go back to the newest sound checkpoint, pass resume_from_checkpoint="healthy".'


def attach(trainer: Trainer, run: str | Run) -> Run:
    """Makes `trainer` save to `run`, and `train` resume from it. Gives the Run."""
    if not isinstance(trainer, Trainer):
        raise Invalid(f"expected a transformers.Trainer, not {type(trainer).__qualname__}")
    if "_save_checkpoint" in vars(trainer):
        raise Invalid("this Trainer is already attached to a run")
    if trainer.args.save_on_each_node:
        raise _refusal("save_on_each_node", "a checkpoint is put from one folder")
    if trainer.args.push_to_hub and trainer.args.hub_strategy == "all_checkpoints":
        raise _refusal('hub_strategy="all_checkpoints"', "the local folders do not stay")
    return _Attachment(trainer, as_run(run)).run


def _refusal(what: str, reason: str) -> Unsupported:
    return Unsupported(f"ckptd.transformers cannot serve {what}: {reason}")


def _has_optimizer(folder: Path) -> bool:
    """DeepSpeed keeps the optimizer's state in a subfolder that is named for the step."""
    return any(folder.glob("*optimizer*")) or any(folder.glob("global_step*"))


class _Attachment:
    """Wraps the methods by which one Trainer saves and resumes. `_own` has the originals."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self.run = run
        self._trainer = trainer
        self._keeper = Keeper(run, _TAG)
        self._peers = Peers()
        if self._peers.count != trainer.args.world_size:
            raise _refusal(str(trainer.args.parallel_mode), "its ranks are not torch.distributed's")
        self._source: Checkpoint | str | None = None  # what `train` resumes from, on the first rank
        self._awaits_callbacks = False
        self._unstored: int | None = None  # the step whose folder is written, and not yet put
        self._own: dict[str, Any] = {}
        for name, replacement in {
            "train": self._train,
            "_load_optimizer_and_scheduler": self._load_optimizer_and_scheduler,
            "_run_epoch": self._run_epoch,
            "_maybe_log_save_evaluate": self._maybe_log_save_evaluate,
            "_save_checkpoint": self._save_checkpoint,
            "_finalize_training": self._finalize_training,
        }.items():
            self._own[name] = getattr(trainer, name)
            setattr(trainer, name, replacement)
        for callback in trainer.callback_handler.callbacks:
            if manager := getattr(callback, "jit_manager", None):
                # Left alone, each rank would save when it pleased, even in the middle of a step.
                callback.on_step_begin = callback.on_pre_optimizer_step = _do_nothing
                callback.on_epoch_end = _do_nothing
                callback.on_step_end = functools.partial(self._save_if_signalled, manager)

    @property
    def _folders(self) -> Folders:
        return Folders(self.run, self._trainer.args.output_dir)

    @property
    def _limit(self) -> int:
        return self._trainer.args.save_total_limit or 0

    def _train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:
            raise _refusal("hyperparameter_search", "its trials would share one run")
        self._unstored = None
        self._check_folder_is_shared()
        folder = self._peers.from_first(functools.partial(self._prepare, resume_from_checkpoint))
        try:
            return self._own["train"](folder, trial, *args, **kwargs)
        finally:
            self._keeper.wait()

    def _check_folder_is_shared(self) -> None:
        root = self._folders.root
        root.mkdir(parents=True, exist_ok=True)
        if self._peers.count > 1:
            probe = self._peers.from_first(lambda: tempfile.mkdtemp(prefix=".ckptd-", dir=root))
            apart = self._peers.any(not (root / Path(probe).name).is_dir())
            self._peers.from_first(lambda: os.rmdir(probe))
            if apart:
                raise _refusal("an output_dir on each node", f"every rank must see one {root}")

    def _prepare(self, asked: Any) -> str | None:
        """The folder to resume from, or None for a fresh start."""
        self._source = None
        folder = self._choose(asked)
        if folder is None:
            self.run._finder.start_fresh()
        if folder is None or _has_optimizer(Path(folder)):
            return folder
        fault = f"{folder} has no optimizer or scheduler state, as with save_only_model=True"
        if asked in (None, True, "latest", "healthy"):
            raise Mismatch(
                f"{fault}. To go on from its weights with a fresh optimizer and schedule, pass "
                f'resume_from_checkpoint="{self.run.name}@{step_of(folder)}"'
            )
        warn(f"{fault}; both start afresh")
        return folder

    def _choose(self, asked: Any) -> str | None:
        listed = self._keeper.listing.refresh(to_train=True)
        if listed:
            check_project(self.run, listed[-1])
        if asked in (None, True, False, "latest", "healthy"):
            return None if self.run._finder.restarts(None) else self._prepare_newest(listed, asked)
        name, prefix = os.fspath(asked), f"{self.run.name}@"
        if name in (f"{prefix}latest", f"{prefix}healthy") and listed:
            return self._prepare_newest(listed, name.removeprefix(prefix))
        if name == "best" or name.startswith(prefix):
            return self._restore(describe(self.run, name.removeprefix(prefix)))
        return self._prepare_folder(listed, Path(name))

    def _prepare_folder(self, listed: list[Checkpoint], folder: Path) -> str:
        step, finished = step_of(folder), finished_state(folder) is not None
        is_all_there_is = finished and all(each.step != step for each in listed)
        if step is not None and self._folders.stands_for_step(folder) and not is_all_there_is:
            return self._restore(describe(self.run, str(step)))
        if not finished:
            fault = "is not a finished checkpoint" if folder.exists() else "does not exist"
            raise NotFound(
                f'{folder} {fault}; pass "{self.run.name}@STEP" for a step of the run, '
                "or nothing for the newest"
            )
        self._source = str(folder)
        return self._source

    def _prepare_newest(self, listed: list[Checkpoint], asked: Any) -> str | None:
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
            self._put(taken[-1], {each.step for each in on_line(listed)})
            listed = self._keeper.listing.refresh()
        if not listed:
            if later:
                warn(
                    f'run "{self.run.name}" starts at step 0. To go on from '
                    f"{folders.of(later[-1])} instead, pass resume_from_checkpoint=True"
                )
            return None
        if asked == "healthy":
            return self._restore_best(*read_healthy(self._keeper.listing.refresh, folders.get))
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

    def _put(self, step: int, in_run: Collection[int]) -> int:
        """Puts the folder of `step`, and gives its id. If the best step that it names is not among
        the steps `in_run`, as when the job is older than its run, that folder is put too."""
        folders = self._folders
        saved = folders.put(folders.of(step), [_TAG] if self._limit > 0 else [])
        named = (finished_state(folders.of(step)) or {}).get("best_model_checkpoint", "")
        best = step_of(named)
        places = () if best is None or best in {step, *in_run} else (folders.of(best), Path(named))
        if found := [place for place in places if folders.is_usable(place)]:
            folders.put(found[0], [_TAG])
        return saved

    def _may_lack_a_rank(self, step: int) -> bool:
        """Whether some ranks' files are missing from the folder of `step`. It may look finished
        all the same, since the first rank writes its last file without waiting for the others."""
        written = len(list(self._folders.of(step).glob("rng_state_*.pth")))
        return 0 < written < self._peers.count

    def _restore(self, checkpoint: Checkpoint) -> str:
        """Writes the checkpoint's folder under `output_dir`, and gives its path."""
        with advising(_WAY_OUT):
            state = self._folders.get(checkpoint)
        return self._restore_best(checkpoint, state)

    def _restore_best(self, checkpoint: Checkpoint, state: dict[str, Any]) -> str:
        """Adds the folder of the best step that the Trainer's `state` names, once `checkpoint` has
        its own. Gives the path of the latter."""
        folders = self._folders
        best = step_of(state.get("best_model_checkpoint"))
        if best is not None and best != checkpoint.step:
            try:
                folders.get(describe(self.run, str(best)))
            except (NotFound, Damaged) as error:
                needed = self._trainer.args.load_best_model_at_end
                if needed and not folders.is_usable(folders.of(best)):
                    raise NotFound(
                        f"load_best_model_at_end needs step {best}: {error}. Copy its folder to "
                        f"{folders.of(best)}, or turn that option off"
                    ) from None
        folders.clear(but=(checkpoint.step, best))
        self._source = checkpoint
        return str(folders.of(checkpoint.step))

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with resuming(self.run, self._source, [self._trainer.optimizer]):
            self._own["_load_optimizer_and_scheduler"](*args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer checks max_steps only after a step, so a finished job would take more."""
        if self._trainer.state.global_step < self._trainer.state.max_steps:
            self._own["_run_epoch"](*args, **kwargs)

    @contextlib.contextmanager
    def _without_rotation(self) -> Iterator[None]:
        """Turns off `save_total_limit`, by which the Trainer deletes folders whoever wrote them."""
        options = self._trainer.args
        limit, options.save_total_limit = options.save_total_limit, None
        try:
            yield
        finally:
            options.save_total_limit = limit

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with self._without_rotation():
            return self._own["_finalize_training"](*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """This method saves and then calls the callbacks' `on_save`, which may add files. So the
        folder is put only when it returns."""
        self._awaits_callbacks = True
        try:
            self._own["_maybe_log_save_evaluate"](*args, **kwargs)
        finally:
            self._awaits_callbacks = False
        self._store_written()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        step = self._trainer.state.global_step
        self._peers.from_first(lambda: self._folders.begin(step))
        with self._without_rotation():
            self._own["_save_checkpoint"](*args, **kwargs)
        self._unstored = step
        if not self._awaits_callbacks:
            self._store_written()

    def _store_written(self) -> None:
        step, self._unstored = self._unstored, None
        if step is not None:
            self._peers.barrier()
            self._peers.from_first(lambda: self._store(step))

    def _store(self, step: int) -> None:
        """Puts the folder of `step`, and applies `save_total_limit` to the run."""
        self._keeper.settle()
        saved = self._put(step, {each.step for each in on_line(self._keeper.listing.known())})
        best = step_of(self._trainer.state.best_model_checkpoint)
        self._folders.clear(but=(step, best))
        line = on_line(self._keeper.listing.known())
        ids = {each.step: each.id for each in line}  # the latest save of each step
        keep = {id for each, id in ids.items() if each == best}
        if self._limit <= 0:
            self._keeper.start(saved, keep, ())
            return
        keep.add(saved)
        others = [id for id in reversed(ids.values()) if id not in keep]
        keep.update(others[: max(0, self._limit - len(keep))])
        self._keeper.start(saved, keep, {each.id for each in line} - keep)

    def _save_if_signalled(
        self, manager: Any, args: Any, state: Any, control: Any, **kwargs: Any
    ) -> None:
        if self._peers.any(manager.is_checkpoint_requested):
            manager.is_checkpoint_requested = False
            control.should_training_stop = True
            control.should_save = control.should_save and control.should_evaluate
            self._save_checkpoint(self._trainer.model, None)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
