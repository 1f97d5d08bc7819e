"""What a newer release wrote or speaks is refused with a message, and nothing is touched."""

import errno
import json
import socket
import struct
import threading

import pytest
from command_line import put
from compatibility import describe_files, expected, restamp_file, restamp_object, unpack
from harness import PATIENCE_S
from series import files, flip
from wire import Refused, Wire, frame

OWNER = f"--owner={expected()['uid']}"
SECTIONS = ["packs", "manifests", "commits", "runs", "damage"]


@pytest.fixture(params=[(2, 0), (1, 1 << 31)], ids=["version", "feature"])
def newer(request):
    return request.param


def refused(store, *args):
    assert "upgrade" in store.ckpt(*args, status=2).stderr, args


def test_a_newer_store_is_refused(store, tmp_path, newer):
    restamp_file(unpack("store", tmp_path) / "format", *newer)
    before = {path: path.lstat().st_mtime_ns for path in store.path.rglob("*")}
    refused(store, "ls")
    assert {path: path.lstat().st_mtime_ns for path in store.path.rglob("*")} == before


@pytest.mark.parametrize("section", SECTIONS)
def test_a_newer_file_stops_writes_and_gc_but_not_reads(store, tmp_path, section, newer):
    unpack("store", tmp_path)
    put(store, "last", 1, files={"file": b"the newest file in each section"})
    if section == "damage":
        flip(files(store, "packs")[-1], 110)
        store.ckpt("verify", status=1)
    store.stop()
    (store.path / "index.db").unlink()
    restamp_file(files(store, section)[-1], *newer)
    before = [describe_files(store.path / each) for each in SECTIONS]

    assert store.ckpt("cat", "tree@1", "step", OWNER).stdout == "1\n"
    refused(store, "put", "new", __file__)
    refused(store, "gc")
    for command in ["rm", "tree@2"], ["tag", "tree", "t"], ["policy", "tree", "--keep-last=1"]:
        refused(store, *command, OWNER)
    for command in ["prune", "tree", "--keep-last=1"], ["compact", "--all"]:
        store.ckpt(*command, OWNER, status=None)
    store.ckpt("verify", status=None)
    store.stop()
    assert [describe_files(store.path / each) for each in SECTIONS] == before


def test_a_newer_commit_object_stops_all_use_of_its_run(store, tmp_path, newer):
    remote = unpack("remote", tmp_path)
    store.ckpt("pull", "tree", remote)
    put(store, "tree", 4)
    restamp_object(max(remote.glob("tree/commits/*")), *newer)
    before = describe_files(remote)
    for command in ["ls", "tree"], ["prune", "tree", "--keep-last=1"], ["rm", "tree@2"]:
        refused(store, *command, "--remote", remote)
    refused(store, "tag", "tree@2", "t", "--remote", remote)
    refused(store, "pull", "tree@2", remote)
    refused(store, "push", "tree@4", remote)
    assert describe_files(remote) == before


def test_a_newer_part_is_not_read_nor_taken_for_damage(store, tmp_path, newer):
    remote = unpack("remote", tmp_path)
    restamp_object(max(remote.glob("series/parts/*")), *newer)
    refused(store, "pull", "series@healthy", remote)
    refused(store, "get", "series", tmp_path / "out", "--remote", remote)
    assert store.json("ls") == [] and not (tmp_path / "out").exists()


def test_a_newer_notice_stops_a_prune(store, tmp_path, newer):
    remote = unpack("remote", tmp_path)
    notice = remote / "tree" / "parts" / f"{1:010}.{0:016}.sweep"
    notice.write_bytes(b"CKPTSWEP" + bytes(8) + b"{}" + bytes(32))
    restamp_object(notice, *newer)
    before = describe_files(remote)
    refused(store, "prune", "tree", "--max-size=1", "--remote", remote)
    assert describe_files(remote) == before


def test_a_newer_client_is_refused(store, newer):
    store.start()
    with Wire(store, greet=False) as wire:
        with pytest.raises(Refused, match="upgrade") as refusal:
            wire.call("hello", version=newer[0], features=newer[1])
        assert refusal.value.code == errno.ENOTSUP
        with pytest.raises((Refused, struct.error, ConnectionError)):
            wire.call("policy", run="run", policy={})
    assert store.json("ls") == []


def test_a_newer_daemon_is_asked_nothing(store, tmp_path, newer):
    heard = []

    def serve():
        with listener.accept()[0] as peer, peer.makefile("rb") as stream:
            while head := stream.read(12):
                heard.append(json.loads(stream.read(struct.unpack("<4xI4x", head)[0]))["op"])
                hello = {"version": newer[0], "features": newer[1]}
                peer.sendall(frame(json.dumps(hello).encode()))

    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX) as listener:
        listener.settimeout(PATIENCE_S)
        (daemon := threading.Thread(target=serve)).start()
        done = store.ckpt("rm", "run@1", "--socket", tmp_path / "s", status=2)
        daemon.join()
    assert "install one release of both" in done.stderr and heard == ["hello"]
