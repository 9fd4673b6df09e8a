"""The pages of `Function.show()`, which follow an autograd.Function from its class to Inductor's code."""

import re
from typing import NamedTuple

from jointscope.analysis import links
from jointscope.model.records import Function, Graph, Region, Source, listing
from jointscope.model.text import byte_size, tensor_type
from jointscope.view import layout, markup
from jointscope.view.graph_dot import graph_to_dot
from jointscope.view.kernel_card import card
from jointscope.view.node_boxes import tooltips
from jointscope.view.picture import Picture


class Step(NamedTuple):
    title: str
    html: str


def steps(function: Function, region: Region | None, number: int, draws: bool = True) -> list[Step]:
    """The pages for `region.functions[number]`, or for a call that was not captured if `region` is None."""
    where = f" It is called at {function.source}." if region else ""
    definition = markup.paragraph(f"{function.name}, as you wrote it.{where}") + markup.code(
        function.definition
    )
    if region is None:
        return [Step("class", definition), Step("not captured", _not_captured(function.source))]
    forward = _body(function.forward, "Dynamo traced forward into this. Python values became constants.")
    backward = _body(function.backward, "Dynamo traced backward too, before any gradient existed.")
    return [
        Step("class", definition),
        Step("forward", forward),
        Step("ctx", _ctx(function)),
        Step("backward", backward),
        Step("apply", _call(function)),
        Step("joint graph", _lowered(region, number, draws)),
        Step("saved", _saved(region, number)),
        Step("launch", _launches(function, region, number)),
    ]


def _not_captured(source: Source | None) -> str:
    text = "Dynamo did not capture this Function, so its backward runs eagerly. run.findings says why."
    return markup.paragraph(text) + (markup.code(f"{source}  {source.text}") if source else "")


def _body(graph: Graph | None, introduction: str) -> str:
    if graph is None:
        return markup.paragraph("This was not traced: no input needed a gradient.")
    # Without the comments and the `name = None` that frees each value.
    lines = (re.sub(r";  [\w =]+ = None$", "", line) for line in graph.code.splitlines())
    kept = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    cards = (card(node.launch) for node in graph.nodes if node.launch)
    return "".join([markup.paragraph(introduction), markup.code("\n".join(kept)), *cards])


def _ctx(function: Function) -> str:
    rows = [(each.name, tensor_type(each.dtype, each.shape), each.reason) for each in function.saved]
    rows += [
        (f"ctx.{name}", value, "a Python value, fixed in the graph or its guards")
        for name, value in function.ctx_values.items()
    ]
    rows += [(f"output {at}", "", "marked non-differentiable") for at in function.non_differentiable]
    if rows:
        return markup.paragraph("What backward gets from forward:") + markup.table(
            ("what", "value", "how"), rows
        )
    if function.definition:
        return markup.paragraph("Backward reads nothing from ctx.")
    return markup.paragraph("An op's ctx is not traced by Dynamo.")


def _call(function: Function) -> str:
    if not function.call_code:
        return markup.paragraph("Without gradients there is no such node: Dynamo inlined forward.")
    text = "In Dynamo's graph, the whole call is one node."
    return markup.paragraph(text) + markup.code(function.call_code)


def _lowered(region: Region, number: int, draws: bool) -> str:
    graph = links.lowered_nodes(region, number)
    if graph is None:
        return markup.paragraph("This region did not get through AOTAutograd.")
    text = "AOTAutograd dissolves the call into these ops."
    if any(node.launch and node.launch.copies for node in graph.nodes if node.computes):
        text += " A kernel now writes to a copy, and returns it."
    ops = listing(node for node in graph.nodes if node.computes)
    if not draws:
        return markup.paragraph(text) + markup.code(ops)
    try:
        drawn = Picture.of_dot(graph_to_dot(graph, "phase"), "joint graph", layout.TIME_LIMIT)
        picture = markup.image(drawn.png, "joint graph", tooltips(drawn.svg))
    except layout.LayoutError as error:
        picture = markup.paragraph(str(error))
    return markup.paragraph(text) + picture + markup.details("as text", ops)


def _saved(region: Region, number: int) -> str:
    needed = links.needed_by_backward(region, number)
    rows = [
        (each.name, tensor_type(each.dtype, each.shape), each.kind, byte_size(each.nbytes), fate)
        for fate, tensors in (("saved", region.saved), ("recomputed", region.recomputed))
        for each in tensors
        if each.node in needed
    ]
    if not rows:
        return markup.paragraph("The partitioner keeps nothing for this call's backward.")
    text = "The partitioner decides what is really kept, whatever forward asked for:"
    return markup.paragraph(text) + markup.table(("tensor", "value", "kind", "storage", "fate"), rows)


def _launches(function: Function, region: Region, number: int) -> str:
    if region.code is None:
        return markup.paragraph(
            f"There is no Inductor code: the {region.backend} backend compiled this region."
        )
    parts = []
    for phase, graph, code in (
        ("forward", region.forward, region.forward_code),
        ("backward", region.backward, region.backward_code),
    ):
        if lines := links.launch_lines(graph, code, number):
            parts += [markup.paragraph(f"In Inductor's code for {phase}:"), markup.code("\n".join(lines))]
    return "".join(parts) or markup.paragraph(f"Inductor needed no kernel for {function.name}.")
