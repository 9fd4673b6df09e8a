"""Records the compiler's events until an `ExitStack` closes, and builds a `Run` from them.

js.watch and js.capture are both built on it. An "entry point" is what was given to `torch.compile`.
"""

import functools
import math
import re
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from jointscope.internals import errors, support
from jointscope.internals.listener import Listener, call_or_report
from jointscope.internals.patches import isolation, observers, table
from jointscope.model.frames import Frame, OtherMethod, RegionChain
from jointscope.model.memory import OutOfMemory
from jointscope.model.records import Region, Run, Source
from jointscope.model.waste import Waste
from jointscope.record import history
from jointscope.record.frame_log import FrameLog, region_chains, stream_labels
from jointscope.record.graph_steps import MAX_EVENTS
from jointscope.record.out_of_memory import OutOfMemoryLog
from jointscope.record.profile.profiler import Profiler
from jointscope.record.recorder import Recorder

_RECOMPILE_HINT = "Call torch.compiler.reset() before the block so that it recompiles, or use js.capture."


@dataclass(frozen=True)
class Observed:
    """A run that has no findings yet, and the other facts that are needed to derive them."""

    run: Run
    frames: tuple[Frame, ...]
    ran_compiled_code: bool
    entry: tuple[str, Source | None] | None
    names: dict[int, str]  # of graph inputs and modules, by id
    autograd: tuple[object, ...]
    out_of_memory: OutOfMemory | None
    waste: Waste
    other_methods: tuple[OtherMethod, ...]
    region_chains: tuple[RegionChain, ...]


class Session:
    def __init__(self, stack: ExitStack) -> None:
        isolation.release_profiler()
        self.recorder = Recorder()
        self.profiler: Profiler | None = None
        self.eager: Profiler | None = None  # of the same step without torch.compile
        # A bug in the recorder must not fail the user's compile.
        listener = Listener()
        for event in (name for name in vars(Listener) if not name.startswith("_")):
            setattr(listener, event, functools.partial(call_or_report, getattr(self.recorder, event)))
        observers.observe(stack, listener)
        self.out_of_memory = OutOfMemoryLog(stack)
        # If one of these patches does not fit this torch, a call or a graph may happen without being seen.
        needed = table.CALLS, table.FRAMES, table.AOT_GRAPHS, table.CACHE_MISSES, table.INDUCTOR_CODE
        self._lacks_patches = not all(feature.is_available() for feature in needed)

    def blame_compiler(self, error: Exception) -> None:
        """Records an exception that escaped the step, if it is the compiler's and was not reported yet."""
        if self.out_of_memory.add(error):
            return
        if (made_by := errors.overwritten_output(error)) is not None:
            self.recorder.tree.read_overwritten(made_by, traceback.extract_tb(error.__traceback__))
            return
        self.recorder.on_step_error(error)

    def observed(self) -> Observed:
        recorder = self.recorder
        for entry in recorder.entries.values():
            earlier = history.by_entry_code.get(entry.code, []) if entry.code else []
            if not entry.reached_compiler and earlier and not any(log.dynamo for log in earlier):
                entry.reached_compiler = True
                recorder.add_earlier_logs(earlier)
        labels = stream_labels(recorder.frame_logs)
        regions: list[Region] = []
        for log in recorder.frame_logs:
            calls = sum(counter.count for counter in recorder.call_counters.get(log, ()))
            regions += log.regions(calls, labels)
        tree = recorder.tree.tree()
        skips = (skip for log in recorder.frame_logs for skip in log.cudagraph_skips)
        devices = [*(log.device for log in recorder.frame_logs), recorder.tree.device]
        devices += [str(self.profiler.reading.device)] if self.profiler and self.profiler.reading else []
        run = Run(
            torch_version=str(torch.__version__),
            device=device_name(next((each for each in devices if each != "cpu"), "cpu")),
            regions=tuple(regions),
            cudagraphs=replace(tree, skips=(*skips, *tree.skips)),
            checkpoints=recorder.autograd.checkpoints(),
            rank=recorder.rank,
            unchecked=tuple(dict.fromkeys(self._limitations())),
            profile=self.profiler.profile() if self.profiler else None,
        )
        frames = tuple(
            # Only the run during which a recompile happened reports it.
            replace(log.frame, failed_guards=()) if log in recorder.from_earlier_runs else log.frame
            for log in recorder.frame_logs
        )
        first = next(iter(recorder.entries.values()), None)
        compiled = {each.name for each in recorder.entries.values()} | {frame.name for frame in frames}
        ran = bool(
            regions
            or recorder.call_counters
            or recorder.compiled_unseen
            or tree.counts
            or self._lacks_patches
        )
        return Observed(
            run,
            frames + recorder.failed_at_run_time,
            ran,
            (first.name, first.source) if first else None,
            {identity: name.text for identity, name in recorder.names.by_id().items()} | recorder.input_names,
            (
                *recorder.autograd.facts,
                *recorder.stale.facts(),
                *recorder.over_limit.values(),
                *(fact for log in recorder.frame_logs for fact in log.hazards),
            ),
            self.out_of_memory.found,
            self._waste(),
            tuple(each for each in recorder.other_methods.values() if each.name not in compiled),
            region_chains(recorder.frame_logs, labels),
        )

    def _waste(self) -> Waste:
        waste = self.profiler.reading.waste if self.profiler and self.profiler.reading else Waste()
        if not (self.profiler and self.eager):
            return waste
        is_slower = min(self.profiler.times, default=0) > max(self.eager.times, default=math.inf)
        return replace(waste, eager=self.eager.profile(), is_slower=is_slower)

    def _limitations(self) -> Iterator[str]:
        """The lines of `run.unchecked`."""
        recorder = self.recorder
        yield from recorder.notes
        yield from self.profiler.limitations() if self.profiler else ()
        if support.is_untested_torch():
            yield f"jointscope is untested on torch {torch.__version__}, and may have missed something."
        if not self._lacks_patches:
            yield from self._unseen_code()
        planned = [log for log in recorder.frame_logs for each in log.lowerings if each.plan]
        if len(planned) > 1 and recorder.memory_limit is None:
            yield "peak= limits each region by itself. What eager code between them holds was not checked."
        nodes = (node for log in planned if log.dynamo for node in log.dynamo.nodes)
        if any(re.search(r"\bu\d", str(size)) for node in nodes for size in node.shape or ()):
            yield "The memory plan does not count tensors whose sizes depend on data."
        if recorder.tree.steps.is_cut_short:
            yield f"Only the first {MAX_EVENTS:,} cudagraph events are listed. Counts cover all."

    def _unseen_code(self) -> Iterator[str]:
        recorder = self.recorder
        for name, source in recorder.compiled_unseen.items():
            yield (
                f"{name} ({source}) ran code that was compiled before the block, so those graphs and "
                f"their breaks were not seen. {_RECOMPILE_HINT}"
            )
        for entry in recorder.entries.values():
            if not entry.reached_compiler:
                yield (
                    f"{entry.name} ran eagerly, and Dynamo traced none of it: it has no tensor work, "
                    f"compiling is turned off, or Dynamo gave up on it earlier. {_RECOMPILE_HINT}"
                )
        for log in recorder.frame_logs:
            if log.dynamo and not log.frame.failure:
                yield from _missing_stages(log)


def _missing_stages(log: FrameLog) -> Iterator[str]:
    if not log.lowerings:
        yield f"The {log.backend} backend did not use AOTAutograd, so its regions have a Dynamo graph only."
    if any(each.backward and each.code.keys() == {"forward"} for each in log.lowerings):
        yield (
            f"Inductor's backward code for {log.frame.name} [{log.compile_id}] was not seen: it is "
            "generated by the first backward(), which must run while jointscope is recording."
        )


def device_name(device: str) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.startswith("cuda") else device
