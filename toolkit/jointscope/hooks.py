"""Ready-made `(pack, unpack)` pairs, for `js.compile(fn, saved=...)` and for eager code alike."""

import math
from typing import Any

import torch
from torch import Tensor

from jointscope.internals import transfers
from jointscope.passes.hooks import lossy

__all__ = ["bf16", "fp8", "int8", "offload"]

_FP8 = torch.float8_e4m3fn
_BLOCK = 64  # elements that share a scale, at the least


@lossy
def _pack_bf16(x: Tensor) -> Any:
    return x.bfloat16() if x.is_floating_point() and x.itemsize > 2 else x, x.dtype


def _unpack_bf16(packed: Any) -> Tensor:
    x, dtype = packed
    return x.to(dtype)  # type: ignore[no-any-return]


@lossy
def _pack_fp8(x: Tensor) -> Any:
    if not _can_shrink(x):
        return x
    # A scale for each row needs no second pass over the tensor, so Inductor can fuse all of this.
    count = next((n for n in range(1, x.dim()) if math.prod(x.shape[-n:]) >= _BLOCK), x.dim())
    scale = _scale(x, list(range(-count, 0)), torch.finfo(_FP8).max)
    return (x * scale.reciprocal()).to(_FP8), scale, x.dtype


def _unpack_fp8(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    small, scale, dtype = packed
    return (small.float() * scale).to(dtype)  # type: ignore[no-any-return]


@lossy
def _pack_int8(x: Tensor) -> Any:
    if not _can_shrink(x):
        return x
    count = (x.numel() + _BLOCK - 1) // _BLOCK
    blocks = torch.nn.functional.pad(x.flatten(), (0, count * _BLOCK - x.numel())).view(count, _BLOCK)
    scale = _scale(blocks, [1], torch.iinfo(torch.int8).max)
    return (blocks * scale.reciprocal()).round().to(torch.int8), scale, x.dtype, x.shape


def _unpack_int8(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    small, scale, dtype, shape = packed
    return (small * scale).to(dtype).flatten()[: math.prod(shape)].view(shape)  # type: ignore[no-any-return]


def _pack_offload(x: Tensor) -> Any:
    return (transfers.move(x.detach(), torch.device("cpu")), x.device) if x.is_cuda else x


def _unpack_offload(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else transfers.move(*packed)


def _can_shrink(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize > 1 and x.dim() > 0 and x.numel() > 0


def _scale(x: Tensor, dimensions: list[int], largest: float) -> Tensor:
    """What brings the greatest magnitude to `largest`."""
    return (x.abs().amax(dimensions, keepdim=True).float() / largest).clamp_min(torch.finfo().tiny)


bf16 = _pack_bf16, _unpack_bf16
fp8 = _pack_fp8, _unpack_fp8
int8 = _pack_int8, _unpack_int8
offload = _pack_offload, _unpack_offload
