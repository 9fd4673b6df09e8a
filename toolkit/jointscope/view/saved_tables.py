"""Tables of the tensors that a region saves or recomputes, and of activation checkpointing in eager code.

A region is one frame that Dynamo compiled, and its plan is what `js.compile` chose for it. A `Quantity` is a
cell's text with a number to sort by.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from jointscope.model.autograd import BackwardCall, Checkpoint
from jointscope.model.plan import Plan
from jointscope.model.records import Region, Saved
from jointscope.model.text import byte_size, call_numbers, count, duration, tensor_type
from jointscope.view.table import Quantity, Table

Grouping = Literal["tensor", "module", "line"]
_VERBS = {
    "keep": "keeps",
    "recompute": "recomputes",
    "offload": "offloads",
    "compress": "compresses",
    "chunk": "chunks",
}
_KEYS: dict[str, Callable[[Saved], str]] = {
    "module": lambda each: each.module or "(none)",
    "line": lambda each: f"{each.source}  {each.source.text[:60]}" if each.source else "(none)",
}


def saved_size(region: Region) -> str:
    on_host = _bytes(each for each in region.saved if each.on_host and each.kind == "activation")
    on_device = region.activation_bytes - on_host
    suffix = f" (+ {byte_size(on_host)} on the host)" if on_host else ""
    return Quantity(byte_size(on_device) + suffix, on_device)


def recomputed_count(region: Region) -> str:
    """Pictures also colour the views that backward repeats, which `region.recomputed` leaves out."""
    listed = {each.node for each in region.recomputed}
    again = (node for node in region.backward.nodes if node.fate == "recomputed") if region.backward else ()
    views = sum(node.dtype is not None and node.name not in listed for node in again)
    amounts = ((len(listed), "tensor"), (views, "view"))
    text = " and ".join(count(number, noun) for number, noun in amounts if number)
    return Quantity(text or "0 tensors", len(listed))


def _bytes_by_action(plan: Plan) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for each in {(each.action, each.nodes): each for each in plan.choices}.values():
        amounts[each.action] += each.nbytes
    return amounts


def plan_table(regions: Sequence[Region]) -> Table:
    """What each call does with its activations."""
    plans = [(region.name, region.plan, _bytes_by_action(region.plan)) for region in regions if region.plan]
    actions = [action for action in _VERBS if any(amounts[action] for _, _, amounts in plans)]
    rows = [
        (
            name,
            *(byte_size(amounts[each]) if amounts[each] else "" for each in actions),
            duration(plan.added_seconds),
        )
        for name, plan, amounts in plans
    ]
    return Table("Memory plans, for one call", ("region", *map(_VERBS.__getitem__, actions), "adds"), rows)


def plan_text(plan: Plan) -> str:
    amounts = _bytes_by_action(plan)
    done = ", ".join(
        f"{verb} {byte_size(amounts[action])}" for action, verb in _VERBS.items() if amounts[action]
    )
    measured = [
        "" if amount is None else f" (a warm step measured {as_text(amount)})"
        for amount, as_text in ((plan.measured_bytes, byte_size), (plan.measured_seconds, duration))
    ]
    limit = byte_size(plan.limit_bytes)
    if plan.memory_bytes:  # what was measured is the whole step's, and this plan is for some of its calls
        calls = call_numbers(plan.calls) if plan.calls else "the first steps"
        limit = f"{calls} under {byte_size(plan.memory_bytes)}"
        measured = ["", ""]
    return (
        f"The plan for {limit} {done or 'has nothing to choose'}. "
        f"It predicts a peak of {byte_size(plan.predicted_bytes)}{measured[0]}, "
        f"and {duration(plan.predicted_seconds)}{measured[1]}, "
        f"of which it adds {duration(plan.added_seconds)}."
    )


def saved_table(region: Region, by: Grouping) -> Table:
    if by != "tensor" and by not in _KEYS:
        raise ValueError(f'by must be "tensor", "module" or "line", not {by!r}.')
    kept = [each for each in region.saved if each.kind == "activation"]
    title = (
        f"{region.name} saves {saved_size(region)} in {count(len(kept), 'activation')}, "
        f"and recomputes {recomputed_count(region)}."
    ) + (f" {plan_text(region.plan)}" if region.plan else "")
    if by == "tensor":
        header = ("tensor", "type", "size", "the graph", "asked for", "module", "line", "why")
        saved = sorted(region.saved, key=lambda each: each.kind != "activation")
        rows = [_row(each, "saves it") for each in saved]
        rows += [_row(each, "recomputes it") for each in region.recomputed]
        return Table(title, header, rows, [each.node for each in (*saved, *region.recomputed)])
    groups: dict[str, tuple[list[Saved], list[Saved]]] = {}
    for side, tensors in enumerate((kept, region.recomputed)):
        for each in tensors:
            groups.setdefault(_KEYS[by](each), ([], []))[side].append(each)
    rows, nodes = [], []
    for key, (saved, recomputed) in sorted(groups.items(), key=lambda item: -_bytes(item[1][0])):
        largest = max(saved or recomputed, key=lambda each: each.nbytes)
        asked = ", ".join(dict.fromkeys(each.asked for each in (*saved, *recomputed) if each.asked))
        rows.append((key, _amount(saved), _amount(recomputed), asked, largest.reason))
        nodes.append(largest.node)
    columns = (by, "saved", "recomputed", "asked for", "why, for the largest")
    return Table(title, columns, rows, nodes)


def side_by_side(regions: Mapping[str, Region]) -> Table:
    columns = [
        (f"{label}: {verb}", [each for each in tensors if each.kind == "activation"])
        for label, region in regions.items()
        for verb, tensors in (("saved", region.saved), ("recomputed", region.recomputed))
    ]
    line = _KEYS["line"]
    lines = dict.fromkeys(line(each) for _, tensors in columns for each in tensors)
    rows = [
        (key, *(_amount([each for each in tensors if line(each) == key]) for _, tensors in columns))
        for key in lines
    ]
    total = ("all", *(_amount(tensors) for _, tensors in columns))
    return Table(
        "Activations, by the line that makes them", ("line", *(name for name, _ in columns)), [*rows, total]
    )


def checkpoint_table(checkpoints: Sequence[Checkpoint]) -> Table:
    def describe_call(call: BackwardCall, reentrant: bool) -> str:
        group = " in a group" + ", which does not affect it" * reentrant  # torch's GraphExecGroup
        return f"{call.runs} at {call.source}{group * call.in_group}{', raised' * call.failed}"

    rows = [
        (
            each.name + " (reentrant)" * each.reentrant,
            str(each.source or ""),
            Quantity(str(each.runs), each.runs),
            "1",
            "; ".join(describe_call(call, each.reentrant) for call in each.backward_calls) or "no call",
            Quantity(count(each.times, "time"), each.times),
        )
        for each in checkpoints
    ]
    header = ("region", "line", "runs", "in forward", "in each backward call", "seen")
    return Table("Checkpointed regions of eager code", header, rows)


def _row(each: Saved, fate: str) -> tuple[str, ...]:
    is_activation = each.kind == "activation"
    size = byte_size(each.nbytes) if is_activation else f"held anyway ({each.kind})"
    size += " on the host" * each.on_host
    size += ", and an output" * (each.is_output and is_activation)
    return (
        each.name,
        tensor_type(each.dtype, each.shape),
        f"shares {each.shares}" if each.shares else Quantity(size, each.nbytes) if is_activation else size,
        fate,
        each.asked or "",
        each.module or "",
        str(each.source or ""),
        each.reason,
    )


def _bytes(tensors: Iterable[Saved]) -> int:
    return sum(each.nbytes for each in tensors)


def _amount(tensors: Sequence[Saved]) -> str:
    return Quantity(f"{byte_size(_bytes(tensors))} in {len(tensors)}", _bytes(tensors)) if tensors else "-"
