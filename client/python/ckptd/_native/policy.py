"""Tells the user when the daemon could not apply a run's policy.

A metric may come only at some steps, so while the job runs, a rule that lacks its metric is a
warning. It becomes an error when the job ends, or at a `wait` if its name looks misspelt."""

from collections.abc import Iterable

from .._warn import warn
from ..errors import Error, Invalid
from ..preemption import Preemption
from .client import policy_faults
from .library import check, library
from .options import Policy, misspelt_best


class PolicyWatch:
    def __init__(self, run: str, policy: Policy) -> None:
        self._run, self._policy = run, policy
        self._metrics: set[str] = set()
        self._warned: set[type[Error]] = set()
        self._unwarned: Error | None = None

    def note_metrics(self, names: Iterable[str]) -> None:
        is_first = not self._metrics
        self._metrics.update(names)
        if is_first and (typo := misspelt_best(self._policy, self._metrics)):
            warn(typo)

    def look(self, client: int) -> None:
        """At how the last durable save's prune went. An operator's default is no fault of this
        program's, and a job that is cut short may not have reached its first evaluation."""
        policy_faults.pop(self._run, None)
        try:
            check(library().client_check_policy(client))
        except Error as error:
            if isinstance(error, Invalid) and self._policy and not Preemption._has_come:
                policy_faults[self._run] = error
            if type(error) not in self._warned:
                self._unwarned = error

    def warn(self) -> None:
        error, self._unwarned = self._unwarned, None
        if error:
            self._warned.add(type(error))
            warn(str(error), RuntimeWarning)

    def report(self, ending: bool) -> None:
        is_due = ending or misspelt_best(self._policy, self._metrics)
        if is_due and (fault := policy_faults.pop(self._run, None)):
            self._unwarned = None
            raise fault
        self.warn()
