"""Measures compiled float32 functions against eager's float64, over every float32 or every nth.

The tests of `crates/cpu` take fewer points, but also float64 and every instruction set. This takes the one in use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .verdict import Kind, Verdict

MOST_ULPS = 2.0
_UNARY = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **{name: eval(f"lambda x, y: x.{name}()") for name in [*_UNARY.split(), "sigmoid", "rsqrt"]},
    **{name: eval(f"lambda x, y: x.{name}(y)") for name in ("pow", "atan2", "hypot")},
}
_CHUNK = 1 << 16
# Sizes from 2^-12 to 2^8, as bits. Outside them nearly every function is flat, linear or a logarithm.
_BUSY = range((127 - 12) << 23, (127 + 8) << 23, _CHUNK)
_INFINITY = 255 << 23


def _arguments(stride: int) -> Iterator[Tensor]:
    """Chunks of both signs: all of the busy sizes, and every `stride`th bit pattern of the others, NaN included."""
    steps = torch.arange(_CHUNK, dtype=torch.int32)
    yield torch.tensor([0.0, -0.0, math.inf, -math.inf]).repeat(_CHUNK // 4)
    sparse = [*range(0, _BUSY.start, _CHUNK * stride), *range(_BUSY.stop, _INFINITY + _CHUNK, _CHUNK * stride)]
    for start, step in [*((start, 1) for start in _BUSY), *((start, stride) for start in sparse)]:
        sizes = (steps * step + start).view(torch.float32)
        yield from (sizes, -sizes)


def ulps(actual: Tensor, truth: Tensor) -> Tensor:
    """Infinite where a NaN, an infinity or a sign is wrong."""
    rounded = truth.float()
    unit = (truth.view(torch.int64) & (2047 << 52)).view(torch.float64).clamp_(min=2.0**-126)
    error = (actual - truth).abs_().div_(unit).mul_(2.0**23).nan_to_num_(math.inf, math.inf)
    error.masked_fill_(actual.signbit() != truth.signbit(), math.inf)
    is_special = (actual.view(torch.int32) == rounded.view(torch.int32)) & rounded.isinf()
    return error.masked_fill_(is_special | (actual.isnan() & rounded.isnan()), 0)


def measure(name: str, backend: str, device: str, stride: int) -> Verdict:
    function = FUNCTIONS[name]
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    y = torch.randn(_CHUNK, generator=torch.Generator().manual_seed(0)) * 4
    worst, place, wide = 0.0, 0.0, y.double()
    for x in _arguments(stride):
        actual, truth = compiled(x.to(device), y.to(device)).cpu(), function(x.double(), wide)
        # This bound on the error is cheap, and clears most chunks.
        rough = (actual / truth).sub_(1).abs_().max()
        if not rough <= worst * 2.0**-24:
            error, at = ulps(actual, truth).max(0)
            worst, place = max((worst, place), (float(error), float(x[at])))
    return Verdict(Kind.OK if worst <= MOST_ULPS else Kind.WRONG, f"{worst:.3f} ulp at {place!r}")
