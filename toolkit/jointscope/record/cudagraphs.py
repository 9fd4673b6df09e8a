"""Rebuilds the CUDA graph tree from warm-ups, recordings and replays, and logs why it re-records.

"Churn" is a cause of re-recording, such as an input whose address or size keeps changing.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from traceback import FrameSummary
from weakref import WeakKeyDictionary

from jointscope.fx.sources import lines_that_move_tensors, source_in_trace, user_source
from jointscope.internals.graph_calls import (
    CallInStep,
    Difference,
    GraphCall,
    GraphKey,
    Overwrite,
    RecordingInfo,
    ReplayQueue,
)
from jointscope.model import cudagraphs as model
from jointscope.model.cudagraphs import CudaGraphEvent, CudaGraphs, EventKind, Mismatch, Recording
from jointscope.model.records import Source
from jointscope.record.graph_steps import CountedCall, StepLog

_MAX_SIZES = 1_000


class TreeLog:
    """`name_of` gives the user's name for a graph's placeholder."""

    def __init__(self, name_of: Callable[[GraphKey, str], str]) -> None:
        self._name_of = name_of
        self._calls: dict[CudaGraphEvent, CountedCall] = {}
        self._repeated: dict[GraphCall, CountedCall] = {}
        self._ids: WeakKeyDictionary[RecordingInfo, int] = WeakKeyDictionary()
        self._recordings: list[Recording] = []
        self._churn: dict[tuple[str, str, int | None], model.Churn] = {}
        self._skips: dict[model.Skip, None] = {}
        self._overwrites: dict[model.Overwrite, None] = {}
        self.steps = StepLog(lambda served: self._repeated.get(served) or self._add_call(served))
        self.queue = ReplayQueue()
        self.device = "cpu"  # until a CUDA graph runs

    @property
    def warmups_and_recordings(self) -> int:
        """How many warm-ups and recordings there were. It stops growing once every call is a replay."""
        return sum(call.count for call in self._calls.values() if call.event.kind in ("warm-up", "record"))

    def add(self, served: CallInStep, seconds: float) -> None:
        self.queue.calls.append(served)
        self.queue.seconds.append(seconds)
        self.steps.drain(self.queue)

    def add_overwrite(self, found: Overwrite) -> None:
        is_gradient = found.kind == "gradient"
        name = self._name_of(found.graph_key, found.what) if is_gradient else _describe_output(found.what)
        source = None if is_gradient else user_source(found.stack)
        self._overwrites[model.Overwrite(found.kind, found.graph_key.compile_id, name, source)] = None

    def read_overwritten(self, made_by: str, stack: Sequence[FrameSummary]) -> None:
        self._overwrites[model.Overwrite("read", "", _describe_output(made_by), user_source(stack))] = None

    def tree(self) -> CudaGraphs:
        self.steps.drain(self.queue)
        counts: Counter[EventKind] = Counter()
        replays: Counter[int | None] = Counter()
        for event, call in self._calls.items():
            counts[event.kind] += call.count
            replays[event.recording] += call.count * (event.kind == "replay")
        return CudaGraphs(
            nodes=tuple(replace(node, replays=replays[node.id]) for node in self._recordings),
            events=tuple(self.steps.events()),
            steps=self.steps.current + 1,
            counts=dict(counts),
            churn=tuple(self._churn.values()),
            skips=tuple(self._skips),
            overwrites=tuple(self._overwrites),
        )

    def _add_call(self, served: GraphCall) -> CountedCall:
        graph_key = served.graph_key
        self.device = graph_key.device
        reason = served.reason
        mismatches = tuple(self._mismatches(served))
        recording = self._recording_id(served.recorded) if served.recorded else None
        if served.kind == "record" and recording is not None:
            reason = model.explain(mismatches) or "nothing was recorded at this point of the tree yet"
            self._recordings[recording] = replace(
                self._recordings[recording], step=self.steps.current, reason=reason, mismatches=mismatches
            )
        elif mismatches:
            reason = model.explain(mismatches)
        elif served.kind == "fallback":
            names = tuple(self._name_of(graph_key, name) for name in served.mutated)
            reason = reason or f"it writes to {', '.join(names)}, which is not static"
            self._skips[model.Skip(graph_key.compile_id, reason, None, True, names)] = None
        event = CudaGraphEvent(
            0,
            served.kind,
            reason,
            recording,
            graph_key.phase,
            graph_key.compile_id or graph_key.name,
            graph_key.part,
        )
        call = self._calls.setdefault(event, CountedCall(event))
        if served.kind in ("replay", "fallback"):
            self._repeated[served] = call
        return call

    def _mismatches(self, served: GraphCall) -> Iterator[Mismatch]:
        for difference, siblings in served.differences.items():
            name = (
                _describe_output(difference.what)
                if difference.cause == "alive"
                else self._name_of(served.graph_key, difference.what)
            )
            self._count_churn(served, difference, name)
            yield Mismatch(difference.cause, name, difference.dimension, siblings)

    def _count_churn(self, served: GraphCall, difference: Difference, name: str) -> None:
        # Under js.graphed, the warm-up before this recording has counted the same difference already.
        if difference.cause == "graph" or (served.graph_key.phase, served.kind) == ("step", "record"):
            return
        step = self.steps.current
        key = (difference.cause, name, difference.dimension)
        graph = served.graph_key.compile_id or served.graph_key.name
        churn = self._churn.get(key) or model.Churn(difference.cause, name, difference.dimension, graph)
        suspects: tuple[Source, ...] = churn.suspects
        if difference.cause == "moved" and not churn.steps:
            suspects = lines_that_move_tensors(served.stack)
        sizes = churn.sizes
        if len(sizes) < _MAX_SIZES:
            sizes = tuple(sorted({*sizes, *difference.sizes}))
        steps = churn.steps + (step != churn.last_step)
        self._churn[key] = replace(churn, steps=steps, last_step=step, sizes=sizes, suspects=suspects)

    def _recording_id(self, recorded: RecordingInfo) -> int:
        """Adds the recording and its ancestors to the tree, if they are new."""
        unknown: list[RecordingInfo] = []
        each: RecordingInfo | None = recorded
        while each and each not in self._ids:
            unknown.append(each)
            each = each.parent
        for each in reversed(unknown):
            graph_key = each.graph_key
            inputs = (replace(one, name=self._name_of(graph_key, one.name)) for one in each.inputs)
            self._ids[each] = len(self._recordings)
            self._recordings.append(
                Recording(
                    id=len(self._recordings),
                    parent=self._ids[each.parent] if each.parent else None,
                    phase=graph_key.phase,
                    compile_id=graph_key.compile_id or graph_key.name,
                    part=graph_key.part,
                    reason="it was recorded before this run",
                    inputs=tuple(inputs),
                    output_bytes=each.output_bytes,
                    pool_bytes=each.pool_bytes,
                )
            )
        return self._ids[recorded]


def _describe_output(stack: str) -> str:
    source = source_in_trace(stack)
    return f"the output of {source} (`{source.text}`)" if source else "an output"
