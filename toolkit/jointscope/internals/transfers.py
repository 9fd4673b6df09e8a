"""Custom ops for activation offloading, and a fusion barrier.

`move` copies between a GPU and pinned memory. `start_move` does so on a side stream, and `finish_move` waits.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, fx

from jointscope.internals.patches import table

_library = torch.library.Library("jointscope", "FRAGMENT")
_copy_events: dict[int, tuple[int, torch.Event]] = {}  # by the copy's address: GPU index and event


def _empty(source: Tensor, device: torch.device) -> Tensor:
    return torch.empty_like(source, device=device, pin_memory=device.type == "cpu")


def _move(source: Tensor, device: torch.device) -> Tensor:
    return _empty(source, device).copy_(source, non_blocking=device.type != "cpu")


def _start(source: Tensor, device: torch.device) -> Tensor:
    """Uses torch.accelerator, since torch.cuda's stream objects cost more host time than all the rest."""
    gpu = source.get_device() if source.is_cuda else device.index
    copy = _empty(source, device)
    caller = torch.accelerator.current_stream(gpu)
    side = _side_stream(gpu)
    side.wait_stream(caller)
    with torch.accelerator.device_index(gpu):
        torch.accelerator.set_stream(side)
        try:
            copy.copy_(source, non_blocking=True)
        finally:
            torch.accelerator.set_stream(caller)
    _copy_events[copy.data_ptr()] = gpu, side.record_event()
    return copy


def _finish(copy: Tensor, source: Tensor) -> Tensor:
    """It takes `source` so that nothing reuses that memory until the copy has been made."""
    if pending := _copy_events.pop(copy.data_ptr(), None):
        torch.accelerator.current_stream(pending[0]).wait_event(pending[1])
    return copy.detach()


@functools.cache
def _side_stream(gpu: int) -> torch.Stream:
    return torch.Stream(torch.device("cuda", gpu))


def _fake_move(source: Tensor, device: torch.device) -> Tensor:
    return torch.empty_like(source, device=device)


for _schema, _real, _fake in (
    ("move(Tensor source, Device device) -> Tensor", _move, _fake_move),
    ("start_move(Tensor source, Device device) -> Tensor", _start, _fake_move),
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
