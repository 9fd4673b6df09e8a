"""Copies tensors into non-contiguous layouts and oversized buffers.

The padding keeps a kernel that assumes the wrong strides from reading or writing out of bounds.
"""

import torch
from torch import Tensor

from jointscope.model.faults import Layout
from jointscope.record.step import noise_like

LAYOUTS: tuple[Layout, ...] = ("sliced", "transposed", "stride-0")
# A sliced gradient's strides are twice the dense ones, and a kernel may apply them to any tensor.
_PADDING_FACTOR = 2
_MARGIN = 1024


def padded_copy(tensor: Tensor, strides: tuple[int, ...] | None = None, junk: bool = False) -> Tensor:
    """Keeps the strides, unless elements overlap. Not a view, so that a Function may mark it dirty."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return tensor.clone()
    if strides is None:
        strides = tensor.contiguous().stride() if 0 in tensor.stride() else tensor.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    size = _PADDING_FACTOR * max(extent, tensor.numel()) + _MARGIN
    buffer = torch.zeros(size, dtype=tensor.dtype, device=tensor.device)
    if junk:
        buffer = noise_like(buffer, seed=99)
    copy = buffer.new_empty(0).set_(buffer.untyped_storage(), 0, tensor.shape, strides)
    if 0 in strides and tensor.numel():
        buffer[0] = tensor.flatten()[0]
        return copy
    return copy.copy_(tensor)


def in_layout(layout: Layout, tensor: Tensor) -> Tensor:
    """The values of a dense `tensor`, with junk in the memory around them."""
    dense = tensor.stride()
    if layout == "stride-0":
        strides = (0,) * tensor.dim()
    elif layout == "transposed":
        strides = torch.empty(tensor.shape[::-1], device="meta").stride()[::-1]
    else:  # the left half of a tensor twice as wide, or every other element of a vector
        strides = (*(2 * stride for stride in dense[:-1]), 2 if tensor.dim() == 1 else 1)[: tensor.dim()]
    return padded_copy(tensor, strides, junk=True)
