"""Which versions of torch can be observed."""

import torch

OLDEST = (2, 11)
NEWEST_TESTED = (2, 16)


class UnsupportedTorch(RuntimeError):
    def __init__(self, cause: str) -> None:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST_TESTED))
        super().__init__(
            f"jointscope cannot record on torch {torch.__version__}: {cause}. "
            f"Install a torch from {oldest} to {newest}. Saved runs open with any torch, or none."
        )


def require_supported_torch() -> None:
    if _release() < OLDEST:
        raise UnsupportedTorch("it is too old")


def is_untested_torch() -> bool:
    return _release() > NEWEST_TESTED


def _release() -> tuple[int, ...]:
    return tuple(int(part) for part in str(torch.__version__).split(".")[:2])
