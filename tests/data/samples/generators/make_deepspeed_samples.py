"""Writes ../deepspeed: a checkpoint of three ranks for each stage of ZeRO, and beside each the
weights that DeepSpeed's zero_to_fp32 makes of it. Usage: make_deepspeed_samples.py FOLDER"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import save_file
from torch import nn

RANKS = 3
CONFIGS = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2": {
        "zero_optimization": {"stage": 2, "round_robin_gradients": True},
        "bf16": {"enabled": True},
    },
    "stage3": {"zero_optimization": {"stage": 3, "sub_group_size": 20}, "bf16": {"enabled": True}},
}


class Model(nn.Module):
    """Has tied, frozen and 0-d weights, a buffer, and sizes that three ranks do not divide."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.conv = nn.Conv1d(5, 5, 2)
        self.frozen = nn.Linear(5, 5, bias=False).requires_grad_(False)
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("positions", torch.arange(4))

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        return (self.head(self.frozen(hidden)) * self.scale).square().mean()


def train(rank, scratch):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    type(deepspeed.get_accelerator()).is_bf16_supported = lambda self: True
    torch.distributed.init_process_group(
        "gloo", f"file://{scratch}/group", rank=rank, world_size=RANKS
    )
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        model = Model()
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [{"params": [p for p in trained if (p.ndim > 1) == w]} for w in (True, False)]
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(groups, lr=0.01),
            config=config | {"train_micro_batch_size_per_gpu": 2},
        )
        for _ in range(2):
            engine.backward(engine(torch.randint(7, (2, 4))))
            engine.step()
        engine.save_checkpoint(f"{scratch}/{name}")


def main(out):
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (scratch,), nprocs=RANKS)
        for name in CONFIGS:
            shutil.copytree(f"{scratch}/{name}/global_step2", out / name)
            joined = get_fp32_state_dict_from_zero_checkpoint(f"{scratch}/{name}")
            save_file({k: v.clone() for k, v in joined.items()}, out / f"{name}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
