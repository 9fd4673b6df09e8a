"""The kinds of pass that have been measured under the lowest plans, and the extras that all of them allow."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from jointscope.passes.plan.allotment import Allotment, Options, Slot, peak_with
from jointscope.passes.plan.problem import Usage
from jointscope.runtime.limit.measurement import Call, Pass
from jointscope.runtime.limit.plans import Plans

_MARGIN = 0.01  # the share of the limit that no plan gets
_DRIFT = 0.005  # the share of it by which what is allocated before a pass may grow


class KnownPasses:
    def __init__(self, limit: int, pinned: int) -> None:
        self.extras: dict[Slot, Usage] = {}
        self._limit = limit
        self._pinned = pinned
        self._margin = int(_MARGIN * limit)
        self._passes: list[Pass] = []
        self._seen_once: list[object] = []
        self._solved: list[tuple[Pass, int]] = []  # each with the highest base at which `extras` fit

    def like(self, first: Call, gradients: int, base: int) -> list[Pass]:
        """Those that a pass which begins like this may turn out to be."""
        found = []
        for each in self._passes:
            slack = self._limit - each.peak
            drift = min(_DRIFT * self._limit, slack if slack >= 0 else math.inf)
            if each.begins_like(first, gradients) and base <= each.base + drift:
                found.append(each)
        return found

    def solved_like(self, first: Call, gradients: int, base: int) -> list[Pass]:
        return [each for each, most in self._solved if each.begins_like(first, gradients) and base <= most]

    def add(self, new: Pass) -> bool:
        """Returns whether it has calls that no known pass has, or is too high for the extras."""
        # A forward that never got its backward, such as an evaluation's, may have run into this pass.
        if not new.has_all_backwards and (new.rank, new.outline) not in self._seen_once:
            self._seen_once.append((new.rank, new.outline))
            return False
        is_new = not any(each.covers(new) for each in self._passes)
        is_new = is_new or peak_with(new.levels, self.extras) > self._limit
        if is_new and self.solved_like(new.calls[0], new.gradients, new.base):
            self._solved = []  # at its start, it cannot be told from a pass that the extras suit
        for at, each in enumerate(self._passes):
            if each.outline == new.outline:
                self._passes[at] = each.merged(new)
                break
        else:
            self._passes.append(new)
        return is_new

    def widen_margin(self, excess: int) -> None:
        self._margin += excess + int(_MARGIN * self._limit)
        self._solved = []

    def solve(self, plans: Mapping[str, Plans]) -> None:
        options = {region: self._options(each) for region, each in plans.items()}
        levels = [level for each in self._passes for level in each.levels]
        self.extras = Allotment(levels, options, self._limit - self._margin, self._pinned).solve()
        self._solved = []
        for each in self._passes:
            slack = self._limit - max(each.peak, peak_with(each.levels, self.extras))
            drift = max(slack - self._margin // 2, min(slack, int(_DRIFT * self._limit)), 0)
            self._solved.append((each, each.base + drift))

    def largest_sizes(self, region: str) -> tuple[int, ...]:
        sizes = (call.sizes for each in self._passes for call in each.calls if call.region == region)
        return tuple(map(max, zip(*sizes, strict=True)))

    def positions_without_extra(self, region: str) -> tuple[int, ...]:
        slots = {Slot(at, call.region) for each in self._passes for at, call in enumerate(each.calls)}
        return tuple(sorted(slot.position for slot in slots - self.extras.keys() if slot.region == region))

    def positions_by_extra(self, region: str) -> dict[Usage, tuple[int, ...]]:
        found: dict[Usage, tuple[int, ...]] = defaultdict(tuple)
        for slot, extra in sorted(self.extras.items()):
            if slot.region == region:
                found[extra] += (slot.position,)
        return dict(found)

    def is_compiled(self, plans: Plans) -> bool:
        """Whether it has a graph for each extra of its region."""
        region = plans.largest.region
        wanted = self.positions_by_extra(region).keys()
        is_large_enough = plans.largest.covers(Call(region, self.largest_sizes(region)))
        return not wanted or (wanted <= plans.faster.keys() and is_large_enough)

    def _options(self, plans: Plans) -> Options:
        """The growth is a guess, which can cost speed only: each plan is compiled for the largest sizes."""
        largest = math.prod(self.largest_sizes(plans.largest.region))
        return replace(plans.options, growth=max(1, largest) / max(1, math.prod(plans.largest.sizes)))
