"""Finds a checkpoint among the ranks' stores and the mirror, and opens it on every rank.

A rank first tries with its store's parts and its own. Only if some rank needs more are all parts
opened, through the mirror, to which their holders first push them if it lacks them."""

import contextlib
import functools
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from .._native.library import OpenOptions
from .._tree.stored import Opened
from .._warn import warn
from ..errors import Damaged, Error, NotFound, PartMissing
from .candidates import (
    Candidate,
    best_of,
    lacks_parts,
    matches,
    merge,
    named_best,
    never_finished,
    not_found,
    summary,
    unbeaten,
)
from .group import Deadline, Group, spell_ranks
from .team import Team, check_mirrored, stores_digest

T = TypeVar("T")


class Search(contextlib.ExitStack):
    """Its methods are collective. What it opens stays open until it exits."""

    def __init__(self, team: Team, group: Group, seat: Group, timeout: float | None) -> None:
        """The ranks of `group` search together, and each reads as its rank in `seat`."""
        super().__init__()
        self.deadline = Deadline(timeout)
        self._team, self._site, self._mirror = team, team.site, team.mirror
        self._group, self._seat = group, seat
        self._hosts: list[str] = []
        self._leader = 0  # the first rank that shares this one's store
        self._spoilt: set[str] = set()  # UUIDs of those whose bytes have failed their check
        self._terms: tuple[bool, str | None] = False, None  # of the last choice
        self.which = ""  # as rank 0 gave it
        self.fresh = False  # the run has no checkpoint anywhere, and never had a complete one
        self.newest: Candidate | None = None  # complete
        self.has_remains = False  # of a first save

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        return self._group.gather("resume", work, self.deadline)

    def choose(self, which: Callable[[], str], resuming: bool, best: str | None) -> Candidate:
        """Rank 0's `which` counts. `best` is the run's keep-best rule, if it is known. One that
        is thinned cannot be resumed from."""
        self._terms = resuming, best
        candidates, possible = self._look(which, resuming, best, ask_mirror=True)
        if not possible and not self.fresh and not any(each.complete for each in candidates):
            possible = candidates if self.which in ("latest", "healthy") else []
        if not possible:
            raise not_found(self._site.name, candidates, self.which)
        return self._first_whole(possible, self.which)

    def find(self, which: str, best: str | None, ask_mirror: bool) -> Candidate:
        """For a change: the checkpoint need not be readable from here."""
        candidates, possible = self._look(lambda: which, False, best, ask_mirror)
        if not possible:
            raise not_found(self._site.name, candidates, self.which)
        return possible[0]

    def _look(
        self, which: Callable[[], str], resuming: bool, best: str | None, ask_mirror: bool
    ) -> tuple[list[Candidate], list[Candidate]]:
        """All checkpoints, and those that `which` could mean."""
        hellos = self.gather(lambda: self._hello(which()))
        daemons, places, self._hosts, names, mirrored = map(list, zip(*hellos, strict=True))
        check_mirrored(mirrored)
        self.which = names[0]
        self._leader = daemons.index(daemons[self._group.rank])
        stores, mirrors = zip(*self.gather(lambda: self._list(ask_mirror, resuming)), strict=True)
        candidates = merge(self._site.name, list(stores), mirrors[0])
        self.fresh = never_finished(candidates, None if self._mirror else stores_digest(places))
        self.has_remains = bool(candidates)
        self.newest = next((each for each in candidates if each.complete), None)
        if self.newest or self._mirror and ask_mirror:
            self._site.lineage.found_elsewhere(self.newest.json if self.newest else None)
        self.gather(lambda: self._recover(candidates))
        if resuming:
            self._team.uncopied = self._uncopied(candidates)

        if self.which == "best" and (named := named_best(candidates)):
            possible = named
        elif self.which == "best":
            bests = [each for some in self.gather(self._bests) for each in some]
            uuid = best_of(bests if best else unbeaten(bests, candidates), best)
            possible = [each for each in candidates if each.uuid == uuid]
        else:
            possible = matches(candidates, self.which, resuming)
        return candidates, [each for each in possible if each.uuid not in self._spoilt]

    def past_damage(self, chosen: Candidate, attempt: Callable[[Candidate], T]) -> T:
        """For "healthy", tries the next copy or checkpoint as long as `attempt` raises Damaged,
        which it must do on all ranks or on none."""
        while True:
            try:
                return attempt(chosen)
            except Damaged as error:
                if self.which != "healthy":
                    raise
                chosen = self._choose_after_damage(chosen, error)

    def _choose_after_damage(self, failed: Candidate, error: Damaged) -> Candidate:
        """A store remembers damage, and the mirror's copy may then do; a remote does not, and would
        offer the same bytes for ever."""
        try:
            chosen = self.choose(lambda: "healthy", *self._terms)
            if chosen == failed:
                self._spoilt.add(failed.uuid)
                chosen = self.choose(lambda: "healthy", *self._terms)
        except NotFound:
            raise none_sound(error) from None
        warn(f"{sentence(error)} Trying {chosen} now.", RuntimeWarning)
        return chosen

    def _hello(self, which: str) -> list[Any]:
        proposal = self._site.propose(self._team.client, self.deadline)
        return [
            proposal["daemon"],
            proposal["store"],
            socket.gethostname(),
            which,
            bool(self._mirror),
        ]

    def _list(self, ask_mirror: bool, resuming: bool) -> list[Any]:
        rank, mirror = self._group.rank, self._mirror if ask_mirror else None
        local = self._site.checkpoints(self.deadline) if rank == self._leader else []
        remote = mirror.checkpoints(self.deadline, resuming) if mirror and rank == 0 else []
        return [[summary(info) for info in listed] for listed in (local, remote)]

    def _recover(self, candidates: list[Candidate]) -> None:
        """The job may have died after the last part was durable, and before it could say so."""
        for each in reversed(candidates):
            if self._group.rank in each.unmarked_at and (each.on_mirror or not each.missing):
                self._site.complete(each.id, each.uuid, each.nan, self.deadline)

    def _uncopied(self, candidates: list[Candidate]) -> int:
        """The job may have died during its last push, and now have nothing left to save."""
        newest = next((each for each in candidates if each.remote or not each.missing), None)
        if not newest or newest.remote or newest.best_copy.damaged:
            return 0
        return newest.id if self._group.rank in newest.holders else 0

    def _bests(self) -> list[Any]:
        places = [OpenOptions(partial=True)] if self._group.rank == self._leader else []
        if self._mirror and self._group.rank == 0:
            places.append(OpenOptions(remote=self._mirror.c_address, remote_only=True))
        found = []
        for options in places:
            with contextlib.suppress(NotFound), self._open("best", options) as opened:
                place = -1 if options.remote_only else self._leader
                found.append([opened.info.uuid, opened.info.id, opened.info.metrics, place])
        return found

    def _first_whole(self, possible: list[Candidate], which: str) -> Candidate:
        """What was lost with a node before it was copied gives way to what the mirror has."""
        whole = next((each for each in possible if each.remote or not each.missing), None)
        if whole is possible[0]:
            return possible[0]
        if not whole or not self._mirror or which not in ("latest", "healthy"):
            raise lacks_parts(possible[0], self._mirror.address if self._mirror else None)
        lost = possible[0]
        warn(
            f"{lost} had not reached {self._mirror.address}, and the part of "
            f"{spell_ranks(lost.missing)} is in no store here; going back to {whole}",
            RuntimeWarning,
        )
        return whole

    def prepare(self, chosen: Candidate, plan: Callable[[Opened], T]) -> T:
        """`plan` writes nothing, and raises PartMissing if it needs more parts. It runs on all
        ranks or on none, since asking a sharded model for its state may be collective."""
        partial = not self._mirror or chosen.ranks == self._seat.size
        try:
            return self._attempt(chosen, plan, partial)
        except PartMissing as error:
            if not self._mirror:
                raise self._elsewhere(chosen, error) from None
        if not chosen.on_mirror:
            self.gather(functools.partial(self._share, chosen))
        return self._attempt(chosen, plan, False, shared=True)

    def _attempt(
        self, chosen: Candidate, plan: Callable[[Opened], T], partial: bool, shared: bool = False
    ) -> T:
        with contextlib.ExitStack() as stack:
            opened = self.everywhere(
                lambda: stack.enter_context(self._open_chosen(chosen, partial, shared))
            )
            planned = self.everywhere(lambda: plan(opened))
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

    def _open_chosen(self, chosen: Candidate, partial: bool, shared: bool) -> Opened:
        options = OpenOptions(partial=partial, rank=self._seat.rank, ranks=self._seat.size)
        options.remote_only = chosen.prefers_mirror or self._leader not in chosen.holders
        if self._mirror and (chosen.remote or shared):
            options.remote = self._mirror.c_address
        elif options.remote_only:
            raise PartMissing(f"its store has no part of {chosen}")
        opened = self._open(f"id:{chosen.id}", options)
        if opened.info.uuid != chosen.uuid:
            with opened:
                raise Error(f"{chosen} was replaced while it was being opened; try again")
        return opened

    def _open(self, which: str, options: OpenOptions) -> Opened:
        return Opened(self._team.client, self._site.c_name, which, self.deadline.left, options)

    def _share(self, chosen: Candidate) -> None:
        if self._mirror and self._group.rank in chosen.holders:
            self._mirror.push(chosen.id, chosen.uuid, None, self.deadline)

    def _elsewhere(self, chosen: Candidate, cause: PartMissing) -> PartMissing:
        places = [
            f"{spell_ranks(parts)} in the store of rank {rank}, on {self._hosts[rank]}"
            for rank, parts in list(chosen.holders.items())[:4]
        ]
        return PartMissing(
            f"a rank needs a part of {chosen} that is on another node ({cause}). It was saved by "
            f"{chosen.ranks} ranks and there are {self._seat.size} now, with the parts of "
            f"{'; '.join(places)}. Start the same ranks on the same nodes, or give the run a "
            "mirror=, through which the parts then move."
        )


def past_local_damage(which: str, attempt: Callable[[], T]) -> T:
    """As Search.past_damage, in one store, which remembers the damage that a read has met."""
    last: Damaged | None = None
    while True:
        try:
            return attempt()
        except Damaged as error:
            if which != "healthy" or str(error) == str(last):
                raise
            last = error
            warn(f"{sentence(error)} Trying the one before it now.", RuntimeWarning)
        except NotFound:
            if last:
                raise none_sound(last) from None
            raise


def sentence(error: Damaged) -> str:
    return f"{str(error).rstrip('.')}."


def none_sound(error: Damaged) -> Damaged:
    return Damaged(f"{sentence(error)} There is no sound checkpoint before it.")
