"""Plain-text tables for reprs. A notebook shows them as text, so no name is taken for markup."""

from collections.abc import Iterable, Sequence

ROWS_SHOWN = 40


def size_text(size_bytes: float) -> str:
    for unit in "B", "kB", "MB", "GB", "TB":
        if size_bytes < 999.95 or unit == "TB":
            break
        size_bytes /= 1000
    return f"{size_bytes:.{unit != 'B':d}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Spells out what could drive a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(
    rows: Sequence[Iterable[object]], align: str, heads: str = "", limit: int = ROWS_SHOWN
) -> list[str]:
    """The lines of a table. `align` has "<" or ">" for each column, and `heads` a word."""
    shown = [heads.split()] if heads else []
    shown += [[printable(str(cell)) for cell in row] for row in rows[:limit]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "  ".join(f"{cell:{to}{width}}" for cell, to, width in zip(row, align, widths, strict=True))
        for row in shown
    ]
    more = [f"({len(rows) - limit} more)"] if len(rows) > limit else []
    return [line.rstrip() for line in lines] + more
