"""Jobs of many ranks, under torchrun with gloo on loopback. A store stands for a node.

Starting a rank takes seconds, so one launch plays a list of scenarios: functions that every rank
calls with its `Job`. A scenario that has passed leaves a file, which its test looks for."""

import datetime
import faulthandler
import functools
import importlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import ckptd
from harness import BUILD, PATIENCE_S, ROOT, Store


def scenario(ranks):
    """Marks a scenario for so many ranks. The others sit it out."""

    def mark(function):
        @functools.wraps(function)
        def play(job):
            if job.rank < ranks:
                function(job)

        play.is_scenario = True
        return play

    return mark


def scenarios_of(*modules):
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if hasattr(value, "is_scenario")]


class Launch:
    def __init__(self, folder, ranks, scenarios, env=None):
        self.folder = folder
        names = [f"{each.__module__.rpartition('.')[2]}.{each.__name__}" for each in scenarios]
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
            *("--standalone", "--local-addr=127.0.0.1", __file__),
            *(folder, *names),
        ]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        paths = [ROOT / each for each in ("tests", "tests/python", "client/python")]
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PATH": f"{BUILD}{os.pathsep}{os.environ['PATH']}",
            "CKPT_MIRROR": "",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        self.log = folder / f"{names[0]}.log"  # a daemon would hold a pipe open
        try:
            with open(self.log, "w") as log:
                env = inherited | settings | (env or {})
                self.status = subprocess.call(command, env=env, stdout=log, stderr=log)
        finally:
            for lock in folder.glob("*/node*/lock"):
                Store(lock.parent).close()

    @property
    def report(self):
        """What the ranks said, without torchrun's own traceback."""
        return self.log.read_text().partition("torch/distributed/elastic/multiprocessing/api.py")[0]

    def check(self, scenario):
        assert (self.folder / f"{scenario.__name__}.passed").exists(), self.report


class Job:
    """One rank's view of a scenario."""

    def __init__(self, folder, groups):
        import torch.distributed as dist

        self.folder, self._groups = folder, groups
        self.rank, self.barrier = dist.get_rank(), dist.barrier

    def node(self, number):
        return Store(self.folder / f"node{number}")

    def group(self, size):
        """Of the first `size` ranks."""
        return self._groups[size]

    def mesh(self, size):
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(self.group(size), "cpu")

    def run(self, name, size, per_node=1, **options):
        store = self.node(self.rank // per_node).path
        return ckptd.Run(name, group=self.group(size), store=store, **options)

    def meet(self, size):
        self.barrier(self.group(size))

    def steps(self, node, name, **fields):
        listed = self.node(node).json("ls", name)
        return [each["step"] for each in listed if fields.items() <= each.items()]


def main(folder, *names):
    import torch.distributed as dist

    Job.made_early = ckptd.Run("early", group=dist.group.WORLD, store=Path(folder) / "unused")
    patience = datetime.timedelta(seconds=PATIENCE_S)
    dist.init_process_group("gloo", timeout=patience)
    sizes = range(1, dist.get_world_size())
    groups = {size: dist.new_group(list(range(size)), timeout=patience) for size in sizes}
    groups[dist.get_world_size()] = dist.group.WORLD
    places = [name.split(".") for name in names]
    scenarios = {name: getattr(importlib.import_module(module), name) for module, name in places}
    for category in ckptd.Skipped, RuntimeWarning:
        warnings.simplefilter("error", category)
    for name, play in scenarios.items():
        faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
        (Path(folder) / name).mkdir(exist_ok=True)
        play(Job(Path(folder) / name, groups))
        dist.barrier()
        (Path(folder) / f"{name}.passed").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
