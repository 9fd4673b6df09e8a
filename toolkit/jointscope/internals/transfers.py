"""Custom ops for activation offloading, and a fusion barrier.

`move` copies between a GPU and pinned memory. `start_move` does so on a side stream, and `finish_move` waits.
"""

import functools
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, fx

from jointscope.internals import fx_meta
from jointscope.internals.patches import table
from jointscope.model.text import byte_size

_library = torch.library.Library("jointscope", "FRAGMENT")
# By the address of each unfinished copy: the stream that must wait, its event, and a weak reference to it.
_pending: dict[int, tuple[torch.Stream, torch.Event, object]] = {}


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
    # After an exception, the copy is freed unfinished. Its memory must not be reused while it is written.
    address = copy.data_ptr()
    _pending[address] = (
        caller,
        side.record_event(),
        weakref.ref(copy.untyped_storage(), lambda _: _wait(address)),
    )
    return copy


def _finish(copy: Tensor, source: Tensor) -> Tensor:
    """It takes `source` so that nothing reuses that memory until the copy has been made."""
    _wait(copy.data_ptr())
    return copy.detach()


def _wait(address: int) -> None:
    if pending := _pending.pop(address, None):
        pending[0].wait_event(pending[1])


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


def warn_of_pinned_memory(graph: fx.Graph) -> None:
    """Pinned memory cannot be swapped out, so too much of it gets the process killed without an error."""
    copies = fx_meta.tensors_of(*(node for node in graph.nodes if node.target in (move, start_move)))
    # Torch rounds each pinned block up to a power of two.
    pinned = sum(1 << (fx_meta.tensor_bytes(each) - 1).bit_length() for each in copies if each.is_cpu)
    if pinned and pinned > (host := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) / 2:
        warnings.warn(
            f"Offloading will pin {byte_size(pinned)} of this host's {byte_size(host)} of memory. If that "
            "is too much, offload fewer tensors with a policy, compress them first, or raise peak=.",
            stacklevel=1,
        )


@contextmanager
def keep_copy_order(graph: fx.Graph) -> Iterator[None]:
    """To lower the peak, Inductor would finish each move as soon as it has started."""
    with ExitStack() as stack:
        if graph.find_nodes(op="call_function", target=start_move):
            table.COPY_ORDER.assign(stack, "reorder_for_peak_memory", False)
        yield
