"""Reads from a compiled frame's guards which modules its graph calls, and what it assumes about them."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.utils import orig_code_map

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Dynamo adds this guard for each module whose forward it inlines. The comment quotes the calling line.
_CALL = re.compile(r"not ___dict_contains\('forward', (.+?)\.__dict__\)(?!\))(.*)")
_FROZEN = re.compile(r"check_tensor\((.+?)\._parameters\['([^']+)'\], .*?requires_grad=False")


class Guards:
    def __init__(self, entry: Any) -> None:
        text = str(entry.guard_manager)
        self._text = "\n".join(line for line in text.splitlines() if "forward" in line or "_hooks" in line)
        self._frozen: list[tuple[str, str]] = _FROZEN.findall(text)
        self._manager = weakref.ref(entry.guard_manager)
        self._globals = entry.guard_manager.global_scope["G"]
        self._mentioned = set(re.findall(r"source=(.+?), accessed_by", self._text))

    def called_modules(self, variables: dict[str, Any]) -> Iterator[tuple[str, nn.Module]]:
        """Each with its expression. One whose `.forward` is called directly runs no hooks in eager either."""
        for expression, comment in _CALL.findall(self._text):
            with contextlib.suppress(Exception):  # it may need a variable that is not given, or a helper
                module = eval(expression, {"L": variables, "G": self._globals})
                if isinstance(module, nn.Module) and not re.search(r"\.forward\b", comment):
                    yield expression, module

    def frozen_parameters(self, variables: dict[str, Any]) -> Iterator[tuple[str, nn.Module, str]]:
        """Those that the graph computes no gradient for: each one's module, with its expression, and name."""
        for expression, name in self._frozen:
            with contextlib.suppress(Exception):
                yield expression, eval(expression, {"L": variables, "G": self._globals}), name

    def passes(self, variables: dict[str, Any]) -> bool:
        return bool((manager := self._manager()) and manager.check(variables))

    def knows_hooks(self, expression: str, table: str) -> bool:
        return f"{expression}.{table}" in self._mentioned

    def knows_global_hooks(self, table: str) -> bool:
        return bool(re.search(rf"DICT_LENGTH: .*\._global{table}\b|\._global{table}\[", self._text))

    def knows_forward(self) -> bool:
        """Whether the guards cover the methods of classes, as they do after torch 2.11."""
        return any(each.endswith(".__dict__)['forward']") for each in self._mentioned)


def guards_of(rewritten: CodeType, with_the_users: bool) -> Iterator[Guards]:
    """Those of this code. Under capture, then those of the user's own latest compile of the same frame."""
    entries: list[Any] = _debug_get_cache_entry_list(orig_code_map.get(rewritten, rewritten))
    for entry in [each for each in entries if each.code is rewritten]:
        yield Guards(entry)
        if with_the_users and (callback := getattr(entry.backend, "func", None)):
            theirs = [each for each in entries if each.code and each.backend == innermost_backend(callback)]
            yield from map(Guards, theirs[:1])


def global_hooks(table: str) -> dict[int, Any]:
    hooks: dict[int, Any] = getattr(nn.modules.module, f"_global{table}")
    return hooks
