"""Every use of torch's and Triton's private API, every patch and every version difference."""

from jointscope.internals.support import require_supported_torch

# Before any submodule imports a private name that an older torch lacks.
require_supported_torch()
