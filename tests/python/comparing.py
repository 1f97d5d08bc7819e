"""Equality as a checkpoint promises it: the same classes, order, dtypes and bits."""

import argparse
import collections
import dataclasses
import struct
import sys

import numpy as np


def canonical(value):
    """Plain data that is equal exactly for values that are the same."""
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    return name.removeprefix("<run_path>").rpartition(".")[2], _content(value)


def _content(value):
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.requires_grad, _tensor_bytes(value, torch)
    if jax and isinstance(value, jax.Array):
        if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            return str(value.dtype), _content(jax.random.key_data(value))
        return value.weak_type, _content(np.asarray(value))
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or value.dtype.names:
            return value.dtype, value.shape, canonical(value.tolist())
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return struct.pack("2d", value.real, value.imag)
    if isinstance(value, collections.abc.Mapping):
        return [(canonical(key), canonical(child)) for key, child in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return [canonical(child) for child in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(canonical(child)) for child in value)
    if dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace):
        return _content(vars(value))
    return value


def _tensor_bytes(tensor, torch):
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    plain = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.dtype.itemsize == 1 and tensor.layout is torch.strided:
        return tensor.view(torch.uint8).numpy().tobytes()
    return plain.copy_(tensor.to_dense()).view(-1).view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected):
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected.keys() & actual.keys():
            assert canonical(actual[key]) == canonical(expected[key]), (
                f"{key!r}: {actual[key]!r} is not {expected[key]!r}"
            )
    assert canonical(actual) == canonical(expected), f"{actual!r} is not {expected!r}"
