"""Lightning's FSDP and DeepSpeed strategies insist on a GPU, though torch and DeepSpeed can do
without. These subclasses only pass over that check, and name the CPU as the device."""

import contextlib
import types
from unittest import mock

import lightning.pytorch as pl
import torch
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.fsdp._flat_param import FlatParamHandle

__all__ = ["deepspeed_strategy", "fsdp_strategy", "fully_shard"]

# For Lightning's own loader. This moves weights to the CPU, and frees them if they were there.
FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()


class CpuFsdp(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        device = types.SimpleNamespace(index=torch.device("cpu"))  # FSDP gets it as device_id
        with mock.patch.object(CpuFsdp, "root_device", device):
            return super()._setup_model(model)


class CpuDeepSpeed(pl.strategies.DeepSpeedStrategy):
    def setup_environment(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    @property
    def root_device(self):
        return torch.device("cpu", 0)  # DeepSpeed wants an index


def fsdp_strategy(**options):
    return CpuFsdp(**options)


def deepspeed_strategy(**options):
    import deepspeed_on_cpu  # noqa: F401

    buckets = {"allgather_bucket_size": 2000, "reduce_bucket_size": 2000}
    return CpuDeepSpeed(**buckets | options, logging_batch_size_per_gpu=3)
