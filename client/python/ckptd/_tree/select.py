"""Applies `only=`, `skip=` and `rename=` to a checkpoint's tree, before any tensor is read.

Each gives a new tree and leaves its argument unchanged. libckpt decides which keys match and what
they become (see keys.py); this module moves the nodes accordingly."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from .._native.library import DICT, NONE
from ..errors import Invalid, Mismatch, NotFound
from .keys import KeyPath, Patterns, Rules, dotted
from .stored import Stored

_ANCHOR = "^"

# Whether a model was compiled is often a flag of the job, which a reader should not need to know.
_UNCOMPILE = {"_orig_mod": ""}


def select(root: Stored, only: Patterns, where: str) -> Stored:
    """The part of the tree that `only` matches. Every pattern must match something."""
    patterns = Patterns(only.globs)  # a copy, which has not seen another checkpoint's keys
    selected = _selected(root, (), patterns)
    if patterns.unmatched():  # a pattern may lie wholly within what another has selected
        for path, _ in root.leaves():
            patterns.match(path)
    for glob in patterns.unmatched():
        raise NotFound(f"only={glob!r} matches no key of {where}; {_some_keys(root)}")
    return selected or root


def _some_keys(root: Stored) -> str:
    keys = [dotted(next(child.leaves((child.name,)))[0]) for child in list(root.children)[:6]]
    return f"it has keys such as {', '.join(keys)}" if keys else "it has no keys"


def _selected(node: Stored, path: KeyPath, only: Patterns) -> Stored | None:
    if path and only.match(path):
        return node
    chosen = [_selected(child, (*path, child.name), only) for child in node.children]
    children = [child for child in chosen if child]
    if not children:
        return None
    if len(children) < len(chosen) and node.kind < DICT:  # items keep their indexes, as keys
        return node.altered(children=children, partial=True, kind=DICT, type=None)
    return node.altered(children=children, partial=True)


def without(node: Stored, skip: Patterns, path: KeyPath = ()) -> Stored:
    """The tree as a save with `skip` would have left it. In a list, a skipped item becomes None."""
    if not skip or not node.children:
        return node
    children = []
    for child in node.children:
        if not skip.match((*path, child.name)):
            children.append(without(child, skip, (*path, child.name)))
        elif node.kind < DICT:
            children.append(Stored(NONE).altered(name=child.name))
    return node.altered(children=children)


class Renaming:
    """The rules of one `rename=`, which apply in the order given."""

    def __init__(self, rename: Mapping[str, str]) -> None:
        if not isinstance(rename, Mapping):
            raise Invalid(f"rename must be a dict, {{OLD: NEW}}, not {rename!r}")
        self._rename = dict(rename)
        self._rules = Rules(list(rename.items()))
        self._metadata: list[tuple[Stored, list[Any]]] = []  # state_dicts, and their paths

    def key(self, key: str) -> str:
        return self._rules.apply(key)[0]

    def tree(self, root: Stored, where: str) -> Stored:
        self._check_swaps(root)
        builder = _Builder(root)
        self._move(root, [], builder)
        if not any(self._rules.used) and self._rename == _UNCOMPILE:
            return root
        if not any(self._rules.used):
            raise NotFound(f"rename={self._rename} matches no key of {where}; {_some_keys(root)}")
        for old, used in zip(self._rename, self._rules.used, strict=True):
            if not used and _occurs(old, root):
                raise Invalid(
                    f'rename applies its rules in order, and earlier ones leave no "{old}" for '
                    "its own rule; put that rule first"
                )
        for node, path in self._metadata:
            # The entry of a wrapped module comes after its wrapper's, and replaces it.
            entries = node.notes["_metadata"].items()
            builder.set_metadata(node, {self._prefix(path, name): entry for name, entry in entries})
        return builder.root

    def _check_swaps(self, root: Stored) -> None:
        """Refuses {"a": "b", "b": "a"} and the like, which in order would merge a and b."""
        written: set[str] = set()
        for old, new in self._rename.items():
            if old.lstrip(_ANCHOR).strip(".") in written and _occurs(old, root):
                raise Mismatch(
                    f'rename applies its rules in order, so the rule for "{old}" would also take '
                    "what an earlier rule gave that name; put it first, or swap two names by way "
                    'of a third: {"a": "tmp", "b": "a", "tmp": "b"}'
                )
            if new.strip("."):
                written.add(new.strip("."))

    def _move(self, node: Stored, chain: list[Stored], builder: "_Builder") -> None:
        for child in node.children:
            self._move(child, [*chain, child], builder)
        if not node.children and chain:
            builder.add(chain, self._keys([each.name for each in chain]))
        elif isinstance(node.notes.get("_metadata"), dict):
            self._metadata.append((node, [each.name for each in chain]))

    def _keys(self, path: list[Any]) -> dict[int, str]:
        """The new name at each depth of the tree that still has one."""
        names = [str(name) for name in path]
        depths = [depth for depth, name in enumerate(names) for _ in range(name.count(".") + 1)]
        renamed, origins = self._rules.apply(".".join(names))
        keys: dict[int, str] = {}
        for text, origin in zip(renamed.split("."), origins, strict=False):  # "" may have none
            depth = depths[origin]
            keys[depth] = f"{keys[depth]}.{text}" if depth in keys else text
        return keys

    def _prefix(self, path: list[Any], prefix: str) -> str:
        """A module's new name in `_metadata`, found by renaming a made-up parameter of it."""
        key = self._keys([*path, f"{prefix}.\0" if prefix else "\0"]).get(len(path), "")
        return key.removesuffix("\0").removesuffix(".")


def _occurs(old: str, root: Stored) -> bool:
    """Whether a rule for `old` would match a key as the checkpoint spells it."""
    rules = Rules([(old, "new")])
    for path, _ in root.leaves():
        rules.apply(dotted(path))
    return any(rules.used)


class _Builder:
    """Builds the renamed tree leaf by leaf, and raises Mismatch if two keys collide."""

    def __init__(self, root: Stored) -> None:
        self.root = root.altered(children=[])
        self._copies = {id(root): self.root}
        self._index: dict[tuple[int, Any], tuple[Stored, str]] = {}

    def add(self, chain: list[Stored], keys: dict[int, str]) -> None:
        old = dotted(each.name for each in chain)
        if not keys:
            raise Mismatch(f'rename leaves nothing of the key "{old}"')
        parent, last = self.root, max(keys)
        for depth, text in keys.items():
            original = chain[depth]
            name, key = (
                (original.name, original.key) if text == str(original.name) else (text, None)
            )
            if isinstance(original.name, int) and text.isdecimal():
                name = int(text)
            child, first = self._index.get((id(parent), name), (None, ""))
            if child is None:
                model = chain[-1] if depth == last else original
                child = model.altered(name=name, key=key, children=[])
                self._append(parent, child, old if depth == last else "")
                self._copies[id(model)] = child
            elif first or depth == last:
                other = f'"{first}"' if first else "other keys"
                raise Mismatch(f'rename gives "{old}" and {other} the same key, "{text}"')
            parent = child

    def _append(self, parent: Stored, child: Stored, leaf_key: str) -> None:
        assert isinstance(parent.children, list)
        if parent.kind < DICT and child.name != len(parent.children):
            parent.kind, parent.type = DICT, None
        parent.children.append(child)
        self._index[id(parent), child.name] = (child, leaf_key)

    def set_metadata(self, original: Stored, metadata: dict[str, Any]) -> None:
        if copy := self._copies.get(id(original)):
            copy.notes = copy.notes | {"_metadata": metadata}


def suggest_rename(missing: Sequence[str], unused: Sequence[str]) -> dict[str, str]:
    """The one rule that turns most unused keys into missing ones, if it accounts for half."""
    wanted = set(missing)
    by_ending: dict[str, list[list[str]]] = collections.defaultdict(list)
    for key in missing:
        by_ending[key.rpartition(".")[2]].append(key.split("."))
    candidates = collections.Counter(
        rule
        for key in unused[:: len(unused) // 16 + 1]
        for target in by_ending[key.rpartition(".")[2]][:2000]
        for rule in _rules_between(key.split("."), target)
    )

    def mended(rule: tuple[str, str]) -> int:
        renaming = Renaming(dict([rule]))
        return len(wanted.intersection(map(renaming.key, unused)))

    ranked = sorted(candidates, key=lambda rule: (-candidates[rule], dotted(rule).count(".")))
    best = max(itertools.islice(filter(_is_well_formed, ranked), 6), key=mended, default=None)
    if best is None or 2 * mended(best) < min(len(missing), len(unused)):
        return {}
    return dict([best])


def _rules_between(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    """The rules that would turn the components `old` into `new`, the plainest first."""
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    same = 0
    while same < min(len(old), len(new)) and old[same] == new[same]:
        same += 1
    anchored = (_ANCHOR + dotted(old), dotted(new))
    return [(dotted(old[same:]), dotted(new[same:])), anchored]


def _is_well_formed(rule: tuple[str, str]) -> bool:
    try:
        Rules([rule])
    except Invalid:
        return False
    return True
