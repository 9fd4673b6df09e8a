"""Keeps frame logs between runs, so that a run can show code that an earlier run compiled."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType

from torch.utils.weak import WeakIdKeyDictionary

from jointscope.internals.listener import FrameStart
from jointscope.model.records import Source
from jointscope.record.frame_log import FrameLog

# Keyed by code objects, so an entry goes when Dynamo drops its code or the user their function.
by_rewritten_code = WeakIdKeyDictionary()  # -> (its log, all logs of that call, id of the entry point's code)
by_entry_code = WeakIdKeyDictionary()  # -> the logs of the last call that compiled anything
wrapped_before = WeakIdKeyDictionary()  # a wrapper's code -> whom it was compiled for


@dataclass
class EntryPoint:
    """A function or module that was given to `torch.compile`."""

    name: str
    source: Source | None
    code: CodeType | None
    reached_compiler: bool = False
    logs_of_this_call: list[FrameLog] = field(default_factory=list)


def is_first_use_of_shared_code(frame: FrameStart, wraps: Hashable) -> bool:
    """Whether a wrapper was compiled before, but only for other functions or modules than `wraps`.

    Dynamo reports that as a recompile, since it keeps its cache on the code object (pytorch/pytorch#163503).
    """
    if frame.compile_id.endswith("/0"):  # Dynamo's cache is empty, perhaps after a reset
        wrapped_before.pop(frame.code, None)
    earlier = wrapped_before.setdefault(frame.code, set())
    is_first = bool(earlier) and wraps not in earlier
    earlier.add(wraps)
    return is_first
