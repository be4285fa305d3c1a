"""`associative_scan` as a tree of pointwise steps, which fuse. It pairs elements as eager does, so it rounds alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def associative_scan(combine: Callable[..., Any], xs: Sequence[Tensor], captured: Sequence[Any]) -> tuple[Tensor, ...]:
    """The running results along dimension 0. `combine` takes whole batches of operands."""

    def scan(items: Sequence[Tensor]) -> Sequence[Tensor]:
        length = items[0].shape[0]
        if length < 2:
            return items
        odd = scan(combine(*(x[:-1:2] for x in items), *(x[1::2] for x in items), *captured))
        even = combine(*(x[: (length - 1) // 2] for x in odd), *(x[2::2] for x in items), *captured)
        return [_interleave(torch.cat([x[:1], rest]), others) for x, rest, others in zip(items, even, odd, strict=True)]

    return tuple(scan(xs))


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    pairs = torch.stack([even[: odd.shape[0]], odd], 1).flatten(0, 1)
    return pairs if even.shape[0] == odd.shape[0] else torch.cat([pairs, even[-1:]])
