"""Who writes what. The plan follows from the outlines of the ranks' states, so it is made at the
first save and kept. Each save then compares only what several ranks hold, in one all-reduce."""

import collections
from collections.abc import Sequence

from .._native.client import Client
from .group import Deadline, Group
from .part import Part, digest_of

Outline = Sequence[Sequence[int]]

_SILENT = -(2**63)


class Shares:
    def __init__(self, outlines: Sequence[Outline], rank: int, peers: set[int]) -> None:
        """Of `peers`, which `rank` is among, one writes a box that several hold."""
        alike: dict[int, list[int]] = collections.defaultdict(list)
        for other, outline in enumerate(outlines):
            alike[id(outline)].append(other)
        holders: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        counts: collections.Counter[tuple[int, int]] = collections.Counter()
        sizes = {}
        for ranks in alike.values():
            near = [other for other in ranks if other in peers]
            for name, box, size in outlines[ranks[0]]:
                counts[name, 0] += len(ranks)
                if box:
                    counts[name, box] += len(ranks)
                    holders[name, box] += near
                    sizes[name, box] = size

        self._own = outlines[rank]
        shared = [key for key, count in counts.items() if count > 1]
        self._slots = {key: slot for slot, key in enumerate(shared)}
        self._names = [name for name, _ in shared]
        writers = _balance(holders, sizes)
        self._others_write = {
            index
            for index, (name, box, _) in enumerate(self._own)
            if box and writers[name, box] != rank
        }

    def apply(
        self, part: Part, client: Client, group: Group, deadline: Deadline
    ) -> Exception | None:
        """Collective. A failure on this rank is given back, for the next exchange to carry."""
        failure, count = None, len(self._slots)
        numbers = [_SILENT] * (2 * count)
        try:
            for slot, digest in self._digests(part, client):
                numbers[slot], numbers[count + slot] = digest, -digest
        except Exception as error:
            failure = error
        highest = group.maximum(numbers, deadline) if count else []
        differing = {
            name for slot, name in enumerate(self._names) if highest[slot] != -highest[count + slot]
        }
        indexes = {index for index, entry in enumerate(self._own) if entry[0] in differing}
        part.settle(indexes, self._others_write)
        return failure

    def _digests(self, part: Part, client: Client) -> list[tuple[int, int]]:
        digests, slots, tensors = [], [], []
        for (entry, _), (name, box, _) in zip(part.rows, self._own, strict=True):
            if (slot := self._slots.get((name, 0))) is not None:
                own = entry.own or bool(entry.elements and entry.elements.own)
                digests.append((slot, digest_of((entry.facts, entry.ties, own))))
            if box and (slot := self._slots.get((name, box))) is not None:
                if entry.elements and entry.elements.trusted:
                    digests.append((slot, 0))
                else:
                    slots.append(slot)
                    tensors.append(entry)
        return digests + list(zip(slots, part.digests(client, tensors), strict=True))


def _balance(
    holders: dict[tuple[int, int], list[int]], sizes: dict[tuple[int, int], int]
) -> dict[tuple[int, int], int]:
    """What only one rank holds goes first, then the largest, each to the least loaded holder."""
    loads: collections.Counter[int] = collections.Counter()
    writers = {}
    for key in sorted(holders, key=lambda key: (len(holders[key]) > 1, -sizes[key])):
        if holders[key]:
            writers[key] = writer = min(holders[key], key=loads.__getitem__)
            loads[writer] += sizes[key]
    return writers
