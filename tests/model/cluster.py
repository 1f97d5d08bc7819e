"""Nodes with real daemons and agents, a folder as their mirror, and jobs whose ranks are processes.

The ranks use the Python package without torch: their collectives go through the test's process.
"""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import warnings
from pathlib import Path

import ckptd
import numpy as np
from ckptd._native.library import library
from ckptd._ranks.group import Group
from harness import PATIENCE_S, Store, end_process, wait_until

RUN = "run"


def state_of(ticket=0, frozen=0):
    """With a mirror, the ranks divide these tensors among them, so every part is needed. With many
    `frozen` elements, each part there builds on the one before it."""
    state = {f"w{index}": np.full(4, 10.0 * ticket + index) for index in range(3)}
    return state | {f"f{i}": np.random.default_rng(i).random(frozen) for i in range(3) if frozen}


def listing(done):
    """The output of `ckpt ls --json`, by the ticket that each checkpoint was saved with."""
    assert done.returncode in (0, 3), done.stderr
    return {int(each["metrics"]["ticket"]): each for each in json.loads(done.stdout or "[]")}


class Mirror:
    """A folder on a share that can be unmounted."""

    def __init__(self, share):
        self.share, self.path = share, share / "mirror"
        self.path.mkdir(parents=True)
        self._reader = Store(share.with_name("unused"))

    def listed(self):
        return listing(self._reader.ckpt("ls", "--json", "--remote", self.path, RUN, status=None))

    def parts(self):
        """The id, the UUID and the rank of each part's object, committed or not."""
        names = (path.name.split(".") for path in self.path.rglob("*.part"))
        return sorted((int(id), uuid, int(rank)) for id, uuid, rank, *_ in names)

    def sources(self):
        """Likewise for the parts that commits build on."""
        commits = (json.loads(path.read_bytes()[16:-32]) for path in self.path.rglob("*.commit"))
        parts = (part for commit in commits for part in commit["parts"])
        names = {name for part in parts for name in part.get("sources", ())}
        named = (name.split(".") for name in names)
        return sorted((int(id), uuid, int(rank)) for id, uuid, rank, *_ in named)

    @contextlib.contextmanager
    def unmounted(self):
        aside = self.share.rename(self.share.with_name("unmounted"))
        try:
            yield
        finally:
            aside.rename(self.share)


class Machine(Store):
    """A node. Its daemon and its agent start on demand."""

    def __repr__(self):
        return self.path.name

    def listed(self):
        return listing(self.ckpt("ls", "--json", RUN, status=None))

    def agents(self):
        wanted, pids = f"--agent\0--socket\0{self.socket}\0".encode(), []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                pids += [int(path.parent.name)] * (wanted in path.read_bytes())
        return pids

    def signal_agents(self, number):
        for pid in self.agents():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def hold(self):
        """Stops the node's uploads, as a slow network would."""
        self.signal_agents(signal.SIGSTOP)

    def release(self):
        self.signal_agents(signal.SIGCONT)

    def await_agents(self):
        wait_until(lambda: not self.agents(), f"the agent of {self} ends")

    def crash(self):
        for pid in self.agents():
            end_process(pid, signal.SIGKILL)
        self.kill()

    def wipe(self):
        self.crash()
        shutil.rmtree(self.path, ignore_errors=True)

    def close(self):
        """An agent would wait some seconds for its daemon to come back."""
        for pid in self.agents():
            end_process(pid, signal.SIGKILL)
        super().close()

        # Clients restart a daemon that has crashed, so only its last words tell.
        log = self.path / "daemon.log"
        text = log.read_text() if log.exists() else ""
        assert not re.search(r"corrupt|malloc\(\)|free\(\)|[Aa]ssert", text), text


class PipeGroup(Group):
    def __init__(self, rank, size, pipe):
        self.rank, self.size, self._pipe = rank, size, pipe

    def gather(self, step, work, deadline):
        self._pipe.send(("gather", outcome_of(work)))
        return values_of(self._pipe.recv())

    def maximum(self, numbers, deadline):
        return [max(each) for each in zip(*self.gather("", lambda: numbers, deadline), strict=True)]


def outcome_of(work, *args):
    try:
        return None, work(*args)
    except Exception as error:
        return error, None


def values_of(outcomes):
    for error, _ in outcomes:
        if error:
            raise error
    return [value for _, value in outcomes]


class Rank:
    """What a job's process can be told to do."""

    def __init__(self, run, rank, frozen):
        self.run, self.rank, self.frozen = run, rank, frozen
        self.wait, self.close = run.wait, run.close

    def resume(self, which, timeout=None):
        """Gives the ticket of the restored state, or None for a fresh run."""
        state = {key: 0 * value for key, value in state_of(0, self.frozen).items()}
        if self.run.resume(state, which, timeout=timeout) == 0:
            return None
        ticket = int(state["w0"][0] // 10)
        assert all(
            (state[key] == value).all() for key, value in state_of(ticket, self.frozen).items()
        )
        return ticket

    def save(self, ticket, step, loss, tags=()):
        metrics = {"ticket": ticket, "loss": loss}
        self.run.save(step, state_of(ticket, self.frozen), metrics=metrics, tags=list(tags))

    def settle(self):
        """Waits for the store, and not for the mirror."""
        self.run._connected().wait(None)

    def tag(self, which):
        if self.rank == 0:
            self.run.tag(which, "kept")

    def untag(self, which):
        if self.rank == 0:
            self.run.untag(which, "kept")

    def remove(self, which):
        """As the adapters remove: without waiting for the mirror."""
        if self.rank == 0:
            self.run._change(library().remove, which, True, True)


def serve(pipe, rank, machines, mirror, policy, frozen):
    warnings.simplefilter("ignore")
    run = ckptd.Run(RUN, store=machines[rank].path, mirror=mirror.path, **policy)
    if len(machines) > 1:
        run._group = PipeGroup(rank, len(machines), pipe)
    orders = Rank(run, rank, frozen)
    while True:
        name, args = pipe.recv()
        pipe.send(("done", outcome_of(getattr(orders, name), *args)))


class Job:
    """One rank on each of `machines`, where a machine may come twice."""

    def __init__(self, machines, mirror, policy, frozen):
        self.machines = list(dict.fromkeys(machines))
        self._pipes, self._processes = [], []
        context = multiprocessing.get_context("fork")
        for rank in range(len(machines)):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, machines, mirror, policy, frozen
            self._processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def do(self, name, *args):
        """Has every rank call a method of Rank, and gives the result on which they agree."""
        message = name, args
        while True:
            for pipe in self._pipes:
                pipe.send(message)
            assert all(pipe.poll(PATIENCE_S) for pipe in self._pipes), f"{name} hangs"
            kinds, message = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
            assert len(set(kinds)) == 1, f"the ranks are out of step in {name}: {message}"
            if kinds[0] == "done":
                (value,) = set(values_of(message))
                return value

    def kill(self):
        for process in self._processes:
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()


class Cluster(contextlib.ExitStack):
    """Ends its jobs and its daemons when it exits."""

    def __init__(self, folder, policy, frozen=0):
        super().__init__()
        self.policy, self.frozen = policy, frozen
        self.mirror = Mirror(folder / "share")
        self.machines = [Machine(folder / name) for name in "abc"]
        for machine in self.machines:
            self.callback(machine.close)

    def start(self, *machines, **options):
        job = Job(machines, self.mirror, self.policy | options, self.frozen)
        self.callback(job.kill)
        return job
