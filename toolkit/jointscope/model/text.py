"""Short forms of sizes, tensors and ops."""

from jointscope.model.records import Sizes

_DTYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"))


def byte_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} GiB"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{1e6 * seconds:.0f} µs"
    return f"{1e3 * seconds:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def tensor_type(dtype: str | None, shape: Sizes | None) -> str:
    if dtype is None or shape is None:
        return ""
    short = next(
        (short + dtype.removeprefix(long) for long, short in _DTYPES if dtype.startswith(long)), dtype
    )
    return f"{short}[{', '.join(map(str, shape))}]"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
