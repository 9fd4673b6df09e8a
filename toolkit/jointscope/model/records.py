"""The records of a run. Every field is saved, so a new one needs a default (docs/reference.md)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from jointscope.model.autograd import Checkpoint
from jointscope.model.cudagraphs import CudaGraphs
from jointscope.model.memory import Allocations
from jointscope.model.plan import Plan
from jointscope.model.profile import Profile
from jointscope.model.source import Source

Phase = Literal["forward", "backward"]
Stage = Literal["dynamo", "joint", "forward", "backward"]
Severity = Literal["error", "warning", "info"]
Fate = Literal["saved", "recomputed"]
SavedKind = Literal["activation", "parameter", "buffer", "input", "constant"]
NodeKind = Literal[
    "op", "accumulation", "sync", "parameter", "buffer", "input", "constant", "tangent", "saved", "output"
]
StreamRule = Literal["forward op", "first user", "first argument", "unassigned"]
Action = Literal["run", "enter", "leave", "record", "wait", "synchronize", "keep", "free"]

# A dynamic size is kept as its expression, such as "2*s77".
Sizes = tuple[int | str, ...]
Constant = bool | int | float | str | None

STAGES: tuple[Stage, ...] = ("dynamo", "joint", "forward", "backward")
CALLER = "the caller's stream"
FINDING_CODES = (
    *("graph-break", "nothing-compiled", "recompile", "compile-error", "backward-error"),
    *("out-of-memory", "over-limit"),
    *("gradient-mismatch", "gradient-wrong", "gradient-layout", "backward-mutates-saved"),
    *("backward-mutates-gradient", "state-mismatch", "op-declaration", "stale-graph", "rng-redrawn"),
    *("saved-overridden", "recompute-mismatch", "split-backward", "hooks-not-inlined", "hook-layout"),
    *("stream-race", "stream-ignored"),
    *("cudagraph-rerecord", "cudagraph-skipped", "cudagraph-pending-backward", "cudagraph-overwritten"),
    *("unused-output", "dense-mask", "host-sync", "host-bound", "worse-than-eager"),
)
COLLECTIVES = ("_c10d_functional", "c10d_functional.", "c10d.", "_dtensor.shard_dim_alltoall")


@dataclass(frozen=True)
class Binary:
    """What Triton built for one launch on a GPU, and how long that ran."""

    registers: int
    spills: int
    shared_bytes: int
    microseconds: float
    config: str | None
    ttir: str = field(repr=False)
    ptx: str = field(repr=False)


@dataclass(frozen=True)
class Copy:
    """A copy of an argument that the kernel writes, made to keep the graph functional."""

    argument: str
    removed: bool | None  # None if Inductor's code for it was not seen


@dataclass(frozen=True)
class Kernel:
    """One launch of a user's Triton kernel. `written` and `read` are None where they are not known."""

    name: str
    source: str = field(repr=False)
    phase: Phase
    grid: Sizes
    constants: dict[str, Constant] = field(hash=False)
    tensors: tuple[str, ...]
    written: tuple[str, ...] | None = None
    read: tuple[str, ...] | None = None
    analysis_failed: bool = False
    configs: tuple[str, ...] = ()
    copies: tuple[Copy, ...] = ()
    binary: Binary | None = None


@dataclass(frozen=True)
class Hook:
    """The hook that a node comes from, and the saved tensor that it works on."""

    side: Literal["pack", "unpack"]
    name: str
    tensor: str


@dataclass(frozen=True)
class Node:
    """One node of a graph. docs/reference.md explains each field."""

    name: str
    op: str
    kind: NodeKind = "op"
    phase: Phase = "forward"
    inputs: tuple[str, ...] = ()
    shape: Sizes | None = None
    dtype: str | None = None
    nbytes: int | None = None
    stream: str | None = None
    module: str | None = None
    source: Source | None = None
    label: str | None = None
    fate: Fate | None = None
    waits_for: tuple[str, ...] = ()
    origin: str | None = None
    partner: str | None = None
    kernels: tuple[str, ...] = ()
    launch: Kernel | None = None
    functions: tuple[int, ...] = ()
    stream_rule: StreamRule | None = None
    eager_stream: str | None = None
    races_with: tuple[str, ...] = ()
    is_view: bool = False
    checkpoint: int | None = None
    checkpoint_asks: Literal["save", "recompute"] | None = None
    hook: Hook | None = None
    error: float | None = None
    kernel_lines: tuple[int, ...] = ()
    decomposed_from: str | None = None

    @property
    def computes(self) -> bool:
        """False for a graph's inputs, constants and output."""
        return self.kind in ("op", "accumulation", "sync")

    @property
    def is_collective(self) -> bool:
        """Whether it communicates with other ranks, or waits for that."""
        return self.op.startswith(COLLECTIVES)


@dataclass(frozen=True)
class Output:
    """A value that a graph returns, and what it means to the user."""

    node: str
    label: str


@dataclass(frozen=True)
class Graph:
    title: str
    nodes: tuple[Node, ...] = field(repr=False)
    code: str = field(repr=False)
    outputs: tuple[Output, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Access:
    """A command's use of one storage. `memory` is the storage's id, and `tensor` names its first tensor.

    `span` is the part that it touches, in bytes: an offset, then a size and a stride for each dimension.
    An empty span means the whole storage. The mode "make" allocates it.
    """

    memory: int
    tensor: str
    mode: Literal["read", "write", "make"] = "read"
    span: tuple[int, ...] = ()


@dataclass(frozen=True)
class Command:
    """An op, event or wait that the host enqueues on a stream. docs/streams.md explains each action."""

    action: Action
    node: str
    stream: str | None = None
    accesses: tuple[Access, ...] = ()
    event: str | None = None
    phase: Phase = "forward"
    op: str = ""
    source: Source | None = None
    microseconds: float = 0.0


@dataclass(frozen=True)
class StreamChoice:
    """How `streams="auto"` runs a graph: in a CUDA graph if `is_replayed`, or else from Python."""

    phase: Phase
    is_replayed: bool
    way: str
    reason: str

    def __str__(self) -> str:
        launch = "in a CUDA graph" if self.is_replayed else "from Python"
        return f"{self.phase} runs {self.way} {launch}: {self.reason}"


@dataclass(frozen=True)
class Schedule:
    """A region's commands in the order of issue, as the user wrote them and as they were compiled."""

    written: tuple[Command, ...] = ()
    compiled: tuple[Command, ...] = ()
    by_jointscope: bool = False
    honoured: bool | None = None  # whether the backend uses the streams; None if that is unknown
    choices: tuple[StreamChoice, ...] = ()


@dataclass(frozen=True)
class MeasuredKernel:
    """One kernel as the profiler saw it. `start` is in microseconds after the step's first."""

    name: str
    stream: str
    start: float
    microseconds: float


@dataclass(frozen=True)
class Saved:
    """A tensor that backward needs.

    `nbytes` is the storage that it keeps alive. Tensors that share one name its first holder in
    `shares` and count zero, so sums of `nbytes` are right.
    """

    name: str
    node: str
    kind: SavedKind
    shape: Sizes
    dtype: str
    stride: Sizes
    nbytes: int
    module: str | None
    source: Source | None
    reason: str
    shares: str | None = None
    asked: str | None = None  # what a Function or an activation checkpoint wanted for it
    packs: str | None = None
    is_output: bool = False
    on_host: bool = False


@dataclass(frozen=True)
class Function:
    """One call of an `autograd.Function`. If Dynamo did not capture it, `source` is what stopped it."""

    name: str
    source: Source | None
    captured: bool
    node: str | None = None
    forward: Graph | None = field(default=None, repr=False)
    backward: Graph | None = field(default=None, repr=False)
    saved: tuple[Saved, ...] = field(default=(), repr=False)
    definition: str = field(default="", repr=False)
    ctx_values: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    non_differentiable: tuple[int, ...] = field(default=(), repr=False)
    call_code: str = field(default="", repr=False)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """Triton launches, those of forward first."""
        bodies = [body for body in (self.forward, self.backward) if body]
        return tuple(node.launch for body in bodies for node in body.nodes if node.launch)


@dataclass(frozen=True)
class Region:
    """One compiled frame. A stage that it never reached is None."""

    compile_id: str
    name: str
    source: Source
    backend: str
    calls: int
    dynamo: Graph = field(repr=False)
    joint: Graph | None = field(default=None, repr=False)
    forward: Graph | None = field(default=None, repr=False)
    backward: Graph | None = field(default=None, repr=False)
    forward_code: str | None = field(default=None, repr=False)
    backward_code: str | None = field(default=None, repr=False)
    functions: tuple[Function, ...] = field(default=(), repr=False)
    saved: tuple[Saved, ...] = field(default=(), repr=False)
    recomputed: tuple[Saved, ...] = field(default=(), repr=False)
    schedule: Schedule | None = field(default=None, repr=False)
    allocations: dict[Phase, Allocations] = field(default_factory=dict, repr=False, hash=False)
    plan: Plan | None = field(default=None, repr=False)
    module_classes: dict[str, str] = field(default_factory=dict, repr=False, hash=False, kw_only=True)

    @property
    def code(self) -> str | None:
        """Inductor's code for forward, then for backward."""
        return "\n\n".join(filter(None, (self.forward_code, self.backward_code))) or None

    @property
    def activation_bytes(self) -> int:
        """What this region computes in forward and holds until backward."""
        return sum(saved.nbytes for saved in self.saved if saved.kind == "activation")


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    source: Source | None
    fix: str
    function: str | None = None
    node: str | None = field(default=None, compare=False)  # picks among the nodes of one source line
    inside: Source | None = None  # the line of a library that `source` leads to, if the cause is there

    def __str__(self) -> str:
        lines = [f"{self.severity} [{self.code}] {self.message}"]
        if self.source:
            lines.append(f"  at {self.source}  {self.source.text}".rstrip())
        if self.inside:
            lines.append(f"  inside {self.inside}  {self.inside.text}".rstrip())
        return "\n".join([*lines, f"  fix: {self.fix}"])


@dataclass(frozen=True)
class Run:
    torch_version: str
    device: str
    regions: tuple[Region, ...] = ()
    uncaptured: tuple[Function, ...] = ()
    cudagraphs: CudaGraphs = field(default_factory=CudaGraphs)
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[str, ...] = ()
    peak_bytes: int | None = None
    measured_kernels: tuple[MeasuredKernel, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    profile: Profile | None = None
    rank: int | None = None


def fullest_stage(region: Region) -> Stage:
    """The stage to show by default: the joint graph, or else the last one that the region reached."""
    return "joint" if region.joint else "forward" if region.forward else "dynamo"


def fullest_graph(region: Region) -> Graph:
    return region.joint or region.forward or region.dynamo


def find_region(run: Run, compile_id: str) -> Region | None:
    return next((region for region in run.regions if region.compile_id == compile_id), None)


def piece_name(frame: str, number: int, pieces: int) -> str:
    return f"{frame} (DDP piece {number} of {pieces})"


def frame_name(region: Region) -> str:
    """The name that all regions with this `compile_id` have in common."""
    return re.split(r" \((?:DDP piece |calls? \d|earlier steps)", region.name)[0]


def op_counts(region: Region) -> tuple[int | None, ...]:
    """The number of ops in forward, and in backward (None if there is no backward)."""
    graphs = region.forward or region.dynamo, region.backward
    return tuple(sum(node.computes for node in graph.nodes) if graph else None for graph in graphs)


def prominence(node: Node) -> int:
    """Ranks the nodes of one call: a Triton launch, then other work, then what only allocates or renames."""
    if not node.computes:
        return 0
    if node.is_view or node.op == "getitem" or node.op.startswith(("aten.empty", "aten.new_empty")):
        return 1
    return 3 if node.launch else 2


def listing(nodes: Iterable[Node]) -> str:
    return "\n".join(f"{node.name} = {node.op}({', '.join(node.inputs)})" for node in nodes)
