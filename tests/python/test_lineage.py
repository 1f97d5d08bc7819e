"""A checkpoint knows what it continues, and a run which project it belongs to."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ckptd
import numpy as np
import pytest
from harness import ROOT

TRAIN = """
import ckptd, numpy
run = ckptd.Run("r", keep_last=1, adopt={adopt})
state = {{"w": numpy.zeros(1)}}
run.save(run.resume(state), state).wait()
"""


def state(value=0.0):
    return {"w": np.full(2, float(value))}


def train(steps, **options):
    with ckptd.Run("r", **options) as run:
        for step in steps:
            run.save(step, state(step))


def line(store, *options):
    """The steps, with those that are abandoned as strings."""
    listed = store.json("ls", "r", *options)
    return [str(each["step"]) if each["abandoned"] else each["step"] for each in listed]


def script(folder, *arguments, status=0):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client/python")}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr


def test_a_forgotten_resume_is_refused_with_the_ways_on(store):
    train([98, 99, 100], keep_last=3)
    with pytest.raises(ckptd.Conflict, match="at step 100.*Resume.*another name.*restart=True"):
        train([0], keep_last=1)
    assert line(store) == [98, 99, 100]
    assert 'step 0 of run "r" of' in (store.path / "daemon.log").read_text()

    train([100, 101])
    assert line(store) == [99, 100, 101]


def test_a_restart_abandons_the_line_and_keeps_its_furthest_step_until_it_is_passed(store):
    train([3, 4, 5], keep_last=2)
    with ckptd.Run("r", restart=True) as run:
        assert run.resume(state()) == 0
        run.save(0, state(np.nan)).wait()
        assert line(store) == ["5", 0]
        with pytest.raises(ckptd.NotFound):
            run.load("healthy")
        for step in 1, 2:
            run.save(step, state(step))
        assert run.resume(state(), 1) == 2  # a rollback, and no second restart
        run.save(3, state()).wait()
        assert line(store) == ["5", 1, 3]
        run.save(6, state()).wait()
    assert line(store) == [3, 6]


@pytest.mark.parametrize("where", ["store", "index rebuilt", "pulled", "mirror"])
def test_after_a_rollback_the_later_steps_are_never_resumed(store, other, tmp_path, where):
    mirror = tmp_path / "mirror"
    with ckptd.Run("r", mirror=mirror) as run:
        for step in 10, 20, 30, 40:
            run.save(step, state(step)).wait()
    with ckptd.Run("r", mirror=mirror) as run:
        assert run.resume(state(), 20) == 21
        run.save(35, state(35)).wait()
        run.save(36, state(np.nan)).wait()
        run.remove(35)  # the checkpoint that began the branch
    expected = [10, 20, "30", "40", 36]
    assert line(store) == line(store, "--remote", mirror) == expected
    assert "abandoned" in store.ckpt("ls", "r").stdout

    options = {}
    if where == "index rebuilt":
        store.stop()
        (store.path / "index.db").unlink()
    elif where == "pulled":
        for step in 36, 40, 20:
            other.ckpt("pull", f"r@{step}", mirror)
        options = {"store": other.path}
    elif where == "mirror":
        options = {"store": other.path, "mirror": mirror}
    run = ckptd.Run("r", **options)
    assert run.resume(state(), "healthy") == 21
    assert run.load(40)["w"][0] == 40


def test_going_back_to_an_abandoned_branch_abandons_the_other(store):
    train([1, 2, 3])
    for start, step in ("id:1", 2), ("id:3", 4):
        with ckptd.Run("r") as run:
            run.resume(state(), start)
            run.save(step, state(-step))
    assert line(store) == [1, 2, 3, "2", 4]
    assert ckptd.Run("r").load(2)["w"][0] == 2
    assert [each.parent for each in ckptd.Run("r").checkpoints()] == [None, 1, 2, 1, 3]


def test_a_trainer_that_only_looks_at_an_old_step_abandons_nothing(store):
    with ckptd.Run("r") as run:
        for step in 1, 2, 3:
            run.save(step, state())
        run.load(1)
        run.save(4, state()).wait()
        assert line(store) == [1, 2, 3, 4]
        run.load(1)
        run.close()
        run.save(2, state()).wait()
    assert line(store) == [1, "2", "3", "4", 2]


def test_the_best_of_an_earlier_line_stays_but_is_not_the_best_of_this_one(store):
    for restart, losses in (False, [0.5, 0.1, 0.4]), (True, [0.9, 0.7, 0.8, 0.9]):
        with ckptd.Run("r", keep_last=1, keep_best="loss", restart=restart) as run:
            for step, loss in enumerate(losses):
                run.save(step, state(loss), metrics={"loss": loss})
    assert line(store) == ["1", 1, 3]
    assert ckptd.Run("r").load("best")["w"][0] == 0.7


def test_old_files_are_imported_as_history_and_new_ones_roll_back(store, tmp_path):
    def put(step, age_s):
        path = tmp_path / f"checkpoint-{step}"
        path.write_text(str(step))
        os.utime(path, (time.time() - age_s,) * 2)
        return store.ckpt("put", "r", path).stdout

    said = [put(step, 60) for step in (100, 1000, 2000, 200, 900)]
    assert ["history" in each for each in said] == [False, False, False, True, True]
    assert line(store) == [100, 200, 900, 1000, 2000]
    assert store.json("ls")[0]["newest_step"] == 2000

    remote = tmp_path / "remote"
    for step in line(store):
        store.ckpt("push", f"r@{step}", remote)
    store.ckpt("prune", "r", "--keep-last", "2", "--remote", remote)
    assert line(store, "--remote", remote) == [1000, 2000]
    assert len(list(remote.glob("r/parts/*"))) == 2

    put(950, -1)
    assert line(store) == [100, 200, 900, "1000", "2000", 950]
    store.ckpt("prune", "r", "--keep-last", "2")
    assert line(store) == [900, "2000", 950]


def test_another_project_is_refused_but_not_an_edit_a_move_or_a_notebook(store, tmp_path):
    a, b, text = tmp_path / "a", tmp_path / "b", TRAIN.format(adopt=False)
    for folder, comment in (a, "# a"), (b, "# b"):
        folder.mkdir()
        (folder / "train.py").write_text(text + comment)
    script(a, "train.py")
    (a / "train.py").write_text(text + "# edited")
    script(tmp_path, "a/train.py")
    script(a, "-c", text)
    moved = a.rename(tmp_path / "moved")
    script(moved, "-c", text)
    script(moved, "train.py")
    copy = shutil.copytree(moved, tmp_path / "copy")
    script(copy, "train.py")
    assert line(store) == [5]

    said = script(b, "train.py", status=1)
    assert "resumed r@5" in said and "A save would be refused" in said
    assert "Conflict" in said and str(copy / "train.py") in said and "adopt=True" in said
    script(b, "-c", text, status=1)
    assert line(store) == [5]

    (tmp_path / "notes").write_text("by hand")
    store.ckpt("tag", "r", "kept")
    assert store.json("put", "r", tmp_path / "notes")["origin"]["folder"] == str(copy)
    store.ckpt("rm", "r@6")
    script(b, "train.py", status=1)
    (b / "train.py").write_text(TRAIN.format(adopt=True))
    script(b, "train.py")
    script(copy, "train.py", status=1)
    assert line(store) == [5, 6]


def test_a_trainer_whose_run_is_removed_begins_a_line_that_can_be_resumed(store):
    train([1, 2, 3])
    train([0, 1], restart=True)
    with ckptd.Run("r") as run:
        run.resume(state())
        store.ckpt("rm", "--run", "r")
        for step in range(2, 9):
            run.save(step, state(step)).wait()
            assert line(store) == list(range(2, step + 1))
        assert [each.parent for each in run.checkpoints()] == [None, 1, 2, 3, 4, 5, 6]


def test_threads_that_save_out_of_order_abandon_nothing(store):
    with ckptd.Run("r") as run, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda step: run.save(step, state()), range(60, 0, -1)))
    assert set(line(store)) == set(range(1, 61))


@pytest.mark.parametrize("by", ["pickle", "fork"])
def test_copies_of_a_run_that_each_make_one_save_continue_one_another(store, by):
    def save(copy, step):
        with copy:
            copy.save(step, state())

    train([1, 2, 3])
    run = ckptd.Run("r")
    for step in range(run.resume(state(), 1), 5):
        if by == "pickle":
            save(pickle.loads(pickle.dumps(run)), step)
        else:
            child = multiprocessing.get_context("fork").Process(target=save, args=(run, step))
            child.start()
            child.join()
    assert line(store) == [1, "2", "3", 2, 3, 4]


def test_a_line_that_has_diverged_has_not_passed_the_furthest_step(store):
    train([1, 9], keep_every=1)
    with ckptd.Run("r", keep_last=1) as run:
        run.resume(state(), 1)
        run.save(10, state(np.nan)).wait()
        assert line(store) == [1, "9", 10]
        run.save(11, state()).wait()
        assert line(store) == [11]
