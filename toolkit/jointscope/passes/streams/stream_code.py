"""Removes the user's stream contexts, waits and events from a Dynamo graph, and tags each op with its stream.

`sync` later inserts the waits that the graph needs. Those with code outside it are kept in `ExternalSync`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from jointscope.fx.sources import line_of
from jointscope.internals import effects, fx_meta, streams
from jointscope.internals.streams import Stream, Sync


class StreamError(RuntimeError):
    """Stream code that js.compile cannot run safely."""


@dataclass
class ExternalSync:
    """The graph waits for `*_before`, and `*_after` wait for it. All are indices in Dynamo's object table."""

    device: torch.device
    used: dict[Stream, None] = field(default_factory=dict)
    streams_before: set[int] = field(default_factory=set)
    events_before: set[int] = field(default_factory=set)
    streams_after: set[int] = field(default_factory=set)
    events_after: set[int] = field(default_factory=set)
    kept_inputs: set[tuple[int, int | None]] = field(default_factory=set)  # record_stream: position, stream
    kept_outputs: set[tuple[int, int | None]] = field(default_factory=set)
    synchronizes: bool = False


def strip(module: fx.GraphModule, keep_streams: bool) -> ExternalSync:
    external = ExternalSync(fx_meta.device_of(module.graph))
    for node in fx_meta.all_nodes(module):
        stream = streams.stream_of(node)
        looked_up = streams.stream_looked_up(node)
        if looked_up and looked_up.from_outside and looked_up.index is not None:
            _require_same_device(node, looked_up, external.device)
            external.streams_before.add(looked_up.index)
        if sync := streams.sync_of(node):
            _add_sync(node, sync, module.graph, external)
        elif stream and node.op.startswith("call") and not streams.is_table_lookup(node):
            _require_same_device(node, stream, external.device)
            external.used[stream] = None
            if not keep_streams and stream.from_outside and stream.index is not None:
                external.streams_after.add(stream.index)  # its later work would have followed this op
        if stream and stream.index is not None:  # it may not be the current stream in later calls
            stream = replace(stream, is_callers=False)
        streams.set_stream(node, stream if keep_streams else None)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _erase_stream_code(part)
    return external


def why_single_stream(module: fx.GraphModule) -> str | None:
    """Why this AOTAutograd graph cannot be split across several streams, or None if it can."""
    devices = {tensor.device for tensor in fx_meta.tensors_of(*module.graph.nodes) if not tensor.is_cpu}
    if len(devices) > 1:
        return f"it uses several devices ({', '.join(sorted(map(str, devices)))})"
    for node in module.graph.nodes:
        if effects.has_hidden_effects(node):
            return (
                f"{effects.unwrapped_op_name(node)}{line_of(node)} has effects that the graph does not show"
            )
        if fx_meta.depends_on_data(node):
            return f"a size or number{line_of(node)} depends on the values in a tensor"
    return None


def _add_sync(node: fx.Node, sync: Sync, top: fx.Graph, external: ExternalSync) -> None:
    stream = sync.stream.index if sync.stream else None
    event = sync.event.index if sync.event else None
    if sync.action in (None, "query"):
        raise StreamError(
            f"js.compile cannot run {sync.op}{line_of(node)}, because it reorders work between the waits. "
            "Move that call out of the compiled function."
        )
    external.synchronizes |= sync.action == "synchronize"
    if sync.action == "synchronize" and any(_is_read_early(each) for each in node.graph.nodes if each < node):
        raise StreamError(
            f"js.compile cannot keep the synchronisation{line_of(node)} between a non-blocking copy to the "
            "host and its readers. Make the copy blocking, or read it outside the compiled function."
        )
    if sync.action == "wait" and stream is not None:
        external.streams_after.add(stream)
    if sync.action == "keep":
        held = {storage for tensor in node.all_input_nodes for storage in fx_meta.storages(tensor)}
        inputs = top.find_nodes(op="placeholder")
        outputs: Any = top.output_node().args[0]
        for kept, values in ((external.kept_inputs, inputs), (external.kept_outputs, outputs)):
            kept |= {(at, stream) for at, each in enumerate(values) if held & {*fx_meta.storages(each)}}
    elif sync.event and event is not None:
        if sync.action == "record":
            external.events_after.add(event)
        elif sync.event.from_outside and event not in external.events_after:
            external.events_before.add(event)


def _is_read_early(node: fx.Node) -> bool:
    is_read = any(user.op != "output" for user in node.users)
    return is_read and effects.copies_to_host(node) and not effects.syncs_with_host(node)


def _erase_stream_code(module: fx.GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        if streams.sync_of(node) or streams.is_stream_or_event(node):
            for user in list(node.users):  # a body that took it as an argument no longer reads it
                user.args = fx.node.map_arg(user.args, lambda each, gone=node: None if each is gone else each)  # type: ignore[misc]
            if node.op != "placeholder":
                module.graph.erase_node(node)
    module.recompile()


def _require_same_device(node: fx.Node, stream: Stream, device: torch.device) -> None:
    theirs = device if stream.index is None else streams.traced_object(stream.index).device
    if device.type != "cpu" and theirs != device:
        raise StreamError(
            f"The stream{line_of(node)} belongs to {theirs}, but the tensors are on {device}. "
            f'Make it with torch.Stream("{device}").'
        )
