"""Measures the memory of one pass, from its first planned call to the end of its backward."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jointscope.fx.objects import live_objects, tensors_in
from jointscope.internals import autograd, dispatch, rank_store
from jointscope.internals.patches.calls import module_arguments
from jointscope.measure import memory
from jointscope.model.records import Phase
from jointscope.passes.plan.allotment import Level, Slot
from jointscope.runtime.limit.residents import Residents


class Call(NamedTuple):
    region: str
    sizes: tuple[int, ...]  # its dynamic ones

    def covers(self, other: "Call") -> bool:
        pairs = zip(self.sizes, other.sizes, strict=False)
        return self.region == other.region and all(mine >= theirs for mine, theirs in pairs)


@dataclass(frozen=True)
class Pass:
    """`base` is what `allocated` gave at its start. That and `levels` count optimizer state yet to be made.

    `parts` make up its peak. `peak_at` is the index of that level, or None if it is in the optimizer's step.
    """

    calls: tuple[Call, ...]
    gradients: int  # how many existed at its start
    base: int
    levels: tuple[Level, ...]
    peak_at: int | None
    parts: Counter[str] = field(hash=False)
    rank: int | None = None

    @property
    def peak(self) -> int:
        return self.parts.total()

    @property
    def outline(self) -> object:
        return self.calls, self.gradients, [level[1:] for level in self.levels]

    @property
    def has_all_backwards(self) -> bool:
        return sum(1 for level in self.levels if level.running) == 2 * len(self.calls)

    def begins_like(self, first: Call, gradients: int) -> bool:
        return self.gradients == gradients and self.calls[0].covers(first)

    def covers(self, other: "Pass") -> bool:
        is_alike = self.gradients == other.gradients and len(self.calls) >= len(other.calls)
        return is_alike and all(map(Call.covers, self.calls, other.calls))

    def merged(self, other: "Pass") -> "Pass":
        """The higher of two with one outline, in each stretch."""
        levels = tuple(
            max(pair, key=lambda level: level.nbytes) for pair in zip(self.levels, other.levels, strict=True)
        )
        return replace(
            max(self, other, key=lambda each: each.peak), base=max(self.base, other.base), levels=levels
        )


def allocated(device: torch.device, residents: Residents) -> int:
    """The host has no such counter, so there it is what stays between steps."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else residents.nbytes().total()


class Measurement:
    """It runs torch's profiler until `stack` closes. Then `result` has the answer."""

    def __init__(
        self, stack: ExitStack, device: torch.device, residents: Residents, args: Sequence[Any]
    ) -> None:
        self._residents = residents
        self._is_gpu = device.type == "cuda"
        self._base = allocated(device, residents)
        self._gradients = residents.count_gradients()
        self._parts = residents.nbytes()
        # On the host, memory that is older than the pass counts once the pass turns out to use it.
        older = [] if self._is_gpu else live_objects(Tensor)
        upstream = [] if self._is_gpu else autograd.graph_tensors(args)[1]
        self._older = residents.blocks([*older, *upstream])
        # A frozen stem has read the batch already, and left no trace of that in autograd's graph.
        self._used = set(residents.blocks([] if self._is_gpu else tensors_in(module_arguments())))
        with autograd.without_torch_function():  # the last step's outputs count if this one frees them
            for output in (each for each in older if not each.is_leaf):
                stack.callback(weakref.finalize(output, self._used.update, residents.blocks([output])).detach)
        self._states: list[tuple[tuple[Slot, Phase] | None, frozenset[Slot]]] = [(None, frozenset())]
        self._stretches = stack.enter_context(memory.stretches_on(device))

    def use(self, values: Iterable[Any]) -> None:
        if not self._is_gpu:
            self._used.update(self._residents.blocks(values))

    def enter(self, slot: Slot, phase: Phase, *hook_arguments: Any) -> None:
        self._cut((slot, phase), self._states[-1][1] - {slot})

    def leave(self, slot: Slot, phase: Phase, *hook_arguments: Any) -> None:
        waiting = self._states[-1][1]
        holds = phase == "forward" or dispatch.backward_retains_graph()
        self._cut(None, waiting | {slot} if holds else waiting)

    def follow_backward(self, slot: Slot, node: Any) -> None:
        node.register_prehook(functools.partial(self.enter, slot, "backward"))
        node.register_hook(functools.partial(self.leave, slot, "backward"))

    def before_backward(self, roots: Sequence[Any]) -> None:
        leaves, saved = autograd.graph_tensors(roots)
        self._residents.add(leaves)
        self.use(saved)
        for blocks in self._residents.by_role().values():
            self._used.update(blocks)
        self._parts = self._residents.nbytes()

    def _cut(self, running: tuple[Slot, Phase] | None, waiting: frozenset[Slot]) -> None:
        self._states.append((running, waiting))
        memory.cut()

    def result(self, calls: Sequence[Call]) -> Pass:
        needs = self._residents.optimizer_needs()
        used = sum(self._older.get(address, 0) for address in self._used) + self._parts["DDP's buckets"]
        start = max(self._base, used) + needs.state
        parts = self._parts.copy()
        parts["optimizer state"] += needs.state
        parts["inputs, and whatever else was there before forward"] = start - parts.total()
        # Hooks that fire in a later backward add states, but no stretches.
        pairs = list(zip(self._stretches, self._states, strict=False))
        levels = tuple(Level(start + stretch.highest, *state) for stretch, state in pairs)
        at = max(range(len(levels)), key=lambda each: levels[each].nbytes)
        stretch, left = self._stretches[at], self._stretches[-1].last
        is_in_optimizer = needs.temporaries and left + needs.temporaries > stretch.highest
        if is_in_optimizer:
            parts["gradients"] += left
            parts["the optimizer's temporaries"] = needs.temporaries
        else:
            parts["activations and gradients from earlier in the step"] = stretch.first
            parts["that call" if levels[at].running else "that eager code"] = stretch.highest - stretch.first
        base, peak_at = self._base + needs.state, None if is_in_optimizer else at
        return Pass(tuple(calls), self._gradients, base, levels, peak_at, parts, rank_store.rank())
