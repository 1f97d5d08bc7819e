"""Records a scenario, and tries what may befall it at each call."""

import collections
import errno
import os
import random
from typing import NamedTuple

from disk import (
    BLANK,
    FIXED_CUTS,
    KEEP_ALL,
    Disk,
    is_index,
    overtaking_cut,
    read_image,
    seeded_cuts,
)
from life import Life, Point, explained
from machine import LASTING, ONCE, Machine
from promises import Promises, check_collected, check_facts, check_files, check_store
from scenarios import GC, START, STOP

EVERYTHING = os.environ.get("CKPT_TEST_CRASH") == "all"
ERRORS = [errno.EIO, errno.ENOSPC]


class State(NamedTuple):
    """What a power cut has left."""

    point: Point
    image: dict
    how: str


class Fault(NamedTuple):
    step: int
    calls_before: int
    error: int
    spell: int


def contents(image):
    return {path: entry.data for path, entry in image.items()}


class Sweeper:
    """`counts` says what it has tried."""

    def __init__(self, shim, seed):
        self.shim, self.chance = shim, random.Random(seed)
        self.counts, self.seen = collections.Counter(), set()

    def boot(self, disk):
        return Machine(self.shim, disk)

    def examine(self, machine, promises):
        check_files(machine, promises)
        machine.start()
        check_store(machine, promises)

    def cuts_at(self, point):
        return [*FIXED_CUTS, overtaking_cut(point.past[-1]), *seeded_cuts(self.chance)]

    def sample(self, items, count):
        items = list(items)
        return self.chance.sample(items, min(count, len(items)))

    def some(self, items, count):
        """All of them in a full sweep."""
        return list(items) if EVERYTHING else self.sample(items, count)

    def prepare(self, setup):
        """A life that begins with a stopped daemon, and all that the setup did on the disk."""
        with Life(self.boot(Disk(BLANK)), Promises()) as life:
            for step in setup:
                assert life.do(step)
            if life.machine.daemon:
                life.do(STOP)
        return Life(self.boot(Disk(read_image(life.machine.root))), life.promises)

    def record(self, scenario):
        """Runs it without a fault."""
        with self.prepare(scenario.setup) as life:
            for step in (START, *scenario.steps):
                assert life.do(step)
        *_, last = life.points()
        life.first_step = 0 if scenario.cuts_start else 1
        assert contents(last.disk.left_by(KEEP_ALL)) == contents(read_image(life.machine.root)), (
            "a call that is not traced has changed the disk"
        )
        return life

    def states(self, points, cuts=None):
        """Those that a cut may leave at the points, and that have not been met before."""
        for point in points:
            promised = repr(point.promises)
            for cut in cuts or self.cuts_at(point):
                image = point.disk.left_by(cut)
                if (key := hash((*image.items(), promised))) not in self.seen:
                    self.seen.add(key)
                    yield State(point, image, f"cut in or after `{point.step.name}`: {cut.name}")

    def without_index(self, state):
        image = {path: entry for path, entry in state.image.items() if not is_index(path)}
        return State(state.point, image, f"{state.how}, and the index is deleted")

    def check(self, state):
        self.counts["crash states"] += 1
        point, image, how = state
        with self.boot(Disk(image)) as machine, explained(machine, how, point.past):
            self.examine(machine, point.promises)

    def _next_life(self, point, disk, how, steps):
        life = Life(self.boot(disk), point.promises, point.past)
        with life, explained(life.machine, how, point.past):
            assert life.do(START)
            if life.machine.daemon:
                life.look()
            for step in steps:
                assert life.do(step)
        return life

    def reboot(self, state):
        """The life of the daemon that starts after a cut."""
        self.counts["recoveries that were cut or failed in turn"] += 1
        return self._next_life(state.point, Disk(state.image), state.how, [GC])

    def restart(self, point, steps=None):
        """The life that follows a kill, in which the client tries again unless there are other
        `steps`. What was unsynced still is."""
        self.counts["kills before a cut"] += 1
        steps = steps or ([] if point.step in (START, STOP) else [point.step.again or point.step])
        return self._next_life(point, point.disk, f"killed in `{point.step.name}`", steps)

    def faults_in(self, recorded):
        """Both errors for each rare call, and one for each routine call."""
        rare, routine = [], []
        for step, number, event in calls_of(recorded):
            faults = [Fault(step, number, e, self.chance.choice([ONCE, LASTING])) for e in ERRORS]
            if is_routine(event):
                routine.append(self.chance.choice(faults))
            else:
                rare += faults
        return rare, routine

    def fail(self, recorded, fault):
        """The life in which a call fails, the disk is mended, and the client tries again. The
        scenario goes on until a step is refused."""
        steps = [step for step, _ in recorded.steps]
        life = Life(self.boot(recorded.machine.disk), recorded.first_promises, recorded.past)
        with life, explained(life.machine, str(fault), ()):
            for step in steps[: fault.step]:
                assert life.do(step)
            life.machine.set_fault(fault.error, fault.spell, fault.calls_before)
            refused = next((step for step in steps[fault.step :] if not life.do(step)), None)
            life.machine.set_fault(0)
            self.carry_on(life, refused)
        outcome = f"with {errno.errorcode[fault.error]}" if life.has_met_fault() else "not reached"
        self.counts[f"faults {outcome}"] += 1
        return life

    def carry_on(self, life, refused):
        """Only a store that says that it needs a restart gets one."""
        machine = life.machine
        if machine.daemon:
            check_facts(machine.wire, life.promises)
        elif refused is not START:
            assert life.do(START), life.refusal
        for step in [refused, GC] if refused else [GC]:
            if not life.do(step):
                assert getattr(life.refusal, "code", 0) == errno.EROFS, life.refusal
                machine.stop()
                assert life.do(START) and life.do(step), life.refusal
        life.look()
        check_collected(machine, life.promises)


def telling(points):
    return [point for point in points if point.is_telling]


def after_fault(points):
    return [point for point in points if any(event.error for event in point.past)]


def is_routine(event):
    """Most calls are such, and one is much like the next."""
    return event.by_sqlite and event.kind == "write"


def calls_of(recorded):
    """Each as the number of its step, its own within that, and the event."""
    steps = range(recorded.first_step, len(recorded.steps))
    return [(step, *call) for step in steps for call in enumerate(recorded.calls(step))]
