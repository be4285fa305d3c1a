"""Runs operators on fakes, and gives their results the types of the real ones.

A fake kernel is often a decomposition, whose result lies as its last step leaves it. That differs from the real layout
only if an operand is not plainly contiguous, and differently by device and by version of torch. So for any such call
the real kernel is probed, and the order of its results' dimensions is kept.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from firesteel import _compat
from firesteel._record.operators import Operator
from firesteel._record.probe import Order, real_orders, stand_in
from firesteel._record.scalars import SYMBOLIC
from firesteel._record.trace import leaves, tensors_in

_UPSAMPLE_BACKWARD = re.compile(r"aten\._?upsample_\w+_backward\.default")
_NORMALIZATION = re.compile(r"aten\._?native_(layer_norm|group_norm|batch_norm(_legit\w*)?)\.(default|no_stats)")
# These lay their results out for the library that computes them, even from a contiguous operand.
_TRANSFORMS = {f"aten._fft_{kind}.default" for kind in ("r2c", "c2c", "c2r")}
_UNIQUE_SLICES = {"aten.unique_dim.default", "aten.unique_consecutive.default"}
# The first have fake kernels that were written from the real ones, which are costly and may choose a layout by size.
# The others take their layout from their arguments.
_TRUSTED = re.compile(r"mm\b|mm_|conv|attention|rnn|lstm|gru|strided|\.new_")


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
    result = operator.run(values)
    if operator.name == "aten._scaled_dot_product_flash_attention_for_cpu.default" and result[0].dtype is torch.float64:
        # Older fake kernels give the logarithms in single precision.
        return result[0], torch.empty_like(result[1], dtype=torch.float64)
    if operator.name == "aten.huber_loss.default" and result.dtype is not values[0].dtype:
        result = torch.empty_like(result, dtype=values[0].dtype)
    if _NORMALIZATION.fullmatch(operator.name) and values[0].is_cpu and result[1].element_size() == 2:
        # Beside float32 parameters the real kernels keep their statistics in float32, and the fake ones round them.
        kept = torch.float32 if any(tensor.dtype is torch.float32 for tensor in tensors_in(values)) else result[1].dtype
        result = result[0], *(torch.empty_like(statistic, dtype=kept) for statistic in result[1:3]), *result[3:]
    if operator.name == "aten.native_group_norm_backward.default" and result[0] is not None:
        result = torch.empty_like(result[0], dtype=values[1].dtype), *result[1:]
    return _corrected(operator, values, result)


def _unique_slices(operator: Operator, values: list[Any]) -> Any:
    at, rank = operator.names.index("dim"), values[0].dim()
    # The fake kernel does not count a dimension from the end.
    dim = values[at] + rank if -rank <= values[at] < 0 else values[at]
    first, *rest = operator.run([*values[:at], dim, *values[at + 1 :]])
    # The real kernel stacks the slices, and then moves their dimension back.
    order = sorted(range(first.dim()), key=lambda own: own != dim)
    return torch.empty_permuted(first.shape, order, dtype=first.dtype, device=first.device), *rest


def _corrected(operator: Operator, values: list[Any], result: Any) -> Any:
    """`result`, with the real kernel's layouts."""
    if not (_may_differ(operator) or _forgets_channels_last(operator, values, result)):
        return result
    is_unusual = operator.name in _TRANSFORMS or not all(map(_is_plain, tensors_in(values)))
    if not (is_unusual and _is_known([values, result])):
        return result
    fakes = leaves(result)
    orders = real_orders(operator, stand_in(values), stand_in(fakes))
    if orders is None or len(orders) != len(fakes):
        return result
    corrected = [_in_order(fake, order) for fake, order in zip(fakes, orders, strict=True)]
    return type(result)(corrected) if isinstance(result, (list, tuple)) else corrected[0]


@functools.cache
def _may_differ(operator: Operator) -> bool:
    """Whether the operator makes tensors of its own in a layout that a probe can tell, and without a trace."""
    is_fresh = (
        operator.has_results and all(operator.fresh_results) and not (operator.is_view or operator.changes_metadata)
    )
    is_aten = operator.is_aten and not operator.is_ours
    draws_from_default = operator.is_random and "generator" not in operator.names
    return is_fresh and is_aten and not draws_from_default and not _TRUSTED.search(operator.name)


def _forgets_channels_last(operator: Operator, values: list[Any], result: Any) -> bool:
    """Whether a convolution may drop that layout: in a result of one pixel, or as it packs filters of one element."""
    if operator.name != "aten.convolution.default" or not result.is_cpu:
        return False
    weight = stand_in(values[1])
    return set(stand_in(result).sizes[2:]) == {1} or (set(weight.sizes[1:]) == {1} and weight.strides[0] > 1)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its dimensions are in order, with no broadcast, and no two with one stride, as windows may have."""
    if tensor.dim() < 2 or not _is_known([tensor]):
        return True
    typical = stand_in(tensor)
    strides = [stride for size, stride in zip(typical.sizes, typical.strides, strict=True) if size > 1]
    return typical.order == tuple(range(tensor.dim())) and len({0, *strides}) > len(strides)


def _in_order(fake: Any, order: Order | None) -> Any:
    if not isinstance(fake, torch.Tensor) or order is None or len(order) != fake.dim() or order == stand_in(fake).order:
        return fake
    return torch.empty_permuted(fake.shape, order, dtype=fake.dtype, device=fake.device)


def _is_known(values: list[Any]) -> bool:
    """Whether all is dense and no number depends on data."""
    tensors = tensors_in(values)
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return False
    numbers = leaves([values, [(tensor.shape, tensor.stride()) for tensor in tensors]])
    return all(_compat.hint(number) is not None for number in numbers if isinstance(number, SYMBOLIC))
