"""Benchmarks ops and bandwidths on a device. Each result is measured once, and cached on disk."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from jointscope.internals import blas, fx_meta, profiling, rank_store
from jointscope.measure import timer
from jointscope.model import runfile

_ROUNDS = 5
_SAMPLE_BYTES = 64 * 2**20
_free_bytes: ContextVar[int | None] = ContextVar("free_bytes", default=None)


@contextlib.contextmanager
def under_limit(free_bytes: int) -> Iterator[None]:
    """An op whose tensors take more is not run. All ranks get the same results, and so the same plans."""
    token = _free_bytes.set(free_bytes)
    try:
        yield
    finally:
        _free_bytes.reset(token)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jointscope")


def device_key(device: torch.device) -> object:
    """All that a measurement on `device` depends on, besides the op."""
    is_gpu = device.type == "cuda"
    cudnn = torch.backends.cudnn
    return (
        torch.cuda.get_device_name(device) if is_gpu else (platform.node(), torch.get_num_threads()),
        torch.__version__,
        (torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
        blas.workspace_settings() if is_gpu else None,
        (cudnn.enabled, torch.backends.mkldnn.enabled),
        cudnn.benchmark,
        cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )


class Benchmarks:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cache_key = device_key(device)
        self._results: dict[object, Any] = {}
        self._matmul_size = 512 if device.type == "cpu" else 4096

    def memory_bandwidth(self) -> float:
        """Bytes read plus bytes written, per second."""
        return float(self._cached("memory", lambda: 2 * self._copy_rate(self._device)))

    def host_bandwidth(self) -> float | None:
        """Bytes per second to pinned host memory. None if the device is the CPU."""
        if self._device.type != "cuda":
            return None
        return float(self._cached("link", lambda: self._copy_rate(torch.device("cpu"))))

    def copy_rate(self) -> float | None:
        """`memory_bandwidth`, if there is room to measure it."""
        return self._between_steps("memory", 2 * _SAMPLE_BYTES, lambda: 2 * self._copy_rate(self._device))

    def flops_per_second(self, dtype: torch.dtype) -> float:
        """Of a large matmul."""
        return float(self._cached(f"matmul {dtype}", lambda: self._matmul_rate(dtype)))

    def matmul_rate(self, dtype_name: str) -> float | None:
        """`flops_per_second`, if there is room to measure it."""
        dtype = getattr(torch, dtype_name)
        nbytes = 2 * self._matmul_size**2 * dtype.itemsize
        return self._between_steps(f"matmul {dtype}", nbytes, lambda: self._matmul_rate(dtype))

    def attention_without_mask(
        self,
        query: Sequence[int],
        key: Sequence[int],
        mask: Sequence[int],
        dtype: torch.dtype,
        is_causal: bool,
    ) -> float | None:
        """The time of attention's forward and backward with a flag, relative to that with a mask."""

        def measure() -> float:
            q, k, v = (torch.randn(each, dtype=dtype, device=self._device) for each in (query, key, key))
            inputs = [each.requires_grad_() for each in (q, k, v)]
            bias = q.new_full((1, 1, *mask[-2:]), -torch.inf if is_causal else 0).triu_(1)

            def seconds(**options: Any) -> float:
                def run() -> None:
                    output = scaled_dot_product_attention(q, k, v, enable_gqa=query[1] != key[1], **options)
                    torch.autograd.grad(output, inputs, output)

                with torch.enable_grad():
                    return min(timer.seconds(run, self._device, _ROUNDS))

            return seconds(is_causal=is_causal) / seconds(attn_mask=bias)

        return self._between_steps(f"attention {query, key, dtype, is_causal}", 0, measure)

    def _between_steps(self, what: str, nbytes: int, measure: Callable[[], float]) -> float | None:
        """Measures in the user's loop. None if that fails, or if its `nbytes` would raise their peak."""

        def attempt() -> float | None:
            is_gpu = self._device.type == "cuda"
            if is_gpu and torch.cuda.memory_allocated(
                self._device
            ) + nbytes > torch.cuda.max_memory_allocated(self._device):
                return None
            with contextlib.suppress(RuntimeError), torch.autocast(self._device.type, enabled=False):
                return measure()
            return None

        # Another thread would get a cuBLAS workspace of its own, which is never freed.
        found = self._cached(what, attempt, in_own_thread=False)
        return None if found is None else float(found)

    def run_op(self, node: fx.Node, channels_last: bool) -> tuple[float, int] | None:
        """An op's seconds and workspace bytes on random inputs. None if it does not run on those."""
        call = _call_of(node, channels_last)
        nbytes = sum(map(fx_meta.tensor_bytes, fx_meta.tensors_of(node, *node.all_input_nodes)))
        fits = (free := _free_bytes.get()) is None or nbytes <= free
        measure = functools.partial(self._run, node.target, call) if fits else self._take_workspaces
        found = self._cached(f"op {node.target}{call}", measure)
        has_workspace = self._device.type == "cuda" or free is not None  # peak= leaves out the CPU's
        return (found[0], found[1] * has_workspace) if found else None

    def is_repeatable(self, node: fx.Node) -> bool:
        """Whether two calls on the same random inputs agree bit for bit, and leave those and the RNG alone.

        The answer is not kept on disk, since a custom op's code can change under its name.
        """
        op: Any = node.target
        call = _call_of(node, channels_last=False)

        def state(*values: Any) -> list[Tensor]:
            rng = torch.cuda.get_rng_state() if self._device.type == "cuda" else torch.get_rng_state()
            return [
                rng,
                *(
                    each.contiguous().flatten().view(torch.uint8).clone()
                    for each in fx_meta.tensors_in(values)
                ),
            ]

        def measure() -> bool:
            with contextlib.suppress(Exception):  # the user's op may reject random inputs in any way
                args, kwargs = _make(call)
                before = state(args, kwargs)
                first, second = (state(args, kwargs, op(*args, **kwargs)) for _ in range(2))
                return all(map(torch.equal, [*before, *second], [*first[: len(before)], *first]))
            return False

        if (key := f"repeatable {op}{call}") not in self._results:
            self._results[key] = self._in_own_thread(measure)
        return bool(self._results[key])

    def _cached(self, what: str, measure: Callable[[], Any], in_own_thread: bool = True) -> Any:
        if what not in self._results:
            digest = hashlib.sha256(repr((self._cache_key, what)).encode()).hexdigest()
            file = cache_folder() / f"{digest[:32]}.json"
            try:
                self._results[what] = json.loads(file.read_bytes())
            except (OSError, ValueError):
                found = self._in_own_thread(measure) if in_own_thread else self._on_device(measure)
                self._results[what] = found
                with contextlib.suppress(OSError):  # without the cache, it is measured again
                    if found is not None:
                        file.parent.mkdir(parents=True, exist_ok=True)
                        runfile.write_atomically(json.dumps(found).encode(), file)
            if _free_bytes.get() is not None:
                self._results[what] = rank_store.first(rank_store.key_of(what), self._results[what])
        return self._results[what]

    def _in_own_thread(self, measure: Callable[[], Any]) -> Any:
        """Fake tensor mode, autocast and the profiler are thread-local, so another thread has none."""
        return _thread(os.getpid()).submit(self._on_device, measure).result()

    def _on_device(self, measure: Callable[[], Any]) -> Any:
        gpus = [self._device] * (self._device.type == "cuda")
        with torch.cuda.device(gpus[0] if gpus else -1), torch.random.fork_rng(gpus), torch.no_grad():
            return measure()

    def _copy_rate(self, to: torch.device) -> float:
        source = torch.zeros(_SAMPLE_BYTES, dtype=torch.uint8, device=self._device)
        target = torch.empty(_SAMPLE_BYTES, dtype=torch.uint8, device=to, pin_memory=to != self._device)
        times = timer.seconds(lambda: target.copy_(source, non_blocking=True), self._device, _ROUNDS)
        return _SAMPLE_BYTES / min(times)

    def _matmul_rate(self, dtype: torch.dtype) -> float:
        size = self._matmul_size
        matrix = _Layout((size, size), (size, 1), dtype, self._device).make()
        return 2 * size**3 / min(timer.seconds(lambda: matrix @ matrix.T, self._device, _ROUNDS))

    def _take_workspaces(self) -> None:
        """cuBLAS keeps this thread's for good. So they must count in a refusal, for its limit to hold."""
        square = torch.zeros(16, 16, device=self._device)
        torch.addmm(square[0], square @ square, square)

    def _run(self, op: Any, call: Any) -> tuple[float, int] | None:
        try:
            args, kwargs = _make(call)
            seconds = min(timer.seconds(lambda: op(*args, **kwargs), self._device, _ROUNDS))
            with profiling.allocations() as events:
                results = op(*args, **kwargs)
            del results
            changes = (on_gpu if self._device.type == "cuda" else on_host for on_host, on_gpu in events)
            levels = list(itertools.accumulate(changes, initial=0))
            workspace = max(levels) - levels[-1]
        except torch.OutOfMemoryError:
            warnings.warn(
                f"There was no memory to time {op}, so the plan guesses its time and leaves out its "
                "workspace. Compile once with more memory free: the measurement is kept.",
                stacklevel=1,
            )
            return None
        except (RuntimeError, TypeError, ValueError):
            return None
        return seconds, workspace


@functools.cache
def _thread(process: int) -> ThreadPoolExecutor:
    """It lives on, or another thread would inherit its cuBLAS workspace, and a later one would add one."""
    return ThreadPoolExecutor(1, "jointscope-benchmarks")


def _call_of(node: fx.Node, channels_last: bool) -> Any:
    """The op's args and kwargs, with a `_Layout` for each tensor."""

    def layout(source: fx.Node) -> object:
        value = fx_meta.value_of(source)
        if not isinstance(value, Tensor):
            return fx_meta.size_hint(value) if isinstance(value, torch.SymInt) else value
        sizes = tuple(map(fx_meta.size_hint, value.shape))
        strides = tuple(map(fx_meta.size_hint, value.stride()))
        if channels_last and len(sizes) == 4 and "convolution" in fx_meta.op_name(node):
            strides = sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]
        return _Layout(sizes, strides, value.dtype, value.device)

    return fx.node.map_arg((node.args, node.kwargs), layout)  # type: ignore[arg-type]


def _make(call: Any) -> Any:
    return fx.node.map_aggregate(call, lambda each: each.make() if isinstance(each, _Layout) else each)


@dataclass(frozen=True)
class _Layout:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def make(self) -> Tensor:
        """Floats are random, since a GPU multiplies zeros faster. Integers are 0, a valid index."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        flat = torch.zeros(max(span, 0), dtype=self.dtype, device=self.device)
        if self.dtype.is_floating_point and self.dtype.itemsize > 1:
            flat.normal_()
        return flat.as_strided(self.sizes, self.strides)
