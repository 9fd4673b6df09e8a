"""What `memory=` and `pinned=` come to on a device."""

import os
from dataclasses import dataclass

import torch

from jointscope.measure.memory import capacity
from jointscope.model.text import byte_size

# Of a GPU, the rest is left to the CUDA context and to what the allocator has reserved but not handed out.
_ALLOCATABLE = 0.8
_ALLOCATABLE_IF_EXPANDABLE = 0.92  # expandable segments hardly fragment
_PINNABLE = 1 / 4  # of the host's memory, for all its ranks together


@dataclass(frozen=True)
class Setting:
    """Either `nbytes` or `share` is zero."""

    nbytes: int
    share: float
    pinned: int | None

    def bytes_on(self, device: torch.device) -> int:
        whole = capacity(device)
        if self.nbytes and (self.nbytes <= whole or device.type != "cuda"):
            return self.nbytes
        return int((self.share or 1) * whole * (_allocatable_share() if device.type == "cuda" else 1))

    @property
    def pinned_bytes(self) -> int:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return int(_PINNABLE * capacity(torch.device("cpu")) / ranks) if self.pinned is None else self.pinned

    def __str__(self) -> str:
        pinned = "" if self.pinned is None else f" with pinned={byte_size(self.pinned)}"
        return f"memory={byte_size(self.nbytes) if self.nbytes else f'{100 * self.share:g}%'}{pinned}"


def _allocatable_share() -> float:
    is_expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    return _ALLOCATABLE_IF_EXPANDABLE if is_expandable else _ALLOCATABLE
