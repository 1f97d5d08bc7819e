"""The state of a sharded model and its optimizers, by name, with no copy and no collective.

FSDP1 joins parameters into a flat one, and gives each rank a stretch of that. Its own state dicts
gather every parameter on every rank and cut it up again, which costs many copies. Here a stretch is
described as the boxes of the parameters that it covers, so the checkpoint still has whole tensors,
and fits any world size. A DTensor, as in FSDP2 and tensor parallelism, needs no such help."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import clean_tensor_name

from .._arrays.base import Shape
from .._arrays.torch_shards import Pieces, _pieces, is_sharded, land_box
from .._native.library import TENSOR
from .._tree.read import Reader, resolve
from .._tree.stored import Stored
from ..errors import Mismatch, Unsupported
from .base import replaced
from .peers import Peers

_HOOKS = (
    *("_state_dict_pre_hooks", "_state_dict_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class _Stretch(NamedTuple):
    """The consecutive elements of one parameter that this rank holds."""

    shape: Shape  # of the whole parameter
    start: int  # in the flattened parameter
    length: int
    offset: int  # in the local tensor that holds them

    def pieces(self, local: Tensor) -> Pieces:
        elements = local.detach().view(-1)[self.offset : self.offset + self.length]
        return Pieces(self.shape, local.dtype, list(_boxes(self.shape, self.start, elements)))


def _boxes(shape: Shape, start: int, elements: Tensor) -> Iterator[tuple[Shape, Tensor]]:
    """Cuts elements into the end of a row, whole rows and the beginning of a row, and likewise
    within those two rows."""
    if not shape and len(elements):
        yield (), elements.view(())
    row_size = math.prod(shape[1:])
    while shape and len(elements):
        row, within = divmod(start, row_size)
        if within or len(elements) < row_size:
            taken = min(len(elements), row_size - within)
            for corner, box in _boxes(shape[1:], within, elements[:taken]):
                yield (row, *corner), box.unsqueeze(0)
        else:
            taken = len(elements) // row_size * row_size
            yield (row, *[0] * len(shape[1:])), elements[:taken].view(-1, *shape[1:])
        start, elements = start + taken, elements[taken:]


def check_torch() -> None:
    """Raises Unsupported if FSDP1 no longer says where a rank's stretches lie."""
    from torch.distributed.fsdp import _flat_param

    fields = getattr(getattr(_flat_param, "_ShardParamInfo", None), "_fields", ())
    if not {"offset_in_shard", "numel_in_shard", "intra_param_start_idx"}.issubset(fields):
        raise Unsupported(f"ckptd does not fit the FSDP of torch {torch.__version__}")


def _stretches(model: torch.nn.Module) -> Iterator[tuple[Any, int, str, _Stretch]]:
    """For each parameter under FSDP1: its flat parameter's handle, its index there, its name, and
    its stretch within this rank's shard of the flat parameter."""
    for prefix, module in model.named_modules():
        if isinstance(module, FullyShardedDataParallel) and (handle := module._handle):
            flat = handle.flat_param
            for index, info in enumerate(flat._shard_param_infos):
                place = info.intra_param_start_idx, info.numel_in_shard, info.offset_in_shard
                name = clean_tensor_name(f"{prefix}.{flat._fqns[index]}".lstrip("."))
                stretch = _Stretch(tuple(flat._shapes[index]), *(each or 0 for each in place))
                yield handle, index, name, stretch


def flat_weights(model: torch.nn.Module) -> dict[str, Any] | None:
    """The state dict of a model under FSDP1, with Pieces for its parameters. None if state_dict()
    does not hand out each parameter as it is; FSDP must then gather them."""
    pieces, handles = {}, set()
    for handle, index, _, stretch in _stretches(model):
        if not handle._use_orig_params:
            return None
        if handle not in handles:  # an optimizer may have given a parameter other memory
            handles.add(handle)
            handle._writeback_orig_params()
        flat = handle.flat_param
        name, owner, _ = flat._param_infos[index]
        pieces[id(getattr(owner, name))] = stretch.pieces(getattr(flat, "_local_shard", flat))
    with _without_gathering(model):
        state = model.state_dict(keep_vars=True)
    if not pieces.keys() <= set(map(id, state.values())):
        return None
    return {clean_tensor_name(key): pieces.get(id(value), value) for key, value in state.items()}


def load_flat_weights(model: torch.nn.Module, state: dict[str, Any], strict: bool) -> None:
    """Loads a state whose Pieces are those of `flat_weights`, and so are in place already."""
    with _without_gathering(model):
        own = model.state_dict(keep_vars=True)
        keys = {clean_tensor_name(key): key for key in own}
        given = copy.copy(own)  # with its _metadata
        given.clear()
        for name, value in state.items():
            given[keys.get(name, name)] = own[keys[name]] if isinstance(value, Pieces) else value
        model.load_state_dict(given, strict)


@contextlib.contextmanager
def _without_gathering(model: torch.nn.Module) -> Iterator[None]:
    """Takes the state dict hooks off FSDP1's wrappers. The modules within keep theirs."""
    with contextlib.ExitStack() as stack:
        for wrapper in FullyShardedDataParallel.fsdp_modules(model):
            stack.enter_context(replaced(wrapper, **{name: {} for name in _HOOKS}))
        yield


def _contents(model: torch.nn.Module) -> dict[Tensor, dict[str, _Stretch | None]]:
    """For each tensor that an optimizer may have, the parameters in it, named as torch's own
    loaders expect. The stretch is None where FSDP1 has not flattened the parameter."""
    flattened: dict[Tensor, dict[str, _Stretch | None]] = {}
    for handle, index, name, stretch in _stretches(model):
        if handle._use_orig_params:
            flattened[handle.flat_param._params[index]] = {name: stretch._replace(offset=0)}
        else:
            flattened.setdefault(handle.flat_param, {})[name] = stretch
    plain: dict[Tensor, dict[str, _Stretch | None]] = {
        parameter: {clean_tensor_name(name).replace("_orig_mod.", ""): None}
        for name, parameter in model.named_parameters()
    }
    return plain | flattened


def _groups(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> list[list[tuple[Tensor, dict[str, _Stretch | None]]]]:
    """A parameter that is not the model's is named by its place in the optimizer."""
    contents = _contents(model)
    return [
        [(each, contents.get(each, {f"{g}.{i}": None})) for i, each in enumerate(group["params"])]
        for g, group in enumerate(optimizer.param_groups)
    ]


def _is_elementwise(key: object, value: object, shape: Shape) -> bool:
    """Whether an optimizer's value has one element for each of a parameter with `shape`."""
    return getattr(value, "shape", None) == shape and key != "step"


def _outline(value: Any) -> Any:
    if isinstance(value, Pieces):
        return Pieces(value.shape, value.dtype, [])
    return value.cpu() if torch.is_tensor(value) else value


def optimizer_state(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, peers: Peers | None = None
) -> dict[str, Any]:
    """As `optimizer.state_dict()`, with the parameters' names in the place of their numbers.

    FSDP1 needs `peers`, and the call is then collective. A rank has no state for a parameter that
    lies wholly on others, yet `ckpt get` writes the file that the first rank has described."""
    numbered = optimizer.state_dict()
    state, groups, outlines = {}, [], {}
    for group, members in zip(numbered["param_groups"], _groups(model, optimizer), strict=True):
        groups.append(group | {"params": [name for _, within in members for name in within]})
        for number, (parameter, within) in zip(group["params"], members, strict=True):
            for name, stretch in within.items() if number in numbered["state"] else ():
                if stretch and not stretch.length:
                    continue  # other ranks hold all of this parameter
                state[name] = dict(numbered["state"][number])
                for key, value in state[name].items():
                    if stretch and _is_elementwise(key, value, parameter.shape):
                        state[name][key] = stretch.pieces(value)
                if peers and not peers.is_first and stretch and stretch.start == 0:
                    outlines[name] = {key: _outline(each) for key, each in state[name].items()}
    for others in peers.to_first(outlines) if peers else ():
        state = others | state
    return {"state": state, "param_groups": groups}


class Loading:
    """Reads only this rank's shards. Its methods give functions to call once the Reader has
    read."""

    def __init__(self, reader: Reader, name: object) -> None:
        self._reader, self._name = reader, name
        self._conversions: list[tuple[Tensor, Tensor]] = []

    def weights(self, stored: Stored, own: dict[str, Any]) -> Callable[[], dict[str, Any]]:
        """`own` is the model's sharded state dict. The result has the checkpoint's keys, so that
        `load_state_dict` judges those that are missing or unexpected."""
        made = {node.name: self._value(node, own.get(node.name)) for node in stored.children}
        state = copy.copy(own)  # with its _metadata
        state.clear()

        def finish() -> dict[str, Any]:
            for box, room in self._conversions:
                box.copy_(room)
            state.update({key: each() for key, each in made.items()})
            return state

        return finish

    def optimizer(
        self, stored: Stored, model: torch.nn.Module, optimizer: torch.optim.Optimizer
    ) -> Callable[[], dict[str, Any]]:
        """The result is for `optimizer.load_state_dict`."""
        children = {node.name: node for node in stored.children}
        saved = {node.name: node for node in children["state"].children}
        groups = self._reader.value(children["param_groups"])
        outlines = children["param_groups"].as_data()
        own = _groups(model, optimizer)
        names = [[name for _, within in members for name in within] for members in own]
        keys = self._pair(names, [outline["params"] for outline in outlines])
        made: dict[int, dict[Any, Callable[[], Any]]] = {}
        for number, (parameter, within) in enumerate(each for members in own for each in members):
            for name, stretch in within.items():
                if keys[name] in saved and (not stretch or stretch.length):
                    fields = made.setdefault(number, {})
                    self._fields(fields, saved[keys[name]], parameter, stretch)

        def finish() -> dict[str, Any]:
            state = {n: {key: each() for key, each in own.items()} for n, own in made.items()}
            numbers = iter(range(sum(map(len, own))))
            numbered = [
                group | {"params": [next(numbers) for _ in members]}
                for group, members in zip(resolve(groups), own, strict=True)
            ]
            return {"state": state, "param_groups": numbered}

        return finish

    def _pair(self, own: list[list[str]], saved: list[list[Any]]) -> dict[str, Any]:
        """The checkpoint's key for each name. A model that was not sharded has numbers there."""
        keys: dict[str, Any] = {}
        for names, theirs in zip(own, saved, strict=False):
            if all(isinstance(key, int) for key in theirs) and len(names) == len(theirs):
                keys |= dict(zip(names, theirs, strict=True))
            elif set(names) == set(theirs):
                keys |= {name: name for name in names}
        if len(own) != len(saved) or any(name not in keys for names in own for name in names):
            raise Mismatch(
                f"the optimizer in {self._name} has other parameter groups than this one"
            )
        return keys

    def _fields(
        self, fields: dict[Any, Any], stored: Stored, parameter: Tensor, stretch: _Stretch | None
    ) -> None:
        """Adds one parameter's state to `fields`, which all within a flat parameter share."""
        whole = stretch.shape if stretch else parameter.shape
        for node in stored.children:
            if node.kind != TENSOR or not _is_elementwise(node.name, node, whole):
                fields[node.name] = self._value(node, None)
                continue
            if node.name not in fields:
                room = torch.zeros_like(parameter, dtype=getattr(torch, node.dtype))
                fields[node.name] = lambda room=room: room
            room = fields[node.name]()
            self._fill(node, stretch.pieces(room) if stretch else room)

    def _value(self, node: Stored, like: Any) -> Callable[[], Any]:
        """A tensor goes into `like` if that is sharded. Anything else is read whole."""
        if node.kind == TENSOR and is_sharded(type(like)):
            self._fill(node, like)
            return lambda: like
        value = self._reader.value(node)
        return lambda: resolve(value)

    def _fill(self, node: Stored, target: Any) -> None:
        """Converts the dtype if need be, as `load_state_dict` does."""
        shape, dtype = tuple(target.shape), getattr(torch, node.dtype)
        if shape != node.shape:
            raise Mismatch(
                f'"{node.name}" is {list(node.shape)} in {self._name}, and {list(shape)} here',
                changed=[str(node.name)],
            )
        boxes = _pieces(target).boxes if is_sharded(type(target)) else [((0,) * len(shape), target)]
        for start, box in boxes:
            room = box if box.dtype == dtype else torch.empty_like(box, dtype=dtype)
            self._reader.land(node, land_box(node, start, room))
            self._conversions += [] if room is box else [(box, room)]
