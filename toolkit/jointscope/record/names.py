"""The user's names for their modules, parameters and buffers, the same in every frame."""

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


class Names:
    def __init__(self) -> None:
        self._roots: list[tuple[weakref.ref[nn.Module], str]] = []

    def learn(self, value: Any, prefix: str = "") -> None:
        """A module keeps the name that it was first seen under."""
        if issubclass(type(value), nn.Module):
            module = uncompiled(value)
            if all(root() is not module for root, _ in self._roots):
                self._roots.append((weakref.ref(module), prefix))

    def learn_frame(self, frame: FrameStart, target: Any = None) -> None:
        for module in (*frame.calling_modules, target):
            self.learn(module)
        for name, value in frame.variables.items():
            self.learn(value, "" if name == "self" else name)

    def by_id(self) -> dict[int, Name]:
        names: dict[int, Name] = {}
        for reference, prefix in self._roots:
            root = reference()
            if root is None or id(root) in names:
                continue
            for path, module in root.named_modules(prefix=prefix):
                names.setdefault(id(module), Name(_plain(path) or type(root).__name__, "module"))
            for path, parameter in root.named_parameters(prefix):
                names.setdefault(id(parameter), Name(_plain(path), "parameter"))
            for path, buffer in root.named_buffers(prefix):
                names.setdefault(id(buffer), Name(_plain(path), "buffer"))
        return names


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")
