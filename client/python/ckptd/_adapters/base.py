"""How the adapters for training frameworks choose the checkpoint to resume from, and tell the run
and the user about it."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from .._native.lineage import Lineage
from .._ranks.group import Group
from .._ranks.search import past_damage
from .._tree.stored import Opened
from .._warn import log
from ..errors import Damaged, Invalid, NotFound, Unsupported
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


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Gives a module or an object other attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            own.pop(name, None)
        own.update(before)


def as_group(run: Run, group: Group | None) -> contextlib.AbstractContextManager[None]:
    """Makes the run's calls collective for a while. Outside, the user's Run stays one that a single
    rank may wait for, and that reads all of a checkpoint."""
    return replaced(run, _group=group)


def check_seams(owner: Any, package: str, seams: Mapping[str, Sequence[str]]) -> None:
    """Raises Unsupported unless `owner` has each of these private functions, and they take the
    parameters given, first and in this order."""
    for name, parameters in seams.items():
        function = getattr(owner, name, None)
        takes = list(inspect.signature(function).parameters) if callable(function) else None
        if takes is None or [p for p in takes if p != "self"][: len(parameters)] != [*parameters]:
            version = getattr(sys.modules.get(package), "__version__", "")
            raise Unsupported(
                f"ckptd does not fit {package} {version}, which has no "
                f"{name}({', '.join(parameters)}); upgrade ckptd, or install an earlier {package}"
            )


def by_id(checkpoint: Checkpoint) -> str:
    return f"id:{checkpoint.id}"


@contextlib.contextmanager
def opening(run: Run, which: str) -> Iterator[Opened]:
    with contextlib.ExitStack() as stack:
        yield run._finder.open(stack, which, None, lambda opened: opened)


def describe(run: Run, which: str) -> Checkpoint:
    with opening(run, which) as opened:
        return opened.info


def on_line(listed: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that no rollback or restart has abandoned. The framework sees only these."""
    return [each for each in listed if not each.abandoned]


def check_project(run: Run, newest: Checkpoint) -> None:
    """Raises Conflict if the run is another project's, without waiting for the first save."""
    own = run._site.lineage
    if not own.adopt:
        probe = Lineage(run._name, False, False, own._by_folder)
        probe.resumed(newest)
        probe.check(run._connected())


def to_resume(listed: Sequence[Checkpoint], healthy: bool, way_out: str) -> Checkpoint:
    """The newest checkpoint that is not thinned, of a list that is not empty. If it is not healthy,
    `healthy` goes back to one that is; otherwise the error ends with the advice `way_out`."""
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


def read_healthy(
    list_anew: Callable[[], list[Checkpoint]], read: Callable[[Checkpoint], T]
) -> tuple[Checkpoint, T]:
    """Reads the newest healthy checkpoint of those that `list_anew` gives, and goes back past
    damage that only reading reveals. Gives the checkpoint and what `read` made of it."""
    chosen, spoilt = to_resume(list_anew(), True, ""), set[str]()

    def attempt(has_failed: bool) -> tuple[Checkpoint, T]:
        nonlocal chosen
        if has_failed:
            # A store remembers damage, and the mirror's copy may then do. A mirror does not, so a
            # checkpoint that is listed just as before has no other copy.
            listed = on_line(list_anew())
            spoilt.update(each.uuid for each in listed if each.json == chosen.json)
            left = [e for e in listed if e.healthy and not e.thinned and e.uuid not in spoilt]
            if not left:
                raise NotFound("no healthy checkpoint is left")
            chosen = left[-1]
        return chosen, read(chosen)

    return past_damage("healthy", attempt)


@contextlib.contextmanager
def advising(way_out: str) -> Iterator[None]:
    """Adds the advice `way_out` to the error for damage that only reading reveals."""
    try:
        yield
    except Damaged as error:
        raise Damaged(f"{error}. {way_out}") from None


@contextlib.contextmanager
def resuming(
    run: Run, source: Checkpoint | str | None, optimizers: Sequence[Any]
) -> Iterator[None]:
    """Wraps a framework's loading of its torch optimizers. The next save then continues `source`,
    which is a checkpoint or a path, and the user is told which settings the loading replaced."""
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
    """The plain settings of each parameter group. A scheduler keeps changing `lr`, and leaves the
    rate that the user set in `initial_lr`."""
    found = []
    for group in (group for each in optimizers for group in getattr(each, "param_groups", ())):
        plain = {k: v for k, v in group.items() if isinstance(v, int | float | str | tuple)}
        if "initial_lr" in plain:
            plain["lr"] = plain.pop("initial_lr")
        found.append(plain)
    return found
