"""The forms of torch's modules and optimizers, and the templates that a checkpoint must fit.

An optimizer has no state before its first step, so its own state_dict() cannot serve as the
template. The template is built here from its parameters and from what the checkpoint holds."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from .._native.library import BOOL, FLOAT, INT, NONE, OBJECT, TENSOR
from .._tree.forms import EVERY_KEY, Open, Pending, Refusal, Room, Stateful, Unfit
from .._tree.stored import Stored
from .._tree.undo import snapshot

# Options that do not tell one kind of optimizer from another.
_COMMON_OPTIONS = {
    *("params", "param_names", "lr", "eps", "weight_decay", "momentum", "maximize"),
    *("foreach", "fused", "capturable", "differentiable"),
}


_DEEPSPEED_WAY = (
    "call ckptd.deepspeed.attach(engine, run), and use the engine's save_checkpoint and "
    "load_checkpoint"
)

# Wrappers whose names are in a submodule's path, and not in the keys of its state.
_UNNAMED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def refusal_of_engine(cls: type) -> Callable[[Any], NoReturn] | None:
    """A function that raises Refusal, if `cls` is a DeepSpeed class whose state_dict() is only a
    part of its state; otherwise None."""
    names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("deepspeed.")}
    if not names & {"DeepSpeedEngine", "DeepSpeedOptimizer"}:
        return None

    def refuse(value: Any) -> NoReturn:
        raise Refusal(
            f"DeepSpeed keeps weights and optimizer state that the state_dict() and "
            f"load_state_dict() of a {cls.__name__} do not reach; {_DEEPSPEED_WAY}"
        )

    return refuse


def module_form(module: torch.nn.Module) -> Stateful:
    for name, parameter in module.named_parameters() if "deepspeed" in sys.modules else ():
        if hasattr(parameter, "ds_numel") and parameter.ds_numel > parameter.numel():
            raise Refusal(
                f"{name} is a placeholder for weights that DeepSpeed has partitioned; "
                f"{_DEEPSPEED_WAY}"
            )
    # FSDP1 gathers or describes the shards only when state_dict() passes through its wrapper.
    unwrapped = (p for name, p in module.named_parameters() if "_fsdp_wrapped_module" not in name)
    return Stateful(
        module.state_dict,
        module.load_state_dict,
        functools.partial(_module_expects, module),
        rigid=True,
        is_shard=lambda: _are_fsdp1_slices(unwrapped),
        parameters=lambda: module.named_parameters(remove_duplicate=False),
        converts=functools.partial(_converting_prefixes, module),
        snapshot=functools.partial(_module_snapshot, module),
    )


def _converting_prefixes(root: torch.nn.Module, stored: Stored) -> tuple[str, ...]:
    """The prefixes of the submodules that have loading code of their own. Hooks of
    torch.distributed change no value, and torch's layers convert only from an older version."""
    if _is_foreign(root.load_state_dict):
        return EVERY_KEY
    metadata, prefixes = stored.notes.get("_metadata"), []
    for name, module in root.named_modules(remove_duplicate=False):
        saved = metadata.get(name) if isinstance(metadata, dict) else None
        older = isinstance(saved, dict) and saved.get("version", module._version) != module._version
        loader = type(module)._load_from_state_dict
        hooks = (
            *module._load_state_dict_pre_hooks.values(),
            *module._load_state_dict_post_hooks.values(),
        )
        overrides = loader is not torch.nn.Module._load_from_state_dict
        if older and overrides or any(map(_is_foreign, (loader, *hooks))):
            parts = [part for part in name.split(".") if part and part not in _UNNAMED]
            prefixes.append("".join(f"{part}." for part in parts))
    return tuple(prefixes)


def _is_foreign(function: Any) -> bool:
    while inner := getattr(function, "hook", None) or getattr(function, "func", None):
        function = inner
    module = str(getattr(function, "__module__", ""))
    return not module.startswith(("torch.nn.modules.", "torch.distributed."))


def _module_snapshot(root: torch.nn.Module) -> Callable[[], None]:
    """A module may add, replace or resize its tensors as it loads, and a lazy one makes them."""
    modules = list(root.modules())
    put_back = snapshot(
        [d for m in modules for d in (vars(m), m._parameters, m._buffers, m._modules)]
    )
    tensors = (*root.parameters(), *root.buffers())
    before = [(t, type(t), t.data) for t in tensors if type(t.data) is Tensor or is_lazy(t)]

    def rewind() -> None:
        put_back()
        for tensor, cls, data in before:
            if type(tensor) is not cls or not is_lazy(tensor) and tensor.shape != data.shape:
                tensor.data, tensor.__class__ = data, cls

    return rewind


def _are_fsdp1_slices(parameters: Iterable[Tensor]) -> bool:
    """Whether the parameters are FSDP1's slices. They look like plain tensors, but each rank holds
    a different part of the weights."""
    if "torch.distributed.fsdp" not in sys.modules or not torch.distributed.is_initialized():
        return False
    return torch.distributed.get_world_size() > 1 and any(
        hasattr(each, "_fsdp_flattened") or hasattr(each, "_is_flat_param") for each in parameters
    )


def _module_expects(module: torch.nn.Module, state: Any, stored: Stored) -> Any:
    if "deepspeed" in sys.modules and any(hasattr(p, "_hp_mapping") for p in module.parameters()):
        raise Refusal(
            "DeepSpeed's next step would overwrite its weights from a master copy; restore it "
            f"before deepspeed.initialize, or {_DEEPSPEED_WAY}"
        )
    expected, prefixes = copy.copy(state), _converting_prefixes(module, stored)
    fields = {field.name: field for field in stored.children}
    weights = (
        {p.data_ptr() for p in module.parameters() if type(p) is Parameter} if prefixes else ()
    )
    for key, value in state.items():
        if key.endswith("_extra_state") or is_lazy(value):
            expected[key] = Open(value)
        elif isinstance(value, Tensor) and value.is_meta:
            raise Refusal(f"{key} is on the meta device; call to_empty(device=...) on the module")
        elif (
            key.startswith(prefixes)
            and key in fields
            and _is_plain(value)
            and _fits(value, fields[key])
        ):
            # The module's code may swap or transpose what it is given, so that must not be its own
            # tensors. Weights pass through the host, since a device may lack room for two copies.
            device = "cpu" if value.data_ptr() in weights else None
            expected[key] = Room(torch.empty_like(value, device=device), replaces=value)
    return expected


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_quantized


def optimizer_form(optimizer: Optimizer) -> Stateful:
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    if isinstance(optimizer, zero):
        return _zero_form(optimizer)
    groups = getattr(optimizer, "param_groups", [])  # a wrapper may have none
    return Stateful(
        optimizer.state_dict,
        functools.partial(_load_optimizer, optimizer),
        functools.partial(_optimizer_expects, optimizer),
        is_shard=lambda: _are_fsdp1_slices(p for group in groups for p in group["params"]),
        groups=groups,
        ordered=isinstance(optimizer, torch.optim.LBFGS),
        converts=lambda _: EVERY_KEY if _has_own_loader(optimizer) else (),
    )


def _has_own_loader(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict or bool(
        optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def _zero_form(zero: Any) -> Stateful:
    """The state_dict() of a ZeroRedundancyOptimizer is whatever was last consolidated, however
    long ago. So each rank saves the optimizer that steps its own parameters."""
    local = getattr(zero, "optim", None)
    if not isinstance(local, Optimizer):
        raise Refusal("with overlap_with_ddp, a ZeroRedundancyOptimizer does not give its state")
    form = optimizer_form(local)

    def get() -> Any:
        zero._sync_param_groups(zero.param_groups, local.param_groups)  # as its step() does
        return local.state_dict()

    def restore(state: Any) -> None:
        _load_optimizer(local, state)
        zero._sync_param_groups(local.param_groups, zero.param_groups)

    form.get, form.set, form.is_shard = get, restore, lambda: zero.world_size > 1
    return form


def _is_usual(optimizer: Optimizer, state: Any) -> bool:
    """Whether the state is laid out as Optimizer.state_dict does it."""
    try:
        counts = [len(group["params"]) for group in state["param_groups"]]
        return isinstance(state["state"], dict) and counts == [
            len(group["params"]) for group in optimizer.param_groups
        ]
    except (KeyError, TypeError):
        return False


def _load_optimizer(optimizer: Optimizer, state: Any) -> None:
    optimizer.load_state_dict(state)
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return
    # load_state_dict casts all state to its parameter's dtype, which would spoil the fp32 moments
    # of bf16 weights, so the saved tensors are put back.
    hooked = _has_own_loader(optimizer)
    for group, saved in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        for parameter, index in zip(group["params"], saved["params"], strict=False):
            for name, value in state.get("state", {}).get(index, {}).items():
                loaded = optimizer.state[parameter].get(name)
                both = isinstance(value, Tensor) and isinstance(loaded, Tensor)
                cast = both and name != "step" and loaded.dtype != value.dtype
                if cast and (not hooked or torch.equal(value.to(loaded), loaded)):
                    optimizer.state[parameter][name] = value.to(loaded.device)


def _optimizer_expects(optimizer: Optimizer, state: Any, stored: Stored) -> Any:
    groups, entries = stored.child("param_groups"), stored.child("state")
    if (
        not _is_usual(optimizer, state)
        or groups is None
        or entries is None
        or stored.partial
        and (groups.partial or entries.partial)
    ):
        return state
    indexes = [(group.child("params") or group).as_data() for group in groups.children]
    counts = [len(group["params"]) for group in optimizer.param_groups]
    if [len(each or ()) for each in indexes] != counts:
        there = [len(each or ()) for each in indexes]
        return Unfit(state, f"groups of {there} parameters in the checkpoint, of {counts} here")
    if groups.children and (options := _foreign_options(optimizer, groups.children[0])):
        other = f"another kind of optimizer, with {', '.join(options)},"
        return Unfit(state, f"{other} in the checkpoint, {type(optimizer).__name__} here")

    by_index = {str(entry.name): entry for entry in entries.children}  # DCP makes keys text
    expected = state | {"state": {}, "param_groups": []}
    for live, packed, saved, group_indexes in zip(
        optimizer.param_groups, state["param_groups"], groups.children, indexes, strict=True
    ):
        expected["param_groups"].append(_group_expects(packed, saved))
        samples: dict[Any, dict[str, Any] | None] = {}
        for parameter, index in zip(live["params"], group_indexes, strict=True):
            entry = by_index.get(str(index))
            if entry and is_lazy(parameter):  # it has no shape until its module has loaded
                expected["state"][index] = Open()
            elif entry:
                kind = (parameter.dim(), parameter.dtype)
                if kind not in samples:
                    samples[kind] = _sample_state(optimizer, live, saved, *kind)
                own = optimizer.state.get(parameter, {})
                expected["state"][index] = _entry_expects(parameter, own, samples[kind], entry)
    return expected


def _foreign_options(optimizer: Optimizer, saved: Stored) -> list[str]:
    """The options of a saved group which show that another kind of optimizer saved it.

    Torch releases and schedulers add options, so an unknown option alone proves nothing. The group
    must also have none of the options that are particular to this optimizer."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return []
    own = set(optimizer.defaults) - _COMMON_OPTIONS
    there = {str(option.name) for option in saved.children} - _COMMON_OPTIONS
    if not own or own & there:
        return []
    return sorted(there.difference(optimizer.param_groups[0]))


def _group_expects(group: dict[str, Any], saved: Stored) -> dict[str, Any]:
    """The template for a param_group. Torch releases and schedulers add options, so an option that
    the checkpoint lacks keeps its present value."""
    expected: dict[str, Any] = {name: Open(value) for name, value in group.items()}
    for option in saved.children:
        own = group.get(option.name)
        in_place = isinstance(own, Tensor) and option.kind == TENSOR
        expected[option.name] = own if in_place else Open(own)
    return expected


def _sample_shape(dims: int) -> tuple[int, ...]:
    return (2,) * min(dims, 4) + (1,) * (dims - 4)


def _sample_state(
    optimizer: Optimizer, group: dict[str, Any], saved: Stored, dims: int, dtype: torch.dtype
) -> dict[str, Any] | None:
    """The state that this torch version keeps for a parameter, found by stepping a new optimizer of
    the same class on a tiny parameter. None if that fails, or if the class is not torch's own and
    so could do anything in its step."""
    cls = type(optimizer)
    if not cls.__module__.startswith("torch.optim."):
        return None
    options = group | {o.name: o.value for o in saved.children if o.kind in (BOOL, INT, FLOAT)}
    options = {k: v.item() if isinstance(v, Tensor) else v for k, v in options.items()}
    options |= {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
    options.pop("param_names", None)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parameter = torch.ones(_sample_shape(dims), dtype=dtype, device="cpu")
            parameter.grad = torch.ones_like(parameter)
            twin = cls([parameter])  # type: ignore[call-arg]
            twin.param_groups[0].update(options, params=[parameter])
            twin.step()
    except Exception:  # LBFGS wants a closure, and SparseAdam sparse gradients
        return None
    return dict(twin.state[parameter])


def _entry_expects(
    parameter: Tensor, own: dict[str, Any], sample: dict[str, Any] | None, saved: Stored
) -> Any:
    if not saved.children or not isinstance(own, dict):
        return Open(own)
    fields = {field.name: field for field in saved.children}
    if sample is None:
        return {
            name: _room(parameter, own.get(name), field, field.shape == parameter.shape != ())
            for name, field in fields.items()
        } | {name: value for name, value in own.items() if name not in fields}
    expected: dict[str, Any] = {n: Open() for n, field in fields.items() if field.kind == NONE}
    for name, example in sample.items():
        field = fields.get(name)
        is_tensor = isinstance(example, Tensor)
        as_parameter = is_tensor and example.shape == _sample_shape(parameter.dim()) != ()
        if field and field.kind == NONE:
            continue
        if field and (not as_parameter or field.kind == OBJECT):
            expected[name] = _room(parameter, own.get(name), field, False)
        elif field and _fits(parameter, field):
            expected[name] = _room(parameter, own.get(name), field, True)
        else:  # a difference to report, and what a lenient load falls back on
            like = parameter if as_parameter else example
            expected[name] = own[name] if name in own else torch.zeros_like(like)
            if field:
                expected[name] = Pending(expected[name], functools.partial(_fits, parameter, field))
    return {name: expected[name] for name in (*fields, *expected) if name in expected}


def _fits(tensor: Tensor, field: Stored) -> bool:
    return (
        field.kind == TENSOR
        and field.shape == tensor.shape
        and f"torch.{field.dtype}" == str(tensor.dtype)
    )


def _room(parameter: Tensor, own: Any, field: Stored, as_parameter: bool) -> Any:
    """The template for one field of an optimizer's state: the optimizer's own tensor if it fits, a
    new tensor on the parameter's device if `as_parameter`, or else whatever is stored."""
    if isinstance(own, Tensor) and _fits(own, field):
        return own
    from .torch_shards import LOCAL_TYPE, Local  # that module imports this one, through torch.py

    if field.type == LOCAL_TYPE and hasattr(parameter, "placements"):
        return Local(parameter, Open(getattr(own, "_local_tensor", None)))
    dtype = vars(torch).get(field.dtype)
    if as_parameter and field.kind == TENSOR and isinstance(dtype, torch.dtype):
        # A wrapper, such as a float8 weight, may keep its class in empty_like. Optimizers use
        # zeros_like, so that gives the class that they expect.
        new = torch.empty_like if type(parameter) is Parameter else torch.zeros_like
        return Room(new(parameter, dtype=dtype))
    return Open(own)
