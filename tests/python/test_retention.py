"""Retention deletes only what it understood, and says so when it could not."""

import ckptd
import numpy as np
import pytest
from command_line import steps
from processes import python


def save_all(run, metrics):
    for step, each in enumerate(metrics):
        run.save(step, {"w": np.full(2, step), "optimizer": np.ones(2)}, metrics=each)


@pytest.mark.filterwarnings("ignore:.*keep.best")
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_misspelt_metric_deletes_nothing_and_is_an_error(store, tmp_path, mirrored):
    mirror = tmp_path / "mirror" if mirrored else ""
    run = ckptd.Run("r", keep_last=1, max_size=1, keep_best="eval_loss", mirror=mirror)
    for step in range(3):
        saved = run.save(step, {}, metrics={"val_loss": step})
        if mirrored:
            saved.wait()
    with pytest.raises(ckptd.Invalid, match='"eval_loss".*did you mean "val_loss"'):
        run.wait()
    for where in [[], ["--remote", mirror]][: 1 + mirrored]:
        assert "eval_loss" in store.ckpt("prune", *where, status=2).stderr
        assert steps(store, "r", *where) == [0, 1, 2]


def test_a_metric_that_never_comes_fails_the_job_at_its_end(store):
    _, said = python(
        """
        run = ckptd.Run("r", keep_last=1, keep_best="accuracy:max")
        for step in range(3):
            run.save(step, {}, metrics={"loss": step})
        run.wait()
        """,
        status=1,
    )
    assert 'ckptd: the policy of run "r": no checkpoint has the metric "accuracy"' in said
    assert steps(store, "r") == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*keep.best")
def test_a_metric_may_come_only_at_some_steps(store):
    with ckptd.Run("r", keep_last=1, keep_best="val_loss") as run:
        for step in range(6):
            run.save(step, {}, metrics={"loss": 1} | ({"val_loss": 1} if step == 3 else {}))
            run.wait()
    assert steps(store, "r") == [3, 5]


@pytest.mark.filterwarnings("ignore:.*thin pattern")
def test_a_thin_pattern_that_matches_nothing_is_an_error(store):
    with pytest.raises(ckptd.Invalid, match='"optimiser" matches no key'):  # noqa: SIM117
        with ckptd.Run("r", thin={"optimiser": 1}) as run:
            save_all(run, [{}] * 3)
    with ckptd.Run("late", thin={"optimizer": 1}) as run:
        run.save(0, {"w": np.ones(1)})
        run.save(1, {"w": np.ones(1), "optimizer": np.ones(1)})


def test_the_frameworks_best_is_the_best_everywhere(store, other, tmp_path):
    with ckptd.Run("r", keep_last=1, mirror=tmp_path / "mirror") as run:
        for step, best in enumerate([0, 1, 1, 1]):
            run.save(step, step, metrics={"loss": -step}, meta={"best_step": best}).wait()
    assert steps(store, "r") == steps(store, "r", "--remote", run.mirror) == [1, 3]
    assert ckptd.Run("r").load("best") == run.load("best") == 1
    assert other.json("pull", "r@best", run.mirror)["step"] == 1


@pytest.mark.parametrize("lowered_by", ["Run", "ckpt policy"])
def test_a_lower_keep_last_frees_a_full_store(store, seed, lowered_by):
    def noise():
        return generator.integers(0, 256, 3_000_000, np.uint8)

    generator = np.random.default_rng(seed)
    store.start("--user-quota", "10MB")
    with ckptd.Run("r", keep_last=5) as run:
        for step in range(3):
            run.save(step, noise()).wait()
        with pytest.raises(ckptd.StoreFull):
            run.save(3, noise())
    with pytest.raises(ckptd.Conflict):
        ckptd.Run("r", keep_last=1).save(0, noise())
    assert steps(store, "r") == [0, 1, 2]

    if lowered_by == "ckpt policy":
        store.ckpt("policy", "r", "--keep-last", "1")
    with ckptd.Run("r", keep_last=1 if lowered_by == "Run" else None) as run:
        run.save(3, noise())
    assert steps(store, "r") == [3]
