"""Reads streams and events from FX nodes. Graphs hold indices into a table that lasts one compile."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo import graph_bytecode_inputs

from jointscope.internals.fx_meta import op_name, readable_expression

_SYNC_METHODS = ("wait_stream", "wait_event", "record_event")


@dataclass(frozen=True)
class Stream:
    """`key` is the same in every frame. `name` is the user's, if they have one for it."""

    key: str
    name: str | None
    is_callers: bool = False


@dataclass(frozen=True)
class Sync:
    op: str
    action: Literal["record", "wait", "wait_stream"] | None = None
    stream: Stream | None = None
    event: int | None = None
    waited_stream: Stream | None = None


def stream_of(node: fx.Node) -> Stream | None:
    index = node.meta.get("custom", {}).get("stream")
    return None if index is None else _stream(index)


def sync_of(node: fx.Node) -> Sync | None:
    if node.op == "call_method" and node.target in _SYNC_METHODS:
        return Sync(str(node.target))
    if op_name(node) == "control_deps":  # newer torch pins each sync op inside one of these
        body: Any = getattr(node.graph.owning_module, str(getattr(node.args[1], "target", "")), None)
        return next(filter(None, map(sync_of, body.graph.nodes)), None) if body else None
    op = op_name(node)
    if not op.startswith("streams."):
        return None
    arguments: Any = node.args
    match op.split(".")[1]:
        case "record_event":
            return Sync(op, "record", _stream(arguments[1]), arguments[0])
        case "wait_event" | "sync_dealloc":
            return Sync(op, "wait", _stream(arguments[1]), arguments[0])
        case "wait_stream":
            return Sync(op, "wait_stream", _stream(arguments[0]), waited_stream=_stream(arguments[1]))
    return Sync(op)


def _stream(index: Any) -> Stream:
    loader, stream = _registered(index)
    if not loader or not isinstance(stream, torch.Stream):  # annotated by hand
        return Stream(f"annotation {index}", f"stream {index}")
    source = inspect.getclosurevars(loader).nonlocals.get("source") if inspect.isfunction(loader) else None
    expression = source.name if source else ""
    name = readable_expression(expression) if expression.startswith(("L[", "G[")) else None
    if stream.device.type == "cpu":  # these all compare equal
        return Stream(f"cpu {id(stream)}", name)
    is_callers = stream.stream_id == torch.accelerator.current_stream(stream.device).stream_id
    return Stream(f"{stream.device} {stream.stream_id}", name if stream.stream_id else "default", is_callers)


def _registered(index: Any) -> tuple[Any, Any]:
    """The code that loads the object at `index` in each call, and the object that it was while tracing."""
    table: Any = graph_bytecode_inputs
    if hasattr(table, "UserObjectRegistry"):
        registry = table._active_registry()
        loaders, references = (registry.bytecode_constructors, registry.weakrefs) if registry else ([], [])
    else:
        loaders, references = table.index_to_bytecode_constructor, table.index_to_external_object_weakref
    try:
        return loaders[index], references[index]()
    except (LookupError, TypeError):
        return None, None
