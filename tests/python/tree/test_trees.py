"""Every kind of node comes back as it was, and what cannot is refused by its key."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import random
import sys
import threading
import types
from fractions import Fraction

import ckptd
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from comparing import assert_same, canonical
from processes import fresh, python

Moments = collections.namedtuple("Moments", "count mu")


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


@dataclasses.dataclass(frozen=True)
class Config:
    width: int
    phase: Phase
    scale: np.ndarray


def standard_tree():
    metadata = collections.OrderedDict(z=1, a=2)
    metadata._metadata = collections.OrderedDict([("", {"version": 2})])
    return {
        0: "the number",
        "0": "the text",
        "a.b": 1,
        "a": {"b": 2},
        (1, "x"): None,
        None: [],
        2.5: (),
        True: {},
        np.int16(7): b"\0\xff",
        "ints": [2**127, -(2**127), 2**63 - 1, -(2**63), 2**63, False],
        "floats": [-0.0, float("inf"), float("nan"), 1 - 2j],
        "texts": ["", "nul\0", "\udc80", "żółw 🐢", bytearray(b"ab")],
        "sets": [{1, "a", (2, 3)}, frozenset({4}), set()],
        "ordered": metadata,
        "collections": [
            collections.Counter({30: 1, 80: 2}),
            collections.defaultdict(list, a=[1]),
            collections.deque([1, 2], maxlen=5),
            range(1, 9, 2),
        ],
        "paths": [pathlib.Path("/data/x"), pathlib.PureWindowsPath("c:/x")],
        "args": argparse.Namespace(lr=0.1, layers=[1, 2]),
        "scalars": [np.float32(1.5), np.bool_(True), np.str_("s"), np.str_(""), np.array(3)],
        "names": [torch.bfloat16, torch.device("cuda:3"), torch.Size([2, 3]), np.dtype(">i2")],
    }


def check_standard_tree():
    tree = ckptd.Run("r").load()
    assert_same(tree, standard_tree())
    assert tree["ordered"]._metadata == {"": {"version": 2}}
    assert tree["collections"][1].default_factory is list
    assert tree["collections"][2].maxlen == 5
    assert_same(ckptd.Run("r").load(like=standard_tree()), standard_tree())


def test_node_kinds_order_and_key_types_come_back(store):
    ckptd.Run("r").save(0, standard_tree())
    fresh(check_standard_tree)


@pytest.mark.parametrize("root", [None, -(10**5000), [1], np.arange(3)], ids=type)
def test_any_value_can_be_the_root(store, root):
    run = ckptd.Run("r")
    run.save(0, root)
    assert canonical(run.load()) == canonical(root)


def own_classes(value):
    phase = Phase(value % 2 + 1)
    return {
        "moments": (Moments(value, {"w": np.full(2, value)}),),
        "config": Config(value, phase, np.full(1, value)),
        "by_phase": {Phase.DECAY: value},
        "history": [Moments(i, phase) for i in range(value)],
    }


def test_a_template_gives_the_callers_own_classes(store):
    run = ckptd.Run("r")
    run.save(0, own_classes(4))
    template = own_classes(1)
    assert_same(run.load(like=template), own_classes(4))
    assert_same(template, own_classes(1))


def test_without_a_template_classes_are_data_and_nothing_is_imported(store):
    trap = dataclasses.make_dataclass("Trap", ["field"])
    trap.__module__ = "this"
    ckptd.Run("r").save(0, {"trap": trap(1), **own_classes(4)}).wait()
    out, _ = python(
        """
        run = ckptd.Run("r")
        tree = run.load()
        moments = tree["moments"][0]
        assert moments.type_name.endswith(".Moments") and list(moments) == ["count", "mu"]
        assert moments.count == moments["count"] == moments[0] == 4
        assert tree["config"].phase.name == "WARMUP"
        assert tree["trap"].type_name == "this.Trap"
        assert not {"this", "torch", "jax"} & set(sys.modules)
        run.save(1, tree)
        """
    )
    assert out == ""
    again = ckptd.Run("r").load(1, like={"trap": trap(0), **own_classes(1)})
    assert_same(again, {"trap": trap(1), **own_classes(4)})


def test_no_framework_is_imported_until_its_objects_are_met(store):
    python(
        """
        run, state = ckptd.Run("r"), {"n": 1, "rng": ckptd.RNG()}
        run.save(0, state)
        assert run.resume(state) == 1
        assert not {"numpy", "torch", "jax"} & set(sys.modules)
        """
    )


@dataclasses.dataclass
class Doubled:
    array: np.ndarray


def registered_types_round_trip():
    ckptd.register(Fraction, lambda f: (f.numerator, f.denominator), lambda pair: Fraction(*pair))
    for cls in Moments, Phase, Config:
        ckptd.register(cls)
    ckptd.register(Doubled, lambda each: {"half": each.array / 2}, lambda s: Doubled(s["half"] * 2))
    tree = {"ratio": Fraction(2, 3), "copied": Doubled(np.ones(2)), **own_classes(4)}
    run = ckptd.Run("r")
    run.save(0, tree)
    assert_same(run.load(), tree)
    state = {"ratio": Fraction(0), "copied": Doubled(np.zeros(2)), **own_classes(1)}
    run.resume(state)
    assert_same(state, tree)


def test_registered_types_need_no_template(store):
    fresh(registered_types_round_trip)


def cyclic():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "ckptd.register"),
        (lambda: 0, "callable"),
        (threading.Lock(), "ckptd.register"),
        (torch.utils.data.DataLoader([1]), "state_dict"),
        (torch.ones(1).untyped_storage(), "only pickle"),
        (sys, "module"),
        (cyclic(), "contains itself"),
        (torch.empty(2, device="meta"), "meta device"),
        ({torch.ones(1): 1}, "cannot be a key"),
        (np.array([object()]), "builtins.object"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_saved_is_refused_by_its_key_and_can_be_skipped(store, value, words):
    run = ckptd.Run("r")
    state = {"outer": [1, {"bad": value, "good": 2}]}
    with pytest.raises(ckptd.Unsupported, match=rf'"outer\.1\.bad.*{words}.*skip='):
        run.save(0, state)
    assert run.checkpoints() == []
    run.save(0, state, skip="outer.1.bad")
    assert run.load() == {"outer": [1, {"good": 2}]}


def test_nesting_is_limited(store):
    def nested(depth):
        tree = np.ones(1)
        for _ in range(depth):
            tree = [tree]
        return tree

    run = ckptd.Run("r")
    run.save(0, nested(250))
    for tree in run.load(), run.load(like=nested(250)):
        for _ in range(250):
            (tree,) = tree
        assert tree.tolist() == [1]
    with pytest.raises(ckptd.Unsupported, match="more than 256 deep"):
        run.save(1, nested(5000))


def test_too_many_values_are_refused_without_visiting_them(store):
    shared = [0]
    for _ in range(40):
        shared = [shared, shared]
    run = ckptd.Run("r")
    for many in shared, [0] * (2**24 + 1):
        with pytest.raises(ckptd.Unsupported, match='"many".*16,777,216 values'):
            run.save(0, {"many": many})
    run.save(0, {"data": {"many": shared, "some": [[0] * 500] * 300}}, skip="data.many")


def random_array(rng):
    shape = [rng.randrange(5) for _ in range(rng.randrange(4))]
    name = rng.choice(["float32", "float16", "int8", "int32", "uint8", "complex64", "bfloat16"])
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    data = bytearray(rng.randbytes(int(np.prod(shape)) * dtype.itemsize))
    array = np.frombuffer(data, dtype).reshape(shape)
    order = rng.sample(range(len(shape)), len(shape))
    kind = rng.choice(["numpy", "torch", "jax"])
    if kind == "jax":
        return jnp.asarray(array)
    if kind == "torch" and array.size:
        return torch.frombuffer(data, dtype=getattr(torch, name)).reshape(shape).permute(order)
    steps = [slice(None, None, rng.choice([1, 2, -1])) for _ in shape]
    return array.transpose(order)[(*steps, ...)]


def random_scalar(rng):
    text = "".join(rng.choices("ab.0é\0*", k=rng.randrange(4)))
    number = rng.getrandbits(rng.randrange(1, 140)) * rng.choice([1, -1])
    return rng.choice([None, True, number, rng.random(), 1j * rng.random(), text, text.encode()])


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([random_array, random_scalar])(rng)
    children = [random_tree(rng, depth - 1) for _ in range(rng.randrange(5))]
    keys = [rng.choice([random_scalar(rng), (random_scalar(rng), 1)]) for _ in children]
    items = list(zip(keys, children, strict=True))
    namespace = argparse.Namespace(**{f"f{i}": child for i, child in enumerate(children)})
    return rng.choice(
        [children, tuple(children), dict(items), collections.OrderedDict(items), set(keys)]
        + [namespace]
    )


def random_trees(seed):
    rng = random.Random(seed)
    return [{"tree": random_tree(rng, 4)} for _ in range(40)]


def save_random_trees(seed):
    run = ckptd.Run("r")
    for step, tree in enumerate(random_trees(seed)):
        run.save(step, tree)


def check_random_trees(seed):
    run = ckptd.Run("r")
    for step, (tree, state) in enumerate(zip(random_trees(seed), random_trees(seed), strict=True)):
        assert_same(run.load(step), tree)
        assert_same(run.load(step, like=tree), tree)
        wipe(state)
        run.resume(state, step)
        assert_same(state, tree)


def wipe(value):
    if isinstance(value, np.ndarray | torch.Tensor):
        value[...] = 0
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        wipe(vars(value))
    elif isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            wipe(child)


def test_random_trees_round_trip(store, seed):
    fresh(save_random_trees, seed)
    fresh(check_random_trees, seed)
