"""Listens to the compiler and keeps a draft of each frame."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from traceback import FrameSummary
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
    hook_name,
    hook_source,
    user_source,
)
from jointscope.internals import allocations, backends, fx_meta
from jointscope.internals.graph_calls import Graphed, Overwrite, Queue, Served
from jointscope.internals.listener import (
    Checkpointed,
    CompileFailure,
    DynamoGraph,
    FrameStart,
    GeneratedCode,
    GraphBreak,
    KernelAccess,
    Tally,
)
from jointscope.internals.patches import calls
from jointscope.model.autograd import HooksAround, PartialBackward, Refusal, Restrided
from jointscope.model.cudagraphs import Skip
from jointscope.model.frames import Break, Failure, Frame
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
from jointscope.record.places import Places


class Recorder:
    """Implements `internals.listener.Listener`."""

    def __init__(self) -> None:
        self.drafts: list[Draft] = []
        self.recalled: set[Draft] = set()
        self.tallies: dict[Draft, list[Tally]] = {}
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
        self._entered: list[tuple[Tally, history.Entry, Callable[[], Any]]] = []
        self._latest = 0
        self._names = Names()
        self._entry = history.Entry("", None, None)
        self._target: Callable[[], Any] = lambda: None

    def entered(self, target: Any, tally: Tally) -> None:
        code = history.entry_code(target)
        if id(code) not in self.entries:
            self.entries[id(code)] = history.describe_entry(target)
        self._entered.append(
            (tally, self.entries[id(code)], weakref.ref(getattr(target, "__self__", None) or target))
        )

    def activity(self) -> str:
        return f"{self.drafts[-1].frame.name}: {self.drafts[-1].activity}" if self.drafts else "starting"

    def calls(self, draft: Draft) -> int:
        return sum(tally.count for tally in self.tallies.get(draft, ()))

    def ran(self, code: CodeType, tally: Tally) -> None:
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

    def frame_started(self, frame: FrameStart) -> None:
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

    def frame_finished(self, compile_id: str, rewritten: CodeType | None) -> None:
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

    def recompiling(self, compile_id: str, failed_guard: str, stack: Sequence[FrameSummary]) -> None:
        draft = self._compiling[compile_id]
        if not (draft.shares_frame and "fn" in failed_guard):
            draft.frame = replace(draft.frame, failed_guard=failed_guard, guard_source=user_source(stack))

    def hit_recompile_limit(self, compile_id: str) -> None:
        draft = self._compiling[compile_id]
        draft.frame = replace(draft.frame, hit_recompile_limit=True)

    def broke(self, compile_id: str, graph_break: GraphBreak) -> None:
        if not (draft := self._compiling.get(compile_id)):
            return
        function = graph_break.function
        found = Break(
            kind=graph_break.kind,
            explanation=graph_break.explanation,
            source=user_source(graph_break.stack) or draft.frame.source,
            in_checkpoint=graph_break.in_checkpoint,
            in_loop=graph_break.in_loop,
            function=function.__name__ if function else None,
            function_phase=("backward" if graph_break.in_backward else "forward") if function else None,
            function_definition=class_text(function) if function else "",
            intended_by=breaks_on_purpose(graph_break.stack, graph_break.explanation),
        )
        draft.frame = replace(draft.frame, breaks=(*draft.frame.breaks, found))

    def failed(self, compile_id: str, failure: CompileFailure) -> None:
        draft = self._compiling[compile_id]
        draft.frame = replace(draft.frame, failure=failure_in(draft.frame, failure))

    def traced(self, compile_id: str, graph: DynamoGraph) -> None:
        if not (draft := self._compiling.get(compile_id)):
            return
        names = self._names.by_id()
        for given in graph.inputs.values():
            # The other inputs are arguments, or the step's own results from before a break.
            if isinstance(given.value, nn.Parameter) or given.expression.startswith("G["):
                self.on_graph_input(given.value)
        module = names.get(draft.module_id or 0)
        draft.copier = Copier(
            graph, names, Places(names, module.text if module else None, draft.frame.source)
        )
        draft.backend, draft.lowerings = graph.backend, []
        tensors = fx_meta.tensors_in([fx_meta.value_of(node) for node in graph.module.graph.nodes])
        draft.device = next((str(tensor.device) for tensor in tensors if not tensor.is_cpu), "cpu")
        draft.dynamo = draft.copier.dynamo(graph.module)
        draft.functions = record_functions(graph, draft.copier, draft.dynamo)
        self.input_names |= draft.copier.input_names
        if draft.copier.uses_streams:
            places = draft.copier.places
            written = Commands(draft.device == "cpu").as_written(
                graph.module, lambda node: places.of_dynamo([node])[node].source
            )
            draft.schedule = Schedule(tuple(written), honoured=backends.honours_streams(graph.backend))

    def took_over(self, compile_id: str, honours_streams: bool) -> None:
        if draft := self._compiling.get(compile_id):
            draft.schedule = replace(
                draft.schedule or Schedule(), by_jointscope=True, honoured=honours_streams
            )

    def starting_over(self, compile_id: str) -> None:
        if draft := self._compiling.get(compile_id):
            del draft.lowerings[-1:]

    def planned(self, compile_id: str, plan: Plan) -> None:
        if (draft := self._compiling.get(compile_id)) and draft.lowerings:
            draft.lowerings[-1].follow(plan)

    def differentiated(self, compile_id: str, joint: fx.GraphModule) -> None:
        if (draft := self._compiling.get(compile_id)) and draft.copier and draft.copier.uses_streams:
            backward_streams.note_rules(joint.graph)

    def about_to_rewrite(self, compile_id: str, joint: fx.GraphModule) -> None:
        if (draft := self._compiling.get(compile_id)) and draft.copier:
            draft.copier.places.learn_joint(joint.graph)

    def joined(self, compile_id: str, joint: fx.GraphModule, expressions: list[str | None]) -> None:
        if (draft := self._compiling.get(compile_id)) and draft.copier:
            # The partitioner sees the bodies of nested regions first.
            draft.lowerings = [lowering for lowering in draft.lowerings if lowering.forward]
            draft.lowerings.append(
                Lowering(expressions, draft.copier.aot("joint graph", joint, expressions, None))
            )
            for op in fx_meta.ops_with_bodies(joint):
                self.note(f"The ops inside {op} are not listed as nodes. They are in the graph's code.")

    def partitioned(
        self, compile_id: str, graph: int, forward: fx.GraphModule, backward: fx.GraphModule, saved_count: int
    ) -> None:
        if (draft := self._compiling.get(compile_id)) and draft.copier:
            lowering = draft.lowerings[-1]
            lowering.partition(draft.copier, forward, backward, saved_count)
            lowering.number = graph
            lowering.count_memory("forward", allocations.of_graph(forward.graph, draft.device))
            lowering.count_memory("backward", allocations.of_graph(backward.graph, draft.device))
            draft.schedule_as_torch_does({"forward": forward, "backward": backward})

    def lowered_for_inference(
        self, compile_id: str, forward: fx.GraphModule, expressions: list[str | None]
    ) -> None:
        if (draft := self._compiling.get(compile_id)) and draft.copier:
            graph = draft.copier.aot("inference graph", forward, expressions, "forward")
            draft.lowerings.append(Lowering(expressions, forward=graph))
            draft.lowerings[-1].count_memory("forward", allocations.of_graph(forward.graph, draft.device))
            draft.schedule_as_torch_does({"forward": forward})

    def scheduled(self, compile_id: str, module: fx.GraphModule, phase: Phase) -> None:
        if (draft := self._by_id.get(compile_id)) and draft.copier and draft.lowerings:
            lowering = max(reversed(draft.lowerings), key=lambda lowering: phase not in lowering.commands)
            lowering.reorder(draft.copier, module, phase)
            lowering.schedule(module, phase, draft.device)

    def generated(
        self, compile_id: str, code: GeneratedCode, read: Callable[[str], allocations.Ledger | None]
    ) -> None:
        if (draft := self._by_id.get(compile_id)) and draft.lowerings:
            # Backward compiles the parts of a split frame last to first.
            lowering = max(reversed(draft.lowerings), key=lambda lowering: lowering.likeness(code))
            lowering.add_code(code)
            if not lowering.in_pieces and (ledger := read(draft.device)):
                lowering.count_memory("backward" if code.is_backward else "forward", ledger, fused=True)

    def analysed_kernel(self, compile_id: str, launch: tuple[int, int], access: KernelAccess) -> None:
        if draft := self._by_id.get(compile_id):
            draft.access[launch] = access

    def cudagraph_called(self, served: Served, seconds: float) -> None:
        self.tree.add(served, seconds)

    def queue_cudagraph_calls(self, queue: Queue) -> None:
        self.tree.queue = queue

    def cudagraph_overwrote(self, overwrite: Overwrite) -> None:
        self.tree.overwrote(overwrite)

    def cudagraphs_skipped(
        self, compile_id: str, reason: str, stack: Sequence[FrameSummary], wholly: bool
    ) -> None:
        if draft := self._by_id.get(compile_id):
            draft.cudagraph_skips[Skip(compile_id, reason, user_source(stack), wholly)] = None

    def checkpointed(self, region: Checkpointed) -> None:
        self.autograd.add(region)

    def partly_differentiated(
        self, graph: int, stack: Sequence[FrameSummary], wanted: int, computed: int, retains: bool
    ) -> None:
        call = PartialBackward(self._compile_id(graph), user_source(stack), wanted, computed, retains)
        self.autograd.facts[call] = None

    def autograd_refused(
        self, kind: Literal["donated", "nested"], graph: int | None, stack: Sequence[FrameSummary]
    ) -> None:
        self.autograd.facts[Refusal(kind, self._compile_id(graph), user_source(stack))] = None

    def hooks_ran(self, graph: int, pack: Any, stack: Sequence[FrameSummary], changed: bool | None) -> None:
        source = hook_source(pack) or user_source(stack)
        self.autograd.facts[HooksAround(hook_name(pack), source, self._compile_id(graph), changed)] = None

    def hooks_restrided(
        self, graph: int, pack: Any, stack: Sequence[FrameSummary], position: int, strides: Sequence[Any]
    ) -> None:
        source = hook_source(pack) or user_source(stack)
        fact = Restrided(hook_name(pack), source, self._compile_id(graph), position, *strides)
        self.autograd.facts[fact] = None

    def _compile_id(self, graph: int | None) -> str:
        drafts = (draft for draft in self.drafts if any(each.number == graph for each in draft.lowerings))
        return next((draft.compile_id for draft in drafts), f"graph {graph}, compiled before the block")

    def _input_name(self, graphed: Graphed, placeholder: str) -> str:
        draft = self._by_id.get(graphed.compile_id)
        names = (lowering.users_name(placeholder) for lowering in (draft.lowerings if draft else ()))
        return next(filter(None, names), placeholder)

    def note(self, text: str) -> None:
        self.notes[text] = None


def failure_in(frame: Frame, failure: CompileFailure) -> Failure:
    return Failure(
        failure.stage, failure.exception, failure.message, user_source(failure.stack) or frame.source
    )
