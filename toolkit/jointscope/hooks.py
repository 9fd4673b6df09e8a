"""Ready-made `(pack, unpack)` pairs, for `js.compile(fn, saved=...)` and for eager code alike."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_true

from jointscope.internals.saved_hooks import is_traced
from jointscope.passes.hooks.offload import OFFLOAD
from jointscope.passes.hooks.precision import lossy

__all__ = ["bf16", "fp8", "int8", "offload"]

_FP8 = torch.float8_e4m3fn
_BLOCK = 64  # the fewest elements that share a scale
_MAX_ROW, _PIECE = 1024, 256  # fp8 splits longer rows into pieces, each with its own scale
_MAGNITUDE_BITS = 0x7FFFFFFF
_MASKED = -128  # stands for minus infinity in int8, as NaN does in fp8


def _pack_bf16(x: Tensor) -> Any:
    return x.bfloat16() if x.is_floating_point() and x.itemsize > 2 else x, x.dtype


def _unpack_bf16(packed: Any) -> Tensor:
    x, dtype = packed
    return x.to(dtype)  # type: ignore[no-any-return]


def _pack_fp8(x: Tensor) -> Any:
    if not _can_quantize(x):
        return x
    # With a scale for each short row, one pass over the tensor does it, and Inductor can fuse all of this.
    is_long = isinstance(width := x.shape[-1], int) and width > _MAX_ROW and width % _PIECE == 0
    rows = x.unflatten(-1, (-1, _PIECE)) if is_long else x
    counts = (n for n in range(1, rows.dim()) if guard_or_true(math.prod(rows.shape[-n:]) >= _BLOCK))
    # js.compile skips lossy hooks for tensors that may hold -inf, so only eager code pays for handling it.
    has_masks = not is_traced(x)
    finite = rows.masked_fill(rows == -math.inf, 0) if has_masks else rows
    scale = _scale(finite, list(range(-next(counts, rows.dim()), 0)), torch.finfo(_FP8).max)
    quantized = rows * scale.reciprocal()
    quantized = quantized.masked_fill(rows == -math.inf, math.nan) if has_masks else quantized
    return quantized.to(_FP8), scale, x.dtype, x.shape


def _unpack_fp8(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    quantized, scale, dtype, shape = packed
    restored = quantized.float()
    restored = restored if is_traced(restored) else restored.masked_fill(restored.isnan(), -math.inf)
    return (restored * scale).to(dtype).view(shape)  # type: ignore[no-any-return]


def _pack_int8(x: Tensor) -> Any:
    if not _can_quantize(x):
        return x
    count = (x.numel() + _BLOCK - 1) // _BLOCK
    blocks = torch.nn.functional.pad(x.flatten(), (0, count * _BLOCK - x.numel())).view(count, _BLOCK)
    scale = _scale(blocks.masked_fill(blocks == -math.inf, 0), [1], torch.iinfo(torch.int8).max)
    return (blocks * scale.reciprocal()).round().clamp_min(_MASKED).to(torch.int8), scale, x.dtype, x.shape


def _unpack_int8(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    quantized, scale, dtype, shape = packed
    restored = (quantized * scale).masked_fill(quantized == _MASKED, -math.inf)
    return restored.to(dtype).flatten()[: math.prod(shape)].view(shape)  # type: ignore[no-any-return]


def _can_quantize(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize > 1 and x.dim() > 0 and guard_or_true(x.numel() > 0)


def _scale(x: Tensor, dimensions: list[int], largest: float) -> Tensor:
    """The divisor that maps the largest magnitude along `dimensions` to `largest`."""
    # Non-negative floats sort like their bits, and an integer max is faster as it need not handle NaN.
    greatest = (x.float().view(torch.int32) & _MAGNITUDE_BITS).amax(dimensions, keepdim=True)
    return (greatest.view(torch.float32) / largest).clamp_min(torch.finfo().tiny)


bf16 = lossy((_pack_bf16, _unpack_bf16), allowed_error=0.01)
fp8 = lossy((_pack_fp8, _unpack_fp8), allowed_error=0.08)
int8 = lossy((_pack_int8, _unpack_int8), allowed_error=0.04)
offload = OFFLOAD
