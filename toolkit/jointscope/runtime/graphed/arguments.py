"""Splits a call's arguments into tensors to copy and objects to use in place, and builds its cache key."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jointscope.fx import objects
from jointscope.fx.objects import SCALARS
from jointscope.fx.sources import argument_name
from jointscope.internals.graph_calls import Difference

Path = tuple[Any, ...]  # an argument's position or keyword, then the keys into its containers


class Arguments:
    """Calls with equal `key`s can share a recording. `static` has the ids of tensors that are not copied."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Container[int]) -> None:
        self.args = args
        self.kwargs = kwargs
        self._static = static
        self.copied: dict[Path, Tensor] = {}
        self.in_place: dict[Path, Any] = {}
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        self.key: dict[Path, Any] = {("grad mode",): torch.is_grad_enabled(), ("autocast",): autocast}
        for name, value in (*enumerate(args), *kwargs.items()):
            self._add((name,), value)

    def differences(self, older: dict[Path, Any], step: Callable[..., Any]) -> Iterator[Difference]:
        for path in dict.fromkeys((*self.key, *older)):
            then = older.get(path)
            now = self.key.get(path)
            name = name_of(path, step)
            shapes = [
                each[0] for each in (then, now) if isinstance(each, tuple) and isinstance(each[0], torch.Size)
            ]
            if len(set(shapes)) == 2 and len(shapes[0]) == len(shapes[1]):
                sizes = enumerate(zip(shapes[0], shapes[1], strict=True))
                yield from (Difference("size", name, at, pair) for at, pair in sizes if pair[0] != pair[1])
            elif then != now:
                yield Difference("moved" if isinstance(self.in_place.get(path), Tensor) else "value", name)

    def _add(self, path: Path, value: Any) -> None:
        is_input = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        if is_input and id(value) not in self._static:
            self.copied[path] = value
            self.key[path] = value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        elif isinstance(value, SCALARS):
            self.key[path] = type(value), value
        elif (members := objects.members(value)) or isinstance(value, list | tuple | dict):
            self.key[path] = (type(value),)
            for name, member in members.items():
                self._add((*path, name), member)
        else:
            self.in_place[path] = value
            self.key[path] = (id(value),)


def name_of(path: Path, step: Callable[..., Any]) -> str:
    first, *rest = path
    if isinstance(first, int):
        first = argument_name(getattr(step, "forward", step), first)
    return str(first) + "".join(f"[{key!r}]" for key in rest)
