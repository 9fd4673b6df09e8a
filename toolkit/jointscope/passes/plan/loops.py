"""The time and the workspace of a chunked head, for each number of chunks that a plan may choose."""

from typing import Any

from torch import fx

from jointscope.fx.kernels import Kernels
from jointscope.internals import effects, fx_meta
from jointscope.measure.costs import CostModel
from jointscope.passes.chunking.heads import Stretch
from jointscope.passes.chunking.unroll import sum_dtype, widens_operands

_COUNTS = (2, 4, 8, 16, 32)  # the loop is unrolled, so more would take long to compile


def costs(
    op: fx.Node, stretch: Stretch, model: CostModel, fuses: bool
) -> tuple[float, dict[int, tuple[int, float]]]:
    """The seconds that the body takes unchunked, and a `Loop`'s options."""
    kernels = Kernels(fx.GraphModule({}, stretch.body), model, fuses)
    returned: Any = stretch.body.output_node().args[0]
    results = [returned[user.args[1]] for user in op.users]
    sums = fx_meta.tensors_of(*(each for each in results if stretch.rules[each].result == "sum"))
    accumulators = sum(fx_meta.numel(each) * sum_dtype(each.dtype).itemsize for each in sums)
    rounded = sum(fx_meta.tensor_bytes(each) for each in sums if sum_dtype(each.dtype) != each.dtype)
    outputs = sum(map(kernels.nbytes, op.users))
    parts = outputs - sum(map(fx_meta.tensor_bytes, sums))
    seconds, _, levels = kernels.profile(kernels.last_read, uncounted=returned)
    logits = fx_meta.value_of(stretch.head)
    temporaries = max(levels)
    if stretch.scope != "its loss":  # Inductor does not always write their gradient over the logits
        temporaries = max(temporaries, 2 * fx_meta.tensor_bytes(logits))
        temporaries += 4 * fx_meta.numel(logits) * widens_operands(logits)
    # Each chunk reads the weight in each matmul, and reads and writes the accumulators.
    matmuls = [node for node in kernels.kernel_of if effects.is_compute_intensive(node)]
    whole = (
        each for node in matmuls for each in node.all_input_nodes if each not in stretch.rules[node].operands
    )
    traffic = 2 * accumulators + sum(map(kernels.nbytes, whole))
    per_chunk = model.kernel(traffic).seconds + len(kernels.nodes) * model.kernel(0).seconds
    repeated = sum(
        seconds[kernels.kernel_of[each]]
        for each in matmuls
        if each.name == stretch.head.name and stretch.scope == "its gradients"
    )
    rows = fx_meta.size_hint(stretch.rows.count)
    return sum(seconds) - repeated, {
        count: (
            accumulators + parts + max(temporaries // count, rounded + parts) - outputs,
            repeated + count * per_chunk,
        )
        for count in _COUNTS
        if count <= max(2, rows // 2)
    }
