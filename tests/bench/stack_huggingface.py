"""The Trainer and Accelerate, with a GPT-2 of distilgpt2's size and AdamW. See stacks.py."""

import functools
import os
import sys
from pathlib import Path

from stacks import Row

sys.path.append(str(Path(__file__).parents[1] / "python" / "adapters"))


def make_model(job, kind):
    import transformers

    size = {"n_layer": 1, "n_embd": 24, "vocab_size": 100} if job.quick else {"n_layer": 6}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=64, **size))
    if kind == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, task_type="CAUSAL_LM"))
    return model


def make_tokenizer(job):
    import tokenizers
    import transformers

    words = {f"word{number}": number for number in range(100 if job.quick else 50_000)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "word0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="word0")


def measure(job, run, save, model, optimizer):
    import torch

    while hasattr(optimizer, "optimizer"):  # Accelerate's and DeepSpeed's wrappers
        optimizer = optimizer.optimizer
    state = [each for each in model.parameters() if each.requires_grad]
    trained = [each for group in optimizer.param_groups for each in group["params"]]
    state = list(dict.fromkeys(state + trained))  # DeepSpeed steps a copy of the weights
    state += [value for each in optimizer.state.values() for value in each.values()]
    arrays = [each.to_local() if hasattr(each, "to_local") else each for each in state]
    barrier = torch.distributed.barrier if job.ranks > 1 else lambda: None
    job.measure(save, run.wait if run else lambda: None, arrays, barrier)


def zero(kind):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    buckets = {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    return config | {"zero_optimization": {"stage": int(kind[4])} | buckets}


def trainer(kind, job):
    import ckptd.transformers
    import transformers
    from on_cpu import distributed_as

    class Measuring(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            def save(step):
                state.global_step = step
                trainer._save_checkpoint(trainer.model, None)

            measure(job, run, save, trainer.model, trainer.optimizer)
            sys.stdout.flush()
            os._exit(0)  # the end of training would write a folder, which is not measured

    with distributed_as(kind):
        options = {"max_steps": 1, "per_device_train_batch_size": 1, "report_to": []}
        options |= {"deepspeed": zero(kind)} if kind.startswith("zero") else {"use_cpu": True}
        trainer = transformers.Trainer(
            make_model(job, kind),
            transformers.TrainingArguments(job.folder, optim="adamw_torch", **options),
            train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4,
            processing_class=make_tokenizer(job),
            callbacks=[Measuring()],
        )
        run = job.run and ckptd.transformers.attach(trainer, job.run)
        trainer.train()


def accelerate(kind, job):
    import accelerate
    import ckptd.accelerate
    import torch
    from on_cpu import distributed_as

    with distributed_as(kind):
        plugin = accelerate.DeepSpeedPlugin(zero(kind)) if kind.startswith("zero") else None
        accelerator = accelerate.Accelerator(cpu=not plugin, deepspeed_plugin=plugin)
        run = job.run and ckptd.accelerate.attach(accelerator, job.run)
        model = make_model(job, kind)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        batch = torch.tensor([[1, 2, 3]])
        accelerator.backward(model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()

        def save(step):
            accelerator.save_state(f"{job.folder}/step_{step}")

        measure(job, run, save, model, optimizer)
        accelerator.end_training()


def row(function, kind, ranks, **options):
    own = "the Trainer's own saver" if function is trainer else "Accelerate's own save_state"
    return Row(functools.partial(function, kind), ranks, own, **options)


ROWS = {
    "Trainer": row(trainer, "single", 1, fraction_of_own=0.33),
    "Trainer, LoRA": row(trainer, "lora", 1),
    "Trainer, DDP": row(trainer, "ddp", 2, fraction_of_own=0.33),
    "Trainer, FSDP2, sharded state dict": row(trainer, "fsdp-sharded", 2, fraction_of_own=0.33),
    "Trainer, FSDP2, full state dict": row(trainer, "fsdp", 2, fraction_of_own=0.33),
    "Trainer, ZeRO 2": row(trainer, "zero2", 2, fraction_of_own=0.33),
    "Trainer, ZeRO 3": row(trainer, "zero3", 2, fraction_of_own=0.33),
    "Accelerate": row(accelerate, "single", 1),
    "Accelerate, FSDP2, sharded state dict": row(accelerate, "fsdp-sharded", 2),
}
