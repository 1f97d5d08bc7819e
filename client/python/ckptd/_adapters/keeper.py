"""Carries out a framework's retention beside the run's own policy.

What the framework keeps gets a tag, so that no policy takes it. What the framework lets go of loses
that tag, and is removed unless the Run has keep rules, which then decide. libckpt passes each tag
and removal on to the mirror. A crash leaves at worst a checkpoint too many.

While the Run has a group, every rank makes each call. One rank for each store then does the work.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from .._native.library import library
from .._ranks.group import Deadline, Group
from ..errors import Busy, Error, NotFound, Unreachable
from ..info import Checkpoint
from ..run import Run, Save
from .base import by_id, on_line
from .listing import Listing

# Is given the checkpoints up to a save, and gives the ids to keep and those to drop.
Rule = Callable[[list[Checkpoint]], tuple[Collection[int], Collection[int]]]


@dataclass
class _Verdict:
    """What the framework has decided at one save, as checkpoint ids."""

    saved: int
    keep: Collection[int] = ()
    drop: Collection[int] = ()
    rule: Rule | None = None  # fills in `keep` and `drop`, in the background
    needs_save: bool = True  # it is void unless `saved` has become complete


class Keeper:
    """Each save starts a thread. It first tidies the store, which the next save waits for. It then
    tidies the checkpoints that only the mirror has, which only the end of training waits for."""

    def __init__(self, run: Run, tag: str) -> None:
        self.run = run
        self.listing = Listing(run)
        self.spared: list[int] = []  # ids that were dropped, and could not be removed yet
        self._tag = tag
        self._verdict: _Verdict | None = None  # the latest
        self._thread: threading.Thread | None = None  # the latest, which outlasts the others
        self._store_is_tidy: threading.Event | None = None
        self._failure: Exception | None = None
        self._aside: Group | None = None  # for the threads, one after another

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_thread", "_store_is_tidy", "_verdict", "_aside"])

    @property
    def removes(self) -> bool:
        """Whether a dropped checkpoint is removed, and not left to the Run's keep rules."""
        return not any(rule.startswith("keep-") for rule, _ in self.run._policy)

    @property
    def _tidies(self) -> bool:
        """Whether this rank does the work after a save that the ranks have made together."""
        return self.run._leads

    def busy(self) -> bool:
        """Whether `settle` would have to wait."""
        return self._store_is_tidy is not None and not self._store_is_tidy.is_set()

    def start(self, saved: int | Save, keep: Collection[int], drop: Collection[int]) -> None:
        """Tidies in the background, once the checkpoint `saved` is complete. One that ranks have
        just saved together must be given as its Save. Call `settle` before the next save, whose
        policy must find the tags set."""
        self._start(saved, _Verdict(_id_of(saved), keep, drop))

    def follow(self, saved: int | Save, rule: Rule) -> threading.Event:
        """As `start`, for a framework that never comes to keep an earlier save, and so need not
        wait for anything. The event is set once the store is tidy."""
        return self._start(saved, _Verdict(_id_of(saved), rule=rule))

    def supersede(self, saved: int, key: str) -> None:
        """Drops each checkpoint up to `saved` whose metadata `key` a later complete one shares. It
        neither waits for the save nor talks to other ranks."""

        def rule(listed: list[Checkpoint]) -> tuple[Collection[int], Collection[int]]:
            line = on_line(listed)
            return (), {each.id for each in line} - set(latest_of_each(line, key))

        self._start(saved, _Verdict(saved, rule=rule, needs_save=False))

    def _start(self, saved: int | Save, verdict: _Verdict) -> threading.Event:
        together = saved if isinstance(saved, Save) and self.run._group else None
        if together and not self._aside:
            self._aside = self.run._seat.aside()
        before, tidy = self._store_is_tidy, threading.Event()
        self._verdict, self._store_is_tidy = verdict, tidy
        arguments = verdict, together, before, tidy, self._thread
        self._thread = threading.Thread(target=self._work, args=arguments, name="ckptd")
        self._thread.start()
        return tidy

    def report(self) -> None:
        """Raises, once, what has gone wrong in the background so far."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def settle(self) -> None:
        """Returns once every save is durable and the store is tidy, or raises why not."""
        if self._store_is_tidy:
            self._store_is_tidy.wait()
        self.report()
        if self.run._client:
            self.run._client.wait(None)

    def wait(self) -> None:
        """Returns once the mirror is up to date too, or raises why not."""

        def tidy() -> None:
            if self._thread:
                self._thread.join()
            self.settle()
            if self._verdict:
                self._tidy_mirror(self._verdict)

        self.run._seat.gather("wait", tidy, Deadline(None))
        self.run.wait()
        if self._verdict and self.listing.mirror_only:
            self.listing.refresh()  # the run's policy may have pruned some
        self._verdict = None

    def remove(self, checkpoint: Checkpoint) -> None:
        """Does not wait for the mirror's copy to go. Raises Busy if the checkpoint is being read,
        or has a tag of the user's."""
        self._set_tag(checkpoint, False)
        self._change(library().remove, checkpoint, False)

    def _work(
        self,
        verdict: _Verdict,
        together: Save | None,
        before: threading.Event | None,
        store_is_tidy: threading.Event,
        earlier: threading.Thread | None,
    ) -> None:
        try:
            if before:
                before.wait()
            if together and self._aside:
                together._complete(self._aside)
            if not together or self._tidies:
                self._tidy_store(verdict)
        except Exception as failure:
            self._failure = failure
            raise  # onto stderr, in case nobody waits
        finally:
            store_is_tidy.set()
            if earlier:
                earlier.join()
        # A mirror that is down must not stop training. The next save tries again, as does `wait`.
        with contextlib.suppress(Error):
            if verdict is self._verdict:
                self._tidy_mirror(verdict)

    def _tidy_store(self, verdict: _Verdict) -> None:
        listed, elsewhere = self.listing.in_store(), self.listing.mirror_only
        if not verdict.needs_save or any(e.id == verdict.saved for e in (*listed, *elsewhere)):
            if verdict.rule:
                known = [each for each in self.listing.known() if each.id <= verdict.saved]
                verdict.keep, verdict.drop = verdict.rule(known)
            judged = [each for each in listed if each.id <= verdict.saved]
            spared = self._tidy(verdict, judged, _needed(listed))
            later = [each.id for each in elsewhere if each.id in verdict.drop and self.removes]
            self.spared = sorted({*spared, *later})
        elif verdict is self._verdict:  # the save has failed, which the run reports
            self._verdict = None

    def _tidy_mirror(self, verdict: _Verdict) -> None:
        """Asks the mirror nothing unless the verdict changes a checkpoint that only it has."""

        def due() -> list[Checkpoint]:
            return [
                each
                for each in self.listing.mirror_only
                if each.id <= verdict.saved  # the verdict knows nothing of later saves
                and (
                    (each.id in verdict.keep) != (self._tag in each.tags)
                    or (each.id in verdict.drop and self.removes and not each.tags)
                )
            ]

        if not due():
            return
        listed, own = self.listing.refresh(), self.listing.in_store()
        # A job that another has overtaken takes nothing away from the one that went on.
        if not any(each.abandoned and own and each.uuid == own[-1].uuid for each in listed):
            self._tidy(verdict, due(), _needed(listed))
            self.listing.refresh()

    def _tidy(self, verdict: _Verdict, listed: Iterable[Checkpoint], needed: set[int]) -> set[int]:
        """Gives the ids that are dropped and have to stay for now."""
        spared = needed.intersection(verdict.drop)
        # The tags that are added come first, so that a crash in between loses nothing.
        for each in sorted(listed, key=lambda each: each.id not in verdict.keep):
            is_kept = each.id in verdict.keep
            try:
                if self.removes and each.id in verdict.drop and not (is_kept or each.id in needed):
                    self.remove(each)
                else:
                    self._set_tag(each, is_kept)
            except (Busy, Unreachable):
                spared.add(each.id)
            except NotFound:
                pass  # a policy or the user was quicker
        return spared

    def _set_tag(self, checkpoint: Checkpoint, wanted: bool) -> None:
        if wanted != (self._tag in checkpoint.tags):
            function = library().tag if wanted else library().untag
            with contextlib.suppress(NotFound):
                self._change(function, checkpoint, self._tag.encode())

    def _change(self, function: Any, checkpoint: Checkpoint, argument: object) -> None:
        """Unlike the Run's methods, this does not first wait for the latest save. That wait would
        take the news of a failed save away from the training loop."""
        client = self.run._connected()
        client.expect_copies()
        client.call(function, self.run._name, by_id(checkpoint).encode(), argument)


def latest_of_each(line: list[Checkpoint], key: str) -> list[int]:
    """The ids that a disk would keep, where the metadata `key` says what a save overwrites."""
    return sorted({each.meta.get(key, each.id): each.id for each in line}.values())


def _id_of(saved: int | Save) -> int:
    return saved.id if isinstance(saved, Save) else saved


def _needed(listed: list[Checkpoint]) -> set[int]:
    """The newest, the furthest and the newest healthy checkpoint. A job may need these to go on,
    whatever the framework thinks of them."""
    furthest = sorted(listed, key=lambda each: each.step)[-1:]
    healthy = [each for each in on_line(listed) if each.healthy]
    return {each.id for each in (*listed[-1:], *furthest, *healthy[-1:])}
