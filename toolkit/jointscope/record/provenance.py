"""Works out each FX node's provenance: its module, its source line and the Dynamo node it came from."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import fx

from jointscope.fx.sources import source_in_trace
from jointscope.internals import fx_meta
from jointscope.model.records import Source
from jointscope.record.names import Name


@dataclass(frozen=True)
class Provenance:
    """`origin` names the Dynamo node. `functions` indexes the autograd.Function calls that contain it."""

    module: str | None = None
    source: Source | None = None
    origin: str | None = None
    functions: tuple[int, ...] = ()


class ProvenanceIndex:
    """The provenance of one frame's nodes in all stages. It holds no FX objects, so it keeps none alive."""

    def __init__(self, names: dict[int, Name], frame_module: str | None, frame_source: Source) -> None:
        self._names = names
        self._frame = Provenance(frame_module, frame_source)
        self._source_in_trace = functools.cache(source_in_trace)
        self._dynamo: dict[tuple[int | str, str], Provenance] = {}
        self._by_seq_nr: dict[int, Provenance] = {}

    def add_dynamo_graph(self, module: fx.GraphModule, owner: str | None = None) -> None:
        """A node in the body of a Function or a checkpoint belongs to the node that calls that body."""
        for node in module.graph.nodes:
            provenance = Provenance(
                self._module(node) or self._frame.module,
                self._source(node) or self._frame.source,
                owner or node.name,
            )
            self._dynamo[id(module.graph), node.name] = provenance
            if owner is None:  # a backend may be given a copy of the graph
                self._dynamo[fx_meta.stack_text(node), node.name] = provenance
            body = getattr(module, str(node.target), None) if node.op == "get_attr" else None
            if isinstance(body, fx.GraphModule):
                self.add_dynamo_graph(body, owner or next(iter(node.users), node).name)

    def add_function(self, number: int, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            for key in ((id(node.graph), node.name), (fx_meta.stack_text(node), node.name)):
                if provenance := self._dynamo.get(key):
                    self._dynamo[key] = replace(provenance, functions=(*provenance.functions, number))

    def add_joint_graph(self, graph: fx.Graph) -> None:
        """Call before Inductor's passes: they can remove a forward op whose backward nodes remain."""
        for node in graph.nodes:
            self._from_metadata(node)

    def of_dynamo(self, node: fx.Node) -> Provenance:
        return self._dynamo.get((id(node.graph), node.name), Provenance())

    def of_aot(self, graph: fx.Graph) -> dict[fx.Node, Provenance]:
        found = {node: own for node in graph.nodes if (own := self._from_metadata(node))}
        # A node that the compiler added inherits from one of its users, or else from one of its inputs.
        ops = [node for node in graph.nodes if node.op == "call_function"]
        accumulations = [node for node in ops if fx_meta.is_accumulation(node)]
        for nodes, from_users in ((accumulations, False), (ops[::-1], True), (ops, False)):
            for node in nodes:
                neighbours = node.users if from_users else reversed(node.all_input_nodes)
                known = next((found[other] for other in neighbours if other in found), None)
                if known and node not in found:
                    found[node] = replace(known, source=self._source(node) or known.source, functions=())
        for node in graph.find_nodes(op="placeholder"):
            reader = next((found[user] for user in node.users if user in found), Provenance())
            found.setdefault(node, Provenance(source=reader.source))
        return found

    def _from_metadata(self, node: fx.Node) -> Provenance | None:
        # A gradient accumulation's seq_nr can be that of an unrelated forward op (pytorch/pytorch#167572).
        if node.op == "output" or fx_meta.is_accumulation(node):
            return None
        number = fx_meta.sequence_number(node)
        for graph_id, name in fx_meta.traced_from(node):
            key = (graph_id, name) if (graph_id, name) in self._dynamo else (fx_meta.stack_text(node), name)
            if provenance := self._dynamo.get(key):
                if key[0] != graph_id:  # DDP's pieces name their nodes anew, so two on one line look alike
                    provenance = replace(provenance, module=self._module(node) or provenance.module)
                # An op that needs no gradient repeats the previous op's seq_nr, so the first one wins.
                if number is not None and fx_meta.tagged_phase(node) == "forward":
                    self._by_seq_nr.setdefault(number, provenance)
                return provenance
        if number in self._by_seq_nr and fx_meta.tagged_phase(node) == "backward":
            return self._by_seq_nr[number]
        module = self._module(node)
        source = self._source(node)
        return Provenance(module, source) if module and source else None

    def _module(self, node: fx.Node) -> str | None:
        stack = fx_meta.module_stack(node)
        # A module that is not a submodule of the model is attributed to the submodule that called it.
        named = next((self._names[identity].text for identity, _ in stack if identity in self._names), None)
        if named or not stack:
            return named
        return fx_meta.readable_expression(stack[0][1]).removeprefix("self.")

    def _source(self, node: fx.Node) -> Source | None:
        return self._source_in_trace(fx_meta.stack_text(node))
