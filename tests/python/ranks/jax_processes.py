"""Jobs of several JAX processes on loopback, each with two CPU devices. A store is a node."""

import concurrent.futures
import functools
import importlib
import os
import pickle
import signal
import socket
import sys
import warnings
from pathlib import Path

import ckptd
from harness import Store, wait_until
from processes import fresh


def launch(target, folder, nodes, status=0, **options):
    """Calls "module.function" in a process for each of `nodes`, which number their stores. Gives
    each one's result."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    def start(rank):
        place = address, len(nodes), rank, folder / f"node{nodes[rank]}"
        return fresh(_process, target, *place, pickle.dumps(options), status=status, devices=2)

    with concurrent.futures.ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(start, range(len(nodes))))


def stop_daemons(folder):
    for lock in folder.glob("node*/lock"):
        Store(lock.parent).close()


def _process(target, address, count, rank, store, options):
    import jax
    from jax._src.lib import xla_client

    os.chdir(store.parent)
    os.environ["CKPT_STORE"] = str(store)
    sys.modules["__main__"].__file__ = __file__  # a job has a script, by which a run knows it
    warnings.simplefilter("error", ckptd.Skipped)
    gloo = xla_client._xla.make_gloo_tcp_collectives
    xla_client._xla.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, count, rank, coordinator_bind_address=address)
    module, name = target.split(".")
    result = getattr(importlib.import_module(module), name)(**pickle.loads(options))
    jax.distributed.shutdown()
    return result


def die():
    """Process 0 goes last, since JAX aborts the others when it loses their coordinator."""
    import jax

    Path(f"dead{jax.process_index()}").touch()
    if jax.process_index() == 0:
        wait_until(lambda: len(list(Path().glob("dead*"))) == jax.process_count(), "the others")
    os.kill(os.getpid(), signal.SIGKILL)
