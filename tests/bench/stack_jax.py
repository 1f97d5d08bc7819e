"""Two JAX processes with two CPU devices each, beside Orbax's asynchronous manager."""

import functools
import itertools
import os

from stacks import Row


def start(job):
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
    import jax
    from jax._src.lib import xla_client

    gloo = xla_client._xla.make_gloo_tcp_collectives
    xla_client._xla.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, job.ranks, job.rank, coordinator_bind_address=address)
    return jax


def sharded_state(jax, quick):
    """A transformer's weights and Adam's moments: matrices are sharded, and vectors replicated."""
    import numpy as np

    mesh, width = jax.sharding.Mesh(jax.devices(), "x"), 128 if quick else 640
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes += [(rows,) for rows, _ in shapes] + [(width,)] * 4

    def array(seed, shape):
        whole = np.random.default_rng(seed).standard_normal(shape, np.float32)
        spec = jax.sharding.PartitionSpec(*["x"] * (len(shape) - 1))
        sharding = jax.sharding.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(shape, sharding, lambda index: whole[index].copy())

    seeds = itertools.count()
    return {
        kind: [{f"w{n}": array(next(seeds), s) for n, s in enumerate(shapes)} for _ in range(12)]
        for kind in ("params", "mu", "nu")
    }


def measure(job, through_manager):
    jax = start(job)
    import ckptd.orbax
    import numpy as np
    import orbax.checkpoint as ocp
    from jax.experimental.multihost_utils import sync_global_devices

    state = sharded_state(jax, job.quick)
    own = [
        np.asarray(shard.data)
        for array in jax.tree.leaves(state)
        for shard in array.addressable_shards[: 1 if array.is_fully_replicated else None]
    ]
    if job.run and not through_manager:
        saver = ckptd.Run(job.run, group="jax", keep_last=1)
        save, settle = functools.partial(saver.save, state=state), saver.wait
    else:
        if job.run:
            options = ocp.CheckpointManagerOptions(max_to_keep=1)
            saver = ckptd.orbax.CheckpointManager(job.run, options=options)
        else:
            saver = ocp.CheckpointManager(job.folder)
        save = functools.partial(saver.save, args=ocp.args.StandardSave(state))
        settle = saver.wait_until_finished
    job.measure(save, settle, own, barrier=lambda: sync_global_devices("bench"))
    saver.close()


ROWS = {
    title: Row(functools.partial(measure, through_manager=flag), ranks=2, own="Orbax, async")
    for title, flag in [("JAX, 2 processes, Run", False), ("JAX, 2 processes, Orbax manager", True)]
}
