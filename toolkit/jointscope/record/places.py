"""Works out where each node comes from: its phase, its module, its line and its Dynamo node."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import fx

from jointscope.fx.sources import user_source
from jointscope.internals import fx_meta
from jointscope.model.records import Source
from jointscope.record.names import Name


@dataclass(frozen=True)
class Place:
    module: str | None = None
    source: Source | None = None
    origin: str | None = None
    functions: tuple[int, ...] = ()


class Places:
    """The places of one frame's nodes. Holds no FX objects."""

    def __init__(self, names: dict[int, Name], frame_module: str | None, frame_source: Source) -> None:
        self._names = names
        self._frame = Place(frame_module, frame_source)
        self._sources: dict[str, Source | None] = {}
        self._dynamo: dict[tuple[int | str, str], Place] = {}
        self._by_number: dict[int, Place] = {}

    def learn_dynamo(self, module: fx.GraphModule, owner: str | None = None) -> None:
        """A node in the body of a Function or a checkpoint belongs to the node that calls that body."""
        for node in module.graph.nodes:
            place = Place(
                self._module(node) or self._frame.module,
                self._source(node) or self._frame.source,
                owner or node.name,
            )
            self._dynamo[id(module.graph), node.name] = place
            if owner is None:  # a backend may be given a copy of the graph
                self._dynamo[fx_meta.stack_text(node), node.name] = place
            body = getattr(module, str(node.target), None) if node.op == "get_attr" else None
            if isinstance(body, fx.GraphModule):
                self.learn_dynamo(body, owner or next(iter(node.users), node).name)

    def learn_function(self, number: int, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            for key in ((id(node.graph), node.name), (fx_meta.stack_text(node), node.name)):
                if place := self._dynamo.get(key):
                    self._dynamo[key] = replace(place, functions=(*place.functions, number))

    def learn_joint(self, graph: fx.Graph) -> None:
        """Notes where each forward op is, so that its backward is placed even if the op is optimised away."""
        for node in graph.nodes:
            self._own_place(node)

    def of_dynamo(self, nodes: Iterable[fx.Node]) -> dict[fx.Node, Place]:
        return {node: self._dynamo.get((id(node.graph), node.name), Place()) for node in nodes}

    def of_aot(self, graph: fx.Graph) -> dict[fx.Node, Place]:
        places = {node: place for node in graph.nodes if (place := self._own_place(node))}
        # What the compiler added serves the op that reads it, or else finishes the op that it reads.
        ops = [node for node in graph.nodes if node.op == "call_function"]
        accumulations = [node for node in ops if fx_meta.is_accumulation(node)]
        for nodes, look_ahead in ((accumulations, False), (ops[::-1], True), (ops, False)):
            for node in nodes:
                neighbours = node.users if look_ahead else reversed(node.all_input_nodes)
                known = next((places[other] for other in neighbours if other in places), None)
                if known and node not in places:
                    places[node] = replace(known, source=self._source(node) or known.source, functions=())
        for node in graph.find_nodes(op="placeholder"):
            reader = next((places[user] for user in node.users if user in places), Place())
            places.setdefault(node, Place(source=reader.source))
        return places

    def _own_place(self, node: fx.Node) -> Place | None:
        if node.op == "output" or fx_meta.is_accumulation(node):
            return None
        number = fx_meta.sequence_number(node)
        for graph_id, name in fx_meta.traced_from(node):
            place = self._dynamo.get((graph_id, name)) or self._dynamo.get((fx_meta.stack_text(node), name))
            if place:
                # Ops that need no gradient repeat the last number, so the first holder is the owner.
                if number is not None and fx_meta.tagged_phase(node) == "forward":
                    self._by_number.setdefault(number, place)
                return place
        if number in self._by_number and fx_meta.tagged_phase(node) == "backward":
            return self._by_number[number]
        module, source = self._module(node), self._source(node)
        return Place(module, source) if module and source else None

    def _module(self, node: fx.Node) -> str | None:
        stack = fx_meta.module_stack(node)
        # A helper module that is no part of the model works for the part that called it.
        named = next((self._names[identity].text for identity, _ in stack if identity in self._names), None)
        if named or not stack:
            return named
        return fx_meta.readable_expression(stack[0][1]).removeprefix("self.")

    def _source(self, node: fx.Node) -> Source | None:
        text = fx_meta.stack_text(node)
        if text not in self._sources:
            self._sources[text] = user_source(fx_meta.parse_stack(text))
        return self._sources[text]
