"""From a name to the checkpoint that is read, for load, resume and get. A lone process asks its
daemon; with a group or a mirror it takes a Search. Only here is a run declared fresh."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeVar

from ._candidates import Candidate
from ._client import Client
from ._group import ALONE, Group
from ._library import OpenOptions
from ._mirror_folder import is_requeued, log
from ._options import which_text
from ._restore import Request, Restoring
from ._search import Search, past_local_damage
from ._site import Site
from ._stored import Opened
from ._team import Team
from .errors import Damaged, NotFound
from .info import Checkpoint

T = TypeVar("T")
Which = SupportsIndex | str

MAY_BE_FRESH = ("latest", "healthy", "best")
_FRESH = 'ckptd: run "%s" has no checkpoint here or in %s, so it starts afresh.'
_FRESH_ON_REQUEUE = (
    'ckptd: Slurm has requeued this job, but run "%s" has no checkpoint on its nodes, so it starts '
    "afresh. What was saved on other nodes is found only through a mirror; set CKPT_MIRROR."
)
_WAY_OUT = 'To go back to the newest sound checkpoint, call resume(state, "healthy").'


@dataclass
class Finder:
    site: Site
    client: Callable[[], Client]
    team: Callable[[], Team]
    seat: Group
    mirror: str | None
    best_rule: str | None

    def resume_here(
        self, request: Request, which: Which, timeout: float | None
    ) -> Restoring | None:
        """From this store alone. None if the run is fresh."""

        def attempt() -> Restoring:
            options = OpenOptions(unthinned=True)
            with Opened(self.client(), self.site.c_name, name, timeout, options) as opened:
                found.append(opened.info)
                if name == "latest" and not opened.info.healthy:
                    raise _unhealthy(opened.info, opened.info.damaged)
                with _advising_on_damage(name != "healthy"):
                    restoring = Restoring(opened, request)
                    restoring.finish()
            return restoring

        name, found = which_text(which), list[Checkpoint]()
        try:
            return past_local_damage(name, attempt)
        except NotFound:
            if found or name not in MAY_BE_FRESH or self.site.listed_by(self.client()):
                raise
            self._announce_fresh()
            return None

    def resume_found(
        self, request: Request, which: Which, timeout: float | None
    ) -> Restoring | None:
        """Collective, from the ranks' stores and the mirror. None if the run is fresh."""
        with Search(self.team(), self.seat, self.seat, timeout) as search:
            try:
                chosen = self.choose(search, which, resuming=True)
            except NotFound:
                if search.fresh and search.which in MAY_BE_FRESH:
                    self._announce_fresh()
                    return None
                raise

            def attempt(chosen: Candidate) -> Restoring:
                with _advising_on_damage(search.which != "healthy"):
                    restoring = search.prepare(chosen, lambda o: Restoring(o, request, True))
                    search.everywhere(restoring.finish)
                return restoring

            return search.past_damage(chosen, attempt)

    def _announce_fresh(self) -> None:
        if self.seat.rank > 0:
            return
        if self.mirror:
            log.warning(_FRESH, self.site.name, self.mirror)
        elif is_requeued():
            log.warning(_FRESH_ON_REQUEUE, self.site.name)

    def choose(self, search: Search, which: Which, resuming: bool) -> Candidate:
        chosen = search.choose(lambda: which_text(which), resuming, self.best_rule)
        if resuming and search.which == "latest" and not chosen.healthy:
            raise _unhealthy(chosen, chosen.best_copy.damaged)
        return chosen

    def open(
        self,
        stack: contextlib.ExitStack,
        which: Which,
        timeout: float | None,
        plan: Callable[[Opened], T],
    ) -> T:
        """Never collective. The checkpoint stays open until `stack` exits."""
        if not self.mirror:
            seat = self.seat
            options = OpenOptions(partial=seat.size > 1, rank=seat.rank, ranks=seat.size)
            opened = Opened(self.client(), self.site.c_name, which_text(which), timeout, options)
            return plan(stack.enter_context(opened))
        search = stack.enter_context(Search(self.team(), ALONE, self.seat, timeout))
        return self._prepare(search, self.choose(search, which, resuming=False), plan)

    def read(
        self, which: Which, timeout: float | None, plan: Callable[[Opened], Restoring]
    ) -> tuple[Restoring, Any]:
        """Never collective. Gives the tree too."""

        def here() -> tuple[Restoring, Any]:
            with contextlib.ExitStack() as stack:
                restoring = self.open(stack, which, timeout, plan)
                return restoring, restoring.finish()

        def anywhere(chosen: Candidate) -> tuple[Restoring, Any]:
            restoring = self._prepare(search, chosen, plan)
            return restoring, restoring.finish()

        if not self.mirror:
            return past_local_damage(which_text(which), here)
        with Search(self.team(), ALONE, self.seat, timeout) as search:
            return search.past_damage(self.choose(search, which, resuming=False), anywhere)

    def _prepare(self, search: Search, chosen: Candidate, plan: Callable[[Opened], T]) -> T:
        while True:  # a trainer's retention may take it before it is open
            try:
                return search.prepare(chosen, plan)
            except NotFound:
                before, chosen = chosen, self.choose(search, search.which, resuming=False)
                if chosen == before:
                    raise


@contextlib.contextmanager
def _advising_on_damage(way_out: bool) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        advice = f" {_WAY_OUT}" if way_out else ""
        raise Damaged(f"{error}; the state may be partly restored.{advice}") from None


def _unhealthy(info: Checkpoint | Candidate, damaged: bool) -> Damaged:
    if damaged:
        return Damaged(f"{info} is damaged; `ckpt verify` names the tensors. {_WAY_OUT}")
    return Damaged(
        f"{info} holds NaN; `ckpt doctor` names the tensors. {_WAY_OUT} "
        f"To use it all the same, call resume(state, {info.step})."
    )
