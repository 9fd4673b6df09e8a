"""Remembers what was recorded, so that code which is still compiled shows up in a later run."""

from dataclasses import dataclass, field
from types import CodeType

from torch.utils.weak import WeakIdKeyDictionary

from jointscope.model.records import Source
from jointscope.record.draft import Draft

# Keyed by code objects, so an entry goes when Dynamo drops its code or the user their function.
by_rewritten_code = WeakIdKeyDictionary()  # -> (its draft, the drafts of that call, id of the entry's code)
by_entry_code = WeakIdKeyDictionary()  # -> the drafts of the last call that compiled any
wrapped_before = WeakIdKeyDictionary()  # the modules that were compiled through torch's shared frame


@dataclass
class Entry:
    """A function or module that was given to `torch.compile`."""

    name: str
    source: Source | None
    code: CodeType | None
    reached_compiler: bool = False
    drafts_of_this_call: list[Draft] = field(default_factory=list)
