"""Finds work in a trace that the step does not need: gradients of zeros, and masks that say nothing."""

import math
from collections import defaultdict
from collections.abc import Iterator

from jointscope.internals import trace
from jointscope.internals.trace import Event
from jointscope.measure import work
from jointscope.measure.benchmarks import Benchmarks
from jointscope.model.profile import GraphRef
from jointscope.model.records import Node, Output
from jointscope.model.waste import DenseMask, UnusedOutput
from jointscope.record.profile.blocks import Block
from jointscope.record.profile.graph_lines import GraphLines
from jointscope.record.profile.masks import Attention, Masks, mask_in
from jointscope.record.profile.places import Place, Places
from jointscope.record.profile.spans import Timed

_BACKWARD = "CompiledFunctionBackward"


def unused_outputs(
    places: Places, lines: GraphLines, blocks: list[Block], spans: list[Timed]
) -> Iterator[UnusedOutput]:
    """Autograd makes zeros for each output of a compiled graph that got no gradient."""
    zeros: dict[tuple[GraphRef, Node], list[Event]] = defaultdict(list)
    visited = [*places.of.items(), *places.replayed]
    calls = [(event, place) for event, place in visited if (event.kind, event.name) == ("range", _BACKWARD)]
    # With retain_graph, another backward of the same forward may bring an output's gradient.
    used = {(id(place.call), at) for event, place in calls for at, given in enumerate(event.inputs) if given}
    for event, place in calls:
        missing = [at for at in range(len(event.inputs)) if (id(place.call), at) not in used]
        outputs = list(_outputs(event, place, lines, missing))
        for op in (each for each in event.children if each.name == "aten::zeros"):
            if output := next((each for each in outputs if _is_gradient_of(op, each[1])), None):
                outputs.remove(output)
                zeros[output].append(op)
    for (graph, node), ops in zeros.items():
        inside = set(trace.descendants(ops))
        made_here = [at for at, block in enumerate(blocks) if block.made in inside]
        for at in made_here:
            blocks[at].role = "output"
            blocks[at].place = Place(module=node.module, source=node.source)
        own = (at for at, block in enumerate(blocks) if _is_value_of(block, graph, node))
        seconds = sum(span.end - span.start for span in spans if span.place.op in inside) / 1e9
        yield UnusedOutput(graph.index, node.name, tuple(made_here), tuple(own), seconds)


def dense_masks(
    places: Places, masks: Masks, spans: list[Timed], benchmarks: Benchmarks, notes: list[str]
) -> Iterator[DenseMask]:
    calls: dict[Attention, list[Place]] = defaultdict(list)
    attention_of: dict[Event | None, Attention] = {}
    for event, place in [*places.of.items(), *places.replayed]:
        op = event.name.removesuffix("_backward")
        if op in work.ATTENTION and (mask := mask_in(given := work.arguments(event))):
            query, key = given["query"], given["key"]
            attention = Attention(op, tuple(query.shape), tuple(key.shape), tuple(mask.shape), query.dtype)
            attention_of[event] = attention
            calls[attention] += [place] * (op == event.name and not place.recomputed)
    for attention, called in calls.items():
        # Lengths can change from step to step, while what the mask is for does not.
        looked_at = [
            kinds
            for seen, kinds in masks.seen.items()
            if seen.op == attention.op and seen.query[1] == attention.query[1]
        ]
        kinds = {kind for each in looked_at for kind in each}
        if called and not (kinds and called[0].line):
            notes.append(
                f"Attention's mask at {called[0].source} was not looked at, so dense-mask could not be "
                "found. That is done in compiled code, in the block's first step, and not in a replay."
            )
        if not called or not called[0].line or not kinds or "needed" in kinds:
            continue
        seconds = sum(
            each.end - each.start for each in spans if attention_of.get(each.place.work) == attention
        )
        is_causal = "causal" in kinds
        ratio = benchmarks.attention_without_mask(*attention[1:], is_causal)
        yield DenseMask(
            called[0].source, called[0].module, attention.mask, len(called), is_causal, seconds / 1e9, ratio
        )


def _outputs(
    backward: Event, place: Place, lines: GraphLines, positions: list[int]
) -> Iterator[tuple[GraphRef, Node]]:
    """The outputs of the forward graph that are at those positions."""
    log = place.call and place.call.log
    for reference, graph in lines.graphs_of(log) if log else ():
        if reference.stage == "forward" and len(graph.outputs) == len(backward.inputs):
            nodes = {node.name: node for node in graph.nodes}
            # Under peak=, small outputs that the user never sees may follow theirs.
            theirs = len(log.dynamo.outputs) if log and log.dynamo and log.lowerings[-1].plan else math.inf
            outputs = (graph.outputs[at] for at in positions)
            yield from ((reference, nodes[each.node]) for each in outputs if _position(each) < theirs)
            return


def _position(output: Output) -> int:
    return int(output.label.removeprefix("output ")) if output.label.startswith("output ") else 0


def _is_gradient_of(zeros: Event, output: Node) -> bool:
    """An output that needs no gradient, such as an index or a detached tensor, gets no zeros."""
    made = next((each.operands[0] for each in trace.descendants([zeros]) if each.operands), None)
    if made is None or output.shape is None or len(made.shape) != len(output.shape) or "detach" in output.op:
        return False
    sizes = zip(made.shape, output.shape, strict=True)
    return str(made.dtype) == f"torch.{output.dtype}" and all(a == b or isinstance(b, str) for a, b in sizes)


def _is_value_of(block: Block, graph: GraphRef, node: Node) -> bool:
    line = block.place.line
    is_made_there = bool(line and line.graph == graph and line.nodes and line.nodes[0].origin == node.origin)
    return is_made_there and block.role in ("saved", "output")
