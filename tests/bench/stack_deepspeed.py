"""A DeepSpeed engine in bf16, with 75 million weights and AdamW. See stacks.py."""

import functools
import os
import sys
from pathlib import Path

from stacks import Row

sys.path.append(str(Path(__file__).parents[1] / "python" / "adapters"))

BUCKETS = {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}


def make_layers(job):
    """Gives the model and a batch."""
    import torch

    width = 16 if job.quick else 1250
    layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(48)))
    return layers, torch.ones(1, width)


def state_of(model, optimizer):
    """This rank's weights and optimizer state, with each block of memory counted once."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # within DeepSpeed's wrapper
    state = [*model.parameters()]
    state += optimizer.state.keys()  # DeepSpeed steps a copy of the weights, in fp32
    state += [value for each in optimizer.state.values() for value in each.values()]
    local = [each.to_local() if hasattr(each, "to_local") else each for each in state]
    return list({each.data_ptr(): each for each in local}.values())


def zero(stage, job, decoupled=False):
    import ckptd.deepspeed
    import torch
    from deepspeed_on_cpu import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": stage} | BUCKETS
    if decoupled := decoupled and not job.run:
        config["checkpoint"] = {"writer": {"type": "python", "decoupled": True}}
        os.environ.update(CROSS_SIZE="1", CROSS_RANK="0")  # as DeepSpeed's launcher sets them
    deepspeed.init_distributed("gloo")
    model, batch = make_layers(job)
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    run = job.run and ckptd.deepspeed.attach(engine, job.run)
    engine.backward(engine(batch.bfloat16()).float().square().mean())
    engine.step()

    def save(step):
        engine.global_steps = step
        engine.save_checkpoint(job.folder)

    def settle():
        if run:
            run.wait()
        elif decoupled:
            engine._commit_decoupled_checkpoint()  # as the next engine.step() would

    job.measure(save, settle, state_of(model, engine.optimizer), torch.distributed.barrier)
    engine.destroy()


ROWS = {
    f"DeepSpeed, ZeRO {stage}": Row(functools.partial(zero, stage), 2, "its default saver")
    for stage in (1, 2, 3)
}
# This writer makes no copy. It reads the live tensors, and the next optimizer step waits for it.
ROWS["DeepSpeed, ZeRO 3, decoupled"] = Row(
    functools.partial(zero, 3, decoupled=True), 2, "its decoupled writer, less the next step's wait"
)
