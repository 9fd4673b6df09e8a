"""Nests a graph's nodes into boxes. No path leaves a box and comes back, so each is laid out alone."""

import heapq
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from jointscope.model.records import Graph, Node, Phase

SMALL = 40  # so many nodes need no folding, and no box has more parts
_RANGES, _LONGEST_PERIOD, _FEW_INPUTS, _FEW_OWN_OPS = 12, 24, 6, 8


@dataclass(eq=False)
class Fold:
    """`parts` are folds and positions in the graph's nodes, sources first. Those of a "repeat" are alike."""

    kind: Literal["side", "module", "function", "range", "repeat"]
    label: str
    parts: "list[Fold | int]"
    nodes: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.nodes = [at for part in self.parts for at in nodes_of(part)]


Part = Fold | int


def nodes_of(part: Part) -> list[int]:
    return part.nodes if isinstance(part, Fold) else [part]


def like_modules(module: str) -> str:
    """One name for all the blocks of a list: h.*.mlp."""
    return re.sub(r"(?<=\.)\d+\b", "*", module)


def worth_drawing(graph: Graph) -> list[Node]:
    """Unread inputs and the bodies of higher-order ops tell nothing. keep_alive would double the edges."""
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
    drawn, positions = worth_drawing(graph), {node.name: at for at, node in enumerate(graph.nodes)}
    sides = sides_of(drawn)
    members = {
        side: [positions[node.name] for node in drawn if sides[node.name] == side]
        for side in ("forward", "backward")
    }
    return [
        Fold("side", side, _Folder(graph.nodes, each, len(drawn) > SMALL).parts())
        for side, each in members.items()
        if each
    ]


def open_at_first(sides: Sequence[Fold]) -> Iterator[Fold]:
    """All of a small graph. Of a large one, each box that is most of the one around it."""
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


class _Folder:
    def __init__(self, nodes: Sequence[Node], members: list[int], finds_repeats: bool) -> None:
        self._nodes, self._finds_repeats = nodes, finds_repeats
        positions = {nodes[at].name: at for at in members}
        self._sources = {
            at: [
                positions[name]
                for name in (*nodes[at].inputs, *nodes[at].waits_for)
                if positions.get(name, at) < at
            ]
            for at in members
        }
        split = {
            module: module.split(".") if module else [] for module in {nodes[at].module for at in members}
        }
        self._paths = {at: split[nodes[at].module] for at in members}
        self._order = self._with_inputs_beside_readers(members)
        self._marks = {at: self._mark(nodes[at]) for at in members}
        self._op_marks = {at: mark * nodes[at].computes for at, mark in self._marks.items()}

    def parts(self) -> list[Part]:
        return self._by_module(self._order, 0)

    def _with_inputs_beside_readers(self, members: list[int]) -> list[int]:
        readers: dict[int, list[int]] = {at: [] for at in members if not self._nodes[at].computes}
        for at in members:
            for source in self._sources[at]:
                if source in readers:
                    readers[source].append(at)
        given = [
            at for at in readers if self._nodes[at].kind in ("input", "tangent") and self._nodes[at].dtype
        ]
        for at, its in readers.items():
            if its:
                self._paths[at] = _common_start([self._paths[reader] for reader in its])
        self._read_inputs = {at for at, its in readers.items() if its}
        if len(given) <= _FEW_INPUTS:
            self._paths |= {at: [] for at in given}
        return sorted(members, key=lambda at: ((readers.get(at) or [at])[0], at))

    def _by_module(self, members: list[int], depth: int) -> list[Part]:
        keys = {at: self._paths[at][depth] for at in members if len(self._paths[at]) > depth}
        if not keys:
            return self._shortened(self._by_function([*members]))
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
        return self._shortened(self._by_function(parts))

    def _by_function(self, parts: list[Part]) -> list[Part]:
        if len(parts) <= SMALL:
            return parts
        # An input has no line, and stands just before its reader.
        names, name = [], None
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
            found += [Fold("function", f"{name}()", self._shortened(run))] if is_a_call else run
        return found

    def _shortened(self, parts: list[Part]) -> list[Part]:
        may_repeat = self._finds_repeats and (len(parts) > SMALL or Fold in map(type, parts))
        return self._in_ranges(self._with_repeats(parts) if may_repeat else parts)

    def _with_repeats(self, parts: list[Part]) -> list[Part]:
        marks = list(map(self._mark_of_part, parts))
        found: list[Part] = []
        at = 0
        while at < len(parts):
            period, times = _repetition(marks, at)
            has_a_box = any(isinstance(part, Fold) for part in parts[at : at + period])
            if times < 2 or not (has_a_box or (len(parts) > SMALL and times > 2 and period > 1)):
                skipped = max(1, period * (times - 1))  # a long run must be scanned once only
                found += parts[at : at + skipped]
                at += skipped
                continue
            rounds = [parts[start : start + period] for start in range(at, at + period * times, period)]
            copies = [each[0] if period == 1 else self._range(each) for each in rounds]
            found.append(Fold("repeat", self._span(copies), copies))
            at += period * times
        return found

    def _in_ranges(self, parts: list[Part]) -> list[Part]:
        if len(parts) <= SMALL:
            return parts
        size = max(math.ceil(len(parts) / _RANGES), _RANGES)
        pieces = (parts[start : start + size] for start in range(0, len(parts), size))
        return [self._range(self._in_ranges(piece)) if piece[1:] else piece[0] for piece in pieces]

    def _range(self, parts: list[Part]) -> Fold:
        return Fold("range", self._span(parts), parts)

    def _span(self, parts: list[Part]) -> str:
        named = [part for part in parts if isinstance(part, Fold) or self._nodes[part].computes] or parts
        first, last = (
            (part.label if isinstance(part, Fold) else self._nodes[part].name).split(" … ")[end]
            for part, end in ((named[0], 0), (named[-1], -1))
        )
        return first if first == last else f"{first} … {last}"

    def _mark_of_part(self, part: Part) -> int:
        """Equal for parts with the same ops on the same shapes and streams, of which the same are saved."""
        if not isinstance(part, Fold):
            return self._marks[part]
        return hash(
            (
                re.sub(r"\d+", "", part.label),
                sum(map(self._op_marks.__getitem__, part.nodes)),
            )
        )

    @staticmethod
    def _mark(node: Node) -> int:
        what = node.op if node.computes else node.kind
        return hash((what, node.shape, node.dtype, node.fate == "saved", node.stream, bool(node.races_with)))


def _common_start(paths: list[list[str]]) -> list[str]:
    levels = zip(*paths, strict=False)
    return [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]


def _repetition(marks: list[int], start: int) -> tuple[int, int]:
    """The period that covers the most from `start` on, and how often it occurs."""
    best = 1, 1
    for period in range(1, min(_LONGEST_PERIOD, (len(marks) - start) // 2) + 1):
        end = start + period
        while end < len(marks) and marks[end] == marks[end - period]:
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
    if len(runs) == len(members) - len(keys) + len(set(keys.values())):  # no key comes back
        return runs
    groups: list[list[int]] = []
    group_of: dict[int, int] = {}
    latest: dict[str | None, int] = {}
    followers: dict[int, set[int]] = defaultdict(set)
    waiting: list[int] = []  # inputs go where their first reader does
    for at in members:
        if at in inputs and at in keys:
            waiting.append(at)
            continue
        feeders = {group_of[source] for source in sources[at] if source in group_of}
        group = latest.get(keys[at]) if at in keys else None
        if group is None or (feeders != {group} and _reaches(followers, group, feeders)):
            group = latest[keys.get(at)] = len(groups)
            groups.append([])
        if waiting and at in keys:
            groups[group] += waiting
            group_of |= dict.fromkeys(waiting, group)
            waiting = []
        groups[group].append(at)
        group_of[at] = group
        for feeder in feeders - {group}:
            followers[feeder].add(group)
    return [groups[each] for each in _sources_first(followers, len(groups))]


def _reaches(followers: dict[int, set[int]], start: int, goals: set[int]) -> bool:
    goals = {goal for goal in goals if goal != start and start not in followers[goal]}
    seen, pending = {start}, [start]
    for group in pending if goals else ():
        if group in goals:
            return True
        pending += followers[group] - seen
        seen |= followers[group]
    return False


def _sources_first(followers: dict[int, set[int]], count: int) -> Iterator[int]:
    """Otherwise in the order in which they began, which graphlib does not keep."""
    missing = [0] * count
    for follower in itertools.chain.from_iterable(followers.values()):
        missing[follower] += 1
    ready = [group for group in range(count) if not missing[group]]
    while ready:
        yield (group := heapq.heappop(ready))
        for follower in followers[group]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, follower)
