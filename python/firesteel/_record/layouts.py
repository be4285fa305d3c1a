"""Runs operators on fakes, and gives a result the type of the real one where the fake kernel is known to differ.

Most layouts differ only when an operand is not contiguous, and differently by device and by version of torch, so the
real kernel is asked: it runs once on ones, and the order of its result's dimensions is kept.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch

from firesteel import _compat
from firesteel._record.operators import Operator
from firesteel._record.scalars import SYMBOLIC
from firesteel._record.trace import leaves, tensors_in

_UPSAMPLE_BACKWARD = re.compile(r"aten\._?upsample_\w+_backward\.default")
_NORMALIZATION = re.compile(r"aten\._?native_(layer_norm|group_norm|batch_norm(_legit\w*)?)\.(default|no_stats)")
# These lay their results out for the library that computes them, even from a contiguous operand.
_TRANSFORMS = {f"aten._fft_{kind}.default" for kind in ("r2c", "c2c", "c2r")}
_UNIQUE_SLICES = {"aten.unique_dim.default", "aten.unique_consecutive.default"}
_SUSPECTS = {
    "aten.channel_shuffle.default",
    "aten.copysign.Tensor",
    "aten.div.Tensor_mode",
    "aten.floor_divide.default",
    "aten.gcd.default",
    "aten.heaviside.default",
    "aten.index.Tensor",
    "aten.lcm.default",
    "aten.ldexp.Tensor",
    "aten.log_sigmoid_forward.default",
    "aten.logit_backward.default",
    "aten._native_batch_norm_legit.default",
    "aten._native_batch_norm_legit.no_stats",
    "aten.native_batch_norm.default",
    "aten.native_dropout_backward.default",
    "aten.pow.Scalar",
    "aten.roll.default",
    "aten.special_xlog1py.default",
    "aten.xlogy.Tensor",
    *(f"aten.{name}.default" for name in ("logaddexp", "logaddexp2", "logical_and", "logical_or", "logical_xor")),
    *_TRANSFORMS,
    *(f"aten.{kind}_pad{rank}d.default" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
}


class _Typical(NamedTuple):
    """A tensor at the sizes of the call that is being recorded."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def run_on_fakes(operator: Operator, values: list[Any]) -> Any:
    if _UPSAMPLE_BACKWARD.fullmatch(operator.name):
        # Most of these have no fake kernel that takes symbolic sizes.
        gradient, _, input_sizes, *_ = values
        layout = _compat.suggested_memory_format(gradient)
        return torch.empty(input_sizes, dtype=gradient.dtype, device=gradient.device, memory_format=layout)
    if operator.name in _UNIQUE_SLICES and values[operator.names.index("dim")] is not None:
        return _unique_slices(operator, values)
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
    """`result`, or the same with another layout for its first tensor."""
    is_suspect = operator.name in _SUSPECTS
    combines = operator.is_pointwise and isinstance(result, torch.Tensor) and len(tensors_in(values)) > 1
    if not (is_suspect or combines) or not _is_known([values, result]):
        return result
    operands = [_typical(tensor) for tensor in tensors_in(values)]
    is_unusual = is_suspect and (operator.name in _TRANSFORMS or not all(map(_is_sorted, operands)))
    if not is_unusual and not any(map(_has_ties, operands)):
        return result
    first, *rest = leaves(result)
    real = _real_result(operator, _typical(values))
    if real is None or _order(real) == _order(_typical(first)):
        return result
    first = torch.empty_permuted(first.shape, _order(real), dtype=first.dtype, device=first.device)
    return (first, *rest) if rest else first


def _is_known(values: list[Any]) -> bool:
    """Whether all is dense and no number depends on data."""
    tensors = tensors_in(values)
    numbers = leaves([values, [tensor.shape for tensor in tensors]])
    has_hints = all(_compat.hint(number) is not None for number in numbers if isinstance(number, SYMBOLIC))
    return has_hints and all(tensor.layout is torch.strided for tensor in tensors)


def _typical(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Typical(value.dtype, value.device, _typical(value.shape), _typical(value.stride()))
    if isinstance(value, (list, tuple)):
        return tuple(map(_typical, value))
    return _compat.hint(value) if isinstance(value, SYMBOLIC) else value


def _order(tensor: _Typical) -> list[int]:
    """The dimensions from outermost to innermost."""
    return sorted(range(len(tensor.sizes)), key=lambda dim: (-tensor.strides[dim], tensor.sizes[dim] == 1))


def _is_sorted(tensor: _Typical) -> bool:
    order = [dim for dim in _order(tensor) if tensor.sizes[dim] > 1]
    return order == sorted(order)


def _has_ties(tensor: _Typical) -> bool:
    """Whether two dimensions have one stride, as windows may. Real and fake kernels break such a tie differently."""
    strides = [stride for size, stride in zip(tensor.sizes, tensor.strides, strict=True) if size > 1 and stride]
    return len(set(strides)) < len(strides)


@functools.lru_cache(maxsize=256)
def _real_result(operator: Operator, typical: tuple[Any, ...]) -> _Typical | None:
    def real(value: Any) -> Any:
        if not isinstance(value, _Typical):
            return tuple(map(real, value)) if isinstance(value, tuple) else value
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(value.sizes, value.strides, strict=True))
        # Zero is in range as an index, and one is safe as a divisor.
        filling = operator.name != "aten.index.Tensor"
        storage = torch.full((span,), filling, dtype=value.dtype, device=value.device)
        return storage.as_strided(value.sizes, value.strides)

    with _compat.without_modes():
        try:
            result: _Typical = _typical(leaves(operator.run([real(value) for value in typical]))[0])
        except (RuntimeError, IndexError):
            # The compiled program makes the same call, and reports the error in its place.
            return None
    return result
