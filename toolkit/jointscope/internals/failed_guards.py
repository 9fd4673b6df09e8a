"""Finds all the guards of a compiled variant that a call fails. Torch stops at the first."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from traceback import FrameSummary
from typing import Any, NamedTuple

from torch._C._dynamo.guards import DictGuardManager
from torch._dynamo.guards import strip_local_scope

from jointscope.internals.fx_meta import parse_stack

_TENSOR = re.compile(
    r"check_tensor\(.*, (\w+), DispatchKeySet.*\), (torch\.\w+), .*requires_grad=(\w+), size=\[(.*?)\]"
)
# Comparisons with a constant. The other guards call helpers, some of which have state.
_COMPARISON = re.compile(r"(len\()?[LG]\[.* (==|is|is not) ")


class FailedGuard(NamedTuple):
    condition: str
    expression: str = ""  # what it is about, such as self.rate
    value: Any = None
    stack: Sequence[FrameSummary] = ()  # the lines that made Dynamo rely on it


def failed_guards(entries: Any, reasons: list[str], variables: dict[str, Any]) -> list[FailedGuard]:
    """Those of the variant that comes closest. `reasons` has torch's first failure for each cache entry."""
    if not isinstance(entries, list):  # a linked list in torch 2.11
        entries = [entries]
        while entries[-1].next:
            entries.append(entries[-1].next)
    pairs = zip(entries, reasons, strict=False)
    return min((_failures(each.guard_manager, reason, variables) for each, reason in pairs), key=len)


def _failures(guards: Any, reason: str, variables: dict[str, Any]) -> list[FailedGuard]:
    condition = _code(re.sub(r"^[\d/!-]+: ", "", reason).partition("\n")[0])
    found: list[FailedGuard] = []
    if hasattr(guards, "global_scope"):  # else an object that it guarded has died
        scope = {**guards.closure_vars, "L": variables, "G": guards.global_scope["G"]}
        found += _below(guards.root, scope)
        with suppress(Exception):  # these rely on all the others
            found += _own_failures(guards.root.get_epilogue_lambda_guards(), "", scope)
    first = next((each for each in found if each.condition == condition), FailedGuard(condition))
    return [first._replace(stack=parse_stack(reason)), *(each for each in found if each is not first)]


def _code(guard: str) -> str:
    """Without its comment, and without the tensor that Dynamo wraps a float in."""
    return re.sub(r"___as_tensor\((.*)\)\.item\(\)", r"\1", guard.partition("  # ")[0].strip())


def _below(parent: Any, scope: dict[str, Any]) -> Iterator[FailedGuard]:
    managers = parent.get_child_managers()
    if isinstance(parent, DictGuardManager):
        managers += [value for _, value in parent.get_key_value_managers().values() if value]
    for manager in managers:
        failed = []
        with suppress(Exception):  # what it reads may be gone, and then a guard above it has failed
            failed = list(_own_failures(manager.get_leaf_guards(), manager.get_source(), scope))
        yield from failed or _below(manager, scope)


def _own_failures(leaves: list[Any], expression: str, scope: dict[str, Any]) -> Iterator[FailedGuard]:
    for code in (_code(part) for leaf in leaves for part in leaf.verbose_code_parts()):
        if tensor := _TENSOR.match(code):
            name, value = strip_local_scope(expression), eval(expression, scope)
            yield from (
                FailedGuard(each, name, value) for each in _tensor_failures(name, value, *tensor.groups())
            )
        elif _COMPARISON.match(code) and not eval(code, scope):
            about = expression or code.partition(" == ")[0]
            yield FailedGuard(strip_local_scope(code), strip_local_scope(about), eval(about, scope))


def _tensor_failures(name: str, value: Any, kind: str, dtype: str, grad: str, size: str) -> Iterator[str]:
    """In torch's words, so that its own reason is recognised among them."""
    if type(value).__name__ != kind:
        yield f"type of '{name}' mismatch. expected {kind}, actual {type(value).__name__}"
        return
    if str(value.dtype) != dtype:
        yield f"tensor '{name}' dtype mismatch. expected {dtype}, actual {value.dtype}"
    if str(value.requires_grad) != grad:
        yield f"tensor '{name}' requires_grad mismatch. expected requires_grad={int(grad == 'True')}"
    sizes = re.findall(r"\w+", size)
    for at, (expected, actual) in enumerate(zip(sizes, value.shape, strict=False)):
        if len(sizes) == value.dim() and expected not in ("None", str(actual)):
            yield f"tensor '{name}' size mismatch at index {at}. expected {expected}, actual {actual}"
