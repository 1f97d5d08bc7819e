"""Has the ranks find one checkpoint among their stores and the mirror, and open it together. Each
rank looks, the ranks exchange what they saw, and libckpt makes the same choice on all of them.

A rank first tries with its store's parts and its own. Only if some rank needs more are all parts
opened, through the mirror, once their holders have copied them there."""

import contextlib
import functools
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .._native.client import Client
from .._native.library import (
    LOOK_MIRROR,
    LOOK_STORE,
    LOOK_TO_RESUME,
    ChooseOptions,
    OpenOptions,
    c_path,
    c_text,
)
from .._native.options import texts
from .._native.site import Site
from .._tree.stored import Opened
from .._warn import warn
from ..errors import Damaged, Error, NotFound, PartMissing
from ..info import Checkpoint, parse_checkpoint
from .group import Deadline, Group, spell_ranks
from .team import check_mirrored, stores_digest

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    """A checkpoint as it stands in all places together."""

    info: Checkpoint
    holders: dict[int, list[int]]  # the parts in each store, by the first rank that uses the store
    on_mirror: bool
    prefers_mirror: bool  # the stores' copies are absent, damaged or thinned


def _candidate(entry: dict[str, Any]) -> Candidate:
    holders = {int(rank): parts for rank, parts in entry["holders"].items()}
    copies = bool(entry.get("on_mirror")), bool(entry.get("prefers_mirror"))
    return Candidate(parse_checkpoint(json.dumps(entry).encode()), holders, *copies)


class Search(contextlib.ExitStack):
    """Its methods are collective. What it opens stays open until it exits."""

    def __init__(
        self, site: Site, client: Client, group: Group, seat: Group, timeout: float | None
    ) -> None:
        """The ranks of `group` search together, and each reads as its rank in `seat`."""
        super().__init__()
        self.deadline = Deadline(timeout)
        self._site, self._client = site, client
        self._group, self._seat = group, seat
        self._hosts: list[str] = []
        self._leader = 0  # the first rank that shares this one's store
        self._looks: list[str] = []
        self._stores = 0
        self._spoilt: list[str] = []  # UUIDs of those whose bytes have failed their check
        self._best: str | None = None
        self.which = ""  # as rank 0 gave it
        self.fresh = False  # the run has no checkpoint anywhere, and never had a complete one
        self.newest: Checkpoint | None = None  # complete
        self.checkpoints: list[Checkpoint] = []  # oldest first

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        return self._group.gather("resume", work, self.deadline)

    def look(self, which: Callable[[], str] = str) -> None:
        """Fills in the public fields. Rank 0's `which` counts."""
        hellos = self.gather(lambda: self._hello(which()))
        daemons, stores, self._hosts, names, mirrored = map(list, zip(*hellos, strict=True))
        check_mirrored(mirrored)
        rank = self._group.rank
        self.which, self._stores = names[0], stores_digest(stores)
        self._leader = daemons.index(daemons[rank])
        places = LOOK_TO_RESUME | LOOK_STORE * (rank == self._leader) | LOOK_MIRROR * (rank == 0)
        self._looks = self.gather(lambda: self._site.look(self._client, places, self.deadline))

        answer = self.everywhere(lambda: self._ask(None))
        self.checkpoints = [_candidate(each).info for each in answer["checkpoints"]]
        self.newest = _candidate(answer["newest"]).info if "newest" in answer else None
        self.fresh = answer["fresh"]
        if self.newest:
            self._site.lineage.found_elsewhere(self.newest)

    def choose(self, which: Callable[[], str], best: str | None) -> Candidate:
        """What to resume from. `best` is the run's keep-best rule, if it is known."""
        self._best = best
        self.look(which)
        answer = self._ask(self.which)
        if answer["pending"]:  # these nodes have the last parts of a newer one
            self.gather(lambda: self._client.wait_for_mirror(self.deadline.left))
            self.look(which)
            answer = self._ask(self.which)
        return _candidate(answer["chosen"])

    def _hello(self, which: str) -> list[Any]:
        own = self._site.propose(self._site.connect(), self.deadline)
        return [own["daemon"], own["store"], socket.gethostname(), which, bool(self._site.mirror)]

    def _ask(self, which: str | None) -> dict[str, Any]:
        options = ChooseOptions(
            which=None if which is None else c_text(which, "a checkpoint's name"),
            keep_best=self._best and self._best.encode(),
            resuming=True,
            rank=self._group.rank,
            stores=self._stores,
            spoilt=texts(self._spoilt, "a UUID"),
            spoilt_count=len(self._spoilt),
        )
        return self._site.choose(self._client, self._looks, options)

    def past_damage(self, chosen: Candidate, attempt: Callable[[Candidate], T]) -> T:
        """For "healthy", tries the next copy or checkpoint as long as `attempt` raises Damaged,
        which it must do on all ranks or on none."""

        def try_next(has_failed: bool) -> T:
            nonlocal chosen
            if has_failed:
                # A store remembers damage, and the mirror's copy may then do. A mirror does not.
                failed, chosen = chosen, self.choose(lambda: self.which, self._best)
                if chosen == failed:
                    self._spoilt.append(failed.info.uuid)
                    chosen = _candidate(self._ask(self.which)["chosen"])
            return attempt(chosen)

        return past_damage(self.which, try_next)

    def prepare(self, chosen: Candidate, plan: Callable[[Opened], T]) -> T:
        """`plan` writes nothing, and raises PartMissing if it needs more parts. It runs on all
        ranks or on none, since asking a sharded model for its state may be collective."""
        partial = not self._site.mirror or chosen.info.ranks == self._seat.size
        try:
            return self._attempt(chosen, plan, partial)
        except PartMissing as error:
            if not self._site.mirror:
                raise self._elsewhere(chosen, error) from None
        if not chosen.on_mirror:
            self.gather(lambda: self._client.wait_for_mirror(self.deadline.left))
        return self._attempt(replace(chosen, on_mirror=True), plan, False)

    def _attempt(self, chosen: Candidate, plan: Callable[[Opened], T], partial: bool) -> T:
        with contextlib.ExitStack() as stack:
            opened = self.everywhere(lambda: stack.enter_context(self._open(chosen, partial)))
            planned = self.everywhere(functools.partial(plan, opened))
            self.enter_context(stack.pop_all())
        return planned

    def everywhere(self, work: Callable[[], T]) -> T:
        """Raises PartMissing or Damaged on all ranks or on none, so that all try again together."""
        results: list[T] = []

        def setback() -> tuple[bool, str] | None:
            try:
                results.append(work())
            except (PartMissing, Damaged) as error:
                return isinstance(error, Damaged), str(error)
            return None

        for rank, reply in enumerate(self.gather(setback)):
            if reply:
                damaged, message = reply
                kind = Damaged if damaged else PartMissing
                raise kind(f"rank {rank}: {message}" if self._group.size > 1 else message)
        return results[0]

    def _open(self, chosen: Candidate, partial: bool) -> Opened:
        options = OpenOptions(partial=partial, rank=self._seat.rank, ranks=self._seat.size)
        options.remote_only = chosen.prefers_mirror or self._leader not in chosen.holders
        if options.remote_only and not chosen.on_mirror:
            raise PartMissing(f"its store has no part of {chosen.info}")
        options.remote = c_path(self._site.mirror) if self._site.mirror else None
        which = f"id:{chosen.info.id}"
        try:
            opened = Opened(self._client, self._site.c_name, which, self.deadline.left, options)
        except NotFound:  # the store's retention may have taken it since the look
            if options.remote_only or not chosen.on_mirror:
                raise
            return self._open(replace(chosen, prefers_mirror=True), partial)
        if opened.info.uuid != chosen.info.uuid:
            with opened:
                raise Error(f"{chosen.info} was replaced while it was being opened; try again")
        return opened

    def _elsewhere(self, chosen: Candidate, cause: PartMissing) -> PartMissing:
        places = [
            f"{spell_ranks(parts)} in the store of rank {rank}, on {self._hosts[rank]}"
            for rank, parts in list(chosen.holders.items())[:4]
        ]
        return PartMissing(
            f"a rank needs a part of {chosen.info} that is on another node ({cause}). It was saved "
            f"by {chosen.info.ranks} ranks and there are {self._seat.size} now, with the parts of "
            f"{'; '.join(places)}. Start the same ranks on the same nodes, or give the run a "
            "mirror=, through which the parts then move."
        )


def past_damage(which: str, attempt: Callable[[bool], T]) -> T:
    """For "healthy", calls `attempt` again as long as it meets new damage, and tells it whether it
    has failed before. libckpt remembers the damage, so the name then means another copy."""
    last: Damaged | None = None
    while True:
        try:
            return attempt(last is not None)
        except Damaged as error:
            if which != "healthy" or str(error) == str(last):
                raise
            last = error
            warn(f"{_sentence(error)} Trying another copy, or the one before.", RuntimeWarning)
        except NotFound:
            if last:
                message = f"{_sentence(last)} There is no sound checkpoint before it."
                raise Damaged(message) from None
            raise


def _sentence(error: Damaged) -> str:
    return f"{str(error).rstrip('.')}."
