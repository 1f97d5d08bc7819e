"""One load, from an open checkpoint to its result.

Making a Restoring selects keys and checks that they fit, and writes nothing. `finish` then reads
and writes. The two are separate so that ranks can agree that all fit before any of them writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._warn import warn
from ..errors import Mismatch, Skipped, Unsupported
from .flatten import collector_paused
from .keys import Patterns, dotted, literal
from .match import Matcher, Trust
from .read import Later, Reader
from .resize import stranded, with_first_ranks
from .select import Renaming, select, without
from .stored import Opened, Stored


@dataclass
class Request:
    like: Any  # None: no template
    in_place: bool
    only: Patterns
    skip: Patterns
    rename: Mapping[str, str] | None
    strict: bool
    arrays: str | None = None
    ranks: int = 1  # how many ranks restore the checkpoint together
    per_rank: Patterns | None = None


class Restoring:
    """A load that is known to fit, and has written nothing yet."""

    def __init__(self, opened: Opened, request: Request, check: bool = False) -> None:
        """Raises if the checkpoint does not fit the request. With `check`, also raises if the open
        parts lack some of the elements to be read."""
        self.info = opened.info
        self.skipped: Skipped | None = None  # the warning to give, if only a part is restored
        self.changes: list[str] = []  # "KEY: OLD -> NEW" for each setting that a resume replaces
        self._opened, self._request = opened, request
        self._has_template = request.like is not None or request.in_place
        self._resized = self._has_template and self.info.ranks != request.ranks
        with collector_paused():
            root = opened.root()
            # A tree with this child stands for a framework's files, such as a Trainer's folder.
            self._foreign = self.info.kind == "files" or root.child("__files__") is not None
            self._root = self._chosen_tree(root)
            # No object could tell a key that a policy has thinned away from one that is optional.
            self._plan(Trust.NONE if self.info.thinned else Trust.ALL)
            if request.in_place and request.ranks == 1 and not request.only:
                self._warn_of_idle_patterns(self._root, self._skip)
            if check:
                self._reader.check()

    def finish(self, everywhere: Callable[[Callable[[], Any]], Any] = lambda work: work()) -> Any:
        """Restores all of the state or, if anything fails, leaves it as it was. With several ranks,
        `everywhere` runs a function and raises on every rank if it failed on any."""

        def read() -> None:
            self._matcher.undo.copy_arrays()
            self._reader.read()

        def restore() -> Any:
            with self._matcher.undo.on_failure():
                everywhere(read)
                return everywhere(lambda: self._matcher.finish(self._result))

        with collector_paused():
            try:
                return restore()
            except Mismatch:  # an object has rejected a difference, so now they are all reported
                everywhere(lambda: self._plan(Trust.NONE))
            return restore()

    def _chosen_tree(self, root: Stored) -> Stored:
        request = self._request
        if self._resized:
            root = with_first_ranks(root)
        if request.only:
            root = select(root, request.only, str(self.info))
        if request.rename:
            root = Renaming(request.rename).tree(root, str(self.info))
        return root

    def _plan(self, trust: Trust) -> None:
        request, info, root = self._request, self.info, self._root
        found = stranded(root, info.ranks, request.ranks, request.per_rank) if self._resized else ()
        left = {dotted(each.path): each for each in found if not request.skip.match(each.path)}
        kept = [literal(key) for key, each in left.items() if not each.restored]
        skip = self._skip = Patterns(request.skip.globs + kept)
        rename = Renaming(request.rename or {}).key
        self._reader = Reader(self._opened, request.arrays)
        matcher = Matcher(self._reader, request.only, skip, self._foreign, rename, trust)
        self._matcher = matcher
        if not self._has_template:
            self._result = self._reader.value(without(root, request.skip))
            return
        result = self._result = matcher.match(request.like, root, request.in_place)

        report = matcher.report
        if report.changed and matcher.deferred and trust == Trust.ALL:
            # When a layer has another shape, so has its copy in an optimizer or a moving average.
            return self._plan(Trust.MODULES)
        fatal = {key: each.reason for key, each in left.items() if each.fatal}
        report.changed |= fatal
        if report and (request.strict or report.unmatched):
            raise report.mismatch(info, _advice(list(fatal), info.ranks))
        if request.in_place and not (type(result) is Later and result.in_place):
            raise Unsupported(
                f"resume cannot change a {type(request.like).__name__} in place; put it in a dict "
                "and take it from there afterwards, or use load(like=...)"
            )
        report.changed |= {key: each.reason for key, each in left.items()}
        self.skipped = report.skipped(info) if report else None
        self.changes = matcher.changes if request.in_place else []

    def _warn_of_idle_patterns(self, root: Stored, skip: Patterns) -> None:
        """Warns of each `skip` pattern that matches nothing. That is no error, because a job that
        skips an obsolete key must still resume once the key is gone."""
        if skip.unmatched():
            for path, _ in root.leaves():
                skip.match(path)
        for glob in skip.unmatched():
            if glob in self._request.skip.globs:
                warn(
                    f"skip={glob!r} matches no key of the state or of {self.info}, so it leaves "
                    "nothing out; a pattern starts at the top of the state"
                )


def _advice(per_rank: list[str], saved: int) -> str:
    if not per_rank:
        return ""
    option = f"skip={[literal(key) for key in per_rank]}" if len(per_rank) < 5 else "strict=False"
    return (
        f"Resume with a world size of {saved}, or pass {option} and set that state yourself; "
        "load(only=...) gives every rank's."
    )
