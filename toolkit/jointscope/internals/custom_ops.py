"""Tests a custom op against its schema and its fake, and finds the lines that declare them."""

import inspect
import re
from collections.abc import Iterator
from traceback import FrameSummary
from typing import Any, Literal

import torch
from torch import Tensor
from torch._dynamo.utils import clone_input
from torch._library import custom_ops, simple_registry
from torch._subclasses.fake_tensor import FakeTensorMode, MetadataMismatchError
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

Declaration = Literal["mutations", "aliasing", "fake", "autograd"]

# Torch's own. Some of them communicate, and must not be run again.
_BUILT_IN = re.compile(r"aten|prims?|profiler|_?c10d.*|_dtensor|fsdp|symm_mem|inductor|streams|jointscope")
_TESTS = ("test_schema", "test_faketensor", "test_autograd_registration")
_FAILED_ASSERTION = re.compile(r"(.*?)\s*Error in op: torch\.ops\.(\w+)\.(\w+)\.(\w+)", re.DOTALL)


def is_custom(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and not _BUILT_IN.fullmatch(op.namespace)


def copied(arguments: Any) -> Any:
    """With the same strides."""
    return pytree.tree_map_only(
        Tensor, lambda each: clone_input(each.detach()).requires_grad_(each.requires_grad), arguments
    )


def declares_a_write(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def violations(op: Any, args: Any, kwargs: Any) -> Iterator[tuple[Declaration, str]]:
    """Raises what `opcheck` ran into, if that says nothing about the op's declarations."""
    results: dict[str, Any] = torch.library.opcheck(
        op, args, kwargs, test_utils=_TESTS, raise_exception=False
    )
    schema, fake, autograd = (results[name] if results[name] != "SUCCESS" else None for name in _TESTS)
    if written := re.search(r"Argument (\w+) is not defined as mutable", str(schema)):
        yield "mutations", f"it writes to its argument {written[1]}, and does not declare that"
    elif re.search("alias|directly return inputs", str(schema)):
        yield "aliasing", "it returns a tensor that shares memory with an argument or another output"
        return
    elif schema:
        raise schema
    if "autograd kernel" in str(autograd):
        yield "autograd", "its output needs a gradient, but it has no autograd kernel"
    if isinstance(fake, TypeError | AttributeError | NameError):  # the real op has just taken these arguments
        yield "fake", f"the fake raises {type(fake).__name__}: {str(fake).rpartition('<locals>.')[2]}"
        return
    if fake and not isinstance(fake, MetadataMismatchError | AssertionError):
        raise fake
    # On torch 2.11, opcheck compares no strides on the CPU.
    if difference := _difference_from_fake(op, args, kwargs) or (fake and str(fake).partition("found ")[2]):
        yield "fake", difference


def _difference_from_fake(op: Any, args: Any, kwargs: Any) -> str | None:
    with torch.no_grad():
        real_args, real_kwargs = copied((args, kwargs))
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
            fake_args, fake_kwargs = pytree.tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
            fakes = pytree.tree_leaves(op(*fake_args, **fake_kwargs))
        reals = pytree.tree_leaves(op(*real_args, **real_kwargs))
    for at, pair in enumerate(zip(reals, fakes, strict=False)):
        if all(isinstance(each, Tensor) and each.layout == torch.strided for each in pair):
            real, fake = map(_metadata, pair)
            for name in real if all(type(size) is int for size in pair[1].shape) else ["dtype"]:
                if real[name] != fake[name]:
                    shown = (
                        [each.stride() for each in pair] if name == "strides" else (real[name], fake[name])
                    )
                    return f"output {at} has {name} {shown[0]}, and the fake says {shown[1]}"
    return None


def _metadata(tensor: Tensor) -> dict[str, Any]:
    sizes = [size if type(size) is int else 0 for size in tensor.shape]
    strides = [stride for size, stride in zip(sizes, tensor.stride(), strict=True) if size > 1 and all(sizes)]
    return {"dtype": tensor.dtype, "shape": tuple(sizes), "strides": strides}


def failed_on_fake(error: BaseException) -> tuple[Any, str] | None:
    """The custom op and the complaint, if Inductor's code found that a result is not as the fake said."""
    if isinstance(error, AssertionError) and (found := _FAILED_ASSERTION.match(str(error))):
        op = getattr(getattr(getattr(torch.ops, found[2]), found[3]), found[4])
        return (op, " ".join(found[1].split())) if is_custom(op) else None
    return None


def declared_at(op: Any, declaration: Declaration) -> list[FrameSummary]:
    """The line of `register_fake` or of `custom_op`, as a stack. It is empty for a schema in a string."""
    if definition := custom_ops.OPDEFS.get(op.name()):
        function = definition._abstract_fn if declaration == "fake" else None
        code = getattr(inspect.unwrap(function or definition._init_fn), "__code__", None)
        return [FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)] if code else []
    kernel = simple_registry.singleton.find(op.name()).fake_impl.kernel
    file, _, line = (kernel.source if kernel and declaration == "fake" else "").rpartition(":")
    return [FrameSummary(file, int(line), "<module>")] if line.isdigit() else []
