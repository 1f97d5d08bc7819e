"""Values of the standard library that a few fields describe, and that a load makes without a
template. A class's module is imported only when a checkpoint has such a value."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from .._native.library import OBJECT
from .forms import Branch, Items, class_name, values_of


class _Value(NamedTuple):
    fields: Callable[[Any], dict[str, Any]]
    make: Callable[..., Any] = lambda cls, *fields: cls(*fields)


def _attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {name: getattr(value, name) for name in names}


def _time(*date: str) -> _Value:
    fields = _attributes(*date, "hour", "minute", "second", "microsecond", "tzinfo", "fold")
    return _Value(fields, lambda cls, *fields: cls(*fields[:-1], fold=fields[-1]))


def _stream(cls: Any, content: Any, position: int) -> Any:
    stream = cls(content)
    stream.seek(position)
    return stream


def _zone(zone: Any) -> dict[str, Any]:
    return dict(zip(("offset", "name"), zone.__getinitargs__(), strict=False))


VALUES = {
    "array.array": _Value(lambda each: {"typecode": each.typecode, "bytes": each.tobytes()}),
    "builtins.slice": _Value(_attributes("start", "stop", "step")),
    "datetime.date": _Value(_attributes("year", "month", "day")),
    "datetime.datetime": _time("year", "month", "day"),
    "datetime.time": _time(),
    "datetime.timedelta": _Value(_attributes("days", "seconds", "microseconds")),
    "datetime.timezone": _Value(_zone),
    "decimal.Decimal": _Value(lambda number: {"text": str(number)}),
    "fractions.Fraction": _Value(_attributes("numerator", "denominator")),
    "_io.BytesIO": _Value(lambda each: {"bytes": each.getvalue(), "at": each.tell()}, _stream),
    "uuid.UUID": _Value(_attributes("hex")),
    "zoneinfo.ZoneInfo": _Value(_attributes("key")),
}


def value_form(value: Any) -> Branch:
    name = class_name(type(value))
    return Branch(OBJECT, name, list(VALUES[name].fields(value).items()), whole=True)


def make_value(name: str, items: Items) -> Any:
    """Raises KeyError unless `items` has exactly the fields that `value_form` gives."""
    module, _, cls = name.partition(".")
    made = VALUES[name].make(getattr(importlib.import_module(module), cls), *values_of(items))
    if list(VALUES[name].fields(made)) != [key for key, _ in items]:
        raise KeyError(name)
    return made
