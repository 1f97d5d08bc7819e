"""Jobs that train the model in the folder `base`, and one that checks what was exported of them."""

import subprocess
from pathlib import Path

import ckptd
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from jobs import exported
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

TOKENS = torch.arange(12).view(2, 6)


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def make_base():
    config = transformers.GPT2Config(vocab_size=17, n_positions=8, n_embd=6, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")


def fsdp2():
    """Saves to the run "fsdp2" and the DCP folder "dcp", and the gathered weights to fsdp2.pt."""
    dist.init_process_group("gloo")
    model = load("base")
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = TOKENS + dist.get_rank()
    with ckptd.Run("fsdp2", group=dist.group.WORLD) as run:
        for step in 1, 2:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.save(step, {"model": model, "optimizer": optimizer, "rng": ckptd.RNG()})
        run.wait()
    with ckptd.Run("apart", group=dist.group.WORLD) as run:
        own = torch.full((2,), 1.0 + dist.get_rank())
        run.save(1, {"model": {"norm.weight": torch.ones(2), "norm.running_mean": own}})
        run.save(2, {"model": {"norm.weight": own}})
        run.save(3, {"model": {"norm.weight": torch.ones(2), "experts.down_proj": own.diag()}})
        run.wait()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id="dcp")
    whole, _ = get_state_dict(model, [], options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        torch.save(whole, "fsdp2.pt")
    dist.barrier()


def zero3():
    """Saves to the folder "zero" and the run "zero3", and DeepSpeed's conversion to zero3.pt."""
    import ckptd.deepspeed
    from deepspeed_on_cpu import deepspeed

    model = load("base")
    sizes = {"reduce_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3, **sizes}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    tokens = TOKENS + dist.get_rank()
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint("zero")
    run = ckptd.deepspeed.attach(engine, "zero3")
    engine.save_checkpoint("unused")
    run.wait()
    if dist.get_rank() == 0:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        torch.save(get_fp32_state_dict_from_zero_checkpoint("zero"), "zero3.pt")
    dist.barrier()


def train():
    fsdp2()
    zero3()


def check_export(source, weights, *options, dtype=torch.float32):
    """One command gives a folder with the logits of a model that has those weights."""
    command = ["ckpt", "export", source, "model/", "--with", "base", "--force", *options]
    subprocess.run(command, check=True)
    expected = load("base").to(dtype)
    untrained = expected(TOKENS).logits
    expected.load_state_dict(weights)
    exported = load("model")
    assert torch.equal(exported(TOKENS).logits, expected(TOKENS).logits)
    assert not torch.equal(exported(TOKENS).logits, untrained)
    assert exported.lm_head.weight is exported.transformer.wte.weight

    written = {}
    for path in Path("model").glob("*.safetensors"):
        written |= load_file(path)
    assert all(torch.equal(written[key], weights[key].to(dtype)) for key in written)
    return weights.keys() - written.keys()


def check(shard_size):
    fsdp2, zero3 = torch.load("fsdp2.pt"), torch.load("zero3.pt")
    for source, weights in ("fsdp2", fsdp2), ("zero", zero3), ("zero3", zero3):
        assert check_export(source, weights) == {"lm_head.weight"}
    options = "--dtype=bfloat16", f"--max-shard-size={shard_size}"
    assert not check_export("dcp", fsdp2, *options, dtype=torch.bfloat16)  # DCP records no ties
    assert Path("model/model.safetensors.index.json").exists()

    subprocess.run(["ckpt", "average", "fsdp2", "zero3", "--into", "mean"], check=True)
    mean = {key: ((fsdp2[key].double() + zero3[key].double()) / 2).float() for key in fsdp2}
    check_export("mean", mean)
    assert exported("apart@1")[0]["norm.running_mean"] == torch.ones(2).numpy().tobytes()
    for source, key in ("apart@2", b"norm.weight"), ("apart@3", b"experts.down_proj"):
        refused = subprocess.run(["ckpt", "export", source, "apart/"], capture_output=True)
        assert b'"model.%s" differs between the ranks' % key in refused.stderr
    assert torch.equal(ckptd.open("zero3")["lm_head.weight"], zero3["lm_head.weight"])
