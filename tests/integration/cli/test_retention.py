"""policy and prune."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from command_line import begin_save, connection, floats, put, row, save_described, steps
from harness import folder_bytes
from terminal import on_terminal

MIB = 1 << 20


def test_policy_is_shown_replaced_and_unset(store):
    put(store, "gpt", 1)
    put(store, "gpt", 2)
    assert store.ckpt("policy", "gpt").stdout == "gpt keeps everything (no policy is set).\n"
    rules = "--keep-last 1 --keep-best acc:max:2 --keep-within 36h --max-size 2TB --thin opt:1"
    store.ckpt("policy", "gpt", *rules.split())
    store.stop()
    assert store.ckpt("policy", "gpt").stdout == f"gpt: {rules}\n"
    assert store.json("policy", "gpt", "--keep-last=1")["policy"] == {"keep_last": 1}
    assert steps(store, "gpt") == [1, 2]
    assert store.json("policy", "gpt", "--unset")["source"] == "none"
    put(store, "gpt", 3)
    assert steps(store, "gpt") == [1, 2, 3]


def test_a_policy_may_come_before_the_first_save(store):
    assert "no checkpoints yet" in store.ckpt("policy", "gpt", "--keep-last", 1).stderr
    put(store, "gpt", 1)
    put(store, "gpt", 2)
    assert steps(store, "gpt") == [2]


def test_a_run_can_opt_out_of_the_operators_default_and_back_in(store, tmp_path):
    (tmp_path / "config").write_text("default_policy = --keep-last 1\n")
    store.start("--config", tmp_path / "config")
    put(store, "gpt", 1)
    assert "operator's default" in store.ckpt("policy", "gpt").stdout
    assert store.json("policy", "gpt", "--keep-all") == {"policy": {}, "source": "run"}
    put(store, "gpt", 2)
    assert steps(store, "gpt") == [1, 2]
    assert store.json("policy", "gpt", "--unset")["source"] == "default"
    store.ckpt("prune")
    assert steps(store, "gpt") == [2]


def test_rotation_follows_the_order_of_saves_whatever_steps_and_clocks_say(store):
    for index, step in enumerate([600, 800, 1000, 1200, 100]):
        clock = time.time() - 3600 * index
        save_described(store, "gpt", step=step, time=clock, policy={"keep_last": 3})
    assert steps(store, "gpt") == [1000, 1200, 100]


def test_a_step_saved_three_times_counts_once(store, tmp_path):
    put(store, "gpt", 1)
    store.ckpt("policy", "gpt", "--keep-last", 3)
    put(store, "gpt", 2)
    for attempt in b"abc":
        put(store, "gpt", 3, files={"file": bytes([attempt])})
    assert steps(store, "gpt") == [1, 2, 3]
    store.ckpt("get", "gpt@3", tmp_path / "out")
    assert (tmp_path / "out/file").read_bytes() == b"c"


def test_best_and_newest_survive_keep_last_1_and_a_failed_save(store, tmp_path, seed):
    store.start("--max-size", "64MiB")
    put(store, "gpt", 1, "--metric", "val_loss=3")
    store.ckpt("policy", "gpt", "--keep-last", 1, "--keep-best", "val_loss")
    for step, loss in [(2, 1), (3, 2), (4, 2.5)]:
        put(store, "gpt", step, "--metric", f"val_loss={loss}")
    assert steps(store, "gpt") == [2, 4]

    with open(tmp_path / "large", "wb") as file:
        file.truncate(128 * MIB)
    store.ckpt("put", "gpt", tmp_path / "large", "--metric", "val_loss=0", status=2)
    with connection(store) as call:
        begin_save(store, call, "gpt", step=6, metrics={"val_loss": 0})
    store.ckpt("prune")
    assert steps(store, "gpt") == [2, 4]
    store.ckpt("get", "gpt@best", tmp_path / "out")
    assert (tmp_path / "out/weights.bin").read_text() == "weights of step 2"


@pytest.mark.parametrize("best", [[], ["--keep-best", "loss"]])
def test_nan_saves_never_displace_the_last_healthy_checkpoint(store, tmp_path, best):
    put(store, "gpt", 1, "--metric", "loss=2", files=floats(1, -math.inf))
    store.ckpt("policy", "gpt", "--keep-last", 2, *best)
    for step in range(2, 7):
        put(store, "gpt", step, "--metric", f"loss={step % 2 or 'nan'}", files=floats(math.nan))
    listed = [(item["step"], item["healthy"]) for item in store.json("ls", "gpt")]
    assert listed == [(1, True), (5, False), (6, False)]
    for which in ["healthy", "best"]:
        assert store.json("get", f"gpt@{which}", tmp_path / which)["checkpoint"]["step"] == 1


def test_keep_rules_add_up_and_a_dry_run_gives_each_reason(store):
    for step in range(1, 9):
        put(store, "gpt", step, "--metric", f"acc={-abs(step - 3)}")
    store.ckpt("tag", "gpt@1", "first")
    rules = ["gpt", "--keep-last", 2, "--keep-every", 5, "--keep-best", "acc:max"]
    with connection(store) as call:
        call("open", run="gpt", which="4")
        text = store.ckpt("prune", *rules, "--dry-run").stdout
        assert steps(store, "gpt") == list(range(1, 9))
        store.ckpt("prune", *rules)
    reasons = [line.split("  ")[-1].strip() for line in text.splitlines()[1:-1]]
    gone = "no rule keeps it"
    kept = ["best", "in use", "keep-every"]
    assert reasons == ["tagged", gone, *kept, gone, "keep-last", "newest, keep-last"]
    assert "Would delete 2 checkpoints" in text
    assert steps(store, "gpt") == [1, 3, 4, 5, 7, 8]
    assert store.json("policy", "gpt")["source"] == "none"


def test_keep_within_and_keep_daily_go_by_the_time_of_the_save(store):
    noon = time.mktime(time.localtime()[:3] + (12, 0, 0, 0, 0, -1))
    for step, hours in enumerate([-241, -240, -121, -120]):
        save_described(store, "gpt", step=step, time=noon + 3600 * hours)
    put(store, "gpt", 4)
    store.ckpt("prune", "gpt", "--keep-daily", 3, "--keep-within", "7d")
    assert steps(store, "gpt") == [1, 2, 3, 4]
    store.ckpt("prune", "gpt", "--keep-daily", 2)
    assert steps(store, "gpt") == [3, 4]


@pytest.fixture
def series(store, seed):
    """Four checkpoints of 3 MiB: 1 that all share, 1 of weights and 1 of optimizer state."""
    noise = random.Random(seed).randbytes
    base = noise(MIB)
    saved = [{"base": base, "weights": noise(MIB), "optimizer.pt": noise(MIB)} for _ in range(4)]
    for step, files in enumerate(saved):
        put(store, "gpt", step, files=files)
    return saved


@pytest.mark.parametrize(
    ("rules", "freed_mib"),
    [("--keep-last 2", 4), ("--thin optimizer*:1", 3), ("--keep-last 3 --thin optimizer*:1", 4)],
)
def test_a_dry_run_gives_the_bytes_that_really_come_back(store, series, rules, freed_mib):
    before = folder_bytes(store.path / "packs")
    plan = store.json("prune", "gpt", *rules.split(), "--dry-run")
    assert folder_bytes(store.path / "packs") == before
    done = store.json("prune", "gpt", *rules.split())
    itemised = sum(item["freed_bytes"] for item in plan["runs"][0]["checkpoints"])
    really = before - folder_bytes(store.path / "packs")
    for freed in [plan["freed_bytes"], itemised, done["freed_bytes"], really]:
        assert freed == pytest.approx(freed_mib * MIB, rel=0.02)


def test_thinning_drops_files_from_older_checkpoints_and_marks_them(store, series, tmp_path):
    store.ckpt("tag", "gpt@0", "first")
    assert row(
        store.ckpt("prune", "gpt", "--thin", "optimizer*:2", "--verbose").stdout, "thin", "1"
    )
    store.stop()
    assert [item["thinned"] for item in store.json("ls", "gpt")] == [False, True, False, False]
    assert row(store.ckpt("ls", "gpt").stdout, "thinned")

    del series[1]["optimizer.pt"]
    for step, files in enumerate(series):
        out = tmp_path / str(step)
        assert ("thinned" in store.ckpt("get", f"gpt@{step}", out).stderr) == (step == 1)
        assert {file.name: file.read_bytes() for file in out.iterdir()} == files
    assert "thinned 0" in store.ckpt("prune", "gpt", "--thin", "optimizer*:2", "--verbose").stdout


def test_max_size_drops_the_oldest_and_says_when_it_cannot_be_met(store, series):
    assert store.ckpt("prune", "gpt", "--max-size", "6MiB").stderr == ""
    assert steps(store, "gpt") == [2, 3]
    assert folder_bytes(store.path / "packs") <= 6 * MIB

    done = store.ckpt("prune", "gpt", "--max-size", "1MiB", status=2)
    assert done.stdout == "" and "cannot be met" in done.stderr and "gpt" in done.stderr
    assert steps(store, "gpt") == [3]


def test_prune_speaks_only_to_a_terminal_or_when_asked(store):
    for step in range(4):
        put(store, "gpt", step)
    done = store.ckpt("prune", "--keep-last", 3)
    assert (done.stdout, done.stderr) == ("", "")
    assert "Deleted 1 checkpoint," in store.ckpt("prune", "--keep-last", 2, "--verbose").stdout
    assert "Deleted 1 checkpoint," in on_terminal(store, "prune", "--keep-last", 1)
    assert store.ckpt("prune", "--socket", store.path / "absent", status=2).stderr


def test_overlapping_prunes_delete_each_checkpoint_once(store, series):
    store.ckpt("policy", "gpt", "--keep-last", 1)
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: store.json("prune"), range(6)))
    runs = [run for reply in replies for run in reply["runs"]]
    assert sorted(item["step"] for run in runs for item in run["checkpoints"]) == [0, 1, 2]
    assert steps(store, "gpt") == [3]
    store.ckpt("verify")


def test_a_misspelt_metric_does_not_cost_the_best_checkpoint(store, tmp_path):
    (tmp_path / "file").write_text("weights")
    for loss in [1, 2, 3]:
        store.ckpt("put", "gpt", tmp_path / "file", "--metric", f"val_loss={loss}")
    rules = ["--keep-last", 1, "--keep-best", "val-loss"]
    assert 'did you mean "val_loss"' in store.ckpt("prune", "gpt", *rules, status=2).stderr
    assert 'did you mean "val_loss"' in store.ckpt("prune", *rules, status=2).stderr
    assert 'did you mean "val_loss"' in store.ckpt("policy", "gpt", *rules).stderr
    assert steps(store, "gpt") == [0, 1, 2]
    assert not store.ckpt("policy", "gpt", "--keep-best", "val_loss").stderr
