"""A slow mirror skips all but the newest, and a push may fail. A new node needs the best too, so
this notes what has not been copied. Ranks must agree on it, and do so in _team_best.py."""

import contextlib
from collections.abc import Collection

from ._library import OpenOptions
from ._site import Site, Ticket
from ._stored import Opened
from .errors import NotFound


class MissedBest:
    """The trainer's thread only adds and sets `named`, so there is no lock."""

    def __init__(self, site: Site, by_policy: bool) -> None:
        self.named: Collection[int] = ()  # the ids that a framework holds to be the best
        self._site, self._by_policy = site, by_policy
        self._steps: dict[int, int] = {}  # by id, of those that have not been copied

    def add(self, ticket: Ticket) -> None:
        if ticket.ranks == 1:
            self._steps[ticket.id] = ticket.step

    def forget(self, id: int) -> None:
        self._steps.pop(id, None)

    def before(self, id: int) -> list[Ticket]:
        """Those below `id` that are still the best. The others are forgotten."""
        missed = {each: step for each, step in self._steps.copy().items() if each < id}
        best = {*self.named, self._stores_best()} if missed else set()
        for each in missed.keys() - best:
            self.forget(each)
        return [Ticket(each, step) for each, step in missed.items() if each in best]

    def _stores_best(self) -> int | None:
        if self._by_policy:
            place = self._site.connect(), self._site.c_name, "best"
            with contextlib.suppress(NotFound), Opened(*place, None, OpenOptions()) as opened:
                return opened.info.id
        return None
