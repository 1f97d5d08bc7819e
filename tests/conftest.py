"""Fixtures for every pytest suite: the built programs, and a store with a real daemon."""

import os
import random

import pytest
from harness import BUILD, Store

os.environ["CKPT_LIBRARY"] = str(BUILD / ".libs" / "libckpt.so")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store that this process and its children use; its daemon starts on demand."""
    made = Store(tmp_path / "store")
    monkeypatch.delenv("CKPT_SOCKET", raising=False)
    monkeypatch.setenv("CKPT_STORE", str(made.path))
    monkeypatch.setenv("PATH", f"{BUILD}{os.pathsep}{os.environ['PATH']}")
    yield made
    made.close()


@pytest.fixture
def seed():
    """A seed that a failing test prints; CKPT_TEST_SEED repeats it."""
    value = int(os.environ.get("CKPT_TEST_SEED") or random.SystemRandom().randrange(2**32))
    print(f"CKPT_TEST_SEED={value}")
    return value
