"""Reads autograd's stack of saved-tensor hooks, and traces a pack and unpack pair into an FX graph."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch._C import _autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard
from torch._inductor import inductor_prims
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

from jointscope.internals import autograd, effects, fx_meta, partitions
from jointscope.internals.patches import table
from jointscope.internals.patches.checkpoints import is_checkpoint_hook

aten = torch.ops.aten
Pair = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack, unpack

_innermost_hooks = functools.partial(_autograd._top_saved_tensors_default_hooks, True)
_NO_VALUES = "it needs the values in the tensor, which a compiler does not have"
_MARK = "jointscope_hook"
_SPARED = "jointscope_spared"


def active_hooks() -> Pair | None:
    """The user's hooks that eager would apply here. Those of activation checkpointing do not count."""
    pair: Pair | None = _innermost_hooks()
    return None if pair is None or is_checkpoint_hook(pair[0]) else pair


def is_in_checkpoint() -> bool:
    """Whether an eager activation checkpoint will run this code again, or is doing so."""
    pair: Pair | None = _innermost_hooks()
    return pair is not None and is_checkpoint_hook(pair[0])


@contextmanager
def hooks_disabled() -> Iterator[None]:
    """Pops the user's hooks, and the outer ones too, which would otherwise take their place."""
    pairs = []
    if active_hooks():
        while pair := _innermost_hooks():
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

    The edges from those nodes to the others are the tensors that pack returned, in any container.
    """
    try:  # hooks tell an activation from a parameter by its grad_fn
        return _trace(pair, value, backend, tensors_in, with_grad=value.is_floating_point())
    except AssertionError:  # a tensor subclass may assert that its parts agree on requires_grad
        return _trace(pair, value, backend, tensors_in, with_grad=False)


def _trace(
    pair: Pair, value: Tensor, backend: str, tensors_in: Callable[[Any], Iterable[Tensor]], with_grad: bool
) -> tuple[fx.GraphModule, set[fx.Node]]:
    pack_nodes: set[fx.Node] = set()

    def unwrap(tensor: Any) -> Any:
        if (parts := autograd.wrapped_tensors(tensor)) is not None:
            return [unwrap(part) for part in parts]
        torch._sync(tensor)
        return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor

    def round_trip(given: Tensor) -> Any:
        tracer: Any = proxy_tensor.get_proxy_mode()
        with FunctionalTensorMode():
            tensor = FunctionalTensor.to_functional(given)
            if with_grad:
                with torch.enable_grad():
                    tensor = aten.alias(tensor.requires_grad_())
            packed = pair[0](tensor)
            for each in tensors_in(packed):
                unwrap(each)
            pack_nodes.update(tracer.tracer.graph.nodes)
            unpacked = pair[1](packed)
            if type(unpacked) is Tensor:
                raise TypeError("tracing lost track of the tensor, as it does of a sparse one")
            if type(unpacked) is not FunctionalTensor:
                raise TypeError(f"unpack returned {type(unpacked).__name__}, and not a plain tensor")
            if torch._functionalize_has_data_mutation(tensor.elem):  # type: ignore[attr-defined]
                raise ValueError("it writes to the tensor that it is given")
            return unwrap(unpacked)

    mode = partitions.fake_mode()
    with ExitStack() as stack, mode, torch.no_grad(), enable_python_dispatcher():
        # A tensor that a hook reads becomes a constant.
        table.HOOK_CONSTANTS.assign(stack, "allow_non_fake_inputs", True, instance=mode)
        if mode.shape_env:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        try:
            module = proxy_tensor.make_fx(round_trip, _decompositions(backend))(value.detach())
        except (DataDependentOutputException, GuardOnDataDependentSymNode) as error:
            raise ValueError(_NO_VALUES) from error
    (given,) = module.graph.find_nodes(op="placeholder")
    for alias in module.graph.find_nodes(op="call_function", target=aten.alias.default):
        if alias.args[0] is given:
            alias.replace_all_uses_with(given)
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        if node.op == "call_function" and effects.short_name(node) in effects.DATA_DEPENDENT_OPS:
            raise ValueError(_NO_VALUES)
        layout = getattr(fx_meta.value_of(node), "layout", torch.strided)
        if backend == "inductor" and layout != torch.strided:
            raise ValueError("Inductor does not compile sparse tensors")
    return module, pack_nodes


def _decompositions(backend: str) -> dict[Any, Callable[..., Any]]:
    """A hook's ops enter the graphs after the partitioner, and so miss the joint graph's passes."""
    decompositions: dict[Any, Callable[..., Any]] = {}
    if backend == "inductor":
        decompositions |= select_decomp_table()
        for kind in ("rand", "randn"):
            decompositions[getattr(aten, kind).default] = functools.partial(_seeded_random, kind)
    return decompositions | {getattr(aten.random, "from"): _random_from}


def _seeded_random(kind: str, size: Any, *, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    """Inductor cannot lower rand or randn: it expects a joint pass to have replaced them like this."""
    seed = inductor_prims.lookup_seed(inductor_prims.seeds(1, device or torch.device("cpu")), 0)
    return inductor_prims.random(size, seed, kind).to(dtype or torch.get_default_dtype())


def _random_from(tensor: Tensor, low: int, high: int | None, generator: Any = None) -> Any:
    """FX prints the overload `aten.random.from` as invalid Python (pytorch/pytorch#151432)."""
    if high is None or generator is not None:
        return NotImplemented
    return torch.randint(low, high, tensor.shape, dtype=tensor.dtype, device=tensor.device)


def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor)


def real_tensors() -> AbstractContextManager[Any]:
    """Inside a compile, lets ops run on real tensors."""
    return _disable_current_modes()


def mark_spared(nodes: Iterable[fx.Node], reason: str) -> None:
    for node in nodes:
        node.meta[_SPARED] = reason


def why_spared(node: fx.Node) -> str | None:
    """Why a lossy hook left this saved tensor as it is."""
    return node.meta.get(_SPARED)


def mark(node: fx.Node, side: str, hook: str, tensor: str) -> None:
    node.meta[_MARK] = side, hook, tensor


def mark_of(node: fx.Node) -> tuple[Literal["pack", "unpack"], str, str] | None:
    """Whether pack or unpack made the node, the hook's name, and the saved tensor's name."""
    return node.meta.get(_MARK)
