"""ckpt annotate: a score that comes late counts as one that came with the save."""

import shutil

import pytest
from command_line import put, save_described, steps

RULES = "--keep-last", 1, "--keep-best", "mmlu:max"


@pytest.fixture
def run(store):
    for step in 1, 2, 3, 4:
        put(store, "gpt", step, "--metric", f"loss={-step}")
    return store


def scores(store, *options):
    listed = store.json("ls", "gpt", *options)
    return {each["step"]: each["metrics"].get("mmlu") for each in listed}


def best(store, *options):
    return store.json("get", "gpt@best", store.path.parent / "out", "--force", *options)[
        "checkpoint"
    ]["step"]


def test_best_follows_at_once_and_retention_at_the_next_prune(run):
    run.ckpt("policy", "gpt", *RULES)
    for step, score in (1, 0.9), (2, 0.4), (3, 0.3), (1, 0.1):
        done = run.json("annotate", f"gpt@{step}", "--metric", f"mmlu={score}", "--meta", "by=a=b")
    assert (done["metrics"], done["meta"]) == ({"loss": -1, "mmlu": 0.1}, {"by": "a=b"})
    run.stop()
    (run.path / "index.db").unlink()
    assert scores(run) == {1: 0.1, 2: 0.4, 3: 0.3, 4: None} and best(run) == 2
    run.ckpt("prune", "gpt")
    assert steps(run, "gpt") == [2, 4]


def test_mistakes_are_named(run):
    for words, status, message in [
        (["gpt"], 2, "needs --metric or --meta"),
        (["gpt", "--metric", "mmlu=high"], 2, "no number"),
        (["gpt", "--metric", "=1"], 2, "cannot be empty"),
        (["gpt@9", "--metric", "mmlu=1"], 3, "no step 9"),
    ]:
        assert message in run.ckpt("annotate", *words, status=status).stderr
    assert set(scores(run).values()) == {None}


def test_the_mirror_and_other_nodes_come_to_agree(run, other, remote):
    there, env = ("--remote", remote.address), other.env | {"CKPT_MIRROR": remote.address}
    run.ckpt("mirror", "gpt", "--to", remote.address)
    run.ckpt("annotate", "gpt@1", "--metric", "mmlu=0.5")
    assert scores(run, *there)[1] == 0.5

    # An evaluator's node has none of the checkpoints. A push of the old score must not undo its.
    other.ckpt("annotate", "gpt@1", "--metric", "mmlu=0.1", env=env)
    other.ckpt("annotate", "gpt@2", "--metric", "mmlu=0.4", env=env)
    run.ckpt("push", "gpt@1", remote.address)
    assert scores(run, *there) == {1: 0.1, 2: 0.4, 3: None, 4: None}
    assert other.json("pull", "gpt@2", remote.address)["metrics"]["mmlu"] == 0.4

    run.ckpt("policy", "gpt", *RULES)
    run.ckpt("mirror", "gpt")
    run.ckpt("prune", "gpt")
    assert scores(run) == scores(run, *there) == {2: 0.4, 4: None}
    assert best(run) == best(run, *there) == 2

    run.ckpt("annotate", "gpt@2", "--metric", "mmlu=0.45")
    other.ckpt("pull", "gpt@2", remote.address)
    assert scores(other) == {2: 0.45}


def test_a_score_survives_an_outage_and_a_rewrite_of_the_commit_at_the_same_moment(run, tmp_path):
    mirror = tmp_path / "mirror"
    run.ckpt("mirror", "gpt", "--to", mirror)
    commits = {path: path.read_bytes() for path in mirror.glob("*/commits/*")}
    assert len(commits) == 4
    shutil.move(mirror, tmp_path / "away")
    assert "sends the change" in run.ckpt("annotate", "gpt@3", "--metric", "mmlu=0.3").stderr
    shutil.move(tmp_path / "away", mirror)
    run.ckpt("mirror")
    for path, stale in commits.items():
        path.write_bytes(stale)
    assert scores(run, "--remote", mirror)[3] == 0.3


@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)])
@pytest.mark.parametrize("times", [(5, 9), (9, 5)])
def test_of_parts_that_are_pulled_apart_the_later_score_stands(store, ranks, times):
    for rank, time in zip(ranks, times, strict=True):
        facts = {"metrics": {"mmlu": time}, "annotated": {"metrics": {"mmlu": time}}}
        uuid = "00000000-0000-0000-0000-000000000001"
        save_described(store, "gpt", uuid=uuid, step=1, id=1, rank=rank, ranks=2, **facts)
    assert scores(store) == {1: 9}
