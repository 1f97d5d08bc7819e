"""The ranks that save and resume together. Each step of a collective call ends in one exchange,
which carries failures as well as results, so every rank leaves the call at the same step."""

import math
import time
from collections.abc import Callable
from typing import Any

from .._native.client import timeout_field


class Deadline:
    """The time left of a call's `timeout`."""

    def __init__(self, timeout: float | None) -> None:
        limit_ms = timeout_field(timeout)
        self._end = time.monotonic() + limit_ms / 1000 if limit_ms else math.inf

    @property
    def left(self) -> float | None:
        return None if self._end == math.inf else max(0.0, self._end - time.monotonic())

    @property
    def argument_ms(self) -> int:
        """As libckpt's calls take it, where -1 is no limit."""
        return timeout_field(self.left) or -1


class Group:
    """One process on its own. `TorchGroup` is many."""

    rank = 0
    size = 1

    def gather(self, step: str, work: Callable[[], Any], deadline: Deadline) -> list[Any]:
        """What `work` gives on each rank, which must be JSON. If it raises on one, all raise."""
        return [work()]

    def maximum(self, numbers: list[int], deadline: Deadline) -> list[int]:
        """Of each place, over the ranks. The numbers have 64 bits and a sign."""
        return numbers


ALONE = Group()


def spell_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" * (len(ranks) > 8))
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
