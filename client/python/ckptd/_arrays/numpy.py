"""Saves and restores NumPy's arrays, scalars and random generators."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .._native.library import OBJECT
from .._tree.forms import Branch, Form, Open, Refusal, Scalar, Stateful, class_name
from .._tree.stored import Stored
from .base import Arrays, Backup, Landing, Layout, Memory, Shape, Source, slabs

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]

_ALIGNMENT = 64  # JAX adopts host memory without a copy only if it is so aligned


def memory_of(array: Array, start: Shape | None = None) -> Memory:
    strides = None if array.flags.c_contiguous else array.strides
    layout = Layout(dtype_name(array.dtype), array.itemsize, array.shape, strides, start)
    return layout, array.ctypes.data if array.size else 0, None, array


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: DType) -> str:
    return dtype.name


def _named(name: str) -> DType | None:
    try:
        return np.dtype(name)
    except (TypeError, ValueError):
        return None


def stored_dtype(node: Stored) -> DType:
    """The NumPy dtype of a stored tensor, in native byte order. An unknown dtype becomes bytes."""
    if "numpy_dtype" in node.notes:
        dtype = _native(_from_description(node.notes["numpy_dtype"]))
    else:
        found = _find_dtype(node.dtype)
        dtype = np.dtype(f"V{node.element_size}") if found is None else found
    # Stored bytes must never become pointers to objects.
    if dtype.hasobject or dtype.itemsize != node.element_size or dtype.subdtype:
        raise Refusal(f"{node.dtype} with {node.element_size} bytes is not a NumPy dtype")
    return dtype


@functools.cache
def _find_dtype(name: str) -> DType | None:
    found = _named(name)
    if found is not None or not name.startswith(("bfloat", "float", "int", "uint", "complex")):
        return found
    try:
        import ml_dtypes
    except ImportError:
        raise Refusal(f"NumPy needs ml_dtypes for {name}; pip install ml_dtypes") from None
    scalar = getattr(ml_dtypes, name, None)
    return np.dtype(scalar) if isinstance(scalar, type) else None


def _native(dtype: DType) -> DType:
    """The dtype in native byte order. The fields of a structured dtype keep their order, because
    its elements are stored as plain bytes."""
    return dtype if dtype.isnative or dtype.names else dtype.newbyteorder("=")


def _description(dtype: DType) -> Any:
    if dtype.subdtype:
        return {"base": _description(dtype.base), "shape": dtype.shape}
    if dtype.names is None or dtype.fields is None:
        return dtype.name if _is_numeric(dtype) or dtype.isbuiltin == 2 else dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_description(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }


def _from_description(given: Any) -> DType:
    if isinstance(given, str):
        found = _find_dtype(given)
        if found is None:
            raise Refusal(f"this NumPy has no dtype {given!r}")
        return found
    described: Any
    if "base" in given:
        described = (_from_description(given["base"]), tuple(given["shape"]))
    else:
        described = given | {"formats": [_from_description(each) for each in given["formats"]]}
    dtype: DType = np.dtype(described)
    return dtype


def _is_numeric(dtype: DType) -> bool:
    return dtype.isnative and dtype.kind in "biufc"


@functools.lru_cache(maxsize=256)
def _notes(dtype: DType) -> dict[str, Any] | None:
    """The note that describes a dtype in full, or None if the dtype's name is enough."""
    description = _description(dtype)
    return None if description == dtype.name else {"numpy_dtype": description}


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    size_bytes = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    block = np.empty(size_bytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _ALIGNMENT)


def _as_named(array: Array, node: Stored) -> Memory:
    """The array's memory under the stored dtype's name. libckpt checks that name, and NumPy has
    another for a dtype that it does not know."""
    layout, *rest = memory = memory_of(array)
    if layout.dtype == node.dtype:
        return memory
    return (layout._replace(dtype=node.dtype), *rest)  # type: ignore[return-value]


def _objects(array: Array) -> Branch:
    """An array whose elements are no fixed run of bytes is stored element by element."""
    dtype = "T" if array.dtype.kind == "T" else _description(array.dtype)
    items = [("shape", array.shape), ("dtype", dtype), ("items", array.ravel().tolist())]
    return Branch(OBJECT, "numpy.ndarray", items, whole=True)


def _masked(array: Any) -> Branch:
    items = [("data", array.data), ("mask", array.mask), ("fill_value", array.fill_value)]
    return Branch(OBJECT, "numpy.ma.MaskedArray", items, whole=True)


def _generator(value: Any) -> Stateful:
    """The form of a generator, with its seed sequence. `spawn` depends on the sequence, which NumPy
    leaves out of the generator's `state`."""
    bits = getattr(value, "bit_generator", value)
    sequence = bits._seed_seq  # public only since NumPy 1.25
    spawns = isinstance(sequence, np.random.SeedSequence)

    def get() -> Any:
        return bits.state | {"seed_seq": sequence.state if spawns else None}

    def restore(state: Any) -> None:
        bits.state = {name: each for name, each in state.items() if name != "seed_seq"}
        if spawns and state["seed_seq"]:
            _set_sequence(sequence, state["seed_seq"])

    return Stateful(
        get, restore, lambda state, _: state | {"seed_seq": Open(state["seed_seq"])}, random=True
    )


def _set_sequence(sequence: Any, state: Any) -> None:
    """Restores a seed sequence, whose fields are read-only and set only by its constructor."""
    np.random.SeedSequence.__init__(sequence, **state)


def _seed_sequence(value: Any) -> Stateful:
    restore = functools.partial(_set_sequence, value)
    return Stateful(lambda: value.state, restore, lambda state, _: Open(state), random=True)


def _random_state(value: Any) -> Stateful:
    return Stateful(lambda: value.get_state(legacy=False), value.set_state, random=True)


def _dtype(dtype: DType) -> Form:
    description = _description(dtype)
    if isinstance(description, str):
        return Scalar(description, "numpy.dtype")
    return Branch(OBJECT, "numpy.dtype", list(description.items()), whole=True)


class _NumPy(Arrays):
    def form_for(self, value: Any) -> Callable[[Any], Form] | None:
        cls = type(value)
        if issubclass(cls, np.ndarray):
            if cls.__module__.startswith("numpy.ma") and hasattr(value, "mask"):
                return _masked
            return self._array if cls is np.ndarray else self._subclass
        if issubclass(cls, np.generic):
            return self._scalar
        if issubclass(cls, np.dtype):
            return _dtype
        if not any(base.__module__.startswith("numpy.random") for base in cls.__mro__):
            return None
        if issubclass(cls, np.random.SeedSequence):
            return _seed_sequence
        if issubclass(cls, np.random.RandomState):
            return _random_state
        return _generator if issubclass(cls, np.random.Generator | np.random.BitGenerator) else None

    def _array(self, array: Array) -> Form:
        return _objects(array) if array.dtype.hasobject or not array.itemsize else self

    def _subclass(self, array: Array) -> Form:
        own = not type(array).__module__.startswith(("numpy", "jax"))
        if own and getattr(array, "__dict__", None):
            raise Refusal(
                f"{class_name(type(array))} has attributes beside its elements; "
                "call ckptd.register for it"
            )
        return self._array(array)

    def _scalar(self, value: np.generic) -> Form:
        if not value.itemsize:
            return Scalar(value.item(), "numpy.generic")
        return self._array(np.asarray(value))

    def source(self, array: Any) -> Source:
        type_name = b"numpy.generic" if isinstance(array, np.generic) else b"numpy.ndarray"
        plain = np.asarray(array)
        notes = _notes(plain.dtype)
        if notes:
            plain = plain.astype(_native(plain.dtype), copy=False)
        return memory_of(plain), type_name, notes

    def spec(self, like: Any) -> tuple[str, Shape] | None:
        return None if isinstance(like, np.generic) else (dtype_name(like.dtype), like.shape)

    def identity(self, like: Any) -> Hashable:
        if not like.flags.writeable or not like.size or (0 in like.strides and like.size > 1):
            return None
        return like.ctypes.data, like.dtype, like.shape, like.strides

    def backups(self, like: Any) -> list[Backup]:
        def backup(slab: Any) -> Backup:
            def within(room: memoryview) -> Any:
                return np.ndarray(slab.shape, slab.dtype, room)

            return Backup(
                slab.nbytes,
                lambda room: np.copyto(within(room), slab),
                lambda room: np.copyto(slab, within(room)),
                slab.ctypes.data if slab.flags.c_contiguous else None,
            )

        return [backup(each) for each in slabs(np.asarray(like))]

    def placement(self, like: Any) -> Hashable:
        return None if like is None else like.dtype

    def land(self, node: Stored, like: Any, in_place: bool) -> Landing:
        dtype = stored_dtype(node)
        if like is not None and like.dtype.names != dtype.names:
            raise Refusal(f"it has the fields {dtype.names}, and the template {like.dtype.names}")
        if in_place and like.dtype == dtype:
            return Landing([memory_of(np.asarray(like))], lambda: like, in_place=True)
        array = np.empty(node.shape, dtype)
        boxes = [_as_named(array, node)]
        if in_place:

            def copy() -> Any:
                like[...] = array
                return like

            return Landing(boxes, copy, staged=True, in_place=True)
        if like is not None:
            dtype = like.dtype
        elif "numpy_dtype" in node.notes:
            dtype = _from_description(node.notes["numpy_dtype"])
        if dtype == array.dtype:
            return Landing(boxes, lambda: array)
        return Landing(boxes, lambda: array.astype(dtype), staged=True)

    def dress(self, array: Any, node: Stored, like: Any) -> Any:
        if like is None:
            return array[()] if node.type == "numpy.generic" else array
        return array.view(type(like)) if type(like) in (np.matrix, np.recarray) else array

    def filled(self, like: Any, number: Any) -> Any:
        return np.full_like(like, number)

    def revive(self, node: Stored, content: Any) -> Any:
        if node.type == "numpy.dtype":
            return _from_description(node.as_data())
        if node.type == "numpy.generic":
            return np.array(content, node.notes.get("numpy_dtype"))[()]
        fields = dict(content)
        if node.type == "numpy.ma.MaskedArray":
            return np.ma.array(fields["data"], mask=fields["mask"], fill_value=fields["fill_value"])
        array = np.empty(len(fields["items"]), _from_description(fields["dtype"]))
        for index, item in enumerate(fields["items"]):
            array[index] = item
        return array.reshape(fields["shape"])


ARRAYS = _NumPy()
