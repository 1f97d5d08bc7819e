"""ckpt export to a model folder. tests/python/adapters/test_export.py loads such folders."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from harness import SAMPLES
from inspection import TORCH, finite_values, noise, read_safetensors, rounded_once, write_pickle

W = noise(0, 2, 3)
ADAM = {"state": {0: {"exp_avg": W + 1}}, "param_groups": [{"lr": 0.1}]}
LIGHTNING = {"pytorch-lightning_version": "2.6.0", "optimizer_states": [ADAM]}
LLAMA = ["model.embed.weight", "lm_head.weight"]


def flat(*names):
    return {name: noise(len(name), 2, 3) for name in names}


def weights(folder):
    return read_safetensors(*folder.glob("*.safetensors"))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def bits(arrays):
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()}


@pytest.fixture
def export(store, tmp_path):
    """Exports a tree or a path to tmp_path/out, and gives the finished process."""

    def run(source, *options, status=0):
        if isinstance(source, dict):
            source = write_pickle(tmp_path / "state.pkl", source)
        return store.ckpt("export", source, f"{tmp_path}/out/", *options, status=status)

    return run


# fmt: off
NAMED = [
    (flat(*LLAMA), "", LLAMA),
    (flat("model.a.w", "model.b.w"), "", ["model.a.w", "model.b.w"]),
    ({"model": flat(*LLAMA), "optimizer": ADAM, "rng": W, "step": 3}, "", LLAMA),
    ({"gpt": flat(*LLAMA), "adam": ADAM, "losses": W[0]}, "", LLAMA),
    ({"app": {"model": flat(*LLAMA), "optim": ADAM}}, "", LLAMA),
    ({**flat(*LLAMA), "optimizer": ADAM, "train_state": {"step": 3}}, "", LLAMA),
    (flat("model.a.w", "optimizer.state.0.exp_avg", "rng.cpu"), "", ["a.w"]),
    (flat("a.w", "scheduler.betas", "opt_proj.w"), "", ["a.w", "scheduler.betas", "opt_proj.w"]),
    ({"ema": flat("e.w"), "model": flat("m.w"), "teacher": flat("t.w")}, "", ["m.w"]),
    ({"ema": flat("e.w"), "model": flat("m.w")}, "--only ema", ["e.w"]),
    ({"ema": flat("e.w"), "model": None, "optimizer": ADAM}, "", ["e.w"]),
    ({"enc": flat("a.w"), "dec": flat("a.w"), "opt": ADAM}, "", ["enc.a.w", "dec.a.w"]),
    ({"model": flat("a.w"), "fc": flat("w")}, "--only model --only fc", ["model.a.w", "fc.w"]),
    ({"model": flat("module._orig_mod.a._checkpoint_wrapped_module.module.w")}, "", ["a.module.w"]),
    (flat("module.a.w", "b.w"), "", ["module.a.w", "b.w"]),
    ({"params": {"rng_proj": flat("w"), "model": flat("w")}, "opt_state": [flat("mu")]}, "",
     ["rng_proj.w", "model.w"]),
    ({"params": {"a": flat("w")}, "batch_stats": {"a": flat("mean")}}, "",
     ["params.a.w", "batch_stats.a.mean"]),
    ({"state_dict": flat(*(f"model.{name}" for name in LLAMA)), **LIGHTNING}, "", LLAMA),
    ({"state_dict": flat("gpt._orig_mod.a.w", "criterion.weight"), **LIGHTNING}, "", ["a.w"]),
    ({"state_dict": flat("bert.w", "classifier.w"), **LIGHTNING}, "", ["bert.w", "classifier.w"]),
    ({"state_dict": flat("a.x.w", "b.y.w"), **LIGHTNING}, "--only state_dict.b", ["y.w"]),
    ({"state_dict": flat("model.a.w"), **LIGHTNING}, "--rename model=", ["a.w"]),
    ({"model": flat(*LLAMA)}, "--only model --rename ^model=", LLAMA),
    ({"model": flat("a.w", "b.w")}, "--rename ^a=c --rename model.b=d", ["c.w", "d.w"]),
    ({"model": flat("a.w")}, "--rename ^=model", ["model.a.w"]),
    ({"model": flat("a.w")}, "--rename model=net", ["net.a.w"]),
]
# fmt: on


@pytest.mark.parametrize(("state", "options", "expected"), NAMED)
def test_the_weights_get_the_bare_models_names(export, tmp_path, state, options, expected):
    export(state, *options.split())
    assert sorted(weights(tmp_path / "out")) == sorted(expected)


def test_it_says_what_it_took_what_it_left_and_what_is_lacking(export):
    done = export({"model": flat("a.w"), "ema": flat("a.w"), "head": flat("w"), "optimizer": ADAM})
    assert '1 tensor under "model"' in done.stdout
    assert "Left out: ema, optimizer, head." in done.stdout
    assert "no config.json" in done.stderr


def test_a_trainers_folder_gives_its_model_alone(store, export, tmp_path):
    source, out = TORCH / "checkpoint-4", tmp_path / "out"
    store.ckpt("put", "run", source)
    assert export("run").stderr == ""
    assert names(out) == ["config.json", "generation_config.json", "model.safetensors"]
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert bits(weights(out)) == bits(weights(source))

    store.ckpt("export", "run", tmp_path / "all.safetensors")
    assert "state.0.exp_avg" in read_safetensors(tmp_path / "all.safetensors")


@pytest.mark.parametrize("stage", ["stage2", "stage3"])
def test_a_zero_folder_gives_what_deepspeed_converts_it_to(export, tmp_path, stage):
    run = tmp_path / "run"
    shutil.copytree(SAMPLES / "deepspeed/stage1", run / "global_step1")
    shutil.copytree(SAMPLES / "deepspeed" / stage, run / "global_step2")
    assert "global_step1/fp32_weights, global_step2/" in export(run, status=2).stderr
    (run / "latest").write_text("global_step2\n")
    export(run)
    expected = read_safetensors(SAMPLES / f"deepspeed/{stage}.safetensors")
    assert bits(weights(tmp_path / "out")) == bits(expected)


def test_placeholders_and_an_optimizer_are_no_model(export, tmp_path):
    empty = np.zeros(0, np.float32)
    for state in {"module": {"a.w": empty, "b.w": empty, "b.mean": W}}, {"optimizer": ADAM}:
        assert "no weights" in export(state, status=3).stderr
    assert not (tmp_path / "out").exists()


def test_shards_keep_their_limit_and_replace_an_earlier_export(store, export, tmp_path):
    source, out = TORCH / "sharded_safetensors", tmp_path / "out"
    export(source)
    assert bits(weights(out)) == bits(weights(source))
    for path in out.glob("*.json"):
        path.unlink()
    assert "model.safetensors already" in export(source, "--max-shard-size=3kB", status=2).stderr

    export(source, "--max-shard-size=3kB", "--force")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = sorted(out.glob("*.safetensors"))
    assert len(shards) > 3 and all(path.stat().st_size <= 3000 for path in shards)
    assert shards[1].name == f"model-00002-of-{len(shards):05}.safetensors"
    assert index["weight_map"] == {k: path.name for path in shards for k in read_safetensors(path)}
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in weights(out).values())
    assert bits(weights(out)) == bits(weights(source))

    export(out, "--force")
    assert names(out) == ["config.json", "generation_config.json", "model.safetensors"]
    assert bits(weights(out)) == bits(weights(source))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_cast_rounds_once_at_every_boundary(export, tmp_path, dtype):
    exact = np.unique(finite_values(dtype).astype(np.float64))
    middles = (exact[1:] + exact[:-1]) / 2
    near = [np.nextafter(middles, way) for way in (-np.inf, np.inf)]
    doubles = np.concatenate([exact, middles, *near, [-0.0, 1e-300, 5e-324]])
    state = {
        "doubles": doubles,
        "singles": doubles.astype(np.float32),
        "special": np.array([np.inf, -np.inf, np.nan]),
        "large": np.array([-1e39]),
        "count": np.arange(3),
    }
    assert '"large" has values' in export(state, "--dtype", np.dtype(dtype).name).stderr
    got = weights(tmp_path / "out")
    for name in "doubles", "singles":
        assert got[name].tobytes() == rounded_once(state[name].astype(float), dtype).tobytes()
    np.testing.assert_equal(got["special"].astype(float), state["special"])
    assert got["large"].astype(float) == -np.inf
    assert got["count"].tobytes() == state["count"].tobytes()


def test_a_cast_of_more_than_one_batch_keeps_the_order(store, tmp_path):
    state = {"a": noise(1, 2100, 2100).T, "n": np.arange(9, dtype=np.int16), "b": noise(2, 5)}
    out = tmp_path / "half.safetensors"
    store.ckpt(
        "export", write_pickle(tmp_path / "a.pkl", state), out, "--dtype=fp16", "--rename=b=c"
    )
    expected = {"a": state["a"].astype("f2"), "n": state["n"], "c": state["b"].astype("f2")}
    assert bits(read_safetensors(out)) == bits(expected)


def test_with_adds_a_config_and_a_tokenizer_and_nothing_else(export, tmp_path):
    base, out = shutil.copytree(TORCH / "sharded_safetensors", tmp_path / "base"), tmp_path / "out"
    config = '\ufeff{"torch_dtype" : "float32", "limit": Infinity,\r\n"text": {"dtype":"float32"}}'
    (base / "config.json").write_bytes(config.encode())
    for name in "tokenizer.json", "merges.txt", "secrets.json", "adapter_config.json", "NOTES":
        (base / name).write_text("{}")
    export(flat("a.w"), "--with", base, "--with", base / "NOTES", "--dtype", "bf16")
    added = ["NOTES", "config.json", "generation_config.json", "merges.txt", "tokenizer.json"]
    assert names(out) == sorted([*added, "model.safetensors"])
    assert list(weights(out)) == ["a.w"]
    assert (out / "config.json").read_bytes() == config.replace("float32", "bfloat16").encode()


def test_an_adapter_keeps_the_names_that_peft_looks_for(export, tmp_path):
    source = shutil.copytree(TORCH / "checkpoint-4", tmp_path / "source")
    for name in "model.safetensors", "config.json":
        (source / name).rename(source / f"adapter_{name}")
    assert export(source, "--max-shard-size=1kB").stderr == ""
    expected = ["adapter_config.json", "adapter_model.safetensors", "generation_config.json"]
    assert names(tmp_path / "out") == expected


@pytest.mark.parametrize(
    ("config", "kept"),
    [(None, True), ("{}", False), ('{"tie_word_embeddings": false}', True)],
)
def test_a_tied_head_is_left_out_only_if_the_loader_ties_it(export, tmp_path, config, kept):
    (tmp_path / "config.json").write_text(config or "")
    options = ["--with", tmp_path / "config.json"] if config else []
    export(dict.fromkeys([*LLAMA, "model.decoder.weight"], W), *options)
    expected = {"model.embed.weight", "model.decoder.weight", *["lm_head.weight"] * kept}
    assert set(weights(tmp_path / "out")) == expected


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--dtype", "int8"], 2, "bfloat16"),
        (["--max-shard-size", "lots"], 2, "--max-shard-size"),
        (["--rename", "a"], 2, "OLD=NEW"),
        (["--rename", "c=d"], 3, "matches none"),
        (["--rename", "a=b"], 2, '"a.w" and "b.w" would both be named "b.w"'),
        (["--with", TORCH / "checkpoint-4/model.safetensors"], 2, "part of a checkpoint"),
        (["--with", TORCH / "dcp_2_ranks"], 2, "neither a config.json nor a tokenizer"),
        (["--with", TORCH / "absent"], 2, "absent"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(export, tmp_path, options, status, words):
    assert words in export(flat("a.w", "b.w"), *options, status=status).stderr
    assert not (tmp_path / "out").exists()
