"""Keeps frame logs between runs, so that a run can show code that an earlier run compiled."""

from dataclasses import dataclass, field
from types import CodeType

from torch.utils.weak import WeakIdKeyDictionary

from jointscope.model.records import Source
from jointscope.record.frame_log import FrameLog

# Keyed by code objects, so an entry goes when Dynamo drops its code or the user their function.
by_rewritten_code = WeakIdKeyDictionary()  # -> (its log, all logs of that call, id of the entry point's code)
by_entry_code = WeakIdKeyDictionary()  # -> the logs of the last call that compiled anything
wrapped_before = WeakIdKeyDictionary()  # the modules that were compiled through Dynamo's `wrap_inline`


@dataclass
class EntryPoint:
    """A function or module that was given to `torch.compile`."""

    name: str
    source: Source | None
    code: CodeType | None
    reached_compiler: bool = False
    logs_of_this_call: list[FrameLog] = field(default_factory=list)
