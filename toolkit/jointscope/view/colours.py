"""The palette, and the ways to colour a graph's nodes."""

import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from jointscope.analysis.folding import wildcard_indices
from jointscope.model.records import CALLER, Command, MeasuredKernel, Node
from jointscope.model.text import byte_size, duration

Colouring = Literal["stream", "phase", "saved", "bytes", "module", "time", "error"]

# Okabe and Ito's palette, which holds up under each common colour blindness. Its two darkest
# are lightened to carry black text.
BLUE = "#56B4E9"
ORANGE = "#E69F00"
GREEN = "#33B18F"
YELLOW = "#F0E442"
PINK = "#CC79A7"
CATEGORIES = (BLUE, ORANGE, GREEN, YELLOW, PINK, "#E07B39", "#C6DBEF")
NEUTRAL = "#FFFFFF"
OVERFLOW = "#BBBBBB"
RACE = "#D7191C"
# One hue from light to dark, so the order survives without colour too.
_RAMP = ("#FFF5EB", "#FDD9B4", "#FDAE6B", "#F6853A", "#E8681A")
_ERRORS = (1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True)
class Colours:
    legend: dict[str, str]
    entry_of: Callable[[Node], str]


def colours(colouring: str, nodes: Sequence[Node], seconds: dict[str, float] | None = None) -> Colours:
    """The legend has only what `nodes` use. `seconds` is each node's time, if the run has a profile."""
    match colouring:
        case "stream":
            chosen = _categories(
                nodes, lambda node: node.stream and f"on {node.stream}", f"on {CALLER}", "streams"
            )
        case "phase":
            chosen = Colours({"forward": BLUE, "backward": ORANGE}, lambda node: node.phase)
        case "saved":
            legend = {"saved": ORANGE, "recomputed": BLUE, "neither": NEUTRAL}
            chosen = Colours(legend, lambda node: node.fate or "neither")
        case "bytes":
            chosen = _ramp(nodes, lambda node: node.nbytes, byte_size, 4, {"not one tensor": OVERFLOW})
        case "time":
            if seconds is None:
                raise ValueError(
                    'color="time" needs measured times, and this graph has none. Record with profile=True, '
                    "on a real device, and draw a graph of run.regions."
                )
            chosen = _ramp(
                nodes,
                lambda node: seconds.get(node.name) if node.computes else None,
                duration,
                2,
                {"no kernel": NEUTRAL},
            )
        case "error":
            chosen = _by_error(nodes)
        case "module":
            chosen = _by_module(nodes)
        case _:
            choices = ", ".join(map(repr, get_args(Colouring)))
            raise ValueError(f"color must be one of {choices}, not {colouring!r}.")
    used = set(map(chosen.entry_of, nodes))
    return Colours({entry: fill for entry, fill in chosen.legend.items() if entry in used}, chosen.entry_of)


def lane_fills(commands: Sequence[Command], kernels: Sequence[MeasuredKernel]) -> dict[str, str]:
    """The colour of each stream, as in graphs, starting with the caller's stream."""
    planned = {command.stream for command in commands if command.stream and command.action == "run"}
    names = sorted((planned | {kernel.stream for kernel in kernels}) - {CALLER})
    return {CALLER: NEUTRAL} | dict.fromkeys(names, OVERFLOW) | dict(zip(names, CATEGORIES, strict=False))


def _ramp(
    nodes: Sequence[Node],
    amount: Callable[[Node], float | None],
    as_text: Callable[[float], str],
    factor: int,
    without: dict[str, str],
) -> Colours:
    """In steps of `factor`. `without` is the legend's entry for the nodes that have no amount."""
    largest = max((amount(node) or 0 for node in nodes), default=0)
    limits = [largest / factor**steps for steps in reversed(range(len(_RAMP)))]
    entries = [f"up to {as_text(limit)}" for limit in limits]

    def entry(node: Node) -> str:
        found = amount(node)
        return next(iter(without)) if found is None else entries[bisect.bisect_left(limits, found)]

    return Colours(dict(zip(entries, _RAMP, strict=True)) | without, entry)


def _by_error(nodes: Sequence[Node]) -> Colours:
    if all(node.error is None for node in nodes):
        raise ValueError(
            'color="error" needs measured errors, and this graph has none. Draw a graph of run.regions, '
            "from a js.check that found a mismatch."
        )
    entries = [*(f"off by up to {100 * limit:g}%" for limit in _ERRORS), "off by more, or NaN"]

    def entry(node: Node) -> str:
        return "not compared" if node.error is None else entries[bisect.bisect_left(_ERRORS, node.error)]

    return Colours(dict(zip(entries, _RAMP, strict=True)) | {"not compared": OVERFLOW}, entry)


def _by_module(nodes: Sequence[Node]) -> Colours:
    """Goes as deep into the module tree as the palette allows, and deeper if one colour would cover most."""
    modules = sorted({node.module for node in nodes if node.module})
    deepest = max((module.count(".") + 1 for module in modules), default=1)
    groupings = [{module: module for module in modules}] + [
        {module: name(".".join(module.split(".")[:depth])) for module in modules}
        for name in (wildcard_indices, str)
        for depth in range(deepest, 0, -1)
    ]

    def badness(grouping: dict[str, str]) -> tuple[bool, int]:
        sizes = Counter(grouping.values())
        return 2 * max(sizes.values(), default=0) > max(len(modules), 2), max(len(sizes), len(CATEGORIES))

    groups = min(groupings, key=badness)
    largest = [name for name, _ in Counter(groups.values()).most_common(len(CATEGORIES))]
    return _categories(nodes, lambda node: groups.get(node.module or ""), "in no module", "modules", largest)


def _categories(
    nodes: Sequence[Node],
    key: Callable[[Node], str | None],
    none: str,
    plural: str,
    chosen: Sequence[str] = (),
) -> Colours:
    """`chosen` are the names that get a colour, by default the first."""
    names = sorted(chosen or {name for name in map(key, nodes) if name})
    legend = dict(zip(names, CATEGORIES, strict=False))

    def entry(node: Node) -> str:
        name = key(node)
        return none if not name else name if name in legend else f"other {plural}"

    return Colours(legend | {f"other {plural}": OVERFLOW, none: NEUTRAL}, entry)
