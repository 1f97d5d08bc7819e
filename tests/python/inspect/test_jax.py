"""The inspecting commands on what the installed JAX, Flax and Orbax write today."""

import json
import pickle
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from inspection import assert_partly_read, findings, noise, raw, tensors
from orbax.checkpoint import msgpack_utils
from safetensors.numpy import load_file


def save_orbax(tree, path, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, tree)


WRITERS = {
    "pickle": lambda tree, path: path.write_bytes(pickle.dumps(tree)),
    "flax": lambda tree, path: path.write_bytes(serialization.to_bytes(tree)),
    "orbax": save_orbax,
    "orbax-zarr3": lambda tree, path: save_orbax(tree, path, use_zarr3=True),
    "orbax-folders": lambda tree, path: save_orbax(tree, path, use_ocdbt=False),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_fresh_file_matches(store, tmp_path, seed, writer):
    names = ["float32", "bfloat16", "float16", "int32", "uint8", "bool"]
    arrays = {name: jnp.asarray(abs(noise(seed, 7, 5)) * 9).astype(name) for name in names}
    arrays |= {"large": jnp.asarray(noise(seed, 700, 500)), "scalar": jnp.int32(3)}
    path = tmp_path / "saved"
    WRITERS[writer]({"params": arrays}, path)
    store.ckpt("put", "run", path)
    for src in (path, "run"):
        shown = tensors(store, src)
        for name, array in arrays.items():
            tensor = shown[f"params.{name}"]
            assert (tensor["dtype"], tensor["shape"]) == (array.dtype.name, list(array.shape))
            assert raw(store, src, f"params.{name}") == np.asarray(array).tobytes()
        assert findings(store, src) == []


def test_orbax_checkpoint_with_thousands_of_arrays(store, tmp_path, seed):
    tree = {
        f"layer_{i}": {"kernel": noise([seed, i], 20, 16), "bias": noise([seed, i], 16)}
        for i in range(1000)
    }
    flat = {f"{layer}.{name}": a for layer, arrays in tree.items() for name, a in arrays.items()}
    path, out = tmp_path / "saved", tmp_path / "out.safetensors"
    save_orbax(tree, path)
    store.ckpt("put", "run", path)
    for src in (path, "run"):
        assert tensors(store, src).keys() == flat.keys()
        assert "layer_{0..999} x1000" in store.ckpt("show", src).stdout
        assert raw(store, src, "layer_777.kernel") == flat["layer_777.kernel"].tobytes()
        store.ckpt("export", src, out, "--force")
        np.testing.assert_equal(load_file(out), flat)


def test_thousands_of_chunks_of_zeros_open(store, tmp_path):
    """They lie inside the index, which compresses to almost nothing."""
    tree = {"chunked": np.zeros((5000, 256), np.float32)}
    options = dict.fromkeys(tree, ocp.SaveArgs(chunk_byte_size=1024))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=True)) as checkpointer:
        checkpointer.save(tmp_path / "zeros", args=ocp.args.PyTreeSave(tree, save_args=options))
    assert raw(store, tmp_path / "zeros", "chunked") == tree["chunked"].tobytes()


@pytest.mark.parametrize("with_metadata", [True, False])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_aggregate_file_of_an_early_orbax_is_joined_with_its_arrays(
    store, tmp_path, with_metadata, ocdbt
):
    folder, big, small = tmp_path / "early", noise(0, 8, 2), noise(1, 3)
    save_orbax({"layer": {"big": big}}, folder, use_ocdbt=ocdbt)
    aggregate = {"layer": {"big": "PLACEHOLDER://layer.big"}, "small": (small,)}
    (folder / "checkpoint").write_bytes(msgpack_utils.msgpack_serialize(aggregate))
    metadata = json.loads((folder / "_METADATA").read_text())
    metadata["tree_metadata"]["('small', '0')"] = {
        "key_metadata": [{"key": "small", "key_type": 2}, {"key": "0", "key_type": 1}],
        "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": True},
    }
    (folder / "_METADATA").write_text(json.dumps(metadata))
    if not with_metadata:
        (folder / "_METADATA").unlink()

    assert findings(store, folder) == []
    store.ckpt("export", folder, tmp_path / "out.safetensors")
    exported = load_file(tmp_path / "out.safetensors")
    np.testing.assert_equal(exported, {"layer.big": big, "small.0": small})
    alone = shutil.copyfile(folder / "checkpoint", tmp_path / "checkpoint")
    assert_partly_read(store, alone, "layer.big", kind="missing-file")


def test_two_saves_of_one_tree_by_a_manager_do_not_differ(store, tmp_path):
    for name in "ab":
        with ocp.CheckpointManager(tmp_path / name) as manager:
            manager.save(1, args=ocp.args.StandardSave({"w": noise(0, 3)}))
    assert store.json("diff", tmp_path / "a", tmp_path / "b")["same"] == 1
