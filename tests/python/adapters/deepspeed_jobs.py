"""DeepSpeed programs for test_deepspeed.py. Each runs on every rank, and has many scenarios, since
importing DeepSpeed takes seconds."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import ckptd.deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed_on_cpu import deepspeed
from harness import wait_until
from jobs import ALL_STACKS, die, example, said, steps

WIDTH = 24
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}}
KINDS = {
    "zero0": (0, {}),
    "zero1": (1, BF16),
    "zero2": (2, FP16),
    "zero3": (3, BF16),
}
if ALL_STACKS:
    KINDS |= {"experts": (1, {}), "pipeline": (1, {})}


class Experts(torch.nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.first = torch.nn.Linear(WIDTH, WIDTH)
        expert = torch.nn.Linear(WIDTH, WIDTH)
        self.moe = MoE(WIDTH, expert, num_experts=2, ep_size=2, use_rts=False, min_capacity=4)

    def forward(self, batch):
        return self.moe(self.first(batch))[0]


def make_engine(kind, run=None, seed=0, **config):
    deepspeed.init_distributed("gloo")
    deepspeed.utils.groups.mpu = None  # which an earlier pipeline has left
    torch.manual_seed(seed)
    stage, precision = KINDS[kind]
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    if kind == "experts":
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        model = Experts()
        groups = {"params": list(model.parameters()), "name": "all"}
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    elif kind == "pipeline":
        model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss())
        groups = model.parameters()
    else:
        layers[2].weight = layers[0].weight
        layers[1].bias.requires_grad = stage < 2  # DeepSpeed saves frozen parameters apart
        model = torch.nn.Sequential(*layers)
        groups = [each for each in model.parameters() if each.requires_grad]
    buckets = {"reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
    partitioned = {"stage3_param_persistence_threshold": 100, "stage3_prefetch_bucket_size": 2000}
    config |= precision | {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage} | buckets | partitioned,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5, "warmup_max_lr": 0.01}},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    return engine, run and ckptd.deepspeed.attach(engine, run)


def train(engine, until):
    """Gives the loss of each step."""
    losses = []
    while engine.global_steps < until:
        generator = torch.Generator().manual_seed(10 * engine.global_steps + dist.get_rank())
        batch = torch.randn(4, WIDTH, generator=generator).to(next(engine.parameters()).dtype)
        if hasattr(engine, "train_batch"):
            loss = engine.train_batch(iter([(batch, batch)]))
        else:
            engine.backward(loss := (engine(batch) - batch).float().square().mean())
            engine.step()
        losses.append(loss.item())
    return losses


def on_own_node(name, stores, **options):
    return ckptd.Run(name, store=stores[dist.get_rank()], **options)


def until_killed(stores):
    """Gives nothing, so the losses that an unbroken run has after step 3 are left in files."""
    for kind in KINDS:
        engine, run = make_engine(kind, kind)
        assert engine.load_checkpoint("out") == (None, None)
        train(engine, 3)
        engine.save_checkpoint("out", client_state={"position": [3, dist.get_rank()]})
        type(engine).save_checkpoint(engine, f"own-{kind}")
        torch.save(train(engine, 7), f"{kind}-{dist.get_rank()}.losses")
    for kind, name, mirror in ("zero2", "nodes", None), ("zero3", "mirrored", "mirror"):
        engine, run = make_engine(kind, on_own_node(name, stores, mirror=mirror, keep_last=1))
        for step in 2, 3:
            train(engine, step)
            engine.save_checkpoint("out")
        if mirror:
            run.wait()
    assert not os.path.exists("out")
    dist.barrier()
    die()


def carries_on(engine, kind):
    return train(engine, 7) == torch.load(f"{kind}-{dist.get_rank()}.losses")


def on_first(*command):
    if dist.get_rank() == 0:
        subprocess.run(command, check=True)
    dist.barrier()


def assert_same(one, other, key=""):
    assert type(one) is type(other) or type(other) is torch.Size, key  # MoE files have lists
    if isinstance(one, torch.Tensor):
        assert one.dtype == other.dtype and torch.equal(one, other), key
    elif isinstance(one, dict):
        assert one.keys() == other.keys(), key
        for name in one:
            assert_same(one[name], other[name], f"{key}.{name}")
    elif isinstance(one, list | tuple):
        assert_same(dict(enumerate(one)), dict(enumerate(other)), key)
    elif "LossScaler" in type(one).__name__:
        assert vars(one) == vars(other), key
    else:
        assert one == other, key


def resuming(stores):
    for kind in KINDS:
        engine, _ = make_engine(kind, kind, seed=1)
        path, client_state = engine.load_checkpoint("elsewhere")
        saver = 0 if kind == "experts" else dist.get_rank()
        assert path.startswith(f"{kind}@id:") and client_state["position"] == [3, saver]
        assert carries_on(engine, kind), kind
    for kind, name, mirror in ("zero2", "nodes", None), ("zero3", "mirrored", "mirror"):
        engine, _ = make_engine(kind, on_own_node(name, stores, mirror=mirror), seed=1)
        engine.load_checkpoint("out")
        assert carries_on(engine, kind), name
    engine, _ = make_engine("zero2", "fork", seed=1)
    assert engine.load_checkpoint("out", "zero2@3")[0].startswith("zero2@id:")
    engine.save_checkpoint("out")
    assert engine.load_checkpoint("out", "zero2@3")[0] == "fork@id:1"
    assert carries_on(engine, "zero2")
    without_ckptd()
    folders_and_tags()
    overwriting(stores)
    refusals()
    for _ in range(2):
        example("deepspeed.md")
    assert steps("tiny") == [1, 2, 3, 4]


def without_ckptd():
    for kind in KINDS:
        on_first("ckpt", "get", kind, f"got-{kind}")
        engine, _ = make_engine(kind, seed=1)
        assert engine.load_checkpoint(f"got-{kind}")[1]["position"][0] == 3
        assert carries_on(engine, kind), kind
        own, got = Path(f"own-{kind}"), Path(f"got-{kind}")
        names = {path.relative_to(own) for path in own.rglob("*")}
        assert names == {path.relative_to(got) for path in got.rglob("*")}
        for name in (name for name in names if name.suffix == ".pt"):
            files = [torch.load(folder / name, weights_only=False) for folder in (own, got)]
            files[1].pop("position", None)
            assert_same(*files, f"{kind}/{name}")


def folders_and_tags():
    engine, run = make_engine("zero2", "moved", seed=1)
    with said() as lines:
        assert engine.load_checkpoint("own-zero2")[0].startswith("own-zero2")
    assert "from outside" in lines[0]
    for step, folder, tag in (4, "best", None), (5, "own-zero2", "mine"), (6, "own-zero2", None):
        train(engine, step)
        engine.save_checkpoint(folder, tag, metrics={"loss": step})
    train(engine, 7)
    engine.save_checkpoint("own-zero2", save_latest=False)

    def step_of(*arguments, **options):
        engine.load_checkpoint(*arguments, **options)
        return engine.global_steps

    assert step_of("own-zero2") == 6  # and not the files that the job began from
    assert [step_of("best"), step_of("x", "mine"), step_of("x", "global_step7")] == [4, 5, 7]
    assert [step_of("got-zero2"), step_of("own-zero2", "global_step3"), step_of("x", 5)] == [
        3,
        3,
        5,
    ]
    with pytest.raises(ckptd.NotFound, match="absent"):
        step_of("x", "absent")

    step_of("x", "global_step7")
    engine.optimizer.single_partition_of_fp32_groups[0].data.fill_(torch.nan)
    engine.global_steps = 8
    engine.save_checkpoint("own-zero2")
    run.wait()
    with pytest.raises(ckptd.Damaged, match='tag="healthy"'):
        step_of("own-zero2")
    assert step_of("own-zero2", "healthy") == 6
    run.close()

    engine, run = make_engine("zero2", "moved")
    engine.load_checkpoint("best", load_module_only=True)
    with pytest.raises(ckptd.Conflict):
        engine.save_checkpoint("best")
    run.close()
    engine, run = make_engine("zero2", ckptd.Run("moved", restart=True))
    assert engine.load_checkpoint("own-zero2") == (None, None)
    engine.save_checkpoint("own-zero2")


def overwriting(stores):
    engine, run = make_engine("zero2", on_own_node("overwritten", stores))
    for step, tag in enumerate(["best", "last", None, "last", "last", "other"], 1):
        engine.global_steps = step
        engine.save_checkpoint("out", tag)
        run.wait()
    wait_until(lambda: [each.step for each in run.checkpoints()] == [1, 3, 5, 6], "the removals")


def refusals():
    with pytest.raises(ckptd.Invalid, match="Linear"):
        ckptd.deepspeed.attach(torch.nn.Linear(1, 1), "run")
    engine, _ = make_engine("zero3")
    old = mock.patch.object(deepspeed, "__version__", "0.12.6")
    with old, pytest.raises(ckptd.Unsupported, match="0.12.6"):
        ckptd.deepspeed.attach(engine, "run")
    with mock.patch.dict(vars(engine)):
        del engine.save_zero_checkpoint
        with pytest.raises(ckptd.Unsupported, match=f"{deepspeed.__version__}.*save_zero"):
            ckptd.deepspeed.attach(engine, "run")
    ckptd.deepspeed.attach(engine, "zero2")
    with pytest.raises(ckptd.Invalid, match="already attached"):
        ckptd.deepspeed.attach(engine, "other")
    with pytest.raises(ckptd.Mismatch, match="ZeRO stage"):
        engine.load_checkpoint("out")
    with pytest.raises(ckptd.Invalid, match="outside"):
        engine.save_checkpoint("out", "../up")


def weights(engine):
    """As bytes, since the padding of a partition may hold NaN."""
    own = (getattr(each, "ds_tensor", each) for each in engine.parameters())
    return [each.detach().view(torch.uint8).clone() for each in own]


def on_three_ranks():
    for kind in "zero1", "zero2", "zero3":
        engine, _ = make_engine(kind, kind, seed=1)
        before = weights(engine)
        with pytest.raises(ckptd.Mismatch, match="world size of 2, and it is 3.*ds_to_universal"):
            engine.load_checkpoint("out")
        assert_same(weights(engine), before)
    for kind, options in ("zero0", {}), ("zero1", {"load_module_only": True}):
        engine, _ = make_engine(kind, kind, seed=1)
        assert engine.load_checkpoint("out", **options)[1]["position"] == [3, 0]
        own = torch.load(f"own-{kind}/global_step3/mp_rank_00_model_states.pt", weights_only=False)
        assert_same(dict(engine.module.state_dict()), dict(own["module"]))

    # The way that the refusal names. The configuration stays as it is when the job is requeued.
    if dist.get_rank() == 0:
        from deepspeed.checkpoint import ds_to_universal

        folders = ["--input_folder=got-zero1/global_step3", "--output_folder=got-zero1/universal"]
        workers = ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        with mock.patch("sys.argv", ["ds_to_universal", *folders, *workers]):
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()
    for first_step in 3, 4:
        engine, run = make_engine("zero1", "zero1", checkpoint={"load_universal": True})
        engine.load_checkpoint("got-zero1")
        assert engine.global_steps == first_step
        train(engine, first_step + 1)
        engine.save_checkpoint("got-zero1")
        run.close()
