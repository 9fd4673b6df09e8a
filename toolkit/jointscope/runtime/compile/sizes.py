"""With dynamic shapes: the sizes to plan for, and for `peak=` a guard that keeps larger inputs out."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from jointscope.internals import fx_meta

Shapes = dict[str, tuple[int, ...]]  # by the name of a graph's input


class Sizes:
    """`seen` has the inputs' shapes of each earlier plan of the frame. `guard` adds this one's."""

    def __init__(self, module: fx.GraphModule, seen: list[Shapes]) -> None:
        self._tensors = fx_meta.tensors_of(*fx_meta.all_nodes(module))
        inputs = {
            node.name: tensor.shape
            for node in module.graph.find_nodes(op="placeholder")
            for tensor in fx_meta.tensors_of(node)
        }
        self._symbols = fx_meta.size_symbols(module.graph, self._tensors)
        present = {symbol: fx_meta.size_hint(size) for symbol, size in self._symbols.items()}
        earlier = [present | _values_in(shapes, inputs) for shapes in seen]
        larger = (each for each in earlier if all(each[symbol] >= size for symbol, size in present.items()))
        self._planned = max((present, *larger), key=lambda each: math.prod(each.values()))
        self._seen = seen
        self._shapes = {name: tuple(map(fx_meta.size_hint, shape)) for name, shape in inputs.items()}

    @property
    def planned(self) -> tuple[int, ...]:
        return tuple(self._planned.values())

    def grow_to(self, sizes: Sequence[int]) -> None:
        """Plans for no less than these, which are in the order of `planned`."""
        self._planned |= {
            key: max(old, new) for (key, old), new in zip(self._planned.items(), sizes, strict=False)
        }

    def places_in(self, module: fx.GraphModule) -> list[int]:
        """For each of `planned`, the argument that gives it. Dynamo passes each dynamic size as a number."""
        symbols = [
            fx_meta.symbol_of(fx_meta.value_of(each)) for each in module.graph.find_nodes(op="placeholder")
        ]
        return [symbols.index(symbol) for symbol in self._planned if symbol in symbols]

    def assumed(self) -> AbstractContextManager[None]:
        return fx_meta.assuming_sizes(self._planned)

    def guard(self, headroom: float) -> None:
        """Makes Dynamo recompile for inputs that may need over `headroom` times the planned memory."""
        self._seen.append(self._shapes)
        if not self._symbols:
            return
        with self.assumed():
            before = list(map(fx_meta.numel, self._tensors))
        with fx_meta.assuming_sizes({symbol: 2 * size for symbol, size in self._planned.items()}):
            growths = [
                fx_meta.numel(each) / size for each, size in zip(self._tensors, before, strict=True) if size
            ]
        # Attention may hide a matrix of scores, whose degree is one more than that of any visible tensor.
        degree = 1 + math.log2(max([2, *growths]))
        for symbol, size in self._planned.items():
            bool(self._symbols[symbol] <= int(size * headroom ** (1 / degree)))  # asking adds the guard

    def guard_refusal(self) -> None:
        """A smaller input may fit where this one did not."""
        for size in self._symbols.values():
            bool(size >= fx_meta.size_hint(size))


def _values_in(shapes: Shapes, inputs: dict[str, torch.Size]) -> dict[Any, int]:
    return {
        symbol: value
        for name, shape in inputs.items()
        if len(shapes.get(name, ())) == len(shape)
        for size, value in zip(shape, shapes.get(name, ()), strict=True)
        if (symbol := fx_meta.symbol_of(size)) is not None
    }
