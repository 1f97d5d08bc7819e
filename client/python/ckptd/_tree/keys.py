"""Dotted keys, and the shell patterns that select them, as `ckpt` understands both."""

import fnmatch
import re
from collections.abc import Iterable

from ..errors import Invalid

KeyPath = tuple[object, ...]
Globs = str | Iterable[str] | None


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def literal(key: str) -> str:
    """The pattern that matches this key."""
    return "".join(f"[{char}]" if char in "*?[" else char for char in key)


def as_list(given: Globs) -> list[str]:
    return [] if given is None else [given] if isinstance(given, str) else list(given)


class Patterns:
    """Matches a key if a pattern matches it or a key above it. `*` crosses dots."""

    def __init__(self, globs: Globs) -> None:
        self.globs = [glob for glob in as_list(globs) if glob != ""]  # it would match the root
        if not all(isinstance(glob, str) for glob in self.globs):
            raise Invalid(f"patterns of keys must be strings, not {self.globs!r}")
        choices = [fnmatch.translate(glob + tail) for glob in self.globs for tail in ("", ".*")]
        self._regex = re.compile("|".join(choices)) if choices else None
        self.hits: set[str] = set()  # the keys that have matched

    def __bool__(self) -> bool:
        return self._regex is not None

    def match(self, path: Iterable[object]) -> bool:
        if self._regex is None or not self._regex.match(key := dotted(path)):
            return False
        self.hits.add(key)
        return True
