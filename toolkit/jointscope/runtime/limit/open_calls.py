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
        self.lost: list[object] = []  # an entry for each call whose node has been freed
        self._nodes: list[weakref.ref[Any]] = []

    @property
    def is_abandoned(self) -> bool:
        return not self.has_backward and all(node() is None for node in self._nodes)

    @property
    def is_over(self) -> bool:
        """In a loop without backward, each forward begins while the result of the last is still alive."""
        has_lost_first = not self._nodes or self._nodes[0]() is None
        return self.has_backward or has_lost_first or 2 * len(self.lost) > len(self._nodes)

    def run(self, graph: Graph, args: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """Returns the outputs, and their autograd node or None."""
        first_number = autograd.next_sequence_number()
        outputs = graph(*args)
        if (node := autograd.compiled_node(outputs, first_number)) is not None:
            node.register_prehook(self._on_backward)
            self._nodes.append(weakref.ref(node, self.lost.append))
        return outputs, node

    def _on_backward(self, gradients: Any) -> None:
        self.has_backward = True

    patching.never_compile(_on_backward)
