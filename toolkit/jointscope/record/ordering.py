"""Turns event records and waits into edges between nodes."""

from collections.abc import Iterable

from torch import fx

from jointscope.internals.streams import Stream, Sync

_Lane = str | None


def event_edges(ops: Iterable[tuple[fx.Node, Stream | None, Sync | None]]) -> dict[fx.Node, tuple[str, ...]]:
    """For each node, those that it follows because of an event: op, record, wait, op."""
    edges: dict[fx.Node, tuple[str, ...]] = {}
    last_op: dict[_Lane, str] = {}
    unserved_waits: dict[_Lane, list[str]] = {}
    records: dict[int | None, str] = {}
    for node, stream, sync in ops:
        lane = _lane(stream)
        if sync is None:
            edges[node] = tuple(unserved_waits.pop(lane, ()))
            last_op[lane] = node.name
        elif sync.action:
            if sync.action == "record":
                records[sync.event] = node.name
                earlier = last_op.get(lane)
            else:
                unserved_waits.setdefault(lane, []).append(node.name)
                waits_for_event = sync.action == "wait"
                earlier = (
                    records.get(sync.event) if waits_for_event else last_op.get(_lane(sync.waited_stream))
                )
            edges[node] = (earlier,) if earlier else ()
    return edges


def _lane(stream: Stream | None) -> _Lane:
    return None if stream is None or stream.is_callers else stream.key
