"""The torch.compile backend behind js.compile. It runs the stream, hook and memory passes on each frame."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx

from jointscope.analysis.happens_before import races
from jointscope.internals import backends, blas, fx_meta, partitions, saved_hooks, streams, transfers
from jointscope.internals.backends import BoxedFn, Codegen
from jointscope.internals.listener import listeners
from jointscope.internals.partitions import Partitioner
from jointscope.internals.patches import table
from jointscope.internals.streams import Stream
from jointscope.passes.partition.ordered import PartitionError
from jointscope.passes.streams import assign, branches, stream_code, sync
from jointscope.passes.streams.stream_code import StreamError
from jointscope.runtime.compile import boundary
from jointscope.runtime.compile.attempts import Compiler
from jointscope.runtime.compile.executor import Executor
from jointscope.runtime.compile.fingerprint import ByFingerprint
from jointscope.runtime.compile.hooks import Hooks
from jointscope.runtime.compile.planned_frames import PlannedFrames
from jointscope.runtime.limit.setting import Setting


@dataclass(frozen=True)
class Backend:
    """Equal backends share their compiled code, so running a cell again compiles nothing."""

    name: str
    streams: Literal["annotated", "auto"] | None
    settings: dict[str, Any] = field(hash=False)
    partition: Partitioner | None = None
    saved: ByFingerprint = field(default_factory=lambda: ByFingerprint(None), hash=False)
    peak: int | None = None
    memory: Setting | None = None
    _frames: PlannedFrames = field(default_factory=PlannedFrames, compare=False)

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        if not table.CUSTOM_PASSES.is_available():
            return backends.compile_default(self.name, module, inputs, self.settings)
        hooks = Hooks(self.saved.value, self.name, module, inputs)
        with saved_hooks.hooks_disabled():  # torch would inline those that are graphs, a second time
            compiled = self._compile(module, inputs, hooks)
        return hooks.guard(compiled)

    def _compile(self, module: fx.GraphModule, inputs: list[Any], hooks: Hooks) -> Any:
        if streams.uses_streams(module):
            for listener in listeners:
                listener.on_own_streams(self.streams is not None)
            external = stream_code.strip(module, keep_streams=self.streams is not None)
            passes = _StreamPasses(external.device, boundary.bind(external), is_auto=False)
            return boundary.wrap(external, passes.bound, self._run_passes(module, inputs, hooks, passes))
        device = fx_meta.device_of(module.graph)
        is_auto = self.streams == "auto" and device.type == "cuda"
        if is_auto:
            for listener in listeners:
                listener.on_own_streams(True)
        if is_auto or self.partition or hooks.are_inlined or self.peak or self.memory:
            return self._run_passes(module, inputs, hooks, _StreamPasses(device, {}, is_auto))
        return backends.compile_default(self.name, module, inputs, self.settings)

    def _run_passes(
        self, module: fx.GraphModule, inputs: list[Any], hooks: Hooks, passes: "_StreamPasses"
    ) -> Any:
        chosen = self.partition or partitions.default_partitioner(self.name)
        partition = functools.partial(_checked_partition, chosen)
        compile_with = functools.partial(
            backends.compile_with, self.name, module, inputs, self.settings, passes.on_joint, passes.lower
        )
        if not (self.peak or self.memory):
            return compile_with(functools.partial(hooks.partition_fn, partition))
        hooks.are_inlined = self.saved.value is not None  # a plan does not inline a hooks context
        pairs = hooks.pairs if hooks.are_inlined else ()
        compiler = functools.partial(Compiler, compile_with, partition, self.name, self.settings, pairs)
        if self.memory:
            return self._frames.under_memory(module, self.memory, compiler)
        return self._frames.under_peak(module, self.peak or 0, compiler)


def _checked_partition(partition: Partitioner, joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    graphs: Any = partition(joint, inputs, **options)
    is_pair = isinstance(graphs, tuple | list) and len(graphs) == 2
    if not (is_pair and all(isinstance(each, fx.GraphModule) for each in graphs)):
        raise PartitionError(
            f"The partition function returned {graphs!r:.60}. Return two fx.GraphModules: forward, backward."
        )
    return graphs


@dataclass
class _StreamPasses:
    """The callbacks that put one frame on its streams. `bound` has the real stream for each side stream."""

    device: torch.device
    bound: dict[Stream, torch.Stream]
    is_auto: bool

    def on_joint(self, joint: fx.GraphModule) -> bool:
        self._assign_auto_streams(joint)
        if not assign.side_streams(joint.graph):
            return False
        assign.assign_backward(joint.graph)
        assign.assign_remaining(joint.graph)
        backends.cse_within_groups(joint, assign.stream_key)
        return True

    def lower(
        self, module: fx.GraphModule, kind: Literal["forward", "backward", "inference"], codegen: Codegen
    ) -> BoxedFn:
        phase = "forward" if kind == "inference" else kind
        transfers.warn_of_pinned_memory(module.graph)
        if kind == "inference":
            self._assign_auto_streams(module)
        if not assign.side_streams(module.graph):
            if self.bound:
                for listener in listeners:
                    listener.on_stream_schedule(module, phase)
            with transfers.keep_copy_order(module.graph):
                return codegen.whole()
        if part := stream_code.why_single_stream(module):
            raise StreamError(
                f"js.compile cannot run this graph on several streams, because {part}. Move that out of the "
                "compiled function, or pass streams=None to run on one."
            )
        assign.assign_remaining(module.graph)
        sync.synchronise(module, phase)
        if races(sync.commands_of(module, phase)):
            raise StreamError(
                "js.compile left a race in the graph, which is a bug in jointscope. Pass streams=None."
            )
        for listener in listeners:
            listener.on_stream_schedule(module, phase)
        return Executor(module, functools.partial(self._compile_piece, codegen), self.device, self.bound)

    def _compile_piece(self, codegen: Codegen, piece: fx.GraphModule) -> BoxedFn:
        share = branches.share_of_device(piece.graph, 1 + len(self.bound)) if self.is_auto else 1.0
        compiled = codegen.piece(piece)
        return blas.with_sm_limit(share, self.device, compiled) if share < 1 else compiled

    def _assign_auto_streams(self, module: fx.GraphModule) -> None:
        if not self.is_auto or stream_code.why_single_stream(module):
            return
        lanes = branches.lanes(module.graph)
        names: dict[int, Stream] = {}
        for lane in sorted(set(lanes.values()) - {0}):
            stream = _auto_stream(self.device, lane)
            names[lane] = Stream(streams.key_of(stream), f"auto {lane}")
            self.bound[names[lane]] = stream
        for node, lane in lanes.items() if names else ():
            streams.set_stream(node, names.get(lane))


@functools.cache
def _auto_stream(device: torch.device, lane: int) -> torch.Stream:
    """Shared by all graphs, since each stream has a memory pool and a cuBLAS workspace of its own."""
    return torch.Stream(device)
