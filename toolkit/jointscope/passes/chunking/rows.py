"""Says how an ATen op runs on a chunk of rows. A tensor's rows are its leading dimensions, such as tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import SymInt, Tensor, fx

from jointscope.fx.sources import line_of
from jointscope.internals import effects, fx_meta

# "columns" is a transposed matrix. The chunks of a "sum" are added up, and the others' are concatenated.
Split = Literal["rows", "columns", "sum"]

RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
CONSTANTS = {"full", "new_zeros", "zeros_like"}
_ELEMENTWISE = {"expand", "clone", "alias", "detach", "_to_copy"}
_ALONG_DIM = {
    *("sum", "mean", "amax", "amin", "argmax", "argmin", "logsumexp", "gather", "scatter", "scatter_add"),
    *("slice", "slice_scatter", "slice_backward", "cat"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
}


class NotRowWise(Exception):
    def __init__(self, node: fx.Node, why: str = "cannot run on a chunk of rows") -> None:
        super().__init__(f"{fx_meta.op_name(node)}{line_of(node)} {why}")


@dataclass(frozen=True)
class Rule:
    """`operands` has those that are split. Every chunk reads the others whole."""

    operands: dict[fx.Node, Split]
    result: Split


@dataclass(frozen=True)
class Rows:
    count: int | SymInt

    def dims(self, node: fx.Node) -> int:
        """How many leading dimensions hold the rows, or 0 if none do."""
        product: Any = 1
        for at, size in enumerate(_shape(node), 1):
            if fx_meta.is_known((product := product * size) == self.count):
                return at
        return 0

    def rule(self, node: fx.Node, known: Mapping[fx.Node, Rule]) -> Rule:
        """`known` has the rules of the ops before it."""
        split = {source: known[source].result for source in node.all_input_nodes if source in known}
        rule = (
            self._rule(node, split) if effects.is_builtin(node) and _shape(node, None) is not None else None
        )
        if rule is None or any(rule.operands.get(source) != each for source, each in split.items()):
            raise NotRowWise(node)
        tensors = rule.operands if rule.result == "sum" else {**rule.operands, node: rule.result}
        for tensor, each in tensors.items():
            others = _shape(tensor)[self.dims(tensor) :] if each == "rows" else _shape(tensor)[:1]
            if each == "rows" and not self.dims(tensor):
                raise NotRowWise(node)
            if not all(isinstance(size, int) for size in others):
                raise NotRowWise(node, "has a dynamic size besides its rows")
        return rule

    def _rule(self, node: fx.Node, split: Mapping[fx.Node, Split]) -> Rule | None:
        name = effects.short_name(node)
        args: Any = node.args
        tensors = [source for source in node.all_input_nodes if _shape(source, None) is not None]
        all_rows: dict[fx.Node, Split] = dict.fromkeys(tensors, "rows")
        if name == "mm" and (split.get(args[0]) == "columns" or args[1] in split):
            return Rule({args[0]: "columns", args[1]: "rows"}, "sum")
        if name in ("mm", "addmm"):
            bias = self._broadcast(node, args[:-2])
            return None if bias is None else Rule({**bias, args[-2]: "rows"}, "rows")
        if name in ("t", "permute") and len(_shape(node)) == 2 and (name == "t" or args[1][0] == 1):
            is_back = split.get(args[0]) == "columns"
            return Rule({args[0]: "columns"}, "rows") if is_back else Rule(all_rows, "columns")
        if name in RESHAPES and "dtype" not in fx_meta.op_name(node):
            return Rule(all_rows, "rows")
        if name in CONSTANTS:
            return Rule(dict(split), "rows")
        if name in _ELEMENTWISE or effects.is_pointwise(node):
            operands = self._broadcast(node, tensors)
            return None if operands is None else Rule(operands, "rows")
        if name == "constant_pad_nd":  # its amounts come in pairs, from the last dimension to the first
            if split.get(args[0]) == "columns":
                return None if any(args[1][:2]) else Rule({args[0]: "columns"}, "columns")
            trailing = len(_shape(node)) - self.dims(node)
            return None if any(args[1][2 * trailing :]) else Rule(all_rows, "rows")
        if name in _ALONG_DIM:
            dims, leading = set(dims_of(node)), set(range(self.dims(tensors[0])))
            if not dims & leading:
                return Rule(all_rows, "rows")
            if dims >= leading and name in ("sum", "mean"):
                return Rule(all_rows, "sum")
        return None

    def _broadcast(self, node: fx.Node, tensors: list[fx.Node]) -> dict[fx.Node, Split] | None:
        """None if one has some of the leading dimensions but not all."""
        trailing = len(_shape(node)) - self.dims(node)
        operands: dict[fx.Node, Split] = {}
        for tensor in tensors:
            leading = _shape(tensor)[: max(0, len(_shape(tensor)) - trailing)]
            if leading and len(leading) == self.dims(tensor):
                operands[tensor] = "rows"
            elif not all(fx_meta.is_known(size == 1) for size in leading):
                return None
        return operands


def dims_of(node: fx.Node) -> list[int]:
    """The dimensions of its first operand that an op works along."""
    rank = len(_shape(node.all_input_nodes[0]))
    default = 0 if effects.short_name(node).startswith(("slice", "cat")) else None
    dim = effects.named_arguments(node).get("dim", default)
    return [each % rank for each in ([dim] if isinstance(dim, int) else dim or range(rank))]


def _shape(node: fx.Node, otherwise: Any = ()) -> Any:
    value = fx_meta.value_of(node)
    return tuple(value.shape) if isinstance(value, Tensor) else otherwise
