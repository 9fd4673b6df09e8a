"""Which allocations stand behind each node's tensors."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from torch import Tensor, fx

from jointscope.internals import effects, fx_meta
from jointscope.model.records import Access


class Holdings:
    """An allocation is kept as a read of all of it. `numbers` gives each new one its number."""

    def __init__(self, numbers: Iterator[int], with_host: bool) -> None:
        self._numbers, self._with_host = numbers, with_host
        self._held: dict[fx.Node, dict[object, Access]] = defaultdict(dict)  # by storage
        self._known_tensors: dict[fx.Node, list[tuple[object, Tensor]]] = {}
        self._reads: dict[fx.Node, list[Access]] = {}

    def of(self, node: fx.Node) -> list[Access]:
        return list(self._held[node].values())

    def reads(self, node: fx.Node) -> list[Access]:
        if node not in self._reads:
            self._reads[node] = self._uses(node, "read", ...)
        return self._reads[node]

    def writes(self, node: fx.Node, index: Any) -> list[Access]:
        return self._uses(node, "write", index)

    def needs_gradient(self, node: fx.Node) -> bool:
        return any(tensor.requires_grad for _, tensor in self._tensors(node))

    def receive(self, inputs: list[fx.Node], known: dict[str, list[Access]]) -> list[Access]:
        """Notes a graph's inputs, and returns the allocations that are not `known` by the input's name."""
        shared: dict[object, Access] = {}
        for node in inputs:
            for storage, _ in self._tensors(node):
                earlier = known.get(node.name) or [shared.setdefault(storage, self._allocation(node))]
                self._held[node][storage] = earlier[0]
        return list(shared.values())

    def pass_into(self, call: fx.Node, body: fx.Graph) -> None:
        given = {key: held for source in call.all_input_nodes for key, held in self._held[source].items()}
        for node in body.find_nodes(op="placeholder"):
            self._held[node] = {
                key: given.get(key) or self._allocation(node) for key, _ in self._tensors(node)
            }

    def pass_out_of(self, call: fx.Node, body: fx.Graph) -> None:
        returned: list[fx.Node] = []
        fx.node.map_arg(body.output_node().args, returned.append)
        results = [held for node in returned for held in self.of(node)]
        self._held[call] = dict(zip((storage for storage, _ in self._tensors(call)), results, strict=False))

    def compute(self, node: fx.Node, aliases: bool | None) -> list[Access]:
        """Notes an op's results, and returns their new allocations.

        `aliases` says whether they share an argument's memory. With None, the example values tell.
        """
        made, held_here = [], self._held[node]
        sources = [self._held[source] for source in node.all_input_nodes if aliases is not False]
        for storage, _ in self._tensors(node):
            held = held_here.get(storage) or next(
                (each[storage] for each in sources if storage in each), None
            )
            if held is None and aliases:
                held = next((held for each in sources for held in each.values()), None)
            if held is None:
                made.append(held := self._allocation(node))
            held_here[storage] = held
        return made

    def _uses(self, node: fx.Node, mode: Literal["read", "write"], index: Any) -> list[Access]:
        known = ((self._held[node].get(storage), tensor) for storage, tensor in self._tensors(node))
        return [
            Access(held.memory, held.tensor, mode, effects.span(tensor, index))
            for held, tensor in known
            if held
        ]

    def _tensors(self, node: fx.Node) -> list[tuple[object, Tensor]]:
        if node not in self._known_tensors:
            # Beside a GPU, CPU tensors do not race: the host does its own work in order.
            tensors = fx_meta.tensors_of(node)
            counted = (tensor for tensor in tensors if self._with_host or not tensor.is_cpu)
            self._known_tensors[node] = [(fx_meta.storage_of(tensor), tensor) for tensor in counted]
        return self._known_tensors[node]

    def _allocation(self, node: fx.Node) -> Access:
        return Access(next(self._numbers), node.name)
