"""Other processes for tests: a restore must work without anything that the saver had in memory."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import textwrap
import traceback

from harness import PATIENCE_S, ROOT

# Importing a framework takes seconds, so processes are forked from one that has only done that.
_context = multiprocessing.get_context("forkserver")
_preloaded = ["pytest", "torch", "torch._dynamo", "jax", "optax", "flax.nnx"]
_context.set_forkserver_preload(_preloaded)


def preload(*modules):
    """Adds to those imports. Call it while tests are being collected."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


def _call(file, name, args, environment, results):
    # Trainers collect garbage, which would copy every page of the frameworks' objects.
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].set_num_threads(1)
    try:
        results.send((None, runpy.run_path(file)[name](*args)))
    except BaseException:
        results.send((traceback.format_exc(), None))


def fresh(function, *args, status=0, devices=1):
    """Calls a test module's function in a new process, where JAX has `devices` CPU devices."""
    environment = os.environ | {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "JAX_PLATFORMS": "cpu",
    }
    results, sender = _context.Pipe(duplex=False)
    where = function.__code__.co_filename, function.__name__
    child = _context.Process(target=_call, args=(*where, args, environment, sender), daemon=True)
    child.start()
    sender.close()
    try:
        assert results.poll(PATIENCE_S), f"{function.__name__} hangs"
        failure, result = results.recv()
    except EOFError:
        failure = result = None
    except BaseException:
        child.kill()
        raise
    child.join(PATIENCE_S)
    assert failure is None, failure
    assert child.exitcode == status
    return result


def start_python(source, *args, **options):
    """A whole new interpreter, for what happens at its start and at its end."""
    program = "import os, signal, sys\nimport ckptd\n" + textwrap.dedent(source)
    return subprocess.Popen(
        [sys.executable, "-c", program, *map(str, args)],
        env=os.environ | {"PYTHONPATH": str(ROOT / "client" / "python")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def python(source, *args, status=0):
    """Gives what it printed, and what it wrote to stderr."""
    child = start_python(source, *args)
    out, err = child.communicate(timeout=PATIENCE_S)
    assert child.returncode == status, err
    return out, err
