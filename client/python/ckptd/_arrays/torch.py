"""Saves and restores torch tensors, on the CPU and on CUDA devices. Modules and optimizers are in
torch_objects.py, sharded tensors in torch_shards.py, sparse ones in torch_packed.py, and
subclasses that wrap other tensors in torch_wrappers.py."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._tree.classes import own_conversions
from .._tree.forms import Branch, Form, Items, Refusal, Scalar, Stateful, class_name, values_of
from .._tree.stored import Stored
from .base import Arrays, Backup, Landing, Layout, Memory, Shape, Source, slabs
from .torch_objects import module_form, optimizer_form, refusal_of_engine
from .torch_packed import packed_form, unpack

_PARAMETER = "torch.nn.Parameter"
_LAZY = "torch.nn.UninitializedParameter"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# ROCm builds call their devices "cuda" too, but libckpt speaks only to NVIDIA's driver.
_HAS_CUDA = torch.version.cuda is not None


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=64)
def _find_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Refusal(f'torch {torch.__version__} has no dtype {name}; load with arrays="numpy"')
    return dtype


@functools.lru_cache(maxsize=4096)
def _layout(dtype: torch.dtype, shape: Shape, strides: Shape | None) -> Layout:
    size = dtype.itemsize
    in_bytes = None if strides is None else tuple(stride * size for stride in strides)
    return Layout(_dtype_name(dtype), size, tuple(shape), in_bytes)


def memory_of(tensor: Tensor) -> Memory:
    """Describes a tensor's memory without copying it. `is_direct` must hold for the tensor."""
    strides = None if tensor.is_contiguous() else tensor.stride()
    stream = None if tensor.is_cpu else torch.cuda.current_stream(tensor.device).cuda_stream
    return _layout(tensor.dtype, tensor.shape, strides), tensor.data_ptr(), stream, tensor


def is_direct(tensor: Tensor) -> bool:
    """Whether libckpt can reach the tensor's values where they are."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.is_cpu or (_HAS_CUDA and tensor.is_cuda and tensor.is_contiguous())


def _made_direct(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise Refusal("it is on the meta device, and has no values")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.contiguous() if _HAS_CUDA and tensor.is_cuda else tensor.cpu()


def _overwrite(target: Tensor, source: Tensor) -> Tensor:
    with torch.inference_mode(target.is_inference()):
        target.detach().copy_(source)
    return target


def is_wrapper(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _uninitialized(tensor: Tensor) -> Form:
    """The parameter of a lazy module that has not run, and so has nothing to save."""
    return Scalar(None, _LAZY)


def _storage(storage: Any) -> Form:
    raise Refusal("it is a storage, which only pickle could rebuild; save a tensor")


def _generator(generator: torch.Generator) -> Stateful:
    return Stateful(
        lambda: {"state": generator.get_state()}, lambda state: generator.set_state(state["state"])
    )


class _Torch(Arrays):
    def form_for(self, value: Any) -> "Callable[[Any], Form | None] | None":
        from .torch_shards import is_sharded, sharded_form  # these modules import this one
        from .torch_wrappers import wrapper_form

        cls = type(value)
        if is_sharded(cls):
            return sharded_form
        if issubclass(cls, Tensor):
            if torch.nn.parameter.is_lazy(value):
                return _uninitialized
            return wrapper_form if is_wrapper(cls) else self._tensor
        if issubclass(cls, torch.UntypedStorage | torch.TypedStorage):
            return _storage
        if issubclass(cls, torch.utils.data.DataLoader) and not hasattr(value, "state_dict"):
            return lambda _: None  # pickle would save its whole dataset, and not its position
        if refusal := refusal_of_engine(cls):
            return refusal
        if issubclass(cls, torch.nn.Module):
            return module_form
        if issubclass(cls, torch.optim.Optimizer):
            return optimizer_form
        if cls is torch.dtype:
            return lambda dtype: Scalar(_dtype_name(dtype), "torch.dtype")
        if cls is torch.device:
            return lambda device: Scalar(str(device), "torch.device")
        return _generator if cls is torch.Generator else None

    def _tensor(self, tensor: Tensor) -> "Branch | Arrays":
        if tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested:
            return self
        return packed_form(tensor)

    def source(self, array: Any) -> Source:
        if (  # nearly every tensor of a state on the CPU, in as few calls as can be
            type(array) is Tensor
            and array.is_cpu
            and array.is_contiguous()
            and not (array.requires_grad or array.is_conj() or array.is_neg())
            and (address := array.data_ptr())
        ):
            layout = _layout(array.dtype, array.shape, None)
            return (layout, address, None, array), b"torch.Tensor", None
        notes: dict[str, Any] | None = None
        if array.requires_grad:
            notes = {"requires_grad": True}
        if not array.is_cpu:
            notes = {"device": str(array.device), **(notes or {})}
        memory = memory_of(array if is_direct(array) else _made_direct(array))
        if not memory[1] and array.numel():
            raise Refusal("its storage has been freed, or it has none")
        type_name = _PARAMETER.encode() if isinstance(array, Parameter) else b"torch.Tensor"
        return memory, type_name, notes

    def spec(self, like: Any) -> tuple[str, Shape]:
        layout = _layout(like.dtype, like.shape, None)
        return layout.dtype, layout.shape

    def identity(self, like: Any) -> Hashable:
        address, shape, strides = like.data_ptr(), like.shape, like.stride()
        broadcast = 0 in strides and any(
            size > 1 and not stride for size, stride in zip(shape, strides, strict=True)
        )
        if not address or broadcast:
            return None
        return like.device, address, like.dtype, shape, strides, like.is_conj(), like.is_neg()

    def backups(self, like: Any) -> list[Backup]:
        live = like.detach().as_subclass(Tensor)
        if not (live.is_conj() or live.is_neg()):  # torch cannot copy some of its rarer dtypes
            live = live.view(_INTEGERS.get(live.element_size(), live.dtype))

        def backup(slab: Tensor) -> Backup:
            def within(room: memoryview) -> Tensor:
                return torch.frombuffer(room, dtype=slab.dtype).view(slab.shape)

            is_stretch = slab.is_cpu and slab.is_contiguous() and is_direct(slab)
            return Backup(
                slab.nbytes,
                lambda room: within(room).copy_(slab),
                lambda room: _overwrite(slab, within(room)),
                slab.data_ptr() if is_stretch else None,
            )

        return [backup(each) for each in slabs(live)]

    def placement(self, like: Any) -> Hashable:
        return None if like is None or like.is_cpu or like.is_meta else like.device

    def moved(self, value: Any, like: Any) -> Any:
        return value.to(like.device) if isinstance(value, Tensor) and not like.is_meta else value

    def land(self, node: Stored, like: Any, in_place: bool) -> Landing:
        if in_place:
            target = like
        elif like is None:
            target = torch.empty(node.shape, dtype=self._dtype_of(node), device="cpu")
        else:  # keeps a layout such as channels_last
            plain = like.detach().as_subclass(Tensor)
            target = torch.empty_like(plain, device="cpu" if like.is_meta else None)
        if is_direct(target):
            return Landing([memory_of(target)], lambda: target, False, in_place)
        scratch = torch.empty(node.shape, dtype=target.dtype, device="cpu")
        return Landing([memory_of(scratch)], lambda: _overwrite(target, scratch), True, in_place)

    @staticmethod
    def _dtype_of(node: Stored) -> torch.dtype:
        dtype = _find_dtype(node.dtype)
        if dtype.itemsize != node.element_size or node.dtype.startswith(("qint", "quint")):
            raise Refusal(f'torch has no plain {node.dtype} tensors; load with arrays="numpy"')
        return dtype

    def dress(self, array: Any, node: Stored, like: Any) -> Any:
        if like is None:
            is_parameter = node.type == _PARAMETER
            requires_grad = bool(node.notes.get("requires_grad"))
        else:
            is_parameter, requires_grad = isinstance(like, Parameter), like.requires_grad
            if not is_parameter and type(like) is not Tensor:
                array = array.as_subclass(type(like))
        if requires_grad and not (array.is_floating_point() or array.is_complex()):
            requires_grad = False
        if is_parameter:
            return Parameter(array, requires_grad)
        return array.detach().requires_grad_() if requires_grad else array

    def filled(self, like: Any, number: Any) -> Any:
        return torch.full_like(like, number, device="cpu" if like.is_meta else None)

    def revive(self, node: Stored, content: Any) -> Any:
        if node.type == "torch.dtype":
            return _find_dtype(content.removeprefix("torch."))
        if node.type == "torch.device":
            return torch.device(content)
        if node.type == _LAZY:
            return torch.nn.UninitializedParameter()
        if node.type == "torch.Size":
            return torch.Size(values_of(content))
        return unpack(dict(content))

    def maker(self, name: str) -> Callable[[Items], Any] | None:
        """Wrappers, and the enums and dataclasses in their attributes. Libraries such as torchao
        list those for torch.load(weights_only=True)."""
        from .torch_wrappers import wrapper_maker

        for cls in torch.serialization.get_safe_globals():
            named = isinstance(cls, type) and class_name(cls) == name
            if named and (from_fields := own_conversions(cls)[1]):
                return lambda items: from_fields(dict(items))
        return wrapper_maker(name)


ARRAYS = _Torch()
