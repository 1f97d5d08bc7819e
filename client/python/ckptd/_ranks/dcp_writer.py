"""A StorageWriter for torch.distributed.checkpoint.

It saves what each rank's planner holds, as `Run.save` would, and not DCP's deduplicated plan: DCP
takes values of one name to be equal on all ranks, and keeps any one of them."""

import math
import os
from typing import TYPE_CHECKING, Any

from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .._arrays.torch_shards import Pieces, is_scattered
from .._native.site import Ticket
from ..errors import Invalid, Unsupported
from .dcp_call import arguments_of, group_of
from .team import Order

if TYPE_CHECKING:
    from ..run import Run


class Writer(StorageWriter, AsyncStager):
    _synchronize_after_execute = False

    def __init__(self, run: "Run", step: int, **details: Any) -> None:
        self._run, self._step, self._details = run, step, details
        self._local_plan = SavePlan([])
        self._staged: Ticket | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None and not str(checkpoint_id).isdecimal():
            raise Invalid(f"checkpoint_id can only be a step here, not {checkpoint_id!r}")
        self._step = self._step if checkpoint_id is None else int(str(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False  # a writer comes from a Run, never from a path

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The one copy of async_save goes straight to the daemon. A planner of the caller's own,
        or another process, needs the values later, so for those there is a copy before that."""
        call = arguments_of("async_save")
        elsewhere = call and "PROCESS" in str(call.get("async_checkpointer_type"))
        if (
            not call
            or elsewhere
            or type(call.get("planner")) not in (type(None), DefaultSavePlanner)
        ):
            copied: dict[str, Any] = BlockingAsyncStager().stage(state_dict)
            return copied
        self.reset(call.get("checkpoint_id"))
        order = Order(self._step, lambda: state_dict, **self._details)
        self._staged = self._run._save(order, group_of(call, self._run._group))
        return unflatten_state_dict(
            *flatten_state_dict(state_dict)
        )  # of which only shapes are read

    def synchronize_staging(self) -> None:
        """`stage` has finished when it returns."""

    def close(self) -> None:
        """The staging memory is the run's."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """The ranks agree in write_data."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._local_plan = plan
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        group = group_of(arguments_of("_save_state_dict"), self._run._group)
        ticket, self._staged = self._staged, None
        if not ticket:
            order = Order(self._step, lambda: self._tree(plan, planner), **self._details)
            ticket = self._run._save(order, group)
        self._run._teamed().complete(ticket, group)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(item.index, _size_bytes(item), None) for item in plan.items])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """This runs on one rank only, so write_data has told every node's daemon."""

    def _tree(self, plan: SavePlan, planner: Any) -> dict[str, Any]:
        if type(planner) is DefaultSavePlanner:
            values = planner.state_dict
        else:
            local = self._local_plan
            if not getattr(local, "usable", True):  # the planner has it cached
                local = create_default_local_save_plan(planner.state_dict, True)
            items = {item.index: item for item in (*local.items, *plan.items)}
            values = _resolve(list(items.values()), planner)
        paths = getattr(planner, "mappings", {})
        return unflatten_state_dict(values, {key: paths.get(key, (key,)) for key in values})


def _resolve(items: list[WriteItem], planner: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for item in items:
        key, data = item.index.fqn, item.tensor_data
        if data is None and not hasattr(planner, "lookup_object"):
            raise Unsupported(
                f'cannot save "{key}": the planner gives it only as a pickle; give the planner a '
                "lookup_object(index), as DefaultSavePlanner has"
            )
        if is_scattered(getattr(planner, "state_dict", {}).get(key)):
            raise Unsupported(
                f'cannot save "{key}": a planner takes its strided shard for one box; use '
                "DefaultSavePlanner itself, or Run.save"
            )
        value = planner.resolve_data(item) if data else planner.lookup_object(item.index)
        if data is None or data.chunk.sizes == data.size:
            values[key] = value
        else:
            pieces = values.setdefault(key, Pieces(tuple(data.size), value.dtype, []))
            pieces.boxes.append((tuple(data.chunk.offsets), value))
    return values


def _size_bytes(item: WriteItem) -> int:
    data = item.tensor_data
    return math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0
