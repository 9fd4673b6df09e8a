"""Tensors with room to spare, so that a kernel with a wrong idea of their strides stays in its buffer."""

import torch
from torch import Tensor

from jointscope.model.faults import Layout
from jointscope.record.step import noise_like

LAYOUTS: tuple[Layout, ...] = ("sliced", "transposed", "stride-0")
# A sliced gradient's strides are twice the dense ones, and a kernel may apply them to any tensor.
_ROOM, _MARGIN = 2, 1024


def roomy_copy(tensor: Tensor, strides: tuple[int, ...] | None = None, junk: bool = False) -> Tensor:
    """Keeps the strides, unless elements overlap. Not a view, so that a Function may mark it dirty."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return tensor.clone()
    if strides is None:
        strides = tensor.contiguous().stride() if 0 in tensor.stride() else tensor.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    buffer = torch.zeros(
        _ROOM * max(extent, tensor.numel()) + _MARGIN, dtype=tensor.dtype, device=tensor.device
    )
    if junk:
        buffer = noise_like(buffer, seed=99)
    copy = buffer.new_empty(0).set_(buffer.untyped_storage(), 0, tensor.shape, strides)
    if 0 in strides and tensor.numel():
        buffer[0] = tensor.flatten()[0]
        return copy
    return copy.copy_(tensor)


def values_for(layout: Layout, tensor: Tensor) -> Tensor:
    """Dense values that `layout` can hold."""
    return torch.full_like(tensor, 1.5) if layout == "stride-0" else tensor


def in_layout(layout: Layout, tensor: Tensor) -> Tensor:
    """The values of a dense `tensor`, with junk in the memory around them."""
    dense = tensor.stride()
    if layout == "stride-0":
        strides = (0,) * tensor.dim()
    elif layout == "transposed":
        strides = torch.empty(tensor.shape[::-1], device="meta").stride()[::-1]
    else:  # the left half of a tensor twice as wide, or every other element of a vector
        strides = (*(2 * stride for stride in dense[:-1]), 2 if tensor.dim() == 1 else 1)[: tensor.dim()]
    return roomy_copy(tensor, strides, junk=True)
