"""Compiles one Dynamo graph under `memory=`, once for each plan that its calls need, and picks among them."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from torch import fx, nn

from jointscope.fx.callables import describe_frame
from jointscope.internals import dispatch, fx_meta, rank_store, saved_hooks
from jointscope.internals.listener import report_limitation
from jointscope.internals.patches import dynamo
from jointscope.measure import benchmarks
from jointscope.model.plan import PeakError
from jointscope.passes.plan.allotment import PADDING, Options
from jointscope.passes.plan.drafts import Drafts, Problems, fastest_of
from jointscope.passes.plan.problem import Decision, Usage
from jointscope.runtime.compile.attempts import Attempt, Compiler, record_of, report
from jointscope.runtime.compile.sizes import Sizes
from jointscope.runtime.limit import sharing
from jointscope.runtime.limit.measurement import Call
from jointscope.runtime.limit.open_calls import Graph
from jointscope.runtime.limit.plans import Plans
from jointscope.runtime.limit.setting import Setting

_TRIES = 3


class Region:
    def __init__(self, module: fx.GraphModule, code: CodeType, setting: Setting) -> None:
        self._module = module
        self._code = code
        self._setting = setting
        self._device = fx_meta.device_of(module.graph)
        tensors = fx_meta.tensors_of(*module.graph.find_nodes(op="placeholder"))
        inputs = [(str(each.shape), each.dtype, each.requires_grad) for each in tensors]
        self._has_parameters = any(isinstance(each, nn.Parameter) for each in tensors)
        self._key = rank_store.key_of(f"{module.code}{inputs}")
        self.sizes = Sizes(module, [])
        self._limit = sharing.limit_to_compile_for(self._device, setting)
        self.sizes.grow_to(self._limit.known.largest_sizes(self._key))

    def compile(self, compiler: Compiler) -> Graph:
        limit = self._limit
        problems: Problems = {}
        with benchmarks.under_limit(limit.free_bytes()):
            decide = functools.partial(_lowest, compiler, self._setting.pinned_bytes)
            goal = "lowest", self._setting.pinned_bytes
            graph, lowest = compiler.attempt(
                goal, decide, look=lambda its: problems.update(its.problems(True))
            )
            if lowest is None:
                return graph  # type: ignore[no-any-return]
            lowest.keep()
            calls = limit.known.positions_by_extra(self._key)
            others = limit.known.positions_without_extra(self._key)
            report(replace(record_of([lowest], lowest.usage.peak), memory_bytes=limit.nbytes, calls=others))
            graphs = {
                extra: _within(compiler, lowest, extra, limit.nbytes, its) or graph
                for extra, its in calls.items()
            }
        assert lowest.floor
        name, source, _ = describe_frame(dynamo.current_frame(), None)
        options = Options(problems, lowest.decision.solution.usage, lowest.decision.seconds)
        plans = Plans(
            Call(self._key, self.sizes.planned),
            name,
            source,
            self._code,
            dynamo.current_compile_id(),
            options,
            graph,
            lowest.usage,
            lowest.floor,
            graphs,
            dynamo.ends_at_graph_break(self._module),
            self._has_parameters,
        )
        return functools.partial(
            _call, plans, self.sizes.places_in(self._module), self._device, self._setting
        )


def _call(plans: Plans, places: list[int], device: Any, setting: Setting, *args: Any) -> Sequence[Any]:
    if dynamo.is_compiling():
        return _fake_call(plans, args)
    if device.type == "meta":
        report_limitation("On meta tensors memory= checks nothing, and each region keeps its lowest plan.")
        return plans.lowest(*args)
    if saved_hooks.is_in_checkpoint() or dispatch.backward_id() != -1:
        warnings.warn(
            f"{plans.name} is inside an eager activation checkpoint, whose two runs must save the same "
            "tensors. So it keeps its slowest plan, and is not measured. Remove the checkpoint: memory= "
            "recomputes what it has to.",
            stacklevel=1,
        )
        return plans.lowest(*args)
    return sharing.limit_on(device, setting).call(plans, tuple(args[at] for at in places), args)


def _fake_call(plans: Plans, args: Sequence[Any]) -> Sequence[Any]:
    """DDP calls each piece once, to compile the next for its strides. Each graph fakes its first call."""

    def strides(outputs: Sequence[Any]) -> list[str]:
        return [str(each.stride()) for each in fx_meta.tensors_in(outputs)]

    outputs = plans.lowest(*args)
    for extra, graph in plans.faster.items():
        if graph is not plans.lowest and strides(graph(*args)) != strides(outputs):
            plans.faster[extra] = plans.lowest
    return outputs


def _lowest(compiler: Compiler, pinned: int, drafts: Drafts) -> Decision:
    """Nobody knows yet how many calls share the pinned memory. So only a large region, with few, offloads."""
    is_large = sum(each.nbytes for each in drafts.get(False).builder.problem.values) > compiler.limit
    # Unfused code is slower, but stays closest to the plan, and the first step has no second try.
    return replace(drafts.holding_least(pinned * is_large), is_unfused=compiler.backend == "inductor")


def _within(
    compiler: Compiler, lowest: Attempt, extra: Usage, limit: int, calls: tuple[int, ...]
) -> Graph | None:
    """The fastest graph that allocates at most `extra` more than the lowest, if one is found."""
    room = extra.map(lambda more, used: used + more, lowest.usage)
    least = lowest.decision.solution.usage
    target = extra.map(lambda more, used: max(used, (used + more) / (1 + PADDING / 2)), least)
    attempts = list[Attempt]()
    while len(attempts) < _TRIES:
        is_unfused = compiler.backend == "inductor" and len(attempts) == _TRIES - 1
        decide = functools.partial(_fastest, target, is_unfused)
        try:
            graph, attempt = compiler.attempt(room, decide, is_retry=bool(attempts))
        except PeakError:
            attempt = None
        if attempt is None:
            break
        attempts.append(attempt)
        if attempt.usage.fits(room):
            attempt.keep()
            report(replace(record_of(attempts, room.peak), memory_bytes=limit, calls=calls))
            return graph  # type: ignore[no-any-return]
        report(None)
        # With offloading, copies in flight use all memory up to the target, whatever the solution's peak.
        aimed = target if attempt.decision.solution.offloaded else attempt.decision.solution.usage
        target = target.map(_lowered, aimed, attempt.usage, room, least)
    return None


def _lowered(target: int, aimed: int, used: int, allowed: int, least: int) -> float:
    return target if used <= allowed else max(least, aimed - (used - allowed) - PADDING / 2 * allowed)


def _fastest(target: Usage, is_unfused: bool, drafts: Drafts) -> Decision:
    if (found := fastest_of(drafts.problems(True), target)) is None:
        raise PeakError("No plan fits.")
    return replace(found, is_unfused=is_unfused)
