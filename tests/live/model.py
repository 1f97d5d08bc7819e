"""What the manual's train.py imports. Each step counts itself, in the state and in a file."""

import os
import time
from pathlib import Path

import numpy as np

TRAINED = Path("trained")

# The first life never ends by itself, and the next has five steps to go.
STEPS = len(TRAINED.read_text().split()) + 5 if "SLURM_RESTART_COUNT" in os.environ else 10**9


def build():
    return {"count": np.zeros(1 << 20, np.int64)}


def train(state):
    with TRAINED.open("a") as file:
        print(state["count"][-1], file=file)
    state["count"] += 1
    time.sleep(0.1)
