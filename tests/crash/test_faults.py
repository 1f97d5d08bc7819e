"""A call that fails costs at most the request that made it, even if the power then fails too."""

import errno

import pytest
from disk import LOSE_ALL, LOSE_LOG
from machine import ONCE
from scenarios import SCENARIOS
from sweeps import Fault, State, after_fault, calls_of, telling


def fail_and_cut(sweeper, recorded, fault):
    points = telling(after_fault(sweeper.fail(recorded, fault).points()))
    for state in sweeper.sample(sweeper.states(sweeper.sample(points, 1)), 1):
        sweeper.check(state)


def lives_with_a_failed_sync(sweeper, name, path_ends):
    """Runs the scenario once for each sync of such a path, and has that sync fail."""
    recorded = sweeper.record(SCENARIOS[name]())
    for step, number, event in calls_of(recorded):
        if event.kind == "sync" and event.path.endswith(path_ends):
            life = sweeper.fail(recorded, Fault(step, number, errno.EIO, ONCE))
            if life.has_met_fault():
                yield life, f"{event} failed"


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_fault_at_any_call_breaks_no_promise(sweeper, name):
    rare, routine = sweeper.faults_in(recorded := sweeper.record(SCENARIOS[name]()))
    for fault in sweeper.some(rare, 8) + sweeper.some(routine, 2):
        fail_and_cut(sweeper, recorded, fault)
    assert sweeper.counts["crash states"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_fault_during_the_recovery_from_a_cut_breaks_no_promise(sweeper, name):
    points = telling(sweeper.record(SCENARIOS[name]()).points())
    [state] = sweeper.sample(sweeper.states(sweeper.sample(points, 1)), 1)
    rare, routine = sweeper.faults_in(recovery := sweeper.reboot(state))
    at_start = [fault for fault in rare if fault.step == 0]
    assert at_start
    for fault in sweeper.some(at_start, 2) + sweeper.sample(routine, 1):
        fail_and_cut(sweeper, recovery, fault)


@pytest.mark.parametrize("name", ["first_save", "save_of_several_parts", "delete", "pull"])
def test_a_second_try_is_not_acknowledged_on_the_strength_of_a_failed_sync(sweeper, name):
    for life, how in lives_with_a_failed_sync(sweeper, name, ("/commits", "/runs", "/format")):
        *_, last = life.points()
        sweeper.check(State(last, last.disk.left_by(LOSE_ALL), how))
    assert sweeper.counts["crash states"]


def test_a_log_that_failed_to_sync_is_not_relied_on(sweeper):
    """The cuts fall while SQLite copies from that log into its main file."""
    for life, how in lives_with_a_failed_sync(sweeper, "save_of_several_parts", "-wal"):
        copying = [p for p in after_fault(life.points()) if p.past[-1].path.endswith(".db")]
        for point in sweeper.some(copying[:20], 5):
            sweeper.check(State(point, point.disk.left_by(LOSE_LOG), how))
    assert sweeper.counts["crash states"]
