"""Tracks which allocation backs each tensor of an FX graph, through views and in-place ops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch import Tensor, fx

from jointscope.internals import effects, fx_meta
from jointscope.model.records import Access


class AllocationTracker:
    """An allocation is represented by an `Access` that reads all of it. `numbers` yields their ids."""

    def __init__(self, numbers: Iterator[int], with_host: bool) -> None:
        self._numbers = numbers
        self._with_host = with_host
        self._by_node: dict[fx.Node, dict[object, Access]] = defaultdict(dict)  # by storage
        self._known_tensors: dict[fx.Node, list[tuple[object, Tensor]]] = {}
        self._reads: dict[fx.Node, list[Access]] = {}

    def of(self, *nodes: fx.Node) -> list[Access]:
        return [held for node in nodes for held in self._by_node[node].values()]

    def reads(self, node: fx.Node) -> list[Access]:
        if node not in self._reads:
            self._reads[node] = self._accesses(node, "read", ...)
        return self._reads[node]

    def writes(self, nodes: Iterable[fx.Node], index: Any) -> list[Access]:
        return [access for node in nodes for access in self._accesses(node, "write", index)]

    def needs_gradient(self, node: fx.Node) -> bool:
        return any(tensor.requires_grad for _, tensor in self._tensors(node))

    def add_inputs(self, inputs: list[fx.Node], known: dict[str, list[Access]]) -> list[Access]:
        """Returns the inputs' new allocations. `known` has those of saved tensors, by placeholder name."""
        shared: dict[object, Access] = {}
        for node in inputs:
            for storage, _ in self._tensors(node):
                earlier = known.get(node.name) or [shared.setdefault(storage, self._allocate(node))]
                self._by_node[node][storage] = earlier[0]
        return list(shared.values())

    def enter_subgraph(self, call: fx.Node, body: fx.Graph) -> None:
        given = {key: held for source in call.all_input_nodes for key, held in self._by_node[source].items()}
        for node in body.find_nodes(op="placeholder"):
            self._by_node[node] = {
                key: given.get(key) or self._allocate(node) for key, _ in self._tensors(node)
            }

    def leave_subgraph(self, call: fx.Node, body: fx.Graph) -> None:
        returned: list[fx.Node] = []
        fx.node.map_arg(body.output_node().args, returned.append)
        storages = (storage for storage, _ in self._tensors(call))
        self._by_node[call] = dict(zip(storages, self.of(*returned), strict=False))

    def add_results(self, node: fx.Node, aliases: bool | None) -> list[Access]:
        """Returns the allocations that this op makes for its results.

        `aliases` says whether the results alias an argument. With None, the fake tensors' storages decide.
        """
        made = []
        held_here = self._by_node[node]
        sources = [self._by_node[source] for source in node.all_input_nodes if aliases is not False]
        for storage, _ in self._tensors(node):
            held = held_here.get(storage) or next(
                (each[storage] for each in sources if storage in each), None
            )
            if held is None and aliases:
                held = next((held for each in sources for held in each.values()), None)
            if held is None:
                made.append(held := self._allocate(node))
            held_here[storage] = held
        return made

    def _accesses(self, node: fx.Node, mode: Literal["read", "write"], index: Any) -> list[Access]:
        known = ((self._by_node[node].get(storage), tensor) for storage, tensor in self._tensors(node))
        return [
            Access(held.memory, held.tensor, mode, effects.span(tensor, index))
            for held, tensor in known
            if held
        ]

    def _tensors(self, node: fx.Node) -> list[tuple[object, Tensor]]:
        if node not in self._known_tensors:
            # In a GPU graph, CPU tensors cannot race: the host runs their ops in program order.
            tensors = fx_meta.tensors_of(node)
            counted = (tensor for tensor in tensors if self._with_host or not tensor.is_cpu)
            self._known_tensors[node] = [(fx_meta.storage_of(tensor), tensor) for tensor in counted]
        return self._known_tensors[node]

    def _allocate(self, node: fx.Node) -> Access:
        return Access(next(self._numbers), node.name)
