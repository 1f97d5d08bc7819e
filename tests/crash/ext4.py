"""Cuts scenarios short on a real ext4, and prints the counts as JSON.

Usage, as root in a mount namespace of its own: ext4.py FOLDER SEED ROUNDS
"""

import collections
import fcntl
import itertools
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

from harness import PATIENCE_S
from machine import WiredStore
from promises import Promises, check_files, check_store
from scenarios import SCENARIOS, START, STOP, perform

EXT4_IOC_SHUTDOWN = 0x8004587D
EXT4_GOING_FLAGS_NOLOGFLUSH = 2


class Filesystem:
    def __init__(self, folder):
        self.image, self.path = folder / "ext4.img", folder / "ext4"
        self.path.mkdir()
        subprocess.run(["mkfs.ext4", "-q", self.image, "48M"], check=True, stdout=sys.stderr)
        self.mount()

    def mount(self):
        subprocess.run(["mount", "-o", "loop", self.image, self.path], check=True)

    def cut_power(self):
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        device = os.fstat(folder).st_dev

        # On any other filesystem, this would take the machine down.
        backing = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file")
        if not Path(backing.read_text().rstrip("\n")).samefile(self.image):
            raise RuntimeError(f"{self.path} is not the mount of {self.image}")
        fcntl.ioctl(folder, EXT4_IOC_SHUTDOWN, struct.pack("I", EXT4_GOING_FLAGS_NOLOGFLUSH))
        os.close(folder)
        subprocess.run(["umount", self.path], check=True)
        self.mount()


def take(store, steps, promises):
    for step in steps:
        promises = perform(store, step, promises).holding(step.side_effects)
    return promises


def interrupt(store, step, promises, delay_s):
    """Kills the daemon after the delay, or when the step ends. Says whether it was answered."""
    daemon = store.daemon
    timer = threading.Timer(delay_s, daemon.kill)
    timer.start()
    try:
        return take(store, [step], promises), True
    except Exception:
        if not timer.finished.wait(1) or daemon.wait() != -9:
            raise
        return promises.allowing(step.changes | step.side_effects), False
    finally:
        timer.cancel()
        store.kill()


def run_round(filesystem, scenario, chance, counts):
    store = WiredStore(filesystem.path / "data" / "store", filesystem.path.parent)
    *earlier, last = scenario.steps[: chance.randint(1, len(scenario.steps))]
    try:
        promises = take(store, scenario.setup, Promises())
        if store.daemon:
            take(store, [STOP], promises)
        if scenario.setup:
            subprocess.run(["sync", "--file-system", filesystem.path], check=True)
        promises = take(store, [START, *earlier], promises)
        delay_s = chance.choice([chance.uniform(0, 0.01), chance.uniform(0, 0.05), PATIENCE_S])
        promises, answered = interrupt(store, last, promises, delay_s)

        (filesystem.path / "unsynced").write_text("unsynced")
        filesystem.cut_power()
        left = [file.read_text() for file in filesystem.path.glob("unsynced")]
        counts["ext4 shutdowns"] += 1
        counts["ext4 shutdowns within a request"] += not answered
        counts["ext4 shutdowns that lost an unsynced file"] += left != ["unsynced"]

        check_files(store, promises)
        store.start()
        check_store(store, promises)
    except BaseException:
        print(f"in `{last.name}`, after {len(earlier)} steps\n{store.log()}", file=sys.stderr)
        raise
    finally:
        store.kill()
    shutil.rmtree(store.path.parent)


def main(folder, seed, rounds):
    filesystem, chance, counts = Filesystem(folder), random.Random(seed), collections.Counter()
    for name in itertools.islice(itertools.cycle(SCENARIOS), rounds):
        print(name, file=sys.stderr)
        run_round(filesystem, SCENARIOS[name](), chance, counts)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
