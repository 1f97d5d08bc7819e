"""Tensor subclasses that keep their elements in inner tensors, as torchao's do.

Like torch.save, this stores a wrapper's attributes, and makes it again without running any code of
its class. A wrapper that adds no value to its one inner tensor is stored as that tensor."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._native.library import OBJECT
from .._tree.forms import Branch, Form, Items, Refusal, class_name
from .._tree.objects import CLASS_NOTE
from .._tree.stored import Stored
from .base import Arrays, Backup, Landing, Shape, Source
from .torch import ARRAYS, is_wrapper

_OUTSIDE = "__tensor__"  # the field with the shape and dtype that the wrapper shows


def _attributes(wrapper: Tensor) -> dict[str, Any]:
    # torch caches a wrapper's sizes among its attributes, in capsules.
    return {name: each for name, each in vars(wrapper).items() if "_capsule" not in name}


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside a wrapper such as torchao's float8 weight, which has the wrapper's
    shape and dtype and no number beside it, such as a scale. Otherwise `tensor` itself."""
    if not is_wrapper(type(tensor)):
        return tensor
    if hasattr(tensor, "trigger_wait"):  # the result of a collective that is under way
        return unwrapped(tensor.trigger_wait())
    leaves = tree_leaves(_attributes(tensor))
    values = [each for each in leaves if isinstance(each, Tensor) or type(each) in (int, float)]
    if len(values) != 1 or not isinstance(values[0], Tensor):
        return tensor
    inner = unwrapped(values[0])
    alike = (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype)
    return inner if alike and not is_wrapper(type(inner)) else tensor


def wrapper_form(wrapper: Tensor) -> Form:
    cls, attributes = type(wrapper), _attributes(wrapper)
    if wrapper.layout is not torch.strided or not _tensors(attributes):
        raise Refusal(
            f"{class_name(cls)} keeps its elements neither in itself nor in its attributes; "
            "convert it to a plain tensor, or call ckptd.register for it"
        )
    if unwrapped(wrapper) is not wrapper:
        return _PLAIN_INSIDE

    def assign(items: Items) -> None:
        vars(wrapper).update(item for item in items if item[0] != _OUTSIDE)

    items = [(_OUTSIDE, _outside(wrapper)), *attributes.items()]
    notes = {CLASS_NOTE: True}
    return Branch(OBJECT, class_name(cls), items, functools.partial(_wrap, cls), assign, notes)


def _tensors(attributes: dict[str, Any]) -> list[Tensor]:
    return [each for each in tree_leaves(attributes) if isinstance(each, Tensor)]


def _outside(wrapper: Tensor) -> dict[str, Any]:
    return {
        "size": tuple(wrapper.shape),
        "strides": wrapper.stride(),
        "dtype": wrapper.dtype,
        "requires_grad": wrapper.requires_grad,
    }


def _wrap(cls: Any, items: Items) -> Tensor:
    attributes = dict(items)
    outside = attributes.pop(_OUTSIDE)
    options = {name: outside[name] for name in ("strides", "dtype", "requires_grad")}
    device = _tensors(attributes)[0].device
    made: Tensor = Tensor._make_wrapper_subclass(cls, outside["size"], device=device, **options)
    vars(made).update(attributes)
    return made


def wrapper_maker(name: str) -> Callable[[Items], Tensor] | None:
    """Finds the class among those that the program has imported, because an optimizer has no
    instance of its moments' class before its first step."""
    found = (cls for cls in _subclasses(Tensor) if class_name(cls) == name and is_wrapper(cls))
    return next((functools.partial(_wrap, cls) for cls in found), None)


def _subclasses(cls: type) -> Iterator[type]:
    for each in list[type](cls.__subclasses__()):
        yield each
        yield from _subclasses(each)


class _PlainInside(Arrays):
    """The form of a wrapper for which `unwrapped` gives a plain tensor."""

    def form_for(self, value: Any) -> None:
        return None

    def source(self, array: Any) -> Source:
        return ARRAYS.source(unwrapped(array))

    def spec(self, like: Any) -> tuple[str, Shape]:
        return ARRAYS.spec(like)

    def identity(self, like: Any) -> Hashable:
        return ARRAYS.identity(unwrapped(like))

    def backups(self, like: Any) -> list[Backup]:
        return ARRAYS.backups(unwrapped(like))

    def placement(self, like: Any) -> Hashable:
        return id(like)

    def land(self, node: Stored, like: Any, in_place: bool) -> Landing:
        target = like if in_place else torch.empty_like(like)
        landing = ARRAYS.land(node, unwrapped(target), True)
        return landing._replace(finish=lambda: (landing.finish(), target)[1], in_place=in_place)

    def filled(self, like: Any, number: Any) -> Any:
        return torch.full_like(like, number)


_PLAIN_INSIDE = _PlainInside()
