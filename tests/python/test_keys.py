"""One table of patterns and one of renames, which the CLI, Python and Julia must read alike."""

import pickle
import re

import ckptd
import numpy as np
import pytest
from ckptd._tree.keys import Patterns, literal
from julia_source import run_julia

LAYERS = ["layers.0.w", "layers.1.w", "layers.10.w"]
OPTIMIZER = ["optimizer.lr", "optimizer.state.m", "optimizer2"]

# The keys of a state, a pattern, and the keys that it selects or the words of its refusal.
PATTERNS = [
    (OPTIMIZER, "optimizer", OPTIMIZER[:2]),
    (OPTIMIZER, "optimizer.", OPTIMIZER[:2]),
    (OPTIMIZER, "optimizer.*", OPTIMIZER[:2]),
    (OPTIMIZER, "opt*.state.", ["optimizer.state.m"]),
    (OPTIMIZER, "*.m", ["optimizer.state.m"]),
    (OPTIMIZER, "optim", []),
    (OPTIMIZER, "state", []),
    (LAYERS, "layers.[^0]", ["layers.1.w"]),
    (LAYERS, "layers.[!0]", ["layers.1.w"]),
    (LAYERS, "layers.[0-1].w", LAYERS[:2]),
    (LAYERS, "layers.??", ["layers.10.w"]),
    (LAYERS, "layers.[[:digit:]]", LAYERS[:2]),
    (["w[0]", "w[1]"], "w[0]", ["w[0]"]),
    (["w[0].a", "w[1].a"], "w[0]", ["w[0].a"]),
    (["w0", "w1"], "w[0]", ["w0"]),
    (["w[0]", "w0"], "w[[]0]", ["w[0]"]),
    (["w[0]", "w0"], r"w\[0]", ["w[0]"]),
    (["a*", "ab"], r"a\*", ["a*"]),
    (["é", "ab"], "?", ["é"]),
    (["w[0]", "w0"], "w[0]", "is ambiguous"),
    (LAYERS, "layers.[0-3", "never closed"),
    (LAYERS, "layers.[]", "never closed"),
    (LAYERS, "layers\\", "ends in a backslash"),
]

# The keys of a state, rules, and the keys that result or the words of the refusal.
RENAMES = [
    (["module.a", "submodule.a"], {"module": ""}, ["a", "submodule.a"]),
    (["module.a.module.b"], {"module.": ""}, ["a.b"]),
    (["m.a", "x.m.b"], {"^m": "n"}, ["n.a", "x.m.b"]),
    (["m.m.a"], {"^m": ""}, ["m.a"]),
    (["m.a.w", "x.m.a.w"], {"^m.a": "b"}, ["b.w", "x.m.a.w"]),
    (["m.a", "b"], {"^": "m"}, ["m.m.a", "m.b"]),
    (["a.x"], {"a": "a.b"}, ["a.b.x"]),
    (["a.x"], {"a": "b", "b": "c"}, ["c.x"]),
    (["m.head.w", "m.v"], {"m": "n", "n.head": "top"}, ["top.w", "n.v"]),
    (["a.x", "b.x"], {"a": "tmp", "b": "a", "tmp": "b"}, ["b.x", "a.x"]),
    (["a." + "k" * 2000], {"a": "b"}, ["b." + "k" * 2000]),
    (["a.x", "b.x"], {"a": "b", "b": "a"}, "collide|in order"),
    (["m.head.w"], {"m": "n", "m.head": "top"}, "no key|in order"),
    (["a.x"], {".": "b"}, "OLD is empty"),
    (["a.x"], {"^": ""}, "OLD is empty"),
    (["a.x"], {"^a": "^b"}, "only in front of OLD"),
]


def flat(keys):
    """A state_dict, in which each array holds the index of its key."""
    return {key: np.array([index]) for index, key in enumerate(keys)}


def nested(keys):
    root = {}
    for key, value in flat(keys).items():
        *levels, name = key.split(".")
        node = root
        for level in levels:
            node = node.setdefault(level, {})
        node[name] = value
    return root


def keys_of(tree):
    """The dotted keys of the arrays, in the order that `flat` numbered them."""

    def leaves(node, path):
        if not isinstance(node, dict):
            return [(node[0], ".".join(path))]
        return [leaf for name, child in node.items() for leaf in leaves(child, [*path, name])]

    return [key for _, key in sorted(leaves(tree, []))]


def save(name, state, **options):
    with ckptd.Run(name) as run:
        run.save(0, state, **options)
    return ckptd.Run(name)


def left_out(keys, name):
    kept = keys_of(ckptd.Run(name).load())
    return [key for key in keys if key not in kept]


def edit(store, source, expected, *options):
    """Stores SOURCE-edited, or checks the refusal that the table expects and gives False."""
    status = 2 if isinstance(expected, str) else 0 if expected else 3
    status += str(expected).startswith("no key")
    done = store.ckpt("edit", source, f"--into={source}-edited", *options, status=status)
    assert not isinstance(expected, str) or re.search(expected, done.stderr)
    return status == 0


@pytest.mark.parametrize("shape", [flat, nested])
def test_patterns_in_the_cli(store, tmp_path, shape):
    for index, (keys, pattern, expected) in enumerate(PATTERNS):
        print(pattern)
        save(f"r{index}", shape(keys))
        export = "export", f"r{index}", tmp_path / f"{index}.safetensors", "--only", pattern
        if edit(store, f"r{index}", expected, "--drop", pattern):
            assert left_out(keys, f"r{index}-edited") == expected
            store.ckpt(*export)
            ckptd.Run(f"r{index}-exported").put(export[2], step=0)
            assert keys_of(ckptd.Run(f"r{index}-exported").load()) == expected
        else:
            refusal = store.ckpt(*export, status=2 if expected else 3).stderr
            assert (expected or "no key") in refusal and not export[2].exists()


@pytest.mark.parametrize("shape", [flat, nested])
def test_patterns_in_python(store, shape):
    for index, (keys, pattern, expected) in enumerate(PATTERNS):
        print(pattern)
        run = save(f"r{index}", shape(keys))
        if isinstance(expected, str):
            with pytest.raises(ckptd.Invalid, match=expected):
                save(f"skipped{index}", shape(keys), skip=pattern)
        else:
            save(f"skipped{index}", shape(keys), skip=pattern)
            assert left_out(keys, f"skipped{index}") == expected
        if expected and isinstance(expected, list):
            assert keys_of(run.load(only=pattern)) == expected
        else:
            kind = ckptd.Invalid if expected else ckptd.NotFound
            with pytest.raises(kind, match=expected or "matches no key"):
                run.load(only=pattern)


SKIP_IN_JULIA = """
for (index, (skip, state)) in enumerate(Ckptd.load(Ckptd.Run("cases")))
    try
        Ckptd.Run(run -> Ckptd.save(run, 0, state; skip), "r$(index - 1)")
        println("saved")
    catch refusal
        println((refusal::Ckptd.Invalid).message)
    end
end
"""


def test_patterns_in_julia(store):
    cases = [(shape, *case) for shape in (flat, nested) for case in PATTERNS]
    save("cases", [(pattern, shape(keys)) for shape, keys, pattern, _ in cases])
    outcomes = run_julia(SKIP_IN_JULIA).splitlines()
    for index, ((_, keys, pattern, expected), said) in enumerate(zip(cases, outcomes, strict=True)):
        if isinstance(expected, str):
            assert expected in said
        else:
            assert left_out(keys, f"r{index}") == expected, pattern


@pytest.mark.parametrize("shape", [flat, nested])
def test_renames_in_the_cli_and_python(store, shape):
    for index, (keys, rules, expected) in enumerate(RENAMES):
        print(rules)
        run = save(f"r{index}", shape(keys))
        if edit(store, f"r{index}", expected, *(f"--rename={o}={n}" for o, n in rules.items())):
            assert keys_of(ckptd.Run(f"r{index}-edited").load()) == expected
            assert keys_of(run.load(rename=rules)) == expected
        else:
            with pytest.raises((ckptd.Invalid, ckptd.Mismatch), match=expected):
                run.load(rename=rules)


def test_a_key_is_not_cut_at_nul(store):
    run = save("r", {"a\0b": 1, "a": 2, "c": 3}, skip="a")
    assert run.load(rename={"c": "d"}) == {"a\0b": 1, "d": 3}


@pytest.mark.parametrize("key", ["w[0]", "a*", "a\\", "a\\b", "a.", "["])
def test_the_pattern_that_a_message_offers_names_only_its_key(key):
    patterns = pickle.loads(pickle.dumps(Patterns(literal(key))))
    assert [each for each in (key, "w0", "a", "ab") if patterns.match([each])] == [key]


def test_a_malformed_pattern_cannot_enter_a_policy():
    with pytest.raises(ckptd.Invalid, match="never closed"):
        ckptd.Run("r", thin="optimizer.[0:2")


def test_an_ambiguous_thin_pattern_drops_nothing(store):
    with ckptd.Run("r") as run:
        for step in range(3):
            run.save(step, {"w[0]": step, "w0": step})
    done = store.ckpt("prune", "r", "--thin", "w[0]:1", status=None)
    assert "is ambiguous" in done.stdout + done.stderr
    assert ckptd.Run("r").load(0) == {"w[0]": 0, "w0": 0}
