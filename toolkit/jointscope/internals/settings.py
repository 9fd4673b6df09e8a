"""The settings of torch that are worth changing when compiled results are wrong."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch._functorch import config as functorch
from torch._inductor import config as inductor

_PASSES = (
    *("pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass"),
    *("post_grad_custom_pre_pass", "post_grad_custom_post_pass"),
)


class Setting(NamedTuple):
    """`needs` is what the step must have for the setting to matter."""

    config: Any
    name: str
    value: object
    needs: str | None = None

    def __str__(self) -> str:
        return f"{self.config.__name__}.{self.name} = {self.value!r}"

    def applied(self) -> AbstractContextManager[None]:
        patch: AbstractContextManager[None] = self.config.patch({self.name: self.value})
        return patch


# The likeliest first, since each costs a compile.
_SETTINGS = (
    Setting(functorch, "joint_custom_pass", None),
    *(Setting(inductor, name, None) for name in _PASSES),
    Setting(functorch, "backward_pass_autocast", "off", "autocast"),
    Setting(functorch, "activation_memory_budget", 1.0),
    Setting(inductor, "emulate_precision_casts", True, "half precision"),
    Setting(inductor, "fallback_random", True, "random numbers"),
    Setting(inductor, "pattern_matcher", False),
    Setting(inductor, "layout_optimization", False, "convolutions"),
    Setting(inductor, "inplace_buffers", False, "custom ops"),
    Setting(functorch, "cse", False, "custom ops"),
)


def worth_trying(uses_inductor: bool, step_has: Collection[str]) -> Iterator[Setting]:
    for setting in _SETTINGS:
        applies = (uses_inductor or setting.config is functorch) and setting.needs in (None, *step_has)
        if applies and getattr(setting.config, setting.name, setting.value) != setting.value:
            yield setting
