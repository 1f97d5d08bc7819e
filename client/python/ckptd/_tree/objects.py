"""The forms of code, and of any object that pickle can save.

An object is taken apart by the pickle protocol, and its pieces are stored as ordinary nodes. Unlike
a pickle, a checkpoint never says what to call: the class that puts the pieces together again comes
from the caller's own state. A function or a class is stored as its name, and a load keeps the
caller's."""

import copyreg
import functools
import types
from collections.abc import Callable
from typing import Any

from .._native.library import OBJECT
from .forms import Branch, Items, class_name
from .values import VALUES

CODE_TYPE = "callable"
CLASS_NOTE = "needs_class"  # on an object for which a Record of its fields cannot stand in

# The fields for a constructor's arguments, and for a state that is not a dict.
_ARGUMENTS, _STATE = "__args__", "__state__"

_ROUTINES = (
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)


def code_form(value: Any, name: str = "") -> Branch:
    name = name or getattr(value, "__qualname__", None) or value.__name__
    module = getattr(value, "__module__", None) or type(value).__module__
    return Branch(OBJECT, CODE_TYPE, [("name", f"{module}.{name}")], whole=True)


def code_name(form: object) -> str | None:
    """The name of the function or class that has this form; None for any other form."""
    if isinstance(form, Branch) and form.type == CODE_TYPE:
        return str(dict(form.items).get("name"))
    return None


def is_optional(form: object) -> bool:
    """Whether a value of this form stays as it is when a checkpoint lacks it. Such a value is often
    a tool, such as a logger, that the job skips when it saves."""
    if not isinstance(form, Branch):
        return form is None
    return form.elastic or form.type == CODE_TYPE or form.type in VALUES


def object_form(value: Any) -> Branch | None:
    """The form of a value of no known class. None if pickle could not save it either, if it is a
    bare `object()`, or if it is a method, which would drag its object along."""
    cls = type(value)
    if isinstance(value, _ROUTINES):
        owner = getattr(value, "__self__", None)
        return code_form(value) if isinstance(owner, type | types.ModuleType | None) else None
    if callable(value) and {"__wrapped__", "__name__"} <= getattr(value, "__dict__", {}).keys():
        return code_form(value)  # a decorated function, such as a jitted one
    try:
        reducer = copyreg.dispatch_table.get(cls)
        pieces: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(pieces, str):  # pickle saves it by its name
        return code_form(value, pieces)
    make, arguments, state, *contents = list[Any](pieces) + [None]
    if make is vars(copyreg)["__newobj__"]:
        make, arguments = functools.partial(cls.__new__, arguments[0]), arguments[1:]
    elif not _is_constructor(make, cls):
        return None
    if cls is object or any(each is not None for each in contents):
        return None

    items = ([(_ARGUMENTS, arguments)] if arguments else []) + _fields(cls, state)
    form = Branch(OBJECT, class_name(cls), items, functools.partial(build, make))
    form.notes, form.elastic, form.derived = {CLASS_NOTE: True}, True, True
    # An object that hashes by its value is meant to be immutable, and the __setstate__ of a
    # compiled class may work only on a new instance.
    hasher: object = cls.__hash__
    mutable = hasher in (None, object.__hash__)
    setter = getattr(cls, "__setstate__", _set_state)
    if mutable and not arguments and isinstance(setter, types.FunctionType):
        form.assign = lambda items: _set_state(value, dict(items))
    return form


def _is_constructor(make: Any, cls: type) -> bool:
    """Whether `make` belongs with the class. Stored values become its arguments, so it must not be
    something like `eval` or `pickle.loads`."""
    owner = make.__self__ if isinstance(getattr(make, "__self__", None), type) else make
    package = str(getattr(owner, "__module__", "")).partition(".")[0]
    if package == "builtins":
        return make in (cls, iter, reversed)
    return any(package == base.__module__.partition(".")[0] for base in cls.__mro__)


def _fields(cls: type, state: Any) -> Items:
    if state is None:
        return []
    if isinstance(state, tuple) and not hasattr(cls, "__setstate__"):  # attributes, and slots
        return [item for part in state if part for item in part.items()]
    if type(state) is not dict or not state:
        return [(_STATE, state)]
    if type(state.get("__dict__")) is dict:  # as in pydantic; the attributes get the short keys
        return list((state["__dict__"] | state | {"__dict__": None}).items())
    return list(state.items())


def build(make: Callable[..., Any], items: Items) -> Any:
    fields = dict(items)
    made = make(*fields.pop(_ARGUMENTS, ()))
    _set_state(made, fields)
    return made


def _set_state(instance: Any, fields: dict[str, Any]) -> None:
    cls = type(instance)
    if not hasattr(cls, "__setstate__"):
        for name, value in fields.get(_STATE, fields).items():
            if isinstance(getattr(cls, name, None), types.MemberDescriptorType):
                object.__setattr__(instance, name, value)
            else:
                vars(instance)[name] = value
    elif "__dict__" in fields:
        state = {name: value for name, value in fields.items() if name.startswith("__")}
        state["__dict__"] = {name: value for name, value in fields.items() if name not in state}
        instance.__setstate__(state)
    elif fields:
        instance.__setstate__(fields.get(_STATE, fields))


def is_inert(cls: type) -> bool:
    """Whether an instance is nothing but its attributes, so that making and dropping one runs none
    of the class's code."""
    hooks = ("__new__", "__reduce__", "__reduce_ex__", "__setstate__", "__del__")
    return all(getattr(cls, name, None) is getattr(object, name, None) for name in hooks)
