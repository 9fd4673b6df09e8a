"""Explains, for the user, why a memory plan treats each activation as it does."""

from collections.abc import Iterator

from torch import fx

from jointscope.internals import effects, fx_meta
from jointscope.model.cudagraphs import listed
from jointscope.model.plan import Choice
from jointscope.model.text import byte_size, duration
from jointscope.passes.chunking.heads import stretch_of
from jointscope.passes.plan.collect import ProblemBuilder
from jointscope.passes.plan.problem import Solution


def choices(builder: ProblemBuilder, solution: Solution, saved: set[str]) -> Iterator[Choice]:
    """`saved` names the tensors that ended up saved. The solver may "keep" a value that nothing reads."""
    values = builder.problem.values
    names = [builder.results[op][0].name for op in builder.ops]
    recomputed = [at for stage in solution.recomputed for at in stage]
    dependents: dict[int, list[str]] = {at: [] for at in range(len(values))}
    for at in dict.fromkeys(recomputed):
        for source in values[at].sources:
            dependents[source].append(names[at])
    for op, count in zip(builder.loops, solution.chunks, strict=True):
        yield _chunk_choice(op, count)
    for at, value in enumerate(values):
        results = tuple(tensor.name for tensor in builder.results[builder.ops[at]])
        purpose = f" to recompute {listed(dependents[at])}" * bool(dependents[at])
        cost = duration(value.recompute_seconds) if value.recompute_seconds is not None else None
        instead = f"recomputing it would take {cost}" if cost else "it cannot be recomputed"
        if at in solution.offloaded:
            copy = duration(value.copy_seconds or 0.0)
            reason = f"the plan offloads it{purpose}: a copy takes {copy} beside other work, and {instead}"
            yield Choice("offload", results, value.nbytes, reason)
        elif at in solution.compressed:
            packed = f"to {byte_size(value.packed_bytes)} in {duration(value.pack_seconds or 0.0)}"
            yield Choice("compress", results, value.nbytes, f"the plan compresses it {packed}; {instead}")
        elif saved.intersection(results):
            yield Choice("keep", results, value.nbytes, f"the plan keeps it{purpose}; {instead}")
        if times := recomputed.count(at):
            sources = listed([names[source] for source in value.sources]) or "inputs"
            often = f", {times} times" * (times > 1)
            why = f"on the way to {listed(dependents[at])}"
            if value.reads:
                why = f"which spares {byte_size(value.nbytes)}"
            intermediates = (node.name for node in builder.recipes[at] or () if not effects.is_view(node))
            reason = f"the plan recomputes {names[at]} from {sources} in {cost}{often}, {why}"
            yield Choice("recompute", tuple(dict.fromkeys((*results, *intermediates))), value.nbytes, reason)


def _chunk_choice(op: fx.Node, count: int) -> Choice:
    stretch = stretch_of(op)
    assert stretch
    rows = fx_meta.size_hint(stretch.rows.count) // count
    reason = f"the plan runs {stretch.head.name} and {stretch.scope} in {count} chunks of {rows:,} rows"
    return Choice("chunk", (stretch.head.name,), fx_meta.tensor_bytes(fx_meta.value_of(stretch.head)), reason)
