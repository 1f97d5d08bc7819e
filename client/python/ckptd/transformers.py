"""Saves each checkpoint of a Hugging Face Trainer to a run, and resumes from there.

The Trainer's own saver runs, but what it would write stays in memory, and the run takes that in one
copy. A checkpoint becomes a folder in `output_dir` only when something needs the folder: a resume,
a callback, a push to the Hub, or the end of training.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ._native.versions import import_supported

import_supported("torch", "transformers", "accelerate")

import transformers.trainer
from transformers import Trainer

from ._adapters.base import as_run, check_seams, replaced
from ._adapters.huggingface import sharded
from ._adapters.huggingface.folder_run import sharded_in
from ._adapters.huggingface.trainer_folders import TAG, Folders, step_of
from ._adapters.huggingface.trainer_resume import Chooser, Start
from ._adapters.huggingface.trainer_save import Saver
from .errors import Invalid, Unsupported
from .info import Checkpoint
from .run import Run

__all__ = ["attach"]

_SEAMS = {
    "train": ["resume_from_checkpoint", "trial"],
    "get_batch_samples": ["epoch_iterator"],
    "_maybe_log_save_evaluate": [],
    "_save_checkpoint": ["model", "trial"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_load_optimizer_and_scheduler": [],
    "_load_best_model": [],
}
_CALLED = {"_get_output_dir": ["trial"], "_save": ["output_dir", "state_dict"]}


def attach(trainer: Trainer, run: str | Run) -> Run:
    """Makes `trainer` save to `run`, and `train` resume from it. Gives the Run."""
    if not isinstance(trainer, Trainer):
        raise Invalid(f"expected a transformers.Trainer, not {type(trainer).__qualname__}")
    if "_save_checkpoint" in vars(trainer):
        raise Invalid("this Trainer is already attached to a run")
    check_seams(Trainer, "transformers", _SEAMS | _CALLED)
    check_seams(trainer.callback_handler, "transformers", {"call_event": ["event", "args"]})
    owner, names = _rotation(trainer)
    check_seams(owner, "transformers", dict.fromkeys(names, ()))
    return _Attachment(trainer, as_run(run)).run


def _rotation(trainer: Any) -> tuple[Any, tuple[str, str]]:
    """The functions by which the Trainer deletes folders, whoever wrote them, and their owner."""
    if hasattr(Trainer, "_rotate_checkpoints"):
        return trainer, ("_rotate_checkpoints", "_sorted_checkpoints")
    return transformers.trainer, ("rotate_checkpoints", "sort_checkpoints")


def _refusal(what: str, reason: str) -> Unsupported:
    return Unsupported(f"ckptd.transformers cannot serve {what}: {reason}")


def _nothing(*args: object, **kwargs: object) -> list[Any]:
    return []


class _Attachment:
    """Wraps the methods by which one Trainer saves and resumes. `_own` has the originals. Every
    rank goes through the same calls."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self.run = run
        self._trainer = trainer
        self._stored = sharded.folder_run(run, TAG, trainer.accelerator)
        self._peers = self._stored.peers
        if self._peers.count != trainer.args.world_size:
            raise _refusal(str(trainer.args.parallel_mode), "its ranks are not torch.distributed's")
        self._begin(Start(), {}, {})
        self._own = {name: getattr(trainer, name) for name in _SEAMS}
        vars(trainer).update({name: getattr(self, f"_{name.lstrip('_')}") for name in _SEAMS})
        self._own["call_event"] = trainer.callback_handler.call_event
        trainer.callback_handler.call_event = self._call_event
        for callback in trainer.callback_handler.callbacks:
            if manager := getattr(callback, "jit_manager", None):
                # Left alone, each rank would save when it pleased, even in the middle of a step.
                callback.on_step_begin = callback.on_pre_optimizer_step = _do_nothing
                callback.on_epoch_end = _do_nothing
                callback.on_step_end = functools.partial(self._save_if_signalled, manager)

    def _begin(self, start: Start, ids: dict[int, int], written: dict[int, int]) -> None:
        self._start = start
        self._saver = Saver(self._trainer, self._stored, start, ids, written)
        self._is_finished = False  # it has resumed at its last step

    def _train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:
            raise _refusal("hyperparameter_search", "its trials would share one run")
        stored, lineage = self._stored, self.run._site.lineage
        folders = Folders(self.run, self._trainer.args.output_dir)

        def choose() -> tuple[Any, ...]:
            chooser = Chooser(stored, folders, self._trainer.args)
            start = chooser.start(resume_from_checkpoint)
            return start, chooser.ids, chooser.written, lineage.restart

        with contextlib.ExitStack() as stack:
            stored.sweep(folders.root)
            stack.enter_context(stored.serving())
            stored.look()
            folders.root.mkdir(parents=True, exist_ok=True)
            start, ids, written, lineage.restart = self._peers.from_first(choose)
            self._begin(start, ids, written)
            if self._peers.is_first:
                stack.callback(folders.remove_scratch)
            stack.callback(self._saver.output.close)
            stack.enter_context(self._patched())
            folder = start.folder
            if start.checkpoint:
                folder = stack.enter_context(stored.shared(folder, start.checkpoint, folders.root))
            try:
                result = self._own["train"](folder, trial, *args, **kwargs)
            except BaseException:
                if not stored.group:  # the other ranks may never come to wait
                    stored.wait()
                raise
            stored.wait()
        return result

    @contextlib.contextmanager
    def _patched(self) -> Iterator[None]:
        module: Any = transformers.trainer
        owner, names = _rotation(self._trainer)
        own_load = module.deepspeed_load_checkpoint

        def load_engine(engine: Any, *args: Any, **kwargs: Any) -> None:
            with sharded.deepspeed_seams(self._stored, engine):
                own_load(engine, *args, **kwargs)

        with (
            replaced(owner, **dict.fromkeys(names, _nothing)),
            replaced(module, deepspeed_load_checkpoint=load_engine),
            sharded.fsdp_seams(self._stored, module),
        ):
            yield

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        source = self._start.checkpoint or self._start.folder
        with self._stored.resuming(source, [self._trainer.optimizer]):
            self._own["_load_optimizer_and_scheduler"](*args, **kwargs)

    def _get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer checks max_steps only after a step, so a finished job would take more."""
        if self._is_finished:
            self._trainer.control.should_training_stop = True
            return [], None
        return self._own["get_batch_samples"](*args, **kwargs)

    def _load_best_model(self) -> None:
        state, stored, saver = self._trainer.state, self._stored, self._saver
        folders, root = saver.folders, saver.folders.root
        named, best = state.best_model_checkpoint, step_of(state.best_model_checkpoint)
        if best not in saver.ids:
            return self._own["_load_best_model"]()  # type: ignore[no-any-return]

        def get() -> tuple[str, Checkpoint]:
            saver.write_folders()
            checkpoint = stored.describe(f"id:{saver.ids[best]}")
            if sharded_in(checkpoint, stored.engine):
                return str(Chooser(stored, folders, None).get(checkpoint)), checkpoint
            return str(folders.of(best)), checkpoint

        with stored.shared(*self._peers.from_first(get), root) as state.best_model_checkpoint:
            self._own["_load_best_model"]()
            self._peers.barrier()  # before a copy that several ranks read is removed
        state.best_model_checkpoint = named

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_finished:
            self._saver.end_step(self._bound("_maybe_log_save_evaluate", args, kwargs))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._saver.save(self._bound("_save_checkpoint", args, kwargs))

    def _save_if_signalled(
        self, manager: Any, args: Any, state: Any, control: Any, **kwargs: Any
    ) -> None:
        if self._peers.any(manager.is_checkpoint_requested):
            manager.is_checkpoint_requested = False
            control.should_training_stop = True
            control.should_save = control.should_save and control.should_evaluate
            self._save_checkpoint(self._trainer.model, None)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._peers.is_first:
            self._saver.pushes.offer(self._trainer.state.global_step)

    def _call_event(self, event: str, args: Any, state: Any, *others: Any, **kwargs: Any) -> Any:
        saver = self._saver
        if event == "on_train_begin":
            self._is_finished = 0 < state.max_steps <= state.global_step
            if self._start.best in saver.ids:
                state.best_model_checkpoint = str(saver.folders.of(self._start.best))
        elif event == "on_train_end":
            self._peers.from_first(lambda: saver.finish(not self._is_finished))
        call = self._bound("call_event", (event, args, state, *others), kwargs)
        return saver.call_event(event, call)

    def _bound(self, name: str, args: Any, kwargs: Any) -> Any:
        return functools.partial(self._own[name], *args, **kwargs)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
