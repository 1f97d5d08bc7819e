"""Runs the training jobs of the adapters' tests, so that pytest itself imports no framework."""

import concurrent.futures
import contextlib
import importlib
import json
import logging
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ckptd
from harness import ROOT
from processes import fresh

os.environ["DS_ACCELERATOR"] = "cpu"  # DeepSpeed reads it when it is preloaded

KILLED = -signal.SIGKILL
ALL_STACKS = os.environ.get("CKPT_TEST_STACKS") == "all"  # as under ./setup stacks


def _call(target, folder, environment, options):
    os.chdir(folder)
    os.environ.update(environment, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    module, name = target.split(".")
    sys.modules["__main__"].__file__ = __file__  # a job has a script, by which a run knows it
    return getattr(importlib.import_module(module), name)(**pickle.loads(options))


def job(target, folder, status=0, environment=None, devices=1, **options):
    """Calls "module.function" in a new process, whose working directory is `folder`."""
    folder.mkdir(exist_ok=True)
    arguments = target, folder, environment or {}, pickle.dumps(options)
    return fresh(_call, *arguments, status=status, devices=devices)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def loopback():
    port = str(free_port())
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}


def ranks(count, target, folder, **options):
    """Calls `job` on each rank, as torchrun would, and gives the results. One rank's failure makes
    the others fail, so all are shown."""
    shared = loopback() | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": "1"}
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count))
        ends = [pool.submit(job, target, folder, environment=shared | p, **options) for p in places]
    failures = [str(end.exception()) for end in ends if end.exception()]
    assert not failures, "\n".join(failures)
    return [end.result() for end in ends]


def example(page):
    """Runs the first program of a page of the manual."""
    text = (ROOT / "docs" / page).read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {"__name__": "example"})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def bits(module):
    return {name: tensor.numpy().tobytes() for name, tensor in module.state_dict().items()}


def steps(run):
    return [checkpoint.step for checkpoint in ckptd.Run(run).checkpoints()]


def line(run):
    return [each.step for each in ckptd.Run(run).checkpoints() if not each.abandoned]


def exported(source, *options):
    """The bits of the weights that `ckpt export` writes of it, and the names of its files."""
    from safetensors.numpy import load_file

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["ckpt", "export", source, f"{folder}/", *options], check=True)
        weights = load_file(next(Path(folder).glob("*.safetensors")))
        return {name: each.tobytes() for name, each in weights.items()}, set(os.listdir(folder))


def on_mirror(run):
    """The steps that a Run's mirror holds."""
    command = ["ckpt", "ls", run.name, "--remote", run.mirror, "--json"]
    return [each["step"] for each in json.loads(subprocess.check_output(command))]


def move_to_a_clean_node(run):
    """Empties the store, and leaves the mirror."""
    subprocess.run(["ckpt", "rm", "--run", run.name, "--force"], check=True)


@contextlib.contextmanager
def outage(run):
    """Within it, a file stands where the Run's mirror was."""
    os.rename(run.mirror, f"{run.mirror}.away")
    Path(run.mirror).touch()
    yield
    os.unlink(run.mirror)
    os.rename(f"{run.mirror}.away", run.mirror)


def has_loaded_extra():
    return "libckpt-extra" in Path("/proc/self/maps").read_text()


def best_step(run):
    """As the daemon has it, with no adapter."""
    reader = ckptd.Run(run)
    reader.load("best")
    return reader.restored.step


@contextlib.contextmanager
def said():
    """Gives a list that collects the lines that ckptd logs."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ckptd").addHandler(handler)
    yield lines
    logging.getLogger("ckptd").removeHandler(handler)


def another_project():
    """Within it, a new Run belongs to another script."""
    return mock.patch.object(sys.modules["__main__"], "__file__", str(ROOT / "setup"))


def damage(store, count=1):
    """Flips bits all through the newest `count` packs."""
    store.stop()
    packs = [path for path in (store.path / "packs").rglob("*") if path.is_file()]
    for pack in sorted(packs, key=lambda path: path.stat().st_mtime_ns)[-count:]:
        data = bytearray(pack.read_bytes())
        for offset in range(64, len(data) // 2, 16):
            data[offset] ^= 0xFF
        pack.chmod(0o600)
        pack.write_bytes(data)


def rot(mirror, index):
    """Flips a bit in the last record of one of the mirror's parts, which are in order of id."""
    part = sorted(mirror.glob("*/parts/*.part"))[index]
    data = bytearray(part.read_bytes())
    data[-1] ^= 1
    part.write_bytes(data)
