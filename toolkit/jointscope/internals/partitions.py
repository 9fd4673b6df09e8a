"""What AOTAutograd tells a partitioner, and what it expects of the two graphs that come back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch._functorch import partitioners
from torch._functorch._aot_autograd import descriptors
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._prims import rng_prims
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental._backward_state import BackwardState

from jointscope.internals import effects, fx_meta
from jointscope.internals.patches import table

Partitioner = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]

fake_mode: Callable[[], Any] = detect_fake_mode
run_and_save_rng_state = rng_prims.run_and_save_rng_state
run_with_rng_state = rng_prims.run_with_rng_state
_UNCHECKED_VERSION = "saved_tensor_with_no_vc_check"


class InductorPartitioner(CustomPartitionerFn):
    """Inductor calls this after its own passes on the joint graph."""

    def __init__(self, partition: Partitioner) -> None:
        self._partition = partition

    def __call__(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        options.pop("compiler", None)  # torch's default_partition has no such parameter
        return self._partition(joint, inputs, **options)

    def uuid(self) -> str:
        return "jointscope"  # no cache is in use while this is set


def default_partitioner(backend: str) -> Partitioner:
    configured: Any = inductor_config.custom_partitioner_fn if backend == "inductor" else None
    return configured or partitioners.min_cut_rematerialization_partition


@contextmanager
def budget(share: float) -> Iterator[None]:
    with ExitStack() as stack:
        table.BUDGETS.assign(stack, "activation_memory_budget", share)
        yield


def checkpoint_policy(node: fx.Node) -> Literal["save", "recompute"] | None:
    """What activation checkpointing asks for the result of a forward op, if anything."""
    node = effects.producer_of(node)
    policy = getattr(node.meta.get("recompute"), "name", None)
    if policy is None or is_input_mutation(node):
        return None
    return "recompute" if policy.endswith("RECOMPUTE") else "save"


def checkpoint_of(node: fx.Node) -> int | None:
    return effects.producer_of(node).meta.get("ac_graph_id")


def is_input_mutation(node: fx.Node) -> bool:
    """The only mutation in a functional graph: the final `copy_` of an input's new value."""
    has_fixed_phase = str(node.meta.get("partitioner_tag")).startswith("must_be")
    return has_fixed_phase and bool(effects.mutated_inputs(node))


def mutated_placeholders(forward: fx.Graph) -> set[fx.Node]:
    """The inputs that have new values once forward is over, whether it or torch writes those back."""
    changed = {effects.base_of(each) for node in forward.nodes for each in effects.mutated_inputs(node)}
    mutated = [getattr(each, "mutated_input", None) for each in forward.output_node().meta.get("desc") or ()]
    positions = {fx_meta.position_in(each) for each in mutated if each}
    return changed | {
        node for node in forward.find_nodes(op="placeholder") if fx_meta.input_position(node) in positions
    }


def is_impure(node: fx.Node) -> bool:
    """Whether running it twice would do more than running it once. Random numbers are left aside."""
    return bool(effects.mutated_inputs(node)) or effects.short_name(node) in ("with_effects", "_print")


def must_run(node: fx.Node) -> bool:
    return is_impure(node) or node.is_impure()


def draws_random_numbers(node: fx.Node) -> bool:
    is_attention = "attention" in effects.short_name(node)  # tagged as random even without dropout
    return effects.is_random(node) and (
        not is_attention or bool(effects.named_arguments(node).get("dropout_p"))
    )


def cannot_be_recomputed(node: fx.Node) -> bool:
    """It makes the seeds of other ops, has a data-dependent size, or has random ops in a subgraph."""
    inner_nodes = (each for body in fx_meta.subgraphs_of(node) for each in fx_meta.all_nodes(body))
    return (
        effects.short_name(node).startswith("inductor_seed")
        or fx_meta.depends_on_data(node)
        or any(map(draws_random_numbers, inner_nodes))
    )


def random_state_like(node: fx.Node) -> Tensor:
    tensors = fx_meta.tensors_of(node)
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        state = torch.cuda.get_rng_state() if tensors[0].is_cuda else torch.get_rng_state()
    with fake_mode():
        return torch.empty(state.shape, dtype=state.dtype, device="cpu")


def is_backward_only_input(node: fx.Node) -> bool:
    return fx_meta.is_tangent(node) or (node.op == "placeholder" and str(node.target).startswith("bwd_"))


def is_backward_state(node: fx.Node) -> bool:
    return isinstance(fx_meta.value_of(node), BackwardState)


def saved_sort_key(node: fx.Node) -> int:
    """Sort key for saved values: `save_for_backward` tensors, tensors set on ctx, objects, scalars."""
    if isinstance(fx_meta.value_of(node), Tensor):
        return int(bool(node.meta.get(_UNCHECKED_VERSION)))
    return 3 if effects.is_scalar(node) else 2


def describe_saved(saved: Sequence[fx.Node]) -> list[Any]:
    kinds = descriptors.SavedForBackwardsAOTOutput, descriptors.SavedForBackwardsNoVcCheckAOTOutput
    return [kinds[saved_sort_key(node) == 1](at) for at, node in enumerate(saved)]


def size_symbols(nodes: Iterable[fx.Node], forward: fx.Graph) -> list[fx.Node]:
    """The forward nodes that stand for the symbols in the shapes of `nodes`. Inductor needs each of them."""
    bindings = symbolic_shapes.find_symbol_binding_fx_nodes(forward)
    values = [value for value in map(fx_meta.value_of, nodes) if isinstance(value, Tensor | torch.SymInt)]
    symbols = {symbol for value in values for symbol in symbolic_shapes.free_symbols(value)}
    return [bindings[symbol] for symbol in sorted(symbols & bindings.keys(), key=str)]
