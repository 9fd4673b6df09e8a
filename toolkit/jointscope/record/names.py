"""Gives modules, parameters and buffers their qualified names, the same in every Dynamo frame."""

import weakref
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from jointscope.internals.listener import FrameStart
from jointscope.internals.patches.calls import uncompiled


@dataclass(frozen=True)
class Name:
    text: str
    kind: Literal["module", "parameter", "buffer", "input"]
    class_name: str = ""  # of a module


class QualifiedNames:
    def __init__(self) -> None:
        self._roots: list[tuple[weakref.ref[nn.Module], str]] = []

    def add(self, value: Any, prefix: str = "") -> None:
        """Adds `value` if it is a module. A module keeps the name that it was first seen under."""
        if issubclass(type(value), nn.Module):
            module = uncompiled(value)
            if all(root() is not module for root, _ in self._roots):
                self._roots.append((weakref.ref(module), prefix))

    def add_frame(self, frame: FrameStart, target: Any = None) -> None:
        for module in (*frame.calling_modules, target):
            self.add(module)
        for name, value in frame.variables.items():
            self.add(value, "" if name == "self" else name)

    def roots(self) -> list[nn.Module]:
        return [root for reference, _ in self._roots if (root := reference()) is not None]

    def by_id(self) -> dict[int, Name]:
        names: dict[int, Name] = {}
        for reference, prefix in self._roots:
            root = reference()
            if root is None or id(root) in names:
                continue
            for path, module in root.named_modules(prefix=prefix):
                text = without_orig_mod(path) or type(root).__name__
                names.setdefault(id(module), Name(text, "module", type(module).__name__))
            for path, parameter in root.named_parameters(prefix):
                names.setdefault(id(parameter), Name(without_orig_mod(path), "parameter"))
            for path, buffer in root.named_buffers(prefix):
                names.setdefault(id(buffer), Name(without_orig_mod(path), "buffer"))
        return names


def module_paths(modules: dict[str, nn.Module], names: dict[int, Name]) -> dict[str, tuple[str, str]]:
    """For each name of a submodule, the nearest of these variables and the path from that."""
    found = [
        (names[id(each)].text, variable, without_orig_mod(path))
        for variable, module in modules.items()
        for path, each in module.named_modules()
        if id(each) in names
    ]
    return {name: (variable, path) for name, variable, path in sorted(found, key=lambda each: -len(each[2]))}


def without_orig_mod(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")
