"""`run.profile`: the time and the memory of one warm step, as numbers, tables and pictures."""

from jointscope.analysis import step_memory
from jointscope.model import profile
from jointscope.model.profile import MemoryRole


class Profile(profile.Profile):
    """Where one warm step spends its time and its memory."""

    @property
    def peak_bytes(self) -> int:
        """All that is allocated at the peak, with what was there before the step."""
        return step_memory.peak(self.allocations)[1]

    @property
    def at_peak(self) -> dict[MemoryRole, int]:
        """The bytes of each role at the peak."""
        return step_memory.peak_by_role(self.allocations)
