"""Finds the first way in which an outcome differs from eager's. `_core.Gap` tells a fault from rounding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from firesteel._core import Gap
from firesteel._debug.trial import Outcome

_NORM_MARGIN, _PEAK_MARGIN = 4.0, 8.0
"""How many times the noise a difference may be: in its L2 norm, and in its largest element."""


class Difference(NamedTuple):
    kind: Literal["error", "form", "aliasing", "values"]
    name: str
    """As in `Outcome`."""
    detail: str
    """Completes a sentence that begins with the name."""
    size: float = 0.0
    """For values: the largest difference, if all are finite."""


def first_difference(actual: Outcome, expected: Outcome, samples: Iterable[Outcome] = ()) -> Difference | None:
    """`samples` are runs of eager that differ from `expected` by rounding alone. Only as many are taken as needed."""
    for phase in ("forward", "backward"):
        ours, theirs = actual.errors.get(phase), expected.errors.get(phase)
        if ours and not theirs:
            return Difference("error", f"the {phase}", f"raises {ours!r}, and eager's does not")
        # Eager may have run out of memory, and the caller may never ask for the gradient that it refuses.
        if theirs and not ours and phase == "forward" and not isinstance(theirs, torch.OutOfMemoryError):
            return Difference("error", "the forward", f"succeeds, and eager's raises {theirs!r}")
    compared = (name for name in expected.values if name in actual.values)
    suspects = {name: how for name in compared if (how := _mismatch(name, actual.values[name], expected.values[name]))}
    remaining = iter(samples)
    while suspects and (sample := next(remaining, None)):
        suspects = {name: how for name, how in suspects.items() if not _is_noise(name, how, sample, expected)}
    for name, how in suspects.items():
        return Difference("values", name, str(how), how.size) if isinstance(how, Gap) else how
    for name, owner in expected.aliases.items():
        if actual.aliases.get(name, owner) != owner:
            ours_is, theirs_is = (_sharing(name, first) for first in (actual.aliases[name], owner))
            return Difference("aliasing", name, f"{ours_is}, and eager's {theirs_is}")
    return None


def _mismatch(name: str, actual: Any, expected: Any) -> Difference | Gap | None:
    if _form(actual) != _form(expected):
        return Difference("form", name, f"is {_form(actual)}, and eager's is {_form(expected)}")
    ours, theirs = _numbers(actual), _numbers(expected)
    if ours is None or theirs is None or torch.equal(ours, theirs):
        return None
    last_places = 2 * torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0
    gap = Gap(
        ours, theirs, negligible=last_places, peak_margin=_PEAK_MARGIN, norm_margin=_NORM_MARGIN, filters_noise=True
    )
    return None if gap.is_explained() else gap


def _is_noise(name: str, mismatch: Difference | Gap, sample: Outcome, expected: Outcome) -> bool:
    moved, unmoved = _numbers(sample.values.get(name)), _numbers(expected.values[name])
    if moved is None or unmoved is None or name == "random state":
        return False
    # A size that depends on data may depend on its rounding.
    return moved.shape != unmoved.shape or (isinstance(mismatch, Gap) and mismatch.is_explained([moved]))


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
