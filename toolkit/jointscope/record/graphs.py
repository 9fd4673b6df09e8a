"""Converts one Dynamo frame's FX graphs into `Graph` records, which hold no FX objects or tensors.

An "expression" is Dynamo's name for where a graph input comes from, such as `L['x']`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx import backward_streams
from jointscope.fx.phases import joint_phases
from jointscope.internals import effects, fx_meta, partitions, saved_hooks, streams, triton_kernels
from jointscope.internals.listener import DynamoGraph
from jointscope.internals.streams import Stream, Sync, side_stream
from jointscope.model.records import CALLER, Graph, Hook, Node, NodeKind, Output, Phase, Source, prominence
from jointscope.record.names import Name, QualifiedNames
from jointscope.record.provenance import Provenance, ProvenanceIndex

# Autograd inserts these when it saves an op's result, and they get that op's seq_nr.
_INSERTED_BY_AUTOGRAD = ("aten.detach.default", "aten.alias.default")
_NEW_STREAM = re.compile(r"(\w+) = [\w.]*Stream\([^()]*\)")


class GraphConverter:
    """Streams are left as keys, and Triton launches without timings. `FrameLog.regions` fills those in."""

    def __init__(
        self, traced: DynamoGraph, known: QualifiedNames, module_id: int | None, source: Source
    ) -> None:
        """`module_id` and `source` are those of the frame, for nodes that have none of their own."""
        names = known.by_id()
        self._classes = {name.text: name.class_name for name in names.values() if name.class_name}
        self.stream_names: dict[str, str | None] = {}
        self.launch_keys: dict[int, tuple[int, int]] = {}
        owner = names.get(module_id or 0)
        self.provenance = ProvenanceIndex(names, owner.text if owner else None, source)
        self.provenance.add_dynamo_graph(traced.module)
        for number, call in enumerate(traced.functions):
            bodies = (node for body in call.bodies for node in body.graph.nodes)
            self.provenance.add_function(number, [*bodies, *call.inlined])
        for number, node in enumerate(triton_op_calls(traced), len(traced.functions)):
            self.provenance.add_function(number, [node])
        inputs = traced.inputs.values()
        self._inputs = {
            each.expression: names.get(id(each.value)) or _input_name(each.expression, each.value)
            for each in inputs
        }
        self.input_names = {id(each.value): self._inputs[each.expression].text for each in inputs}
        self._leaves = {each.expression for each in inputs if getattr(each.value, "is_leaf", False)}
        self.uses_streams = streams.uses_streams(traced.module)

    def dynamo(self, traced: DynamoGraph) -> Graph:
        nodes = list(traced.module.graph.nodes)
        names = {name: self._inputs[each.expression] for name, each in traced.inputs.items()}
        records = self._nodes(dict.fromkeys(nodes, "forward"), self.provenance.of_dynamo, names)
        outputs = _numbered_outputs(nodes[-1].args, "output")
        return Graph("Dynamo graph", records, fx_meta.readable_code(traced.module), outputs)

    def module_classes(self, graphs: Iterable[Graph]) -> dict[str, str]:
        """The class of each module that has nodes in `graphs`, and of the modules around those."""
        paths = {node.module for graph in graphs for node in graph.nodes if node.module}
        around = {each for path in paths for each in accumulate(path.split("."), "{}.{}".format)}
        return {module: name for module, name in self._classes.items() if module in around}

    def body(self, title: str, module: fx.GraphModule, phase: Phase) -> Graph:
        """The forward or backward of an autograd.Function, which Dynamo traces as a subgraph."""
        nodes = list(module.graph.nodes)
        returned: Any = nodes[-1].args[0]
        if phase == "forward":
            outputs = _numbered_outputs(returned[0], "output")
            outputs += _numbered_outputs(returned[1], "for backward")
        else:
            outputs = _numbered_outputs(returned, "gradient")
        records = self._nodes(dict.fromkeys(nodes, phase), self.provenance.of_dynamo, {})
        return Graph(title, records, fx_meta.readable_code(module), outputs)

    def excerpt(self, title: str, nodes: list[fx.Node]) -> Graph:
        records = self._nodes(dict.fromkeys(nodes, "forward"), self.provenance.of_dynamo, {})
        return Graph(title, records, "\n".join(node.format_node() or "" for node in nodes))

    def aot(
        self, title: str, module: fx.GraphModule, expressions: Sequence[str | None], phase: Phase | None
    ) -> Graph:
        """A graph of AOTAutograd: the joint graph if `phase` is None. `expressions` are its inputs'."""
        name_at: dict[int | None, Name] = {
            at: self._inputs[each] for at, each in enumerate(expressions) if each in self._inputs
        }
        nodes = list(module.graph.nodes)
        phases = dict.fromkeys(nodes, phase) if phase else joint_phases(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        names = {node.name: name_at.get(fx_meta.input_position(node)) for node in placeholders}
        provenances = self.provenance.of_aot(module.graph)
        records = self._nodes(phases, provenances.get, names)
        labels = fx_meta.output_labels(nodes[-1], lambda at: getattr(name_at.get(at), "text", f"input {at}"))
        outputs = tuple(
            Output(value.name, label)
            for value, label in zip(fx_meta.leaves(nodes[-1].args), labels, strict=False)
            if label and isinstance(value, fx.Node)
        )
        if phase is None:
            records = _with_partners(nodes, records)
        if phase is None and self.uses_streams:
            records = self._with_eager_streams(module.graph, expressions, records)
        return Graph(title, records, fx_meta.readable_code(module), outputs)

    def _with_eager_streams(
        self, joint: fx.Graph, expressions: Sequence[str | None], records: tuple[Node, ...]
    ) -> tuple[Node, ...]:
        """Marks the gradient accumulations that eager autograd would run on another stream."""
        inputs = {fx_meta.input_position(node): node for node in joint.find_nodes(op="placeholder")}
        output = joint.output_node()
        returned = zip(fx_meta.leaves(output.args), fx_meta.gradient_positions(output), strict=False)
        leaves = {
            gradient: inputs[at]
            for gradient, at in returned
            if at is not None and at < len(expressions) and expressions[at] in self._leaves
        }
        differing = {
            node.name: getattr(side_stream(stream), "key", CALLER)
            for node, stream in backward_streams.in_eager(joint, leaves).items()
            if side_stream(stream) != side_stream(streams.stream_of(node))
        }
        return tuple(replace(node, eager_stream=differing.get(node.name)) for node in records)

    def _nodes(
        self,
        phases: Mapping[fx.Node, Phase],
        provenance_of: Callable[[fx.Node], Provenance | None],
        input_names: Mapping[str, Name | None],
    ) -> tuple[Node, ...]:
        """Converts the keys of `phases`, which are in graph order."""
        syncs = {node: streams.sync_of(node) for node in phases}
        waits = _event_edges(syncs)
        records = []
        for node, sync in syncs.items():
            provenance = provenance_of(node) or Provenance()
            stream = _stream_of(node, sync)
            value = fx_meta.value_of(node)
            tensor = value if isinstance(value, Tensor) else None
            name = input_names.get(node.name) if node.op == "placeholder" else None
            if stream:
                self._name_stream(stream, None)
            if made := streams.stream_looked_up(node):
                self._name_stream(made, provenance.source)
            if launch := triton_kernels.launch_of(node, phases[node]):
                self.launch_keys[id(launch)] = triton_kernels.launch_key(node)
            records.append(
                Node(
                    name=node.name,
                    op=sync.op if sync else fx_meta.op_name(node),
                    kind="sync" if sync else _kind(node, name),
                    phase=phases[node],
                    inputs=tuple(source.name for source in node.all_input_nodes),
                    shape=None if tensor is None else fx_meta.plain_sizes(tensor.shape),
                    dtype=None if tensor is None else dtype_name(tensor),
                    nbytes=None if tensor is None else fx_meta.tensor_bytes(tensor),
                    stream=stream.key if stream else None,
                    module=_owning_module(name) or provenance.module,
                    source=provenance.source,
                    label=name.text if name else None,
                    waits_for=waits.get(node, ()),
                    origin=provenance.origin,
                    functions=provenance.functions,
                    launch=launch,
                    stream_rule=node.meta.get(backward_streams.RULE),
                    is_view=effects.is_view(node),
                    checkpoint=partitions.checkpoint_of(node),
                    checkpoint_asks=partitions.checkpoint_policy(node),
                    hook=Hook(*mark) if (mark := saved_hooks.mark_of(node)) else None,
                    decomposed_from=fx_meta.decomposed_from(node),
                )
            )
        return tuple(records)

    def _name_stream(self, stream: Stream, made_at: Source | None) -> None:
        """A stream that is created inside the frame is named after the variable that it is assigned to."""
        assigned = _NEW_STREAM.fullmatch(made_at.text) if made_at else None
        name = stream.name or (assigned and assigned[1]) or None
        self.stream_names[stream.key] = self.stream_names.get(stream.key) or name


def triton_op_calls(traced: DynamoGraph) -> list[fx.Node]:
    return [node for node in fx_meta.all_nodes(traced.module) if triton_kernels.triton_op_name(node.target)]


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _input_name(expression: str, value: Any) -> Name:
    kind = "parameter" if isinstance(value, torch.nn.Parameter) else "input"
    return Name(fx_meta.readable_expression(expression), kind)  # type: ignore[arg-type]


def _owning_module(name: Name | None) -> str | None:
    return name.text.rpartition(".")[0] if name and name.kind in ("parameter", "buffer") else None


def _kind(node: fx.Node, name: Name | None) -> NodeKind:
    if node.op == "placeholder":
        if fx_meta.is_tangent(node):
            return "tangent"
        return name.kind if name and name.kind != "module" else "input"
    if node.op in ("get_attr", "output"):
        return "constant" if node.op == "get_attr" else "output"
    return "accumulation" if fx_meta.is_accumulation(node) else "op"


def _stream_of(node: fx.Node, sync: Sync | None) -> Stream | None:
    return (sync and sync.stream) or streams.stream_of(node)


def _event_edges(syncs: dict[fx.Node, Sync | None]) -> dict[fx.Node, tuple[str, ...]]:
    """Each node's predecessors in the chain op -> event record -> wait -> op on another stream."""
    edges: dict[fx.Node, tuple[str, ...]] = {}
    last_op: dict[Stream | None, str] = {}
    pending_waits: dict[Stream | None, list[str]] = {}
    records: dict[str, str] = {}
    for node, sync in syncs.items():
        if not node.op.startswith("call") or not (sync or fx_meta.tensors_of(node)):
            continue
        stream = side_stream(_stream_of(node, sync))
        earlier = None
        if sync is None:
            edges[node] = tuple(pending_waits.pop(stream, ()))
            last_op[stream] = node.name
        elif sync.action == "record" and sync.event:
            records[sync.event.key] = node.name
            earlier = last_op.get(stream)
        elif sync.action == "wait":
            pending_waits.setdefault(stream, []).append(node.name)
            earlier = records.get(sync.event.key) if sync.event else last_op.get(side_stream(sync.awaited))
        if earlier:
            edges[node] = (earlier,)
    return edges


def _numbered_outputs(values: Any, word: str) -> tuple[Output, ...]:
    numbered = enumerate(fx_meta.leaves(values))
    return tuple(Output(value.name, f"{word} {at}") for at, value in numbered if isinstance(value, fx.Node))


def _with_partners(nodes: list[fx.Node], records: tuple[Node, ...]) -> tuple[Node, ...]:
    """Sets each backward node's `partner` to the last of the most prominent forward nodes of its call."""
    forward: dict[tuple[str | None, int | None], Node] = {}
    paired = []
    for node, record in zip(nodes, records, strict=True):
        number = fx_meta.sequence_number(node)
        if record.kind == "op" and record.origin:
            if record.phase == "backward":
                partner = forward.get((record.origin, number)) or forward.get((record.origin, None))
                record = replace(record, partner=partner.name if partner else None)
            elif record.op not in _INSERTED_BY_AUTOGRAD:
                for key in ((record.origin, number), (record.origin, None)):
                    forward[key] = max(record, forward.get(key, record), key=prominence)
        paired.append(record)
    return tuple(paired)
