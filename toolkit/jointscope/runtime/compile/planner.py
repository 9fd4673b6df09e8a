"""Compiles a frame under `peak=`: plans, finds the generated code's peak, and replans if that is too high."""

import functools
from dataclasses import replace
from typing import Any

from jointscope.model.plan import PeakError
from jointscope.model.text import byte_size, size_argument
from jointscope.passes.plan import floor, solver
from jointscope.passes.plan.drafts import Drafts
from jointscope.passes.plan.problem import Decision, Usage
from jointscope.runtime.compile.attempts import Attempt, Compiler, record_of, report

_TRIES = 4  # before it takes the plan with the lowest peak
_MARGIN = 0.008  # the share of the limit by which each try aims lower than the last
_MARGIN_BYTES = 30 * 2**20  # on real models, Inductor's code often takes some 20 MiB that the solver omits
_MODEL_ERROR = 1.1  # the factor by which the peak of Inductor's code may differ from the solver's
_ESTIMATED = " That is an estimate: Inductor did not run, and its code may need more."
_HELD_LONGER = " That is more than the plan below, since the compiled code holds some tensors longer."


def compile_under_peak(compiler: Compiler) -> tuple[Any, Attempt | None]:
    """Raises PeakError if no plan fits."""
    limit = compiler.limit
    target = limit - int(max(_MARGIN * limit, min(_MARGIN_BYTES, 2 * _MARGIN * limit)))
    attempts = list[Attempt]()
    decision: Decision | None = None
    last_resorts = list[Attempt]()  # only these are tried under any limit, so a refusal can promise them
    while True:
        decide = functools.partial(_decide, compiler, target, decision)
        compiled, attempt = compiler.attempt("peak", decide, is_retry=bool(attempts))
        if attempt is None:
            return compiled, None
        attempts.append(attempt)
        decision = attempt.decision
        if attempt.usage.peak <= limit:
            attempt.keep()
            report(record_of(attempts, limit))
            return compiled, attempt
        has_run_out = decision.is_lowest and (decision.is_unfused or compiler.backend != "inductor")
        if has_run_out or last_resorts:
            last_resorts.append(attempt)
        if has_run_out:
            may_go_lower = compiler.backend == "inductor" and len(last_resorts) == 1
            if (decision := _below_floor(decision) if may_go_lower else None) is None:
                least, first = min(each.usage.peak for each in last_resorts), last_resorts[0]
                is_higher = least > _MODEL_ERROR * first.decision.solution.peak_bytes
                raise _refusal(limit, least, first.decision, first.floor, _HELD_LONGER * is_higher)
        report(None)
        # With offloading, copies in flight use all memory up to the target, whatever the solution's peak.
        if not decision.solution.offloaded:
            target = decision.solution.peak_bytes
        excess = attempt.usage.peak - limit + int(len(attempts) * _MARGIN * limit)
        is_spent = decision.is_lowest or decision.is_unfused or len(attempts) >= _TRIES
        target = 0 if is_spent else max(0, target - excess)


def _decide(compiler: Compiler, target: int, previous: Decision | None, drafts: Drafts) -> Decision:
    if target and (found := drafts.fastest(Usage.under(target))):
        holding = None if previous or not found.drops_outputs else _holding_outputs(drafts, compiler.limit)
        return holding or found
    if compiler.backend != "inductor":
        return drafts.lowest()
    if previous is None:
        lowest = drafts.lowest()
        if lowest.room.peak > _MODEL_ERROR * compiler.limit:  # so far off that Inductor need not run
            reason = floor.explain(drafts.get(lowest.is_chunked), lowest, drafts.obstacles)
            raise _refusal(compiler.limit, int(_MODEL_ERROR * lowest.room.peak), lowest, reason, _ESTIMATED)
        return lowest
    # Inductor may have fused a recomputation with a later kernel, whose tensors then come too early.
    should_fit = previous.is_lowest or previous.solution.peak_bytes <= compiler.limit
    is_worth_repeating = should_fit and not previous.is_unfused and drafts.suit(previous)
    return replace(previous if is_worth_repeating else drafts.lowest(), is_unfused=True)


def _holding_outputs(drafts: Drafts, limit: int) -> Decision | None:
    """A plan that leaves no margin is worth one try, if it lets the caller keep the outputs."""
    room = int((1 + _MARGIN) * limit)
    if min(each.floor for each in drafts.problems(False).values()) > room:
        return None
    holding = drafts.lowest(may_drop_outputs=False)
    return replace(holding, is_lowest=False) if holding.room.peak <= room else None


def _below_floor(lowest: Decision) -> Decision | None:
    """The lowest plan lets every stage take what the largest does, though Inductor may need less for that."""
    found = solver.below_floor(lowest.problem, int(lowest.room.peak / _MODEL_ERROR))
    if found is None:
        return None
    return replace(lowest, solution=found, room=Usage.under(found.peak_bytes), is_unfused=False)


def _refusal(
    limit: int, lowest: int, decision: Decision, reason: floor.Floor | None, caveat: str
) -> PeakError:
    if decision.drops_outputs:
        caveat += " It holds only if the large outputs are freed before backward."
    return PeakError(
        f"This step cannot be planned under {byte_size(limit)}. The lowest peak to ask for is "
        f'{byte_size(lowest)}: pass peak="{size_argument(lowest)}".{caveat}\n{reason}',
        lowest,
    )
