"""ckpt cp and ckpt mv."""

import random

import pytest
from command_line import begin_save, connection, put, save_described, steps
from harness import folder_bytes

DATA = {step: random.Random(step).randbytes(300_000) for step in (1, 2, 3)}


@pytest.fixture
def base(store):
    for step, data in DATA.items():
        facts = "--metric", f"loss={step}", "--meta", "best_step=1", "--tag", f"t{step}"
        put(store, "base", step, *facts, files={"file": data})
    return store


def read(store, ref):
    store.ckpt("get", ref, store.path.parent / "out", "--force")
    return (store.path.parent / "out" / "file").read_bytes()


def lose(store, *patterns):
    store.stop()
    for pattern in patterns:
        for path in store.path.glob(pattern):
            path.unlink()


def test_a_fork_copies_no_chunk_and_outlives_its_parent_and_the_index(base):
    packed = folder_bytes(base.path / "packs")
    source, copy = base.json("ls", "base")[1], base.json("cp", "base@2", "fork")
    assert folder_bytes(base.path / "packs") == packed
    assert (copy["run"], copy["step"], copy["id"]) == ("fork", 2, 1)
    assert (copy["metrics"], copy["meta"], copy["tags"]) == ({"loss": 2}, {}, [])
    assert copy["uuid"] != source["uuid"]
    parent = {"run": "base", "step": 2, "id": 2, "uuid": source["uuid"], "copy_id": 1}
    assert copy["lineage"]["forked_from"] == parent

    base.ckpt("rm", "--run", "base", "--force")
    base.ckpt("gc")
    assert folder_bytes(base.path / "packs") < packed / 2 and read(base, "fork") == DATA[2]
    lose(base, "index.db*")
    base.ckpt("gc")
    assert read(base, "fork") == DATA[2]
    base.ckpt("verify")

    base.ckpt("policy", "fork", "--keep-last", 1)
    assert put(base, "fork", 3)["lineage"]["forked_from"] == parent
    assert steps(base, "fork") == [3]


def test_a_copy_replaces_and_abandons_nothing(base):
    first = base.json("cp", "base@3", "picks")
    assert base.json("cp", "base@3", "picks")["uuid"] == first["uuid"]
    assert "as history" in base.ckpt("cp", "base@1", "picks").stdout
    listed = base.json("ls", "picks")
    assert [(each["step"], each["abandoned"]) for each in listed] == [(1, False), (3, False)]
    put(base, "picks", 3)
    for run in "picks", "base":
        assert "has a step 3 already" in base.ckpt("cp", "base@3", run, status=2).stderr
    assert "no step 9" in base.ckpt("cp", "base@9", "new", status=3).stderr
    assert "without @" in base.ckpt("cp", "base", "new@1", status=2).stderr
    assert [run["run"] for run in base.json("ls")] == ["base", "picks"]


def test_what_is_not_whole_is_not_copied(base):
    save_described(base, "spread", step=1, id=1, ranks=2)
    assert "1 of the 2 parts" in base.ckpt("cp", "spread@1", "new", status=2).stderr
    lose(base, "packs/*")
    base.ckpt("verify", status=1)
    assert "is damaged" in base.ckpt("cp", "base@1", "new", status=2).stderr


def test_a_run_in_use_is_left_alone(base):
    with connection(base) as call:
        finish = begin_save(base, call, "busy", step=9)
        for command in ("cp", "base", "busy"), ("mv", "base", "busy"):
            assert "save in progress" in base.ckpt(*command, status=2).stderr
        finish()
        assert "already" in base.ckpt("mv", "base", "busy", status=2).stderr
        call("open", run="base")
        assert "being read" in base.ckpt("mv", "base", "new", status=2).stderr
    assert "no run" in base.ckpt("mv", "absent", "new", status=3).stderr
    assert steps(base, "base") == [1, 2, 3]


def test_a_renamed_run_keeps_all_else_even_if_its_file_is_lost(base):
    base.ckpt("policy", "base", "--keep-last", 5)
    before = base.json("ls", "base")
    base.ckpt("mv", "base", "team/new")
    base.ckpt("ls", "base", status=3)
    assert base.json("policy", "team/new")["policy"] == {"keep_last": 5}
    assert put(base, "base", 1)["id"] == 1
    for lost in [], ["index.db*"], ["index.db*", "runs/*"]:
        lose(base, *lost)
        assert base.json("ls", "team/new") == [each | {"run": "team/new"} for each in before]
        assert steps(base, "base") == [1] and read(base, "team/new@t2") == DATA[2]


def test_a_mirror_gets_a_fork_and_a_renamed_run_and_keeps_the_old_name(base, other, tmp_path):
    mirror = tmp_path / "mirror"
    base.ckpt("mirror", "base", "--to", mirror)
    base.ckpt("cp", "base@2", "fork", env=base.env | {"CKPT_MIRROR": str(mirror)})
    assert "old name" in base.ckpt("mv", "base", "new").stderr
    assert not any(each["mirrored"] for each in base.json("ls", "new"))
    base.ckpt("mirror")
    assert steps(base, "new", "--remote", mirror) == steps(base, "base", "--remote", mirror)
    other.start()
    assert other.json("pull", "fork", mirror)["lineage"]["forked_from"]["run"] == "base"
    assert read(other, "fork") == DATA[2]
