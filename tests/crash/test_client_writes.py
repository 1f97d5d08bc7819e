"""What ckpt says that it has written to a folder survives, and nothing there is half written."""

import errno

import pytest
from client_scenarios import CLIENT_SCENARIOS
from disk import BLANK, LOSE_ALL, Disk, read_image
from machine import ONCE, WRITEBACK
from series import MIB, noise, put
from sweeps import EVERYTHING, after_fault, calls_of, contents, telling
from wire import Refused


@pytest.fixture(params=["local", "like NFS"])
def sweeper(request, client_sweeper):
    client_sweeper.like_nfs = request.param != "local"
    return client_sweeper


@pytest.fixture(params=CLIENT_SCENARIOS)
def recorded(request, sweeper):
    return sweeper.record(CLIENT_SCENARIOS[request.param](sweeper.source))


def check_sequel(sweeper, points):
    """A cut after the last answer, and one on the way there."""
    states = list(sweeper.states(points[-1:], [LOSE_ALL]))
    for state in states + sweeper.sample(sweeper.states(telling(points)), 1):
        sweeper.check(state)


def test_a_cut_at_any_call_breaks_no_promise(sweeper, recorded):
    points = [point for point in recorded.points() if point.past[-1].kind != "reply"]
    states = sweeper.some(sweeper.states(recorded.points()), 4)
    sweeper.counts["crash points"] += len(points if EVERYTHING else {id(s.point) for s in states})
    for state in states:
        sweeper.check(state)
    assert sweeper.counts["crash states"]


def test_a_fault_at_any_call_breaks_no_promise(sweeper, recorded):
    faults, _ = sweeper.faults_in(recorded)
    for fault in sweeper.some(faults, 2):
        life = sweeper.fail(recorded, fault)
        assert life.has_met_fault()
        check_sequel(sweeper, after_fault(life.points()))
    assert sweeper.counts["crash states"]


def test_no_command_relies_on_what_a_killed_one_left_unsynced(sweeper, recorded):
    steps = [step for step, _ in recorded.steps]
    points = telling(recorded.points())
    for point in sweeper.sample(points, len(points)):
        following = steps[steps.index(point.step) + 1 :]
        for sequel in [None, following] if following else [None]:
            check_sequel(sweeper, list(sweeper.restart(point, sequel).points()))

        # After some kills nothing is left to do, so a quick run goes on to a kill that leaves work.
        if sweeper.counts["crash states"] and not EVERYTHING:
            break
    assert sweeper.counts["crash states"]


def test_a_get_that_fails_at_any_call_leaves_nothing(sweeper):
    scenario = CLIENT_SCENARIOS["get"](sweeper.source)
    failures = 0
    for _, number, event in calls_of(sweeper.record(scenario)):
        with sweeper.prepare(scenario.setup) as life:
            life.machine.set_fault(errno.EIO, ONCE, number)
            if not life.do(*scenario.steps):
                assert contents(read_image(life.machine.root)) == contents(BLANK), event
                failures += 1
    assert failures


@pytest.mark.parametrize("error", [errno.EINVAL, errno.ENOTSUP])
def test_a_get_needs_no_filesystem_that_can_sync_folders(client_sweeper, error):
    scenario = CLIENT_SCENARIOS["get"](client_sweeper.source)
    calls = calls_of(client_sweeper.record(scenario))
    with client_sweeper.prepare(scenario.setup) as life:
        assert life.do(*scenario.steps)
        root = life.machine.root
        syncs = [n for _, n, call in calls if call.kind == "sync" and (root / call.path).is_dir()]
    for number in syncs[0], syncs[-1]:
        with client_sweeper.prepare(scenario.setup) as life:
            life.machine.set_fault(error, ONCE, number)
            assert life.do(*scenario.steps) and life.has_met_fault()


def test_a_large_push_fails_if_the_disk_loses_a_piece_before_the_last_sync(client_sweeper):
    """Linux reports a failed write once, to whichever call first waits for it."""
    put(client_sweeper.source, "large", noise(1, 33 * MIB), name="data")
    with client_sweeper.boot(Disk(BLANK)) as machine:
        machine.set_fault(errno.EIO, WRITEBACK)
        with pytest.raises(Refused):
            machine.ckpt("push", "large", "remote")
        assert not any(contents(read_image(machine.root)).values())
    client_sweeper.source.ckpt("rm", "--run", "large")
