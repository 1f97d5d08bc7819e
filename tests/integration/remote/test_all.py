"""push --all and pull --all, for one user. tests/python/test_node_move.py has several."""

import pytest
from command_line import put, save_described, steps
from operating import AWKWARD, save_rollback
from remotes import Folder, fails, flipped, get
from wire import Wire


@pytest.fixture
def backup(tmp_path):
    return Folder(tmp_path / "backup")


def contents(store):
    queries = ["run, policy FROM runs", "* FROM checkpoints", "* FROM tags", "* FROM metrics"]
    return [sorted(map(str, store.json("sql", f"SELECT {query}"))) for query in queries]


def test_a_restore_is_the_store_as_it_was_at_the_last_push(store, other, backup):
    store.start()
    other.start("--default-policy", "--keep-last 1")
    with Wire(store) as wire:
        save_rollback(wire, "rolled back")
        for name in [*AWKWARD[2:], "~root", "made"]:
            wire.save(name, name.encode())
        for step in 1, 2, 2, 3, 4, 5:
            wire.save("gpt", bytes(step), step=step, tags=["old"], policy={"keep_within": 999})
    store.ckpt("policy", "gpt", "--unset")
    store.ckpt("policy", "made", "--keep-last", 7)
    store.ckpt("push", "--all", backup.address)

    for change in [
        "rm gpt@3 gpt@5 --force",
        "tag gpt@4 old --delete",
        "tag gpt@4 release",
        "tag gpt@1 release",
        "policy made --unset",
    ]:
        store.ckpt(*change.split())
    assert store.json("push", "--all", backup.address)["transferred_bytes"] == 0
    assert get(store, "gpt@1", "--remote", backup.address) == get(store, "gpt@1")
    other.ckpt("pull", "--all", backup.address)
    assert other.json("policy", "gpt")["source"] == "default"
    other.stop()
    assert contents(other) == contents(store)
    assert get(other, "gpt@release") == get(store, "gpt@1")

    # A second restore leaves alone what has been changed since.
    other.ckpt("policy", "gpt", "--keep-all")
    other.ckpt("tag", "gpt@1", "old", "--delete")
    before = contents(other)
    assert other.json("pull", "--all", backup.address)["transferred_bytes"] == 0
    assert contents(other) == before


def test_what_was_pushed_after_the_last_listing_comes_too(store, other, backup):
    put(store, "gpt", 1)
    store.ckpt("push", "--all", backup.address)
    store.ckpt("policy", "gpt", "--keep-last", 5)
    for run in "gpt", "by hand":
        put(store, run, 2)
        store.ckpt("push", run, backup.address)
    other.ckpt("pull", "--all", backup.address)
    assert contents(other) == contents(store)


def test_a_run_that_cannot_be_copied_is_named_and_the_others_go_on(store, other, backup):
    assert "has no runs" in fails(other, "pull", "--all", backup.address, status=3)
    for run in "clash", "rotten", "sound":
        for step in 1, 2, 3:
            put(store, run, step, files={"file": f"{run} {step}".encode()})
    store.ckpt("rm", "clash@1")
    save_described(store, "sound", step=4, ranks=2)
    store.ckpt("push", "--all", backup.address)

    # The two runs have no id in common, so nothing else would keep them from being mixed.
    put(other, "clash", 100)
    assert "different runs" in fails(other, "push", "--all", backup.address)
    part = next(key for key in backup.keys(".part") if key.startswith("rotten/parts/0000000002"))
    backup.write(part, flipped(backup.read(part), -1))
    backup.delete("sound/commits/0000000001.commit")
    errors = fails(other, "pull", "--all", backup.address).splitlines()
    expected = [("clash", "different runs"), ("rotten", "damaged"), ("sound", "1 of its")]
    for line, (run, cause) in zip(errors, expected, strict=False):
        assert f'run "{run}"' in line and cause in line
    assert [steps(other, run) for run, _ in expected] == [[100], [1, 3], [2, 3]]
    assert other.json("policy", "rotten")["source"] == "none"


def test_a_run_may_replace_all_between_two_backups_but_is_not_mixed_into_another(
    store, other, backup
):
    for step in 1, 2:
        put(store, "gpt", step)
        store.ckpt("prune", "gpt", "--keep-last", 1)
        store.ckpt("push", "--all", backup.address)
    for step in 10, 20, 30:
        put(other, "gpt", step)
    other.ckpt("prune", "gpt", "--keep-last", 1)
    assert "different runs" in fails(other, "pull", "--all", backup.address)
    assert steps(other, "gpt") == [30]
    other.ckpt("rm", "--run", "gpt")
    other.ckpt("pull", "--all", backup.address)
    assert steps(other, "gpt") == [2]


def test_the_nodes_of_a_job_with_many_ranks_push_to_one_remote(store, other, backup):
    facts = {"step": 1, "id": 1, "uuid": "0" * 36, "ranks": 2}
    for rank, node in enumerate([store, other]):
        node.start()
        with Wire(node) as wire:
            wire.save("llm", b"part", rank=rank, **facts)
            wire.call("complete", run="llm", id=1, uuid=facts["uuid"])
    assert "lacks the part of rank 1" in fails(store, "push", "--all", backup.address)
    other.ckpt("push", "--all", backup.address)
    store.ckpt("pull", "--all", backup.address)
    assert store.json("ls", "llm")[0]["parts"] == [0, 1]


def test_verify_covers_every_user_of_a_backup_and_calls_no_empty_remote_sound(store, remote):
    assert "nothing to verify" in fails(store, "verify", "--remote", remote.address, status=3)
    put(store, "gpt", 1)
    store.ckpt("push", "gpt", remote.address)
    store.ckpt("push", "gpt", f"{remote.address}/~alice")
    assert "/~alice" in store.ckpt("ls", "--remote", remote.address).stderr
    assert "/~alice" in fails(store, "pull", "hers", remote.address, status=3)
    assert store.json("verify", "--remote", remote.address)["checkpoints"] == 2

    (part,) = [key for key in remote.keys(".part") if key.startswith("~alice")]
    remote.write(part, flipped(remote.read(part), -1))
    assert "gpt@1" in store.ckpt("verify", "--remote", remote.address, status=1).stdout
    for folder, trouble in ("", []), ("/~alice", ["damaged"]):
        assert store.json("ls", "--remote", remote.address + folder)[0]["trouble"] == trouble
