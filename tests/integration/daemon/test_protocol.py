"""A client that breaks the rules, or stalls, harms only itself. Nor does it trust a daemon."""

import ctypes
import errno
import fcntl
import json
import os
import random
import socketserver
import struct
import threading

import pytest
from series import MIB, get, noise, put
from wire import Refused, Wire, file_layout, frame

# Not every build of Python has these.
MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2


@pytest.fixture
def daemon(store):
    store.start("--staging", "16MiB")
    put(store, "kept", b"kept", "--step", 1)
    pid = store.pid
    yield store
    assert get(store, "kept") == b"kept"
    assert store.pid == pid


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (b"CKPT" + struct.pack("<II", 2 * MIB, 0), "the limit is"),
        (b"CKPT" + struct.pack("<II", 2, 2**32 - 1), "the limit is"),
        (frame(b""), "JSON object"),
        (frame(b"[" * 100_000), "JSON object"),
        (frame(b'{"op": 1}'), "JSON object"),
        (frame(b'{"op": "status"}'), "hello"),
    ],
    ids=range(7),
)
def test_a_malformed_frame_closes_that_connection_alone(daemon, message, cause):
    with Wire(daemon) as bystander, Wire(daemon, greet=False) as wire:
        wire.socket.sendall(message)
        with pytest.raises(Refused, match=cause):
            wire.reply()
        assert wire.is_closed()
        assert bystander.call("status")["checkpoints"] == 1


def test_requests_out_of_order_or_with_wild_fields_get_errors(daemon, seed):
    chance = random.Random(seed)
    values = [0, 1, -1, 100, 2**63 - 1, -(2**63), "", "kept", "@", True, None, {}, [], 1.5]
    names = ["size", "filled", "need", "last", "rank", "window", "consumed", "which", "after"]
    ops = ["reserve", "window", "data", "wait", "open", "layout", "usage", "read", "more", "list"]
    answers = 0
    with Wire(daemon) as wire:
        for _ in range(1500):
            fields = {name: chance.choice(values) for name in chance.sample(names, 2)}
            body = chance.choice([b"", struct.pack("<QQ", 0, 4), chance.randbytes(16)])
            try:
                if chance.random() < 0.03:
                    wire.begin("other", chance.choice([0, 4, 100]))
                wire.call(chance.choice(ops), body, run="kept", **fields)
                answers += 1
            except Refused as refusal:
                assert str(refusal)
    assert answers > 0


def test_a_policy_with_an_unknown_field_is_refused(daemon):
    policy = {"thin": [{"glob": "optimizer", "keep": 1, "except": "optimizer.step"}]}
    with Wire(daemon) as wire, pytest.raises(Refused, match="glob and keep"):
        wire.call("policy", run="kept", policy=policy)


def test_a_layout_with_any_byte_changed_is_checked(daemon, seed):
    chance = random.Random(seed)
    checkpoint = {"run": "other", "uuid": "0" * 36}
    with Wire(daemon) as wire:
        for name in ("../up", "/root", "a//b", ""):
            with pytest.raises(Refused, match="file name"):
                wire.call("save", file_layout(name, 4), checkpoint=checkpoint)
        for _ in range(300):
            layout = bytearray(file_layout("data", 4))
            layout[chance.randrange(len(layout))] = chance.randrange(256)
            try:
                assert wire.call("save", layout, checkpoint=checkpoint)["window"] > 0
            except Refused as refusal:
                assert refusal.code == errno.EINVAL


@pytest.mark.parametrize("kind", ["unsealed", "short", "file"])
def test_a_window_that_could_shrink_is_refused(daemon, tmp_path, kind):
    if kind == "file":
        fd = os.open(tmp_path / "window", os.O_RDWR | os.O_CREAT)
    else:
        fd = ctypes.CDLL(None).memfd_create(b"window", MFD_ALLOW_SEALING)
    os.ftruncate(fd, 4096 if kind == "short" else MIB)
    if kind == "short":
        fcntl.fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)
    with Wire(daemon) as wire:
        assert wire.call("reserve", size=MIB) == {"window": MIB}
        with pytest.raises(Refused, match="sealed against shrinking"):
            wire.call("window", fds=[fd], size=MIB)
    os.close(fd)


def test_stalled_and_greedy_clients_delay_no_other(daemon):
    with Wire(daemon) as greedy, Wire(daemon) as stalled, Wire(daemon) as deaf:
        assert greedy.call("reserve", size=2**40)["window"] <= 16 * MIB
        greedy.begin("greedy", 64 * MIB)
        stalled.socket.sendall(frame(b'{"op": "status"}', bytes(MIB))[:1000])
        query = "with recursive n(i) as (select 1 union all select i + 1 from n) "
        query += "select i, hex(zeroblob(500)) from n limit 5000"
        deaf.socket.sendall(frame(b'{"op": "sql", "query": "%s"}' % query.encode()))

        data = noise(1, 20 * MIB)
        put(daemon, "other", data)
        assert get(daemon, "other") == data
        [save] = daemon.json("status")["saves"]
        assert (save["run"], save["phase"], save["received_bytes"]) == ("greedy", "receiving", 0)


class Relay(socketserver.StreamRequestHandler):
    """Passes frames to a daemon, and makes the window that one request grants too large."""

    def handle(self):
        with Wire(self.server.store, greet=False) as wire:
            while head := self.rfile.read(12):
                text_size, body_size = struct.unpack("<4xII", head)
                request = json.loads(self.rfile.read(text_size))
                reply = wire.call(body=self.rfile.read(body_size), **request)
                reply |= {"window": 64 * MIB} if request["op"] == self.server.op else {}
                self.wfile.write(frame(json.dumps(reply).encode(), wire.body))


@pytest.mark.parametrize("op", ["reserve", "save", "read"])
def test_a_client_takes_no_larger_window_than_it_asked_for(daemon, tmp_path, op):
    (tmp_path / "file").write_text("weights")
    command = (
        ["get", "kept", tmp_path / "out"] if op == "read" else ["put", "new", tmp_path / "file"]
    )
    with socketserver.ThreadingUnixStreamServer(f"{daemon.socket}.2", Relay) as server:
        server.store, server.op = daemon, op
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            done = daemon.ckpt("--socket", server.server_address, *command, status=2)
        finally:
            server.shutdown()
    assert "a larger window than was asked" in done.stderr
