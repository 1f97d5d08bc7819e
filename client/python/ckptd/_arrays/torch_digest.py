"""Digests tensors on their device, so that ranks can compare them without a copy to the host.

The digest of a block is the sum of its 32-bit words times fixed random 64-bit weights. Two
different blocks have equal digests with a chance of at most 2**-32, and typically 2**-64."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from .._ranks.part import digest_of

_BLOCK_WORDS = 1 << 22


@functools.cache
def _weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = torch.empty(_BLOCK_WORDS, dtype=torch.int64, device="cpu")
    return weights.random_(-(2**63), None, generator=generator).to(device)


def _sums(tensor: Tensor) -> list[Tensor]:
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    sums = []
    for block in data.split(4 * _BLOCK_WORDS):
        if len(block) % 4 or block.storage_offset() % 4:  # a view of words must be aligned
            block = torch.cat([block, block.new_zeros(-len(block) % 4)])
        words = block.view(torch.int32)
        sums.append((words * _weights(block.device)[: len(words)]).sum())
    return sums


def device_digests(groups: list[list[Any]]) -> list[int]:
    """One digest for each list of tensors. Waits for the device only once."""
    sums = [[each for tensor in tensors for each in _sums(tensor)] for tensors in groups]
    device = sums[0][0].device
    numbers = iter(torch.stack([each.to(device) for some in sums for each in some]).tolist())
    return [digest_of(list(itertools.islice(numbers, len(some)))) for some in sums]
