"""One stretch of a machine's work, and what was promised at each moment of it."""

import collections
import contextlib
from typing import NamedTuple

from disk import Disk
from machine import NoStart
from promises import Promises, check_facts
from scenarios import START, Step, perform
from wire import Refused


class Broken(AssertionError):
    """A promise was broken."""


class Point(NamedTuple):
    """A moment between two calls."""

    disk: Disk
    promises: Promises
    step: Step  # the last that was begun
    past: tuple  # the events so far
    is_telling: bool  # a step has just been acknowledged, or a sync comes next


@contextlib.contextmanager
def explained(machine, how, past):
    """Adds to a failure what led to it."""
    try:
        yield
    except (AssertionError, Refused, NoStart) as failure:
        machine.catch_up()
        calls = [str(event) for event in past or machine.events if event.kind != "reply"]
        story = [call for n, call in enumerate(calls) if calls[n - 1 : n] != [call]]
        lines = [str(failure), f"{how}, after:", *story[-60:], machine.log()]
        raise Broken("\n".join(lines)) from failure


class Life:
    """`past` is the events of the lives before, on the same disk."""

    def __init__(self, machine, promises, past=()):
        self.machine = machine
        self.promises = self.first_promises = promises
        self.past = past
        self.steps = []  # each with the count of events before it
        self.marks = collections.defaultdict(list)  # (promises, step), by the same count
        self.first_step = 0  # those before it have no points
        self.refusal = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.machine:
            self.machine.kill()
            self.machine.catch_up()

    def _note(self, count, promises, step):
        self.promises = promises
        self.marks[count].append((promises, step))

    def has_met_fault(self):
        return any(event.error for event in self.machine.events)

    def do(self, step):
        """False if it was refused, which only a fault may bring about."""
        machine, before = self.machine, self.promises
        self.steps.append((step, machine.catch_up()))
        self._note(len(machine.events), before.allowing(step.changes | step.side_effects), step)
        try:
            promises = perform(machine, step, before)
        except (Refused, NoStart) as refusal:
            self.refusal = refusal
            machine.settle()
            machine.catch_up()
            assert self.has_met_fault(), f"{step.name}: {refusal}"
            return False
        heard = machine.last_reply() if machine.daemon else machine.catch_up()
        if not self.has_met_fault() and not self.past:
            promises = promises.holding(step.side_effects)
        self._note(heard, promises, step)
        machine.settle()
        return True

    def look(self):
        """A client sees the store. What it has seen is promised from then on."""
        promises = check_facts(self.machine.wire, self.promises)
        self._note(self.machine.last_reply(), promises, START)

    def calls(self, number):
        """Those of one step, and of the background work after it."""
        bounds = [*(begin for _, begin in self.steps), None]
        events = self.machine.events[bounds[number] : bounds[number + 1]]
        return [event for event in events if event.kind != "reply"]

    def points(self, left_out=None):
        """One after each call and each acknowledgement. `left_out` picks syncs to do without."""
        events, disk, marks = self.machine.events, self.machine.disk.copy(), self.marks[0]
        for count, event in enumerate(events, 1):
            if not (left_out and event.kind == "sync" and left_out(event, events[count:])):
                disk.apply(event)
            marks = self.marks.get(count, marks[-1:])
            is_telling = count in self.marks or count == len(events) or events[count].kind == "sync"
            if count > self.steps[self.first_step][1] and (event.kind != "reply" or is_telling):
                # Of several marks at one count, the last only begins the next step.
                for mark in marks[:-1] or marks:
                    yield Point(disk.copy(), *mark, (*self.past, *events[:count]), is_telling)
