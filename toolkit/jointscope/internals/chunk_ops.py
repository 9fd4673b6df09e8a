"""Custom ops for a loop over chunks of rows, and the decomposition of torch's fused loss ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx

from jointscope.internals import fx_meta, partitions

_library = torch.library.Library("jointscope", "FRAGMENT")


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """cuBLAS multiplies 16-bit matrices and adds to a float32 one in one kernel, with no rounding between."""
    wider: Any = {} if left.dtype == total.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, left, right, beta=beta, out=total, **wider)


def _after(tensor: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    return tensor.detach()


for _schema, _real, _fake in (
    (
        "add_matmul_(Tensor(a!) total, Tensor left, Tensor right, int beta) -> ()",
        _add_matmul,
        lambda *_: None,
    ),
    ("after(Tensor(a) tensor, Tensor[] earlier) -> Tensor(a)", _after, _after),
):
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jointscope::{_name}", _fake, lib=_library)

add_matmul_ = torch.ops.jointscope.add_matmul_.default
# Makes a chunk depend on the one before. Inductor would fuse or interleave them, and so hold all at once.
after = torch.ops.jointscope.after.default


def decomposition_of(node: fx.Node) -> fx.Graph:
    """Simpler ops that compute `node`. The graph has a placeholder for each of `node.all_input_nodes`."""

    def call(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        found = decomposition_table[node.target](*arguments[0], **arguments[1])  # type: ignore[index]
        return tuple(found) if isinstance(found, tuple) else found  # FX would call a named tuple's class

    with partitions.fake_mode(), enable_python_dispatcher():
        return make_fx(call)(*map(fx_meta.value_of, node.all_input_nodes)).graph
