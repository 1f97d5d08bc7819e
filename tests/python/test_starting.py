"""A start at step 0 is never a guess, and a resume says what it took."""

import os
import subprocess
import sys

import ckptd
import numpy as np
import pytest
from command_line import save_described
from harness import BUILD, ROOT


def state():
    return {"w": np.zeros(2), "lr": 0.1}


@pytest.fixture
def slurm(monkeypatch):
    def start(job, restarts):
        monkeypatch.setenv("SLURM_JOB_ID", str(job))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))

    return start


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("asked", [{"which": "best"}, {"which": 0}, {"only": "w"}])
def test_a_request_for_something_particular_is_no_fresh_start(store, tmp_path, mirrored, asked):
    run = ckptd.Run("r", mirror=tmp_path if mirrored else "")
    with pytest.raises(ckptd.NotFound):
        run.resume(state(), **asked)
    assert run.resume(state(), "healthy") == 0


def test_a_resume_says_what_it_took_and_changed_in_one_line(store, caplog):
    run = ckptd.Run("r")
    assert run.resume(state()) == 0 and not caplog.messages
    run.save(7, state() | {"lr": 0.5})
    run.resume(state())
    [said] = caplog.messages
    assert "resumed r@7 (id 1" in said and "lr: 0.1 -> 0.5" in said and "\n" not in said


def test_a_requeued_job_starts_at_0_only_where_it_has_run_before(store, other, slurm):
    slurm(7, 0)
    assert ckptd.Run("r").resume(state()) == 0
    store.stop()

    slurm(7, 1)
    assert ckptd.Run("r").resume(state()) == ckptd.Run("second phase").resume(state()) == 0
    with pytest.raises(ckptd.Conflict, match="requeued.*restart=True.*CKPT_MIRROR"):
        ckptd.Run("r", store=other.path).resume(state())

    slurm(8, 1)
    with pytest.raises(ckptd.Conflict, match="requeued"):
        ckptd.Run("r").resume(state())


@pytest.mark.parametrize("look", ["load", "checkpoints"])
def test_a_requeued_job_that_looked_for_itself_is_refused_at_its_first_save(store, slurm, look):
    slurm(7, 1)
    run = ckptd.Run("r")
    if look == "load":
        with pytest.raises(ckptd.NotFound):
            run.load()
    else:
        assert run.checkpoints() == []
    with pytest.raises(ckptd.Conflict, match="requeued"):
        run.save(0, state())
    ckptd.Run("results").save(0, state()).wait()


def test_a_requeued_job_restarts_only_once(store, slurm):
    with ckptd.Run("r") as run:
        run.save(100, state())
    for restarts, start in enumerate([0, 1, 2]):
        slurm(7, restarts + 1)
        with ckptd.Run("r", restart=True) as run:
            assert run.resume(state()) == start
            run.save(start, state())
    assert [each.abandoned for each in run.checkpoints()] == [True, False, False, False]


@pytest.mark.parametrize(
    ("origin", "lineage", "is_fresh"),
    [
        ({"stores": f"{1:016x}"}, {}, True),
        ({"stores": f"{2:016x}"}, {}, False),
        ({"stores": f"{1:016x}"}, {"parent": 4}, False),
    ],
    ids=["on this store alone", "on other nodes too", "after another checkpoint"],
)
def test_the_remains_of_a_first_save_are_a_fresh_run(store, origin, lineage, is_fresh):
    save_described(store, "r", step=0, id=5, rank=0, ranks=2, origin=origin, lineage=lineage)
    run = ckptd.Run("r")
    resume = run._finder.resume_together
    request = ckptd._tree.restore.Request(
        state(), True, *[ckptd._tree.keys.Patterns(None)] * 2, None, True
    )
    if is_fresh:
        assert resume(request, "latest", None) is None
    else:
        with pytest.raises(ckptd.PartMissing, match="restart=True"):
            resume(request, "latest", None)


HIDDEN = """
set -e
mount -t tmpfs tmpfs /run
start() { "$PYTHON" -c "import ckptd; run = ckptd.Run($1); run.save(run.resume({}), {}).wait()"; }
trap 'ckpt stop; ckpt stop --store ~/.local/share/ckptd' EXIT
start "'old'"
mkdir /run/ckptd
ckptd --store "$HOME/system" --socket /run/ckptd/socket --ready-fd 3 3>&1 >/dev/null 2>&1 &
until [ -S /run/ckptd/socket ]; do sleep 0.01; done
start "'new'"
start "'old'" || echo refused
start "'old', restart=True"
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a /run of its own")
def test_the_system_service_does_not_hide_a_run_of_the_private_store(tmp_path):
    environment = {
        "HOME": str(tmp_path),
        "PATH": f"{BUILD}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT / "client/python"),
        "CKPT_LIBRARY": os.environ["CKPT_LIBRARY"],
    }
    command = ["unshare", "--mount", "bash", "-c", HIDDEN]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "refused" in done.stdout, done.stderr
    assert f"your own store {tmp_path}/.local/share/ckptd has" in done.stderr
