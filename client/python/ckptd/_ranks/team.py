"""Saving and waiting, for a run with a group.

A save takes three small collectives: the ranks agree on the checkpoint, compare what they hold,
and tell each other that it is staged. The first also says which earlier parts are durable by now.
Once all are, one rank for each store marks the checkpoint complete, in the background."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._native.client import Client
from .._native.library import library
from .._native.options import (
    Meta,
    Metrics,
    Policy,
    check_mappings,
    metric_value,
    save_options,
    step_number,
)
from .._native.site import Site, Ticket
from .._native.versions import current_versions
from .._tree.flatten import Flattened
from .._tree.keys import Globs, Patterns, as_list
from ..errors import Error, Invalid, Timeout
from .group import ALONE, Deadline, Group
from .part import Part, digest_of
from .shares import Shares
from .worker import Worker


@dataclass
class Order:
    """What a caller asks to be saved. Nothing in it has been checked."""

    step: Any
    state: Callable[[], object]
    metrics: Metrics = None
    meta: Meta = None
    tags: Globs = None
    skip: Globs = None
    timeout: float | None = None
    policy: Policy = field(default_factory=list)


class Team:
    def __init__(self, site: Site, client: Client, per_rank: Patterns, lenient: bool) -> None:
        self.pid = os.getpid()
        self.site, self.client = site, client
        self.writer: bytes | None = None  # under which the ranks hold the run together
        self.marker = Worker()
        self.leads = True  # at the last save, this rank was the first of those that use its store
        self._per_rank, self._lenient = per_rank, lenient
        self._lock = threading.Lock()
        self._open: dict[int, Ticket] = {}  # not yet known to be durable on every rank
        self._durable: Ticket | None = None  # the newest that is
        self._shares: tuple[int, Shares | None] = (0, None)

    def save(self, order: Order, group: Group | None) -> Ticket:
        """With no `group`, the state is saved whole, and cannot hold shards."""
        deadline = Deadline(order.timeout)
        if group is None:
            return self._save_alone(order, deadline)
        with Part(Patterns(order.skip), self._per_rank, self._lenient) as part:
            offers, failure = self._share("save", order, part, group, deadline)

            def stage() -> Ticket:
                if failure:
                    raise failure
                return self._stage_part(order, part, offers, group.rank, deadline)

            return self._begin(stage, group, deadline)

    def warm(self, order: Order, group: Group) -> None:
        deadline = Deadline(None)
        with Part(Patterns(order.skip), self._per_rank, self._lenient) as part:
            failure = self._share("warm", order, part, group, deadline)[1]

            def prepare() -> None:
                if failure:
                    raise failure
                self.client.call(library().warm, part.handle)

            group.gather("warm", prepare, deadline)

    def _share(
        self, call: str, order: Order, part: Part, group: Group, deadline: Deadline
    ) -> tuple[list[Any], Exception | None]:
        """Leaves in `part` what this rank writes. Gives the ranks' offers, and a failure for the
        next exchange to carry."""
        outline: list[list[int]] = []
        offer = functools.partial(self._offer, order, part, outline, deadline)
        offers = group.gather(call, offer, deadline)
        self._settle([each["durable"] for each in offers])
        _check_steps(offers)
        check_mirrored([each["mirrored"] for each in offers])
        shares = self._plan(outline, offers, group, deadline)
        return offers, shares.apply(part, self.client, group, deadline)

    def _save_alone(self, order: Order, deadline: Deadline) -> Ticket:
        step = step_number(order.step)
        self.marker.report()
        self._settle([self._poll()])
        details = order.metrics, order.meta, order.tags, current_versions(), order.policy
        options = self.site.lineage.apply(save_options(*details, deadline.left))
        with Flattened(Patterns(order.skip)) as flattened:
            flattened.set_root(order.state())
            pending = self.client.start_save(self.site.c_name, step, flattened, options)
        return self._begin(lambda: Ticket(pending.id, step, pending), ALONE, deadline)

    def _offer(
        self, order: Order, part: Part, outline: list[list[int]], deadline: Deadline
    ) -> dict[str, Any]:
        step = step_number(order.step)
        check_mappings(order.metrics, order.meta)
        part.set_root(order.state())
        outline += part.outline()
        offer = self.site.propose(self.client, deadline)
        self.marker.report()
        return offer | {
            "step": step,
            "metrics": {k: metric_value(k, v) for k, v in (order.metrics or {}).items()},
            "meta": {name: str(value) for name, value in (order.meta or {}).items()},
            "tags": as_list(order.tags),
            "mirrored": bool(self.site.mirror),
            "outline": digest_of(outline),
            "planned": self._shares[0],
            "durable": self._poll(),
        }

    def _plan(
        self, outline: list[list[int]], offers: list[Any], group: Group, deadline: Deadline
    ) -> Shares:
        """Without a mirror, each store gets a copy of what is replicated, to resume from."""
        basis = digest_of([(each["outline"], each["daemon"]) for each in offers])
        if self._shares[1] and all(each["planned"] == basis for each in offers):
            return self._shares[1]
        first: dict[int, int] = {}
        speakers = [first.setdefault(each["outline"], rank) for rank, each in enumerate(offers)]
        own = outline if speakers[group.rank] == group.rank else None
        outlines = group.gather("save", lambda: own, deadline)
        daemon = offers[group.rank]["daemon"]
        peers = {r for r, each in enumerate(offers) if self.site.mirror or each["daemon"] == daemon}
        shares = Shares([outlines[speaker] for speaker in speakers], group.rank, peers)
        self._shares = basis, shares
        return shares

    def _stage_part(
        self, order: Order, part: Part, offers: list[Any], rank: int, deadline: Deadline
    ) -> Ticket:
        """Every node gets the same metrics and tags, or their retention would differ."""
        lead, daemons = offers[0], [each["daemon"] for each in offers]
        metrics, meta = (
            {name: value for each in reversed(offers) for name, value in each[kind].items()}
            for kind in ("metrics", "meta")
        )
        tags = list(dict.fromkeys(tag for each in offers for tag in each["tags"]))
        options = save_options(metrics, meta, tags, current_versions(), order.policy, deadline.left)
        self.site.lineage.apply(options)
        options.stores = stores_digest([each["store"] for each in offers])
        options.id = max(each["id"] for each in offers)
        options.rank, options.ranks = rank, len(offers)
        options.uuid = lead["uuid"].encode()
        options.writer = self.writer = lead["writer"].encode()
        pending = self.client.start_save(self.site.c_name, lead["step"], part, options)
        self.leads = daemons.index(daemons[rank]) == rank
        marks = len(set(daemons)) > 1 and self.leads
        place = lead["uuid"], rank, len(offers)
        return Ticket(options.id, lead["step"], pending, *place, marks)

    def _begin(self, stage: Callable[[], Ticket], group: Group, deadline: Deadline) -> Ticket:
        staged: list[Ticket] = []
        group.gather("save", lambda: staged.append(stage()), deadline)
        with self._lock:
            self._open[staged[0].id] = staged[0]
        return staged[0]

    def _poll(self, deadline: Deadline | None = None) -> dict[str, bool | None]:
        """By id: None while this rank's part is being written, then whether it has diverged. With a
        deadline it waits for them. Raises a failure once."""
        with self._lock:
            tickets = [ticket for ticket in self._open.values() if not ticket.failed]
        states: dict[str, bool | None] = {str(ticket.id): None for ticket in tickets}
        for ticket in tickets:
            with contextlib.nullcontext() if deadline else contextlib.suppress(Timeout):
                states[str(ticket.id)] = part_has_nan(ticket, deadline.left if deadline else 0)
        return states

    def _settle(self, polls: list[dict[str, bool | None]]) -> None:
        """A checkpoint that some rank leaves out has failed there."""
        with self._lock:
            for id, ticket in list(self._open.items()):
                states = [poll.get(str(id)) for poll in polls]
                listed = [str(id) in poll for poll in polls]
                if ticket.failed or any(listed) and not all(listed):
                    del self._open[id]
                elif None not in states:
                    del self._open[id]
                    if not self._durable or self._durable.id < id:
                        self._durable = ticket
                    if ticket.ranks == len(polls):
                        self._mark(ticket, any(states))

    def _mark(self, ticket: Ticket, nan: bool) -> None:
        if ticket.marks and ticket.uuid:
            arguments = ticket.id, ticket.uuid, nan, Deadline(None)
            self.marker.submit(functools.partial(self.site.complete, *arguments))

    def _await_marks(self, group: Group, deadline: Deadline) -> None:
        what = f'the checkpoints of run "{self.site.name}" are marked complete'
        group.gather("wait", lambda: self.marker.wait(deadline, what), deadline)

    def complete(self, ticket: Ticket, group: Group) -> None:
        """Returns once one checkpoint is complete on every node. Any thread may call it."""
        deadline = Deadline(None)
        self._mark(ticket, any(group.gather("wait", lambda: part_has_nan(ticket), deadline)))
        self._await_marks(group, deadline)

    def wait(self, group: Group, timeout: float | None, ticket: Ticket | None = None) -> None:
        """For every save. If that of `ticket` failed, says so even if it has been heard of."""
        deadline = Deadline(timeout)

        def poll() -> dict[str, bool | None]:
            if ticket:
                part_has_nan(ticket, deadline.left)
            states = self._poll(deadline)
            if not self.client.abandoned:  # for a part of a save that another rank gave up
                self.client.wait(deadline.left)
            return states

        self._settle(group.gather("wait", poll, deadline))
        self._await_marks(group, deadline)
        if not self.site.mirror:
            return

        # Once every node has sent its parts, one more look finds the checkpoints committed.
        saved_together = self._durable is not None and self._durable.ranks == group.size > 1
        for whole in (False, True) if saved_together else (False,):
            copy = functools.partial(self.client.wait_for_mirror, deadline.left, whole=whole)
            group.gather("wait", copy, deadline)


def part_has_nan(ticket: Ticket, timeout: float | None = None) -> bool:
    """Waits until this rank's part is durable."""
    try:
        ticket.pending.wait(timeout)
    except Error as error:
        ticket.failed |= not isinstance(error, Timeout)
        raise
    return ticket.pending.has_nan


def stores_digest(stores: list[int]) -> int:
    """Stands for the stores that the ranks save to. A single store is known by having the parts."""
    distinct = sorted(set(stores))
    return 1 if len(distinct) == 1 else digest_of(distinct)


def _check_steps(offers: list[Any]) -> None:
    for rank, offer in enumerate(offers):
        if offer["step"] != offers[0]["step"]:
            raise Invalid(
                f"rank 0 saves step {offers[0]['step']} and rank {rank} step {offer['step']}; "
                "every rank must save the same step"
            )


def check_mirrored(by_rank: list[bool]) -> None:
    """Ranks with and without a mirror would go through different collectives."""
    for rank, mirrored in enumerate(by_rank):
        if mirrored != by_rank[0]:
            raise Invalid(f"of ranks 0 and {rank}, only one has a mirror; give all the same")
