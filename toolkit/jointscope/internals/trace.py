"""Starts and stops torch's profiler, and turns its result into a plain tree of events.

Times are nanoseconds on the profiler's clock, which the host's events and the device's share.
"""

import bisect
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
from torch._C import _autograd, _profiler

from jointscope.internals.patches import table

_MARK = "jointscope mark "
_BACKWARD_NODE = "autograd::engine::evaluate_function: "
_OP = re.compile(r"\w+::\w+")

# "call" is a Python function and "builtin" a C one. A "range" is any other named time, such as a Function's.
EventKind = Literal["call", "module", "builtin", "op", "backward", "range", "driver", "memory", "mark"]


class Line(NamedTuple):
    file: str
    number: int
    function: str


class Operand(NamedTuple):
    """A tensor that an op was given. `pointer` is its storage's."""

    shape: list[int]
    stride: list[int]
    dtype: torch.dtype
    pointer: int | None


class Kernel(NamedTuple):
    """A kernel, copy or memset on the device."""

    start: int
    end: int
    name: str
    stream: int
    device: int


class MemoryChange(NamedTuple):
    """`nbytes` is negative for a free."""

    device: torch.device
    pointer: int
    nbytes: int


@dataclass(eq=False, slots=True)
class Event:
    """`value` is a function's first `Line`, a module's id, a mark's payload or a `MemoryChange`."""

    kind: EventKind
    name: str
    start: int
    end: int
    caller: Line | None = None
    file: str = ""
    value: Any = None
    seq_nr: int = -1
    inputs: list[Any] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    children: list["Event"] = field(default_factory=list)

    @property
    def operands(self) -> list[Operand]:
        members = (each for given in self.inputs for each in (given if isinstance(given, list) else [given]))
        return [each for each in members if isinstance(each, Operand)]


class Trace:
    """A running profiler. It must be stopped on the thread that started it."""

    def __init__(self) -> None:
        self._payloads: list[Any] = []
        self._patches = ExitStack()
        # Torch cuts sys.path off each file's name, and then two files can have the same one.
        table.PROFILER.wrap(self._patches, "_prefix_regex", lambda original: [])
        # This makes Inductor record the arguments of its Triton launches.
        table.PROFILER.assign(self._patches, "_is_profiler_enabled", True)
        activities = {_profiler.ProfilerActivity.CPU}
        if torch.cuda.is_initialized():
            activities.add(_profiler.ProfilerActivity.CUDA)
        # The flags are for shapes, memory, Python's calls, FLOPs and TorchScript's modules.
        config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.KINETO, True, True, True, False, False, _profiler._ExperimentalConfig()
        )
        with _defaulting("KINETO_LOG_LEVEL", "6"):  # or it logs an error on every machine without a GPU
            _autograd._prepare_profiler(config, activities)
        _autograd._enable_profiler(config, activities)

    @contextmanager
    def marked(self, payload: Any) -> Iterator[None]:
        """Puts the block's events under one of kind "mark"."""
        self._payloads.append(payload)
        with _profiler._RecordFunctionFast(f"{_MARK}{len(self._payloads) - 1}"):
            yield

    def mark(self, payload: Any) -> None:
        with self.marked(payload):
            pass

    def stop(self, detach: bool = False) -> None:
        """CUPTI makes each later launch about 40% slower, unless it is told to `detach`."""
        with self._patches, _defaulting("TEARDOWN_CUPTI", "1") if detach else nullcontext():
            self._result = _autograd._disable_profiler()

    def events(self) -> list[Event]:
        """The outermost events of all threads. Call it after `stop`."""
        kernels = defaultdict(list)
        settings = {}
        for each in self._result.events():
            if each.device_type().name == "CPU":
                if "convolution" in each.name():  # only this list has arguments that are lists of numbers
                    settings[each.correlation_id()] = each.concrete_inputs()
            elif not each.is_user_annotation() and each.name() != "[memory]":
                where = each.device_resource_id(), each.device_index()
                kernel = Kernel(each.start_ns(), each.end_ns(), each.name(), *where)
                kernels[each.correlation_id()].append(kernel)
        on_device = {kernel.name for launched in kernels.values() for kernel in launched}
        root = Event("range", "", 0, 0)
        launches = []
        todo = [(root, self._result.experimental_event_tree())]
        while todo:
            parent, children = todo.pop()
            for raw in children:
                event = self._convert(raw, settings)
                if parent.kind == "backward" and event.name == parent.name:
                    # Torch copies the node's number to its parent only if no hook ran in between.
                    parent.seq_nr, event.seq_nr = event.seq_nr, -1
                if event.kind != "driver":
                    parent.children.append(event)
                    todo.append((event, raw.children))
                    continue
                # Torch nests by time, and the driver's clock is not quite the host's.
                todo.append((parent, raw.children))
                if event.name.startswith("cu") and event.name not in on_device:
                    event.kernels = sorted(kernels.pop(raw.correlation_id, ()))
                    launches.append((parent, event))
        for event in descendants([root]):
            event.children.sort(key=attrgetter("start"))
        for parent, event in launches:
            _insert(event, parent)
        return root.children

    def _convert(self, raw: Any, settings: dict[int, list[Any]]) -> Event:
        tag, fields = raw.typed
        name = "" if tag == _profiler._EventType.PyCall else raw.name  # see `_line`
        event = Event("driver", name, raw.start_time_ns, raw.end_time_ns)
        if tag == _profiler._EventType.PyCCall:
            event.kind, event.caller = "builtin", _line(fields.caller)
        elif tag == _profiler._EventType.PyCall:
            event.kind, event.caller = "call", _line(fields.caller)
            event.file, _, event.name = event.value = _line(fields.callsite)
            if module := fields.module:
                event.kind, event.name, event.value = "module", module.cls_name, module.self_ptr
        elif tag == _profiler._EventType.Allocation:
            event.kind, event.value = "memory", MemoryChange(fields.device, fields.ptr, fields.alloc_size)
        elif event.name.startswith(_MARK):
            event.kind, event.value = "mark", self._payloads[int(event.name.removeprefix(_MARK))]
        elif tag == _profiler._EventType.TorchOp:
            is_op = fields.scope == _profiler.RecordScope.FUNCTION and _OP.fullmatch(event.name)
            event.kind = "op" if is_op else "backward" if event.name.startswith(_BACKWARD_NODE) else "range"
            event.name = event.name.removeprefix(_BACKWARD_NODE)
            event.seq_nr = fields.sequence_number
            event.inputs = list(map(_argument, fields.inputs))
            for at, given in enumerate(settings.get(raw.correlation_id, ())):
                if isinstance(given, list):
                    event.inputs[at] = given
        return event


def descendants(events: Iterable[Event]) -> Iterator[Event]:
    """The events and all that are under them, each before its children."""
    todo = list(events)[::-1]
    while todo:
        yield (event := todo.pop())
        todo += reversed(event.children)


def between(events: Iterable[Event], start: int, end: int) -> list[Event]:
    """The outermost events that lie within that time."""
    found = []
    todo = list(events)
    while todo:
        event = todo.pop()
        if start <= event.start and event.end <= end:
            found.append(event)
        elif event.start < end and start < event.end:
            todo += event.children
    return sorted(found, key=attrgetter("start"))


def cut(events: Iterable[Event], start: int, end: int) -> list[Event]:
    """The tree within that time. The calls that were running at its start or its end stay around it."""
    found = []
    for event in events:
        if start <= event.start and event.end <= end:
            found.append(event)
        elif event.start < end and start < event.end:
            found.append(replace(event, kernels=[], children=cut(event.children, start, end)))
    return found


def is_prepared(value: object) -> bool:
    """Whether this is a profiler of the user's that is warming up, which torch does not count as running."""
    return type(value) is torch.autograd.profiler.profile and value.entered and value.kineto_results is None


def _defaulting(variable: str, value: str) -> Any:
    return mock.patch.dict(os.environ, {variable: os.environ.get(variable, value)})


def _insert(launch: Event, parent: Event) -> None:
    """Torch hangs a launch under the nearest op, and so skips the Python calls in between."""
    while True:
        at = bisect.bisect(parent.children, launch.start, key=attrgetter("start"))
        if not at or parent.children[at - 1].end < launch.end or parent.children[at - 1].kind == "driver":
            parent.children.insert(at, launch)
            return
        parent = parent.children[at - 1]


def _line(frame: Any) -> Line:
    """Torch keeps only pointers to these names, and code that `eval` or `exec` made may be freed by now."""
    try:
        return Line(frame.file_name, frame.line_number, frame.function_name)
    except UnicodeDecodeError:
        return Line("<string>", 0, "")


def _argument(given: Any) -> Any:
    if isinstance(given, _profiler._TensorMetadata):
        return Operand(given.sizes, given.strides, given.dtype, given.storage_data_ptr)
    return list(map(_argument, given)) if isinstance(given, list) else given
