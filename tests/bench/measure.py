"""What the benchmarks share: a daemon to measure, clocks and gauges, and the report."""

import contextlib
import ctypes
import gc
import json
import os
import platform
import re
import threading
import time
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

import psutil
from harness import BUILD, Store

CORES = len(os.sched_getaffinity(0))
MIB = 1 << 20
PEERS = re.findall(r"(.+)==", Path(__file__).with_name("requirements.txt").read_text())
PACKAGES = ["torch", "safetensors", "orbax-checkpoint", *PEERS]


def files_under(path):
    return [Path(folder, name) for folder, _, names in os.walk(path) for name in names]


def disk_bytes(path):
    """Of every file but a store's reserve. Files may come and go meanwhile."""
    total = 0
    for file in files_under(path):
        with contextlib.suppress(FileNotFoundError):
            total += file.lstat().st_size if file.name != "reserve" else 0
    return total


def fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def evict(folder):
    """Drops a folder's files from the page cache."""
    os.sync()
    for file in files_under(folder):
        if file.is_file():
            with contextlib.suppress(FileNotFoundError), open(file, "rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(folder):
    """Brings a folder's files into the page cache."""
    for file in files_under(folder):
        if file.is_file():
            with contextlib.suppress(FileNotFoundError):
                file.read_bytes()


def release_heap():
    """Gives freed memory back to the kernel. A restarted job has none to reuse, and which peer
    would find some here is a matter of their order."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def keep_heap():
    """Has malloc keep all that is freed, for reuse."""
    trim_threshold, mmap_max = -1, -4
    for option, value in {trim_threshold: 2**31 - 1, mmap_max: 0}.items():
        ctypes.CDLL(None).mallopt(option, value)


def timed(function, *arguments):
    """Gives the seconds that a call took, and its result."""
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def check(condition, what):
    if not condition:
        raise AssertionError(what)


class Daemon(Store):
    """A ckptd with default settings, which the clients in this process and below it use."""

    def __init__(self, path):
        super().__init__(path)
        os.environ.pop("CKPT_SOCKET", None)
        os.environ["CKPT_STORE"] = str(self.path)
        self.start()

    def start(self, *args, **options):
        with open(self.path.with_suffix(".log"), "a") as log:
            self.process = psutil.Process(super().start(*args, stderr=log, **options).pid)

    def ckpt(self, *args, **options):
        return super().ckpt(*args, timeout=None, **options)

    def cpu_seconds(self):
        """Of this process and its children together, one of which is the daemon."""
        living = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return living + time.process_time() + sum(os.times()[2:4])

    def memory_mib(self):
        """Resident memory beside staging, which is all that the daemon shares."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return sum(map(int, re.findall(r"Rss(?:Anon|File):\s*(\d+)", status))) / 1024

    def peak_memory_mib(self):
        """The most that has been resident since it started, staging too."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) / 1024


@contextlib.contextmanager
def sampling(gauge, interval_s):
    """Gives a list that fills with the gauge's readings while the block runs."""
    readings, done = [gauge()], threading.Event()

    def sample():
        while not done.wait(interval_s):
            readings.append(gauge())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def describe_machine(folder):
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": CORES,
        "memory_bytes": psutil.virtual_memory().total,
        "kernel": platform.release(),
        "filesystem": max(mounts, key=lambda mount: len(mount.mountpoint)).fstype,
        "versions": {d.name: d.version for name in PACKAGES for d in distributions(name=name)},
    }


def number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3f}" if value < 10 else f"{value:.1f}"


class Bench:
    """One benchmark's scratch folder, daemon and results."""

    def __init__(self, name, folder, options):
        self.name, self.folder, self.options = name, folder, options
        self.quick = options.quick
        self.tables, self.targets = [], []

    def __enter__(self):
        os.environ["PATH"] = f"{BUILD}{os.pathsep}{os.environ['PATH']}"
        os.environ["CKPT_LIBRARY"] = str(BUILD / ".libs" / "libckpt.so")
        self.daemon = Daemon(self.folder / "store")
        return self

    def __exit__(self, failure, *_):
        self.daemon.close()
        if failure:
            print(self.daemon.path.with_suffix(".log").read_text()[-4000:])

    def repeats(self, usual):
        return self.options.repeats or (2 if self.quick else usual)

    def table(self, title, unit, rows, chart=False):
        """Reports each row's samples beside the first row's, and gives their medians."""
        medians = {name: median(samples) for name, samples in rows.items()}
        first = next(iter(medians.values()))
        print(f"\n{f'{title} ({unit})':58}{'median':>9}{'range':>21}{'ratio':>8}")
        for name, samples in rows.items():
            spread = f"{number(min(samples))} to {number(max(samples))}" if samples[1:] else ""
            ratio = f"{medians[name] / first:.2f}" if first and len(rows) > 1 else ""
            print(f"  {name:56}{number(medians[name]):>9}{spread:>21}{ratio:>8}")
        listed = [{"name": n, "median": medians[n], "samples": s} for n, s in rows.items()]
        self.tables.append({"title": title, "unit": unit, "chart": chart, "rows": listed})
        return medians

    def target(self, what, value, *, at_most=None, at_least=None):
        met = value <= at_most if at_least is None else value >= at_least
        limit = f"at most {at_most}" if at_least is None else f"at least {at_least}"
        self.targets.append({"what": what, "value": value, "limit": limit, "met": met})

    def write(self, path):
        print()
        for target in self.targets:
            verdict = "met" if target["met"] else "MISSED"
            print(f"  {verdict:7}{target['what']}: {number(target['value'])}, {target['limit']}")
        result = {
            "name": self.name,
            "quick": self.quick,
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "machine": describe_machine(self.folder),
            "tables": self.tables,
            "targets": self.targets,
        }
        path.write_text(json.dumps(result, indent=1) + "\n")
