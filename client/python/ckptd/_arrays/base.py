"""The interface, Arrays, that NumPy, torch and JAX each implement for saving and loading.

Each framework has a module here, which is imported only when the framework is in use, so that ckptd
itself imports none of them."""

import ctypes
import functools
import importlib
import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._native.library import TENSOR_STRUCT, c_array
from .._native.versions import import_supported, is_supported, require_supported
from .._tree.forms import Form, Items, Refusal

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
    """All the boxes (rectangular pieces) that this rank holds of a sharded tensor. It takes the
    last place in a Memory, where an ordinary tensor has the object that keeps it alive."""

    keeper: object = None
    whole = False  # they cover the tensor, which can then be saved without other ranks
    identity: Hashable = None  # equal for tied tensors; None: the first box's address tells
    # For each box, the ranks that hold it, if the framework guarantees that their copies are equal.
    holders: Sequence[Hashable] = ()


class Packer:
    """Packs a Memory as a `struct ckpt_tensor`. The structs point into the Packer, and are valid
    only while it lives."""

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
    """The memory that a stored tensor is read into, and the function that then makes the array."""

    boxes: list[Memory]
    finish: Callable[[], Any]
    staged: bool = False  # the boxes are scratch memory, free again after `finish`
    in_place: bool = False  # `finish` gives the template itself


class Backup(NamedTuple):
    """A piece of an array that is about to be overwritten. `take` copies the piece into the memory
    that it is given, and `give` copies it back. A piece that is one stretch of host memory can be
    read at `address` instead, until the caller's code has run and may have moved it."""

    size_bytes: int
    take: Callable[[memoryview], object]
    give: Callable[[memoryview], object]
    address: int | None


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
    """What ckptd needs from one framework. An instance is also the form of the framework's plain
    arrays. It is not an ABC, because `isinstance` on an ABC is several times slower."""

    sharded = False  # other ranks hold parts of each such array

    @abstractmethod
    def form_for(self, value: Any) -> "Callable[[Any], Form | None] | None":
        """A function that gives the form of any value of this class; None for a foreign class."""

    @abstractmethod
    def source(self, array: Any) -> Source:
        """Describes an array for saving. Copies it only if libckpt cannot read it where it is."""

    @abstractmethod
    def spec(self, like: Any) -> tuple[str, Shape] | None:
        """The dtype and shape that a template asks for; None if it stands for any scalar."""

    @abstractmethod
    def land(self, node: "Stored", like: Any, in_place: bool) -> Landing:
        """Prepares memory to read `node` into, and writes nothing. `like` is None or fits."""

    @abstractmethod
    def filled(self, like: Any, number: Any) -> Any:
        """An array of the type, dtype and device of `like` that holds `number`."""

    def dress(self, array: Any, node: "Stored", like: Any) -> Any:
        """Gives a newly read array its class and flags. This is apart from `land`, because tied
        tensors share their elements but may differ in those."""
        return array

    def moved(self, value: Any, like: Any) -> Any:
        """Puts a newly read value, which does not fit `like`, on the device of `like`."""
        return value

    def placement(self, like: Any) -> Hashable:
        """Where `like` wants its elements. Tied tensors come back as one array only if their
        templates give equal placements."""
        return None

    def identity(self, like: Any) -> Hashable:
        """A value that is equal for templates which share the same writable elements; None if
        `like` cannot be written in place."""
        return None

    def backups(self, like: Any) -> list[Backup]:
        """The Backups that cover `like`, whose `identity` must not be None."""
        raise NotImplementedError

    def revive(self, node: "Stored", content: Any) -> Any:
        """Makes a value of a framework's class that is not an array, from its scalar or items."""
        raise NotImplementedError(node.type)

    def maker(self, name: str) -> Callable[[Items], Any] | None:
        """Makes instances of the class `name`, if the framework holds it safe to load."""
        return None


@functools.cache
def framework(name: str) -> Arrays:
    try:
        import_supported(name)
        arrays: Arrays = importlib.import_module(f".{name}", __package__).ARRAYS
    except ImportError as cause:
        way_out = "" if name == "numpy" else ', or load with arrays="numpy"'
        raise Refusal(f"it needs {name} ({cause}); install that{way_out}") from cause
    return arrays


def frameworks_for(cls: type) -> Iterator[Arrays]:
    """The frameworks in use. Some other library may have imported one that is too old, so that is
    refused only for its own classes."""
    for name in filter(sys.modules.get, FRAMEWORKS):
        if is_supported(name):
            yield framework(name)
        elif any(str(base.__module__).startswith(name) for base in cls.__mro__):
            require_supported(name)
