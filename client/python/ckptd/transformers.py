"""Puts each checkpoint of a Hugging Face Trainer into a run, and resumes from there.

The Trainer has no storage hook, so it writes its folder as ever and the first rank puts that. A
folder that is in the run gets a marker file, and only a marked folder is ever cleared away.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import Trainer

from ._adapter import (
    Keeper,
    as_run,
    by_id,
    describe,
    local,
    naming,
    read_healthy,
    stored,
    to_resume,
    warn_of_passing_over,
)
from ._peers import Peers
from .errors import Damaged, Invalid, Mismatch, NotFound, Unsupported
from .info import Checkpoint
from .run import Run

__all__ = ["attach"]

_TAG = "transformers"
_STATE = "trainer_state.json"
_MARKER = ".ckptd-run"
_UNFINISHED = "checkpoint-is-incomplete.txt"
_WAY_OUT = 'To go back to the newest sound checkpoint, pass resume_from_checkpoint="healthy".'


def attach(trainer: Trainer, run: str | Run) -> Run:
    """From now on `trainer` saves to `run`, and `train` resumes from it. Gives the Run."""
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


def _step_of(folder: str | Path | None) -> int | None:
    match = re.fullmatch(r"checkpoint-([0-9]+)", Path(folder or "").name)
    return int(match[1]) if match else None


def _finished_state(folder: Path) -> dict[str, Any] | None:
    """The Trainer writes this file last."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if not (folder / _UNFINISHED).exists():
            return dict(json.loads((folder / _STATE).read_bytes()))
    return None


def _has_optimizer(folder: Path) -> bool:
    """DeepSpeed keeps it in a folder named for the step."""
    return any(folder.glob("*optimizer*")) or any(folder.glob("global_step*"))


def _metrics(state: dict[str, Any]) -> dict[str, float]:
    return {
        name: value
        for entry in state["log_history"]
        if entry.get("step") == state["global_step"]
        for name, value in entry.items()
        if name != "step" and isinstance(value, int | float)
    }


class _Folders:
    """The checkpoint folders under `output_dir`, and their way into and out of the run."""

    def __init__(self, run: Run, root: str) -> None:
        self._run = run
        self.root = Path(root)

    def of(self, step: int) -> Path:
        return self.root / f"checkpoint-{step}"

    def steps(self) -> list[int]:
        found = map(_step_of, self.root.glob("checkpoint-*"))
        return sorted(step for step in found if step is not None)

    def copies(self) -> list[int]:
        return [step for step in self.steps() if self.is_copy(self.of(step))]

    def resumable(self) -> list[int]:
        """Finished ones that are no other run's: from before ckptd, from a process killed in `put`,
        or put into this run, perhaps in another node's store."""
        return [step for step in self.steps() if self.is_usable(self.of(step))]

    def stands_for_step(self, folder: Path) -> bool:
        """Whether it is a copy from the run, or one of `output_dir` that has been cleared away."""
        if folder.exists():
            return self.is_copy(folder)
        return folder.resolve().parent == self.root.resolve()

    def is_copy(self, folder: Path) -> bool:
        marker = folder / _MARKER
        return marker.is_file() and marker.read_bytes() == self._run.name.encode()

    def is_usable(self, folder: Path) -> bool:
        is_ours = self.is_copy(folder) or not (folder / _MARKER).exists()
        return is_ours and _finished_state(folder) is not None

    def put(self, folder: Path) -> int:
        state = _finished_state(folder)
        if state is None:
            raise Invalid(f"the Trainer left no finished checkpoint in {folder}")
        best = _step_of(state.get("best_model_checkpoint"))
        meta = {} if best is None else {"best_step": best}
        (folder / _MARKER).unlink(missing_ok=True)
        id = self._run.put(folder, _step_of(folder), metrics=_metrics(state), meta=meta)
        if folder.parent.samefile(self.root):
            self._mark(folder)
        return id

    def get(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Gives its state. A folder that is there may have been cut short by a crash."""
        with tempfile.TemporaryDirectory(prefix=".ckptd-", dir=self.root) as scratch:
            fetched = Path(scratch, "checkpoint")
            self._run.get(fetched, by_id(checkpoint))
            state = _finished_state(fetched)
            if state is None:
                raise Mismatch(f"{checkpoint} is not a Trainer's; use another run's name")
            if (best := _step_of(state.get("best_model_checkpoint"))) is not None:
                state["best_model_checkpoint"] = str(self.of(best))  # output_dir may have moved
                (fetched / _STATE).write_text(json.dumps(state, indent=2, sort_keys=True))
            self._mark(fetched)
            self.discard(checkpoint.step)
            fetched.rename(self.of(checkpoint.step))
        return state

    def discard(self, step: int) -> None:
        """Its state goes first, so that what a crash leaves does not look finished."""
        if self.of(step).exists():
            (self.of(step) / _STATE).unlink(missing_ok=True)
            shutil.rmtree(self.of(step))

    def clear(self, but: Collection[int | None]) -> None:
        for step in self.copies():
            if step not in but:
                self.discard(step)

    def _mark(self, folder: Path) -> None:
        (folder / _MARKER).write_bytes(self._run.name.encode())


class _Attachment:
    """Replaces methods of one Trainer with its own."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self.run = run
        self._trainer = trainer
        self._keeper = Keeper(run, _TAG)
        self._peers = Peers()
        if self._peers.count != trainer.args.world_size:
            raise _refusal(str(trainer.args.parallel_mode), "its ranks are not torch.distributed's")
        self._own_train, self._own_save = trainer.train, trainer._save_checkpoint
        trainer.train, trainer._save_checkpoint = self._train, self._save_checkpoint
        for callback in trainer.callback_handler.callbacks:
            if manager := getattr(callback, "jit_manager", None):
                # Left alone, each rank would save when it pleased, even in the middle of a step.
                callback.on_step_begin = callback.on_pre_optimizer_step = _do_nothing
                callback.on_epoch_end = _do_nothing
                callback.on_step_end = functools.partial(self._save_if_signalled, manager)

    @property
    def _folders(self) -> _Folders:
        return _Folders(self.run, self._trainer.args.output_dir)

    def _train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:
            raise _refusal("hyperparameter_search", "its trials would share one run")
        self._check_folder_is_shared()
        folder = self._peers.from_first(functools.partial(self._prepare, resume_from_checkpoint))
        try:
            return self._own_train(folder, trial, *args, **kwargs)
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
        folder = self._choose(asked)
        if folder is None or _has_optimizer(Path(folder)):
            return folder
        fault = f"{folder} has no optimizer or scheduler state, as with save_only_model=True"
        if asked in (None, True, "latest", "healthy"):
            raise Mismatch(
                f"{fault}. To go on from its weights with a fresh optimizer and schedule, pass "
                f'resume_from_checkpoint="{self.run.name}@{_step_of(folder)}"'
            )
        warnings.warn(f"{fault}; both start afresh", stacklevel=2)
        return folder

    def _choose(self, asked: Any) -> str | None:
        listed = stored(self.run)
        if asked is None or asked is True or asked is False:
            return self._prepare_newest(listed, refuse=asked is False)
        name, prefix = os.fspath(asked), f"{self.run.name}@"
        if name in ("latest", "healthy", "best") or name.startswith(prefix):
            return self._prepare_named(listed, name.removeprefix(prefix))
        return self._prepare_folder(listed, Path(name))

    def _prepare_folder(self, listed: list[Checkpoint], folder: Path) -> str:
        step, finished = _step_of(folder), _finished_state(folder) is not None
        is_all_there_is = finished and all(each.step != step for each in listed)
        if step is not None and self._folders.stands_for_step(folder) and not is_all_there_is:
            return self._restore(describe(self.run, str(step)))
        if not finished:
            fault = "is not a finished checkpoint" if folder.exists() else "does not exist"
            raise NotFound(
                f'{folder} {fault}; pass "{self.run.name}@STEP" for a step of the run, '
                "or nothing for the newest"
            )
        warn_of_passing_over(listed, folder)
        return str(folder)

    def _prepare_named(self, listed: list[Checkpoint], which: str) -> str | None:
        if which == "latest" or which in ("healthy", "best") and not listed:
            return self._prepare_newest(listed, refuse=False)
        if which == "healthy":
            return read_healthy(self.run, listed, self._fetch)
        if which == "best":
            which = listed[-1].meta.get("best_step", which)
        return self._restore(describe(self.run, which))

    def _prepare_newest(self, listed: list[Checkpoint], refuse: bool) -> str | None:
        folders = self._folders
        later = [step for step in folders.resumable() if not listed or step > listed[-1].step]
        if not listed and not later:
            return None
        if refuse:
            raise Invalid(
                f"resume_from_checkpoint=False would start from step 0, but there is "
                f"{folders.of(later[-1]) if later else listed[-1]}; leave it out to resume, "
                "or start again with another run's name and output_dir"
            )
        if later and not (listed and self._may_lack_a_rank(later[-1])):
            self._put(later[-1], {each.step for each in listed})
            listed = stored(self.run)
        return self._restore(to_resume(listed, False, _WAY_OUT))

    def _put(self, step: int, in_run: Collection[int]) -> int:
        """First the best that it names, if that is from before the job moved to the run."""
        folders = self._folders
        named = (_finished_state(folders.of(step)) or {}).get("best_model_checkpoint", "")
        best = _step_of(named)
        places = () if best is None or best in {step, *in_run} else (folders.of(best), Path(named))
        if found := [place for place in places if folders.is_usable(place)]:
            id = folders.put(found[0])
            self._keeper.protect(id)
            self._keeper.mirror_for_sure({id})
        return folders.put(folders.of(step))

    def _may_lack_a_rank(self, step: int) -> bool:
        """The first rank does not wait for the others' files before it writes its last."""
        written = len(list(self._folders.of(step).glob("rng_state_*.pth")))
        return 0 < written < self._peers.count

    def _restore(self, checkpoint: Checkpoint) -> str:
        with naming(_WAY_OUT):
            return self._fetch(checkpoint)

    def _fetch(self, checkpoint: Checkpoint) -> str:
        """Gives its folder. Damaged is about it alone, and not about the best that it names."""
        folders = self._folders
        best = _step_of(folders.get(checkpoint).get("best_model_checkpoint"))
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
        return str(folders.of(checkpoint.step))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        options, step = self._trainer.args, self._trainer.state.global_step
        self._peers.from_first(lambda: self._folders.discard(step))
        # The Trainer's rotation goes by times and numbers, and can take the folder just written.
        limit, options.save_total_limit = options.save_total_limit, None
        try:
            self._own_save(*args, **kwargs)
        finally:
            options.save_total_limit = limit
        self._peers.barrier()
        self._peers.from_first(lambda: self._store(step))

    def _store(self, step: int) -> None:
        self._keeper.settle()
        # A copy may be of a checkpoint that only the mirror has.
        saved = self._put(step, {*self._folders.copies(), *(each.step for each in local(self.run))})
        best = _step_of(self._trainer.state.best_model_checkpoint)
        self._folders.clear(but=(step, best))
        listed = local(self.run)
        ids = {each.step: each.id for each in listed}  # the latest save of each step
        keep = {id for each, id in ids.items() if each == best}
        self._keeper.mirror_for_sure(set(keep))
        limit = self._trainer.args.save_total_limit or 0
        if limit <= 0:
            self._keeper.start(saved, keep, ())
            return
        keep.add(saved)
        others = sorted(set(ids.values()) - keep, reverse=True)
        keep.update(others[: max(0, limit - len(keep))])
        self._keeper.start(saved, keep, {each.id for each in listed} - keep)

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
