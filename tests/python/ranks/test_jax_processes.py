"""Jobs of several JAX processes. Two are killed, two resume, and then three take over without
one of the nodes. The jobs check their own states, and the tests here what they have stored."""

import os
import re
import signal

import ckptd
import numpy as np
import pytest
from harness import BUILD, ROOT, Store
from jax_processes import launch, stop_daemons
from processes import fresh, preload

preload("orbax.checkpoint")

GRID = np.arange(12 * 24, dtype=np.float32).reshape(12, 24)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("jax")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(BUILD), prepend=":")
        for name in "CKPT_SOCKET", "CKPT_MIRROR":
            patch.delenv(name, raising=False)
        try:
            launch("jax_jobs.first", made, [0, 1], status=-signal.SIGKILL)
            launch("jax_jobs.second", made, [0, 1])
            launch("jax_jobs.third", made, [0, 2, 2])
            yield made
        finally:
            stop_daemons(made)


def listed(folder, node, *args):
    return Store(folder / f"node{node}").json("ls", *args)


def test_a_killed_job_resumes_and_each_node_keeps_the_same_steps(folder):
    for node in 0, 1:
        assert [each["step"] for each in listed(folder, node, "train")] == [5, 6]
        assert [each["step"] for each in listed(folder, node, "orbax")] == [1, 5, 6]


def test_the_mirror_holds_what_orbax_keeps(folder):
    there = listed(folder, 0, "far", "--remote", folder / "mirror")
    assert [(each["step"], each["ranks"]) for each in there] == [(4, 2), (5, 3)]


def test_each_shard_is_written_once(folder):
    first, second = listed(folder, 0, "kinds", "--remote", folder / "mirror")
    keys, local, own = 12 * 2 * 4, 3 * 4, 2 * 2 * 4
    assert first["logical_bytes"] == GRID.size * (4 + 2 + 4 + 1) + keys + local + own
    assert second["logical_bytes"] == GRID.nbytes


def load_without_ckptd(folder):
    """Runs the manual's example on what the job has trained."""
    import jax
    from jax_states import new_model

    os.chdir(folder)
    page = (ROOT / "docs" / "distributed.md").read_text()
    names = {"jax": jax, "state": {"model": new_model() | {"key": jax.random.PRNGKey(0)}}}
    exec(re.search(r"```python\n(from safetensors.*?)```", page, re.DOTALL)[1], names)
    stored = ckptd.Run("train", store="node0", mirror="trained").load(only="model", arrays="numpy")
    assert names["state"]["model"]["adam"][0].count == 7
    for key, array in names["state"]["model"]["params"].items():
        assert np.array_equal(array, stored["model"]["params"][key])


def test_get_gives_whole_arrays_that_load_without_ckptd(folder):
    for node, status in (0, 2), (1, 0):  # the second push completes it
        Store(folder / f"node{node}").ckpt("push", "train@6", folder / "trained", status=status)
    Store(folder / "node9").ckpt("get", "train@6", folder / "out", "--remote", folder / "trained")
    fresh(load_without_ckptd, folder, devices=2)
