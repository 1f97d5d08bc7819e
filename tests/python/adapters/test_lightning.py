"""ckptd.lightning, beside Lightning's own checkpointing."""

from importlib.metadata import version

import ckptd
import pytest
from jobs import KILLED, damage, job, loopback, ranks, rot, steps
from packaging.version import Version
from processes import preload

# Lightning imports gcsfs, where it is installed, to tell what kind of filesystem a path is on.
preload("lightning.pytorch", "pytorch_lightning", "gcsfs")

FIT = "lightning_jobs.fit"
pytestmark = pytest.mark.usefixtures("store")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_killed_job_ends_as_with_lightnings_own_files(tmp_path, monkeypatch, package):
    monkeypatch.setenv("LIGHTNING_PACKAGE", package)
    job(FIT, tmp_path / "own", KILLED, kill_at=14)
    own = job(FIT, tmp_path / "own", ckpt_path="last")
    job(FIT, tmp_path / "first", KILLED, run="run", kill_at=14)
    ours = job(FIT, tmp_path / "second", run="run")
    assert ours == own
    assert (ours["first_step"], ours["count"]) == (12, 24)
    kept = ckptd.Run("run").checkpoints()
    assert [(each.step, each.metrics["score"]) for each in kept] == [(12, 1.0), (24, 1.5)]
    assert not [*tmp_path.glob("first/**/*.ckpt"), *tmp_path.glob("second/**/*.ckpt")]
    job("lightning_jobs.load_best", tmp_path, run="run", file=f"own/files/{own['best']}")


def test_the_last_stays_beside_the_top_k_and_best_resumes(tmp_path):
    keep = {"monitor": "score", "save_top_k": 1, "save_last": True, "every_n_train_steps": 4}
    first = job(FIT, tmp_path, run="run", keep=keep, max_epochs=5)
    best = int(first["best"].split("step=")[1].split(".")[0])
    assert first["first_step"] == 0 and best < 20 and steps("run") == [best, 20]
    assert job(FIT, tmp_path, run="run", ckpt_path="best", keep=keep)["first_step"] == best
    assert job(FIT, tmp_path, run="run", ckpt_path="run@20", keep=keep)["first_step"] == 20


def test_a_fork_goes_on_as_its_source_would_and_a_renamed_run_keeps_its_top_k(store, tmp_path):
    whole = job(FIT, tmp_path, run="whole")
    job(FIT, tmp_path, KILLED, run="base", kill_at=14)
    job(FIT, tmp_path, KILLED, run="fork", ckpt_path="base@12", kill_at=18)
    requeued = job(FIT, tmp_path, run="fork", ckpt_path="base@12")
    assert (requeued["first_step"], requeued["weights"]) == (16, whole["weights"])
    source = store.json("ls", "fork")[-1]["lineage"]["forked_from"]
    assert (source["run"], source["step"]) == ("base", 12)
    refusal = job(FIT, tmp_path, run="whole", ckpt_path="base@12")
    assert isinstance(refusal, ckptd.Conflict) and "did not start from base@12" in str(refusal)

    store.ckpt("cp", "base@12", "copy")
    assert job(FIT, tmp_path, run="copy")["top"] == requeued["top"]
    assert steps("copy") == [12, *steps("fork")]
    store.ckpt("mv", "base", "renamed")
    assert job(FIT, tmp_path, run="renamed") == whole | {"first_step": 12}
    assert steps("renamed") == steps("whole")


def test_a_runs_policy_adds_to_the_top_k(tmp_path):
    job(FIT, tmp_path, run=ckptd.Run("run", keep_every=8), keep={"monitor": "score"})
    assert steps("run") == [8, 12]
    keep = {"monitor": "score", "save_top_k": -1}
    job(FIT, tmp_path, run=ckptd.Run("all", keep_last=2), keep=keep)
    assert steps("all") == [12, 20, 24]


def test_nan_stops_a_resume_and_the_way_back_survives(tmp_path):
    job(FIT, tmp_path, run="run", keep={}, nan_at=9, max_epochs=4)
    assert steps("run") == [8, 16]
    error = job(FIT, tmp_path, run="run", keep={})
    assert isinstance(error, ckptd.Damaged) and 'ckpt_path="healthy"' in str(error)
    assert job(FIT, tmp_path, run="run", keep={}, ckpt_path="healthy")["first_step"] == 8


def test_damage_a_foreign_run_and_a_lost_daemon_stop_fit(store, tmp_path):
    job(FIT, tmp_path, run="run", max_epochs=1)
    damage(store)
    assert isinstance(job(FIT, tmp_path, run="run"), ckptd.Damaged)
    with ckptd.Run("foreign") as run:
        run.save(1, {"a": 1})
    assert isinstance(job(FIT, tmp_path, run=ckptd.Run("foreign", adopt=True)), ckptd.Mismatch)
    error = job(FIT, tmp_path, run=ckptd.Run("run", socket=tmp_path / "gone"), ckpt_path="last")
    assert isinstance(error, ckptd.Error) and "gone" in str(error)


def test_an_empty_run_carries_on_from_lightnings_files(tmp_path):
    job(FIT, tmp_path, max_epochs=2)
    assert job(FIT, tmp_path, run="run", ckpt_path="last")["first_step"] == 8


def test_the_top_k_outlive_a_move_from_files(tmp_path):
    job("lightning_jobs.moving_with_the_best", tmp_path)


def test_a_rollback_and_a_restart_hold_and_leave_the_furthest_step(tmp_path):
    job("lightning_jobs.going_back", tmp_path)


def test_a_hyperparameter_that_cannot_be_built_must_be_passed(tmp_path):
    job("lightning_jobs.objects_as_hyperparameters", tmp_path)


@pytest.mark.parametrize("filename", [None, "{epoch}/model"])
def test_the_files_are_found_after_validate_and_in_subfolders(tmp_path, filename):
    job(FIT, tmp_path, max_epochs=2, keep={"dirpath": "files", "filename": filename})
    assert job("lightning_jobs.first_step_after_validating", tmp_path, filename=filename) == 8


def test_the_newest_file_with_an_optimizer_is_found_in_an_earlier_version(tmp_path):
    job("lightning_jobs.earlier_versions", tmp_path)


def test_resuming_from_weights_alone_says_what_is_missing(tmp_path):
    job("lightning_jobs.weights_only", tmp_path)


@pytest.mark.skipif(
    Version(version("lightning")) < Version("2.6"), reason="it has no save_on_exception"
)
def test_what_is_saved_on_an_exception_stays_as_with_lightnings_own_files(tmp_path):
    job("lightning_jobs.saved_on_exceptions", tmp_path)


def test_a_finder_callback_does_not_undo_the_resume(tmp_path):
    fit = "lightning_jobs.fit_with_a_finder"
    _, unbroken = job(fit, tmp_path, run="unbroken", max_epochs=3)
    job(fit, tmp_path, run="run", max_epochs=2)
    (saved,) = steps("run")  # Lightning 2.4 shortens the first epoch by the finder's steps
    assert job(fit, tmp_path, run="run", max_epochs=3) == (saved, unbroken)


def test_best_is_the_first_callbacks_whichever_saved_first(tmp_path):
    job("lightning_jobs.best_of_two_callbacks", tmp_path)


def test_two_ranks_resume_as_with_lightnings_own_files(tmp_path):
    ddp = {"devices": 2, "strategy": "ddp"}
    own = ranks(2, FIT, tmp_path / "own", trainer=ddp)
    ranks(2, FIT, tmp_path / "first", run="run", trainer=ddp, max_epochs=3)
    ours = ranks(2, FIT, tmp_path / "second", run="run", trainer=ddp)
    assert [each["first_step"] for each in ours] == [6, 6]
    assert ours[0] | {"first_step": 0} == own[0]
    errors = ranks(2, FIT, tmp_path, run="run", ckpt_path="run@99", trainer=ddp)
    assert [type(error) for error in errors] == [ckptd.NotFound] * 2


def test_ranks_that_lightning_starts_itself_save(tmp_path):
    job("lightning_jobs.forked_ranks", tmp_path, environment=loopback())


def test_one_trainer_tunes_fits_twice_and_validates(tmp_path):
    job("lightning_jobs.one_trainer_many_calls", tmp_path)


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    job("lightning_jobs.refusals", tmp_path)


def test_the_manuals_example_runs_and_then_resumes(tmp_path):
    job("jobs.example", tmp_path, page="lightning.md")
    saved = ckptd.Run("tiny").checkpoints()
    job("jobs.example", tmp_path, page="lightning.md")
    assert saved[-1].step == 32 and ckptd.Run("tiny").checkpoints() == saved


def test_the_mirror_holds_the_top_k_across_nodes(tmp_path):
    job("lightning_jobs.mirrored", tmp_path)


def test_healthy_gets_past_rot_on_the_mirror(store, tmp_path):
    run = ckptd.Run("run", mirror=tmp_path / "mirror")
    job(FIT, tmp_path, run=run, max_epochs=2)
    store.ckpt("rm", "--run", "run", "--force")
    rot(tmp_path / "mirror", -1)
    assert job(FIT, tmp_path, run=run, ckpt_path="healthy", max_epochs=2)["first_step"] == 4
