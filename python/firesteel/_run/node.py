"""The autograd node of a compiled graph. Its logic is in the extension's `call` module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel import _compat, _core
from firesteel._compile.variants import specialize


class Firesteel(torch.autograd.Function):
    """Gives a history to tensors that are already computed.

    Both methods are native: a Python frame would cost time, and Dynamo would try to compile it when `backward()` is
    called from compiled code.
    """

    forward = staticmethod(_core.node_forward)
    backward = staticmethod(_core.node_backward)


# Skips the Python wrapper of older versions, which only serves `torch.func`.
attach = super(torch.autograd.Function, Firesteel).apply


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attach_untransformed(*args: Any) -> Any:
    """Attaches a node to plain tensors, although a `torch.func` transform may be running."""
    with _compat.outside_transforms():
        return attach(*args)


def compile_formulas(formulas: Callable[..., Sequence[torch.Tensor]]) -> Callable[..., Sequence[torch.Tensor]]:
    """Compiles a backward like any other program, so that its results can be differentiated in their turn."""

    def backward(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return formulas(*tensors)

    return torch.compiler.disable(specialize(backward))  # type: ignore[no-any-return]


def will_run(node: torch.autograd.graph.Node | None) -> bool:
    """Whether the backward pass in progress has a use for a gradient that is sent to `node`."""
    try:
        return node is not None and _compat.will_execute(node)
    except RuntimeError:  # The engine will not say for a leaf whose gradient `autograd.grad` returns.
        return True


after_this_pass = _compat.after_this_pass
