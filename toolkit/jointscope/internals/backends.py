"""Runs Inductor or aot_eager with js.compile's joint pass, partitioner and graph compiler plugged in."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo.backends import debugging
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import TracingContext
from torch._inductor import compile_fx, scheduler
from torch._inductor import config as inductor_config
from torch._inductor.utils import BoxedBool

from jointscope.internals import partitions
from jointscope.internals.fx_meta import size_hint, value_of
from jointscope.internals.listener import GeneratedCode, Listener
from jointscope.internals.partitions import Partitioner
from jointscope.internals.patches import inductor, table
from jointscope.model.memory import Allocations
from jointscope.model.records import Phase

# Takes its arguments as a list, which it may empty to free them early.
BoxedFn = Callable[[list[Any]], Sequence[Any]]
NAMES = ("inductor", "aot_eager")


def honours_streams(backend: str) -> bool | None:
    """Whether one of torch's backends switches streams. None for one that we do not know."""
    if backend == "inductor":
        return hasattr(scheduler.Scheduler, "_populate_stream_assignments")
    return False if backend in ("eager", "aot_eager") else None


def inductor_settings(
    mode: str | None, options: dict[str, Any] | None, dynamic: bool | None
) -> dict[str, Any]:
    """Raises as torch.compile does for an unknown mode or option."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, dynamic).config)


def uses_cuda_graphs(settings: dict[str, Any]) -> bool:
    return bool(settings.get("triton.cudagraphs", inductor_config.triton.cudagraphs))


def compile_default(backend: str, module: fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Any:
    if backend == "aot_eager":
        return debugging.aot_eager(module, inputs)
    return compile_fx.compile_fx(module, inputs, config_patches=settings)


class Codegen:
    """Compiles one forward or backward graph: whole, or in pieces that each run on one stream."""

    def __init__(
        self, backend: str, module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._uses_inductor = backend == "inductor"
        self._module = module
        self._inputs = inputs
        self._options = options
        placeholders = module.graph.find_nodes(op="placeholder")
        self._examples = {node.name: example for node, example in zip(placeholders, inputs, strict=True)}

    @property
    def uses_trees(self) -> bool:
        return bool(self._options.get("cudagraphs"))

    def whole(self, wrap: Callable[[BoxedFn], BoxedFn] | None = None) -> BoxedFn:
        """What `wrap` makes of the code runs in its place, and is what cudagraph trees record."""
        if not self._uses_inductor:
            return wrap(uncompiled(self._module)) if wrap else uncompiled(self._module)
        unused = [wrap] if wrap else []
        with ExitStack() as stack:
            if wrap:
                _donate_nothing(stack)
            if wrap and self.uses_trees:
                table.STREAMS_IN_TREES.assign(stack, "graph_partition", False)
                table.STREAMS_IN_TREES.wrap(
                    stack,
                    "cudagraphify",
                    lambda record, code, *args, **kwargs: record(unused.pop()(code), *args, **kwargs),
                )
            compiled: BoxedFn = compile_fx.compile_fx_inner(self._module, self._inputs, **self._options)
        return unused[0](compiled) if unused else compiled

    def in_trees(self, code: BoxedFn) -> BoxedFn:
        """`code` runs in place of the whole graph, so backward must not expect the latter's strides."""
        with TracingContext.report_output_strides():
            return self.whole(lambda _: code)

    def piece(self, piece: fx.GraphModule) -> BoxedFn:
        if not self._uses_inductor:
            return uncompiled(piece)
        examples = [
            self._examples.get(node.name, value_of(node)) for node in piece.graph.find_nodes(op="placeholder")
        ]
        # The views between pieces suit the strides that the graph has, so Inductor may not choose others.
        output = piece.graph.output_node()
        returned: Any = output.args[0]
        output.meta["user_visible_output_idxs"] = list(range(len(returned)))
        options: Any = self._options | {"static_input_idxs": [], "cudagraphs": BoxedBool(False)}
        results = [(node.name, value_of(node)) for node in returned]
        with (
            TracingContext.report_output_strides() as strides,
            inductor_config.patch("triton.cudagraphs", False),
            ExitStack() as stack,
        ):
            _donate_nothing(stack)
            compiled: BoxedFn = compile_fx.compile_fx_inner(piece, examples, **options)
        # They differ from the graph's if forward saved its tensors in another layout, such as channels-last.
        for (name, value), stride in zip(results, strides or (), strict=False):
            if stride and list(map(size_hint, stride)) != list(map(size_hint, value.stride())):
                self._examples[name] = value.new_empty_strided(value.shape, stride)
        return compiled


def _donate_nothing(stack: ExitStack) -> None:
    """Backward may not overwrite a saved tensor: another stream, or a trial's next round, may read it."""
    context = TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []
    # FxGraphCache's key omits the donations, so a hit could be torch.compile's code for the same graph.
    settings: Any = torch.compiler.config
    stack.enter_context(settings.patch(cache_key_tag=f"{settings.cache_key_tag} no donation"))


def compile_with(
    backend: str,
    module: fx.GraphModule,
    inputs: list[Any],
    settings: dict[str, Any],
    on_joint: Callable[[fx.GraphModule], bool],
    lower: Callable[[fx.GraphModule, Literal["forward", "backward", "inference"], Codegen], BoxedFn],
    partition: Partitioner,
) -> Any:
    """`on_joint` edits the joint graph, and returns whether to turn off torch's CSE for it."""
    user_pass: Any = functorch_config.joint_custom_pass
    default_partition = partitions.default_partitioner(backend)
    is_training = False
    ours = [partition]

    def joint_pass(joint: fx.GraphModule, joint_inputs: Any) -> fx.GraphModule:
        nonlocal is_training
        is_training = True
        if user_pass:
            joint = user_pass(joint, joint_inputs)
        if on_joint(joint):
            table.CUSTOM_PASSES.assign(stack, "cse", False)
        return joint

    def partition_fn(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        # Subgraphs of `nested_compile_region` are partitioned before the joint pass, and by torch.
        return (ours[0] if is_training else default_partition)(joint, *args, **kwargs)

    def compile_graph(graph: fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
        kind: Any = "backward" if options.get("is_backward") else "forward" if is_training else "inference"
        # FxGraphCache pickles Inductor's config for its key, and its entries suit any partitioner.
        with ExitStack() as patches:
            table.CUSTOM_PASSES.assign(patches, "custom_partitioner_fn", None)
            compiled: Any = lower(graph, kind, Codegen(backend, graph, examples, options))
        compiled._boxed_call = True
        return compiled

    with ExitStack() as stack:
        stack.callback(ours.clear)  # the compiled graph keeps partition_fn, and ours holds this call's inputs
        table.CUSTOM_PASSES.assign(stack, "joint_custom_pass", joint_pass)
        # AOTAutogradCache's key has neither that pass nor the streams, so a hit would skip them.
        table.CUSTOM_PASSES.assign(stack, "enable_autograd_cache", False)
        table.CUSTOM_PASSES.assign(stack, "enable_remote_autograd_cache", False)
        if backend == "aot_eager":
            return aot_autograd(
                fw_compiler=compile_graph,
                bw_compiler=functools.partial(compile_graph, is_backward=True),
                partition_fn=partition_fn,
                keep_inference_input_mutations=True,
            )(module, inputs)
        table.CUSTOM_PASSES.assign(
            stack, "custom_partitioner_fn", partitions.InductorPartitioner(partition_fn)
        )
        return compile_fx.compile_fx(module, inputs, compile_graph, config_patches=settings)


def inductor_config_hash() -> bytes:
    return inductor_config.get_hash()


def follow_memory_plan(stack: ExitStack) -> None:
    """While `stack` is open, Inductor compiles backward with forward, and frees each buffer when it can."""
    table.PLAN_SETTINGS.assign(stack, "force_non_lazy_backward_lowering", True)
    # With reuse, Inductor holds on to a dead buffer until it needs another of that size.
    table.PLAN_SETTINGS.assign(stack, "allow_buffer_reuse", False)


class AllocationReader(Listener):
    """Reads the allocations in the code that Inductor generates."""

    def __init__(self) -> None:
        self.allocations: dict[Phase, Callable[[str], Allocations | None]] = {}  # each takes a device

    def read_during(self, stack: ExitStack) -> None:
        inductor.observe(stack, self)

    def on_inductor_code(self, code: GeneratedCode, read: Callable[[str], Allocations | None]) -> None:
        self.allocations["backward" if code.is_backward else "forward"] = read


def uncompiled(module: fx.GraphModule) -> BoxedFn:
    copy = fx.Graph()
    copy.output(copy.graph_copy(module.graph, {}))
    return debugging.boxed_nop(fx.GraphModule(module, copy), [])


def cse_within_groups(module: fx.GraphModule, group_of: Callable[[fx.Node], Any]) -> None:
    """Torch's common subexpression elimination, but only among the nodes of one group."""
    if not functorch_config.cse:
        return
    # fx_graph_cse merges nodes with equal arguments, so a temporary kwarg keeps the groups apart.
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.update_kwarg("jointscope_group", group_of(node))
    module.graph = fx_graph_cse(module.graph)
    for node in module.graph.nodes:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "jointscope_group"}
    module.recompile()
