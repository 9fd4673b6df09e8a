"""A rough time for each op on a current GPU, good enough to tell a launch from a large product."""

import math

from torch import Tensor, fx

from jointscope.internals import effects, fx_meta

_LAUNCH_MICROSECONDS = 2.0
_BYTES_A_MICROSECOND = 2e6
# For 16-bit floats and for wider ones: a multiprocessor's flops a microsecond, and the results in its tile.
_NARROW, _WIDE = (4e6, 128 * 128), (5e5, 64 * 64)
_PROCESSORS = 128


def microseconds(node: fx.Node) -> float:
    results = fx_meta.tensors_in(fx_meta.value_of(node))
    arguments = [
        each for source in node.all_input_nodes for each in fx_meta.tensors_in(fx_meta.value_of(source))
    ]
    moving = sum(_elements(each) * each.element_size() for each in results + arguments) / _BYTES_A_MICROSECOND
    computing = 0.0
    if effects.is_heavy(node):
        # Exact for a matrix product, where MK × KN × MN is the square of MNK.
        largest = sorted(map(_elements, arguments))[-2:]
        flops = 2 * math.sqrt(math.prod(largest) * _elements(results[0]))
        computing = flops / (_processor(results[0])[0] * _PROCESSORS * share_of_device(node))
    return round(_LAUNCH_MICROSECONDS + max(moving, computing), 1)


def share_of_device(node: fx.Node) -> float:
    """How much of the GPU a heavy op keeps busy."""
    result = fx_meta.tensors_in(fx_meta.value_of(node))[0]
    tiles = math.ceil(_elements(result) / _processor(result)[1])
    return min(1.0, max(1, tiles) / _PROCESSORS)


def _processor(result: Tensor) -> tuple[float, int]:
    return _NARROW if result.element_size() <= 2 else _WIDE


def _elements(tensor: Tensor) -> int:
    return math.prod(map(fx_meta.size_hint, tensor.shape))
