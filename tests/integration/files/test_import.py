"""ckpt put of several paths."""

import json
import math
import shutil

from command_line import put, steps
from harness import SAMPLES


def trainer_folder(out, step, padding=0):
    folder = out / f"checkpoint-{step}"
    folder.mkdir(parents=True)
    (folder / "weights.bin").write_text(f"weights {step:6}")
    log = [{"step": 0, "loss": 9.0, "grad_norm": math.nan, "note": "x" * padding}]
    log += [{"step": step, "loss": 1 / step}, {"step": step, "eval_loss": abs(step - 500) / 100}]
    state = {"global_step": step, "log_history": log}
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2))
    return folder


def test_folders_go_in_by_step_with_their_metrics_and_only_once(store, tmp_path):
    paths = [trainer_folder(tmp_path, 1000, 5 << 20), trainer_folder(tmp_path, 500)]
    assert [each["step"] for each in store.json("put", "gpt", *paths)] == [500, 1000]

    # Files that were copied here since are no rollback, and a step may be known only inside.
    paths.append(trainer_folder(tmp_path, 20).rename(tmp_path / "first"))
    said = store.ckpt("put", "gpt", *paths, "--meta", "from=disk").stdout.splitlines()
    assert said[0].startswith("[1/3] Stored gpt@20 as history")
    assert said[1:] == [
        f"[2/3] Skipped {paths[1]}, which is there as gpt@500.",
        f"[3/3] Skipped {paths[0]}, which is there as gpt@1000.",
    ]
    listed = store.json("ls", "gpt")
    assert [(each["step"], each["abandoned"], each["metrics"]) for each in listed] == [
        (step, False, {"loss": 1 / step, "eval_loss": abs(step - 500) / 100})
        for step in (20, 500, 1000)
    ]
    assert store.json("get", "gpt@best", tmp_path / "best")["checkpoint"]["step"] == 500


def test_other_bytes_under_a_stored_step_are_neither_skipped_nor_stored(store, tmp_path):
    paths = [trainer_folder(tmp_path, step) for step in (1, 2)]
    store.ckpt("put", "gpt", paths[0])
    (paths[0] / "weights.bin").write_text("WEIGHTS      1")
    said = store.ckpt("put", "gpt", *paths, status=2).stderr
    assert f"{paths[0]} is left out" in said and "1 of the 2 paths is not stored" in said
    assert [each["id"] for each in store.json("ls", "gpt")] == [1, 2]


def test_single_files_and_orbax_folders(store, tmp_path):
    named = tmp_path / "epoch=0-step=3-val_loss=0.25-val_acc=0.50.ckpt"
    for path in named, tmp_path / "last.ckpt":
        shutil.copy(SAMPLES / "torch/epoch=0-step=3.ckpt", path)
    shutil.copytree(SAMPLES / "jax/orbax_manager/3", tmp_path / "7")
    (tmp_path / "7/metrics").mkdir(exist_ok=True)
    (tmp_path / "7/metrics/metrics").write_text('{"accuracy": 0.75}')
    done = store.json("put", "gpt", tmp_path / "7", named, tmp_path / "last.ckpt")
    assert [(each["step"], each.get("skipped"), each["metrics"]) for each in done] == [
        (3, None, {"val_loss": 0.25, "val_acc": 0.5}),
        (3, True, {"val_loss": 0.25, "val_acc": 0.5}),
        (7, None, {"accuracy": 0.75}),
    ]


def test_a_mistake_stores_nothing(store, tmp_path):
    put(store, "gpt", 9)
    paths = [trainer_folder(tmp_path, step) for step in (1, 2, 3)]
    (tmp_path / "config.json").write_text("{}")
    for words, message in [
        (["gpt", *paths, tmp_path / "config.json"], "config.json tell its step"),
        (["gpt", tmp_path / "absent-5", *paths], "absent-5"),
        (["gpt", *paths, "--step", 5], "put their folder"),
        (paths, "name the run first"),
    ]:
        assert message in store.ckpt("put", *words, status=2).stderr
    assert steps(store, "gpt") == [9] and len(store.json("ls")) == 1
