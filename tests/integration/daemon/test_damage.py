"""Damage is found, named and healed, and never costs more than what it hit."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from gate import Gate
from history import check, save_series
from series import MIB, files, flip, get, noise, put, steps, weights

BASE = noise("base", 2 * MIB)


def state(step):
    return weights(base=BASE, head=noise(step, MIB // 4))


def damaged(store, *ref):
    found = store.json("verify", *ref, status=None)["damaged"]
    return sorted((entry["run"], entry["step"], entry["key"]) for entry in found)


def health(store, run):
    return [checkpoint["healthy"] for checkpoint in store.json("ls", run)]


def flip_in_pack(store, data, keep_time=False):
    """Flips a bit of a tensor; with `keep_time`, as a disk would, unseen by the filesystem."""
    for pack in files(store, "packs"):
        if (offset := pack.read_bytes().find(data[1000:1032])) >= 0:
            before = pack.stat()
            flip(pack, offset)
            if keep_time:
                os.utime(pack, ns=(before.st_atime_ns, before.st_mtime_ns))
            return pack
    raise AssertionError("the tensor is in no pack")


def lose_index(store):
    store.stop()
    (store.path / "index.db").unlink()


@pytest.fixture
def history(store):
    for step in (1, 2, 3):
        put(store, "run", state(step), "--step", step, "--metric", f"loss={1 / step}")
    store.ckpt("tag", "run@2", "good")
    store.ckpt("policy", "run", "--keep-last", 5)
    return store


def harm(index, how, chance):
    size = index.stat().st_size
    if how == "deleted":
        index.unlink()
    elif how == "replaced":
        index.write_bytes(chance.randbytes(size))
    elif how == "flipped":
        for offset in range(0, size, 4096):
            flip(index, offset + chance.randrange(4096))
    elif how == "flipped in a row":
        content = index.read_bytes()
        index.write_bytes(content.replace(b"good", b"gooe").replace(b'_last":5', b'_last":1'))
    else:
        os.truncate(index, 0 if how == "emptied" else chance.randrange(1, size))


@pytest.mark.parametrize(
    "how", ["emptied", "cut", "flipped", "flipped in a row", "deleted", "replaced"]
)
def test_a_damaged_index_is_rebuilt_with_tags_and_policy(history, how, seed):
    before = history.json("ls", "run"), history.json("policy", "run")
    history.stop()
    harm(history.path / "index.db", how, random.Random(seed))
    assert (history.json("ls", "run"), history.json("policy", "run")) == before
    history.ckpt("gc")
    assert get(history, "run@good") == state(2)
    assert damaged(history) == []


def test_an_index_from_earlier_catches_up(history):
    history.stop()
    old = (history.path / "index.db").read_bytes()
    put(history, "run", state(4), "--step", 4)
    history.ckpt("tag", "run@3", "late")
    history.ckpt("rm", "run@1")
    history.ckpt("gc")
    history.stop()
    (history.path / "index.db").write_bytes(old)
    assert steps(history, "run") == [2, 3, 4]
    assert get(history, "run@late") == state(3)
    assert damaged(history) == []


def test_a_rebuild_that_is_cut_short_loses_no_delta(store):
    states = save_series(store, "run", 4)
    assert store.json("compact")["deltas"] > 0
    lose_index(store)

    # Recovery fails on this last pack, after it has listed the others and before their deltas.
    (obstacle := store.path / "packs" / "0fffffffffffffff.pack").symlink_to("nowhere")
    assert obstacle.name in store.ckpt("ls", status=2).stderr
    obstacle.unlink()
    store.ckpt("gc")
    check(store, "run", states)


def series_with_a_delta(store):
    """Gives three states, and the pack that holds the oldest one's delta."""
    states = save_series(store, "run", 3)
    before = files(store, "packs")
    assert store.json("compact")["deltas"] == 1
    return states, min(set(files(store, "packs")) - set(before))


@pytest.mark.parametrize("kept_bytes", [0, 64], ids=["unreadable", "readable in part"])
def test_a_pack_that_fails_halfway_through_a_rebuild_is_not_taken_for_dead(store, kept_bytes):
    store.start("--compaction", "off")
    states, pack = series_with_a_delta(store)
    content = pack.read_bytes()
    lose_index(store)

    # Recovery comes to this last pack after it has listed the others and before their deltas.
    (last := store.path / "packs" / "0fffffffffffffff.pack").touch()
    with ThreadPoolExecutor() as threads, Gate(last) as listed:
        collecting = threads.submit(store.ckpt, "gc", status=None)
        listed.await_arrival()
        os.truncate(pack, kept_bytes)
    collecting.result()
    store.ckpt("gc")
    assert pack.exists()

    lose_index(store)
    pack.write_bytes(content)
    check(store, "run", states)


def test_verify_names_each_checkpoint_and_tensor_and_one_save_heals_all(history, tmp_path):
    put(history, "other", state(9), "--step", 9)
    flip_in_pack(history, BASE, keep_time=True)
    hit = [("other", 9, "base")] + [("run", step, "base") for step in (1, 2, 3)]
    assert damaged(history) == hit
    history.ckpt("verify", "run@2", status=1)
    failure = history.ckpt("get", "run", tmp_path / "out", status=2).stderr
    assert 'tensor "base"' in failure and "damaged" in failure

    lose_index(history)
    assert health(history, "run") == [False] * 3
    put(history, "run", state(4), "--step", 4)
    assert health(history, "run") + health(history, "other") == [True] * 5

    lose_index(history)
    history.ckpt("gc")
    assert damaged(history) == []
    assert get(history, "run@1") == state(1)
    assert files(history, "damage") == []


def test_a_restore_that_meets_damage_marks_it(history, tmp_path):
    flip_in_pack(history, noise(3, MIB // 4), keep_time=True)
    history.ckpt("get", "run", tmp_path / "out", status=2)
    assert health(history, "run") == [True, True, False]
    assert get(history, "run@healthy") == state(2)


@pytest.mark.parametrize("how", ["written to", "cut", "deleted"])
def test_a_save_does_not_lean_on_a_pack_that_was_touched(history, how):
    pack = flip_in_pack(history, BASE)
    if how == "cut":
        os.truncate(pack, 100_000)
    elif how == "deleted":
        pack.unlink()
    put(history, "run", state(1), "--step", 4)
    assert damaged(history) == []


def test_gc_does_not_make_a_touched_pack_look_sound(store):
    kept = noise("kept", MIB // 8)
    for step in (1, 2):
        put(store, "run", weights(kept=kept, head=noise(step, MIB // 8)), "--step", step)
    flip_in_pack(store, kept)
    store.ckpt("rm", "run@1")
    store.ckpt("gc")
    put(store, "run", data := weights(kept=kept), "--step", 3)
    assert get(store, "run") == data


def test_a_pack_without_its_table_is_salvaged(history):
    history.stop()
    for pack in files(history, "packs"):
        os.truncate(pack, pack.stat().st_size - 60)
    lose_index(history)
    history.ckpt("gc")
    assert damaged(history) == []
    assert get(history, "run@1") == state(1)


def test_a_pack_that_could_not_be_read_is_tried_again_at_the_next_start(history):
    lose_index(history)
    pack = files(history, "packs")[0]
    content = pack.read_bytes()
    pack.write_bytes(b"")
    history.ckpt("gc")
    assert not health(history, "run")[0]

    history.stop()
    pack.write_bytes(content)
    assert health(history, "run") == [True] * 3
    assert get(history, "run@1") == state(1)


@pytest.mark.parametrize("kept_bytes", [0, 64], ids=["unreadable", "readable in part"])
def test_gc_keeps_a_base_that_only_an_unreadable_pack_may_need(store, kept_bytes):
    store.path.mkdir()
    (store.path / "ckptd.conf").write_text("compaction = off\n")
    states, pack = series_with_a_delta(store)
    content = pack.read_bytes()

    lose_index(store)
    os.truncate(pack, kept_bytes)
    for step in (2, 3):
        store.ckpt("rm", f"run@{step}")
    assert "cannot be read" in store.json("gc")["warning"]
    assert "cannot be read" in store.json("status")["warnings"][0]

    lose_index(store)
    pack.write_bytes(content)
    check(store, "run", {1: states[1]})


def test_gc_goes_on_once_nothing_needs_the_unreadable_pack(history):
    lose_index(history)
    files(history, "packs")[-1].write_bytes(b"")
    history.ckpt("rm", "run@1")
    assert history.json("gc")["freed_bytes"] == 0
    history.ckpt("rm", "run@3")
    assert "warning" not in history.json("gc")
    assert not any(noise(1, MIB // 4)[:32] in pack.read_bytes() for pack in files(history, "packs"))


def test_one_flipped_bit_in_any_small_file_costs_nothing(history, seed):
    chance = random.Random(seed)
    before = history.json("ls", "run"), history.json("policy", "run")
    lose_index(history)
    for file in [*files(history, "commits"), *files(history, "runs"), history.path / "format"]:
        flip(file, chance.randrange(file.stat().st_size))
    assert (history.json("ls", "run"), history.json("policy", "run")) == before


@pytest.mark.parametrize("section", ["manifests", "commits"])
def test_an_unreadable_checkpoint_stops_the_sweep_and_not_the_daemon(history, section):
    lose_index(history)
    file = files(history, section)[0]
    content = file.read_bytes()
    file.write_bytes(bytes(len(content)))

    assert health(history, "run") == [False, True, True]
    assert [entry[0] for entry in damaged(history)] == ["run"]
    assert "run@id:1" in history.ckpt("gc", status=2).stderr
    put(history, "run", state(4), "--step", 4)

    history.stop()
    file.write_bytes(content)
    assert get(history, "run@1") == state(1)
    assert health(history, "run") == [True] * 4

    lose_index(history)
    file.write_bytes(b"")
    history.ckpt("rm", "run@id:1", "--force")
    history.ckpt("gc")
    assert damaged(history) == []


def test_a_commit_file_that_is_unreadable_for_a_while_keeps_its_manifest(history):
    history.kill()
    file = files(history, "commits")[0]
    content = file.read_bytes()
    file.write_bytes(bytes(len(content)))
    assert "run@id:1" in history.ckpt("gc", status=2).stderr

    history.stop()
    file.write_bytes(content)
    assert get(history, "run@1") == state(1)
    assert damaged(history) == []


def test_verify_writes_a_rotten_commit_file_again(history):
    file = files(history, "commits")[1]
    file.write_bytes(bytes(file.stat().st_size))
    assert damaged(history) == []
    lose_index(history)
    assert get(history, "run@good") == state(2)


def test_a_run_without_its_file_takes_its_name_from_any_commit_file(history):
    lose_index(history)
    files(history, "runs")[0].unlink()
    files(history, "commits")[0].write_bytes(b"")
    assert get(history, "run") == state(3)


def test_a_checkpoint_whose_manifest_was_lost_can_be_deleted(history):
    files(history, "manifests")[2].unlink()
    assert damaged(history) == [("run", 3, "")]
    history.ckpt("rm", "run@3")
    history.ckpt("gc")
    assert damaged(history) == []
    assert not any(noise(3, MIB // 4)[:32] in pack.read_bytes() for pack in files(history, "packs"))
