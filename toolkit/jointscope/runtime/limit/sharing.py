"""Gives all that is compiled with `memory=` on one device the same `Limit`, and refuses a second value."""

import gc
import weakref
from typing import Any

import torch

from jointscope.internals.patches.isolation import memory_limits
from jointscope.runtime.limit.limit import Limit
from jointscope.runtime.limit.setting import Setting

# For each result of js.compile that is still in use: its setting, and the id of what it compiles.
_claims: weakref.WeakKeyDictionary[Any, tuple[Setting, int]] = weakref.WeakKeyDictionary()


def claim(setting: Setting, fn: Any, compiled: Any) -> None:
    """A later `js.compile` of the same function or module replaces the earlier, as when a cell runs again."""
    original = id(getattr(fn, "__self__", None) or getattr(fn, "__code__", fn))
    for earlier in [each for each, (_, its) in _claims.items() if its == original]:
        del _claims[earlier]
    _claims[compiled] = setting, original
    for limit in memory_limits.values():
        limit.is_outdated = True  # the step may now have other regions, or more calls


def limit_on(device: torch.device, setting: Setting) -> Limit:
    limit: Limit | None = memory_limits.get(device)
    if limit and limit.setting != setting and (limit.is_in_pass or _is_claimed(limit)):
        limit.close()
        raise ValueError(
            f"{setting} differs from {limit.setting}, with which other code on {device} is compiled. All "
            "of it shares one limit, for the whole step. Pass the same value everywhere, or delete what was "
            "compiled before."
        )
    if limit is None or limit.setting != setting or (limit.is_outdated and not limit.is_in_pass):
        if limit:
            limit.close()
        limit = memory_limits[device] = Limit(setting, device)
    return limit


def limit_to_compile_for(device: torch.device, setting: Setting) -> Limit:
    """It raises nothing, which Dynamo would wrap, and changes nothing: the graph may have no backward."""
    limit: Limit | None = memory_limits.get(device)
    is_current = limit and limit.setting == setting and (limit.is_in_pass or not limit.is_outdated)
    return limit if limit and is_current else Limit(setting, device)


def _is_claimed(limit: Limit) -> bool:
    """A limit that was refused does not count, since the error's traceback keeps its code alive."""
    if limit.has_refused:
        return False
    gc.collect()
    return any(setting == limit.setting for setting, _ in _claims.values())
