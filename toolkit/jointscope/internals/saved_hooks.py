"""Autograd's stack of saved-tensor hooks, and the tracing of a pair of them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch._C import _autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from jointscope.internals import autograd, decompositions, effects, fx_meta, partitions
from jointscope.internals.patches import table
from jointscope.internals.patches.checkpoints import is_checkpoints

Pair = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_innermost = functools.partial(_autograd._top_saved_tensors_default_hooks, True)
_NO_VALUES = "it needs the values in the tensor, which a compiler does not have"
_MARK = "jointscope_hook"


def active_hooks() -> Pair | None:
    """The user's pair that eager would apply here. A checkpoint's is part of how it runs, and so stays."""
    pair: Pair | None = _innermost()
    return None if pair is None or is_checkpoints(pair[0]) else pair


@contextmanager
def hooks_disabled() -> Iterator[None]:
    """Outer pairs too, which would otherwise take the place of the innermost."""
    pairs = []
    if active_hooks():
        while pair := _innermost():
            pairs.append(pair)
            _autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(pairs):
            _autograd._push_saved_tensors_default_hooks(*pair)


def recompile_unless(holds: Callable[[], bool], condition: str) -> None:
    """Adds a guard to the frame that is being compiled."""

    def saved_tensor_hooks(builder: Any, guard: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda frame: holds(), [condition], guard.user_stack)

    install_guard(Guard(GlobalStateSource(), saved_tensor_hooks))


def trace_round_trip(
    pair: Pair, value: Tensor, backend: str, tensors_in: Callable[[Any], Iterable[Tensor]]
) -> tuple[fx.GraphModule, set[fx.Node]]:
    """One functional graph of `unpack(pack(value))`, and the nodes that pack made.

    What crosses between those and the rest is what pack returned, in whatever it was wrapped.
    """
    try:  # hooks tell an activation from a parameter by its history
        return _trace(pair, value, backend, tensors_in, with_history=value.is_floating_point())
    except AssertionError:  # and subclasses may refuse one part with a history and one without
        return _trace(pair, value, backend, tensors_in, with_history=False)


def _trace(
    pair: Pair, value: Tensor, backend: str, tensors_in: Callable[[Any], Iterable[Tensor]], with_history: bool
) -> tuple[fx.GraphModule, set[fx.Node]]:
    packing: set[fx.Node] = set()

    def settled(tensor: Any) -> Any:
        if (parts := autograd.wrapped_tensors(tensor)) is not None:
            return [settled(part) for part in parts]
        torch._sync(tensor)
        return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor

    def round_trip(given: Tensor) -> Any:
        tracer: Any = proxy_tensor.get_proxy_mode()
        with FunctionalTensorMode():
            tensor = FunctionalTensor.to_functional(given)
            if with_history:
                with torch.enable_grad():
                    tensor = torch.ops.aten.alias(tensor.requires_grad_())
            packed = pair[0](tensor)
            for each in tensors_in(packed):
                settled(each)
            packing.update(tracer.tracer.graph.nodes)
            unpacked = pair[1](packed)
            if type(unpacked) is Tensor:
                raise TypeError("tracing lost track of the tensor, as it does of a sparse one")
            if type(unpacked) is not FunctionalTensor:
                raise TypeError(f"unpack returned {type(unpacked).__name__}, and not a plain tensor")
            if torch._functionalize_has_data_mutation(tensor.elem):  # type: ignore[attr-defined]
                raise ValueError("it writes to the tensor that it is given")
            return settled(unpacked)

    mode = partitions.fake_mode()
    with ExitStack() as stack, mode, torch.no_grad(), enable_python_dispatcher():
        # A tensor that a hook reads becomes a constant.
        table.HOOK_CONSTANTS.assign(stack, "allow_non_fake_inputs", True, instance=mode)
        if mode.shape_env:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        try:
            module = proxy_tensor.make_fx(round_trip, decompositions.after_partition(backend))(value.detach())
        except (DataDependentOutputException, GuardOnDataDependentSymNode) as error:
            raise ValueError(_NO_VALUES) from error
    (given,) = module.graph.find_nodes(op="placeholder")
    for alias in module.graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default):
        if alias.args[0] is given:
            alias.replace_all_uses_with(given)
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        if node.op == "call_function" and effects.short_name(node) in effects.DATA_DEPENDENT_OPS:
            raise ValueError(_NO_VALUES)
        layout = getattr(fx_meta.value_of(node), "layout", torch.strided)
        if backend == "inductor" and layout != torch.strided:
            raise ValueError("Inductor does not compile sparse tensors")
    return module, packing


def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor)


def mark(node: fx.Node, side: str, hook: str, tensor: str) -> None:
    node.meta[_MARK] = side, hook, tensor


def mark_of(node: fx.Node) -> tuple[Literal["pack", "unpack"], str, str] | None:
    """A node's side, the hook's name, and the saved tensor's."""
    return node.meta.get(_MARK)
