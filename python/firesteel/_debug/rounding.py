"""Runs of eager that show how far rounding alone can move a result.

The first computes every float in float64 as well, which gives the error of eager's own result. One such sample may be
small by luck, and says nothing of a ReLU that is about to flip. So the others disturb each inexact operator by a few
roundings.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._compat import pytree
from firesteel._core import Operator, describe, rounding_of
from firesteel._debug.trial import Probe
from firesteel._values import tensors_in

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_FLOATS = (*_NARROW, torch.float64)
_UNITS = 32
"""The largest disturbance, in the last place of float32 or float64. Half precision gets one unit of its own."""


def probes(pairs: int) -> Iterator[Probe]:
    yield Float64()
    for seed in range(pairs):
        # Of two opposite disturbances, one moves a value that lies at a threshold across it.
        yield Disturbance(seed, 1.0)
        yield Disturbance(seed, -1.0)


def _is_float(value: Any, dtypes: tuple[torch.dtype, ...]) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in dtypes or value.layout is not torch.strided:
        return False
    # Eager's flex_attention traces its score function on fakes.
    return not (
        value.is_meta or isinstance(value, _compat.FakeTensor) or value.is_neg() or _compat.is_zero_tensor(value)
    )


class Float64(Probe):
    """Keeps a float64 *shadow* of each tensor's memory, and repeats every operator on the shadows.

    The program itself runs as ever, so autocast, random draws and choices of kernel are eager's. Where an operator
    cannot be repeated, the shadow of its result is the result itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self._shadows: weakref.WeakKeyDictionary[Any, tuple[torch.dtype, Tensor]] = weakref.WeakKeyDictionary()

    def reading(self, tensor: Tensor) -> Tensor:
        if not _is_float(tensor, _NARROW):
            return tensor
        storage = tensor.untyped_storage()
        dtype, flat = self._shadows.get(storage, (None, None))
        if flat is None or dtype is not tensor.dtype or len(flat) != storage.nbytes() // tensor.element_size():
            flat = tensor.new_empty(0).set_(storage).double()
            self._shadows[storage] = tensor.dtype, flat
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _forget(self, values: Iterable[Any]) -> None:
        for value in values:
            if _is_float(value, _NARROW):
                self._shadows.pop(value.untyped_storage(), None)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if value in _NARROW else value
        return self.reading(value) if isinstance(value, Tensor) else value

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ == _compat.TRITON_LAUNCH:
            # It writes behind the dispatcher's back.
            self._forget(kwargs["kwargs"].values())
        if not isinstance(func, _compat.OpOverload) or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        operator = describe(func)
        values = operator.bind(args, kwargs)
        written, is_random = _written(operator, values), operator.draws(values)
        repeats = func.namespace == "aten" and not is_random and all(_is_float(it, _NARROW) for it in written)
        wide = None
        if repeats and any(_is_float(operand, _NARROW) for operand in tensors_in(values)):
            try:
                wide_args, wide_kwargs = pytree.tree_map(self._widen, (args, kwargs))
                wide = tensors_in(func(*wide_args, **wide_kwargs))
            except (RuntimeError, IndexError):
                wide = None
        result = func(*args, **kwargs)
        if wide is None:
            self._forget(written)
        elif not written:
            for narrow, precise in zip(tensors_in(result), wide, strict=False):
                if _is_float(narrow, _NARROW) and narrow.shape == precise.shape and 0 not in narrow.stride():
                    self.reading(narrow).copy_(precise)
        return result


def _written(operator: Operator, values: list[Any]) -> list[Tensor]:
    return tensors_in([values[at] for at in operator.written])


class Disturbance(Probe):
    """Moves each inexact result, or the largest operand of a sum, by a few units in its last place.

    It also fills uninitialized memory, which a program may return and no two runs agree on.
    """

    def __init__(self, seed: int, sign: float) -> None:
        super().__init__()
        self._seed, self._sign = seed, sign
        self._generators: dict[torch.device, torch.Generator] = {}

    def _disturbed(self, tensor: Tensor) -> Tensor:
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self._seed)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        reach = max(torch.finfo(tensor.dtype).eps, _UNITS * torch.finfo(wide).eps)
        factors = torch.empty_like(tensor, dtype=wide).uniform_(
            -reach, reach, generator=self._generators[tensor.device]
        )
        # Whole numbers are mostly exact: counts, masks, and functions at their limits.
        moved = (tensor * (1 + self._sign * factors)).to(tensor.dtype)
        return torch.empty_like(tensor).copy_(torch.where(tensor == tensor.round(), tensor, moved))

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        operator = describe(func) if isinstance(func, _compat.OpOverload) else None
        if func.is_view if operator else not func.__name__.startswith("flex_attention"):
            return func(*args, **kwargs)
        rounding = rounding_of(operator, self.is_in_backward) if operator else "sum"
        if rounding == "sum":
            written = set(map(id, _written(operator, operator.bind(args, kwargs)) if operator else ()))
            operands = [arg for arg in args if _is_float(arg, _FLOATS) and id(arg) not in written]
            if operands:
                largest = max(operands, key=Tensor.numel)
                args = [self._disturbed(arg) if arg is largest else arg for arg in args]
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if rounding == "uninitialized" and isinstance(result, Tensor) and result.layout is torch.strided:
            unknown = torch.nan if result.is_floating_point() else 0
            return result if 0 in result.stride() else result.fill_(unknown if self._sign > 0 else 1)
        if rounding == "pointwise" and _is_float(result, _FLOATS) and 0 not in result.stride():
            result.copy_(self._disturbed(result))
        return result
