"""A run's checkpoints: choosing, listing and keeping them, and those that were put as files."""

import datetime
import filecmp
import pickle
import socket
import time

import ckptd
import flax.serialization
import jax
import numpy as np
import optax
import pytest
import torch
import torch.distributed.checkpoint as dcp
from comparing import assert_same
from harness import SAMPLES
from processes import fresh
from safetensors.torch import save_file
from torch import nn


def test_a_fresh_run_starts_at_zero_and_has_nothing_to_load(store):
    run = ckptd.Run("r")
    assert (run.resume({}), run.resume({}, "healthy"), run.checkpoints()) == (0, 0, [])
    for call in run.load, lambda: run.resume({}, 5):
        with pytest.raises(ckptd.NotFound):
            call()


def test_an_unreachable_daemon_is_not_a_fresh_run(tmp_path):
    with pytest.raises(ckptd.Error, match="socket"):
        ckptd.Run("r", socket=tmp_path / "socket").resume({})


def test_checkpoints_are_listed_with_versions_host_and_time(store):
    run = ckptd.Run("r", keep_best="loss")
    began = time.time()
    run.save(np.int64(10), 1, metrics={"loss": torch.tensor(0.5)}, meta={"seed": 3}, tags="first")
    run.save(20, 2, metrics={"loss": float("nan")})
    first, second = run.checkpoints()
    assert (first.step, first.metrics, first.tags) == (10, {"loss": 0.5}, ["first"])
    assert (first.meta, first.host) == ({"seed": "3"}, socket.gethostname())
    assert first.versions["torch"] == torch.__version__
    assert began - 1 <= first.time <= time.time() + 1
    assert np.isnan(second.metrics["loss"])
    assert [run.load(which) for which in (10, "best", "first", f"id:{second.id}")] == [1, 1, 1, 2]
    assert run.restored.id == second.id

    run.tag(20, "second")
    with pytest.raises(ckptd.Error, match="second|tag"):
        run.remove(20)
    run.untag(20, "second")
    run.remove(20)
    assert run.load() == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: ckptd.Run("a\0b"),
        lambda: ckptd.Run("a@b").save(0, {}),
        lambda: ckptd.Run("r").save(-1, {}),
        lambda: ckptd.Run("r").save(1.5, {}),
        lambda: ckptd.Run("r").save(0, {}, metrics={"loss": np.ones(2)}),
        lambda: ckptd.Run("r").save(0, {}, timeout=-1),
        lambda: ckptd.Run("r", keep_best="accuracy").save(0, {}),
        lambda: ckptd.Run("r").load(only=[]),
    ],
)
def test_bad_arguments_are_invalid(store, call):
    with pytest.raises(ckptd.Invalid):
        call()


def test_the_policy_is_stored_at_the_first_save_and_only_then(store):
    run = ckptd.Run(
        "r",
        keep_last=3,
        keep_every=1000,
        keep_best=["val_loss", "accuracy:max:2"],
        keep_within=datetime.timedelta(hours=36),
        keep_daily=7,
        max_size="2TB",
        thin={"optimizer.*": 2},
    )
    run.save(0, {}).wait()
    ckptd.Run("r", keep_last=1).load()
    assert store.json("policy", "r")["policy"] == {
        "keep_last": 3,
        "keep_every": 1000,
        "keep_best": [
            {"metric": "val_loss", "mode": "min", "count": 1},
            {"metric": "accuracy", "mode": "max", "count": 2},
        ],
        "keep_within": 36 * 3600,
        "keep_daily": 7,
        "max_size": 2 * 10**12,
        "thin": [{"glob": "optimizer.*", "keep": 2}],
    }
    store.ckpt("policy", "r", "--keep-last", 2)
    changed = store.json("policy", "r")
    run.save(1, {}).wait()
    assert store.json("policy", "r") == changed


def test_old_checkpoints_are_thinned_and_dropped(store):
    run = ckptd.Run("r", keep_last=3, thin="optimizer:1")
    for step in range(5):
        run.save(step, {"model": np.full(2, step), "optimizer": np.ones(2)}).wait()
    assert [(each.step, each.thinned) for each in run.checkpoints()] == [
        (2, True),
        (3, True),
        (4, False),
    ]
    assert_same(run.load(2), {"model": np.full(2, 2)})


def test_resume_from_nan_names_the_way_out(store):
    run, state = ckptd.Run("r"), {"w": np.zeros(2)}
    run.save(1, {"w": np.array([1, -np.inf])})
    run.save(2, {"w": np.array([1, np.nan])})
    with pytest.raises(ckptd.Damaged, match=r'r@2 holds NaN.*resume\(state, "healthy"\)'):
        run.resume(state)
    assert not state["w"].any()
    assert (run.resume(state, 2), run.resume(state, "healthy")) == (3, 2)


def test_damage_is_named_and_only_reads_nothing_else(store):
    noise = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    run = ckptd.Run("r")
    run.save(0, {"model": np.ones(4), "optimizer": noise}).wait()
    store.stop()
    sample = noise[5000:5032].tobytes()
    (pack,) = (p for p in store.path.rglob("*") if p.is_file() and sample in p.read_bytes())
    pack.chmod(0o600)
    pack.write_bytes(pack.read_bytes().replace(sample, bytes(32)))
    assert_same(run.load(only="model"), {"model": np.ones(4)})
    with pytest.raises(ckptd.Damaged, match='optimizer.*resume\\(state, "healthy"\\)'):
        run.resume({"model": np.zeros(4), "optimizer": np.zeros_like(noise)})


def test_a_full_store_is_reported_before_save_returns(store):
    store.start("--max-size", "32MiB")
    with pytest.raises(ckptd.StoreFull):
        ckptd.Run("r").save(0, np.zeros(64 << 20, np.uint8))


def test_folders_are_put_and_got(store, tmp_path):
    folder, run = SAMPLES / "torch" / "checkpoint-3", ckptd.Run("r")
    assert run.put(folder, metrics={"loss": 1}) == run.checkpoints()[0].id
    assert run.get(tmp_path / "all").step == 3
    names = [file.name for file in folder.iterdir()]
    assert filecmp.cmpfiles(folder, tmp_path / "all", names, shallow=False)[0] == names
    run.get(tmp_path / "some", only="*.safetensors")
    assert [file.name for file in (tmp_path / "some").iterdir()] == ["model.safetensors"]


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(seed):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def state_dicts(state):
    return {name: each.state_dict() for name, each in state.items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_files_that_were_put_load_and_resume(store, tmp_path):
    saved = state_dicts(trained(1)) | {"wave": torch.tensor([1j]).conj()}
    torch.save(saved, tmp_path / "step_5.pt")
    run = ckptd.Run("r")
    run.put(tmp_path / "step_5.pt")
    assert_same(run.load(), saved)
    state = trained(0)
    assert run.resume(state, skip="wave") == 6
    assert_same(state_dicts(state), state_dicts(trained(1)))

    dcp.save(state_dicts(trained(3)), checkpoint_id=tmp_path / "dcp")
    run.put(tmp_path / "dcp")
    state = trained(0)
    run.resume(state)
    assert_same(state_dicts(state), state_dicts(trained(3)))

    torch.save(trained(2)["model"], tmp_path / "whole.pt")
    run.put(tmp_path / "whole.pt")
    run.resume(state["model"])
    assert_same(state["model"].state_dict(), trained(2)["model"].state_dict())


@pytest.mark.parametrize(
    ("metadata", "kind"), [(None, np.ndarray), ({"format": "pt"}, torch.Tensor)]
)
def test_safetensors_that_were_put_load_and_resume(store, tmp_path, metadata, kind):
    weights = trained(1)["model"].state_dict(prefix="model.")
    del weights["model.1.weight"]
    save_file(weights, tmp_path / "model.safetensors", metadata)
    run, model = ckptd.Run("r"), trained(0)["model"]
    run.put(tmp_path / "model.safetensors")
    assert {type(each) for each in run.load().values()} == {kind}
    run.resume({"model": model})
    assert_same(model.state_dict(), trained(1)["model"].state_dict())


def resume_from_jax_files(folder):
    def tree(value):
        params = {"w": jax.numpy.full(2, value)}
        return {"params": params, "opt": optax.adam(0.1).init(params), "step": int(value)}

    (folder / "a.pickle").write_bytes(pickle.dumps(tree(1.0)))
    (folder / "b.msgpack").write_bytes(flax.serialization.to_bytes(tree(1.0)))
    run = ckptd.Run("r")
    for file in folder.iterdir():
        run.put(file)
        loaded = run.load(like=tree(0.0))
        assert jax.tree.structure(loaded) == jax.tree.structure(tree(1.0))
        assert loaded["params"]["w"].tolist() == [1, 1] and loaded["step"] == 1


def test_optax_state_in_files_fits_its_template(store, tmp_path):
    (tmp_path / "files").mkdir()
    fresh(resume_from_jax_files, tmp_path / "files")
