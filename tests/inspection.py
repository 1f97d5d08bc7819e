"""Checkpoints on disk for the tests of ckpt's inspecting commands, and views of the answers."""

import json
import pickle

import ml_dtypes
import numpy as np
import safetensors
from harness import SAMPLES

TORCH = SAMPLES / "torch"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


def write_pickle(path, tree):
    path.write_bytes(pickle.dumps(tree, protocol=4))
    return path


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def read_safetensors(*paths):
    """With the library's own parser, and ml_dtypes for the dtypes that NumPy lacks."""
    dtypes = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "BOOL": bool}
    arrays = {}
    for path in paths:
        for name, entry in safetensors.deserialize(path.read_bytes()):
            code = entry["dtype"]
            dtype = dtypes.get(code) or f"{code[0].lower()}{int(code[1:]) // 8}"
            arrays[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return arrays


def finite_values(dtype):
    """Every finite value of a float of 8 or 16 bits, in the order of their bits."""
    size = np.dtype(dtype).itemsize
    values = np.arange(256**size, dtype=f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        return values[np.isfinite(values.astype(np.float64))]


def rounded_once(values, dtype):
    """Finite doubles within the dtype's range, to the nearest with ties to even. ml_dtypes and
    torch go by way of float32, and so round twice."""
    if np.dtype(dtype).itemsize > 2:
        return values.astype(dtype)
    table = finite_values(dtype)
    table = table[~np.signbit(table.astype(np.float64))]
    exact, size = table.astype(np.float64), np.abs(values)
    above = np.searchsorted(exact, size).clip(1, len(exact) - 1)
    middle = (exact[above - 1] + exact[above]) / 2
    nearest = above - ((size < middle) | ((size == middle) & (above % 2 == 1)))
    return np.copysign(exact[nearest], values).astype(dtype)


def raw(store, src, key, *options):
    return store.ckpt("cat", src, "--raw", *options, "--", key, text=False).stdout


def value(store, src, key, *options):
    return store.json("cat", src, key, *options)["value"]


def tensors(store, src):
    return {tensor["key"]: tensor for tensor in store.json("show", src)["tensors"]}


def findings(store, src):
    """The kind and key of each finding, having checked the exit status against them."""
    done = store.ckpt("doctor", "--json", src, status=None)
    assert done.returncode in (0, 1), done.stderr
    found = json.loads(done.stdout)
    assert done.returncode == bool(found)
    assert all(finding["message"] for finding in found)
    return [(finding["kind"], finding["key"]) for finding in found]


def differences(store, before, after):
    """The four lists of a diff that finds something, with keys in place of their objects."""
    report = store.json("diff", before, after, status=1)
    return {
        "added": report["added"],
        "removed": report["removed"],
        "renamed": {rename["from"]: rename["to"] for rename in report["renamed"]},
        "changed": [change["key"] for change in report["changed"]],
    }


def only(**lists):
    return {"added": [], "removed": [], "renamed": {}, "changed": []} | lists


def assert_partly_read(store, path, words, kind="unsupported"):
    """doctor names the cause, and no command takes the part that was read for the whole."""
    (finding,) = [f for f in store.json("doctor", path, status=1) if f["kind"] == kind]
    assert words in finding["message"]
    out = path.parent / "never.safetensors"
    for command in (("diff", path, path), ("export", path, out), ("edit", path, "--into", "copy")):
        assert words in store.ckpt(*command, status=2).stderr
    assert not out.exists()
