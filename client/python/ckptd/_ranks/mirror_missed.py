"""A slow mirror skips all but the newest, and a push may fail. Some checkpoints must get there all
the same: the best, and those that a tag or keep_every keeps. This notes what has not been copied.
Ranks must copy together, and do so in _team_missed.py."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator

from .._native.library import OpenOptions
from .._native.options import Policy, rule_of
from .._native.site import Site, Ticket
from .._tree.stored import Opened
from ..errors import Conflict, Damaged, NotFound


class Missed:
    """There is no lock: each change is one operation, and a reader takes a copy."""

    def __init__(self, site: Site, policy: Policy) -> None:
        self.named: Collection[int] = ()  # the ids that a framework holds to be the best
        self._site = site
        self._keeps_best = rule_of(policy, "keep-best") is not None
        self._every = int(rule_of(policy, "keep-every") or 0)
        self._tickets: dict[int, Ticket] = {}  # by id
        self._kept: dict[int, Ticket] = {}  # some of those

    def add(self, ticket: Ticket) -> None:
        self._tickets[ticket.id] = dataclasses.replace(ticket, pending=None)
        if ticket.tagged or self._every and ticket.step % self._every == 0:
            self.keep(ticket.id)

    def keep(self, id: int) -> None:
        if ticket := self._tickets.get(id):
            self._kept[id] = ticket

    def forget(self, id: int) -> None:
        self._tickets.pop(id, None)
        self._kept.pop(id, None)

    @contextlib.contextmanager
    def copying(self, id: int) -> Iterator[None]:
        """Forgets it afterwards, unless another try could mend a failure."""
        try:
            with contextlib.suppress(NotFound):  # it has been removed meanwhile
                yield
        except (Conflict, Damaged):
            self.forget(id)
            raise
        self.forget(id)

    def kept(self, ranks: int) -> list[Ticket]:
        """Of those that so many ranks saved."""
        return [ticket for ticket in self._kept.copy().values() if ticket.ranks == ranks]

    def best_before(self, id: int) -> list[Ticket]:
        """Of those that one rank saved."""
        missed = [t for t in self._tickets.copy().values() if t.id < id and t.ranks == 1]
        best = {*self.named, self._stores_best()} if missed else set()
        return [ticket for ticket in missed if ticket.id in best]

    def _stores_best(self) -> int | None:
        if self._keeps_best:
            place = self._site.connect(), self._site.c_name, "best"
            with contextlib.suppress(NotFound), Opened(*place, None, OpenOptions()) as opened:
                return opened.info.id
        return None
