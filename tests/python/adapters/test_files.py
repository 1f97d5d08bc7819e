"""Trees that stand for a framework's files: `get` must write what the real writers would."""

import collections
import decimal
import json
import zipfile

import ckptd
import pytest
import safetensors.torch
import torch
from ckptd._adapters.capture import Capture
from ckptd._adapters.files import Files, as_torch_file


def state():
    torch.manual_seed(0)
    weight = torch.randn(5, 3)
    return {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "state": {0: {"step": torch.tensor(3.0), "exp_avg": weight.bfloat16().T}},
        "tied": [weight, weight, weight[1:]],
        "a.b": torch.ones(2),
        "a": {"b": torch.zeros(2)},
        "parameter": torch.nn.Parameter(weight * 2),
        "float8": weight.to(torch.float8_e4m3fn),
        "empty": torch.empty(0, 4),
        "sparse": weight.to_sparse(),
        (1, 2): torch.arange(3),
        "large": torch.randn(20_000_001),
    }


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert getattr(got, "_metadata", None) == getattr(expected, "_metadata", None)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif torch.is_tensor(expected):
        assert (got.dtype, got.requires_grad) == (expected.dtype, expected.requires_grad)
        assert torch.equal(got.to_dense().double(), expected.to_dense().double())
    else:
        assert got == expected


def test_get_writes_files_that_their_own_loaders_read(store, tmp_path):
    saved, files = state(), Files()
    plain = {key: value for key, value in saved.items() if isinstance(key, str)}
    weights = {"b": torch.ones(3, dtype=torch.bool), "w": torch.randn(3, 4).T, "e": torch.empty(0)}
    files.add_torch("odd.pt", saved | {"object": decimal.Decimal(2), "large": None})
    files.add_torch("deep/er/optimizer.pt", plain)
    files.add_safetensors("model.safetensors", weights, {"format": "pt"})
    texts = {"empty": b"", "deep/short": b"{}", "long": bytes(range(256)) * 100}
    for name, data in texts.items():
        files.add_bytes(name, data)
    ckptd.Run("run").save(1, files.tree).wait()

    store.ckpt("get", "run", got := tmp_path / "got")
    assert {str(path.relative_to(got)) for path in got.rglob("*") if path.is_file()} == set(files)
    assert {name: (got / name).read_bytes() for name in texts} == texts
    assert_same(torch.load(got / "deep/er/optimizer.pt", weights_only=True, mmap=True), plain)
    odd = torch.load(got / "odd.pt", weights_only=False)
    assert_same(odd, saved | {"object": decimal.Decimal(2), "large": None})
    assert zipfile.ZipFile(got / "deep/er/optimizer.pt").testzip() is None
    loaded = safetensors.torch.load_file(got / "model.safetensors")
    assert_same({key: loaded[key] for key in weights}, weights)
    store.ckpt("export", got / "deep/er/optimizer.pt", tmp_path / "read.safetensors", "--only=tied")

    ckptd.Run("run").get(some := tmp_path / "some", only=["deep", "*.safetensors"])
    assert sorted(path.name for path in some.iterdir()) == ["deep", "model.safetensors"]
    with pytest.raises(ckptd.NotFound, match="no file"):
        ckptd.Run("run").get(some, only="absent")
    store.ckpt("export", "run", tmp_path / "out.safetensors", "--only", "model.safetensors")
    assert set(safetensors.torch.load_file(tmp_path / "out.safetensors")) == set(weights)


def test_a_whole_tree_can_be_one_file(store, tmp_path):
    saved = {"state_dict": collections.OrderedDict(w=torch.randn(2000)), "epoch": 3}
    ckptd.Run("run").save(1, as_torch_file("last.ckpt", saved)).wait()
    ckptd.Run("run").get(tmp_path / "got")
    assert_same(torch.load(tmp_path / "got/last.ckpt", weights_only=True), saved)


def test_a_model_that_is_also_pickled_whole_is_not_copied_again(store, tmp_path):
    model = torch.nn.Linear(3, 2)
    tree = as_torch_file("last.ckpt", {"weights": model.state_dict(), "model": model})
    assert tree["__file__"]["last.ckpt"]["storages"] == []
    ckptd.Run("run").save(1, tree).wait()
    ckptd.Run("run").get(tmp_path / "got")
    got = torch.load(tmp_path / "got/last.ckpt", weights_only=False)
    assert_same(got["model"].state_dict(), model.state_dict())


def test_a_thinned_file_is_left_out_and_a_changed_one_is_never_written(store, tmp_path):
    files = Files()
    files.add_torch("optimizer.pt", {"exp_avg": torch.ones(4), "step": torch.ones(())})
    files.add_safetensors("model.safetensors", {"w": torch.ones(4)})
    run, tree = ckptd.Run("run", thin="optimizer*:1"), files.tree
    run.save(1, tree)
    run.save(2, tree | {"optimizer.pt": {"step": torch.ones(())}})
    run.save(3, tree | {"model.safetensors": {"w": torch.ones(4, dtype=torch.int32)}}).wait()
    store.ckpt("prune", "run")
    run.get(tmp_path / "1", 1)
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["model.safetensors"]
    run.get(tmp_path / "3", 3)
    assert json.loads((tmp_path / "3/tree.json").read_text())["step"] == 3


@pytest.mark.parametrize(
    "holes",
    ["[", "[[9,0]]", "[[0,0]]", '[[2,"f.w","float32",16],[1,0]]', '[[0,"f.w","float32",-1]]'],
)
def test_a_malformed_recipe_gives_the_plain_tree(store, tmp_path, holes):
    tree = {"f": {"w": torch.ones(4)}, "__files__": {"f": {"text": b"abc", "holes": holes}}}
    (run := ckptd.Run("run")).save(1, tree)
    run.save(2, {"../out": b"x", "__files__": {}}).wait()
    for step in 1, 2:
        ckptd.Run("run").get(tmp_path / str(step), step)
        assert (tmp_path / str(step) / "tree.json").exists()


def test_what_the_users_own_code_saves_is_taken_as_it_was_then(store, tmp_path):
    weight = torch.ones(2000)
    (scratch := tmp_path / "scratch").mkdir()

    def write():
        torch.save({"w": weight}, scratch / "ema.pt")
        safetensors.torch.save_file({"w": weight}, scratch / "first.safetensors")
        assert torch.load(scratch / "ema.pt", weights_only=True)["w"][0] == 1
        (scratch / "first.safetensors").rename(scratch / "ema.safetensors")
        weight.data.zero_()

    (capture := Capture(scratch)).run(write)
    ckptd.Run("run").save(1, capture.files.tree).wait()
    ckptd.Run("run").get(got := tmp_path / "got")
    assert torch.load(got / "ema.pt", weights_only=True)["w"].all()
    assert safetensors.torch.load_file(got / "ema.safetensors")["w"].all()
