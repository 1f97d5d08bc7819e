"""An object may resize, convert or rename its state as it loads, and is left alone if it fails."""

import copy
import io
import warnings

import ckptd
import pytest
import torch
import torch.ao.quantization as quantization
from comparing import assert_same
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecat|reduce_range)")


def resumed(saved, state, **options):
    with ckptd.Run("r", restart=True) as run:
        run.save(0, saved)
    ckptd.Run("r").resume(state, **options)
    return state


def quantizing(width=4):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), nn.LayerNorm(width))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())


def test_observers_size_their_buffers(store):
    saved = quantizing()
    saved(torch.randn(8, 4))
    assert_same(resumed(saved, quantizing()).state_dict(), saved.state_dict())

    state = {"model": quantizing(), "new": 1}
    with pytest.warns(ckptd.Skipped) as caught:
        resumed({"model": saved}, state, strict=False)
    assert [w.message.changed for w in caught if w.category is ckptd.Skipped] == [[]]
    assert_same(state["model"].state_dict(), saved.state_dict())


def test_a_module_that_rejects_its_state_is_left_untouched(store):
    saved, model = nn.Sequential(quantizing(), nn.LazyLinear(2)), nn.Sequential(quantizing(5))
    model.append(nn.LazyLinear(2)).register_load_state_dict_post_hook(lambda *_: None)
    saved(torch.randn(8, 4))
    before = copy.deepcopy(model[0].state_dict())
    with warnings.catch_warnings(), pytest.raises(ckptd.Mismatch, match=r"0.2.weight: float32\[4"):
        warnings.simplefilter("error", RuntimeWarning)
        resumed(saved, model)
    assert_same(model[0].state_dict(), before)
    assert model[1](torch.ones(7)).shape == (2,)


def test_a_dynamically_quantized_lstm(store):
    def model():
        return quantization.quantize_dynamic(nn.ModuleList([nn.LSTM(3, 3), nn.Linear(3, 2)]))

    def output(layers):
        return layers[1](layers[0](torch.ones(2, 1, 3))[0])

    saved = model()
    assert_same(output(resumed(saved, model())), output(saved))


@pytest.mark.parametrize("order", [list, reversed])
def test_lazy_modules_and_their_optimizer(store, order):
    def job():
        model = nn.ModuleDict({"used": nn.LazyLinear(2), "idle": nn.LazyLinear(2)})
        return dict(order([("model", model), ("optimizer", torch.optim.Adam(model.parameters()))]))

    def step(model, optimizer):
        optimizer.zero_grad()
        model["used"](torch.ones(3)).square().sum().backward()
        optimizer.step()
        return model["used"].weight

    step(**(saved := job()))
    state = resumed(saved, job())
    assert_same(step(**state), step(**saved))
    assert state["model"]["idle"].has_uninitialized_params()


class Swapped(nn.Module):
    """Its second version has exchanged its two weights, and dropped a buffer's old name."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.rand(2, 2)) for _ in range(2))
        self.register_buffer("count", torch.zeros(1))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] == 1:
            state[f"{prefix}a"], state[f"{prefix}b"] = state[f"{prefix}b"].T, state[f"{prefix}a"]
            if f"{prefix}n" in state:
                state[f"{prefix}count"] = state.pop(f"{prefix}n").reshape(1)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("name", ["count", "n"])
def test_a_module_converts_an_older_version(store, name):
    old = nn.ParameterDict({key: torch.rand(2, 2) for key in "ab"})
    old.register_buffer(name, torch.ones(1))
    model, twin = (nn.Sequential(Swapped(), nn.Linear(1, 1)) for _ in range(2))
    saved = nn.Sequential(old, nn.Linear(1, 1))
    twin.load_state_dict(saved.state_dict())
    assert_same(resumed(saved, model).state_dict(), twin.state_dict())
    with pytest.raises(ckptd.Mismatch) as raised:
        resumed(nn.Sequential(old, nn.Linear(2, 1)), model)
    assert raised.value.changed == ["1.weight"]


class Growing(nn.Embedding):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data = torch.empty_like(state[f"{prefix}weight"])
        super()._load_from_state_dict(state, prefix, *rest)


def embedding(cls, rows):
    model = cls(rows, 2)
    return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}


def test_moments_fit_a_parameter_once_its_module_has_resized_it(store):
    saved = embedding(Growing, 5)
    saved["model"].weight.sum().backward()
    saved["optimizer"].step()
    state = resumed(saved, embedding(Growing, 3))
    assert_same(state["optimizer"].state_dict(), saved["optimizer"].state_dict())

    optimizer = embedding(nn.Embedding, 3)["optimizer"]
    with pytest.raises(ckptd.Mismatch, match=r"exp_avg: float32\[5, 2\]"):
        resumed(saved["optimizer"], optimizer)
    assert not optimizer.state


def test_an_optimizers_hook_renames_its_state(store):
    def rename(optimizer, state):
        for entry in state["state"].values():
            entry["exp_avg"] = entry.pop("m").reshape(3, 2)

    saved, state = embedding(nn.Embedding, 3), embedding(nn.Embedding, 3)
    saved["model"].weight.sum().backward()
    saved["optimizer"].step()
    old = copy.deepcopy(saved["optimizer"].state_dict())
    old["state"][0]["m"] = old["state"][0].pop("exp_avg").flatten()
    state["optimizer"].register_load_state_dict_pre_hook(rename)
    resumed(old, state["optimizer"])
    torch.testing.assert_close(
        *(each["optimizer"].state_dict()["state"] for each in (state, saved))
    )


class Buffer:
    def __init__(self, rows):
        self.rows, self.limit = torch.rand(rows), 9

    def state_dict(self):
        return {"rows": self.rows, "limit": self.limit}

    def load_state_dict(self, state):
        self.rows = state["items"] if "items" in state else state["rows"]
        self.limit = state.get("limit", self.limit)


def test_any_object_judges_its_own_state(store, caplog):
    saved = Buffer(5)
    assert_same(resumed(saved, Buffer(2)).rows, saved.rows)
    assert_same(resumed({"items": saved.rows}, Buffer(2)).rows, saved.rows)
    assert "limit: not saved" in caplog.text
    with pytest.raises(ckptd.Mismatch, match="missing from the checkpoint.*\n.*rows"):
        resumed({"limit": 3}, Buffer(2))


def test_a_copy_of_a_layer_that_does_not_fit_is_skipped_with_it(store):
    state = {"model": nn.Linear(2, 2), "average": Buffer(2)}
    with pytest.warns(ckptd.Skipped, match="average.rows"):
        resumed({"model": nn.Linear(3, 2), "average": Buffer(3)}, state, strict=False)
    assert len(state["average"].rows) == 2


def test_an_object_that_would_swallow_anything_is_refused_another_kind(store):
    def scheduler(name, *arguments):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        return getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments)

    state = scheduler("StepLR", 3)
    before = copy.deepcopy(state.state_dict())
    with pytest.raises(ckptd.Mismatch, match="T_max"):
        resumed(scheduler("CosineAnnealingLR", 5), state)
    assert state.state_dict() == before

    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict(state, strict=False)

    with pytest.raises(ckptd.Mismatch, match="rename="):
        resumed(nn.ModuleDict({"module": nn.Linear(1, 1)}), Lenient(1, 1))


def test_extra_state_in_a_stream(store):
    class Layer(nn.Module):
        def get_extra_state(self):
            return io.BytesIO(getattr(self, "scales", b""))

        def set_extra_state(self, stream):
            self.scales = stream.read()

    saved = Layer()
    saved.scales = b"scales"
    assert resumed(saved, Layer()).scales == b"scales"
