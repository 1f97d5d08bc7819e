"""A load that does not fit explains itself and changes nothing; one that does changes it all."""

import copy
import pickle
import types

import ckptd
import numpy as np
import pytest
import torch
from comparing import assert_same
from torch import nn


def network(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def train(model, optimizer):
    def loss():
        optimizer.zero_grad()
        value = model(torch.linspace(0, 1, 12).reshape(4, 3)).square().mean()
        value.backward()
        return value

    optimizer.step(loss)


def test_a_mismatch_lists_every_difference_and_touches_nothing(store):
    run = ckptd.Run("r")
    saved = {"first": network(1), "model": network(1, 5), "half": np.ones(2, "f2"), "old": 1}
    run.save(7, saved | {"step": 7})
    state = {"first": network(), "model": network(), "half": np.zeros(2), "new": 2, "step": 0}
    with pytest.raises(ckptd.Mismatch) as raised:
        run.resume(state)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.missing, error.unused) == (["new"], ["old"])
    assert "model.0.weight: float32[5, 3] in the checkpoint, float32[4, 3] here" in str(error)
    assert "half: float16[2] in the checkpoint, float64[2] here" in str(error)
    assert str(error).startswith("r@7") and str(error).count(f"torch {torch.__version__}") == 2
    assert_same(state["first"].state_dict(), network().state_dict())
    assert state["step"] == 0

    with pytest.warns(ckptd.Skipped, match="model.0.weight"):
        assert run.resume(state, strict=False) == 8
    assert (run.skipped.missing, run.skipped.changed) == (["new"], error.changed)
    assert_same(state["first"].state_dict(), network(1).state_dict())
    assert_same(state["model"][0].weight, network()[0].weight)
    assert_same(state["model"][2].bias, saved["model"][2].bias)
    assert (state["step"], state["new"]) == (7, 2)


def wrapped(model, name):
    return nn.ModuleDict({name: model}) if name else model


@pytest.mark.parametrize(
    ("saved_as", "wanted_as", "rename"),
    [
        ("_orig_mod", "", {"_orig_mod": ""}),
        ("module", "_orig_mod", {"module": "_orig_mod"}),
        ("", "module", {"^model": "model.module"}),
    ],
)
def test_a_prefix_is_named_and_its_rename_works(store, saved_as, wanted_as, rename):
    run, model = ckptd.Run("r"), network()
    run.save(0, {"model": wrapped(network(1), saved_as), "step": 1})
    state = {"model": wrapped(model, wanted_as), "step": 0}
    for strict in True, False:
        with pytest.raises(ckptd.Mismatch, match='nothing of "model" matches') as raised:
            run.resume(state, strict=strict)
        assert raised.value.rename == rename and f"rename={rename}" in str(raised.value)
    run.resume(state, rename=rename)
    assert_same(model.state_dict(), network(1).state_dict())


def test_rename_works_on_whole_components(store):
    run = ckptd.Run("r")
    run.save(0, {"module.a": 1, "submodule.b": 2, "x": {"module": {"c": 3}, 4: [5]}})
    assert run.load(rename={"module": ""}) == {"a": 1, "submodule.b": 2, "x": {"c": 3, 4: [5]}}
    assert run.load(rename={"x.module": "y"})["y"] == {"c": 3}
    assert list(run.load(rename={"^module": "m"})["x"]) == ["module", 4]
    with pytest.raises(ckptd.Mismatch, match='"submodule.b" and "module.a" the same key'):
        run.load(rename={"submodule.b": "module.a"})
    with pytest.raises(ckptd.NotFound, match="matches no key"):
        run.load(rename={"modul": ""})

    run.save(1, {"model": wrapped(network(), "_orig_mod")})
    weights = run.load(only="model.*", rename={"_orig_mod": ""})["model"]
    assert_same(weights, network().state_dict())
    assert weights._metadata == network().state_dict()._metadata


def test_only_selects_subtrees(store):
    run = ckptd.Run("r")
    run.save(0, {"model": network(1), "layers": [1, 2, 3], "step": 5})
    assert run.load(only=["step", "layers.1"]) == {"layers": {1: 2}, "step": 5}
    with pytest.raises(ckptd.NotFound, match="'modle.\\*' matches no key.*model.0.weight"):
        run.load(only="modle.*")
    model = network()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "layers": [0] * 3}
    run.resume(state, only=["model.0.*", "layers.1"])
    assert_same(model[0].weight, network(1)[0].weight)
    assert_same(model[2].weight, network()[2].weight)
    assert state["layers"] == [0, 2, 0]


def test_a_lenient_load_that_matches_no_array_is_an_error(store):
    run = ckptd.Run("r")
    run.save(0, {"a": np.ones(1), "step": 1})
    with pytest.raises(ckptd.Mismatch, match="nothing of the state matches"):
        run.load(like={"b": np.ones(1), "step": 0}, strict=False)


OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "Adam": {"fused": True},
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adagrad": {},
    "Adafactor": {},
    "NAdam": {},
    "LBFGS": {"max_iter": 3},
}


def test_a_fresh_optimizer_makes_the_same_next_update(store):
    run = ckptd.Run("r")
    for name, options in OPTIMIZERS.items():
        unbroken, resumed = (
            {"model": model, "optimizer": getattr(torch.optim, name)(model.parameters(), **options)}
            for model in (network(1), network(2))
        )
        train(**unbroken)
        run.save(0, unbroken)
        run.resume(resumed)
        train(**unbroken)
        train(**resumed)
        assert_same(resumed["model"].state_dict(), unbroken["model"].state_dict())


def test_resume_reads_into_the_tensors_that_are_there(store):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    run = ckptd.Run("r")
    run.save(0, state)
    train(**state)
    run.save(1, state)
    saved = copy.deepcopy(optimizer.state_dict())
    train(**state)

    def addresses():
        moments = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        return [tensor.data_ptr() for tensor in [*model.parameters(), *moments]]

    before = addresses()
    run.resume(state)
    assert addresses() == before
    assert_same(optimizer.state_dict(), saved)
    run.resume(state, 0)
    assert not optimizer.state


def test_optimizer_state_that_lacks_a_field_is_named_before_it_fails(store):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    old = copy.deepcopy(optimizer.state_dict())
    del old["param_groups"][0]["maximize"]
    for entry in old["state"].values():
        entry["steps"] = entry.pop("step")
    run = ckptd.Run("r")
    run.save(0, {"optimizer": old})
    new = torch.optim.Adam(model.parameters())
    with pytest.raises(ckptd.Mismatch) as raised:
        run.resume({"optimizer": new})
    assert raised.value.missing == [f"optimizer.state.{i}.step" for i in range(6)]
    assert raised.value.unused == [f"optimizer.state.{i}.steps" for i in range(6)]
    assert not new.state

    with pytest.raises(ckptd.Mismatch, match=r"groups of \[6\] parameters.*of \[2\] here"):
        run.resume({"optimizer": torch.optim.Adam(model[0].parameters())})

    for entry in old["state"].values():
        entry["step"] = int(entry.pop("steps"))
    run.save(1, {"optimizer": old})
    run.resume({"optimizer": new})
    train(model, new)
    assert new.state[model[0].weight]["step"] == 2


def test_fp32_moments_of_bf16_weights_are_not_cast(store):
    class Precise(torch.optim.Optimizer):
        def __init__(self, weight):
            super().__init__([weight], {})

    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    saved, resumed = Precise(weight), Precise(weight)
    saved.state[weight]["moment"] = torch.tensor([1 / 3, 1 / 7])
    run = ckptd.Run("r")
    run.save(0, saved)
    run.resume(resumed)
    assert_same(resumed.state[weight], saved.state[weight])


class Cycling(torch.optim.lr_scheduler.LRScheduler):
    """Keeps a bound method among its attributes, as torch's CyclicLR once did."""

    def __init__(self, optimizer):
        self.scale = self.triangle
        super().__init__(optimizer)

    def triangle(self):
        return 1 / (1 + self.last_epoch)

    def get_lr(self):
        return [rate * self.scale() for rate in self.base_lrs]


def test_a_bound_method_is_refused_in_a_dict_and_left_alone_in_its_object(store):
    saved, resumed = (Cycling(torch.optim.SGD(network().parameters())) for _ in range(2))
    saved.last_epoch = 9
    run = ckptd.Run("r")
    with pytest.raises(ckptd.Unsupported, match="Cycling.triangle.*skip='scheduler.scale'"):
        run.save(0, {"scheduler": saved.state_dict()})
    run.save(0, {"scheduler": saved})
    run.resume({"scheduler": resumed})
    assert resumed.scale.__self__ is resumed and resumed.scale() == 0.1


class Tracker:
    def __init__(self, **fields):
        vars(self).update({"best": None, "losses": [], "seen": {"a": 1}} | fields)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def test_plain_data_may_have_grown(store):
    fields = {"best": {"w": torch.ones(2)}, "losses": [3.0, 2.0], "seen": {"a": 2, "b": 1}}
    run = ckptd.Run("r")
    run.save(0, {"tracker": Tracker(**fields), "log": [1, 2], "args": types.SimpleNamespace(n=1)})
    tracker, log, args = Tracker(), [], types.SimpleNamespace(n=0)
    run.resume({"tracker": tracker, "log": log, "args": args})
    assert_same(vars(tracker), fields)
    assert (log, args.n) == ([1, 2], 1)


def test_modules_with_extra_lazy_or_no_state(store):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls = nn.LazyLinear(2), None

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, calls):
            self.calls = calls

    saved, resumed = Counting(), Counting()
    saved.layer(torch.ones(3))
    saved.calls = [1, 2]
    run = ckptd.Run("r")
    run.save(0, (saved, nn.ReLU()))
    run.resume((resumed, nn.ReLU()))
    assert_same(resumed.state_dict(), saved.state_dict())
    with pytest.raises(ckptd.Mismatch, match="0.layer.weight"):
        run.resume((nn.ReLU(), nn.ReLU()))
    with pytest.raises(ckptd.Unsupported, match="to_empty"):
        run.resume((nn.Linear(3, 2, device="meta"), nn.ReLU()))


def test_resume_refuses_a_root_that_it_cannot_change(store):
    run, weight = ckptd.Run("r"), np.zeros(1)
    run.save(0, (np.ones(1), 5))
    with pytest.raises(ckptd.Unsupported, match="cannot change a tuple in place"):
        run.resume((weight, 0))
    assert weight == 0
