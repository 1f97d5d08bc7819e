"""Series of weights that drift as in training, and what a store has made of their chunks."""

import contextlib
import hashlib
import json
import sqlite3
import struct
import tempfile
from pathlib import Path

import numpy as np
from harness import folder_bytes

CHUNK_ELEMENTS = 1 << 18
ROUNDING_FOOTPRINT = 2 * 88 + 1
DTYPES = {"float32": "F32", "float16": "F16", "uint16": "BF16"}


def drift(seed, size=1 << 14, pace=2e-6):
    """Gives one float32 tensor, again and again, a little changed."""
    chance = np.random.default_rng(seed)
    tensor = chance.normal(0, 0.02, size).astype("f4")
    while True:
        tensor = tensor + chance.normal(0, pace, size).astype("f4")
        yield tensor


def bfloat16(tensor):
    """The bits of a float32 tensor's rounding."""
    bits = tensor.view("u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")


def safetensors(state):
    header, at = {}, 0
    for name, tensor in state.items():
        span = [at, at := at + tensor.nbytes]
        dtype = DTYPES[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": [tensor.size], "data_offsets": span}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(t.tobytes() for t in state.values())


def files_of(step, state):
    """A master has a file to itself, so that it can be thinned."""
    files = {f"step-{step}.safetensors": {k: t for k, t in state.items() if k != "master"}}
    if "master" in state:
        files["master.safetensors"] = {"master": state["master"]}
    return {name: safetensors(tensors) for name, tensors in files.items()}


def save(store, run, step, state, *args):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files_of(step, state).items():
            (Path(folder) / name).write_bytes(data)
        store.ckpt("put", run, folder, "--step", step, *args)
    return state


def save_series(store, run, count, *args, seed=0, **options):
    """Gives the states by step."""
    weight = drift(seed, **options)
    return {n: save(store, run, n, {"weight": next(weight)}, *args) for n in range(1, count + 1)}


def check(store, run, states):
    for step, state in states.items():
        with tempfile.TemporaryDirectory() as folder:
            store.ckpt("get", f"{run}@{step}", folder)
            restored = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        assert restored == files_of(step, state), f"{run}@{step}"


def pack_bytes(store):
    return folder_bytes(store.path / "packs")


def digests(tensor):
    starts = range(0, tensor.size, CHUNK_ELEMENTS)
    return [hashlib.sha256(tensor[at : at + CHUNK_ELEMENTS]).digest() for at in starts]


class Chunks:
    """The index's chunks. Reading them stops the daemon."""

    def __init__(self, store):
        store.stop()
        address = f"file:{store.path / 'index.db'}?immutable=1"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as index:
            index.row_factory = sqlite3.Row
            self.rows = {row["digest"]: row for row in index.execute("SELECT * FROM chunk")}
            query = "SELECT name, m.number FROM manifest m JOIN run ON run.number = m.run"
            self.cited = [tuple(row) for row in index.execute(query)]

    def manifests(self, run):
        return [number for name, number in self.cited if name == run]

    def chain(self, digest):
        """The rows that have a base, from this chunk down."""
        links = []
        while (row := self.rows[digest])["base"]:
            links.append(row)
            digest = row["base"]
            assert len(links) < 10, "the chain loops"
        return links

    def depth(self, digest):
        return sum(row["footprint"] != ROUNDING_FOOTPRINT for row in self.chain(digest))

    def deepest(self):
        return max(map(self.depth, self.rows), default=0)

    def is_whole(self, state):
        return not any(self.chain(d) for tensor in state.values() for d in digests(tensor))

    def whole_steps(self, states):
        return [step for step, state in states.items() if self.is_whole(state)]

    def unused(self):
        return [row for row in self.rows.values() if row["refs"] == 0]
