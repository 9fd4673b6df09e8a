"""The events that torch's patches, js.compile and js.graphed report, and who is subscribed to them."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from traceback import FrameSummary
from types import CodeType
from typing import Any, Literal

from torch import fx, nn

from jointscope.internals.failed_guards import FailedGuard
from jointscope.internals.graph_calls import CallInStep, Overwrite, ReplayQueue
from jointscope.model.autograd import BackwardError
from jointscope.model.frames import DdpSplit
from jointscope.model.memory import Allocations
from jointscope.model.plan import OverLimit, Plan
from jointscope.model.records import Phase, StreamChoice

Stack = Sequence[FrameSummary]


@dataclass(frozen=True)
class FrameStart:
    compile_id: str
    code: CodeType
    code_before_break: CodeType | None  # rewritten by Dynamo
    variables: dict[str, Any]
    calling_modules: list[nn.Module]  # outermost first

    @property
    def module(self) -> Any:
        """The module whose method this frame is, or else the module that called it."""
        return self.variables.get("self", self.calling_modules[-1] if self.calling_modules else None)


@dataclass(frozen=True)
class FunctionCall:
    """`apply` is None where no gradient was needed, and Dynamo inlined forward as `inlined`."""

    function: type
    stack: Stack
    apply: fx.Node | None
    bodies: tuple[fx.GraphModule, ...]
    inlined: list[fx.Node]
    on_ctx: dict[str, fx.Node | str]


@dataclass(frozen=True)
class KernelAccess:
    written: Sequence[str]
    read: Sequence[str] | None
    analysis_failed: bool


@dataclass(frozen=True)
class GraphInput:
    expression: str
    value: Any


@dataclass(frozen=True)
class DynamoGraph:
    module: fx.GraphModule
    backend: str
    inputs: dict[str, GraphInput]  # by placeholder name
    functions: list[FunctionCall]
    # A listener may add to these. Each gets the results of the first call, and None at the second.
    on_results: list[Callable[[Sequence[Any] | None], None]] = field(default_factory=list)


@dataclass(frozen=True)
class WrapperLine:
    """The nodes that a line of Inductor's wrapper works for. A launch has a `kernel`, and its bytes."""

    nodes: tuple[str, ...]
    kernel: str = ""
    nbytes: int = 0


@dataclass(frozen=True)
class GeneratedCode:
    is_backward: bool
    text: str
    kernels: dict[str, list[str]]  # for every node of the graph that Inductor was given
    computed_outputs: set[str]  # those that a kernel writes, even if the graph only passes them through
    copies_left: dict[tuple[int, int], Sequence[str]]  # by launch, the arguments that are still copied
    lines: dict[str, dict[int, WrapperLine]]  # by the name of the wrapper's file, and the line's number
    seconds: float


@dataclass(slots=True)
class CallCounter:
    """Keeps counting after it is reported. The counter with the greatest `latest` was called last."""

    count: int = 0
    latest: int = 0
    is_graph: bool = False
    next_hook_id: int = 0  # hooks with a lower id were added before a graph's latest call
    on_call: Callable[[], None] | None = None  # runs before each call of a graph, so it must be quick


@dataclass
class Recompute:
    """What one backward call did with a checkpointed region. `graphs` are AOTAutograd's graph ids."""

    number: int
    stack: Stack
    in_group: bool
    runs: int = 0
    graphs: list[int] = field(default_factory=list)
    overlaps: bool = False
    failed: bool = False


@dataclass
class CheckpointedRegion:
    """One forward under activation checkpointing. Its lists keep growing while `owner()` lives."""

    name: str
    stack: Stack
    reentrant: bool
    owner: Callable[[], Any]
    graphs: list[int] = field(default_factory=list)
    calls: list[Recompute] = field(default_factory=list)
    # Called at the end of forward, and at the start and the end of each recomputation.
    on_boundary: Callable[[], None] | None = None


class Listener:
    """Graphs are live, and later passes change them: copy what you need at once."""

    def on_entry_call(self, target: Any, counter: CallCounter) -> None:
        """A `torch.compile`d function or module is called for the first time."""

    def on_graph_call(self, code: CodeType, counter: CallCounter, variables: dict[str, Any]) -> None:
        """Bytecode that Dynamo rewrote calls its compiled graph for the first time."""

    def on_frame_start(self, frame: FrameStart) -> None: ...

    def on_frame_error(self, compile_id: str, error: Exception, fullgraph: bool) -> None: ...

    def on_frame_end(self, compile_id: str, rewritten: CodeType | None) -> None: ...

    def on_recompile(self, code: CodeType, failed: list[FailedGuard]) -> None: ...

    def on_other_method(self, method: Any, stack: Stack) -> None:
        """A method other than forward is taken from a compiled module."""

    def on_graph_break(self, error: Exception) -> None: ...

    def on_dynamo_graph(self, graph: DynamoGraph) -> None: ...

    def on_ddp_split(self, split: DdpSplit) -> None: ...

    def on_rank(self, rank: int) -> None: ...

    def on_joint_traced(self, joint: fx.GraphModule) -> None:
        """The joint graph before any pass."""

    def on_joint_passes(self, joint: fx.GraphModule) -> None:
        """The joint graph before Inductor's passes, which remove some forward nodes."""

    def on_joint_graph(self, joint: fx.GraphModule, expressions: list[str | None]) -> None:
        """The joint graph as the partitioner gets it, and Dynamo's expression for each input."""

    def on_partition(
        self, aot_id: int, forward: fx.GraphModule, backward: fx.GraphModule, saved: int
    ) -> None:
        """The last `saved` outputs of `forward` are for backward."""

    def on_inference_graph(self, forward: fx.GraphModule, expressions: list[str | None]) -> None: ...

    def on_inductor_code(self, code: GeneratedCode, read: Callable[[str], Allocations | None]) -> None:
        """`read` parses the allocations on one device out of the code."""

    def on_kernel_access(self, launch: tuple[int, int], access: KernelAccess) -> None: ...

    def on_own_streams(self, honours_streams: bool) -> None:
        """js.compile, and not torch's backend, handles this frame's streams."""

    def on_stream_schedule(self, module: fx.GraphModule, phase: Phase) -> None:
        """A graph as js.compile will run it, waits included."""

    def on_stream_choice(self, compile_id: str, choice: StreamChoice) -> None:
        """How `streams="auto"` will run a graph, now that it has been timed."""

    def on_plan(self, plan: Plan | None) -> None:
        """The memory plan that the latest graphs follow, or None if js.compile discards them."""

    def on_limited_pass(self, limit_bytes: int, is_settling: bool) -> None:
        """A forward pass begins under `memory=`. While settling, it is measured or has the lowest plan."""

    def on_replan(self, compile_ids: set[str]) -> None:
        """These frames' code is dropped, so that their next call compiles them with other plans."""

    def on_over_limit(self, over: OverLimit) -> None: ...

    def on_cudagraph_call(self, call: CallInStep, seconds: float) -> None: ...

    def on_cudagraph_queue(self, queue: ReplayQueue) -> None:
        """Replays will be appended to `queue`, which is quicker than an event for each."""

    def on_cudagraph_overwrite(self, overwrite: Overwrite) -> None: ...

    def on_cudagraph_skip(self, reason: str, stack: Stack, wholly: bool) -> None: ...

    def on_checkpoint(self, region: CheckpointedRegion, roots: Callable[[], Any]) -> None:
        """`roots` gives the checkpointed function and its arguments. Call it at once, or not at all."""

    def on_partial_backward(self, aot_id: int, stack: Stack, wanted: int, total: int, retains: bool) -> None:
        """A backward call wants only some of a compiled graph's gradients."""

    def on_backward_error(
        self, kind: Literal["donated", "nested"], aot_id: int | None, stack: Stack
    ) -> None: ...

    def on_backward_failure(self, error: BackwardError, aot_id: int | None, stack: Stack) -> None:
        """`error` lacks its region and its line."""

    def on_step_error(self, error: Exception) -> None:
        """Compiled code raised in a backward call. The program may go on to catch that."""

    def on_hooks(self, aot_id: int, pack: Any, stack: Stack, changed: bool | None) -> None:
        """Saved-tensor hooks ran around a compiled graph. `changed` is None until they have unpacked."""

    def on_new_strides(self, aot_id: int, pack: Any, stack: Stack, position: int, strides: Any) -> None:
        """Hooks changed a saved tensor's layout. `strides` has those from before and after."""

    def note(self, text: str) -> None:
        """Record a limitation in `run.unchecked`."""


listeners: list[Listener] = []


def subscribe(stack: ExitStack, listener: Listener) -> None:
    listeners.append(listener)
    stack.callback(listeners.remove, listener)


def report_limitation(text: str) -> None:
    """Adds a line to the `unchecked` of each run that is being recorded, or warns if there is none."""
    for listener in listeners:
        listener.note(text)
    if not listeners:
        warnings.warn(text, stacklevel=2)


def report_bug(function: Callable[..., Any], error: Exception) -> None:
    report_limitation(
        f"jointscope failed while recording ({function.__name__}: {error!r:.200}), so this run is "
        "incomplete. That is a bug in jointscope; please report it."
    )


def call_or_report(function: Callable[..., Any], *args: Any) -> Any:
    """Calls recording code, whose failure must not fail the user's step. Returns None if it raises."""
    try:
        return function(*args)
    except Exception as error:
        report_bug(function, error)
