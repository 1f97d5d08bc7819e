"""ckpt show and du, and what every inspecting command does with bad input."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from command_line import row
from inspection import TORCH, findings, noise, tensors, write_pickle


def llama(layers):
    shapes = {f"self_attn.{name}_proj.weight": (4, 4) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj.weight": (8, 4) for name in ("gate", "up", "down")}
    shapes |= {"input_layernorm.weight": (4,), "post_attention_layernorm.weight": (4,)}
    weights = {
        f"model.layers.{layer}.{name}": np.zeros(shape, np.float16)
        for layer in range(layers)
        for name, shape in shapes.items()
    }
    return weights | {"lm_head.weight": np.zeros((9, 4), np.float16)}


def test_eighty_layers_and_their_optimizer_fit_on_a_screen(store, tmp_path):
    model = llama(80)
    state = {i: {"step": 3, "exp_avg": w.copy()} for i, w in enumerate(model.values())}
    path = write_pickle(tmp_path / "big.pkl", {"model": model, "optimizer": {"state": state}})
    text = store.ckpt("show", path).stdout
    assert len(text.splitlines()) < 40
    assert row(text, "{0..79}", "x80")
    assert store.ckpt("show", path, "--all").stdout.count("q_proj.weight") == 80


def test_folding_hides_no_layer_that_differs(store, tmp_path):
    model = llama(12) | {"model.layers.7.mlp.up_proj.weight": np.zeros((8, 5), np.float16)}
    steps = {i: {"step": i // 3, "lr": 0.5, "m": np.ones(2)} for i in range(4)}
    text = store.ckpt("show", write_pickle(tmp_path / "a.pkl", model | {"state": steps})).stdout
    assert row(text, "{0..6,8..11}", "x11") and "[8, 5]" in text
    assert "(varies)" in row(text, "step") and "(varies)" not in row(text, "lr")


def test_show_gives_kinds_scalars_ties_and_versions(store):
    text = store.ckpt("show", TORCH / "epoch=0-step=3.ckpt").stdout
    assert row(text, "global_step", "int", "3") and row(text, "state_dict", "OrderedDict")
    assert "tied to state_dict.net.0.weight" in text and "lightning_version 2." in text
    shown = store.json("show", TORCH / "train_state.pt")
    assert {"key": "step", "file": None, "kind": "int", "value": 3} in shown["values"]
    assert "tied_to" not in tensors(store, TORCH / "views.pt")["transposed"]


def test_reading_a_path_starts_no_daemon(store):
    for command in ("show", "du", "doctor"):
        store.ckpt(command, TORCH / "checkpoint-4")
    assert not store.path.exists()


def test_du_blames_the_bound_method(store):
    path = TORCH / "scheduler_bound_method.pt"
    report = store.json("du", path)
    largest = report["subtrees"][0]
    assert largest["key"] == "anneal_func" and largest["callable"]
    assert largest["implied_bytes"] == report["implied_bytes"] > 0
    assert report["disk_bytes"] == path.stat().st_size
    assert row(store.ckpt("du", path).stdout, "anneal_func", "(callable)")


def test_du_charges_a_storage_once_and_whole(store):
    report = store.json("du", TORCH / "views.pt")
    sizes = {s["key"]: (s["implied_bytes"], s["disk_bytes"]) for s in report["subtrees"]}
    assert sizes["base"] == (2112, 2112) and sizes["transposed"] == (2112, 0)
    assert sizes["slice_of_unsaved"] == (192, 2112)
    dtypes = store.json("du", TORCH / "dtypes.pt")["dtypes"]
    assert {d["dtype"]: d["disk_bytes"] for d in dtypes}["bfloat16"] == 33 * 16 * 2


def test_du_of_a_run_says_what_is_shared(store, tmp_path):
    base = noise(0, 100_000)
    for step in (1, 2):
        tree = {"base": base, "adapter": noise(step, 10_000)}
        store.ckpt("put", "lora", write_pickle(tmp_path / f"step_{step}.pkl", tree))
    report = store.json("du", "lora")
    assert report["shared_bytes"] == report["subtrees"][0]["disk_bytes"] > 300_000
    assert all(30_000 < c["freed_bytes"] < 50_000 for c in report["run"]["checkpoints"])
    assert "is shared" in store.ckpt("du", "lora").stdout
    assert row(store.ckpt("du").stdout, "lora", "100%")


def commands(src, tmp_path):
    yield from (["show", src], ["du", src], ["cat", src, "step"], ["edit", src, "--into", "out"])
    yield from (["diff", TORCH / "nan.pt", src], ["export", src, tmp_path / "out.safetensors"])


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"


@pytest.mark.parametrize(
    ("contents", "kind", "words"),
    [
        ((TORCH / "train_state.pt").read_bytes()[:9000], "truncated", "zip"),
        ((TORCH / "checkpoint-3/model.safetensors").read_bytes()[:-4], "truncated", "safetensors"),
        (LFS, "lfs-pointer", "git lfs pull"),
        (b"<!DOCTYPE html><html><title>403</title></html>", "html", "HTML"),
        (b"", "truncated", "empty"),
    ],
    ids=["zip", "safetensors", "lfs", "html", "empty"],
)
def test_unreadable_file_is_a_finding_and_otherwise_a_failure(
    store, tmp_path, contents, kind, words
):
    path = tmp_path / "model.pt"
    path.write_bytes(contents)
    store.ckpt("put", "run", path)
    for src in (path, "run"):
        assert kind in [found for found, _ in findings(store, src)]
        for command in commands(src, tmp_path):
            message = store.ckpt(*command, status=2).stderr
            assert "model.pt" in message and words in message
    assert not (tmp_path / "out.safetensors").exists()


def test_file_of_no_known_format_is_called_so(store, tmp_path):
    (tmp_path / "notes.txt").write_text("loss went down")
    assert findings(store, tmp_path / "notes.txt") == [("unsupported", "")]
    assert "no format" in store.ckpt("show", tmp_path / "notes.txt", status=2).stderr


def test_the_sound_files_of_a_damaged_folder_can_still_be_read(store, tmp_path):
    folder = shutil.copytree(TORCH / "checkpoint-3", tmp_path / "copy")
    (folder / "optimizer.pt").chmod(0o644)
    os.truncate(folder / "optimizer.pt", 5000)
    done = store.ckpt("show", folder, status=2)
    assert "embed_tokens" in done.stdout and "optimizer.pt" in done.stderr
    store.ckpt("cat", folder, "model.norm.weight", "--file", "model.safetensors")


def test_names_cannot_drive_the_terminal(store, tmp_path):
    evil = "a\x1b[2J\x9b31m\u202e\r\nb"
    tree = {evil: np.array([np.nan, 1], np.float32), "text": evil, "more": {evil: 1}}
    path = write_pickle(tmp_path / "evil.pkl", tree)
    other = write_pickle(tmp_path / "other.pkl", {"text": ""})
    for command in (
        ["show", path],
        ["du", path],
        ["doctor", path],
        ["diff", other, path],
        ["cat", path, evil],
        ["cat", path, "text"],
        ["cat", path, "more"],
        ["cat", path, evil + "?"],
        ["edit", path, "--into", "run", "--rename", f"text={evil}"],
    ):
        for options in ([], ["--json"]):
            done = store.ckpt(*command, *options, status=None, text=False)
            output = (done.stdout + done.stderr).decode().replace("\n", "")
            assert output and not [c for c in output if unicodedata.category(c) in ("Cc", "Cf")]
    assert evil in tensors(store, path)
