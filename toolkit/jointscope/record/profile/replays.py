"""Follows CUDA graphs: what was launched while each was captured, and which kernels of a replay those are.

A replay runs no Python, and the profiler gives all of its kernels one launch.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jointscope.internals import trace
from jointscope.internals.trace import Event, Kernel

_CAPTURED = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|Memset|Memcpy)")


class Capture(NamedTuple):
    """The payload of two marks, at the start of a capture and at its end."""

    graph: object


class Replay(NamedTuple):
    """The payload of a mark before a replay."""

    graph: object


def recordings_in(events: list[Event]) -> dict[object, list[Event]]:
    marks: dict[object, list[Event]] = {}
    for event in trace.descendants(events):
        if isinstance(event.value, Capture):
            marks.setdefault(event.value.graph, []).append(event)
    return {graph: trace.between(events, at[0].end, at[-1].start) for graph, at in marks.items()}


def is_captured(event: Event) -> bool:
    return event.kind == "driver" and bool(_CAPTURED.match(event.name))


def fit(launched: Sequence[str], kernels: Sequence[Kernel]) -> bool:
    """Whether a replay's kernels are the capture's launches, in order. Only Inductor's have a known name."""
    if len(launched) != len(kernels):
        return False
    named = [
        (name, kernel) for name, kernel in zip(launched, kernels, strict=True) if name.startswith("triton_")
    ]
    # On several streams the order is not certain, unless the names confirm it.
    is_serial = len({kernel.stream for kernel in kernels}) <= 1
    return all(name == kernel.name for name, kernel in named) and (is_serial or bool(named))
