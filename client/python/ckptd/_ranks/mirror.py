"""Copies checkpoints to a remote in the background.

Each rank pushes its own part, and the one that finishes last commits, so a copy needs no further
collective. Ranks must only agree on what to skip. They do so in `save`, between `hold` and
`release`: a push that any rank has begun, all finish; one that none has begun gives way."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

from .._native.client import timeout_field
from .._native.library import RemoteOptions, c_path, call, library
from .._native.options import Policy
from .._native.site import Site, Ticket, read_list
from .._warn import warn
from ..errors import Conflict, Error, NotFound, PartMissing
from ..info import Checkpoint
from .group import Deadline
from .mirror_folder import meet_missing, missing_folder
from .mirror_missed import Missed
from .mirror_tags import MirrorTags
from .worker import Worker

# How long a first save waits to learn the remote's ids, if resume has not.
_FIRST_LOOK_S = 2.0


class Mirror:
    def __init__(self, site: Site, address: str, policy: Policy) -> None:
        self.address, self.c_address = address, c_path(address)
        self.worker = Worker(self._queue_newest)
        self.tags = MirrorTags(site, address)
        self.missed = Missed(site, policy)
        self.pushed = 0  # the highest id of which this rank's part is there
        self.committed = 0  # the highest id that this rank has seen whole there
        self._site = site
        self._lock = threading.Lock()
        self._queue: list[Ticket] = []
        self._begun = 0
        self._holders = 0
        self._newest: Ticket | None = None
        self._floor: int | None = None  # the remote's highest id, before this job's
        self._looked = False
        self._best_failed = False
        self._awaited = False  # somebody waits for the newest, which then takes no turns
        self._warned: list[Error | None] = []
        self._gone: set[int] = set()  # ids that the store no longer had at their turn
        self._loners: list[int] = []  # ids of what this rank has put, beside a group
        self._pushing = 0  # the id that the worker is at
        self._pushing_missed = 0  # and an earlier one that it catches up on
        self._removed = 0  # the highest id, which may leave a skipped checkpoint the newest

    @property
    def has_saved(self) -> bool:
        """If so, the mirror has nothing newer than the store."""
        return self._newest is not None

    def checkpoints(self, deadline: Deadline, training: bool = True) -> list[Checkpoint]:
        options = ctypes.byref(RemoteOptions(timeout_ms=timeout_field(deadline.left)))
        listed = read_list(library().remote_list, self.c_address, self._site.c_name, options)
        if not listed and (folder := missing_folder(self.address)):
            meet_missing(folder, self._site.name, training)
        if self._floor is None or not self._newest:
            self._floor = max([self._floor or 0, *(each.id for each in listed)])
            self._site.lineage.found_elsewhere(listed[-1].json if listed else None)
        return listed

    def floor(self) -> int:
        """New ids must be above this. A remote that is slow to say does not hold up training."""
        if self._floor is None and not self._looked:
            self._looked = True
            with contextlib.suppress(Error):
                self.checkpoints(Deadline(_FIRST_LOOK_S))
        return self._floor or 0

    def hold(self) -> list[int]:
        """Begins no push until `release`. Gives the last id begun, then those that wait."""
        with self._lock:
            self._holders += 1
            return [self._begun, *(ticket.id for ticket in self._queue)]

    def release(self, ticket: Ticket | None = None, held: Any = ()) -> None:
        """`held` has what `hold` gave on each rank."""
        with self._lock:
            self._holders -= 1
            if ticket:
                begun = max(ids[0] for ids in held)
                self._queue = [t for t in self._queue if t.id <= begun]
                if all(waiting > begun for ids in held for waiting in ids[1:]):
                    self._queue.append(ticket)
                self._newest, self._removed, self._awaited = ticket, 0, False
                self.missed.add(ticket)
        self.worker.submit(self._push_queue)

    def warn(self) -> None:
        """A failing remote must not stop training, nor go unnoticed until the end."""
        before, self._warned = self._warned, [self.worker.failure, self.tags.worker.failure]
        for failure in self._warned:
            if failure and failure not in before:
                warn(str(failure), RuntimeWarning)

    def poll(self, ticket: Ticket) -> bool:
        """Whether its push, or a later one, is over. Polling must get there with no collective, so
        it starts a push that was left out for a lagging rank's sake, or that has failed."""
        self.worker.report()
        with self._lock:
            if self.pushed >= ticket.id or ticket.id in self._gone:
                return True
            wanted = self._newest if self._newest and self._newest.id not in self._gone else ticket
            if self._queue or self._pushing >= ticket.id:
                return False
            self._queue.append(wanted)
        self.worker.submit(self._push_queue)
        return False

    def keep(self, id: int) -> None:
        """Has a checkpoint of this job copied even if it is, or has been, skipped."""
        self.missed.keep(id)
        self.worker.submit(self._push_kept)

    def add_loner(self, id: int) -> None:
        """The other ranks know nothing of it, so it stays out of the queue that they agree on."""
        self._loners.append(id)
        self.worker.submit(self._push_unshared)

    @contextlib.contextmanager
    def removing(self, id: int, deadline: Deadline) -> Iterator[None]:
        """No push brings the checkpoint back, and no `wait` misses it."""
        self.hold()
        try:
            if id in (self._pushing, self._pushing_missed):
                self.worker.join(deadline, f"{self._site.name}@id:{id} is copied, to remove it")
            yield
            self._site.lineage.found_elsewhere(None)
            if self._newest and id <= self._newest.id:
                self.pushed, self.committed = max(self.pushed, id), max(self.committed, id)
            self._removed = max(self._removed, id)
        finally:
            self.release()

    def remove(self, id: int, uuid: str, deadline: Deadline) -> None:
        options = RemoteOptions(timeout_ms=timeout_field(deadline.left), uuid=uuid.encode() or None)
        place = self.c_address, self._site.c_name, f"id:{id}".encode()
        with contextlib.suppress(NotFound, Conflict):  # it was skipped, or another node was first
            call(library().remote_remove, *place, True, ctypes.byref(options))

    def settle(self, deadline: Deadline) -> None:
        """Waits for what the ranks need not agree on."""
        if self._removed or self._loners or self._best_failed:
            self.worker.submit(self._push_unshared)
            self.worker.wait(deadline, f'run "{self._site.name}" is copied to {self.address}')
        self.tags.wait(deadline)

    def finish(self, ticket: Ticket, again: bool, deadline: Deadline) -> None:
        """Waits for the push of `ticket` or of a later one, and with `again` repeats one that has
        ended. A failure is raised by one call; the next can then try again."""
        with self._lock:
            self._awaited = True
            later = [each for each in self._queue if each.id > ticket.id]
            if again or self._begun < ticket.id:
                self._queue = later or [ticket]
        self.worker.submit(self._push_queue)
        what = f'step {ticket.step} of run "{self._site.name}" is copied to {self.address}'
        self.worker.wait(deadline, what)

    def _queue_newest(self) -> None:
        with self._lock:
            self._awaited = True
            if self._newest and self._newest.id > self._begun:
                self._queue = [self._newest]
        self.worker.submit(self._push_queue)
        self.worker.submit(self._push_unshared)

    def _push_unshared(self) -> None:
        """What a removal has uncovered waits until now, since going back often takes several."""
        listed = self._site.checkpoints(Deadline(None)) if self._removed else []
        if listed and listed[-1].id < self._removed and listed[-1].complete:
            self._loners.append(listed[-1].id)
        self._removed = 0
        while self._loners:
            id = self._pushing = self._loners.pop(0)
            try:
                with self._explaining(f"id {id}"), contextlib.suppress(NotFound):
                    if self._copy(id, None, None, Deadline(None)):
                        self._prune(Deadline(None))
            except Error as error:
                if not isinstance(error, Conflict):  # which no other try would mend
                    self._loners.insert(0, id)
                raise
            finally:
                self._pushing = 0
        if self._best_failed:
            if failure := self._push_best(self._begun):
                raise failure
            self._prune(Deadline(None))

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            where = f'{what} of run "{self._site.name}"'
            raise type(error)(f"{where} was not copied to {self.address}: {error}") from None

    def _push_queue(self) -> None:
        while True:
            with self._lock:
                if self._holders or not self._queue:
                    break
                ticket = self._queue.pop(0)
                self._pushing, self._begun = ticket.id, max(self._begun, ticket.id)
            try:
                self._push_ticket(ticket)
            finally:
                self._pushing = 0
            if self._queue and not self._awaited:
                self._push_kept()
        self._push_kept()

    def _push_kept(self) -> None:
        """They take turns with the newest, so that neither can starve the other."""
        for ticket in self.missed.kept(ranks=1):
            with self._lock:
                if self._holders or self.worker.failure or not self._newest:
                    return
                if ticket.id >= self._newest.id:
                    continue
                self._pushing_missed = ticket.id
            try:
                self._push_missed(ticket)
            except Error as error:
                self.worker.failure = error
            if self._queue:
                return

    def _push_best(self, before: int) -> Error | None:
        """Gives a failure, which must not keep the newest from being copied."""
        self._best_failed = False
        try:
            for ticket in self.missed.best_before(before):
                self._pushing_missed = ticket.id
                self._push_missed(ticket)
        except Error as error:
            self._best_failed = True
            return error
        return None

    def _push_missed(self, ticket: Ticket) -> None:
        try:
            with self._explaining(f"step {ticket.step}"), self.missed.copying(ticket.id):
                self._check_id(ticket.id)
                self._copy(ticket.id, None, None, Deadline(None))
        finally:
            self._pushing_missed = 0

    def _push_ticket(self, ticket: Ticket) -> None:
        """The best goes first, since a framework's newest checkpoint may name it."""
        failure = self._push_best(ticket.id)
        try:
            with self._explaining(f"step {ticket.step}"):
                self._check_id(ticket.id)
                rank = ticket.rank if ticket.ranks > 1 else None
                self.push(ticket.id, ticket.uuid, rank, Deadline(None))
            self.missed.forget(ticket.id)
            self.worker.failure = failure
        except NotFound:  # its save failed, which is reported there; or retention was faster
            self._gone.add(ticket.id)
        except Error as error:
            self.worker.failure = error

    def _check_id(self, id: int) -> None:
        """Under a lower id it would not be the newest there, and a resume would pass it by."""
        if not self._looked:
            return
        if self._floor is None:
            self.checkpoints(Deadline(None))
        if id <= (self._floor or 0):
            raise Conflict(
                f"it got id {id} while the remote did not answer, and the remote has ids "
                f"up to {self._floor}; the next save will be copied"
            )

    def push(self, id: int, uuid: str | None, rank: int | None, deadline: Deadline) -> None:
        """One rank's part, or all that the store has. If they were the last, commits and prunes."""
        if self._copy(id, uuid, rank, deadline):
            self.committed = max(self.committed, id)
        self.pushed = max(self.pushed, id)
        if self.committed == id:
            self._prune(deadline)

    def _copy(self, id: int, uuid: str | None, rank: int | None, deadline: Deadline) -> bool:
        """Whether it is now committed."""
        options = RemoteOptions(
            timeout_ms=timeout_field(deadline.left),
            one_rank=rank is not None,
            rank=rank or 0,
            uuid=uuid and uuid.encode(),
        )
        with contextlib.suppress(PartMissing), self.tags.pushing(id):
            place = self._site.c_name, f"id:{id}".encode(), self.c_address
            self._site.connect().call(library().push, *place, ctypes.byref(options))
            return True
        return False

    def _prune(self, deadline: Deadline) -> None:
        options = ctypes.byref(RemoteOptions(timeout_ms=timeout_field(deadline.left)))
        try:
            self.tags.send(deadline)
            call(library().remote_prune, self.c_address, self._site.c_name, None, 0, options)
        except Error as error:
            warn(f"{self.address} has the checkpoint, but was not pruned: {error}", RuntimeWarning)
