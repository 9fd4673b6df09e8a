"""Listens to the compiler and keeps a draft of each frame."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any, Literal

from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from jointscope.fx import backward_streams
from jointscope.fx.commands import Commands
from jointscope.fx.sources import (
    breaks_on_purpose,
    class_text,
    definition,
    describe_callable,
    function_of,
    hook_name,
    hook_source,
    user_source,
)
from jointscope.internals import allocations, backends, errors, fx_meta
from jointscope.internals.graph_calls import Graphed, Overwrite, Queue, Served
from jointscope.internals.listener import (
    CallCounter,
    Checkpointed,
    DynamoGraph,
    FrameStart,
    GeneratedCode,
    KernelAccess,
    Listener,
    Stack,
)
from jointscope.internals.patches import calls
from jointscope.internals.patches.dynamo import current_compile_id
from jointscope.model.autograd import HooksAround, PartialBackward, Refusal, Restrided
from jointscope.model.cudagraphs import Skip
from jointscope.model.frames import Frame
from jointscope.model.memory import Allocations
from jointscope.model.plan import Plan
from jointscope.model.records import Phase, Schedule, Source
from jointscope.record import history
from jointscope.record.cudagraphs import TreeLog
from jointscope.record.draft import Draft
from jointscope.record.eager_autograd import AutogradLog
from jointscope.record.functions import record_functions
from jointscope.record.graphs import Copier
from jointscope.record.lowering import Lowering
from jointscope.record.names import Names


class Recorder(Listener):
    def __init__(self) -> None:
        self.drafts: list[Draft] = []
        self.recalled: set[Draft] = set()
        self.tallies: dict[Draft, list[CallCounter]] = {}
        self.entries: dict[int, history.Entry] = {}
        self.compiled_unseen: dict[str, Source] = {}
        self.tree = TreeLog(self._input_name)
        self.autograd = AutogradLog(self._compile_id)
        self.input_names: dict[int, str] = {}
        self.notes: dict[str, None] = {}
        self.on_graph_input: Callable[[Any], None] = lambda value: None
        self._by_id: dict[str, Draft] = {}
        self._compiling: dict[str, Draft] = {}  # torch.export also traces, but with no frame of its own
        self._by_code = WeakIdKeyDictionary()  # a nested run overwrites the history with its own drafts
        self._entered: list[tuple[CallCounter, history.Entry, Callable[[], Any]]] = []
        self._latest = 0
        self._names = Names()
        self._entry = history.Entry("", None, None)
        self._target: Callable[[], Any] = lambda: None

    def on_entry_call(self, target: Any, tally: CallCounter) -> None:
        code = getattr(function_of(target), "__code__", None)
        if id(code) not in self.entries:
            self.entries[id(code)] = history.Entry(*describe_callable(target), code)
        self._entered.append(
            (tally, self.entries[id(code)], weakref.ref(getattr(target, "__self__", None) or target))
        )

    def activity(self) -> str:
        return f"{self.drafts[-1].frame.name}: {self.drafts[-1].activity}" if self.drafts else "starting"

    def calls(self, draft: Draft) -> int:
        return sum(tally.count for tally in self.tallies.get(draft, ()))

    def on_graph_call(self, code: CodeType, tally: CallCounter) -> None:
        self._catch_up()
        self._entry.reached_compiler = True
        known = self._by_code.get(code) or history.by_rewritten_code.get(code)
        if known is None:
            self.compiled_unseen.setdefault(self._entry.name, self._entry.source or definition(code))
            return
        draft, siblings, entry_id = known
        if draft not in self.tallies and draft not in self.drafts:
            # Frames without a graph never report in, but they ran beside this one.
            same_entry = entry_id == id(self._entry.code)
            self.recall([other for other in siblings if other is draft or (same_entry and not other.dynamo)])
        self.tallies.setdefault(draft, []).append(tally)

    def _catch_up(self) -> None:
        """Finds which compiled function was called last."""
        if self._entered:
            tally, self._entry, self._target = max(self._entered, key=lambda each: each[0].latest)
            if tally.latest != self._latest:
                self._latest, self._entry.drafts_of_this_call = tally.latest, []

    def recall(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if draft not in self.drafts:
                self.drafts.append(draft)
                self.recalled.add(draft)
                self._by_id.setdefault(draft.compile_id, draft)

    def on_frame_start(self, frame: FrameStart) -> None:
        self._catch_up()
        entry, target = self._entry, self._target()
        self._names.learn_frame(frame, target)
        is_wrapper = calls.is_shared_wrapper(frame.code)
        if entry.source and (is_wrapper or frame.code is entry.code):
            described = Frame(entry.name, entry.source)
        else:
            described = Frame(frame.name, definition(frame.code))
        draft = self._by_id[frame.compile_id] = Draft(frame.compile_id, described, id(frame.module))
        draft.shares_frame = is_wrapper and target not in history.wrapped_before
        if is_wrapper and target is not None:
            history.wrapped_before[target] = None
        self._compiling[frame.compile_id] = draft
        self.drafts.append(draft)
        entry.reached_compiler = True
        entry.drafts_of_this_call.append(draft)
        if entry.code:
            history.by_entry_code[entry.code] = entry.drafts_of_this_call

    def on_frame_end(self, compile_id: str, rewritten: CodeType | None) -> None:
        draft = self._compiling.pop(compile_id)
        if rewritten:
            self._by_code[rewritten] = history.by_rewritten_code[rewritten] = (
                draft,
                self._entry.drafts_of_this_call,
                id(self._entry.code),
            )
        elif not draft.frame.failure:
            draft.dynamo, draft.lowerings = None, []
            draft.frame = replace(draft.frame, runs_eagerly=True)

    def on_frame_error(self, compile_id: str, error: Exception, fullgraph: bool) -> None:
        draft = self._compiling[compile_id]
        if errors.is_recompile_limit(error):
            draft.frame = replace(draft.frame, hit_recompile_limit=True)
        elif errors.is_graph_break(error):
            draft.frame = _with_break(draft.frame, error)
        if fullgraph or not errors.is_graph_break(error):
            draft.frame = with_failure(draft.frame, error, while_compiling=True)

    def on_recompile(self, guard_failure: str) -> None:
        condition, stack = errors.describe_guard(guard_failure)
        if (draft := self._current()) and not (draft.shares_frame and "fn" in condition):
            draft.frame = replace(draft.frame, failed_guard=condition, guard_source=user_source(stack))

    def on_graph_break(self, error: Exception) -> None:
        if draft := self._current():
            draft.frame = _with_break(draft.frame, error)

    def on_dynamo_graph(self, graph: DynamoGraph) -> None:
        if not (draft := self._current()):
            return
        for given in graph.inputs.values():
            # The other inputs are arguments, or the step's own results from before a break.
            if isinstance(given.value, nn.Parameter) or given.expression.startswith("G["):
                self.on_graph_input(given.value)
        draft.copier = Copier(graph, self._names, draft.module_id, draft.frame.source)
        draft.backend, draft.lowerings = graph.backend, []
        draft.device = str(fx_meta.device_of(graph.module.graph))
        draft.dynamo = draft.copier.dynamo(graph.module)
        draft.functions = record_functions(graph, draft.copier, draft.dynamo)
        self.input_names |= draft.copier.input_names
        if draft.copier.uses_streams:
            places = draft.copier.places
            written = Commands(draft.device == "cpu").as_written(
                graph.module, lambda node: places.of_dynamo([node])[node].source
            )
            draft.schedule = Schedule(tuple(written), honoured=backends.honours_streams(graph.backend))

    def on_own_streams(self, honours_streams: bool) -> None:
        if draft := self._current():
            draft.schedule = replace(
                draft.schedule or Schedule(), by_jointscope=True, honoured=honours_streams
            )

    def on_plan(self, plan: Plan | None) -> None:
        if (draft := self._current()) and draft.lowerings:
            if plan:
                draft.lowerings[-1].follow(plan)
            else:
                draft.lowerings.pop()

    def on_joint_traced(self, joint: fx.GraphModule) -> None:
        if (draft := self._current()) and draft.copier and draft.copier.uses_streams:
            backward_streams.note_rules(joint.graph)

    def on_joint_passes(self, joint: fx.GraphModule) -> None:
        if (draft := self._current()) and draft.copier:
            draft.copier.places.learn_joint(joint.graph)

    def on_joint_graph(self, joint: fx.GraphModule, expressions: list[str | None]) -> None:
        if (draft := self._current()) and draft.copier:
            # The partitioner sees the bodies of nested regions first.
            draft.lowerings = [lowering for lowering in draft.lowerings if lowering.forward]
            draft.lowerings.append(
                Lowering(expressions, draft.copier.aot("joint graph", joint, expressions, None))
            )
            for op in fx_meta.ops_with_bodies(joint):
                self.note(f"The ops inside {op} are not listed as nodes. They are in the graph's code.")

    def on_partition(
        self, aot_id: int, forward: fx.GraphModule, backward: fx.GraphModule, saved: int
    ) -> None:
        if (draft := self._current()) and draft.copier:
            lowering = draft.lowerings[-1]
            lowering.partition(draft.copier, forward, backward, saved)
            lowering.number = aot_id
            lowering.allocations["forward"] = allocations.of_graph(forward.graph, draft.device)
            lowering.allocations["backward"] = allocations.of_graph(backward.graph, draft.device)
            draft.schedule_as_torch_does({"forward": forward, "backward": backward})

    def on_inference_graph(self, forward: fx.GraphModule, expressions: list[str | None]) -> None:
        if (draft := self._current()) and draft.copier:
            graph = draft.copier.aot("inference graph", forward, expressions, "forward")
            draft.lowerings.append(Lowering(expressions, forward=graph))
            draft.lowerings[-1].allocations["forward"] = allocations.of_graph(forward.graph, draft.device)
            draft.schedule_as_torch_does({"forward": forward})

    def on_stream_schedule(self, module: fx.GraphModule, phase: Phase) -> None:
        if (draft := self._by_id.get(current_compile_id())) and draft.copier and draft.lowerings:
            lowering = max(reversed(draft.lowerings), key=lambda lowering: phase not in lowering.commands)
            lowering.reorder(draft.copier, module, phase)
            lowering.schedule(module, phase, draft.device)

    def on_inductor_code(self, code: GeneratedCode, read: Callable[[str], Allocations | None]) -> None:
        if (draft := self._by_id.get(current_compile_id())) and draft.lowerings:
            # Backward compiles the parts of a split frame last to first.
            lowering = max(reversed(draft.lowerings), key=lambda lowering: lowering.likeness(code))
            lowering.add_code(code)
            if not lowering.in_pieces and (ledger := read(draft.device)):
                lowering.allocations["backward" if code.is_backward else "forward"] = ledger

    def on_kernel_access(self, launch: tuple[int, int], access: KernelAccess) -> None:
        if draft := self._by_id.get(current_compile_id()):
            draft.access[launch] = access

    def on_cudagraph_call(self, served: Served, seconds: float) -> None:
        self.tree.add(served, seconds)

    def on_cudagraph_queue(self, queue: Queue) -> None:
        self.tree.queue = queue

    def on_cudagraph_overwrite(self, overwrite: Overwrite) -> None:
        self.tree.overwrote(overwrite)

    def on_cudagraph_skip(self, reason: str, stack: Stack, wholly: bool) -> None:
        if draft := self._by_id.get(current_compile_id()):
            draft.cudagraph_skips[Skip(draft.compile_id, reason, user_source(stack), wholly)] = None

    def on_checkpoint(self, region: Checkpointed) -> None:
        self.autograd.add(region)

    def on_partial_backward(self, aot_id: int, stack: Stack, wanted: int, total: int, retains: bool) -> None:
        call = PartialBackward(self._compile_id(aot_id), user_source(stack), wanted, total, retains)
        self.autograd.facts[call] = None

    def on_backward_error(self, kind: Literal["donated", "nested"], aot_id: int | None, stack: Stack) -> None:
        self.autograd.facts[Refusal(kind, self._compile_id(aot_id), user_source(stack))] = None

    def on_hooks(self, aot_id: int, pack: Any, stack: Stack, changed: bool | None) -> None:
        source = hook_source(pack) or user_source(stack)
        self.autograd.facts[HooksAround(hook_name(pack), source, self._compile_id(aot_id), changed)] = None

    def on_new_strides(self, aot_id: int, pack: Any, stack: Stack, position: int, strides: Any) -> None:
        source = hook_source(pack) or user_source(stack)
        fact = Restrided(hook_name(pack), source, self._compile_id(aot_id), position, *strides)
        self.autograd.facts[fact] = None

    def _current(self) -> Draft | None:
        return self._compiling.get(current_compile_id())

    def _compile_id(self, aot_id: int | None) -> str:
        drafts = (draft for draft in self.drafts if any(each.number == aot_id for each in draft.lowerings))
        return next((draft.compile_id for draft in drafts), f"graph {aot_id}, compiled before the block")

    def _input_name(self, graphed: Graphed, placeholder: str) -> str:
        draft = self._by_id.get(graphed.compile_id)
        names = (lowering.users_name(placeholder) for lowering in (draft.lowerings if draft else ()))
        return next(filter(None, names), placeholder)

    def note(self, text: str) -> None:
        self.notes[text] = None


def with_failure(frame: Frame, error: BaseException, while_compiling: bool = False) -> Frame:
    failure, stack = errors.describe_failure(error, while_compiling)
    return replace(frame, failure=replace(failure, source=user_source(stack) or frame.source))


def _with_break(frame: Frame, error: Exception) -> Frame:
    found, stack, function = errors.describe_break(error)
    found = replace(
        found,
        source=user_source(stack) or frame.source,
        function_definition=class_text(function) if function else "",
        intended_by=breaks_on_purpose(stack, found.explanation),
    )
    return replace(frame, breaks=(*frame.breaks, found))
