"""The torch.compile backend behind js.compile. It runs the stream, hook and memory passes on each frame."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import fx

from jointscope.internals import backends, fx_meta, partitions, saved_hooks, streams
from jointscope.internals.listener import listeners
from jointscope.internals.partitions import Partitioner
from jointscope.internals.patches import table
from jointscope.passes.partition.ordered import PartitionError
from jointscope.passes.streams import stream_code
from jointscope.runtime.compile import boundary
from jointscope.runtime.compile.attempts import Compiler
from jointscope.runtime.compile.fingerprint import ByFingerprint
from jointscope.runtime.compile.hooks import Hooks
from jointscope.runtime.compile.planned_frames import PlannedFrames
from jointscope.runtime.compile.stream_passes import StreamPasses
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
            passes = StreamPasses(external.device, boundary.bind(external), is_auto=False)
            return boundary.wrap(external, passes.bound, self._run_passes(module, inputs, hooks, passes))
        device = fx_meta.device_of(module.graph)
        is_auto = self.streams == "auto" and device.type == "cuda"
        if is_auto:
            for listener in listeners:
                listener.on_own_streams(True)
        if is_auto or self.partition or hooks.are_inlined or self.peak or self.memory:
            return self._run_passes(module, inputs, hooks, StreamPasses(device, {}, is_auto))
        return backends.compile_default(self.name, module, inputs, self.settings)

    def _run_passes(
        self, module: fx.GraphModule, inputs: list[Any], hooks: Hooks, passes: StreamPasses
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
