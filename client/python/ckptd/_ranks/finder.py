"""From a name to the checkpoint that is read, for load, resume and get. A lone process asks
libckpt, and the ranks of a group make a Search. Only here is a run declared fresh."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeVar

from .._native.client import Client
from .._native.library import OpenOptions, library
from .._native.lineage import is_requeued
from .._native.options import which_text
from .._native.site import Site
from .._tree.restore import Request, Restoring
from .._tree.stored import Opened
from .._warn import log
from ..errors import Conflict, Damaged, NotFound, PartMissing
from ..info import Checkpoint
from .group import Group
from .search import Candidate, Search, past_damage

T = TypeVar("T")
Which = SupportsIndex | str

NEWEST = ("latest", "healthy")  # the names that ask for nothing in particular
_CHANGES_SHOWN = 8
_WAY_OUT = 'To go back to the newest sound checkpoint, call resume(state, "healthy").'


@dataclass
class Finder:
    site: Site
    client: Callable[[], Client]
    seat: Group
    best_rule: str | None

    def search(self, group: Group, timeout: float | None) -> Search:
        return Search(self.site, self.client(), group, self.seat, timeout)

    def resume_alone(
        self, request: Request, which: Which, timeout: float | None
    ) -> Restoring | None:
        """From this store and the mirror. None if the run is fresh."""

        def attempt(_: bool) -> Restoring:
            with self._open(name, timeout, OpenOptions(unthinned=True)) as opened:
                found.append(opened.info)
                if name == "latest" and not opened.info.healthy:
                    raise _unhealthy(opened.info)
                with _advising_on_damage(name != "healthy"):
                    restoring = Restoring(opened, request)
                    restoring.finish()
            return restoring

        name, found = which_text(which), list[Checkpoint]()
        self.client().expect_copies()
        try:
            return past_damage(name, attempt)
        except NotFound:
            if found or name not in NEWEST or request.only:
                raise
            # With a mirror, the remains of a first save that never reached it count for nothing.
            listed = self.site.listed_by(self.client())
            if any(each.complete or not self.site.mirror for each in listed):
                raise
        self.start_fresh()
        return None

    def resume_together(
        self, request: Request, which: Which, timeout: float | None
    ) -> Restoring | None:
        """Collective, from the ranks' stores and the mirror. None if the run is fresh."""
        chosen: Candidate | None
        with self.search(self.seat, timeout) as search:
            try:
                chosen = self.choose(search, which)
            except NotFound:
                if not search.fresh or search.which not in NEWEST or request.only:
                    raise
                chosen = None
            if not chosen:
                self.start_fresh(search)
                return None

            def attempt(chosen: Candidate) -> Restoring:
                with _advising_on_damage(search.which != "healthy"):
                    restoring = search.prepare(chosen, lambda o: Restoring(o, request, True))
                    restoring.finish(search.everywhere)
                return restoring

            return search.past_damage(chosen, attempt)

    def start_fresh(self, search: Search | None = None) -> None:
        """Raises Conflict where there are signs of earlier work. Collective with a `search`."""
        lineage = self.site.lineage
        if not (search and search.checkpoints or lineage.restarting):
            lineage.found_nothing()
            check = functools.partial(lineage.check, self.client())
            search.gather(check) if search else check()
        if self.seat.rank == 0 and (self.site.mirror or is_requeued()):
            where = (
                f"here or in {self.site.mirror}" if self.site.mirror else "on the nodes of this job"
            )
            name = self.site.name
            log.warning('ckptd: run "%s" has no checkpoint %s, so it starts afresh.', name, where)

    def restarts(self, timeout: float | None) -> bool:
        """Whether restart=True is to be obeyed: not by a requeued job that has already begun its
        new line. Collective."""
        lineage = self.site.lineage
        if lineage.restarting and is_requeued():
            with self.search(self.seat, timeout) as search:
                search.look()
                newest = search.newest and search.newest.json.encode()
                lineage.restart = not library().saved_by_this_job(newest)
        if lineage.restarting and self.seat.rank == 0:
            log.warning('ckptd: run "%s" begins again, as restart=True asks.', self.site.name)
        return lineage.restarting

    def note_resumed(
        self, checkpoint: Checkpoint, changes: Sequence[str] = (), whole: bool = True
    ) -> None:
        """Makes the checkpoint the parent of the next save, and tells the user in one line. After
        a `whole` resume that save will be as large, so its staging memory is prepared."""
        self.site.lineage.resumed(checkpoint)
        if whole and checkpoint.kind == "tree":
            # Ranks' parts are not quite equal, and one that outgrows its window needs a new one.
            share = checkpoint.logical_bytes // self.seat.size
            with self.client() as handle:
                library().warm_ahead(handle, share + share // 16 * (self.seat.size > 1))
        if self.seat.rank > 0:
            return
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(checkpoint.time))
        line = (
            f"ckptd: resumed {checkpoint} (id {checkpoint.id}, saved {when} on {checkpoint.host})"
        )
        if changes:
            more = len(changes) - _CHANGES_SHOWN
            line += f", which changed {'; '.join(changes[:_CHANGES_SHOWN])}"
            line += f" and {more} more" if more > 0 else ""
        try:
            if not self.site.lineage.adopt:
                self.site.lineage.check(self.client())
        except Conflict as conflict:
            line += f". A save would be refused: {conflict}"
        log.warning("%s.", line)

    def choose(self, search: Search, which: Which) -> Candidate:
        chosen = search.choose(lambda: which_text(which), self.best_rule)
        if search.which == "latest" and not chosen.info.healthy:
            raise _unhealthy(chosen.info)
        return chosen

    def open(
        self,
        stack: contextlib.ExitStack,
        which: Which,
        timeout: float | None,
        plan: Callable[[Opened], T],
    ) -> T:
        """Never collective. The checkpoint stays open until `stack` exits. A rank reads other
        nodes' parts from the mirror only if `plan` needs them."""

        def attempt(partial: bool) -> T:
            options = OpenOptions(partial=partial, rank=self.seat.rank, ranks=self.seat.size)
            return plan(stack.enter_context(self._open(which_text(which), timeout, options)))

        try:
            return attempt(self.seat.size > 1)
        except PartMissing:
            if self.seat.size == 1 or not self.site.mirror:
                raise
        return attempt(False)

    def read(
        self, which: Which, timeout: float | None, plan: Callable[[Opened], Restoring]
    ) -> tuple[Restoring, Any]:
        """Never collective. Gives the tree too."""

        def attempt(_: bool) -> tuple[Restoring, Any]:
            with contextlib.ExitStack() as stack:
                restoring = self.open(stack, which, timeout, plan)
                return restoring, restoring.finish()

        return past_damage(which_text(which), attempt)

    def read_together(
        self, which: Which, timeout: float | None, plan: Callable[[Opened], Restoring]
    ) -> tuple[Restoring, Any]:
        """As `read`, but collective, so that it finds the parts that other nodes have. `plan` must
        make its Restoring with `check`."""
        if self.seat.size == 1:
            return self.read(which, timeout, plan)
        with self.search(self.seat, timeout) as search:

            def attempt(chosen: Candidate) -> tuple[Restoring, Any]:
                restoring = search.prepare(chosen, plan)
                return restoring, restoring.finish(search.everywhere)

            chosen = search.choose(lambda: which_text(which), self.best_rule)
            return search.past_damage(chosen, attempt)

    def _open(self, which: str, timeout: float | None, options: OpenOptions) -> Opened:
        options.keep_best = self.best_rule and self.best_rule.encode()
        return Opened(self.client(), self.site.c_name, which, timeout, options)


@contextlib.contextmanager
def _advising_on_damage(way_out: bool) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        advice = f" {_WAY_OUT}" if way_out else ""
        raise Damaged(f"{error}; the state was left as it was.{advice}") from None


def _unhealthy(info: Checkpoint) -> Damaged:
    if info.damaged:
        return Damaged(f"{info} is damaged; `ckpt verify` names the tensors. {_WAY_OUT}")
    return Damaged(
        f"{info} holds NaN or infinity; `ckpt doctor` names the tensors. {_WAY_OUT} "
        f"To use it all the same, call resume(state, {info.step})."
    )
