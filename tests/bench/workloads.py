"""What the benchmarks save. A state is a flat dict of tensors. Series are made once and kept."""

import shutil

import make_series
import torch
from measure import check
from safetensors.torch import load_file, save_file


def choose_model_size(bench):
    if bench.quick:
        make_series.VOCAB, make_series.WIDTH, make_series.LAYERS = 512, 48, 2


def fine_tune_distilgpt2(folder, quick):
    """Saves the fp32 weights every 10 steps, as they learn the standard library's text."""
    import argparse
    import inspect

    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name).train()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer.encode(inspect.getsource(argparse), verbose=False))
    if quick:
        del model.transformer.h[1:]
        model.resize_token_embeddings(512)
        tokens %= 512
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for step in range(1, 21 if quick else 61):
        batch = tokens[torch.randint(len(tokens) - 64, (2, 1)) + torch.arange(64)]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        if step % 10 == 0:
            (folder / f"step-{step}").mkdir(parents=True)
            save_file(model.transformer.state_dict(), folder / f"step-{step}/model.safetensors")


def series(bench, name):
    """Gives the folders of a series by step, oldest first."""
    cache = bench.options.series / "quick" if bench.quick else bench.options.series
    if not (cache / name).exists():
        print(f"Training, to make the series in {cache}. This happens once.", flush=True)
        unfinished = cache / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        if name == "distilgpt2":
            fine_tune_distilgpt2(unfinished / name, bench.quick)
        else:
            choose_model_size(bench)
            make_series.main(unfinished)
        for made in unfinished.iterdir():
            shutil.rmtree(cache / made.name, ignore_errors=True)
            made.rename(cache / made.name)
        unfinished.rmdir()
    return dict(sorted((int(f.name.removeprefix("step-")), f) for f in (cache / name).iterdir()))


def flatten(tree, key=""):
    """The tensors of a tree, less scalars such as Adam's step count."""
    if isinstance(tree, dict):
        branches = (flatten(child, f"{key}.{name}".lstrip(".")) for name, child in tree.items())
        return {name: tensor for branch in branches for name, tensor in branch.items()}
    return {key: tree} if torch.is_tensor(tree) and tree.dim() else {}


def read_state(folder):
    files = sorted(folder.iterdir())
    return flatten({f.stem: torch.load(f) if f.suffix == ".pt" else load_file(f) for f in files})


def pretrain_state(bench, checkpoints=5):
    """Weights and Adam moments of the pretrain series. All five are 829 MB in 1,140 tensors."""
    folders = list(series(bench, "pretrain").values())[:checkpoints]
    state = flatten({folder.name: read_state(folder) for folder in folders})
    return {key: tensor.clone() for key, tensor in state.items()}


def tiny_state(count):
    return {f"table.{index}": torch.randn(16) for index in range(count)}


def state_bytes(state):
    return sum(tensor.nbytes for tensor in state.values())


def change(tensors):
    """Moves each element by about a hundredth, as some steps of training would."""
    for tensor in tensors:
        tensor.add_(tensor.roll(1), alpha=0.01)


def check_exact(loaded, state, who):
    check(loaded.keys() == state.keys(), f"{who} restored other keys")
    for key, tensor in state.items():
        got = loaded[key]
        same = got.dtype == tensor.dtype and got.view(torch.uint8).equal(tensor.view(torch.uint8))
        check(same, f"{who} restored other bits of {key}")
