"""C, `ckpt put`, Python and Julia honour CKPT_MIRROR alike: each scenario runs with all four.

The programs in trainers/ read commands, one a line with tabs between the words, and answer each
with "ok NUMBER" or "error MESSAGE". One process serves job after job, since Julia starts slowly.

    open STORE MIRROR [RULE VALUE]...   begins a job with that CKPT_STORE, CKPT_MIRROR and policy
    resume                              gives the step in the restored state, or 0 for a fresh run
    save STEP, save_and_die STEP        the loss is the step, so the first checkpoint is the best
    tag STEP TAG, untag STEP TAG, remove STEP, wait, close

At the end of its input a trainer exits as a program in its language normally does."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from command_line import steps
from harness import BUILD, PATIENCE_S, ROOT, end_process, wait_until
from julia_source import SOURCE
from remotes import Folder, listed

TRAINERS = Path(__file__).with_name("trainers")


class Failed(Exception):
    """The writer has reported an error."""


class Trainer:
    """Drives one of the programs, and starts it again after a scenario has ended it."""

    def __init__(self, *command):
        self.command, self.child, self.is_open = command, None, False

    def send(self, *words):
        if not self.child:
            env = {name: value for name, value in os.environ.items() if name != "CKPT_SOCKET"}
            env["PYTHONPATH"] = str(ROOT / "client" / "python")
            self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
            self.child = subprocess.Popen(self.command, env=env, text=True, **pipes)
        print(*words, sep="\t", file=self.child.stdin, flush=True)

    def __call__(self, command, *words):
        self.is_open = command != "close"
        self.send(command, *words)
        assert select.select([self.child.stdout], [], [], PATIENCE_S)[0], f"{command} hangs"
        verdict, _, rest = self.child.stdout.readline().partition(" ")
        if verdict == "error":
            raise Failed(rest)
        assert verdict == "ok", self.finish()
        return int(rest)

    def open(self, store, mirror, *policy):
        self("open", store.path, mirror.address, *policy)

    def finish(self):
        """Ends the input. Gives the exit status, and what the trainer wrote to stderr."""
        child, self.child, self.is_open = self.child, None, False
        try:
            child.communicate(timeout=PATIENCE_S)
        finally:
            child.kill()
        with self.log:
            self.log.seek(0)
            return child.returncode, self.log.read()

    def save_and_die(self, step):
        self.send("save_and_die", step)
        status, said = self.finish()
        assert status == -signal.SIGKILL, said

    def save_and_exit(self, step):
        self("save", step)
        status, said = self.finish()
        if status != 0:
            raise Failed(said)


class Shell:
    """The same commands as a shell script would give them to `ckpt`. Such a script resumes from
    its own files, and `put` itself waits for the copy."""

    child, is_open = None, False

    def open(self, store, mirror, *policy):
        self.store, self.env = store, store.env | {"CKPT_MIRROR": mirror.address}
        self.failure = None
        if policy:
            options = [word if index % 2 else f"--{word}" for index, word in enumerate(policy)]
            store.ckpt("policy", "run", *options)

    def __call__(self, command, which=None, tag=None):
        if command == "save":
            with tempfile.NamedTemporaryFile("w", dir=self.store.path.parent) as file:
                print(which, file=file, flush=True)
                arguments = "run", file.name, f"--step={which}", f"--metric=loss={which}"
                done = self.store.ckpt("put", *arguments, env=self.env, status=None)
            self.failure = done.stderr if done.returncode else None
        elif command in ("tag", "untag"):
            options = ["--delete"] * (command == "untag")
            self.store.ckpt("tag", f"run@{which}", tag, *options, *self.place(), env=self.env)
        elif command == "remove":
            self.store.ckpt("rm", f"run@{which}", *self.place(), env=self.env)
        elif command in ("wait", "close") and self.failure:
            raise Failed(self.failure)

    def place(self):
        """`tag` and `rm` look a name up in the store, unless they are told of the remote."""
        return [] if self.store.json("ls") else ["--remote", self.env["CKPT_MIRROR"]]

    def save_and_die(self, step):
        """Scenarios do this while the mirror is away, so `put` ends with its copy still to make."""
        self("save", step)

    def save_and_exit(self, step):
        self("save", step)
        self("close")


@pytest.fixture(scope="module", params=["c", "ckpt", "python", "julia"])
def program(request, tmp_path_factory):
    if request.param == "c":
        binary, libraries = tmp_path_factory.mktemp("c") / "trainer", BUILD / ".libs"
        flags = f"-I{ROOT}/client/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lckpt"
        subprocess.run(["cc", TRAINERS / "trainer.c", "-o", binary, *flags], check=True)
        made = Trainer(binary)
    elif request.param == "python":
        made = Trainer(sys.executable, TRAINERS / "trainer.py")
    elif request.param == "julia":
        if not shutil.which("julia"):
            pytest.skip("julia is not on the PATH")
        options = "--startup-file=no", "-O0", "-g0", "--compile=min", "--threads=1"
        made = Trainer("julia", *options, "--load", SOURCE / "Ckptd.jl", TRAINERS / "trainer.jl")
    else:
        made = Shell()
    yield made
    if made.child:
        made.finish()


@pytest.fixture
def writer(program, store, other):
    """Closes a job that a scenario has left open, before the stores' daemons are stopped."""
    yield program
    if program.is_open:
        with contextlib.suppress(Failed):
            program("close")


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "share").mkdir()
    return Folder(tmp_path / "share" / "runs")


@contextlib.contextmanager
def away(folder):
    hidden = folder.rename(folder.with_name("away"))
    yield
    assert not folder.exists(), "a writer has made the folder anew"
    hidden.rename(folder)


def mirrored(store, mirror, field="step"):
    return [checkpoint[field] for checkpoint in listed(store, mirror)]


def save(writer, *numbers):
    for step in numbers:
        writer("save", step)


def resume(writer, step):
    assert isinstance(writer, Shell) or writer("resume") == step


def kill_node(store, last_step):
    """Kills the store's agent and daemon, once the daemon has made that step durable."""
    wait_until(lambda: last_step in steps(store, "run"), "the save is durable")
    agents = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if {b"--agent", bytes(store.socket)} <= set(path.read_bytes().split(b"\0")):
                agents.append(int(path.parent.name))
    assert agents
    for pid in agents:
        end_process(pid, signal.SIGKILL)
    store.kill()


def test_a_clean_node_resumes_from_the_mirror_and_continues_its_ids(writer, store, other, mirror):
    writer.open(store, mirror)
    resume(writer, 0)
    save(writer, 10, 20)
    writer("close")
    writer.open(other, mirror)
    resume(writer, 20)
    save(writer, 30)
    writer("close")
    assert mirrored(store, mirror) == [10, 20, 30]
    assert mirrored(store, mirror, "id") == [1, 2, 3]


def test_tags_and_removals_follow(writer, store, other, mirror):
    writer.open(store, mirror)
    save(writer, 1, 2, 3, 4)
    writer("tag", 2, "draft")
    writer("wait")
    assert mirrored(store, mirror, "tags") == [[], ["draft"], [], []]
    writer("remove", 4)
    writer("untag", 2, "draft")
    writer("tag", 1, "paper")
    writer("close")
    assert mirrored(store, mirror, "tags") == [["paper"], [], []]

    # The second node has none of the checkpoints, and the first must not undo its changes.
    writer.open(other, mirror)
    writer("remove", 2)
    writer("tag", 3, "final")
    writer("close")
    store.ckpt("mirror")
    assert mirrored(store, mirror) == [1, 3]
    assert mirrored(store, mirror, "tags") == [["paper"], ["final"]]


def test_the_mirror_is_pruned_by_a_policy_that_follows_the_run(writer, store, other, mirror):
    writer.open(store, mirror, "keep-last", 2, "keep-best", "loss", "keep-every", 4)
    save(writer, *range(1, 8))
    writer("close")
    assert mirrored(store, mirror) == [1, 4, 6, 7]
    writer.open(other, mirror)
    resume(writer, 7)
    save(writer, 8, 9, 10, 11)
    writer("close")
    assert mirrored(store, mirror) == [1, 4, 8, 10, 11]


def test_a_stale_node_neither_wins_nor_prunes(writer, store, other, mirror):
    writer.open(store, mirror, "keep-last", 2)
    save(writer, 100)
    writer("wait")
    with away(mirror.path.parent):
        save(writer, 200, 300, 400, 500)
        with pytest.raises(Failed, match="was not copied"):
            writer("close")
        kill_node(store, 500)

    writer.open(other, mirror, "keep-last", 2)
    resume(writer, 100)
    save(writer, 5000, 10000)
    writer("close")
    store.ckpt("mirror", status=None)
    assert mirrored(store, mirror) == [5000, 10000]

    writer.open(store, mirror, "keep-last", 2)
    resume(writer, 10000)
    save(writer, 10100)
    writer("close")
    assert mirrored(store, mirror) == [10000, 10100]


def test_the_copy_is_there_when_the_program_ends(writer, store, mirror):
    writer.open(store, mirror)
    save(writer, 1, 2)
    writer.save_and_exit(3)
    store.kill()
    assert mirrored(store, mirror) == [1, 2, 3]


def test_a_mirror_that_has_vanished_makes_the_end_fail(writer, store, mirror):
    writer.open(store, mirror)
    save(writer, 1)
    writer("wait")
    with away(mirror.path):  # its parent stays, as a mount point does
        save(writer, 2)
        with pytest.raises(Failed, match="was not copied"):
            writer("wait")
        with pytest.raises(Failed, match="was not copied"):
            writer.save_and_exit(3)
    assert steps(store, "run") == [1, 2, 3]


def test_a_trainer_killed_as_save_returns_still_has_its_copy_made(writer, store, mirror):
    writer.open(store, mirror)
    with away(mirror.path.parent):  # so that the copy can only be made after the trainer's death
        writer.save_and_die(1)
    wait_until(lambda: mirrored(store, mirror) == [1], "the agent has made the copy")


def test_ckpt_mirror_finishes_the_work_of_a_job_that_died_whole(writer, store, mirror):
    writer.open(store, mirror)
    save(writer, 1)
    writer("wait")
    with away(mirror.path.parent):
        writer.save_and_die(2)
        kill_node(store, 2)
    assert mirrored(store, mirror) == [1]
    store.ckpt("mirror")
    assert mirrored(store, mirror) == [1, 2]
