"""Runs a graph on several streams. Each run of consecutive ops on one stream is compiled as its own piece."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from jointscope.internals import backends, effects, fx_meta, streams
from jointscope.internals.backends import BoxedFn
from jointscope.internals.streams import Stream

_SYNC_OPS = (streams.wait_event, streams.record_event, streams.keep_alive)
_CURRENT = "current stream"


@dataclass
class _Instruction:
    """One piece or one sync op. `last_uses` are dropped before `call`, so that it can free them early."""

    stream: Stream | None
    call: Callable[[list[Any]], Sequence[Any]]
    inputs: list[str]
    outputs: list[str] = field(default_factory=list)
    last_uses: list[str] = field(default_factory=list)


class Executor:
    """`bound` has the real stream for each of the graph's, and may change between calls."""

    def __init__(
        self,
        module: fx.GraphModule,
        compile_piece: Callable[[fx.GraphModule], BoxedFn],
        device: torch.device,
        bound: Mapping[Stream, torch.Stream],
    ) -> None:
        self._device = device
        self._bound = bound
        self._inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self._instructions: list[_Instruction] = []
        nodes = [
            node for node in module.graph.nodes if node.op == "call_function" and not _launches_nothing(node)
        ]
        runs = [list(run) for _, run in itertools.groupby(nodes, _run_key)]
        needs = [_members_and_inputs(run) for run in (*runs, [module.graph.output_node()])]
        wanted = {node for _, inputs in needs for node in inputs}
        for run, (members, inputs) in zip(runs, needs, strict=False):
            if run[0].target not in _SYNC_OPS:
                outputs = [node for node in run if node in wanted]
                # Inductor would reuse a collective's input at once, if the wait is in another piece.
                compile_run = backends.uncompiled if effects.is_collective(run[0]) else compile_piece
                call = compile_run(_subgraph(module, members, inputs, outputs))
                self._instructions.append(
                    _Instruction(_stream(run[0]), call, _names(inputs), _names(outputs))
                )
            elif device.type != "cpu":
                self._instructions.append(_sync(run[0]))
        members, inputs = needs[-1]
        results = backends.uncompiled(_subgraph(module, members[:-1], inputs, members[-1].args[0]))
        self._instructions.append(_Instruction(None, results, _names(inputs)))
        last_reader = {name: instruction for instruction in self._instructions for name in instruction.inputs}
        for name, instruction in last_reader.items():
            instruction.last_uses.append(name)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        values = dict(zip(self._inputs, args, strict=True))
        args.clear()
        if self._device.type == "cpu":
            return self._run(values, None)
        caller = torch.accelerator.current_stream(self._device)
        try:
            with torch.accelerator.device_index(self._device.index):
                return self._run(values, dict([(None, caller), *self._bound.items()]))
        except BaseException:
            torch.accelerator.set_stream(caller)
            for stream in self._bound.values():  # or their work would outlive the memory that it uses
                caller.wait_stream(stream)
            raise

    def _run(self, values: dict[str, Any], real: dict[Stream | None, torch.Stream] | None) -> Sequence[Any]:
        current = None
        for instruction in self._instructions:
            if real and instruction.stream != current:
                torch.accelerator.set_stream(real[current := instruction.stream])
            values[_CURRENT] = real and real[current]
            arguments = [values[name] for name in instruction.inputs]
            for name in instruction.last_uses:
                del values[name]
            results = instruction.call(arguments)
            values.update(zip(instruction.outputs, results, strict=False))
        return results


def _sync(node: fx.Node) -> _Instruction:
    stream = _stream(node)
    if node.target is streams.keep_alive:
        tensors = [source for source in node.all_input_nodes if not fx_meta.value_of(source).is_cpu]
        return _Instruction(stream, _record_stream, [_CURRENT, *_names(tensors)])
    event = f"event {node.args[0]}"
    if node.target is streams.record_event:
        return _Instruction(stream, lambda given: [torch.Stream.record_event(*given)], [_CURRENT], [event])
    return _Instruction(stream, lambda given: [torch.Stream.wait_event(*given)], [_CURRENT, event])


def _record_stream(given: list[Any]) -> Sequence[Any]:
    stream, *tensors = given
    for tensor in tensors:
        tensor.record_stream(stream)
    return ()


def _launches_nothing(node: fx.Node) -> bool:
    """Such nodes are copied into each piece that reads them, so only whole buffers pass between pieces."""
    if node.op != "call_function":
        return node.op == "get_attr"
    return effects.is_scalar(node) or effects.is_view(node) or effects.is_empty_op(node)


def _stream(node: fx.Node) -> Stream | None:
    return streams.side_stream(streams.stream_of(effects.producer_of(node)))


def _run_key(node: fx.Node) -> object:
    op = effects.producer_of(node)
    return op if op.target in _SYNC_OPS or effects.is_collective(op) else _stream(node)


def _members_and_inputs(run: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes of a run's piece, and that piece's inputs."""
    placeholders = run[0].graph.find_nodes(op="placeholder")
    # Sizes come first, since the shapes of the others are written in them.
    inputs = {node: None for node in placeholders if isinstance(fx_meta.value_of(node), torch.SymInt)}
    members = set(fx_meta.with_ancestors(run, _launches_nothing))
    sources = (source for node in sorted(members) for source in node.all_input_nodes)
    inputs |= {source: None for source in sources if source not in members}
    return sorted(members), list(inputs)


def _subgraph(
    module: fx.GraphModule, members: list[fx.Node], inputs: list[fx.Node], outputs: Any
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {"val": node.meta.get("val")}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(fx.node.map_arg(outputs, copies.__getitem__)))
    return fx.GraphModule(module, graph)


def _names(nodes: Sequence[fx.Node]) -> list[str]:
    return [node.name for node in nodes]
