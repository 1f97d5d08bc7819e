"""Fixtures for the tests of power cuts and faults."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from client_machine import ClientSweeper, Node
from client_scenarios import fill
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


@pytest.fixture(scope="session")
def nodes(scratch):
    with (
        contextlib.closing(Node(scratch / "source node")) as source,
        contextlib.closing(Node(scratch / "other node")) as other,
    ):
        fill(source)
        yield source, other


@pytest.fixture
def client_sweeper(shim, seed, nodes, record_property):
    made = ClientSweeper(shim, seed, *nodes)
    yield made
    record_property("counts", {f"{name}, of ckpt": count for name, count in made.counts.items()})
