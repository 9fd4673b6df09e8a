"""Formats byte sizes, durations, tensor types and lists for messages."""

import itertools
import math
import re
from collections.abc import Sequence

_DTYPE_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


def byte_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} GiB"


def size_argument(nbytes: int) -> str:
    """A size as `peak=` and `memory=` take it, rounded up."""
    unit, size = ("MiB", 2**20) if nbytes >= 2**20 else ("KiB", 2**10)
    return f"{math.ceil(10 * nbytes / size) / 10}{unit}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{1e6 * seconds:.0f} µs"
    return f"{1e3 * seconds:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def tensor_type(dtype: str | None, shape: Sequence[int | str] | None) -> str:
    if dtype is None or shape is None:
        return ""
    for prefix, short in _DTYPE_PREFIXES.items():
        dtype = re.sub(f"^{prefix}", short, dtype)
    return f"{dtype}[{', '.join(map(str, shape))}]"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percentage(error: float) -> str:
    return f"{float(f'{100 * error:.3g}'):g}%" if math.isfinite(error) else "not finite"


def listed(names: Sequence[str], limit: int = 3) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def call_numbers(positions: Sequence[int]) -> str:
    """Sorted positions from 0, as "calls 1-3, 7"."""
    runs = (
        [at + 1 for _, at in run]
        for _, run in itertools.groupby(enumerate(positions), lambda it: it[1] - it[0])
    )
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"call{'s' * (len(positions) > 1)} {text}"


def graph_name(compile_id: str) -> str:
    """For a step of `js.graphed`, `compile_id` is a function's name instead of a number such as "0/1"."""
    return f"region {compile_id}" if compile_id[:1].isdigit() else compile_id
