"""Lightning's strategies, with the model of stack_deepspeed.py. See stacks.py."""

import functools

from stack_deepspeed import BUCKETS, make_layers, state_of
from stacks import Row


def fit(kind, job):
    import ckptd.lightning
    import lightning.pytorch as pl
    import torch
    from lightning_on_cpu import deepspeed_strategy, fsdp_strategy, fully_shard

    layers, batch = make_layers(job)
    writer = pl.plugins.AsyncCheckpointIO() if kind in ("auto", "ddp") and not job.run else None

    class Model(pl.LightningModule):
        def configure_model(self):
            self.layers = layers
            for layer in layers if kind == "fsdp2" else ():
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.layers(batch).float().square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_end(self, *_):
            state = state_of(self, trainer.optimizers[0])
            job.measure(save, settle, state, trainer.strategy.barrier)

    def save(step):
        progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.completed = step  # which is global_step
        keep._save_checkpoint(trainer, f"{keep.dirpath}/{step}.ckpt")

    def settle():
        if run:
            trainer._teardown.__self__._keeper.settle()
        elif writer:
            writer.teardown()

    strategy = {
        "fsdp": lambda: fsdp_strategy(
            auto_wrap_policy={torch.nn.Linear}, state_dict_type="sharded"
        ),
        "fsdp2": lambda: pl.strategies.ModelParallelStrategy(job.ranks, 1),
        "zero2": lambda: deepspeed_strategy(stage=2, **BUCKETS),
    }.get(kind, lambda: kind)()
    keep = pl.callbacks.ModelCheckpoint(job.folder, every_n_epochs=0)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy=strategy,
        callbacks=[keep],
        plugins=writer,
        max_steps=1,
        logger=False,
        enable_progress_bar=False,
    )
    run = job.run and ckptd.lightning.attach(trainer, job.run)
    trainer.fit(Model(), torch.utils.data.DataLoader(batch.repeat(job.ranks, 1)))


def row(kind, ranks, own):
    return Row(functools.partial(fit, kind), ranks, own)


ROWS = {
    "Lightning": row("auto", 1, "its AsyncCheckpointIO"),
    "Lightning, DDP": row("ddp", 2, "its AsyncCheckpointIO"),
    "Lightning, FSDP": row("fsdp", 2, "its sharded checkpoint"),
    "Lightning, ModelParallelStrategy": row("fsdp2", 2, "its distributed checkpoint"),
    "Lightning, ZeRO 2": row("zero2", 2, "DeepSpeed's default saver"),
}
