"""Sends a DeepSpeed engine's checkpoints to a run, and loads them from there.

DeepSpeed finds a checkpoint by its folder and its tag, so each checkpoint records both."""

import contextlib
import copy
import functools
import inspect
import json
import os
from typing import Any

from ._native.versions import import_supported

import_supported("torch")

import torch.distributed

from ._adapters import deepspeed_engine
from ._adapters.base import advising, as_run, by_id, on_line, read_healthy, resuming, to_resume
from ._adapters.fork import has_started, other_run, run_named
from ._adapters.keeper import Keeper
from ._adapters.listing import Listing
from ._adapters.parts import find, start_fresh
from ._native.options import Metrics
from ._ranks.group import Deadline
from .errors import Invalid, Mismatch
from .info import Checkpoint
from .run import Run

__all__ = ["attach"]

_META = "deepspeed"
_NEWEST = None, "healthy"  # the tags that ask for no checkpoint in particular
_WAY_OUT = 'To go back to the newest sound checkpoint, pass tag="healthy".'


def attach(engine: Any, run: str | Run) -> Run:
    """Makes the engine's `save_checkpoint` and `load_checkpoint` use `run`. Every rank calls it.
    Gives the Run, whose group is now all ranks."""
    deepspeed_engine.check(engine)
    if "save_checkpoint" in vars(engine):
        raise Invalid("this engine is already attached to a run")
    run = run if isinstance(run, Run) else as_run(run)
    run._join(torch.distributed.group.WORLD)
    attachment = _Attachment(engine, run)
    engine.save_checkpoint, engine.load_checkpoint = attachment.save, attachment.load
    return run


def _spellings(folder: Any) -> list[str]:
    """A job that has moved may keep either its relative path or its absolute one."""
    return [os.path.normpath(folder), os.path.abspath(folder)]


def _label(checkpoint: Checkpoint) -> dict[str, Any]:
    if _META not in checkpoint.meta:
        raise Mismatch(f"{checkpoint} is not a DeepSpeed engine's; use another run's name")
    return dict(json.loads(checkpoint.meta[_META]))


class _Attachment:
    def __init__(self, engine: Any, run: Run) -> None:
        self._engine, self._run = engine, run
        # A copy has its own connection and no group, so the program may close either at any time.
        self._keeper = Keeper(copy.copy(run), _META)

    def save(
        self,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        metrics: Metrics = None,
    ) -> bool:
        step, may_overwrite = self._engine.global_steps, tag is not None
        tag = f"global_step{step}" if tag is None else str(tag)
        label = {"folder": _spellings(save_dir), "tag": tag, "latest": bool(save_latest)}
        files = deepspeed_engine.capture(self._engine, tag, client_state, exclude_frozen_parameters)
        save = self._run.save(step, files.tree, metrics=metrics, meta={_META: json.dumps(label)})
        if may_overwrite and self._run._leads:
            self._keeper.supersede(save.id, _META)
        return True

    def load(self, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        engine, run, own_load = self._engine, self._run, type(self._engine).load_checkpoint
        given = inspect.signature(own_load).bind(engine, load_dir, tag, *args, **kwargs).arguments
        options = dict(list(given.items())[3:])
        tag = None if tag is None else str(tag)

        def noting(source: Checkpoint | str) -> Any:
            """Weights alone do not continue a checkpoint, so they give no right to replace one."""
            if options.get("load_module_only"):
                return contextlib.nullcontext()
            return resuming(run, source, [engine.optimizer])

        def read(checkpoint: Checkpoint) -> dict[str, Any]:
            with noting(checkpoint):
                own_tag = _label(checkpoint)["tag"]
                holder = run_named(run, checkpoint.run)
                return deepspeed_engine.load(engine, holder, checkpoint, own_tag, **options)

        if tag and (other := other_run(run, tag)) and not self._candidates(load_dir, tag)[0]:
            if options.get("load_module_only") or not has_started(
                run, *other, Listing(run).together()
            ):
                run.restored = checkpoint = find(run_named(run, other[0]), other[1])
                return f"{checkpoint.run}@{by_id(checkpoint)}", read(checkpoint)
            tag = None
        if tag in _NEWEST and run._finder.restarts(None):
            return None, None
        found, is_from_folder = self._candidates(load_dir, tag)
        if self._prefers_files(load_dir, tag, found if is_from_folder else []):
            with noting(str(load_dir)):
                return tuple(own_load(engine, load_dir, tag, **options))
        if tag in _NEWEST and not found:
            start_fresh(run)
            return None, None
        if tag == "healthy":
            checkpoint, state = read_healthy(lambda: self._candidates(load_dir, tag)[0], read)
        else:
            if tag is None:
                checkpoint = to_resume(found, False, _WAY_OUT)
            else:  # what is no tag of DeepSpeed's may be one of the run's names, such as "best"
                checkpoint = found[-1] if found else find(run, tag)
            with advising(_WAY_OUT):
                state = read(checkpoint)
        run.restored = checkpoint
        return f"{run.name}@{by_id(checkpoint)}", state

    def _candidates(self, folder: Any, tag: str | None) -> tuple[list[Checkpoint], bool]:
        """The checkpoints that `tag` may mean, and whether they were saved to `folder`. If none
        was, the job has moved, and all count."""
        labelled = [(each, _label(each)) for each in Listing(self._run).together()]
        if tag in _NEWEST:
            found = [(each, label) for each, label in labelled if label["latest"]]
        else:
            found = [(each, label) for each, label in labelled if label["tag"] == tag]
        there = [each for each, label in found if set(label["folder"]) & {*_spellings(folder)}]
        chosen = there or [each for each, _ in found]
        return on_line(chosen) or (chosen if tag not in _NEWEST else []), bool(there)

    def _prefers_files(self, folder: Any, tag: str | None, found: list[Checkpoint]) -> bool:
        """Whether the folder has DeepSpeed's own files, and the run has nothing in their place. A
        universal checkpoint takes the place of one that another number of ranks saved."""
        is_universal = self._engine.load_universal_checkpoint()
        if found and not (is_universal and found[-1].ranks != self._engine.world_size):
            return False
        name = tag or ("latest_universal" if is_universal else "latest")
        exists = functools.partial(os.path.exists, os.path.join(folder, name))
        return any(self._run._seat.gather("resume", exists, Deadline(None)))
