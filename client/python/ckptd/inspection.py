"""`ckpt ls`, `diff`, `doctor` and `du` for notebooks. libckpt does the work. Each result is the
command's JSON, whose fields are attributes too, and prints as a table."""

import ctypes
import datetime
import json
from collections.abc import Iterator
from typing import Any

from ._native.library import c_array, library, take_text
from ._tables import counted, printable, size_text, table
from .errors import Invalid
from .info import Checkpoint
from .source import Path, Source, connect, src_of

Named = Path | Checkpoint | Source

_SIBLINGS_SHOWN = 10


class Fields(dict[str, Any]):
    """A JSON object whose members are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class _Shown:
    """IPython would otherwise lay a list or a dict out in its own way."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


class RunInfo(_Shown, Fields):
    """One line of `ckpt ls`."""

    @property
    def name(self) -> str:
        return str(self["run"])

    def __repr__(self) -> str:
        return repr(Runs([self]))


class Runs(_Shown, list[RunInfo]):
    def __repr__(self) -> str:
        rows = [
            (
                *(run.name, run.owner, run.checkpoints, run.newest_step),
                f"{datetime.datetime.fromtimestamp(run.time):%Y-%m-%d %H:%M}" if run.time else "",
                *(size_text(run.logical_bytes), size_text(run.stored_bytes)),
            )
            for run in self
        ]
        heads = "RUN OWNER CHECKPOINTS STEP SAVED SIZE STORED"
        return "\n".join(table(rows, "<<>><>>", heads)) if rows else "no runs"


class Diff(_Shown, Fields):
    """True if the two sources differ."""

    def __bool__(self) -> bool:
        return any([self.added, self.removed, self.renamed, self.changed, *self.files.values()])

    def __repr__(self) -> str:
        # In training every tensor moves, and that must not crowd out the other changes.
        changes = sorted(self.changed, key=lambda change: change.change == "elements")
        rows = [(what, key, "") for what in ("removed", "added") for key in self[what]]
        rows += [(f"file {what}", name, "") for what in self.files for name in self.files[what]]
        rows += [("renamed", each["from"], f"-> {each.to}") for each in self.renamed]
        rows += [("changed", _place(change), _change_text(change)) for change in changes]
        counts = [
            f"{len(self[what])} {what}" for what in ("added", "removed", "renamed", "changed")
        ]
        return "\n".join([*table(rows, "<<<"), ", ".join([*counts, f"{self.same} equal"])])


class Findings(_Shown, list[Fields]):
    """Empty if the checkpoint is sound."""

    def __repr__(self) -> str:
        rows = [(each.kind, _place(each), each.message) for each in self]
        return "\n".join(
            [*table(rows, "<<<"), counted(len(self), "finding") if self else "no findings"]
        )


class Usage(_Shown, Fields):
    def __repr__(self) -> str:
        if "runs" in self:
            rows = [(run.run, run.logical_bytes, run.stored_bytes) for run in self.runs]
        else:
            rows = list(_subtree_rows(self.subtrees, ""))
        sized = [(name, size_text(implied), size_text(disk)) for name, implied, disk in rows]
        title = (
            f"{printable(self.get('source', 'all runs'))}: {size_text(self.implied_bytes)} "
            f"implied, {size_text(self.disk_bytes)} on disk"
        )
        heads = f"{'RUN' if 'runs' in self else 'KEY'} IMPLIED DISK"
        return "\n".join([title, *table(sized, "<>>", heads, limit=120)])


def _subtree_rows(subtrees: list[Fields], indent: str) -> Iterator[tuple[str, int, int]]:
    for each in subtrees[:_SIBLINGS_SHOWN]:
        yield indent + each.name, each.implied_bytes, each.disk_bytes
        yield from _subtree_rows(each.get("subtrees", []), indent + "  ")
    if rest := subtrees[_SIBLINGS_SHOWN:]:
        implied, disk = sum(e.implied_bytes for e in rest), sum(e.disk_bytes for e in rest)
        yield f"{indent}({len(rest)} more)", implied, disk


def _place(item: Fields) -> str:
    return ": ".join(part for part in (item.file, item.key) if part)


def _value_text(value: Any) -> str:
    if isinstance(value, Fields) and "dtype" in value:
        return str(value.get("text") or f"{value.dtype} {value.shape}")
    return repr(value) if len(repr(value)) <= 40 else repr(value)[:37] + "..."


def _change_text(change: Fields) -> str:
    if change.change == "bytes":
        return f"{change.before} bytes -> {change.after} other bytes"
    if change.change != "elements" or "text" in change.before:
        return f"{_value_text(change.before)} -> {_value_text(change.after)}"
    text = f"{change.changed_elements} of {change.elements} elements"
    if change.get("max_abs") is not None:
        text += f", max {float(change.max_abs):.3g}, relative {float(change.relative):.3g}"
    return text


def _inspect(command: bytes, sources: list[Any], store: Path | None, socket: Path | None) -> Any:
    """An open Source is looked for in the store that it was opened in."""
    places = {each._place for each in sources if isinstance(each, Source) and each.checkpoint}
    if store is not None or socket is not None:
        places.add((store, socket))
    if len({tuple(str(each) for each in place) for place in places}) > 1:
        raise Invalid("the checkpoints are in different stores; pull one into the other's first")
    names = c_array(ctypes.c_char_p, [src_of(each) for each in sources])
    text = ctypes.c_void_p()
    client = connect(*next(iter(places), (None, None)))
    client.call(library().inspect, command, names, len(names), ctypes.byref(text))
    return json.loads(take_text(text), object_hook=Fields)


def runs(*, store: Path | None = None, socket: Path | None = None) -> Runs:
    """The runs that you can see, by name."""
    return Runs(map(RunInfo, _inspect(b"ls", [], store, socket)))


def diff(
    before: Named, after: Named, *, store: Path | None = None, socket: Path | None = None
) -> Diff:
    """The keys that were added, removed, renamed and changed. Reads only the tensors that differ,
    where a store knows."""
    return Diff(_inspect(b"diff", [before, after], store, socket))


def doctor(source: Named, *, store: Path | None = None, socket: Path | None = None) -> Findings:
    """Why a checkpoint is huge or will not load, and what to do."""
    return Findings(_inspect(b"doctor", [source], store, socket))


def du(
    source: Named | None = None, *, store: Path | None = None, socket: Path | None = None
) -> Usage:
    """Where a checkpoint's bytes go, or without one the store's. Reads no tensor."""
    return Usage(_inspect(b"du", [] if source is None else [source], store, socket))
