"""Orbax's CheckpointManager over a run. Orbax's own policies decide what is saved and kept.

A checkpoint is a tree with a key for each item, "default" if there is only the unnamed one.
"""

import contextlib
import datetime
import glob
import inspect
import json
import math
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

from ._native.versions import import_supported

import_supported("jax", "orbax.checkpoint")

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_manager as their_manager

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
from ._adapters.orbax_items import Wanted, as_json, kind_of, to_store
from ._adapters.orbax_options import Rules, Step, refuse
from ._adapters.orbax_processes import SharedKeeper
from ._arrays.jax import _key_name
from ._native.lineage import Lineage
from ._ranks.group import Deadline, group_of
from ._tree.changes import changes
from ._tree.keys import Patterns
from ._tree.restore import Request
from ._tree.stored import Opened
from .errors import Conflict, Damaged, Invalid, Mismatch, NotFound
from .info import Checkpoint
from .run import Run

__all__ = ["CheckpointManager"]

_META = "orbax"
_DEFAULT = "default"
_NEW = 0  # in place of the id of a checkpoint that has yet to be saved
_WAY_OUT = "To go back, restore an earlier step, and train on from there."


class _NoSuchStep(NotFound, FileNotFoundError):
    """Programs that were written for Orbax catch FileNotFoundError."""


class _NoSuchItem(NotFound, KeyError):
    __str__ = NotFound.__str__


def _given(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name, value in arguments.items() if value is not None]


def _numbers(metrics: Any) -> dict[str, float]:
    """The numbers in a tree of metrics, by their paths joined with dots."""
    return {
        ".".join(str(_key_name(entry)) for entry in path) or "metric": value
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


class CheckpointManager:
    """Takes a run's name or a Run where Orbax's takes a directory.

    With several processes, all call the constructor, `save`, `restore` and `delete` together."""

    def __init__(
        self,
        run: str | Run,
        *,
        options: ocp.CheckpointManagerOptions | None = None,
        metadata: Mapping[str, Any] | None = None,
        item_names: Sequence[str] | None = None,
        **others: Any,
    ) -> None:
        refuse("CheckpointManager", _given(others))
        self._group = group = group_of("jax")
        self.run = run if isinstance(run, Run) and run._group is group else as_run(run)
        if isinstance(run, str) and not os.path.isabs(run):  # to Orbax's users it is a path
            self.run._site.lineage = Lineage(self.run._name, False, False, by_folder=True)
        self._options = options = options or ocp.CheckpointManagerOptions()
        self._rules = Rules(options)
        self._metadata = as_json(dict(metadata or {}))
        self._item_names = item_names
        self._shared: SharedKeeper | None = None
        if group.size > 1:
            self.run._join(group)
            self.run._lenient = True  # Orbax saves only process 0's copy of what is not sharded
            self._shared = SharedKeeper(self.run, _META)
        self._keeper = self._shared or Keeper(self.run, _META)
        self._steps: list[Step] = []
        self._newest: Checkpoint | None = None
        self._is_training = False  # `save` or `should_save` has been called
        self._resumed = -1  # the furthest step that was restored before training began
        self._restored: Checkpoint | None = None  # the latest restore, until a save follows
        # A rollback or a restart hides the steps after this one, until a save abandons them.
        self._cut: float = math.inf
        if not options.read_only and self.run._finder.restarts(None):
            self._cut = -1
        self._reload_together()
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

    def _reload_together(self) -> None:
        if self._shared:
            self._gather("reload", self._shared.settle)
            self._shared.listing.survey()
        self.reload()

    def _gather(self, call: str, work: Callable[[], Any]) -> list[Any]:
        return self._group.gather(call, work, Deadline(None))

    def _settle(self) -> None:
        """As `reload`, without asking the mirror."""
        try:
            self._keeper.settle()
        finally:
            line = [each for each in on_line(self._keeper.listing.known()) if each.step >= 0]
            self._newest = line[-1] if line else None
            listed = [each for each in line if each.step <= self._cut]
            self._steps = [
                Step(step, _utc(each.time), _notes(each)["metrics"], each.id)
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
        ranked = self._rules.ranked(self._steps)
        return ranked[-1].step if ranked else None

    def reached_preemption(self, step: int) -> bool:
        return bool(ocp.utils.reached_preemption(step))

    def _note_training(self, step: int) -> None:
        """An evaluator's manager looks like a trainer's until it is offered a step. So this is
        where a wrong start is refused, and where a restore turns out to have been a rollback."""
        restored, latest = self._restored, self.latest_step()
        if not self._is_training and self._newest:
            check_project(self.run, self._newest)
        has_remains = self._shared and self._shared.listing.has_remains
        if not self._is_training and latest is None and not has_remains:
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
        now = self.is_saving_in_progress(), self.reached_preemption(step)
        return self._rules.is_due(Step(step, _utc(), None), self._steps, *now)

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
        refuse("save", _given(others))
        step, items = operator.index(step), self._items(args)
        kinds = {name: kind_of(item) for name, item in items.items()}
        if not force and not self.should_save(step):
            return False
        # The processes' clocks and metrics may differ, so the first one's verdict counts.
        verdict = self._gather("save", lambda: self._verdict(step, metrics, force))[0]
        tree = {name: to_store(item, kinds[name], self._group) for name, item in items.items()}
        metrics = verdict["metrics"]
        notes = {
            "composite": isinstance(args, ocp.args.Composite),
            "items": kinds,
            "metrics": metrics,
            "custom_metadata": as_json(dict(custom_metadata or {})),
            "root_metadata": self._metadata,
        }
        meta = {_META: json.dumps(notes)} | verdict["meta"]
        tags = [_META] if _NEW in verdict["tag"] else []
        save = self.run.save(step, tree, metrics=_numbers(metrics), meta=meta, tags=tags)
        self._restored, self._cut = None, math.inf

        keep, drop = {save.id if id == _NEW else id for id in verdict["tag"]}, set(verdict["drop"])
        self._keeper.start(save, keep, drop)
        earlier = [each for each in self._steps if each.id not in drop or not self._keeper.removes]
        self._steps = [*earlier, Step(step, _utc(), metrics, save.id)]
        if not self._options.enable_async_checkpointing:
            self._settle()
        return True

    def _verdict(self, step: int, metrics: Any, force: bool) -> dict[str, Any] | None:
        """Raises if the step cannot be saved. On the first process, gives the ids to tag and to
        drop. The new step stays even if the policy would drop it, since the job resumes from it."""
        self._check_writable()
        self._settle()
        if force:
            self._note_training(step)
        if step in self.all_steps():
            raise their_manager.StepAlreadyExistsError(f"{self.run.name}@{step} already exists")
        if self._group.rank > 0:
            return None
        new = Step(step, _utc(), as_json(metrics), _NEW)
        ids = {_NEW, *(each.id for each in self._rules.preserved([*self._steps, new]))}
        kept = [each for each in (*self._steps, new) if each.id in ids]
        ranked = self._rules.ranked(kept)
        return {
            "metrics": new.metrics,
            "meta": {"best_step": ranked[-1].step} if ranked else {},
            "tag": [each.id for each in self._rules.to_tag(kept)],
            "drop": [each.id for each in self._steps if each.id not in ids],
        }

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

    def _checkpoint(self, step: SupportsIndex) -> Checkpoint:
        self._keeper.settle()
        step = operator.index(step)
        # Among several processes, the listing knows more than this node's store.
        listed = on_line(self._shared.listing.known()) if self._shared else []
        if saves := [each for each in listed if each.step == step]:
            return saves[-1]
        try:
            return describe(self.run, str(step))
        except NotFound as error:
            raise _NoSuchStep(str(error)) from None

    def restore(self, step: SupportsIndex | None = None, *, args: Any = None, **others: Any) -> Any:
        """The item, or a Composite of them. A step of None is the latest."""
        refuse("restore", _given(others))
        checkpoint = self._to_restore(step)
        notes = _notes(checkpoint)
        composite = isinstance(args, ocp.args.Composite)
        if args is not None and composite != notes["composite"]:
            raise Mismatch(f"{checkpoint} was saved {'without' if composite else 'with'} Composite")
        items = (args is not None and self._items(args)) or dict.fromkeys(notes["items"])
        for name, item in items.items():
            self._check_item(checkpoint, name, item)
        # Only the furthest restore is a resume, since another may be just a look at an old step.
        resumes = not (self._is_training or self._options.read_only)
        resumes &= checkpoint.step > self._resumed
        wanted: dict[str, Wanted] = {}
        changed: list[str] = []

        def request(opened: Opened) -> Request:
            root = opened.root()
            wanted.update({n: Wanted(n, item, root.child(n)) for n, item in items.items()})
            like = {name: each.like for name, each in wanted.items()}
            changed[:] = changes(like, root, ()) if resumes else ()
            only = Patterns([glob.escape(name) for name in items])
            skip = Patterns(self.run._skip + [key for each in wanted.values() for key in each.skip])
            return Request(like, False, only, skip, None, True, None, self._group.size)

        with advising(_WAY_OUT):
            tree = self.run._load(by_id(checkpoint), None, request, together=True)
        self._restored = checkpoint
        if resumes:
            self._resumed = checkpoint.step
            self.run._finder.note_resumed(checkpoint, changed)
        restored = {name: each.finish(tree) for name, each in wanted.items()}
        return ocp.args.Composite(**restored) if notes["composite"] else restored[_DEFAULT]

    def _to_restore(self, step: SupportsIndex | None) -> Checkpoint:
        if step is None or self._shared:
            self._reload_together()
        if step is None:
            if not self._steps:
                raise _NoSuchStep(f'run "{self.run.name}" has no checkpoint')
            return to_resume([self._checkpoint(self._steps[-1].step)], False, _WAY_OUT)
        checkpoint = self._checkpoint(step)
        if checkpoint.nan_count:
            warnings.warn(f"{checkpoint} holds NaN. {_WAY_OUT}", stacklevel=3)
        return checkpoint

    @staticmethod
    def _check_item(checkpoint: Checkpoint, name: str, args: Any) -> None:
        kinds = _notes(checkpoint)["items"]
        if name not in kinds:
            raise _NoSuchItem(f'{checkpoint} has no item "{name}"; it has {", ".join(kinds)}')
        if args is not None and kind_of(args) != kinds[name]:
            raise Mismatch(f'"{name}" of {checkpoint} was not saved for {type(args).__name__}')

    def item_metadata(self, step: SupportsIndex) -> Any:
        """Shapes and dtypes, without reading an array. An item that is no tree has None."""
        checkpoint = self._checkpoint(step)
        notes = _notes(checkpoint)
        with opening(self.run, by_id(checkpoint)) as opened:
            nodes = opened.root().children
        items = dict.fromkeys(notes["items"]) | {
            node.name: trees.metadata(node) for node in nodes if notes["items"][node.name] == "tree"
        }
        return ocp.args.Composite(**items) if notes["composite"] else items[_DEFAULT]

    def metrics(self, step: SupportsIndex) -> Any:
        return next((each.metrics for each in self._steps if each.step == step), None)

    def metadata(self, step: SupportsIndex | None = None) -> Any:
        """A step's StepMetadata, or the RootMetadata. Older releases have only the root's dict."""
        if "step" not in inspect.signature(ocp.CheckpointManager.metadata).parameters:
            return as_json(self._metadata)
        if step is None:
            return ocp.metadata.RootMetadata(custom_metadata=as_json(self._metadata))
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
        listing, step = self._keeper.listing, operator.index(step)
        saves: list[Checkpoint] = []

        def find() -> tuple[bool, bool]:
            self._keeper.settle()
            # The mirror is asked only if the store does not settle the matter.
            is_local = any(each.step == step for each in on_line(listing.known()))
            is_local &= all(each.step != step for each in listing.mirror_only)
            listed = listing.known() if is_local else listing.refresh()
            saves.extend(each for each in on_line(listed) if each.step == step)
            return bool(saves), is_local

        def remove() -> None:
            for each in saves:
                with contextlib.suppress(NotFound):  # another process was quicker
                    self._keeper.remove(each)

        found, is_local = zip(*self._gather("delete", find), strict=True)
        if not any(found):
            raise _NoSuchStep(f'run "{self.run.name}" has no step {step}')
        self._gather("delete", remove)
        if self._shared:
            self._shared.listing.forget(step)
        if not all(is_local):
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
