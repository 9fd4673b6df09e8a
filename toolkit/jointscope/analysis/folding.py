"""Groups a graph's nodes into nested, collapsible boxes ("folds") for the explorer.

No path leaves a fold and re-enters it, so each can be laid out alone. A "side" is forward or backward.
"""

import heapq
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Literal

from jointscope.model.records import Graph, Node, Phase

SMALL = 40  # a graph of up to this many nodes is not folded, and no fold has more parts
_RANGES = 12
_LONGEST_PERIOD = 24
_FEW_INPUTS = 6
_FEW_OWN_OPS = 8


@dataclass(eq=False)
class Fold:
    """`parts` are folds and indices of nodes, in topological order. Those of a "repeat" are identical."""

    kind: Literal["side", "module", "function", "range", "repeat"]
    label: str
    parts: "list[Fold | int]"
    nodes: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.nodes = [at for part in self.parts for at in nodes_of(part)]


Part = Fold | int


def nodes_of(part: Part) -> list[int]:
    return part.nodes if isinstance(part, Fold) else [part]


def wildcard_indices(module: str) -> str:
    """One name for all the layers of a ModuleList: h.3.mlp becomes h.*.mlp."""
    return re.sub(r"(?<=\.)\d+\b", "*", module)


def drawn_nodes(graph: Graph) -> list[Node]:
    """Leaves out unused inputs, subgraph attributes, and keep_alive ops, which would double the edges."""
    ops = [node for node in graph.nodes if node.op != "keep_alive"]
    read = {name for node in ops for name in node.inputs}
    return [
        node
        for node in ops
        if node.computes or (node.name in read and (node.kind != "constant" or node.dtype))
    ]


def sides_of(nodes: Sequence[Node]) -> dict[str, Phase]:
    """Where each node runs: the partitioner may compute part of backward early, and save the result."""
    sides = {node.name: node.phase for node in nodes}
    if "forward" in sides.values():
        needed_early = {node.name for node in nodes if node.fate == "saved"}
        for node in reversed(nodes):
            if node.name in needed_early or sides[node.name] == "forward":
                sides[node.name] = "forward"
                needed_early.update(node.inputs)
    return sides


def fold(graph: Graph) -> list[Fold]:
    """A fold for forward and one for backward, of those that the graph has."""
    drawn = drawn_nodes(graph)
    positions = {node.name: at for at, node in enumerate(graph.nodes)}
    sides = sides_of(drawn)
    folds = []
    for side in ("forward", "backward"):
        if members := [positions[node.name] for node in drawn if sides[node.name] == side]:
            folds.append(Fold("side", side, _FoldBuilder(graph.nodes, members, len(drawn) > SMALL).parts))
    return folds


def initially_open(sides: Sequence[Fold]) -> Iterator[Fold]:
    """Every fold of a small graph. In a large one, each module that holds over half of its parent."""
    is_small = sum(len(side.nodes) for side in sides) <= SMALL
    pending = list(sides)
    for outer in pending:
        yield outer
        pending += (
            part
            for part in outer.parts
            if isinstance(part, Fold)
            and (is_small or (part.kind == "module" and 2 * len(part.nodes) > len(outer.nodes) > SMALL))
        )


class _FoldBuilder:
    def __init__(self, nodes: Sequence[Node], members: list[int], finds_repeats: bool) -> None:
        self._nodes = nodes
        self._finds_repeats = finds_repeats
        positions = {nodes[at].name: at for at in members}
        self._sources = {
            at: [
                positions[name]
                for name in (*nodes[at].inputs, *nodes[at].waits_for)
                if positions.get(name, at) < at
            ]
            for at in members
        }
        self._paths = {at: module.split(".") if (module := nodes[at].module) else [] for at in members}
        order = self._with_inputs_beside_readers(members)
        self._hashes = {at: self._hash_node(nodes[at]) for at in members}
        self._op_hashes = {at: node_hash * nodes[at].computes for at, node_hash in self._hashes.items()}
        self.parts = self._by_module(order, 0)

    def _with_inputs_beside_readers(self, members: list[int]) -> list[int]:
        readers: dict[int, list[int]] = {at: [] for at in members if not self._nodes[at].computes}
        for at in members:
            for source in self._sources[at]:
                if source in readers:
                    readers[source].append(at)
        arguments = [
            at for at in readers if self._nodes[at].kind in ("input", "tangent") and self._nodes[at].dtype
        ]
        for at, users in readers.items():
            if users:
                paths = [self._paths[user] for user in users]
                self._paths[at] = list(commonprefix(paths))  # noqa: RUF071 (it compares whole names here)
        self._read_inputs = {at for at, users in readers.items() if users}
        if len(arguments) <= _FEW_INPUTS:
            self._paths |= {at: [] for at in arguments}
        return sorted(members, key=lambda at: ((readers.get(at) or [at])[0], at))

    def _by_module(self, members: list[int], depth: int) -> list[Part]:
        keys = {at: self._paths[at][depth] for at in members if len(self._paths[at]) > depth}
        if not keys:
            return self._condense(self._by_function([*members]))
        own = [at for at in members if at not in keys and self._nodes[at].computes]
        if len(own) > _FEW_OWN_OPS and self._finds_repeats:
            keys |= dict.fromkeys(own, "")
        parts: list[Part] = []
        for group in _acyclic_groups(members, keys, self._sources, self._read_inputs):
            path = self._paths[group[0]]
            if len(group) == 1:
                parts += group
                continue
            inner = self._by_module(group, depth + 1)
            label = (
                ".".join(path[: depth + 1]) + ": own ops" * (len(path) == depth) if path else "in no module"
            )
            parts.append(Fold("module", label, inner) if inner[1:] else inner[0])
        return self._condense(self._by_function(parts))

    def _by_function(self, parts: list[Part]) -> list[Part]:
        if len(parts) <= SMALL:
            return parts
        # An input has no source line. It comes just before its first user, and takes that one's function.
        names = []
        name = None
        for part in reversed(parts):
            if isinstance(part, Fold):
                name = None
            elif (node := self._nodes[part]).computes:
                name = node.source and node.source.function
            names.append(name)
        runs = itertools.groupby(zip(reversed(names), parts, strict=True), key=lambda pair: pair[0])
        found: list[Part] = []
        for name, pairs in runs:
            run = [part for _, part in pairs]
            is_a_call = name and 2 < len(run) < len(parts)
            found += [Fold("function", f"{name}()", self._condense(run))] if is_a_call else run
        return found

    def _condense(self, parts: list[Part]) -> list[Part]:
        may_repeat = self._finds_repeats and (len(parts) > SMALL or Fold in map(type, parts))
        return self._in_ranges(self._with_repeats(parts) if may_repeat else parts)

    def _with_repeats(self, parts: list[Part]) -> list[Part]:
        hashes = list(map(self._hash_part, parts))
        found: list[Part] = []
        at = 0
        while at < len(parts):
            period, times = _repetition(hashes, at)
            has_a_box = any(isinstance(part, Fold) for part in parts[at : at + period])
            if times < 2 or not (has_a_box or (len(parts) > SMALL and times > 2 and period > 1)):
                skipped = max(1, period * (times - 1))  # a long run must be scanned once only
                found += parts[at : at + skipped]
                at += skipped
                continue
            rounds = [parts[start : start + period] for start in range(at, at + period * times, period)]
            copies = [each[0] if period == 1 else self._range(each) for each in rounds]
            found.append(Fold("repeat", self._range_label(copies), copies))
            at += period * times
        return found

    def _in_ranges(self, parts: list[Part]) -> list[Part]:
        if len(parts) <= SMALL:
            return parts
        size = max(math.ceil(len(parts) / _RANGES), _RANGES)
        pieces = (parts[start : start + size] for start in range(0, len(parts), size))
        return [self._range(self._in_ranges(piece)) if piece[1:] else piece[0] for piece in pieces]

    def _range(self, parts: list[Part]) -> Fold:
        return Fold("range", self._range_label(parts), parts)

    def _range_label(self, parts: list[Part]) -> str:
        named = [part for part in parts if isinstance(part, Fold) or self._nodes[part].computes] or parts
        first, last = (
            (part.label if isinstance(part, Fold) else self._nodes[part].name).split(" … ")[end]
            for part, end in ((named[0], 0), (named[-1], -1))
        )
        return first if first == last else f"{first} … {last}"

    def _hash_part(self, part: Part) -> int:
        """Equal for parts with the same ops, shapes, streams and saved tensors."""
        if not isinstance(part, Fold):
            return self._hashes[part]
        return hash((re.sub(r"\d+", "", part.label), sum(map(self._op_hashes.__getitem__, part.nodes))))

    @staticmethod
    def _hash_node(node: Node) -> int:
        what = node.op if node.computes else node.kind
        return hash((what, node.shape, node.dtype, node.fate == "saved", node.stream, bool(node.races_with)))


def _repetition(hashes: list[int], start: int) -> tuple[int, int]:
    """The period of the longest repeating run that begins at `start`, and its number of repetitions."""
    best = 1, 1
    for period in range(1, min(_LONGEST_PERIOD, (len(hashes) - start) // 2) + 1):
        end = start + period
        while end < len(hashes) and hashes[end] == hashes[end - period]:
            end += 1
        times = (end - start) // period
        if times > 1 and period * times > best[0] * best[1]:
            best = period, times
    return best


def _acyclic_groups(
    members: list[int], keys: dict[int, str], sources: dict[int, list[int]], inputs: set[int]
) -> list[list[int]]:
    """Nodes of one key share a group, unless that closes a cycle, as for a module that is called twice."""
    runs = [list(run) for _, run in itertools.groupby(members, lambda at: keys.get(at, at))]
    if len(runs) == len(members) - len(keys) + len(set(keys.values())):  # each key is one contiguous run
        return runs
    groups: list[list[int]] = []
    group_of: dict[int, int] = {}
    latest: dict[str | None, int] = {}
    successors: dict[int, set[int]] = defaultdict(set)
    waiting: list[int] = []  # inputs go where their first reader does
    for at in members:
        if at in inputs and at in keys:
            waiting.append(at)
            continue
        predecessors = {group_of[source] for source in sources[at] if source in group_of}
        group = latest.get(keys[at]) if at in keys else None
        if group is None or (predecessors != {group} and _reaches(successors, group, predecessors)):
            group = latest[keys.get(at)] = len(groups)
            groups.append([])
        if waiting and at in keys:
            groups[group] += waiting
            group_of |= dict.fromkeys(waiting, group)
            waiting = []
        groups[group].append(at)
        group_of[at] = group
        for predecessor in predecessors - {group}:
            successors[predecessor].add(group)
    return [groups[each] for each in _topological_order(successors, len(groups))]


def _reaches(successors: dict[int, set[int]], start: int, goals: set[int]) -> bool:
    goals = {goal for goal in goals if goal != start and start not in successors[goal]}
    seen = {start}
    pending = [start]
    for group in pending if goals else ():
        if group in goals:
            return True
        pending += successors[group] - seen
        seen |= successors[group]
    return False


def _topological_order(successors: dict[int, set[int]], count: int) -> Iterator[int]:
    """A topological sort that breaks ties by the lowest group number, which graphlib cannot do."""
    missing = [0] * count
    for successor in itertools.chain.from_iterable(successors.values()):
        missing[successor] += 1
    ready = [group for group in range(count) if not missing[group]]
    while ready:
        yield (group := heapq.heappop(ready))
        for successor in successors[group]:
            missing[successor] -= 1
            if not missing[successor]:
                heapq.heappush(ready, successor)
