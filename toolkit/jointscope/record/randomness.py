"""Finds random numbers that backward draws anew: in a partitioned graph, and in an eager checkpoint."""

import functools
import pickle
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import fx

from jointscope.fx.objects import reachable
from jointscope.fx.sources import user_source
from jointscope.internals import effects
from jointscope.internals.listener import CheckpointedRegion
from jointscope.model.hazards import Redrawn
from jointscope.model.records import Graph

# For a line of code whose checkpoints are never recomputed, and so never settled.
_MAX_LOOKS = 256
# Each generator's name, which is None for torch's default ones, and what reads its state.
Generators = list[tuple[str | None, Callable[[], Any]]]


def redrawn_by_partition(
    forward: fx.GraphModule, backward: fx.GraphModule, recorded: Graph, region: str
) -> Iterator[Redrawn]:
    """Under a checkpoint, torch replays the random state with an op of its own, which does not count."""
    drawn = {node.name for node in forward.graph.nodes if effects.draws_random_numbers(node)}
    records = {node.name: node for node in recorded.nodes}
    for node in backward.graph.nodes:
        if node.name in drawn and effects.draws_random_numbers(node):
            # Inductor draws the seeds of all ops at once, and looks each op's up.
            is_seeds = "inductor_seeds" in records[node.name].op
            for each in [op for lookup in node.users for op in lookup.users] if is_seeds else [node]:
                name = "this line's random op" if is_seeds else records[each.name].op
                yield Redrawn(name, records[each.name].source, region)


class CheckpointDraws:
    """Reads the generators around a line's checkpoints, until one is recomputed. Later steps pay nothing."""

    def __init__(self, facts: dict[object, None]) -> None:
        self._facts = facts
        self._looks: Counter[object] = Counter()

    def add(self, region: CheckpointedRegion, roots: Callable[[], Any]) -> None:
        site = region.name, *((frame.filename, frame.lineno) for frame in region.stack)
        if self._looks[site] >= _MAX_LOOKS or _is_capturing():
            return
        self._looks[site] += 1
        generators = _generators(roots())
        states = [_read(generators)]
        region.on_boundary = functools.partial(self._on_boundary, site, region, generators, states)

    def _on_boundary(
        self, site: object, region: CheckpointedRegion, generators: Generators, states: list[list[int]]
    ) -> None:
        states.append(_read(generators))
        if len(states) < 4:
            return
        region.on_boundary = None
        self._looks[site] = _MAX_LOOKS
        for (name, _), start, end, restart, second_end in zip(generators, *states, strict=True):
            # A function that seeds its own generator ends in the same state both times.
            if start != end and restart not in (start, second_end) and second_end != end:
                self._facts[Redrawn(region.name, user_source(region.stack), generator=name)] = None


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _generators(roots: Any) -> Generators:
    defaults = [torch.default_generator, *torch.cuda.default_generators]
    found: Generators = [(None, each.get_state) for each in defaults]
    found += [("Python's random", random.getstate), ("NumPy's generator", numpy.random.get_state)]
    for value in reachable(roots):
        if issubclass(type(value), torch.Generator) and all(value is not each for each in defaults):
            found.append(("a torch.Generator of yours", value.get_state))
        elif type(value) in (random.Random, numpy.random.RandomState, numpy.random.Generator):
            found.append((f"a {type(value).__name__} of yours", functools.partial(pickle.dumps, value)))
    return found


def _read(generators: Generators) -> list[int]:
    states = (read() for _, read in generators)
    return [hash(pickle.dumps(each.tolist() if isinstance(each, torch.Tensor) else each)) for each in states]
