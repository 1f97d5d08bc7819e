"""Finds and reads a checkpoint that several ranks saved, for a framework's own loader."""

from collections.abc import Callable
from typing import TypeVar

from .._tree.read import Reader
from .._tree.resize import with_first_ranks
from .._tree.stored import Opened, Stored
from ..info import Checkpoint
from ..run import Run
from .base import by_id, describe

T = TypeVar("T")


def find(run: Run, which: str) -> Checkpoint:
    """The checkpoint that a name means. Collective if the run has a group."""
    if not run._group:
        return describe(run, which)
    with run._finder.search(run._group, None) as search:
        return search.choose(lambda: which, run._best_rule).info


def start_fresh(run: Run) -> None:
    """Raises Conflict where there are signs of earlier work. Collective if the run has a group."""
    if not run._group:
        return run._finder.start_fresh()
    with run._finder.search(run._group, None) as search:
        search.look()
        run._finder.start_fresh(search)


def read_together(
    run: Run, checkpoint: Checkpoint, plan: Callable[[Stored, Reader], Callable[[], T]]
) -> T:
    """Collective over the run's group, and a failure on one rank is raised on all.

    `plan` asks the Reader for what this rank needs of the tree, and gives a function that makes the
    result once that has been read. The tree is the one that this rank saved. If the number of ranks
    has changed it is that of all ranks together, with rank 0's value wherever they differed."""

    def prepare(opened: Opened) -> tuple[Reader, Callable[[], T]]:
        reader = Reader(opened)
        finish = plan(with_first_ranks(opened.root()), reader)
        reader.check()
        return reader, finish

    with run._finder.search(run._seat, None) as search:
        reader, finish = search.prepare(search.choose(lambda: by_id(checkpoint), None), prepare)
        search.everywhere(reader.read)
        return search.everywhere(finish)
