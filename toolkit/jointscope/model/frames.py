"""What happened to each Python frame that Dynamo tried to compile: graph breaks, recompiles, errors."""

from dataclasses import dataclass
from typing import Literal

from jointscope.model.records import Command, Phase, Source

# "carried" is a tensor whose autograd graph an earlier backward has freed.
Guarded = Literal["parameter", "tensor", "carried", "other"]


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
    inside: Source | None = None  # the line that breaks, if it is a library's. `source` then calls it


@dataclass(frozen=True)
class Guard:
    """A guard that failed. `source` and `inside` are the user's and a library's line that rely on it."""

    condition: str
    guarded: Guarded
    source: Source | None
    inside: Source | None = None
    set_at: Source | None = None
    scheduler: str | None = None  # the class of the LRScheduler that sets it


@dataclass(frozen=True)
class OtherMethod:
    """A method of a compiled module that runs its layers without the compiled forward."""

    name: str
    source: Source | None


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
class RegionChain:
    """Consecutive regions of one function, by compile id, with commands that number their memory alike."""

    parts: tuple[tuple[str, tuple[Command, ...]], ...]
    is_complete: bool  # no break reads its tensors, and no other region continues one of these


@dataclass(frozen=True)
class Frame:
    name: str
    source: Source
    breaks: tuple[Break, ...] = ()
    runs_eagerly: bool = False
    failed_guards: tuple[Guard, ...] = ()
    hit_recompile_limit: bool = False
    failure: Failure | None = None
    shares_code: bool = False  # it is a wrapper that was so far compiled only for what else it wraps
    ddp_split: DdpSplit | None = None
