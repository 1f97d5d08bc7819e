"""put, get, tag, rm, gc and verify, as a user runs them."""

import math
import random
import re

import pytest
from command_line import connection, floats, put, row, steps
from harness import folder_bytes


def test_put_records_metrics_meta_and_tags(store):
    metrics = ["--metric", "val_loss=0.1", "--metric", "acc@k=5=1e-3", "--metric", "grad=inf"]
    saved = put(store, "gpt", 500, *metrics, "--meta", "args=lr=3", "--tag", "a", "--tag", "b")
    assert saved["new_bytes"] > 0

    (listed,) = store.json("ls", "gpt")
    assert listed["id"] == saved["id"]
    assert (listed["step"], listed["complete"], listed["healthy"]) == (500, True, True)
    assert listed["logical_bytes"] == len("weights of step 500")
    assert listed["metrics"] == {"val_loss": 0.1, "acc@k=5": 0.001, "grad": "inf"}
    assert (listed["meta"], listed["tags"]) == ({"args": "lr=3"}, ["a", "b"])
    assert '"val_loss": 0.1,' in store.ckpt("ls", "gpt", "--json").stdout


def test_put_says_which_step_it_chose(store, tmp_path):
    for name, step in [("step_500.pt", 500), ("last.pt", 501)]:
        (tmp_path / name).write_text(name)
        assert f"Stored gpt@{step}:" in store.ckpt("put", "gpt", tmp_path / name).stdout


def test_put_warns_of_nan(store, tmp_path):
    (tmp_path / "file").write_bytes(floats(1, math.nan)["model.safetensors"])
    assert "1 NaN value," in store.ckpt("put", "gpt", tmp_path / "file").stderr


def test_get_replaces_files_only_with_force(store, tmp_path):
    put(store, "gpt", 1, files={"a": b"one", "b": b"bee"})
    put(store, "gpt", 2, files={"a": b"two", "b": b"bee"})
    out = tmp_path / "out"
    assert "gpt@1" in store.ckpt("get", "gpt@1", out, "--only", "a").stdout
    assert "--force" in store.ckpt("get", "gpt", out, status=2).stderr
    assert {file.name: file.read_bytes() for file in out.iterdir()} == {"a": b"one"}

    result = store.json("get", "gpt", out, "--force")
    assert (result["checkpoint"]["step"], result["files"], result["bytes"]) == (2, 2, 6)
    assert (out / "a").read_bytes() == b"two"


@pytest.mark.parametrize("run", ["a/b: c=d", "../..", "-x", "模型 é", "x" * 300, 'it\'s \\ "so"'])
def test_odd_run_names_work_in_every_command(store, tmp_path, run):
    put(store, run, 1)
    store.ckpt("tag", "--", run, "kept")
    store.ckpt("policy", "--keep-last=1", "--", run)
    store.ckpt("prune", "--", run)
    store.ckpt("verify", "--", f"{run}@kept")
    store.ckpt("get", "--", f"{run}@kept", tmp_path / "out")
    assert store.ckpt("ls", "--names").stdout == run + "\n"
    store.ckpt("rm", f"--run={run}", "--force")
    assert store.json("ls") == []
    assert {path.name for path in tmp_path.iterdir()} == {"store", "out"}


def test_a_tag_names_the_checkpoint_that_got_it_last(store, tmp_path):
    def tagged_step():
        return store.json("get", "gpt@release", tmp_path / "out", "--force")["checkpoint"]["step"]

    put(store, "gpt", 1)
    put(store, "gpt", 2)
    assert "gpt@2" in store.ckpt("tag", "gpt", "release").stdout
    assert store.json("tag", "gpt@1", "release")["tags"] == ["release"]
    assert steps(store, "gpt", "--tag", "release") == [1, 2]
    assert tagged_step() == 1

    store.ckpt("tag", "gpt", "release", "--delete")
    assert tagged_step() == 2
    store.ckpt("tag", "gpt@2", "release", "--delete")
    store.ckpt("tag", "gpt", "release", "--delete", status=3)


def test_rm_needs_force_for_what_is_tagged_or_being_read(store):
    put(store, "gpt", 1, "--tag", "release")
    put(store, "gpt", 2)
    with connection(store) as call:
        call("open", run="gpt", which="2")
        for target in ["gpt@1", "gpt@2", "--run=gpt"]:
            assert "force" in store.ckpt("rm", target, status=2).stderr
        assert steps(store, "gpt") == [1, 2]
        assert store.json("rm", "gpt@1", "gpt@2", "--force")["removed"] == 2


def test_rm_deletes_nothing_if_an_argument_is_mistyped(store):
    put(store, "gpt", 1)
    store.ckpt("rm", "gpt@1", "gpt", status=2)
    assert steps(store, "gpt") == [1]


def test_rm_then_gc_gives_back_what_ls_promised(store, seed):
    noise = random.Random(seed).randbytes
    shared = noise(1 << 20)
    put(store, "gpt", 1, files={"shared": shared, "own": noise(1 << 20)})
    put(store, "gpt", 2, files={"shared": shared})
    promised = store.json("ls", "gpt")[0]["freed_bytes"]
    assert promised == pytest.approx(1 << 20, rel=0.05)

    before = folder_bytes(store.path / "packs")
    said = store.ckpt("rm", "gpt@1").stdout
    assert "Removed gpt@1" in said and "ckpt gc" in said
    store.ckpt("gc")
    assert before - folder_bytes(store.path / "packs") == pytest.approx(promised, rel=0.05)
    assert "Nothing left to free" in store.ckpt("gc").stdout

    assert "1 checkpoint." in store.ckpt("rm", "--run", "gpt").stdout
    assert store.json("gc")["freed_bytes"] <= before
    assert folder_bytes(store.path / "packs") == 0


def test_gc_says_what_it_freed(store, seed):
    # So little of the pack dies that the daemon does not rewrite it unasked.
    noise = random.Random(seed).randbytes
    shared = noise(1 << 20)
    put(store, "gpt", 1, files={"shared": shared, "own": noise(100_000)})
    put(store, "gpt", 2, files={"shared": shared})
    store.ckpt("rm", "gpt@1")
    assert re.match(r"Freed 10\d kB", store.ckpt("gc").stdout)


def test_verify_exits_with_1_and_names_the_damage(store, seed):
    generator = random.Random(seed)
    put(store, "gpt", 7, files=floats(*(generator.random() for _ in range(50_000))))
    put(store, "sound", 1)
    assert "all sound" in store.ckpt("verify").stdout
    store.stop()
    pack = max((store.path / "packs").rglob("*"), key=lambda path: path.stat().st_size)
    contents = bytearray(pack.read_bytes())
    contents[len(contents) // 2] ^= 1
    pack.write_bytes(contents)

    (damage,) = store.json("verify", status=1)["damaged"]
    assert (damage["run"], damage["step"], damage["key"]) == ("gpt", 7, "w")
    assert row(store.ckpt("verify", "gpt@7", status=1).stdout, "gpt@7", "w")
    assert row(store.ckpt("ls", "gpt").stdout, "7", "damaged")
    assert "1 damaged" in store.ckpt("status").stdout
    assert store.json("verify", "sound")["damaged"] == []


def test_a_src_is_whichever_of_a_path_and_a_run_exists(store, tmp_path):
    def shape(src):
        return store.json("show", src, cwd=tmp_path)["tensors"][0]["shape"]

    (tmp_path / "gpt").write_bytes(floats(1)["model.safetensors"])
    assert shape("gpt") == [1]
    store.ckpt("show", "absent", status=3, cwd=tmp_path)
    assert not store.path.exists()

    put(store, "gpt", 1, files=floats(1, 2))
    store.stop()
    assert "write ./gpt" in store.ckpt("show", "gpt", status=2, cwd=tmp_path).stderr
    assert (shape("./gpt"), shape("gpt@latest")) == ([1], [2])
    (tmp_path / "gpt").unlink()
    assert shape("gpt") == [2]
