"""Verify mode: compares each call of a compiled graph with eager, and explains a difference.

Both run on copies of the arguments, before the real call, which therefore does just what it does without this mode.
`first_difference` tells faults from the noise that `rounding` measures. On a fault, `diagnosis` has `shrink` cut the
`case` down, `blame` name a stage, and `script` write it out.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel import _compat
from firesteel._core import Unsupported, first_difference
from firesteel._debug.case import Case, calls_user_code, copy_module, line_of
from firesteel._debug.trial import Outcome, attempt, held_by, why_no_trial
from firesteel._debug.verify.diagnosis import Compiler, VerificationError, diagnose
from firesteel._options import Options

__all__ = ["VerificationError", "Verified"]


class Verified:
    """A compiled graph whose first `options.verify` calls are checked."""

    checks = failures = excuses = 0
    """How many calls have passed in this process, how many have not, and how many could not be checked."""

    def __init__(self, module: GraphModule, examples: Sequence[Any], options: Options, compiler: Compiler) -> None:
        # The compiler may change the graph that it is given.
        self._module, self._held = copy_module(module), list(held_by(module).values())
        self._compiled: Callable[..., Any] = compiler(module, examples, options)
        self._options, self._compiler, self._remaining = options, compiler, options.verify
        self._excuse: str | None = None

    def __call__(self, *args: Any) -> Any:
        if self._remaining > 0:
            self._check(args)
            self._remaining -= 1
        return self._compiled(*args)

    def _check(self, args: Sequence[Any]) -> None:
        case = Case(self._module, [*args, *self._held])
        if any(isinstance(arg, _compat.FakeTensor) for arg in args):
            return None
        if reason := why_no_trial(case.module, case.args):
            return self._excuse_once(reason)
        expected = case.eager()
        actual = attempt(self._compiled, args, held=self._held)
        if any(map(_is_refusal, actual.errors.values())):
            return None
        if calls_user_code(case.module) and first_difference(actual, expected) and not _repeats(case, expected):
            return self._excuse_once("it gives another result each time that eager runs it")
        found = case.difference(actual, expected)
        del actual, expected
        if found:
            Verified.failures += 1
            raise diagnose(case, found, self._compiler, self._options)
        Verified.checks += 1
        return None

    def _excuse_once(self, reason: str) -> None:
        Verified.excuses += 1
        if reason != self._excuse:
            self._excuse = reason
            start = "".join(f"\n  {line_of(node)}" for node in Case(self._module, ()).operators[:1])
            warnings.warn(f"firesteel cannot verify this graph, because {reason}{start}", stacklevel=4)


def _is_refusal(error: Exception) -> bool:
    """Whether it is no fault, and the real call is to raise it as it is."""
    return isinstance(error, (Unsupported, Warning, torch.OutOfMemoryError)) or "memory_budget" in str(error)


def _repeats(case: Case, expected: Outcome) -> bool:
    """Sums on a GPU may come out in any order, so there the samples of rounding have to tell."""
    is_on_gpu = any(getattr(arg, "is_cuda", False) for arg in case.args)
    return is_on_gpu or first_difference(case.eager(), expected) is None
