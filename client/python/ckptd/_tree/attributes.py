"""The attributes that a dataclass has beside its fields, and a subclass of dict or list beside its
items. They are stored as one more child of the container, and a checkpoint need not have them."""

import functools
from collections.abc import Callable, Container
from typing import Any

from .._native.library import OBJECT
from .forms import Branch, Form, Refusal
from .objects import is_optional
from .stored import Stored
from .values import VALUES

ATTRIBUTES_KEY = "__dict__"
_TYPE = "attributes"


class Attributes(dict[str, Any]):
    """Stands for one container's attributes, in a save or in a template."""


def attributes_form(attributes: Attributes) -> Branch:
    return Branch(OBJECT, _TYPE, list(attributes.items()), dict, derived=True, elastic=True)


def attributes_beside(value: Any, names: Container[Any]) -> dict[str, Any]:
    """The attributes that are not among `names`, and are neither caches nor the class's own
    bookkeeping."""
    return {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if isinstance(name, str)
        and name not in names
        and not name.startswith("__")
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def is_state(value: Any, form_of: "Callable[[Any], Form | None]", above: Container[int]) -> bool:
    """Whether an attribute is to be saved. One that holds a tool, such as a lock or a logger, is
    not, nor is one that leads back to the containers whose ids are `above`."""
    seen, pending = dict[int, Any](), [value]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        try:
            form = form_of(value)
        except Refusal:
            return False
        if id(value) in above or is_optional(form) and getattr(form, "type", "") not in VALUES:
            return False
        if isinstance(form, Branch):
            pending += [each for _, each in form.items]
    return True


def split(node: Stored) -> tuple[Stored, Stored | None]:
    """The node without its attributes, and those."""
    for found in node.children if node.type else ():
        if found.type == _TYPE:
            return node.altered(children=[c for c in node.children if c is not found]), found
    return node, None
