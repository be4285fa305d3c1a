"""Tells autograd of a write that it should have seen, by a compiled call that then failed."""

from typing import Any

import torch


class _FailedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(
            "this tensor was written in place by a compiled call that then raised an exception, so what the gradient "
            "of the write needs was not saved; detach the tensor, or compute it again"
        )


def lose_history(written: torch.Tensor) -> None:
    """Its old history no longer leads to its values, and a backward through it would be silently wrong."""
    with torch.enable_grad():
        _FailedCall.apply(written, torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True))
