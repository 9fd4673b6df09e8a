"""Shows which FX node is running, and makes Inductor's code hand over the tensors that each node reads."""

from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _triton

from jointscope.internals import effects, fx_meta
from jointscope.internals.patches import table
from jointscope.internals.patches.calls import variables_of

# The op does nothing. It is there for a dispatch mode to see.
torch.library.define("jointscope::probe", "(Tensor x, int edge) -> ()", tags=[torch.Tag.flexible_layout])
torch.library.impl("jointscope::probe", "CompositeExplicitAutograd", lambda x, edge: None)
PROBE = fx.node.has_side_effect(torch.ops.jointscope.probe.default)

Edge = tuple[fx.Node, fx.Node]  # a node, and one that reads it


def probe_inductor(stack: ExitStack, fused_too: bool) -> tuple[list[Edge], list[fx.Node]]:
    """Lists that fill as Inductor compiles: the edges that a probe's number indexes, and all nodes.

    Probes go in after the last pass, so they change neither the partition nor what patterns match. A
    value inside a fused kernel is read through a copy, so that its readers need not get it rounded. That
    can still change what is fused.
    """
    edges: list[Edge] = []
    nodes: list[fx.Node] = []
    running: list[fx.GraphModule] = []

    def add_probes(original: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        running.append(module)
        try:
            original(module, *args, **kwargs)
        finally:
            running.pop()
        if running:  # a subgraph, such as flex_attention's, may have to stay pointwise
            return
        nodes.extend(module.graph.nodes)
        graph = module.graph
        stored = set(filter(_is_stored, graph.nodes))
        copies: dict[fx.Node, fx.Node] = {}
        for source, reader in [(each, node) for node in graph.nodes for each in node.all_input_nodes]:
            value, is_stored = fx_meta.value_of(source), source in stored
            if isinstance(value, Tensor) and (is_stored or fused_too):
                with graph.inserting_before(reader):
                    if not is_stored and source not in copies:
                        copies[source] = graph.call_function(torch.ops.aten.clone.default, (source,))
                        copies[source].meta["val"] = value.clone()
                    graph.call_function(PROBE, (copies.get(source, source), len(edges))).meta["val"] = None
                edges.append((source, reader))
        module.recompile()

    table.INDUCTOR_PROBES.wrap(stack, "_recursive_post_grad_passes", add_probes)
    table.INDUCTOR_PROBES.assign(stack, "fx_graph_cache", False)
    table.INDUCTOR_PROBES.assign(stack, "fx_graph_remote_cache", False)
    return edges, nodes


def _is_stored(node: fx.Node) -> bool:
    """Whether Inductor has this tensor in memory anyway."""
    if node.all_input_nodes and (effects.is_view(node) or effects.is_getitem(node)):
        return _is_stored(node.all_input_nodes[0])
    return any(
        each.op != "call_function" or effects.is_compute_intensive(each) or not effects.is_builtin(each)
        for each in (node, *node.users)
    )


def around_launches(stack: ExitStack, around: Callable[..., Any]) -> None:
    """Routes each launch of a Triton kernel through `around(run, kernel, *args, **kwargs)`."""
    if _triton.has_triton_package():
        table.KERNEL_PROBES.wrap(stack, "run", around)


def is_inductor_code(frame: FrameType) -> bool:
    return "async_compile" in frame.f_globals and "empty_strided_cpu" in frame.f_globals


class RunningNodes:
    """Maps a frame of an FX graph's generated code, or of its interpreter, to the node that it runs."""

    def __init__(self) -> None:
        self._by_line: dict[str, dict[int, fx.Node]] = {}

    def of(self, frame: FrameType) -> fx.Node | None:
        code = frame.f_code
        if code is fx.Interpreter.run_node.__code__:
            node: fx.Node = variables_of(frame)["n"]
            return node
        if not code.co_filename.startswith("<eval_with_key>"):
            return None
        if code.co_filename not in self._by_line:
            module = variables_of(frame)["self"]
            nodes = list(module.graph.nodes)
            self._by_line[code.co_filename] = {
                line + module._prologue_start: nodes[at]
                for line, at in module._lineno_map.items()
                if at is not None and at < len(nodes)
            }
        return self._by_line[code.co_filename].get(frame.f_lineno)
