"""What the seams report. Graphs are live, and later passes change them: copy what you need at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from traceback import FrameSummary
from types import CodeType
from typing import Any, Literal, Protocol

from torch import fx, nn

from jointscope.internals.allocations import Ledger
from jointscope.internals.graph_calls import Overwrite, Queue, Served


@dataclass(frozen=True)
class FrameStart:
    compile_id: str
    code: CodeType
    name: str
    variables: dict[str, Any]
    calling_modules: list[nn.Module]  # outermost first

    @property
    def module(self) -> Any:
        """The one whose method this is, or else the one that called it."""
        return self.variables.get("self", self.calling_modules[-1] if self.calling_modules else None)


@dataclass(frozen=True)
class GraphBreak:
    kind: str
    explanation: str
    stack: Sequence[FrameSummary]
    in_checkpoint: bool
    function: type | None
    in_backward: bool
    in_loop: bool


@dataclass(frozen=True)
class CompileFailure:
    stage: str
    exception: str
    message: str
    stack: Sequence[FrameSummary]


@dataclass(frozen=True)
class FunctionCall:
    """`apply` is None where no gradient was needed, and Dynamo inlined forward as `inlined`."""

    function: type
    stack: Sequence[FrameSummary]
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


@dataclass(frozen=True)
class GeneratedCode:
    is_backward: bool
    text: str
    kernels: dict[str, list[str]]  # for every node of the graph that Inductor was given
    computed_outputs: set[str]  # those that a kernel writes, even if the graph only passes them through
    copies_left: dict[tuple[int, int], Sequence[str]]  # by launch, the arguments that are still copied


@dataclass(slots=True)
class Tally:
    """Goes on changing after it is reported. The greatest `latest` is that of the call under way."""

    count: int = 0
    latest: int = 0
    is_of_graph: bool = False


@dataclass
class Recompute:
    """What one backward call did with a checkpointed region. `graphs` are AOTAutograd's numbers."""

    number: int
    stack: Sequence[FrameSummary]
    in_group: bool
    runs: int = 0
    graphs: list[int] = field(default_factory=list)
    overlaps: bool = False
    failed: bool = False


@dataclass
class Checkpointed:
    """One forward of a checkpointed region. It goes on changing for as long as `owner()` lives."""

    name: str
    stack: Sequence[FrameSummary]
    reentrant: bool
    owner: Callable[[], Any]
    graphs: list[int] = field(default_factory=list)
    calls: list[Recompute] = field(default_factory=list)


class Listener(Protocol):
    def entered(self, target: Any, tally: Tally) -> None:
        """A `torch.compile`d function or module is called for the first time."""

    def ran(self, code: CodeType, tally: Tally) -> None:
        """Code that Dynamo rewrote calls its compiled graph for the first time."""

    def frame_started(self, frame: FrameStart) -> None: ...

    def frame_finished(self, compile_id: str, rewritten: CodeType | None) -> None: ...

    def recompiling(self, compile_id: str, failed_guard: str, stack: Sequence[FrameSummary]) -> None: ...

    def hit_recompile_limit(self, compile_id: str) -> None: ...

    def broke(self, compile_id: str, graph_break: GraphBreak) -> None: ...

    def failed(self, compile_id: str, failure: CompileFailure) -> None: ...

    def traced(self, compile_id: str, graph: DynamoGraph) -> None: ...

    def took_over(self, compile_id: str, honours_streams: bool) -> None:
        """js.compile handles this frame's streams."""

    def starting_over(self, compile_id: str) -> None:
        """js.compile drops the graphs that it has made of this frame."""

    def planned(self, compile_id: str, plan: Any) -> None:
        """The record of the plan that the latest graphs follow."""

    def differentiated(self, compile_id: str, joint: fx.GraphModule) -> None:
        """The joint graph before any pass."""

    def about_to_rewrite(self, compile_id: str, joint: fx.GraphModule) -> None:
        """The joint graph before Inductor's passes, which remove some forward nodes."""

    def joined(self, compile_id: str, joint: fx.GraphModule, expressions: list[str | None]) -> None:
        """The joint graph as the partitioner gets it."""

    def partitioned(
        self, compile_id: str, graph: int, forward: fx.GraphModule, backward: fx.GraphModule, saved_count: int
    ) -> None:
        """`graph` is AOTAutograd's number for the pair."""

    def lowered_for_inference(
        self, compile_id: str, forward: fx.GraphModule, expressions: list[str | None]
    ) -> None: ...

    def scheduled(
        self, compile_id: str, module: fx.GraphModule, phase: Literal["forward", "backward"]
    ) -> None:
        """A graph as js.compile will run it, waits included."""

    def generated(
        self, compile_id: str, code: GeneratedCode, allocations: Callable[[str], Ledger | None]
    ) -> None:
        """`allocations` reads those on one device out of the code."""

    def analysed_kernel(self, compile_id: str, launch: tuple[int, int], access: KernelAccess) -> None: ...

    def cudagraph_called(self, served: Served, seconds: float) -> None: ...

    def queue_cudagraph_calls(self, queue: Queue) -> None:
        """Replays are put here, since that is quicker. They come before whatever is reported next."""

    def cudagraph_overwrote(self, overwrite: Overwrite) -> None: ...

    def cudagraphs_skipped(
        self, compile_id: str, reason: str, stack: Sequence[FrameSummary], wholly: bool
    ) -> None: ...

    def checkpointed(self, region: Checkpointed) -> None: ...

    def partly_differentiated(
        self, graph: int, stack: Sequence[FrameSummary], wanted: int, computed: int, retains: bool
    ) -> None: ...

    def hooks_ran(self, graph: int, pack: Any, stack: Sequence[FrameSummary], changed: bool | None) -> None:
        """Around a compiled graph. Once they have unpacked, `changed` is whether a tensor is another one."""

    def hooks_restrided(
        self, graph: int, pack: Any, stack: Sequence[FrameSummary], position: int, strides: Sequence[Any]
    ) -> None:
        """`strides` are those of the saved tensor, and those that it came back with."""

    def autograd_refused(
        self, kind: Literal["donated", "nested"], graph: int | None, stack: Sequence[FrameSummary]
    ) -> None: ...

    def note(self, text: str) -> None:
        """Something that the run must own up to."""
