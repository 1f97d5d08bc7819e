"""Turns stored nodes, other than tensors, back into values.

A class or a function that a checkpoint names is never imported, so a load cannot run code that the
checkpoint chooses. It is found in the tables here, or among what the caller's program offers."""

import collections
import contextlib
import functools
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

from .._arrays.base import framework
from .._native.library import DICT, LIST, OBJECT, SET, TUPLE
from .._native.versions import is_supported
from .classes import FACTORIES, Record, own_conversions, registered_names
from .forms import Branch, Form, Items, Scalar, Stateful, values_of
from .objects import CLASS_NOTE, CODE_TYPE, build, code_name, is_inert
from .stored import Stored
from .values import VALUES, make_value

Maker = Callable[[Any], Any]

_NEVER_SEARCHED = {*sys.stdlib_module_names, "ckptd"} - {"__main__"}

# What a class raises when an edit, `only=` or another writer left it fields that it cannot take.
_MISSHAPEN = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def _ordered_dict(items: Items, notes: dict[str, Any]) -> Any:
    made = collections.OrderedDict(items)
    if isinstance(notes.get("_metadata"), dict):
        vars(made)["_metadata"] = collections.OrderedDict(notes["_metadata"])
    return made


def _argparse_namespace(items: Items, notes: dict[str, Any]) -> Any:
    import argparse

    return argparse.Namespace(**dict(items))


_STANDARD: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "argparse.Namespace": _argparse_namespace,
    "builtins.bytearray": lambda data, _: bytearray(memoryview(data)),
    "builtins.frozenset": lambda items, _: frozenset(values_of(items)),
    "builtins.range": lambda items, _: range(*values_of(items)),
    "collections.Counter": lambda items, _: collections.Counter(dict(items)),
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda items, notes: collections.defaultdict(
        FACTORIES.get(notes.get("default_factory", "")), items
    ),
    "collections.deque": lambda items, notes: collections.deque(
        values_of(items), notes.get("maxlen")
    ),
    "pathlib.PosixPath": lambda text, _: pathlib.PosixPath(text),
    "pathlib.PurePosixPath": lambda text, _: pathlib.PurePosixPath(text),
    "pathlib.PureWindowsPath": lambda text, _: pathlib.PureWindowsPath(text),
    "types.SimpleNamespace": lambda items, _: types.SimpleNamespace(**dict(items)),
}

_OF_FRAMEWORKS = {
    *("numpy.dtype", "numpy.generic", "numpy.ma.MaskedArray", "numpy.ndarray"),
    *("torch.Size", "torch.Tensor", "torch.device", "torch.dtype"),
    "torch.nn.UninitializedParameter",
}

_PLAIN: dict[int, Callable[[Items], Any]] = {
    LIST: values_of,
    TUPLE: lambda items: tuple(values_of(items)),
    SET: lambda items: set(values_of(items)),
    DICT: dict,
}


class Classes:
    """What one load can make: the standard classes, the registered ones, and those that it has
    learned from the caller's template."""

    def __init__(self) -> None:
        self._learned: dict[str, Maker] = {}
        self._code: dict[str, Any] = {}  # the template's functions and classes
        self._modules: set[str] = set()  # those that define the template's objects
        self._found: dict[str, Maker | None] = {}

    def learn(self, value: Any, form: "Form | None") -> None:
        """Notes one value of the template."""
        if isinstance(form, Stateful) or isinstance(form, Branch) and form.kind == OBJECT:
            module = type(value).__module__
            if module.partition(".")[0] not in _NEVER_SEARCHED:
                self._modules.add(module)
        if name := code_name(form):
            if "<lambda>" not in name:  # every lambda has that name
                self._code[short_name(name)] = value
        elif isinstance(form, Branch) and form.fixed:
            return  # its `rebuild` suits no other instance
        elif isinstance(form, Scalar | Branch) and form.type and form.rebuild:
            self._learned[form.type] = form.rebuild

    def lacking(self, node: Stored) -> str | None:
        """Describes the first object or code, at `node` or below, that this load cannot make and
        that a Record cannot stand in for."""
        if name := stored_code(node):
            return None if short_name(name) in self._code else name
        name = node.type or ""
        known = name in self._learned or name in registered_names
        if CLASS_NOTE in node.notes and not known and not self._find(node):
            return f"a {name}"
        for child in node.children:
            if child.kind >= LIST and (found := self.lacking(child)):
                return found
        return None

    def revive(self, node: Stored, content: Any) -> Any:
        """Makes the value of a node from its scalar or its items."""
        name = node.type
        if name is None and node.kind != OBJECT:
            return _PLAIN[node.kind](content) if node.kind >= LIST else content
        name = name or "object"
        if rebuild := registered_names.get(name):
            return rebuild(content)
        if name == CODE_TYPE and (code := short_name(stored_code(node) or "")) in self._code:
            return self._code[code]
        try:
            if standard := _STANDARD.get(name):
                return standard(content, node.notes)
            if name in VALUES:
                return make_value(name, content)
            if name in _OF_FRAMEWORKS:
                return framework(name.partition(".")[0]).revive(node, content)
        except _MISSHAPEN:
            pass
        else:
            if rebuild := self._learned.get(name):
                return rebuild(content)
            if rebuild := self._find(node):
                with contextlib.suppress(*_MISSHAPEN):
                    return rebuild(content)
        if node.kind >= DICT:
            return Record(name, content, min(node.kind, OBJECT))
        return _PLAIN[node.kind](content) if node.kind >= LIST else content

    def _find(self, node: Stored) -> Maker | None:
        """A maker for a class of which the template has no instance."""
        if node.kind != OBJECT or not node.type:
            return None
        name = node.type
        if cls := self._beside_template(name, {"__main__"} if CLASS_NOTE in node.notes else set()):
            if from_fields := own_conversions(cls)[1]:
                return lambda items: from_fields(dict(items))
            if CLASS_NOTE in node.notes and is_inert(cls):
                return functools.partial(build, functools.partial(object.__new__, cls))
        if name not in self._found:
            has_torch = sys.modules.get("torch") and is_supported("torch")
            self._found[name] = framework("torch").maker(name) if has_torch else None
        return self._found[name]

    def _beside_template(self, name: str, also: set[str]) -> type | None:
        """The class of this name, if the module of one of the template's objects defines it, or one
        in `also`. A tracker's `best`, None until it is first set, usually has its class there."""
        for module in self._modules | also:
            found: Any = sys.modules.get(module) if name.startswith(f"{module}.") else None
            for part in name[len(module) + 1 :].split("."):
                found = getattr(found, "__dict__", {}).get(part)
            if isinstance(found, type) and found.__module__ == module:
                return None if hasattr(found, "__del__") else found
        return None


def stored_code(node: Stored) -> str | None:
    """The name of the function or class that the node stands for; None for any other node."""
    name = node.child("name") if node.type == CODE_TYPE else None
    return str(name.value) if name else None


def short_name(name: str) -> str:
    """Code is compared without its module, which changes as libraries and scripts are moved."""
    return name.rpartition(".")[2]
