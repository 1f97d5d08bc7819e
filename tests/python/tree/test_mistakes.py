"""A common typo is refused or warned of, and the message says what to write instead."""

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


def test_resuming_into_a_copy_of_an_optimizer_s_state_warns(store):
    run, state = ckptd.Run("r"), trained(torch.optim.Adam)
    run.save(0, state)
    fresh = torch.optim.Adam(state["model"].parameters())
    with pytest.warns(UserWarning, match='"optimizer".*the optimizer itself') as caught:
        run.resume(state | {"optimizer": fresh.state_dict()})
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run.load(like=state | {"optimizer": fresh.state_dict()})
        run.resume(state | {"optimizer": fresh})


def test_a_best_metric_that_looks_misspelt_warns_at_the_first_save(store):
    with pytest.warns(UserWarning, match='keep_best.*"val_loss".*"val/loss"'):
        ckptd.Run("a", keep_best="val_loss:min:2").save(0, {}, metrics={"val/loss": 1})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ckptd.Run("b", keep_best="val:acc:max").save(0, {}, metrics={"val:acc": 1, "loss": 1})
        ckptd.Run("c", keep_best="val_loss").save(0, {}, metrics={"loss": 1})


def test_dropping_the_compile_wrapper_also_suits_a_model_that_had_none(store):
    run = ckptd.Run("r")
    run.save(0, {"model": nn.Linear(1, 1), "step": 0})
    weights = run.load(only="model.*", rename={"_orig_mod": ""})["model"]
    assert list(weights) == ["weight", "bias"]
    for rename in {"_orig_mod": "module"}, {"_orig_mod": "", "modle": ""}:
        with pytest.raises(ckptd.NotFound, match="matches no key"):
            run.load(rename=rename)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_number_is_not_cut_to_fit_an_integer_array(store, zeros):
    run = ckptd.Run("r")
    for number, fits in (0.5, False), (float("inf"), False), (300, False), (3, True), (3.0, True):
        run.save(0, {"n": number})
        state = {"n": zeros((), dtype=np.int8 if zeros is np.zeros else torch.int8)}
        if fits:
            run.resume(state)
            assert state["n"] == number
        else:
            with pytest.raises(ckptd.Mismatch, match=r"int8\[\] here"):
                run.resume(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.save({"a": 1}, 1), r"save\(step, state\)"),
        (lambda run: run.load({"a": 1}), r"load\(like=state\)"),
        (lambda run: run.load(-1), '"latest"'),
        (lambda run: run.save(1, {}, metrics=0.5), "metrics must be a dict"),
        (lambda run: run.save(1, {}, meta="note"), "meta must be a dict"),
        (lambda run: run.save(1, {}, meta={"log": "x" * 2**21}), "metadata takes 2097152.*1 MiB"),
        (lambda run: run.load(rename=("a", "b")), "rename must be a dict"),
        (lambda run: run.save(1, {"rng": ckptd.RNG}), r"an instance, RNG\(\)"),
        (lambda run: run.save(1, [nn.ReLU().state_dict]), "the object itself"),
        (lambda run: run.resume(3), "the state: a dict in the checkpoint"),
        (lambda run: run.resume({"a": 0}), "only="),
    ],
)
def test_a_misused_argument_is_explained(store, call, message):
    run = ckptd.Run("r")
    run.save(0, {"a": 1, "b": 2})
    with pytest.raises(ckptd.Error, match=message):
        call(run)


def test_a_mismatch_says_that_the_checkpoint_was_thinned(store):
    run = ckptd.Run("r", thin="optimizer:1")
    state = {"model": np.ones(2), "optimizer": np.ones(3)}
    for step in range(2):
        run.save(step, state).wait()
    store.json("prune", "r")
    with pytest.raises(ckptd.Mismatch, match="r@0 was thinned"):
        run.resume(state, 0)


def test_the_way_out_is_a_python_argument_and_not_a_flag(store, tmp_path):
    run = ckptd.Run("r")
    run.save(0, {"a": np.ones(1)}, tags="keep")
    run.get(tmp_path / "out")
    with pytest.raises(ckptd.Error, match="with overwrite=True$"):
        run.get(tmp_path / "out")
    with pytest.raises(ckptd.Error, match="use force=True$"):
        run.remove(0)


@pytest.mark.parametrize("option", [{"keep_best": "accuracy"}, {"keep_last": 0}, {"thin": "x"}])
def test_a_bad_policy_is_refused_before_any_training(store, option):
    with pytest.raises(ckptd.Invalid, match=next(iter(option)).replace("_", "-")):
        ckptd.Run("r", **option)
