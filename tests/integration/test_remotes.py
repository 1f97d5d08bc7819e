"""Push, pull, ls and prune on a folder and on a real S3 server, and S3's own ways of failing."""

import collections
import hashlib
import itertools
import json
import random
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import tempfile
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
from command_line import floats, put, steps
from harness import PATIENCE_S, Store, wait_until
from remotes import Bucket, Folder, flipped, start
from s3_server import BUCKET, KEY_ID, SECRET, Proxy, Reply, refusal
from wire import Wire

MIB = 1 << 20


@pytest.fixture(params=["folder", "s3"])
def remote(request, tmp_path):
    if request.param == "folder":
        return Folder(tmp_path / "remote")
    return request.getfixturevalue("bucket")


@pytest.fixture
def bucket(seaweed, s3):
    return Bucket(seaweed, s3)


@pytest.fixture
def other(tmp_path):
    """The store of another node."""
    made = Store(tmp_path / "other")
    yield made
    made.close()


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


# ---- Every remote ----


def test_a_checkpoint_comes_back_on_another_node_as_it_was(store, other, remote, seed):
    files = tensors(w=weights(seed, 9), zeros=np.zeros(MIB, np.float32), none=weights(seed, 0))
    files |= {"empty": b"", "noise": random.Random(seed).randbytes(5 * MIB)}
    put(store, "run", 1)
    saved = put(store, "run", 7, "--metric=loss=0.5", "--meta=a=b", "--tag=t", files=files)
    pushed = store.json("push", "run", remote.address)
    assert pushed["transferred_bytes"] < saved["logical_bytes"] - 4 * MIB
    assert remote.unfinished() == []

    pulled = other.json("pull", "run@t", remote.address)
    (there,) = listed(other, remote)
    for field in saved.keys() - {"new_bytes", "uid"}:
        assert pulled[field] == there[field] == saved[field], field
    assert get(other, "run") == files
    assert put(other, "run", 8)["id"] == saved["id"] + 1


def test_pushing_and_pulling_again_move_nothing_but_tags(store, other, remote):
    put(store, "run", 1, "--tag=old")
    store.ckpt("push", "run", remote.address)
    other.ckpt("pull", "run", remote.address)
    keys = remote.keys()
    store.ckpt("tag", "run", "new")
    store.ckpt("tag", "run", "old", "--delete")
    assert store.json("push", "run", remote.address)["transferred_bytes"] == 0
    assert (remote.keys(), listed(store, remote)[0]["tags"]) == (keys, ["new"])
    again = other.json("pull", "run", remote.address)
    assert (again["transferred_bytes"], sorted(again["tags"])) == (0, ["new", "old"])


def test_any_run_name_works_and_stays_inside_the_remote(store, remote):
    names = ["..", ".", "a/../../b", "/", "é 日本 &<%20+?#", "x" * 1024, "x" * 1023 + "y", "-x"]
    for name in names:
        put(store, name, 1, files={"name": name.encode()})
        store.ckpt("push", "--", name, remote.address)
    runs = store.json("ls", "--remote", remote.address)
    assert sorted(run["run"] for run in runs) == sorted(names)
    assert len(remote.keys()) == 2 * len(names)
    for name in names:
        assert get(store, name, "--remote", remote.address) == {"name": name.encode()}


def test_references_and_health_mean_the_same_on_a_remote(store, other, remote):
    push_steps(store, remote, 1, 2, 3, 3)
    put(store, "run", 4, files=floats(1, float("nan")))
    store.ckpt("push", "run", remote.address)
    there = listed(store, remote)
    assert [c["healthy"] for c in there] == [True] * 4 + [False]
    assert [c["id"] for c in there if c["superseded"]] == [3]
    for which, id in {"latest": 5, "healthy": 4, "best": 2, "3": 4, "id:3": 3}.items():
        assert other.json("pull", f"run@{which}", remote.address)["id"] == id
    assert not other.json("ls", "run")[-1]["healthy"]
    assert "it has 1, 2, 3, 3 and 4" in fails(other, "pull", "run@9", remote.address, status=3)
    assert "no run" in fails(other, "pull", "else", remote.address, status=3)


def test_an_id_of_another_history_is_refused_both_ways(store, other, remote):
    push_steps(store, remote, 1)
    put(other, "run", 5)
    keys = remote.keys()
    assert "belongs to another checkpoint" in fails(other, "push", "run", remote.address)
    assert "belongs to another checkpoint" in fails(other, "pull", "run", remote.address)
    assert (remote.keys(), steps(other, "run")) == (keys, [5])


def test_nodes_push_their_own_parts_and_attempts_never_mix(store, other, remote):
    store.start(), other.start()
    attempt = {"id": 1, "step": 3, "ranks": 2, "uuid": str(uuid.uuid4())}
    with Wire(store) as wire:
        wire.save("run", b"zero", rank=0, **attempt)
    with Wire(other) as wire:
        wire.save("run", b"a dead attempt", rank=1, **attempt | {"uuid": str(uuid.uuid4())})
        other.ckpt("push", "run@id:1", remote.address, "--no-commit")
        assert "lacks the part of rank 1" in fails(store, "push", "run@id:1", remote.address)
        assert listed(store, remote) == []
        wire.call("remove", run="run", which="id:1")
        wire.save("run", b"one", rank=1, **attempt)
    other.ckpt("push", "run@id:1", remote.address)
    (there,) = listed(store, remote)
    assert (there["uuid"], there["parts"], there["logical_bytes"]) == (attempt["uuid"], [0, 1], 7)

    store.ckpt("prune", "--remote", remote.address)
    assert len(remote.keys(".part")) == 2
    pulled = other.json("pull", "run", remote.address)
    assert (pulled["complete"], pulled["parts"]) == (True, [0, 1])
    assert get(other, "run") == {"data": b"zero"}


def test_prune_keeps_what_a_policy_keeps(store, remote):
    push_steps(store, remote, 1, 2, 3, 4, 5)
    store.ckpt("tag", "run@1", "keep")
    store.ckpt("push", "run@1", remote.address)
    rules, keys = ["--remote", remote.address, "--keep-last=1", "--keep-best=loss"], remote.keys()
    planned = store.json("prune", "run", *rules, "--dry-run")
    assert remote.keys() == keys
    assert store.json("prune", *rules)["freed_bytes"] == planned["freed_bytes"] > 0
    assert steps(store, "run", "--remote", remote.address) == [1, 2, 5]
    assert (len(remote.keys()), len(steps(store, "run"))) == (6, 5)
    capped = store.json("prune", "--remote", remote.address, "--max-size=1")
    assert "max-size" in capped["runs"][0]["warning"]
    assert steps(store, "run", "--remote", remote.address) == [1, 5]


def test_the_runs_policy_travels_to_the_remote_and_not_back(store, other, remote):
    store.ckpt("policy", "run", "--keep-last=2")
    push_steps(store, remote, 1, 2, 3)
    other.ckpt("prune", "--remote", remote.address)
    assert steps(other, "run", "--remote", remote.address) == [2, 3]
    other.ckpt("pull", "run", remote.address)
    assert other.json("policy", "run")["source"] == "none"

    other.ckpt("policy", "run", "--keep-last=1")
    assert "--tag" in fails(other, "pull", "run@2", remote.address)
    assert other.json("pull", "run@2", remote.address, "--tag=keep")["tags"] == ["keep"]


def test_unfinished_pushes_are_swept_only_below_a_complete_checkpoint(store, remote):
    push_steps(store, remote, 1)
    put(store, "run", 2)
    store.ckpt("push", "run", remote.address, "--no-commit")
    remote.begin_upload(remote.keys(".part")[1].replace(".0.0001", ".0.0002"))
    remote.write("run/parts/notes.txt", b"someone else's")
    before = remote.keys(), remote.unfinished()
    store.ckpt("prune", "--remote", remote.address)
    assert (remote.keys(), remote.unfinished()) == before and len(before[1]) == 1

    push_steps(store, remote, 3)
    store.ckpt("prune", "--remote", remote.address)
    assert (len(remote.keys(".part")), len(remote.keys()), remote.unfinished()) == (2, 5, [])
    assert steps(store, "run", "--remote", remote.address) == [1, 3]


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


def test_a_newer_format_stops_reading_and_pruning(store, remote):
    push_steps(store, remote, 1, 2)
    keys = remote.keys()
    newer = flipped(remote.read(keys[0])[:-32], 12)
    remote.write(keys[0], newer + hashlib.sha256(newer).digest())
    assert "upgrade" in fails(store, "ls", "run", "--remote", remote.address)
    assert "upgrade" in fails(store, "prune", "--remote", remote.address, "--keep-last=1")
    assert remote.keys() == keys


def test_pushes_that_are_killed_or_pruned_leave_what_is_listed_whole(store, remote, seed):
    chance, files, stop = random.Random(seed), {}, threading.Event()
    for step in range(6):
        files[step] = {"noise": chance.randbytes(MIB)}
        put(store, "run", step, files=files[step])
    store.ckpt("push", "run", remote.address)
    failures = []

    def prune():
        while not stop.is_set():
            done = store.ckpt("prune", "--remote", remote.address, "--keep-every=2", status=None)
            failures.extend([done.stderr] * (done.returncode != 0))

    pruners = [threading.Thread(target=prune) for _ in range(2)]
    promised = {5}
    try:
        for pruner in pruners:
            pruner.start()
        for step in chance.choices(range(5), k=16):
            push = start(store, "push", f"run@{step}", remote.address)
            try:
                push.communicate(timeout=chance.choice([0.005, 0.02, 0.05, 0.1, PATIENCE_S]))
            except subprocess.TimeoutExpired:
                push.kill()
                push.communicate()
            promised |= {step} if push.returncode == 0 and step % 2 == 0 else set()
            assert promised <= {checkpoint["step"] for checkpoint in listed(store, remote)}
    finally:
        stop.set()
        for pruner in pruners:
            pruner.join()
    assert failures == []
    assert_whole(store, remote, files)


# ---- Through the daemon ----


def test_deltas_travel_whole(store, other, tmp_path, seed):
    base, files = weights(seed, 2), {}
    for step in range(4):
        files[step] = tensors(w=base * np.float32(1 + step * 1e-6))
        put(store, "run", step, files=files[step])
    before = store.json("push", "run@0", tmp_path / "before")["transferred_bytes"]
    stored = store.json("status")["stored_bytes"]
    store.ckpt("compact", "--all")
    assert store.json("status")["stored_bytes"] < stored
    assert store.json("push", "run@0", tmp_path / "after")["transferred_bytes"] == before
    other.ckpt("pull", "run", tmp_path / "after")
    assert get(other, "run") == files[0]


def test_a_thinned_checkpoint_stays_thinned(store, other, tmp_path):
    for step in (1, 2):
        put(store, "run", step, files={"model": b"m%d" % step, "optimizer": b"o%d" % step})
    store.ckpt("push", "run@1", tmp_path / "early")
    store.ckpt("prune", "run", "--thin=optimizer:1")
    for folder in ("early", "late"):
        store.ckpt("push", "run@1", tmp_path / folder)
    assert not listed(store, Folder(tmp_path / "early"))[0]["thinned"]
    assert other.json("pull", "run@1", tmp_path / "late")["thinned_by"] == ["optimizer"]


def test_local_damage_is_not_pushed(store, tmp_path, seed):
    put(store, "run", 1, files=tensors(w=weights(seed, 1)))
    pack = max((store.path / "packs").rglob("*"), key=lambda file: file.stat().st_size)
    pack.chmod(0o600)
    pack.write_bytes(flipped(pack.read_bytes(), MIB // 2))
    assert 'tensor "w"' in fails(store, "push", "run", tmp_path / "remote")
    assert Folder(tmp_path / "remote").files() == []


# ---- Folders ----


def test_a_share_that_is_not_mounted_is_no_empty_remote(store, tmp_path):
    put(store, "run", 1)
    (tmp_path / "file").touch()
    for path, words in {"share/runs": "mount or make", "file": "is no folder"}.items():
        for command in (["push", "run"], ["pull", "run"], ["ls", "run", "--remote"]):
            assert words in fails(store, *command, tmp_path / path)
    assert not (tmp_path / "share").exists()
    for address in "gs://bucket/runs", "host:runs":
        assert "s3://BUCKET/PREFIX" in fails(store, "push", "run", address)
    assert "empty" in fails(store, "push", "run", "")


def test_listing_and_pruning_need_no_daemon_and_a_copied_folder_works(store, other, tmp_path):
    push_steps(store, Folder(tmp_path / "remote"), 1, 2)
    shutil.copytree(tmp_path / "remote", tmp_path / "copy")
    other.ckpt("prune", "--remote", "copy/", "--keep-last=1", cwd=tmp_path)
    assert steps(other, "run", "--remote", tmp_path / "copy") == [2]
    assert not other.path.exists()


# ---- S3 ----


def cut(request):
    reply = request.forward()
    reply.cut = True
    return reply if reply.body else None


def garbled(request):
    if request.command == "PUT":
        request.body = flipped(request.body, len(request.body) // 2)
    reply = request.forward()
    if request.kind == "get" and reply.status == 206:
        reply.body = flipped(reply.body, len(reply.body) // 2)
    return reply


def inside_200(request):
    if request.kind == "get":
        return request.forward()
    return Reply(200, {}, b"  \n" + refusal(200, "InternalError").body)


FAULTS = {
    "500": lambda request: refusal(500, "InternalError"),
    "SlowDown": lambda request: refusal(503, "SlowDown"),
    "gateway": lambda request: Reply(502, {}, b"<html>Bad Gateway</html>"),
    "dropped": lambda request: None,
    "reply lost": lambda request: request.forward() and None,
    "reply cut": cut,
    "garbled": garbled,
    "error inside a 200": inside_200,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_request_outlives_a_fault(store, other, bucket, proxy, seed, fault):
    counts = collections.defaultdict(itertools.count)

    def handle(request):
        is_records = request.kind == "get" and request.headers["range"][6:].index("-") > 3
        first = next(counts[request.kind, is_records]) == 0
        return FAULTS[fault](request) if first else request.forward()

    files = large(seed)
    put(store, "run", 1, files=files)
    proxy.handle = handle
    store.ckpt("push", "run", bucket.address)
    assert {kind for kind, _ in counts} >= {"get", "list", "create", "part", "complete", "put"}
    counts.clear()
    other.ckpt("pull", "run", bucket.address)
    assert get(other, "run") == files


def test_a_failing_upload_is_aborted(store, bucket, proxy, seed, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    put(store, "run", 1, files=large(seed))
    for kind, fault in {"part": "SlowDown", "complete": "error inside a 200"}.items():
        proxy.handle = lambda r, k=kind, f=fault: FAULTS[f](r) if r.kind == k else r.forward()
        assert "after 2 tries" in fails(store, "push", "run", bucket.address)
        assert (bucket.keys(), bucket.unfinished()) == ([], [])
    assert proxy.count("abort") == 2


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_a_hung_upload_ends_and_is_aborted(store, bucket, proxy, seed, ending):
    over = threading.Event()
    proxy.handle = lambda r: over.wait(PATIENCE_S) and None if r.kind == "part" else r.forward()
    put(store, "run", 1, files=large(seed))
    push = start(store, "push", "run", bucket.address, *["--timeout=1"] * (ending == "timeout"))
    if ending == "interrupt":
        wait_until(lambda: proxy.count("part"), "a part is on its way")
        push.send_signal(signal.SIGINT)
    _, said = push.communicate(timeout=PATIENCE_S)
    over.set()
    assert "timed out" in said if ending == "timeout" else push.returncode == -signal.SIGINT
    assert bucket.keys() == [] and (bucket.unfinished() == [] or not proxy.count("part"))


class Gate:
    """Holds the first request that `matches`, before or after the server has served it."""

    def __init__(self, matches, after=False):
        self.matches, self.after, self.lock = matches, after, threading.Lock()
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, request, onward=lambda request: request.forward()):
        if not (self.matches(request) and self.lock.acquire(blocking=False)):
            return onward(request)
        reply = onward(request) if self.after else None
        self.reached.set()
        self.opened.wait(PATIENCE_S)
        return reply or onward(request)

    def wait(self):
        assert self.reached.wait(PATIENCE_S)


def asks(kind, suffix=""):
    return lambda request: request.kind == kind and request.key.endswith(suffix)


@pytest.mark.parametrize("kind", ["create", "part", "complete", "put"])
def test_a_push_killed_after_any_write_is_whole_or_swept(store, bucket, proxy, seed, kind):
    files = {1: large(seed), 2: {"small": b"2"}}
    put(store, "run", 1, files=files[1])
    proxy.handle = gate = Gate(asks(kind), after=True)
    push = start(store, "push", "run", bucket.address)
    gate.wait()
    push.kill()
    push.communicate()
    gate.opened.set()
    assert len(listed(store, bucket)) == (kind == "put")

    put(store, "run", 2, files=files[2])
    store.ckpt("push", "run", bucket.address)
    store.ckpt("prune", "--remote", bucket.address)
    assert (len(bucket.keys()), bucket.unfinished()) == (4 if kind == "put" else 2, [])
    assert_whole(store, bucket, files)


@pytest.mark.parametrize(
    "pruner_waits",
    [asks("put", ".sweep"), asks("delete", ".part"), asks("delete", ".sweep"), asks("uploads")],
    ids=["before its notice", "before deleting", "after deleting", "at its end"],
)
def test_a_commit_that_races_a_sweep_keeps_its_parts(store, bucket, proxy, pruner_waits):
    files = {step: {"step": b"%d" % step} for step in (1, 2)}
    for step in files:
        put(store, "run", step, files=files[step])
    store.ckpt("push", "run", bucket.address)
    commit, sweep = Gate(asks("put", ".commit")), Gate(pruner_waits)
    proxy.handle = lambda request: commit(request, sweep)
    push = start(store, "push", "run@1", bucket.address)
    commit.wait()
    prune = start(store, "prune", "--remote", bucket.address)
    sweep.wait()
    for gate, process in ((commit, push), (sweep, prune)):
        gate.opened.set()
        assert process.communicate(timeout=PATIENCE_S)[1] == "" and process.returncode == 0
    assert (len(listed(store, bucket)), len(bucket.keys())) == (2, 4)
    assert_whole(store, bucket, files)


def test_a_prune_deletes_the_commit_first_and_the_next_finishes_its_work(store, bucket, proxy):
    push_steps(store, bucket, 1, 2)
    proxy.handle = lambda r: (
        refusal(403, "AccessDenied") if asks("delete", ".part")(r) else r.forward()
    )
    assert "may not DELETE" in fails(store, "prune", "--remote", bucket.address, "--keep-last=1")
    assert [len(bucket.keys(suffix)) for suffix in (".commit", ".part", ".sweep")] == [1, 2, 1]
    proxy.handle = lambda request: request.forward()
    store.ckpt("prune", "--remote", bucket.address)
    assert len(bucket.keys()) == 2


def test_of_two_histories_that_race_for_an_id_one_wins(store, other, bucket, proxy):
    put(store, "run", 1)
    winner = put(other, "run", 2)
    proxy.handle = gate = Gate(asks("put", ".commit"))
    push = start(store, "push", "run", bucket.address)
    gate.wait()
    other.ckpt("push", "run", bucket.address)
    gate.opened.set()
    assert "belongs to another checkpoint" in push.communicate(timeout=PATIENCE_S)[1]
    assert [checkpoint["uuid"] for checkpoint in listed(store, bucket)] == [winner["uuid"]]


def test_listings_are_followed_to_their_last_page(store, seaweed, s3, proxy):
    bucket = Bucket(seaweed, f"{s3}/a b&c+é%20<d>")
    push_steps(store, bucket, 1, 2, 3, 4, 5)
    for run in "abc":
        put(store, run, 1)
        store.ckpt("push", run, bucket.address)
    for key in bucket.keys(".part")[-5:-2]:
        bucket.begin_upload(key)
    tokens = []

    def handle(request):
        assert request.is_signed()
        tokens.append(request.query.get("continuation-token"))
        limit = {"list": {"max-keys": "2"}, "uploads": {"max-uploads": "2"}}
        return request.resign(**limit.get(request.kind, {}))

    proxy.handle = handle
    runs = store.json("ls", "--remote", bucket.address)
    assert {run["run"]: run["checkpoints"] for run in runs} == {"a": 1, "b": 1, "c": 1, "run": 5}
    assert len(set(tokens)) > 4
    store.ckpt("prune", "run", "--remote", bucket.address, "--keep-last=1")
    assert (len(bucket.keys()), bucket.unfinished()) == (8, [])


def test_reading_one_file_fetches_only_its_ranges(store, bucket, proxy, seed):
    files = large(seed) | tensors(w=weights(seed, 1))
    put(store, "run", 1, files=files)
    store.ckpt("push", "run", bucket.address)
    replies = []
    proxy.handle = lambda request: replies.append(reply := request.forward()) or reply
    restored = get(store, "run", "--remote", bucket.address, "--only=model*")
    assert restored == {"model.safetensors": files["model.safetensors"]}
    assert sum(len(reply.body) for reply in replies) < 3 * MIB


def test_each_way_of_not_getting_through_has_its_own_message(store, s3, proxy, monkeypatch):
    def says(words, address=s3, **settings):
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(f"AWS_{name}", value)
            for command in (["push", "run"], ["pull", "run"], ["ls", "run", "--remote"]):
                assert words in fails(store, *command, address)

    put(store, "run", 1)
    says("rejects the credentials", SECRET_ACCESS_KEY=SECRET + "x")
    says("rejects the credentials", ACCESS_KEY_ID=KEY_ID + "X")
    says("no S3 credentials", ACCESS_KEY_ID="", SECRET_ACCESS_KEY="")
    says('no bucket "missing"', "s3://missing/runs")
    says("bucket's name", f"s3://{KEY_ID}:{SECRET}@{BUCKET}/runs")
    says("without a user", ENDPOINT_URL=proxy.url.replace("//", f"//{KEY_ID}:{SECRET}@"))
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{dead.getsockname()[1]}"
        says(f"cannot reach the S3 endpoint {url}", ENDPOINT_URL=url, MAX_ATTEMPTS="1")
    proxy.handle = lambda request: Reply(404, {}, b"<html>Not Found</html>")
    says("does not answer as S3")
    proxy.handle = lambda request: refusal(403, "RequestTimeTooSkewed")
    says("clock")
    proxy.handle = lambda request: refusal(403, "AccessDenied", f"{request.headers} {SECRET}")
    says("may not GET", SESSION_TOKEN=SECRET + "-token")


def test_a_profile_gives_keys_that_are_renewed_when_they_expire(store, s3, proxy, monkeypatch):
    credentials, config = store.path.parent / "credentials", store.path.parent / "config"
    text = (
        "[default]\naws_access_key_id=wrong\n\n[lab]\n# renewed hourly\naws_access_key_id = {0}\n"
    )
    text += "aws_secret_access_key = secret-{0}\naws_session_token = token/{0}==\n"
    credentials.write_text(text.format("old"))
    config.write_text("[profile lab]\nregion = eu-north-1\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "lab")

    def handle(request):
        age = request.headers["x-amz-security-token"][6:-2]
        assert request.is_signed(region="eu-north-1", key=(age, f"secret-{age}"))
        if request.kind == "put" and age == "old":
            credentials.write_text(text.format("new"))
            return refusal(400, "ExpiredToken")
        return request.resign()

    proxy.handle = handle
    put(store, "run", 1)
    store.ckpt("push", "run", s3)
    assert steps(store, "run", "--remote", s3) == [1] and proxy.count("put") == 3


def test_a_buckets_region_is_learnt_and_conditions_are_optional(store, bucket, proxy):
    def handle(request):
        if not request.is_signed(region="ap-south-1"):
            return refusal(301, "PermanentRedirect", **{"x-amz-bucket-region": "ap-south-1"})
        if "if-none-match" in request.headers:
            return refusal(501, "NotImplemented")
        return request.resign()

    proxy.handle = handle
    push_steps(store, bucket, 1)
    assert steps(store, "run", "--remote", bucket.address) == [1]


def test_virtual_host_addressing(store, bucket, proxy, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url.replace("127.0.0.1", "localhost"))
    push_steps(store, bucket, 1)
    assert len(listed(store, bucket)) == 1 and len(bucket.keys()) == 2
    assert not any(BUCKET in path for _, path in proxy.seen)


def test_tls_is_verified(store, other, seaweed, bucket, tmp_path, monkeypatch, seed):
    def certify(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "group:P-256", "-noenc"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command, *options], cwd=tmp_path, check=True, capture_output=True)

    certify("ca")
    certify("leaf", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "leaf.pem", tmp_path / "leaf.key")
    put(store, "run", 1, files=(files := large(seed)))
    with Proxy(seaweed, tls) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        assert "cannot be verified" in fails(store, "push", "run", bucket.address)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url.replace("127.0.0.1", "localhost"))
        assert "cannot be verified" in fails(store, "push", "run", bucket.address)
        assert proxy.seen == []
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        store.ckpt("push", "run", bucket.address)
        assert get(other, "run", "--remote", bucket.address) == files
