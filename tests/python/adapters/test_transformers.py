"""ckptd.transformers, beside the Trainer's own checkpointing."""

from importlib.metadata import version
from importlib.util import find_spec

import ckptd
import pytest
from jobs import KILLED, damage, job, ranks, steps
from processes import preload

preload("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft")

TRAIN = "transformers_jobs.train"
pytestmark = pytest.mark.usefixtures("store")
needs_jit = pytest.mark.skipif(
    version("transformers").startswith("4."), reason="transformers 4 has no enable_jit_checkpoint"
)


def folders(path):
    return sorted(int(each.name.split("-")[1]) for each in path.glob("out/checkpoint-*"))


@pytest.mark.parametrize("lora", [False, True])
def test_a_killed_job_resumes_in_an_empty_folder_as_the_trainer_would(tmp_path, lora):
    job(TRAIN, tmp_path / "own", KILLED, kill_at=7, lora=lora)
    own = job(TRAIN, tmp_path / "own", resume=True, lora=lora)
    job(TRAIN, tmp_path / "first", KILLED, run="run", resume=True, kill_at=7, lora=lora)
    ours = job(TRAIN, tmp_path / "second", run="run", lora=lora)
    assert ours == own and ours["steps"] == (6, 10)
    assert (folders(tmp_path / "first"), folders(tmp_path / "second")) == ([], [10])
    assert steps("run") == [2, 4, 6, 8, 10]
    assert all(each.metrics["loss"] > 0 for each in ckptd.Run("run").checkpoints())


def test_the_best_model_outlives_the_limit_the_policy_and_its_folder(tmp_path):
    own = job(TRAIN, tmp_path / "own", best=True, save_total_limit=3)
    job(TRAIN, tmp_path / "first", KILLED, run="run", kill_at=9, best=True, save_total_limit=3)
    ours = job(TRAIN, tmp_path / "second", run="run", best=True, save_total_limit=3)
    assert ours == own | {"steps": (8, 10)}
    assert steps("run") == folders(tmp_path / "own") == [4, 8, 10]
    assert folders(tmp_path / "second") == [4, 10]
    assert ckptd.Run("run").checkpoints()[0].metrics["eval_score"] == 1.0
    job(TRAIN, tmp_path / "third", run=ckptd.Run("policy", keep_last=1), best=True)
    assert steps("policy") == [4, 10]
    assert job(TRAIN, tmp_path, run="policy", resume="best", best=True)["steps"] == (4, 10)


def test_a_fork_goes_on_as_its_source_did_and_finds_a_best_of_its_own(store, tmp_path):
    base = job(TRAIN, tmp_path / "base", run="base", best=True)
    job(TRAIN, tmp_path / "fork", KILLED, run="fork", resume="base@6", kill_at=9, best=True)
    fork = job(TRAIN, tmp_path / "fork", run="fork", resume="base@6", best=True)
    assert fork["steps"] == (8, 10) and steps("fork") == [8, 10]
    assert store.json("ls", "fork")[-1]["lineage"]["forked_from"]["step"] == 6
    for name in "base", "fork":
        ckptd.Run(name).get(tmp_path / f"{name}-10", 10, only="model.safetensors")
    assert len({path.read_bytes() for path in tmp_path.glob("*-10/model.safetensors")}) == 1
    store.ckpt("cp", "base@6", "copy")
    assert job(TRAIN, tmp_path / "copy", run="copy", best=True) == fork | {"steps": (6, 10)} != base


def test_get_gives_the_trainers_own_folder_though_none_was_written(tmp_path):
    job("transformers_jobs.no_lock_in", tmp_path)


def test_whoever_needs_a_folder_finds_it(tmp_path):
    job("transformers_jobs.readers", tmp_path)


@pytest.mark.skipif(not find_spec("trl"), reason="TRL needs a newer transformers than the oldest")
def test_a_killed_trl_job_goes_on_bit_for_bit(tmp_path):
    job("transformers_jobs.with_trl", tmp_path, KILLED, run="run", kill_at=5)
    job("transformers_jobs.resuming_with_trl", tmp_path)


def test_what_a_killed_job_leaves_is_neither_uploaded_nor_kept(tmp_path):
    job("transformers_jobs.killed_while_writing_a_folder", tmp_path, KILLED)
    (left,) = (tmp_path / "out").iterdir()
    assert left.name.startswith("_")  # as the Trainer's pushes to the Hub ignore
    assert job(TRAIN, tmp_path, run="run", max_steps=2)["steps"] == (2, 2)
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["checkpoint-2"]


@needs_jit
def test_sigterm_saves_between_steps(tmp_path):
    unbroken = job(TRAIN, tmp_path / "own")
    jit = {"run": "run", "enable_jit_checkpoint": True, "save_steps": 100}
    assert job(TRAIN, tmp_path / "first", term_at=2, **jit)["steps"] == (0, 3)
    assert job(TRAIN, tmp_path / "second", **jit) == unbroken | {"steps": (3, 10)}


@needs_jit
def test_two_ranks_stop_together_and_resume_as_the_trainer_would(tmp_path):
    ranks(2, TRAIN, tmp_path / "own")
    own = ranks(2, TRAIN, tmp_path / "own", resume="out/checkpoint-4")
    first = ranks(2, TRAIN, tmp_path / "first", run="run", term_at=3, enable_jit_checkpoint=True)
    assert [each["steps"] for each in first] == [(0, 4)] * 2
    assert ranks(2, TRAIN, tmp_path / "second", run="run") == own
    ckptd.Run("run").get(tmp_path / "got")
    assert len(list(tmp_path.glob("got/rng_state_*.pth"))) == 2


def test_no_way_in_starts_from_step_0(store, tmp_path):
    job(TRAIN, tmp_path, run="run", nan_at=4, max_steps=8, save_total_limit=1)
    assert steps("run") == [4, 8]
    error = job(TRAIN, tmp_path, run="run")
    assert isinstance(error, ckptd.Damaged) and '"healthy"' in str(error)
    assert isinstance(job(TRAIN, tmp_path, run="run", resume=False), ckptd.Invalid)
    assert isinstance(job(TRAIN, tmp_path, run="run", resume="out/checkpoint-5"), ckptd.NotFound)
    assert "gone" in str(job(TRAIN, tmp_path, run=ckptd.Run("run", socket=tmp_path / "gone")))
    assert job(TRAIN, tmp_path, run="run", resume="healthy")["steps"] == (4, 10)
    assert job(TRAIN, tmp_path, run="run", resume="out/checkpoint-6")["steps"] == (6, 10)
    job(TRAIN, tmp_path / "other", run="other", max_steps=2, learning_rate=0.02)
    damage(store, 3)  # the newest may be from compaction
    assert isinstance(job(TRAIN, tmp_path / "other", run="other"), ckptd.Damaged)


def test_folders_that_no_run_has_are_resumed_from_and_left_alone(tmp_path):
    job(TRAIN, tmp_path, KILLED, kill_at=7)
    (tmp_path / "out/checkpoint-6/checkpoint-is-incomplete.txt").touch()
    assert job(TRAIN, tmp_path, run="run", resume=True)["steps"] == (4, 10)
    assert steps("run") == [4, 6, 8, 10] and folders(tmp_path) == [2, 4, 6, 10]
    assert ckptd.Run("run").checkpoints()[0].kind == "files"  # as earlier releases stored each one
    assert job(TRAIN, tmp_path / "elsewhere", run="run", resume="run@4")["steps"] == (4, 10)


def test_a_new_run_neither_takes_nor_deletes_another_experiments_folders(tmp_path):
    job("transformers_jobs.beside_another_experiment", tmp_path)


def test_what_a_callback_or_the_user_adds_to_a_folder_is_not_lost(tmp_path):
    job("transformers_jobs.added_files", tmp_path)


def test_a_rollback_and_a_restart_hold_and_leave_the_furthest_step(tmp_path):
    job("transformers_jobs.going_back", tmp_path)


def test_a_store_that_is_empty_or_behind_carries_on_from_the_folder(store, tmp_path):
    job(TRAIN, tmp_path, run="run", max_steps=4)
    store.ckpt("rm", "--run", "run", "--force")
    assert job(TRAIN, tmp_path, run="run", max_steps=6)["steps"] == (4, 6)
    ckptd.Run("run").remove(6, force=True)
    assert job(TRAIN, tmp_path, run="run", max_steps=8)["steps"] == (6, 8)
    assert job(TRAIN, tmp_path, run="another", max_steps=2)["steps"] == (0, 2)


def test_a_fresh_optimizer_must_be_asked_for(tmp_path):
    job("transformers_jobs.without_an_optimizer", tmp_path)


def test_only_a_folder_of_output_dir_stands_for_a_step_and_the_best_moves_too(tmp_path):
    job("transformers_jobs.folders", tmp_path)


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    job("transformers_jobs.refusals", tmp_path)


def test_the_manuals_example_runs_and_then_resumes(tmp_path):
    job("jobs.example", tmp_path / "first", page="transformers.md")
    saved = ckptd.Run("tiny").checkpoints()
    job("jobs.example", tmp_path / "second", page="transformers.md")
    assert steps("tiny") == [4, 6] and ckptd.Run("tiny").checkpoints() == saved


def test_the_mirror_holds_the_limit_and_the_best_across_nodes(tmp_path):
    job("transformers_jobs.mirrored", tmp_path)


def test_healthy_gets_past_rot_on_the_mirror_but_not_past_a_best_that_is_needed(store, tmp_path):
    run = ckptd.Run("run", mirror=tmp_path / "mirror")
    job("transformers_jobs.past_rot", tmp_path, run=run)
