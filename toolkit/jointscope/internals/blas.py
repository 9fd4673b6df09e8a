"""Limits the SMs that cuBLAS uses. By itself it fills the GPU with even a small matmul, so none overlap."""

from collections.abc import Callable
from typing import Any

import torch


def with_sm_limit(share: float, device: torch.device, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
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
