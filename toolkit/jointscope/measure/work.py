"""Counts the FLOPs of matmuls, convolutions and attention, and the bytes of other ops, in a trace."""

import math
import re
from typing import Any

import torch

from jointscope.internals import trace
from jointscope.internals.trace import Event, Operand

_MATMULS = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")
_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
ATTENTION = tuple(f"aten::_scaled_dot_product_{name}" for name in _KERNELS)
ATTENTION_BACKWARD = tuple(f"{name}_backward" for name in ATTENTION)
COUNTED = frozenset((*_MATMULS, *_CONVOLUTIONS, *ATTENTION, *ATTENTION_BACKWARD))
# These read only a part of an argument, so its size says nothing of their speed.
_GATHERS = re.compile("embedding|index|gather|scatter|nll_loss")


def arguments(event: Event) -> dict[str, Any]:
    """The inputs of an aten op by name."""
    schema = getattr(torch.ops.aten, event.name.removeprefix("aten::")).default._schema
    return {each.name: value for each, value in zip(schema.arguments, event.inputs, strict=False)}


def flops(event: Event) -> int:
    if event.name in _MATMULS:
        left, right = event.inputs[_MATMULS[event.name] :][:2]
        return 2 * math.prod(left.shape) * int(right.shape[-1])
    if event.name in _CONVOLUTIONS:
        return _convolution_flops(arguments(event))
    if event.name in COUNTED:
        given = arguments(event)
        query, value = given["query"].shape, given["value"].shape
        scores = math.prod(query[:-1]) * value[-2] // (2 if given.get("is_causal") else 1)
        # Backward computes the scores again, and then two gradients for each of the two matmuls.
        widths = 3 * query[-1] + 2 * value[-1] if event.name in ATTENTION_BACKWARD else query[-1] + value[-1]
        return int(2 * scores * widths)
    return 0


def bytes_moved(event: Event, name: str) -> int:
    """Each argument once, and what the op allocates for its results. 0 if that would mislead."""
    if _GATHERS.search(name):
        return 0
    allocated = sum(each.value.nbytes for each in trace.descendants([event]) if each.kind == "memory")
    return sum(map(operand_bytes, event.operands)) + max(0, int(allocated))


def operand_bytes(operand: Operand) -> int:
    strides = operand.stride or [1] * len(operand.shape)  # a sparse tensor has none
    sizes = (size for size, stride in zip(operand.shape, strides, strict=True) if stride)
    return math.prod(sizes) * operand.dtype.itemsize


def _convolution_flops(given: dict[str, Any]) -> int:
    image, weight = given["input"].shape, given["weight"].shape
    if given["transposed"]:
        positions = math.prod(image[2:])
    elif "grad_output" in given:
        positions = math.prod(given["grad_output"].shape[2:])
    else:
        # A list of one number holds for every dimension.
        settings = (given[name] * len(image) for name in ("padding", "dilation", "stride"))
        positions = math.prod(
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, padding, dilation, stride in zip(image[2:], weight[2:], *settings, strict=False)
        )
    gradients = sum(given.get("output_mask", [True])[:2])
    return int(2 * image[0] * positions * math.prod(weight) * gradients)
