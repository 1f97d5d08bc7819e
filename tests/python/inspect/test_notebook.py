"""ckptd.runs, open, diff, doctor and du give what the command line does."""

import gc
import re
import shutil
from pathlib import Path

import ckptd
import numpy as np
import pytest
import torch
from harness import ROOT, SAMPLES, wait_until
from inspection import TORCH, noise
from safetensors.torch import load_file


@pytest.fixture
def run(store):
    with ckptd.Run("gpt") as made:
        for step in 500, 1000:
            model = {"embed.weight": noise(step, 8, 4), "head": {"bias": noise(0, 4)}}
            made.save(step, {"model": model, "step": step}, metrics={"loss": 1 / step})
    return made


def test_the_example_in_the_manual_prints_tables(run, capsys):
    names = {}
    page = (ROOT / "docs/using.md").read_text()
    exec(re.search(r"```python\n(import ckptd\n\nprint.*?)```", page, re.S)[1], names)
    np.testing.assert_equal(names["embedding"], noise(1000, 8, 4))
    printed = capsys.readouterr().out
    for line in [
        r"gpt +\S+ +2 +1000 ",
        r"gpt@1000: 2 tensors of 144 B, 1 value",
        r"  model.embed.weight +float32 \[8, 4\]",
        r"changed +step +500 -> 1000",
        r"changed +model.embed.weight +32 of 32 elements, max ",
        r"no findings",
        r"  embed.weight +128 B",
    ]:
        assert re.search(f"^{line}", printed, re.M), printed


def test_results_are_the_json_of_the_commands(store, run):
    first = run.checkpoints()[0]
    assert ckptd.runs() == store.json("ls") and ckptd.runs()[0].name == "gpt"
    assert ckptd.du("gpt") == store.json("du", "gpt")
    assert ckptd.du().runs == store.json("du")["runs"]
    assert ckptd.diff(first, "gpt") == store.json("diff", "gpt@500", "gpt", status=1)
    assert ckptd.diff(first, "gpt") and not ckptd.diff(first, "gpt@500")
    found = ckptd.doctor(TORCH / "nan.pt")
    assert found == store.json("doctor", TORCH / "nan.pt", status=1) and found[0].kind == "nan"
    assert found[0].message in repr(found)


def test_a_source_is_a_mapping_that_holds_its_checkpoint(store, run):
    source = ckptd.open("gpt@500")
    assert list(source) == ["model.embed.weight", "model.head.bias", "step"]
    assert source["step"] == source.checkpoint.step == 500
    np.testing.assert_equal(source["model.head"], {"bias": noise(0, 4)})
    np.testing.assert_equal(source["model.embed"], {"weight": noise(500, 8, 4)})
    assert source.get("model.emb") is None
    assert "step" in source and source.get("stop") is None
    with pytest.raises(ckptd.NotFound, match='did you mean "model.embed.weight"'):
        source["embed.weight"]
    with pytest.raises(ckptd.Busy):
        run.remove(500)
    del source
    gc.collect()
    wait_until(lambda: store.ckpt("rm", "gpt@500", status=None).returncode == 0, "the pin to end")

    with ckptd.open("gpt", arrays="torch") as source:
        assert isinstance(source["model.head.bias"], torch.Tensor)
    with pytest.raises(ckptd.Invalid, match="closed"):
        source["step"]
    with pytest.raises(ckptd.NotFound, match="no file or folder"):
        ckptd.open("gtp")


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def test_a_path_needs_no_store_and_only_the_tensor_is_read(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", large=np.zeros(16 << 20, "u1"), small=np.arange(3))
    ckptd.open("a.npz")["small"]  # the first use reads modules and libraries too
    before = bytes_read()
    source = ckptd.open("a.npz")
    assert source["small"].tolist() == [0, 1, 2]
    assert bytes_read() - before < 2 << 20
    monkeypatch.chdir("/")
    assert ckptd.du(source).implied_bytes == (16 << 20) + 24
    assert source.checkpoint is None and not store.path.exists()


@pytest.mark.parametrize("name", ["checkpoint-4", "sharded_safetensors"])
def test_a_folders_keys_are_relative_to_their_files(store, name):
    store.ckpt("put", "run", TORCH / name)
    files = (TORCH / name).glob("*.safetensors")
    expected = {key: tensor for path in files for key, tensor in load_file(path).items()}
    for source in ckptd.open(TORCH / name), ckptd.open("run"):
        assert expected.keys() <= source.keys() and "hidden_size" not in source
        assert all(torch.equal(source[key], tensor) for key, tensor in expected.items())
        assert source["config.json"]["hidden_size"] == source["hidden_size"]


def test_a_key_of_several_files_has_its_files_name(store):
    source = ckptd.open(SAMPLES / "deepspeed/stage2", arrays="numpy")
    assert "conv.weight" in source and "ds_version" not in source
    assert source["mp_rank_00_model_states.pt.ds_version"].startswith("0.")
    assert len(dict(source)) == len(source)
    with pytest.raises(ckptd.Invalid, match="several files; put a file's name"):
        source["ds_version"]


def test_a_damaged_folder_opens_with_a_warning(store, tmp_path):
    folder = shutil.copytree(TORCH / "checkpoint-4", tmp_path / "copy")
    (folder / "optimizer.pt").write_bytes((folder / "optimizer.pt").read_bytes()[:100])
    with pytest.warns(RuntimeWarning, match="optimizer.pt"):
        assert ckptd.open(folder)["model.norm.weight"].dim() == 1
    with pytest.raises(ckptd.Damaged, match="optimizer.pt"):
        ckptd.diff(folder, TORCH / "checkpoint-4")


def test_another_store_goes_with_its_source_and_names_stay_text(store, other):
    with ckptd.Run("there", store=other.path) as run:
        run.save(1, {"\x1b[2J": noise(0, 2)})
    source = ckptd.open("there", store=other.path)
    assert ckptd.doctor(source) == [] and [r.name for r in ckptd.runs(store=other.path)] == [
        "there"
    ]
    assert r"\x1b[2J" in repr(source) and "\x1b" not in repr(ckptd.du(source))
