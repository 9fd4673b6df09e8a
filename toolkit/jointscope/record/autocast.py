"""Finds matmuls that forward keeps out of autocast, and whose backward was traced under it all the same."""

from collections.abc import Iterator

from torch import fx, nn

from jointscope.fx.sources import source_in_trace
from jointscope.internals import fx_meta
from jointscope.model.hazards import BackwardAutocast

# The ops that autocast lowers, of those that autograd's formulas call.
_MATMULS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "addbmm")}


def lowered_in_backward(joint: fx.GraphModule) -> Iterator[BackwardAutocast]:
    forwards: dict[int, fx.Node] = {}
    for node in joint.graph.nodes:
        number = fx_meta.sequence_number(node)
        if number is None or fx_meta.qualified_op_name(node.target) not in _MATMULS:
            continue
        if fx_meta.tagged_phase(node) == "forward":
            forwards.setdefault(number, node)  # an op that needs no gradient repeats the previous number
        elif forward := forwards.get(number):
            wide, narrow = (fx_meta.value_of(each).dtype for each in (forward, node))
            # Attention's math backend widens its inputs by itself, where the user has left autocast on.
            is_attention = fx_meta.called_function(forward) is nn.functional.scaled_dot_product_attention
            if narrow.itemsize < wide.itemsize and not is_attention:
                source = source_in_trace(fx_meta.stack_text(forward))
                names = [str(each).removeprefix("torch.") for each in (wide, narrow)]
                yield BackwardAutocast(names[0], names[1], source)
