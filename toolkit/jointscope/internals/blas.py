"""The settings of cuBLAS: its workspaces, and how many SMs it uses."""

import os
from collections.abc import Callable
from typing import Any

import torch


def workspace_settings() -> list[object]:
    """What decides a matmul's workspace. Torch 2.11 keeps one for good, and 2.16 allocates one per call."""
    variables = ("TORCH_CUBLAS_WORKSPACE_CACHE", "CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE")
    sizes = (getattr(torch.backends.cuda, f"{name}_workspace_size", None) for name in ("cublas", "cublaslt"))
    return [*map(os.environ.get, variables), *(size() for size in sizes if size)]


def with_sm_limit(share: float, device: torch.device, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """By itself, cuBLAS fills the GPU with even a small matmul, so that none overlap."""
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    left_free = sm_count - max(1, int(share * sm_count))

    def limited(arguments: Any) -> Any:
        library = torch._C._get_blas_preferred_backend()
        carveout = torch._C._get_sm_carveout_experimental()
        # Torch 2.11 passes the carveout to cuBLASLt only (pytorch/pytorch#183330 adds cuBLAS).
        torch._C._set_blas_preferred_backend(torch._C._BlasBackend.Cublaslt)
        torch._C._set_sm_carveout_experimental(left_free)
        try:
            return call(arguments)
        finally:
            torch._C._set_blas_preferred_backend(library)
            torch._C._set_sm_carveout_experimental(carveout)

    return limited
