"""JAX, optax and Flax. Each test's work is done in new processes, with their own devices."""

import ckptd
import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from comparing import assert_same
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from processes import fresh

OPTIMIZER = optax.chain(optax.clip(1.0), optax.adam(0.1))


def train_state(steps):
    params = flax.core.freeze({"dense": {"kernel": jnp.ones((2, 3), jnp.bfloat16)}})
    state = TrainState.create(apply_fn=len, params=params, tx=OPTIMIZER)
    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    for _ in range(steps):
        state = step(state)
    return state


def leaves(seed):
    return {
        "key": jax.random.key(seed),
        "keys": jax.random.split(jax.random.key(seed, impl="rbg"), 3),
        "old_key": jax.random.PRNGKey(seed),
        "weak": jnp.asarray(seed + 0.5),
        "fp8": jnp.asarray(np.full(3, seed).astype(jnp.float8_e4m3fn)),
        "int4": jnp.asarray(np.full(3, seed).astype(jnp.int4)),
        "empty": jnp.zeros((0, 2)),
    }


def save_trees():
    run = ckptd.Run("r")
    run.save(0, {"train": train_state(2)})
    run.save(1, leaves(3))
    run.save(2, np.ones(1))
    donated = jnp.ones(4)
    run.save(3, donated)
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    with pytest.raises(ckptd.Unsupported, match='"x": its buffer was donated'):
        run.save(4, {"x": donated})
    with pytest.raises(ckptd.Unsupported, match="outside jit"):
        jax.jit(lambda x: run.save(4, x))(1.0)


def check_trees():
    run, expected = ckptd.Run("r"), train_state(2)
    state = {"train": train_state(0)}
    abstract = jax.eval_shape(lambda: state)
    run.resume(state, 0)
    for tree in state, run.load(0, like=abstract):
        assert jax.tree.structure(tree["train"]) == jax.tree.structure(expected)
        assert_same(jax.tree.leaves(tree), jax.tree.leaves(expected))

    adam = run.load(0)["train"].opt_state[1][0]
    assert adam.type_name.endswith("ScaleByAdamState") and list(adam) == ["count", "mu", "nu"]
    assert len(jax.tree.leaves(adam)) == 3

    assert_same(run.load(1), leaves(3))
    assert_same(run.load(1, like=leaves(0)), leaves(3))
    assert_same(
        run.load(1, like=jax.eval_shape(lambda: leaves(0))), dict(sorted(leaves(3).items()))
    )
    with pytest.raises(ckptd.Unsupported, match="jax_enable_x64"):
        run.load(2, arrays="jax")
    assert run.load(3).tolist() == [1] * 4


def test_optax_and_flax_state_and_typed_keys_come_back(store):
    fresh(save_trees)
    fresh(check_trees)


def nnx_objects_round_trip():
    def objects(seed):
        model = nnx.Linear(2, 3, rngs=nnx.Rngs(seed))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        return {"model": model, "optimizer": optimizer, "rngs": nnx.Rngs(seed)}

    def arrays(state):
        return [jax.tree.leaves(nnx.state(each)) for each in state.values()]

    saved, resumed, run = objects(1), objects(2), ckptd.Run("r")
    model = [] if hasattr(saved["optimizer"], "model") else [saved["model"]]  # older ones hold it
    saved["optimizer"].update(*model, nnx.state(saved["model"]))
    run.save(0, saved)
    run.resume(dict(resumed))
    assert_same(arrays(resumed), arrays(saved))

    class Failing(dict):
        def __setitem__(self, key, value):
            if value:
                raise KeyboardInterrupt

    other_run, untouched = ckptd.Run("interrupted"), objects(2)
    other_run.save(0, saved | {"last": {"step": 1}})
    with pytest.raises(KeyboardInterrupt):
        other_run.resume(untouched | {"last": Failing(step=0)})
    assert_same(arrays(untouched), arrays(objects(2)))

    run.save(1, nnx.state(saved["model"]))
    other = objects(3)["model"]
    template = nnx.state(other)
    before = np.array(other.kernel[...])
    loaded = run.load(like=template)
    assert type(loaded) is nnx.State and (jax.tree.leaves(template["kernel"])[0] == before).all()
    nnx.update(other, loaded)
    assert_same(other.kernel[...], saved["model"].kernel[...])


def test_nnx_objects_are_restored_in_place(store):
    fresh(nnx_objects_round_trip)


GRID = np.arange(48, dtype=np.float32).reshape(4, 12)


def placed(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec(*spec))


def save_on_four_devices():
    assert jax.device_count() == 4
    run = ckptd.Run("r")
    per_device = jax.pmap(lambda x: x)(np.stack([GRID] * 4))
    state = {
        "replicated": jax.device_put(GRID, placed()),
        "sharded": jax.device_put(GRID, placed("x")),
        "pmapped": jax.tree.map(lambda x: x[0], per_device),
        "key": jax.device_put(jax.random.key(1), placed()),
    }
    run.save(0, state)
    assert run.checkpoints()[0].logical_bytes == 3 * GRID.nbytes + 8


def restore_on_other_devices():
    count = jax.device_count()
    template = {
        "replicated": jax.device_put(np.zeros_like(GRID), placed()),
        "sharded": jax.ShapeDtypeStruct(GRID.shape, GRID.dtype, sharding=placed(None, "x")),
        "pmapped": jax.device_put(np.zeros_like(GRID), jax.devices()[-1]),
        "key": jax.device_put(jax.random.key(0), placed()),
    }
    tree = ckptd.Run("r").load(like=template)
    assert {key: tree[key].sharding for key in tree} == {k: v.sharding for k, v in template.items()}
    assert_same(tree.pop("key"), jax.random.key(1))
    assert all((np.asarray(array) == GRID).all() for array in tree.values())
    assert tree["sharded"].addressable_data(0).shape == (4, 12 // count)
    per_device = jax.tree.map(lambda x: np.stack([x] * count), tree["pmapped"])
    assert jax.pmap(jnp.sum)(per_device).tolist() == [GRID.sum()] * count


def test_replicated_state_is_stored_once_and_restores_on_any_number_of_devices(store):
    fresh(save_on_four_devices, devices=4)
    for count in 1, 3, 4:
        fresh(restore_on_other_devices, devices=count)
