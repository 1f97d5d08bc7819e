"""The ranks that save and resume together. Each step of a collective call ends in one exchange,
which carries failures as well as results, so every rank leaves the call at the same step."""

import contextlib
import json
import math
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from .. import errors
from .._native.client import timeout_field

# Past its own timeout a rank still waits this long, to hear from one that has just timed out too.
GRACE_S = 10.0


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
    """One process on its own. `Ranks` is many."""

    rank = 0
    size = 1

    def gather(self, step: str, work: Callable[[], Any], deadline: Deadline) -> list[Any]:
        """What `work` gives on each rank, which must be JSON. If it raises on one, all raise."""
        return [work()]

    def maximum(self, numbers: list[int], deadline: Deadline) -> list[int]:
        """Of each place, over the ranks. The numbers have 64 bits and a sign."""
        return numbers

    def aside(self) -> "Group":
        """The same ranks, on a channel of their own for one background thread. Collective."""
        return self


ALONE = Group()


class Ranks(Group):
    """Several processes. A subclass carries their messages over its framework's connections."""

    _is_lost = False

    @abstractmethod
    def _exchange(self, message: bytes, deadline: Deadline) -> list[bytes]:
        """Every rank's message, by rank."""

    def gather(self, step: str, work: Callable[[], Any], deadline: Deadline) -> list[Any]:
        failure = None
        try:
            text = json.dumps([step, work(), None], separators=(",", ":"))
        except Exception as error:
            failure = error
            text = json.dumps([step, None, _describe(error)])
        replies = [json.loads(reply) for reply in self._exchange(text.encode(), deadline)]
        if failure:
            raise failure
        if failed := [rank for rank, reply in enumerate(replies) if reply[2]]:
            name, message = replies[failed[0]][2]
            others = f" (so did {spell_ranks(failed[1:])})" if failed[1:] else ""
            kind: type[errors.Error] = getattr(errors, name, errors.Error)
            raise kind(f"rank {failed[0]} failed{others}: {message}")
        for rank, reply in enumerate(replies):
            if reply[0] != replies[0][0]:
                raise errors.Invalid(
                    f"rank 0 is in {replies[0][0]} while rank {rank} is in {reply[0]}; with "
                    "group=, every rank calls save, wait, resume and warm in the same order"
                )
        return [reply[1] for reply in replies]

    @contextlib.contextmanager
    def _in_step(self, deadline: Deadline) -> Iterator[float | None]:
        """Surrounds one collective, and gives the seconds that it may take. After a collective that
        did not end, the ranks are out of step for good."""
        if self._is_lost:
            raise errors.Error(
                "the ranks lost touch in an earlier call; restart the job, and it resumes"
            )
        self._is_lost, left = True, deadline.left
        try:
            yield None if left is None else min(left, 1e9) + GRACE_S
        except RuntimeError as cause:
            kind = errors.Timeout if deadline.left == 0 else errors.Error
            raise kind(
                f"rank {self.rank} did not hear from all {self.size} ranks: one has died, or did "
                f"not make this call. Restart the job, and it resumes. ({cause})"
            ) from None
        self._is_lost = False


def group_of(given: object) -> Group:
    """The Group for what a caller passes as `group=`."""
    if isinstance(given, Group):
        return given
    if given == "jax":
        from .jax_group import processes

        return processes()
    distributed = sys.modules.get("torch.distributed")
    if not isinstance(given, getattr(distributed, "ProcessGroup", ())):
        shown = repr(given) if isinstance(given, str) else type(given).__name__
        raise errors.Invalid(
            'group must be "jax", or a torch.distributed.ProcessGroup that this rank is in, such '
            f"as torch.distributed.group.WORLD, not {shown}"
        )
    from .torch_group import TorchGroup

    return TorchGroup(given)


def torch_rank() -> int | None:
    """This process's rank in torch.distributed, if that has been initialised."""
    distributed = sys.modules.get("torch.distributed")
    is_up = distributed and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_rank()) if distributed and is_up else None


def _describe(error: Exception) -> list[str]:
    if isinstance(error, errors.Error):
        return [type(error).__name__, str(error)]
    return ["Error", f"{type(error).__name__}: {error}"]


def spell_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" * (len(ranks) > 8))
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
