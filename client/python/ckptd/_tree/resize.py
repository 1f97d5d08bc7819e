"""Decides what becomes of per-rank state, such as a data loader's, when the number of ranks that
restore a checkpoint differs from the number that saved it."""

from collections.abc import Iterator
from typing import NamedTuple

from .._native.library import PER_RANK_NOTE, PER_RANK_TYPE
from .keys import KeyPath, Patterns
from .stored import Stored


class Stranded(NamedTuple):
    """Per-rank state that has no exact counterpart at the new world size. With `restored`, every
    rank gets rank 0's; with `fatal`, a strict load fails."""

    path: KeyPath
    reason: str
    restored: bool = False
    fatal: bool = False


def with_first_ranks(node: Stored) -> Stored:
    """Replaces each dict by rank with the lowest rank's value, so that the tree has the shape that
    one rank saved. Changes the tree in place."""
    if node.type == PER_RANK_TYPE and node.children:
        first = node.children[0]
        return first.altered(name=node.name, key=node.key, notes={PER_RANK_NOTE: "own"})
    if node.children:
        node.children = [with_first_ranks(child) for child in node.children]
    return node


def stranded(
    node: Stored, saved: int, now: int, per_rank: Patterns | None = None, path: KeyPath = ()
) -> Iterator[Stranded]:
    """Yields the per-rank state in a tree that `saved` ranks wrote and `now` ranks restore.

    Random generators keep their present state, because only the program knows which ranks should
    share a stream. A module's buffers come from rank 0, as DDP has them at every step. `per_rank`
    names further keys, for a checkpoint that was saved without a group and so marks none."""
    sizes = f"saved with a world size of {saved}, and it is {now} now"
    note = node.notes.get(PER_RANK_NOTE)
    if _is_rng(node):
        yield Stranded(path, f"random generators {sizes}; they keep their present state")
    elif note == "first":
        yield Stranded(path, f"differed between ranks, {sizes}; all get rank 0's", restored=True)
    elif note or path and per_rank and per_rank.match(path):
        yield Stranded(path, f"per-rank state {sizes}", fatal=True)
    else:
        for child in node.children:
            yield from stranded(child, saved, now, per_rank, (*path, child.name))


def _is_rng(node: Stored) -> bool:
    """Recognises a ckptd.RNG by its keys, because DCP saves an object's state without its class."""
    python = node.child("python")
    return python is not None and {c.name for c in python.children} == {"version", "words", "gauss"}
