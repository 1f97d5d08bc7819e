"""./setup demo: stores checkpoints in a store of its own, restores them and compares.

Usage: demo.py BUILD_FOLDER [PATH]. Needs only the standard library.
"""

import filecmp
import json
import os
import random
import re
import shlex
import shutil
import struct
import subprocess
import sys
from array import array
from pathlib import Path

WIDTH, VOCABULARY, LAYERS = 256, 4096, 4
LAYER_SHAPES = {
    "attention.qkv": (3 * WIDTH, WIDTH),
    "attention.out": (WIDTH, WIDTH),
    "mlp.up": (4 * WIDTH, WIDTH),
    "mlp.down": (WIDTH, 4 * WIDTH),
}
STEP_NAME = re.compile(r"(?:(?:checkpoint|step|ckpt)[-_]?)?(\d+)(?:\.\w+)?")


def write_bfloat16(path, shapes, weights):
    header, data = {}, bytearray()
    for name, values in weights.items():
        upper_halves = memoryview(values).cast("B").cast("H")[1::2].tobytes()
        offsets = [len(data), len(data) + len(upper_halves)]
        header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": offsets}
        data += upper_halves
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def make_series(folder):
    """Imitates fine-tuning: normally distributed weights that drift, and a frozen embedding."""
    shapes = {"embed.weight": (VOCABULARY, WIDTH)}
    for layer in range(LAYERS):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in LAYER_SHAPES.items()}
    rng = random.Random(0)
    normal = [rng.gauss(0, 0.02) for _ in range(1 << 16)]
    weights = {name: array("f", rng.choices(normal, k=a * b)) for name, (a, b) in shapes.items()}
    for step in range(100, 700, 100):
        for name in list(weights)[1:]:
            noise = rng.choices(normal, k=len(weights[name]))
            moved = [old + 0.005 * new for old, new in zip(weights[name], noise, strict=True)]
            weights[name] = array("f", moved)
        write_bfloat16(folder / f"step-{step}" / "model.safetensors", shapes, weights)
    return folder


def find_checkpoints(path):
    """A folder with entries named for steps is a series. Anything else is one checkpoint."""
    entries = path.iterdir() if path.is_dir() else []
    steps = [(int(m[1]), entry) for entry in entries if (m := STEP_NAME.fullmatch(entry.name))]
    return [entry for _, entry in sorted(steps)] or [path]


def files_of(path):
    """Each file by the name that `ckpt get` gives it."""
    if not path.is_dir():
        return {Path(path.name): path}
    return {file.relative_to(path): file for file in path.rglob("*") if file.is_file()}


def size_of(files):
    return sum(file.stat().st_size for file in files)


def ckpt(*args):
    args = [str(arg) for arg in args]
    print(f"$ ckpt {shlex.join(args)}", flush=True)
    subprocess.run(["ckpt", *args], check=True)


def report(*args):
    return json.loads(subprocess.check_output(["ckpt", *args, "--json"]))


def restore_and_compare(checkpoint_id, original, folder):
    ckpt("get", f"demo@id:{checkpoint_id}", folder)
    for name, file in files_of(original).items():
        if not (folder / name).is_file() or not filecmp.cmp(file, folder / name, shallow=False):
            sys.exit(f"{file} did not come back as it was; see {folder / name}")
    shutil.rmtree(folder)


def size_text(size):
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def store_and_restore(checkpoints, folder):
    print("\nStoring. The daemon starts by itself.")
    for path in checkpoints:
        ckpt("put", "demo", path)
    print("\nRestoring, from a new daemon.")
    ckpt("stop")
    for info, path in zip(report("ls", "demo"), checkpoints, strict=True):
        restore_and_compare(info["id"], path, folder / "restored")
    print("Every file came back byte for byte.\n")
    ckpt("ls", "demo")

    plain = sum(size_of(files_of(path).values()) for path in checkpoints)
    stored = report("status")["stored_bytes"]
    saved = f": {1 - stored / plain:.0%} saved" if stored < plain else ""
    print(f"\n{size_text(plain)} of files take {size_text(stored)} in the store{saved}.")


def main(build, given=None):
    folder, programs = Path(os.path.relpath(Path(build, "demo"))), Path(build, "release")
    store = folder.resolve() / "store"
    if given and not os.path.exists(given):
        sys.exit(f"{given}: no such file or folder")
    if given and Path(given).resolve().is_relative_to(folder.resolve()):
        sys.exit(f"{given} is in {folder}, which the demo empties; copy it elsewhere first")
    os.environ.pop("CKPT_SOCKET", None)
    os.environ |= {"CKPT_STORE": str(store), "PATH": f"{programs}:{os.environ['PATH']}"}
    if store.exists():
        subprocess.run(["ckpt", "stop"], capture_output=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    if not given:
        print("Making six synthetic checkpoints of a small bf16 model.", flush=True)
    checkpoints = find_checkpoints(Path(given) if given else make_series(folder / "series"))
    store_and_restore(checkpoints, folder)

    print("\nTry next:\n")
    print(f"  export PATH={shlex.quote(str(programs))}:$PATH CKPT_STORE={shlex.quote(str(store))}")
    print("  ckpt show demo\n  ckpt du demo\n  ckpt doctor demo")
    if len(checkpoints) > 1:
        print(f"  ckpt diff demo@{report('ls', 'demo')[0]['step']} demo")
        print("  ckpt prune demo --keep-last 1 --dry-run")
    print("  ckpt --help")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit("Usage: ./setup demo [PATH]")
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
