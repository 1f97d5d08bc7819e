"""A last save when the scheduler takes the node away."""

import signal
from types import FrameType


class Preemption:
    """Turns SIGTERM, or the signals given, into a flag for the training loop to check.

    A save from inside the handler could catch an optimizer halfway through its update, so the
    loop saves, between two steps. Create it in the main thread.
    """

    _has_come = False  # to any of them, so that the job is being cut short

    def __init__(self, *signals: int) -> None:
        self.requested = False
        self._before = {
            number: signal.signal(number, self._handle) for number in signals or [signal.SIGTERM]
        }

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = Preemption._has_come = True
        before = self._before.get(number)
        if callable(before) and before is not signal.default_int_handler:
            before(number, frame)

    def __bool__(self) -> bool:
        return self.requested

    def close(self) -> None:
        """Puts the earlier handlers back."""
        while self._before:
            number, before = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if before is None else before)

    def __enter__(self) -> "Preemption":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
