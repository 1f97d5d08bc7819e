"""The four forms that a value of a state takes. Saving and matching both see values this way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from .._arrays.base import Arrays
    from .stored import Stored

# On the state of an object that another object's state held: the inner object's class.
OBJECT_NOTE = "state_of"

# Children with their keys; in a sequence, with their indexes.
Items = list[tuple[Any, Any]]


@dataclass(slots=True)
class Scalar:
    """None, a bool, a number, a string or bytes, perhaps standing for an instance of `type`."""

    value: Any
    type: str | None = None
    rebuild: Callable[[Any], Any] | None = None


@dataclass(slots=True)
class Branch:
    """A value with children."""

    kind: int
    type: str | None
    items: Items
    rebuild: Callable[[Items], Any] | None = None  # a new value like this one, of other items
    assign: Callable[[Items], None] | None = None  # makes those this value's own items
    notes: dict[str, Any] | None = None
    grows: bool = False  # while it holds no arrays, its length is data and not structure
    whole: bool = False  # restored as one value, not child by child
    derived: bool = False  # its items may be copies, so filling them does not restore it
    fixed: bool = False  # `rebuild` takes exactly these keys


@dataclass(slots=True)
class Stateful:
    """An object that hands out its state, and is restored by being handed it back."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    # Given its state and the stored one, what the stored one has to look like.
    expect: "Callable[[Any, Stored], Any] | None" = None
    rigid: bool = False  # plain data and None in its state are structure too
    random: bool = False  # it is a random generator, so none of its state is a setting
    # Gives a state that `set` will not change, if the object shares more than containers with it.
    detach: Callable[[Any], Any] | None = None
    is_shard: Callable[[], bool] | None = None  # whether other ranks hold the rest of its state
    parameters: Callable[[], Iterable[tuple[str, Any]]] | None = None  # a module's, with names
    groups: list[dict[str, Any]] | None = None  # an optimizer's param_groups
    ordered: bool = False  # its state runs all its parameters together, so they cannot be reordered


@dataclass(slots=True)
class Open:
    """In what an object expects: whatever is stored will do, and if nothing is, `value`."""

    value: Any = None


@dataclass(slots=True)
class Room:
    """In what an object expects: a new tensor to read into, which the object does not hold yet."""

    value: Any


@dataclass(slots=True)
class Unfit:
    """In what an object expects: the stored value cannot take the place of `value`."""

    value: Any
    reason: str


Form: TypeAlias = "Scalar | Branch | Stateful | Arrays"


class Refusal(Exception):
    """Why a value cannot be handled. Whoever knows its key turns this into Unsupported."""


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def values_of(items: Items) -> list[Any]:
    return [value for _, value in items]
