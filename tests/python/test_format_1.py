"""The trees that the first release saved still load as they were: classes, ties and generators.
A job with a mirror goes on from them."""

import os
import random

import ckptd
import format_1
import numpy as np
import pytest
import torch
from comparing import assert_same
from compatibility import expected, unpack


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


needs_owner = pytest.mark.skipif(
    os.getuid() != expected()["uid"] and not os.environ.get("CI"),
    reason="only root, who owns the runs in the released store, can save to them",
)


@pytest.mark.parametrize(
    "released",
    ["remote", *(pytest.param(each, marks=needs_owner) for each in ("store", "store remote"))],
)
def test_a_job_with_a_mirror_goes_on_from_what_the_release_wrote(store, other, tmp_path, released):
    for name in released.split():
        unpack(name, tmp_path)
    mirror = tmp_path / "remote"
    with ckptd.Run("tree", mirror=mirror, keep_last=2) as run:
        state = format_1.tree(0)
        assert run.resume(state, "healthy") == 3
        assert_same(state, format_1.tree(2))
        for step in 3, 4, 5:
            run.save(step, format_1.tree(step))

    # Step 1 stays for its tag, and the new ids are above that of the step 3 that had diverged.
    listed = store.json("ls", "tree", "--remote", mirror)
    assert [(each["id"], each["step"]) for each in listed] == [(1, 1), (5, 4), (6, 5)]
    with ckptd.Run("tree", mirror=mirror, store=other.path) as run:
        assert_same(run.load(), format_1.tree(5))
        assert_same(run.load("first"), format_1.tree(1))
