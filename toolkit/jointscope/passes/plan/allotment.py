"""Shares one memory limit among all calls of all regions, from passes measured under the lowest plans.

A pass is one forward and its backward. A slot is a call of a region at one position in a pass. An extra is
how much more a slot may allocate than under its lowest plan. While a call waits for its backward, what it
holds adds to all that runs meanwhile. Its peaks add only to its own stretches.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jointscope.model.records import Phase
from jointscope.passes.plan import solver
from jointscope.passes.plan.drafts import Problems, fastest_of
from jointscope.passes.plan.problem import UNLIMITED, Usage

NO_EXTRA = Usage(0, 0, 0)
PADDING = 0.015  # the share that is added to each plan, since generated code differs from the solver's model
_MOST_PLANS = 3  # for one region, besides its lowest: each is a compile
_STEPS = 6  # between the lowest plan and the fastest
_AMPLE = 1.25  # no plan needs more than this many times what the fastest takes in the solver's model


class Slot(NamedTuple):
    position: int
    region: str


class Level(NamedTuple):
    """The peak of one stretch of a pass. `running` is None in eager code."""

    nbytes: int
    running: tuple[Slot, Phase] | None
    waiting: frozenset[Slot]


@dataclass(frozen=True)
class Options:
    """What a region can do. Its largest call is `growth` times as large as the `problems`."""

    problems: Problems
    lowest: Usage
    lowest_seconds: float
    growth: float = 1.0


class _Offer(NamedTuple):
    extra: Usage
    seconds: float


class Allotment:
    def __init__(
        self, levels: Sequence[Level], options: Mapping[str, Options], limit: int, pinned: int
    ) -> None:
        self._levels = levels
        self._slack = [max(0, limit - level.nbytes) for level in levels]
        self._slots: dict[str, list[Slot]] = defaultdict(list)
        # A call that never gets its backward may live on into the next pass, so it keeps the lowest plan.
        for slot in sorted(
            {each.running[0] for each in levels if each.running and each.running[1] == "backward"}
        ):
            self._slots[slot.region].insert(0, slot)
        self._options = {region: options[region] for region in self._slots}
        self._fastest = {region: _fastest_usage(each) for region, each in self._options.items()}
        total = sum(self._fastest[region].held * len(slots) for region, slots in self._slots.items())
        self._pinned = {region: pinned * each.held // max(1, total) for region, each in self._fastest.items()}
        self._offers = {
            slot: _Offer(NO_EXTRA, options[slot.region].lowest_seconds)
            for slots in self._slots.values()
            for slot in slots
        }

    def solve(self) -> dict[Slot, Usage]:
        """The extras of the slots that get any."""
        if len(self._offers) > 1:
            self._upgrade({region: self._menu(region) for region in self._slots})
        self._hand_out_the_rest()
        return {slot: offer.extra for slot, offer in self._offers.items() if offer.extra != NO_EXTRA}

    def _menu(self, region: str) -> list[_Offer]:
        """Plans from the lowest to the fastest that the slack allows, each faster than the one before."""
        options, slots = self._options[region], self._slots[region]
        rooms = [self._free([slot]) for slot in slots]
        free = NO_EXTRA.map(max, *rooms).map(lambda nbytes: nbytes / options.growth)
        top = options.lowest.map(
            lambda lowest, fastest, more: max(lowest, min(_AMPLE * fastest, (lowest + more) / (1 + PADDING))),
            self._fastest[region],
            free,
        )._replace(pinned=self._pinned[region])
        menu = [_Offer(NO_EXTRA, options.lowest_seconds)]
        for step in range(_STEPS + 1):
            room = top.map(lambda high, low, share=step / _STEPS: low + share * (high - low), options.lowest)
            if len(slots) > 1:  # what they hold adds up, and their peaks do not
                room = top._replace(held=room.held)
            usage, seconds = _best_within(room, options.problems, len(slots))
            if seconds < menu[-1].seconds:
                extra = usage.map(
                    lambda used, lowest: options.growth * max(0, (1 + PADDING) * used - lowest),
                    options.lowest,
                )
                menu.append(_Offer(extra._replace(pinned=top.pinned), seconds))
        return menu

    def _upgrade(self, menus: dict[str, list[_Offer]]) -> None:
        """Greedily, by time saved per byte. Of equal calls the last go first, whose backward is nearest."""
        upgrades = [
            (gain, slot, offer)
            for region, menu in menus.items()
            for gain, offer in _convex_steps(menu, len(self._slots[region]))
            for slot in self._slots[region]
        ]
        for _, slot, offer in sorted(upgrades, reverse=True):
            self._try(slot, offer)
        for slot in sorted(self._offers, reverse=True):
            for offer in reversed(menus[slot.region]):
                self._try(slot, offer)

    def _try(self, slot: Slot, offer: _Offer) -> None:
        present = self._offers[slot]
        others = {self._offers[each].extra for each in self._slots[slot.region] if each != slot}
        if offer.seconds >= present.seconds or len({*others, offer.extra} - {NO_EXTRA}) > _MOST_PLANS:
            return
        more = offer.extra.map(lambda new, old: new - old, present.extra)
        if more._replace(pinned=0).fits(self._free([slot])):
            self._give(slot, offer)

    def _hand_out_the_rest(self) -> None:
        """Each plan is solved again for its extra, so what is left over can still make it faster."""
        groups: dict[tuple[str, _Offer], list[Slot]] = defaultdict(list)
        for slot, offer in sorted(self._offers.items(), reverse=True):
            if offer.extra != NO_EXTRA or len(self._slots[slot.region]) == 1:
                groups[slot.region, offer].append(slot)
        for fields in (["held"], ["forward", "backward"]):
            for (region, _), slots in groups.items():
                options, offer = self._options[region], self._offers[slots[0]]
                ample = self._fastest[region].map(
                    lambda fastest, lowest, growth=options.growth: growth * max(0, _AMPLE * fastest - lowest),
                    options.lowest,
                )
                most = offer.extra.map(
                    lambda old, more, enough: max(old, min(old + more, enough)), self._free(slots), ample
                )
                extra = offer.extra._replace(
                    pinned=self._pinned[region], **{each: getattr(most, each) for each in fields}
                )
                for slot in slots if extra._replace(pinned=0) != NO_EXTRA else ():
                    self._give(slot, _Offer(extra, offer.seconds))

    def _free(self, slots: Sequence[Slot]) -> Usage:
        """How much more each of these slots can take, if all of them do."""
        free = dict.fromkeys(("forward", "held", "backward"), UNLIMITED)
        for level, slack in zip(self._levels, self._slack, strict=True):
            if waiting := len(level.waiting.intersection(slots)):
                free["held"] = min(free["held"], slack // waiting)
            if level.running and level.running[0] in slots:
                free[level.running[1]] = min(free[level.running[1]], slack)
        return Usage(**free)

    def _give(self, slot: Slot, offer: _Offer) -> None:
        old, self._offers[slot] = self._offers[slot].extra, offer
        for at, level in enumerate(self._levels):
            self._slack[at] -= _added(level, slot, offer.extra) - _added(level, slot, old)


def peak_with(levels: Sequence[Level], extras: Mapping[Slot, Usage]) -> int:
    return max(level.nbytes + sum(_added(level, *each) for each in extras.items()) for level in levels)


def _added(level: Level, slot: Slot, extra: Usage) -> int:
    if level.running and level.running[0] == slot:
        return int(getattr(extra, level.running[1]))
    return extra.held if slot in level.waiting else 0


def _best_within(room: Usage, problems: Problems, calls: int) -> tuple[Usage, float]:
    """A whole model takes seconds to solve, and can fill any room, so its LP relaxation stands in."""
    if calls == 1 and not all(map(solver.is_block, problems.values())):
        return room, min(each.seconds + solver.least_added_seconds(each, room) for each in problems.values())
    found = fastest_of(problems, room)
    return (found.solution.usage, found.seconds) if found else (room, math.inf)


def _fastest_usage(options: Options) -> Usage:
    found = fastest_of(options.problems, Usage.under(UNLIMITED, pinned=0))
    return options.lowest.map(max, found.solution.usage) if found else options.lowest


def _convex_steps(menu: list[_Offer], calls: int) -> Iterator[tuple[float, _Offer]]:
    """The offers on the lower convex hull of time over memory, each with the seconds it saves per byte."""

    def weight(offer: _Offer) -> float:
        return max(offer.extra.held, offer.extra.peak / calls)

    present = menu[0]
    while faster := [each for each in menu if each.seconds < present.seconds]:
        gains = (
            (
                (present.seconds - each.seconds) / more
                if (more := weight(each) - weight(present)) > 0
                else math.inf,
                each,
            )
            for each in faster
        )
        gain, present = max(gains)
        yield gain, present
