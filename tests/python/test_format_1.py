"""The trees that the first release saved still load as they were: classes, ties and generators."""

import random

import ckptd
import format_1
import numpy as np
import pytest
import torch
from comparing import assert_same
from compatibility import unpack


@pytest.fixture
def remote(store, tmp_path):
    """A remote has no owners, so any user can read it through the package."""
    return unpack("remote", tmp_path)


def test_a_tree_has_its_classes_and_its_ties(remote):
    with ckptd.Run("tree", mirror=remote) as run:
        for which, step in ("first", 1), ("healthy", 2):
            loaded = run.load(which)
            assert_same(loaded, format_1.tree(step))
            assert loaded["head"].data_ptr() == loaded["embedding"].data_ptr()


def test_the_parts_of_two_ranks_join(remote):
    with ckptd.Run("ranks", mirror=remote) as run:
        torch.testing.assert_close(run.load(), format_1.joined(), rtol=0, atol=0)


def test_training_resumes_with_its_generators(remote):
    state, saved = format_1.training(0), format_1.training(1)
    with ckptd.Run("training", mirror=remote) as run:
        assert run.resume(state) == 6
    torch.testing.assert_close(state["model"].state_dict(), saved["model"].state_dict())
    found, wanted = (each["optimizer"].state_dict() for each in (state, saved))
    torch.testing.assert_close(found["state"], wanted["state"], rtol=0, atol=0)
    assert found["param_groups"][0]["lr"] == 0.5
    assert random.random() == random.Random(format_1.SEED).random()
    assert np.random.rand() == np.random.RandomState(format_1.SEED).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(format_1.SEED))
