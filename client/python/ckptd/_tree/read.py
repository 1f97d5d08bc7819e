"""Turns stored nodes into values, reading all their tensors in one parallel pass.

A caller asks the Reader for every value, calls `read`, and then calls `resolve` on what it was
given. Nothing of the caller's is written before `read`, so an error while asking is harmless."""

from collections.abc import Callable
from typing import Any

from .._arrays.base import FRAMEWORKS, Arrays, Landing, Memory, framework
from .._native.library import CODE, LIST, TENSOR
from ..errors import Invalid, Unsupported
from .attributes import split
from .classes import Record
from .forms import Items, Refusal
from .keys import KeyPath, dotted
from .revive import Classes
from .stored import Opened, Stored

# Arrays that are on their way to a device, say, pass through this much host memory at a time.
_STAGING_BYTES = 256 << 20

_UNSET: Any = object()


class Later:
    """A value that exists once the tensors have been read."""

    __slots__ = ("_make", "_value", "in_place")

    def __init__(self, make: Callable[[], Any], in_place: bool = False) -> None:
        self._make: Any = make
        self._value = _UNSET
        self.in_place = in_place  # the value will be the template's own object

    def get(self) -> Any:
        if self._value is _UNSET:
            self._value, self._make = self._make(), None
        return self._value


def resolve(value: Any) -> Any:
    return value.get() if type(value) is Later else value


def resolve_items(items: Items) -> Items:
    # Before Python 3.12 a comprehension takes a stack frame, and a deep tree has none to spare.
    resolved = []
    for key, value in items:
        resolved.append((resolve(key), value.get() if type(value) is Later else value))
    return resolved


def with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    """A plain dict or list, which stands in for a subclass, cannot take them."""
    getattr(value, "__dict__", {}).update(attributes)
    return value


def refused(path: KeyPath, refusal: Refusal) -> Unsupported:
    what = f'"{dotted(path)}"' if path else "the state"
    return Unsupported(f"cannot restore {what}: {refusal}")


class Reader:
    def __init__(self, opened: Opened, arrays: str | None = None) -> None:
        if arrays not in (None, *FRAMEWORKS):
            raise Invalid(f"arrays must be None or one of {FRAMEWORKS}, not {arrays!r}")
        self.classes = Classes()
        self._opened = opened
        self._arrays = arrays
        self._direct: list[tuple[Stored, Memory]] = []
        self._staged: list[tuple[Stored, list[Memory], Later]] = []
        self._tied: dict[object, Later] = {}

    def value(self, node: Stored, path: KeyPath = ()) -> Any:
        """The node's value as it was saved, or a Later of it if the node holds a tensor."""
        try:
            if node.kind == TENSOR:
                return self.array(self._framework_of(node), node)
            if node.kind >= CODE:
                return Record(node.type or "cycle")
            if node.kind < LIST:
                return self.classes.revive(node, node.value)
            node, attributes = split(node)
            made = self.built(node, path, lambda items: self.classes.revive(node, items))
            if attributes:
                found = self.built(attributes, (*path, attributes.name), dict)
                return Later(lambda: with_attributes(resolve(made), resolve(found)))
            return made
        except Refusal as refusal:
            raise refused(path, refusal) from None

    def built(self, node: Stored, path: KeyPath, build: Callable[[Items], Any]) -> Any:
        """Calls `build` with the node's items: now, or in a Later if an item holds a tensor."""
        items = self.items(node, path)
        if any(type(value) is Later or type(key) is Later for key, value in items):
            return Later(lambda: build(resolve_items(items)))
        return build(items)

    def items(self, node: Stored, path: KeyPath) -> Items:
        items = []
        for child in node.children:
            key = child.name if child.key is None else self.value(child.key, path)
            items.append((key, self.value(child, (*path, child.name))))
        return items

    def array(
        self, arrays: Arrays, node: Stored, like: Any = None, in_place: bool = False
    ) -> Later:
        """Plans to read a tensor, into `like` itself if `in_place` and it can be written. Tied
        tensors are read once. May raise Refusal."""
        if in_place and arrays.identity(like) is not None:
            return self.land(node, arrays.land(node, like, True))
        if not node.tie:
            return self._dressed(
                arrays, self.land(node, arrays.land(node, like, False)), node, like
            )
        elements = (node.tie, arrays, arrays.placement(like))
        if elements not in self._tied:
            self._tied[elements] = self.land(node, arrays.land(node, like, False))
        dressed = (elements, node.type, type(like), repr(node.notes))
        if dressed not in self._tied:
            self._tied[dressed] = self._dressed(arrays, self._tied[elements], node, like)
        return self._tied[dressed]

    def land(self, node: Stored, landing: Landing) -> Later:
        later = Later(landing.finish, landing.in_place)
        if landing.staged:
            self._staged.append((node, landing.boxes, later))
        else:
            self._direct += [(node, box) for box in landing.boxes]
        return later

    def equal(self, one: Stored, other: Stored) -> bool:
        """Whether two tensors of one dtype and shape have the same bits. Reads them now."""
        if one.tie and one.tie == other.tie:
            return True
        return self._opened.bytes_of(one) == self._opened.bytes_of(other)

    def check(self) -> None:
        """Raises as `read` would if the open parts lack some elements, and reads nothing."""
        staged = [(node, box) for node, boxes, _ in self._staged for box in boxes]
        self._opened.read(self._direct + staged, check_only=True)

    def read(self) -> None:
        self._opened.read(self._direct)
        self._direct.clear()
        self._staged.reverse()
        while self._staged:
            self._read_staged()

    def _read_staged(self) -> None:
        batch, size_bytes = [], 0
        while self._staged and size_bytes < _STAGING_BYTES:
            batch.append(self._staged.pop())
            size_bytes += sum(box[0].size_bytes for box in batch[-1][1])
        self._opened.read([(node, box) for node, boxes, _ in batch for box in boxes])
        for _, _, later in batch:
            later.get()

    def _framework_of(self, node: Stored) -> Arrays:
        saved_by = (node.type or "").partition(".")[0]
        if saved_by not in FRAMEWORKS:  # in a file, only torch's subclasses have a device
            saved_by = "torch" if node.type and "device" in node.notes else "numpy"
        return framework(self._arrays or saved_by)

    @staticmethod
    def _dressed(arrays: Arrays, array: Later, node: Stored, like: Any) -> Later:
        return Later(lambda: arrays.dress(array.get(), node, like))
