"""Makes meta tensors take the code paths that a GPU's take, wherever that changes what is allocated."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx
from torch._inductor.utils import get_donated_idxs
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from jointscope.internals.patches import table
from jointscope.internals.patches.dynamo import current_compile_id

aten = torch.ops.aten
# CUDA autocast's two main policies, for the ops that decide the dtype of large tensors.
_LOWER_PRECISION = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
)
_FLOAT32 = (
    *("softmax.int", "log_softmax.int", "layer_norm", "group_norm", "nll_loss", "mse_loss", "l1_loss"),
    *("binary_cross_entropy_with_logits", "pow.Tensor_Scalar", "exp", "log", "rsqrt", "softplus", "cumsum"),
    *("sum", "sum.dim_IntList"),
)


def act_as_a_gpu(stack: ExitStack) -> None:
    for name in ("_get_fused_kernels_supported_devices", "_get_foreach_kernels_supported_devices"):
        table.META_OPTIMIZERS.wrap(stack, name, lambda original: [*original(), "meta"])
    table.META_CHECKPOINTS.wrap(stack, "get_device", _device_of_random_state)
    table.META_AUTOCAST.wrap(stack, "__init__", _autocast_as_cuda)
    # Without a GPU, torch.autocast("cuda") would turn itself off.
    table.META_AUTOCAST.wrap(stack, "amp_definitely_not_available", lambda original: False)
    if not torch.cuda.is_available():
        table.META_AUTOCAST.wrap(stack, "is_bf16_supported", lambda original, *args, **kwargs: True)
    stack.callback(_clear_dispatch_caches)
    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for name in (*_LOWER_PRECISION, *_FLOAT32):
        kernel = functools.partial(_autocast, name, torch.library.get_kernel(f"aten::{name}", "AutogradMeta"))
        library.impl(name, kernel, "AutogradMeta", with_keyset=True)
    # While tracing, a composite op such as nll_loss gets no gradient if it has a Python meta kernel.
    for op in decomposition_table:
        if DispatchKey.Meta in op.py_kernels and _is_composite(op):
            stack.callback(op.py_kernels.__setitem__, DispatchKey.Meta, op.py_kernels.pop(DispatchKey.Meta))
    _clear_dispatch_caches()


def replace_inductor(stack: ExitStack, compile_graph: Callable[..., Any]) -> None:
    """Inductor fuses nothing on meta tensors. Its graph passes and its partitioner still run.

    `compile_graph` gets the graph, its compile id, its phase, and the positions of its donated inputs.
    """

    def compile_instead(original: Any, module: fx.GraphModule, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with V.set_fake_mode(detect_fake_mode(inputs)), torch.no_grad():
            compile_fx._recursive_post_grad_passes(module, is_inference=bool(kwargs.get("is_inference")))
        phase, donated = ("backward", get_donated_idxs()) if kwargs.get("is_backward") else ("forward", ())
        compiled = compile_graph(module, current_compile_id(), phase, donated or ())
        compiled._boxed_call = True
        return compiled

    # That pass replaces each meta output by an empty tensor, and so removes the whole graph.
    table.META_INDUCTOR.assign(stack, "joint_graph_constant_folding", False)
    # Else the pattern matcher skips every node.
    table.META_INDUCTOR.wrap(
        stack,
        "unsupported_input_tensor",
        lambda original, tensor, *rest: not tensor.is_meta and original(tensor, *rest),
    )
    table.META_INDUCTOR.wrap(stack, "_compile_fx_inner", compile_instead)


def _device_of_random_state(original: Callable[..., Any], *args: Any) -> Any:
    """The meta device has no random state for a checkpoint to save."""
    return "cpu" if (device := original(*args)) in (None, "meta") else device


def _autocast_as_cuda(original: Any, autocast: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    original(autocast, "cuda" if device_type == "meta" else device_type, *args, **kwargs)


def _is_composite(op: Any) -> bool:
    is_op = isinstance(op, torch._ops.OpOverload)
    return is_op and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _clear_dispatch_caches() -> None:
    for op in [*torch._ops.get_cached_ops()]:
        op._dispatch_cache.clear()


def _autocast(name: str, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if device := next((each for each in ("cuda", "cpu") if torch.is_autocast_enabled(each)), None):
        dtype = torch.get_autocast_dtype(device) if name in _LOWER_PRECISION else torch.float32

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize < 8 else tensor

        args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
    with torch._C._DisableAutocast():
        fused = _fused_attention(*args, **kwargs) if name == "scaled_dot_product_attention" else None
        return original.call_boxed(keys, *args, **kwargs) if fused is None else fused


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """None where a GPU too falls back to the math kernel, which stores the attention weights."""
    if query.dim() != 4 or query.itemsize > 4:
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    given = query, key, value, attn_mask, torch.is_grad_enabled(), dropout_p, is_causal
    if query.itemsize == 2 and not (attn_mask is not None and attn_mask.requires_grad):
        return aten._scaled_dot_product_cudnn_attention(*given, scale=scale)[0]
    if query.shape[1] == key.shape[1]:
        return aten._scaled_dot_product_efficient_attention(*given, scale=scale)[0]
    return None
