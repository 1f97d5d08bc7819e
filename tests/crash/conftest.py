"""Fixtures for the tests of power cuts and faults."""

import os
import tempfile
from pathlib import Path

import pytest
from machine import build_shim
from sweeps import Sweeper


@pytest.fixture(scope="session")
def scratch():
    """In memory if possible, since thousands of stores are made and thrown away."""
    runs_code = os.access("/dev/shm", os.W_OK) and not os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC
    with tempfile.TemporaryDirectory(dir="/dev/shm" if runs_code else None) as folder:
        yield Path(folder).resolve()


@pytest.fixture(scope="session")
def shim(scratch):
    return build_shim(scratch)


@pytest.fixture
def sweeper(shim, seed, record_property):
    made = Sweeper(shim, seed)
    yield made
    record_property("counts", dict(made.counts))
