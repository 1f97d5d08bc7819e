"""Gives each Python value its form (see forms.py). revive.py goes the other way."""

import collections
import copy
import dataclasses
import enum
import pathlib
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from .._arrays.base import frameworks_for
from .._native.library import DICT, LIST, OBJECT, SET, TUPLE
from ..errors import Invalid
from ..rng import RNG, python_state, set_python_state
from .attributes import Attributes, attributes_beside, attributes_form
from .configs import config_form, is_config
from .forms import (
    EVERY_KEY,
    NODES_MAX,
    Branch,
    Form,
    Items,
    Open,
    Refusal,
    Scalar,
    Stateful,
    class_name,
    too_many_nodes,
    values_of,
)
from .keys import KeyPath, dotted
from .objects import CLASS_NOTE, code_form, code_name, object_form
from .values import VALUES, value_form

T = TypeVar("T")
FormOf = Callable[[Any], "Form | None"]

SCALARS = (type(None), bool, int, float, complex, str, bytes)
FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}
_BOXED = "__value__"  # the one field of a registered class whose state is not a dict


class Record(dict[Any, Any]):
    """An instance of a class that the load does not know: `type_name`, and its fields.

    Fields are items and attributes, and can be had by position. It saves as what it stands for.
    """

    def __init__(self, type_name: str, fields: Any = (), kind: int = OBJECT) -> None:
        super().__init__(fields)
        self.type_name = type_name
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if type(key) is int and self._kind == OBJECT and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise KeyError(key)

    def __hash__(self) -> int:  # type: ignore[override]  # an enum may be a key
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return f"Record({self.type_name!r}, {super().__repr__()})"


_registered_forms: dict[type, FormOf] = {}
registered_names: dict[str, Callable[[Items], Any]] = {}


def register(
    cls: type[T],
    to_state: Callable[[T], Any] | None = None,
    from_state: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Lets instances of `cls` be saved, and come back as such even without `like=`.

    `to_state` gives a tree that can be saved, and `from_state` makes an instance of that tree. A
    dataclass, namedtuple or enum needs neither. `name` is what checkpoints call the class.
    """
    by_fields = to_state is None and dataclasses.is_dataclass(cls)
    if to_state is None and from_state is None:
        to_state, from_state = own_conversions(cls)
    if to_state is None or from_state is None:
        raise Invalid(f"register({cls.__qualname__}) needs both to_state and from_state")
    type_name = name or class_name(cls)

    def rebuild(items: Items) -> T:
        fields = dict(items)
        return from_state(fields.get(_BOXED, fields))

    def form_of(value: T) -> Form:
        state = to_state(value)
        fields = state if type(state) is dict else {_BOXED: state}
        form = Branch(OBJECT, type_name, list(fields.items()), rebuild, grows=True, derived=True)
        form.attributes = attributes_beside(value, fields) if by_fields else None
        return form

    _registered_forms[cls] = form_of
    registered_names[type_name] = rebuild
    return cls


def own_conversions(cls: Any) -> tuple[Any, Any]:
    if issubclass(cls, enum.Enum):
        return lambda value: dict(_enum(value).items), lambda fields: cls(fields["value"])
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return lambda value: dict(_namedtuple(value).items), lambda fields: cls(**fields)
    if dataclasses.is_dataclass(cls):
        return (
            lambda value: dict(_dataclass(value).items),
            lambda fields: _set_fields(object.__new__(cls), fields.items()),  # type: ignore[arg-type]
        )
    return None, None


class Classifier:
    """Finds the form of values, with a cache by class. Each save or load makes its own Classifier,
    so that it sees the classes that were registered since the previous one."""

    def __init__(self) -> None:
        self.known: dict[type, FormOf] = {}

    def form(self, value: Any) -> "Form | None":
        """The value's form, or None if it cannot be saved. May raise Refusal."""
        form_of = self.known.get(type(value))
        if form_of is None:
            form_of = self.known[type(value)] = _form_for(value)
        return form_of(value)


def walk(root: Any, path: KeyPath = ()) -> "Iterator[tuple[KeyPath, Any, Form]]":
    """Yields the path, value and form of each container, array and object in a tree, once each. It
    calls no `state_dict()`, and passes over values that cannot be saved."""
    classifier, seen, pending = Classifier(), dict[int, Any](), [(path, root)]
    while pending:
        path, value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # kept alive, so that no other value gets its id
        try:
            form = classifier.form(value)
        except Refusal:
            continue
        if form is not None:
            yield path, value, form
        if isinstance(form, Branch):
            items = reversed(form.items)
            pending += [((*path, key), each) for key, each in items if type(each) not in SCALARS]


def objects_in(tree: Any) -> dict[str, str]:
    """Maps to its class the key of each object that a load without a template cannot make again,
    and gives as plain data: code, and objects that are saved through their state."""
    return {
        dotted(path): class_name(type(value))
        for path, value, form in walk(tree)
        if isinstance(form, Stateful)
        or isinstance(form, Branch)
        and (code_name(form) or CLASS_NOTE in (form.notes or ()))
    }


def _form_for(value: Any) -> FormOf:
    cls = type(value)
    if form_of := _registered_forms.get(cls) or _BY_CLASS.get(cls):
        return form_of
    if isinstance(value, type):
        return lambda value: None if value is RNG else code_form(value)  # a slip for RNG()
    if isinstance(value, types.ModuleType):
        return lambda _: None
    if cls is Record:
        return _record
    if class_name(cls) in VALUES:
        return value_form
    if is_config(value):
        return config_form
    if not issubclass(cls, enum.Enum):
        for arrays in frameworks_for(cls):
            if form_of := arrays.form_for(value):
                return form_of
    return _standard_form_for(value)


def _standard_form_for(value: Any) -> FormOf:
    if has_state_dict(value):
        return _with_state_dict
    if is_namedtuple(value):
        return _namedtuple
    for base, form_of in _BY_BASE:
        if isinstance(value, base):
            return form_of
    if dataclasses.is_dataclass(value):
        return _dataclass
    argparse = sys.modules.get("argparse")
    if argparse and isinstance(value, argparse.Namespace):
        return _namespace
    # Whether an object has state_dict() may differ between the instances of a class.
    return lambda value: _with_state_dict(value) if has_state_dict(value) else object_form(value)


def _with_state_dict(value: Any) -> Stateful:
    return Stateful(value.state_dict, value.load_state_dict, converts=lambda _: EVERY_KEY)


def has_state_dict(value: Any) -> bool:
    # A dict with attribute access may raise anything for a name that it lacks.
    owner = type(value) if isinstance(value, Mapping) else value
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_fields")


def _type_unless(value: Any, plain: type) -> str | None:
    return None if type(value) is plain else class_name(type(value))


def assign_mapping(mapping: Any, items: Items) -> Any:
    for key in set(mapping).difference(key for key, _ in items):
        del mapping[key]
    for key, value in items:
        mapping[key] = value
    return mapping


def _mapping(value: Any) -> Branch:
    form = Branch(DICT, _type_unless(value, dict), list(value.items()))
    if isinstance(value, MutableMapping):
        form.rebuild = lambda items: assign_mapping(_own_copy(value), items)
        form.assign = lambda items: assign_mapping(value, items)
    else:
        form.rebuild = lambda items: type(value)(dict(items))
    form.grows = not value or isinstance(value, collections.Counter | collections.defaultdict)
    if isinstance(value, collections.OrderedDict) and "_metadata" in vars(value):
        form.notes = {"_metadata": vars(value)["_metadata"]}
    elif isinstance(value, collections.defaultdict):
        names = [name for name, cls in FACTORIES.items() if cls is value.default_factory]
        form.notes = {"default_factory": names[0]} if names else None
    if form.type and isinstance(value, dict | collections.UserDict):
        own = ("_metadata", "type_name", "_kind") if isinstance(value, dict) else ("data",)
        found = attributes_beside(value, own)
        form.attributes = {name: each for name, each in found.items() if name not in value}
    return form


def _own_copy(mapping: Any) -> Any:
    """A copy that can be changed without changing `mapping`, and that shares its values.
    `copy.copy` will not do for a class that wraps a dict, since both would share that dict."""
    if isinstance(mapping, dict | collections.UserDict):
        return copy.copy(mapping)
    return copy.deepcopy(mapping, {id(value): value for value in mapping.values()})


def _record(value: Record) -> Branch:
    form = _mapping(value)
    form.kind, form.type, form.fixed = value._kind, value.type_name, True
    return form


def _collection(kind: int, plain: type) -> FormOf:
    def form_of(value: Any) -> Branch:
        def assign(items: Items) -> None:
            value.clear()
            (value.update if kind == SET else value.extend)(values_of(items))

        if len(value) > NODES_MAX:
            raise too_many_nodes()
        own = ("data",) if isinstance(value, collections.UserList) else ()
        return Branch(
            kind,
            _type_unless(value, plain),
            list(enumerate(value)),
            lambda items: type(value)(values_of(items)),
            assign if hasattr(value, "clear") else None,
            grows=kind != TUPLE,
            whole=kind == SET,
            attributes=None if type(value) is plain else attributes_beside(value, own),
        )

    return form_of


_list = _collection(LIST, list)


def _deque(value: Any) -> Form:
    form = _list(value)
    assert isinstance(form, Branch)
    form.rebuild = lambda items: type(value)(values_of(items), value.maxlen)
    form.notes = {"maxlen": value.maxlen}
    return form


def _namedtuple(value: Any) -> Branch:
    items = list(zip(value._fields, value, strict=True))
    return Branch(
        OBJECT, class_name(type(value)), items, lambda items: value._replace(**dict(items))
    )


def _set_fields(instance: Any, items: Any) -> Any:
    for name, value in items:
        object.__setattr__(instance, name, value)
    return instance


def _with_fields(value: Any, items: Items, mutable: bool) -> Branch:
    return Branch(
        OBJECT,
        class_name(type(value)),
        items,
        lambda items: _set_fields(copy.copy(value), items),
        field_assigner(value) if mutable else None,
    )


def field_assigner(value: Any) -> Callable[[Items], None]:
    return lambda items: _set_fields(value, items)


def is_mutable_dataclass(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and not options.frozen


def _dataclass(value: Any) -> Branch:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    items = [(name, getattr(value, name)) for name in names]
    form = _with_fields(value, items, is_mutable_dataclass(value))
    form.attributes = attributes_beside(value, names)
    return form


def _namespace(value: Any) -> Branch:
    return _with_fields(value, list(vars(value).items()), mutable=True)


def _enum(value: enum.Enum) -> Branch:
    cls = type(value)
    items: Items = [("name", value.name), ("value", value.value)]
    return Branch(OBJECT, class_name(cls), items, lambda items: cls(items[-1][1]), whole=True)


def _range(value: range) -> Branch:
    items = [("start", value.start), ("stop", value.stop), ("step", value.step)]
    return Branch(OBJECT, "builtins.range", items, whole=True)


def _path(value: pathlib.PurePath) -> Scalar:
    """Names a path's class as pathlib exports it; newer Pythons define it in a private module."""
    name = next(name for name in _PATHS if isinstance(value, getattr(pathlib, name)))
    return Scalar(str(value), f"pathlib.{name}")


def _subclass_of(base: type, exact: Callable[[Any], Any]) -> tuple[type, FormOf]:
    return base, lambda value: Scalar(exact(value), class_name(type(value)), type(value))


def _python_generator(value: random.Random) -> Stateful:
    return Stateful(
        lambda: python_state(value), lambda state: set_python_state(value, state), random=True
    )


def _global_generators(rng: RNG) -> Stateful:
    return Stateful(rng.state_dict, rng.load_state_dict, lambda state, _: Open(state), random=True)


_PATHS = ("PosixPath", "PureWindowsPath", "PurePosixPath")

_BY_CLASS: dict[type, FormOf] = {
    **dict.fromkeys(SCALARS, Scalar),
    dict: _mapping,
    Attributes: attributes_form,
    collections.OrderedDict: _mapping,
    collections.defaultdict: _mapping,
    list: _list,
    tuple: _collection(TUPLE, tuple),
    range: _range,
    bytearray: lambda value: Scalar(bytes(value), "builtins.bytearray"),
    random.Random: _python_generator,
    RNG: _global_generators,
}

_BY_BASE: list[tuple[Any, FormOf]] = [
    (enum.Enum, _enum),
    (Mapping, _mapping),
    (list | collections.UserList, _list),
    (collections.deque, _deque),
    (tuple, _collection(TUPLE, tuple)),
    (set | frozenset, _collection(SET, set)),
    (pathlib.PurePath, _path),
    (types.SimpleNamespace, _namespace),
    _subclass_of(int, int.__int__),
    _subclass_of(float, float.__float__),
    _subclass_of(complex, complex),
    _subclass_of(str, str.__str__),
    _subclass_of(bytes, bytes),
]
