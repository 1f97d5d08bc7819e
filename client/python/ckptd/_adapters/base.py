"""What the adapters for training frameworks share: choosing the checkpoint to resume from, and
carrying out a framework's retention beside the run's own policy."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from .._native.lineage import Lineage, trace
from .._ranks.group import Deadline
from .._ranks.mirror import Mirror
from .._ranks.mirror_folder import log
from .._ranks.search import none_sound, sentence
from .._tree.stored import Opened
from .._warn import warn
from ..errors import Busy, Damaged, Invalid, NotFound, Unsupported
from ..info import Checkpoint
from ..run import Run

T = TypeVar("T")


def as_run(run: str | Run) -> Run:
    if isinstance(run, str):
        return Run(run)
    if not isinstance(run, Run):
        raise Invalid(f"expected a run's name or a ckptd.Run, not {run!r}")
    if run._group is not None:
        raise Unsupported(f"the framework coordinates its own ranks; leave group= out of {run!r}")
    return run


def by_id(checkpoint: Checkpoint) -> str:
    return f"id:{checkpoint.id}"


@contextlib.contextmanager
def opening(run: Run, which: str) -> Iterator[Opened]:
    with contextlib.ExitStack() as stack:
        yield run._finder.open(stack, which, None, lambda opened: opened)


def describe(run: Run, which: str) -> Checkpoint:
    with opening(run, which) as opened:
        return opened.info


def local(run: Run) -> list[Checkpoint]:
    return [each for each in _in_store(run) if each.complete]


def _in_store(run: Run) -> list[Checkpoint]:
    """Unlike `Run.checkpoints`, this does not take an empty run for a start at step 0."""
    return run._site.listed_by(run._connected())


def on_line(listed: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Those that no rollback or restart has abandoned. Only they are the framework's steps."""
    return [each for each in listed if not each.abandoned]


def merged(listed: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The soundest copy of each complete checkpoint that several places list, oldest first."""
    copies = sorted(listed, key=lambda each: (not each.damaged, not each.thinned))
    unique = list({each.id: each for each in copies if each.complete}.values())
    traced = trace([each.json for each in unique])
    return [dataclasses.replace(unique[index], abandoned=flag) for index, flag in traced]


def _mirror_of(run: Run) -> Mirror | None:
    return run._teamed().mirror if run.mirror else None


def stored(run: Run) -> list[Checkpoint]:
    """The complete checkpoints of the store and the mirror, oldest first. Empty only if the run
    has none anywhere."""
    mirror = _mirror_of(run)
    listed = [*(mirror.checkpoints(Deadline(None)) if mirror else ()), *_in_store(run)]
    complete = merged(listed)
    if listed and not complete:
        raise NotFound(f'run "{run.name}" has only unfinished checkpoints; `ckpt ls` shows them')
    return complete


def check_project(run: Run, newest: Checkpoint) -> None:
    """Raises Conflict if the run is another project's, without waiting for the first save."""
    own = run._site.lineage
    if not own.adopt:
        probe = Lineage(run._name, False, False, own._by_folder)
        probe.resumed(newest)
        probe.check(run._connected())


def to_resume(listed: Sequence[Checkpoint], healthy: bool, way_out: str) -> Checkpoint:
    """The newest unthinned one of a list that is not empty, or the newest such healthy one."""
    whole = [each for each in on_line(listed) if not each.thinned and (each.healthy or not healthy)]
    if not whole:
        raise Damaged(
            f'every checkpoint of run "{listed[-1].run}" is thinned, is damaged or holds NaN; '
            "name one to take it as it is, or start again under another run's name"
        )
    if not whole[-1].healthy:
        fault = "is damaged" if whole[-1].damaged else "holds NaN or infinity"
        raise Damaged(f"{whole[-1]} {fault}; `ckpt doctor` names the tensors. {way_out}")
    return whole[-1]


def read_healthy(run: Run, listed: Sequence[Checkpoint], read: Callable[[Checkpoint], T]) -> T:
    """Goes back past damage that only reading reveals, and that a mirror does not remember. A
    store does, so that a second read of what it has is from the mirror."""
    chosen = to_resume(listed, True, "")
    twice = {each.id for each in local(run) if each.healthy} if run.mirror else set()
    while True:
        try:
            return read(chosen)
        except Damaged as error:
            if chosen.id in twice:
                twice.remove(chosen.id)
            else:
                before = on_line(listed[: listed.index(chosen)])
                earlier = [each for each in before if each.healthy and not each.thinned]
                if not earlier:
                    raise none_sound(error) from None
                chosen = earlier[-1]
            warn(f"{sentence(error)} Trying {chosen} now.", RuntimeWarning)


@contextlib.contextmanager
def naming(way_out: str) -> Iterator[None]:
    """For damage that only reading reveals."""
    try:
        yield
    except Damaged as error:
        raise Damaged(f"{error}. {way_out}") from None


@contextlib.contextmanager
def resuming(
    run: Run, source: Checkpoint | str | None, optimizers: Sequence[Any]
) -> Iterator[None]:
    """Goes around a framework's loading of its torch optimizers. Makes `source`, a checkpoint or a
    path, what the next save continues, and tells the user which settings it has replaced."""
    before = _settings(optimizers)
    yield
    changes = {
        f"{name}: {old[name]!r} -> {new[name]!r}": None
        for old, new in zip(before, _settings(optimizers), strict=False)
        for name in old
        if name in new and old[name] != new[name]
    }
    if isinstance(source, Checkpoint):
        run._finder.note_resumed(source, list(changes))
    elif source:
        run._site.lineage.resumed(None)
        changed = f", which changed {'; '.join(changes)}" if changes else ""
        log.warning('ckptd: resumed %s (from outside run "%s")%s.', source, run.name, changed)


def _settings(optimizers: Sequence[Any]) -> list[dict[str, Any]]:
    """By parameter group. Under a schedule the rate that the user set is `initial_lr`."""
    found = []
    for group in (group for each in optimizers for group in getattr(each, "param_groups", ())):
        plain = {k: v for k, v in group.items() if isinstance(v, int | float | str | tuple)}
        if "initial_lr" in plain:
            plain["lr"] = plain.pop("initial_lr")
        found.append(plain)
    return found


class Keeper:
    """Tags what a framework wants kept, so that no policy takes it, and removes what it is done
    with, unless the Run has keep rules to decide that. Works behind the trainer's back, once the
    latest save is durable. A crash leaves at worst a checkpoint too many."""

    def __init__(self, run: Run, tag: str) -> None:
        self.run = run
        self.spared: list[int] = []  # dropped, but in use or needed to resume
        self._tag = tag
        self._untagged: int | None = None
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_thread": None}

    @property
    def removes(self) -> bool:
        return not any(rule.startswith("keep-") for rule, _ in self.run._policy)

    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def mirror_for_sure(self, best: Collection[int]) -> None:
        """A slow mirror skips all but the newest, and a resume on a new node needs the best too."""
        if mirror := _mirror_of(self.run):
            mirror.missed.named = best

    def mirror_milestone(self, id: int) -> None:
        if mirror := _mirror_of(self.run):
            mirror.keep(id)

    def protect(self, id: int) -> None:
        """In the store alone. On the mirror, nothing would ever take the tag off."""
        if mirror := _mirror_of(self.run):
            mirror.tags.withhold(id, self._tag)
        self.run.tag(f"id:{id}", self._tag, mirror=False)

    def start(self, saved: int, keep: Collection[int], drop: Collection[int]) -> None:
        """All are ids. Call `settle` before the next save, whose policy must find the tags set."""
        self._thread = threading.Thread(target=self._work, args=(saved, keep, drop), name="ckptd")
        self._thread.start()

    def settle(self) -> None:
        """Returns once every save is durable and tidied after, or raises why not."""
        self._join()
        if self.run._client:
            self.run._client.wait(None)
        untagged, self._untagged = self._untagged, None
        if untagged:
            with contextlib.suppress(NotFound):
                self.protect(untagged)

    def wait(self) -> None:
        """Also waits for the mirror."""
        self._join()
        self.run.wait()
        self.settle()

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def remove(self, checkpoint: Checkpoint, mirror: bool = True) -> None:
        """Raises Busy if it is being read, or has a tag of the user's."""
        if mirror or self._tag in checkpoint.tags:  # the mirror's copy alone may have the tag
            with contextlib.suppress(NotFound):
                self.run.untag(by_id(checkpoint), self._tag, mirror=mirror)
        self.run.remove(by_id(checkpoint), mirror=mirror)

    def _work(self, saved: int, keep: Collection[int], drop: Collection[int]) -> None:
        try:
            listed = local(self.run)
            if any(each.id == saved for each in listed):  # else the run reports its failure
                self._tidy(listed, keep, drop)
        except Exception as failure:
            self._failure = failure
            raise  # onto stderr, in case nobody waits

    def _tidy(self, listed: list[Checkpoint], keep: Collection[int], drop: Collection[int]) -> None:
        # Whatever the framework thinks of them, a job may need these three to go on.
        healthy = [each for each in on_line(listed) if each.healthy]
        needed = listed[-1], max(reversed(listed), key=lambda each: each.step), *healthy[-1:]
        self.spared = sorted({each.id for each in needed if each.id in drop})
        for each in reversed(listed):
            with contextlib.suppress(NotFound):
                if each.id in keep:
                    self._hold(each, newest=each is listed[-1])
                else:
                    self._release(each, dropped=each.id in drop and each.id not in self.spared)

    def _hold(self, checkpoint: Checkpoint, newest: bool) -> None:
        if self._tag in checkpoint.tags:
            return
        if newest and self.run.mirror:  # which then seldom has a tag to take off
            self._untagged = checkpoint.id
        else:
            self.protect(checkpoint.id)

    def _release(self, checkpoint: Checkpoint, dropped: bool) -> None:
        if dropped and self.removes:
            try:
                self.remove(checkpoint, mirror=False)  # which may not have a newer one yet
            except Busy:
                self.spared.append(checkpoint.id)
        elif self._tag in checkpoint.tags:
            self.run.untag(by_id(checkpoint), self._tag, mirror=False)
