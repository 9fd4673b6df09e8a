"""Keeps what the user's stream code means outside the graph: before the call, and after it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jointscope.internals import streams
from jointscope.internals.streams import Stream
from jointscope.passes.streams.stream_code import Outside, StreamError


def bind(outside: Outside) -> dict[Stream, torch.Stream]:
    """A stream made inside the function is made once: each new one would have a memory pool of its own."""
    return {
        stream: torch.Stream(outside.device) if stream.index is None else streams.traced_object(stream.index)
        for stream in outside.used
        if not stream.is_callers
    }


def within(
    outside: Outside, bound: dict[Stream, torch.Stream], graph: Callable[..., Sequence[Any]]
) -> Callable[..., Sequence[Any]]:
    """The graph follows all that it was told to wait for, and all that was told to wait follows the graph."""
    indices = outside.streams_before | outside.streams_after | outside.events_before | outside.events_after
    indices |= {index for _, index in outside.kept_inputs | outside.kept_outputs if index is not None}
    device = outside.device
    if device.type == "cpu":  # a frame may hold stream code and no tensor
        device = next((streams.traced_object(index).device for index in indices), device)
    if device.type == "cpu" and not indices and outside.synchronizes and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type != "cuda":
        return graph

    def call(*args: Any) -> Sequence[Any]:
        found = {index: streams.runtime_object(index) for index in indices}
        caller = torch.accelerator.current_stream(device)
        for stream in bound:
            if stream.index in outside.streams_before:
                bound[stream] = _on(outside.device, found[stream.index])
        for index in outside.streams_before:
            if _can_be_awaited(found[index]):
                caller.wait_stream(found[index])
        for index in outside.events_before:
            found[index].wait(_like(found[index], caller))
        if outside.synchronizes:
            torch.accelerator.synchronize(device)
        results = graph(*args)
        for index in outside.events_after:
            found[index].record(_like(found[index], caller))
        for index in outside.streams_after:
            torch.Stream.wait_stream(found[index], caller)
        for values, kept in ((args, outside.kept_inputs), (results, outside.kept_outputs)):
            for at, stream_index in kept:
                values[at].record_stream(caller if stream_index is None else found[stream_index])
        if outside.synchronizes:
            torch.accelerator.synchronize(device)
        return results

    return call


def _on(device: torch.device, stream: torch.Stream) -> torch.Stream:
    if device.type != "cpu" and stream.device != device:
        raise StreamError(
            f"A stream belongs to {stream.device}, but the tensors are on {device}. Pass one of theirs."
        )
    return stream


def _can_be_awaited(stream: torch.Stream) -> bool:
    """A CUDA graph may wait only for work of its own. What came before it has finished by its replay."""
    if not torch.cuda.is_current_stream_capturing():
        return True
    with stream:
        return torch.cuda.is_current_stream_capturing()


def _like(event: torch.Event, stream: torch.Stream) -> torch.Stream:
    """torch.cuda's events take only torch.cuda's streams."""
    return torch.cuda.current_stream(stream.device) if isinstance(event, torch.cuda.Event) else stream
