"""Checkpoints on a remote that refer to, or are deltas on, the ones before them."""

import itertools
import json
import threading
import time
from hashlib import sha256

import ckptd
import numpy as np
import pytest
from command_line import put
from harness import PATIENCE_S
from remotes import Folder, assert_whole, flipped, get, listed, start, tensors, weights
from s3_server import Gate, asks, refusal

KIB = 1024


def fine_tuning(count, elements=100_000, frozen=0, seed=1):
    """By step, the files of weights that drift in their low bits, beside any that never change."""
    chance, files = np.random.default_rng(0), {}
    moving, base = weights(seed, 2)[:elements].copy(), weights(2, 2)[:frozen]
    for step in range(1, count + 1):
        moving.view(np.int32)[:] += chance.integers(-20, 20, elements, np.int32)
        files[step] = tensors(moving=moving, **{"base": base} if frozen else {})
    return files


def push_each(store, remote, files):
    """Gives the bytes that each push sent."""
    sent = {}
    for step in files:
        put(store, "run", step, files=files[step])
        sent[step] = store.json("push", "run", remote.address)["transferred_bytes"]
    return sent


def size_of(remote):
    return sum(len(remote.read(key)) for key in remote.keys(".part"))


def assert_no_leak(remote):
    needed = set()
    for key in remote.keys(".commit"):
        parts = json.loads(remote.read(key)[16:-32])["parts"]
        names = [name for part in parts for name in (part["name"], *part.get("sources", ()))]
        needed |= {key, *(f"run/parts/{name}" for name in names)}
    assert (set(remote.keys()), remote.unfinished()) == (needed, [])


def steps_of(store, remote):
    return [checkpoint["step"] for checkpoint in listed(store, remote)]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "remote")


def test_only_the_difference_travels_and_no_pull_reads_twice_a_whole_copy(store, other, remote):
    files = fine_tuning(9)
    sent = push_each(store, remote, files)
    assert all(sent[step] < sent[1] / 2 for step in range(2, 10)), sent
    assert size_of(remote) == sum(sent.values())
    for step in files:
        assert other.json("pull", f"run@{step}", remote.address)["transferred_bytes"] <= sent[step]
        assert get(other, f"run@{step}") == files[step]
    for step in files:
        other.ckpt("rm", "--run", "run")
        other.ckpt("gc")
        pulled = other.json("pull", f"run@{step}", remote.address)["transferred_bytes"]
        assert sent[1] * 0.99 < pulled <= 2 * sent[1]
        assert get(other, f"run@{step}") == files[step]


def test_a_store_that_keeps_one_checkpoint_still_sends_a_frozen_base_once(store, folder):
    files = fine_tuning(12, elements=10_000, frozen=300_000)
    put(store, "run", 0)
    store.ckpt("policy", "run", "--keep-last", 1)
    sent = push_each(store, folder, files)
    assert all(sent[step] < sent[1] / 20 for step in range(2, 13)), sent
    assert_whole(store, folder, files)


def test_a_small_constant_keeps_no_large_part_from_being_pruned(store, folder):
    constant = weights(0, 1)[:20_000]
    files = {step: tensors(w=weights(step, 2), constant=constant) for step in (1, 2)}
    push_each(store, folder, files)
    store.ckpt("prune", "--remote", folder.address, "--keep-last", 1)
    assert len(folder.keys(".part")) == 1


def test_pruning_and_removing_free_space_and_break_nothing_that_stays(store, folder):
    files = fine_tuning(8, frozen=100_000)
    whole = push_each(store, folder, files)[1]
    for command, left in [
        (("rm", "run@1", "run@2"), [3, 4, 5, 6, 7, 8]),
        (("prune", "--keep-last", 4), [5, 6, 7, 8]),
        (("rm", "run@8"), [5, 6, 7]),
        (("prune", "--keep-last", 1), [7]),
    ]:
        store.ckpt(*command, "--remote", folder.address)
        assert steps_of(store, folder) == left
        assert_whole(store, folder, files)
        assert_no_leak(folder)
        (run,) = store.json("ls", "--remote", folder.address)
        assert run["stored_bytes"] == size_of(folder)
    assert size_of(folder) <= 2 * whole
    store.ckpt("rm", "run@7", "--remote", folder.address)
    assert folder.keys() == []


def test_a_cap_counts_a_shared_part_once(store, folder):
    whole = push_each(store, folder, fine_tuning(4, elements=10_000, frozen=300_000))[1]
    store.ckpt("prune", "--remote", folder.address, "--max-size", whole * 3 // 2)
    assert steps_of(store, folder) == [1, 2, 3, 4]


def test_a_mirror_takes_no_more_than_whole_copies_and_one_base(store, folder):
    files, mirrored = fine_tuning(15), store.env | {"CKPT_MIRROR": folder.address}
    whole = push_each(store, Folder(folder.path.with_name("plain")), {1: files[1]})[1]
    store.ckpt("policy", "run", "--keep-last", 2, "--keep-every", 4)
    for step in range(2, 16):
        put(store, "run", step, files=files[step], env=mirrored)
        assert size_of(folder) <= (len(steps_of(store, folder)) + 1.01) * whole
    assert steps_of(store, folder) == [4, 8, 12, 14, 15]
    assert_whole(store, folder, files)


def test_a_prune_by_hand_names_the_push_that_frees_what_sharing_has_left(store, folder):
    runs = itertools.chain(*(fine_tuning(3, seed=seed).values() for seed in range(3)))
    files = dict(enumerate(runs, 1))
    whole = push_each(store, folder, files)[1]
    prune = "prune", "--remote", folder.address, "--keep-every", 3
    said = store.ckpt(*prune).stderr
    assert size_of(folder) > 4 * whole and "`ckpt push --force` of id:3" in said
    for step in 3, 6:
        store.ckpt("push", f"run@{step}", folder.address, "--force")
    assert store.ckpt(*prune).stderr == "" and size_of(folder) < 4 * whole


def test_a_removed_checkpoint_can_return_though_its_part_has_outlived_its_base(store, folder):
    a, b, c, d = (weights(seed, 1)[:50_000] for seed in range(4))
    files = {1: tensors(x=a, y=b[:100]), 2: tensors(x=a, y=c), 3: tensors(x=d, y=c)}
    push_each(store, folder, files)
    store.ckpt("rm", "run@1", "run@2", "--remote", folder.address)
    assert [key[19] for key in folder.keys(".part")] == ["2", "3"]
    store.ckpt("push", "run@2", folder.address)
    assert steps_of(store, folder) == [2, 3]
    assert_whole(store, folder, files)
    store.ckpt("rm", "run@2", "run@3", "--remote", folder.address)
    assert folder.keys() == []


@pytest.mark.unsanitized("loads libckpt into Python")
def test_a_mirror_prunes_a_base_that_was_pushed_again_behind_its_back(store, folder):
    state = {"w": weights(0, 1)[:50_000]}
    with ckptd.Run("run", keep_last=3, mirror=folder.address) as run:
        for step in range(1, 6):
            run.save(step, state)
            run.wait()
            if step == 3:
                store.ckpt("push", "run@1", folder.address, "--force")
    assert steps_of(store, folder) == [3, 4, 5]


def rot(remote, key, share):
    data = remote.read(key)
    remote.write(key, flipped(data, int(len(data) * share)))


def spoilt(store, *args):
    found = json.loads(store.ckpt("verify", "--json", *args, status=1).stdout)["damaged"]
    return {each["step"]: each["key"] for each in found}


def test_damage_to_a_base_names_every_checkpoint_that_it_spoils_and_a_push_mends_each(
    store, remote
):
    files = fine_tuning(3, frozen=100_000)
    files[4] = tensors(moving=weights(9, 1)[:100_000], base=weights(2, 2)[:100_000])
    push_each(store, remote, files)
    assert store.json("verify", "--remote", remote.address)["checkpoints"] == 4
    rot(remote, min(remote.keys(".part")), 0.25)

    assert spoilt(store, "run@3", "--remote", remote.address) == dict.fromkeys([1, 2, 3], "moving")
    assert [each["damaged"] for each in listed(store, remote)] == [True, True, True, False]
    for step in 1, 2, 3:
        store.ckpt("push", f"run@{step}", remote.address)
    store.ckpt("verify", "run", "--remote", remote.address)
    assert_whole(store, remote, files)
    store.ckpt("prune", "--remote", remote.address, "--keep-last", 1)
    assert len(remote.keys(".commit")) == 1


def test_a_base_that_is_gone_is_named_and_nothing_builds_on_it(store, folder):
    files = fine_tuning(4, frozen=100_000)
    push_each(store, folder, {step: files[step] for step in (1, 2, 3)})
    folder.delete(min(folder.keys(".part")))
    assert list(spoilt(store, "--remote", folder.address)) == [1, 2, 3]
    assert "damaged" in store.ckpt("pull", "run", folder.address, status=2).stderr
    push_each(store, folder, {4: files[4]})
    assert get(store, "run@4", "--remote", folder.address) == files[4]


def test_verify_names_a_run_whose_only_commit_is_garbled(store, folder):
    push_each(store, folder, fine_tuning(1))
    rot(folder, *folder.keys(".commit"), 0.5)
    assert "0000000001.commit" in store.ckpt("verify", "--remote", folder.address, status=1).stdout


def test_a_mark_of_damage_goes_once_the_bytes_are_back(store, folder):
    push_each(store, folder, fine_tuning(2))
    key = min(folder.keys(".part"))
    rot(folder, key, 0.5)
    assert list(spoilt(store, "--remote", folder.address)) == [1, 2]
    rot(folder, key, 0.5)
    store.ckpt("verify", "--remote", folder.address)
    assert not any(each["damaged"] for each in listed(store, folder))


def test_pushes_notice_that_a_frozen_base_has_rotted(store, folder):
    """Each reads back a share of it. All of it is rotten here, so the first push must notice."""
    base = {f"w{index}": weights(index, 1)[:1000] for index in range(64)}
    push_each(store, folder, {1: tensors(**base)})
    (key,) = folder.keys(".part")
    data = folder.read(key)
    folder.write(key, data[: 12 * KIB] + bytes(len(data) - 12 * KIB))
    push_each(store, folder, {2: tensors(**base)})
    assert get(store, "run@2", "--remote", folder.address) == tensors(**base)


class Race:
    """Steps 1 and 2 are on the remote, the second as a delta. The store also has 3 and 4."""

    def __init__(self, store, bucket, proxy):
        self.store, self.bucket, self.proxy = store, bucket, proxy
        self.files, self.steps = fine_tuning(4, elements=40_000), {}
        push_each(store, bucket, {step: self.files[step] for step in (1, 2)})
        for step in 3, 4:
            put(store, "run", step, files=self.files[step])
        self.before = {key: bucket.read(key) for key in bucket.keys("")}
        assert len(self.before[max(self.before)]) < len(self.before[min(bucket.keys(".part"))]) / 2

    def at_each_request(self, *command):
        """Gives the command's process, held before each of its requests in turn."""
        for number in itertools.count():
            self.gate, self.served = Gate(lambda _: True), threading.Event()
            self.proxy.handle = only_request(number, self.hold)
            process = start(self.store, *command)
            threading.Thread(
                target=lambda p=process, g=self.gate: (p.wait(), g.reached.set())
            ).start()
            self.gate.wait()
            if not self.gate.lock.locked():
                assert process.communicate()[1] == "" and number > 5
                return
            yield process

    def hold(self, request):
        try:
            return self.gate(request)
        finally:
            self.served.set()

    def release(self):
        self.gate.opened.set()
        assert self.served.wait(PATIENCE_S)

    def finish(self, process):
        self.release()
        said = process.communicate(timeout=PATIENCE_S)[1]
        assert process.returncode == 0, said

    def state(self):
        """The remote's names and bytes, less the random digits of new names. Those also decide the
        digest that ends a commit."""
        keys = self.bucket.keys()
        state = repr(self.bucket.unfinished()).encode()
        for key in keys:
            data = self.bucket.read(key)
            is_sealed = key.endswith(".commit") and sha256(data[:-32]).digest() == data[-32:]
            state += key.encode() + (data[:-32] if is_sealed else data)
        for index, key in enumerate(sorted(set(keys) - set(self.before))):
            if key.endswith((".part", ".sweep")):
                state = state.replace(key.split(".")[-2][-12:].encode(), b"%d" % index)
        return state

    def outcome(self):
        """Checks the remote, puts it back as it was, and gives the steps that it had. Most requests
        change nothing, so a state is checked only when it is first seen."""
        if (state := self.state()) not in self.steps:
            checkpoints = listed(self.store, self.bucket)
            self.steps[state] = [each["step"] for each in checkpoints]
            assert not any(each["damaged"] for each in checkpoints)
            assert_whole(self.store, self.bucket, self.files)
            self.store.ckpt("push", "run@4", self.bucket.address)
            self.store.ckpt("prune", "--remote", self.bucket.address, "--keep-last", 1)
            assert_no_leak(self.bucket)
        keys = set(self.bucket.keys())
        for key in keys - set(self.before):
            self.bucket.delete(key)
        for key in set(self.before) - keys:
            self.bucket.write(key, self.before[key])
        return self.steps[state]


def only_request(number, handle):
    counter = itertools.count()
    return lambda request: handle(request) if next(counter) == number else request.forward()


@pytest.fixture
def race(store, bucket, proxy):
    return Race(store, bucket, proxy)


def test_a_push_keeps_its_bases_or_does_without_them_when_they_are_removed(store, bucket, race):
    for push in race.at_each_request("push", "run@3", bucket.address):
        store.ckpt("rm", "run@2", "run@1", "--remote", bucket.address)
        race.finish(push)
        assert race.outcome() == [3]


def test_a_removal_spares_the_bases_of_a_push_that_comes_between_its_requests(store, bucket, race):
    for removal in race.at_each_request("rm", "run@2", "--remote", bucket.address):
        store.ckpt("push", "run@3", bucket.address)
        race.finish(removal)
        assert race.outcome() == [1, 3]


def test_a_push_that_is_killed_at_any_request_loses_and_leaks_nothing(store, bucket, race):
    for push in race.at_each_request("push", "run@3", bucket.address):
        push.kill()
        push.communicate()
        race.release()
        assert race.outcome()[:2] == [1, 2]


def test_a_push_that_is_refused_any_request_loses_and_leaks_nothing(store, bucket, race):
    refused = []

    def refuse(request):
        refused.append(request)
        return refusal(403, "AccessDenied")

    for number in itertools.count():
        race.proxy.handle = only_request(number, refuse)
        done = store.ckpt("push", "run@3", bucket.address, status=None)
        if len(refused) == number:
            assert done.returncode == 0 and number > 5
            break
        assert {1, 2, *[3] * (done.returncode == 0)} <= set(race.outcome())


def test_a_tag_never_takes_the_newest_for_removed_because_its_base_is(store, bucket, race):
    notice, commit = Gate(asks("put", ".sweep")), Gate(asks("put", ".commit"))
    reread = Gate(lambda request: notice.opened.is_set() and asks("get", ".commit")(request))
    race.proxy.handle = notice
    removal = start(store, "rm", "run@2", "--remote", bucket.address)
    notice.wait()
    bucket.write(key := "run/commits/0000000002.commit", race.before[key])
    store.ckpt("push", "run@3", bucket.address)
    bucket.delete(key)

    race.proxy.handle = lambda request: commit(request, reread)
    tagging = start(store, "tag", "run@3", "best-yet", "--remote", bucket.address)
    commit.wait()
    notice.opened.set()
    reread.wait()
    commit.opened.set()
    said = tagging.communicate(timeout=PATIENCE_S)[1]
    reread.opened.set()
    removal.communicate(timeout=PATIENCE_S)
    assert steps_of(store, bucket) == [1, 3] and "try again" in said
    assert_whole(store, bucket, race.files)


def test_verify_takes_no_checkpoint_that_is_pruned_meanwhile_for_damaged(store, bucket, race):
    store.ckpt("push", "run@3", bucket.address, "--force")
    race.proxy.handle = gate = Gate(asks("get", "1.commit"), after=True)
    verifying = start(store, "verify", "run", "--remote", bucket.address)
    gate.wait()
    store.ckpt("prune", "--remote", bucket.address, "--keep-last", 1)
    gate.opened.set()
    assert verifying.communicate(timeout=PATIENCE_S) and verifying.returncode == 0


def test_a_prune_spares_what_a_follower_takes_after_its_listing(store, bucket, race):
    race.proxy.handle = gate = Gate(
        lambda request: request.query.get("prefix", "").endswith("parts/"), after=True
    )
    pruning = start(store, "prune", "run", "--remote", bucket.address, "--keep-last", 1)
    gate.wait()
    bucket.write(f"run/parts/0000000001.{int(time.time()) + 600}.00.hold", b"")
    gate.opened.set()
    assert pruning.communicate(timeout=PATIENCE_S)[1] == "" and steps_of(store, bucket) == [1, 2]


def test_a_second_store_follows_each_step_and_fetches_only_its_difference(store, other, remote):
    files = fine_tuning(4)
    sent = push_each(store, remote, {1: files[1]})
    with start(other, "pull", "run", remote.address, "--follow", "--json") as following:
        try:
            for step in files:
                sent |= push_each(store, remote, {step: files[step]} if step > 1 else {})
                pulled = json.loads(following.stdout.readline())
                assert pulled["step"] == step and pulled["transferred_bytes"] <= sent[step]
                assert get(other, "run") == files[step]
        finally:
            following.terminate()
    assert (
        "already has"
        in other.ckpt("pull", "run", remote.address, "--follow", "--timeout", 1).stdout
    )


def test_a_follower_passes_over_a_damaged_checkpoint_and_says_so(store, other, folder):
    push_each(store, folder, fine_tuning(1))
    rot(folder, *folder.keys(".part"), 0.5)
    done = other.ckpt("pull", "run", folder.address, "--follow", "--timeout", 1)
    assert "passed over run@1" in done.stderr
