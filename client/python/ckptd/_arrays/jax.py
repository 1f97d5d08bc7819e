"""Saves and restores JAX arrays on any device, and the classes that are registered as pytrees."""

import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax._src.sharding_impls import physical_sharding

from .._native.library import DICT, OBJECT
from .._tree.classes import (
    Record,
    assign_mapping,
    field_assigner,
    has_state_dict,
    is_mutable_dataclass,
    is_namedtuple,
)
from .._tree.forms import Branch, Form, Items, Refusal, Stateful, class_name, values_of
from .._tree.stored import Stored
from .base import Arrays, Boxes, Landing, Layout, Memory, Shape, Source
from .numpy import Array, aligned_empty, dtype_name, memory_of, stored_dtype

Box = tuple[Shape, Shape]  # its start and its shape


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and jax.numpy.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    ranges = [range(size)[cut] for cut, size in zip(index, shape, strict=True)]
    return tuple(each.start for each in ranges), tuple(map(len, ranges))


@functools.lru_cache(maxsize=8192)
def _own_boxes(sharding: Any, shape: Shape) -> list[tuple[Any, Box, frozenset[int]]]:
    """The distinct boxes that this process holds: for each, a device here that has it, and all
    the processes that do."""
    boxes = {dev: _box(index, shape) for dev, index in sharding.devices_indices_map(shape).items()}
    holders: dict[Box, set[int]] = {}
    for device, box in boxes.items():
        holders.setdefault(box, set()).add(device.process_index)
    own = {box: device for device, box in boxes.items() if device in sharding.addressable_devices}
    return [(own[box], box, frozenset(holders[box])) for box in sorted(own)]


def _sharded_memory(array: Any, identity: object) -> Memory:
    """Describes an array that spans devices, shard by shard. JAX guarantees that the copies of an
    array which spans processes are equal, so the ranks need not read them to compare them."""
    boxes, own = Boxes(), _own_boxes(array.sharding, array.shape)
    is_local = array.is_fully_addressable
    boxes.whole = is_local or array.is_fully_replicated and bool(own)
    boxes.identity, boxes.keeper = id(identity), identity
    boxes.holders = () if is_local else [holders for _, _, holders in own]
    # Ranks compare the arrays that are local to each, which they can do only on the host.
    is_compared = is_local and jax.process_count() > 1
    array.block_until_ready()
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    for device, (start, _), _ in own:
        shard = shards[device]
        memory = None if is_compared else _memory_in_place(shard)
        layout, address, device_index, keeper = memory or memory_of(_on_host(shard))
        if layout.shape != array.shape:
            layout = layout._replace(start=start, global_shape=array.shape)
        boxes.append((layout, address, device_index, keeper))
    if boxes:
        return (*boxes[0][:3], boxes)
    origin = (0,) * array.ndim
    size = array.dtype.itemsize
    return Layout(dtype_name(array.dtype), size, origin, None, origin, array.shape), 0, None, boxes


class _DLTensor(ctypes.Structure):
    """As in dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("dims", ctypes.c_int32),
        ("dtype_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_DL_STREAMS = {1: None, 2: 0}  # by device type: host memory, and CUDA with its default stream
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _memory_in_place(shard: Any) -> Memory | None:
    """The shard's own buffer, if libckpt can read that: row-major, on the CPU or a CUDA device."""
    try:
        capsule = shard.__dlpack__()
    except (RuntimeError, TypeError, ValueError, BufferError):  # a TPU, say, or a dtype like int4
        return None
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    layout = Layout(dtype_name(shard.dtype), shard.dtype.itemsize, shard.shape)
    if tensor.device_type not in _DL_STREAMS or tensor.bits != 8 * layout.element_size:
        return None
    row_major = 1
    for dim in reversed(range(shard.ndim if tensor.strides else 0)):
        if layout.shape[dim] > 1 and tensor.strides[dim] != row_major:
            return None
        row_major *= layout.shape[dim]
    return layout, tensor.data + tensor.byte_offset, _DL_STREAMS[tensor.device_type], capsule


def _on_host(shard: Any) -> Array:
    """The elements of an array on one device: a view on the CPU, or else a copy. JAX caches a host
    copy for as long as its array lives, so the copy is made from a temporary array."""
    if next(iter(shard.devices())).platform != "cpu":
        shard = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    return np.asarray(shard)


def _key_name(entry: Any) -> Any:
    return next(
        (getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)),
        str(entry),
    )


def _one_level(value: Any) -> tuple[Any, Any]:
    return jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)


def _pytree(value: Any) -> Branch:
    """The form of a pytree. Static fields, such as a TrainState's apply_fn, are not saved: a load
    takes them from the template."""
    children, structure = _one_level(value)
    items: Items = [(_key_name(path[0]), child) for path, child in children]
    form = Branch(OBJECT, class_name(type(value)), items, fixed=True)
    form.rebuild = lambda items: structure.unflatten(values_of(items))
    keys = {key for key, _ in items}
    if len(keys) < len(items):
        form.items = list(enumerate(values_of(items)))
    elif isinstance(value, Mapping) and keys == set(value):
        form.kind = DICT
        if isinstance(value, MutableMapping):
            form.assign = lambda items: assign_mapping(value, items)
    elif is_mutable_dataclass(value) and keys <= set(value.__dataclass_fields__):
        form.assign = field_assigner(value)
    return form


def _nnx_object(value: Any) -> Stateful:
    """Restores an NNX object in place. Treated as a pytree it would be replaced by a new object,
    and the caller's own reference would stay unrestored."""
    nnx = sys.modules["flax.nnx"]
    return Stateful(
        lambda: nnx.state(value),
        lambda state: nnx.update(value, state),
        rigid=True,
        detach=lambda state: jax.tree.map(lambda leaf: leaf, state),  # else Variables are shared
    )


def _is_nnx_object(cls: type) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(cls, getattr(nnx, "Pytree", None) or nnx.Object)


def _tracer(value: Any) -> Form:
    raise Refusal("it is being traced; save outside jit")


def _weakly_typed(array: Any) -> Any:
    """Restores an array's weak type, without which the first step after a resume would compile
    again and might promote dtypes differently. JAX has no public function for this."""
    from jax._src.lax.lax import _convert_element_type

    return _convert_element_type(array, array.dtype, weak_type=True)


class _Jax(Arrays):
    def form_for(self, value: Any) -> Callable[[Any], Form] | None:
        cls = type(value)
        if issubclass(cls, jax.core.Tracer):
            return _tracer
        if _is_nnx_object(cls):
            return _nnx_object
        is_pytree = not jax.tree_util.all_leaves([value])
        if is_pytree:
            return None if is_namedtuple(value) or has_state_dict(value) else _pytree
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
            return lambda _: self
        return None

    def source(self, array: Any) -> Source:
        if isinstance(array, jax.ShapeDtypeStruct):
            raise Refusal("it is a ShapeDtypeStruct, and has no values")
        if array.is_deleted():
            raise Refusal("its buffer was donated or deleted; save what the step returned")
        notes: dict[str, Any] = {}
        data = array
        if _is_key(array):
            notes["prng_impl"] = str(jax.random.key_impl(array))
            data = jax.random.key_data(array)
        elif array.weak_type:
            notes["weak_type"] = True
        devices = array.sharding.device_set
        if not _is_cpu(next(iter(devices))):
            notes["device"] = str(min(devices, key=lambda device: device.id))
        if not data.size:
            memory = memory_of(np.empty(data.shape, data.dtype))
        elif len(devices) == 1 and data.is_fully_addressable:
            memory = memory_of(_on_host(data.addressable_data(0)))
        else:
            memory = _sharded_memory(data, array)
        return memory, b"jax.Array", notes

    def spec(self, like: Any) -> tuple[str, Shape]:
        if _is_key(like):
            like = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))
        return dtype_name(like.dtype), tuple(like.shape)

    def placement(self, like: Any) -> Hashable:
        """Ties arrays only where the template does, because jit cannot donate a buffer twice."""
        return id(like)

    def land(self, node: Stored, like: Any, in_place: bool) -> Landing:
        dtype = stored_dtype(node)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise Refusal(
                f'JAX would narrow its {dtype}; set jax_enable_x64, or load with arrays="numpy"'
            )
        sharding = getattr(like, "sharding", None)
        if isinstance(sharding, jax.sharding.NamedSharding) and not isinstance(
            sharding.mesh, jax.sharding.Mesh
        ):
            sharding = None  # an abstract mesh has no devices
        impl = node.notes.get("prng_impl")
        if like is not None:
            impl = like.dtype._impl if _is_key(like) else None

        def typed(array: Any) -> Any:
            if impl is not None:
                return jax.random.wrap_key_data(array, impl=impl)
            return _weakly_typed(array) if node.notes.get("weak_type") else array

        if sharding is not None and getattr(like, "committed", True):
            if impl is not None:
                sharding = physical_sharding(jax.core.ShapedArray(like.shape, like.dtype), sharding)
            return self._land_shards(node, dtype, sharding, typed)
        host = aligned_empty(node.shape, dtype)
        if sharding is None:
            device = jax.local_devices(backend="cpu")[0] if like is None else None
        else:
            device = next(iter(sharding.addressable_devices))

        def finish() -> Any:
            # An array that is not committed to a device can join a computation on any device.
            with jax.default_device(device) if device else nullcontext():
                return typed(jax.block_until_ready(jax.device_put(host)))

        return Landing([memory_of(host)], finish, staged=not _is_cpu(device))

    @staticmethod
    def _land_shards(
        node: Stored, dtype: Any, sharding: Any, typed: Callable[[Any], Any]
    ) -> Landing:
        """Reads each of this process's shards once, however many devices hold it."""
        hosts = {
            box: aligned_empty(box[1], dtype) for _, box, _ in _own_boxes(sharding, node.shape)
        }

        def finish() -> Any:
            array = _assembled(node.shape, dtype, sharding, hosts.__getitem__)
            return typed(jax.block_until_ready(array))

        memories = [memory_of(host, start or None) for (start, _), host in hosts.items()]
        on_cpu = all(map(_is_cpu, sharding.addressable_devices))
        return Landing(memories, finish, staged=not on_cpu)

    def filled(self, like: Any, number: Any) -> Any:
        if like.sharding is None or not getattr(like, "committed", True):
            return jax.numpy.full_like(like, number)
        return _assembled((), like.dtype, like.sharding, lambda _: np.full((), number, like.dtype))


def _assembled(shape: Shape, dtype: Any, sharding: Any, host: Callable[[Box], Array]) -> Any:
    """An array from the boxes that this process holds. Unlike device_put, it is not collective."""
    # JAX needs the dtype only from a process that holds no shard, and older releases refuse it.
    extra = {} if sharding.addressable_devices else {"dtype": dtype}

    def shard_at(index: Any) -> Array:
        return host(_box(index, shape))

    return jax.make_array_from_callback(shape, sharding, shard_at, **extra)


def _is_cpu(device: Any) -> bool:
    return (device.platform if device else jax.default_backend()) == "cpu"


# So that jax.tree.map sees through a tree that was loaded without its classes.
jax.tree_util.register_pytree_with_keys(
    Record,
    lambda record: (
        [(jax.tree_util.DictKey(key), value) for key, value in record.items()],
        (record.type_name, tuple(record), record._kind),
    ),
    lambda static, values: Record(static[0], zip(static[1], values, strict=True), static[2]),
)

ARRAYS = _Jax()
