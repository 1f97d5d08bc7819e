"""Sends a Lightning Trainer's checkpoints to a run, and resumes from there.

Lightning's own ModelCheckpoint goes on deciding what to save and keep. A CheckpointIO would not
do: "last" and "best" are looked up around it, and a miss starts from step 0. Nothing of Lightning
is imported here, so `lightning.pytorch` and `pytorch_lightning` are served alike.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import os
import urllib.parse
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

from ._adapters.base import (
    advising,
    as_run,
    by_id,
    check_project,
    describe,
    on_line,
    read_healthy,
    resuming,
    to_resume,
)
from ._adapters.keeper import Keeper
from ._adapters.lightning_files import file_patterns, newest_file
from ._adapters.listing import Listing
from ._adapters.peers import Peers
from ._ranks.finder import Which
from ._tree.classes import Record, objects_in, walk
from .errors import Invalid, Mismatch, NotFound, Unsupported
from .info import Checkpoint
from .run import Run

__all__ = ["attach", "load_from_checkpoint"]

T = TypeVar("T")

_META = "lightning"  # the key of the ledger in a checkpoint's metadata, and the tag
_DROPS_REPEATED = 100
_WAY_OUT = 'To go back to the newest sound checkpoint, pass ckpt_path="healthy".'
_REPLACED = ("_save_checkpoint", "_save_last_checkpoint", "_remove_checkpoint", "file_exists")


def attach(trainer: Any, run: str | Run) -> Run:
    """Makes `trainer` save to `run`, and `fit` resume from it. Gives the Run."""
    lightning = _package_of(type(trainer), "Trainer")
    if "resume_start" in vars(trainer._checkpoint_connector):
        raise Invalid("this Trainer is already attached to a run")
    _check_trainer(trainer, lightning)
    return _Attachment(trainer, as_run(run)).run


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
    checkpoint, state = _load(run, Listing(run).refresh(), str(which))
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
    objects = _Ledger.of(checkpoint).objects.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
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
                return importlib.import_module(name)
    raise Invalid(f"expected Lightning's {' or '.join(bases)}, not {cls.__qualname__}")


def _overrides(value: object, base: type, *methods: str) -> bool:
    return any(getattr(type(value), name) is not getattr(base, name) for name in methods)


def _check_trainer(trainer: Any, lightning: ModuleType) -> None:
    def refuse(part: object, reason: str) -> Unsupported:
        return Unsupported(f"ckptd.lightning cannot serve {type(part).__name__}: {reason}")

    strategy, model_checkpoint = trainer.strategy, lightning.callbacks.ModelCheckpoint
    if _overrides(strategy, lightning.strategies.Strategy, "save_checkpoint", "load_checkpoint"):
        raise refuse(strategy, "it writes its own files; store those with Run.put, or use DDP")
    if type(strategy.checkpoint_io) is not lightning.plugins.TorchCheckpointIO:
        raise refuse(strategy.checkpoint_io, "the run takes the place of a CheckpointIO")
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, model_checkpoint):
            raise refuse(callback, "use ModelCheckpoint, which also has save_on_exception")
        if _overrides(callback, model_checkpoint, *_REPLACED):
            raise refuse(callback, "it overrides how checkpoint files are written or removed")
        if "://" in str(callback.dirpath).removeprefix("file://"):
            raise refuse(callback, f"its dirpath is {callback.dirpath}; give the Run a mirror=")
    for logger in trainer.loggers:
        if getattr(logger, "_log_model", False):
            raise refuse(logger, "log_model uploads checkpoint files, and there are none")


@dataclasses.dataclass
class _Ledger:
    """Says which checkpoint each of Lightning's file paths stands for. Every checkpoint carries the
    ledger as metadata, so a job that resumes knows what to keep. There the id 0 stands for that
    checkpoint itself, whose id is not known before it is saved."""

    # By the state key of a ModelCheckpoint: the id of each path that it keeps, and its best path.
    held: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    best: dict[str, str] = dataclasses.field(default_factory=dict)
    dropped: list[int] = dataclasses.field(default_factory=list)  # ids that are to be removed
    path: str = ""  # the file that Lightning would have written for this checkpoint
    weights_only: bool = False
    objects: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # see _objects

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "_Ledger":
        given = json.loads(checkpoint.meta.get(_META, "{}"))
        ledger = cls(**{name: given[name] for name in cls.__dataclass_fields__ if name in given})
        ledger.set_own_id(checkpoint.id)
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


def _folder(run: Run) -> str:
    """Stands in for `dirpath`. Lightning forgets its top k if that changes between processes."""
    return f"ckptd:{urllib.parse.quote(run.name, safe='')}"


def _load(run: Run, listed: list[Checkpoint], which: str) -> tuple[Checkpoint, dict[str, Any]]:
    if not listed:
        raise NotFound(f'run "{run.name}" has no checkpoint, so none is "{which}"')
    if which == "healthy":
        return read_healthy(
            lambda: _resumable(Listing(run).refresh()), lambda each: _read(run, each)
        )
    checkpoint = _find(run, listed, which)
    with advising(_WAY_OUT):
        return checkpoint, _read(run, checkpoint)


def _resumable(listed: list[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that have optimizer state, or all if none has."""
    return [each for each in on_line(listed) if not _Ledger.of(each).weights_only] or listed


def _find(run: Run, listed: list[Checkpoint], which: str) -> Checkpoint:
    if which in ("last", "latest", f"{_folder(run)}/last.ckpt"):
        return to_resume(_resumable(listed), False, _WAY_OUT)
    ledger = _Ledger.of(listed[-1])
    path, id = ledger.the_best()
    if which == "best" and path:
        if id is None and not path.startswith(f"{_folder(run)}/"):
            raise NotFound(f'the best is older than run "{run.name}"; load the file {path}')
        which = path if id is None else f"id:{id}"
    if which in ledger.ids():
        return describe(run, f"id:{ledger.ids()[which]}")
    named = [each for each in listed if _Ledger.of(each).path == which]
    return (on_line(named) or named)[-1] if named else describe(run, which)


def _read(run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    state = run.load(by_id(checkpoint))
    if not isinstance(state, dict) or "pytorch-lightning_version" not in state:
        raise Mismatch(f"{checkpoint} is not a Lightning checkpoint; use another run's name")
    return state


def _metrics(trainer: Any) -> dict[str, Any]:
    logged = trainer.callback_metrics.items()
    return {name: value for name, value in logged if torch.is_tensor(value) and value.numel() == 1}


def _check_resumable(name: object, state: dict[str, Any]) -> None:
    if "optimizer_states" not in state:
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

    def __init__(self, trainer: Any, run: Run) -> None:
        self.run = run
        self._trainer = trainer
        self._keeper = Keeper(run, _META)
        self._ledger = _Ledger()
        self._asked: str | None = None  # the ckpt_path that the run is yet to answer
        self._chosen: int | None = (
            None  # the id that ckpt_path named, which Lightning never removes
        )
        self._source: Checkpoint | str | None = None  # what `fit` resumes from, on the first rank
        self._steps: dict[int, int] = {}  # by id
        self._dirpaths: dict[str, str] = {}  # each callback's original dirpath, by its state key
        self._file_patterns: list[str] = []  # match the files that the callbacks wrote there
        trainer._checkpoint_connector._select_ckpt_path = self._select_ckpt_path
        trainer._checkpoint_connector.resume_start = self._resume_start
        trainer._checkpoint_connector.restore = self._restore
        trainer._checkpoint_connector.restore_training_state = self._restore_training_state
        trainer._teardown = self._teardown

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
        if asked and self._is_in_run(str(asked)):
            return asked
        select = type(connector)._select_ckpt_path
        return select(connector, state_fn, ckpt_path, model_provided, model_connected)

    def _starts_training(self) -> bool:
        trainer = self._trainer
        tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        return not (trainer.global_step or trainer.fast_dev_run or tuning)

    def _is_in_run(self, asked: str) -> bool:
        prefixes = f"{self.run.name}@", f"{_folder(self.run)}/"
        return asked in ("latest", "last", "best", "healthy") or asked.startswith(prefixes)

    def _resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        lightning = _package_of(type(trainer), "Trainer")
        _check_trainer(trainer, lightning)  # again, with the model's own callbacks
        for callback in trainer.checkpoint_callbacks:
            self._adopt(callback)
        asked, self._asked = self._asked, None
        state = self._source = None
        if asked:
            fetch = functools.partial(self._fetch, asked, checkpoint_path)
            checkpoint_path, state = Peers().from_first(fetch)
        if state is None:
            type(connector).resume_start(connector, checkpoint_path, *args, **kwargs)
            state, connector._loaded_checkpoint = connector._loaded_checkpoint, {}
            if state and trainer.state.fn == "fit":
                _check_resumable(checkpoint_path, state)
                self._keep_top_k(state)
            connector._loaded_checkpoint = state
        else:
            connector._ckpt_path = checkpoint_path
            connector._loaded_checkpoint = lightning.core.saving._pl_migrate_checkpoint(state)

    def _keep_top_k(self, state: dict[str, Any]) -> None:
        """Lightning would forget a file's top k, since the callbacks' `dirpath` has changed."""
        for key, saved in state.get("callbacks", {}).items():
            if key in self._dirpaths and saved.get("dirpath") == self._dirpaths[key]:
                saved["dirpath"] = _folder(self.run)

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
        listed = self._keeper.listing.refresh(to_train=fitting)
        if fitting and listed:
            check_project(self.run, listed[-1])
        self._steps = {each.id: each.step for each in listed}
        is_newest = asked in ("latest", "last", "healthy")
        if not self._is_in_run(asked):
            self._source = str(path) if fitting else None
            return path, None
        if fitting and is_newest:
            restarts = self.run._finder.restarts(None)
            if restarts or not listed:
                self._source = None if restarts else self._file_for_empty_run(asked)
                if not self._source:
                    self.run._finder.start_fresh()
                return self._source, None
            if asked != "healthy" and (requeued := self._requeue_file(listed[-1].time)):
                self._source, self._ledger = requeued, _Ledger.of(listed[-1])
                return requeued, None
        checkpoint, state = _load(self.run, listed, asked.removeprefix(f"{self.run.name}@"))
        if fitting:
            _check_resumable(checkpoint, state)
            self._source, self._ledger = checkpoint, _Ledger.of(checkpoint)
            self._chosen = None if is_newest else checkpoint.id
            if checkpoint.uuid == listed[-1].uuid:  # a rollback changes nothing until it has saved
                self._keeper.start(checkpoint.id, self._ledger.kept(), self._ledger.dropped)
                self._keeper.settle()  # before a save, each change asks the mirror
        return f"{self.run.name}@{by_id(checkpoint)}", state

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
        if callback.dirpath != _folder(self.run):
            self._dirpaths[callback.state_key] = callback.dirpath
            self._file_patterns += file_patterns(callback)
        callback.dirpath = _folder(self.run)
        callback._save_checkpoint = functools.partial(self._save, callback)
        callback._save_last_checkpoint = functools.partial(self._save_last, callback)
        callback._remove_checkpoint = _do_nothing  # the ledger tells the Keeper what to remove
        callback.file_exists = functools.partial(_path_is_taken, callback)

    def _save(self, callback: Any, trainer: Any, path: str) -> None:
        if trainer.interrupted and trainer._checkpoint_connector._loaded_checkpoint:
            return  # a resume has failed halfway, so this save would have a fresh optimizer
        with trainer.profiler.profile("save_checkpoint"):
            state = trainer._checkpoint_connector.dump_checkpoint(callback.save_weights_only)
            if trainer.is_global_zero:
                self._store(callback, path, state)
            trainer.strategy.barrier("ckptd.save")
        callback._last_global_step_saved = trainer.global_step
        callback._last_checkpoint_saved = path

    def _store(self, callback: Any, path: str, state: dict[str, Any]) -> None:
        self._keeper.settle()
        ledger = _Ledger(**dataclasses.asdict(self._ledger))  # a refused save changes nothing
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
        ledger.objects = _objects(_without_omegaconf(state))
        step, metrics = self._trainer.global_step, _metrics(self._trainer)
        meta: dict[str, Any] = {_META: json.dumps(dataclasses.asdict(ledger))}
        steps, best = self._steps | {0: step}, ledger.the_best()[1]
        if best in steps:
            meta["best_step"] = steps[best]
        tags = [_META] if 0 in ledger.kept() else []
        save = self.run.save(step, state, metrics=metrics, meta=meta, tags=tags)
        self._steps[save.id] = step
        ledger.set_own_id(save.id)
        self._ledger = ledger
        self._keeper.start(save.id, ledger.kept(), ledger.dropped)

    def _save_last(self, callback: Any, trainer: Any, monitor_candidates: object) -> None:
        """The newest checkpoint is the last, so a step that was just saved is not saved again."""
        if not callback.save_last:
            return
        callback.last_model_path = f"{_folder(self.run)}/last.ckpt"
        linked = callback.save_last == "link" and callback.save_top_k != 0
        current = callback._last_global_step_saved == trainer.global_step
        if not (callback._last_checkpoint_saved and (linked or current)):
            self._save(callback, trainer, callback.last_model_path)

    def _teardown(self) -> None:
        try:
            type(self._trainer)._teardown(self._trainer)
        finally:
            self._keeper.wait()


def _without_omegaconf(state: dict[str, Any]) -> dict[str, Any]:
    """Lightning saves a config's class beside it, and reads a name there as AttributeDict."""
    for prefix in "", "datamodule_":
        key, type_key = f"{prefix}hyper_parameters", f"{prefix}hparams_type"
        if isinstance(state.get(type_key), type):
            omegaconf = importlib.import_module("omegaconf")
            state[key] = omegaconf.OmegaConf.to_container(state[key], resolve=True)
            state[type_key] = state[type_key].__name__
    return state
