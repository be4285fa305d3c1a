"""How this release of torch treats narrow number formats."""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes


@functools.cache
def float8_saturates() -> bool:
    """Whether a number that is too large for `float8_e4m3fn` becomes the largest one, and not NaN."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        return torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).item() == 448
