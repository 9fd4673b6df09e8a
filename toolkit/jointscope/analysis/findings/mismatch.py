"""Puts the diagnosis of a mismatch into words, and its errors onto the graphs' nodes."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jointscope.model.faults import Diagnosis, Divergence, Fault, Mismatch, NanOrigin, Statistics
from jointscope.model.records import STAGES, Graph, Node, Run, Source
from jointscope.model.text import listed

_NEARER = 3  # by this factor
_INFINITY_NORMS = ("LinalgVectorNormBackward0", "NormBackward0", "NormBackward1", "DistBackward0")
# Autograd nodes that find elements by equality, and the same result by index. A whole tensor needs flatten().
_BY_INDEX = {
    **dict.fromkeys(
        ("AmaxBackward0", "AminBackward0", "MaxBackward1", "MinBackward1", "AminmaxBackward0"),
        ".max(dim).values or .min(dim).values",
    ),
    "MedianBackward0": ".flatten().median(0).values",
    "NanmedianBackward0": ".flatten().nanmedian(0).values",
    **dict.fromkeys(_INFINITY_NORMS, ".abs().max(dim).values for the order inf, or .min for -inf"),
}


def sentences(found: Diagnosis) -> Iterator[str]:
    if isinstance(origin := _origin(found), Divergence):
        yield from _first_op(origin)
    if found.nan:
        yield _nan(found.nan)
    if found.float64_errors:
        yield _nearer(*found.float64_errors)
    if found.setting:
        yield f"With {found.setting}, the mismatch goes."
    if found.tried:
        yield f"Changing {listed(found.tried)} did not end it."


def source_of(found: Diagnosis) -> Source | None:
    return origin.source if (origin := _origin(found)) else None


def fix_for(found: Diagnosis) -> str:
    if found.float64_errors and _NEARER * found.float64_errors[1] < found.float64_errors[0]:
        return "Eager is the less exact one. Compute that line in a wider dtype."
    if found.setting:
        return f"Set {found.setting}."
    if found.nan and found.nan.unused:
        return "Detach that output inside the compiled code, or do not return it."
    if found.first and _finds_by_equality(found.first):
        return (
            "Its backward looks for the elements that equal the result, and Inductor rounds only one of the "
            f"two. Use {_BY_INDEX[found.first.op]}, whose backward goes by index."
        )
    if (
        found.first
        and found.first.source
        and re.search(r"\.(register_hook|retain_grad)\(", found.first.source.text)
    ):
        return (
            "A compiled region is one autograd node, so this sees no gradient from the ops of the region "
            "that made the tensor. Move this line up, to before the tensor's first use."
        )
    where = "that line" if found.first else "the part that disagrees"
    fix = f"Move {where} into a function under torch.compiler.disable, and report it to PyTorch."
    if found.custom_ops:
        names = listed(found.custom_ops)
        return (
            f"Check that {names} declares what it mutates and has a right fake implementation. If so: {fix}"
        )
    return fix


def with_errors(run: Run, faults: Iterable[Fault]) -> Run:
    """Gives each op its own error if eager has its result too, or else that of what its line computes."""
    errors = next(
        filter(None, (each.diagnosis.errors for each in faults if isinstance(each, Mismatch))), None
    )
    if not errors:
        return run

    def of_node(node: Node) -> Node:
        phase = "forward" if node.fate == "recomputed" else node.phase
        places = (
            (node.source, module, phase, name) for name in (node.name, None) for module in (node.module, None)
        )
        return replace(node, error=next((errors[each] for each in places if each in errors), None))

    def of_graph(graph: Graph | None) -> Graph | None:
        return graph and replace(
            graph, nodes=tuple(of_node(each) if each.computes else each for each in graph.nodes)
        )

    regions = (
        replace(region, **{stage: of_graph(getattr(region, stage)) for stage in STAGES})  # type: ignore[arg-type]
        for region in run.regions
    )
    return replace(run, regions=tuple(regions))


def off_by(error: float) -> str:
    if not math.isfinite(error):
        return "not finite, or of another shape"
    return f"off by {error:.1%}" if error < 10 else f"off by {error:.2g} times its size"


def _finds_by_equality(first: Divergence) -> bool:
    if first.op in _INFINITY_NORMS:  # the node does not tell the order, but finding no element gives NaN
        return first.compiled.nans > first.eager.nans or bool(
            first.source and re.search(r"\binf\b", first.source.text)
        )
    return first.op in _BY_INDEX


def _origin(found: Diagnosis) -> Divergence | NanOrigin | None:
    """Eager's first op to differ may only have been handed a NaN, by an op that eager does not run."""
    first, nan = found.first, found.nan
    return nan if first and nan and first.compiled.nans and nan.source != first.source else first


def _first_op(first: Divergence) -> Iterator[str]:
    verb = "may be" if first.doubt else "is"
    inputs = f"inputs that agree to {first.input_error:.1g}" if first.input_error else "the same inputs"
    error = f"is {off_by(first.error)}" if math.isfinite(first.error) else "has other NaNs or infinities"
    yield f"The first op that differs {verb} {_place(first)}: from {inputs}, its line's result {error}."
    yield f"Eager has {_statistics(first.eager)}; compiled has {_statistics(first.compiled)}."
    others = f" It may also be at {listed([str(each) for each in first.others])}." if first.others else ""
    if first.doubt == "fused":
        yield f"This is unsure, since the mismatch goes when values inside fused kernels are read.{others}"
    elif first.doubt == "hidden":
        yield f"This is unsure, since compiled code has no counterpart of some values before it.{others}"
    elif first.doubt:
        yield f"This is unsure, since the error has no one clear start.{others}"


def _nan(nan: NanOrigin) -> str:
    given = f", from an infinity that {_name(nan.infinity_from)} made" if nan.infinity_from else ""
    outputs = [f"{at} ({source})" if source else str(at) for at, source in nan.outputs.items()]
    origin = f" It comes from the gradient of the region's output {listed(outputs)}" if outputs else ""
    unused = ", which the loss does not use: eager skips its backward, and compiled code runs it on zeros"
    end = unused * nan.unused + "." * bool(origin)
    return f"The first NaN is made by the compiled {_place(nan)}{given}.{origin}{end}"


def _nearer(eager: float, compiled: float) -> str:
    sizes = f"eager is {_distance(eager)} and compiled is {_distance(compiled)}"
    if _NEARER * eager < compiled:
        return f"Against float64, {sizes}, so eager is the nearer."
    if _NEARER * compiled < eager:
        return f"Against float64, {sizes}, so compiled is the nearer."
    return f"Against float64, {sizes}, so neither is clearly right."


def _distance(error: float) -> str:
    return (
        "not finite"
        if not math.isfinite(error)
        else off_by(error)
        if error >= 1e-3
        else f"off by {error:.1g}"
    )


def _name(op: str) -> str:
    """Without its overload."""
    return ".".join(op.split(".")[:2])


def _place(op: Divergence | NanOrigin) -> str:
    name = _name(op.op) + (f" of {op.module}" if op.module else "")
    return f"{name}, in {op.phase}" + (f" at {op.source}" if op.source else "")


def _statistics(values: Statistics) -> str:
    counts = {"NaN": values.nans, "infinite": values.infinities}
    broken = [f"{count:,} of {values.count:,} {kind}" for kind, count in counts.items() if count]
    finite = [f"mean {values.mean:.3g}", f"std {values.deviation:.3g}", f"max magnitude {values.largest:.3g}"]
    return ", ".join(broken + finite * (values.nans + values.infinities < values.count))
