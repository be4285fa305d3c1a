"""The limits that a step is measured against: how fast this machine moves memory, and how fast it multiplies."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

import torch

from firesteel._compile.variants import specialize
from firesteel._debug.observer import watching
from firesteel._debug.trial import unnoticed
from firesteel._options import Options
from firesteel._record.ambient import Ambient

_DTYPES = {"f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16}


@functools.cache
def copy_rate(device: str, moved: int, threads: int) -> float:
    """Bytes a second, for a copy that moves so many."""
    source, target = torch.ones(2, moved // 8, dtype=torch.float32, device=device)
    return moved / _best_seconds(lambda: target.copy_(source), device)


def matmul_rate(device: str, dtype: str, threads: int) -> float:
    """FLOPs a second, for a large matmul. A CPU does its half-precision arithmetic in float32."""
    own = _DTYPES.get(dtype, torch.float32)
    return _matmul_rate(device, torch.float32 if device == "cpu" and own.itemsize == 2 else own, threads)


@functools.cache
def _matmul_rate(device: str, dtype: torch.dtype, threads: int) -> float:
    side = 4096 if device != "cpu" else 512 if threads < 8 else 2048
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    matmuls = (torch.mm, specialize(torch.mm, Options("error")))
    return 2 * side**3 / min(_best_seconds(functools.partial(matmul, matrix, matrix), device) for matmul in matmuls)


def _best_seconds(work: Callable[[], object], device: str) -> float:
    best, deadline = math.inf, time.perf_counter() + 0.02
    with unnoticed(), watching(None):
        Ambient.now().without_autocast().install()
        for count in range(50):
            start = time.perf_counter()
            work()
            if device != "cpu":
                torch.cuda.synchronize(device)
            best = min(best, time.perf_counter() - start)
            if count >= 2 and time.perf_counter() > deadline:
                break
    return best
