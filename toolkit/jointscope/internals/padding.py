"""Limits the padding that Inductor adds to a GPU's matmuls, where its benchmark finds that faster."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import SymInt, Tensor

from jointscope.internals.fx_meta import is_known
from jointscope.internals.patches import table


def keep_rows_unpadded(stack: ExitStack) -> None:
    """A head whose rows are padded cannot be chunked.

    Only contiguous dimensions decide whether a matmul is aligned. Those, such as a vocabulary, stay padded.
    """
    contiguous: list[int] = []  # of the matmul that Inductor is looking at

    def should_pad(
        original: Callable[..., bool], match: Any, left: Tensor, right: Tensor, *args: Any, **options: Any
    ) -> bool:
        sizes = (each.size(at) for each in (left, right) for at in (-2, -1) if is_known(each.stride(at) == 1))
        contiguous[:] = [size for size in (*sizes, right.size(-1)) if isinstance(size, int)]
        return original(match, left, right, *args, **options)

    def get_padded_length(original: Callable[..., int], size: int | SymInt, alignment: int) -> int:
        return original(size, alignment) if isinstance(size, int) and size in contiguous else 0

    table.MATMUL_PADDING.wrap(stack, "should_pad", should_pad)
    table.MATMUL_PADDING.wrap(stack, "get_padded_length", get_padded_length)
