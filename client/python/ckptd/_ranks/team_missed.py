"""The checkpoints of many ranks that must reach the mirror, where it has skipped them or their push
has failed: the best, and those that a tag or keep_every keeps.

A prune sweeps the parts of an older checkpoint until the last one has arrived. So the ranks copy it
together at the end of `wait`, when none of them is pruning."""

import functools
from dataclasses import dataclass

from .._native.site import Site
from .candidates import best_of
from .group import Deadline, Group
from .mirror import Mirror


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


def copy_missed(mirror: Mirror, best: TeamBest | None, group: Group, deadline: Deadline) -> None:
    """Collective. Rank 0's `best` counts, and what any rank has yet to copy."""

    def look() -> list[tuple[int, str | None]]:
        found = best.missed(group.size, deadline) if best and group.rank == 0 else None
        kept = [(ticket.id, ticket.uuid) for ticket in mirror.missed.kept(group.size)]
        return [found, *kept] if found else kept

    def push(id: int, uuid: str) -> None:
        with mirror.missed.copying(id):
            mirror.push(id, uuid, group.rank, deadline)

    missed = {id: uuid for some in group.gather("wait", look, deadline) for id, uuid in some}
    for id, uuid in missed.items():
        group.gather("wait", functools.partial(push, id, uuid), deadline)
