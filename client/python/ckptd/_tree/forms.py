"""The forms through which saving and loading see a caller's values.

Every supported value is a Scalar, a Branch (a container), a Stateful (an object such as a module)
or an array, whose form is its framework's Arrays. Open, Room, Pending and Unfit are not forms:
they are markers that `Stateful.expect` may put in the template that it returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from .._arrays.base import Arrays
    from .stored import Stored

# The note that names an object's class, when the object was saved within another object's state.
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
    rebuild: Callable[[Items], Any] | None = None  # makes a new value of this class from items
    assign: Callable[[Items], None] | None = None  # replaces this value's items in place
    notes: dict[str, Any] | None = None
    grows: bool = False  # a load may change its length, as long as it holds no arrays
    whole: bool = False  # restored as one value, not child by child
    derived: bool = False  # its items may be copies, so filling them does not restore it
    fixed: bool = False  # `rebuild` takes exactly these keys
    elastic: bool = False  # it takes stored values of any shape, and further fields, as pickle does
    shard: bool = False  # other ranks hold the rest of it
    attributes: dict[str, Any] | None = None  # what it has beside its items; see attributes.py


@dataclass(slots=True)
class Stateful:
    """An object that hands out its state, and is restored by being handed it back."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    # Given the object's state and the stored node, makes the template that the node must fit.
    expect: "Callable[[Any, Stored], Any] | None" = None
    rigid: bool = False  # even the plain data in its state must match the checkpoint's structure
    random: bool = False  # it is a random generator, so none of its state is a setting
    # Gives a state that `set` will not change, if the object shares more than containers with it.
    detach: Callable[[Any], Any] | None = None
    is_shard: Callable[[], bool] | None = None  # whether other ranks hold the rest of its state
    parameters: Callable[[], Iterable[tuple[str, Any]]] | None = None  # a module's, with names
    groups: list[dict[str, Any]] | None = None  # an optimizer's param_groups
    ordered: bool = False  # its state concatenates its parameters, so they cannot be reordered
    # Given the stored node, gives the prefixes of the keys that pass through the object's own code
    # as it loads. That code may resize, convert or rename them, so it judges whether they fit.
    converts: "Callable[[Stored], tuple[str, ...]] | None" = None
    # Gives a function that takes back what `set` may add to the object, or replace in it.
    snapshot: Callable[[], Callable[[], object]] | None = None


EVERY_KEY = ("",)  # for `Stateful.converts`


@dataclass(slots=True)
class Open:
    """A marker that accepts any stored value, and keeps `value` if none is stored."""

    value: Any = None


@dataclass(slots=True)
class Room:
    """A marker for a new tensor to read into, such as a moment that an optimizer has yet to
    make. With `replaces`, it keeps that tensor unchanged until the object's own code has run."""

    value: Any
    replaces: Any = None


@dataclass(slots=True)
class Pending:
    """A marker for a stored value that does not fit `value` now, and is taken if `fits` holds once
    every object has loaded. A module may resize a parameter whose moments an optimizer holds."""

    value: Any
    fits: Callable[[], bool]


@dataclass(slots=True)
class Unfit:
    """A marker that reports, with `reason`, that the stored value cannot replace `value`."""

    value: Any
    reason: str


Form: TypeAlias = "Scalar | Branch | Stateful | Arrays"


class Refusal(Exception):
    """Says why a value cannot be saved or restored. The caller that knows the value's key catches
    this, and raises Unsupported with the key."""


NODES_MAX = 1 << 24  # TREE_NODES_MAX of proto/limits.h


def too_many_nodes() -> Refusal:
    return Refusal(
        f"it has more than {NODES_MAX:,} values, which is a checkpoint's limit (a container "
        "counts each time that it appears); hold many numbers in an array"
    )


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def values_of(items: Items) -> list[Any]:
    return [value for _, value in items]
