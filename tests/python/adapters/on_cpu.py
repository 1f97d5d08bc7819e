"""Has Accelerate use FSDP or DeepSpeed on a CPU. Both run there, but it offers them only for
accelerators. Nothing of how it prepares, saves or loads a model is changed."""

import contextlib
import os
from unittest import mock

import accelerate
import transformers.integrations.deepspeed
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp._flat_param import FlatParamHandle


@contextlib.contextmanager
def distributed_as(kind):
    """`kind` starts with "fsdp" or "zero"; any other is left as it is."""
    own_init = AcceleratorState.__init__

    def init(self, *args, **kwargs):
        own_init(self, *args, **kwargs)
        if self.distributed_type == "MULTI_CPU":
            self.distributed_type = accelerate.DistributedType.FSDP
            self.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                **({"use_orig_params": True} if kind.startswith("fsdp1") else {"fsdp_version": 2}),
                auto_wrap_policy="transformer_based_wrap",
                state_dict_type="SHARDED_STATE_DICT" if "sharded" in kind else "FULL_STATE_DICT",
                cpu_ram_efficient_loading=False,
            )

    AcceleratorState._reset_state(reset_partial_state=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        if kind.startswith(("ddp", "fsdp1")):  # FSDP1 and an old torch.load refuse "cpu:0"
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        if kind.startswith("fsdp"):
            stack.enter_context(mock.patch.object(AcceleratorState, "__init__", init))
            os.environ["FSDP_VERSION"] = "1" if kind.startswith("fsdp1") else "2"
            # This moves FSDP1's weights to the CPU, and frees them if they were there.
            stay = mock.patch.object(FlatParamHandle, "to_cpu", lambda _: contextlib.nullcontext())
            stack.enter_context(stay)
        elif kind.startswith("zero"):
            import deepspeed_on_cpu  # noqa: F401

            gloo = "gloo", accelerate.DistributedType.MULTI_CPU
            stack.enter_context(
                mock.patch.object(PartialState, "_prepare_backend", lambda *_: gloo)
            )
            stack.callback(transformers.integrations.deepspeed.unset_hf_deepspeed_config)
        yield
