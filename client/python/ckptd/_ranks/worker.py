"""Work that goes on behind the trainer's back: one job at a time, on a thread that exists only
while there is one. A normal exit waits for it."""

import _thread
import collections
import threading
from collections.abc import Callable

from .._native.client import drain_at_exit, drained
from ..errors import Error, Timeout
from .group import Deadline


class Worker:
    abandoned = False

    def __init__(self) -> None:
        self.failure: Error | None = None  # the last, if nobody has heard of it
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._changed = threading.Condition()

    def submit(self, job: Callable[[], None]) -> None:
        with self._changed:
            drain_at_exit(self)
            self._jobs.append(job)
            if len(self._jobs) > 1:
                return
        try:
            _thread.start_new_thread(self._run, ())  # Thread.start would wait until it runs
        except RuntimeError:  # Python is exiting
            self._run()

    def _run(self) -> None:
        more = True
        while more:
            try:
                self._jobs[0]()
            except Exception as error:
                self.failure = error if isinstance(error, Error) else Error(repr(error))
            with self._changed:
                self._jobs.popleft()
                more = bool(self._jobs)
                self._changed.notify_all()

    def report(self) -> None:
        """Raises a failure, once."""
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    def join(self, deadline: Deadline, what: str) -> None:
        with self._changed:
            left = deadline.left and min(deadline.left or 0, threading.TIMEOUT_MAX)
            if not self._changed.wait_for(lambda: not self._jobs, left):
                raise Timeout(f"timed out waiting until {what}; that goes on")

    def wait(self, deadline: Deadline, what: str) -> None:
        self.join(deadline, what)
        self.report()

    def drain(self) -> list[Error]:
        try:
            self.wait(Deadline(None), "")
        except Error as error:
            return [error]
        finally:
            drained(self)
        return []

    def abandon(self) -> None:
        """Its Run is gone: it is forgotten once it has nothing left to do or to say."""
        self.abandoned = True
        with self._changed:
            if not self._jobs and not self.failure:
                drained(self)
