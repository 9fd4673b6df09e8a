"""Plans each frame of one `js.compile` with a limit, and recompiles it when a plan no longer holds."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any, NoReturn

from torch import fx

from jointscope.internals import fx_meta, saved_hooks
from jointscope.internals.patches import dynamo
from jointscope.model.plan import PeakError
from jointscope.passes.plan.drafts import LARGE
from jointscope.runtime.compile.attempts import Compiler
from jointscope.runtime.compile.planner import compile_under_peak
from jointscope.runtime.compile.side_outputs import SideOutputs
from jointscope.runtime.compile.sizes import Shapes, Sizes
from jointscope.runtime.limit import totals
from jointscope.runtime.limit.region import Region
from jointscope.runtime.limit.setting import Setting

MakeCompiler = Callable[[int, Collection[int], Sizes], Compiler]
_REGION_SHARE = 4  # most of memory= goes to parameters and the like, so "large" is relative to a part of it

_REMOVE_BREAKS = (
    "\n  - Remove the graph breaks, which js.capture lists. These figures are for one region: a later one "
    "may need more, and a head is chunked only with its loss in the same region."
)


class PlannedFrames:
    def __init__(self) -> None:
        self._shapes: dict[CodeType, list[Shapes]] = defaultdict(list)
        self._with_side_gradients: set[CodeType] = set()
        self._planned: set[CodeType] = set()

    def under_memory(self, module: fx.GraphModule, setting: Setting, make_compiler: MakeCompiler) -> Any:
        code = dynamo.current_frame().code
        limit = setting.bytes_on(fx_meta.device_of(module.graph)) // _REGION_SHARE
        region = Region(module, code, setting)
        side_outputs = self._side_outputs(module, code, limit, region.sizes)
        graph = region.compile(make_compiler(limit, side_outputs.positions, region.sizes))
        self._warn_of_recompile_limit(code, "memory")
        return side_outputs.wrap(graph, functools.partial(self._with_side_gradients.add, code), None)

    def under_peak(self, module: fx.GraphModule, limit: int, make_compiler: MakeCompiler) -> Any:
        code = dynamo.current_frame().code
        sizes = Sizes(module, self._shapes[code])
        side_outputs = self._side_outputs(module, code, limit, sizes)
        try:
            graph, planned = compile_under_peak(make_compiler(limit, side_outputs.positions, sizes))
        except PeakError as error:
            sizes.guard_refusal()
            has_break = dynamo.ends_at_graph_break(module) or self._planned - {code}
            advice = _REMOVE_BREAKS if has_break else ""
            return functools.partial(_raise, f"{error}{advice}", error.lowest_bytes)
        if planned and planned.usage.peak:
            sizes.guard(limit / planned.usage.peak)
            has_warned = self._warn_of_other_regions(code)
            self._warn_of_recompile_limit(code, "peak")
            graph = totals.checked(
                graph, code, fx_meta.device_of(module.graph), planned.usage, limit, has_warned
            )
        must_drop_under = limit if planned and planned.decision.drops_outputs else None
        return side_outputs.wrap(
            graph, functools.partial(self._with_side_gradients.add, code), must_drop_under
        )

    def _side_outputs(self, module: fx.GraphModule, code: CodeType, limit: int, sizes: Sizes) -> SideOutputs:
        detaches = code not in self._with_side_gradients
        with sizes.assumed():
            side_outputs = SideOutputs(module, int(LARGE * limit), detaches)
        if detaches and side_outputs.positions:
            saved_hooks.recompile_unless(
                lambda: code not in self._with_side_gradients, "only the loss gets a gradient"
            )
        return side_outputs

    def _warn_of_other_regions(self, code: CodeType) -> bool:
        # Only one recompile of a frame runs in a step, but two frames hold their activations at once.
        self._planned.add(code)
        if len(self._planned) > 1:
            warnings.warn(
                "This step has several regions, and peak= limits each by itself, so together they can go "
                "over it. Pass memory= to limit the whole step, or remove the graph breaks.",
                stacklevel=1,
            )
        if is_split := dynamo.is_split_by_ddp():
            warnings.warn(
                "DDP cuts this step at its gradient buckets, and peak= limits each piece by itself, so "
                "together they can go over it. Pass memory= to limit the whole step, or set "
                "torch._dynamo.config.optimize_ddp = False.",
                stacklevel=1,
            )
        return is_split or len(self._planned) > 1

    def _warn_of_recompile_limit(self, code: CodeType, argument: str) -> None:
        if dynamo.is_last_compile(code):
            warnings.warn(
                f"{code.co_name} has reached torch's recompile limit. A call that needs one more compile, "
                f"such as one with larger inputs, will run eagerly, and {argument}= will not hold for it. "
                "Start with the largest inputs, or raise torch._dynamo.config.recompile_limit.",
                stacklevel=1,
            )


def _raise(message: str, lowest: int, *args: Any) -> NoReturn:
    """Stands in for the compiled graph, since Dynamo would wrap what a backend raises, or ignore it."""
    raise PeakError(message, lowest)
