"""Lightning programs with sharded strategies, for test_lightning_sharded.py. Each runs on every
rank."""

import logging
import os
import subprocess
import warnings
from pathlib import Path

import ckptd.lightning
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from jobs import die, exported, on_mirror, said
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from lightning_on_cpu import deepspeed_strategy, fsdp_strategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

SCORES = [2.0, 1.0, 4.0, 3.0]  # by epoch

warnings.simplefilter("ignore")
for name in "lightning.pytorch", "lightning.fabric":
    logging.getLogger(name).setLevel(logging.ERROR)


class Model(pl.LightningModule):
    """The sizes are odd, so that FSDP1 cuts within the rows of tensors."""

    def __init__(self, seed=0, lr=0.05, width=7):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.conv = torch.nn.Conv1d(5, 5, 3)
        self.up, self.down = torch.nn.Linear(5, width), torch.nn.Linear(width, 5)
        self.register_buffer("seen", torch.zeros(()))  # which differs between ranks

    def forward(self, batch):
        return self.down(self.up(self.conv(batch).squeeze(2)).tanh())

    def training_step(self, batch):
        self.seen += batch.sum()
        loss = (self(batch) - batch[:, :, 0]).square().mean()
        self.log("loss", loss)  # which differs too, and so do the checkpoints' names
        return loss

    def validation_step(self, batch):
        self.log("score", SCORES[self.current_epoch % len(SCORES)])
        self.log("output", self(batch).float().sum(), batch_size=1)

    def configure_optimizers(self):
        named = sorted(self.trainer.model.named_parameters(), key=lambda each: each[0])
        named = [(name, each) for name, each in named if each.requires_grad]
        groups = [[p for name, p in named if name.endswith("bias") == bias] for bias in (0, 1)]
        optimizer = torch.optim.AdamW(
            [{"params": each} for each in groups if each], self.hparams.lr
        )
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class TiedAndFrozen(Model):
    def __init__(self, seed=0, lr=0.05, width=5):
        super().__init__(seed, lr, width)
        self.down.weight = self.up.weight
        self.conv.bias.requires_grad = False


class Fsdp2(Model):
    def configure_model(self):
        if type(self.conv) is torch.nn.Conv1d:
            for module in self.conv, self.up, self.down:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


class TensorParallel(Model):
    def __init__(self, seed=0, lr=0.05, width=6):
        super().__init__(seed, lr, width)

    def configure_model(self):
        if type(self.up.weight) is torch.nn.Parameter:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


class WithHook(Model):
    def on_save_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            assert checkpoint["state_dict"]["up.weight"].norm().item() > 0


def parallel(tensor, **options):
    size = int(os.environ["WORLD_SIZE"])
    return pl.strategies.ModelParallelStrategy(*((1, size) if tensor else (size, 1)), **options)


LINEAR = {"auto_wrap_policy": {torch.nn.Linear}}
KINDS = {
    "fsdp": (
        Model,
        lambda: fsdp_strategy(**LINEAR, activation_checkpointing_policy={torch.nn.Linear}),
    ),
    "fsdp-grad_op": (Model, lambda: fsdp_strategy(sharding_strategy="SHARD_GRAD_OP")),
    "fsdp-no_shard": (Model, lambda: fsdp_strategy(sharding_strategy="NO_SHARD")),
    "fsdp-flat": (Model, lambda: fsdp_strategy(use_orig_params=False, state_dict_type="sharded")),
    "fsdp-tied-bf16": (TiedAndFrozen, fsdp_strategy),
    "fsdp-hook": (WithHook, fsdp_strategy),
    "fsdp2": (Fsdp2, lambda: parallel(tensor=False)),
    "fsdp2-hook": (
        type("Fsdp2WithHook", (WithHook, Fsdp2), {}),
        lambda: parallel(tensor=False, save_distributed_checkpoint=False),
    ),
    "tensor": (TensorParallel, lambda: parallel(tensor=True)),
    "zero1": (Model, lambda: deepspeed_strategy(stage=1)),
    "zero2-bf16": (Model, lambda: deepspeed_strategy(stage=2)),
    "zero3": (Model, lambda: deepspeed_strategy(stage=3)),
}


class Record(pl.Callback):
    def __init__(self, kill_at):
        self.kill_at, self.losses, self.seen = kill_at, {}, None

    def on_train_batch_end(self, trainer, model, outputs, *_):
        self.losses[trainer.global_step], self.seen = outputs["loss"].item(), model.seen.item()
        if trainer.global_step == self.kill_at:
            die()


def data(kind=None):
    """Each epoch has 2 steps on 2 ranks, in another order. Under tensor parallelism, both ranks get
    every sample."""
    samples = torch.randn(12, 5, 3, generator=torch.Generator().manual_seed(1))
    return DataLoader(samples, 6 if kind == "tensor" else 3, shuffle=True)


def make_trainer(kind, run, *callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=KINDS[kind][1]() if kind else "ddp",
        precision="bf16-mixed" if "bf16" in str(kind) else None,
        callbacks=list(callbacks),
        num_sanity_val_steps=0,
        **quiet | options,
    )
    if run:
        ckptd.lightning.attach(trainer, run)
    return trainer


def fit(kind, run, epochs, ckpt_path=None, kill_at=None, model=None):
    """Gives a Record, with the ModelCheckpoint as `keep`."""
    record = Record(kill_at)
    record.keep = pl.callbacks.ModelCheckpoint(
        f"files-{kind}", "{step}-{loss:.3f}", monitor="score", save_last=True
    )
    trainer = make_trainer(kind, run, record, record.keep, max_epochs=epochs)
    trainer.fit(model or KINDS[kind][0](seed=1), data(kind), data(), ckpt_path=ckpt_path)
    return record


def on_own_node(stores, **options):
    return ckptd.Run("run", store=stores[int(os.environ["RANK"])], **options)


def until_killed(kind, stores):
    """Leaves in a file the losses of a run that is never broken, and uses no checkpoint."""
    record = Record(None)
    trainer = make_trainer(kind, None, record, max_epochs=4, enable_checkpointing=False)
    trainer.fit(KINDS[kind][0](), data(kind), data())
    torch.save((record.losses, record.seen), f"unbroken-{dist.get_rank()}")
    fit(kind, on_own_node(stores), 4, kill_at=5, model=KINDS[kind][0]())


def check_steps(record, first, last):
    losses, _ = torch.load(f"unbroken-{dist.get_rank()}")
    assert record.losses == {step: losses[step] for step in range(first, last + 1)}


def on_first(*command):
    if dist.get_rank() == 0:
        subprocess.run(command, check=True)
    dist.barrier()


def resuming(kind, stores):
    """From each node's own store, from the mirror on clean nodes, and without ckptd."""
    run = on_own_node(stores, mirror="mirror")
    with said() as lines:
        check_steps(fit(kind, run, 3, model=KINDS[kind][0](seed=1, lr=0.5)), 5, 6)
    assert sum("lr: 0.5 -> 0.05" in line for line in lines) == (dist.get_rank() == 0)
    assert [each.step for each in run.checkpoints()] == on_mirror(run) == [4, 6]
    run.close()
    for store in stores:
        on_first("ckpt", "rm", "--run", "run", "--force", "--store", store)

    record = fit(kind, on_own_node(stores, mirror="mirror"), 4)
    check_steps(record, 7, 8)
    assert on_mirror(run) == [4, 8] and "step=4" in record.keep.best_model_path
    # A strategy that gathers the weights for a hook has only rank 0's buffers.
    assert record.seen == torch.load(f"unbroken-{dist.get_rank()}")[1] or "hook" in kind

    on_first("ckpt", "get", "run@best", "got", "--remote", "mirror")
    path = "got" if "zero" in kind else next(Path("got").glob("step=4-loss=*.ckpt"))
    check_steps(fit(kind, None, 4, path), 5, 8)
    if dist.get_rank() == 0 and "bf16" not in kind:
        weights, _ = exported("run@best", "--remote", "mirror")
        assert weights.keys() == Model().state_dict().keys() and weights == exported(f"./{path}")[0]


def on_three_ranks(kind):
    """Saves at once what it has loaded, which must equal what two ranks saved."""
    run = ckptd.Run("run", mirror="mirror")
    if "zero" in kind:
        with pytest.raises(ckptd.Mismatch, match="world size of 2, and it is 3"):
            fit(kind, run, 5)
        return

    class SaveFirst(pl.Callback):
        def on_train_start(self, trainer, model):
            keep._save_checkpoint(trainer, "again.ckpt")

    keep = pl.callbacks.ModelCheckpoint(save_top_k=-1)
    make_trainer(kind, run, keep, SaveFirst(), max_epochs=5).fit(KINDS[kind][0](seed=1), data())
    saved = [each for each in run.checkpoints() if each.step == 8]
    assert [each.ranks for each in saved] == [2, 3]
    tensors = []
    for each in saved:
        on_first("ckpt", "get", f"run@id:{each.id}", f"of-{each.ranks}", "--remote", "mirror")
        state = torch.load(next(Path(f"of-{each.ranks}").iterdir()))
        tensors.append((state["state_dict"], state["optimizer_states"][0]["state"]))
    assert len(tensors[0][1]) == (4 if "tied" in kind else 6)
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def from_files_and_to_other_strategies():
    for kind in "fsdp-flat", "zero1":
        fit(kind, None, 2)
        assert min(fit(kind, kind, 3, "last").losses) == 5
    make_trainer("zero1", "zero1").validate(Model(), data(), "last", verbose=False)
    with pytest.raises(ckptd.Mismatch, match="DeepSpeedStrategy"):
        ckptd.lightning.load_from_checkpoint(Model, "zero1")
    if dist.get_rank() == 0:
        subprocess.run(["ckpt", "get", "zero1", "got"], check=True)
        convert_zero_checkpoint_to_fp32_state_dict("got", "joined.ckpt")
        Model().load_state_dict(torch.load("joined.ckpt", weights_only=False)["state_dict"])

    fit("fsdp", "fsdp", 3)
    best = ckptd.lightning.load_from_checkpoint(Model, "fsdp", "best")
    expected = make_trainer(None, None).validate(best, data(), verbose=False)[0]["output"]
    for kind in None, "fsdp", *(["fsdp2"] if torch.__version__ >= "2.6" else []):
        model = KINDS[kind or "fsdp"][0](seed=2)
        found = make_trainer(kind, "fsdp").validate(model, data(), "best", verbose=False)
        assert found[0]["output"] == pytest.approx(expected), kind
    with pytest.raises(ckptd.Mismatch, match=r"up.weight.* is \[7, 5\].*\[9, 5\] here"):
        fit("fsdp", "fsdp", 5, model=Model(width=9))
