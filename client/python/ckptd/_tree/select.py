"""`only=`, `skip=` and `rename=` each make a new stored tree, before anything is read."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._native.library import DICT, NONE
from ..errors import Invalid, Mismatch, NotFound
from .keys import KeyPath, Patterns, dotted
from .stored import Stored

_ANCHOR = "^"

# Whether a model was compiled is often a flag of the job, which a reader should not need to know.
_UNCOMPILE = {"_orig_mod": ""}


def select(root: Stored, only: Patterns, where: str) -> Stored:
    for glob in only.globs:
        pattern = Patterns(glob)
        if not any(pattern.match(path) for path, _ in root.leaves()):
            raise NotFound(f"only={glob!r} matches no key of {where}; {_some_keys(root)}")
    return _selected(root, (), only) or root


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
    """The tree as a save with `skip` would have left it: in a sequence, None holds the place."""
    if not skip or not node.children:
        return node
    children = []
    for child in node.children:
        if not skip.match((*path, child.name)):
            children.append(without(child, skip, (*path, child.name)))
        elif node.kind < DICT:
            children.append(Stored(NONE).altered(name=child.name))
    return node.altered(children=children)


class _Word(NamedTuple):
    """A component of a dotted key, and the depth in the tree of the key that it is part of."""

    text: str
    depth: int


def _words(path: Iterable[object]) -> list[_Word]:
    return [
        _Word(text, depth)
        for depth, name in enumerate(path)
        for text in (name.split(".") if isinstance(name, str) else [str(name)])
    ]


class _Rule:
    """Replaces a run of whole components wherever it occurs, or after "^" only at the start."""

    def __init__(self, old: str, new: str) -> None:
        if not isinstance(old, str) or not isinstance(new, str) or not old.strip("."):
            raise Invalid(f"rename maps part of a key to its replacement, not {old!r} to {new!r}")
        self.anchored = old.startswith(_ANCHOR)
        self.old, self.new = (
            text.split(".") if text else []
            for text in (old.removeprefix(_ANCHOR).strip("."), new.strip("."))
        )
        self.kept = 0  # leading components that stay as and where they are
        while self.kept < min(len(self.old), len(self.new)):
            if self.old[self.kept] != self.new[self.kept]:
                break
            self.kept += 1

    def matches(self, words: list[_Word], at: int) -> bool:
        found = [word.text for word in words[at : at + len(self.old)]]
        return found == self.old and not (self.anchored and at)

    def replace(self, words: list[_Word], at: int) -> list[_Word]:
        matched, added = words[at : at + len(self.old)], self.new[self.kept :]
        if len(matched) == len(self.new):
            return [_Word(text, word.depth) for text, word in zip(self.new, matched, strict=True)]
        depth = words[min(at + self.kept, len(words) - 1)].depth
        return matched[: self.kept] + [_Word(text, depth) for text in added]


class Renaming:
    def __init__(self, rename: Mapping[str, str]) -> None:
        if not isinstance(rename, Mapping):
            raise Invalid(f"rename must be a dict, {{OLD: NEW}}, not {rename!r}")
        self._rules = sorted((_Rule(*rule) for rule in rename.items()), key=lambda r: -len(r.old))
        self._rename = dict(rename)
        self._used = False

    def key(self, key: str) -> str:
        return dotted(word.text for word in self._apply(_words([key])))

    def tree(self, root: Stored, where: str) -> Stored:
        builder = _Builder(root)
        self._move(root, [], builder)
        if not self._used and self._rename == _UNCOMPILE:
            return root
        if not self._used:
            raise NotFound(f"rename={self._rename} matches no key of {where}; {_some_keys(root)}")
        return builder.root

    def _apply(self, words: list[_Word]) -> list[_Word]:
        renamed, at = [], 0
        while at < len(words):
            rule = next((rule for rule in self._rules if rule.matches(words, at)), None)
            if rule:
                self._used = True
                renamed += rule.replace(words, at)
            if not rule or not rule.old:
                renamed.append(words[at])
            at += len(rule.old) if rule and rule.old else 1
        return renamed

    def _move(self, node: Stored, chain: list[Stored], builder: "_Builder") -> None:
        for child in node.children:
            self._move(child, [*chain, child], builder)
        if not node.children and chain:
            builder.add(chain, self._keys([each.name for each in chain]))
        elif isinstance(metadata := node.notes.get("_metadata"), dict):
            path = [each.name for each in chain]
            # The entry of a wrapped module comes after its wrapper's, and replaces it.
            renamed = {self._prefix(path, prefix): value for prefix, value in metadata.items()}
            builder.set_metadata(node, renamed)

    def _keys(self, path: list[Any]) -> dict[int, str]:
        """The new key at each depth that still has one."""
        keys: dict[int, list[str]] = {}
        for word in self._apply(_words(path)):
            keys.setdefault(word.depth, []).append(word.text)
        return {depth: dotted(texts) for depth, texts in keys.items()}

    def _prefix(self, path: list[Any], prefix: str) -> str:
        used = self._used
        key = self._keys([*path, f"{prefix}.\0" if prefix else "\0"]).get(len(path), "")
        self._used = used
        return key.removesuffix("\0").removesuffix(".")


class _Builder:
    """Grows the renamed tree leaf by leaf."""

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
    best = max(ranked[:6], key=mended, default=None)
    if best is None or 2 * mended(best) < min(len(missing), len(unused)):
        return {}
    return dict([best])


def _rules_between(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    """The plainest first."""
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    same = 0
    while same < min(len(old), len(new)) and old[same] == new[same]:
        same += 1
    anchored = (_ANCHOR + dotted(old), dotted(new))
    return (
        [(dotted(old[same:]), dotted(new[same:])), anchored] if dotted(old[same:]) else [anchored]
    )
