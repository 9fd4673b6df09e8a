"""Records of cudagraph trees and of `js.graphed`. docs/cudagraphs.md explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from jointscope.model.source import Source
from jointscope.model.text import listed

EventKind = Literal["warm-up", "record", "replay", "fallback"]
GraphPhase = Literal["forward", "backward", "inference", "step"]
# What differs between a call and a recording: an address, a size, a Python value, an output that has
# not been freed, or a place in the pool. "graph" is another compiled graph altogether.
Cause = Literal["moved", "size", "value", "alive", "pool", "graph"]


@dataclass(frozen=True)
class GraphInput:
    name: str
    role: Literal["static", "pool", "copied"]
    nbytes: int
    misaligned: bool = False


@dataclass(frozen=True)
class Mismatch:
    """Why earlier recordings with the same parent, `siblings` in number, could not be replayed."""

    cause: Cause
    name: str
    dimension: int | None = None
    siblings: int = 1


@dataclass(frozen=True)
class Recording:
    """One CUDA graph in the tree. `parent` is the `id` of the recording that ran just before it."""

    id: int
    parent: int | None
    phase: GraphPhase
    compile_id: str
    replays: int = 0
    part: int | None = None
    step: int | None = None
    reason: str = ""
    mismatches: tuple[Mismatch, ...] = field(default=(), repr=False)
    inputs: tuple[GraphInput, ...] = field(default=(), repr=False)
    output_bytes: int | None = None
    pool_bytes: int | None = None

    @property
    def copied_bytes(self) -> int:
        """The bytes that each replay copies into the graph's static input buffers."""
        return sum(each.nbytes for each in self.inputs if each.role == "copied")


@dataclass(frozen=True)
class CudaGraphEvent:
    """How one call ran, in each of `repeats` steps from `step` on. `seconds` is their total."""

    step: int
    kind: EventKind
    reason: str
    recording: int | None = None
    phase: GraphPhase | None = None
    compile_id: str = ""
    part: int | None = None
    repeats: int = 1
    seconds: float | None = None


@dataclass(frozen=True)
class Churn:
    """A cause of re-recording, seen in `steps` steps. `suspects` are lines that reallocate tensors."""

    cause: Cause
    name: str
    dimension: int | None
    compile_id: str
    steps: int = 0
    last_step: int = -1
    sizes: tuple[int, ...] = ()
    suspects: tuple[Source, ...] = ()


@dataclass(frozen=True)
class Skip:
    """A graph that runs without CUDA graphs, `wholly` or in part."""

    compile_id: str
    reason: str
    source: Source | None
    wholly: bool
    mutated: tuple[str, ...] = ()


@dataclass(frozen=True)
class Overwrite:
    """An output whose memory a replay reused while it was a `.grad`, was referenced, or was read."""

    kind: Literal["gradient", "kept", "read"]
    compile_id: str
    name: str
    source: Source | None


@dataclass(frozen=True)
class CudaGraphs:
    nodes: tuple[Recording, ...] = ()
    events: tuple[CudaGraphEvent, ...] = field(default=(), repr=False)
    steps: int | None = None
    counts: dict[EventKind, int] = field(default_factory=dict, hash=False)
    churn: tuple[Churn, ...] = field(default=(), repr=False)
    skips: tuple[Skip, ...] = field(default=(), repr=False)
    overwrites: tuple[Overwrite, ...] = field(default=(), repr=False)


def subject(each: Mismatch | Churn) -> str:
    return each.name if each.dimension is None else f"dimension {each.dimension} of {each.name}"


def explain(mismatches: Sequence[Mismatch]) -> str:
    """Why a call could not replay, in words. The cause "graph" is mentioned only if there is no other."""
    sentences = {
        "moved": "{} moved",
        "size": "{} changed",
        "value": "{} changed",
        "alive": "{} was still alive",
        "pool": "{} lay elsewhere in the pool",
    }
    clauses = []
    for cause, sentence in sentences.items():
        if names := [subject(each) for each in mismatches if each.cause == cause]:
            clauses.append(sentence.format(listed(names)))
    return "; ".join(clauses) or ("only other graphs were recorded here" if mismatches else "")
