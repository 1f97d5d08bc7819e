"""Saves and restores sharded tensors: DTensor, ShardedTensor, and the pieces that DCP hands over.

A rank holds some boxes (rectangular pieces) of such a tensor, and each box is stored with its place
in the whole. Nothing here communicates with other ranks."""

import functools
import itertools
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native.library import OBJECT
from .._tree.forms import Branch, Form, Items, Refusal, class_name
from .._tree.stored import Stored
from ..errors import Mismatch
from .base import Arrays, Backup, Boxes, Landing, Memory, Shape, Source
from .torch import ARRAYS, is_wrapper
from .torch_wrappers import unwrapped

LOCAL_TYPE = "torch.distributed.tensor.DTensor"  # the type of a node that holds a Local


@dataclass
class Pieces:
    """Boxes of one tensor, each with where it starts."""

    shape: Shape
    dtype: torch.dtype
    boxes: list[tuple[Shape, Tensor]]


@dataclass
class Local:
    """Stands for a DTensor that is placed as `like` is, and of which this rank holds `shard`."""

    like: Any
    shard: Any


def is_sharded(cls: type) -> bool:
    classes = (
        ("torch.distributed.tensor", "DTensor"),
        ("torch.distributed._shard.sharded_tensor", "ShardedTensor"),
    )
    found = (getattr(sys.modules.get(module), name, Pieces) for module, name in classes)
    return issubclass(cls, (Pieces, Local, *found))


def sharded_form(value: Any) -> Form:
    """A shard such as a block-quantized moment is no box of elements. It is saved as its rank's
    own, and so is restored only on as many ranks as saved it."""
    if not isinstance(value, Local):
        local = getattr(value, "_local_tensor", None) if isinstance(value, Tensor) else None
        if local is None or not is_wrapper(type(local)) or not is_wrapper(type(_plain(local))):
            return SHARDS
        value = Local(value, local)
    like = value.like

    def rebuild(items: Items) -> Any:
        local = items[0][1]
        if local.shape != like._local_tensor.shape:
            raise Mismatch(f"a saved shard is {local.shape}, and {like._local_tensor.shape} here")
        return type(like).from_local(
            local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )

    return Branch(OBJECT, LOCAL_TYPE, [("local", value.shard)], rebuild, fixed=True, shard=True)


def _plain(shard: Tensor) -> Tensor:
    """Detaching makes a wrapper drop what it merely caches, such as a float8 weight's scale."""
    if is_wrapper(type(shard)) and shard.requires_grad:
        shard = shard.detach()
    return unwrapped(shard)


class _Span(NamedTuple):
    """Consecutive indexes along one dimension."""

    start: int  # in the whole tensor
    local_start: int  # in this rank's shard
    length: int


@functools.lru_cache(maxsize=8192)
def _spans(shape: Shape, mesh: Any, placements: Any) -> list[list[_Span]]:
    """The ranges of indexes that this rank holds in each dimension. torch's own offsets assume that
    a shard is one box, which is not so with a strided placement."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    kinds = [type(placement).__name__ for placement in placements]
    if unknown := set(kinds) - {"Replicate", "Shard", "_StridedShard"}:
        raise Refusal(f"it is a DTensor with a {min(unknown)} placement; redistribute it first")
    if "_StridedShard" not in kinds:
        sizes, starts = compute_local_shape_and_global_offset(shape, mesh, placements)
        return [[_Span(start, 0, size)] for start, size in zip(starts, sizes, strict=True)]

    # The indexes are split just as torch splits the elements.
    indexes: dict[int, Tensor] = {}
    for placement, count, rank in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if not placement.is_replicate():
            dim = placement.dim
            held = indexes.get(dim, torch.arange(shape[dim], device="cpu"))
            split = placement._split_tensor(held.view([1] * dim + [-1]), count, with_padding=False)
            indexes[dim] = split[0][rank].flatten()
    return [
        _consecutive(indexes[dim]) if dim in indexes else [_Span(0, 0, size)]
        for dim, size in enumerate(shape)
    ]


def _consecutive(indexes: Tensor) -> list[_Span]:
    edges = [0, *((indexes.diff() != 1).nonzero().flatten() + 1).tolist(), len(indexes)]
    return [_Span(int(indexes[a]), a, b - a) for a, b in itertools.pairwise(edges) if a < b]


def _dtensor_boxes(tensor: Any) -> list[tuple[Shape, Tensor]]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise Refusal("it is a DTensor whose ranks hold partial sums; redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local = _plain(tensor._local_tensor)
    spans = _spans(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))
    sizes = [sum(span.length for span in some) for some in spans]
    if list(local.shape) != sizes and (local.numel() or 0 not in sizes):
        raise Refusal(f"its shard is {list(local.shape)}, where its placements give {sizes}")
    if 0 in sizes:
        return []
    boxes = list(itertools.product(*spans))
    if len(boxes) == 1:
        return [(tuple(span.start for span in boxes[0]), local)]
    return [
        (
            tuple(span.start for span in box),
            local.detach()[tuple(slice(s.local_start, s.local_start + s.length) for s in box)],
        )
        for box in boxes
    ]


def is_scattered(value: Any) -> bool:
    """Whether the value is a DTensor whose shard is several boxes. DCP's plans assume one box."""
    if not is_sharded(type(value)) or not hasattr(value, "placements"):
        return False
    strided = any(type(each).__name__ == "_StridedShard" for each in value.placements)
    return strided and len(_dtensor_boxes(value)) > 1


def _whole(value: Any) -> tuple[Shape, torch.dtype]:
    if hasattr(
        value, "local_shards"
    ):  # a ShardedTensor, whose other attributes warn of deprecation
        return tuple(value.metadata().size), value.metadata().tensor_properties.dtype
    return tuple(value.shape), value.dtype


def _pieces(value: Any) -> Pieces:
    if isinstance(value, Pieces):
        boxes = value.boxes
    elif hasattr(value, "placements"):
        boxes = _dtensor_boxes(value)
    else:
        boxes = [(tuple(s.metadata.shard_offsets), s.tensor) for s in value.local_shards()]
    boxes = [(start, _plain(tensor)) for start, tensor in boxes]
    for _, tensor in boxes:
        if is_wrapper(type(tensor)):
            raise Refusal(f"its shard is a {class_name(type(tensor))}, not a plain tensor")
    held = [(start, tensor.detach()) for start, tensor in boxes if tensor.numel()]
    return Pieces(*_whole(value), held)


def _placed(memory: Memory, start: Shape, whole: Shape | None = None) -> Memory:
    layout, address, stream, keeper = memory
    return layout._replace(start=start, global_shape=whole), address, stream, keeper


def land_box(node: Stored, start: Shape, target: Tensor) -> Landing:
    """Reads the box of `node` at `start` into `target`."""
    landing = ARRAYS.land(node.altered(shape=tuple(target.shape)), _plain(target), True)
    return landing._replace(boxes=[_placed(box, start) for box in landing.boxes])


class _Shards(Arrays):
    sharded = True

    def form_for(self, value: Any) -> None:
        return None

    def source(self, array: Any) -> Source:
        pieces = _pieces(array)
        sources = [(start, ARRAYS.source(tensor)) for start, tensor in pieces.boxes]
        boxes = Boxes(_placed(source[0], start, pieces.shape) for start, source in sources)
        if boxes:
            return (*boxes[0][:3], boxes), b"torch.Tensor", sources[0][1][2]
        origin = (0,) * len(pieces.shape)
        nothing = torch.empty(origin, dtype=pieces.dtype, device="cpu")
        boxes.keeper = nothing
        memory = _placed(ARRAYS.source(nothing)[0], origin, pieces.shape)
        return (*memory[:3], boxes), b"torch.Tensor", None

    def spec(self, like: Any) -> tuple[str, Shape]:
        shape, dtype = _whole(like)
        return str(dtype).removeprefix("torch."), shape

    def identity(self, like: Any) -> Hashable:
        boxes = tuple((start, ARRAYS.identity(tensor)) for start, tensor in _pieces(like).boxes)
        if not boxes:
            return object()  # this rank holds no box: restore in place, and tie to no other tensor
        return boxes if all(identity for _, identity in boxes) else None

    def backups(self, like: Any) -> list[Backup]:
        return [each for _, tensor in _pieces(like).boxes for each in ARRAYS.backups(tensor)]

    def placement(self, like: Any) -> Hashable:
        return getattr(like, "_spec", id(like))

    def land(self, node: Stored, like: Any, in_place: bool) -> Landing:
        if not in_place and (not hasattr(like, "placements") or like.is_meta):
            raise Refusal("a sharded tensor needs memory of its own here; give it some, and resume")
        target = like if in_place else torch.empty_like(like)
        landings = [land_box(node, start, tensor) for start, tensor in _pieces(target).boxes]

        def finish() -> Any:
            for landing in landings:
                landing.finish()
            return target

        boxes = [box for landing in landings for box in landing.boxes]
        return Landing(boxes, finish, any(landing.staged for landing in landings), in_place)

    def filled(self, like: Any, number: Any) -> Any:
        return torch.full_like(like, number)


SHARDS = _Shards()
