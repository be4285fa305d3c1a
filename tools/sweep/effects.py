"""Functions for generated programs, whose effects pass through no operator. Dynamo puts their bodies in the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class _CountingStream(torch.Stream):
    waits = 0

    def synchronize(self) -> None:
        _CountingStream.waits += 1


_STREAM = _CountingStream(device="cpu")


def waiting(x: Tensor) -> Tensor:
    doubled = x * 2
    _STREAM.synchronize()
    return doubled + x


def setting_a_flag(x: Tensor) -> Tensor:
    torch.set_warn_always(True)
    return -x


def in_float64(x: Tensor) -> Tensor:
    torch.set_default_dtype(torch.float64)
    total = x + torch.ones(1, device=x.device) / 3
    torch.set_default_dtype(torch.float32)
    return total


def freeing(x: Tensor) -> Tensor:
    """Frees a temporary that no backward reads."""
    temporary = x * 2
    result = temporary + 1
    temporary.untyped_storage().resize_(0)
    return result


def refilling(x: Tensor) -> Tensor:
    """Frees a temporary and fills it again, as sharded training does with a weight."""
    temporary = x.clone()
    size = temporary.numel() * temporary.element_size()
    temporary.untyped_storage().resize_(0)
    temporary.untyped_storage().resize_(size)
    return temporary.copy_(x * 3)


FUNCTIONS = {function.__name__: function for function in (waiting, setting_a_flag, in_float64, freeing, refilling)}


@contextlib.contextmanager
def noting_effects() -> Iterator[dict[str, Any]]:
    """Gives what the functions have done inside the block, once it ends, and undoes that."""
    facts: dict[str, Any] = {}
    _CountingStream.waits = 0
    try:
        yield facts
    finally:
        facts.update(waits=_CountingStream.waits, flag=torch.is_warn_always_enabled(), dtype=torch.get_default_dtype())
        torch.set_warn_always(False)
        torch.set_default_dtype(torch.float32)
