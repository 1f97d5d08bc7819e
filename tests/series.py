"""Small safetensors files of random bytes, stored and checked through ckpt."""

import json
import random
import struct
import tempfile
from pathlib import Path

MIB = 1 << 20


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def weights(**tensors):
    """A safetensors file. Its int32 tensors hold no NaN whatever their bytes."""
    header, offset = {}, 0
    for name, data in tensors.items():
        span = [offset, offset := offset + len(data)]
        header[name] = {"dtype": "I32", "shape": [len(data) // 4], "data_offsets": span}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(tensors.values())


def put(store, run, data, *args, name="model.safetensors", **options):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / name).write_bytes(data)
        return store.ckpt("put", run, Path(folder) / name, *args, **options)


def get(store, ref):
    """The bytes of a checkpoint's only file."""
    with tempfile.TemporaryDirectory() as folder:
        store.ckpt("get", ref, folder)
        [file] = Path(folder).iterdir()
        return file.read_bytes()


def steps(store, run):
    return [checkpoint["step"] for checkpoint in store.json("ls", run)]


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def files(store, section):
    return sorted((store.path / section).iterdir())
