"""torchao's tensor subclasses, alone and under FSDP2. Importing torchao takes seconds, so two ranks
run every scenario in one launch."""

import concurrent.futures

import ckptd
import pytest
import torch
import torch.distributed as dist
from comparing import assert_same
from processes import fresh
from torch import nn


def low_bit(name):
    try:
        import torchao.optim as optimizers
    except ImportError:  # where torchao had them before 0.10
        import torchao.prototype.low_bit_optim as optimizers
    return getattr(optimizers, name)


def job(seed, optimizer, prepare=lambda model: None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128, bias=False))
    prepare(model)
    return {"model": model, "optimizer": optimizer(model.parameters())}


def step(model, optimizer):
    """Gives this rank's part of the weight."""
    weight = model[0].weight
    weight.grad = weight.detach().sin()
    optimizer.step()
    weight = weight.detach() * 1
    return weight.to_local() if hasattr(weight, "to_local") else weight


def check_next_step(run, *arguments):
    saved, fresh_state, stepped = (job(seed, *arguments) for seed in range(3))
    step(**saved)
    step(**stepped)
    run.save(0, saved).wait()
    expected = step(**saved)
    for state in fresh_state, stepped:
        run.resume(state)
        assert_same(step(**state), expected)
    return saved


def alone():
    from torchao import quantization

    for name in "AdamW8bit", "AdamW4bit", "AdamWFp8":
        saved = check_next_step(run := ckptd.Run(name), low_bit(name))
        moment = run.load()["optimizer"]["state"][0]["exp_avg"]
        assert type(moment) is type(saved["optimizer"].state_dict()["state"][0]["exp_avg"])

    config = getattr(quantization, "Int8WeightOnlyConfig", None) or quantization.int8_weight_only
    saved, state, other = (nn.Sequential(nn.Linear(32, 32)) for _ in range(3))
    for model in saved, state, other:
        quantization.quantize_(model, config())
    run.save(1, saved)
    other.load_state_dict(run.load(), assign=True)
    # The weights of older releases have no copy_, so they load only by assignment.
    copies = hasattr(quantization, "Int8WeightOnlyConfig")
    if copies:
        run.resume(state)
    for model in (state, other) if copies else (other,):
        assert_same(model(torch.ones(32)), saved(torch.ones(32)))


def together():
    from torch.distributed._composable.fsdp import fully_shard
    from torchao import float8

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def shard(model):
        fully_shard(model, mesh=mesh)

    def to_float8(model):
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(model, config=config)

    run = ckptd.Run("float8", group=dist.group.WORLD)
    check_next_step(run, torch.optim.AdamW, lambda model: (to_float8(model), shard(model)))
    for prepare in to_float8, lambda model: None:  # the shards join, in a wrapper or without
        state = job(1, torch.optim.AdamW, prepare)
        ckptd.Run("float8").resume(state)
        assert_same(state["model"][0].weight.detach() * 1, run.load()["model"]["0.weight"])

    saved = check_next_step(ckptd.Run("8bit", group=dist.group.WORLD), low_bit("AdamW8bit"), shard)
    with pytest.raises(ckptd.Unsupported, match="only a shard"):
        ckptd.Run("lone").save(0, saved["optimizer"])
    with pytest.raises(ckptd.Mismatch, match="per-rank state saved with a world size of 2"):
        ckptd.Run("8bit").resume(job(0, low_bit("AdamW8bit")))


def rank_main(rank, meeting):
    torch.compile = lambda function, **_: function  # torchao compiles its optimizers' steps
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    together()
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        alone()


def test_torchao_resumes_exactly(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: fresh(rank_main, rank, tmp_path / "meeting"), range(2)))
