"""The backend that js.compile gives to torch.compile."""

import functools
import warnings
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal

import torch
from torch import fx

from jointscope.analysis.happens_before import races
from jointscope.internals import backends, blas, partitions, saved_hooks, streams, transfers
from jointscope.internals.backends import BoxedFn, Codegen
from jointscope.internals.listener import listeners
from jointscope.internals.partitions import Partitioner
from jointscope.internals.patches import dynamo, table
from jointscope.internals.streams import Stream
from jointscope.passes.partition.ordered import PartitionError
from jointscope.passes.streams import assign, branches, stream_code, sync
from jointscope.passes.streams.stream_code import StreamError
from jointscope.runtime.compile import boundary
from jointscope.runtime.compile.executor import Executor
from jointscope.runtime.compile.fingerprint import ByFingerprint
from jointscope.runtime.compile.hooks import Hooks
from jointscope.runtime.compile.planner import Planner


@dataclass(frozen=True)
class Backend:
    """Equal backends share their compiled code, so running a cell again compiles nothing."""

    name: str
    streams: Literal["annotated", "auto"] | None
    settings: dict[str, Any] = field(hash=False)
    partition: Partitioner | None = None
    saved: ByFingerprint = field(default_factory=lambda: ByFingerprint(None), hash=False)
    peak: int | None = None
    _planned: set[CodeType] = field(default_factory=set, compare=False)

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        if not table.CUSTOM_PASSES.is_available():
            return backends.compile_default(self.name, module, inputs, self.settings)
        hooks = Hooks(self.saved.value, self.name, module, inputs)
        with saved_hooks.hooks_disabled():  # torch would inline those that are graphs, a second time
            compiled = self._with_streams(module, inputs, hooks)
        return hooks.guard(compiled)

    def _with_streams(self, module: fx.GraphModule, inputs: list[Any], hooks: Hooks) -> Any:
        def compile_on(frame: _Frame) -> Any:
            partition = functools.partial(
                _checked, self.partition or partitions.default_partitioner(self.name)
            )

            def once(cut: Partitioner) -> Any:
                return backends.compile_with(
                    self.name, module, inputs, self.settings, frame.on_joint, frame.lower, cut
                )

            if self.peak is None:
                return once(functools.partial(hooks.cut, partition))
            hooks.are_inlined = self.saved.value is not None  # those around the call stay around it
            pairs = hooks.pairs if hooks.are_inlined else ()
            compiled, has_plan = Planner(once, partition, self.peak, self.name, pairs).compile()
            if has_plan:
                self._warn_of_several_regions()
            return compiled

        if streams.uses_streams(module):
            for listener in listeners:
                listener.on_own_streams(self.streams is not None)
            outside = stream_code.strip(module, keep_streams=self.streams is not None)
            frame = _Frame(outside.device, boundary.bind(outside), spreads=False)
            return boundary.within(outside, frame.bound, compile_on(frame))
        device = stream_code.device_of(module)
        if self.streams == "auto" and device.type == "cuda":
            for listener in listeners:
                listener.on_own_streams(True)
            return compile_on(_Frame(device, {}, spreads=True))
        if self.partition or hooks.are_inlined or self.peak:
            return compile_on(_Frame(device, {}, spreads=False))
        return backends.compile_default(self.name, module, inputs, self.settings)

    def _warn_of_several_regions(self) -> None:
        """Recompiles of a frame take turns, but two frames are alive together."""
        self._planned.add(dynamo.current_frame().code)
        if len(self._planned) > 1:
            warnings.warn(
                "This step has several regions, and peak= limits each by itself, so together they can go "
                "over it. Remove the graph breaks, which js.capture lists, or pass each region's share.",
                stacklevel=1,
            )


def _checked(partition: Partitioner, joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    graphs: Any = partition(joint, inputs, **options)
    if (
        not isinstance(graphs, tuple | list)
        or [isinstance(each, fx.GraphModule) for each in graphs] != [True] * 2
    ):
        raise PartitionError(
            f"The partition function returned {graphs!r:.60}. Return two fx.GraphModules: forward, backward."
        )
    return graphs


@dataclass
class _Frame:
    device: torch.device
    bound: dict[Stream, torch.Stream]
    spreads: bool

    def on_joint(self, joint: fx.GraphModule) -> bool:
        self._spread(joint)
        if not assign.side_streams(joint.graph):
            return False
        assign.assign_backward(joint.graph)
        assign.fill_gaps(joint.graph)
        assign.merge_within_streams(joint)
        return True

    def lower(
        self, module: fx.GraphModule, kind: Literal["forward", "backward", "inference"], codegen: Codegen
    ) -> BoxedFn:
        phase = "forward" if kind == "inference" else kind
        if kind == "inference":
            self._spread(module)
        if not assign.side_streams(module.graph):
            if self.bound:
                for listener in listeners:
                    listener.on_stream_schedule(module, phase)
            with transfers.keep_copy_order(module.graph):
                return codegen.whole()
        if part := stream_code.unsafe_part(module):
            raise StreamError(
                f"js.compile cannot run this graph on several streams, because {part}. Move that out of the "
                "compiled function, or pass streams=None to run on one."
            )
        assign.fill_gaps(module.graph)
        sync.synchronise(module, phase)
        if races(sync.commands_of(module, phase)):
            raise StreamError(
                "js.compile left a race in the graph, which is a bug in jointscope. Pass streams=None."
            )
        for listener in listeners:
            listener.on_stream_schedule(module, phase)
        return Executor(module, functools.partial(self._compile_piece, codegen), self.device, self.bound)

    def _compile_piece(self, codegen: Codegen, piece: fx.GraphModule) -> BoxedFn:
        share = branches.share_of_device(piece.graph, 1 + len(self.bound)) if self.spreads else 1.0
        compiled = codegen.piece(piece)
        return blas.on_share_of_device(share, self.device, compiled) if share < 1 else compiled

    def _spread(self, module: fx.GraphModule) -> None:
        if not self.spreads or stream_code.unsafe_part(module):
            return
        lanes = branches.lanes(module.graph)
        names: dict[int, Stream] = {}
        for lane in sorted(set(lanes.values()) - {0}):
            stream = _spare_stream(self.device, lane)
            names[lane] = Stream(streams.key_of(stream), f"auto {lane}")
            self.bound[names[lane]] = stream
        for node, lane in lanes.items() if names else ():
            streams.set_stream(node, names.get(lane))


@functools.cache
def _spare_stream(device: torch.device, lane: int) -> torch.Stream:
    """Shared by all graphs, since each stream has a memory pool and a cuBLAS workspace of its own."""
    return torch.Stream(device)
