"""What happened to each Python frame that Dynamo tried to compile: graph breaks, recompiles, errors."""

from dataclasses import dataclass

from jointscope.model.records import Phase, Source


@dataclass(frozen=True)
class Break:
    """A graph break, with Dynamo's `gb_type` and explanation."""

    kind: str
    explanation: str
    source: Source | None
    in_checkpoint: bool = False
    in_loop: bool = False
    function: str | None = None
    function_phase: Phase | None = None
    function_definition: str = ""
    intended_by: str | None = None  # the part of torch that breaks here on purpose


@dataclass(frozen=True)
class Failure:
    """An exception that ended a compile, or that compiled code raised."""

    stage: str
    exception: str
    message: str
    source: Source | None


@dataclass(frozen=True)
class DdpSplit:
    """DDP cut a frame's graph at the borders of its gradient buckets."""

    pieces: int
    bucket_bytes: int


@dataclass(frozen=True)
class Frame:
    name: str
    source: Source
    breaks: tuple[Break, ...] = ()
    runs_eagerly: bool = False
    failed_guard: str | None = None
    guard_source: Source | None = None
    hit_recompile_limit: bool = False
    failure: Failure | None = None
    shares_code: bool = False  # it is a wrapper that was so far compiled only for what else it wraps
    ddp_split: DdpSplit | None = None
