"""Tags and removes a checkpoint in this node's store and on the mirror alike. The name is looked up
once, so that both places change the same checkpoint. Nothing here is collective."""

import contextlib
from typing import Any

from .._native.library import c_text, library
from ..errors import Busy, NotFound
from .candidates import Candidate
from .group import ALONE
from .mirror import Mirror
from .search import Search
from .team import Team


class Revision:
    def __init__(self, team: Team, mirror: Mirror, best: str | None, timeout: float | None) -> None:
        """`best` is the run's keep-best rule, if it is known."""
        self._team, self._mirror, self._best = team, mirror, best
        self._search = Search(team, ALONE, ALONE, timeout)
        self._deadline = self._search.deadline
        team.client.wait(self._deadline.left)  # the one meant may be one that is being written

    def tag(self, which: str, tag: str, present: bool) -> None:
        found = self._find_here(which)
        if not found or not (present or tag in found.tags):
            found = self._find(which)
        if not (present or tag in found.tags):
            raise NotFound(f'{found} has no tag "{tag}"')
        if not found.local:
            return self._mirror.tags.send_one((found.id, found.uuid, tag), present, self._deadline)
        with contextlib.nullcontext() if present else contextlib.suppress(NotFound):
            function = library().tag if present else library().untag
            self._in_store(function, found, c_text(tag, "a tag"))
        self._mirror.tags.change((found.id, found.uuid, tag), present)
        if present:
            self._mirror.keep(found.id)

    def remove(self, which: str, force: bool) -> None:
        """If the mirror fails halfway, the same name still means the same checkpoint."""
        found = self._find(which)
        if found.tags and not force:
            tag = min(found.tags)
            raise Busy(f'{found} is tagged "{tag}"; delete the tag first, or use force=True')
        with self._mirror.removing(found.id, self._deadline):
            if found.local:
                self._in_store(library().remove, found, force)
            self._mirror.remove(found.id, found.uuid, self._deadline)

    def _find_here(self, which: str) -> Candidate | None:
        """Where the mirror cannot know better, so that a trainer does not wait for it."""
        if which == "best" or which in ("latest", "healthy") and not self._mirror.has_saved:
            return None
        with contextlib.suppress(NotFound):
            return self._search.find(which, None, ask_mirror=False)
        return None

    def _find(self, which: str) -> Candidate:
        self._mirror.tags.wait(self._deadline)
        return self._search.find(which, self._best, ask_mirror=True)

    def _in_store(self, function: Any, found: Candidate, argument: object) -> None:
        self._team.client.call(
            function, self._team.site.c_name, f"id:{found.id}".encode(), argument
        )
