"""What ops and copies cost on this device. Each is measured once, and kept in a file."""

import contextlib
import hashlib
import json
import os
import platform
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import fx_meta
from jointscope.measure import timer
from jointscope.model import runfile

_ROUNDS, _SAMPLE_BYTES = 5, 64 * 2**20
_LAUNCH_SECONDS = 3e-6


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jointscope")


class Device:
    def __init__(self, which: torch.device) -> None:
        self.which = which
        is_gpu = which.type == "cuda"
        name = torch.cuda.get_device_name(which) if is_gpu else (platform.node(), torch.get_num_threads())
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        precision = cuda.matmul.fp32_precision, cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        self._setting = (
            name,
            torch.__version__,
            precision,
            cudnn.benchmark,
            cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
        )
        self._known: dict[object, Any] = {}
        self.bytes_a_second: float = self._cached("memory", lambda: 2 * self._bandwidth(which))
        self._link = self._cached("link", lambda: self._bandwidth(torch.device("cpu"))) if is_gpu else None

    def seconds_to_move(self, nbytes: int) -> float:
        """Of a kernel that reads and writes so much."""
        return _LAUNCH_SECONDS + nbytes / self.bytes_a_second

    def seconds_to_copy(self, nbytes: int) -> float | None:
        """To the host, or back. None if this is the host."""
        return self._link and _LAUNCH_SECONDS + nbytes / self._link

    def measure(self, node: fx.Node, channels_last: bool) -> tuple[float, int] | None:
        """An op's seconds and workspace. None if it does not run on made-up tensors."""

        def layout(source: fx.Node) -> object:
            value = fx_meta.value_of(source)
            if not isinstance(value, Tensor):
                return fx_meta.size_hint(value) if isinstance(value, torch.SymInt) else value
            sizes, strides = (tuple(map(fx_meta.size_hint, each)) for each in (value.shape, value.stride()))
            if channels_last and len(sizes) == 4 and "convolution" in fx_meta.op_name(node):
                strides = sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]
            return _Layout(sizes, strides, value.dtype, value.device)

        call = fx.node.map_arg((node.args, node.kwargs), layout)  # type: ignore[arg-type]
        found = self._cached(f"{node.target}{call}", lambda: self._run(node.target, call))
        return (found[0], found[1]) if found else None

    def _cached(self, what: str, measure: Callable[[], Any]) -> Any:
        if what not in self._known:
            file = (
                cache_folder()
                / f"{hashlib.sha256(repr((self._setting, what)).encode()).hexdigest()[:32]}.json"
            )
            try:
                self._known[what] = json.loads(file.read_bytes())
            except (OSError, ValueError):
                # Another thread has none of the compiler's modes, nor the user's autocast or profiler.
                with ThreadPoolExecutor(1) as pool:
                    found = self._known[what] = pool.submit(self._on_device, measure).result()
                with contextlib.suppress(OSError):  # it is only measured again
                    if found is not None:
                        file.parent.mkdir(parents=True, exist_ok=True)
                        runfile.write_whole(json.dumps(found).encode(), file)
        return self._known[what]

    def _on_device(self, measure: Callable[[], Any]) -> Any:
        gpus = [self.which] * (self.which.type == "cuda")
        with torch.cuda.device(gpus[0] if gpus else -1), torch.random.fork_rng(gpus), torch.no_grad():
            return measure()

    def _bandwidth(self, to: torch.device) -> float:
        source = torch.zeros(_SAMPLE_BYTES, dtype=torch.uint8, device=self.which)
        target = torch.empty(_SAMPLE_BYTES, dtype=torch.uint8, device=to, pin_memory=to != self.which)
        return _SAMPLE_BYTES / min(
            timer.seconds(lambda: target.copy_(source, non_blocking=True), self.which, _ROUNDS)
        )

    def _run(self, op: Any, call: Any) -> tuple[float, int] | None:
        try:
            args, kwargs = fx.node.map_aggregate(
                call, lambda each: each.make() if isinstance(each, _Layout) else each
            )
            seconds = min(timer.seconds(lambda: op(*args, **kwargs), self.which, _ROUNDS))
            if self.which.type != "cuda":
                return seconds, 0
            torch.cuda.reset_peak_memory_stats()
            results = op(*args, **kwargs)
            workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            del results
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


@dataclass(frozen=True)
class _Layout:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def make(self) -> Tensor:
        """Random, because a GPU multiplies zeros faster. Integers may be indices."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        flat = torch.zeros(max(span, 0), dtype=self.dtype, device=self.device)
        if self.dtype.is_floating_point and self.dtype.itemsize > 1:
            flat.normal_()
        return flat.as_strided(self.sizes, self.strides)
