"""Small checkpoints, and views of them, for the tests of ckpt's store commands."""

import contextlib
import json
import socket
import struct
import tempfile
import uuid
from pathlib import Path

from harness import PATIENCE_S


def put(store, run, step, *options, files=None, **run_options):
    """Stores a folder of `files`, and returns the checkpoint's description."""
    files = files or {"weights.bin": f"weights of step {step}".encode()}
    with tempfile.TemporaryDirectory(dir=store.path.parent) as folder:
        for name, contents in files.items():
            Path(folder, name).write_bytes(contents)
        return store.json("put", "--step", step, *options, "--", run, folder, **run_options)


def floats(*values):
    """A model.safetensors with one tensor, `w`."""
    entry = {"dtype": "F32", "shape": [len(values)], "data_offsets": [0, 4 * len(values)]}
    header = json.dumps({"w": entry}).encode()
    data = struct.pack(f"<{len(values)}f", *values)
    return {"model.safetensors": struct.pack("<Q", len(header)) + header + data}


def steps(store, run, *options):
    return [checkpoint["step"] for checkpoint in store.json("ls", run, *options)]


def row(text, *words):
    """The one line of a table that has all these words."""
    (line,) = [line for line in text.splitlines() if set(words) <= set(line.split())]
    return line


@contextlib.contextmanager
def connection(store):
    """Speaks the protocol, for states that ckpt passes through too quickly or cannot make."""
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(PATIENCE_S)
        peer.connect(str(store.socket))
        with peer.makefile("rb") as replies:

            def call(op, body=b"", **fields):
                request = json.dumps({"op": op, **fields}).encode()
                peer.sendall(
                    struct.pack("<4sII", b"CKPT", len(request), len(body)) + request + body
                )
                _, json_bytes, body_bytes = struct.unpack("<4sII", replies.read(12))
                reply = json.loads(replies.read(json_bytes))
                assert "error" not in reply, reply
                return reply | {"body": replies.read(body_bytes)}

            call("hello", version=1, features=0)
            yield call


def begin_save(store, call, run, **description):
    """Begins to save a small file, and returns the function that finishes the save."""
    contents = b"a small file"
    put(store, "template", 0, files={"file": contents})
    call("open", run="template")
    reply = call("layout", rank=0)
    checkpoint = {"run": run, "uuid": str(uuid.uuid4())} | description
    window = call("save", reply["body"][: reply["layout_bytes"]], checkpoint=checkpoint)["window"]

    def finish():
        call("window", size=window)
        call("data", contents, filled=len(contents), last=True)
        call("wait")

    return finish


def save_described(store, run, **description):
    """Saves with fields that ckpt put has no option for, such as a time or a rank."""
    store.ckpt("status")
    with connection(store) as call:
        begin_save(store, call, run, **description)()
