"""A stored checkpoint of many small tensors or files is inspected in a few requests."""

import os
import subprocess

import ckptd
import numpy as np
import pytest
from harness import BUILD
from inspection import noise, write_pickle
from series import files, flip

COUNT = 1000


def waits(store, *words):
    """How often ckpt slept, which it does for each reply of the daemon."""
    child = subprocess.Popen([BUILD / "ckpt", *words], env=store.env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    assert child.returncode in (0, 1)
    return usage.ru_nvcsw


def state(seed):
    rows = noise(seed, COUNT, 1500)
    return {
        f"p{i}": {"w": row[: 900 + i % 7 * 100], "step": np.array(i)} for i, row in enumerate(rows)
    }


@pytest.mark.parametrize("form", ["tree", "pickle", "folder"])
def test_inspection_waits_far_less_than_once_for_each_tensor(store, tmp_path, form):
    paths = [write_pickle(tmp_path / f"{step}.pkl", state(step)) for step in (0, 1)]
    for step, path in enumerate(paths):
        if form == "folder":
            paths[step] = path = tmp_path / str(step)
            path.mkdir()
            for name, entry in state(step).items():
                np.save(path / name, entry["w"])
        if form == "tree":
            store.ckpt("edit", path, "--into", "run", "--step", step)
        else:
            store.ckpt("put", "run", path, "--step", step)
    for command in ("show --all run", "du run", "doctor run", "diff run@0 run@1"):
        assert waits(store, *command.split()) < COUNT / 4, command
    stored, on_disk = (store.json("diff", *pair, status=1) for pair in (("run@0", "run@1"), paths))
    assert len(stored["changed"]) == COUNT and stored["changed"] == on_disk["changed"]


@pytest.mark.unsanitized("loads libckpt into Python")
def test_damage_in_a_tensor_that_is_not_wanted_fails_nothing(store):
    frozen = np.random.default_rng(0).integers(256, size=2000, dtype="u1")
    with ckptd.Run("run", store=store.path) as run:
        for step in (0, 1):
            moving = [noise(100 * step + i, 500) for i in range(60)]
            run.save(step, [*moving[:50], frozen, *moving[50:]])
    store.stop()
    for pack in files(store, "packs"):
        if (offset := pack.read_bytes().find(frozen.tobytes())) >= 0:
            flip(pack, offset)
    assert len(store.json("diff", "run@0", "run@1", status=1)["changed"]) == 60
    store.ckpt("cat", "run@1", "50", status=2)
