"""What saving and reading need from an array framework, and the memory that they exchange.
Each framework has a module, which is imported only once one of its values is met."""

import ctypes
import functools
import importlib
import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .._native.library import TENSOR_STRUCT, c_array
from .._tree.forms import Form, Refusal

if TYPE_CHECKING:
    from .._tree.stored import Stored

FRAMEWORKS = ("torch", "jax", "numpy")

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """How elements lie in memory. With `start`, they are one box of a larger tensor."""

    dtype: str
    element_size: int
    shape: Shape
    strides: Shape | None = None  # in bytes; None: row-major
    start: Shape | None = None
    global_shape: Shape | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.element_size


# A layout, the address of the first element, the CUDA stream or None for host memory, and
# whatever keeps the memory alive. There is one for every tensor, so it is a bare tuple.
Memory = tuple[Layout, int, int | None, object]

# What is saved of an array: its memory, its node's type, and its notes.
Source = tuple[Memory, bytes, dict[str, Any] | None]


class Boxes(list[Memory]):
    """In the place of a memory's keeper: all the boxes that this rank holds of a sharded tensor."""

    keeper: object = None


class Packer:
    """Makes `struct ckpt_tensor`s, which are valid while this lives."""

    def __init__(self) -> None:
        self._fields: dict[Layout, tuple[int, ...]] = {}
        self._kept: list[object] = []

    def pack(self, memory: Memory) -> bytes:
        layout, data, stream, _ = memory
        dtype, size, dims, shape, strides, start, whole = self._fields.get(layout) or self._add(
            layout
        )
        return TENSOR_STRUCT.pack(
            TENSOR_STRUCT.size, dtype, size, dims, shape, strides, data, start, whole,
            stream is not None, stream or 0,
        )  # fmt: skip

    def _add(self, layout: Layout) -> tuple[int, ...]:
        dtype = self._address(ctypes.create_string_buffer(layout.dtype.encode()))
        arrays = [
            0 if numbers is None else self._address(c_array(ctypes.c_int64, list(numbers)))
            for numbers in (layout.shape, layout.strides, layout.start, layout.global_shape)
        ]
        self._fields[layout] = (dtype, layout.element_size, len(layout.shape), *arrays)
        return self._fields[layout]

    def _address(self, array: Any) -> int:
        self._kept.append(array)
        return ctypes.addressof(array)


class Landing(NamedTuple):
    """Where a stored tensor is read to, and what then makes the array of it."""

    boxes: list[Memory]
    finish: Callable[[], Any]
    staged: bool = False  # the boxes are scratch memory, free again after `finish`
    in_place: bool = False  # `finish` gives the template itself


class Backup(NamedTuple):
    """How to keep the elements of an array that is about to be overwritten."""

    size_bytes: int
    take: Callable[[memoryview], Callable[[], object]]  # copies them, and gives what puts them back


BACKUP_BYTES_MAX = 8 << 20


def slabs(array: Any) -> Iterator[Any]:
    """Views that cover a NumPy or torch array, each small enough to be one Backup."""
    if array.nbytes <= BACKUP_BYTES_MAX or not array.shape:
        yield array
        return
    rows = BACKUP_BYTES_MAX // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from [array[start : start + rows]] if rows else slabs(array[start, ...])


class Arrays:
    """One framework. An instance is also the form of that framework's plain arrays. This is no
    ABC, for whose instances `isinstance` is several times slower."""

    @abstractmethod
    def form_for(self, value: Any) -> Callable[[Any], Form] | None:
        """What gives the form of values of this one's class; None if it is not ours."""

    @abstractmethod
    def source(self, array: Any) -> Source:
        """Copies only what libckpt cannot read where it is."""

    @abstractmethod
    def spec(self, like: Any) -> tuple[str, Shape] | None:
        """The dtype and shape that a template asks for; None if it stands for any scalar."""

    @abstractmethod
    def land(self, node: "Stored", like: Any, in_place: bool) -> Landing:
        """Writes nothing yet. `like` is None or fits the node."""

    @abstractmethod
    def filled(self, like: Any, number: Any) -> Any:
        """A number as an array like this one."""

    def dress(self, array: Any, node: "Stored", like: Any) -> Any:
        """Gives a new array the class and flags that names tied to it need not share."""
        return array

    def placement(self, like: Any) -> Hashable:
        """Tied tensors come back as one array where their templates agree in this."""
        return None

    def identity(self, like: Any) -> Hashable:
        """Equal for templates that are the same writable elements, and else None."""
        return None

    def backups(self, like: Any) -> list[Backup]:
        """For a template that has an identity."""
        raise NotImplementedError

    def revive(self, node: "Stored", content: Any) -> Any:
        """A value of one of the framework's other classes, from its scalar or its items."""
        raise NotImplementedError(node.type)


@functools.cache
def framework(name: str) -> Arrays:
    try:
        arrays: Arrays = importlib.import_module(f".{name}", __package__).ARRAYS
    except ImportError as cause:
        way_out = "" if name == "numpy" else ', or load with arrays="numpy"'
        raise Refusal(f"it needs {name} ({cause}); install that{way_out}") from cause
    return arrays


def frameworks_in_use() -> Iterator[Arrays]:
    return (framework(name) for name in FRAMEWORKS if sys.modules.get(name))
