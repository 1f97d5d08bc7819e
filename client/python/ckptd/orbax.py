"""Orbax's CheckpointManager over a run. Orbax's own policies decide what is saved and kept.

A checkpoint is a tree with a key for each item, "default" if there is only the unnamed one.
"""

import datetime
import glob
import json
import math
import operator
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_manager as their_manager
from orbax.checkpoint._src.metadata.tree import build_default_tree_metadata

from ._adapters import orbax_trees as trees
from ._adapters.base import (
    advising,
    as_run,
    by_id,
    check_project,
    describe,
    on_line,
    opening,
    to_resume,
)
from ._adapters.keeper import Keeper
from ._native.lineage import Lineage
from ._tree.changes import changes
from .errors import Conflict, Damaged, Invalid, Mismatch, NotFound, Unsupported
from .info import Checkpoint
from .run import Run

__all__ = ["CheckpointManager"]

_META = "orbax"
_DEFAULT = "default"
_WAY_OUT = "To go back, restore an earlier step, and train on from there."
_LIMITS = ("max_to_keep", "keep_period", "keep_time_interval")
_OPTIONS = (
    *("save_interval_steps", "save_on_steps", "should_save_fn", "save_decision_policy"),
    *(*_LIMITS, "best_fn", "best_mode", "keep_checkpoints_without_metrics", "preservation_policy"),
    *("read_only", "enable_async_checkpointing"),
    # These ask for what the daemon always does.
    *("create", "cleanup_tmp_directories", "enable_background_delete"),
)


class _NoSuchStep(NotFound, FileNotFoundError):
    """Programs that were written for Orbax catch FileNotFoundError."""


class _NoSuchItem(NotFound, KeyError):
    __str__ = NotFound.__str__


class _Step(NamedTuple):
    """A saved step, with the fields that Orbax's policies read and the checkpoint's id."""

    step: int
    time: datetime.datetime
    metrics: Any
    id: int = 0


def _refuse(owner: str, names: Collection[str]) -> None:
    if names:
        raise Unsupported(f"ckptd.orbax does not serve {', '.join(names)} of {owner}; leave it out")


def _check_fields(options: Any, served: Collection[str]) -> None:
    _refuse(type(options).__name__, [n for n in trees.changed_fields(options) if n not in served])


def _given(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name, value in arguments.items() if value is not None]


def _as_json(value: Any) -> Any:
    def listed(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise Unsupported(f"{type(array).__qualname__} cannot be saved as JSON")
        return array.tolist()

    return json.loads(json.dumps(value, default=listed))


def _numbers(metrics: Any) -> dict[str, float]:
    """The numbers in a tree of metrics, by their paths joined with dots."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "metric": value
        for path, value in jax.tree_util.tree_leaves_with_path(metrics)
        if isinstance(value, int | float)
    }


def _notes(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `save` has recorded in the checkpoint's metadata."""
    if _META not in checkpoint.meta:
        raise Mismatch(f"{checkpoint} was not saved by ckptd.orbax; read it with Run.load")
    return dict(json.loads(checkpoint.meta[_META]))


def _utc(seconds: float | None = None) -> datetime.datetime:
    zone = datetime.timezone.utc
    return (
        datetime.datetime.fromtimestamp(seconds, zone) if seconds else datetime.datetime.now(zone)
    )


def _is_json(args: Any, kinds: tuple[type, type, type]) -> bool:
    """Whether `args` is of the first of `kinds`, the class for JSON. Raises Unsupported unless
    it is of one of them."""
    if type(args) not in kinds:
        served = ", ".join(kind.__name__ for kind in kinds)
        raise Unsupported(f"ckptd.orbax does not serve {type(args).__name__}, only {served}")
    _check_fields(args, ["item"])
    return type(args) is kinds[0]


_SAVES = ocp.args.JsonSave, ocp.args.StandardSave, ocp.args.PyTreeSave
_RESTORES = ocp.args.JsonRestore, ocp.args.StandardRestore, ocp.args.PyTreeRestore


class CheckpointManager:
    """Takes a run's name or a Run where Orbax's takes a directory."""

    def __init__(
        self,
        run: str | Run,
        *,
        options: ocp.CheckpointManagerOptions | None = None,
        metadata: Mapping[str, Any] | None = None,
        item_names: Sequence[str] | None = None,
        **others: Any,
    ) -> None:
        _refuse("CheckpointManager", _given(others))
        if jax.process_count() > 1:
            raise Unsupported("ckptd.orbax does not serve jax.distributed, only one process")
        self.run = as_run(run)
        if isinstance(run, str) and not os.path.isabs(run):  # to Orbax's users it is a path
            self.run._site.lineage = Lineage(self.run._name, False, False, by_folder=True)
        self._options = options = options or ocp.CheckpointManagerOptions()
        _check_fields(options, _OPTIONS)
        limits = [name for name in _LIMITS if getattr(options, name) is not None]
        if options.preservation_policy and limits:
            raise Invalid(f"give either preservation_policy or {limits[0]}, not both")
        self._limited = options.preservation_policy or options.max_to_keep is not None
        self._when = options.save_decision_policy or (
            their_manager._get_default_save_decision_policy(options)
        )
        self._which = options.preservation_policy or (
            their_manager._get_default_preservation_policy(options)
        )
        self._metadata = _as_json(dict(metadata or {}))
        self._item_names = item_names
        self._keeper = Keeper(self.run, _META)
        self._steps: list[_Step] = []
        self._newest: Checkpoint | None = None
        self._is_training = False  # `save` or `should_save` has been called
        self._resumed = -1  # the furthest step that was restored before training began
        self._restored: Checkpoint | None = None  # the latest restore, until a save follows
        # A rollback or a restart hides the steps after this one, until a save abandons them.
        self._cut: float = math.inf
        if not options.read_only and self.run._finder.restarts(None):
            self._cut = -1
        self.reload()
        if not self._newest:
            self._check_name()

    def _check_name(self) -> None:
        """A program that still passes its directory must not take it for empty."""
        name = self.run.name
        if "://" in name or os.path.isdir(name) and ocp.utils.checkpoint_steps_paths(name):
            raise Invalid(
                f"{name} looks like Orbax's directory, but is taken as the name of an empty run; "
                "choose another name, and save there once what Orbax's manager restores"
            )
        if name != os.path.normpath(name):
            raise Invalid(
                f'"{name}" is taken as a run\'s name, not as a path, and would be another run than '
                f'"{os.path.normpath(name)}"; pass that, or a plain name'
            )

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def reload(self) -> None:
        """Waits for any save, and sees what other processes and the run's policy have done."""
        self._keeper.settle()
        listed = self._keeper.listing.refresh(to_train=not self._options.read_only)
        if listed and listed[-1].step < 0:  # its commit object is garbled
            raise Damaged(
                f"the newest checkpoint, {listed[-1]}, is damaged. To go back to the one before, "
                f"run `ckpt rm {self.run.name}@{by_id(listed[-1])} --remote {self.run.mirror}`"
            )
        self._settle()

    def _settle(self) -> None:
        """As `reload`, without asking the mirror."""
        try:
            self._keeper.settle()
        finally:
            line = [each for each in on_line(self._keeper.listing.known()) if each.step >= 0]
            self._newest = line[-1] if line else None
            listed = [each for each in line if each.step <= self._cut]
            self._steps = [
                _Step(step, _utc(each.time), _notes(each)["metrics"], each.id)
                for step, each in sorted({each.step: each for each in listed}.items())
            ]
            if listed:  # as in Orbax, the first root metadata stays
                self._metadata = _notes(listed[-1])["root_metadata"] or self._metadata

    def all_steps(self, read: bool = False) -> list[int]:
        if read:
            self.reload()
        return [each.step for each in self._steps]

    def latest_step(self) -> int | None:
        return self._steps[-1].step if self._steps else None

    def best_step(self) -> int | None:
        if self._options.best_fn is None:
            return self.latest_step()
        ranked = self._ranked(self._steps)
        return ranked[-1].step if ranked else None

    def _ranked(self, steps: list[_Step]) -> list[_Step]:
        """The steps that have metrics, from worst to best by `best_fn`."""
        if (best_fn := self._options.best_fn) is None:
            return []
        scored = [each for each in steps if each.metrics is not None]
        reverse = self._options.best_mode == "min"
        return sorted(scored, key=lambda each: best_fn(each.metrics), reverse=reverse)

    def reached_preemption(self, step: int) -> bool:
        return bool(ocp.utils.reached_preemption(step))

    def _note_training(self, step: int) -> None:
        """An evaluator's manager looks like a trainer's until it is offered a step. So this is
        where a wrong start is refused, and where a restore turns out to have been a rollback."""
        restored, latest = self._restored, self.latest_step()
        if not self._is_training and self._newest:
            check_project(self.run, self._newest)
        if not self._is_training and latest is None:
            self.run._finder.start_fresh()
        is_blind = not (self.run.restored or self.run._site.lineage.has_saved)
        if is_blind and latest and 0 < step < latest:  # some programs offer step 0, then restore
            raise Conflict(
                f'run "{self.run.name}" is at step {latest}, and this program is at step {step} '
                "without having restored any. Restore first, give the run another name, or "
                "begin again with Run(restart=True)"
            )
        if restored and restored.step == latest and not restored.healthy:
            raise Damaged(f"{restored} holds NaN or infinity. {_WAY_OUT}")
        if restored and latest and restored.step <= step < latest:
            self._cut = restored.step
            self._settle()
            if self._is_training or restored.step != self._resumed:
                self.run._finder.note_resumed(restored)
        self._is_training = True

    def should_save(self, step: SupportsIndex) -> bool:
        step = operator.index(step)
        if not self._options.read_only:
            self._note_training(step)
        latest = self.latest_step()
        if latest is not None and step < latest and not self._options.read_only:
            message = f"{self.run.name}@{latest} exists, so no earlier step is saved; restore it"
            warnings.warn(message, stacklevel=2)
        if self._options.read_only or latest is not None and step <= latest:
            return False
        saving = self.is_saving_in_progress()
        context = ocp.checkpoint_managers.DecisionContext(
            is_saving_in_progress=saving,
            in_progress_step=latest if saving else None,
            reached_preemption=self.reached_preemption(step),
            multiprocessing_options=self._options.multiprocessing_options,
            cancel_in_progress_save=lambda: None,  # the daemon finishes what it has taken
        )
        return bool(self._when.should_save(_Step(step, _utc(), None), self._steps, context=context))

    def save(
        self,
        step: SupportsIndex,
        *,
        args: Any = None,
        metrics: Any = None,
        force: bool = False,
        custom_metadata: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> bool:
        """Whether it saved. Returns once the state is copied, and may be donated."""
        _refuse("save", _given(others))
        step, items = operator.index(step), self._items(args)
        as_json = [name for name, item in items.items() if _is_json(item, _SAVES)]
        if not force and not self.should_save(step):
            return False
        self._check_writable()
        self._settle()
        if force:
            self._note_training(step)
        if step in self.all_steps():
            raise their_manager.StepAlreadyExistsError(f"{self.run.name}@{step} already exists")
        tree = {n: (_as_json if n in as_json else trees.plain)(a.item) for n, a in items.items()}
        metrics = _as_json(metrics)
        notes = {
            "composite": isinstance(args, ocp.args.Composite),
            "items": {name: "json" if name in as_json else "tree" for name in items},
            "metrics": metrics,
            "custom_metadata": _as_json(dict(custom_metadata or {})),
            "root_metadata": self._metadata,
        }
        meta: dict[str, Any] = {_META: json.dumps(notes)}
        new = _Step(step, _utc(), metrics)
        kept = self._preserved(new)
        if best := self._ranked([*kept, new])[-1:]:
            meta["best_step"] = best[0].step
        tags = [_META] if new in self._to_tag([*kept, new]) else []
        save = self.run.save(step, tree, metrics=_numbers(metrics), meta=meta, tags=tags)
        self._restored, self._cut = None, math.inf
        self._retain(new._replace(id=save.id), kept)
        if not self._options.enable_async_checkpointing:
            self._settle()
        return True

    def _items(self, args: Any) -> dict[str, Any]:
        if args is None:
            raise Invalid("pass args=, such as ocp.args.StandardSave(state)")
        if isinstance(args, ocp.args.Composite):
            return dict(args.items())
        if self._item_names:
            raise Invalid("a manager with item_names takes args=ocp.args.Composite(...)")
        return {_DEFAULT: args}

    def _check_writable(self) -> None:
        if self._options.read_only:
            raise Invalid(f'the manager of run "{self.run.name}" is read_only')

    def _preserved(self, new: _Step) -> list[_Step]:
        """The earlier steps that Orbax's policy keeps, once there is `new`."""
        context = ocp.checkpoint_managers.PreservationContext()
        verdicts = self._which.should_preserve([*self._steps, new], context=context)
        return [each for each, stays in zip(self._steps, verdicts[:-1], strict=True) if stays]

    def _to_tag(self, kept: list[_Step]) -> list[_Step]:
        """With no limit Orbax keeps every step, and tagging them all would leave the run's policy
        nothing to do. Then only the best and the steps on `keep_period` are tagged."""
        if self._limited:
            return kept
        period = self._options.keep_period
        return [*self._ranked(kept)[-1:], *(s for s in kept if period and s.step % period == 0)]

    def _retain(self, new: _Step, earlier: list[_Step]) -> None:
        """The new step stays even if the policy would drop it, since the job resumes from it."""
        steps, kept = [*self._steps, new], [*earlier, new]
        keep = {each.id for each in self._to_tag(kept)}
        self._keeper.start(new.id, keep, {s.id for s in steps} - {s.id for s in kept})
        self._steps = kept if self._keeper.removes else steps

    def _checkpoint(self, step: SupportsIndex) -> Checkpoint:
        self._keeper.settle()
        try:
            return describe(self.run, str(operator.index(step)))
        except NotFound as error:
            raise _NoSuchStep(str(error)) from None

    def restore(self, step: SupportsIndex | None = None, *, args: Any = None, **others: Any) -> Any:
        """The item, or a Composite of them. A step of None is the latest."""
        _refuse("restore", _given(others))
        checkpoint = self._to_restore(step)
        notes = _notes(checkpoint)
        composite = isinstance(args, ocp.args.Composite)
        if args is not None and composite != notes["composite"]:
            raise Mismatch(f"{checkpoint} was saved {'without' if composite else 'with'} Composite")
        likes = dict.fromkeys(notes["items"])
        if args is not None and (items := self._items(args)):
            likes = {n: self._template(checkpoint, n, item) for n, item in items.items()}
        with advising(_WAY_OUT):
            tree = self.run.load(
                by_id(checkpoint),
                like={name: trees.plain(like) for name, like in likes.items()},
                only=[glob.escape(name) for name in likes],
            )
        self._restored = checkpoint
        if not self._is_training and checkpoint.step > self._resumed:
            self._note_resumed(checkpoint, likes)
        restored = {name: trees.dressed(like, tree[name], name) for name, like in likes.items()}
        return ocp.args.Composite(**restored) if notes["composite"] else restored[_DEFAULT]

    def _note_resumed(self, checkpoint: Checkpoint, likes: dict[str, Any]) -> None:
        """Tells the run and the user that training goes on from `checkpoint`. Only the furthest
        restore counts, since another may be just a look at an old step, such as the best."""
        if self._options.read_only:
            return
        with opening(self.run, by_id(checkpoint)) as opened:
            plain = {name: trees.plain(like) for name, like in likes.items()}
            changed = list(changes(plain, opened.root(), ()))
        self._resumed = checkpoint.step
        self.run._finder.note_resumed(checkpoint, changed)

    def _to_restore(self, step: SupportsIndex | None) -> Checkpoint:
        if step is None:
            self.reload()
            if not self._steps:
                raise _NoSuchStep(f'run "{self.run.name}" has no checkpoint')
            return to_resume([self._checkpoint(self._steps[-1].step)], False, _WAY_OUT)
        checkpoint = self._checkpoint(step)
        if checkpoint.nan_count:
            warnings.warn(f"{checkpoint} holds NaN. {_WAY_OUT}", stacklevel=3)
        return checkpoint

    @staticmethod
    def _template(checkpoint: Checkpoint, name: str, args: Any) -> Any:
        kinds = _notes(checkpoint)["items"]
        if name not in kinds:
            raise _NoSuchItem(f'{checkpoint} has no item "{name}"; it has {", ".join(kinds)}')
        if args is None:
            return None
        if _is_json(args, _RESTORES) != (kinds[name] == "json"):
            raise Mismatch(f'"{name}" of {checkpoint} was not saved for {type(args).__name__}')
        return None if kinds[name] == "json" else args.item

    def item_metadata(self, step: SupportsIndex) -> Any:
        """Shapes and dtypes, without reading an array. That of a JSON item is None."""
        checkpoint = self._checkpoint(step)
        notes = _notes(checkpoint)
        with opening(self.run, by_id(checkpoint)) as opened:
            nodes = opened.root().children
        items = dict.fromkeys(notes["items"]) | {
            node.name: build_default_tree_metadata(trees.metadata(node))
            for node in nodes
            if notes["items"][node.name] == "tree"
        }
        return ocp.args.Composite(**items) if notes["composite"] else items[_DEFAULT]

    def metrics(self, step: SupportsIndex) -> Any:
        return next((each.metrics for each in self._steps if each.step == step), None)

    def metadata(self, step: SupportsIndex | None = None) -> Any:
        """A step's StepMetadata, or the RootMetadata."""
        if step is None:
            return ocp.metadata.RootMetadata(custom_metadata=_as_json(self._metadata))
        checkpoint = self._checkpoint(step)
        return ocp.metadata.StepMetadata(
            item_metadata=self.item_metadata(step),
            metrics=_notes(checkpoint)["metrics"] or {},
            commit_timestamp_nsecs=round(checkpoint.time * 1e9),
            custom_metadata=_notes(checkpoint)["custom_metadata"],
        )

    def delete(self, step: SupportsIndex) -> None:
        """Removes every save of the step, even if damaged. The mirror follows in the background."""
        self._check_writable()
        self._keeper.settle()
        listing, step = self._keeper.listing, operator.index(step)
        # The mirror is asked only if the store does not settle the matter.
        is_local = any(each.step == step for each in on_line(listing.known()))
        is_local &= all(each.step != step for each in listing.mirror_only)
        listed = listing.known() if is_local else listing.refresh()
        saves = [each for each in on_line(listed) if each.step == step]
        if not saves:
            raise _NoSuchStep(f'run "{self.run.name}" has no step {step}')
        for each in saves:
            self._keeper.remove(each)
        if not is_local:
            listing.refresh()
        if self._resumed == step:
            self._resumed = -1
        self._settle()

    def is_saving_in_progress(self) -> bool:
        return self._keeper.busy()

    def wait_until_finished(self) -> None:
        """Returns once every save is durable, retention is done and the mirror is up to date, or
        raises why not."""
        try:
            self._keeper.wait()
        finally:
            self._settle()

    def check_for_errors(self) -> None:
        if not self._keeper.busy():
            self._keeper.settle()

    def close(self) -> None:
        try:
            self.wait_until_finished()
        finally:
            self.run.close()
