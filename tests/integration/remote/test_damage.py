"""What has rotted, on a remote or on its way there."""

import hashlib
import json
import random
import struct
import uuid

import pytest
from command_line import put, steps
from remotes import (
    MIB,
    Folder,
    fails,
    flipped,
    get,
    listed,
    push_steps,
    tensors,
    weights,
)
from wire import Wire


def test_damage_anywhere_in_a_part_is_an_error_that_a_forced_push_mends(store, other, remote, seed):
    files = tensors(first=weights(seed, 1), second=weights(seed + 1, 1))
    put(store, "run", 1, files=files)
    store.ckpt("push", "run", remote.address)
    (key,) = remote.keys(".part")
    sound = remote.read(key)
    head_bytes = 204 + struct.unpack_from("<I", sound, 88)[0]
    for offset in (9, 100, 210, head_bytes + 5, random.Random(seed).randrange(len(sound) // 2)):
        remote.write(key, flipped(sound, offset))
        assert key in fails(other, "pull", "run", remote.address)
    remote.write(key, flipped(sound, len(sound) * 3 // 4))
    assert 'tensor "second"' in fails(other, "pull", "run", remote.address)
    assert other.json("ls") == []

    store.ckpt("push", "run", remote.address, "--force")
    other.ckpt("pull", "run", remote.address)
    assert get(other, "run") == files


@pytest.mark.parametrize("loss", ["part gone", "part cut", "commit garbled"])
def test_a_spoilt_newest_checkpoint_is_reported_and_never_passed_over(store, other, remote, loss):
    push_steps(store, remote, 1, 2)
    key = remote.keys(".commit" if "commit" in loss else ".part")[1]
    remote.delete(key) if "gone" in loss else remote.write(key, remote.read(key)[:-1])
    assert [c["damaged"] for c in listed(store, remote)] == [False, True]
    fails(other, "pull", "run", remote.address)
    other.ckpt("prune", "--remote", remote.address, "--keep-last=1")
    assert other.json("pull", "run@healthy", remote.address)["step"] == 1

    store.ckpt("push", "run", remote.address)
    assert other.json("pull", "run", remote.address)["step"] == 2


def test_pulling_healthy_goes_back_past_rot_and_keeps_nothing_of_it(store, other, tmp_path):
    remote = Folder(tmp_path / "remote")
    push_steps(store, remote, 1, 2)
    attempt = {"id": 3, "step": 3, "ranks": 2, "uuid": str(uuid.uuid4())}
    with Wire(store) as wire:
        for rank in range(2):
            wire.save("run", b"part %d" % rank, rank=rank, **attempt)
    store.ckpt("push", "run", remote.address)
    first, second, _, last = remote.keys(".part")
    for key, offset in (second, 100), (last, -1):
        remote.write(key, flipped(remote.read(key), offset))
    done = other.ckpt("pull", "run@healthy", remote.address)
    assert "passed over run@3" in done.stderr and "passed over run@2" in done.stderr
    assert "Pulled run@1" in done.stdout and steps(other, "run") == [1]

    other.ckpt("rm", "--run=run")
    remote.write(first, flipped(remote.read(first), -1))
    assert "no checkpoint is sound" in fails(other, "pull", "run@healthy", remote.address)


def test_local_damage_is_not_pushed(store, tmp_path, seed):
    put(store, "run", 1, files=tensors(w=weights(seed, 1)))
    pack = max((store.path / "packs").rglob("*"), key=lambda file: file.stat().st_size)
    pack.chmod(0o600)
    pack.write_bytes(flipped(pack.read_bytes(), MIB // 2))
    assert 'tensor "w"' in fails(store, "push", "run", tmp_path / "remote")
    assert Folder(tmp_path / "remote").files() == []


def test_absurd_sizes_in_commits_do_not_wrap_their_sum(store, tmp_path):
    remote = Folder(tmp_path / "remote")
    push_steps(store, remote, 1, 2)
    for key in remote.keys(".commit"):
        stamp, commit = remote.read(key)[:16], json.loads(remote.read(key)[16:-32])
        commit["checkpoint"]["logical_bytes"] = 2**63 - 1
        changed = stamp + json.dumps(commit).encode()
        remote.write(key, changed + hashlib.sha256(changed).digest())
    (run,) = store.json("ls", "--remote", remote.address)
    assert run["logical_bytes"] == 2**63 - 1
