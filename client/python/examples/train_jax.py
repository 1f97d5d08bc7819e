"""Trains a small JAX model with optax. Stop it and start it again: it ends on the same bits.

Usage: python train_jax.py [STEPS]
"""

import functools
import sys
from typing import Any

import ckptd
import jax
import jax.numpy as jnp
import optax

SAVE_EVERY = 10

optimizer = optax.adamw(optax.exponential_decay(1e-2, 25, 0.5))


@jax.jit
def new_state() -> dict[str, Any]:
    hidden, output, data = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": jax.random.normal(hidden, (16, 64)) / 4,
        "output": jax.random.normal(output, (64,)) / 8,
    }
    return {"params": params, "opt_state": optimizer.init(params), "key": data}


def loss_of(params: dict[str, jax.Array], inputs: jax.Array) -> jax.Array:
    predictions = jax.nn.gelu(inputs @ params["hidden"]) @ params["output"]
    return jnp.mean((predictions - jnp.sin(inputs).sum(axis=1)) ** 2)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: dict[str, Any]) -> tuple[dict[str, Any], jax.Array]:
    key, batch = jax.random.split(state["key"])
    loss, grads = jax.value_and_grad(loss_of)(state["params"], jax.random.normal(batch, (32, 16)))
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state, "key": key}, loss


def main(steps: int) -> None:
    state = new_state()
    run = ckptd.Run("example-jax", keep_last=3, keep_best="loss")
    preemption = ckptd.Preemption()
    first = run.resume(state)  # puts the saved arrays into the dict
    print(f"starting at step {first}", flush=True)

    for step in range(first, steps):
        state, loss = train_step(state)
        stopping = preemption.requested or step == steps - 1
        if stopping or (step + 1) % SAVE_EVERY == 0:
            run.save(step, state, metrics={"loss": loss})
            print(f"step {step}: loss {loss.item()}", flush=True)
        if stopping:
            break
    run.wait()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
