"""Healthy means that training has not diverged, and that the stored bytes can be read."""

import os

import ckptd
import numpy as np
import pytest
from safetensors.numpy import save_file

NAN, INF = np.nan, np.inf
MASK = [0, -INF, 0]


@pytest.fixture(params=["tree", "files"])
def healths(request, store, tmp_path):
    """Saves a series of values of one tensor beside finite weights, and gives each one's health."""

    def save(key, series):
        with ckptd.Run("r") as run:
            for step, values in enumerate(series):
                tree = {"model.fc.weight": np.float32([step]), key: np.float32(values)}
                if request.param == "tree":
                    run.save(step, tree).wait()
                else:
                    save_file(tree, tmp_path / "model.safetensors")
                    run.put(tmp_path / "model.safetensors", step)
        return [each.healthy for each in run.checkpoints()]

    return save


@pytest.mark.parametrize("bad", [[NAN, 1], [INF, 1], [-INF, -INF]])
@pytest.mark.parametrize("key", ["model.head.weight", "optimizer.state.0.exp_avg_sq", "params.x"])
def test_weights_and_optimizer_state_are_never_sound_unless_finite(healths, key, bad):
    assert healths(key, [bad, [1, 1], bad, bad]) == [False, True, False, False]


@pytest.mark.parametrize(
    ("key", "series", "expected"),
    [
        ("model.head.weight", [[1, 1], [1, -INF], [1, -INF]], [True, False, False]),
        ("model.logit_scale", [[1], [INF], [NAN]], [True, False, False]),
        ("model.history", [[NAN, NAN], [1, NAN], [1, 1], [NAN, NAN]], [True] * 4),
        ("model.history", [[1, 1], [NAN, NAN], [1, NAN], [NAN, NAN]], [True, False, True, True]),
        ("model.observer.min_val", [[INF], [INF], [0.5]], [True] * 3),
        ("opt_state.best_value", [[INF], [INF], [0.5]], [True] * 3),
        ("model.mask", [[0, 0, 0], MASK, [-INF, -INF, 0]], [True] * 3),
        ("model.attn.bias", [MASK, MASK, [0, NAN, 0]], [True, True, False]),
    ],
)
def test_a_tensor_is_held_against_what_it_was(healths, key, series, expected):
    assert healths(key, series) == expected


def test_a_state_without_any_finite_tensor_has_diverged(store):
    run = ckptd.Run("r")
    run.save(0, {"x": np.float32([NAN])})
    assert not run.checkpoints()[0].healthy


def test_a_copy_keeps_its_health_on_a_remote_and_in_another_store(store, other, tmp_path):
    with ckptd.Run("r", mirror=tmp_path / "mirror") as run:
        for step, scale in enumerate([1, INF]):
            tree = {"w": np.ones(1), "history": np.float32([NAN]), "scale": np.float32([scale])}
            run.save(step, tree).wait()
    for step in 1, 0:
        other.ckpt("pull", f"r@{step}", run.mirror)
    for listed in other.json("ls", "r"), other.json("ls", "r", "--remote", run.mirror):
        assert [each["healthy"] for each in listed] == [True, False]


def test_saving_again_heals_rot_that_nothing_has_read(store, seed):
    base = np.random.default_rng(seed).random(1 << 20, np.float32)
    with ckptd.Run("r") as run:
        run.save(0, {"base": base}).wait()
        pack = max((store.path / "packs").iterdir(), key=os.path.getsize)
        before, data = pack.stat(), bytearray(pack.read_bytes())
        data[len(data) // 2] ^= 1
        with pack.open("r+b") as file:
            file.write(data)
        os.utime(pack, ns=(before.st_atime_ns, before.st_mtime_ns))
        for step in range(1, 9):
            run.save(step, {"base": base}).wait()
    assert store.json("verify")["damaged"] == []
    assert np.array_equal(run.load(0)["base"], base)


def test_a_mask_in_a_list_does_not_excuse_its_neighbours(store):
    with ckptd.Run("r") as run:
        for step, value in enumerate([1.0, np.nan]):
            layers = [np.array([value, 1.0]), np.array([0.0, -np.inf]), np.ones(2)]
            run.save(step, {"layers": layers}).wait()
        assert [each.healthy for each in run.checkpoints()] == [True, False]
