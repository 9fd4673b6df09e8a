"""Records each op of one run of a step, eager or compiled, with a summary of each tensor that it reads."""

import functools
import math
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn

from jointscope.checks.numerics import signed_sums
from jointscope.fx.sources import is_users, source_at, source_in_trace
from jointscope.internals import autograd, dispatch, effects, fx_meta
from jointscope.internals.patches import calls, probes
from jointscope.model.faults import Statistics
from jointscope.model.records import Phase, Source

_SUMS = 128
_MASKED = 5e8  # masks add -1e9 or the dtype's minimum, beside which no error would show
_READS_NOTHING = ("aten.detach", "aten.alias", "prim.", "profiler.", "aten.sym_")
_READS_A_SHAPE = ("_like.", "aten.new_")


@dataclass(eq=False)
class Op:
    """`forward_source` is the line that a backward op differentiates, and `module` is an id."""

    name: str
    number: int
    phase: Phase
    source: Source | None
    module: int | None
    forward_source: Source | None = None
    node: fx.Node | None = None
    is_view: bool = False
    is_empty: bool = False  # it only allocates
    reads: list["Value"] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Value:
    """`sums` is a count sketch. It leaves out `excluded` elements: NaNs, infinities and masked ones."""

    producer: Op | None
    shape: torch.Size
    sums: numpy.ndarray = field(repr=False)
    excluded: int
    statistics: Statistics
    readers: list[Op] = field(default_factory=list, repr=False)

    @functools.cached_property
    def norm(self) -> float:
        return float(numpy.linalg.norm(self.sums))

    def distance(self, other: "Value") -> float:
        if (self.excluded, self.statistics.nans) != (other.excluded, other.statistics.nans):
            return math.inf
        return float(numpy.linalg.norm(self.sums - other.sums))


class Trace:
    """A tensor is summarised when it is read, since a kernel may have written to it without any op."""

    def __init__(self, fused_too: bool = True) -> None:
        self.ops: list[Op] = []
        self.results: dict[Any, Value] = {}
        self.unread: set[tuple[Source | None, int]] = set()  # the line and size of each read without a probe
        self.random_lines: set[Source | None] = set()
        self._fused_too = fused_too
        self._values: dict[object, Value] = {}
        self._producers: dict[int, dict[object, Op]] = {}  # by storage, then by view; None is the last write
        self._forward: dict[int, Op] = {}  # by autograd's sequence number
        self._probed: dict[fx.Graph, dict[object, Op]] = {}
        self._running = probes.RunningNodes()
        self._source_in = functools.cache(source_in_trace)

    def record(self, stack: ExitStack) -> None:
        """Call it in the frame that runs the step. Frames from there outwards are not the step's."""
        self._outermost = sys._getframe(1).f_code
        self._edges, nodes = probes.probe_inductor(stack, self._fused_too)
        stack.callback(self._note_unread, nodes)
        probes.around_launches(stack, self._launch)
        stack.enter_context(dispatch.OpInterceptor(self._run_op))

    def add_result(self, key: Any, tensor: Tensor) -> None:
        for plain in filter(_has_values, [tensor]):
            self.results[key] = self._value(plain, self._producer(plain))

    def _run_op(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if target is probes.PROBE:
            return self._on_probe(*args)
        name = str(target)
        if name.startswith(_READS_NOTHING) or not (op := self._new_op(name)):
            return target(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            self.random_lines.add(op.source)
        if not name.startswith(("aten.", "prims.")):
            return self._run_opaque(op, target, *args, **kwargs)
        op.is_view, op.is_empty = target.is_view, "empty" in name
        if not any(each in name for each in _READS_A_SHAPE):
            for tensor in filter(_has_values, fx_meta.tensors_in([args, kwargs])):
                self._read(op, self._value(tensor, self._producer(tensor)))
        if op.name == "AccumulateGrad" and op.reads and (made := op.reads[-1].producer):
            op.source, op.forward_source, op.module = made.source, made.forward_source, made.module
        result = target(*args, **kwargs)
        written = list(effects.written_arguments(target, args, kwargs))
        for tensor in filter(_has_values, fx_meta.tensors_in([written, result])):
            self._write(op, tensor)
        return result

    def _launch(self, run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        with dispatch.unobserved():  # Triton's interpreter copies its arguments
            op = self._new_op(kernel.fn.__name__)
            return self._run_opaque(op, run, kernel, *args, **kwargs) if op else run(kernel, *args, **kwargs)

    def _run_opaque(self, op: Op, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A kernel or a custom op, whose writes show only in the values."""
        self.random_lines.add(op.source)  # for all that is known of it
        tensors = list(filter(_has_values, fx_meta.tensors_in([args, kwargs])))
        before = [self._value(each, self._producer(each)) for each in tensors]
        result = run(*args, **kwargs)
        for tensor, value in zip(tensors, before, strict=True):
            is_new = value.producer and value.producer.is_empty
            if not is_new:
                self._read(op, value)
            if is_new or value.distance(self._value(tensor, value.producer)):
                self._write(op, tensor)
        for tensor in filter(_has_values, fx_meta.tensors_in(result)):
            self._write(op, tensor)
        return result

    def _new_op(self, name: str) -> Op | None:
        """None inside Inductor's code, of which the probes tell more."""
        source = module = None
        for frame, line in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if code is self._outermost or code.co_name == "_engine_run_backward":
                break
            if probes.is_inductor_code(frame):
                return None
            if source is None and (node := self._running.of(frame)):
                op = self._node_op(node, name)
                break
            if source is None and is_users(code.co_filename):
                source = source_at(code.co_filename, line, code.co_name)
            if module is None and code is nn.Module._call_impl.__code__:
                module = id(calls.uncompiled(calls.variables_of(frame)["self"]))
        else:
            node = None
        if source or not node:
            op = self._add(Op(name, len(self.ops), "forward", source, module))
        backward = dispatch.running_backward()
        if backward is None:
            self._forward.setdefault(autograd.next_sequence_number() - 1, op)
        elif not op.node and not (source and torch.is_grad_enabled()):  # a checkpoint recomputes forward
            title, number = backward
            # An in-place op on a view makes several nodes.
            partner = next(filter(None, (self._forward.get(number - back) for back in range(4))), op)
            op.name, op.phase, op.forward_source = title.rpartition("::")[2], "backward", partner.source
            op.source, op.module = source or partner.source, partner.module
        return op

    def _node_op(self, node: fx.Node, name: str) -> Op:
        # A pass may add nodes that have no line. They are taken to finish what their input's line began.
        placed = next(filter(fx_meta.stack_text, _itself_then_inputs(node)), node)
        phase = fx_meta.tagged_phase(node) or ("backward" if dispatch.running_backward() else "forward")
        module = next((identity for identity, _ in fx_meta.module_stack(placed)), None)
        source = self._source_in(fx_meta.stack_text(placed))
        return self._add(Op(name, len(self.ops), phase, source, module, node=node))

    def _add(self, op: Op) -> Op:
        self.ops.append(op)
        return op

    def _on_probe(self, tensor: Tensor, number: int) -> None:
        source, reader = edge = self._edges[number]
        ops = self._probed.setdefault(source.graph, {})
        if edge in ops:  # the graph is being called again
            ops.clear()

        def op_of(node: fx.Node) -> Op:
            node = effects.producer_of(node)
            return ops.get(node) or ops.setdefault(node, self._node_op(node, fx_meta.op_name(node)))

        producer = op_of(source) if source.op == "call_function" else self._producer(tensor)
        if reader.op != "output":
            self._read(op := op_of(reader), self._value(tensor, producer))
            ops[edge] = op
        elif producer:
            self._write(producer, tensor)

    def _note_unread(self, nodes: list[fx.Node]) -> None:
        probed = set(self._edges)
        self.random_lines |= {
            self._source_in(fx_meta.stack_text(each)) for each in filter(effects.is_random, nodes)
        }
        for node in nodes:
            for each in node.all_input_nodes:
                if (each, node) not in probed and isinstance(value := fx_meta.value_of(each), Tensor):
                    self.unread.add((self._source_in(fx_meta.stack_text(node)), fx_meta.numel(value)))

    def _read(self, op: Op, value: Value) -> None:
        op.reads.append(value)
        value.readers.append(op)

    def _write(self, op: Op, tensor: Tensor) -> None:
        storage = tensor.untyped_storage().data_ptr()
        if op.is_view:
            self._producers.setdefault(storage, {})[_view_of(tensor)] = op
        else:
            self._producers[storage] = {None: op}

    def _producer(self, tensor: Tensor) -> Op | None:
        views = self._producers.get(tensor.untyped_storage().data_ptr(), {})
        return views.get(_view_of(tensor)) or views.get(None)

    def _value(self, tensor: Tensor, producer: Op | None) -> Value:
        with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
            value = replace(_summary(tensor.detach()), producer=producer)
        return self._values.setdefault((producer, value.shape, value.sums.tobytes()), value)


def _summary(tensor: Tensor) -> Value:
    shape, dtype = tensor.shape, tensor.dtype
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    limit = min(_MASKED, torch.finfo(dtype).max / 2) if dtype.is_floating_point else _MASKED
    wide = tensor.to(torch.float64 if dtype == torch.float64 else torch.float32)
    is_kept = wide.abs() < limit
    kept = torch.where(is_kept, wide, 0)
    totals = is_kept.sum(), wide.isnan().sum(), wide.isinf().sum(), kept.sum(), kept.norm(), kept.abs().max()
    count, nans, infinities, total, norm, largest = torch.stack([each.double() for each in totals]).tolist()
    mean = total / (count or 1)
    deviation = math.sqrt(max(norm**2 / (count or 1) - mean**2, 0))
    statistics = Statistics(mean, deviation, largest, int(nans), int(infinities), wide.numel())
    return Value(None, shape, signed_sums(kept, _SUMS)[0].numpy(), wide.numel() - int(count), statistics)


def _has_values(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0


def _view_of(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _itself_then_inputs(node: fx.Node) -> list[fx.Node]:
    unplaced = fx_meta.with_ancestors([node], lambda each: not fx_meta.stack_text(each))
    return [node, *(each for other in unplaced for each in other.all_input_nodes if each.op != "placeholder")]
