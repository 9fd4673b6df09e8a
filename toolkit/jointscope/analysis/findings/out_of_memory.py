"""The finding for a step that ran out of memory: what was alive, and what to try."""

from collections.abc import Sequence

from jointscope.model.memory import Holder, OutOfMemory
from jointscope.model.records import Finding, Region, Severity, Source
from jointscope.model.text import byte_size, count

_NAMED_HOLDERS = 3
_SEGMENT_BYTES = 2 * 2**20  # CUDA's allocator rounds a large request up to this


def out_of_memory_findings(failure: OutOfMemory | None, regions: Sequence[Region]) -> tuple[Finding, ...]:
    if failure is None:
        return ()
    where = "the optimizer" if failure.phase == "optimizer" else failure.phase
    asking = f", asking for {byte_size(failure.asked)}" if failure.asked else ""
    caught = " The program caught the error." if failure.was_caught else ""
    message = f"The step ran out of memory on {failure.device} in {where}{asking}.{caught} {_alive(failure)}"
    source = _line_in_graph(failure, regions) or failure.source
    severity: Severity = "warning" if failure.was_caught else "error"
    return (Finding("out-of-memory", severity, message, source, _fix(failure)),)


def _state(failure: OutOfMemory) -> int:
    return failure.parameters + failure.gradients + failure.optimizer


def _total(failure: OutOfMemory) -> int:
    return max(failure.allocated or 0, _state(failure) + sum(each.nbytes for each in failure.holders))


def _alive(failure: OutOfMemory) -> str:
    total = _total(failure)
    largest = [each for each in failure.holders[:_NAMED_HOLDERS] if 100 * each.nbytes >= total]
    parts = [
        ("parameters", failure.parameters),
        ("gradients", failure.gradients),
        ("optimizer state", failure.optimizer),
        *((_name(each), each.nbytes) for each in largest),
        ("activations and the rest", total - _state(failure) - sum(each.nbytes for each in largest)),
    ]
    listed = "; ".join(f"{name} {byte_size(nbytes)}" for name, nbytes in parts if nbytes) or "nothing"
    if failure.allocated is None:
        return f"Python's tensors held {byte_size(total)}, without what only autograd holds: {listed}."
    return f"{byte_size(total)} of {byte_size(failure.capacity)} was allocated: {listed}."


def _name(holder: Holder) -> str:
    what = holder.tensor_type if holder.tensors == 1 else count(holder.tensors, "tensor")
    return f"`{holder.name}` ({what})" if holder.name else what


def _line_in_graph(failure: OutOfMemory, regions: Sequence[Region]) -> Source | None:
    """Compiled code has no frames of the user's, so look for the one line that allocates this much."""
    if not (failure.in_compiled_code and failure.asked) or failure.phase not in ("forward", "backward"):
        return None
    rounding = 0 if failure.allocated is None else max(_SEGMENT_BYTES, failure.asked // 200)
    sources = set()
    for region in regions:
        for phase, allocations in region.allocations.items():
            sized = {each.node for each in allocations.blocks if abs(each.nbytes - failure.asked) <= rounding}
            if phase == failure.phase:
                sources |= {node.source for node in getattr(region, phase).nodes if node.name in sized}
    return sources.pop() if len(sources) == 1 else None


def _fix(failure: OutOfMemory) -> str:
    asked, total, state = failure.asked or 0, _total(failure), _state(failure)
    if failure.used_by_others > max(total, asked, failure.capacity // 4) and total + asked < failure.capacity:
        return (
            f"{byte_size(failure.used_by_others)} of this GPU is used outside torch's allocator, most likely "
            "by other processes. Find them with nvidia-smi, or use another GPU."
        )
    if failure.reserved - total > max(asked, failure.capacity // 5):
        return (
            f"{byte_size(failure.reserved - total)} is reserved but free, in pieces that are too small or in "
            "the pools of CUDA graphs. Set PYTORCH_ALLOC_CONF=expandable_segments:True before torch starts."
        )
    if failure.phase == "optimizer" or state > total - state + asked:
        return (
            "Parameters, gradients and optimizer state take the most, so a smaller batch helps little. Give "
            "Adam fused=True, which needs no temporaries, use an optimizer with less state, such as "
            "torch.optim.Adafactor, freeze parameters, or shard them with FSDP."
        )
    if asked > total:
        return (
            "This one tensor is larger than all that was alive, so checkpointing cannot help. Check its "
            "shape for an unintended broadcast, use a smaller batch, or compute it in chunks."
        )
    # A few numbers, or outputs, that each come with the graph of an earlier step.
    if kept := next((each for each in failure.holders if each.name and each.histories > 2), None):
        first = f"`{kept.name}` holds {kept.histories} tensors with their autograd graphs. If they are from "
        first += "earlier steps, store .item() or .detach().cpu() instead. Otherwise use"
    else:
        first = "Activations and other tensors take the most. Use"
    return (
        f"{first} a smaller batch with gradient accumulation, or activation checkpointing: "
        "torch.utils.checkpoint on each block, or js.compile(model, memory=...)."
    )
