"""A daemon starts when needed, stops cleanly, and may be killed at any moment."""

import math
import random
import shutil
import signal
import struct
import subprocess
import time
import uuid

import pytest
from harness import BUILD, PATIENCE_S, Store, end_process, wait_until
from series import MIB, files, get, noise, put, steps, weights
from wire import Refused, Wire


def test_a_kill_leaves_latest_wholly_old_or_wholly_new(store, tmp_path, seed):
    chance = random.Random(seed)
    latest = weights(w=noise(0, 8 * MIB))
    began = time.monotonic()
    put(store, "run", latest, "--step", 0)
    duration = time.monotonic() - began

    source = tmp_path / "model.safetensors"
    for step in range(1, 9):
        source.write_bytes(new := weights(w=noise(step, 8 * MIB)))
        command = [BUILD / "ckpt", "put", "run", source, "--step", str(step)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as writer:
            time.sleep(chance.uniform(0, duration))
            writer.kill()
        store.kill()
        latest = new if steps(store, "run")[-1] == step else latest
        assert latest == new or writer.returncode != 0
        assert get(store, "run") == latest

    store.ckpt("verify")
    store.ckpt("rm", "--run", "run")
    store.ckpt("gc")
    for section in ("packs", "manifests", "commits", "runs", "drafts"):
        assert files(store, section) == []


def test_an_acknowledged_save_outlives_its_writer_and_a_partial_one_leaves_nothing(store):
    store.start()
    data = noise(1, 6 * MIB)
    with Wire(store) as wire:
        wire.begin("run", len(data), step=1)
        wire.send(data, last=True)
    with Wire(store) as wire:
        wire.begin("run", len(data), step=2)
        wire.send(noise(2, 5 * MIB), need=MIB)
    assert get(store, "run") == data
    wait_until(lambda: not store.json("status")["saves"], "the partial save is abandoned")
    assert steps(store, "run") == [1]
    assert files(store, "drafts") == []


def test_sigterm_finishes_saves_and_refuses_new_ones(store):
    daemon = store.start()
    data = noise(1, 2 * MIB)
    with Wire(store) as wire:
        wire.begin("run", len(data), step=1)
        wire.send(data[:MIB])
        daemon.send_signal(signal.SIGTERM)
        wait_until(lambda: not store.socket.exists(), "it stops listening")
        wire.send(data[MIB:], last=True)
        assert wire.call("wait")["checkpoint"]["complete"]
    assert daemon.wait(PATIENCE_S) == 0
    assert get(store, "run") == data


def test_a_writer_that_only_trickles_does_not_keep_a_daemon_from_stopping(store):
    daemon = store.start()
    data = noise(1, 4 * MIB)
    with Wire(store) as trickler, Wire(store) as writer:
        trickler.begin("never", 64 * MIB)
        writer.begin("run", len(data))
        daemon.send_signal(signal.SIGTERM)

        def trickle(until_s):
            trickler.send(b"x")
            return trickler.call("status")["uptime"] > until_s

        # The writer outlasts the daemon's patience with the other, by moving on in between.
        halfway_s = trickler.call("status")["uptime"] + 5
        wait_until(lambda: trickle(halfway_s), "half of that patience is spent")
        writer.send(data[: 2 * MIB])
        with pytest.raises((struct.error, ConnectionError)):
            wait_until(lambda: trickle(math.inf), "the daemon hangs up")
        writer.send(data[2 * MIB :], last=True)
        assert writer.call("wait")["checkpoint"]["complete"]
    assert daemon.wait(PATIENCE_S) == 0
    assert get(store, "run") == data
    assert len(store.json("ls")) == 1


def test_a_restart_needs_no_unlock_and_a_second_daemon_is_refused(store):
    first = store.start()
    put(store, "run", b"one")
    second = subprocess.run([BUILD / "ckptd", "--store", store.path], capture_output=True)
    assert second.returncode != 0
    assert f"process {first.pid}" in second.stderr.decode()
    assert get(store, "run") == b"one"

    store.kill()
    store.start()
    assert get(store, "run") == b"one"


def test_clients_that_start_at_once_get_one_daemon(store, tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    command = [BUILD / "ckpt", "put", "run", tmp_path / "file"]
    clients = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(12)]
    assert [client.wait(PATIENCE_S) for client in clients] == [0] * 12
    assert store.json("status")["saves_done"] == 12
    assert steps(store, "run") == list(range(12))


def test_a_daemon_started_on_demand_exits_when_idle_or_when_its_store_is_removed(store):
    store.path.mkdir()
    (store.path / "ckptd.conf").write_text("idle_exit = 1s\n")
    put(store, "run", b"data")
    wait_until(lambda: store.pid is None, "it is idle")

    (store.path / "ckptd.conf").unlink()
    assert get(store, "run") == b"data"
    pid = store.pid
    shutil.rmtree(store.path)
    end_process(pid, 0)  # no signal: it only waits


def test_a_store_works_at_any_depth(tmp_path):
    deep = Store(tmp_path.joinpath(*["d" * 200] * 5))
    try:
        put(deep, "run", b"data")
        deep.stop()
        assert get(deep, "run") == b"data"
        assert (deep.path / "index.db").stat().st_size > 0
    finally:
        deep.close()


@pytest.mark.parametrize("name", ["index.db", "reserve", "format"])
def test_a_folder_with_someone_elses_file_is_not_made_a_store(store, name):
    store.path.mkdir()
    (store.path / name).write_text("precious")
    assert "use another folder" in put(store, "run", b"data", status=2).stderr
    assert (store.path / name).read_text() == "precious"


def test_ids_are_never_reused(store):
    for step in (1, 2):
        put(store, "run", b"data", "--step", step)
    store.ckpt("rm", "run@2")
    store.stop()
    (store.path / "index.db").unlink()
    put(store, "run", b"data", "--step", 2)
    assert [checkpoint["id"] for checkpoint in store.json("ls", "run")] == [1, 3]


def test_a_resend_of_a_stored_part_is_not_stored_again(store):
    store.start()
    name = str(uuid.uuid4())
    with Wire(store) as wire:
        wire.save("run", b"data", uuid=name, step=7)
        assert wire.begin("run", 4, uuid=name, step=7) == {"durable": True, "id": 1, "step": 7}
        assert wire.call("wait")["checkpoint"]["uuid"] == name
        with pytest.raises(Refused, match="id 1 belongs to another checkpoint"):
            wire.begin("run", 4, id=1)
    assert steps(store, "run") == [7]


def test_a_checkpoint_is_complete_only_with_every_rank(store):
    store.start()
    with Wire(store) as wire:
        wire.save("run", b"old", step=1)
        attempt = {"uuid": str(uuid.uuid4()), "step": 2, "ranks": 3}
        for rank in (2, 0):
            partial = wire.save("run", b"part", rank=rank, **attempt)
        assert (partial["complete"], partial["missing_ranks"]) == (False, [1])
        assert get(store, "run") == b"old"
        assert wire.save("run", b"part", rank=1, **attempt)["complete"]
    assert store.json("ls")[0]["newest_step"] == 2
