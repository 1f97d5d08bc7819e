"""What becomes of per-rank state when another number of ranks restores it."""

from collections.abc import Iterator
from typing import NamedTuple

from .._native.library import PER_RANK_NOTE, PER_RANK_TYPE
from .keys import KeyPath, Patterns
from .stored import Stored


class Stranded(NamedTuple):
    path: KeyPath
    reason: str
    restored: bool = False
    fatal: bool = False


def with_first_ranks(node: Stored) -> Stored:
    """The joined tree in the shape of one rank's. Changes the tree."""
    if node.type == PER_RANK_TYPE and node.children:
        first = node.children[0]
        return first.altered(name=node.name, key=node.key, notes={PER_RANK_NOTE: "own"})
    if node.children:
        node.children = [with_first_ranks(child) for child in node.children]
    return node


def stranded(
    node: Stored, saved: int, now: int, per_rank: Patterns | None = None, path: KeyPath = ()
) -> Iterator[Stranded]:
    """Generators stay as the program seeded them: it alone knows which ranks should share a
    stream. Of a module's buffers rank 0's will do, as they do for DDP at every step.
    `per_rank` adds keys that the save did not mark, as one without a group does not."""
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
    """By its shape, since DCP hands over an object's state and not the object."""
    python = node.child("python")
    return python is not None and {c.name for c in python.children} == {"version", "words", "gauss"}
