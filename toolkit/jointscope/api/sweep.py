"""`sweep`: step time against peak memory, for `js.compile`'s limits and torch's budget."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

from jointscope.api.compile import compile, parse_bytes
from jointscope.api.observe import check_arguments
from jointscope.model.plan import PeakError, Point
from jointscope.model.text import byte_size, duration
from jointscope.view.picture import Picture
from jointscope.view.table import Table

if TYPE_CHECKING:
    from torch import Tensor

    from jointscope.record.step import Step

_TIMED_ROUNDS = 5
_MAX_WARM_UPS = 8
_PEAK_FRACTIONS = (0.7, 0.5, 0.35, 0.25)  # the default limits, relative to the budgets' highest peak


class Sweep(Picture):
    """A plot of `points`. Each has a `kind`, a `label`, and `peak_bytes` and `seconds` or a `failure`."""

    def __init__(self, points: tuple[Point, ...], is_on_gpu: bool) -> None:
        from jointscope.view.sweep_plot import figure  # matplotlib takes longer to import than a run to load

        self.points = points
        drawn = Picture.of_figure(figure(points, is_on_gpu), "sweep")
        super().__init__(drawn.svg, drawn.png, "sweep")

    def __repr__(self) -> str:
        rows = [
            (each.kind, each.label, each.failure, "")
            if each.failure
            else (each.kind, each.label, byte_size(each.peak_bytes), duration(each.seconds))
            for each in self.points
        ]
        return repr(Table("One step", ("", "asked for", "measured peak", "time"), rows))


def sweep(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    peaks: Iterable[int | str] | int | str | None = None,
    memory: Iterable[int | str] | int | str = (),
    budgets: Iterable[float] | float = (1.0, 0.5, 0.3, 0.15, 0.05),
    backend: Literal["inductor", "aot_eager"] = "inductor",
    loss: "Callable[[Any], Tensor] | None" = None,
) -> Sweep:
    """Measures a step's time and peak memory for each `activation_memory_budget` and each limit.

    `memory` and `peaks` are limits for `js.compile`. With `memory`, every point's peak includes what was
    allocated before the step. Without it, `peaks` are by default 70, 50, 35 and 25% of the highest peak among
    the `budgets`. `kwargs` and `loss` are as for `capture`. The model is left as it was.

    >>> import torch, jointscope as js
    >>> layer, x = torch.nn.Linear(4, 2), torch.ones(3, 4)
    >>> [each.kind for each in js.sweep(layer, (x,), budgets=1.0, peaks="1MiB", backend="aot_eager").points]
    ['budget', 'peak']
    """
    check_arguments("sweep", fn, args, kwargs, None, loss)
    import torch

    from jointscope.internals import partitions
    from jointscope.internals.patches import isolation
    from jointscope.record import progress
    from jointscope.record.step import Step

    compile_fn = functools.partial(compile, fn, backend=backend)
    compile_fn()  # raises for bad arguments now, before minutes of compiling
    budgets = _as_list(budgets)
    memories = _as_list(memory)
    for each in memories:
        compile_fn(memory=each)
    limits = (
        None
        if peaks is None and not memories
        else list(map(parse_bytes, _as_list([] if peaks is None else peaks)))
    )
    are_fractions = all(isinstance(each, int | float) and 0 <= each <= 1 for each in budgets)
    if not are_fractions or not (budgets or limits or memories):
        raise ValueError(
            f"budgets must be numbers from 0 to 1, at least one unless you give limits, not {budgets}."
        )

    def measure_point(kind: Literal["budget", "peak", "memory"], amount: Any) -> Point:
        label = (
            f"{amount:g}" if kind == "budget" else amount if isinstance(amount, str) else byte_size(amount)
        )
        begun.append(f"{kind} {label}, point {len(begun)} of {total}")
        with isolation.exclusive, ExitStack() as stack:
            isolation.isolate(stack)
            stack.enter_context(partitions.budget(amount if kind == "budget" else 1.0))
            compiled = compile_fn() if kind == "budget" else compile_fn(**{kind: amount})
            try:
                nbytes, seconds = _measure(
                    Step(compiled, tuple(args), dict(kwargs or {}), loss), bool(memories)
                )
            except torch.OutOfMemoryError:
                return Point(kind, label, failure="out of memory")
            except PeakError as error:
                return Point(kind, label, failure=f"the lowest is {byte_size(error.lowest_bytes)}")
        if nbytes is None:
            raise RuntimeError(
                "A running profiler keeps the peak from being measured on the CPU. Stop it first."
            )
        return Point(kind, label, nbytes, seconds)

    total = len(budgets) + len(memories) + len(_PEAK_FRACTIONS if limits is None else limits)
    begun = ["starting the sweep"]
    with progress.shown(lambda: begun[-1]):
        points = [measure_point("budget", each) for each in budgets]
        if limits is None:
            highest = max(each.peak_bytes for each in points)
            limits = [int(fraction * highest) for fraction in _PEAK_FRACTIONS if fraction * highest >= 1024]
        points += [measure_point("peak", each) for each in limits]
        points += [measure_point("memory", each) for each in memories]
    with isolation.exclusive, ExitStack() as stack:
        is_on_gpu = Step(fn, tuple(args), dict(kwargs or {}), loss).keep_state(stack).device.type == "cuda"
    return Sweep(tuple(points), is_on_gpu)


def _measure(step: "Step", is_whole: bool) -> tuple[int | None, float]:
    """Peak bytes and seconds after a warm-up. On a GPU, the time leaves out launch overhead."""
    from jointscope.measure import memory, timer
    from jointscope.runtime.limit.limit import Limit

    with ExitStack() as stack:
        state = step.keep_state(stack)
        for _ in range(_MAX_WARM_UPS):  # memory= takes a few steps to find its plans
            settling = Limit.settling_passes
            step.run(state)
            if Limit.settling_passes == settling:
                break
        state.reset_gradients()
        before = memory.allocated(state.device, state.tensors) if is_whole else 0
        with memory.peak_on(state.device) as peak:
            step.run(state)
        times = timer.seconds(lambda: step.run(state), state.device, _TIMED_ROUNDS)
    return peak.nbytes and before + peak.nbytes, statistics.median(times)


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int | float) else list(given)
