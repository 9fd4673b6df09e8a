"""Receives the compiler's events, and files each in the log of the Dynamo frame that it is about.

An "entry point" is a function or module that was given to `torch.compile`. A "lowering" is one AOTAutograd
compile of a frame's graph.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any, Literal

from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from jointscope.fx import backward_streams
from jointscope.fx.callables import describe_callable, describe_frame, function_of
from jointscope.fx.commands import CommandBuilder
from jointscope.fx.sources import (
    breaks_on_purpose,
    class_text,
    definition,
    hook_name,
    hook_source,
    own_source,
    user_source,
)
from jointscope.internals import backends, custom_ops, errors, fx_meta
from jointscope.internals.failed_guards import FailedGuard
from jointscope.internals.graph_calls import CallInStep, GraphKey, Overwrite, ReplayQueue
from jointscope.internals.listener import (
    CallCounter,
    CheckpointedRegion,
    DynamoGraph,
    FrameStart,
    GeneratedCode,
    KernelAccess,
    Listener,
    Stack,
    call_or_report,
)
from jointscope.internals.patches import calls, out_of_memory
from jointscope.internals.patches.dynamo import current_compile_id
from jointscope.model.autograd import BackwardError, HooksAround, PartialBackward, Refusal, Restrided
from jointscope.model.cudagraphs import Skip
from jointscope.model.frames import DdpSplit, Frame, OtherMethod
from jointscope.model.hazards import OpDeclaration
from jointscope.model.memory import Allocations
from jointscope.model.plan import OverLimit, Plan
from jointscope.model.records import Phase, Schedule, Source, StreamChoice
from jointscope.record import history, step
from jointscope.record.autocast import lowered_in_backward
from jointscope.record.cudagraphs import TreeLog
from jointscope.record.eager_autograd import AutogradLog
from jointscope.record.frame_log import FrameLog
from jointscope.record.functions import record_functions
from jointscope.record.graphs import GraphConverter
from jointscope.record.lowering import Lowering, phase_of
from jointscope.record.names import QualifiedNames, module_paths
from jointscope.record.randomness import redrawn_by_partition
from jointscope.record.recompiles import describe_guards
from jointscope.record.region_chains import ChainedRegion
from jointscope.record.stale import StaleLog


class Recorder(Listener):
    def __init__(self) -> None:
        self.frame_logs: list[FrameLog] = []
        self.from_earlier_runs: set[FrameLog] = set()
        self.call_counters: dict[FrameLog, list[CallCounter]] = {}
        self.entries: dict[tuple[int, str], history.EntryPoint] = {}
        self.rank: int | None = None
        self.compiled_unseen: dict[str, Source] = {}  # entry points that were compiled outside any run
        self.tree = TreeLog(self._input_name)
        self.autograd = AutogradLog(self._compile_id)
        self.input_names: dict[int, str] = {}
        self.failed_at_run_time: tuple[Frame, ...] = ()
        self.other_methods: dict[str, OtherMethod] = {}
        self.notes: dict[str, None] = {}
        self.memory_limit: int | None = None
        self.is_settling = False  # under memory=, the latest pass was measured or had the lowest plans
        self.over_limit: dict[str, OverLimit] = {}  # the worst, for each argument
        self.on_graph_input: Callable[[Any], None] = lambda value: None
        self.on_compile: list[Callable[[], None]] = []
        self._by_id: dict[str, FrameLog] = {}
        self._compiling: dict[str, FrameLog] = {}  # torch.export also traces, but with no frame of its own
        self._frames: dict[str, tuple[float, dict[str, nn.Module]]] = {}  # when each began, and its modules
        self._by_code = WeakIdKeyDictionary()  # a nested run overwrites the history with its own logs
        self._entered: list[tuple[CallCounter, history.EntryPoint, Callable[[], Any]]] = []
        self._latest = 0
        self.names = QualifiedNames()
        self.stale = StaleLog()
        self._entry = history.EntryPoint("", None, None)
        self._target: Callable[[], Any] = lambda: None

    def on_entry_call(self, target: Any, counter: CallCounter) -> None:
        code = getattr(function_of(target), "__code__", None)
        name, source = describe_callable(target)
        entry = self.entries.setdefault((id(code), name), history.EntryPoint(name, source, code))
        owner = weakref.ref(getattr(target, "__self__", None) or target)
        self._entered.append((counter, entry, owner))
        self.stale.add_entry(owner(), counter)

    def activity(self) -> str:
        return next((f"{log.frame.name}: {log.activity}" for log in reversed(self.frame_logs)), "starting")

    def on_graph_call(self, code: CodeType, counter: CallCounter, variables: dict[str, Any]) -> None:
        self._update_entry_point()
        call_or_report(self.stale.add_graph, code, counter, variables, self._target())
        self._entry.reached_compiler = True
        known = self._by_code.get(code) or history.by_rewritten_code.get(code)
        if known is None:
            self.compiled_unseen.setdefault(self._entry.name, self._entry.source or definition(code))
            return
        log, siblings, entry_id = known
        if log not in self.call_counters and log not in self.frame_logs:
            # A frame without a graph sends no event when it runs, so add those of the same call too.
            same_entry = entry_id == id(self._entry.code)
            ran = [other for other in siblings if other is log or (same_entry and not other.dynamo)]
            self.add_earlier_logs(ran)
        self.call_counters.setdefault(log, []).append(counter)

    def _update_entry_point(self) -> None:
        """Sets `_entry` to the entry point that was called last. Warm calls only update their counters."""
        if self._entered:
            counter, self._entry, self._target = max(self._entered, key=lambda each: each[0].latest)
            if counter.latest != self._latest:
                self._latest = counter.latest
                self._entry.logs_of_this_call = []

    def add_earlier_logs(self, logs: list[FrameLog]) -> None:
        for log in logs:
            if log not in self.frame_logs:
                self.frame_logs.append(log)
                self.from_earlier_runs.add(log)
                self._by_id.setdefault(log.compile_id, log)

    def log_of(self, rewritten: CodeType) -> FrameLog | None:
        known = self._by_code.get(rewritten) or history.by_rewritten_code.get(rewritten)
        return known[0] if known else None

    def _announce_compile(self) -> None:
        for callback in self.on_compile:
            callback()

    def on_frame_start(self, frame: FrameStart) -> None:
        self._announce_compile()
        modules = calls.modules_in(frame.variables, frame.calling_modules)
        self._frames[frame.compile_id] = time.perf_counter(), modules
        self._update_entry_point()
        entry = self._entry
        target = self._target()
        self.names.add_frame(frame, target)
        before = frame.code_before_break and history.by_rewritten_code.get(frame.code_before_break)
        name, source, wraps = describe_frame(frame, before[0].frame.name if before else None)
        shares_code = wraps is not None and history.is_first_use_of_shared_code(frame, wraps)
        described = Frame(name, source, shares_code=shares_code)
        log = self._by_id[frame.compile_id] = FrameLog(frame.compile_id, described, id(frame.module))
        chained = before[0].chained if before else None
        if before and chained and chained.cross(before[0].frame.breaks, calls.original_code(frame.code)):
            log.chained = chained
        self._compiling[frame.compile_id] = log
        self.frame_logs.append(log)
        entry.reached_compiler = True
        entry.logs_of_this_call.append(log)
        if entry.code:
            history.by_entry_code[entry.code] = entry.logs_of_this_call

    def on_frame_end(self, compile_id: str, rewritten: CodeType | None) -> None:
        log = self._compiling.pop(compile_id)
        began, modules = self._frames.pop(compile_id)
        log.compile_seconds = time.perf_counter() - began
        log.module_paths = module_paths(modules, self.names.by_id()) if log.dynamo else {}
        if rewritten:
            known = log, self._entry.logs_of_this_call, id(self._entry.code)
            self._by_code[rewritten] = history.by_rewritten_code[rewritten] = known
        elif not log.frame.failure:
            log.dynamo = None
            log.lowerings = []
            log.frame = replace(log.frame, runs_eagerly=True)

    def on_frame_error(self, compile_id: str, error: Exception, fullgraph: bool) -> None:
        log = self._compiling[compile_id]
        if errors.is_recompile_limit(error):
            log.frame = replace(log.frame, hit_recompile_limit=True)
        elif errors.is_graph_break(error):
            log.frame = _with_break(log.frame, error)
        if (fullgraph or not errors.is_graph_break(error)) and not out_of_memory.cause_of(error):
            log.frame = _with_failure(log.frame, error, while_compiling=True)

    def on_recompile(self, code: CodeType, failed: list[FailedGuard]) -> None:
        if (log := self._current()) and not log.frame.shares_code:
            log.frame = replace(log.frame, failed_guards=describe_guards(code, failed))

    def on_other_method(self, method: Any, stack: Stack) -> None:
        name, _ = describe_callable(method)
        self.other_methods[name] = OtherMethod(name, own_source(stack)[0])

    def on_graph_break(self, error: Exception) -> None:
        if log := self._current():
            log.frame = _with_break(log.frame, error)

    def on_dynamo_graph(self, graph: DynamoGraph) -> None:
        if not (log := self._current()):
            return
        for given in graph.inputs.values():
            # The other inputs are arguments, or the step's own results from before a break.
            if isinstance(given.value, nn.Parameter) or given.expression.startswith("G["):
                self.on_graph_input(given.value)
        log.converter = GraphConverter(graph, self.names, log.module_id, log.frame.source)
        log.backend = graph.backend
        log.lowerings = []
        log.device = str(fx_meta.device_of(graph.module.graph))
        log.dynamo = log.converter.dynamo(graph)
        log.functions = record_functions(graph, log.converter, log.dynamo)
        self.input_names |= log.converter.input_names
        if log.converter.uses_streams or log.chained:
            provenance = log.converter.provenance
            builder = CommandBuilder(with_host=log.device == "cpu")
            written = builder.as_written(graph.module, lambda node: provenance.of_dynamo(node).source)
            log.chained = ChainedRegion(log.compile_id, graph, builder, written, log.chained)
        if log.converter.uses_streams:
            log.schedule = Schedule(tuple(written), honoured=backends.honours_streams(graph.backend))

    def on_ddp_split(self, split: DdpSplit) -> None:
        if log := self._current():
            log.frame = replace(log.frame, ddp_split=split)

    def on_rank(self, rank: int) -> None:
        self.rank = rank

    def on_own_streams(self, honours_streams: bool) -> None:
        if log := self._current():
            schedule = log.schedule or Schedule()
            log.schedule = replace(schedule, by_jointscope=True, honoured=honours_streams)

    def on_plan(self, plan: Plan | None) -> None:
        if (log := self._current()) and log.lowerings:
            if plan:
                log.lowerings[-1].apply_plan(plan)
                # Under memory=, a lowest plan that no call follows is only there for steps of a new kind.
                if (
                    plan.calls
                    and (before := log.lowerings[-2:-1])
                    and before[0].plan
                    and not before[0].plan.calls
                ):
                    log.lowerings.remove(before[0])
            else:
                log.lowerings.pop()

    def on_limited_pass(self, limit_bytes: int, is_settling: bool) -> None:
        self.memory_limit, self.is_settling = limit_bytes, is_settling
        if is_settling:
            self._announce_compile()

    def on_replan(self, compile_ids: set[str]) -> None:
        for log in (each for each in self.frame_logs if each.compile_id in compile_ids):
            log.is_replanned = True

    def on_over_limit(self, over: OverLimit) -> None:
        worst = self.over_limit.get(over.argument, over)
        self.over_limit[over.argument] = max(worst, over, key=lambda each: each.nbytes)

    def on_joint_traced(self, joint: fx.GraphModule) -> None:
        if log := self._current():
            log.hazards += (*lowered_in_backward(joint),)
        if log and log.converter and log.converter.uses_streams:
            for node, (_, rule) in backward_streams.decide(joint.graph).items():
                node.meta[backward_streams.RULE] = rule

    def on_joint_passes(self, joint: fx.GraphModule) -> None:
        if (log := self._current()) and log.converter:
            log.converter.provenance.add_joint_graph(joint.graph)

    def on_joint_graph(self, joint: fx.GraphModule, expressions: list[str | None]) -> None:
        if (log := self._current()) and log.converter:
            # Drop the joint graphs of `nested_compile_region` bodies, which reach the partitioner first.
            log.lowerings = [lowering for lowering in log.lowerings if lowering.forward]
            graph = log.converter.aot("joint graph", joint, expressions, None)
            log.lowerings.append(Lowering(expressions, joint=graph))
            for op in fx_meta.ops_with_bodies(joint):
                self.note(f"The ops inside {op} are not listed as nodes. They are in the graph's code.")

    def on_partition(
        self, aot_id: int, forward: fx.GraphModule, backward: fx.GraphModule, saved: int
    ) -> None:
        if (log := self._current()) and log.converter:
            lowering = log.lowerings[-1]
            lowering.partition(log.converter, forward, backward, saved)
            lowering.aot_id = aot_id
            assert lowering.backward
            log.hazards += (*redrawn_by_partition(forward, backward, lowering.backward, log.frame.name),)
            log.add_final_graph(forward, "forward")
            log.add_final_graph(backward, "backward")

    def on_inference_graph(self, forward: fx.GraphModule, expressions: list[str | None]) -> None:
        if (log := self._current()) and log.converter:
            graph = log.converter.aot("inference graph", forward, expressions, "forward")
            log.lowerings.append(Lowering(expressions, forward=graph))
            log.add_final_graph(forward, "forward")

    def on_stream_schedule(self, module: fx.GraphModule, phase: Phase) -> None:
        if (log := self._by_id.get(current_compile_id())) and log.converter and log.lowerings:
            lowering = max(reversed(log.lowerings), key=lambda lowering: phase not in lowering.commands)
            lowering.reorder(log.converter, module, phase)
            lowering.add_commands(module, phase, log.device)

    def on_stream_choice(self, compile_id: str, choice: StreamChoice) -> None:
        if (log := self._by_id.get(compile_id)) and log.schedule:
            log.schedule = replace(log.schedule, choices=(*log.schedule.choices, choice))

    def on_inductor_code(self, code: GeneratedCode, read: Callable[[str], Allocations | None]) -> None:
        self._announce_compile()
        if (log := self._by_id.get(current_compile_id())) and log.lowerings:
            log.compile_seconds += code.seconds  # for a backward, which is compiled after its frame
            # If the frame was split, as under DDP, the backward graphs are compiled last to first.
            lowering = max(reversed(log.lowerings), key=lambda lowering: lowering.match_score(code))
            lowering.add_code(code)
            if not lowering.in_pieces and (allocations := read(log.device)):
                lowering.allocations[phase_of(code)] = allocations

    def on_kernel_access(self, launch: tuple[int, int], access: KernelAccess) -> None:
        if log := self._by_id.get(current_compile_id()):
            log.access[launch] = access

    def on_cudagraph_call(self, served: CallInStep, seconds: float) -> None:
        self.tree.add(served, seconds)

    def on_cudagraph_queue(self, queue: ReplayQueue) -> None:
        self.tree.queue = queue

    def on_cudagraph_overwrite(self, overwrite: Overwrite) -> None:
        self.tree.add_overwrite(overwrite)

    def on_cudagraph_skip(self, reason: str, stack: Stack, wholly: bool) -> None:
        if log := self._by_id.get(current_compile_id()):
            log.cudagraph_skips[Skip(log.compile_id, reason, user_source(stack), wholly)] = None

    def on_checkpoint(self, region: CheckpointedRegion, roots: Callable[[], Any]) -> None:
        self.autograd.add(region, roots)

    def on_partial_backward(self, aot_id: int, stack: Stack, wanted: int, total: int, retains: bool) -> None:
        call = PartialBackward(self._compile_id(aot_id), user_source(stack), wanted, total, retains)
        self.autograd.facts[call] = None

    def on_backward_error(self, kind: Literal["donated", "nested"], aot_id: int | None, stack: Stack) -> None:
        self.autograd.facts[Refusal(kind, self._compile_id(aot_id), user_source(stack))] = None

    def on_backward_failure(self, error: BackwardError, aot_id: int | None, stack: Stack) -> None:
        # capture tries a backward on what a step returns, in case the step has not called one itself.
        if error.kind in ("carried", "freed") and any(
            each.filename == step.__file__ and each.name == "_backward" for each in stack
        ):
            return
        fact = replace(error, region=self._compile_id(aot_id), source=own_source(stack)[0])
        self.autograd.facts[fact] = None

    def on_step_error(self, error: Exception) -> None:
        """Records an exception as a failure, if it is the compiler's and has no other finding."""
        if not errors.involves_compiler(error) or errors.has_own_finding(error):
            return
        if errors.overwritten_output(error) is not None or out_of_memory.cause_of(error):
            return
        if isinstance(error, AssertionError) and Restrided in map(type, self.autograd.facts):
            return
        if failed_op := custom_ops.failed_on_fake(error):
            op, complaint = failed_op
            source = user_source(custom_ops.declared_at(op, "fake"))
            detail = f"Inductor's code compared the real result with the fake's, and {complaint}"
            self.autograd.facts[OpDeclaration(op.name(), "fake", detail, source)] = None
        elif frames := [log.frame for log in self.frame_logs]:
            failed = _with_failure(Frame(frames[-1].name, frames[-1].source), error)
            reported = {frame.failure.exception for frame in frames if frame.failure}
            if failed.failure and failed.failure.exception not in reported:
                self.failed_at_run_time = (failed,)

    def on_hooks(self, aot_id: int, pack: Any, stack: Stack, changed: bool | None) -> None:
        source = hook_source(pack) or user_source(stack)
        self.autograd.facts[HooksAround(hook_name(pack), source, self._compile_id(aot_id), changed)] = None

    def on_new_strides(self, aot_id: int, pack: Any, stack: Stack, position: int, strides: Any) -> None:
        source = hook_source(pack) or user_source(stack)
        fact = Restrided(hook_name(pack), source, self._compile_id(aot_id), position, *strides)
        self.autograd.facts[fact] = None

    def _current(self) -> FrameLog | None:
        return self._compiling.get(current_compile_id())

    def _compile_id(self, aot_id: int | None) -> str:
        logs = (log for log in self.frame_logs if any(each.aot_id == aot_id for each in log.lowerings))
        return next((log.compile_id for log in logs), f"graph {aot_id}, compiled before the block")

    def _input_name(self, graph_key: GraphKey, placeholder: str) -> str:
        log = self._by_id.get(graph_key.compile_id)
        names = (lowering.input_names.get(placeholder) for lowering in (log.lowerings if log else ()))
        return next(filter(None, names), placeholder)

    def note(self, text: str) -> None:
        self.notes[text] = None


def _with_failure(frame: Frame, error: BaseException, while_compiling: bool = False) -> Frame:
    failure, stack = errors.describe_failure(error, while_compiling)
    return replace(frame, failure=replace(failure, source=user_source(stack) or frame.source))


def _with_break(frame: Frame, error: Exception) -> Frame:
    found, stack, function = errors.describe_break(error)
    # Before Python 3.12 a comprehension is a frame, which Dynamo tries alone if its function runs eagerly.
    if frame.name.startswith("comprehension in") and "__next__" in found.explanation:
        return frame
    source, inside = own_source(stack)
    found = replace(
        found,
        source=source or frame.source,
        inside=inside,
        function_definition=class_text(function) if function else "",
        intended_by=breaks_on_purpose(stack, found.explanation),
    )
    return replace(frame, breaks=(*frame.breaks, found))
