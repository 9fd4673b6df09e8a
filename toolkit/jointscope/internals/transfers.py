"""Our operators: copies between a GPU and pinned memory, and a barrier."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, fx

from jointscope.internals.patches import table

_library = torch.library.Library("jointscope", "FRAGMENT")
_finished: dict[int, tuple[int, torch.Event]] = {}  # with the GPU's index, by the address of the copy


def _empty(source: Tensor, device: torch.device) -> Tensor:
    return torch.empty_like(source, device=device, pin_memory=device.type == "cpu")


def _move(source: Tensor, device: torch.device) -> Tensor:
    return _empty(source, device).copy_(source, non_blocking=device.type != "cpu")


def _start(source: Tensor, device: torch.device) -> Tensor:
    """The streams of torch.cuda would take the host longer than the rest of this."""
    gpu = source.get_device() if source.is_cuda else device.index
    copy, caller, side = _empty(source, device), torch.accelerator.current_stream(gpu), _side_stream(gpu)
    side.wait_stream(caller)
    with torch.accelerator.device_index(gpu):
        torch.accelerator.set_stream(side)
        try:
            copy.copy_(source, non_blocking=True)
        finally:
            torch.accelerator.set_stream(caller)
    _finished[copy.data_ptr()] = gpu, side.record_event()
    return copy


def _finish(copy: Tensor, source: Tensor) -> Tensor:
    """It takes `source` so that nothing reuses that memory until the copy has been made."""
    if under_way := _finished.pop(copy.data_ptr(), None):
        torch.accelerator.current_stream(under_way[0]).wait_event(under_way[1])
    return copy.detach()


@functools.cache
def _side_stream(gpu: int) -> torch.Stream:
    return torch.Stream(torch.device("cuda", gpu))


def _like(source: Tensor, device: torch.device) -> Tensor:
    return torch.empty_like(source, device=device)


for _schema, _real, _fake in (
    ("move(Tensor source, Device device) -> Tensor", _move, _like),
    ("start_move(Tensor source, Device device) -> Tensor", _start, _like),
    ("barrier(Tensor(a) tensor) -> Tensor(a)", Tensor.detach, Tensor.detach),
    ("finish_move(Tensor(a) copy, Tensor source) -> Tensor(a)", _finish, lambda copy, source: copy.detach()),
):
    # Without the tag, Inductor would undo channels-last.
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jointscope::{_name}", _fake, lib=_library)

move = torch.ops.jointscope.move.default
start_move = torch.ops.jointscope.start_move.default
barrier = torch.ops.jointscope.barrier.default  # Inductor fuses nothing across it
finish_move = torch.ops.jointscope.finish_move.default


@contextmanager
def keep_copy_order(graph: fx.Graph) -> Iterator[None]:
    """To lower the peak, Inductor would finish each move as soon as it has started."""
    with ExitStack() as stack:
        if graph.find_nodes(op="call_function", target=start_move):
            table.COPY_ORDER.assign(stack, "reorder_for_peak_memory", False)
        yield
