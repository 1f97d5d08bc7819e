"""One load, from an open checkpoint to its result: select, match, check, and only then read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._flatten import collector_paused
from ._keys import Patterns
from ._match import Matcher
from ._read import Later, Reader, resolve
from ._select import Renaming, select
from ._stored import Opened, Stored
from .errors import Skipped, Unsupported


@dataclass
class Request:
    like: Any  # None: no template
    in_place: bool
    only: Patterns
    skip: Patterns
    rename: Mapping[str, str] | None
    strict: bool
    arrays: str | None = None


def restore(opened: Opened, request: Request) -> tuple[Any, Skipped | None]:
    """The tree, and what a lenient load passed over."""
    reader = Reader(opened, request.arrays)
    with collector_paused():
        result, skipped = _plan(opened, _chosen_tree(opened, request), reader, request)
        reader.read()
        return resolve(result), skipped


def _chosen_tree(opened: Opened, request: Request) -> Stored:
    root = opened.root()
    if request.only:
        root = select(root, request.only, str(opened.info))
    if request.rename:
        root = Renaming(request.rename).tree(root, str(opened.info))
    return root


def _plan(
    opened: Opened, root: Stored, reader: Reader, request: Request
) -> tuple[Any, Skipped | None]:
    if request.like is None and not request.in_place:
        return reader.value(root), None
    matcher = Matcher(reader, request.only, request.skip, foreign=opened.info.kind == "files")
    result = matcher.match(request.like, root, request.in_place)
    report = matcher.report
    if report and (request.strict or report.unmatched):
        raise report.mismatch(opened.info)
    if request.in_place and not (type(result) is Later and result.in_place):
        raise Unsupported(
            f"resume cannot change a {type(request.like).__name__} in place; put it in a dict "
            "and take it from there afterwards, or use load(like=...)"
        )
    return result, report.skipped(opened.info) if report else None
