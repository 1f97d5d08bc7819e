"""Writes ../other: tiny files of further libraries, and in expected.json what each library reads
back. Needs gguf, equinox, joblib, stable-baselines3, keras, onnx and torchao.
Usage: make_other_samples.py FOLDER [NAME...]"""

import gzip
import hashlib
import io
import json
import os
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

os.environ.update(KERAS_BACKEND="numpy", GLOO_SOCKET_IFNAME="lo")

import numpy as np
import torch
from torch import nn


def entry(key, array, file=None, dtype=None, shape=None):
    if torch.is_tensor(array):
        dtype, shape = str(array.dtype).removeprefix("torch."), array.shape
        array = array.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return {
        "key": key,
        "file": file,
        "dtype": dtype or str(array.dtype),
        "shape": list(array.shape if shape is None else shape),
        "sha256": hashlib.sha256(np.asarray(array).tobytes()).hexdigest(),
    }


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def write_gguf(path):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    writer.add_token_list(["a", "é"])
    writer.add_token_scores([0.5, -1.0])
    writer.add_int8("test.negative", -3)
    writer.add_bool("test.flag", True)
    writer.add_array("test.nested", [[1, 2], [3]])
    for dtype in ("float32", "float16", "float64", "int8", "int16", "int32", "int64"):
        writer.add_tensor(dtype, (9 * noise(2, 3)).astype(dtype))
    random = np.random.default_rng(0)
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
        if block > 1:
            writer.add_tensor(
                kind.name, random.integers(256, size=(1, size), dtype="u1"), None, kind
            )
    for name, kind in (("bfloat16", "BF16"), ("blk.0.weight", "Q8_0")):
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(noise(3, 64), kind), None, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for tensor in gguf.GGUFReader(path).tensors:
        block, _ = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        *rows, columns = reversed(tensor.shape.tolist())
        dtype = tensor.tensor_type.name if block > 1 else tensor.name
        yield entry(tensor.name, tensor.data, None, dtype, [*rows, columns // block])


def write_equinox(path):
    """As Equinox's manual does it: a line of hyperparameters, and then the leaves."""
    import equinox
    import jax

    model = equinox.nn.MLP(2, 2, 3, 1, key=jax.random.key(0), dtype=jax.numpy.bfloat16)
    with path.open("wb") as file:
        file.write(json.dumps({"width": 3}).encode() + b"\n")
        equinox.tree_serialise_leaves(file, model)
    leaves = filter(equinox.is_array, jax.tree.leaves(model))
    return [entry(str(index), leaf) for index, leaf in enumerate(leaves, 1)]


def write_joblib(path):
    import joblib

    state = {"w": noise(3, 2), "f": np.asfortranarray(noise(2, 3)), "n": np.arange(3)}
    objects = {"labels": np.array(["a", None]), "again": state["n"].tolist()}
    joblib.dump(objects | state, path, compress="compressed" in path.name)
    return [entry(key, joblib.load(path)[key]) for key in state]


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("view", torch.arange(12).view(3, 4).T[1:])
        self.constant = torch.ones(2, dtype=torch.bfloat16)

    def forward(self, x):
        return self.second(self.first(x)) * self.constant + self.view.sum()


def write_pt2(path):
    program = torch.export.export(Exported(), (torch.ones(2),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this file's full path.
    torch.export.save(program, path)
    program = torch.export.load(path)
    yield entry("0.0", program.example_inputs[0][0], "data/sample_inputs/model.pt")
    for kind, tensors in (("weights", program.state_dict), ("constants", program.constants)):
        yield from (
            entry(k, v, f"data/{kind}/model_{kind}_config.json") for k, v in tensors.items()
        )


def write_stable_baselines(path):
    import stable_baselines3 as sb3

    sb3.common.save_util.get_system_info = lambda **_: ({}, "Left out.\n")
    sb3.A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [2]}, seed=0).save(path)
    policy = sb3.A2C.load(path).policy.state_dict()
    return [entry(key, tensor, "policy.pth") for key, tensor in policy.items()]


def write_keras(path):
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), keras.layers.Dense(1)])
    model.save(path)


def write_onnx(path):
    import onnx

    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(noise(2), "w")])
    onnx.save(onnx.helper.make_model(graph, producer_name="pytorch"), path)


def float8_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32, bias=False, dtype=torch.bfloat16))


def write_float8_rank(rank, path, scratch):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.quantization import Float8Tensor

    torch.distributed.init_process_group("gloo", f"file://{scratch}/g", rank=rank, world_size=2)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = convert_to_float8_training(float8_model(), config=config)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    quantized = Float8Tensor.from_hp(float8_model()[0].weight.detach())
    dcp.save({"model": model.state_dict(), "quantized": quantized}, checkpoint_id=path)


def write_float8(path):
    from torchao.quantization import Float8Tensor

    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(write_float8_rank, (path, scratch), nprocs=2)
    weight = float8_model()[0].weight.detach()
    quantized = Float8Tensor.from_hp(weight)
    yield entry("model.0.weight", weight)
    yield from (entry(f"quantized.{k}", getattr(quantized, k)) for k in ("qdata", "scale"))


def write_packed(path):
    """One small file in each kind of archive, as seeds for the fuzzer."""
    content = io.BytesIO()
    np.save(content, noise(2))
    content = content.getvalue()
    path.mkdir(exist_ok=True)
    for name, dialect in (("gnu.tar", tarfile.GNU_FORMAT), ("pax.tar", tarfile.PAX_FORMAT)):
        with tarfile.open(path / name, "w", format=dialect) as archive:
            member, link = tarfile.TarInfo("long/" * 20 + "w.npy"), tarfile.TarInfo("tied.npy")
            member.size, link.type, link.linkname = len(content), tarfile.LNKTYPE, member.name
            archive.addfile(member, io.BytesIO(content))
            archive.addfile(link)
            end = archive.offset + 2 * tarfile.BLOCKSIZE
        os.truncate(path / name, end)
    packed = gzip.compress((path / "pax.tar").read_bytes(), mtime=0)
    (path / "pax.tar.gz").write_bytes(packed)
    with zipfile.ZipFile(path / "mixed.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo("notes.txt"), "Not a tensor.")
        archive.writestr(zipfile.ZipInfo("w.npy"), content, zipfile.ZIP_DEFLATED)
        archive.writestr(zipfile.ZipInfo("inner.pt.gz"), packed)


WRITERS = {
    "model.gguf": write_gguf,
    "model.eqx": write_equinox,
    "plain.joblib": write_joblib,
    "compressed.pkl": write_joblib,
    "program.pt2": write_pt2,
    "a2c.zip": write_stable_baselines,
    "model.keras": write_keras,
    "model.onnx": write_onnx,
    "dcp_float8": write_float8,
    "packed": write_packed,
}

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    index = Path("expected.json")
    expected = json.loads(index.read_text()) if index.exists() else {}
    for name in sys.argv[2:] or WRITERS:
        if entries := list(WRITERS[name](Path(name)) or []):
            expected[name] = entries
        index.write_text(json.dumps(expected, indent=1) + "\n")
