"""Sends a Lightning Trainer's checkpoints to a run, and resumes from there.

Lightning's own ModelCheckpoint goes on deciding what to save and keep. A CheckpointIO would not
do: "last" and "best" are looked up around it, and a miss starts from step 0. Nothing of Lightning
is imported here, so `lightning.pytorch` and `pytorch_lightning` are served alike.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

from ._native.versions import import_supported, require_supported

import_supported("torch")

import torch

from ._adapters.base import as_group, as_run, by_id, check_project, check_seams, resuming
from ._adapters.fork import has_started, other_run, run_named
from ._adapters.keeper import Keeper
from ._adapters.lightning_files import file_patterns, newest_file
from ._adapters.lightning_ledger import META, Ledger, as_renamed, folder, load
from ._adapters.lightning_strategies import overrides, read_whole, state_for
from ._adapters.listing import Listing
from ._adapters.parts import start_fresh
from ._adapters.peers import Peers
from ._ranks.finder import Which
from ._ranks.group import Deadline
from ._tree.classes import Record, objects_in, walk
from ._tree.flatten import check_savable
from ._tree.keys import Patterns
from .errors import Invalid, Mismatch, NotFound, Unsupported
from .info import Checkpoint
from .run import Run

__all__ = ["attach", "load_from_checkpoint"]

T = TypeVar("T")

_DROPS_REPEATED = 100
_REPLACED = ("_save_checkpoint", "_save_last_checkpoint", "_remove_checkpoint", "file_exists")
_CONNECTOR_SEAMS = {
    "_select_ckpt_path": ("state_fn", "ckpt_path", "model_provided", "model_connected"),
    "resume_start": ("checkpoint_path",),
    "dump_checkpoint": ("weights_only",),
    "restore": (),
    "restore_training_state": (),
}
_CALLBACK_SEAMS = {
    "_save_checkpoint": ("trainer", "filepath"),
    "_remove_checkpoint": ("trainer", "filepath"),
    "_save_topk_checkpoint": ("trainer", "monitor_candidates"),
    "_save_last_checkpoint": ("trainer", "monitor_candidates"),
    "file_exists": ("filepath", "trainer"),
}


def attach(trainer: Any, run: str | Run) -> Run:
    """Makes `trainer` save to `run`, and `fit` resume from it. Gives the Run."""
    lightning = _package_of(type(trainer), "Trainer")
    if "resume_start" in vars(trainer._checkpoint_connector):
        raise Invalid("this Trainer is already attached to a run")
    package = lightning.__name__.partition(".")[0]
    check_seams(trainer, package, {"_teardown": ()})
    check_seams(trainer._checkpoint_connector, package, _CONNECTOR_SEAMS)
    check_seams(lightning.callbacks.ModelCheckpoint, package, _CALLBACK_SEAMS)
    return _Attachment(trainer, as_run(run), lightning).run


def load_from_checkpoint(
    cls: type[T],
    run: str | Run,
    which: Which = "last",
    /,
    *,
    strict: bool | None = None,
    **hyperparameters: Any,
) -> T:
    """As `cls.load_from_checkpoint`, onto the CPU. `which` is "last", "best", a ModelCheckpoint's
    path, or whatever `Run.load` takes."""
    for name in "map_location", "hparams_file":  # Lightning would drop them as unknown
        if hyperparameters.get(name) is not None:
            raise Unsupported(f"ckptd.lightning does not serve {name}; leave it out")
    lightning, run = _package_of(cls, "LightningModule", "LightningDataModule"), as_run(run)
    read = functools.partial(read_whole, run)
    checkpoint, state = load(run, Listing(run).refresh(), str(which), read)
    _check_arguments(cls, checkpoint, state, hyperparameters)
    saving = lightning.core.saving
    state = saving._pl_migrate_checkpoint(state)
    return cast(T, saving._load_state(cls, state, strict=strict, **hyperparameters))


def _check_arguments(
    cls: Any, checkpoint: Checkpoint, state: dict[str, Any], given: dict[str, Any]
) -> None:
    """Raises Mismatch unless each hyperparameter that held an object, such as a loss module, is
    `given`. A checkpoint has only such an object's state, and cannot build it again."""
    takes = inspect.signature(cls.__init__).parameters
    by_name = {name for name, each in takes.items() if each.kind != each.VAR_KEYWORD}
    config = state.get(cls.CHECKPOINT_HYPER_PARAMS_NAME, "")  # an argument that holds all others
    objects = Ledger.of(checkpoint).objects.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    # A Record can stand in for a dataclass, but would silently equal no member of its enum.
    for name, value in state.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).items():
        for _, each, _ in walk(value):
            if isinstance(each, Record) and list(each) == ["name", "value"]:
                objects[name] = each.type_name
    lacking = {config if config in by_name else name: kind for name, kind in objects.items()}
    lacking = {name: kind for name, kind in lacking.items() if name not in given}
    if lacking:
        spelt = ", ".join(f"{name}= (it held a {kind})" for name, kind in lacking.items())
        raise Mismatch(
            f"{checkpoint} has only the state of objects among its hyperparameters, and cannot "
            f"build them; pass load_from_checkpoint {spelt}",
            missing=list(lacking),
        )


def _objects(state: dict[str, Any]) -> dict[str, dict[str, str]]:
    """For the module and the data module, the class of an object in each argument that has any."""
    return {
        key: {
            name: kind for name, given in state[key].items() for kind in objects_in(given).values()
        }
        for key in ("hyper_parameters", "datamodule_hyper_parameters")
        if key in state
    }


def _package_of(cls: type, *bases: str) -> ModuleType:
    for base in cls.__mro__:
        for name in "lightning.pytorch", "pytorch_lightning":
            if base.__name__ in bases and base.__module__.startswith(f"{name}."):
                require_supported(name.partition(".")[0])
                return importlib.import_module(name)
    raise Invalid(f"expected Lightning's {' or '.join(bases)}, not {cls.__qualname__}")


def _check_trainer(trainer: Any, lightning: ModuleType) -> None:
    def refuse(part: object, reason: str) -> Unsupported:
        return Unsupported(f"ckptd.lightning cannot serve {type(part).__name__}: {reason}")

    strategy, model_checkpoint = trainer.strategy, lightning.callbacks.ModelCheckpoint
    if type(strategy.checkpoint_io) is not lightning.plugins.TorchCheckpointIO:
        raise refuse(strategy.checkpoint_io, "the run takes the place of a CheckpointIO")
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, model_checkpoint):
            raise refuse(callback, "use ModelCheckpoint, which also has save_on_exception")
        if overrides(callback, model_checkpoint, *_REPLACED):
            raise refuse(callback, "it overrides how checkpoint files are written or removed")
        if "://" in str(callback.dirpath).removeprefix("file://"):
            raise refuse(callback, f"its dirpath is {callback.dirpath}; give the Run a mirror=")
    for logger in trainer.loggers:
        if getattr(logger, "_log_model", False):
            raise refuse(logger, "log_model uploads checkpoint files, and there are none")


def _metrics(trainer: Any) -> dict[str, Any]:
    logged = trainer.callback_metrics.items()
    return {name: value for name, value in logged if torch.is_tensor(value) and value.numel() == 1}


def _check_resumable(name: object, is_weights_only: bool) -> None:
    if is_weights_only:
        raise Mismatch(
            f"fit cannot resume from {name}, which has no optimizer state, as with "
            "save_weights_only=True. Add a ModelCheckpoint without that; to train on from these "
            "weights, load them with load_from_checkpoint and attach another run",
            missing=["optimizer_states"],
        )


def _do_nothing(*arguments: object) -> None:
    pass


def _path_is_taken(callback: Any, path: str, trainer: Any) -> bool:
    return path in callback.best_k_models


class _Attachment:
    """Replaces the methods by which one Trainer and its callbacks read and write checkpoints. It
    can be pickled, since ddp_spawn sends the Trainer to its ranks."""

    def __init__(self, trainer: Any, run: Run, lightning: ModuleType) -> None:
        self.run = run
        self._trainer = trainer
        self._state = state_for(trainer, lightning)
        _check_trainer(trainer, lightning)
        self._peers: Any = None  # from the start of a fit, or the like, to its end
        self._keeper = Keeper(run, META)
        self._ledger = Ledger()
        self._asked: str | None = None  # the ckpt_path that the run is yet to answer
        self._chosen: int | None = None  # the id in ckpt_path, which Lightning never removes
        self._source: Checkpoint | str | None = None  # what `fit` resumes from
        self._steps: dict[int, int] = {}  # by id
        self._dirpaths: dict[str, str] = {}  # each callback's original dirpath, by its state key
        self._file_patterns: list[str] = []  # match the files that the callbacks wrote there
        trainer._checkpoint_connector._select_ckpt_path = self._select_ckpt_path
        trainer._checkpoint_connector.resume_start = self._resume_start
        trainer._checkpoint_connector.restore = self._restore
        trainer._checkpoint_connector.restore_training_state = self._restore_training_state
        trainer._teardown = self._teardown

    def _among_savers(self) -> contextlib.AbstractContextManager[None]:
        """Within it the run's calls are collective, if every rank saves a part."""
        is_joint = self._state.is_sharded and self._peers
        return as_group(self.run, self._peers.group if is_joint else None)

    def _on_first(self, function: Callable[[], T]) -> T:
        """Has the ranks that save agree on something that depends on a node's files or store."""
        return cast(T, self._peers.from_first(function)) if self._state.is_sharded else function()

    def _select_ckpt_path(
        self, state_fn: str, ckpt_path: Any, model_provided: bool, model_connected: bool
    ) -> Any:
        """The ranks cannot talk yet, so this only notes what the run will be asked for."""
        connector = self._trainer._checkpoint_connector
        asked = ckpt_path or (connector._ckpt_path if connector._user_managed else None)
        if not asked and state_fn == "fit":
            asked = "latest" if self._starts_training() else None
        elif not asked and not model_provided:
            asked = "best"
        self._asked = str(asked) if asked else None
        if asked and (self._is_in_run(str(asked)) or other_run(self.run, str(asked))):
            return asked
        select = type(connector)._select_ckpt_path
        return select(connector, state_fn, ckpt_path, model_provided, model_connected)

    def _starts_training(self) -> bool:
        trainer = self._trainer
        tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        return not (trainer.global_step or trainer.fast_dev_run or tuning)

    def _is_in_run(self, asked: str) -> bool:
        prefixes = f"{self.run.name}@", f"{folder(self.run)}/"
        return asked in ("latest", "last", "best", "healthy") or asked.startswith(prefixes)

    def _resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        lightning = _package_of(type(trainer), "Trainer")
        _check_trainer(trainer, lightning)  # again, with the model's own callbacks
        for callback in trainer.checkpoint_callbacks:
            self._adopt(callback)
        if trainer.state.fn == "fit" and trainer.checkpoint_callbacks and not trainer.fast_dev_run:
            self._check_hyperparameters()
        asked, self._asked = self._asked, None
        state = self._source = None
        self._peers = self._peers or Peers()
        self._state.prepare()
        if asked:
            fetch = functools.partial(self._fetch, asked, checkpoint_path)
            with self._among_savers():
                fetched = fetch() if self._state.is_sharded else self._peers.from_first(fetch)
            checkpoint_path, state = fetched
        if state is None:
            type(connector).resume_start(connector, checkpoint_path, *args, **kwargs)
            state, connector._loaded_checkpoint = connector._loaded_checkpoint, {}
            if state and trainer.state.fn == "fit":
                _check_resumable(checkpoint_path, "lr_schedulers" not in state)
                self._keep_top_k(state)
            connector._loaded_checkpoint = state
        else:
            connector._ckpt_path = checkpoint_path
            connector._loaded_checkpoint = lightning.core.saving._pl_migrate_checkpoint(state)

    def _check_hyperparameters(self) -> None:
        """What a save would refuse is refused before the first step, and not after an epoch."""
        owners = {"": self._trainer.lightning_module, "datamodule_": self._trainer.datamodule}
        given = {f"{k}hyper_parameters": dict(v.hparams) for k, v in owners.items() if v}
        check_savable(given, Patterns(None), alone=not self._state.is_sharded)

    def _keep_top_k(self, state: dict[str, Any]) -> None:
        """Lightning would forget a file's top k, since the callbacks' `dirpath` has changed."""
        for key, saved in state.get("callbacks", {}).items():
            if key in self._dirpaths and saved.get("dirpath") == self._dirpaths[key]:
                saved["dirpath"] = folder(self.run)

    def _restore(self, *args: Any, **kwargs: Any) -> None:
        """A finder callback undoes its trials with this, halfway through a resume. Lightning would
        then forget the optimizer and the step that it has yet to restore."""
        connector = self._trainer._checkpoint_connector
        pending = connector._ckpt_path, connector._loaded_checkpoint, self._source
        type(connector).restore(connector, *args, **kwargs)
        connector._ckpt_path, connector._loaded_checkpoint, self._source = pending

    def _restore_training_state(self) -> None:
        connector = self._trainer._checkpoint_connector
        source, self._source = self._source, None
        with resuming(self.run, source, self._trainer.optimizers):
            type(connector).restore_training_state(connector)

    def _fetch(self, asked: str, path: Any) -> tuple[Any, dict[str, Any] | None]:
        """Decides what the `ckpt_path` `asked` means. Gives a checkpoint's name and state; or the
        path of a file that Lightning is to load, and None; or two Nones for a fresh start."""
        self._keeper.settle()
        fitting = self._trainer.state.fn == "fit"
        listed = self._keeper.listing.together(to_train=fitting)
        if fitting and listed:
            check_project(self.run, listed[-1])
        self._steps = {each.id: each.step for each in listed}
        if not self._is_in_run(asked) and (other := other_run(self.run, asked)):
            if not (fitting and has_started(self.run, *other, listed)):
                base = run_named(self.run, other[0])
                checkpoint, state = load(base, Listing(base).together(), other[1], self._read)
                return f"{base.name}@{by_id(checkpoint)}", state
            asked = "latest"
        is_newest = asked in ("latest", "last", "healthy")
        if not self._is_in_run(asked):
            self._source = str(path) if fitting else None
            return path, None
        if fitting and is_newest:
            restarts = self.run._finder.restarts(None)
            if restarts or not listed:
                find = functools.partial(self._file_for_empty_run, asked)
                self._source = None if restarts else self._on_first(find)
                if not self._source:
                    start_fresh(self.run)
                return self._source, None
            find = functools.partial(self._requeue_file, listed[-1].time)
            if asked != "healthy" and (requeued := self._on_first(find)):
                self._source, self._ledger = requeued, Ledger.of(listed[-1])
                return requeued, None
        which = asked.removeprefix(f"{self.run.name}@")
        checkpoint, state = load(self.run, listed, which, self._read)
        if fitting:
            self._ledger = Ledger.of(checkpoint)
            state["callbacks"] = as_renamed(state.get("callbacks", {}), checkpoint)
            self._chosen = None if is_newest else checkpoint.id
            # A rollback changes nothing until it has saved.
            if checkpoint.uuid == listed[-1].uuid and self._trainer.local_rank == 0:
                self._keeper.start(checkpoint.id, self._ledger.kept(), self._ledger.dropped)
                self._keeper.settle()  # before a save, each change asks the mirror
        return f"{self.run.name}@{by_id(checkpoint)}", state

    def _read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        run = run_named(self.run, checkpoint.run)
        if self._trainer.state.fn != "fit":
            return self._state.read(run, checkpoint)
        _check_resumable(checkpoint, Ledger.of(checkpoint).weights_only)
        if not self._state.is_sharded:
            self._source = checkpoint
            return self._state.read(run, checkpoint)
        with resuming(self.run, checkpoint, self._trainer.optimizers):  # which this loads at once
            return self._state.read(run, checkpoint)

    def _requeue_file(self, since: float) -> str | None:
        """The file that Lightning wrote at Slurm's time limit, if it is newer than `since`."""
        if "SLURM_NTASKS" not in os.environ:
            return None
        path: str | None = self._trainer._checkpoint_connector._hpc_resume_path
        is_older = path and os.path.exists(path) and os.path.getmtime(path) <= since
        return None if is_older else path

    def _file_for_empty_run(self, asked: str) -> str | None:
        """The files that are lying about may be another experiment's, so they are taken only if
        the user has asked to resume. Lightning itself takes a requeue file unasked."""
        path = self._requeue_file(0)
        if not path and asked != "latest":
            path = newest_file(self._file_patterns)
        if not path and asked == "last":
            raise NotFound(
                f'run "{self.run.name}" has no checkpoint and Lightning left no file, so none is '
                '"last". Leave ckpt_path out to resume if possible, and else start at step 0'
            )
        return path

    def _adopt(self, callback: Any) -> None:
        """Makes a ModelCheckpoint save to the run instead of to files."""
        if callback.dirpath != folder(self.run):
            self._dirpaths[callback.state_key] = callback.dirpath
            self._file_patterns += file_patterns(callback)
        callback.dirpath = folder(self.run)
        callback._save_checkpoint = functools.partial(self._save, callback)
        callback._save_topk_checkpoint = functools.partial(self._save_top, callback)
        callback._save_last_checkpoint = functools.partial(self._save_last, callback)
        callback._remove_checkpoint = _do_nothing  # the ledger tells the Keeper what to remove
        callback.file_exists = functools.partial(_path_is_taken, callback)

    def _save(self, callback: Any, trainer: Any, path: str) -> None:
        if trainer.interrupted and trainer._checkpoint_connector._loaded_checkpoint:
            return  # a resume has failed halfway, so this save would have a fresh optimizer
        with trainer.profiler.profile("save_checkpoint"):
            state = self._state.dump(callback.save_weights_only, self._peers)
            if trainer.is_global_zero or self._state.is_sharded:
                with self._among_savers():
                    self._store(callback, path, _without_omegaconf(state))
            trainer.strategy.barrier("ckptd.save")
        callback._last_global_step_saved = trainer.global_step
        callback._last_checkpoint_saved = path

    def _store(self, callback: Any, path: str, state: dict[str, Any]) -> None:
        self.run._seat.gather("save", self._keeper.settle, Deadline(None))
        # A path has metrics in it, which may differ between ranks. As with files, rank 0's counts.
        keys = {each.state_key for each in self._trainer.checkpoint_callbacks}
        top = {key: each for key, each in state.get("callbacks", {}).items() if key in keys}
        ledger, top = self._on_first(lambda: (self._next_ledger(callback, path), _on_cpu(top)))
        state.get("callbacks", {}).update(top)
        ledger.objects = _objects(state)
        step, metrics = self._trainer.global_step, _metrics(self._trainer)
        meta: dict[str, Any] = {META: json.dumps(dataclasses.asdict(ledger))}
        steps, best = self._steps | {0: step}, ledger.the_best()[1]
        if best in steps:
            meta["best_step"] = steps[best]
        tags = [META] if 0 in ledger.kept() else []
        tree = self._state.tree(os.path.basename(ledger.path), state)
        save = self.run.save(step, tree, metrics=metrics, meta=meta, tags=tags)
        self._steps[save.id] = step
        ledger.set_own_id(save.id)
        self._ledger = ledger
        self._keeper.start(save, ledger.kept(), ledger.dropped)

    def _next_ledger(self, callback: Any, path: str) -> Ledger:
        ledger = Ledger(**dataclasses.asdict(self._ledger))  # a refused save changes nothing
        owners = (each.state_key for each in self._trainer.checkpoint_callbacks)
        ledger.best = dict.fromkeys(owners, "") | ledger.best  # "best" is the first one's
        done = ledger.note_save(callback, path, on_exception=self._trainer.interrupted)
        done = [id for id in done if id != self._chosen]
        # If the node is lost before a removal has reached the mirror, the next job repeats it.
        is_repeated = self.run.mirror and self._keeper.removes
        recent = ledger.dropped[-_DROPS_REPEATED:] if is_repeated else []
        ledger.dropped = list(dict.fromkeys([*self._keeper.spared, *recent, *done]))
        if callback.monitor is None and self.run._best_rule:
            ledger.best[callback.state_key] = ""  # its "best" is merely its newest
        return ledger

    def _save_top(self, callback: Any, trainer: Any, monitor_candidates: object) -> None:
        """Lightning 2.6 writes no last checkpoint at a step that misses the top k, so that a job
        would resume from its last improvement."""
        type(callback)._save_topk_checkpoint(callback, trainer, monitor_candidates)
        self._save_last(callback, trainer, monitor_candidates)

    def _save_last(self, callback: Any, trainer: Any, monitor_candidates: object) -> None:
        """The newest checkpoint is the last, so a step that was just saved is not saved again."""
        if not callback.save_last:
            return
        callback.last_model_path = f"{folder(self.run)}/last.ckpt"
        linked = callback.save_last == "link" and callback.save_top_k != 0
        current = callback._last_global_step_saved == trainer.global_step
        if not (callback._last_checkpoint_saved and (linked or current)):
            self._save(callback, trainer, callback.last_model_path)

    def _teardown(self) -> None:
        if self._trainer.interrupted:
            self._peers = None  # the other ranks may not have failed, and would not answer
        try:
            type(self._trainer)._teardown(self._trainer)
        finally:
            with self._among_savers():
                self._peers = None
                self._keeper.wait()


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(each) for key, each in value.items()}
    return value.cpu() if torch.is_tensor(value) else value


def _without_omegaconf(state: dict[str, Any]) -> dict[str, Any]:
    """Lightning saves a config's class beside it, and reads a name there as AttributeDict."""
    for prefix in "", "datamodule_":
        key, type_key = f"{prefix}hyper_parameters", f"{prefix}hparams_type"
        if isinstance(state.get(type_key), type):
            omegaconf = importlib.import_module("omegaconf")
            state[key] = omegaconf.OmegaConf.to_container(state[key], resolve=True)
            state[type_key] = state[type_key].__name__
    return state
