"""Makes tests/data/format-1 with the release build, and the states that are in it.

    PYTHONPATH=tests:client/python python tests/python/format_1.py

A released format's fixtures are never made again. What is expected of them is worked out here from
the data that goes in, and not read back from the store."""

import collections
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

import ckptd
import history
import numpy as np
import torch
import torch.distributed as dist
from compatibility import FORMAT_1, describe_files, sha256
from harness import BUILD, Store
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

SEED = 1


def ramp(*shape, start=0):
    """The same bits with any version of any library."""
    return (torch.arange(int(np.prod(shape))) + start).reshape(shape) / 64


def tree(step):
    tied = ramp(8, 4, start=step)
    return {
        "embedding": tied,
        "head": tied,
        "columns": ramp(3, 5).T,
        "half": ramp(6).bfloat16(),
        "empty": torch.zeros(0, 3),
        "mask": np.arange(9) % 2 == 0,
        "wide": np.arange(4, dtype=">i8"),
        "scalar": np.float32(0.5),
        "step": step,
        "name": "café",
        "values": [None, True, 2**70, -0.0, 1 + 2j, b"\0\xff", (1, 2), {3}],
        "ordered": collections.OrderedDict([(7, "seven"), ((1, "a"), 0.25)]),
    }


def training(scale):
    """With `scale` 0, one to resume into."""
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 * scale, momentum=0.5)
    for parameter in model.parameters():
        parameter.data = ramp(*parameter.shape) * scale
        optimizer.state[parameter]["momentum_buffer"] = ramp(*parameter.shape, start=9) * scale
    return {"model": model, "optimizer": optimizer, "rng": ckptd.RNG()}


def joined():
    """What the two ranks save, as one process loads it."""
    own = {rank: ramp(3, start=rank) for rank in range(2)}
    return {"sharded": ramp(5, 4), "replicated": ramp(7), "own": own}


def save_rank(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    state, mesh = joined(), DeviceMesh("cpu", [0, 1])
    state["sharded"] = distribute_tensor(state["sharded"], mesh, [Shard(0)], src_data_rank=None)
    with ckptd.Run("ranks", group=dist.group.WORLD) as run:
        run.save(9, state | {"own": state["own"][rank]}).wait()
    dist.destroy_process_group()


def checkpoint(step, **facts):
    usual = {"complete": True, "healthy": True, "thinned": False, "ranks": 1, "kind": "files"}
    return usual | {"step": step, "tags": [], "metrics": {}, "meta": {}} | facts


def hashes(tensors):
    return {
        key: sha256(tensor.contiguous().view(torch.uint8).numpy().tobytes())
        for key, tensor in tensors.items()
    }


def save_trees(store):
    runs = {"tree": [], "training": [checkpoint(5, kind="tree")]}
    with ckptd.Run("tree") as run:
        for step in 1, 2:
            state, facts = tree(step), {"metrics": {"loss": 1 / step}, "meta": {"note": "café"}}
            run.save(step, state, tags=["first"] * (step == 1), **facts).wait()
            tensors = hashes({key: state[key] for key in ("embedding", "head", "columns", "half")})
            facts |= {"tags": ["first"] * (step == 1), "tensors": tensors}
            runs["tree"].append(checkpoint(step, kind="tree", **facts))
        state = {"loss": torch.tensor([float("nan")])}
        run.save(3, state)
        runs["tree"].append(checkpoint(3, kind="tree", healthy=False, tensors=hashes(state)))
    with ckptd.Run("training") as run:
        state = training(1)
        random.seed(SEED), np.random.seed(SEED), torch.manual_seed(SEED)
        run.save(5, state)
    torch.multiprocessing.spawn(save_rank, [store.path.with_name("meeting")], 2)
    state = joined()
    state |= {f"own.{rank}": tensor for rank, tensor in state.pop("own").items()}
    return runs | {"ranks": [checkpoint(9, kind="tree", ranks=2, tensors=hashes(state))]}


def save_series(store):
    """Weights that drift become deltas, and a copy of the master becomes a rounding."""
    listed, weights, masters = [], history.drift(1, 2048), history.drift(2, 2048)
    for step in range(1, 5):
        master, tags = next(masters), ["paper", "v1"] * (step == 2)
        state = {"weight": next(weights), "copy": history.bfloat16(master), "master": master}
        options = [f"--metric=loss={abs(step - 3)}", *(f"--tag={tag}" for tag in tags)]
        history.save(store, "series", step, state, *options)
        files = {k: [sha256(v), False] for k, v in history.files_of(step, state).items()}
        listed.append(checkpoint(step, files=files, tags=tags, metrics={"loss": abs(step - 3)}))
    store.ckpt("policy", "series", "--keep-last=9", "--keep-best=loss", "--thin=master*:3")
    store.ckpt("prune", "series")
    del listed[0]["files"]["master.safetensors"]
    listed[0] |= {"thinned": True, "thinned_by": ["master*"]}
    store.ckpt("compact", "series", "--all")
    return {"series": listed}


def save_folder(store):
    folder, name = store.path.with_name("folder"), "a run/of é"
    (folder / "sub" / "nothing").mkdir(parents=True)
    (folder / "sub" / "train.sh").write_text("echo training\n" * 200)
    (folder / "sub" / "train.sh").chmod(0o755)
    (folder / "empty").touch()
    store.ckpt("put", name, folder, "--step=0")
    listed = [checkpoint(0, files=describe_files(folder))]
    noise = store.path.with_name("noise.bin")
    noise.write_bytes(random.Random(SEED).randbytes(2000))
    store.ckpt("put", name, noise, "--step=1")
    return {name: [*listed, checkpoint(1, files={noise.name: [sha256(noise.read_bytes()), False]})]}


def make(folder):
    store = Store(folder / "store")
    os.environ.pop("CKPT_SOCKET", None)
    os.environ.update(CKPT_STORE=str(store.path), CKPT_MIRROR="", GLOO_SOCKET_IFNAME="lo")
    os.environ["CKPT_LIBRARY"] = str(BUILD / ".libs" / "libckpt.so")
    store.start(stderr=subprocess.DEVNULL)
    try:
        runs = save_trees(store) | save_series(store) | save_folder(store)
        for run, listed in runs.items():
            for id, each in enumerate(listed, 1):
                each["id"] = id
                store.ckpt("push", f"{run}@id:{id}", folder / "remote")
    finally:
        store.close()

    FORMAT_1.mkdir(exist_ok=True)
    left_out = [f"--exclude=store/{name}" for name in ("reserve", "lock", "pid", "socket")]
    for name in "store", "remote":
        command = ["tar", "--format=posix", "--sort=name", *left_out, "-C", folder]
        subprocess.run([*command, "-cJf", FORMAT_1 / f"{name}.tar.xz", name], check=True)
    policy = {"keep_last": 9, "keep_best": [{"metric": "loss", "mode": "min", "count": 1}]}
    policy["thin"] = [{"glob": "master*", "keep": 3}]
    expected = {"uid": os.getuid(), "policies": {"series": policy}, "runs": runs}
    (FORMAT_1 / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
