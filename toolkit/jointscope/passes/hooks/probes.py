"""Runs the pointwise ops and reductions of an FX graph on small random tensors, called probes.

A probe stands for a node's value, whatever its real shape. It has one matrix for each of several trials,
which differ in the size of their numbers. Views change nothing, and a reduction runs along the rows.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import effects, fx_meta

_SCALES = (0.1, 1.0, 3.0, 10.0, 30.0)  # two trials at each
_SIDE = 64  # of a trial's square matrix
COPIES = {"convert_element_type", "_to_copy", "clone", "lift_fresh_copy", "flip", "rev"}
_SLICES = {"slice", "select", "getitem"}
_FILLS = {"zeros": 0.0, "zeros_like": 0.0, "new_zeros": 0.0, "ones": 1.0, "ones_like": 1.0, "new_ones": 1.0}


def random(node: fx.Node, is_gradient: bool) -> Any:
    """The probe of a node that cannot be run, such as an input or a matmul. Its name is the seed."""
    if effects.is_scalar(node):
        return fx_meta.size_hint(fx_meta.value_of(node)) or 2  # 0 stands for one that depends on data
    tensors = fx_meta.tensors_of(node)
    noise = _normal(node.name, 2, len(_SCALES), _SIDE, _SIDE)
    if tensors and not tensors[0].is_floating_point():
        flags = (noise > 0).flatten(0, 1)
        return (
            flags if tensors[0].dtype == torch.bool else flags.to(tensors[0].dtype) + 1
        )  # it may be a divisor
    if not is_gradient:
        # In half of the trials, all tensors are positive and nearly equal, as a prediction and its target
        # come to be. One element is almost zero, which shows a division by it.
        noise[1] = _normal("common", _SIDE).abs() * (1 + noise[1] / 10)
        noise[1, :, 0, 1] *= 1e-14
        noise *= noise.new_tensor(_SCALES).view(-1, 1, 1)
    return noise.flatten(0, 1)


def can_run(node: fx.Node) -> bool:
    name = effects.short_name(node)
    if effects.is_getitem(node):
        return True
    # Random numbers are never equal, so probes would miss that rounding breaks a tie.
    if not effects.is_builtin(node) or effects.is_random(node) or name in ("eq", "ne"):
        return False
    if any(each.is_complex() for each in fx_meta.tensors_of(node, *node.all_input_nodes)):
        return False
    # An integer that is made from a float, such as frexp's exponent, jumps too seldom for probes to show it.
    gives_integers = any(each.dtype in (torch.int32, torch.int64) for each in fx_meta.tensors_of(node))
    if gives_integers and any(each.is_floating_point() for each in fx_meta.tensors_of(*node.all_input_nodes)):
        return False
    if effects.is_reduction(node):
        return effects.named_arguments(node).get("dim") is not None
    is_elementwise_backward = name.endswith("_backward") and (
        len({str(each.shape) for each in fx_meta.tensors_of(node, *node.all_input_nodes)}) == 1
    )
    is_copy = name in COPIES or effects.is_view(node)
    return is_copy or is_elementwise_backward or effects.is_pointwise(node) or _fill_value(node) is not None


def run(node: fx.Node, probe_of: Callable[[fx.Node], Any]) -> Any:
    """The probe of a node that `can_run`, from those of its inputs."""
    name = effects.short_name(node)
    if (fill := _fill_value(node)) is not None:
        return torch.full((), fill, dtype=_probe_dtype(node), device="cpu")
    first = probe_of(node.all_input_nodes[0])
    if effects.is_view(node):
        # Two slices of one tensor have different numbers.
        return first.roll(_seed(node.name), -2) if name in _SLICES and first.dim() else first
    if effects.is_getitem(node):  # of an op that was not run, one probe stands for all results
        return first if isinstance(first, Tensor) else first[node.args[1]]
    if name in COPIES:
        return first.to(_probe_dtype(node))
    arguments: Any = dict(fx.node.map_arg(effects.named_arguments(node), probe_of))
    if name in ("add", "sub") and _would_cancel(node, arguments.get("self"), arguments.get("other")):
        arguments["other"] = arguments["other"].roll(1, -2)
    if effects.is_reduction(node):
        arguments["dim"] = -1 if isinstance(arguments["dim"], int) else [-1]
        arguments |= {} if "softmax" in name else {"keepdim": True}
    arguments |= {key: torch.float32 for key, each in arguments.items() if isinstance(each, torch.dtype)}
    return node.target(**arguments)  # type: ignore[operator]


def with_error(probe: Tensor, relative_errors: Tensor, seed: str) -> Tensor:
    """Adds noise of the given relative size to each trial."""
    size = relative_errors.view(-1, 1, 1) * probe.square().mean((1, 2), keepdim=True).sqrt()
    return probe + size * _normal(f"{seed} error", *probe.shape)


def relative_errors(got: Tensor, exact: Tensor) -> Tensor:
    """The L2 error of each trial, over the elements for which `exact` is finite. NaN if all those are 0."""
    got, exact = (each.double().where(exact.isfinite(), 0) for each in (got, exact))
    errors: Tensor = (got - exact).nan_to_num(torch.inf).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))
    return errors.float()


def _would_cancel(node: fx.Node, first: Any, second: Any) -> bool:
    """Whether two views of one tensor meet, as in `h - h.T`. Their probes are equal, but their values not."""
    are_probes = all(isinstance(each, Tensor) and each.dim() for each in (first, second))
    return are_probes and node.args[0] is not node.args[1] and torch.equal(first.abs(), second.abs())


def _fill_value(node: fx.Node) -> float | None:
    name, arguments = effects.short_name(node), effects.named_arguments(node)
    if name in ("full", "full_like", "new_full", "scalar_tensor"):
        fill = arguments.get("fill_value", arguments.get("s"))  # scalar_tensor calls it `s`
        return fill if isinstance(fill, int | float) else None
    return _FILLS.get(name)


def _probe_dtype(node: fx.Node) -> torch.dtype:
    tensor = fx_meta.tensors_of(node)[0]
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _normal(seed: str, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(_seed(seed))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())
