"""Describes a forward and a backward graph as a `Problem` for the memory planner's solver."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch import fx

from jointscope.fx.kernels import Kernels
from jointscope.fx.sources import line_of
from jointscope.internals import effects, fx_meta, partitions, triton_kernels
from jointscope.internals.saved_hooks import Pair
from jointscope.measure.costs import CostModel
from jointscope.passes.chunking.heads import stretch_of
from jointscope.passes.hooks import inlining
from jointscope.passes.hooks.precision import Tolerance
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.plan import loops
from jointscope.passes.plan.hoisting import hoist
from jointscope.passes.plan.problem import Loop, Problem, Stage, Value

# Below this share of what is saved, or of the largest tensor, a tensor is simply kept.
_SHARE_OF_ALL = 1 / 1500
_SHARE_OF_LARGEST = 1 / 64
# A small tensor that the partitioner does not save may still be kept to recompute from. The solver does not
# count that memory, so for those tensors the threshold is this share of the usual one.
_UNSAVED_SHARE = 1 / 4


class ProblemBuilder:
    """Value i of `problem` is the large results of `ops[i]`, which running `recipes[i]` recomputes.

    `pairs` are saved-tensor hooks that the plan may compress with. Building may reorder backward's ops.
    """

    def __init__(self, graphs: PartitionedGraphs, backend: str, pairs: Sequence[Pair]) -> None:
        if unsized := next(filter(fx_meta.has_size_from_data, graphs.forward.graph.nodes), None):
            warnings.warn(
                f"A size{line_of(unsized)} depends on the values in a tensor. The plan counts such "
                "tensors as empty, so the step can go over its limit. Pad or mask to a fixed size instead.",
                stacklevel=1,
            )
        self.graphs = graphs
        self._backend = backend
        self._pairs = pairs
        self._costs = CostModel(fx_meta.device_of(graphs.forward.graph))
        self._fuses = fuses = backend == "inductor"
        hoist(Kernels(graphs.backward, self._costs, fuses))
        self.forward = Kernels(graphs.forward, self._costs, fuses)
        self.backward = Kernels(graphs.backward, self._costs, fuses)
        self._views = graphs.by_storage()
        self._tolerance = Tolerance(graphs)
        self._saved = {effects.base_of(node) for node in graphs.saved_to_placeholder}
        self._outputs = {effects.base_of(node) for node in graphs.outputs if isinstance(node, fx.Node)}
        self._mutated_inputs = partitions.mutated_placeholders(graphs.forward.graph)
        self.origins = {placeholder: node for node, placeholder in graphs.saved_to_placeholder.items()}
        written = {
            effects.base_of(each) for node in self.backward.kernel_of for each in effects.mutated_inputs(node)
        }
        self._fixed = (self._saved & self._outputs) | {
            effects.base_of(self.origins.get(each, each)) for each in written
        }
        sizes = [self.forward.nbytes(tensor) for tensor in self._saved if tensor.op == "call_function"]
        self._small = min(_SHARE_OF_ALL * sum(sizes), _SHARE_OF_LARGEST * max(sizes, default=0))
        self.results = {
            op: found for op in self.forward.kernel_of if (found := list(self._large_results(op)))
        }
        self.ops = list(self.results)
        self.position = {tensor: at for at, op in enumerate(self.ops) for tensor in self.results[op]}
        self.recipes = [self._recipe(op) for op in self.ops]
        self.stages: list[list[fx.Node]] = []  # the nodes of each
        self.loops: list[fx.Node] = []  # the chunked ops
        self.problem = self._problem()

    def value_index(self, node: fx.Node) -> int | None:
        """The index of the Value that backward's `node` is, or is a view of."""
        origin = self.origins.get(effects.base_of(node))
        return None if origin is None else self.position.get(effects.base_of(origin))

    def without(self, outputs: Iterable[fx.Node]) -> Problem:
        """The problem if the caller frees these outputs before backward."""
        freed = sum(map(self.forward.nbytes, outputs))
        stages = [
            Stage(each.seconds, each.before - freed, each.first - freed, max(0, each.rest - freed))
            for each in self.problem.stages
        ]
        return replace(self.problem, stages=stages, freed_bytes=freed)

    def is_always_recomputed(self, node: fx.Node) -> bool:
        """Whether forward's `node` is a view or a fused intermediate, and so is never saved."""
        if effects.is_view(node) or effects.short_name(node) == "inductor_lookup_seed":
            return True
        op = effects.producer_of(node)
        is_saved_as_is = node in self.position or node in self._fixed or effects.is_scalar(node)
        if op.op != "call_function" or is_saved_as_is or not self.forward.is_fused(op):
            return False
        # A tuple cannot be saved, only its members.
        return self._is_large(node) or isinstance(fx_meta.value_of(node), tuple | list)

    def _is_large(self, tensor: fx.Node) -> bool:
        return self.forward.nbytes(tensor) > self._small * (1 if tensor in self._saved else _UNSAVED_SHARE)

    def _packed_size(self, tensor: fx.Node) -> int | None:
        if not self._pairs or tensor not in self._views:
            return None
        if self._tolerance.allowed(self._pairs, self._views[tensor]) != list(self._pairs):
            return None
        return inlining.packed_size(tensor, self._pairs, self._backend)

    def _large_results(self, op: fx.Node) -> Iterator[fx.Node]:
        if op.op == "output" or effects.mutated_inputs(op):
            return
        can_recompute = self._can_recompute(op)
        for tensor in self.forward.results(op):
            if tensor in self._outputs and not can_recompute:
                continue  # a value with an output in it is never kept, and backward may need the others
            is_stored = self.forward.is_stored(tensor) or not can_recompute
            if is_stored and tensor not in self._fixed and self._is_large(tensor):
                yield tensor

    def _can_recompute(self, op: fx.Node) -> bool:
        is_barred = (
            partitions.is_impure(op)
            or effects.is_collective(op)
            or effects.has_hidden_effects(op)
            or partitions.draws_random_numbers(op)
            or partitions.cannot_be_recomputed(op)
            or partitions.checkpoint_policy(op) == "save"
            or any(effects.base_of(source) in self._mutated_inputs for source in op.all_input_nodes)
        )
        return not is_barred and (
            effects.is_builtin(op)
            or triton_kernels.is_repeatable_launch(op)
            or (effects.is_custom_op(op) and self._costs.is_repeatable(op))
        )

    def _recipe(self, op: fx.Node) -> list[fx.Node] | None:
        """The nodes that backward runs to recompute `op`, or None if it cannot."""
        found = fx_meta.with_ancestors([op], self.is_always_recomputed)
        ops = (node for node in found if not effects.is_getitem(node))
        # The caller may write to an output. A large one is a value, which is then never kept.
        sources = {effects.base_of(source) for node in found for source in node.all_input_nodes} - set(found)
        is_exposed = any(
            each not in self._saved and each not in self.position for each in sources & self._outputs
        )
        return found if all(map(self._can_recompute, ops)) and not is_exposed else None

    def _problem(self) -> Problem:
        # Memory is counted as if nothing were saved, so reads by the output node are left out.
        end = len(self.forward.nodes) - 1
        last_use = {tensor: at for at, reads in enumerate(self.forward.reads[:end]) for tensor in reads}
        small = {each for each in self._saved if each not in self.position and each.op == "call_function"}
        self.last_forward_use = last_use | dict.fromkeys(self._outputs | small, end)
        seconds, _, during = self.forward.profile(self.last_forward_use)
        values = [self._value(at, last_use) for at in range(len(self.ops))]
        tangents = filter(fx_meta.is_tangent, self.graphs.backward.graph.find_nodes(op="placeholder"))
        self.held = [
            *(each for each in sorted(self._outputs | small) if each.op == "call_function"),
            *tangents,
        ]
        copies = self.forward.layout_copies()
        held = copies + sum(map(self.forward.nbytes, self.held))
        stages: list[Stage] = []
        for nodes, reads, time, before, now in zip(
            self.backward.nodes,
            self.backward.reads,
            *self.backward.profile(self.backward.last_read),
            strict=True,
        ):
            read = {at for at in map(self.value_index, reads) if at is not None}
            if read or not stages:
                for at in read:
                    values[at].reads.append(len(stages))
                stages.append(Stage(0.0, held + before, held + now, 0))
                self.stages.append([])
            else:
                stages[-1].rest = max(stages[-1].rest, held + now)
            stages[-1].seconds += time
            self.stages[-1] += nodes
        found = list(self._loops(seconds, stages))
        return Problem(values, stages, [copies + each for each in during], seconds, found)

    def _loops(self, forward_seconds: list[float], stages: list[Stage]) -> Iterator[Loop]:
        """Also adds to these times what each chunked op would take whole."""
        for in_backward, groups in ((False, self.forward.nodes), (True, self.stages)):
            for at, op in ((at, op) for at, nodes in enumerate(groups) for op in nodes):
                if stretch := stretch_of(op):
                    seconds, options = loops.costs(op, stretch, self._costs, self._fuses)
                    if in_backward:
                        stages[at].seconds += seconds
                    else:
                        forward_seconds[at] += seconds
                    self.loops.append(op)
                    yield Loop(in_backward, at, options)

    def _value(self, at: int, last_use: dict[fx.Node, int]) -> Value:
        op = self.ops[at]
        recipe = self.recipes[at]
        costs = self._costs
        results = self.results[op]
        made = self.forward.kernel_of[op]
        nbytes = sum(map(self.forward.nbytes, results))
        last = max(last_use.get(each, made) for each in results)
        value = Value(nbytes, max(last, made))
        if self._outputs.intersection(results):  # the caller may write to it
            value.keep_seconds = None
        elif last <= made and self.forward.is_fused(op):  # only saving it makes the kernel write it out
            value.keep_seconds = nbytes / costs.bytes_per_second
        if recipe:
            ops = {node for node in recipe if not effects.is_view(node)}
            value.recompute_seconds, value.workspace = self.forward.cost(ops, results)
            if effects.is_custom_op(op):
                value.recompute_seconds, value.workspace = costs.kernel(2 * nbytes, op)
            sources = (source for node in recipe for source in node.all_input_nodes)
            value.sources = tuple(sorted({self.position[each] for each in sources if each in self.position}))
        value.copy_seconds = costs.copy_seconds(nbytes)
        if None not in (packed := list(map(self._packed_size, results))):
            value.packed_bytes = sum(filter(None, packed))
            value.pack_seconds = 2 * costs.kernel(nbytes + value.packed_bytes).seconds
        feeders = tuple(fx_meta.stack_text(self.ops[source]) for source in value.sources)
        value.signature = fx_meta.stack_text(op), fx_meta.op_name(op), nbytes, feeders
        return value
