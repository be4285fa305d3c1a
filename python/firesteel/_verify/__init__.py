"""Verify mode: compares each call of a compiled graph with eager, and explains a difference.

Both run on copies of the arguments, before the real call, which therefore does just what it does without this mode.
`compare` tells faults from the noise that `rounding` measures. On a fault, `diagnosis` has `shrink` cut the `case`
down, `blame` name a stage, and `script` write it out.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from firesteel._options import Options
from firesteel._trial import Outcome, attempt, can_copy, why_not_repeatable
from firesteel._verify.case import Case, calls_user_code, copy_module
from firesteel._verify.compare import first_difference
from firesteel._verify.diagnosis import Compiler, VerificationError, diagnose

__all__ = ["VerificationError", "Verified"]


class Verified:
    """A compiled graph whose first `options.verify` calls are checked."""

    checks = 0
    """How many calls have passed in this process."""

    def __init__(self, module: GraphModule, examples: Sequence[Any], options: Options, compiler: Compiler) -> None:
        # The compiler may change the graph that it is given.
        self._module = copy_module(module)
        self._compiled: Callable[..., Any] = compiler(module, examples, options)
        self._options, self._compiler, self._remaining = options, compiler, options.verify

    def __call__(self, *args: Any) -> Any:
        if self._remaining > 0 and can_copy(args):
            self._check(Case(self._module, args))
            self._remaining -= 1
        return self._compiled(*args)

    def _check(self, case: Case) -> None:
        if reason := why_not_repeatable(case.module):
            return self._give_up(reason)
        expected = case.eager()
        actual = attempt(self._compiled, case.args)
        if calls_user_code(case.module) and first_difference(actual, expected) and not _repeats(case, expected):
            return self._give_up("it gives another result each time that eager runs it")
        found = case.difference(actual, expected)
        del actual, expected
        if found:
            raise diagnose(case, found, self._compiler, self._options)
        Verified.checks += 1
        return None

    def _give_up(self, reason: str) -> None:
        self._remaining = 0
        warnings.warn(f"firesteel cannot verify this graph, because {reason}", stacklevel=4)


def _repeats(case: Case, expected: Outcome) -> bool:
    """Sums on a GPU may come out in any order, so there the samples of rounding have to tell."""
    is_on_gpu = any(getattr(arg, "is_cuda", False) for arg in case.args)
    return is_on_gpu or first_difference(case.eager(), expected) is None
