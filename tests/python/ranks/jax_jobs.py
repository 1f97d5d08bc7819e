"""What the processes of test_jax_processes.py do."""

import os
import tracemalloc

import ckptd
import jax
import jax.numpy as jnp
import jax_orbax_jobs as with_orbax
import numpy as np
import pytest
from ckptd._ranks import group as groups
from jax_processes import die
from jax_states import (
    GRID,
    LAST_STEP,
    abstract,
    holds,
    new_data,
    new_model,
    sharding,
    shards,
    spread,
    stepper,
    unbroken,
)


def train(name):
    """Gives the step that it starts at, its run, and a generator of the steps that it has saved."""
    run = ckptd.Run(name, group="jax", keep_last=2)
    state = {"model": new_model(), "data": new_data()}
    start, advance = run.resume(state), stepper(state["model"])

    def steps():
        for step in range(start, LAST_STEP + 1):
            state["model"] = advance(state["model"], state["data"])
            run.save(step, state)
            yield step, shards(state["model"])

    return start, run, steps()


def kinds():
    rank = jax.process_index()
    rows = spread(GRID, "x")
    return {
        "rows": rows,
        "tied": rows,
        "tiles": spread(GRID.astype(jnp.bfloat16), "y", "x"),
        "everywhere": spread(GRID + 1),
        "nibbles": spread((GRID % 8).astype(jnp.int4), None, "x"),
        "keys": jax.random.wrap_key_data(spread(GRID[:, :2].astype(np.uint32), "x")),
        "empty": spread(np.zeros((12, 0), np.float32), "x"),
        "local": jnp.arange(3),
        "count": 5,
        "own": jnp.full(2, rank),
    }


def save_kinds():
    with ckptd.Run("kinds", group="jax", mirror=os.path.abspath("mirror")) as run:
        run.save(1, kinds()).wait()
    with pytest.raises(ckptd.Unsupported, match='"rows".* only a shard.*group="jax"'):
        ckptd.Run("alone").save(0, kinds())


def save_without_a_copy():
    """NumPy reports its allocations to tracemalloc."""
    large = np.ones((1024, 1024), np.float32)
    state = [spread(large, "x", "y"), spread(large), jax.device_put(large, local_sharding())]
    with ckptd.Run("large", group="jax") as run:
        tracemalloc.start()
        run.save(0, state)
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 8
        tracemalloc.stop()
        run.wait()


def local_sharding():
    return sharding("y", devices=jax.local_devices())


def disagree():
    rank, run = jax.process_index(), ckptd.Run("faults", group="jax")
    with pytest.raises(ckptd.Invalid, match="same step"):
        run.save(rank, {})
    with pytest.raises(ckptd.Unsupported, match="callable"):
        run.save(0, {"f": (lambda: run) if rank else 0})
    run.save(0, {"x": spread(GRID, "x")}, meta={"long": "é\n" * 1000}).wait()
    state = {"x": spread(-GRID[: 12 - 6 * rank], "x")}
    with pytest.raises(ckptd.Mismatch):
        run.resume(state)
    assert holds(state["x"], -GRID)

    client = jax._src.distributed.global_state.client
    assert len(client.key_value_dir_get_bytes("ckptd")) <= 2 * jax.process_count()


def lose_touch():
    run, groups.GRACE_S = ckptd.Run("lost", group="jax"), 0.1
    if jax.process_index() == 1:
        with pytest.raises(ckptd.Timeout, match="did not hear from all 2"):
            run.save(0, {}, timeout=0.2)
        with pytest.raises(ckptd.Error, match="lost touch"):
            run.wait()


def first():
    save_kinds()
    save_without_a_copy()
    disagree()
    with_orbax.fill_the_mirror()
    for (step, _), _ in zip(train("train")[2], with_orbax.train()[1], strict=True):
        if step == 3:
            die()


def second():
    start, run, steps = train("train")
    expected = unbroken()
    assert start == 4 and dict(steps)[LAST_STEP] == expected
    run.wait()
    manager, steps = with_orbax.train()
    assert manager.all_steps() == [1, 3] or manager.all_steps() == [1, 2, 3]  # 2 was being dropped
    assert dict(steps)[LAST_STEP] == expected
    manager.close()
    with_orbax.save_past_the_mirror()
    with_orbax.start_after_an_unfinished_first_save()
    state = jax.tree.map(lambda x: x * 0 if type(x) is int else x, kinds()) | {
        "own": jnp.zeros(2, int)
    }
    ckptd.Run("kinds", group="jax", mirror=os.path.abspath("mirror")).resume(state)
    assert state["own"].tolist() == [jax.process_index()] * 2 and state["count"] == 5
    lose_touch()


def third():
    """Three processes, of which two are on a clean node. On a mesh of 2 by 3, the middle one has a
    shard in common with each of the others."""
    with_orbax.go_on_without_a_node()
    uneven = {"shape": (2, 3)}
    saved = kinds()
    state = {
        "rows": abstract(GRID, "x", **uneven),
        "tied": abstract(GRID, None, "y", **uneven),
        "tiles": abstract(saved["tiles"], ("x", "y")),
        "everywhere": abstract(GRID, "x", "y"),
        "nibbles": abstract(saved["nibbles"]),
        "keys": abstract(saved["keys"], "y", **uneven),
        "empty": abstract(saved["empty"]),
        "local": jnp.zeros(3, int),
        "count": abstract(np.int32(0)),
        "own": jnp.zeros(2, int),
    }
    wanted = {key: value.sharding for key, value in state.items()}
    run = ckptd.Run("kinds", group="jax", mirror=os.path.abspath("mirror"))
    with pytest.raises(ckptd.Mismatch, match="own.*world size of 2, and it is 3"):
        run.resume(state)
    assert run.resume(state, skip="own") == 2
    assert all(state[k].sharding.is_equivalent_to(v, state[k].ndim) for k, v in wanted.items())
    assert holds(state["rows"], GRID) and holds(state["tied"], GRID)
    assert holds(state["tiles"], GRID.astype(jnp.bfloat16)) and holds(state["everywhere"], GRID + 1)
    assert holds(state["nibbles"], (GRID % 8).astype(jnp.int4))
    assert holds(jax.random.key_data(state["keys"]), GRID[:, :2].astype(np.uint32))
    assert (state["local"].tolist(), state["count"].item()) == ([0, 1, 2], 5)

    rows = state["rows"]
    run.save(2, {"rows": rows, "tied": rows}).wait()
    again = {"rows": abstract(GRID, "x", **uneven), "tied": abstract(GRID, "y")}
    assert run.resume(again) == 3 and holds(again["rows"], GRID) and holds(again["tied"], GRID)
