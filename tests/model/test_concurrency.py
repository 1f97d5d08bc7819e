"""Many clients do everything at once, while they and the daemon are killed; model.py judges.

The seed fixes what each client chooses and when the kills come, but not how the threads interleave,
so a failure keeps its journal. CKPT_MODEL_OPS makes the run longer.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess

from harness import BUILD, PATIENCE_S, end_process, wait_until
from model import Model
from series import files
from wire import Wire

OPS = int(os.environ.get("CKPT_MODEL_OPS", 900 if BUILD.name in ("asan", "tsan") else 3000))
CLIENTS = 8
OPS_BETWEEN_KILLS = min(150, OPS // 8)

# The store is full now and then, and some saves get less staging than they want.
CONFIG = "max_size = 20MB\nstaging = 48MiB\nworkers = 4\n"


class Stage:
    """The actors and their journal. The daemon is started by whichever actor misses it."""

    def __init__(self, store, folder, seed):
        self.store, self.seed = store, seed
        self.path, self.reports = folder / "journal", folder / "reports"
        self.reports.mkdir()
        self.journal = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.read_bytes = self.ended = 0
        self.numbers = itertools.count(1)
        self.actors = {}
        self.daemons_seen, self.daemons_ended = set(), set()
        self.env = store.env | {"CKPT_TEST_DAEMON": str(BUILD / "ckptd")}
        for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
            self.env[name] = f"{os.environ.get(name, '')}:log_path={self.reports}/report"

    def close(self):
        for actor in self.actors.values():
            actor.kill()
            actor.communicate()
        os.close(self.journal)

    def spawn(self, *own_run):
        number = next(self.numbers)
        command = [BUILD / "tests/model/actor", self.path, self.seed, number, CLIENTS, *own_run]
        actor = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, env=self.env)
        actor.number = number
        return actor

    def dismiss(self, actor):
        actor.communicate(timeout=PATIENCE_S)
        self.check_reports()
        assert actor.returncode == 0

    def check_reports(self):
        reports = "\n".join(path.read_text() for path in self.reports.iterdir())
        assert not reports, reports

    @contextlib.contextmanager
    def operation(self, kind, **fields):
        def write(**line):
            os.write(self.journal, b"\n" + json.dumps({"op": op, **line}).encode())

        op = -next(self.numbers)
        write(event="begin", kind=kind, actor=0, **fields)
        yield
        write(event="end", rc=0)

    def await_ops(self, count):
        def has_come():
            with open(self.path, "rb") as journal:
                journal.seek(self.read_bytes)
                self.ended += journal.read().count(b'"end"')
                self.read_bytes = journal.tell()
            with contextlib.suppress(FileNotFoundError):
                self.daemons_seen.add(int(os.readlink(self.store.path / "pid")))
            self.check_reports()
            assert all(actor.poll() is None for actor in self.actors.values())
            return self.ended >= goal

        goal = self.ended + count
        wait_until(has_come, "the clients get on")

    def kill_client(self, run):
        actor = self.actors[run]
        with self.operation("kill client", victim=actor.number):
            actor.kill()
            actor.communicate()
        self.actors[run] = self.spawn(run)

    def choose_daemon(self):
        """The process id of the one that is to be ended."""

        def ask():
            with contextlib.suppress(OSError), Wire(self.store) as wire:
                return wire.call("hello", version=1)["pid"]

        self.daemons_ended.add(pid := wait_until(ask, "a daemon answers"))
        return pid

    def kill_daemon(self, lose_index):
        pid = self.choose_daemon()
        with self.operation("kill daemon"):
            if lose_index:
                (self.store.path / "index.db").unlink()
            end_process(pid, signal.SIGKILL)

    def stop_daemon(self):
        pid = self.choose_daemon()
        with self.operation("stop daemon"):
            end_process(pid, signal.SIGTERM)

    def check_daemons(self):
        """Clients start another daemon and try again, which would hide one that has crashed."""
        log = (self.store.path / "daemon.log").read_text()
        assert "damage" not in log and "broken invariant" not in log
        assert self.daemons_seen and self.daemons_seen <= self.daemons_ended, "a daemon crashed"

    def play(self, chance):
        for run in range(CLIENTS):
            self.actors[run] = self.spawn(run)
        blows = [lambda: self.kill_client(chance.randrange(CLIENTS))] * 6
        blows += [lambda: self.kill_daemon(False), lambda: self.kill_daemon(True), self.stop_daemon]
        rounds = round(OPS / OPS_BETWEEN_KILLS / len(blows))
        for _ in range(rounds):
            for blow in chance.sample(blows, len(blows)):
                self.await_ops(chance.randrange(1, 2 * OPS_BETWEEN_KILLS))
                blow()
        self.await_ops(OPS_BETWEEN_KILLS)
        for actor in self.actors.values():
            actor.stdin.close()
            actor.stdin = None
        for run in list(self.actors):
            self.dismiss(self.actors[run])
            del self.actors[run]


def check_holds_nothing(wire):
    """Of memory and connections, once every client has left."""

    def is_idle():
        status = wire.call("status")
        return (status["connections"], status["staging_used_bytes"], status["saves"]) == (1, 0, [])

    wait_until(is_idle, "the daemon has let go of its clients")


def test_nothing_acknowledged_is_lost_and_nothing_leaks(store, tmp_path, seed):
    store.path.mkdir()
    (store.path / "ckptd.conf").write_text(CONFIG)
    with contextlib.closing(Stage(store, tmp_path, seed)) as stage:
        print(f"The journal is {stage.path}")
        stage.play(random.Random(seed))
        stage.dismiss(stage.spawn())
        with Wire(store) as wire:
            check_holds_nothing(wire)
        stage.stop_daemon()

        # Background compaction has not had a quiet moment until now.
        assert store.start("--idle-exit", "1s", env=stage.env).wait(PATIENCE_S) == 0
        stage.dismiss(stage.spawn())
        counts = Model(stage.path).check()
        print(dict(sorted(counts.items())))
        assert all(counts[name] for name in ("durable", "taken", "thinned", "read"))

        with Wire(store) as wire:
            for run in wire.call("runs")["items"]:
                wire.call("remove_run", run=run["run"], force=True)
            wire.call("gc")
            assert wire.call("status")["stored_bytes"] == 0
        stage.stop_daemon()
        stage.check_reports()
        stage.check_daemons()
    for section in ("packs", "manifests", "commits", "runs", "damage", "drafts"):
        assert files(store, section) == []
