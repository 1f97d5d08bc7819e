"""Wherever the power fails, what was acknowledged holds, and nothing is half there or leaks."""

import pytest
from scenarios import SCENARIOS
from sweeps import EVERYTHING, is_routine, telling

pytestmark = pytest.mark.parametrize("name", SCENARIOS)


def test_a_cut_at_any_call_breaks_no_promise(sweeper, name):
    points = list(sweeper.record(SCENARIOS[name]()).points())
    states = sweeper.some(sweeper.states(telling(points)), 24)
    for point in sweeper.some((point for point in points if not point.is_telling), 8):
        states += sweeper.sample(sweeper.states([point]), 1 if is_routine(point.past[-1]) else 4)
    cut_at = points if EVERYTHING else {id(state.point) for state in states}
    sweeper.counts["crash points"] += len(cut_at)
    for state in states:
        sweeper.check(state)
    for state in sweeper.sample(states, len(states) // 10):
        sweeper.check(sweeper.without_index(state))
    assert sweeper.counts["crash states"]


def test_a_cut_during_the_recovery_from_a_cut_breaks_no_promise(sweeper, name):
    points = telling(sweeper.record(SCENARIOS[name]()).points())
    states = sweeper.sample(sweeper.states(points), 3 if EVERYTHING else 2)
    for state in [sweeper.without_index(states.pop()), *states]:
        later = list(sweeper.reboot(state).points())
        later = sweeper.some(telling(later), 4) + sweeper.sample(later, 4)
        for second in sweeper.some(sweeper.states(later), 4):
            sweeper.check(second)
    assert sweeper.counts["crash states"]


def test_what_a_restarted_daemon_shows_or_acknowledges_is_durable(sweeper, name):
    points = sweeper.record(SCENARIOS[name]()).points()
    for point in sweeper.some((point for point in points if not point.past[-1].by_sqlite), 3):
        later = telling(sweeper.restart(point).points())
        for state in sweeper.sample(sweeper.states(later), 3):
            sweeper.check(state)
    assert sweeper.counts["crash states"]
