"""A remote's objects as a test sees them, whether it is a folder or on S3; and what the tests of
remotes share."""

import json
import random
import struct
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import numpy as np
from command_line import put
from harness import BUILD
from s3_server import BUCKET, KEY_ID, SECRET

MIB = 1 << 20


class Folder:
    def __init__(self, path):
        self.path, self.address = Path(path), str(path)

    def files(self):
        files = (file for file in self.path.rglob("*") if file.is_file())
        return sorted(str(file.relative_to(self.path)) for file in files)

    def keys(self, suffix=""):
        return [key for key in self.files() if key.endswith(suffix) and not key.endswith(".tmp")]

    def unfinished(self):
        return [key for key in self.files() if key.endswith(".tmp")]

    def begin_upload(self, key):
        self.write(f"{key}.0123456789abcdef.tmp", b"half")

    def read(self, key):
        return (self.path / key).read_bytes()

    def write(self, key, data):
        (self.path / key).parent.mkdir(parents=True, exist_ok=True)
        (self.path / key).write_bytes(data)

    def delete(self, key):
        (self.path / key).unlink()


class Bucket:
    def __init__(self, seaweed, address):
        self.seaweed, self.address = seaweed, address
        self.prefix = address.removeprefix(f"s3://{BUCKET}/") + "/"

    def keys(self, suffix="", **query):
        keys = self.seaweed.keys(self.prefix, **query or {"list-type": "2"})
        return [key.removeprefix(self.prefix) for key in keys if key.endswith(suffix)]

    def unfinished(self):
        return self.keys(uploads="")

    def call(self, method, key, **options):
        reply = self.seaweed.call(method, quote(f"/{BUCKET}/{self.prefix}{key}"), **options)
        assert reply.status in (200, 204), reply
        return reply.body

    def begin_upload(self, key):
        self.call("POST", key, query={"uploads": ""})

    def read(self, key):
        return self.call("GET", key)

    def write(self, key, data):
        self.call("PUT", key, body=data)

    def delete(self, key):
        self.call("DELETE", key)


def start(store, *args):
    """Runs ckpt in the background."""
    command = [BUILD / "ckpt", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=store.env, text=True, **pipes)


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset:][1:]


def tensors(**arrays):
    header, at = {}, 0
    for name, array in arrays.items():
        offsets = [at, at := at + array.nbytes]
        header[name] = {"dtype": "F32", "shape": list(array.shape), "data_offsets": offsets}
    text, data = json.dumps(header).encode(), b"".join(map(np.ndarray.tobytes, arrays.values()))
    return {"model.safetensors": struct.pack("<Q", len(text)) + text + data}


def weights(seed, mib):
    return np.random.default_rng(seed).standard_normal(mib * MIB // 4, np.float32)


def large(seed):
    """Enough for a multipart upload."""
    return {"noise": random.Random(seed).randbytes(7 * MIB)}


def get(store, ref, *options):
    with tempfile.TemporaryDirectory(dir=store.path.parent) as folder:
        store.ckpt("get", *options, "--", ref, folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def listed(store, remote, run="run"):
    done = store.ckpt("ls", "--json", "--remote", remote.address, "--", run, status=None)
    assert done.returncode in (0, 3), done.stderr
    return json.loads(done.stdout or "[]")


def fails(store, *args, status=2):
    done = store.ckpt(*args, status=status)
    assert SECRET not in done.stdout + done.stderr and KEY_ID not in done.stdout + done.stderr
    return done.stderr


def push_steps(store, remote, *numbers):
    for step in numbers:
        put(store, "run", step, "--metric", f"loss={abs(step - 2)}")
        store.ckpt("push", "run", remote.address)


def assert_whole(store, remote, files_by_step):
    for checkpoint in listed(store, remote):
        restored = get(store, f"run@id:{checkpoint['id']}", "--remote", remote.address)
        assert restored == files_by_step[checkpoint["step"]]
