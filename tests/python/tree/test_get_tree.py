"""What `ckpt get` and `ckpt export` write of a tree loads with the safetensors library."""

import json
from collections import OrderedDict

import ckptd
import torch
from harness import SAMPLES
from safetensors import safe_open
from safetensors.torch import load_file

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"""


def raw(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def assert_tensors(path, wanted):
    got = load_file(path)
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw(got[name]) == raw(tensor), name


def get(store, folder, state, *options):
    ckptd.Run("r").save(7, state, metrics={"loss": 0.5}).wait()
    store.ckpt("get", "r", folder, *options)
    return folder / "tensors.safetensors", json.loads((folder / "tree.json").read_text())


def test_every_dtype_of_the_format_loads_as_itself(store, tmp_path):
    dtypes = {name: getattr(torch, name) for name in DTYPES.split() if hasattr(torch, name)}
    state = {
        name: (torch.arange(3 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype)
        for name, dtype in dtypes.items()
    }
    assert_tensors(get(store, tmp_path / "out", state)[0], state)


def test_ties_odd_shapes_and_odd_keys_load(store, tmp_path):
    weight, wide = torch.randn(2, 3), torch.randn(2, dtype=torch.complex128)
    plain = {"w": weight, "tie": weight, "t": weight.T, 'é"\n': torch.tensor(1), "e": weight[:0]}
    path, document = get(store, tmp_path / "out", plain | {0: weight[0], "0": weight[1], "c": wide})
    untyped = wide.view(torch.uint8).reshape(2, 16)
    assert_tensors(path, plain | {"0": weight[0], "0#2": weight[1], "c": untyped})
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt", "dtype:c": "complex128"}
    names = {key: value["name"] for key, value in document["tree"]["items"]}
    assert (names[0], names["0"]) == ("0", "0#2")


def test_only_picks_tensors_and_the_json_keeps_the_whole_tree(store, tmp_path):
    model = OrderedDict(w=torch.ones(2))
    state = {"model": model, "moment": torch.zeros(2), "lr": 3e-4, "betas": (0.9, 1.0)}
    path, document = get(store, tmp_path / "out", state, "--only", "model.*")
    assert_tensors(path, {"model.w": model["w"]})
    assert (document["step"], document["metrics"]) == (7, {"loss": 0.5})
    tree = document["tree"]
    assert tree["model"]["type"] == "collections.OrderedDict"
    assert (tree["model"]["value"]["w"]["name"], tree["moment"]["name"]) == ("model.w", None)
    assert (tree["lr"], tree["betas"]["$kind"]) == (3e-4, "tuple")
    assert repr(tree["betas"]["value"]) == "[0.9, 1.0]"
    store.ckpt("get", "r", tmp_path / "none", "--only", "modle.*", status=3)


def test_a_tree_without_tensors_still_comes_out(store, tmp_path):
    path, document = get(store, tmp_path / "out", {"epoch": 3})
    assert (load_file(path), document["tree"]) == ({}, {"epoch": 3})


def test_views_in_a_torch_file_export_as_torch_reads_them(store, tmp_path):
    sample = SAMPLES / "torch" / "views.pt"
    store.ckpt("export", sample, tmp_path / "views.safetensors")
    assert_tensors(tmp_path / "views.safetensors", torch.load(sample))
