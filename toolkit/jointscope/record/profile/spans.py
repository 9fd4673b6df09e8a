"""Makes a trace's spans: the kernels of a GPU, the ops of the CPU, and the collectives of both."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jointscope.internals import trace
from jointscope.internals.trace import Event
from jointscope.measure import work
from jointscope.model.profile import Span
from jointscope.record.profile.places import Place, Places

HOST = "CPU"
# Ops that only allocate, make a view or wait.
_NO_WORK = re.compile(
    r"aten::(empty.*|new_empty.*|view.*|_unsafe_view|t|transpose|permute|expand|select|slice|as_strided|alias"
    r"|(un)?squeeze|detach_?|split.*|unbind|lift_fresh|set_|resize_|item|record_stream)|inductor::_\w+"
    r"|_c10d_functional::(wait_tensor|_wrap_tensor_autograd)|profiler::\w+"
)
_COLLECTIVES = re.compile("all_?reduce|all_?gather|reduce_scatter|all_?to_?all|broadcast|barrier")


class Timed(NamedTuple):
    """A span on the profiler's clock. `launched` is when the host had issued it."""

    name: str
    start: int
    end: int
    launched: int
    stream: str
    place: Place


def on_gpu(places: Places, device: int, stream_names: Mapping[int, str]) -> list[Timed]:
    found = [
        Timed(name, start, end, launch.end, stream_names.get(stream, f"CUDA stream {stream}"), place)
        for (start, end, name, stream, on), launch, place in places.kernels
        if on == device
    ]
    return sorted([*found, *_other_collectives(places, found)], key=lambda each: each.start)


def on_cpu(places: Places) -> list[Timed]:
    found = []
    for event, place in places.of.items():
        kernel = place.line.kernel if place.line and not place.op else ""
        if event.kind == "builtin" and kernel.startswith("cpp_"):
            found.append(Timed(kernel, event.start, event.end, event.start, HOST, place))
        # Ops without a line are gloo's own, in its threads.
        elif event is place.op and place.source and not place.collective:
            found += (
                Timed(op.name, op.start, op.end, op.start, HOST, places.of[op]) for op in _computing(event)
            )
    return sorted([*found, *_other_collectives(places, found)], key=lambda each: each.start)


def records(timed: list[Timed], origin: int) -> tuple[Span, ...]:
    # An op's FLOPs or bytes are shared among its kernels, so that each shows the op's rate.
    totals: Counter[tuple[Event | None, int]] = Counter()
    for each in timed:
        totals[each.place.work, id(each.place)] += each.end - each.start
    spans = []
    for each in timed:
        place, line = each.place, each.place.line
        share = (each.end - each.start) / total if (total := totals[place.work, id(place)]) else 1.0
        is_copy = each.name.startswith(("Memcpy", "aten::copy_"))
        spans.append(
            Span(
                each.name,
                (each.start - origin) / 1e9,
                (each.end - each.start) / 1e9,
                each.stream,
                "collective" if place.collective else "copy" if is_copy else "compute",
                place.phase,
                place.region,
                tuple(node.name for node in line.nodes) if line else (),
                place.module,
                place.source,
                _collective_name(place.collective) if place.collective else place.op_name,
                line.graph if line else None,
                place.recomputed,
                **_work(each, share),
            )
        )
    return tuple(spans)


def _work(span: Timed, share: float) -> dict[str, Any]:
    place = span.place
    if place.collective:
        groups = (each if isinstance(each, list) else [each] for each in place.collective.inputs)
        sizes = (
            sum(work.operand_bytes(it) for it in each if isinstance(it, trace.Operand)) for each in groups
        )
        return {"nbytes": round(share * max(sizes, default=0))}
    if place.work is None:
        return {"nbytes": place.line.nbytes if place.line and span.stream == HOST else 0}
    under = trace.descendants([place.work]) if span.stream == HOST else [place.work]
    # A checkpoint stops its recomputation from a hook inside an op, which then has done nothing else.
    began = (
        each for each in under if any(child.kind != "call" for child in each.children) or span.stream != HOST
    )
    if counted := [each for each in began if each.name in work.COUNTED]:
        dtype = str(counted[0].operands[0].dtype).removeprefix("torch.")
        if dtype == "float32" and "convolution" in counted[0].name and span.stream != HOST:
            dtype = "float32 or tf32"  # cuDNN has its own setting, so a matmul's rate is no limit for it
        return {"flops": round(share * sum(map(work.flops, counted))), "dtype": dtype}
    return {"nbytes": round(share * work.bytes_moved(place.work, place.work.name))}


def _computing(op: Event) -> Iterator[Event]:
    """The op, unless it communicates, as a DTensor's may: then the ops inside it."""
    if op.kind == "op" and (op.name.startswith("c10d::") or _NO_WORK.fullmatch(op.name)):
        return
    inside = trace.descendants(op.children)
    if op.kind != "op" or any(each.name.startswith(("c10d::", "_c10d_functional::")) for each in inside):
        for child in op.children:
            yield from _computing(child)
    else:
        yield op


def _other_collectives(places: Places, found: list[Timed]) -> Iterator[Timed]:
    """Those without a kernel. Gloo's run in its own threads, and NCCL has nothing to do on one rank."""
    seen = {each.place.collective for each in found}
    issued = [(event, at) for event, at in places.of.items() if at.collective is event and event not in seen]
    issued.sort(key=lambda each: each[0].start)
    for event in sorted(places.of, key=lambda each: each.start) if issued else ():
        if event.name.startswith("gloo:") and issued and issued[0][0].start <= event.start:
            call, place = issued.pop(0)
            yield Timed(_collective_name(call), event.start, event.end, call.start, "gloo", place)
    for call, place in issued:
        yield Timed(_collective_name(call), call.end, call.end, call.end, "no kernel", place)


def _collective_name(op: Event) -> str:
    match = _COLLECTIVES.search(op.name)
    name = match[0] if match else op.name.removeprefix("c10d::").strip("_")
    return re.sub("^all(?!_)", "all_", name).replace("toall", "to_all")
