"""The built ckpt with shim.c under it, on a disk that has a folder remote or what a get wrote.

The daemons that it talks to are on other disks, which never fail.
"""

import errno
import json
import os
import subprocess

from harness import Store
from machine import Traced
from promises import check_allowed, observe
from scenarios import RUN
from sweeps import Sweeper
from wire import Refused, Wire

REMOTE = "remote"
NEWEST = ("newest", RUN)
LAST_STEP = 9  # no scenario pushes it
NOT_FOUND = 3


class Node(Store):
    def __init__(self, path):
        super().__init__(path)
        self.start("--compaction", "off", stderr=subprocess.DEVNULL)
        self.wire = Wire(self)

    def close(self):
        self.wire.close()
        super().close()


class ClientMachine(Traced):
    """It has no daemon to start, wait for or kill."""

    daemon = None

    def __init__(self, shim, disk, source, like_nfs):
        super().__init__(shim, disk)
        self.source, self.said = source, ""
        self.shimmed |= {"CRASH_LIKE_NFS": "1"} if like_nfs else {}

    def start(self):
        pass

    settle = kill = start

    def log(self):
        return self.said

    def ckpt(self, *args, answers=(0,)):
        options = {"cwd": self.root, "env": self.source.env | self.shimmed, "status": None}
        done = self.source.ckpt(*args, "--no-start", **options)
        self.said += done.stderr
        if done.returncode not in answers:
            self.catch_up()
            causes = [os.strerror(event.error) for event in self.events if event.error]
            assert done.returncode == 2 and any(cause in done.stderr for cause in causes), done
            raise Refused({"code": errno.EIO, "message": done.stderr})


def written_files(root):
    """As facts: a file's bytes, and True for a folder."""
    paths = {path: path.relative_to(root) for path in root.rglob("*")}
    return {
        ("file", str(name)): path.is_dir() or path.read_bytes()
        for path, name in paths.items()
        if name.parts[0] != REMOTE and not name.name.startswith(".ckpt-partial-")
    }


def listed(node, remote):
    done = node.ckpt("ls", RUN, "--json", "--remote", remote, status=None)
    assert done.returncode in (0, NOT_FOUND), done.stderr
    return json.loads(done.stdout or "[]")


def pulled(node, remote):
    """As facts: what another node gets of each checkpoint that is listed."""
    checkpoints = listed(node, remote)
    try:
        for checkpoint in checkpoints:
            node.ckpt("pull", f"{RUN}@id:{checkpoint['id']}", remote)
        facts = {f: value for f, value in observe(node.wire)[0].items() if f[0] == "checkpoint"}
    finally:
        for item in node.wire.call("runs")["items"]:
            node.wire.call("remove_run", run=item["run"], force=True)
    facts |= {("parts", int(part.name.split(".")[0])): True for part in remote.rglob("*.part")}
    return facts | {NEWEST: checkpoints[-1]["step"] if checkpoints else None}


def check_swept(node, remote):
    """The remote takes another push, and a prune then leaves only what is listed."""
    node.ckpt("push", f"{RUN}@{LAST_STEP}", remote)
    node.ckpt("prune", RUN, "--keep-last", 1, "--remote", remote)
    kept = listed(node, remote)
    needed = sum(1 + checkpoint["ranks"] for checkpoint in kept)
    tags = {
        path
        for each in kept
        for path in list(remote.rglob(f"*.{each['uuid']}.*.tag"))[: len(each["tags"])]
    }
    files = [path.name for path in remote.rglob("*") if path.is_file() and path not in tags]
    assert len(files) == needed, f"{needed} files are needed, and there are {files}"


class ClientSweeper(Sweeper):
    """ckpt reads from the node `source`, and `other` pulls."""

    def __init__(self, shim, seed, source, other):
        super().__init__(shim, seed)
        self.source, self.other, self.like_nfs = source, other, False

    def boot(self, disk):
        return ClientMachine(self.shim, disk, self.source, self.like_nfs)

    def examine(self, machine, promises):
        remote = machine.root / REMOTE
        facts = written_files(machine.root)
        check_allowed(facts | (pulled(self.other, remote) if remote.exists() else {}), promises)
        if remote.exists():
            check_swept(self.source, remote)

    def carry_on(self, life, refused):
        if refused:
            assert life.do(refused.again or refused), life.refusal
