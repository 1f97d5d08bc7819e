"""Turns the caller's state into a ckpt_state, which points at the caller's arrays.

The state is not changed, and a value that cannot be saved raises Unsupported with its key. The
trainer is blocked meanwhile, so each tensor takes as few calls as possible, and a dotted key is
built only to refuse or skip a value."""

import contextlib
import decimal
import gc
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

from .._arrays.base import Arrays, Boxes, Memory, Packer, Source
from .._native.library import (
    BIGINT,
    BOOL,
    BYTES,
    COMPLEX,
    DICT,
    FLOAT,
    INT,
    NONE,
    STRING,
    TREE_DEPTH_MAX,
    library,
)
from .._warn import warn
from ..errors import Unsupported
from .attributes import ATTRIBUTES_KEY, Attributes, is_state
from .classes import SCALARS, Classifier
from .forms import (
    NODES_MAX,
    OBJECT_NOTE,
    Branch,
    Refusal,
    Scalar,
    Stateful,
    class_name,
    too_many_nodes,
)
from .keys import KeyPath, Patterns, dotted, literal
from .objects import CODE_TYPE, code_name, is_optional
from .pairing import NAMES_NOTE, names_in_order, parameter_names

Node = int | None  # None once building has failed, which libckpt reports at the save
_LEFT_OUT = -1  # in place of a Node, for a value that is not saved
_MEASURE_EVERY = 1 << 17  # values
_CONTAINERS = (dict, list, tuple)
Kind = TypeVar("Kind", bound="Flattened")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector. Building a large tree would otherwise set off full collections,
    each of which walks the trainer's whole heap."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Flattened:
    """Owns a ckpt_state, and keeps alive what it points at. Use it as a context manager."""

    _alone = True  # no other rank saves a part of this checkpoint

    def __init__(self, skip: Patterns) -> None:
        self._lib = library()
        self.handle: int = self._lib.state_new()
        if not self.handle:
            raise MemoryError
        self._skip = skip
        self._classifier = Classifier()
        self._known = self._classifier.known
        self._packer = Packer()
        self._tensors: dict[Hashable, Node] = {}  # equal descriptions are the same elements
        self._kept: list[object] = []
        self._path: list[object] = []
        self._ancestors: dict[int, tuple[object, int]] = {}  # each with the length of its path
        self._count, self._measure_at = 0, _MEASURE_EVERY  # of the values so far
        self._sizes: dict[int, tuple[int, object]] = {}  # for _size, with the container kept alive
        self._in_pytree = False
        self._owner: object = None  # the object whose state is being walked
        self._objects: list[tuple[KeyPath, Stateful, Node]] = []
        self.optimizers: list[object] = []

    def __enter__(self: Kind) -> Kind:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lib.state_free(self.handle)
        self._kept.clear()
        self._objects.clear()

    def set_root(self, state: object) -> None:
        try:
            with collector_paused():
                self._lib.state_set_root(self.handle, self.node(state))
                self._name_parameters()
        except Refusal as refusal:
            key = dotted(self._path)
            if not key:
                raise Unsupported(f"cannot save the state: {refusal}") from None
            raise Unsupported(
                f'cannot save "{key}": {refusal}; to leave it out, pass skip={literal(key)!r}'
            ) from None

    def node(self, value: Any) -> Node:
        form = (self._known.get(type(value)) or self._classifier.form)(value)
        if isinstance(form, Arrays):
            return self._array(value, form)
        if isinstance(form, Scalar):
            return self._scalar(form.value, form.type and form.type.encode())
        if isinstance(form, Branch):
            return self._branch(value, form)
        if isinstance(form, Stateful):
            return self._stateful(value, form)
        return self._unknown(value)

    def _array(self, value: Any, arrays: Arrays) -> Node:
        return self.tensor(arrays.source(value))

    def tensor(self, source: Source) -> Node:
        boxes = source[0][3]
        if type(boxes) is not Boxes:
            return self._new_tensor(source)
        if not boxes.whole:
            raise _only_a_shard("a sharded array")
        return self._new_tensor(source, boxes[1:])

    def _new_tensor(self, source: Source, further: Sequence[Memory] = ()) -> Node:
        """`further` has the boxes of a sharded tensor that follow its first."""
        memory, type_name, notes = source
        self._kept.append(memory)
        packed = self._packer.pack(memory)
        identity = type(memory[3]) is Boxes and memory[3].identity or packed
        tied = self._tensors.get(identity)
        if tied:
            node: Node = self._lib.new_tie(self.handle, type_name, tied)
        else:
            node = self._lib.new_tensor(self.handle, type_name, packed)
            for box in further:
                self._lib.add_shard(self.handle, node, self._packer.pack(box))
            if memory[1] or identity is not packed:  # empty arrays may all have address 0
                self._tensors[identity] = node
        if notes:
            self._note(node, notes)
        return node

    def _scalar(self, value: Any, type_name: Any) -> Node:
        lib, cls = self._lib, type(value)
        if cls is str:
            data = value.encode("utf-8", "surrogatepass")
            node: Node = lib.new_text(self.handle, STRING, type_name, data, len(data))
        elif cls is bool or cls is int and -(2**63) <= value < 2**63:
            node = lib.new_int(self.handle, BOOL if cls is bool else INT, type_name, value)
        elif cls is int:
            data = str(decimal.Decimal(value)).encode()  # str(int) has a limit on digits
            node = lib.new_text(self.handle, BIGINT, type_name, data, len(data))
        elif cls is float or cls is complex:
            kind = FLOAT if cls is float else COMPLEX
            node = lib.new_float(self.handle, kind, type_name, value.real, value.imag)
        elif cls is bytes:
            node = lib.new_text(self.handle, BYTES, type_name, value, len(value))
        else:
            node = lib.new_node(self.handle, NONE, type_name)
        return node

    def _enter(self, value: object) -> None:
        if id(value) in self._ancestors:
            raise Refusal("it contains itself")
        if len(self._ancestors) >= TREE_DEPTH_MAX:
            raise Refusal(f"it is nested more than {TREE_DEPTH_MAX} deep")
        self._ancestors[id(value)] = value, len(self._path)

    def _measure(self) -> None:
        """Refuses a state with too many values now, and not after minutes of work on them."""
        self._measure_at = self._count + _MEASURE_EVERY
        for value, depth in self._ancestors.values():
            if depth and self._size(value, self._path[:depth]) > NODES_MAX:
                del self._path[depth:]
                raise too_many_nodes()
        if self._count > NODES_MAX:
            self._path.clear()
            raise too_many_nodes()

    def _size(self, value: Any, path: list[object]) -> int:
        """How many values plain containers hold. Looks only once into a shared container."""
        if type(value) not in _CONTAINERS or len(path) > TREE_DEPTH_MAX or self._skip.match(path):
            return 0
        if id(value) not in self._sizes:
            self._sizes[id(value)] = 0, value  # in case it contains itself
            size = len(value)
            for key, child in value.items() if type(value) is dict else enumerate(value):
                if type(child) in _CONTAINERS:
                    size += self._size(child, [*path, key])
            self._sizes[id(value)] = size, value
        return self._sizes[id(value)][0]

    def _branch(self, value: object, form: Branch) -> Node:
        # A pytree, such as an Equinox module, is always restored with a template, which has its
        # functions. Elsewhere a function without a name may well be hiding state.
        if form.type == CODE_TYPE and not self._in_pytree and "<" in (code_name(form) or ""):
            return self._unknown(value)
        if form.shard and self._alone:
            raise _only_a_shard("a sharded array")
        self._enter(value)
        if form.attributes and self._skip is not _NO_PATTERNS:  # a dict's key is saved without them
            self._add_attributes(form, form.attributes)
        self._count += len(form.items)
        if self._count > self._measure_at:
            self._measure()
        in_pytree, owner = self._in_pytree, self._owner
        if form.elastic:
            self._owner = value
        self._in_pytree = in_pytree or form.fixed
        handle, path, skip = self.handle, self._path, self._skip or None
        attach, new_text = self._lib.attach, self._lib.new_text
        parent: Node = self._lib.new_node(handle, form.kind, form.type and form.type.encode())
        keyed = form.kind >= DICT
        path.append(None)
        for key, child in form.items:
            path[-1] = key
            node = _LEFT_OUT if skip is not None and skip.match(path) else self.node(child)
            if not keyed:  # later children keep their places
                attach(handle, parent, None, self.node(None) if node == _LEFT_OUT else node)
            elif node == _LEFT_OUT:
                continue
            elif type(key) is str:
                data = key.encode("utf-8", "surrogatepass")
                attach(handle, parent, new_text(handle, STRING, None, data, len(data)), node)
            else:
                attach(handle, parent, self._key(key), node)
        path.pop()
        self._in_pytree, self._owner = in_pytree, owner
        del self._ancestors[id(value)]
        if form.notes:
            self._note(parent, form.notes)
        return parent

    def _add_attributes(self, form: Branch, attributes: dict[str, Any]) -> None:
        saved = Attributes(
            (name, each)
            for name, each in attributes.items()
            if is_state(each, self._classifier.form, self._ancestors)
        )
        if saved:
            form.items.append((ATTRIBUTES_KEY if form.kind >= DICT else len(form.items), saved))

    def _key(self, key: Any) -> Node:
        form = self._classifier.form(key)
        if isinstance(form, Arrays) and form.spec(key) is None:
            if type(key.item()) not in SCALARS:
                raise Refusal(f"a {key.dtype} cannot be a key; use a string or a number")
            node = self._scalar(key.item(), b"numpy.generic")
            self._note(node, {"numpy_dtype": key.dtype.str})
            return node
        if not isinstance(form, Scalar | Branch):
            raise Refusal(f"a {class_name(type(key))} cannot be a key; use a string or a number")
        return self._aside(key)

    def _note(self, node: Node, notes: dict[str, Any]) -> None:
        for name, value in notes.items():
            self._lib.attach_note(self.handle, node, name.encode(), self._aside(value))

    def _aside(self, value: Any) -> Node:
        """The node for a dict's key or for a note. Neither has a key, so `skip` does not apply."""
        skip, self._skip = self._skip, _NO_PATTERNS
        node = self.node(value)
        self._skip = skip
        return node

    def _stateful(self, value: object, form: Stateful) -> Node:
        if self._alone and form.is_shard and form.is_shard():
            raise _only_a_shard(f"a sharded {type(value).__name__}")
        self._enter(value)
        outer, self._owner = self._owner, value
        node = self.node(form.get())
        self._owner = outer
        del self._ancestors[id(value)]
        if outer is not None and node != _LEFT_OUT:
            self._note(node, {OBJECT_NOTE: class_name(type(value))})
        self._objects.append((tuple(self._path), form, node))
        if form.groups:
            self.optimizers.append(value)
        return node

    def _name_parameters(self) -> None:
        """Notes on each optimizer the names of its parameters, for pairing.py. This runs after the
        whole walk, because an optimizer may come before its module in the state."""
        optimizers = [(form.groups, node) for _, form, node in self._objects if form.groups]
        names = parameter_names(each[:2] for each in self._objects) if optimizers else {}
        for groups, node in optimizers if names else ():
            self._note_names(node, "\n".join(names_in_order(groups, names)))

    def _note_names(self, optimizer: Node, names: str) -> None:
        self._note(optimizer, {NAMES_NOTE: names})

    def _unknown(self, value: object) -> Node:
        if isinstance(value, types.MethodType) and value.__self__ is self._owner:
            return _LEFT_OUT  # the restored object will have this method already
        if isinstance(value, type) and hasattr(value, "state_dict"):
            raise Refusal(
                f"it is a class, a callable with no state; put an instance, {value.__name__}(), "
                "in the state"
            )
        if isinstance(value, types.MethodType) and value.__name__ == "state_dict":
            raise Refusal("it is the method state_dict; put the object itself in the state")
        if callable(value) and (name := getattr(value, "__qualname__", None)):
            raise Refusal(
                f"{name} is a callable that may hold state, and a checkpoint holds no code; only "
                "a module's own functions and classes are saved, by their names"
            )
        raise Refusal(
            f"a {class_name(type(value))} cannot be taken apart; give it state_dict() and "
            f"load_state_dict(), or call ckptd.register({type(value).__name__}, to_state, "
            "from_state)"
        )


class _Trial(Flattened):
    """Walks a state that may not be ready to save, such as one whose arrays have no values yet."""

    optional = False  # the walk was refused in a value that a checkpoint need not have

    def _array(self, value: Any, arrays: Arrays) -> Node:
        if arrays.sharded and self._alone:
            raise _only_a_shard("a sharded array")
        return self.node(None)

    def _stateful(self, value: object, form: Stateful) -> Node:
        # Only modules and optimizers are asked for their state. Asking a data loader may start its
        # first epoch, and torch's get_state_dict steps a fresh optimizer.
        get = form.get if form.parameters or form.groups else lambda: None

        def get_if_ready() -> Any:
            with contextlib.suppress(Exception):
                return get()

        form.get = get_if_ready
        return super()._stateful(value, form)

    def node(self, value: Any) -> Node:
        try:
            return super().node(value)
        except Refusal:
            self.optional |= bool(self._path) and is_optional(self._classifier.form(value))
            raise


def check_savable(state: object, skip: Patterns, alone: bool, may_skip: bool = False) -> None:
    """Raises Unsupported if `state` holds what a save would refuse, so that a new job hears of it
    before it trains. Copies nothing. `alone` says that no other rank will save a part.

    `may_skip` says that the saves may have further patterns. A value that a checkpoint need not
    have, such as a lock, then gets a warning, since a job may skip it only when it saves."""
    with _Trial(skip) as trial:
        trial._alone = alone
        try:
            trial.set_root(state)
        except Unsupported as error:
            if not (may_skip and trial.optional):
                raise
            warn(f"a save of this whole state will fail: {error}")


def _only_a_shard(what: str) -> Refusal:
    return Refusal(
        f"it is {what}, of which this rank holds only a shard. Give the run "
        'group=torch.distributed.group.WORLD or group="jax", and save on every rank'
    )


_NO_PATTERNS = Patterns(None)
