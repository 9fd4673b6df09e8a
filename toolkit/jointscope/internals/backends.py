"""Runs torch's two backends with our passes and our executor in them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, Literal, cast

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
from jointscope.internals.allocations import Ledger
from jointscope.internals.fx_meta import value_of
from jointscope.internals.listener import GeneratedCode, Listener
from jointscope.internals.partitions import Partitioner
from jointscope.internals.patches import inductor
from jointscope.internals.patches.dynamo import current_compile_id
from jointscope.internals.patches.patching import wrap

Phase = Literal["forward", "backward"]
# Takes its arguments as a list, which it may empty to free them early.
Boxed = Callable[[list[Any]], Sequence[Any]]
NAMES = ("inductor", "aot_eager")


class Announce:
    """What js.compile tells whoever is recording. Each does nothing until `observe` wraps it."""

    @staticmethod
    def took_over(honours_streams: bool) -> None: ...

    @staticmethod
    def scheduled(module: fx.GraphModule, phase: Phase) -> None: ...

    @staticmethod
    def starting_over() -> None: ...

    @staticmethod
    def planned(plan: Any) -> None: ...


def observe(stack: ExitStack, listener: Listener) -> None:
    for event in ("took_over", "scheduled", "starting_over", "planned"):

        def report(original: Callable[..., None], *args: Any, event: str = event) -> None:
            getattr(listener, event)(current_compile_id(), *args)
            original(*args)

        wrap(stack, Announce, event, report)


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


def compile_plainly(backend: str, module: fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Any:
    if backend == "aot_eager":
        return debugging.aot_eager(module, inputs)
    return compile_fx.compile_fx(module, inputs, config_patches=settings)


class Codegen:
    """Compiles one forward or backward graph, whole or in pieces."""

    def __init__(
        self, backend: str, module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._compile = compile_fx.compile_fx_inner if backend == "inductor" else None
        self._module, self._inputs, self._options = module, inputs, options
        placeholders = module.graph.find_nodes(op="placeholder")
        self._examples = {node.name: example for node, example in zip(placeholders, inputs, strict=True)}

    def whole(self) -> Boxed:
        if self._compile is None:
            return uncompiled(self._module)
        return self._compile(self._module, self._inputs, **self._options)

    def piece(self, piece: fx.GraphModule) -> Boxed:
        if self._compile is None:
            return uncompiled(piece)
        examples = [
            self._examples.get(node.name, value_of(node)) for node in piece.graph.find_nodes(op="placeholder")
        ]
        # The next piece is compiled for the strides that the graph has, so Inductor may not choose others.
        output = piece.graph.output_node()
        output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
        # These positions are the whole graph's, and another stream may still be reading such a buffer.
        context = TracingContext.try_get()
        if context and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        options: Any = self._options | {"static_input_idxs": [], "cudagraphs": BoxedBool(False)}
        with TracingContext.report_output_strides():
            return self._compile(piece, examples, **options)


def compile_with(
    backend: str,
    module: fx.GraphModule,
    inputs: list[Any],
    settings: dict[str, Any],
    on_joint: Callable[[fx.GraphModule], bool],
    lower: Callable[[fx.GraphModule, Literal["forward", "backward", "inference"], Codegen], Boxed],
    partition: Partitioner,
) -> Any:
    """`on_joint` edits the joint graph, and returns whether torch must merge no more of its ops."""
    users_pass: Any = functorch_config.joint_custom_pass
    is_training, torchs = False, partitions.torchs_own(backend)

    def joint_pass(joint: fx.GraphModule, joint_inputs: Any) -> fx.GraphModule:
        nonlocal is_training
        is_training = True
        if users_pass:
            joint = users_pass(joint, joint_inputs)
        if on_joint(joint):
            stack.enter_context(functorch_config.patch(cse=False))
        return joint

    def cut(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        # The bodies of nested regions come before the joint pass.
        return (partition if is_training else torchs)(joint, *args, **kwargs)

    def inner(graph: fx.GraphModule, examples: Sequence[Any], **options: Any) -> Any:
        kind: Any = "backward" if options.get("is_backward") else "forward" if is_training else "inference"
        # Inductor pickles its settings for the key of a cache that is right for any partition.
        with inductor_config.patch(custom_partitioner_fn=None):
            compiled: Any = lower(graph, kind, Codegen(backend, graph, examples, options))
        compiled._boxed_call = True
        return compiled

    with ExitStack() as stack:
        # Neither our pass nor the streams are in that cache's key.
        caches: Any = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
        stack.enter_context(functorch_config.patch(joint_custom_pass=joint_pass, **caches))
        if backend == "aot_eager":
            return aot_autograd(
                fw_compiler=inner,
                bw_compiler=functools.partial(inner, is_backward=True),
                partition_fn=cut,
                keep_inference_input_mutations=True,
            )(module, inputs)
        stack.enter_context(inductor_config.patch(custom_partitioner_fn=partitions.ForInductor(cut)))
        return compile_fx.compile_fx(module, inputs, inner, config_patches=settings)


def compile_both_and_read(stack: ExitStack, backend: str) -> dict[Phase, Callable[[str], Ledger | None]]:
    """Inductor now compiles backward with forward. The result fills with readers of its allocations."""
    readers: dict[Phase, Callable[[str], Ledger | None]] = {}

    def generated(compile_id: str, code: GeneratedCode, read: Callable[[str], Ledger | None]) -> None:
        readers["backward" if code.is_backward else "forward"] = read

    inductor.observe(stack, cast(Listener, SimpleNamespace(generated=generated)))
    stack.enter_context(functorch_config.patch(force_non_lazy_backward_lowering=backend == "inductor"))
    # Or Inductor would hold on to a dead buffer until it needs another of that size.
    stack.enter_context(inductor_config.patch(allow_buffer_reuse=False))
    return readers


def uncompiled(module: fx.GraphModule) -> Boxed:
    return debugging.boxed_nop(fx.GraphModule(module, copy_of(module.graph)), [])


def copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def merge_equal_ops(module: fx.GraphModule, group_of: Callable[[fx.Node], Any]) -> None:
    """Torch's common subexpression elimination, but only among the nodes of one group."""
    if not functorch_config.cse:
        return
    # It compares arguments, so the group is one of them for a moment.
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.update_kwarg("jointscope_group", group_of(node))
    module.graph = fx_graph_cse(module.graph)
    for node in module.graph.nodes:
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "jointscope_group"}
    module.recompile()
