"""Remembers what was recorded, so that code which is still compiled shows up in a later run."""

import functools
import inspect
import traceback
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from jointscope.fx.sources import definition, user_source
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


def entry_code(target: Any) -> CodeType | None:
    return getattr(_function(target), "__code__", None)


def describe_entry(target: Any) -> Entry:
    function = _function(target)
    written = getattr(inspect.unwrap(function), "__code__", None)
    if isinstance(target, nn.Module):
        name = type(target).__name__
    else:
        name = (function.__qualname__ if written else function.__name__).rpartition("<locals>.")[2]
    source = definition(written) if written else user_source(traceback.extract_stack())
    return Entry(name, source, entry_code(target))


def _function(target: Any) -> Any:
    if isinstance(target, functools.partial):
        return _function(target.func)
    if isinstance(target, nn.Module):
        return target.forward
    return target if inspect.isroutine(target) else type(target).__call__
