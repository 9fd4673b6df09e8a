"""Builds the cudagraph tree from the calls that its manager served."""

from collections import Counter
from dataclasses import replace

from torch.utils.weak import WeakIdKeyDictionary

from jointscope.internals.listener import TreeNode
from jointscope.model.records import CudaGraphEvent, CudaGraphs, EventKind, Recording

MAX_EVENTS = 10_000

_REASONS: dict[EventKind, str] = {
    "warm-up": "this graph, or one before it in the step, had not run yet",
    "record": "no recording at this point of the tree fitted the call",
    "replay": "a recording fitted the call",
    "fallback": "torch ran the kernels without a CUDA graph",
}


class TreeLog:
    def __init__(self) -> None:
        self.counts: Counter[EventKind] = Counter()
        # Torch numbers recordings afresh for each device and each manager.
        self._ids = WeakIdKeyDictionary()
        self._recordings: list[Recording] = []
        self._replays: Counter[int | None] = Counter()
        self._events: list[CudaGraphEvent] = []
        self._step = -1

    @property
    def preparations(self) -> int:
        """Stops growing once the tree has settled."""
        return self.counts["warm-up"] + self.counts["record"]

    def add(self, kind: EventKind, starts_step: bool, path: list[TreeNode]) -> None:
        self._step = max(self._step + starts_step, 0)
        recording = None
        for node in path:
            if node.handle not in self._ids:
                self._ids[node.handle] = len(self._recordings)
                self._recordings.append(
                    Recording(len(self._recordings), recording, node.phase, node.compile_id)
                )
            recording = self._ids[node.handle]
        self.counts[kind] += 1
        self._replays[recording] += kind == "replay"
        if len(self._events) < MAX_EVENTS:
            self._events.append(CudaGraphEvent(self._step, kind, _REASONS[kind], recording))

    def tree(self) -> CudaGraphs:
        nodes = tuple(replace(node, replays=self._replays[node.id]) for node in self._recordings)
        return CudaGraphs(nodes, tuple(self._events))
