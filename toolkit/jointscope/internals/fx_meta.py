"""Reads `node.meta`: fake tensors, stacks and AOTAutograd's descriptors. It adds no guard on a size."""

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from traceback import FrameSummary
from typing import Any, Literal

import sympy
import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd import descriptors
from torch.fx.experimental import symbolic_shapes
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree

_NAMED_BY_STR = (str, torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_FRAME = re.compile(r'File "([^\n]+)", line (\d+), in ([^\n]+)')
_assumed_sizes = ContextVar[dict[sympy.Symbol, int] | None]("assumed_sizes", default=None)


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def leaves(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def tensors_of(*nodes: fx.Node) -> list[Tensor]:
    """The fake tensors that these nodes produce."""
    return [tensor for node in nodes for tensor in tensors_in(value_of(node))]


def device_of(graph: fx.Graph) -> torch.device:
    """The first accelerator that the graph uses, or else the CPU."""
    tensors = (tensor for node in graph.nodes for tensor in tensors_of(node))
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """The nodes of `module`, and of its subgraphs such as the body of a checkpoint."""
    return (
        node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes
    )


def subgraphs_of(node: fx.Node) -> list[fx.GraphModule]:
    """The graphs that a higher-order op takes as arguments."""
    names = (str(source.target) for source in node.all_input_nodes if source.op == "get_attr")
    attributes = (getattr(node.graph.owning_module, name, None) for name in names)
    return [attribute for attribute in attributes if isinstance(attribute, fx.GraphModule)]


def with_ancestors(nodes: Iterable[fx.Node], include: Callable[[fx.Node], object]) -> list[fx.Node]:
    """`nodes`, then the nodes that feed them, nearest first. It stops at each that `include` rejects."""
    found = dict.fromkeys(nodes)
    for node in (pending := list(found)):
        fresh = [source for source in node.all_input_nodes if source not in found and include(source)]
        found |= dict.fromkeys(fresh)
        pending += fresh
    return pending


def size_hint(size: int | torch.SymInt) -> int:
    """A dynamic size as it was when the frame was compiled, or 0 if it is ragged or depends on the data."""
    hint = getattr(size.node, "hint", None) if isinstance(size, torch.SymInt) else size
    if isinstance(hint, int) and isinstance(size, torch.SymInt) and _assumed_sizes.get():
        return evaluate(size.node.expr, size.node.shape_env)
    return hint if isinstance(hint, int) else 0


def evaluate(size: Any, shape_env: Any) -> int:
    """`size_hint` for a SymPy expression."""
    value = sympy.sympify(size).xreplace(shape_env.backed_var_to_val | (_assumed_sizes.get() or {}))
    return int(value) if isinstance(value, int) or value.is_number else 0


@contextmanager
def assuming_sizes(sizes: dict[sympy.Symbol, int]) -> Iterator[None]:
    """Gives these symbols other values for `size_hint`, to plan for a larger input than the present one."""
    token = _assumed_sizes.set(sizes)
    try:
        yield
    finally:
        _assumed_sizes.reset(token)


def symbol_of(size: Any) -> sympy.Symbol | None:
    """The symbol, if `size` is one and no expression."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def size_symbols(graph: fx.Graph, tensors: Iterable[Tensor]) -> dict[sympy.Symbol, torch.SymInt]:
    """The dynamic sizes among a graph's inputs that the shapes of these tensors depend on."""
    used = symbolic_shapes.free_symbols(
        [size for tensor in tensors for size in tensor.shape if size_hint(size)]
    )
    inputs = map(value_of, graph.find_nodes(op="placeholder"))
    sizes: Any = (size for each in inputs for size in (each.shape if isinstance(each, Tensor) else [each]))
    return {symbol: size for size in sizes if (symbol := symbol_of(size)) in used}


def is_known(condition: bool | torch.SymBool) -> bool:
    """Whether it holds for every value of the dynamic sizes."""
    return symbolic_shapes.statically_known_true(condition)


def is_known_contiguous(tensor: Tensor) -> bool:
    strides = itertools.accumulate(reversed(tensor.shape), operator.mul, initial=1)
    pairs = zip(reversed(tensor.shape), reversed(tensor.stride()), strides, strict=False)
    return all(is_known(size == 1) or is_known(stride == dense) for size, stride, dense in pairs)


def plain_sizes(values: Iterable[Any]) -> tuple[int | str, ...]:
    """Each static size as an int, and each dynamic one as the text of its expression."""
    return tuple(int(text) if text.isdigit() else text for text in map(str, values))


def numel(tensor: Tensor) -> int:
    return math.prod(map(size_hint, tensor.shape))


def tensor_bytes(tensor: Tensor) -> int:
    return numel(tensor) * tensor.element_size()


def storage_bytes(tensor: Tensor) -> int:
    return size_hint(tensor.untyped_storage().nbytes()) if tensor.layout == torch.strided else 0


def storage_of(tensor: Tensor) -> object:
    """Equal for a tensor and its views."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # under vmap or grad
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)


def depends_on_data(node: fx.Node) -> bool:
    """Whether the node makes a size or a number that is known only once a tensor's values are."""
    return bool(node.meta.get("unbacked_bindings"))


def has_size_from_data(node: fx.Node) -> bool:
    sizes = (size for tensor in tensors_of(node) for size in tensor.shape)
    return any(isinstance(size, torch.SymInt) and not size_hint(size) for size in sizes)


def memory_owner(node: fx.Node) -> tuple[fx.Node, object]:
    """The node that made or received the memory behind `node`'s tensor, and which of its storages it is.

    A storage alone would not do: all calls of one subgraph share their example values.
    """
    storage = storages(node)[0]
    while True:
        if passed_through := _passed_through_subgraph(node):
            return memory_owner(passed_through)
        earlier = next((source for source in node.all_input_nodes if storage in storages(source)), None)
        if earlier is None or op_name(node) == "invoke_subgraph":
            return node, storage
        node = earlier


def storages(node: fx.Node) -> list[object]:
    return list(map(storage_of, tensors_of(node)))


def _passed_through_subgraph(node: fx.Node) -> fx.Node | None:
    """The argument of a `nested_compile_region` call that its result `node` is a view of."""
    call: Any = node.args[0] if node.target is operator.getitem else None
    if not isinstance(call, fx.Node) or op_name(call) != "invoke_subgraph":
        return None
    body: Any = subgraphs_of(call)[0]
    owner, _ = memory_owner(body.graph.output_node().args[0][node.args[1]])
    placeholders = body.graph.find_nodes(op="placeholder")
    arguments: dict[fx.Node, Any] = dict(zip(placeholders, call.args[2:], strict=False))
    return arguments.get(owner)


def ops_with_bodies(module: fx.GraphModule) -> set[str]:
    """Higher-order ops that AOTAutograd keeps whole, such as cond."""
    return {op_name(node) for node in module.graph.nodes if subgraphs_of(node)} - {"control_deps"}


def op_name(node: fx.Node) -> str:
    if node.op in ("placeholder", "get_attr", "output"):
        return node.op
    if isinstance(node.target, _NAMED_BY_STR):
        return str(node.target)
    return str(getattr(node.target, "__name__", node.target))


def decomposed_from(node: fx.Node) -> str | None:
    """The ATen op that this node is a part of, unless it is that op itself."""
    original = node.meta.get("original_aten")
    name = str(original) if isinstance(original, _NAMED_BY_STR) else None
    return None if name == op_name(node) else name


def qualified_op_name(target: Any) -> str | None:
    """An operator's "namespace::op", or None for any other callable."""
    name = getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", None)
    return name if isinstance(name, str) else None


def parse_stack(text: str) -> list[FrameSummary]:
    return [
        FrameSummary(file, int(line), function, lookup_line=False)
        for file, line, function in _FRAME.findall(text)
    ]


def stack_text(node: fx.Node) -> str:
    return node.meta.get("stack_trace") or ""


def module_stack(node: fx.Node) -> list[tuple[int, str]]:
    """The id of each module that this node ran in, and Dynamo's expression for it, innermost first."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    keys = ((key.partition("@")[0], expression) for key, (expression, _) in reversed(stack.items()))
    return [(int(key) if key.isdigit() else 0, expression) for key, expression in keys]


def tagged_phase(node: fx.Node) -> Literal["forward", "backward"] | None:
    """None for nodes from a Function's backward body, and for many that a pass made."""
    tag = node.meta.get("partitioner_tag")
    return None if not tag else "backward" if tag.endswith("backward") else "forward"


def called_function(node: fx.Node) -> Any:
    """The function in Dynamo's graph that this ATen node is a part of."""
    stack = node.meta.get("source_fn_stack")
    return stack[-1][1] if stack else None


def is_accumulation(node: fx.Node) -> bool:
    return bool(node.meta.get("is_gradient_acc"))


def sequence_number(node: fx.Node) -> int | None:
    """Autograd's `seq_nr`, which a forward op shares with its backward nodes. None where it is wrong."""
    return node.meta.get("seq_nr") if tagged_phase(node) and not is_accumulation(node) else None


def traced_from(node: fx.Node) -> list[tuple[int, str]]:
    """The (id of graph, node name) pairs that this node descends from, nearest first."""
    ancestors = []
    sources = node.meta.get("from_node")
    while sources:
        ancestors.append((sources[0].graph_id, sources[0].name))
        sources = sources[0].from_node
    return ancestors


def input_position(node: fx.Node) -> int | None:
    """Which argument of the Dynamo graph an AOT placeholder stands for."""
    return position_in(node.meta.get("desc"))


def output_labels(output: fx.Node, input_name: Callable[[int | None], str]) -> list[str | None]:
    """What each value that an AOT graph returns means. None for those that are saved for backward."""

    def label(description: Any) -> str | None:
        if isinstance(description, descriptors.GradAOTOutput):
            return f"gradient of {input_name(position_in(description.grad_of))}"
        if isinstance(description, descriptors.InputMutationAOTOutput):
            return f"new value of {input_name(position_in(description.mutated_input))}"
        if isinstance(description, descriptors.SubclassGetAttrAOTOutput):
            return label(description.base)
        return f"output {description.idx}" if isinstance(description, descriptors.PlainAOTOutput) else None

    return [label(description) for description in output.meta.get("desc") or ()]


def gradient_positions(output: fx.Node) -> list[int | None]:
    """For each value that a joint graph returns, the argument of the Dynamo graph whose gradient it is."""
    return [
        position_in(getattr(description, "grad_of", None)) for description in output.meta.get("desc") or ()
    ]


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def tangent_position(node: fx.Node) -> int | None:
    """Which output of the Dynamo graph a tangent is the gradient of."""
    output = getattr(node.meta.get("desc"), "output", None)
    return output.idx if isinstance(output, descriptors.PlainAOTOutput) else None


def stashed_on_ctx(apply: fx.Node, position: int) -> bool:
    """Whether a value that a Function hands to backward bypassed `save_for_backward`."""
    positions: Any = apply.kwargs.get("saved_for_backward_idx") or ()
    return position not in positions


def non_differentiable(apply: fx.Node) -> tuple[int, ...]:
    positions: Any = apply.kwargs.get("non_differentiable_idx") or ()
    return tuple(positions)


def readable_code(module: fx.GraphModule) -> str:
    return str(module.print_readable(print_output=False))


def readable_expression(expression: str) -> str:
    """`L['self']._modules['fc']._parameters['weight']` as the user would write it: `self.fc.weight`."""
    expression = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", expression)
    expression = expression.rpartition("cell_contents.")[2]
    return re.sub(r"\b[LG]\['([^']+)'\]", r"\1", expression).replace("._orig_mod", "")


def position_in(description: Any) -> int | None:
    """The argument of the Dynamo graph that one of AOTAutograd's input descriptors refers to."""
    while description is not None and not isinstance(description, descriptors.PlainAOTInput):
        description = getattr(description, "base", None) or getattr(description, "base_of", None)
    return description.idx if description else None
