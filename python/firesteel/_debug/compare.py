"""Decides whether two outcomes differ by more than rounding explains."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from firesteel._debug.trial import Outcome

_NORM_MARGIN, _PEAK_MARGIN = 4.0, 8.0
"""How many times the noise a difference may be: in its L2 norm, and in its largest element."""
_MASK_RATIO = 1e6
"""Elements this much larger than any that differs, as those of an attention mask are, do not count as noise."""


@dataclass(frozen=True)
class Difference:
    kind: Literal["error", "form", "aliasing", "values"]
    name: str
    """As in `Outcome`."""
    detail: str
    """Completes a sentence that begins with the name."""
    size: float = 0.0
    """For values: the largest difference between finite elements."""


def first_difference(actual: Outcome, expected: Outcome, samples: Iterable[Outcome] = ()) -> Difference | None:
    """`samples` are runs of eager that differ from `expected` by rounding alone. Only as many are taken as needed."""
    for phase in ("forward", "backward"):
        ours, theirs = actual.errors.get(phase), expected.errors.get(phase)
        if ours and not theirs:
            return Difference("error", f"the {phase}", f"raises {ours!r}, and eager's does not")
        # Eager may have run out of memory, and the caller may never ask for the gradient that it refuses.
        if theirs and not ours and phase == "forward" and not isinstance(theirs, torch.OutOfMemoryError):
            return Difference("error", "the forward", f"succeeds, and eager's raises {theirs!r}")
    suspects = []
    for name, value in expected.values.items():
        if name in actual.values and _form(actual.values[name]) != _form(value):
            detail = f"is {_form(actual.values[name])}, and eager's is {_form(value)}"
            suspects.append(_Suspect(Difference("form", name, detail), value))
        elif name in actual.values and (gap := _Gap.between(actual.values[name], value)):
            suspects.append(_Suspect(Difference("values", name, ""), value, gap))
    remaining = iter(samples)
    while suspects and (sample := next(remaining, None)):
        suspects = [suspect for suspect in suspects if not suspect.is_explained_by(sample)]
    if suspects:
        return suspects[0].difference()
    for name, owner in expected.aliases.items():
        if actual.aliases.get(name, owner) != owner:
            ours_is, theirs_is = (_sharing(name, first) for first in (actual.aliases[name], owner))
            return Difference("aliasing", name, f"{ours_is}, and eager's {theirs_is}")
    return None


def _sharing(name: str, first: str) -> str:
    return "has memory of its own" if first == name else f"shares the memory of {first}"


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of sizes {list(value.shape)} on {value.device}"
    return str(value) if value is None or isinstance(value, str) else f"a {type(value).__name__}"


def _numbers(value: Any) -> Tensor | None:
    if isinstance(value, (bool, int, float)):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device="cpu")
    if not isinstance(value, Tensor):
        return None
    dense = (value if value.layout is torch.strided else value.to_dense()).resolve_conj().resolve_neg()
    if dense.is_floating_point() and dense.element_size() == 1:
        return dense.to(torch.bfloat16)
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """Infinite where only one is finite. Integers are 0 or 1 apart."""
    if not b.is_floating_point():
        return (a != b).float()
    wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    distances = (a.to(wide) - b.to(wide)).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return distances.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _norm_and_peak(distances: Tensor) -> tuple[float, float]:
    return float(torch.linalg.vector_norm(distances, dtype=torch.float64)), float(distances.max())


class _Gap:
    """The distances between a result and eager's, and the largest noise seen so far."""

    def __init__(self, distances: Tensor, expected: Tensor) -> None:
        self.distances, self._expected = distances, expected
        self._noise = 0.0, 0.0

    @staticmethod
    def between(actual: Any, expected: Any) -> _Gap | None:
        ours, theirs = _numbers(actual), _numbers(expected)
        if ours is None or theirs is None or torch.equal(ours, theirs):
            return None
        distances = _distances(ours, theirs)
        if theirs.is_floating_point():
            last_place = (2 * torch.finfo(theirs.dtype).eps * theirs.abs()).nan_to_num(0, 0)
            distances = distances.masked_fill(distances <= last_place, 0)
        return _Gap(distances, theirs) if distances.any() else None

    def is_explained_by(self, sample: Tensor) -> bool:
        noise = _distances(sample, self._expected)
        # An element that rounding can make infinite, or that was never written, may be anything.
        self.distances = self.distances.masked_fill(noise.isinf(), 0)
        if not self.distances.any():
            return True
        ignored = noise.isinf()
        if self._expected.is_floating_point():
            scale = (self._expected.abs() + self.distances)[self.distances > 0].max()
            ignored |= self._expected.abs() / _MASK_RATIO > scale
        norm, peak = _norm_and_peak(noise.masked_fill(ignored, 0))
        self._noise = max(self._noise[0], norm), max(self._noise[1], peak)
        norm, peak = _norm_and_peak(self.distances)
        return norm <= _NORM_MARGIN * self._noise[0] and peak <= _PEAK_MARGIN * self._noise[1]

    def describe(self, name: str) -> Difference:
        count = f"in {int(self.distances.count_nonzero())} of {self.distances.numel()} elements"
        size = float(self.distances.nan_to_num(posinf=0).max())
        if not self._expected.is_floating_point():
            return Difference("values", name, f"differs from eager's {count}")
        if self.distances.isinf().any():
            return Difference("values", name, f"differs from eager's {count}, and is not finite in the same places")
        detail = f"differs from eager's {count}, by up to {size:.3g}; rounding accounts for {self._noise[1]:.2g}"
        return Difference("values", name, detail, size)


@dataclass
class _Suspect:
    found: Difference
    expected: Any
    gap: _Gap | None = None

    def is_explained_by(self, sample: Outcome) -> bool:
        numbers, expected = _numbers(sample.values.get(self.found.name)), _numbers(self.expected)
        if numbers is None or expected is None or self.found.name == "random state":
            return False
        # A size that depends on data may depend on its rounding.
        return numbers.shape != expected.shape or (self.gap is not None and self.gap.is_explained_by(numbers))

    def difference(self) -> Difference:
        return self.gap.describe(self.found.name) if self.gap else self.found
