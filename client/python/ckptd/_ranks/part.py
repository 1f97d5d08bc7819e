"""One rank's state, flattened, with a list of what is in it for the ranks to compare.

Two ranks agree on an entry if its facts are equal, and for a tensor that both hold the same box
of, its elements too. What they agree on is written by one of them. Anything else is noted as the
rank's own, so that joining the parts drops nothing."""

import ctypes
import hashlib
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from .._arrays.base import Boxes, Memory, Source
from .._native.client import Client
from .._native.library import DICT, PER_RANK_NOTE, SET, c_array, library
from .._tree.flatten import Flattened, Node
from .._tree.forms import Branch, Stateful
from .._tree.keys import KeyPath, Patterns
from ..rng import RNG

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def digest_of(value: object) -> int:
    """Of its repr; below 2**62."""
    text = repr(value).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 2


@dataclass(slots=True)
class Elements:
    """What a tensor and its ties name."""

    node: Node
    boxes: list[Memory]
    first: "Entry"
    lots: list[list[Memory]]  # the boxes, split by the ranks that hold them; each has one writer
    trusted: bool  # the framework guarantees that the ranks' copies are equal
    own: bool = False  # under some name, it belongs to this rank alone


@dataclass(slots=True)
class Entry:
    path: KeyPath
    facts: object
    owner: object
    node: Node = None
    end: int = 0  # the index after the last entry below it
    own: bool = False
    elements: Elements | None = None
    ties: list[KeyPath] = field(default_factory=list)

    @property
    def written(self) -> Elements | None:
        """The elements that are stored under this name."""
        return self.elements if self.elements and self.elements.first is self else None


class Part(Flattened):
    _alone = False

    def __init__(self, skip: Patterns, per_rank: Patterns, lenient: bool = False) -> None:
        """With `lenient`, another number of ranks gets rank 0's copy of whatever differs."""
        super().__init__(skip)
        self.entries: list[Entry] = []
        self.rows: list[tuple[Entry, list[Memory]]] = []  # what each row of the outline stands for
        self._lenient = lenient
        self._per_rank = per_rank
        self._elements: dict[Hashable, Elements] = {}
        self._tensor_count = 0
        self._listing = True

    def outline(self) -> list[list[int]]:
        """A row for each entry, or for each of its lots: a name, a box and a size. Only elements
        that are stored have a box."""
        self.rows = [
            (entry, lot)
            for entry in self.entries
            for lot in (entry.written.lots if entry.written else [[]])
        ]
        outline = []
        for entry, lot in self.rows:
            box = 0
            if size := sum(each[0].size_bytes for each in lot):
                box = digest_of([(each[0].start, each[0].shape) for each in lot]) >> 14
            outline.append([digest_of(entry.path), box + bool(size), size])
        return outline

    def digests(self, client: Client, entries: list[Entry]) -> list[int]:
        """Of the elements of tensors; each below 2**62."""
        every = [entry.elements for entry in entries if entry.elements]
        in_host = [all(box[2] is None for box in elements.boxes) for elements in every]
        nodes = [elements.node for elements, host in zip(every, in_host, strict=True) if host]
        found = (ctypes.c_uint64 * len(nodes))()
        arguments = self.handle, c_array(ctypes.c_void_p, nodes), len(nodes), found
        client.call(library().digest, *arguments)
        of_host, of_devices = iter(found), iter(list[int]())
        if not all(in_host):
            from .._arrays.torch_digest import device_digests

            rest = [each for each, host in zip(every, in_host, strict=True) if not host]
            of_devices = iter(device_digests([[box[3] for box in each.boxes] for each in rest]))
        return [next(of_host) >> 2 if host else next(of_devices) for host in in_host]

    def settle(self, differing: set[int], others_write: set[int]) -> None:
        """Both are indexes of rows."""
        entries, differ = self.entries, {id(self.rows[row][0]) for row in differing}
        for index, entry in enumerate(entries):
            if id(entry) in differ:
                self._make_own(entry, entries[index : entry.end])
        end = 0
        for index, entry in enumerate(entries):
            if index >= end and (entry.own or entry.elements and entry.elements.own):
                end = entry.end
                first = _is_buffer(entry) or self._lenient and entry.facts != "own"
                self._note(entry.node, {PER_RANK_NOTE: "first" if first else "own"})

        left_out = {id(self.rows[row][1]) for row in others_write}
        for elements in self._elements.values():
            lots = [lot for lot in elements.lots if elements.own or id(lot) not in left_out]
            if not lots:
                self._lib.omit(self.handle, elements.node)
            elif len(elements.lots) > 1:
                for box in (box for lot in lots for box in lot):
                    self._lib.add_shard(self.handle, elements.node, self._packer.pack(box))

    @staticmethod
    def _make_own(entry: Entry, below: list[Entry]) -> None:
        entry.own = True
        for each in below:
            if each.elements:
                each.elements.own = True

    def _open(self, facts: object) -> int:
        index = len(self.entries)
        self.entries.append(Entry(tuple(self._path), facts, self._owner, None, index + 1))
        return index

    def _close(self, index: int, node: Node, own: bool = False) -> Node:
        entry = self.entries[index]
        entry.node, entry.end = node, len(self.entries)
        if own or self._per_rank and self._per_rank.match(entry.path):
            self._make_own(entry, self.entries[index:])
            del self.entries[index + 1 :]
            entry.facts, entry.end = "own", index + 1
        return node

    def _fold(self, index: int, ordered: bool = True) -> None:
        """Plain data is compared as one value."""
        entry, below = self.entries[index], self.entries[index + 1 :]
        depth = len(entry.path)
        facts = [repr((e.path[depth:], e.facts) if ordered else e.facts) for e in below]
        entry.facts = entry.facts, digest_of(facts if ordered else sorted(facts))
        entry.own |= any(each.own for each in below)
        entry.end = index + 1
        del self.entries[index + 1 :]

    def _scalar(self, value: Any, type_name: Any) -> Node:
        node = super()._scalar(value, type_name)
        if not self._listing:
            return node
        return self._close(
            self._open((type_name, hex(value) if type(value) is int else value)), node
        )

    def _branch(self, value: object, form: Branch) -> Node:
        if not self._listing:
            return super()._branch(value, form)
        keyed, tensors = form.kind >= DICT, self._tensor_count
        index = self._open((form.kind, None if keyed else len(form.items)))
        node = super()._branch(value, form)
        if not keyed and tensors == self._tensor_count:
            self._fold(index, ordered=form.kind != SET)
        return self._close(index, node)

    def _stateful(self, value: object, form: Stateful) -> Node:
        index, tensors = len(self.entries), self._tensor_count
        node = super()._stateful(value, form)
        if index == len(self.entries):
            return node
        if tensors == self._tensor_count:
            self._fold(index)
        return self._close(index, node, own=_is_per_rank(value))

    def _note_names(self, optimizer: Node, names: str) -> None:
        """Optimizers of different parameters, as in a pipeline, are each their rank's own."""
        super()._note_names(optimizer, names)
        entry = next((each for each in self.entries if each.node == optimizer), None)
        if entry and not entry.own:
            entry.facts = entry.facts, names

    def _key(self, key: Any) -> Node:
        listing, self._listing = self._listing, False
        node = super()._key(key)
        self._listing = listing
        return node

    def _note(self, node: Node, notes: dict[str, Any]) -> None:
        listing, self._listing = self._listing, False
        super()._note(node, notes)
        self._listing = listing

    def tensor(self, source: Source) -> Node:
        memory = source[0]
        layout, held = memory[0], memory[3] if type(memory[3]) is Boxes else None
        boxes: list[Memory] = [memory] if held is None else held
        lots = _lots(held) if held and held.holders else [boxes]
        if len(lots) > 1:  # the node starts with an empty box, and `settle` adds those to write
            empty = layout._replace(shape=(0,) * len(layout.shape), strides=None)
            source = (empty, 0, None, held), source[1], source[2]
        node = self._new_tensor(source, boxes[1:] if len(lots) == 1 else ())
        self._tensor_count += 1
        if not boxes:  # this rank holds nothing of it, and so has no say
            self._lib.omit(self.handle, node)
            return node
        index = self._open((layout.dtype, layout.global_shape or layout.shape, held is not None))
        entry = self.entries[index]
        identity = held and held.identity or (self._packer.pack(memory) if memory[1] else id(entry))
        if elements := self._elements.get(identity):
            elements.first.ties.append(entry.path)
            entry.ties.append(elements.first.path)
        else:
            elements = Elements(node, boxes, entry, lots, bool(held and held.holders))
            self._elements[identity] = elements
        entry.elements = elements
        return self._close(index, node)


def _lots(boxes: Boxes) -> list[list[Memory]]:
    """Ranks mostly hold the same boxes or none in common, which makes one lot. They overlap in part
    where a mesh's axis is split unevenly among the processes."""
    lots: dict[Hashable, list[Memory]] = {}
    for box, holders in zip(boxes, boxes.holders, strict=True):
        lots.setdefault(holders, []).append(box)
    return list(lots.values())


def _is_per_rank(value: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    loaders = (data.DataLoader, data.Sampler, data.IterableDataset) if data else ()
    return isinstance(value, (RNG, *loaders))


def _is_buffer(entry: Entry) -> bool:
    """Under DDP a buffer differs only until the next forward pass hands out rank 0's."""
    if entry.facts == "own" or not entry.elements or not entry.path:
        return False
    torch, address = sys.modules.get("torch"), entry.elements.boxes[0][1]
    if torch and isinstance(entry.owner, torch.nn.Module):
        plain = (buffer for buffer in entry.owner.buffers() if type(buffer) is torch.Tensor)
        return any(buffer.data_ptr() == address for buffer in plain)
    return str(entry.path[-1]).endswith(_STATISTICS)
