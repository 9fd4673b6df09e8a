"""Runs Triton kernels on CPU tensors in Triton's interpreter, also under torch.compile.

TRITON_INTERPRET=1 cannot do that: it makes kernels a type that Dynamo does not recognise.
"""

import functools
import importlib
import types
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.registry import lookup_backend
from torch.utils import _triton

from jointscope.internals.fx_meta import all_nodes, tensors_of
from jointscope.internals.listener import report_limitation
from jointscope.internals.patches import table
from jointscope.internals.patches.dynamo import backend_name
from jointscope.internals.triton_kernels import is_launch, triton_op_name

_VARIABLE_IS_SET = (
    "TRITON_INTERPRET=1 hides Triton kernels from Dynamo. Unset it and restart Python: "
    "jointscope interprets kernels on CPU tensors by itself."
)


def refuse_if_traced(files: Iterable[str]) -> None:
    """Raises a clear error if Dynamo, which compiled frames of `files`, has traced Triton's interpreter."""
    if any(Path(file).match("triton/runtime/interpreter.py") for file in files):
        raise RuntimeError(_VARIABLE_IS_SET) from None


def allow_cpu_kernels(stack: ExitStack) -> None:
    if not _triton.has_triton_package() or not table.TRITON_ON_CPU.is_available():
        return
    if importlib.import_module("triton").knobs.runtime.interpret:
        report_limitation(_VARIABLE_IS_SET)
    _interpret_cpu_launches(stack)
    _avoid_inductor(stack)
    if not torch.accelerator.is_available():
        _trace_without_a_driver(stack)


def _interpret_cpu_launches(stack: ExitStack) -> None:
    from triton.runtime import interpreter

    @functools.cache
    def interpreted(function: Any) -> Any:
        # The interpreter adds its own names to the function's globals, so it gets a copy.
        scope = dict(function.__globals__)
        copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        copy.__annotations__ = function.__annotations__
        return interpreter.InterpretedFunction(copy)

    def call_helper(original: Callable[..., Any], helper: Any, *args: Any, **kwargs: Any) -> Any:
        # InterpretedFunction.__call__ leaves these patches in place, which breaks later compiles.
        patches = interpreter._patch_lang(helper.fn)
        try:
            return interpreted(helper.fn).rewrite()(*args, **kwargs)
        finally:
            patches.restore()

    # A loop's bound is a one-element array, whose int() NumPy 2.4 refuses (triton-lang/triton#9171).
    def patch_tensors(original: Callable[..., None], tensor: Any, patches: Any) -> None:
        original(tensor, patches)
        patches.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def launch(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if not _all_on_cpu((*args, *kwargs.values())):
            return original(kernel, *args, **kwargs)
        if any(getattr(each, "is_meta", False) for each in (*args, *kwargs.values())):
            return None  # there is nothing to compute
        report_limitation(
            f"The Triton kernel {kernel.fn.__name__} got CPU tensors and ran in Triton's interpreter. "
            "Its behaviour on a GPU was not seen."
        )
        with ExitStack() as helpers:
            table.TRITON_ON_CPU.wrap(helpers, "__call__", call_helper)
            table.TRITON_ON_CPU.wrap(helpers, "_patch_lang_tensor", patch_tensors)
            try:
                return interpreted(kernel.fn).run(*args, **kwargs)
            except Exception as error:
                error.add_note(
                    f"{kernel.fn.__name__} got CPU tensors, and so ran in Triton's interpreter. That lacks "
                    "libdevice and inline assembly. If the kernel needs them, run it on a GPU."
                )
                raise

    def time_config(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
        # Autotuning needs a GPU. With equal times, it picks the first config.
        return [0.0] * 3 if _all_on_cpu((*args, *kwargs.values())) else original(tuner, *args, **kwargs)

    def autotune(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as scratch:
            # The cache's key has no device, so a later launch on a GPU would take that choice as tuned.
            if _all_on_cpu((*args, *kwargs.values())):
                table.TRITON_ON_CPU.assign(scratch, "cache", {}, instance=tuner)
                table.TRITON_ON_CPU.assign(scratch, "cache_results", False, instance=tuner)
            return original(tuner, *args, **kwargs)

    table.TRITON_ON_CPU.wrap(stack, "JITFunction.run", launch)
    table.TRITON_ON_CPU.wrap(stack, "Autotuner.run", autotune)
    table.TRITON_ON_CPU.wrap(stack, "_bench", time_config)


def _avoid_inductor(stack: ExitStack) -> None:
    def call_backend(original: Callable[..., Any], output: Any, module: fx.GraphModule, *args: Any) -> Any:
        with ExitStack() as swap:
            if backend_name(output) == "inductor" and _launches_on_cpu(module):
                report_limitation(
                    "Inductor cannot compile Triton kernels for CPU tensors, so the regions that have "
                    "them were compiled with aot_eager. Run on a GPU to see Inductor's code."
                )
                table.TRITON_ON_CPU.assign(swap, "compiler_fn", lookup_backend("aot_eager"), instance=output)
            return original(output, module, *args)

    table.TRITON_ON_CPU.wrap(stack, "call_user_compiler", call_backend)


def _trace_without_a_driver(stack: ExitStack) -> None:
    from triton.backends.compiler import GPUTarget
    from triton.runtime import KernelInterface

    def recognise_kernel(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        if not issubclass(type(value), KernelInterface):
            return original(builder, value)
        with ExitStack() as patches:
            table.TRITON_ON_CPU.assign(patches, "has_triton", lambda **options: True)
            return original(builder, value)

    # Torch finds the written arguments in the kernel's IR, which needs a target but no device.
    def generate_ir(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as patches:
            target = GPUTarget("cuda", 90, 32)
            table.TRITON_ON_CPU.assign(
                patches, "_active", types.SimpleNamespace(get_current_target=lambda: target)
            )
            return original(*args, **kwargs)

    table.TRITON_ON_CPU.wrap(stack, "_wrap", recognise_kernel)
    table.TRITON_ON_CPU.wrap(stack, "generate_ttir", generate_ir)


def _launches_on_cpu(module: fx.GraphModule) -> bool:
    launches = (node for node in all_nodes(module) if is_launch(node) or triton_op_name(node.target))
    return any(_all_on_cpu(tensors_of(*node.all_input_nodes), fake=True) for node in launches)


def _all_on_cpu(arguments: Any, fake: bool = False) -> bool:
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    if not fake and any(tensor.is_meta for tensor in tensors):
        return True
    # A GPU can read pinned memory.
    return bool(tensors) and all(tensor.is_cpu and (fake or not tensor.is_pinned()) for tensor in tensors)
