"""Asks a real kernel how it lays out its results, by running it on stand-ins for fake operands.

The stand-ins are small where that is safe, and a probe draws from no generator of the user's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from firesteel import _compat
from firesteel._record.operators import Operator
from firesteel._record.scalars import SYMBOLIC
from firesteel._record.trace import leaves

# A number up to this may be a dimension, a mode or the width of a window, so no such size is shrunk.
_KEPT_SIZE = 16
_MOST_ELEMENTS = 1 << 23

Order = tuple[int, ...]


class StandIn(NamedTuple):
    """A tensor's type, at the sizes of the call that is being recorded."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def order(self) -> Order:
        """The dimensions from outermost to innermost."""
        return tuple(sorted(range(len(self.sizes)), key=lambda dim: (-self.strides[dim], self.sizes[dim] == 1)))

    @property
    def span(self) -> int:
        return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.sizes, self.strides, strict=True))

    def shrunk(self, smaller: Mapping[int, int]) -> StandIn:
        """With other sizes, and the same order, gaps, ties and broadcasts."""
        sizes, strides = tuple(smaller.get(size, size) for size in self.sizes), [0] * len(self.sizes)
        # The stride and the reach of the last dimension that moves, before and after.
        (stride, reach), (new_stride, new_reach) = (0, 1), (0, 1)
        for dim in reversed(self.order):
            own = self.strides[dim]
            if own < reach:
                strides[dim] = new_stride + (own > stride)
            else:
                strides[dim] = new_reach + (own > reach)
            if own and sizes[dim] > 1:
                stride, reach, new_stride, new_reach = (
                    own,
                    own * self.sizes[dim],
                    strides[dim],
                    strides[dim] * sizes[dim],
                )
        return self._replace(sizes=sizes, strides=tuple(strides))


def stand_in(value: Any) -> Any:
    """`value` with a `StandIn` for each tensor and a typical value for each symbol. It can be hashed."""
    if isinstance(value, torch.Tensor):
        return StandIn(value.dtype, value.device, stand_in(value.shape), stand_in(value.stride()))
    if isinstance(value, (list, tuple)):
        return tuple(map(stand_in, value))
    return _compat.hint(value) if isinstance(value, SYMBOLIC) else value


@functools.lru_cache(maxsize=1024)
def real_orders(operator: Operator, values: tuple[Any, ...], results: tuple[Any, ...]) -> list[Order | None] | None:
    """The order of each of the real kernel's results, if it can be had. `results` stand in for the fake kernel's."""
    tensors = _stand_ins((values, results))
    large = sorted({size for tensor in tensors for size in tensor.sizes if size > _KEPT_SIZE})
    smaller = {size: new for new, size in enumerate(large, _KEPT_SIZE + 1)}
    attempts = [smaller, {}] if smaller and _may_shrink(operator, values) else [{}]
    # Another large number, such as a shift, may mean something else at other sizes.
    if any(type(value) is int and abs(value) > _KEPT_SIZE and value not in smaller for value in _leaves(values)):
        attempts.reverse()
    for sizes in attempts:
        shrunk = _shrunk(values, sizes) if sizes else values
        if operator.name == "aten._fft_c2r.default" and sizes:
            shrunk = (*shrunk[:3], max(2 * shrunk[0].sizes[shrunk[1][-1]] - 2, 1))
        extents = [math.prod(sizes.get(size, size) for size in tensor.sizes) for tensor in tensors]
        if max(*extents, *(tensor.span for tensor in _stand_ins(shrunk))) <= _MOST_ELEMENTS:
            try:
                return _run(operator, shrunk)
            except Exception:
                # If the real call fails too, the compiled program reports that in its place.
                continue
    return None


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if type(value) is tuple else [value]


def _stand_ins(value: Any) -> list[StandIn]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, StandIn)]


def _may_shrink(operator: Operator, values: tuple[Any, ...]) -> bool:
    """Some backward kernels trust their sizes to fit each other, and read out of bounds if they do not."""
    if operator.name == "aten.convolution.default":
        # The sizes choose the kernel.
        return False
    if "backward" not in operator.name or "upsample" in operator.name or operator.is_pointwise:
        return True
    shapes = {tensor.sizes for tensor in _stand_ins(values) if len(tensor.sizes) > 1}
    return len(shapes) == 1 and not any(type(value) is tuple for value in values)


def _shrunk(value: Any, smaller: Mapping[int, int]) -> Any:
    if isinstance(value, StandIn):
        return value.shrunk(smaller)
    if isinstance(value, tuple):
        return tuple(_shrunk(item, smaller) for item in value)
    return smaller.get(value, value) if type(value) is int else value


def _run(operator: Operator, values: tuple[Any, ...]) -> list[Order | None]:
    def real(name: str, value: Any) -> Any:
        if name == "generator":
            return torch.Generator(_stand_ins(values)[0].device)
        if not isinstance(value, StandIn):
            return [real(name, item) for item in value] if isinstance(value, tuple) else value
        # Zero is in range as an index. One is safe as a divisor, a probability or a pivot.
        is_index = not (value.dtype.is_floating_point or operator.is_pointwise or "pivots" in name)
        storage = torch.full((value.span,), not is_index, dtype=value.dtype, device=value.device)
        return storage.as_strided(value.sizes, value.strides)

    with _compat.without_modes():
        results = leaves(operator.run(list(map(real, operator.names, values))))
    return [stand_in(result).order if isinstance(result, torch.Tensor) else None for result in results]
