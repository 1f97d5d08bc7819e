"""Dotted keys, and the patterns and renames that apply to them. The rules are libckpt's, which
`ckpt` and Julia use too: this module only carries keys there and back. See docs/keys.md."""

import ctypes
import errno
from collections.abc import Iterable, Sequence

from .._native.library import Pair, c_array, c_text, check, library
from ..errors import Invalid

KeyPath = tuple[object, ...]
Globs = str | Iterable[str] | None

# A key may hold NUL, at which C would cut it. These bytes stand in, and never occur in UTF-8.
_NUL = b"\xc0\x80"


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def literal(key: str) -> str:
    """The pattern that matches this key and the keys below it, and nothing else."""
    escaped = "".join(f"[{char}]" if char in "*?[" else char for char in key.replace("\\", "\\\\"))
    return f"{escaped[:-1]}[.]" if key.endswith(".") else escaped


def as_list(given: Globs) -> list[str]:
    return [] if given is None else [given] if isinstance(given, str) else list(given)


def _c_key(key: str) -> bytes:
    return key.encode("utf-8", "surrogatepass").replace(b"\0", _NUL)


class Patterns:
    """Matches a key if a pattern matches it or a key above it. A malformed pattern raises Invalid
    at once, and an ambiguous pattern raises it at the key that shows the ambiguity."""

    def __init__(self, globs: Globs) -> None:
        self.globs = [glob for glob in as_list(globs) if glob != ""]  # "" would match the root
        if not all(isinstance(glob, str) for glob in self.globs):
            raise Invalid(f"patterns of keys must be strings, not {self.globs!r}")
        encoded = [_c_key(glob) for glob in self.globs]
        for glob in encoded:
            check(library().check_pattern(glob))
        self._encoded = c_array(ctypes.c_char_p, encoded)
        self._seen = (ctypes.c_uint8 * len(encoded))()

    def __reduce__(self) -> tuple[object, ...]:
        return Patterns, (self.globs,)  # ctypes cannot copy or pickle pointers

    def __bool__(self) -> bool:
        return bool(self.globs)

    def match(self, path: Iterable[object]) -> bool:
        if not self.globs:
            return False
        key = _c_key(dotted(path))
        status: int = library().match_key(self._encoded, len(self.globs), key, self._seen)
        if status < 0:
            check(status)
        return status > 0

    def unmatched(self) -> list[str]:
        """The patterns that have matched no key so far."""
        return [glob for glob, seen in zip(self.globs, self._seen, strict=True) if not seen]


class Rules:
    """Rules (OLD, NEW) that rename a key, each applied to the result of the rule before."""

    def __init__(self, rules: Sequence[tuple[str, str]]) -> None:
        what = "each side of a rename"
        self._pairs = c_array(Pair, [Pair(c_text(o, what), c_text(n, what)) for o, n in rules])
        self.used = (ctypes.c_bool * len(rules))()  # whether each rule has matched a key
        self._reserve(256)
        self.apply("")  # raises for a malformed rule
        self.used[:] = [False] * len(rules)

    def _reserve(self, capacity: int) -> None:
        self._text = ctypes.create_string_buffer(capacity)
        self._origins = (ctypes.c_uint32 * capacity)()

    def apply(self, key: str) -> tuple[str, list[int]]:
        """The new key and, for each of its components, the index of the one that it replaces."""
        count = library().rename_key(
            self._pairs, len(self._pairs), _c_key(key), self.used,
            self._text, self._origins, len(self._text),
        )  # fmt: skip
        if count == -errno.ERANGE:
            self._reserve(4 * len(self._text))
            return self.apply(key)
        check(count)
        text = self._text.value.replace(_NUL, b"\0").decode("utf-8", "surrogatepass")
        return text, self._origins[:count]
