"""How a checkpoint differs from the caller's state, and the message that explains it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from .._native.versions import current_versions
from ..errors import Mismatch, Skipped
from ..info import Checkpoint
from .select import suggest_rename

_LISTED = 12  # the most keys that a message lists of each kind; the exception holds them all
_PARTLY = "To restore only what fits, pass strict=False; or name the parts with only= or skip=."

Kind = TypeVar("Kind", Mismatch, Skipped)


@dataclass
class Report:
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)  # what differs, by key
    unmatched: list[str] = field(default_factory=list)  # objects of which nothing matched

    def __len__(self) -> int:
        return len(self.missing) + len(self.unused) + len(self.changed)

    def mismatch(self, info: Checkpoint, advice: str = "") -> Mismatch:
        title = f"{info} does not fit the state, which was left untouched"
        if self.unmatched:
            title += f"; nothing of {', '.join(self.unmatched)} matches"
        way_out = "" if self.unmatched else _PARTLY
        return self._explain(Mismatch, title, info, advice or way_out)

    def skipped(self, info: Checkpoint) -> Skipped:
        return self._explain(Skipped, f"{info} was restored in part", info, "")

    def _explain(self, kind: type[Kind], title: str, info: Checkpoint, way_out: str) -> Kind:
        rename = suggest_rename(self.missing, self.unused)
        different: list[str] = [
            f"{key or 'the state'}: {what}" for key, what in self.changed.items()
        ]
        lines = [
            f"{title}:",
            *_section("missing from the checkpoint", self.missing),
            *_section("unused in the checkpoint", self.unused),
            *_section("different", different),
            *([f"  {info} was thinned by its run's policy"] if info.thinned else []),
            f"  saved with: {_spell(info.versions) or 'unknown versions'}",
            f"  running:    {_spell(current_versions())}",
            f"The keys differ by a prefix: pass rename={rename}." if rename else way_out,
        ]
        return kind("\n".join(lines).rstrip(), self.missing, self.unused, [*self.changed], rename)


def _section(title: str, entries: list[str]) -> list[str]:
    if not entries:
        return []
    lines = [f"  {title} ({len(entries)}):", *(f"    {printable(e)}" for e in entries[:_LISTED])]
    if len(entries) > _LISTED:
        lines.append(f"    and {len(entries) - _LISTED} more")
    return lines


def printable(text: str) -> str:
    """Escapes control characters, so that a key from a file cannot drive the terminal."""
    return text if text.isprintable() else ascii(text)


def _spell(versions: Mapping[str, str]) -> str:
    return printable(", ".join(f"{name} {version}" for name, version in versions.items()))
