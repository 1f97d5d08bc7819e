"""One process with a mirror."""

import shutil

import ckptd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import wait_until
from processes import python
from s3_server import Gate, Request, asks, refusal
from series import files, flip, noise


def remote(store, mirror, field="step"):
    return [each[field] for each in store.json("ls", "r", "--remote", mirror)]


def wipe(store):
    store.stop()
    shutil.rmtree(store.path)


def refuse_the_first(request):
    is_first = request.kind == "put" and "parts/0000000001." in request.key
    return refusal(403, "AccessDenied") if is_first else request.forward()


def test_a_clean_node_resumes_from_the_mirror_and_counts_on(store, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_MIRROR", str(tmp_path / "mirror"))
    with ckptd.Run("r", keep_last=2, keep_best="loss") as run:
        assert run.resume({"w": torch.zeros(3)}) == 0
        for step in range(5):
            run.save(step, {"w": torch.full((3,), step)}, metrics={"loss": abs(step - 1)}).wait()
    assert remote(store, run.mirror) == [1, 3, 4]
    wipe(store)

    state = {"w": torch.zeros(3, dtype=torch.int64)}
    assert run.resume(state) == 5 and state["w"].tolist() == [4] * 3
    assert run.load("best")["w"][0] == 1 and run.load(3)["w"][0] == 3
    with pytest.raises(ckptd.NotFound, match="4, 3, 1"):
        run.load(2)
    with pytest.raises(ckptd.Conflict, match="is at step 4"):
        ckptd.Run("r").save(0, state)
    with ckptd.Run("r", restart=True) as unresumed:
        unresumed.save(0, state)
    assert remote(store, run.mirror, "id")[-1] == 6
    with ckptd.Run("r", mirror="") as unmirrored:
        unmirrored.save(9, state)
    with run:
        assert run.resume(state) == 10
    assert remote(store, run.mirror)[-1] == 9


@pytest.mark.parametrize(
    "rule, told, name",
    [("acc:max", False, "acc"), ("val:acc:max", True, "val:acc"), (None, False, "Val_Loss")],
    ids=["a reader without the rule", "a colon in the name", "no rule"],
)
def test_the_best_is_found_across_the_store_and_the_mirror(store, tmp_path, rule, told, name):
    def save(step, **options):
        score = step if rule is None else -step
        with ckptd.Run("r", keep_best=rule, **options) as run:
            run.save(step, {"a": step}, metrics={"train_loss": -step, name: score})

    mirror = tmp_path / "mirror"
    save(1, mirror=mirror)
    wipe(store)
    save(2, mirror=mirror if rule and not told else "")
    with ckptd.Run("r", mirror=mirror, keep_best=rule if told else None) as reader:
        assert reader.load("best") == {"a": 1}


def test_a_slow_remote_never_holds_up_a_save_and_gets_the_newest(store, s3, proxy):
    proxy.handle = gate = Gate(asks("put", ".part"))
    with ckptd.Run("r", mirror=s3, keep_last=2) as run:
        run.save(0, {"w": torch.zeros(9)})
        gate.wait()
        saves = [run.save(step, {"w": torch.full((9,), step)}) for step in range(1, 6)]
        with pytest.raises(ckptd.Timeout):
            run.wait(timeout=0.2)
        assert not saves[-1].done()
        gate.opened.set()
        run.wait()
        assert all(each.done() for each in saves)
    assert remote(store, s3) == [4, 5]


def test_a_slow_remote_gets_the_best_too(store, s3, proxy):
    proxy.handle = gate = Gate(asks("put", ".part"))
    with ckptd.Run("r", mirror=s3, keep_last=1, keep_best="loss") as run:
        for step, loss in enumerate([5, 4, 1, 3, 2]):
            run.save(step, {"a": step}, metrics={"loss": loss})
            gate.wait()
        gate.opened.set()
    assert remote(store, s3) == [2, 4]


def test_a_slow_remote_gets_what_a_tag_or_keep_every_keeps_after_the_newest(store, s3, proxy):
    gate, commits = Gate(asks("put", ".part")), []

    def handle(request):
        commits.extend([request.key] * asks("put", ".commit")(request))
        return gate(request)

    proxy.handle = handle
    with ckptd.Run("r", mirror=s3, keep_last=3, keep_every=4) as run:
        for step in range(1, 8):
            run.save(step, {"a": step}, tags=["saved"] * (step == 2))
            gate.wait()
        run.tag(5, "later")
        with pytest.raises(ckptd.Timeout):
            run.wait(timeout=0.2)
        gate.opened.set()
        run.wait()
        assert remote(store, s3) == [2, 4, 5, 6, 7]
    assert remote(store, s3, "tags") == [["saved"], [], ["later"], [], []]
    assert commits[1].endswith("07.commit")


@pytest.mark.parametrize("call", ["wait", "close"])
def test_what_is_tagged_is_tried_again_until_it_is_copied(store, s3, proxy, call):
    proxy.handle = refuse_the_first
    with ckptd.Run("r", mirror=s3, keep_last=1) as run:
        for step in range(2):
            with pytest.raises(ckptd.Denied, match="step 0 of"):
                run.save(step, {"a": step}, tags=["paper"] * (step == 0)).wait()
        proxy.handle = Request.forward
        getattr(run, call)()
        assert remote(store, s3) == [0, 1]


@pytest.mark.parametrize("call", ["wait", "close"])
def test_the_best_is_tried_again_and_does_not_hold_up_the_newest(store, s3, proxy, call):
    proxy.handle = refuse_the_first
    with ckptd.Run("r", mirror=s3, keep_last=1, keep_best="loss") as run:
        for step in range(3):
            with pytest.raises(ckptd.Denied, match="step 0 of"):
                run.save(step, {"a": step}, metrics={"loss": step}).wait()
        proxy.handle = Request.forward
        assert remote(store, s3) == [1, 2]
        getattr(run, call)()
        assert remote(store, s3) == [0, 2]


def test_tags_reach_the_mirror_and_its_pruning_heeds_them(store, tmp_path):
    with ckptd.Run("r", mirror=tmp_path / "mirror", keep_last=1) as run:
        run.save(0, {"a": 0}, tags="old").wait()
        run.tag("latest", "paper")
        run.tag(0, "here", mirror=False)
        run.untag("old", "old")
        run.save(1, {"a": 1}).wait()
    assert remote(store, run.mirror, "tags") == [["paper"], []]
    wipe(store)
    with run:
        run.tag("latest", "last")
        run.untag(0, "paper")
        with pytest.raises(ckptd.NotFound, match='no tag "paper"'):
            run.untag(0, "paper")
        run.save(2, {"a": 2})
    assert remote(store, run.mirror) == [1, 2]


def test_a_tag_waits_for_no_push_and_is_not_undone_by_one(store, s3, proxy):
    with ckptd.Run("r", mirror=s3, keep_last=1) as run:
        run.save(0, {"a": 0}).wait()
        proxy.handle = gate = Gate(asks("put", ".part"))
        run.save(1, {"a": 1}, tags="old")
        gate.wait()
        run.tag(1, "new")
        run.untag(1, "old")
        run.save(2, {"a": 2})
        gate.opened.set()
    assert remote(store, s3, "tags") == [["new"], []]


def test_a_tag_that_the_mirror_refuses_is_reported_and_sent_again(store, s3, proxy):
    with ckptd.Run("r", mirror=s3) as run:
        run.save(0, {"a": 0}).wait()
        proxy.handle = lambda request: refusal(403, "AccessDenied")
        run.tag("latest", "paper")
        with pytest.raises(ckptd.Denied, match='tag "paper"'):
            run.wait()
        proxy.handle = Request.forward
    assert remote(store, s3, "tags") == [["paper"]] == [each.tags for each in run.checkpoints()]


def test_a_removal_that_the_mirror_refuses_stands_and_is_sent_again(store, s3, proxy):
    with ckptd.Run("r", mirror=s3) as run:
        for step in range(2):
            run.save(step, {"a": step}).wait()
        proxy.handle = lambda request: refusal(403, "AccessDenied")
        with pytest.raises(ckptd.Denied, match="removal of r@id:2"):
            run.remove(1)
        proxy.handle = Request.forward
        assert run.resume({"a": 0}) == 1
    assert remote(store, s3) == [0]


def test_what_is_removed_does_not_come_back_on_a_clean_node(store, tmp_path):
    with ckptd.Run("r", mirror=tmp_path / "mirror") as run:
        for step in range(4):
            run.save(step, {"a": step}, tags=["keep"] * (step == 2)).wait()
        run.remove(0, mirror=False)
        run.remove("latest")
        run.wait()
    wipe(store)
    with run:
        assert run.resume({"a": 0}) == 3
        with pytest.raises(ckptd.Busy, match="force=True"):
            run.remove(2)
        run.remove("keep", force=True)
        with pytest.raises(ckptd.NotFound):
            run.remove(2)
        assert run.resume({"a": 0}) == 2
    assert remote(store, run.mirror) == [0, 1]
    assert len(list(tmp_path.glob("mirror/r/parts/*"))) == 2


def test_removals_outlast_the_pushes_and_leave_the_newest_copied(store, s3, proxy):
    proxy.handle = gate = Gate(asks("put", ".part"))
    with ckptd.Run("r", mirror=s3) as run:
        run.save(0, {"a": 0})
        gate.wait()
        for step in 1, 2:
            run.save(step, {"a": step})
        run.remove(2)
        with pytest.raises(ckptd.Timeout):
            run.remove(0, timeout=0.3)
        gate.opened.set()
        run.wait()
        assert remote(store, s3) == [1]


def test_wait_reports_a_failed_push_and_the_next_tries_again(store, s3, proxy):
    with ckptd.Run("r", mirror=s3) as run:
        run.save(0, {"a": 0}).wait()
        proxy.handle = lambda request: refusal(403, "AccessDenied")
        run.save(1, {"a": 1})
        with pytest.raises(ckptd.Denied, match='step 1 of run "r" was not copied to s3://'):
            run.wait()
        with pytest.raises(ckptd.Denied):
            run.resume({"a": 0})
        proxy.handle = Request.forward
        run.wait()
    assert remote(store, s3) == [0, 1]


def test_an_id_given_while_the_mirror_was_away_does_not_pass_for_copied(store, tmp_path):
    mirror = tmp_path / "share" / "mirror"
    mirror.parent.mkdir()
    with ckptd.Run("r", mirror=mirror) as run:
        run.save(0, {"a": 0}).wait()
    wipe(store)
    mirror.parent.rename(tmp_path / "away")
    with run:
        with pytest.raises(ckptd.Unreachable):
            run.resume({"a": 0})
        with pytest.raises(ckptd.Unreachable):
            run.save(1, {"a": 1}).wait()
        (tmp_path / "away").rename(mirror.parent)
        with pytest.raises(ckptd.Conflict, match="resume again"):
            run.wait()
        assert run.resume({"a": 0}) == 1
        run.save(2, {"a": 2}).wait()
    assert remote(store, mirror) == [0, 2]


def mirror_four_steps_and_wipe(store, mirror):
    with ckptd.Run("r", mirror=mirror) as run:
        for step in range(4):
            run.save(step, {"w": torch.full((99,), step)}).wait()
    wipe(store)
    return run, {"w": torch.full((99,), -1)}


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_a_garbled_commit_stops_a_resume_only_if_it_is_the_newest(store, tmp_path):
    run, state = mirror_four_steps_and_wipe(store, tmp_path / "mirror")
    commits = sorted(tmp_path.glob("mirror/r/commits/*"))
    flip_last_byte(commits[0])
    with run:
        assert run.resume(state) == 4
        flip_last_byte(commits[3])
        with pytest.raises(ckptd.Damaged, match="r@id:4"):
            run.resume(state)
        assert run.resume(state, "healthy") == 3
        assert run.save(3, state).id == 5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_healthy_gets_past_bytes_that_have_rotted_on_the_mirror(store, tmp_path):
    run, state = mirror_four_steps_and_wipe(store, tmp_path / "mirror")
    parts = sorted(tmp_path.glob("mirror/r/parts/*"))
    for part in parts[2:]:
        flip_last_byte(part)
    with run:
        with pytest.raises(ckptd.Damaged, match='"healthy"'):
            run.resume(state)
        with pytest.raises(ckptd.Damaged):
            run.load()
        with pytest.warns(RuntimeWarning, match="SHA-256"):
            assert run.resume(state, "healthy") == 2 and state["w"].tolist() == [1] * 99
        run.close()
        with pytest.warns(RuntimeWarning, match="Trying"):
            assert run.load("healthy")["w"].tolist() == [1] * 99 and run.restored.step == 1
        state["w"].zero_()
        run.close()
        with pytest.warns(RuntimeWarning, match="Trying"):
            dcp.load(state, storage_reader=run.reader("healthy"))
        assert state["w"].tolist() == [1] * 99 and run.restored.step == 1
        for part in parts[:2]:
            flip_last_byte(part)
        with pytest.warns(RuntimeWarning), pytest.raises(ckptd.Damaged, match="no sound"):
            run.resume(state, "healthy")


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*Trying")
def test_the_dcp_reader_goes_back_only_to_what_fits_its_plan(store, tmp_path):
    with ckptd.Run("r", mirror=tmp_path / "mirror") as run:
        for step, size in enumerate([200, 99]):
            run.save(step, {"w": torch.ones(size)}).wait()
    wipe(store)
    flip_last_byte(max(tmp_path.glob("mirror/r/parts/*")))
    with run, pytest.raises(dcp.CheckpointException, match=r"use reader\(0\)"):
        dcp.load({"w": torch.zeros(99)}, storage_reader=run.reader("healthy"))


@pytest.mark.parametrize("call", ["load", "resume"])
def test_healthy_gets_past_rot_in_a_store_without_a_mirror(store, call):
    with ckptd.Run("r") as run:
        for step in range(2):
            run.save(step, {"w": torch.frombuffer(bytearray(noise(step, 9999)), dtype=torch.uint8)})
            run.wait()
        for pack in files(store, "packs"):
            if (at := pack.read_bytes().find(noise(1, 32))) > 0:
                flip(pack, at)
        arguments = [{"w": torch.zeros(9999, dtype=torch.uint8)}] * (call == "resume")
        with pytest.warns(RuntimeWarning, match='"w".*Trying'):
            getattr(run, call)(*arguments, "healthy")
    assert run.restored.step == 0


def test_a_folder_that_does_not_exist_is_never_taken_for_new_in_silence(store, tmp_path):
    (tmp_path / "mirror").mkdir()
    program = "assert ckptd.Run('r', mirror=sys.argv[1]).resume({}) == 0"
    program = f"import warnings; warnings.simplefilter('ignore'); {program}"
    said = python(program, tmp_path / "mirrer")[1]
    assert "does not exist" in said and f"Did you mean {tmp_path / 'mirror'}?" in said
    said = python(program, tmp_path / "mirror")[1]
    assert "starts afresh" in said and "does not exist" not in said


def test_a_requeued_job_needs_the_folder_that_its_first_start_made(store, tmp_path, monkeypatch):
    with ckptd.Run("r", mirror=tmp_path / "mirror") as run:
        with pytest.raises(ckptd.NotFound):
            run.load()
        assert not (tmp_path / "mirror").exists()
        assert run.resume({}) == 0
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        assert run.resume({}) == 0
        (tmp_path / "mirror").rmdir()
        with pytest.raises(ckptd.Unreachable, match="requeued"):
            run.resume({})


def test_polling_ends_after_a_push_that_failed_or_found_nothing(store, s3, proxy):
    with ckptd.Run("r", mirror=s3) as run:
        run.resume({})
        proxy.handle = lambda request: refusal(403, "AccessDenied")
        saved = run.save(0, {"a": 0})
        with pytest.raises(ckptd.Denied):
            wait_until(saved.done, "the push fails")
        proxy.handle = gate = Gate(asks("put", ".part"))
        wait_until(lambda: saved.done() or gate.reached.is_set(), "it is tried again")
        removed = run.save(1, {"a": 1})
        store.ckpt("rm", f"r@{run.checkpoints()[-1].step}")
        gate.opened.set()
        wait_until(lambda: saved.done() and removed.done(), "both are over")
    assert remote(store, s3) == [0]


@pytest.mark.parametrize("address", ["s3://key:hidden@b/p", "https://u:hidden@h", "s3:b", "host:p"])
def test_an_address_that_is_no_remote_is_refused_at_once_and_not_shown(address):
    with pytest.raises(ckptd.Invalid, match="s3://BUCKET/PREFIX") as caught:
        ckptd.Run("r", mirror=address)
    assert "hidden" not in str(caught.value)


def test_a_normal_exit_finishes_the_copy_or_says_that_it_failed(store, tmp_path):
    program = "ckptd.Run('r', mirror=sys.argv[1]).save(3, {'a': 1})"
    python(program, tmp_path / "mirror")
    assert remote(store, tmp_path / "mirror") == [3]
    assert "was not copied" in python(program, tmp_path / "no" / "mirror", status=1)[1]


def test_files_that_are_put_are_mirrored_too(store, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    with ckptd.Run("r", mirror=tmp_path / "mirror") as run:
        run.put(tmp_path / "notes.txt", 4)
    wipe(store)
    assert run.get(tmp_path / "out").step == 4
    assert (tmp_path / "out" / "notes.txt").read_text() == "text"
