"""ckptd.orbax, beside Orbax's own manager."""

import ckptd
import pytest
from jobs import KILLED, job, steps
from processes import preload

preload("orbax.checkpoint", "flax.training.train_state")

pytestmark = pytest.mark.usefixtures("store")


def test_a_killed_job_ends_as_with_orbaxs_own_manager(tmp_path):
    results = []
    for manager in "theirs", "ours":
        job("orbax_jobs.train", tmp_path / manager, KILLED, manager=manager, kill_at=6)
        results.append(job("orbax_jobs.train", tmp_path / manager, manager=manager))
    assert results[0] == results[1] and results[1][0] == 6
    assert steps("run") == [8, 10]


def test_both_managers_save_and_keep_the_same_steps(tmp_path, seed):
    job("orbax_jobs.same_retention", tmp_path, seed=seed)


def test_both_managers_restore_the_same_values(tmp_path):
    job("orbax_jobs.same_values", tmp_path, devices=2)


def test_a_runs_policy_and_a_users_tag_add_to_orbaxs_choice(tmp_path):
    job("orbax_jobs.beside_the_runs_policy", tmp_path)


def test_no_way_in_starts_from_step_0(tmp_path):
    job("orbax_jobs.never_from_step_0", tmp_path)


def test_a_rollback_and_a_restart_hold_and_leave_the_furthest_step(tmp_path):
    job("orbax_jobs.going_back", tmp_path)


def test_a_relative_name_is_refused_to_a_trainer_in_another_folder(tmp_path):
    job("orbax_jobs.two_folders", tmp_path)


def test_the_mirror_holds_what_orbax_keeps_across_nodes_and_outages(tmp_path):
    job("orbax_jobs.mirrored", tmp_path)


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    job("orbax_jobs.refusals", tmp_path)


def test_the_manuals_example_runs_and_then_resumes(tmp_path):
    for _ in range(2):
        job("jobs.example", tmp_path, page="orbax.md")
        assert [each.id for each in ckptd.Run("tiny").checkpoints()] == [3, 4]
    assert ckptd.Run("tiny").load(arrays="numpy")["default"]["weights"].tolist() == [7.0] * 4
