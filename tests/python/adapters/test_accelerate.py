"""ckptd.accelerate, beside Accelerate's own checkpointing. test_sharded.py has several ranks."""

import pytest
from jobs import KILLED, job, steps
from processes import preload

preload("accelerate")

pytestmark = pytest.mark.usefixtures("store")


def test_a_killed_job_goes_on_bit_for_bit_with_ckptd_or_without(tmp_path):
    job("accelerate_jobs.until_killed", tmp_path, KILLED)
    job("accelerate_jobs.resuming", tmp_path)


def test_total_limit_and_the_folders_names_decide_what_stays(tmp_path):
    job("accelerate_jobs.retention", tmp_path)


def test_hooks_get_a_folder_and_a_diverged_state_is_not_loaded_unasked(tmp_path):
    job("accelerate_jobs.hooks", tmp_path)


def test_the_manuals_example_runs_and_then_resumes(tmp_path):
    for folder in "first", "second":
        job("jobs.example", tmp_path / folder, page="accelerate.md")
        assert steps("tiny") == [10, 20]
