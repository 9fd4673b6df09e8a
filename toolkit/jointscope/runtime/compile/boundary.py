"""Synchronizes a compiled graph with the user's streams and events outside it, before and after each call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jointscope.internals import streams
from jointscope.internals.streams import Stream
from jointscope.passes.streams.stream_code import ExternalSync, StreamError


def bind(external: ExternalSync) -> dict[Stream, torch.Stream]:
    """The real stream for each of the graph's. New ones are created once, as each has its own memory pool."""
    return {
        stream: torch.Stream(external.device) if stream.index is None else streams.traced_object(stream.index)
        for stream in external.used
        if not stream.is_callers
    }


def wrap(
    external: ExternalSync, bound: dict[Stream, torch.Stream], graph: Callable[..., Sequence[Any]]
) -> Callable[..., Sequence[Any]]:
    """Adds the waits, event records and record_stream calls of `external` around `graph`."""
    indices = (
        external.streams_before | external.streams_after | external.events_before | external.events_after
    )
    indices |= {index for _, index in external.kept_inputs | external.kept_outputs if index is not None}
    device = external.device
    if device.type == "cpu":  # a frame may hold stream code and no tensor
        device = next((streams.traced_object(index).device for index in indices), device)
    if device.type == "cpu" and not indices and external.synchronizes and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    if device.type != "cuda":
        return graph

    def call(*args: Any) -> Sequence[Any]:
        found = {index: streams.runtime_object(index) for index in indices}
        caller = torch.accelerator.current_stream(device)
        for stream in bound:
            if stream.index in external.streams_before:
                bound[stream] = _require_device(external.device, found[stream.index])
        for index in external.streams_before:
            if _can_be_awaited(found[index]):
                caller.wait_stream(found[index])
        for index in external.events_before:
            found[index].wait(_stream_for(found[index], caller))
        if external.synchronizes:
            torch.accelerator.synchronize(device)
        results = graph(*args)
        for index in external.events_after:
            found[index].record(_stream_for(found[index], caller))
        for index in external.streams_after:
            torch.Stream.wait_stream(found[index], caller)
        for values, kept in ((args, external.kept_inputs), (results, external.kept_outputs)):
            for at, stream_index in kept:
                values[at].record_stream(caller if stream_index is None else found[stream_index])
        if external.synchronizes:
            torch.accelerator.synchronize(device)
        return results

    return call


def _require_device(device: torch.device, stream: torch.Stream) -> torch.Stream:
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


def _stream_for(event: torch.Event, stream: torch.Stream) -> torch.Stream:
    """A torch.cuda.Event fails on a generic torch.Stream (pytorch/pytorch#173792)."""
    return torch.cuda.current_stream(stream.device) if isinstance(event, torch.cuda.Event) else stream
