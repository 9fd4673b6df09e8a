"""The cost model: how long a kernel or a copy takes, and how much workspace it needs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from jointscope.internals import effects, fx_meta
from jointscope.measure.benchmarks import Benchmarks

_LAUNCH_SECONDS = 2e-6
# Rates of a recent datacentre GPU, for what is not benchmarked.
_BYTES_PER_SECOND = 2e12
_MULTIPROCESSORS = 128
_FULL = 0.75  # from this share of the roofline on, a kernel leaves no room for another
_MATMUL_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Cost(NamedTuple):
    seconds: float
    workspace: int = 0


class CostModel:
    """Benchmarks matmuls and bandwidths on `device`. Without a real one, it estimates them."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self._benchmarks = Benchmarks(device) if device and device.type != "meta" else None
        self.bytes_per_second = self._benchmarks.memory_bandwidth() if self._benchmarks else _BYTES_PER_SECOND

    def kernel(self, nbytes: int, op: fx.Node | None = None, channels_last: bool = False) -> Cost:
        """The cost of a kernel that reads and writes `nbytes`. Pass `op` to have it benchmarked."""
        if op and self._benchmarks and (measured := self._benchmarks.run_op(op, channels_last)):
            return Cost(*measured)
        return Cost(_LAUNCH_SECONDS + max(nbytes / self.bytes_per_second, _compute_seconds(op) if op else 0))

    def seconds(self, op: fx.Node) -> float:
        """Of a matmul, a convolution or attention."""
        return self.kernel(_bytes_moved(op), op).seconds

    def idle_seconds(self, op: fx.Node) -> float:
        """The part of `seconds` that other kernels could use: what it takes beyond the device's roofline."""
        seconds, dtype = self.seconds(op), fx_meta.tensors_of(op)[0].dtype
        if self._benchmarks is None:
            fill = share_of_device(op)
        elif flops := _flops(op):
            compute = flops / self._benchmarks.flops_per_second(dtype)
            fill = max(compute, _bytes_moved(op) / self.bytes_per_second) / seconds
        else:
            fill = 1.0
        return seconds * (1 - fill) if fill < _FULL else 0.0

    def is_repeatable(self, op: fx.Node) -> bool:
        """Runs a custom op to find out. Not among ranks, where it may hide a collective that would hang."""
        return bool(
            self._benchmarks and not effects.may_communicate(op) and self._benchmarks.is_repeatable(op)
        )

    def copy_seconds(self, nbytes: int) -> float | None:
        """The time of a copy to pinned host memory, or back. None unless the device is a GPU."""
        bandwidth = self._benchmarks.host_bandwidth() if self._benchmarks else None
        return bandwidth and _LAUNCH_SECONDS + nbytes / bandwidth


def microseconds(node: fx.Node) -> float:
    """An estimate for `node` as a kernel of its own, good enough to tell a launch from a large matmul."""
    cost = CostModel().kernel(_bytes_moved(node), node if effects.is_compute_intensive(node) else None)
    return round(1e6 * cost.seconds, 1)


def share_of_device(node: fx.Node) -> float:
    """The share of a GPU's multiprocessors that a matmul, convolution or attention keeps busy."""
    result = fx_meta.tensors_of(node)[0]
    tiles = math.ceil(fx_meta.numel(result) / (128 * 128 if _uses_tensor_cores(result) else 64 * 64))
    return min(1.0, max(1, tiles) / _MULTIPROCESSORS)


def _bytes_moved(node: fx.Node) -> int:
    return sum(map(fx_meta.tensor_bytes, fx_meta.tensors_of(node, *node.all_input_nodes)))


def _flops(op: fx.Node) -> int:
    """0 for attention and custom ops, which need not near a matmul's rate, and for integer types."""
    is_plain = effects.is_builtin(op) and "attention" not in fx_meta.op_name(op)
    if not is_plain or fx_meta.tensors_of(op)[0].dtype not in _MATMUL_TYPES:
        return 0

    def shape(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.Size(map(fx_meta.size_hint, value.shape))
        return fx_meta.size_hint(value) if isinstance(value, torch.SymInt) else value

    values = fx.node.map_arg((op.args, op.kwargs, op), fx_meta.value_of)
    found: Any = fx.node.map_aggregate(values, shape)
    args, kwargs, result = found
    return int(flop_registry[op.target.overloadpacket](*args, **kwargs, out_val=result))  # type: ignore[union-attr]


def _compute_seconds(node: fx.Node) -> float:
    result = fx_meta.tensors_of(node)[0]
    operands = sorted(map(fx_meta.numel, fx_meta.tensors_of(*node.all_input_nodes)))[-2:]
    # Exact for a matmul, where MK × KN × MN is the square of MNK.
    flops = 2 * math.sqrt(math.prod(operands) * fx_meta.numel(result))
    flops_per_multiprocessor = 4e12 if _uses_tensor_cores(result) else 5e11
    return flops / (flops_per_multiprocessor * _MULTIPROCESSORS * share_of_device(node))


def _uses_tensor_cores(result: Tensor) -> bool:
    return result.element_size() <= 2
