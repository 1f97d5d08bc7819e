"""The protocol by hand, for tests that must stop halfway through a save or break the rules."""

import json
import socket
import struct
import subprocess
import sys
import uuid

from harness import PATIENCE_S


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error["code"]


def frame(text, body=b""):
    return b"CKPT" + struct.pack("<II", len(text), len(body)) + text + body


def varint(value):
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def sized(text):
    return varint(len(text)) + text.encode()


def file_layout(name, size, floats=False):
    """One file that is one blob, of plain bytes or of float32."""
    element = sized("float32") + varint(4) if floats else sized("") + varint(1)
    blob = element + varint(size) + sized("")
    extents = varint(1) + varint(0) + varint(0) + varint(size)
    return b"\1\1" + blob + b"\1" + sized(name) + b"\0" + varint(0o644) + extents


class Wire:
    def __init__(self, store, greet=True, uid=None):
        """With `uid`, which needs root, a child of that user makes the connection."""
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE_S)
        if uid is None:
            self.socket.connect(str(store.socket))
        else:
            script = f"import os, socket; os.setgid({uid}); os.setuid({uid}); "
            script += f"socket.socket(fileno=0).connect({store.socket.name!r})"
            command = [sys.executable, "-Sc", script]
            subprocess.run(command, stdin=self.socket, cwd=store.socket.parent, check=True)
        self.stream = self.socket.makefile("rb")
        self.filled = 0
        if greet:
            self.call("hello", version=1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.stream.close()
        self.socket.close()

    def reply(self):
        text_size, body_size = struct.unpack("<4xII", self.stream.read(12))
        reply = json.loads(self.stream.read(text_size))
        self.body = self.stream.read(body_size)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply

    def is_closed(self):
        try:
            return self.stream.read(1) == b""
        except ConnectionResetError:
            return True

    def call(self, op, body=b"", fds=(), **fields):
        message = frame(json.dumps({"op": op, **fields}).encode(), body)
        sent = socket.send_fds(self.socket, [message[:1]], fds) if fds else 0
        self.socket.sendall(message[sent:])
        return self.reply()

    def begin(self, run, size, writer=None, floats=False, **checkpoint):
        """Begins saving a file named "data", inline."""
        checkpoint = {"run": run, "uuid": str(uuid.uuid4())} | checkpoint
        claim = {"writer": writer} if writer else {}
        layout = file_layout("data", size, floats)
        reply = self.call("save", layout, checkpoint=checkpoint, **claim)
        self.attach(reply)
        self.filled = 0
        return reply

    def attach(self, reply):
        """Takes the window that a reply grants, unshared."""
        if "window" in reply and reply["window"] != getattr(self, "window", None):
            self.window = reply["window"]
            self.call("window", size=self.window)

    def send(self, data, **fields):
        self.filled += len(data)
        return self.call("data", data, filled=self.filled, **fields)

    def save(self, run, data, **checkpoint):
        self.begin(run, len(data), **checkpoint)
        self.send(data, last=True)
        return self.call("wait")["checkpoint"]
