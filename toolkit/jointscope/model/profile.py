"""Where one warm training step spent its time and memory. Times are seconds after the step began."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from jointscope.model.source import Source

StepPhase = Literal["forward", "backward", "optimizer", "other"]
MemoryRole = Literal["parameter", "gradient", "optimizer", "saved", "output", "temporary", "other"]

MEMORY_ROLES: tuple[MemoryRole, ...] = get_args(MemoryRole)


@dataclass(frozen=True)
class GraphRef:
    """The graph that a span's or an allocation's nodes are in: `getattr(run.regions[index], stage)`."""

    index: int
    stage: Literal["dynamo", "forward", "backward"]


@dataclass(frozen=True)
class Span:
    """One kernel, copy or collective, or on the CPU one op. docs/reference.md explains each field."""

    name: str
    start: float
    seconds: float
    stream: str = ""
    kind: Literal["compute", "copy", "collective"] = "compute"
    phase: StepPhase = "other"
    region: str | None = None  # its compile_id
    nodes: tuple[str, ...] = ()  # `module`, `source` and `op` are those of the first
    module: str | None = None
    source: Source | None = None
    op: str = ""
    graph: GraphRef | None = None
    recomputed: bool = False
    flops: int = 0
    nbytes: int = 0
    dtype: str | None = None  # what the `flops` are in

    @property
    def end(self) -> float:
        return self.start + self.seconds


@dataclass(frozen=True)
class Allocation:
    """One block of memory. `start` is 0 if it is older than the step, and `end` None if it outlives it."""

    nbytes: int
    role: MemoryRole
    start: float = 0.0
    end: float | None = None
    module: str | None = None
    source: Source | None = None
    graph: GraphRef | None = None
    node: str | None = None


@dataclass(frozen=True)
class Gap:
    """A time in which the device had no work. Python spent most of it on `source`, calling `activity`."""

    start: float
    seconds: float
    source: Source | None = None
    activity: str = ""


@dataclass(frozen=True)
class Sync:
    """A line that made Python wait for the device, how often, and for how long in all."""

    source: Source | None
    op: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class Profile:
    """`seconds` and `idle_seconds` are without the profiler, which stretches the gaps between the spans."""

    seconds: float = 0.0
    idle_seconds: float = 0.0
    timed_steps: int = 0
    spans: tuple[Span, ...] = field(default=(), repr=False)
    allocations: tuple[Allocation, ...] = field(default=(), repr=False)
    gaps: tuple[Gap, ...] = field(default=(), repr=False)
    syncs: tuple[Sync, ...] = field(default=(), repr=False)
    compile_seconds_by_region: dict[str, float] = field(default_factory=dict, repr=False, hash=False)
    # What CUDA graphs hold for their replays. The allocator does not count it as allocated.
    pool_bytes: int = 0
    # What the device reached in a large copy, and in a large matmul of each dtype.
    device_bytes_per_second: float | None = None
    device_flops_per_second: dict[str, float] = field(default_factory=dict, repr=False, hash=False)
    # On meta tensors nothing runs, so there are no spans, and time counts allocations.
    is_estimate: bool = False
    limit_bytes: int | None = None  # that of js.compile's memory=

    @property
    def compile_seconds(self) -> float:
        return sum(self.compile_seconds_by_region.values(), 0.0)
