"""How to break up ops that join a graph after the partition, and so miss the passes on the joint graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import inductor_prims
from torch._inductor.decomposition import select_decomp_table

aten = torch.ops.aten


def after_partition(backend: str) -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {getattr(aten.random, "from"): _random_from}
    if backend != "inductor":
        return table
    drawn = {getattr(aten, kind).default: functools.partial(_from_a_seed, kind) for kind in ("rand", "randn")}
    return {**select_decomp_table(), **drawn, **table}


def _from_a_seed(kind: str, size: Any, *, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    """Inductor has no kernel for these two until one of those passes has given them a seed."""
    seed = inductor_prims.lookup_seed(inductor_prims.seeds(1, device or torch.device("cpu")), 0)
    return inductor_prims.random(size, seed, kind).to(dtype or torch.get_default_dtype())


def _random_from(tensor: Tensor, low: int, high: int | None, generator: Any = None) -> Any:
    """The op behind `Tensor.random_` is named by a keyword, which FX prints as invalid Python."""
    if high is None or generator is not None:
        return NotImplemented
    return torch.randint(low, high, tensor.shape, dtype=tensor.dtype, device=tensor.device)
