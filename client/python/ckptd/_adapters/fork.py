"""Lets an adapter start its run from another run's checkpoint, named as "base@1200".

Nothing is copied: the ranks read that checkpoint where it is, in their stores or on the mirror, and
the first save records it as the run's source."""

import copy
import json
import os
from collections.abc import Sequence
from typing import Any

from .._native.library import c_text
from .._native.lineage import Lineage
from .._native.site import Site
from ..errors import Conflict
from ..info import Checkpoint
from ..run import Run


def other_run(run: Run, asked: str) -> tuple[str, str] | None:
    """The name and the `which` of "NAME@WHICH", unless that is the run itself or a path."""
    name, _, which = asked.partition("@")
    is_path = os.path.exists(asked) or "://" in name
    return (name, which) if name and which and name != run.name and not is_path else None


def run_named(run: Run, name: str) -> Run:
    """`run`, or a Run like it for reading another, with the same store, mirror and group."""
    if name == run.name:
        return run
    other, site = copy.copy(run), run._site
    other.name, other._name, other._policy = name, c_text(name, "a run's name"), []
    lineage = Lineage(other._name, False, False)
    other._site = Site(name, other._name, site._options, site.mirror, lineage, overlap=False)
    other._group = run._group
    return other


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(json.loads(checkpoint.json).get("lineage", {}).get("forked_from", {}))


def is_from_other_run(run_name: str, checkpoint: Checkpoint) -> bool:
    """Whether another run saved it, so that the ids and steps which it names are that run's."""
    return checkpoint.run != run_name or _source(checkpoint).get("copy_id") == checkpoint.id


def has_started(run: Run, name: str, which: str, listed: Sequence[Checkpoint]) -> bool:
    """Whether the run has been forked from there already, and so is to go on from its newest: a
    requeued job runs the same line again. Collective if the run has a group."""
    if run._finder.restarts(None) or not listed:
        return False
    source = _source(listed[-1])
    if source.get("run") == name and (not which.isdigit() or source["step"] == int(which)):
        return True
    raise Conflict(
        f'run "{run.name}" is at step {listed[-1].step}, and did not start from {name}@{which}. '
        "Give the fork another name, or begin again with Run(restart=True)"
    )
