"""The guards of a captured step: the values and tensor addresses that it depends on, checked at each call."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from jointscope.fx import objects
from jointscope.internals.graph_calls import Difference
from jointscope.runtime.graphed.slots import Dependencies, Slot

_LAYOUT = operator.attrgetter("shape", "requires_grad")


class Snapshot:
    """Every tensor reachable from `roots`, and every slot (item, attribute or variable) on the way."""

    def __init__(self, roots: list[tuple[str, Any]]) -> None:
        self.found = Dependencies(roots)
        tensors = list(self.found.tensors.values())
        self._watch_slots(list(self.found.slots.values()))
        self._watch_tensors(tensors)
        # A kernel takes a CPU scalar tensor by value, so the graph has that value baked in.
        self._numbers = [
            (name, each, each.item()) for name, each in tensors if each.is_cpu and each.numel() == 1
        ]

    def also_watch(self, tensors: Iterable[Tensor]) -> None:
        more = [
            ("a tensor that the step reads", each) for each in tensors if id(each) not in self.found.tensors
        ]
        self._watch_tensors([*zip(self._names, self._tensors, strict=True), *more])

    def ignore_what_changed_since(self, earlier: "Snapshot") -> None:
        changed = {place for place, slot in earlier.found.slots.items() if slot.has_changed()}
        self._watch_slots([slot for place, slot in self.found.slots.items() if place not in changed])

    def is_valid(self) -> bool:
        try:
            is_same = all(map(operator.is_, map(operator.getitem, self._owners, self._keys), self._values))
        except (LookupError, ValueError):
            return False
        return (
            (is_same or not any(map(Slot.has_changed, self._slots)))
            and self._placements() == self._placed
            and all(tensor.item() == number for _, tensor, number in self._numbers)
        )

    def differences(self) -> Iterator[Difference]:
        for slot in filter(Slot.has_changed, self._slots):
            yield Difference("moved" if isinstance(slot.value, Tensor) else "value", slot.name)
        before, now = (zip(*placements, strict=True) for placements in (self._placed, self._placements()))
        for name, one, other in zip(self._names, before, now, strict=True):
            if one != other:
                yield Difference("moved" if one[0] != other[0] else "value", name)
        yield from (
            Difference("value", name) for name, each, number in self._numbers if each.item() != number
        )

    def undo_step(self) -> tuple[list[str], list[str]]:
        """Restores the tensors and hyperparameters that the step reassigned in Python, and names them.

        Its other changes are no longer guarded. The second list names those to numbers, such as counters.
        """
        changed = list(filter(Slot.has_changed, self._slots))
        self._watch_slots([slot for slot in self._slots if not slot.has_changed()])
        names = []
        numbers = []
        for slot in changed:
            if slot.is_hyperparameter or list(objects.tensors_in((slot.value, slot.now()))):
                slot.owner[slot.key] = slot.value
                names.append(slot.name)
            elif isinstance(slot.value, int | float) and slot.key != "length":
                numbers.append(slot.name)
        for name, tensor, alias in zip(self._names, self._tensors, self._aliases, strict=True):
            if tensor.data_ptr() != alias.data_ptr():
                tensor.data = alias
                names.append(name)
        return names, numbers

    def _watch_slots(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._owners = [slot.owner for slot in slots]
        self._keys = [slot.key for slot in slots]
        self._values = [slot.value for slot in slots]

    def _watch_tensors(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._names = [name for name, _ in tensors]
        self._tensors = [tensor for _, tensor in tensors]
        # While these live, nothing else can get the memory that the graph points to.
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._placed = self._placements()

    def _placements(self) -> list[list[Any]]:
        return [list(map(read, self._tensors)) for read in (Tensor.data_ptr, Tensor.stride, _LAYOUT)]
