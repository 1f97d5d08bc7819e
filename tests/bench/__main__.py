"""./setup bench: runs benchmarks, each in a process of its own, and charts their results.

--help needs only the standard library, so that it can answer before anything is installed."""

import argparse
import multiprocessing
import os
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Name: function, its arguments, what it measures.
BENCHMARKS = {
    "save": ("speed:whole", (), "stall, time until durable, CPU and load, beside every peer"),
    "reload": ("speed:reload", (), "a load with a warm cache into reused memory"),
    "overlap": ("restart:overlap", (), "the stall with overlap=True, beside one copy"),
    "restart": ("restart:restart", (), "resume after a kill, and the first save after it"),
    "overflow": ("speed:overflow", (), "a state eight times the size of its staging memory"),
    "frozen": ("speed:frozen", (), "a save in which 90% is unchanged"),
    "tiny": ("speed:tiny", (), "100,000 tiny tensors"),
    "scale": ("speed:scale", (), "ten times the bytes, and ten times the tensors"),
    "gpu": ("gpu:stall", (), "the stall with the state on a GPU, if there is one"),
    "training": ("training:slowdown", (), "a training loop that saves often"),
    **{
        f"size-{name}": ("history:sizes", (name,), f"space taken by {what}")
        for name, what in {
            "pretrain": "fp32 weights with AdamW's state",
            "mixed": "bf16 weights, their fp32 master and AdamW's state",
            "finetune": "bf16 weights alone",
            "frozen": "a model of which one block trains",
            "distilgpt2": "a fine-tuning of distilbert/distilgpt2",
        }.items()
    },
    **{
        f"stacks-{name}": (
            "stacks:stalls",
            (name,),
            f"the stall under {name}, beside its own saver",
        )
        for name in sorted(
            path.stem.removeprefix("stack_") for path in Path(__file__).parent.glob("stack_*.py")
        )
    },
    "put-1x": ("files:put", (1,), "ckpt put of 829 MB beside cp and sync; cores and memory"),
    "put-10x": ("files:put", (10,), "the same at ten times the size"),
    "mount": ("mount:read", (), "a cold read through ckpt mount beside ckpt get; its memory"),
    "show": ("files:show", (), "ckpt show of 5 GB files: bytes read and memory"),
    "export": ("models:export", (), "ckpt export and average of 3 GB checkpoints: time and memory"),
    "mirror": ("mirror:stall", (), "what a mirror adds to the stall, at rest and while it pushes"),
    "remote": ("remote:push_and_pull", (), "push and pull of 1 GB beside rclone: S3 and a folder"),
    **{
        f"sharing-{name}": ("sharing:history", (name,), "that series on a remote, and a follower")
        for name in ("pretrain", "mixed", "finetune", "frozen")
    },
    "crowd": ("crowd:crowd", (), "100,000 checkpoints, 2 million chunks and 256 connections"),
    "soak": ("soak:soak", (), "8 trainers beside prune, gc and restores: what grows"),
}


def parse_arguments():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    series = os.environ.get("CKPT_BENCH_SERIES") or cache / "ckptd" / "series"
    parser = argparse.ArgumentParser(
        prog="./setup bench",
        description="Measures ckptd. A missed target is reported; a wrong restore fails the run.",
        epilog="\n".join(f"  {name:20}{entry[2]}" for name, entry in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help='from the list below; "size" is every size-*')
    add("--quick", action="store_true", help="tiny sizes, to try it out; the figures mean nothing")
    add("--repeats", type=int, metavar="N", help="samples of each timing (default: mostly 3 or 5)")
    add("--dir", type=Path, default=ROOT / "build", help="on the disk to measure (default: build)")
    add("--out", type=Path, help="for JSON and the chart (default: build/bench)")
    add("--series", type=Path, default=series, help="where series are kept (CKPT_BENCH_SERIES)")
    options = parser.parse_args()

    chosen = []
    for word in options.names:
        matches = [name for name in BENCHMARKS if word in (name, name.partition("-")[0])]
        chosen += matches or parser.error(f"no benchmark {word}; there are {', '.join(BENCHMARKS)}")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not options.dir.is_dir():
        parser.error(f"--dir: there is no folder {options.dir}")
    options.names = chosen or list(BENCHMARKS)
    options.out = options.out or ROOT / "build" / ("bench-quick" if options.quick else "bench")
    return options


def run(name, folder, options):
    from measure import Bench

    function, arguments, _ = BENCHMARKS[name]
    with Bench(name, folder, options) as bench:
        pkgutil.resolve_name(function)(bench, *arguments)
        bench.write(options.out / f"{name}.json")


def main():
    options = parse_arguments()
    import chart

    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in options.names:
        print(f"\n==== {name}: {BENCHMARKS[name][2]}", flush=True)
        (options.out / f"{name}.json").unlink(missing_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="bench-", dir=options.dir)).resolve()
        child = multiprocessing.get_context("fork").Process(
            target=run, args=(name, folder, options)
        )
        try:
            child.start()
            child.join()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if child.exitcode != 0:
            failed.append(name)

    results = [path for name in BENCHMARKS if (path := options.out / f"{name}.json").exists()]
    chart.draw(results, options.out / "chart.svg")
    print(f"\nResults and chart.svg are in {options.out}")
    if failed:
        sys.exit(f"FAILED: {' '.join(failed)}")


if __name__ == "__main__":
    main()
