"""Compares a checkpoint's tree with the caller's template, and plans the restore.

Matching writes nothing of the caller's. It tells the Reader which tensors to read and the Undo what
will change, and records every difference in a Report. Once the tensors are read, `finish` does the
restore.

An object may resize, convert or rename its state as it loads. So a difference in what passes
through an object's own code is deferred: the object gets the value as it was saved. If the object
rejects it, `finish` raises Mismatch, and restore.py matches again without trusting any object."""

import collections
import enum
import functools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, cast

from .._arrays.base import Arrays, Shape
from .._native.library import (
    BOOL,
    CODE,
    COMPLEX,
    DICT,
    FLOAT,
    INT,
    LIST,
    NONE,
    OBJECT,
    SET,
    TENSOR,
    TREE_DEPTH_MAX,
)
from .._warn import warn
from ..errors import Mismatch
from .attributes import Attributes, split
from .changes import changes
from .classes import Classifier, walk
from .forms import (
    EVERY_KEY,
    OBJECT_NOTE,
    Branch,
    Form,
    Items,
    Open,
    Pending,
    Refusal,
    Room,
    Scalar,
    Stateful,
    Unfit,
    class_name,
)
from .keys import KeyPath, Patterns, dotted
from .objects import code_name, is_optional
from .pairing import Unpaired, paired, parameter_names
from .read import Later, Reader, refused, resolve, resolve_items, with_attributes
from .report import Report, printable
from .revive import short_name, stored_code
from .select import without
from .stored import Stored
from .undo import Undo

_KINDS = (
    *("None", "a bool", "an int", "an int", "a float", "a complex", "a str", "bytes", "a tensor"),
    *("a list", "a tuple", "a set", "a dict", "an object", "a callable", "a cycle"),
)


_UNPAIRED_KEYS = ("missing_keys", "unexpected_keys")


class _Mode(NamedTuple):
    """How the part of the template that is being matched may be restored."""

    arrays_in_place: bool
    containers_in_place: bool  # false within a state_dict(), whose containers may be the object's
    loose: bool = False  # any stored plain data is accepted, and left to load_state_dict to judge
    children_loose: bool = False
    arrays_new: bool = False  # the arrays were made for this load, so they need no backup
    converts: tuple[str, ...] = ()  # differences are deferred, at keys with these prefixes


class Trust(enum.IntEnum):
    """Which objects may judge the differences in their state."""

    NONE = 0
    MODULES = 1  # whose load_state_dict at least compares keys and shapes
    ALL = 2


class Matcher:
    """Matches one template. Afterwards `report`, `changes` and `undo` describe the restore."""

    def __init__(
        self,
        reader: Reader,
        only: Patterns,
        skip: Patterns,
        foreign: bool,
        rename: Callable[[str], str] = str,
        trust: Trust = Trust.NONE,
    ) -> None:
        """`foreign` says that the tree came from files, whose formats spell keys in their own ways.
        `rename` maps a key as it was saved to the key that the tree now has."""
        self.undo = Undo()
        self.report = Report()
        self.changes: list[str] = []  # the template's settings that get other values
        self.deferred = 0  # how many differences are left to objects
        self._trust = trust
        self._checks: list[Callable[[], bool]] = []  # what must hold once every object has loaded
        self._reader = reader
        self._only, self._skip, self._foreign = only, skip, foreign
        self._rename = rename
        self._template: Any = None
        self._learned_all = False
        self._depth_in_objects = 0
        self._classifier = Classifier()
        self._written: dict[Hashable, tuple[Stored, KeyPath]] = {}
        self._absent: dict[str, Hashable] = {}  # missing arrays, with their identity
        self._arrays_matched = self._leaves_matched = 0

    def match(self, template: Any, root: Stored, in_place: bool) -> Any:
        self._template = template
        result = self._match(template, root, (), _Mode(in_place, in_place))
        report = self.report
        if self._foreign:  # safetensors has one name for tied weights
            report.missing = [k for k in report.missing if self._absent.get(k) not in self._written]
        hopeless = not self._leaves_matched or self._absent and not self._arrays_matched
        if report and hopeless and not report.unmatched:
            report.unmatched.append("the state")
        return result

    def finish(self, result: Any) -> Any:
        """Does the restore, once the tensors are read. Raises Mismatch if a difference that was
        deferred proves to be real."""
        value = resolve(result)
        if not all(check() for check in self._checks):
            raise Mismatch("an object took a state that does not fit it")
        return value

    def learn(self, template: Any) -> None:
        """Lets the reader make instances of the classes in `template`."""
        for _, value, form in walk(template):
            self._reader.classes.learn(value, form)
            for key, _ in form.items if isinstance(form, Branch) else ():
                self._name(key)

    def _form(self, like: Any, path: KeyPath) -> "Form | None":
        try:
            if len(path) > TREE_DEPTH_MAX:
                raise Refusal(f"it contains itself, or is nested more than {TREE_DEPTH_MAX} deep")
            form = self._classifier.form(like)
        except Refusal as refusal:
            raise refused(path, refusal) from None
        self._reader.classes.learn(like, form)
        return form

    def _match(self, like: Any, node: Stored, path: KeyPath, mode: _Mode) -> Any:
        if node.kind >= CODE or self._skip.match(path):
            return _kept(like)
        if type(like) is Room:
            if like.replaces is not None and not mode.converts:
                return self._match(like.replaces, node, path, mode)
            self.undo.keep_arrays_in(like.replaces)
            mode = mode._replace(arrays_in_place=True, arrays_new=True)
            return self._match(like.value, node, path, mode)
        if type(like) is Pending:
            if self._trust == Trust.ALL:
                self._checks.append(like.fits)
                return self._defer(like.value, node, path)
            return self._match(like.value, node, path, mode)
        if type(like) is Open:
            if _object_in(node) or self._skips_within(like.value, path):
                return self._match(like.value, node, path, _Mode(True, False, True, True))
            return self._take(like.value, node, path)
        if type(like) is Unfit:
            if mode.converts:
                return self._defer(like.value, node, path)
            self.report.changed[dotted(path)] = like.reason
            return _kept(like)
        form = self._form(like, path)
        if name := code_name(form):
            if node.kind == NONE and not mode.converts:  # it was left out of a list
                return _kept(like)
            if short_name(stored_code(node) or "") == short_name(name):
                self._leaves_matched += 1
                return _kept(like)
            return self._differs(like, node, path, mode, name)
        if isinstance(form, Branch):
            node, attributes = split(node)
            self._depth_in_objects += form.elastic
            result = self._branch(like, form, node, path, mode)
            self._depth_in_objects -= form.elastic
            return self._attributes(like, result, attributes, path, mode) if attributes else result
        if isinstance(form, Stateful):
            return self._stateful(like, form, node, path)
        if form is None:  # in a list, None holds the place of what was left out
            return _kept(like) if node.kind == NONE else self._differs(like, node, path, mode)
        try:
            if isinstance(form, Arrays) and (spec := form.spec(like)):
                return self._array(like, form, spec, node, path, mode)
        except Refusal as refusal:
            raise refused(path, refusal) from None
        if like is None and node.kind == NONE:
            return _kept(like)
        if like is None or mode.loose or node.kind <= TENSOR and not node.shape:
            return self._take(like, node, path)
        return self._differs(like, node, path, mode)

    def _take(self, like: Any, node: Stored, path: KeyPath) -> Any:
        node = without(node, self._skip, path)
        return self._replaces(like, node, path) or self._reader.value(node, path)

    def _defer(self, like: Any, node: Stored, path: KeyPath) -> Any:
        self.deferred += 1
        return self._take(like, node, path)

    def _replaces(self, like: Any, node: Stored, path: KeyPath) -> Later | None:
        """Records that the stored value replaces `like`, and gives None. If it cannot replace
        `like`, reports the difference and gives the value to keep instead."""
        if node.kind >= LIST and (lacking := self._lacking(like, node)):
            self.report.changed[dotted(path)] = (
                f"{lacking} in the checkpoint, and none in the state; a load imports nothing"
            )
            return _kept(like)
        if self._depth_in_objects:
            if name := _object_in(node):
                self.report.changed[dotted(path)] = (
                    f"the state of a {name} in the checkpoint, and no such object here to take it"
                )
                return _kept(like)
            if node.kind >= TENSOR and like is not None:
                self.undo.keep_arrays_in(like)
        self.changes += changes(like, node, path)
        self._leaves_matched += 1
        return None

    def _lacking(self, like: Any, node: Stored) -> str | None:
        if not self._reader.classes.lacking(node):
            return None
        self.learn([like, None if self._learned_all else self._template])
        self._learned_all = True
        return self._reader.classes.lacking(node)

    def _skips_within(self, like: Any, path: KeyPath) -> bool:
        """Whether `skip` matches a key below `path` in the template."""
        branches = (each for each in walk(like, path) if isinstance(each[2], Branch))
        return bool(self._skip) and any(
            self._skip.match((*inner, key))
            for inner, _, form in branches
            for key, _ in cast(Branch, form).items
        )

    def _differs(self, like: Any, node: Stored, path: KeyPath, mode: _Mode, here: str = "") -> Any:
        if mode.converts:
            return self._defer(like, node, path)
        there = _spell(node.dtype, node.shape) if node.kind == TENSOR else _KINDS[node.kind]
        there = stored_code(node) or there
        here = here or class_name(type(like)).removeprefix("builtins.")
        self.report.changed[dotted(path)] = f"{there} in the checkpoint, {here} here"
        return _kept(like)

    def _array(
        self,
        like: Any,
        arrays: Arrays,
        spec: tuple[str, Shape],
        node: Stored,
        path: KeyPath,
        mode: _Mode,
    ) -> Any:
        if node.kind in (BOOL, INT, FLOAT, COMPLEX) and not spec[1] and _holds(spec[0], node.value):
            self._leaves_matched += 1
            self.undo.keep_array(arrays, like)  # its object will copy the number into it
            return arrays.filled(like, node.value)
        if node.kind != TENSOR or (node.dtype, node.shape) != spec:
            if mode.loose and (node.kind == NONE or 0 in spec[1]):
                return self._take(like, node, path)
            if mode.converts:
                self._arrays_matched += 1
                taken = self._defer(like, node, path)
                return Later(lambda: arrays.moved(resolve(taken), like))
            self._absent[dotted(path)] = None
            return self._differs(like, node, path, mode, _spell(*spec))
        self._leaves_matched += 1
        self._arrays_matched += 1
        if mode.arrays_in_place and (identity := arrays.identity(like)) is not None:
            first, first_path = self._written.setdefault(identity, (node, path))
            if first is not node:
                if not self._reader.equal(first, node):
                    self.report.changed[dotted(path)] = (
                        f"tied to {dotted(first_path)} here, but the checkpoint has other values"
                    )
                return _kept(like)
            if not mode.arrays_new:
                self.undo.keep_array(arrays, like)
        elif self._depth_in_objects:
            self.undo.keep_array(arrays, like)  # its object will copy the new array into it
        return self._reader.array(arrays, node, like, mode.arrays_in_place)

    def _stateful(self, like: Any, form: Stateful, node: Stored, path: KeyPath) -> Later:
        node = node.altered(notes={k: v for k, v in node.notes.items() if k != OBJECT_NOTE})
        if node.notes.get("module"):
            node = _state_dict_of(node)
        trusted = self._trust >= (Trust.MODULES if form.rigid else Trust.ALL)
        converts = form.converts(node) if form.converts and trusted else ()
        try:
            state = form.get()
            node = self._paired(form, node)
            expected = form.expect(state, node) if form.expect else state
        except Refusal as refusal:
            raise refused(path, refusal) from None
        except Unpaired as reason:
            expected, converts = Unfit(state, str(reason)), ()
        if self._skip:
            expected = self._own_where_skipped(expected, state, path)
        matched, differences = self._leaves_matched, len(self.report)
        mode = _Mode(True, False, children_loose=not form.rigid, converts=converts)
        deferred = self.deferred
        if form.rigid and not state and node.children:  # an empty dict would take anything
            if not converts:
                self._note_unused(node, path)
                return _kept(like)
            self.deferred += 1
        settings = len(self.changes)
        self._depth_in_objects += 1
        restored = self._match(expected, node, path, mode)
        self._depth_in_objects -= 1
        if form.random:
            del self.changes[settings:]
        if self._leaves_matched == matched:
            if len(self.report) > differences and type(expected) is not Unfit:
                self.report.unmatched.append(f'"{dotted(path)}"' if path else "the state")
            if len(self.report) > differences:
                return _kept(like)

        judges = self.deferred > deferred
        if judges and isinstance(state, dict):
            self._check_renamed(form, state, node)

        def restore() -> Any:
            new = resolve(restored)
            self.undo.before_set(like, form, state, path)
            try:
                outcome = form.set(new)
            except Exception as error:
                if judges:
                    raise Mismatch(f'"{dotted(path)}" rejects its state: {error!r}') from error
                raise
            # A module that loads with strict=False reports what it could not pair.
            if judges and all(getattr(outcome, keys, ()) for keys in _UNPAIRED_KEYS):
                raise Mismatch(f'"{dotted(path)}" passed over some of its state')
            return like

        return Later(restore, in_place=True)

    def _check_renamed(self, form: Stateful, state: dict[Any, Any], node: Stored) -> None:
        """Many objects, torch's schedulers among them, load any dict without looking at it. If the
        checkpoint has other keys in place of the object's, and the object ends up holding those, it
        has renamed nothing: it has swallowed the state of another kind of object."""
        stored = {child.name for child in node.children}
        absent = [key for key in state if self._name(key) not in stored]
        foreign = stored.difference(map(self._name, state))
        if foreign and not all(str(key).startswith("_") for key in absent):
            self._checks.append(lambda: foreign.isdisjoint(form.get()))

    def _paired(self, form: Stateful, node: Stored) -> Stored:
        if not form.groups:
            return node
        found = walk(self._template)
        names = parameter_names((path, f) for path, _, f in found if isinstance(f, Stateful))
        reordered = paired(node, form.groups, names, self._rename)
        if reordered is not node and form.ordered:
            raise Unpaired("its parameters are in another order in the checkpoint")
        return reordered

    def _own_where_skipped(self, expected: Any, own: Any, path: KeyPath) -> Any:
        """Puts the object's `own` values into `expected` wherever `skip` matches. A skipped part
        goes to `load_state_dict` as it is, so it must not be a marker such as Open."""
        if expected is own:
            return own
        if own is not None and self._skip.match(path):
            return own
        if type(expected) is list and type(own) is list and len(own) == len(expected):
            pairs = enumerate(zip(expected, own, strict=True))
            return [self._own_where_skipped(*pair, (*path, index)) for index, pair in pairs]
        if type(expected) is not dict:
            return expected
        own = own if isinstance(own, dict) else {}
        return {
            key: self._own_where_skipped(value, own.get(key), (*path, key))
            for key, value in expected.items()
            if key in own or type(value) is Room or not self._skip.match((*path, key))
        }

    def _branch(self, like: Any, form: Branch, node: Stored, path: KeyPath, mode: _Mode) -> Any:
        if form.whole or node.kind < LIST:
            return self._whole(like, form, node, path, mode)
        if mode.containers_in_place and _is_fresh_optimizer_state(like):
            warn(
                f'"{dotted(path)}" is an optimizer\'s state_dict(), and filling that does not '
                "restore the optimizer; put the model, the scheduler and the optimizer itself in "
                "the state, not their state_dict()"
            )
        if form.elastic and self._trust == Trust.ALL:
            mode = mode._replace(converts=EVERY_KEY)
        pairs, unused = self._pair(form, node)
        differ = unused or any(child is None for child in pairs)
        data = (
            differ and (form.grows or mode.loose) and not node.partial and self._is_data(like, path)
        )
        if data and (form.fixed or not self._skips_within(like, path)):
            return self._whole(like, form, node, path, mode)
        checked = mode._replace(loose=mode.children_loose, converts=())
        # An object that renames keys may move a value onto an array that it has yet to read.
        in_place = mode.arrays_in_place and (mode.containers_in_place or not differ)
        converted = checked._replace(converts=EVERY_KEY, arrays_in_place=in_place)
        any_keys = form.kind != OBJECT and not form.fixed
        items: Items = []
        for (key, child), stored in zip(form.items, pairs, strict=True):
            converts, inner = mode.converts and str(key).startswith(mode.converts), (*path, key)
            if stored is not None:
                items.append(
                    (key, self._match(child, stored, inner, converted if converts else checked))
                )
            elif self._skip.match(inner) or data and self._skips_within(child, inner):
                items.append((key, _kept(child)))
            elif data:
                continue
            elif converts and any_keys and not node.partial and self._was_savable(child, inner):
                self._leave_out(child, inner)
            else:
                self._note_missing(child, inner)
                items.append((key, _kept(child)))
        for stored in unused:
            converts = (any_keys or form.elastic) and str(stored.name).startswith(mode.converts)
            if not data and not converts:
                self._note_unused(stored, (*path, stored.name))
            elif not self._skip.match((*path, stored.name)) and stored.kind < CODE:
                key = stored.name if stored.key is None else self._reader.value(stored.key, path)
                take = self._take if data else self._defer
                items.append((key, take(None, stored, (*path, stored.name))))
        if mode.containers_in_place and form.assign:
            return self._assigned(like, form, items, path)
        same = mode.containers_in_place and not form.derived and all(_stays(v) for _, v in items)
        return Later(functools.partial(_rebuild, like, form, items, node, same), in_place=same)

    def _attributes(self, like: Any, result: Any, node: Stored, path: KeyPath, mode: _Mode) -> Any:
        """Gives `result`, which restores the container `like`, the attributes in `node`."""
        own = getattr(like, "__dict__", {})
        template = Attributes((c.name, own[c.name]) for c in node.children if c.name in own)
        path = (*path, node.name)
        if self._skip.match(path):
            return result
        found = self._match(template, node, path, mode)

        def restore() -> Any:
            made, attributes = resolve(result), resolve(found)
            if made is like:
                self.undo.before_attributes(like, path)
            return with_attributes(made, attributes)

        return Later(restore, _stays(result))

    def _was_savable(self, like: Any, path: KeyPath) -> bool:
        """Whether a save would have stored all of `like`, had the object had it then."""
        return self._form(like, path) is not None and not self._skips_within(like, path)

    def _leave_out(self, like: Any, path: KeyPath) -> None:
        """Defers a key that the checkpoint lacks, and tells the user of it."""
        self.deferred += 1
        self.undo.keep_arrays_in(like.value if type(like) is Open else like)
        if not str(path[-1]).startswith("_"):
            self.changes.append(printable(f"{dotted(path)}: not saved, so left to its object"))

    def _whole(self, like: Any, form: Branch, node: Stored, path: KeyPath, mode: _Mode) -> Any:
        """Restores a container as one value: the stored items replace the template's items."""
        self._is_data(like, path)  # called so that the reader learns the template's classes
        if node.kind >= LIST and (node.kind >= DICT) == (form.kind >= DICT):
            if (form.notes or {}).get("spec") != node.notes.get("spec"):
                if mode.converts:
                    return self._defer(like, node, path)
                return self._differs_in_spec(like, form, node, path)
            node = without(node, self._skip, path)
            if kept := self._replaces(like, node, path):
                return kept
            if mode.containers_in_place and form.assign:
                return self._assigned(like, form, self._reader.items(node, path), path)
            if form.rebuild is None or form.fixed or mode.loose and form.type != node.type:
                return self._reader.value(node, path)
            try:
                return self._reader.built(node, path, form.rebuild)
            except (LookupError, TypeError, ValueError):  # no such member of an enum, say
                return self._differs(like, node, path, mode)
        if mode.loose and (node.kind == NONE or self._is_data(like, path)):
            return self._take(like, node, path)
        if node.kind == NONE and not form.items:  # as Orbax writes an empty node
            return _kept(like)
        return self._differs(like, node, path, mode)

    def _assigned(self, like: Any, form: Branch, items: Items, path: KeyPath) -> Later:
        def assign() -> Any:
            assert form.assign
            new = resolve_items(items)
            self.undo.before_assign(form, path)
            form.assign(new)
            return like

        return Later(assign, in_place=True)

    def _differs_in_spec(self, like: Any, form: Branch, node: Stored, path: KeyPath) -> Later:
        there = node.notes.get("spec") or _KINDS[node.kind]
        here = (form.notes or {}).get("spec") or _KINDS[form.kind]
        self.report.changed[dotted(path)] = f"{there} in the checkpoint, {here} here"
        return _kept(like)

    def _pair(self, form: Branch, node: Stored) -> tuple[list[Stored | None], list[Stored]]:
        """The stored child (or None) for each item of the template, and the children left over."""
        left = {child.name: child for child in node.children}
        pairs = [left.pop(self._name(key), None) for key, _ in form.items]
        if left and self._foreign:
            for index, (key, _) in enumerate(form.items):
                if pairs[index] is None:
                    position = index if form.kind == OBJECT else None
                    pairs[index] = _respelled(left, str(key), position)
        return pairs, list(left.values())

    def _name(self, key: Any) -> Any:
        """Converts a key of the template to what `Stored.as_name` gives for the same key."""
        if type(key) is str or type(key) is int:
            return key
        form = self._form(key, ())
        if isinstance(form, Branch):
            names = (self._name(child) for _, child in form.items)
            return frozenset(names) if form.kind == SET else tuple(names)
        return form.value if isinstance(form, Scalar) else key

    def _leaves(
        self, like: Any, path: KeyPath, is_leaf: Callable[[Branch], bool] = lambda _: False
    ) -> "Iterator[tuple[KeyPath, Any, Form | None]]":
        like = like.value if type(like) in (Room, Pending) else like
        form = None if type(like) is Open else self._form(like, path)
        opens = isinstance(form, Branch) and not (form.whole and form.kind != SET or is_leaf(form))
        if opens and isinstance(form, Branch) and form.items:
            for key, child in form.items:
                self._name(key)
                yield from self._leaves(child, (*path, key), is_leaf)
        else:
            yield path, like, form

    def _is_data(self, like: Any, path: KeyPath) -> bool:
        """Whether the template holds only plain data: no array with a shape, and no object."""
        return all(
            isinstance(form, Scalar | Branch) or isinstance(form, Arrays) and not form.spec(leaf)
            for _, leaf, form in self._leaves(like, path)
        )

    def _note_missing(self, like: Any, path: KeyPath) -> None:
        for leaf_path, leaf, form in self._leaves(like, path, is_optional):
            if form is None or code_name(form) or self._skip.match(leaf_path):
                continue
            if isinstance(form, Stateful):
                self._note_missing(form.get(), leaf_path)
            elif is_optional(form) and not self._depth_in_objects:
                self.changes.append(printable(f"{dotted(leaf_path)}: not saved, so left as it is"))
            elif not self._only or self._only.match(leaf_path):
                if isinstance(form, Arrays):
                    self._absent[dotted(leaf_path)] = form.identity(leaf)
                empty = leaf is None or isinstance(form, Branch) and not form.items
                if not (empty and self._foreign):
                    self.report.missing.append(dotted(leaf_path))

    def _note_unused(self, node: Stored, path: KeyPath) -> None:
        self.report.unused += [
            dotted(leaf_path)
            for leaf_path, leaf in node.leaves(path)
            if leaf.kind < CODE and not self._skip.match(leaf_path)
        ]


def _is_fresh_optimizer_state(like: Any) -> bool:
    if type(like) is not dict or like.keys() != {"state", "param_groups"}:
        return False
    return type(like["state"]) is dict and not like["state"]


def _holds(dtype: str, number: Any) -> bool:
    """Whether an element can take the number with no more harm than a float's rounding."""
    if isinstance(number, complex):
        return dtype.startswith("complex")
    if dtype == "bool":
        return number in (0, 1)
    if not (integer := re.fullmatch(r"(u?)int(\d+)", dtype)):
        return True
    count = 1 << int(integer[2])
    lowest = 0 if integer[1] else -count // 2
    return bool(lowest <= number < lowest + count and number == int(number))


def _spell(dtype: str, shape: Shape) -> str:
    return f"{dtype}{list(shape)}"


def _kept(like: Any) -> Later:
    """The result for a part of the template that the load leaves as it is."""
    if type(like) is Room and like.replaces is None:  # an optimizer's moments start at zero
        return Later(like.value.zero_, in_place=True)
    if type(like) is Room:
        return _kept(like.replaces)
    value = like.value if type(like) in (Open, Pending, Unfit) else like
    return Later(lambda: value, in_place=True)


def _stays(value: Any) -> bool:
    return type(value) is Later and value.in_place


def _object_in(node: Stored) -> str | None:
    """The class of the first object, at `node` or below, that was saved as a part of another
    object's state; or None."""
    found = node.notes.get(OBJECT_NOTE) or next(filter(None, map(_object_in, node.children)), None)
    return str(found) if found else None


def _rebuild(like: Any, form: Branch, items: Items, node: Stored, same: bool) -> Any:
    assert form.rebuild
    items = resolve_items(items)
    if same:
        return like
    made = form.rebuild(items)
    # load_state_dict reads each module's version from `_metadata`, to convert older layouts.
    if isinstance(made, collections.OrderedDict) and isinstance(node.notes.get("_metadata"), dict):
        metadata = {**vars(made).get("_metadata", {}), **node.notes["_metadata"]}
        vars(made)["_metadata"] = collections.OrderedDict(metadata)
    return made


def _state_dict_of(module: Stored) -> Stored:
    """The tensors of a module that was pickled whole, under the keys of its state_dict()."""
    leaves = (leaf.altered(name=dotted(path)) for path, leaf in module.leaves())
    return Stored(DICT).altered(children=[leaf for leaf in leaves if leaf.kind == TENSOR])


def _respelled(left: dict[Any, Stored], key: str, position: int | None) -> Stored | None:
    """Removes from `left`, and gives, the child that a file format wrote for `key` under another
    name: an index as text, a field by its position, or a subtree as dotted keys."""
    for name in key, position, str(position):
        if name in left and (name is key or position is not None):
            return left.pop(name)
    prefix = f"{key}."
    names = [name for name in left if isinstance(name, str) and name.startswith(prefix)]
    if not names:
        return None
    children = [left.pop(name).altered(name=name.removeprefix(prefix)) for name in names]
    return Stored(DICT).altered(name=key, children=children)
