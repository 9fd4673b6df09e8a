"""Plans each frame that one `js.compile(peak=...)` meets, and recompiles it when a plan no longer holds."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any, NoReturn

from torch import fx

from jointscope.internals import saved_hooks
from jointscope.internals.patches import dynamo
from jointscope.model.plan import PeakError
from jointscope.passes.plan.drafts import LARGE
from jointscope.runtime.compile.planner import Planner
from jointscope.runtime.compile.side_outputs import SideOutputs
from jointscope.runtime.compile.sizes import Shapes, Sizes

_REMOVE_BREAKS = (
    "\n  - Remove the graph breaks, which js.capture lists. These figures are for one region: a later one "
    "may need more, and a head is chunked only with its loss in the same region."
)


class PlannedFrames:
    def __init__(self) -> None:
        self._shapes: dict[CodeType, list[Shapes]] = defaultdict(list)
        self._with_side_gradients: set[CodeType] = set()
        self._planned: set[CodeType] = set()

    def compile(
        self, module: fx.GraphModule, limit: int, planner: Callable[[Collection[int], Sizes], Planner]
    ) -> Any:
        code = dynamo.current_frame().code
        detaches = code not in self._with_side_gradients
        sizes = Sizes(module, self._shapes[code])
        with sizes.assumed():
            side_outputs = SideOutputs(module, int(LARGE * limit), detaches)
        try:
            planned = planner(side_outputs.positions, sizes).compile()
        except PeakError as error:
            sizes.guard_refusal()
            has_break = dynamo.ends_at_graph_break(module) or self._planned - {code}
            advice = _REMOVE_BREAKS if has_break else ""
            return functools.partial(_raise, f"{error}{advice}", error.lowest_bytes)
        if planned.peak:
            sizes.guard(limit / planned.peak)
            self._warn(code)
        if detaches and side_outputs.positions:
            saved_hooks.recompile_unless(
                lambda: code not in self._with_side_gradients, "only the loss gets a gradient"
            )
        on_gradient = functools.partial(self._with_side_gradients.add, code)
        return side_outputs.wrap(planned.graph, on_gradient, limit if planned.drops_outputs else None)

    def _warn(self, code: CodeType) -> None:
        # Only one recompile of a frame runs in a step, but two frames hold their activations at once.
        self._planned.add(code)
        if len(self._planned) > 1:
            warnings.warn(
                "This step has several regions, and peak= limits each by itself, so together they can go "
                "over it. Remove the graph breaks, which js.capture lists, or pass each region's share.",
                stacklevel=1,
            )
        if dynamo.is_split_by_ddp():
            warnings.warn(
                "DDP cuts this step at its gradient buckets, and peak= limits each piece by itself, so "
                "together they can go over it. Set torch._dynamo.config.optimize_ddp = False.",
                stacklevel=1,
            )
        if dynamo.is_last_compile(code):
            warnings.warn(
                f"{code.co_name} has reached torch's recompile limit. A call that needs one more compile, "
                "such as one with larger inputs, will run eagerly, and peak= will not hold for it. Start "
                "with the largest inputs, or raise torch._dynamo.config.recompile_limit.",
                stacklevel=1,
            )


def _raise(message: str, lowest: int, *args: Any) -> NoReturn:
    """Stands in for the compiled graph, since Dynamo would wrap what a backend raises, or ignore it."""
    raise PeakError(message, lowest)
