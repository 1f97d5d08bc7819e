"""A common slip is refused or warned of, and the message says what to write instead."""

import warnings

import ckptd
import numpy as np
import pytest
import torch
from torch import nn


def trained(optimizer_class, **options):
    model = nn.Linear(2, 1)
    optimizer = optimizer_class(model.parameters(), lr=0.1, **options)
    model(torch.ones(2)).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    ("saved", "resumed"), [("Adam", "SGD"), ("SGD", "AdamW"), ("RMSprop", "SGD")]
)
def test_the_state_of_another_optimizer_is_refused(store, saved, resumed):
    run = ckptd.Run("r")
    run.save(0, trained(getattr(torch.optim, saved)))
    state = trained(getattr(torch.optim, resumed))
    options = set(state["optimizer"].param_groups[0])
    with pytest.raises(ckptd.Mismatch, match=f"another kind of optimizer.*{resumed} here"):
        run.resume(state)
    with pytest.warns(ckptd.Skipped):
        run.resume(state, strict=False)
    assert set(state["optimizer"].param_groups[0]) == options
