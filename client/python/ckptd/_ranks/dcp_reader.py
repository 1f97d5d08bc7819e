"""A StorageReader for torch.distributed.checkpoint.

Each tensor is described as one chunk, so DCP asks for just the box that a rank holds, and libckpt
finds that box in whichever parts have it."""

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .._arrays.torch import ARRAYS
from .._arrays.torch_shards import is_scattered, land_box
from .._native.library import DICT, LIST, TENSOR
from .._tree.keys import KeyPath, Patterns, dotted
from .._tree.match import Matcher
from .._tree.read import Reader as Values
from .._tree.read import resolve
from .._tree.resize import stranded, with_first_ranks
from .._tree.stored import Opened, Stored
from .._tree.undo import Undo
from ..errors import Error, Mismatch, NotFound, Skipped, Unsupported
from .dcp_call import arguments_of, group_of
from .finder import NEWEST
from .group import ALONE
from .search import Candidate, Search

if TYPE_CHECKING:
    from ..run import Run


class Reader(StorageReader):
    def __init__(self, run: "Run", which: str) -> None:
        self._run, self._which = run, which
        self._found: tuple[Search, Candidate, Metadata] | None = None
        self._failure: Error | None = None
        self._templates: dict[str, Any] = {}
        self._flat = True
        self._ranks = 1

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._which = self._which if checkpoint_id is None else str(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False  # a reader comes from a Run, never from a path

    def read_metadata(self, *args: Any, **options: Any) -> Metadata:
        """Collective within dcp.load, and not when it is called on its own."""
        call = arguments_of("_load_state_dict")
        group = group_of(call, self._run._group) if call else ALONE
        seat = group if call else self._run._group or ALONE
        self._flat = getattr((call or {}).get("planner"), "flatten_state_dict", True)
        # Kept now, since DCP is about to replace values of classes that it does not know by None.
        self._templates = flatten_state_dict((call or {}).get("state_dict", {}))[0]
        self._ranks, self._failure = seat.size, None
        try:
            search = Search(self._run._site, self._run._connected(), group, seat, None)
            with search, _fresh_only(search):
                chosen = self._choose(search)
                return search.past_damage(chosen, lambda each: self._describe(search, each))
        except Error as error:
            if not call:
                raise
            self._failure = error  # DCP would turn it into an AssertionError
            return Metadata({})

    def _choose(self, search: Search) -> Candidate:
        """NotFound lets the program start at step 0, and so is checked as `resume` checks that."""
        finder = self._run._finder
        if self._which in NEWEST and finder.restarts(None):
            search.fresh = True
            raise NotFound(f'run "{self._run.name}" begins again, as restart=True asks')
        try:
            return finder.choose(search, self._which)
        except NotFound:
            if search.fresh and search.which in NEWEST:
                finder.start_fresh(search)
            raise

    def _describe(self, search: Search, chosen: Candidate) -> Metadata:
        metadata = search.prepare(chosen, self._metadata)
        self._found = search, chosen, metadata
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure:
            raise self._failure

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        assert self._found, "read_metadata comes first"
        search, chosen, metadata = self._found
        undo = Undo()

        def check_and_plan(opened: Opened) -> tuple[Values, Callable[[], None]]:
            if opened.info.uuid != chosen.info.uuid:
                _check_alike(plan.items, metadata, self._metadata(opened), opened)
            return self._plan(opened, plan.items, planner, undo)

        def attempt(candidate: Candidate) -> None:
            values, finish = search.prepare(candidate, check_and_plan)
            with undo.on_failure():
                search.everywhere(undo.copy_arrays)
                search.everywhere(values.read)
                finish()

        with search, _fresh_only(search):
            search.past_damage(chosen, attempt)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _root(self, opened: Opened) -> Stored:
        return (
            opened.root() if opened.info.ranks == self._ranks else with_first_ranks(opened.root())
        )

    def _leaves(self, root: Stored) -> dict[str, tuple[KeyPath, Stored]]:
        found = _flattened(root) if self._flat else (((c.name,), c) for c in root.children)
        return {dotted(path): (path, node) for path, node in found}

    def _metadata(self, opened: Opened) -> Metadata:
        leaves = self._leaves(self._root(opened))
        described = {key: _describe(node) for key, (_, node) in leaves.items()}
        return Metadata(described, planner_data={key: path for key, (path, _) in leaves.items()})

    def _plan(
        self, opened: Opened, items: list[ReadItem], planner: Any, undo: Undo
    ) -> tuple[Values, Callable[[], None]]:
        """What is to be read, and what hands it to the planner afterwards."""
        root, values = self._root(opened), Values(opened)
        leaves = self._leaves(root)
        passed_over, skipped = _immovable(items, root, opened, self._ranks)
        matcher = Matcher(values, Patterns(None), Patterns(None), foreign=False)
        commits = []
        for item in items:
            path, node = leaves[item.storage_index.fqn]
            template = self._templates.get(item.dest_index.fqn)
            if is_scattered(template):
                raise Unsupported(
                    f'dcp.load takes the strided shard of "{item.dest_index.fqn}" for one block; '
                    "restore it with Run.resume"
                )
            if item.storage_index.fqn in passed_over:
                commits += [(item, template)] if item.type == LoadItemType.BYTE_IO else []
            elif item.type == LoadItemType.BYTE_IO:
                matcher.learn(template)
                commits.append((item, values.value(node, path)))
            else:
                undo.keep_array(ARRAYS, planner.resolve_tensor(item).detach())
                commits.append((item, _land(values, node, item, planner)))
        values.check()

        def finish() -> None:
            for item, value in commits:
                _commit(planner, item, resolve(value))
            self._run.restored, self._run.skipped = opened.info, skipped
            self._run._finder.note_resumed(opened.info)
            if skipped:
                warnings.warn(skipped, stacklevel=1)

        return values, finish


@contextlib.contextmanager
def _fresh_only(search: Search) -> Iterator[None]:
    """A program starts from step 0 on NotFound, so a run that has checkpoints must not raise it."""
    try:
        yield
    except NotFound as error:
        if search.fresh or search.which not in (*NEWEST, "best"):
            raise
        raise Error(f"{error}. The run is not fresh; give reader() a step.") from None


def _check_alike(items: list[ReadItem], planned: Metadata, found: Metadata, opened: Opened) -> None:
    """DCP made its plan for a newer checkpoint, which then proved to be damaged."""
    for key in (item.storage_index.fqn for item in items):
        if found.state_dict_metadata.get(key) != planned.state_dict_metadata[key]:
            raise Mismatch(
                f'"{key}" is missing from {opened.info}, or has another shape or dtype than in the '
                f"damaged checkpoint after it; use reader({opened.info.step})",
                changed=[key],
            )


def _is_leaf(node: Stored) -> bool:
    """As DCP flattens: it enters mappings, and lists that hold a tensor or a mapping."""
    if node.kind == LIST:
        return all(child.kind != TENSOR and _is_leaf(child) for child in node.children)
    return node.kind != DICT


def _flattened(node: Stored, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Stored]]:
    if path and _is_leaf(node):
        yield path, node
        return
    for child in node.children:
        yield from _flattened(child, (*path, child.name if node.kind == LIST else str(child.name)))


def _describe(node: Stored) -> Any:
    dtype = vars(torch).get(node.dtype)
    of_numpy = (node.type or "").startswith("numpy.")
    if node.kind != TENSOR or of_numpy or not isinstance(dtype, torch.dtype):
        return BytesStorageMetadata()
    size = torch.Size(node.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(dtype=dtype), size, [whole])


def _immovable(
    items: list[ReadItem], root: Stored, opened: Opened, ranks: int
) -> tuple[set[str], Skipped | None]:
    """The keys that keep their present values, because the world size has changed."""
    notes, passed_over = {}, set()
    for each in stranded(root, opened.info.ranks, ranks) if opened.info.ranks != ranks else ():
        key = dotted(each.path)
        asked = {
            item.storage_index.fqn
            for item in items
            if f"{item.storage_index.fqn}.".startswith(f"{key}.")
            or key.startswith(f"{item.storage_index.fqn}.")
        }
        if asked and each.fatal:
            message = f'cannot load "{key}" of {opened.info}: it is {each.reason}'
            raise Mismatch(f"{message}; leave it out of the state_dict", changed=[key])
        if asked:
            notes[key] = f"{key}: {each.reason}"
        if not each.restored:
            passed_over |= asked
    message = f"{opened.info} was restored in part: {'; '.join(list(notes.values())[:4])}"
    return passed_over, Skipped(message, changed=list(notes)) if notes else None


def _land(values: Values, node: Stored, item: ReadItem, planner: Any) -> Any:
    """DCP casts to the target's dtype."""
    target = planner.resolve_tensor(item).detach()
    start, dtype = tuple(item.storage_offsets), vars(torch)[node.dtype]
    if target.dtype == dtype and ARRAYS.identity(target) is not None:
        return values.land(node, land_box(node, start, target))
    scratch = torch.empty(tuple(item.lengths), dtype=dtype, device="cpu")
    landing = land_box(node, start, scratch)
    return values.land(node, landing._replace(finish=lambda: target.copy_(scratch), staged=True))


def _commit(planner: Any, item: ReadItem, value: Any) -> None:
    key = item.dest_index.fqn
    if item.type != LoadItemType.BYTE_IO:
        planner.commit_tensor(item, value)
    elif type(planner).load_bytes is not DefaultLoadPlanner.load_bytes:
        pickled = io.BytesIO()  # made here, of values that the tree gave
        torch.save(value, pickled)
        pickled.seek(0)
        planner.load_bytes(item, pickled)
    elif planner.flatten_state_dict:
        set_element(planner.original_state_dict, planner.mappings[key], value)
    else:
        planner.state_dict[key] = value
