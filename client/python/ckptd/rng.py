"""The process's global random generators, as one node of a state."""

import random
import struct
import sys
from collections.abc import Mapping
from typing import Any


class RNG:
    """The global generators of Python, and of NumPy, torch and CUDA where they are in use."""

    def __init__(self) -> None:
        self._cuda: list[bytes] = []  # restored, and waiting for CUDA to start

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": python_state(random)}
        if numpy := sys.modules.get("numpy"):
            state["numpy"] = numpy.random.get_state(legacy=False)
        if torch := sys.modules.get("torch"):
            state["torch"] = bytes(torch.get_rng_state().tolist())
            if torch.cuda.is_initialized():
                state["cuda"] = [bytes(each.tolist()) for each in torch.cuda.get_rng_state_all()]
            elif self._cuda:
                state["cuda"] = self._cuda
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_python_state(random, state["python"])
        if "numpy" in state:
            import numpy

            numpy.random.set_state(state["numpy"])
        if "torch" in state:
            self._cuda = list(state.get("cuda", ()))
            _set_torch_states(state["torch"], self._cuda)


def python_state(generator: Any) -> dict[str, Any]:
    version, words, gauss = generator.getstate()
    return {"version": version, "words": struct.pack(f"<{len(words)}I", *words), "gauss": gauss}


def set_python_state(generator: Any, state: Mapping[str, Any]) -> None:
    words = struct.unpack(f"<{len(state['words']) // 4}I", state["words"])
    generator.setstate((state["version"], words, state["gauss"]))


def _set_torch_states(cpu: bytes, cuda: list[bytes]) -> None:
    import torch

    def tensor(state: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)

    def set_cuda_states() -> None:
        for generator, state in zip(torch.cuda.default_generators, cuda, strict=False):
            generator.set_state(tensor(state))

    torch.set_rng_state(tensor(cpu))
    if cuda:
        # Until CUDA starts, torch queues such calls and runs the seeding ones last, so an earlier
        # manual_seed would undo set_rng_state. Queued as a seeding, this replaces that one.
        lazy_call: Any = torch.cuda._lazy_call
        lazy_call(set_cuda_states, seed_all=True)
