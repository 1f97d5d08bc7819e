"""A trainer that is killed and restarted resumes from the daemon's memory, and warms its window."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import ckptd
import numpy as np
import pytest
from harness import ROOT, wait_until
from wire import Wire

MIB = 1 << 20
TRAINER = """
import ckptd, ctypes, os, re, numpy as np
run = ckptd.Run("run")
run.save(1, {"w": np.arange(17 << 20, dtype=np.int32)})
run.wait()
window = int(re.search(r"^(\\w+)-.*ckpt-window", open("/proc/self/maps").read(), re.M)[1], 16)
"""


def train(ending):
    env = os.environ | {"PYTHONPATH": str(ROOT / "client/python")}
    subprocess.run([sys.executable, "-c", TRAINER + ending], env=env)


def windows_mib(pid):
    maps = re.findall(r"^(\w+)-(\w+).*ckpt-window", Path(f"/proc/{pid}/maps").read_text(), re.M)
    return sorted((int(end, 16) - int(start, 16)) // MIB for start, end in maps)


def resumed(run):
    state = {"w": np.zeros(17 << 20, np.int32)}
    assert run.resume(state) == 2
    return (state["w"] == np.arange(17 << 20)).all()


def hide_packs(store):
    for pack in (store.path / "packs").rglob("*"):
        if pack.is_file():
            pack.write_bytes(b"")


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "raise MemoryError"])
def test_a_restart_needs_no_disk_and_ends_with_one_warm_window(store, ending):
    train(ending)
    kept = Path(f"/proc/{store.pid}/maps").read_text().split("ckpt-window")[0].splitlines()[-1]
    assert windows_mib(store.pid) == [68]
    hide_packs(store)
    with ckptd.Run("run") as run:
        assert resumed(run)
        wait_until(lambda: kept not in Path(f"/proc/{store.pid}/maps").read_text(), "its end")
        wait_until(lambda: windows_mib(store.pid) == [68], "the new window")
        warmed = windows_mib("self")
        run.save(2, {"w": np.zeros(17 << 20, np.int32)})
        assert windows_mib("self") == warmed


def test_a_window_that_was_half_overwritten_falls_back_to_the_disk(store):
    train("ctypes.memset(window + 12345, 7, 30 << 20); os.kill(os.getpid(), 9)")
    assert windows_mib(store.pid) == [68]
    with ckptd.Run("run") as run:
        assert resumed(run)


@pytest.mark.parametrize("ending", ["", "run.close(); os.kill(os.getpid(), 9)"])
def test_a_trainer_that_ends_in_good_order_leaves_no_memory_behind(store, ending):
    train(ending)
    wait_until(lambda: windows_mib(store.pid) == [], "the end of the window")


def test_a_reader_that_stays_open_does_not_keep_the_window(store):
    train("os.kill(os.getpid(), 9)")
    with Wire(store) as reader, ckptd.Run("other") as run:
        reader.call("open", run="run")
        reader.attach(reader.call("read", struct.pack("<QQ", 4, 4), rank=0))
        reader.call("more", consumed=0)
        assert reader.body == struct.pack("<i", 1) and 68 in windows_mib(store.pid)
        run.warm({"w": np.zeros(80 << 20, np.uint8)})
        wait_until(lambda: 68 not in windows_mib(store.pid), "the end of the kept window")


def test_a_kept_window_gives_way_to_one_that_the_budget_cannot_hold_beside_it(store):
    store.start("--staging", "100MiB")
    train("os.kill(os.getpid(), 9)")
    with ckptd.Run("other") as run:
        run.warm({"w": np.zeros(40 << 20, np.uint8)})
        wait_until(lambda: windows_mib(store.pid) == [40], "the end of the kept window")
