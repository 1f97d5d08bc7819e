"""The best checkpoint of many ranks, where a slow mirror has skipped it or its push has failed.

A prune sweeps the parts of an older checkpoint until the last one has arrived. So the ranks copy it
together at the end of `wait`, when none of them is pruning."""

import contextlib
from dataclasses import dataclass

from ._candidates import best_of
from ._group import Deadline, Group
from ._mirror import Mirror
from ._site import Site
from .errors import NotFound


@dataclass
class TeamBest:
    site: Site
    mirror: Mirror
    rule: str  # of keep-best
    first_id: int  # from here on, each rank has its own part

    def missed(self, ranks: int, deadline: Deadline) -> tuple[int, str] | None:
        """Its id and UUID, unless the mirror has it or a better one."""
        listed = self.site.checkpoints(deadline)
        stored = [each for each in listed if each.id >= self.first_id and each.ranks == ranks]
        copied = self.mirror.checkpoints(deadline, training=False)
        sound = [each for each in stored + copied if each.complete and each.healthy]
        best = best_of([[each.uuid, each.id, each.metrics] for each in sound], self.rule)
        if any(each.uuid == best for each in copied):
            return None
        return next(((each.id, each.uuid) for each in stored if each.uuid == best), None)


def copy_best(mirror: Mirror, best: TeamBest | None, group: Group, deadline: Deadline) -> None:
    """Collective. Rank 0's `best` counts."""

    def look() -> tuple[int, str] | None:
        return best.missed(group.size, deadline) if best and group.rank == 0 else None

    def push(id: int, uuid: str) -> None:
        with contextlib.suppress(NotFound):  # it has been removed meanwhile
            mirror.push(id, uuid, group.rank, deadline)

    if missed := group.gather("wait", look, deadline)[0]:
        group.gather("wait", lambda: push(*missed), deadline)
