"""Run.follow, from the trainer's store and from another node through the mirror."""

import concurrent.futures
import os
import time

import ckptd
import numpy as np
import pytest
from harness import PATIENCE_S, wait_until
from remotes import Folder, listed, weights
from s3_server import refusal


def save(run, *steps):
    for step in steps:
        run.save(step, {"w": np.full(4, step)})
        run.wait()


def stored(store):
    return [each["step"] for each in store.json("ls", "run")]


def copied(store, remote):
    return [each["step"] for each in listed(store, remote)]


def later(function, *args):
    return concurrent.futures.ThreadPoolExecutor().submit(function, *args)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "remote")


def test_it_gives_the_newest_and_then_each_in_turn_until_none_comes(store):
    with ckptd.Run("run") as run:
        save(run, 1, 2)
        following = ckptd.Run("run").follow(timeout=0)
        assert next(following).step == 2
        save(run, 3, 4, 5)
        assert [each.step for each in following] == [3, 4, 5]


def test_it_says_so_if_there_is_nothing_to_follow_yet(store, caplog):
    assert list(ckptd.Run("rnu").follow(0)) == []
    assert '"rnu" has no checkpoint' in caplog.text


def test_it_wakes_for_a_run_that_begins_later_or_begins_anew(store):
    following = ckptd.Run("run").follow(PATIENCE_S)
    for step in 7, 1:
        coming = later(next, following)
        with ckptd.Run("run") as run:
            save(run, step)
        assert coming.result(PATIENCE_S).step == step
        store.ckpt("rm", "--run", "run", "--force")
    following.close()


def test_it_goes_with_a_rollback_and_through_a_restart_of_the_daemon(store):
    with ckptd.Run("run") as run:
        save(run, 1, 2)
        following = ckptd.Run("run").follow(PATIENCE_S)
        assert next(following).step == 2
        save(run, 9)
        run.resume({"w": np.zeros(4, int)}, 1)
        save(run, 2)
        assert next(following).id == 4
        coming = later(next, following)
        store.kill()
        save(run, 3)
        assert coming.result(PATIENCE_S).step == 3
        following.close()


def test_the_store_keeps_a_checkpoint_only_while_it_is_in_use(store):
    with ckptd.Run("run", keep_last=1) as run:
        save(run, 1)
        following = ckptd.Run("run").follow(0)
        next(following)
        save(run, 2, 3)
        assert stored(store) == [1, 3]
        assert next(following).step == 3
        following.close()
        wait_until(lambda: store.ckpt("prune") and stored(store) == [3], "the end of the pin")


def test_the_mirror_keeps_a_checkpoint_only_while_another_node_uses_it(store, other, remote):
    evaluator = ckptd.Run("run", store=other.path, mirror=remote.address)
    with ckptd.Run("run", keep_last=1, mirror=remote.address) as run:
        save(run, 1)
        following = evaluator.follow(PATIENCE_S)
        first = next(following)
        save(run, 2, 3)
        assert copied(store, remote) == [1, 3]
        refused = store.ckpt("rm", "run@1", "--remote", remote.address, status=2).stderr
        assert "being read by a follower" in refused
        assert evaluator.load(f"id:{first.id}")["w"][0] == 1
        assert next(following).step == 3
        coming = later(next, following)
        save(run, 4)
        assert coming.result(PATIENCE_S).step == 4
        following.close()
        save(run, 5)
    assert (copied(store, remote), remote.keys(".hold")) == ([5], [])


def test_a_removal_reaches_the_mirror_when_the_follower_has_let_go(store, other, folder):
    evaluator = ckptd.Run("run", store=other.path, mirror=folder.address)
    with ckptd.Run("run", mirror=folder.address) as run:
        save(run, 1)
        following = evaluator.follow(0)
        next(following)
        save(run, 2)
        run.remove(1)
        assert evaluator.load(1)["w"][0] == 1
        following.close()
        save(run, 3)
    assert copied(store, folder) == [2, 3]


@pytest.mark.parametrize("expiry_s", [-1, 86400], ids=["dead follower", "wrong clock"])
def test_a_hold_ends_by_itself(store, folder, expiry_s):
    with ckptd.Run("run", keep_last=1, mirror=folder.address) as run:
        save(run, 1)
        folder.write(f"run/parts/0000000001.{int(time.time()) + expiry_s}.00.hold", b"")
        save(run, 2)
    assert (copied(store, folder), folder.keys(".hold")) == ([2], [])


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_leaves_the_hold_alone(store, other, folder):
    with ckptd.Run("run", mirror=folder.address) as run:
        save(run, 1)
    following = ckptd.Run("run", store=other.path, mirror=folder.address).follow(0)
    next(following)
    if (child := os.fork()) == 0:
        following.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and len(folder.keys(".hold")) == 1
    following.close()


def test_an_evaluator_fetches_no_optimizer_and_needs_no_right_to_write(store, other, s3, proxy):
    model, fetched = weights(0, 1), []

    def read_only(request):
        reply = request.forward() if request.command == "GET" else refusal(403, "AccessDenied")
        fetched.append(len(reply.body))
        return reply

    with ckptd.Run("run", mirror=s3) as run:
        run.save(1, {"model": model, "optimizer": weights(1, 8)})
    store.close()
    proxy.handle = read_only
    evaluator = ckptd.Run("run", store=other.path, mirror=s3)
    with pytest.warns(RuntimeWarning, match="may prune a checkpoint while it is being read"):
        (loaded,) = [evaluator.load(f"id:{each.id}", only="model") for each in evaluator.follow(0)]
    assert (loaded["model"] == model).all() and sum(fetched) < 2 * model.nbytes


def test_a_mirror_that_is_down_is_waited_for_and_never_taken_for_a_finished_run(
    store, other, folder
):
    aside = folder.path.with_name("aside")
    evaluator = ckptd.Run("run", store=other.path, mirror=folder.address)
    with ckptd.Run("run", mirror=folder.address) as run:
        save(run, 1)
        patient, hasty = evaluator.follow(PATIENCE_S), evaluator.follow(0)
        assert next(patient).step == next(hasty).step == 1
        save(run, 2)
    folder.path.rename(aside)
    with pytest.warns(RuntimeWarning), pytest.raises(ckptd.Unreachable):
        next(hasty)
    with pytest.warns(RuntimeWarning) as said:
        coming = later(next, patient)
        wait_until(lambda: len(said), "the warning")
    aside.rename(folder.path)
    assert coming.result(PATIENCE_S).step == 2
    patient.close()
