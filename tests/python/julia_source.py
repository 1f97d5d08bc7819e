"""Runs a short Julia program against the package's source, without the wait for precompiling."""

import shutil
import subprocess

import pytest
from harness import PATIENCE_S, ROOT

SOURCE = ROOT / "client" / "julia" / "src"


def run_julia(program):
    """The program finds the package as `Ckptd`. Gives what it printed."""
    if not shutil.which("julia"):
        pytest.skip("julia is not on the PATH")
    options = ["--startup-file=no", "-O0", "-g0", "--compile=min"]
    command = ["julia", *options, "--load", SOURCE / "Ckptd.jl", "-e", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
