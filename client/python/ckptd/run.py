"""A run: the checkpoints of one training job."""

import contextlib
import ctypes
import datetime
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from ._native.client import Client, Drainable, finish_copies
from ._native.follow import follow
from ._native.library import NEXT_STEP, GetOptions, c_path, c_text, library
from ._native.lineage import Lineage
from ._native.options import (
    Meta,
    Metrics,
    Policy,
    mirror_address,
    policy_rules,
    rule_of,
    save_options,
    step_number,
    texts,
    which_text,
)
from ._native.policy import PolicyWatch
from ._native.site import Site, Ticket
from ._native.versions import current_versions, import_supported
from ._ranks.finder import NEWEST, Finder, Which
from ._ranks.group import ALONE, Deadline, Group, group_of, torch_rank
from ._ranks.team import Order, Team, part_has_nan
from ._tree.flatten import Flattened, check_savable, collector_paused
from ._tree.keys import Globs, Patterns, as_list
from ._tree.restore import Request, Restoring
from ._tree.stored import Opened
from ._warn import warn
from .errors import Invalid, NotFound, Skipped, Timeout
from .info import Checkpoint

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.checkpoint.storage import StorageReader, StorageWriter

Path = str | os.PathLike[str]

_LEFT_OUT: Any = object()


class Save:
    """A checkpoint that the daemon has taken over, and will finish even if this process dies."""

    def __init__(self, ticket: Ticket, team: Team | None = None, group: Group = ALONE) -> None:
        self._ticket, self._team, self._group = ticket, team, group
        self.step = ticket.step
        self.id = ticket.id

    def wait(self, timeout: float | None = None) -> None:
        """Returns once it is durable, or raises why it is not. After Timeout the save goes on.

        With a group it is the run's `wait`, and with a mirror it waits for that too.
        """
        if self._team:
            return self._team.wait(self._group, timeout, self._ticket)
        deadline = Deadline(timeout)
        part_has_nan(self._ticket, timeout)
        self._ticket.pending.client.wait_for_mirror(timeout and deadline.left)

    def _complete(self, group: Group) -> None:
        """Returns once it is complete on every node. Collective over `group`, on any thread."""
        if self._team:
            self._team.complete(self._ticket, group)

    def done(self) -> bool:
        """Whether it is durable yet, and with a mirror copied or overtaken. Raises if it failed.

        It is never collective, and so speaks only of this rank's part. After it has raised that a
        copy failed, the next call tries again.
        """
        try:
            part_has_nan(self._ticket, 0)
            self._ticket.pending.client.wait_for_mirror(0, id=self.id)
        except Timeout:
            return False
        return True


class Run:
    """Saves to and restores from the run `name`. Creating one does not reach the daemon.

    The `keep_*`, `max_size` and `thin` options are those of `ckpt policy`, and replace the run's
    policy at the first save. `skip` has patterns of keys that are neither saved nor restored.
    `store` and `socket` override CKPT_STORE and CKPT_SOCKET. `staging_bytes` caps the shared
    memory through which a state passes.

    `group` is a torch.distributed process group, or "jax" for the processes of jax.distributed.
    Each rank then saves one part, and `save`, `wait`, `resume` and `warm` are collective.
    `per_rank` has patterns of keys that belong to a rank even where their values happen to agree.
    `mirror` is "s3://BUCKET/PREFIX" or a folder, and overrides CKPT_MIRROR; "" means none.

    `restart` abandons what the run has and begins again: `resume` gives 0. `adopt` takes over a
    run that another project began.

    With `overlap`, `save` leaves the copy of torch optimizers' parameters and state to the
    background, and the next `step` of any optimizer waits for it. Nothing else may change them.
    """

    def __init__(
        self,
        name: str,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: str | Iterable[str] | None = None,
        keep_within: str | float | datetime.timedelta | None = None,
        keep_daily: int | None = None,
        max_size: str | int | None = None,
        thin: str | Iterable[str] | Mapping[str, int] | None = None,
        skip: Globs = None,
        store: Path | None = None,
        socket: Path | None = None,
        staging_bytes: int | None = None,
        group: "ProcessGroup | Literal['jax'] | None" = _LEFT_OUT,
        per_rank: Globs = None,
        mirror: Path | None = None,
        restart: bool = False,
        adopt: bool = False,
        overlap: bool = False,
    ) -> None:
        if staging_bytes is not None and staging_bytes <= 0:
            raise Invalid(f"staging_bytes must be positive, not {staging_bytes}")
        self.name = name
        self.restored: Checkpoint | None = None  # what the last load or resume read
        self.skipped: Skipped | None = None  # what it passed over, with strict=False
        self._name = c_text(name, "a run's name")
        self._policy = policy_rules(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            keep_within=keep_within,
            keep_daily=keep_daily,
            max_size=max_size,
            thin=thin,
        )
        self._skip = as_list(skip)
        client_options = {
            "store": None if store is None else c_path(store),
            "socket": None if socket is None else c_path(socket),
            "staging_bytes": staging_bytes or 0,
        }
        self.mirror = mirror_address(mirror)
        lineage = Lineage(self._name, restart, adopt)
        address = self.mirror or (None if mirror is None else "")
        self._site = Site(name, self._name, client_options, address, lineage, overlap)
        if overlap and "torch" in sys.modules:
            from ._arrays.torch_overlap import watch_steps

            watch_steps()
        self._watch = PolicyWatch(name, self._policy)
        self._group = None if group is None or group is _LEFT_OUT else group_of(group)
        # Until init_process_group has been called, torch.distributed.group.WORLD is None.
        self._may_lack_group = group is None and torch_rank() is None
        self._per_rank = Patterns(per_rank)
        self._lenient = False  # another number of ranks gets rank 0's copy of what differed
        self._team: Team | None = None
        self._client: Client | None = None
        self._policy_sent_at: int | None = None  # the client's count of failures then

    def __repr__(self) -> str:
        return f"ckptd.Run({self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy, in this process or another, connects anew, and has no group."""
        return vars(self) | dict.fromkeys(["_client", "_policy_sent_at", "_team", "_group"])

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _join(self, group: object) -> None:
        """Gives the run a group later than its constructor, as an adapter does."""
        self._group = group_of(group)

    @property
    def _leads(self) -> bool:
        """Whether this rank was, at the last save, the first of those that use its store."""
        return not self._team or self._team.leads

    def _connected(self) -> Client:
        with _connecting:
            if self._client is None:
                self._client = self._site.open_client()
                self._client.on_durable = self._watch.look
                weakref.finalize(self, _abandon, weakref.ref(self._client)).atexit = False
            return self._client

    def _teamed(self) -> Team:
        with _connecting:
            if self._team is None or self._team.pid != os.getpid():
                self._team = Team(self._site, self._connected(), self._per_rank, self._lenient)
                weakref.finalize(self, _abandon, weakref.ref(self._team.marker)).atexit = False
            return self._team

    def _unsent_policy(self, client: Client) -> Policy:
        """Sent once, so that `ckpt policy` can change it under a running job; but again after a
        failure, since a policy is stored only with its checkpoint."""
        return [] if self._policy_sent_at == client.failures else self._policy

    def _patterns_to_skip(self, skip: Globs) -> Patterns:
        return Patterns(self._skip + as_list(skip))

    def save(
        self,
        step: SupportsIndex,
        state: object,
        *,
        metrics: Metrics = None,
        meta: Meta = None,
        tags: Globs = None,
        skip: Globs = None,
        timeout: float | None = None,
    ) -> Save:
        """Copies `state` to the daemon, and returns when it may be modified again.

        If an earlier save failed and nobody has heard, this raises that and saves nothing.
        """
        if self._group:
            order = Order(step, lambda: state, metrics, meta, tags, skip, timeout)
            return Save(self._save(order, self._group), self._team, self._group)
        if self._may_lack_group and torch_rank():
            raise Invalid(
                f"{self!r} was given group=None, which torch.distributed.group.WORLD is before "
                "init_process_group. Make the Run after that call, or leave group= out if each "
                "rank saves a run of its own"
            )
        number, client = step_number(step), self._connected()
        policy = self._unsent_policy(client)
        options = save_options(metrics, meta, tags, current_versions(), policy, timeout)
        self._site.lineage.apply(options)
        with Flattened(self._patterns_to_skip(skip)) as flattened:
            flattened.set_root(state)
            pending = client.start_save(self._name, number, flattened, options)
        self._note_saved(client, metrics)
        return Save(Ticket(pending.id, number, pending))

    def _save(self, order: Order, group: Group | None) -> Ticket:
        team = self._teamed()
        order.policy, order.skip = (
            self._unsent_policy(team.client),
            self._skip + as_list(order.skip),
        )
        ticket = team.save(order, group)
        self._note_saved(team.client, order.metrics)
        return ticket

    def _note_saved(self, client: Client, metrics: Metrics) -> None:
        self._policy_sent_at = client.failures
        self._site.lineage.has_saved = True
        self._watch.note_metrics(metrics or ())
        with client as handle:
            self._watch.look(handle)
        self._watch.warn()
        client.tell()

    def warm(self, state: object, *, skip: Globs = None) -> None:
        """Prepares staging memory for `state`, so that the first save is as fast as later ones.

        With a group it is collective, since a rank's share depends on what the others hold.
        """
        if self._group:
            order = Order(0, lambda: state, skip=self._skip + as_list(skip))
            return self._teamed().warm(order, self._group)
        with Flattened(self._patterns_to_skip(skip)) as flattened:
            flattened.set_root(state)
            self._connected().call(library().warm, flattened.handle)

    def wait_for_copy(self) -> None:
        """With `overlap`, returns once the state may be changed by other means than a step."""
        finish_copies(of_all_threads=True)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once every save is durable, or raises a failure that nobody has heard of.

        With a group they are then complete on every node, and a mirror has all that the run's
        policy or a tag keeps.
        """
        if self._group or self._team:
            self._teamed().wait(self._group or ALONE, timeout)
        elif self._client:
            client, deadline = self._client, Deadline(timeout)
            client.wait(timeout)
            client.wait_for_mirror(timeout and deadline.left)
        self._watch.report(ending=False)

    def close(self) -> None:
        """Waits, then lets go of the run and its staging memory. It can be used again.

        It is never collective, and so waits only for this rank's parts.
        """
        client, team = self._client, self._team
        self._client = self._team = self._policy_sent_at = None
        failures = team.marker.drain() if team and team.pid == os.getpid() else []
        if client:
            client.close()
        if failures:
            raise failures[0]
        self._watch.report(ending=True)

    def writer(
        self, step: SupportsIndex, *, metrics: Metrics = None, meta: Meta = None, tags: Globs = None
    ) -> "StorageWriter":
        """For `save` and `async_save` of torch.distributed.checkpoint."""
        import_supported("torch")
        from ._ranks.dcp_writer import Writer

        return Writer(self, step_number(step), metrics=metrics, meta=meta, tags=tags)

    def reader(self, which: Which = "latest") -> "StorageReader":
        """For `load` of torch.distributed.checkpoint. It chooses as `resume` does."""
        import_supported("torch")
        from ._ranks.dcp_reader import Reader

        return Reader(self, which_text(which))

    def load(
        self,
        which: Which = "latest",
        *,
        like: Any = None,
        only: Globs = None,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
        skip: Globs = None,
        arrays: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The tree of a checkpoint: a step, "latest", "healthy", "best", "id:N" or a tag.

        With `like`, the tree has the template's classes, and its arrays are new ones on the
        template's devices; only an object with load_state_dict() is restored in place. Without,
        `arrays` ("numpy", "torch" or "jax") overrides the kind of array that was saved.
        """
        patterns = _only(only), self._patterns_to_skip(skip)
        request = Request(like, False, *patterns, rename, strict, arrays, self._seat.size)
        try:
            return self._load(which, timeout, lambda _: request, together=False)
        except NotFound:
            if which_text(which) in NEWEST and not only and not rename:
                self._site.lineage.found_nothing()
            raise

    def _load(
        self,
        which: Which,
        timeout: float | None,
        request: Callable[[Opened], Request],
        together: bool,
    ) -> Any:
        """With `together` it is collective."""
        check = self._seat.size > 1 and bool(together or self.mirror)
        read = self._finder.read_together if together else self._finder.read
        with collector_paused():  # until the plan, many objects for each tensor, is gone again
            restoring, tree = read(which, timeout, lambda o: Restoring(o, request(o), check))
            self._site.lineage.loaded(restoring.info)
            self._note_restored(restoring)
            del restoring
        return tree

    def resume(
        self,
        state: object,
        which: Which = "latest",
        *,
        only: Globs = None,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
        skip: Globs = None,
        timeout: float | None = None,
    ) -> int:
        """Restores `state` in place. Gives the saved step plus one, or 0 if the run is fresh and
        nothing in particular was asked for."""
        patterns = _only(only), self._patterns_to_skip(skip)
        request = Request(
            state, True, *patterns, rename, strict, None, self._seat.size, self._per_rank
        )
        finder = self._finder
        may_restart = self._site.lineage.restarting and which_text(which) in NEWEST and not only
        if may_restart and finder.restarts(timeout):
            restoring = None
        elif self._group:
            restoring = finder.resume_together(request, which, timeout)
        else:
            restoring = finder.resume_alone(request, which, timeout)
        if restoring is None:
            self._seat.gather(
                "resume",
                lambda: check_savable(state, request.skip, not self._group, may_skip=True),
                Deadline(timeout),
            )
            self.restored = self.skipped = None
            return 0
        finder.note_resumed(restoring.info, restoring.changes, not (only or restoring.skipped))
        self._note_restored(restoring)
        return restoring.info.step + 1

    @property
    def _seat(self) -> Group:
        return self._group or ALONE

    @property
    def _best_rule(self) -> str | None:
        return rule_of(self._policy, "keep-best")

    @property
    def _finder(self) -> Finder:
        return Finder(self._site, self._connected, self._seat, self._best_rule)

    def _note_restored(self, restoring: Restoring) -> None:
        self.restored, self.skipped = restoring.info, restoring.skipped
        if self.skipped:
            warn(self.skipped)  # type: ignore[arg-type]

    def checkpoints(self) -> list[Checkpoint]:
        """Those of this store and of the mirror, oldest first, once the saves under way have ended.
        A fresh run has none."""
        listed = self._site.listed_by(self._connected())
        if not listed:
            self._site.lineage.found_nothing()
        return listed

    def follow(self, timeout: float | None = None) -> Iterator[Checkpoint]:
        """The newest checkpoint, and then each later one as it lands in the store or on the mirror.

        Retention leaves each alone until the next is asked for. The iteration ends once none has
        come for `timeout` seconds. The run need not exist yet.
        """
        return follow(self._site.open_client(), self._name, timeout)

    def put(
        self,
        path: Path,
        step: SupportsIndex | None = None,
        *,
        metrics: Metrics = None,
        meta: Meta = None,
        tags: Globs = None,
        timeout: float | None = None,
    ) -> int:
        """Stores a file or a folder's contents as `ckpt put` does; gives its id once durable."""
        number, client = NEXT_STEP if step is None else step_number(step), self._connected()
        options = save_options(metrics, meta, tags, {}, self._unsent_policy(client), timeout)
        self._site.lineage.apply(options)
        options.writer = self._team.writer if self._team else None
        id = ctypes.c_int64()
        outputs = ctypes.byref(options), ctypes.byref(id)
        client.call(library().put, self._name, number, c_path(path), *outputs)
        self._note_saved(client, metrics)
        client.expect_copies()
        return id.value

    def get(
        self,
        folder: Path,
        which: Which = "latest",
        *,
        only: Globs = None,
        overwrite: bool = False,
        timeout: float | None = None,
    ) -> Checkpoint:
        """Writes the files that were put under `folder`; a tree, as safetensors and JSON."""
        patterns = texts(only, "a pattern")
        options = GetOptions(only=patterns, only_count=len(patterns), overwrite=overwrite)
        with contextlib.ExitStack() as stack:
            opened = self._finder.open(stack, which, timeout, lambda opened: opened)
            opened.write_files(c_path(folder), options)
        return opened.info

    def tag(self, which: Which, tag: str, *, mirror: bool = True) -> None:
        """Names a checkpoint, which retention then keeps. The mirror follows in the background,
        unless `mirror` is false."""
        self._change(library().tag, which, c_text(tag, "a tag"), mirror)

    def untag(self, which: Which, tag: str, *, mirror: bool = True) -> None:
        self._change(library().untag, which, c_text(tag, "a tag"), mirror)

    def annotate(self, which: Which, *, metrics: Metrics = None, meta: Meta = None) -> None:
        """Adds to a checkpoint what was found after its save, such as an evaluator's score. "best"
        follows at once, and retention at the next save or prune, on the mirror too."""
        options = save_options(metrics, meta, None, {}, [], None)
        self._change(library().annotate, which, options, mirror=True)

    def remove(
        self,
        which: Which,
        *,
        force: bool = False,
        mirror: bool = True,
        timeout: float | None = None,
    ) -> None:
        """Deletes a checkpoint, and returns once the mirror's copy is gone too, unless `mirror` is
        false. One that is tagged or being read needs `force`."""
        deadline = Deadline(timeout)
        self._change(library().remove, which, force, mirror, timeout)
        if mirror:
            self._connected().wait_for_mirror(deadline.left, only_changes=True)

    def _change(
        self,
        function: Any,
        which: Which,
        argument: object,
        mirror: bool,
        timeout: float | None = None,
    ) -> None:
        self._connected().wait(timeout)  # the checkpoint meant may be one that is being written
        client = self._connected() if mirror else self._site.connect(timeout)
        client.expect_copies()
        client.call(
            function, self._name, c_text(which_text(which), "a checkpoint's name"), argument
        )


_connecting = threading.RLock()
os.register_at_fork(
    before=_connecting.acquire,
    after_in_parent=_connecting.release,
    after_in_child=_connecting.release,
)


def _abandon(reference: "weakref.ref[Drainable]") -> None:
    if client := reference():
        client.abandon()


def _only(only: Globs) -> Patterns:
    patterns = Patterns(only)
    if only is not None and not patterns:
        raise Invalid("only= is empty, so it would match no key; pass None for every key")
    return patterns
