"""Runs operators on fakes, and gives their results the types of the real ones.

In `crates/record`, `corrections.rs` has the dtypes, and `probe.rs` says when a real kernel is asked for its layout. A
probe draws from no generator of the user's.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any, NamedTuple

import torch

from firesteel import _compat
from firesteel._core import Operator
from firesteel._values import leaves

_UPSAMPLE_BACKWARD = re.compile(r"aten\._?upsample_\w+_backward\.default")
_UNIQUE_SLICES = {"aten.unique_dim.default", "aten.unique_consecutive.default"}


def run_on_fakes(operator: Operator, values: list[Any]) -> Any:
    if _UPSAMPLE_BACKWARD.fullmatch(operator.name):
        # Most of these have no fake kernel that takes symbolic sizes.
        gradient, _, input_sizes, *_ = values
        layout = _compat.suggested_memory_format(gradient)
        blank = torch.empty(input_sizes, dtype=gradient.dtype, device=gradient.device, memory_format=layout)
        return _corrected(operator, values, blank)
    if operator.name in _UNIQUE_SLICES and values[operator.names.index("dim")] is not None:
        return _unique_slices(operator, values)
    if operator.name == "aten._unique.default":
        # In torch 2.11 it has no fake kernel, and the real one would run on zeros.
        return _compat.unique_with_counts(*values, False)[:2]
    result = _corrected(operator, values, operator.run(values))
    return _at_offset_of(values[0], result) if operator.keeps_offset else result


def _unique_slices(operator: Operator, values: list[Any]) -> Any:
    at, rank = operator.names.index("dim"), values[0].dim()
    # The fake kernel does not count a dimension from the end.
    dim = values[at] + rank if -rank <= values[at] < 0 else values[at]
    first, *rest = operator.run([*values[:at], dim, *values[at + 1 :]])
    # The real kernel stacks the slices, and then moves their dimension back.
    return _retyped(first, sorted(range(first.dim()), key=lambda own: own != dim)), *rest


def _at_offset_of(operand: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The real kernel copies its operand's storage, and so keeps its offset. The fake one keeps only the strides."""
    offset = operand.storage_offset()
    if offset == 0 or operand.numel() == 0 or result.stride() != operand.stride():
        return result
    last = sum((size - 1) * stride for size, stride in zip(result.shape, result.stride(), strict=True))
    return result.new_empty(offset + last + 1).as_strided(result.shape, result.stride(), offset)


def _corrected(operator: Operator, values: list[Any], result: Any) -> Any:
    fakes = leaves(result)
    orders, dtypes = operator.real_orders(values, fakes, _probe, _StandIn), operator.real_dtypes(values, fakes)
    if not any(orders) and not any(dtypes):
        return result
    fakes = list(itertools.starmap(_retyped, itertools.zip_longest(fakes, orders, dtypes)))
    return type(result)(fakes) if isinstance(result, (list, tuple)) else fakes[0]


def _retyped(fake: Any, order: list[int] | None, dtype: torch.dtype | None = None) -> Any:
    if order is None:
        return torch.empty_like(fake, dtype=dtype) if dtype else fake
    return torch.empty_permuted(fake.shape, order, dtype=dtype or fake.dtype, device=fake.device)


class _StandIn(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    span: int
    element: bool


@functools.lru_cache(maxsize=1024)
def _probe(operator: Operator, values: tuple[Any, ...]) -> list[Any] | None:
    """The sizes and strides of the real kernel's results, unless it fails."""

    def real(name: str, value: Any) -> Any:
        if name == "generator":
            return torch.Generator(next(it.device for it in values if isinstance(it, _StandIn)))
        if not isinstance(value, _StandIn):
            return [real(name, item) for item in value] if isinstance(value, tuple) else value
        storage = torch.full((value.span,), value.element, dtype=value.dtype, device=value.device)
        return storage.as_strided(value.sizes, value.strides)

    try:
        with _compat.without_modes():
            results = leaves(operator.run(list(map(real, operator.names, values))))
        return [(result.shape, result.stride()) if isinstance(result, torch.Tensor) else None for result in results]
    except Exception:
        return None
