"""Writes ../tiny: files that are nearly all metadata, and of every kind of value, to seed the
fuzzer. Usage: make_tiny_samples.py FOLDER"""

import argparse
import collections
import copyreg
import enum
import json
import os
import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

Pair = collections.namedtuple("Pair", "a b")
Mode = enum.Enum("Mode", "train")
RECORD = np.dtype([("a", "<f4", (2,)), ("b", [("c", "u1"), ("it's", "<U2")])], align=True)


class Subclass(torch.Tensor):
    pass


class Outer:
    class Inner:
        pass


class Slotted:
    __slots__ = ("a",)


class Call:
    """Pickles as that call, for what only an old version or another device would write."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def rare_values():
    slotted, array, wrapper = Slotted(), np.ones(1), (Subclass, torch.float32, (1,))
    slotted.a = 1
    utils, from_type = torch._utils, torch._tensor._rebuild_from_type_v2
    return [
        [slotted, Pair(1, 2).count, argparse.Namespace(a=1).__repr__, Outer.Inner],
        [Call(collections.OrderedDict, ([["a", 1]],)), Call(copyreg._reconstructor, (Pair, 0, 1))],
        [np.ones((2, 3, 2), "u1").transpose(1, 0, 2), np.array({"a": 1})],
        [torch.ones(1).as_subclass(Subclass), torch.device("cuda", 1), torch.per_tensor_affine],
        Call(utils._rebuild_device_tensor_from_numpy, (array, torch.float64, "xla:0", False)),
        Call(from_type, (utils._rebuild_wrapper_subclass, Subclass, wrapper, {"a": array})),
        argparse.Namespace(_parameters={"w": torch.nn.Parameter(torch.ones(0))}, _modules={}),
    ]


def folder(name):
    path = Path(name)
    path.mkdir()
    return path


def write_pickles(out):
    cycle = [None]
    cycle.append(cycle)
    builtins = {
        "numbers": [True, -1, 300, 70000, 2**70, -(2**70), 0.5, 1j],
        "text": ("\xe9", b"\xff", bytearray(b"a"), b""),
        "sets": [{1}, frozenset([2]), range(3), slice(1), collections.deque([1])],
        "dicts": [collections.OrderedDict(a=1), collections.defaultdict(list, a=[])],
        "objects": [Pair(1, 2), Mode.train, argparse.Namespace(a=1), len, cycle, Path("a")],
        (1, "a"): collections.Counter("ab"),
    }
    arrays = [
        np.ones((2, 2), ">i2", order="F"),
        np.float32(1),
        np.array([{"a": 1}, None]),
        np.zeros(1, RECORD),
        np.zeros(1, "M8[ns]"),
        np.ones(2, ml_dtypes.bfloat16),
        np.dtype("U3"),
        jax.numpy.asarray(1.0),
    ]
    for protocol in (2, 4, 5):
        for name, value in {"builtins": builtins, "arrays": arrays, "torch": torch.ones(2)}.items():
            (out / f"{name}{protocol}.pickle").write_bytes(pickle.dumps(value, protocol))
    for index, value in enumerate(rare_values()):
        (out / f"rare{index}.pickle").write_bytes(pickle.dumps(value, 5 if index else 2))
    keys = {"a.b": [0], "a": {"b": [1]}, 1: 0, "1": 0, None: 0, 0.5: 0, b"x": 0, (True, "y"): 0}
    (out / "keys.pickle").write_bytes(pickle.dumps(keys))


def write_numpy(out):
    np.save(out / "records.npy", np.zeros(3, RECORD))
    np.save(out / "dict.npy", {"a": np.ones(1)})
    np.save(out / "text.npy", np.array(["a"]))
    np.savez(out / "stored.npz", a=np.ones(2, "u1"), b=np.zeros(1, "m8[s]"))
    np.savez_compressed(out / "deflated.npz", a=np.ones(2, "u1"), b={"a": b"x"})


def write_msgpack(out):
    flax.serialization.MAX_CHUNK_SIZE = 8
    scalars = [None, True, -1, -200, 2**16, 2**63, -(2**40), 0.5, 1j, "a", b"b", np.int8(1)]
    tree = {"chunked": np.ones((3, 3), "u2"), "scalars": scalars}
    (out / "values.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))


def write_torch(out):
    base = torch.arange(6.0)
    tensors = {
        "views": [base[1::2], base.view(2, 3).t(), torch.ones(1, dtype=torch.cfloat).conj()],
        "parameter": torch.nn.Parameter(torch.ones(1)),
        "names": [torch.float16, torch.device("cuda:0"), torch.Size([2])],
        "others": [torch.ones(1, dtype=torch.uint16), torch.eye(2).to_sparse()],
        "storage": base.untyped_storage().clone(),
    }
    module = torch.nn.BatchNorm1d(1)
    torch.save([tensors, module.state_dict()], out / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(module, out / "module.pt")
    torch.save({"w": base, "step": 1234}, out / "zip.pt")


def write_safetensors(out):
    tensors = {"a": torch.ones(2, 1), "b": torch.ones(1, dtype=torch.bool), "c": torch.ones(0)}
    safetensors.torch.save_file(tensors, out / "m.safetensors", {"format": "pt"})
    index = {"weight_map": dict.fromkeys(tensors, "m.safetensors")}
    (out / "m.safetensors.index.json").write_text(json.dumps(index))
    state = {"loss": [float("nan"), -float("inf"), 1e-3], "seed": 2**70, "a_version": '"'}
    (out / "trainer_state.json").write_text(json.dumps(state))


def write_orbax(out):
    tree = {"key": jax.random.key(0), "list": [1, None, {}], "text": "a"}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(out.resolve() / "3", tree)
    (out / "3/commit_success.txt").unlink()  # it holds the folder's full path


os.chdir(sys.argv[1])
write_pickles(folder("pickle"))
write_numpy(folder("numpy"))
write_msgpack(folder("msgpack"))
write_torch(folder("torch"))
write_safetensors(folder("safetensors"))
write_orbax(folder("orbax"))
dcp.save({"a": [{"w": torch.ones(2, 2)}], "step": 3}, checkpoint_id=folder("dcp"), no_dist=True)
