"""What pickle saves is saved, and no class or function is ever taken from the checkpoint."""

import array
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pickle
import re
import subprocess
import sys
import threading
import types
import uuid

import ckptd
import equinox
import jax
import numpy as np
import pydantic
import pytest
import torch
from ckptd._native.versions import OLDEST, require_supported
from ckptd._tree.classes import objects_in
from ckptd._tree.flatten import check_savable
from ckptd._tree.keys import Patterns
from comparing import assert_same
from harness import ROOT
from omegaconf import OmegaConf
from torch import nn


def test_standard_values_need_no_template(store):
    zone = datetime.timezone(datetime.timedelta(hours=2), "east")
    values = [
        datetime.datetime(2026, 1, 2, 3, 4, 5, 6, zone, fold=1),
        datetime.time(1, 2, tzinfo=datetime.timezone.utc),
        datetime.date(2026, 1, 2),
        decimal.Decimal("1.10"),
        fractions.Fraction(2, 3),
        uuid.UUID(int=7),
        slice(1, None, 2),
        array.array("h", [1, -2]),
    ]
    run, state = ckptd.Run("r"), [None] * len(values)
    run.save(0, values)
    run.resume(state)
    assert repr(run.load()) == repr(run.load(like=values)) == repr(state) == repr(values)


class Phase(enum.Enum):
    WARM = 1


class Best:
    __slots__ = ("loss", "__dict__")


class Tracker:
    def __init__(self, count):
        self.losses, self.best, self.phase = np.arange(count), None, None
        self.pattern, self.rest = re.compile("a" * count), iter(range(count, 9))
        self.layer, self.report = nn.Linear(1, 1), self.summary

    def summary(self):
        return self.best


class Guarded:
    def __init__(self, count):
        self.count, self.lock = count, threading.Lock()

    def __getstate__(self):
        return (self.count,)

    def __setstate__(self, state):
        self.__init__(*state)


class Inner(pydantic.BaseModel, frozen=True):
    width: int


class Settings(pydantic.BaseModel):
    rate: float = 0.1
    inner: Inner
    _seen: int = 0


def test_plain_objects_are_restored_in_place(store):
    def job(n):
        return [Tracker(n), Guarded(n), Settings(inner=Inner(width=n))]

    saved, state = job(3), job(1)
    saved[0].best, saved[0].phase, saved[0].later = Best(), Phase.WARM, {"w": np.ones(1)}
    saved[0].best.loss, saved[0].best.step, saved[2].rate, saved[2]._seen = 0.5, 7, 0.2, 4
    next(saved[0].rest)
    run = ckptd.Run("r")
    run.save(0, saved)
    assert run.load(like=job(1))[2] == saved[2]
    assert run.load()[2].inner.width == 3

    (tracker, guarded, settings), inner = state, state[2].inner
    run.resume(state)
    assert (tracker.best.loss, tracker.best.step, tracker.phase) == (0.5, 7, Phase.WARM)
    assert_same([tracker.losses, tracker.later], [np.arange(3), {"w": np.ones(1)}])
    assert_same(tracker.layer.weight, saved[0].layer.weight)
    assert (tracker.pattern.pattern, next(tracker.rest), guarded.count) == ("aaa", 4, 3)
    assert tracker.report.__self__ is tracker
    assert settings == saved[2] and inner.width == 1

    tracker.layer = None
    with pytest.raises(ckptd.Mismatch, match="layer: the state of a torch.*Linear"):
        run.resume(state)


@dataclasses.dataclass
class Replay:
    size: int

    def __post_init__(self):
        self.rows, self.at, self.layer = np.arange(self.size), self.size, nn.Linear(1, 1)
        self.lock, self.me = threading.Lock(), [self]


class History(list):
    pass


class Scores(dict):
    pass


def test_attributes_beside_fields_and_items(store):
    def job(n):
        state = {"replay": Replay(n), "history": History([0.5] * n), "scores": Scores(last=n)}
        state["history"].best = state["scores"].best = n
        return state

    def facts(state):
        replay, history, scores = state.values()
        return [replay.rows, replay.at, history.best, scores.best, list(history), dict(scores)]

    run, saved, state = ckptd.Run("r"), job(3), job(1)
    saved["replay"].later = "set"
    run.save(0, saved)
    assert_same(facts(run.load(like=state)), facts(saved))
    plain = run.load()
    assert (plain["history"], plain["replay"], plain["replay"].at) == ([0.5] * 3, {"size": 3}, 3)
    assert_same(facts(state), facts(job(1)))

    failing = types.SimpleNamespace(state_dict=dict, load_state_dict=lambda _: 1 / 0)
    run.save(1, saved | {"last": {}})
    with pytest.raises(ZeroDivisionError), pytest.warns(RuntimeWarning):
        run.resume(state | {"last": failing})
    assert_same(facts(state), facts(job(1)))

    replay, lock = state["replay"], state["replay"].lock
    run.resume(state, 0)
    assert_same(facts(state), facts(saved))
    assert_same(replay.layer.weight, saved["replay"].layer.weight)
    assert (replay.later, replay.lock, replay.me[0] is replay) == ("set", lock, True)


def test_code_is_saved_by_name_and_kept_from_the_state(store):
    def job(rate, activation=nn.GELU):
        optimizer = functools.partial(torch.optim.Adam, lr=rate)
        return {"act": activation, "optimizer": optimizer, "functions": [np.exp, torch.relu, len]}

    run, state = ckptd.Run("r"), job(0.1)
    run.save(0, job(0.5))
    run.resume(state)
    assert repr(state) == repr(job(0.5))
    assert run.load()["act"] == {"name": "torch.nn.modules.activation.GELU"}
    assert {"act", "optimizer"} <= objects_in(state).keys()
    for other in nn.ReLU, None:
        with pytest.raises(ckptd.Mismatch, match="act: torch.*GELU in the checkpoint"):
            run.resume(job(0.1, other))


def test_the_functions_of_an_equinox_module(store):
    class Layer(equinox.Module):
        weight: jax.Array
        functions: list

    def model(weight):
        return Layer(jax.device_put(np.float32(weight)), [jax.nn.relu, jax.nn.gelu, lambda x: x])

    run, state = ckptd.Run("r"), {"model": (template := model(1))}
    run.save(0, {"model": model(2)})
    run.resume(state)
    assert float(state["model"].weight) == 2 and state["model"].functions == template.functions


RAN = []


class Trap:
    def __getstate__(self):
        return {"armed": True}

    def __setstate__(self, state):
        RAN.append(self)


class Unpickler:
    def __reduce__(self):
        return pickle.loads, (pickle.dumps(1),)


def test_a_checkpoint_chooses_no_code(store):
    run = ckptd.Run("r")
    for value in Trap(), print:
        run.save(0, {"tracker": Tracker(1), "slot": value})
        assert type(run.load()["slot"]) is ckptd.Record
        with pytest.raises(ckptd.Mismatch, match="slot: .*a load imports nothing"):
            run.resume({"tracker": Tracker(1), "slot": None})
    assert not RAN
    with pytest.raises(ckptd.Unsupported, match="Unpickler"):
        run.save(1, Unpickler())


def test_omegaconf_keeps_its_flags_and_interpolations(store):
    def config(rate, betas, note=""):
        fields = {"rate": rate, "same": "${rate}", "betas": betas, "note": note, "later": "???"}
        made = OmegaConf.create(fields | {"outside": "${hydra:job}", "layers": [{"n": rate}]})
        OmegaConf.set_struct(made, True)
        OmegaConf.set_readonly(made, True)
        return made

    run, state = ckptd.Run("r"), config(1, [0.5, 0.6, 0.7])
    saved = config(2, [0.9, 0.99], r"\${oc.env:HOME}")
    run.save(0, saved)
    assert_same(run.load(only=["betas", "same"]), {"same": 2, "betas": [0.9, 0.99]})
    for each in run.load(like=state), (run.resume(state), state)[1]:
        assert OmegaConf.to_container(each) == OmegaConf.to_container(saved)
        assert OmegaConf.is_readonly(each) and each.note == "${oc.env:HOME}"


def test_a_fresh_run_tells_at_once_what_a_save_would_refuse(store, recwarn):
    class Loader:
        load_state_dict = print

        def state_dict(self):
            RAN.append(self)

    class Early(nn.Module):
        def get_extra_state(self):
            raise RuntimeError("not started")

    state = {"ready": [Early(), Loader(), nn.LazyLinear(1), nn.Linear(1, 1, device="meta")]}
    state["log"] = types.SimpleNamespace(file=sys.stderr)
    assert ckptd.Run("r", skip="log").resume(state) == 0
    assert not RAN and not [each for each in recwarn if "refuse" in str(each.message)]
    with pytest.raises(ckptd.Unsupported, match="skip='log.file'"):
        check_savable(state, Patterns(None), alone=True)
    with pytest.raises(ckptd.Unsupported, match='"raw".*storage'):
        ckptd.Run("r").resume({"raw": torch.ones(1).untyped_storage()})


@pytest.mark.parametrize("tool", [threading.Lock(), Tracker(1)])
def test_a_tool_may_be_skipped_by_the_save_alone(store, caplog, tool):
    getattr(tool, "__dict__", {}).update(owner=tool)
    run, state = ckptd.Run("r"), {"tool": tool, "n": 1}
    with pytest.warns(UserWarning, match='will fail: cannot save "tool'):
        assert run.resume(state) == 0
    run.save(0, state, skip="tool")
    assert run.resume(state) == 1 and state["tool"] is tool
    assert ("tool: not saved" in caplog.text) == isinstance(tool, Tracker)


def test_an_older_release_is_refused_by_name(store, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    run = ckptd.Run("r")
    run.save(0, np.ones(1))
    with pytest.raises(ckptd.Unsupported, match=r"torch 2.5 or later, and this is torch 2.4.1\+"):
        run.save(1, torch.ones(1))
    for version in "2.5.0a0+nv24", "2.10.0":
        monkeypatch.setattr(torch, "__version__", version)
        require_supported("torch")


ON_ANCIENT_RELEASES = """
import importlib, sys, types, ckptd, numpy, pytest
sys.modules["torch"] = sys.modules["jax"] = types.SimpleNamespace(__version__="0.1", __spec__=None)
run = ckptd.Run("r")
run.save(0, numpy.ones(1)).wait()

def refused(use, *args, **options):
    pytest.raises(ckptd.Unsupported, use, *args, **options).match("this is (torch|jax) 0.1")

refused(run.save, 1, type("ArrayImpl", (), {"__module__": "jaxlib.xla_extension"})())
refused(run.load, arrays="jax")
refused(run.writer, 1)
refused(run.reader)
for adapter in "accelerate", "deepspeed", "lightning", "orbax", "transformers":
    refused(importlib.import_module, f"ckptd.{adapter}")
"""


def test_a_release_that_lacks_what_we_import_is_refused_only_where_it_is_used(store):
    env = store.env | {"PYTHONPATH": str(ROOT / "client/python")}
    subprocess.run([sys.executable, "-c", ON_ANCIENT_RELEASES], env=env, check=True)


def test_the_oldest_releases_are_the_ones_that_are_tested_and_documented():
    pins = (ROOT / "tests" / "requirements-oldest.txt").read_text()
    manual = (ROOT / "docs" / "python.md").read_text()
    for module, version in OLDEST.items():
        if module != "pytorch_lightning":
            assert re.search(rf"^{module}=={version}\b", pins, re.MULTILINE)
            assert f" {version} |" in manual
