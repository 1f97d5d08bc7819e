"""Trainer and Accelerate programs on several ranks, for test_sharded.py. Each launch goes through
many kinds of job, since starting one takes seconds."""

import contextlib
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import accelerate
import ckptd.accelerate
import ckptd.transformers
import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor
import transformers
from jobs import die, exported
from on_cpu import distributed_as
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers_jobs import BEST, Adding, Script, make_trainer

RANK = int(os.environ.get("RANK", 0))


def zero(stage):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000}
        | {"allgather_bucket_size": 2000, "stage3_prefetch_bucket_size": 2000}
        | {"stage3_gather_16bit_weights_on_model_save": True},
    }


def whole(model):
    """The bits of a model's parameters, however they are sharded."""
    gathered = contextlib.nullcontext()
    if any(hasattr(each, "ds_id") for each in model.parameters()):
        gathered = sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters()))
    elif FSDP.fsdp_modules(model):
        gathered = FSDP.summon_full_params(model := FSDP.fsdp_modules(model)[0])
    with gathered:
        return {
            name.removeprefix("module."): (
                each.full_tensor() if hasattr(each, "placements") else each
            )
            .detach()
            .clone()
            .numpy()
            .tobytes()
            for name, each in model.named_parameters()
        }


def without_gathering():
    """Only a number, such as the gradients' norm, may be put together from its shards."""
    cls = torch.distributed.tensor.DTensor
    own = cls.redistribute

    def redistribute(self, *args, **kwargs):
        assert self.dim() == 0, "a save has gathered a tensor"
        return own(self, *args, **kwargs)

    return mock.patch.object(cls, "redistribute", redistribute)


class Stop(Exception):
    pass


def begin_step(step, model, stop_at, at_six):
    """The dict `at_six` gets the weights as they are after six steps."""
    if step == stop_at:
        raise Stop
    if step == 6 and at_six is not None:
        at_six.update(whole(model))


def trainer_job(
    kind, run=None, resume=None, stop_at=None, out="out", at_six=None, on_save=None, **options
):
    with distributed_as(kind):
        if kind.startswith("zero"):
            options |= {"deepspeed": zero(int(kind[4])), "use_cpu": False, "optim": "adamw_torch"}
        script = Script()
        script.on_step_begin = lambda args, state, *_, **__: begin_step(
            state.global_step, trainer.model, stop_at, at_six
        )
        if on_save:
            script.on_save = lambda args, state, *_, **__: on_save(args, state.global_step)
        trainer = make_trainer(script, kind.endswith("lora"), out, **BEST | options)
        if run:
            ckptd.transformers.attach(trainer, run)
        trainer.train(resume)
        return script.first_step, whole(trainer.model)


def accelerate_job(kind, run=None, resume=None, stop_at=None, out="out", at_six=None):
    with distributed_as(kind):
        plugin = accelerate.DeepSpeedPlugin(zero(int(kind[4]))) if kind.startswith("zero") else None
        accelerator = accelerate.Accelerator(cpu=not plugin, deepspeed_plugin=plugin)
        accelerate.utils.set_seed(0)
        config = transformers.GPT2Config(vocab_size=17, n_embd=8, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        accelerate.utils.set_seed(RANK)
        if run:
            ckptd.accelerate.attach(accelerator, run)
        if first := 0 if resume is None else 6:
            accelerator.load_state(resume or None)
        for step in range(first, 10):
            begin_step(step, model, stop_at, at_six)
            batch = torch.randint(17, (2, 6))
            accelerator.backward(model(batch, labels=batch).loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if run and step % 2:
                accelerator.save_state(f"{out}/step_{step + 1}")
        return first, whole(model)


JOBS = {"trainer": trainer_job, "accelerate": accelerate_job}


def on_own_node(stores, folder):
    """The ranks share neither a store nor a working folder."""
    os.environ["CKPT_STORE"] = str(stores[RANK % len(stores)])
    os.makedirs(f"{folder}{RANK}", exist_ok=True)
    os.chdir(f"{folder}{RANK}")


def run_of(name):
    return ckptd.Run(name, mirror=Path("../mirror").absolute() if "sharded" in name else "")


def until_killed(stores, kinds):
    on_own_node(stores, "first")
    runs = [run_of(f"{stack}-{kind}") for stack, kind in kinds]
    for (stack, kind), run in zip(kinds, runs, strict=True):
        with without_gathering(), pytest.raises(Stop):
            JOBS[stack](kind, run, stop_at=7, out=run.name)
        assert not list(Path(run.name).glob("*/*.safetensors"))
        if run.mirror:  # the test then takes the stores away
            run.wait()
    dist.barrier()
    die()


def resuming(stores, kinds):
    """Goes on from the run, and then without ckptd from the folder that it gives."""
    on_own_node(stores, "second")
    for stack, kind in kinds:
        job, run, shared = JOBS[stack], run_of(f"{stack}-{kind}"), f"../{stack}-{kind}"
        _, unbroken = job(kind, out=shared, at_six=(at_six := {}))
        Path(f"{shared}.weights").write_bytes(pickle.dumps(at_six))
        if run.mirror and RANK == 0 and "lora" not in kind:
            assert at_six.items() <= exported(f"{run.name}@6", "--remote", run.mirror)[0].items()
        assert job(kind, run, "" if stack == "accelerate" else None, out=run.name) == (6, unbroken)
        if run.mirror and stack == "accelerate" or kind == "zero2":
            fork = run_of(f"{run.name}-fork")
            first, weights = job(kind, fork, f"{run.name}@6", out=fork.name)
            assert first == 6 and (stack == "trainer" or weights == unbroken)  # it has its own best
        if stack == "trainer":
            folders = sorted(path.name for path in Path(run.name).iterdir())
            assert folders == (["checkpoint-10", "checkpoint-4"] if RANK == 0 else []), folders
            best = f"../second0/{run.name}/checkpoint-4"
            assert_same_weights(best, f"{shared}/checkpoint-4")
            assert job(kind, resume=best, out=f"{shared}-plain") == (4, unbroken)
        elif run.mirror or kind == "ddp":
            run.wait()
            dist.barrier()
            if RANK == 0:
                run.get(f"{shared}-got", 6)
            dist.barrier()
            assert job(kind, resume=f"{shared}-got") == (6, unbroken)
    dist.barrier()  # or a rank may leave while another still talks to it


def assert_same_weights(folder, own):
    from safetensors.torch import load_file

    for file in Path(own).glob("*.safetensors"):
        ours, theirs = load_file(Path(folder, file.name)), load_file(file)
        if "lm_head.weight" in theirs.keys() - ours.keys():  # gathering has cloned a tied weight
            assert theirs.pop("lm_head.weight").equal(ours["transformer.wte.weight"])
        assert ours.keys() == theirs.keys() and all(ours[k].equal(theirs[k]) for k in ours)
    names = [{str(p.relative_to(f)) for p in Path(f).rglob("*")} for f in (folder, own)]
    assert names[0] ^ names[1] <= {".ckptd-run"} | {n for n in names[1] if "__1_0" in n}, names


def callbacks_on_each_rank():
    """Each rank adds a file, and the first reads the weights."""

    def on_save(args, step):
        folder = Path(args.output_dir, f"checkpoint-{step}")
        (folder / f"rank{RANK}").write_text(str(step))
        assert RANK or (folder / "model.safetensors").stat().st_size

    for kind, out in ("ddp", "../shared"), ("fsdp", "apart"):
        trainer_job(kind, run := ckptd.Run(f"adding-{kind}"), on_save=on_save, out=out, max_steps=4)
        assert trainer_job(kind, run, out=out, max_steps=6)[0] == 4
        for step in (2, 4) if RANK == 0 else ():
            run.get(got := Path(f"got-{kind}-{step}"), step)
            assert [(got / f"rank{rank}").read_text() for rank in (0, 1)] == [str(step)] * 2


def callbacks_on_one_rank():
    """Only the second rank asks for saves, and only the first hears of them."""

    class Asking(transformers.TrainerCallback):
        def on_log(self, args, state, control, **_):
            control.should_save = state.global_step == 2

    def on_save(args, step):
        Path(args.output_dir, f"checkpoint-{step}", "heard").touch()

    with distributed_as("ddp"):
        trainer = make_trainer(script := Script(), out="one", max_steps=3, save_strategy="no")
        if RANK:
            trainer.add_callback(Asking())
        else:
            script.on_save = lambda args, state, *_, **__: on_save(args, state.global_step)
        run = ckptd.transformers.attach(trainer, "one")
        trainer.train()
    if RANK == 0:
        assert run.get("got-one").step == 2
        assert {"heard", "rng_state_0.pth", "rng_state_1.pth"} < set(os.listdir("got-one"))


def subclass_on_each_rank():
    options = {"cls": Adding, "out": "subclass", "load_best_model_at_end": False}
    trainer_job("fsdp-sharded", run := ckptd.Run("subclass"), max_steps=6, **options)
    assert not os.path.exists("subclass/checkpoint-2")
    assert trainer_job("fsdp-sharded", run, max_steps=8, **options)[0] == 6
    if RANK == 0:
        run.get("got-subclass", 2)
        assert {"added0", "added1"} < set(os.listdir("got-subclass"))


def users_code(stores):
    on_own_node(stores, "node")
    callbacks_on_each_rank()
    callbacks_on_one_rank()
    subclass_on_each_rank()
    dist.barrier()


def on_three_ranks(stores, kinds):
    """Three ranks load the weights that two saved, and train on."""
    on_own_node(stores, "third")
    for stack, kind in kinds:
        job, run = JOBS[stack], run_of(f"{stack}-{kind}")
        if kind.startswith("zero"):
            with pytest.raises(ckptd.Mismatch, match="world size of 2"):
                job(kind, run, f"{run.name}@6", out=run.name)
        elif run.mirror or kind == "ddp":
            saved = pickle.loads(Path(f"../{run.name}.weights").read_bytes())
            first, weights = job(kind, run, f"{run.name}@6", out=run.name, at_six=(loaded := {}))
            assert first == 6 and loaded == saved and weights != saved
            run.wait()
    dist.barrier()
