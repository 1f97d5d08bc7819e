"""torch and NumPy arrays of every dtype and layout."""

import warnings

import ckptd
import ml_dtypes
import numpy as np
import pytest
import torch
from ckptd._arrays.torch_digest import device_digests
from comparing import assert_same
from harness import folder_bytes
from processes import fresh, python


def every_bit_pattern():
    data = bytearray(np.arange(2**16, dtype=np.uint16).tobytes())
    torch_types = {
        dtype
        for name, dtype in vars(torch).items()
        if isinstance(dtype, torch.dtype) and not name.startswith(("qint", "quint", "bool"))
    }
    tree = {str(dtype): torch.frombuffer(data, dtype=dtype) for dtype in torch_types}
    extra = [getattr(ml_dtypes, name) for name in ml_dtypes.__all__ if name[-1] != "o"]
    for dtype in [*"bhiqBHIQefdgFDG", *(each for each in extra if isinstance(each, type))]:
        tree[f"numpy.{np.dtype(dtype)}"] = np.frombuffer(data, dtype)
    return dict(sorted(tree.items()))


def check_every_bit_pattern():
    tree, expected = ckptd.Run("r").load(), every_bit_pattern()
    assert list(tree) == list(expected)
    for name, array in tree.items():
        assert (type(array), array.dtype) == (type(expected[name]), expected[name].dtype)
        as_bytes = array.view(torch.uint8).numpy() if name.startswith("torch") else array
        assert as_bytes.tobytes() == np.arange(2**16, dtype=np.uint16).tobytes(), name


def test_every_bit_pattern_and_dtype_survives(store):
    ckptd.Run("r").save(0, every_bit_pattern())
    fresh(check_every_bit_pattern)


def layouts(scale=1):
    grid = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * scale
    tensor = torch.tensor(grid)
    waves = torch.complex(tensor, tensor + scale)
    record = np.dtype([("id", ">u2"), ("at", "M8[s]"), ("xy", ml_dtypes.bfloat16, 2)], align=True)
    records = np.zeros(3, record)
    records["id"] = np.arange(3) * scale
    return {
        "fortran": np.asfortranarray(grid),
        "transposed": grid.copy().transpose(2, 0, 1),
        "reversed": grid.copy()[::-1, :, ::-2],
        "broadcast": np.broadcast_to(grid[0, 1].copy(), (5, 4)),
        "big_endian": grid.astype(">f8").T,
        "unaligned": np.frombuffer(bytearray(b"\0" + grid.tobytes()), np.float32, offset=1),
        "empty": np.empty((0, 3)),
        "dates": (np.arange(3) + scale).astype("M8[ns]"),
        "spans": np.arange(3).astype(">m8[D]") * scale,
        "texts": np.array([f"é{scale}", ""]),
        "records": records,
        "objects": np.array([[None, scale], ["a", 2.5]], dtype=object),
        "long_texts": np.array([str(scale)], dtype="T" if np.__version__ >= "2" else object),
        "t_transposed": tensor.clone().permute(2, 0, 1),
        "t_sliced": tensor.clone()[:, 1:, ::2],
        "t_expanded": tensor[0, 1].clone().expand(5, 4),
        "t_channels_last": tensor[None].clone(memory_format=torch.channels_last),
        "t_conjugate": waves.clone().conj(),
        "t_negative": waves.clone().conj().imag,
        "t_bool": tensor > 5,
        "t_scalar": torch.tensor(scale),
        "t_empty": torch.empty(0, 2),
        "t_needs_grad": tensor.clone().requires_grad_(),
        "t_parameter": torch.nn.Parameter(tensor.clone()),
        "t_frozen": torch.nn.Parameter(tensor.clone(), requires_grad=False),
    }


def check_layouts():
    run = ckptd.Run("r")
    assert_same(run.load(), layouts())
    assert_same(run.load(like=layouts(0)), layouts())
    state = layouts(0)
    before = dict(state)
    run.resume(state)
    assert_same(state, layouts())
    replaced = {key for key in state if state[key] is not before[key]}
    assert replaced == {"broadcast", "t_expanded", "objects", "long_texts", "empty", "t_empty"}


def test_every_element_matches_by_index_in_any_layout(store):
    ckptd.Run("r").save(0, layouts())
    fresh(check_layouts)


def packed(scale=1):
    dense = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 3]]) * scale
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            "coo": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "bsc": dense.to_sparse_bsc((2, 2)),
            "quantized": torch.quantize_per_tensor(dense, 0.5, 3, torch.qint8),
            "by_channel": torch.quantize_per_channel(
                dense, torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.quint8
            ),
        }


def test_sparse_quantized_and_masked_arrays_keep_their_form(store):
    run = ckptd.Run("r")
    run.save(0, packed())
    for tree in run.load(), run.load(like=packed(0)):
        assert_same(tree, packed())
        assert [each.layout for each in tree.values()] == [t.layout for t in packed().values()]
    with pytest.raises(ckptd.Mismatch, match=r"coo: sparse_coo float32\[2, 4\] in the checkpoint"):
        run.load(like=packed() | {"coo": torch.zeros(3).to_sparse()})
    run.save(1, np.ma.array([1, 2], mask=[False, True]))
    assert run.load().tolist() == [1, None]


def check_ties():
    tree = ckptd.Run("r").load()
    tree["embed"] += 1
    tree["a"] += 1
    assert tree["head"].tolist() == tree["parameter"].tolist() == [2, 2]
    assert tree["equal"].tolist() == [1, 1]
    assert tree["b"] is tree["a"] and tree["c"].tolist() == [1, 1]


def test_tied_tensors_return_tied_and_equal_ones_do_not(store):
    weight, array = torch.ones(2), np.ones(2)
    tensors = {"embed": weight, "head": weight.detach(), "equal": weight.clone()}
    arrays = {"a": array, "b": array, "c": array.copy()}
    ckptd.Run("r").save(0, {**tensors, "parameter": torch.nn.Parameter(weight), **arrays})
    fresh(check_ties)


def test_a_tie_in_the_state_cannot_take_two_values(store):
    run = ckptd.Run("r")
    run.save(0, {"a": torch.ones(2), "b": torch.ones(2)})
    run.save(1, {"a": torch.ones(2), "b": torch.full((2,), 2.0)})
    shared = torch.zeros(2)
    with pytest.raises(ckptd.Mismatch, match="b: tied to a here"):
        run.resume({"a": shared, "b": shared})
    assert shared.tolist() == [0, 0]
    run.resume({"a": shared, "b": shared}, 0)
    assert shared.tolist() == [1, 1]


def test_a_small_view_stores_only_itself(store):
    run = ckptd.Run("r")
    run.save(0, {}).wait()
    before = folder_bytes(store.path)
    parent = torch.rand(16 << 20)
    run.save(1, {"view": parent[5000:6024]}).wait()
    assert run.checkpoints()[-1].logical_bytes == 4096
    assert folder_bytes(store.path) - before < 256 << 10
    assert_same(run.load()["view"], parent[5000:6024])


def test_a_template_chooses_the_kind_of_array(store):
    class Marked(torch.Tensor):
        pass

    run = ckptd.Run("r")
    run.save(0, {"a": torch.ones(2, dtype=torch.bfloat16).as_subclass(Marked), "b": np.ones(2)})
    assert type(run.load()["a"]) is torch.Tensor
    tree = run.load(like={"a": np.zeros(2, ml_dtypes.bfloat16), "b": torch.zeros(2).double()})
    assert_same(tree, {"a": np.ones(2, ml_dtypes.bfloat16), "b": torch.ones(2).double()})
    marked = torch.zeros(2, dtype=torch.bfloat16).as_subclass(Marked)
    tree = run.load(like={"a": marked, "b": torch.empty(2, device="meta").double()})
    assert type(tree["a"]) is Marked and tree["b"].tolist() == [1, 1]


def test_torch_tensors_load_without_torch(store):
    ckptd.Run("r").save(0, {"w": torch.ones(2, dtype=torch.bfloat16)})
    _, err = python(
        """
        sys.modules["torch"] = None
        run = ckptd.Run("r")
        assert run.load(arrays="numpy")["w"].tolist() == [1, 1]
        run.load()
        """,
        status=1,
    )
    assert 'cannot restore "w": it needs torch' in err and 'arrays="numpy"' in err


def test_the_digest_for_devices_sees_every_bit_and_no_layout(seed):
    values = torch.randn(1001, generator=torch.Generator().manual_seed(seed)).half()
    signs, last = values.clone(), values.clone()
    signs[[3, 7]] *= -1
    last.view(torch.int16)[-1] ^= 1
    unaligned = torch.cat([values[:1], values])[1:]
    digests = device_digests([[each] for each in (values, unaligned, signs, last)])
    assert digests[0] == digests[1] and len(set(digests)) == 3
