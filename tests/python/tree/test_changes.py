"""A resume knows which of the program's settings it replaces."""

import argparse
import enum
import math
import random

import ckptd
import numpy as np
import torch
from ckptd._tree.keys import Patterns
from ckptd._tree.restore import Request, Restoring


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


def job(seed, lr, betas, decay, **config):
    random.seed(seed)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr, betas, weight_decay=decay)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=seed),
        "config": argparse.Namespace(**config),
        "generators": [ckptd.RNG(), random.Random(seed), np.random.default_rng(seed)],
        "global_step": 0,
        "best": math.inf,
        "history": [],
    }


def test_settings_are_listed_and_progress_is_not(store):
    old = job(1, 1e-4, (0.9, 0.95), 0.1, data="a", mode=Mode.FAST, warmup_steps=9, tag="x", same=1)
    old["model"](torch.ones(2)).sum().backward()
    old["optimizer"].step()
    old["scheduler"].step(0.5)
    run = ckptd.Run("r")
    run.save(5, old | {"global_step": 5, "best": 0.5, "history": [0.5]}).wait()

    new = job(2, 1e-3, (0.9, 0.99), 0, data="b", mode=Mode.EXACT, warmup_steps=0, tag=None, same=1)
    request = Request(new, True, Patterns(None), Patterns(None), None, True)
    restoring, _ = run._finder.read("latest", None, lambda opened: Restoring(opened, request))
    assert sorted(restoring.changes) == [
        "config.data: 'b' -> 'a'",
        "config.mode: 'EXACT' -> 'FAST'",
        "config.warmup_steps: 0 -> 9",
        "optimizer.param_groups.0.betas: (0.9, 0.99) -> (0.9, 0.95)",
        "optimizer.param_groups.0.lr: 0.001 -> 0.0001",
        "optimizer.param_groups.0.weight_decay: 0 -> 0.1",
        "scheduler.patience: 2 -> 1",
    ]
