"""Arrays that span JAX's processes, and a small model to train."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

OPTIMIZER = optax.adam(0.1)
LAST_STEP = 6
GRID = np.arange(12 * 24, dtype=np.float32).reshape(12, 24)


def sharding(*spec, shape=(-1, 2), devices=None):
    mesh = Mesh(np.reshape(devices or jax.devices(), shape), ("x", "y"))
    return NamedSharding(mesh, PartitionSpec(*spec))


def spread(array, *spec, **mesh):
    return jax.make_array_from_callback(array.shape, sharding(*spec, **mesh), array.__getitem__)


def abstract(array, *spec, **mesh):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding(*spec, **mesh))


def shards(tree):
    """The bits that this process holds."""
    leaves = jax.tree.leaves(tree)
    leaves = [jax.random.key_data(x) if "key" in str(x.dtype) else x for x in leaves]
    return [[np.asarray(each.data).tobytes() for each in x.addressable_shards] for x in leaves]


def holds(array, whole):
    own = array.addressable_shards
    return array.dtype == whole.dtype and all(
        (each.data == whole[each.index]).all() for each in own
    )


def new_model():
    params = {"w": spread(GRID / 100, "x", "y"), "b": spread(np.zeros(24, np.float32))}
    key = jax.random.wrap_key_data(spread(np.array([0, 7], np.uint32)))
    adam, rest = OPTIMIZER.init(params)
    adam = adam._replace(count=spread(np.zeros((), np.int32)))
    return {"params": params, "adam": (adam, rest), "key": key}


def _step(model, batch):
    key, noise = jax.random.split(model["key"])
    batch += jax.random.normal(noise, batch.shape)
    grads = jax.grad(lambda p: jnp.square(batch @ p["w"] + p["b"]).mean())(model["params"])
    updates, adam = OPTIMIZER.update(grads, model["adam"])
    return {"params": optax.apply_updates(model["params"], updates), "adam": adam, "key": key}


def stepper(model):
    """Gives a function that takes a step with the next batch of a process's own generator."""
    placed = jax.tree.map(lambda x: x.sharding, model)
    step = jax.jit(_step, out_shardings=placed, donate_argnums=0)

    def advance(model, data):
        own = data.standard_normal((2, 12), np.float32)
        return step(model, jax.make_array_from_process_local_data(sharding("x"), own))

    return advance


def new_data():
    return np.random.default_rng(jax.process_index())


def unbroken():
    model, data = new_model(), new_data()
    advance = stepper(model)
    for _ in range(LAST_STEP + 1):
        model = advance(model, data)
    return shards(model)
