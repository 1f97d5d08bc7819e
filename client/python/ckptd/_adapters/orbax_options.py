"""What Orbax's CheckpointManagerOptions say about when to save and what to keep.

Orbax has moved that logic between private functions from release to release, so the plain options
are applied here, and the tests compare the outcome with Orbax's. A policy object is asked."""

import dataclasses
import datetime
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from orbax.checkpoint import checkpoint_manager as their_manager

from ..errors import Invalid, Unsupported

_LIMITS = ("max_to_keep", "keep_period", "keep_time_interval")
_SERVED = (
    *("save_interval_steps", "save_on_steps", "should_save_fn", "save_decision_policy"),
    *(*_LIMITS, "should_keep_fn", "preservation_policy"),
    *("best_fn", "best_mode", "keep_checkpoints_without_metrics"),
    *("read_only", "enable_async_checkpointing"),
    # These ask for what the daemon always does.
    *("create", "cleanup_tmp_directories", "enable_background_delete"),
)


class Step(NamedTuple):
    """A saved step, with the fields that Orbax's policies read and the checkpoint's id."""

    step: int
    time: datetime.datetime
    metrics: Any
    id: int = 0


def refuse(owner: str, names: Collection[str]) -> None:
    if names:
        raise Unsupported(f"ckptd.orbax does not serve {', '.join(names)} of {owner}; leave it out")


def check_fields(given: Any, served: Collection[str]) -> None:
    """Refuses the fields of a dataclass that are not served and differ from their defaults."""
    changed = []
    for field in dataclasses.fields(given):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        value = getattr(given, field.name)
        if field.name not in served and value is not default:
            changed += [field.name] if default is None or value != default else []
    refuse(type(given).__name__, changed)


class Rules:
    def __init__(self, options: Any) -> None:
        check_fields(options, _SERVED)
        self._options = options
        self._when = getattr(options, "save_decision_policy", None)
        self._which = getattr(options, "preservation_policy", None)
        limits = [name for name in _LIMITS if getattr(options, name) is not None]
        if self._which and limits:
            raise Invalid(f"give either preservation_policy or {limits[0]}, not both")

    def is_due(self, new: Step, steps: Sequence[Step], saving: bool, preempted: bool) -> bool:
        """Whether to save `new`, which is later than all of `steps`."""
        options, latest = self._options, steps[-1].step if steps else None
        if self._when:
            known = {
                "is_saving_in_progress": saving,
                "in_progress_step": latest if saving else None,
                "reached_preemption": preempted,
                "multiprocessing_options": options.multiprocessing_options,
                "cancel_in_progress_save": lambda: None,  # the daemon finishes what it has taken
            }
            cls = their_manager.save_decision_policy_lib.DecisionContext
            context = cls(**{n: known[n] for n in cls.__dataclass_fields__ if n in known})
            return bool(self._when.should_save(new, steps, context=context))
        if options.should_save_fn:
            return bool(options.should_save_fn(new.step, latest) or preempted)
        interval = options.save_interval_steps
        is_on_interval = bool(interval) and new.step % interval == 0
        return preempted or not steps or is_on_interval or new.step in (options.save_on_steps or ())

    def ranked(self, steps: Sequence[Step]) -> list[Step]:
        """The steps that have metrics, from worst to best by `best_fn`."""
        if (best_fn := self._options.best_fn) is None:
            return []
        scored = [each for each in steps if each.metrics is not None]
        reverse = self._options.best_mode == "min"
        return sorted(scored, key=lambda each: best_fn(each.metrics), reverse=reverse)

    def preserved(self, steps: list[Step]) -> list[Step]:
        options = self._options
        if self._which:
            context = their_manager.preservation_policy_lib.PreservationContext()
            verdicts = self._which.should_preserve(steps, context=context)
            return [each for each, stays in zip(steps, verdicts, strict=True) if stays]
        count = options.max_to_keep
        if count is None or len(steps) <= count:
            return steps
        kept, candidates = self._periodic(steps), steps
        if options.best_fn:
            candidates = self.ranked(steps)
            unscored = [each for each in steps if each.metrics is None]
            if options.keep_checkpoints_without_metrics:
                kept += unscored
            elif not hasattr(options, "preservation_policy"):  # Orbax then let them fill the count
                candidates = unscored + candidates
        kept += candidates[-count:] if count else []
        if options.keep_time_interval is not None:
            spaced = steps[:1]
            for each in steps[1:]:
                if each.time - spaced[-1].time >= options.keep_time_interval:
                    spaced.append(each)
            kept += spaced
        numbers = {each.step for each in kept}
        return [each for each in steps if each.step in numbers]

    def to_tag(self, kept: list[Step]) -> list[Step]:
        """With no limit Orbax keeps every step, and tagging them all would leave the run's policy
        nothing to do. Then only the best and the periodic steps are tagged."""
        if self._which or self._options.max_to_keep is not None:
            return kept
        return self.ranked(kept)[-1:] + self._periodic(kept)

    def _periodic(self, steps: list[Step]) -> list[Step]:
        period = self._options.keep_period
        wanted = getattr(self._options, "should_keep_fn", None)
        return [s for s in steps if period and s.step % period == 0 or wanted and wanted(s.step)]
