"""Follows the calls of planned regions from their forward until backward begins."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jointscope.internals import autograd
from jointscope.internals.patches import patching

Graph = Callable[..., Sequence[Any]]


class OpenCalls:
    """One pass. It holds the calls' autograd nodes weakly, since a forward may never get its backward."""

    def __init__(self) -> None:
        self.has_backward = False
        self._nodes: list[weakref.ref[Any]] = []

    @property
    def is_over(self) -> bool:
        return self.has_backward or all(node() is None for node in self._nodes)

    def run(self, graph: Graph, args: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """Returns the outputs, and their autograd node or None."""
        first_number = autograd.next_sequence_number()
        outputs = graph(*args)
        if (node := autograd.compiled_node(outputs, first_number)) is not None:
            node.register_prehook(self._on_backward)
            self._nodes.append(weakref.ref(node))
        return outputs, node

    def _on_backward(self, gradients: Any) -> None:
        self.has_backward = True

    patching.never_compile(_on_backward)
