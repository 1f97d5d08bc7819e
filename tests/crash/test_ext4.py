"""The promises hold on a real filesystem too, and not only on the model of one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT
from scenarios import SCENARIOS
from sweeps import EVERYTHING


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount an ext4 image")
def test_a_shutdown_without_a_flush_breaks_no_promise(tmp_path, seed, record_property):
    rounds = len(SCENARIOS) * (10 if EVERYTHING else 1)
    script = [sys.executable, Path(__file__).with_name("ext4.py"), tmp_path, str(seed), str(rounds)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    counts = json.loads(subprocess.check_output(["unshare", "--mount", *script], env=env))
    record_property("counts", counts)
    assert counts["ext4 shutdowns"] == rounds
    assert counts["ext4 shutdowns that lost an unsynced file"] > rounds / 2
