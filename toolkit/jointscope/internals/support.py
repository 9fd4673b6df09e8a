"""The range of torch versions that jointscope supports, and what it says outside that range."""

import warnings

import torch

OLDEST = (2, 11)
NEWEST_TESTED = (2, 16)
INSTALL_ADVICE = "Install a torch from {}.{} to {}.{}, with the Triton that it asks for.".format(
    *OLDEST, *NEWEST_TESTED
)


def require_supported_torch() -> None:
    if _release() < OLDEST:
        raise RuntimeError(
            f"jointscope cannot record on torch {torch.__version__}: it is too old. {INSTALL_ADVICE} "
            "Saved runs open with any torch, or none."
        )


def is_untested_torch() -> bool:
    return _release() > NEWEST_TESTED


def warn_if_untested(feature: str) -> None:
    require_supported_torch()
    if is_untested_torch():
        warnings.warn(
            f"{feature} is untested on torch {torch.__version__}. Compare a step's gradients with eager's, "
            f"as js.check does. Or: {INSTALL_ADVICE}",
            stacklevel=3,
        )


def _release() -> tuple[int, ...]:
    return tuple(int(part) for part in str(torch.__version__).split(".")[:2])
