"""Imports DeepSpeed for a machine with no GPU."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed  # noqa: E402

# DeepSpeed would compile this op at its first start. Without it, it uses gloo for everything.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# DeepSpeed wants a CPU with instructions for these types. torch only runs slower without them.
_accelerator = type(deepspeed.get_accelerator())
_accelerator.is_fp16_supported = _accelerator.is_bf16_supported = lambda self: True
