"""A run's checkpoints as all its stores and its mirror have them together, and which one a name
means. Every rank works this out from the same listings, and so comes to the same answer."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from .._native.lineage import trace
from .._native.options import best_metric
from ..errors import NotFound, PartMissing
from ..info import Checkpoint
from .group import spell_ranks


@dataclass
class Copy:
    """What is known of a checkpoint in the stores, or on the mirror."""

    damaged: bool = False
    thinned: bool = False


@dataclass
class Candidate:
    run: str
    id: int
    uuid: str
    step: int
    ranks: int
    facts: dict[str, Any]  # its time, lineage and origin, and the step that it names as the best
    abandoned: bool = False
    marked: bool = False
    nan: bool = False
    tags: set[str] = field(default_factory=set)
    holders: dict[int, list[int]] = field(default_factory=dict)  # parts, by the store's first rank
    unmarked_at: list[int] = field(default_factory=list)
    local: Copy | None = None
    remote: Copy | None = None

    def __str__(self) -> str:
        return f"{self.run}@{self.step}" if self.uuid else f"{self.run}@id:{self.id}"

    @property
    def json(self) -> str:
        return json.dumps(
            {"id": self.id, "step": self.step, "complete": self.complete} | self.facts
        )

    @property
    def missing(self) -> list[int]:
        """The parts that no store has."""
        held = {part for parts in self.holders.values() for part in parts}
        return [part for part in range(self.ranks) if part not in held]

    @property
    def complete(self) -> bool:
        return self.marked or not self.missing

    @property
    def on_mirror(self) -> bool:
        return self.remote is not None and not self.remote.damaged

    def is_sound_at(self, place: int) -> bool:
        """In the store of that rank, or for -1 on the mirror."""
        if place < 0:
            return self.on_mirror
        is_complete = place in self.holders and place not in self.unmarked_at
        return is_complete and self.local is not None and not self.local.damaged

    @property
    def prefers_mirror(self) -> bool:
        """Whether the stores' parts are best left alone."""
        if not self.local or not self.remote or self.remote.damaged:
            return not self.local
        return self.local.damaged or self.local.thinned != self.remote.thinned

    @property
    def best_copy(self) -> Copy:
        return (self.remote if self.prefers_mirror else self.local) or Copy()

    @property
    def healthy(self) -> bool:
        return not self.nan and not self.best_copy.damaged


def summary(info: Checkpoint) -> list[Any]:
    """What a rank tells the others of one of its checkpoints."""
    nan = info.nan_count > 0 or not (info.healthy or info.damaged)
    state = info.complete, nan, info.damaged, info.thinned
    given = json.loads(info.json)
    facts = {name: given.get(name, {}) for name in ("lineage", "origin")}
    facts |= {"time": info.time, "best_step": info.meta.get("best_step")}
    return [[info.id, info.uuid, info.step, info.ranks, facts], info.parts, info.tags, *state]


def merge(run: str, stores: list[Any], mirror: list[Any]) -> list[Candidate]:
    """Newest first. `stores` has, by rank, a list of summaries or None."""
    found: dict[str, Candidate] = {}
    for rank, summaries in [*enumerate(stores), (-1, mirror)]:
        for identity, parts, tags, complete, nan, damaged, thinned in summaries or ():
            met = Candidate(run, *identity)
            each = found.setdefault(met.uuid or str(met.id), met)
            each.marked |= complete
            each.nan |= nan
            each.tags.update(tags)
            if rank < 0:
                each.remote = Copy(damaged, thinned)
                continue
            before = each.local or Copy()
            each.local = Copy(before.damaged or damaged, before.thinned or thinned)
            each.holders[rank] = parts
            each.unmarked_at += [] if complete else [rank]
    listed = sorted(found.values(), key=lambda each: each.on_mirror)  # which wins a shared id
    traced = trace([each.json for each in listed])
    for index, abandoned in traced:
        listed[index].abandoned = abandoned
    return [listed[index] for index, _ in reversed(traced)]


def never_finished(candidates: list[Candidate], stores: int | None) -> bool:
    """Whether the run has only the remains of its first saves. `stores` is the digest of this
    job's: a part that is missing from the very stores that it was bound for was never written.
    With a mirror it is None, since what was not copied there is given up."""
    ids = {None, *(each.id for each in candidates)}
    return all(
        not each.complete
        and each.facts["lineage"].get("parent") in ids
        and (stores is None or each.facts["origin"].get("stores") in _spellings(1, stores))
        for each in candidates
    )


def _spellings(*digests: int) -> list[str]:
    return [f"{digest:016x}" for digest in digests]


def named_best(candidates: list[Candidate]) -> list[Candidate]:
    """What the framework calls the best, if the run has that and it is healthy."""
    line = (each for each in candidates if each.complete and not each.abandoned)
    step = next((each.facts["best_step"] for each in line if each.facts["best_step"]), "")
    found = matches(candidates, step, False) if step.isdecimal() else []
    return [each for each in found if each.complete and each.healthy][:1]


def matches(candidates: list[Candidate], which: str, unthinned: bool) -> list[Candidate]:
    """Those that `which` could mean, the likeliest first."""
    if which in ("latest", "healthy"):
        return [
            each
            for each in candidates
            if each.complete
            and not each.abandoned
            and not (unthinned and each.best_copy.thinned)
            and (which == "latest" or each.healthy)
        ]
    if which.isdecimal():
        of_step = [each for each in candidates if each.step == int(which)]
        return sorted(of_step, key=lambda each: (not each.complete, each.abandoned))
    return [each for each in candidates if which == f"id:{each.id}" or which in each.tags]


def unbeaten(contenders: list[Any], candidates: list[Candidate]) -> list[Any]:
    """A place chooses its best by the run's stored rule, which a reader may not know. What it holds
    and has passed over is beaten. Each comes as for `best_of`, then its store's rank or -1."""
    by_uuid = {each.uuid: each for each in candidates}

    def is_beaten(uuid: str) -> bool:
        own = by_uuid.get(uuid)
        places = (each[3] for each in contenders if each[0] != uuid)
        return own is not None and any(own.is_sound_at(place) for place in places)

    return [each for each in contenders if not is_beaten(each[0])] or contenders


def best_of(contenders: list[Any], rule: str | None) -> str | None:
    """The UUID of the best of each place's best, which come as [uuid, id, metrics]."""

    def score(contender: Any) -> tuple[float, int]:
        metrics = contender[2]
        name, highest = best_metric(rule) if rule else (_loss_among(metrics), False)
        value = metrics.get(name, math.nan) * (-1 if highest else 1)
        return math.inf if math.isnan(value) else value, -contender[1]

    return min(contenders, key=score)[0] if contenders else None


def _loss_among(metrics: dict[str, float]) -> str:
    """As the daemon chooses: a validation loss before any other."""
    losses = [name for name in metrics if "loss" in name.lower()]
    return max(losses, key=lambda name: "val" in name.lower(), default="")


def not_found(run: str, candidates: list[Candidate], which: str) -> NotFound:
    steps = [f"{each.step}{'' if each.complete else ' (incomplete)'}" for each in candidates[:8]]
    return NotFound(
        f'run "{run}" has no checkpoint "{which}" here or on its mirror; '
        f"its newest steps are {', '.join(steps) or 'none'}"
    )


def lacks_parts(candidate: Candidate, mirror: str | None) -> PartMissing:
    way_out = "Run on the nodes that saved it, or give the run a mirror"
    if mirror:
        way_out = f"It is not in {mirror} either; run on the nodes that saved it"
    if not candidate.complete:
        way_out = (
            "It may never have been finished. If it was, run on the nodes that saved it; to begin "
            "again, pass restart=True"
        )
    return PartMissing(
        f"{candidate} was saved by {candidate.ranks} ranks, and no store of this job has the part "
        f"of {spell_ranks(candidate.missing)}. {way_out}."
    )
