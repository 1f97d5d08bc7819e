"""Sparse and quantized tensors, which are stored as the plain tensors that they are made of."""

from typing import Any

import torch
from torch import Tensor

from .._native.library import OBJECT
from .._tree.forms import Branch, Items, Refusal

_BY_ROWS = ("sparse_csr", "sparse_bsr")
_BY_COLUMNS = ("sparse_csc", "sparse_bsc")


def packed_form(tensor: Tensor) -> Branch:
    if tensor.is_nested:
        raise Refusal("it is a nested tensor; save the list that unbind() gives")
    layout = str(tensor.layout).removeprefix("torch.")
    fields = _fields(tensor.detach(), "quantized" if tensor.is_quantized else layout)

    def rebuild(items: Items) -> Tensor:
        made = unpack(dict(items)).to(tensor.device)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(made, tensor.requires_grad)
        return made

    spec = f"{fields['layout']} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    items = list(fields.items())
    return Branch(OBJECT, "torch.Tensor", items, rebuild, notes={"spec": spec}, whole=True)


def _fields(tensor: Any, layout: str) -> dict[str, Any]:
    fields: dict[str, Any] = {"layout": layout, "shape": tuple(tensor.shape)}
    if layout == "sparse_coo":
        fields |= {"indices": tensor._indices(), "coalesced": tensor.is_coalesced()}
        return fields | {"values": tensor._values()}
    if layout in _BY_ROWS:
        fields |= {"compressed": tensor.crow_indices(), "indices": tensor.col_indices()}
        return fields | {"values": tensor.values()}
    if layout in _BY_COLUMNS:
        fields |= {"compressed": tensor.ccol_indices(), "indices": tensor.row_indices()}
        return fields | {"values": tensor.values()}
    if layout != "quantized" or tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise Refusal(f"it is a {layout} tensor of {tensor.dtype}; convert it to a plain one")
    fields["values"] = tensor.int_repr()
    if tensor.qscheme() == torch.per_tensor_affine:
        return fields | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return fields | {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def unpack(fields: dict[str, Any]) -> Tensor:
    """Rebuilds the tensor. Indices are checked, because torch would follow bad ones out of
    bounds."""
    layout, shape, values = fields["layout"], fields["shape"], fields["values"]
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            fields["indices"],
            values,
            shape,
            is_coalesced=fields["coalesced"],
            check_invariants=True,
        )
    if layout in _BY_ROWS + _BY_COLUMNS:
        return torch.sparse_compressed_tensor(
            fields["compressed"],
            fields["indices"],
            values,
            shape,
            layout=getattr(torch, layout),
            check_invariants=True,
        )
    scale, zero_point = fields["scale"], fields["zero_point"]
    if "axis" in fields:
        return torch._make_per_channel_quantized_tensor(values, scale, zero_point, fields["axis"])
    return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)
