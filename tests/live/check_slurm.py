"""The job in docs/slurm.md, word for word, and what that page promises of a job that is killed."""

import re
from pathlib import Path

import pytest
from harness import wait_until
from node import documented, enable_service, lines, remove_service, shell, steps

HOME = Path("/home/alice")
MIRROR = f"--remote {HOME}/checkpoints"


@pytest.fixture(params=["service", "on demand"])
def daemon(request):
    """Leaves a store at /var/lib/ckptd or in /local to the job, and nothing else."""
    shell("rm -rf /local/*")
    shell("find . -mindepth 1 -delete; cp /src/tests/live/model.py .", "alice")
    (HOME / "job.sh").write_text(documented("slurm.md", "Slurm", "sh"))
    (HOME / "train.py").write_text(documented("slurm.md", "Slurm", "python"))
    if request.param == "service":
        enable_service()
    yield request.param
    print(shell("scancel --user alice; tail -n 20 /home/alice/out"))
    wait_until(lambda: not shell("squeue --noheader"), "no job is left")
    remove_service()


class Job:
    def __init__(self, options=""):
        self.id = shell(f"sbatch --parsable --output out {options} job.sh", "alice")

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", shell(f"scontrol show job {self.id}"))[1]

    def outcome(self):
        wait_until(lambda: not shell(f"squeue --noheader --job {self.id}"), "the job has ended")
        return self.field("JobState"), int(self.field("Restarts"))

    def end(self, state):
        """Brings the job to that state from outside. Slurm looks at the time every 30 seconds."""
        limit = f"scontrol update job {self.id} EndTime=now+2"
        shell(limit if state == "TIMEOUT" else f"scancel {self.id}")
        assert self.outcome() == (state, 0)
        assert not shell("pgrep --list-full --uid alice || true")


def stored_steps(run):
    """In the store that the job has made, if it has made one."""
    return steps(run, "alice", "--store /local/ckptd-$UID" * any(Path("/local").iterdir()))


def trained():
    return list(map(int, lines(HOME / "trained")))


@pytest.mark.parametrize(
    ("daemon", "next_node"),
    [("service", "same"), ("on demand", "same"), ("on demand", "clean")],
    indirect=["daemon"],
)
def test_the_job_is_signalled_requeued_and_resumes_at_the_next_step(daemon, next_node):
    job = Job()
    wait_until(lambda: len(trained()) > 3, "it trains")
    shell(f"scontrol update job {job.id} TimeLimit=5")
    wait_until(lambda: job.field("JobState") == "PENDING", "it is requeued")
    shell(f"scontrol update job {job.id} TimeLimit=60")
    last = trained()[-1]
    assert steps("llm", "root", MIRROR)[-1] == stored_steps("llm")[-1] == last
    assert any(Path("/local").iterdir()) == (daemon == "on demand")
    shell("ckpt stop --store /local/ckptd-$UID", "alice")
    if next_node == "clean":
        shell("rm -r /local/*")

    assert job.outcome() == ("COMPLETED", 1)
    assert trained() == list(range(last + 6))
    assert steps("llm", "root", MIRROR)[-1] == last + 5


@pytest.mark.parametrize("state", ["CANCELLED", "TIMEOUT"])
def test_the_job_saves_its_last_step_when_it_is_ended_without_a_warning(daemon, state):
    job = Job("--signal CONT@1")
    wait_until(lambda: len(trained()) > 3, "it trains")
    job.end(state)
    assert steps("llm", "root", MIRROR)[-1] == trained()[-1]


@pytest.mark.parametrize("state", ["CANCELLED", "TIMEOUT"])
def test_a_trainer_that_dies_loses_no_save_that_was_promised(daemon, state):
    def last(word):
        return max(map(int, re.findall(rf"^{word} (\d+)$", (HOME / "out").read_text(), re.M)))

    (HOME / "train.py").write_text(Path(__file__).with_name("saver.py").read_text())
    job = Job("--signal CONT@1")
    wait_until(lambda: "saved 2" in lines(HOME / "out"), "it saves")
    job.end(state)
    assert steps("run", "root", MIRROR)[-1] >= last("waited")
    newest = stored_steps("run")[-1]
    assert newest >= last("saved" if daemon == "service" else "waited")
    shell(f"export CKPT_MIRROR={HOME}/checkpoints; ckpt verify; ckpt mirror", "alice")
    assert steps("run", "root", MIRROR)[-1] == newest
    shell("ckpt stop --store /local/ckptd-$UID", "alice")
