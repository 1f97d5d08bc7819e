"""Older checkpoints become short chains of deltas, and the space of a deleted base comes back."""

import random
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import BUILD, PATIENCE_S, wait_until
from history import (
    CHUNK_ELEMENTS,
    Chunks,
    bfloat16,
    check,
    digests,
    drift,
    pack_bytes,
    safetensors,
    save,
    save_series,
)
from series import files, flip, steps
from wire import Wire

QUIET_S = 5


def lose_index(store):
    store.stop()
    (store.path / "index.db").unlink()


def test_a_long_run_shrinks_in_chains_at_most_four_deep(store):
    states = save_series(store, "run", 21)
    before = pack_bytes(store)
    done = store.json("compact", "run")
    assert done["freed_bytes"] == before - pack_bytes(store) > before * 0.3
    chunks = Chunks(store)
    assert chunks.whole_steps(states) == [16, 20, 21]
    assert chunks.deepest() == 4

    store.ckpt("compact", "--all")
    lose_index(store)
    check(store, "run", states)
    chunks = Chunks(store)
    assert chunks.whole_steps(states) == [16, 21]
    assert chunks.deepest() == 4


def test_compacting_after_each_save_does_each_chunk_once(store):
    weight, chance = drift(0), np.random.default_rng(1)
    states, deltas, unchanged = {}, 0, 0
    for step in range(1, 12):
        moment = chance.normal(0, 1, 1 << 14).astype("f4")
        states[step] = {"weight": next(weight)}
        save(store, "run", step, states[step] | {"moment": moment})
        done = store.json("compact")
        deltas, unchanged = deltas + done["deltas"], unchanged + done["unchanged"]
        if step % 4 == 0:
            store.stop()
    assert Chunks(store).whole_steps(states) == [8, 10, 11]
    assert (deltas, unchanged) == (8, 9)


def test_tensors_are_matched_across_files_by_key_and_order(store, tmp_path):
    shards = [drift(n, size=CHUNK_ELEMENTS + 5000) for n in range(2)]
    for step in range(1, 4):
        (folder := tmp_path / str(step)).mkdir()
        for n, shard in enumerate(shards):
            state = {"weight": next(shard), f"only-{step}": next(drift([step, n]))}
            (folder / f"{step}-shard-{n}.safetensors").write_bytes(safetensors(state))
        store.ckpt("put", "run", folder)
    done = store.json("compact")
    assert (done["deltas"], done["unchanged"]) == (4, 0)
    store.ckpt("verify")


def test_each_ranks_part_rests_on_that_ranks_and_only_complete_checkpoints_count(store):
    """The ranks' tensors look alike, arrive in either order, and one attempt is never finished."""
    shards, states = [drift(rank) for rank in range(2)], {}
    store.start()
    with Wire(store) as wire:
        for step, ranks in enumerate([(0, 1), (1, 0), (0, 1), (1,)], 1):
            states[step] = {rank: next(shards[rank]) for rank in ranks}
            attempt = {"uuid": str(uuid.uuid4()), "step": step, "ranks": 2}
            for rank, shard in states[step].items():
                wire.save("run", shard.tobytes(), floats=True, rank=rank, **attempt)
    store.ckpt("compact")
    store.ckpt("verify")
    chunks = Chunks(store)
    assert chunks.whole_steps(states) == [2, 3, 4]
    for rank, shard in states[1].items():
        assert [chunks.rows[digests(shard)[0]]["base"]] == digests(states[2][rank])


def test_no_chunk_of_any_runs_newest_two_becomes_a_delta(store):
    states = save_series(store, "run", 5)
    states[6] = save(store, "run", 6, states[2])
    save(store, "fork", 1, states[1])
    store.ckpt("compact", "run")
    assert {1, 2, 5, 6} <= set(Chunks(store).whole_steps(states)) - {3}
    store.ckpt("compact", "run", "--all")
    chunks = Chunks(store)
    assert chunks.is_whole(states[1]) and not chunks.is_whole(states[3])
    check(store, "run", states)


@pytest.mark.parametrize("rebuilt", [False, True])
def test_deleting_the_newest_makes_the_next_two_whole(store, rebuilt):
    states = save_series(store, "run", 8)
    store.ckpt("compact")
    assert Chunks(store).whole_steps(states) == [4, 6, 7, 8]
    for step in (8, 7):
        store.ckpt("rm", f"run@{step}")
        del states[step]
    if rebuilt:
        lose_index(store)
    store.ckpt("gc")
    assert Chunks(store).whole_steps(states) == [4, 5, 6]
    check(store, "run", states)


def test_a_compaction_under_way_spares_what_a_deletion_makes_newest(store):
    weight = drift(0)
    states = {step: {"weight": next(weight)} for step in range(1, 25)}
    store.start()
    with Wire(store) as wire, ThreadPoolExecutor() as threads:
        for step, state in states.items():
            wire.save("run", state["weight"].tobytes(), floats=True, step=step)
        packs = files(store, "packs")
        compacting = threads.submit(store.ckpt, "compact")
        wait_until(lambda: files(store, "packs") != packs, "it has begun")
        for step in (24, 23):
            wire.call("remove", run="run", which=str(step))
        wire.call("gc")
        compacting.result()
    store.ckpt("gc")
    store.ckpt("verify")
    chunks = Chunks(store)
    assert chunks.is_whole(states[21]) and chunks.is_whole(states[22])


@pytest.mark.parametrize("rounded", [bfloat16, lambda master: master.astype("f2")])
def test_a_copy_is_stored_as_its_masters_rounding_until_that_is_thinned(store, rounded):
    master = drift(0, size=CHUNK_ELEMENTS + 5000, pace=2e-5)
    states = {}
    for step in range(1, 6):
        weight = next(master)
        states[step] = save(store, "run", step, {"copy": rounded(weight), "master": weight})
    assert store.json("compact", "--all")["roundings"] == 10
    check(store, "run", states)

    before = pack_bytes(store)
    said = store.json("prune", "run", "--thin", "master*:1")["freed_bytes"]
    assert said == pytest.approx(before - pack_bytes(store), abs=before * 0.12)
    assert not Chunks(store).unused()
    assert store.json("compact")["deltas"] == 6
    for step in range(1, 5):
        del states[step]["master"]
    check(store, "run", states)


@pytest.mark.parametrize("step", [1, 4, 8, 11])
def test_deleting_a_base_frees_about_what_ls_said(store, step):
    states = save_series(store, "run", 11)
    store.ckpt("compact")
    before = pack_bytes(store)
    said = store.json("ls", "run")[step - 1]["freed_bytes"]
    store.ckpt("rm", f"run@{step}")
    store.ckpt("gc")
    freed = before - pack_bytes(store)
    assert freed > 0 and said == pytest.approx(freed, rel=0.25)
    chunks = Chunks(store)
    assert not chunks.unused() and chunks.deepest() <= 4
    del states[step]
    check(store, "run", states)


def test_a_runs_size_and_its_cap_follow_compaction(store):
    states = save_series(store, "run", 10)
    [before] = store.json("ls")
    freed = store.json("compact")["freed_bytes"]
    [after] = store.json("ls")
    assert before["stored_bytes"] - after["stored_bytes"] == pytest.approx(freed, rel=0.02)

    store.ckpt("tag", "run@1", "first")
    cap = after["stored_bytes"] * 6 // 10
    store.ckpt("prune", "run", "--max-size", cap)
    assert cap * 0.8 < store.json("ls")[0]["stored_bytes"] <= cap
    check(store, "run", {step: states[step] for step in steps(store, "run")})


def test_what_retention_will_soon_take_is_left_alone(store):
    store.ckpt("policy", "run", "--keep-last", 3, "--keep-every", 4)
    states = save_series(store, "run", 11)
    assert store.json("compact")["deltas"] == 1
    assert Chunks(store).whole_steps({n: states[n] for n in steps(store, "run")}) == [8, 9, 10, 11]


def test_damage_to_a_base_is_named_in_its_dependants_and_healed_by_a_save(store):
    states = save_series(store, "run", 6)
    store.ckpt("compact")
    row = Chunks(store).rows[digests(states[4]["weight"])[0]]
    flip(store.path / "packs" / f"{row['pack']:016x}.pack", row["offset"] + 1000)

    damaged = store.json("verify", status=1)["damaged"]
    assert [(entry["step"], entry["key"]) for entry in damaged] == [
        (step, "weight") for step in (1, 2, 3, 4)
    ]
    assert "weight" in store.ckpt("get", "run@1", store.path.parent / "out", status=2).stderr
    store.ckpt("compact", "--all")
    states[7] = save(store, "run", 7, states[4])
    assert not any(checkpoint["damaged"] for checkpoint in store.json("ls", "run"))
    check(store, "run", states)


def test_compaction_reports_the_damage_that_it_meets(store):
    states = save_series(store, "run", 5)
    store.stop()
    flip(files(store, "packs")[1], 1000)
    store.ckpt("compact")
    assert [c["step"] for c in store.json("ls", "run") if c["damaged"]] == [2]
    del states[2]
    check(store, "run", states)


def test_a_store_at_its_limit_is_left_as_it_is(store):
    states = save_series(store, "run", 5)
    store.stop()
    store.start("--max-size", pack_bytes(store))
    done = store.json("compact")
    assert "no room" in done["warning"] and done["deltas"] == 0
    check(store, "run", states)


def test_a_daemon_compacts_by_itself_but_not_while_a_save_is_open(store):
    store.start()
    with Wire(store) as saver, Wire(store) as watcher:
        saver.begin("other", 4)
        states = save_series(store, "run", 3)
        before, overdue = pack_bytes(store), watcher.call("status")["uptime"] + QUIET_S + 2
        wait_until(lambda: watcher.call("status")["uptime"] >= overdue, "compaction is overdue")
        assert pack_bytes(store) == before
        saver.send(b"done", last=True)
        wait_until(
            lambda: watcher.call("status")["stored_bytes"] < before * 0.9, "it has compacted"
        )
    check(store, "run", states)


@pytest.mark.parametrize("setting, whole", [("on", [4, 5]), ("off", [1, 2, 3, 4, 5])])
def test_a_daemon_compacts_before_it_exits_idle_unless_told_not_to(store, setting, whole):
    states = save_series(store, "run", 5)
    store.stop()
    assert store.start("--idle-exit", "1s", "--compaction", setting).wait(PATIENCE_S) == 0
    assert Chunks(store).whole_steps(states) == whole


def test_a_deleted_base_is_freed_in_the_background_even_with_compaction_off(store):
    states = save_series(store, "run", 6)
    store.ckpt("compact")
    store.ckpt("rm", "run@4")
    store.stop()
    assert store.start("--idle-exit", "1s", "--compaction", "off").wait(PATIENCE_S) == 0
    assert not Chunks(store).unused()
    del states[4]
    check(store, "run", states)


def test_compaction_runs_beside_saves_restores_and_deletions(store, seed):
    """Old weights keep coming back as the newest, just as they are being made deltas."""
    chance = random.Random(seed)
    store.start()
    states = save_series(store, "run", 6, size=CHUNK_ELEMENTS)

    def train():
        for step in range(7, 25):
            states[step] = save(store, "run", step, states[chance.choice(list(states))])
            old, read = chance.sample(list(states), 2)
            if step % 3 == 0:
                store.ckpt("rm", f"run@{old}")
                del states[old]
            check(store, "run", {read: states[read]})

    with ThreadPoolExecutor() as threads:
        training = threads.submit(train)
        while not training.done():
            store.ckpt("compact")
        training.result()
    store.ckpt("gc")
    chunks = Chunks(store)
    assert chunks.deepest() <= 4
    assert all(chunks.is_whole(states[step]) for step in list(states)[-2:])
    check(store, "run", states)


def test_a_kill_at_any_moment_loses_only_work(store, seed):
    chance = random.Random(seed)
    weight = drift(seed, size=CHUNK_ELEMENTS + 5000)
    states = {}
    for step in range(1, 17):
        master = next(weight)
        states[step] = save(store, "run", step, {"copy": bfloat16(master), "master": master})

    for _ in range(8):
        store.ckpt("rm", f"run@{(step := chance.choice(list(states)))}")
        del states[step]
        packs, changes = files(store, "packs"), chance.randrange(1, 5)
        command = [BUILD / "ckpt", "compact", *chance.choice([[], ["--all"]])]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
            while changes and client.poll() is None:
                changes -= packs != (packs := files(store, "packs"))
                time.sleep(0.0005)
            client.kill()
            store.kill()
        if chance.random() < 0.5:
            store.kill()
            (store.path / "index.db").unlink()
        store.ckpt("verify")
        assert Chunks(store).deepest() <= 4

    store.ckpt("compact", "--all")
    assert not Chunks(store).unused()
    check(store, "run", states)


class Mill:
    """Does things to two runs that share tensors, and remembers what each checkpoint holds."""

    def __init__(self, store, seed):
        self.store, self.chance = store, random.Random(seed)
        self.sources = [drift([seed, n], size=4096, pace=2e-5) for n in range(3)]
        self.states, self.thinned, self.step = {}, set(), 0
        self.seen = [[next(source)] for source in self.sources]
        self.relaxed = False

    def tensor(self, n):
        """Mostly it moves on; sometimes it is frozen, or goes back."""
        if (luck := self.chance.random()) < 0.8:
            self.seen[n].append(next(self.sources[n]))
        return self.seen[n][-1] if luck < 0.9 else self.chance.choice(self.seen[n])

    def save(self):
        self.step += 1
        master = self.tensor(0)
        state = {"copy": bfloat16(master), "master": master}
        names = self.chance.choice(["ab"] * 9 + ["ba"])
        state |= {name: self.tensor(n) for n, name in enumerate(names, 1)}
        run = self.chance.choice(["main"] * 4 + ["fork"])
        self.states[run, self.step] = save(self.store, run, self.step, state)

    def delete(self):
        run, step = self.chance.choice(list(self.states))
        self.store.ckpt("rm", f"{run}@{step}")
        del self.states[run, step]

    def thin(self):
        rule = f"master*:{self.chance.randrange(1, 8)}"
        for run in self.store.json("prune", "--thin", rule)["runs"]:
            self.thinned |= {checkpoint["step"] for checkpoint in run["checkpoints"]}

    def compact(self):
        self.store.ckpt("compact")

    def compact_all(self):
        self.store.ckpt("compact", "--all")
        self.relaxed = True

    def gc(self):
        self.store.ckpt("gc")
        chunks = Chunks(self.store)
        assert chunks.deepest() <= 4 and not chunks.unused()
        for run in () if self.relaxed else ("main", "fork"):
            for key in [key for key in self.states if key[0] == run][-2:]:
                assert chunks.is_whole(self.kept(key)), key

    def measure(self):
        """A run's size is that of its manifests, and of each chunk that it uses."""
        sizes = {run["run"]: run["stored_bytes"] for run in self.store.json("ls")}
        chunks = Chunks(self.store)
        for run, size in sizes.items():
            paths = [
                self.store.path / f"manifests/{n:016x}.manifest" for n in chunks.manifests(run)
            ]
            manifests = b"".join(path.read_bytes() for path in paths)
            used = [row["footprint"] for digest, row in chunks.rows.items() if digest in manifests]
            assert size == len(manifests) + sum(used)

    def rebuild(self):
        lose_index(self.store)
        self.store.ckpt("verify")
        assert Chunks(self.store).deepest() <= 4

    def kept(self, key):
        dropped = "master" if key[1] in self.thinned else None
        return {name: tensor for name, tensor in self.states[key].items() if name != dropped}

    def check(self):
        for run, step in self.states:
            check(self.store, run, {step: self.kept((run, step))})


@pytest.mark.parametrize("with_all", [False, True])
def test_any_order_of_work_restores_every_checkpoint_and_ends_empty(store, seed, with_all):
    mill = Mill(store, seed)
    odds = {mill.save: 12, mill.delete: 3, mill.thin: 1, mill.compact: 4, mill.gc: 2}
    odds |= {mill.measure: 2, mill.rebuild: 1, mill.compact_all: with_all}
    for turn in range(1, 81):
        [act] = mill.chance.choices(list(odds), list(odds.values())) if mill.states else [mill.save]
        act()
        if act not in (mill.save, mill.measure, mill.rebuild):
            store.ckpt("verify")
        if turn % 40 == 0:
            mill.check()

    while mill.states:
        mill.delete()
        if mill.chance.random() < 0.25:
            mill.gc()
            store.ckpt("verify")
    store.ckpt("gc")
    assert files(store, "packs") == files(store, "manifests") == []
    assert not Chunks(store).rows
