"""How this release of torch treats narrow number formats."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


@functools.cache
@_untraced()
def float8_saturates() -> bool:
    """Whether a number that is too large for `float8_e4m3fn` becomes the largest one, and not NaN."""
    return torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).item() == 448


@functools.cache
def int4_block() -> int | None:
    """How many columns of 4-bit weights are packed together, if the layout is the one that we read."""
    # Packing is parallel at any size, which would hang on the main thread of a forked child.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_int4_block).result()


def _int4_block() -> int | None:
    codes = torch.arange(128 * 8, dtype=torch.int32, device="cpu").square() % 251 % 16
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.view(128, 8), 1).flatten().int()
    for block in 64, 32:
        low, high = codes.view(-1, 2, block // 2, 8).mT.unbind(1)
        if torch.equal(packed, (low | high << 4).flatten()):
            return block
    return None
