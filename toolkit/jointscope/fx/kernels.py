"""Predicts which kernels a graph compiles to, how long each takes, and how much memory is live in each."""

from collections.abc import Collection

from torch import fx

from jointscope.internals import effects, fusion, fx_meta
from jointscope.measure.costs import Cost, CostModel


class Kernels:
    """`nodes[i]` has the ops of kernel i. With `fuses`, consecutive fusible ops count as one kernel."""

    def __init__(self, module: fx.GraphModule, costs: CostModel, fuses: bool) -> None:
        self._costs = costs
        self._fuses = fuses
        self._channels_last = fuses and fusion.uses_channels_last(module)
        self.nodes: list[list[fx.Node]] = []
        for node in module.graph.nodes:
            launches_nothing = effects.is_view(node) or effects.is_getitem(node)
            if node.op in ("call_function", "output") and not launches_nothing:
                if not (self.nodes and self.is_fused(node) and self.is_fused(self.nodes[-1][0])):
                    self.nodes.append([])
                self.nodes[-1].append(node)
        self.kernel_of = {node: at for at, nodes in enumerate(self.nodes) for node in nodes}
        self.reads = [
            dict.fromkeys(effects.base_of(source) for node in nodes for source in node.all_input_nodes)
            for nodes in self.nodes
        ]
        self.last_read = {tensor: at for at, tensors in enumerate(self.reads) for tensor in tensors}

    def is_fused(self, node: fx.Node) -> bool:
        return self._fuses and fusion.can_fuse(node)

    def nbytes(self, tensor: fx.Node) -> int:
        value = fx_meta.value_of(tensor)
        is_here = getattr(value, "device", None) == self._costs.device
        return fx_meta.storage_bytes(value) if is_here else 0

    def layout_copies(self) -> int:
        """The bytes of the channels-last copies that Inductor makes of convolutions' inputs and weights."""
        convolutions = (
            op for op in self.kernel_of if self._channels_last and effects.short_name(op) == "convolution"
        )
        given = {source for op in convolutions for source in op.all_input_nodes if source.op == "placeholder"}
        shapes = {source: list(map(fx_meta.size_hint, fx_meta.value_of(source).shape)) for source in given}
        return sum(self.nbytes(source) for source, shape in shapes.items() if max(shape[2:], default=1) > 1)

    def results(self, op: fx.Node) -> list[fx.Node]:
        return sorted(filter(effects.is_getitem, op.users)) or [op]

    def is_stored(self, tensor: fx.Node) -> bool:
        """Whether it is written to memory, not just to registers. Each fused kernel inlines its constants."""
        op = effects.producer_of(tensor)
        if not self.is_fused(op):
            return True
        last = self.last_read.get(tensor, 0)
        return last > self.kernel_of[op] and (
            bool(op.all_input_nodes) or not self.is_fused(self.nodes[last][0])
        )

    def is_benchmarked(self, op: fx.Node) -> bool:
        """Matmuls and the like are, and on a GPU unfused sums, whose workspace can exceed their input."""
        is_on_gpu = getattr(self._costs.device, "type", None) == "cuda"
        is_aten_sum = is_on_gpu and effects.short_name(op) in ("sum", "mean") and not self.is_fused(op)
        return effects.is_builtin(op) and (effects.is_compute_intensive(op) or is_aten_sum)

    def cost(self, ops: Collection[fx.Node], written: Collection[fx.Node]) -> Cost:
        """The seconds and the workspace of `ops` as one kernel."""
        heavy = next(filter(self.is_benchmarked, ops), None)
        outside = (tensor for tensor in tensors_read(ops) if effects.producer_of(tensor) not in ops)
        return self._costs.kernel(sum(map(self.nbytes, (*outside, *written))), heavy, self._channels_last)

    def made_by(self, ops: Collection[fx.Node]) -> list[fx.Node]:
        """The tensors that a kernel of these ops allocates."""
        tensors = (tensor for op in ops if not effects.mutated_inputs(op) for tensor in self.results(op))
        return list(filter(self.is_stored, tensors))

    def profile(
        self, last_read: dict[fx.Node, int], uncounted: Collection[fx.Node] = ()
    ) -> tuple[list[float], list[int], list[int]]:
        """For each kernel: its seconds, and the bytes of the graph's own tensors before it and during it."""
        seconds = []
        before = []
        during = []
        held = 0
        freed: list[list[int]] = [[] for _ in self.nodes]
        for at, ops in enumerate(self.nodes):
            made = self.made_by(ops)
            sizes = [0 if tensor in uncounted else self.nbytes(tensor) for tensor in made]
            time, workspace = self.cost(set(ops), made) if ops[0].op != "output" else (0.0, 0)
            # A fused kernel writes over an input of the same size that it is the last to read.
            reused = max({*sizes} & {*freed[at]}, default=0) if self.is_fused(ops[0]) else 0
            seconds.append(time)
            before.append(held)
            during.append(held + sum(sizes) + workspace - reused)
            for tensor, size in zip(made, sizes, strict=True):
                freed[max(at, last_read.get(tensor, at))].append(size)
            held += sum(sizes) - sum(freed[at])
        return seconds, before, during


def tensors_read(ops: Collection[fx.Node]) -> set[fx.Node]:
    """The base tensors that `ops` read, other than `ops` themselves."""
    return {effects.base_of(source) for op in ops for source in op.all_input_nodes}.difference(ops)
