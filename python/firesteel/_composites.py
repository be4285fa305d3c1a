"""Composite operators that behave differently on fake tensors, written as they run on real ones."""

from collections.abc import Callable
from typing import Any

import torch

from firesteel import _torch


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """On fakes it is a comparison, which accepts a class that does not exist."""
    if tensor.dtype is not torch.int64 or _torch.is_transformed(tensor) or num_classes == -1:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Dynamo writes `add_` and `addcmul_` with this operator of Inductor's, which in eager is just this."""
    return a * b + c


_REPLACEMENTS: dict[object, Callable[..., Any]] = {torch.nn.functional.one_hot: _one_hot}


def replacement_for(function: object) -> Callable[..., Any] | None:
    if isinstance(function, _torch.OpOverload) and function.name() == "prims::fma":
        return _multiply_add
    return _REPLACEMENTS.get(function)
