"""Saves and restores JAX arrays on any device, and the classes that are registered as pytrees."""

import sys
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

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
from .base import Arrays, Landing, Shape, Source
from .numpy import Array, aligned_empty, dtype_name, memory_of, stored_dtype

Box = tuple[Shape, Shape]  # its start and its shape


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and jax.numpy.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    ranges = [range(size)[cut] for cut, size in zip(index, shape, strict=True)]
    return tuple(each.start for each in ranges), tuple(map(len, ranges))


def _on_host(array: Any) -> Array:
    """The array's elements as a NumPy array: a view if it is one shard on the CPU, or else a copy.
    JAX caches a host copy for as long as its array lives, so copies are made from temporary
    arrays."""
    if array.is_deleted():
        raise Refusal("its buffer was donated or deleted; save what the step returned")
    if array.is_fully_replicated:
        return _shard_on_host(array.addressable_data(0))
    if not array.is_fully_addressable:
        raise Refusal("some of its shards are in other processes; gather it first")
    whole = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = _shard_on_host(shard.data)
    return whole


def _shard_on_host(shard: Any) -> Array:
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
        notes: dict[str, Any] = {}
        if _is_key(array):
            notes["prng_impl"] = str(jax.random.key_impl(array))
            if not array.is_deleted():
                array = jax.random.key_data(array)
        elif array.weak_type:
            notes["weak_type"] = True
        memory = memory_of(_on_host(array))
        device = next(iter(array.sharding.device_set))
        if device.platform != "cpu":
            notes["device"] = min(map(str, array.sharding.device_set))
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
        committed = sharding is not None and getattr(like, "committed", True)
        if committed and not _is_key(like):
            return self._land_shards(node, dtype, sharding)
        host = aligned_empty(node.shape, dtype)
        if sharding is None:
            device = jax.local_devices(backend="cpu")[0] if like is None else None
        else:
            device = next(iter(sharding.addressable_devices))
        impl = node.notes.get("prng_impl")
        if like is not None:
            impl = like.dtype._impl if _is_key(like) else None

        def finish() -> Any:
            # An array that is not committed to a device can join a computation on any device.
            with jax.default_device(device) if device else nullcontext():
                array = jax.block_until_ready(jax.device_put(host))
                if impl is not None:
                    array = jax.random.wrap_key_data(array, impl=impl)
                elif node.notes.get("weak_type"):
                    array = _weakly_typed(array)
            return jax.device_put(array, sharding) if committed else array

        return Landing([memory_of(host)], finish, staged=not _is_cpu(device))

    @staticmethod
    def _land_shards(node: Stored, dtype: Any, sharding: Any) -> Landing:
        """Reads each of this process's shards once, however many devices hold it."""
        indexes = sharding.addressable_devices_indices_map(node.shape)
        boxes = {_box(index, node.shape) for index in indexes.values()}
        hosts = {box: aligned_empty(box[1], dtype) for box in boxes}

        def shard(index: Any) -> Array:
            return hosts[_box(index, node.shape)]

        def finish() -> Any:
            array = jax.make_array_from_callback(node.shape, sharding, shard)
            jax.block_until_ready(array)
            return _weakly_typed(array) if node.notes.get("weak_type") else array

        memories = [memory_of(host, start or None) for (start, _), host in hosts.items()]
        return Landing(memories, finish, staged=not all(map(_is_cpu, indexes)))

    def filled(self, like: Any, number: Any) -> Any:
        array = jax.numpy.full_like(like, number)
        committed = like.sharding is not None and getattr(like, "committed", True)
        return jax.device_put(array, like.sharding) if committed else array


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
