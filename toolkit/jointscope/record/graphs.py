"""Copies one frame's FX graphs into records."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx import backward_streams
from jointscope.fx.phases import joint_phases
from jointscope.internals import effects, fx_meta, partitions, saved_hooks, streams, triton_kernels
from jointscope.internals.listener import DynamoGraph
from jointscope.model.records import CALLER, Graph, Hook, Node, NodeKind, Output, Phase, Source
from jointscope.record.names import Name, Names
from jointscope.record.ordering import event_edges
from jointscope.record.places import Place, Places

# Autograd adds these as it saves a result, under the number of the op that made it.
_AUTOGRADS_OWN = ("aten.detach.default", "aten.alias.default")
_NEW_STREAM = re.compile(r"(\w+) = [\w.]*Stream\([^()]*\)")


class Copier:
    """Nodes come out with a stream's key, and kernels without what is learnt later. `Draft` settles both."""

    def __init__(self, traced: DynamoGraph, known: Names, module_id: int | None, source: Source) -> None:
        """`module_id` and `source` are those of the frame, for nodes that have none of their own."""
        names = known.by_id()
        self.stream_names: dict[str, str | None] = {}
        self.launch_keys: dict[int, tuple[int, int]] = {}
        owner = names.get(module_id or 0)
        self.places = Places(names, owner.text if owner else None, source)
        self.places.learn_dynamo(traced.module)
        for number, call in enumerate(traced.functions):
            bodies = (node for body in call.bodies for node in body.graph.nodes)
            self.places.learn_function(number, [*bodies, *call.inlined])
        for number, node in enumerate(triton_op_calls(traced), len(traced.functions)):
            self.places.learn_function(number, [node])
        self._inputs = {
            given.expression: names.get(id(given.value)) or _input_name(given.expression, given.value)
            for given in traced.inputs.values()
        }
        self.input_names = {
            id(given.value): self._inputs[given.expression].text for given in traced.inputs.values()
        }
        self._leaves = {
            given.expression for given in traced.inputs.values() if getattr(given.value, "is_leaf", False)
        }
        self.uses_streams = streams.uses_streams(traced.module)
        self._placeholders = {name: given.expression for name, given in traced.inputs.items()}

    def dynamo(self, module: fx.GraphModule) -> Graph:
        nodes = list(module.graph.nodes)
        inputs = {node: self._inputs.get(self._placeholders.get(node.name, "")) for node in nodes}
        records = self._nodes(nodes, self.places.of_dynamo(nodes), lambda _: "forward", inputs.get)
        return Graph(
            "Dynamo graph", records, fx_meta.readable_code(module), _numbered(nodes[-1].args, "output")
        )

    def body(self, title: str, module: fx.GraphModule, phase: Phase) -> Graph:
        nodes = list(module.graph.nodes)
        returned: Any = nodes[-1].args[0]
        if phase == "forward":
            outputs = _numbered(returned[0], "output") + _numbered(returned[1], "for backward")
        else:
            outputs = _numbered(returned, "gradient")
        records = self._nodes(nodes, self.places.of_dynamo(nodes), lambda _: phase)
        return Graph(title, records, fx_meta.readable_code(module), outputs)

    def excerpt(self, title: str, nodes: list[fx.Node]) -> Graph:
        records = self._nodes(nodes, self.places.of_dynamo(nodes), lambda _: "forward")
        return Graph(title, records, "\n".join(node.format_node() or "" for node in nodes))

    def aot(
        self, title: str, module: fx.GraphModule, expressions: Sequence[str | None], phase: Phase | None
    ) -> Graph:
        """A joint graph if `phase` is None."""

        def name_at(position: int | None) -> Name | None:
            in_range = position is not None and position < len(expressions)
            return self._inputs.get(expressions[position or 0] or "") if in_range else None

        nodes = list(module.graph.nodes)
        phases = dict.fromkeys(nodes, phase) if phase else joint_phases(module.graph)
        places = self.places.of_aot(module.graph)
        records = self._nodes(nodes, places, phases.__getitem__, lambda n: name_at(fx_meta.input_position(n)))
        labels = fx_meta.output_labels(nodes[-1], lambda at: getattr(name_at(at), "text", f"input {at}"))
        returned: Any = nodes[-1].args[0]
        outputs = tuple(
            Output(value.name, label)
            for value, label in zip(fx_meta.leaves(returned), labels, strict=False)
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
        inputs = {fx_meta.input_position(node): node for node in joint.find_nodes(op="placeholder")}
        output = joint.output_node()
        leaves = {
            gradient: inputs[at]
            for gradient, at in zip(
                fx_meta.leaves(output.args[0]), fx_meta.gradient_positions(output), strict=False
            )
            if at is not None and at < len(expressions) and expressions[at] in self._leaves
        }
        differing = {
            node.name: getattr(streams.side_stream(stream), "key", CALLER)
            for node, stream in backward_streams.in_eager(joint, leaves).items()
            if streams.side_stream(stream) != streams.side_stream(streams.stream_of(node))
        }
        return tuple(replace(node, eager_stream=differing.get(node.name)) for node in records)

    def _nodes(
        self,
        nodes: list[fx.Node],
        places: dict[fx.Node, Place],
        phase_of: Callable[[fx.Node], Phase],
        name_of: Callable[[fx.Node], Name | None] = lambda node: None,
    ) -> tuple[Node, ...]:
        syncs = {node: streams.sync_of(node) for node in nodes}
        lanes = {node: (sync and sync.stream) or streams.stream_of(node) for node, sync in syncs.items()}
        waits = event_edges((node, lanes[node], syncs[node]) for node in nodes if _makes_tensors(node, syncs))
        records = []
        for node in nodes:
            value, place, sync, stream = (
                fx_meta.value_of(node),
                places.get(node, Place()),
                syncs[node],
                lanes[node],
            )
            tensor = value if isinstance(value, Tensor) else None
            name = name_of(node) if node.op == "placeholder" else None
            if stream:
                self._name_stream(stream, None)
            if made := streams.stream_looked_up(node):
                self._name_stream(made, place.source)
            if launch := triton_kernels.launch_of(node, phase_of(node)):
                self.launch_keys[id(launch)] = triton_kernels.launch_key(node)
            records.append(
                Node(
                    name=node.name,
                    op=sync.op if sync else fx_meta.op_name(node),
                    kind="sync" if sync else _kind(node, name),
                    phase=phase_of(node),
                    inputs=tuple(source.name for source in node.all_input_nodes),
                    shape=None if tensor is None else fx_meta.plain_sizes(tensor.shape),
                    dtype=None if tensor is None else dtype_name(tensor),
                    nbytes=None if tensor is None else fx_meta.tensor_bytes(tensor),
                    stream=stream.key if stream else None,
                    module=_owner(name) or place.module,
                    source=place.source,
                    label=name.text if name else None,
                    waits_for=waits.get(node, ()),
                    origin=place.origin,
                    functions=place.functions,
                    launch=launch,
                    stream_rule=node.meta.get(backward_streams.RULE),
                    is_view=effects.is_view(node),
                    checkpoint=partitions.checkpoint_of(node),
                    checkpoint_asks=partitions.checkpoint_policy(node),
                    hook=Hook(*mark) if (mark := saved_hooks.mark_of(node)) else None,
                )
            )
        return tuple(records)

    def _name_stream(self, stream: streams.Stream, made_at: Source | None) -> None:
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


def _owner(name: Name | None) -> str | None:
    return name.text.rpartition(".")[0] if name and name.kind in ("parameter", "buffer") else None


def _kind(node: fx.Node, name: Name | None) -> NodeKind:
    if node.op == "placeholder":
        if fx_meta.is_tangent(node):
            return "tangent"
        return name.kind if name and name.kind != "module" else "input"
    if node.op in ("get_attr", "output"):
        return "constant" if node.op == "get_attr" else "output"
    return "accumulation" if fx_meta.is_accumulation(node) else "op"


def _makes_tensors(node: fx.Node, syncs: dict[fx.Node, streams.Sync | None]) -> bool:
    return node.op.startswith("call") and bool(syncs[node] or fx_meta.tensors_of(node))


def _numbered(values: Any, word: str) -> tuple[Output, ...]:
    numbered = enumerate(fx_meta.leaves(values))
    return tuple(Output(value.name, f"{word} {at}") for at, value in numbered if isinstance(value, fx.Node))


def _with_partners(nodes: list[fx.Node], records: tuple[Node, ...]) -> tuple[Node, ...]:
    """Points each backward node at the forward node that it differentiates."""
    forward: dict[tuple[str | None, int | None], str] = {}
    paired = []
    for node, record in zip(nodes, records, strict=True):
        number = fx_meta.sequence_number(node)
        if record.kind == "op" and record.origin:
            if record.phase == "backward":
                partner = forward.get((record.origin, number)) or forward.get((record.origin, None))
                record = replace(record, partner=partner)
            elif record.op not in _AUTOGRADS_OWN:
                forward[record.origin, number] = forward[record.origin, None] = record.name
        paired.append(record)
    return tuple(paired)
