"""The processes of jax.distributed. Their messages pass through the key-value store of JAX's
coordination service, so no device takes part, nothing is compiled, and a background thread can
exchange messages while training goes on."""

import array
import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import distributed  # JAX has no public name for the client; Orbax uses this one

from ..errors import Invalid
from .group import ALONE, Deadline, Group, Ranks

# Python runs signal handlers only between calls, so a wait is cut into slices.
_SLICE_S = 2.0


def processes() -> Group:
    """Asking JAX for the count starts its backends, after which jax.distributed.initialize fails.
    So a job that makes its Run too early never goes on as processes that each save alone."""
    if jax.process_count() == 1:
        return ALONE
    if distributed.global_state.client is None:
        raise Invalid("call jax.distributed.initialize() first; the processes agree through it")
    return _shared_group(distributed.global_state.client)


@functools.cache
def _shared_group(client: Any) -> Group:
    """All runs share one channel, so that the processes need not make them in the same order."""
    return JaxGroup(client, "ckptd")


class JaxGroup(Ranks):
    def __init__(self, client: Any, channel: str) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._client, self._channel = client, channel
        self._rounds, self._asides = itertools.count(), itertools.count()

    def aside(self) -> "JaxGroup":
        return JaxGroup(self._client, f"{self._channel}.{next(self._asides)}")

    def maximum(self, numbers: list[int], deadline: Deadline) -> list[int]:
        def highest(messages: list[bytes]) -> bytes:
            return bytes(np.max([np.frombuffer(each, np.int64) for each in messages], axis=0))

        reply = self._combine(array.array("q", numbers).tobytes(), highest, deadline)
        return array.array("q", reply).tolist()

    def _exchange(self, message: bytes, deadline: Deadline) -> list[bytes]:
        return self._combine(message, b"\n".join, deadline).split(b"\n")  # JSON has no newline

    def _combine(
        self, message: bytes, combine: Callable[[list[bytes]], bytes], deadline: Deadline
    ) -> bytes:
        """Rank 0 collects the messages and posts one reply, so a rank makes only two requests."""
        client, number = self._client, next(self._rounds)
        folder = f"{self._channel}/{number}"
        with self._in_step(deadline) as seconds:
            end = time.monotonic() + (seconds or math.inf)
            if self.rank > 0:
                client.key_value_set_bytes(f"{folder}/{self.rank}", message)
                return self._await(f"{folder}/reply", end)

            arrived = {0: message}
            for rank in range(self.size):
                if rank not in arrived:
                    arrived[rank] = self._await(f"{folder}/{rank}", end)
                    if len(arrived) < self.size:  # one request takes all that have come meanwhile
                        for key, value in client.key_value_dir_get_bytes(folder):
                            arrived[int(key.rpartition("/")[2])] = value
            reply = combine([arrived[rank] for rank in range(self.size)])
            client.key_value_set_bytes(f"{folder}/reply", reply)
            # A rank that has sent this round's message has read the last round's reply.
            client.key_value_delete(f"{self._channel}/{number - 1}/")
            return reply

    def _await(self, key: str, end: float) -> bytes:
        while True:
            left = end - time.monotonic()
            try:
                limit_ms = max(1, math.ceil(min(left, _SLICE_S) * 1000))
                return bytes(self._client.blocking_key_value_get_bytes(key, limit_ms))
            except RuntimeError as error:
                if left <= _SLICE_S or "DEADLINE_EXCEEDED" not in str(error):
                    raise
