"""What is saved is whole and comes back as it was, or is refused and the state left as it was."""

import collections
import contextlib
import copy
import sys
import types

import ckptd
import numpy as np
import pytest
import torch
from ckptd._tree import undo as _undo
from ckptd._tree.classes import objects_in
from ckptd._tree.keys import Patterns
from ckptd._tree.restore import Request, Restoring
from comparing import assert_same
from torch import nn


class Holder:
    """Hands out its very own containers, and loads into them."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Scaled(nn.Linear):
    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale.copy_(state["scale"])


def job(seed, steps):
    torch.manual_seed(seed)
    model = Scaled(3, 3)
    model.scale = torch.rand(2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1 * seed)
    for _ in range(steps):
        model(torch.rand(3)).sum().backward()
        optimizer.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "holder": Holder(seen=[seed] * seed, best=seed),
        "rng": np.random.default_rng(seed),
        "plain": {"step": seed, "strided": torch.rand(4, 3).bfloat16().T[::2]},
        "conjugate": torch.rand(2, dtype=torch.complex64).conj(),
        "noise": np.random.default_rng(seed).integers(0, 256, 1 << 20, np.uint8),
        "last": Holder(value=seed),
    }


def contents(state):
    found = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    return copy.deepcopy(found | {"rng": state["rng"].bit_generator.state})


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(("failure", "in_memory"), [(ValueError, 1 << 30), (KeyboardInterrupt, 0)])
def test_a_resume_that_fails_while_objects_load_is_undone(
    store, monkeypatch, steps, failure, in_memory
):
    class Failing(Holder):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            if state["value"] == 1:
                raise failure

    monkeypatch.setattr(_undo, "_IN_MEMORY_BYTES_MAX", in_memory)
    run = ckptd.Run("r")
    run.save(0, job(1, 2))
    state = job(2, steps) | {"last": Failing(value=2)}
    before = contents(state)
    with pytest.raises(failure):
        run.resume(state)
    assert_same(contents(state), before)


def test_a_buffer_that_was_moved_by_a_load_is_put_back_where_it_is(store):
    class Growing(Holder):
        def load_state_dict(self, state):
            self.scale.resize_(1 << 16)
            if state["value"] == 1:
                raise ValueError

    run = ckptd.Run("r")
    run.save(0, {"observer": Holder(scale=torch.ones(4), value=1)})
    scale = torch.full((4,), 2.0)
    with pytest.raises(ValueError):
        run.resume({"observer": Growing(scale=scale, value=2)})
    assert scale[:4].tolist() == [2.0] * 4


def test_a_resume_with_no_room_for_its_copy_changes_nothing(store, monkeypatch):
    run, state = ckptd.Run("r"), job(2, 1)
    run.save(0, job(1, 2))
    before = contents(state)
    with open("/dev/full", "r+b", 0) as full, pytest.raises(OSError, match="No space"):
        monkeypatch.setattr(_undo, "_open_spool", lambda size_bytes: full)
        run.resume(state)
    assert_same(contents(state), before)


def test_a_resume_that_meets_damage_is_undone(store):
    run, saved, state = ckptd.Run("r"), job(1, 2), job(2, 1)
    run.save(0, saved).wait()
    store.stop()
    sample = saved["noise"][-5032:-5000].tobytes()
    (pack,) = (p for p in store.path.rglob("*") if p.is_file() and sample in p.read_bytes())
    pack.chmod(0o600)
    pack.write_bytes(pack.read_bytes().replace(sample, bytes(32)))
    before = contents(state)
    with pytest.raises(ckptd.Damaged):
        run.resume(state)
    assert_same(contents(state), before)


def test_a_failure_on_another_rank_undoes_this_one_and_a_fresh_optimizer_costs_no_copy(
    store, monkeypatch
):
    def everywhere(work):
        work()
        if state["last"].value == 1:
            raise ckptd.Error("rank 1 failed")

    def plan(opened):
        return Restoring(opened, Request(state, True, *[Patterns(None)] * 2, None, True))

    sizes, room = [], _undo._open_spool
    monkeypatch.setattr(_undo, "_open_spool", lambda size: sizes.append(size) or room(size))
    run, (saved, _) = ckptd.Run("r"), trained("ab", width=64)
    run.save(0, saved | {"last": Holder(value=1)})
    state = layers("ab", width=64) | {"last": Holder(value=2)}
    before = copy.deepcopy(state["model"].state_dict())
    with contextlib.ExitStack() as stack, pytest.raises(ckptd.Error, match="rank 1"):
        run._finder.open(stack, "latest", None, plan).finish(everywhere)
    assert_same(state["model"].state_dict(), before)
    assert state["last"].value == 2 and not state["optimizer"].state
    assert sizes == [2 * 64 * 64 * 4]


def test_an_object_that_cannot_be_put_back_is_named(store):
    class Broken(Holder):
        def load_state_dict(self, state):
            raise ValueError("never")

    run, state = ckptd.Run("r"), {"w": np.zeros(2), "broken": Broken(n=0)}
    run.save(0, {"w": np.ones(2), "broken": Broken(n=1)})
    with pytest.warns(RuntimeWarning, match='"broken"'), pytest.raises(ValueError, match="never"):
        run.resume(state)
    assert not state["w"].any()


def layers(order, choose=nn.Module.parameters, kind=torch.optim.Adam, width=2):
    model = nn.ModuleDict([(name, nn.Linear(width, width, bias=False)) for name in order])
    return {"optimizer": kind(choose(model)), "model": model}


def named(model):
    """The group that torch 2.6 and later make of named_parameters()."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    return [{"params": parameters, "param_names": list(names)}]


def moments(state):
    found = (
        (name, state["optimizer"].state.get(p)) for name, p in state["model"].named_parameters()
    )
    return {name: each["exp_avg"].tolist() for name, each in found if each}


def trained(order, *arguments, **options):
    state = layers(order, *arguments, **options)
    sum(ord(name) * layer.weight.sum() for name, layer in state["model"].items()).backward()
    state["optimizer"].step()
    return state, moments(state)


def test_an_optimizers_state_goes_to_the_parameter_of_its_name(store):
    run, (saved, expected) = ckptd.Run("r"), trained("abc")
    run.save(0, saved)
    for state in layers("bca"), trained("cab")[0], layers("cba", named):
        run.resume(state)
        assert moments(state) == expected

    state = layers("xcb")
    run.resume(
        {"optimizer": state["optimizer"], "net": state["model"]}, rename={"a": "x", "model": "net"}
    )
    assert moments(state) == {k.replace("a.", "x."): v for k, v in expected.items()}

    run.save(1, trained("abc", named)[0]["optimizer"])
    state = layers("bca", named)
    run.resume(state["optimizer"])
    assert moments(state) == expected
    assert state["optimizer"].param_groups[0]["param_names"] == ["b.weight", "c.weight", "a.weight"]


@pytest.mark.parametrize(
    ("choose", "kind", "words"),
    [
        (
            lambda m: [{"params": p} for p in m.parameters()],
            torch.optim.Adam,
            "b.weight is in group 1",
        ),
        (lambda m: list(m.parameters())[:1], torch.optim.Adam, "it trained model.a.weight"),
        (nn.Module.parameters, torch.optim.LBFGS, "another order"),
    ],
)
def test_an_optimizer_that_names_cannot_pair_is_refused(store, choose, kind, words):
    run = ckptd.Run("r")
    run.save(0, layers("ab", choose, kind))
    with pytest.raises(ckptd.Mismatch, match=words):
        run.resume(layers("ba", choose, kind))


def test_numpy_generators_go_on_spawning_where_they_were(store):
    def generators():
        return [np.random.default_rng(), np.random.Philox(4), np.random.SeedSequence([1, 2])]

    def draws(state):
        return [np.random.default_rng(each.spawn(1)[0]).random() for each in state]

    run, saved, state = ckptd.Run("r"), generators(), generators()
    draws(saved)
    run.save(0, saved)
    run.resume(state)
    assert draws(state) == draws(saved)

    run.save(1, [saved[0].bit_generator.state])  # without its seed sequence
    generator = np.random.default_rng()
    run.resume([generator])
    assert generator.random() == saved[0].random()


def test_an_object_is_never_handed_a_dict_in_place_of_an_object(store):
    run, loss = ckptd.Run("r"), nn.BCELoss(torch.ones(2))
    run.save(0, {"trainer": Holder(loss=loss, hooks=[Holder(calls=3)])})
    with pytest.raises(ckptd.Mismatch, match="loss: the state of a torch.*BCELoss") as raised:
        run.resume({"trainer": Holder(loss=None, hooks=[])})
    assert raised.value.changed == ["trainer.loss", "trainer.hooks"]
    trainer = Holder(loss=nn.BCELoss(torch.zeros(2)), hooks=[Holder(calls=0)])
    run.resume({"trainer": trainer})
    assert trainer.loss.weight.all() and trainer.hooks[0].calls == 3
    assert objects_in({"lr": 1, "cfg": [loss]}) == {"cfg.0": "torch.nn.modules.loss.BCELoss"}


def test_what_deepspeed_holds_elsewhere_is_refused(store, monkeypatch):
    """The names are those of DeepSpeed 0.20."""
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    engine = type("DeepSpeedEngine", (nn.Module,), {"__module__": "deepspeed.runtime.engine"})
    run, model = ckptd.Run("r"), nn.Linear(2, 2)
    with pytest.raises(ckptd.Unsupported, match='"model".*PipelineEngine.*deepspeed.attach'):
        run.save(0, {"model": type("PipelineEngine", (engine,), {})()})
    model.weight.ds_numel, model.weight._hp_mapping = 4, None
    model.device_marker = nn.Parameter(torch.empty(0))
    run.save(0, model)
    with pytest.raises(ckptd.Unsupported, match="master copy"):
        run.resume(model)
    model.weight.data = torch.empty(0)
    with pytest.raises(ckptd.Unsupported, match="weight is a placeholder"):
        run.save(1, model)


def test_skip_leaves_parts_of_an_optimizer_as_they_are(store):
    run, (saved, expected) = ckptd.Run("r"), trained("ab")
    saved["optimizer"].param_groups[0]["lr"] = 0.5
    run.save(0, saved)
    for skip, lr, found in [
        ("optimizer.param_groups", 0.001, expected),
        ("optimizer.param_groups.*.lr", 0.001, expected),
        ("optimizer.state", 0.5, {}),
        ("optimizer.state.*", 0.5, {}),
        ("optimizer.state.0", 0.5, {"b.weight": expected["b.weight"]}),
        ("*.exp_avg", 0.5, dict.fromkeys(expected, [[0, 0], [0, 0]])),
    ]:
        state = layers("ab")
        run.resume(state, skip=skip)
        assert (state["optimizer"].param_groups[0]["lr"], moments(state)) == (lr, found), skip
        state["model"]["a"].weight.sum().backward()
        state["optimizer"].step()


def test_skip_reaches_into_data_that_is_restored_whole(store):
    run = ckptd.Run("r")
    run.save(0, {"counts": collections.Counter(a=1, b=2), "later": {"a": 1, "b": 2}})
    state = {"counts": collections.Counter(b=7, gone=1), "later": None}
    run.resume(state, skip="*.b")
    assert state == {"counts": {"a": 1, "b": 7}, "later": {"a": 1}}
    assert run.load(skip=["counts", "*.a"]) == {"later": {"b": 2}}
    state["later"] = None
    run.resume(state, skip="")
    assert state["counts"] == {"a": 1, "b": 2}
    with pytest.warns(UserWarning, match="skip='b' matches no key"):
        run.resume(state, skip="b")


def test_per_rank_keys_of_a_lone_save_do_not_go_to_many_ranks(store):
    run, none = ckptd.Run("r"), Patterns(None)
    run.save(0, {"position": 5})
    request = Request({"position": 0}, True, none, none, None, True, None, 4, Patterns("position"))
    with pytest.raises(ckptd.Mismatch, match="per-rank state saved with a world size of 1"):
        run._finder.read("latest", None, lambda opened: Restoring(opened, request))
