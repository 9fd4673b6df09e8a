"""Reads streams, events and synchronization from FX nodes.

A graph names a stream or an event by its index in Dynamo's table of user objects, which lasts one call.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.source import CurrentStreamSource

from jointscope.internals.fx_meta import all_nodes, op_name, readable_expression, subgraphs_of, value_of

# Autograd copies any annotation to backward, but torch's stream passes act only on the key "stream".
_STREAM_KEY = "jointscope_stream"


@dataclass(frozen=True)
class Stream:
    """`key` is the same in every frame. `is_callers` marks the stream that the frame was called on."""

    key: str
    name: str | None = field(default=None, compare=False)
    is_callers: bool = field(default=False, compare=False)
    index: int | None = field(default=None, compare=False)  # in the table, unless it means "the current one"
    from_outside: bool = field(default=False, compare=False)

    def __repr__(self) -> str:  # a graph's code shows it
        return self.name or "a side stream"


@dataclass(frozen=True)
class Event:
    key: str
    index: int | None = None
    from_outside: bool = False


@dataclass(frozen=True)
class Sync:
    """An `action` on `stream`, where "keep" is record_stream. It waits for `event`, or else `awaited`."""

    op: str
    action: Literal["record", "wait", "synchronize", "keep", "query"] | None = None
    stream: Stream | None = None
    event: Event | None = None
    awaited: Stream | None = None


# Node targets that passes/streams/sync.py inserts, and that js.compile's executor interprets.
def record_event(event: int) -> None: ...
def wait_event(event: int) -> None: ...
def keep_alive(*tensors: torch.Tensor) -> None: ...


def stream_of(node: fx.Node) -> Stream | None:
    annotations = node.meta.get("custom", {})
    if _STREAM_KEY in annotations:
        stream: Stream | None = annotations[_STREAM_KEY]
        return stream
    index = annotations.get("stream")
    return None if index is None else _stream(index)


def side_stream(stream: Stream | None) -> Stream | None:
    return None if stream is None or stream.is_callers else stream


def set_stream(node: fx.Node, stream: Stream | None) -> None:
    others = {key: value for key, value in node.meta.get("custom", {}).items() if key != "stream"}
    node.meta["custom"] = others | {_STREAM_KEY: stream}


def has_stream_set(node: fx.Node) -> bool:
    return _STREAM_KEY in node.meta.get("custom", {})


def uses_streams(module: fx.GraphModule) -> bool:
    return any(stream_of(node) or sync_of(node) for node in all_nodes(module))


def sync_of(node: fx.Node) -> Sync | None:
    op = op_name(node)
    arguments = [*node.args, *node.kwargs.values()]
    if op == "control_deps":  # newer torch wraps each sync op in one, to fix its place in the order
        syncs = (sync_of(inner) for body in subgraphs_of(node) for inner in body.graph.nodes)
        return next(filter(None, syncs), None)
    if node.target is keep_alive:
        return Sync(op, "keep", stream_of(node))
    if node.target in (record_event, wait_event):
        event = Event(f"ours {arguments[0]}")
        return Sync(op, "record" if node.target is record_event else "wait", stream_of(node), event)
    if node.op == "call_method":
        return _method_sync(node, op, arguments)
    if op == "synchronize":
        return Sync(op, "synchronize")
    if not op.startswith("streams."):
        return None
    match op.split(".")[1]:
        case "record_event":
            return Sync(op, "record", _stream(arguments[1]), _event(arguments[0]))
        case "wait_event" | "sync_dealloc":
            return Sync(op, "wait", _stream(arguments[1]), _event(arguments[0]))
        case "wait_stream":
            return Sync(op, "wait", _stream(arguments[0]), awaited=_stream(arguments[1]))
        case "record_stream":
            return Sync(op, "keep", _stream(arguments[1]))
        case "synchronize_event":
            return Sync(op, "synchronize", event=_event(arguments[0]))
        case "synchronize_stream":
            return Sync(op, "synchronize", awaited=_stream(arguments[0]))
        case "synchronize_device":
            return Sync(op, "synchronize")
    return Sync(op)


def _method_sync(node: fx.Node, op: str, arguments: list[Any]) -> Sync | None:
    if op == "record_stream":
        return Sync(op, "keep", _stream(_index_of(arguments[1])))
    owner = value_of(arguments[0]) if isinstance(arguments[0], fx.Node) else None
    if not isinstance(owner, torch.Stream | torch.Event):
        return None
    if op == "query":
        return Sync(op, "query")
    if isinstance(owner, torch.Event):
        return Sync(op, "synchronize", event=_event(_index_of(arguments[0])))
    stream = _stream(_index_of(arguments[0]))
    match op:
        case "wait_stream":
            return Sync(op, "wait", stream, awaited=_stream(_index_of(arguments[1])))
        case "wait_event":
            return Sync(op, "wait", stream, _event_of(arguments[1]))
        case "record_event":
            return Sync(op, "record", stream, _event_of(arguments[1] if arguments[1:] else node))
    return Sync(op, "synchronize", awaited=stream)


def is_table_lookup(node: fx.Node) -> bool:
    return node.target is graph_bytecode_inputs.get_external_object_by_index


def is_stream_or_event(node: fx.Node) -> bool:
    return isinstance(value_of(node), torch.Stream | torch.Event)


def stream_looked_up(node: fx.Node) -> Stream | None:
    is_stream = is_table_lookup(node) and isinstance(value_of(node), torch.Stream)
    return _stream(node.args[0]) if is_stream else None


def runtime_object(index: int) -> Any:
    """The stream or event that the frame which is running has put at `index`."""
    return graph_bytecode_inputs.get_external_object_by_index(index)


def traced_object(index: int) -> Any:
    """The stream or event that was at `index` when the frame being compiled was traced."""
    return _table_entry(index)[1]


def key_of(stream: torch.Stream) -> str:
    if stream.device.type == "cpu":  # these all compare equal
        return f"cpu {id(stream)}"
    return f"{stream.device} {stream.stream_id}"


def from_key(key: str) -> torch.Stream:
    """The CUDA stream that `key_of` gave this key."""
    device, number = key.split()
    current = torch.accelerator.current_stream(torch.device(device))
    return torch.Stream(int(number), current.device_index, current.device_type)


def _stream(index: Any) -> Stream:
    source, stream = _table_entry(index)
    if not isinstance(stream, torch.Stream):  # annotated by hand
        return Stream(f"annotation {index}", f"stream {index}")
    is_current = isinstance(source, CurrentStreamSource)
    expression = source.name if source else ""
    name = readable_expression(expression) if expression.startswith(("L[", "G[")) else None
    is_callers = False
    if stream.device.type != "cpu":
        is_callers = stream.stream_id == torch.accelerator.current_stream(stream.device).stream_id
        name = name if stream.stream_id else "default"
    return Stream(key_of(stream), name, is_callers, None if is_current else index, source is not None)


def _event(index: Any) -> Event:
    source, event = _table_entry(index)
    return Event(f"{id(event)}" if event else f"index {index}", index, source is not None)


def _event_of(node: fx.Node) -> Event:
    index = _index_of(node)
    return Event(f"{id(value_of(node))}") if index is None else _event(index)


def _index_of(node: fx.Node) -> int | None:
    """Searches the table by identity, because the body of a checkpoint gets its streams as arguments."""
    if is_table_lookup(node):
        return node.args[0]  # type: ignore[return-value]
    return next((index for index, (_, value) in _object_table().items() if value() is value_of(node)), None)


def _object_table() -> dict[int, tuple[Any, Any]]:
    """By index: the function that loads the object in each call, and a weak reference to it as traced."""
    table: Any = graph_bytecode_inputs
    if hasattr(table, "UserObjectRegistry"):
        registry = table._active_registry()
        entries = zip(registry.bytecode_constructors, registry.weakrefs, strict=True) if registry else ()
        return dict(enumerate(entries))
    loaders, references = table.index_to_bytecode_constructor, table.index_to_external_object_weakref
    return {index: (loaders[index], references[index]) for index in loaders.keys() & references.keys()}


def _table_entry(index: Any) -> tuple[Any, Any]:
    """Where in the user's frame the object at `index` comes from, and what it was while tracing."""
    if index not in (table := _object_table()):
        return None, None
    loader, reference = table[index]
    return inspect.getclosurevars(loader).nonlocals.get("source"), reference()
