"""What the mirror's agent must do in particular situations, which random histories seldom reach."""

import functools
import itertools
import json
import os
import shutil
import uuid

import ckptd
import pytest
from cluster import Cluster
from command_line import put
from harness import wait_until

pytestmark = pytest.mark.unsanitized("loads libckpt into Python")


def test_the_daemon_outlives_the_reads_of_a_mirrored_run(store, tmp_path):
    daemon = store.start()
    for step in range(12):
        put(store, "run", step)
        store.ckpt("mirror", "run", "--to", tmp_path / "mirror")
    store.stop()
    assert daemon.wait() == 0


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, {"keep_last": 1}) as made:
        yield made


def save(job, ticket):
    """Returns once it is durable in the stores."""
    job.do("save", ticket, ticket, 0.0)
    job.do("settle")


def start_copied(cluster, *machines):
    """A job whose first checkpoint is on the mirror, and whose agents are idle."""
    job = cluster.start(*machines)
    job.do("resume", "latest")
    save(job, 1)
    job.do("wait")
    return job


def test_a_job_with_a_further_node_resumes_what_had_not_been_copied(cluster):
    a, b, _ = cluster.machines
    job = start_copied(cluster, a, b)
    a.hold()
    save(job, 2)
    job.kill()
    larger = cluster.start(*cluster.machines)
    with pytest.raises(ckptd.Timeout):
        larger.do("resume", "latest", 1)
    a.release()
    assert larger.do("resume", "latest") == 2


def test_a_checkpoint_that_has_lost_a_part_holds_up_no_removal(cluster):
    a, b, c = cluster.machines
    job = start_copied(cluster, a, b)
    b.hold()
    save(job, 2)
    job.kill()
    b.wipe()
    cluster.start(a).do("remove", 1)
    a.ckpt("mirror")
    assert cluster.start(c).do("resume", "latest") is None


@pytest.mark.parametrize("name", ["id:1", 1])
def test_the_mirrors_newest_stays_until_every_node_has_sent_its_successor(cluster, name):
    a, b, _ = cluster.machines
    job = start_copied(cluster, a, b)
    b.hold()
    save(job, 2)
    job.do("remove", name)
    a.ckpt("mirror")
    assert list(cluster.mirror.listed()) == [1]
    b.release()
    job.do("wait")
    assert list(cluster.mirror.listed()) == [2]


def test_a_part_that_was_uploaded_twice_counts_once(cluster):
    a, b, _ = cluster.machines
    job = start_copied(cluster, a, b)
    b.hold()
    save(job, 2)
    a.ckpt("mirror")
    (part,) = cluster.mirror.path.rglob("0000000002.*.part")
    shutil.copy(part, part.with_suffix("").with_suffix(".0001000000000000.part"))
    a.ckpt("mirror")


@pytest.mark.parametrize("count", [2, 3])
def test_nodes_that_are_far_slower_than_the_saves_go_on_committing(cluster, count):
    """Only one node's agent runs at a time, and several saves pass between the turns. If each node
    pushed its own newest, no two would ever push the same checkpoint. Nobody waits."""
    cluster.policy = {"keep_last": 10}
    machines = cluster.machines[:count]
    job, tickets = start_copied(cluster, *machines), itertools.count(2)
    for machine in machines:
        machine.hold()

    def waits_for_others(rank):
        parts = cluster.mirror.parts()
        arrived = [each for id, _, each in parts if id == parts[-1][0]]
        return rank in arrived and len(arrived) < count

    # An agent that is stopped between a look and its plan loses that turn.
    newest = {1}
    for _ in range(10):
        for rank, machine in enumerate(machines):
            for ticket in itertools.islice(tickets, 2):
                save(job, ticket)
            machine.release()
            wait_until(functools.partial(waits_for_others, rank), f"{machine} has sent its part")
            machine.hold()
        newest.add(max(cluster.mirror.listed()))
        if len(newest) > 3:
            break
    assert len(newest) > 3


def test_the_parts_that_lost_nodes_left_on_the_mirror_are_swept(cluster):
    a, b, c = cluster.machines
    job = start_copied(cluster, a, b)
    b.hold()
    for ticket in range(2, 5):
        save(job, ticket)
    a.ckpt("mirror")
    job.kill()
    a.wipe()
    b.wipe()
    job = cluster.start(c)
    job.do("resume", "latest")
    save(job, 5)
    job.do("wait")
    assert [each for _, each, _ in cluster.mirror.parts()] == [cluster.mirror.listed()[5]["uuid"]]


def test_a_new_job_can_remove_its_only_checkpoint_on_a_node_that_was_overtaken(cluster):
    cluster.policy = {"keep_last": 3}
    a, b, _ = cluster.machines
    job = start_copied(cluster, a)
    a.hold()
    job.do("save", 2, 100, 0.0)
    job.do("settle")
    job.kill()
    a.crash()
    for ticket, machine in (3, b), (4, a):
        job = cluster.start(machine)
        job.do("resume", "latest")
        save(job, ticket)
        job.do("wait")
    job.do("remove", f"id:{a.listed()[4]['id']}")
    job.do("wait")
    assert list(cluster.mirror.listed()) == [1, 3]


def test_half_a_mark_that_a_killed_agent_left_is_swept(cluster):
    job = start_copied(cluster, cluster.machines[0])
    own = cluster.mirror.listed()[1]["uuid"]
    draft = cluster.mirror.path / f"run/marks/0000000001.{own}.begun.0123456789abcdef.tmp"
    draft.touch()
    save(job, 2)
    job.do("wait")
    assert not draft.exists()


def go_on(cluster, machine, ticket):
    job = cluster.start(machine)
    job.do("resume", "latest")
    save(job, ticket)
    job.do("wait")
    return job


def test_a_tag_that_was_taken_off_stays_off_until_it_is_given_again(cluster):
    a, b, _ = cluster.machines
    job = start_copied(cluster, a)
    job.do("tag", 1)
    job.do("close")
    job = go_on(cluster, b, 2)
    job.do("untag", 1)
    job.do("close")
    assert list(cluster.mirror.listed()) == [2]

    a.ckpt("mirror")
    assert list(cluster.mirror.listed()) == [2]
    assert a.listed()[1]["tags"] == []
    a.ckpt("tag", "run@1", "kept")
    a.ckpt("mirror")
    assert a.listed()[1]["tags"] == cluster.mirror.listed()[1]["tags"] == ["kept"]


def test_a_removal_is_remembered_however_many_follow(cluster):
    cluster.policy = {"keep_last": 3}
    a, b, c = cluster.machines
    start_copied(cluster, a).do("close")
    job = go_on(cluster, b, 2)
    job.do("remove", 1)
    job.do("wait")
    marks = cluster.mirror.path / "run/marks"
    (mark,) = marks.glob("*.removed")
    for number in range(1, 1500):
        position = int(mark.name.split(".")[0]) + number
        shutil.copy(mark, marks / f"{position:010}.{uuid.UUID(int=number)}.removed")
    for ticket in 3, 4, 5:
        save(job, ticket)
        job.do("wait")
    assert not list(marks.glob("*.removed"))

    a.await_agents()
    a.stop()
    shutil.copytree(a.path, c.path, ignore=shutil.ignore_patterns("socket", "pid"))
    a.ckpt("mirror")
    assert a.listed() == {}

    # A push by hand takes the removal back.
    c.ckpt("tag", "run@1", "kept", "--local")
    c.ckpt("push", "run@1", cluster.mirror.path)
    c.ckpt("mirror")
    assert 1 in c.listed() and 1 in cluster.mirror.listed()


@pytest.mark.parametrize("name", ["id:2", 2])
def test_a_writer_does_not_take_a_stale_checkpoint_for_its_namesake(cluster, name):
    cluster.policy = {"keep_last": 5}
    a, b, _ = cluster.machines
    job = start_copied(cluster, a)
    a.hold()
    job.do("save", 20, 2, 0.0)
    job.do("settle")
    job.kill()
    a.crash()
    go_on(cluster, b, 2).do("close")
    job = go_on(cluster, a, 3)
    job.do("tag", name)
    job.do("wait")
    assert cluster.mirror.listed()[2]["tags"] == ["kept"]


def unmirrored(machine):
    (run,) = json.loads(machine.ckpt("ls", "--json").stdout)
    return run["unmirrored"]


def test_only_what_the_mirror_ought_to_have_counts_as_unmirrored(cluster):
    cluster.policy = {"keep_last": 2}
    a, b, _ = cluster.machines
    for ticket, machine in enumerate([a, b, b, a], 1):
        go_on(cluster, machine, ticket).do("close")
    assert list(a.listed()) == [1, 4] and list(cluster.mirror.listed()) == [3, 4]
    assert unmirrored(a) == 0

    shutil.rmtree(cluster.mirror.path / "run")
    assert "has nothing of it" in a.ckpt("mirror", status=2).stderr
    assert unmirrored(a) > 0


def test_ckpt_mirror_says_that_a_node_was_overtaken(cluster):
    a, b, _ = cluster.machines
    old = start_copied(cluster, a)
    go_on(cluster, b, 3)
    save(old, 2)
    assert "another job has gone on" in a.ckpt("mirror").stderr


def test_a_mistyped_address_does_not_replace_the_mirror(cluster):
    a = cluster.machines[0]
    start_copied(cluster, a).do("close")
    a.ckpt("mirror", "--to", cluster.mirror.share / "no/such/folder", status=2)
    assert f"up to date in {cluster.mirror.path}" in a.ckpt("mirror").stdout


def test_an_import_on_another_node_leaves_the_trainer_its_ids(cluster, tmp_path):
    cluster.policy = {"keep_last": 5}
    a, b, _ = cluster.machines
    (tmp_path / "old").write_text("weights")
    os.utime(tmp_path / "old", (0, 0))
    job = start_copied(cluster, a)
    words = "put", "run", tmp_path / "old", "--step", 0, "--metric", "ticket=0"
    b.ckpt(*words, env=b.env | {"CKPT_MIRROR": str(cluster.mirror.path)})
    for ticket in 2, 3:
        save(job, ticket)
        job.do("wait")
    assert sorted(cluster.mirror.listed()) == [0, 1, 2, 3]
