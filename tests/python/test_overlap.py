"""With overlap=True a save's copy runs beside training, and must never mix two steps."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import ckptd
import pytest
import torch
from ckptd._native.client import late_copies
from ckptd._native.library import call
from harness import PATIENCE_S, wait_until
from torch import nn


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 256))


def backward(model):
    model(torch.randn(4, 256)).square().mean().backward()


def plain(state):
    return copy.deepcopy({key: each.state_dict() for key, each in state.items()})


def assert_stored(run, step, expected):
    def tensors(tree):
        return {key: each.get("state", each) for key, each in tree.items()}

    torch.testing.assert_close(tensors(run.load(step)), tensors(expected), rtol=0, atol=0)


@pytest.fixture
def state():
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters())
    backward(model)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("as_dicts", [False, True])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_each_checkpoint_is_the_state_at_its_save(store, kind, as_dicts):
    model = new_model()
    average = torch.optim.swa_utils.AveragedModel(model)
    first = torch.optim.AdamW(model[:2].parameters(), **{kind: True})
    second = torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9, **{kind: True})
    state, expected = {"model": model, "average": average, "first": first, "second": second}, {}
    with ckptd.Run("run", overlap=True) as run:
        for step in range(4):
            for _ in range(2):
                backward(model)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for optimizer in first, second:
                optimizer.step()
                optimizer.zero_grad()
            expected[step] = plain(state)
            run.save(step, {k: v.state_dict() for k, v in state.items()} if as_dicts else state)
            assert late_copies, "the copy was not left to the background"
            average.update_parameters(model)
        for step, each in expected.items():
            assert_stored(run, step, each)


def test_a_tensor_that_is_changed_behind_its_back_fails_that_save_alone(store, state):
    with ckptd.Run("run", overlap=True) as run:
        run.save(1, state)
        run.wait_for_copy()
        with torch.no_grad():
            state["model"][2].weight[5, 5] = 1
            run.save(2, state)
            state["model"][2].weight[5, 5] = 2
        with pytest.raises(ckptd.Error, match=r'step 2 .* "model.2.weight": it was changed while'):
            run.wait()
        run.save(3, state)
        assert [each.step for each in run.checkpoints()] == [1, 3]


def test_a_write_through_data_fails_the_save_or_comes_too_late_to_matter(store, state):
    with ckptd.Run("run", overlap=True) as run:
        for step in range(10):
            expected = plain(state)
            run.save(step, state)
            for parameter in reversed(list(state["model"].parameters())):
                parameter.data.add_(1)
            try:
                run.wait()
            except ckptd.Error as error:
                assert "it was changed while" in str(error)
            else:
                assert_stored(run, step, expected)


def test_a_save_from_within_a_step_is_the_state_before_that_step(store):
    """Lightning's batch runs in a closure, and a fused step moves no version counter."""
    weight = nn.Parameter(torch.ones(1 << 14))
    weight.grad = torch.arange(1 << 14).ge(8).float()
    optimizer = torch.optim.SGD([weight], 1, fused=True)
    with ckptd.Run("run", overlap=True) as run:

        def closure():
            run.save(1, {"weight": weight})
            assert not late_copies

        optimizer.step(closure)
        run.save(2, {"weight": weight})
        assert late_copies and run.load(1)["weight"].all()


def test_a_step_with_a_closure_waits_only_after_it(store, state, monkeypatch):
    monkeypatch.setattr("ckptd._arrays.torch_overlap._GRACE_S", PATIENCE_S)
    with ckptd.Run("run", overlap=True) as run:
        expected = plain(state)
        run.save(1, state)
        assert state["optimizer"].step(closure=lambda: len(late_copies)) == 1
        assert_stored(run, 1, expected)


def test_what_a_cuda_graph_may_step_is_copied_at_once(store):
    weight = nn.Parameter(torch.ones(1 << 14))
    with ckptd.Run("run", overlap=True) as run:
        run.save(1, {"weight": weight, "optimizer": torch.optim.Adam([weight], capturable=True)})
        assert not late_copies


def test_any_thread_can_wait_for_the_copy(store, state):
    with ckptd.Run("run", overlap=True) as run, ThreadPoolExecutor() as pool, torch.no_grad():
        pool.submit(run.save, 1, state).result()
        run.wait_for_copy()
        state["model"][2].weight.add_(1)


def test_a_signal_handler_can_wait_while_a_save_starts(store, state, monkeypatch):
    def interrupted(*arguments):
        run.wait_for_copy()
        call(*arguments)

    with ckptd.Run("run", overlap=True) as run:
        monkeypatch.setattr("ckptd._native.client.call", interrupted)
        run.save(1, state)


def test_a_change_to_what_was_not_saved_is_no_failure(store, state):
    with ckptd.Run("run", overlap=True) as run, torch.no_grad():
        run.save(1, state, skip="model.0")
        state["model"][0].weight.add_(1)


def test_a_save_lands_though_no_step_follows_and_the_daemon_dies(store, state):
    with ckptd.Run("run", overlap=True) as run:
        expected = plain(state)
        run.save(1, state)
        store.kill()
        wait_until(lambda: store.ckpt("ls", "run", status=None).returncode == 0, "the save")
        assert_stored(run, 1, expected)


def test_a_state_beyond_the_staging_is_copied_before_save_returns(store):
    weight = nn.Parameter(torch.ones(5 << 20))
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight])}
    with ckptd.Run("run", overlap=True, staging_bytes=8 << 20) as run, torch.no_grad():
        run.save(1, state)
        weight.zero_()
        assert run.load(1)["weight"].all()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_does_not_wait_for_its_parents_copy(store, state):
    with ckptd.Run("run", overlap=True) as run:
        run.save(1, state)
        if (child := os.fork()) == 0:
            os._exit(len(late_copies))
        assert os.waitpid(child, 0)[1] == 0
