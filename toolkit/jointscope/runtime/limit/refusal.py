"""Words the refusal of `memory=`: what the whole step needs under the lowest plans, and what lowers that."""

from collections.abc import Iterator, Mapping

from jointscope.model.plan import PeakError
from jointscope.model.text import byte_size, size_argument
from jointscope.passes.plan.floor import Floor
from jointscope.runtime.limit.measurement import Pass
from jointscope.runtime.limit.plans import Plans

_HEADROOM = 1.005  # another run differs by a few small blocks


def over_limit(limit: int, worst: Pass, plans: Mapping[str, Plans]) -> PeakError:
    """`plans` are by region. Those of another rank's regions may be missing."""
    lowest = int(_HEADROOM * worst.peak)
    running = None if worst.peak_at is None else worst.levels[worst.peak_at].running
    rank = "" if worst.rank is None else f" on rank {worst.rank}"
    parts = ((text, nbytes) for text, nbytes in worst.parts.items() if 200 * abs(nbytes) >= worst.peak)
    lines = [
        f"This step cannot run under {byte_size(limit)}{rank}. The lowest limit to ask for is "
        f'{byte_size(lowest)}: pass memory="{size_argument(lowest)}".',
        f"With the lowest plans it needs {byte_size(worst.peak)}, {_where(worst, plans)}:",
        *(f"  {byte_size(nbytes):>10}  {text}" for text, nbytes in parts if nbytes > 0),
    ]
    advice = list(_advice(worst))
    if running and running[0].region in plans and 4 * worst.parts["that call"] >= worst.peak:
        highest = plans[running[0].region]
        lines.append(f"For that call and its saved tensors: {highest.floor.tensors}")
        # Advice on a head and its loss would mislead for a block.
        is_last = running[0].position == len(worst.calls) - 1
        if is_last and len({each.region for each in worst.calls}) == len(worst.calls):
            advice = [*_advice_on_head(worst, plans, highest), *advice]
    return PeakError(str(Floor("\n".join(lines), list(dict.fromkeys(advice)))), lowest)


def over_capacity(limit: int, needed: int, device: object, plans: Plans) -> PeakError:
    return PeakError(
        f"This step cannot run under {byte_size(limit)}, nor in all the memory of {device}. With the lowest "
        f"plans it needs at least {byte_size(needed)}, of which {plans.name} allocates "
        f"{byte_size(plans.usage.peak)}.\n{plans.floor}",
        needed,
    )


def over_pinned(bound: int, pinned: int) -> PeakError:
    return PeakError(
        f"The calls of this step would together pin {byte_size(pinned)} of host memory, which is over "
        f'{byte_size(bound)}. Pass pinned="{size_argument(pinned)}", or pinned=0 to offload nothing.'
    )


def _where(worst: Pass, plans: Mapping[str, Plans]) -> str:
    if worst.peak_at is None:
        return "in the optimizer's step"
    before = (each.running for each in reversed(worst.levels[: worst.peak_at + 1]))
    if (latest := next(filter(None, before), None)) is None:
        return "before forward"
    slot, phase = latest
    call = f" (call {slot.position + 1} of {len(worst.calls)})" * (len(worst.calls) > 1)
    place = f"the {phase} of {plans[slot.region].name if slot.region in plans else 'a region'}{call}"
    return f"in {place}" if worst.levels[worst.peak_at].running else f"in eager code after {place}"


def _advice_on_head(worst: Pass, plans: Mapping[str, Plans], last: Plans) -> Iterator[str]:
    before = plans.get(worst.calls[-2].region) if len(worst.calls) > 1 else None
    if before and before.ends_at_break and not last.has_parameters:
        yield f"Remove the graph break in {before.name}. A head is chunked only with its loss in one region."
    yield from last.floor.advice


def _advice(worst: Pass) -> Iterator[str]:
    parts = worst.parts
    if parts["the optimizer's temporaries"]:
        yield "Give the optimizer fused=True, which needs no temporaries."
    if 5 * parts["that eager code"] >= worst.peak:
        yield "Compile that eager code with memory= too. A head is chunked only together with its loss."
    if worst.gradients and worst.peak_at is not None and 10 * parts["gradients"] >= worst.peak:
        yield "Gradients existed before forward. Unless you accumulate them, call zero_grad() first."
    resident = parts["parameters and buffers"] + parts["gradients"] + parts["optimizer state"]
    if 2 * resident >= worst.peak:
        yield "Train fewer parameters, as LoRA does, or shard them with FSDP."
    if 4 * parts["optimizer state"] >= worst.peak:
        yield "Use an optimizer with less state, such as torch.optim.Adafactor."
    if worst.peak_at is not None:
        yield "Use a smaller batch."
