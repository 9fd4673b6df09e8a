"""Follows the storages of meta tensors as a step makes and frees them. Time counts allocations."""

import re
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from jointscope.fx.kernels import Kernels
from jointscope.fx.objects import tensors_in
from jointscope.fx.sources import is_users, source_at, source_in_trace
from jointscope.internals import autograd, dispatch, effects, fx_meta
from jointscope.internals.patches import calls
from jointscope.measure.costs import CostModel
from jointscope.model.profile import MemoryRole
from jointscope.model.records import Phase, Source

# These write to memory in any order, so no later op can take their result from a register.
_SCATTERS = re.compile(r"(_unsafe_)?index_put|scatter")


@dataclass(eq=False)
class Storage:
    nbytes: int
    start: float
    end: float | None = None
    role: MemoryRole = "temporary"
    owner: int | None = None  # the id of its module, or of its parameter
    source: Source | None = None
    node: tuple[str, Phase, str] | None = None  # its region's compile id, its graph and its name


class Storages:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.all: list[Storage] = []
        self._alive: dict[int, Storage] = {}
        self._parameters = parameters
        self._time = 0.0
        self._backward = -1
        self._freed: list[Storage] = []

    def restart(self) -> None:
        """Forgets the past. What is alive now was there before the step."""
        self.all, self._time = list(self._alive.values()), 0.0
        for each in self.all:
            each.start = 0.0
            each.role = "other" if each.role in ("temporary", "saved", "output") else each.role

    def add(self, values: Any) -> list[Storage]:
        """Returns the storages that are new."""
        self._notice_backward()
        made = []
        for key, storage in _storages(values):
            if key not in self._alive:
                self._time += 1
                made.append(self._alive.setdefault(key, Storage(storage.nbytes(), self._time)))
                weakref.finalize(storage, self._free, key).atexit = False
        self.all += made
        return made

    def add_eager(self, result: Any) -> None:
        if not (made := self.add(result)):
            return
        frames = list(traceback.walk_stack(sys._getframe(1)))
        lines = ((frame.f_code, line) for frame, line in frames if is_users(frame.f_code.co_filename))
        source = next((source_at(code.co_filename, line, code.co_name) for code, line in lines), None)
        owner = next(map(id, reversed(calls.calling_modules())), None)
        for each in made:
            each.owner, each.source = owner, source

    def label(self, values: Any, role: MemoryRole, owner: Tensor | None = None) -> None:
        self.add(values)
        for key, _ in _storages(values):
            storage = self._alive[key]
            if owner is not None:
                storage.role, storage.owner = role, id(owner)
            elif storage.role in ("temporary", "saved"):
                storage.role = role

    def run_graph(
        self, module: fx.GraphModule, compile_id: str, phase: Phase, donated: Collection[int]
    ) -> Callable[[list[Any]], Any]:
        """A boxed function for `module`, which counts only what Inductor's kernels would write to memory."""
        kernels = Kernels(module, CostModel(), fuses=True)
        following = {after[0]: ops for ops, after in zip(kernels.nodes, kernels.nodes[1:], strict=False)}
        last_user = {source: node for node in module.graph.nodes for source in (node, *node.all_input_nodes)}

        def finish(
            ops: list[fx.Node], values: dict[fx.Node, Any], dead: list[fx.Node], lent: set[Storage]
        ) -> None:
            made = []
            is_fused = kernels.is_fused(ops[0])
            for op in ops:
                in_registers = is_fused and not _SCATTERS.match(effects.short_name(op))
                for result in filter(kernels.is_stored, kernels.results(op)) if in_registers else [op]:
                    for storage in self.add(values.get(result)):
                        storage.node = compile_id, phase, result.name
                        storage.source = source_in_trace(fx_meta.stack_text(op))
                        made.append(storage)
            self._freed = []
            while dead:
                del values[dead.pop()]
            # A fused kernel writes over an input of the same size that it is the last to read.
            for freed in [each for each in self._freed if is_fused and each not in lent and each not in made]:
                if reuses := next((each for each in made if each.nbytes == freed.nbytes), None):
                    freed.end = reuses.start
                    made.remove(reuses)

        def run(inputs: list[Any]) -> Any:
            interpreter, dead = fx.Interpreter(module), list[fx.Node]()
            values = interpreter.env
            values.update(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
            kept = [each for at, each in enumerate(inputs) if at not in donated]
            lent = {self._alive[key] for key, _ in _storages(kept) if key in self._alive}
            kept.clear()
            inputs.clear()
            self._notice_backward()
            with dispatch.unobserved():
                for node in module.graph.nodes:
                    if node in following:
                        finish(following[node], values, dead, lent)
                    if node not in values:
                        values[node] = interpreter.run_node(node)
                    if values[node] is None and effects.short_name(node).startswith("_foreach_"):
                        # Inductor made it work in place, and still reads its results.
                        values[node] = interpreter.map_nodes_to_values(node.args[0], node)
                    dead += (each for each in (node, *node.all_input_nodes) if last_user[each] is node)
            outputs = values[node]
            values.clear()
            return outputs

        return run

    def _notice_backward(self) -> None:
        if (running := dispatch.backward_id()) in (-1, self._backward):
            return
        self._backward = running
        for each in self._alive.values():
            each.role = "saved" if each.role == "temporary" else each.role
        dispatch.after_backward(self._label_gradients)

    def _label_gradients(self) -> None:
        for parameter in self._parameters:
            self.label(parameter.grad, "gradient", parameter)

    def _free(self, key: int) -> None:
        storage = self._alive.pop(key)
        storage.end = self._time + 1
        self._freed.append(storage)


def _storages(values: Any) -> Iterable[tuple[int, Any]]:
    for tensor in tensors_in(values):
        if (inner := autograd.wrapped_tensors(tensor)) is not None:
            yield from _storages(inner)
        elif tensor.is_meta and not tensor.is_sparse and type(tensor) in (Tensor, nn.Parameter):
            yield id(storage := tensor.untyped_storage()), storage
