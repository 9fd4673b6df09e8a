"""The ways to colour a graph."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from jointscope.analysis.folding import wildcard_indices
from jointscope.model.records import CALLER, Command, MeasuredKernel, Node
from jointscope.model.text import byte_size

Colouring = Literal["stream", "phase", "saved", "bytes", "module"]

# Okabe and Ito's palette, which holds up under each common colour blindness. Its two darkest
# are lightened to carry black text.
BLUE, ORANGE, GREEN, YELLOW, PINK = "#56B4E9", "#E69F00", "#33B18F", "#F0E442", "#CC79A7"
CATEGORIES = (BLUE, ORANGE, GREEN, YELLOW, PINK, "#E07B39", "#C6DBEF")
NEUTRAL, OVERFLOW, RACE = "#FFFFFF", "#BBBBBB", "#D7191C"
# One hue from light to dark, so the order survives without colour too.
_RAMP = ("#FFF5EB", "#FDD9B4", "#FDAE6B", "#F6853A", "#E8681A")


@dataclass(frozen=True)
class Colours:
    legend: dict[str, str]
    entry_of: Callable[[Node], str]

    def fill(self, node: Node) -> str:
        return self.legend[self.entry_of(node)]


def colours(colouring: str, nodes: Sequence[Node]) -> Colours:
    """The legend has only what `nodes` use."""
    if colouring not in get_args(Colouring):
        raise ValueError(
            f"color must be one of {', '.join(map(repr, get_args(Colouring)))}, not {colouring!r}."
        )
    builders = {
        "stream": _by_stream,
        "phase": _by_phase,
        "saved": _by_fate,
        "bytes": _by_bytes,
        "module": _by_module,
    }
    chosen = builders[colouring](nodes)
    used = set(map(chosen.entry_of, nodes))
    return Colours({entry: fill for entry, fill in chosen.legend.items() if entry in used}, chosen.entry_of)


def lane_fills(commands: Sequence[Command], kernels: Sequence[MeasuredKernel]) -> dict[str, str]:
    """For each stream, the caller's first, the colour that it has in graphs."""
    planned = {command.stream for command in commands if command.stream and command.action == "run"}
    names = sorted((planned | {kernel.stream for kernel in kernels}) - {CALLER})
    return {CALLER: NEUTRAL} | dict.fromkeys(names, OVERFLOW) | dict(zip(names, CATEGORIES, strict=False))


def _by_stream(nodes: Sequence[Node]) -> Colours:
    return _categories(nodes, lambda node: node.stream and f"on {node.stream}", f"on {CALLER}", "streams")


def _by_phase(nodes: Sequence[Node]) -> Colours:
    return Colours({"forward": BLUE, "backward": ORANGE}, lambda node: node.phase)


def _by_fate(nodes: Sequence[Node]) -> Colours:
    return Colours(
        {"saved": ORANGE, "recomputed": BLUE, "neither": NEUTRAL}, lambda node: node.fate or "neither"
    )


def _by_bytes(nodes: Sequence[Node]) -> Colours:
    largest = max((node.nbytes or 0 for node in nodes), default=0)
    limits = [largest // 4**steps for steps in reversed(range(len(_RAMP)))]
    entries = [f"up to {byte_size(limit)}" for limit in limits]
    legend = dict(zip(entries, _RAMP, strict=True))

    def entry(node: Node) -> str:
        return "not one tensor" if node.nbytes is None else entries[bisect.bisect_left(limits, node.nbytes)]

    return Colours(legend | {"not one tensor": OVERFLOW}, entry)


def _by_module(nodes: Sequence[Node]) -> Colours:
    """As deep into the module tree as the palette allows. Like blocks share a colour if they must."""
    modules = {node.module for node in nodes if node.module}
    groups = {module: module for module in modules}
    depth = max((module.count(".") + 1 for module in modules), default=1)
    while len(set(groups.values())) > len(CATEGORIES) and depth:
        groups = {module: wildcard_indices(".".join(module.split(".")[:depth])) for module in modules}
        depth -= 1
    return _categories(nodes, lambda node: groups.get(node.module or ""), "in no module", "modules")


def _categories(nodes: Sequence[Node], key: Callable[[Node], str | None], none: str, plural: str) -> Colours:
    names = sorted({name for name in map(key, nodes) if name})
    legend = dict(zip(names, CATEGORIES, strict=False))

    def entry(node: Node) -> str:
        name = key(node)
        return none if not name else name if name in legend else f"other {plural}"

    return Colours(legend | {f"other {plural}": OVERFLOW, none: NEUTRAL}, entry)
