"""Finds the settings, such as a learning rate, that a resume replaces with other values.

A value that the user has edited in the script gives way to the saved one, so the resume reports it.
Nothing here changes the state."""

import enum
import math
import re
from collections.abc import Iterator
from typing import Any

from .._native.library import DICT, LIST, TENSOR, TUPLE
from .keys import KeyPath, dotted
from .report import printable
from .stored import Stored

_ITEMS_MAX = 8  # a longer sequence is data, and no setting
_SPELLING_MAX = 80
_COUNTER = re.compile(
    r"(.*_)?(step|epoch|iter|iteration|count|position|index|offset|seen|yielded|bad_epochs)|steps"
)


def changes(value: Any, node: Stored, path: KeyPath) -> Iterator[str]:
    """Yields "KEY: OLD -> NEW" for each setting in `value` that differs in the stored `node`."""
    if isinstance(value, dict) and node.kind == DICT:
        for child in node.children:
            yield from changes(value.get(child.name), child, (*path, child.name))
        return
    if isinstance(value, enum.Enum) and (name := node.child("name")):
        value, node = value.name, name
    if not _is_setting(value) or not _is_small(node):
        return
    old = list(value) if isinstance(value, tuple) else value
    new = node.as_data()
    if old != new and not _is_progress(old, new, path):
        saved = tuple(new) if node.kind == TUPLE else new
        yield printable(f"{dotted(path)}: {_spell(value)} -> {_spell(saved)}")


def _is_setting(value: Any) -> bool:
    """Whether a user could have chosen the value. None, an empty value and infinity (where a best
    loss starts) are placeholders, and so are not settings."""
    if isinstance(value, tuple | list):
        return 0 < len(value) <= _ITEMS_MAX and all(map(_is_setting, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int | str) and value != ""


def _is_small(node: Stored) -> bool:
    if node.kind in (LIST, TUPLE):
        return len(node.children) <= _ITEMS_MAX and all(c.kind < TENSOR for c in node.children)
    return node.kind < TENSOR


def _is_progress(old: Any, new: Any, path: KeyPath) -> bool:
    """Whether the change is the training's progress, which every resume brings: a private field
    such as a scheduler's `_last_lr`, or a counter that is still at its start."""
    name = next((key for key in reversed(path) if isinstance(key, str)), "")
    counts = type(old) is type(new) is int and old in (-1, 0, 1) and _COUNTER.fullmatch(name)
    return name.startswith("_") or bool(counts)


def _spell(value: Any) -> str:
    text = hex(value) if isinstance(value, int) and value.bit_length() > 256 else repr(value)
    return text if len(text) <= _SPELLING_MAX else f"{text[:_SPELLING_MAX]}..."
