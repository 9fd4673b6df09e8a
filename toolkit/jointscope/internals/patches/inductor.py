"""Reports Inductor's code, and which kernel each node went into."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._inductor import ir

from jointscope.internals import allocations, fx_meta, wrapper_code
from jointscope.internals.listener import GeneratedCode, Listener
from jointscope.internals.patches import table
from jointscope.internals.triton_kernels import copied_arguments, is_launch, launch_key
from jointscope.internals.wrapper_code import Launch

Launches = dict[str, list[Launch]]


@dataclass
class _Compilation:
    lowering: Any = None
    placements: list[tuple[fx.Node, Launch]] = field(default_factory=list)
    computed_outputs: set[int] = field(default_factory=set)
    copies_left: dict[tuple[int, int], Sequence[str]] = field(default_factory=dict)


def observe(stack: ExitStack, listener: Listener) -> None:
    # Torch's own provenance tracking maps nodes to kernels too, but it writes into the generated code.
    compiling: list[_Compilation] = []

    def compile_graph(original: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        inputs_before = {node.name: _input_names(node) for node in module.graph.nodes}
        launches_before = {launch_key(node): node.name for node in module.graph.nodes if is_launch(node)}
        returned: Any = module.graph.output_node().args[0]
        output_names = [getattr(value, "name", "") for value in returned]
        compiling.append(compilation := _Compilation())
        began = time.perf_counter()
        try:
            compiled = original(module, *args, **kwargs)
        finally:
            compiling.pop()
        text = getattr(compiled, "source_code", None) or ""
        # Fusion and autotuning define kernels that they then discard.
        placed = {launch.kernel for _, launch in compilation.placements}
        launched = {kernel for kernel in placed if kernel in text}
        launches: Launches = defaultdict(list)
        for node, launch in dict.fromkeys(compilation.placements):
            if node.graph is module.graph and launch.kernel in launched:
                name = launches_before.get(launch_key(node), node.name) if is_launch(node) else node.name
                launches[name].append(launch)
        _follow_replacements(launches, inputs_before, module.graph)
        nodes_of: dict[Launch, list[str]] = {launch: [] for _, launch in compilation.placements}
        for name in inputs_before:
            for launch in launches[name]:
                nodes_of[launch].append(name)
        lines = wrapper_code.lines_of(text, compilation.lowering, nodes_of, inputs_before)
        code = GeneratedCode(
            is_backward=bool(kwargs.get("is_backward")),
            text=text,
            kernels={
                name: list(dict.fromkeys(each.kernel for each in launches[name])) for name in inputs_before
            },
            computed_outputs={
                name for at, name in enumerate(output_names) if at in compilation.computed_outputs
            },
            copies_left=compilation.copies_left,
            lines={getattr(compiled, "cache_key", ""): lines},
            seconds=time.perf_counter() - began,
        )
        read = functools.partial(allocations.of_code, text, compilation.lowering, inputs_before, output_names)
        listener.on_inductor_code(code, read)
        return compiled

    def reinplace(original: Callable[..., Any], updater: Any, graph: fx.Graph, **options: Any) -> Any:
        result = original(updater, graph, **options)
        if compiling:
            launches = filter(is_launch, graph.nodes)
            compiling[-1].copies_left |= {launch_key(node): copied_arguments(node) for node in launches}
        return result

    # Subgraphs are finalised first, so the last call is the whole graph's.
    def finalize(original: Callable[..., None], lowering: Any) -> None:
        original(lowering)
        if compiling:
            compiling[-1].lowering = lowering
            buffers = (getattr(output, "maybe_get_name", lambda: None)() for output in lowering.graph_outputs)
            compiling[-1].computed_outputs = {
                at
                for at, name in enumerate(buffers)
                if isinstance(lowering.name_to_buffer.get(name), ir.ComputedBuffer)
            }

    def define_kernel(
        original: Callable[..., str], scheduling: Any, source: str, schedule: Any, *args: Any, **kwargs: Any
    ) -> str:
        name = original(scheduling, source, schedule, *args, **kwargs)
        # A schedule also holds markers for the start and end of a reduction loop.
        members = [member for item in schedule if hasattr(item, "get_nodes") for member in item.get_nodes()]
        buffers = frozenset(buffer for member in members for buffer in member.get_buffer_names())
        origins = [origin for member in members if member.node for origin in member.node.origins]
        place(origins, Launch(name, buffers))
        return name

    def call_extern(
        original: Callable[..., None], op: Any, wrapper: Any, kernel_name: str | None = None
    ) -> None:
        original(op, wrapper, kernel_name)
        if name := kernel_name or op.try_get_kernel_name():
            place([op.fx_node] if op.fx_node else [], Launch(name, frozenset([op.name])))

    def place(nodes: list[fx.Node], launch: Launch) -> None:
        if compiling:
            compiling[-1].placements.extend((node, launch) for node in nodes)

    table.INDUCTOR_CODE.observe(stack, "_compile_fx_inner", compile_graph)
    table.INDUCTOR_KERNELS.observe(stack, "reinplace_inplaceable_ops", reinplace)
    table.INDUCTOR_CODE.observe(stack, "finalize", finalize)
    table.INDUCTOR_KERNELS.observe(stack, "define_kernel", define_kernel)
    table.INDUCTOR_KERNELS.observe(stack, "codegen_comment", call_extern)
    # An FxGraphCache hit skips the scheduler. The caches of compiled kernels stay in use.
    table.CACHE_MISSES.wrap(stack, "_lookup_graph", lambda *args, **kwargs: (None, {}))


def _follow_replacements(launches: Launches, inputs_before: dict[str, list[str]], graph: fx.Graph) -> None:
    """Gives a node that Inductor's passes replaced the launches of what took its place."""
    after = {node.name: node for node in graph.nodes}
    successors: dict[str, fx.Node] = {}
    for user, inputs in inputs_before.items():
        now = after[user].all_input_nodes if user in after else []
        if len(now) == len(inputs):
            successors |= {name: new for name, new in zip(inputs, now, strict=True) if name not in after}
    last_nodes = set(successors.values())
    for name, successor in successors.items():
        # An addmm, for example, becomes an mm and an add.
        parts = fx_meta.with_ancestors(
            [successor], lambda each: each.name not in inputs_before and each not in last_nodes
        )
        new = (each for each in sorted(parts) if each.name not in inputs_before)
        launches[name] = launches[name] or list(
            dict.fromkeys(launch for each in new for launch in launches[each.name])
        )
    for user, inputs in reversed(inputs_before.items()):
        for name in inputs:
            if name not in after and user not in after:
                launches[name] = launches[name] or launches[user]


def _input_names(node: fx.Node) -> list[str]:
    return [source.name for source in node.all_input_nodes]
