"""What programs saved from memory, read through ckpt mount by the frameworks' own loaders."""

import concurrent.futures
import os
import random
import threading
import zipfile

import ckptd
import numpy as np
import pytest
import safetensors.torch
import torch
from ckptd._adapters.files import Files
from mounting import mounted
from processes import fresh, preload

preload("transformers.models.gpt2.modeling_gpt2")


@pytest.fixture
def mount(store, tmp_path):
    with mounted(store, tmp_path / "runs") as made:
        yield made


def state():
    weight = torch.randn(700, 501)
    return {"w": weight, "t": weight.T, "h": weight[:3].bfloat16(), "b": torch.ones(3) > 0, "n": 5}


def test_any_range_of_a_tree_or_a_saved_folder_is_what_get_writes(store, mount, tmp_path, seed):
    saved, files, chance = state(), Files(), random.Random(seed)
    files.add_bytes("config.json", b"{}\n")
    files.add_torch("deep/optimizer.pt", saved)
    with ckptd.Run("run") as run:
        run.save(1, saved | {"wide": np.zeros(40_000, "U3")})
        run.save(2, files.tree)
        for step in 1, 2:
            run.get(tmp_path / f"got{step}", step)
    for step in 1, 2:
        got, there = tmp_path / f"got{step}", mount.path / f"run/{step}"
        names = {path.relative_to(got) for path in got.rglob("*") if path.is_file()}
        assert names == {path.relative_to(there) for path in there.rglob("*") if path.is_file()}
        for name in names:
            wanted = (got / name).read_bytes()
            with open(there / name, "rb") as file:
                for at in len(wanted) - 1, *(chance.randrange(len(wanted)) for _ in range(5)):
                    assert os.pread(file.fileno(), 9999, at) == wanted[at : at + 9999]
                assert file.read() == wanted
    assert zipfile.ZipFile(there / "deep/optimizer.pt").testzip() is None
    assert torch.equal(torch.load(there / "deep/optimizer.pt", mmap=True)["t"], saved["t"])
    loaded = safetensors.torch.load_file(mount.path / "run/1/tensors.safetensors")
    assert torch.equal(loaded["h"], saved["h"])


def test_an_annotation_moves_best_and_leaves_an_open_file_as_it_was(store, mount, tmp_path):
    with ckptd.Run("run", mirror=tmp_path / "mirror") as run:
        for step in 1, 2:
            run.save(step, {"w": torch.ones(2)}, metrics={"loss": -step})
        run.wait()
        with open(mount.path / "run/1/tree.json") as before:
            run.annotate(1, metrics={"loss": torch.tensor(-7.5)}, meta={"by": "eval"})
            assert "-7.5" not in before.read()
        assert "-7.5" in (mount.path / "run/best/tree.json").read_text()
        with pytest.raises(ckptd.NotFound):
            run.annotate(3, metrics={"loss": 0})
    first = store.json("ls", "run", "--remote", tmp_path / "mirror")[0]
    assert (first["metrics"], first["meta"]) == ({"loss": -7.5}, {"by": "eval"})


def load_while_training(store, best, folder):
    """Every weight of a step is that step plus a little, in each of several shards."""
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=48, n_layer=2))
    model.save_pretrained(folder, max_shard_size="60KB")
    shards = {path: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}
    assert len(shards) > 3
    run, has_saved, done = ckptd.Run("gpt", keep_last=3), threading.Event(), threading.Event()

    def train():
        for step in range(1, 10_000):
            for path, tensors in shards.items():
                shifted = {key: value.clamp(0, 0.4) + step for key, value in tensors.items()}
                safetensors.torch.save_file(shifted, path, {"format": "pt"})
            run.put(folder, step, metrics={"loss": -step})
            store.ckpt("compact", "gpt", "--all")
            has_saved.set()
            if done.is_set():
                return

    seen = set()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            while not (training.done() or has_saved.wait(0.1)):
                pass
            while not training.done() and (len(seen) < 5 or max(seen) < 8):
                loaded = AutoModelForCausalLM.from_pretrained(best)
                (step,) = torch.cat([p.flatten() for p in loaded.parameters()]).int().unique()
                seen.add(int(step))
        finally:
            done.set()
    training.result()


def test_from_pretrained_on_best_while_the_run_trains_prunes_and_compacts(store, mount, tmp_path):
    fresh(load_while_training, store, mount.path / "gpt/best", tmp_path / "model")
    assert mount.log == ""
