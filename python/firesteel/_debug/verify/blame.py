"""Runs a case with the output of one stage interpreted in place of every program, for `_core.blame` to judge.

Traces and graphs run on PyTorch's operators, and primitives and kernels on the reference interpreters.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from firesteel import _core
from firesteel._compile.split import needs_split
from firesteel._debug.case import Case
from firesteel._debug.observer import Observer, Tap, watching
from firesteel._debug.trial import attempt
from firesteel._record.ambient import without_grad_or_autocast
from firesteel._record.block import Block

MOST_ELEMENTS = 20_000_000
"""The reference interpreters compute a few million elements a second."""


class _Interpreter(Observer):
    def __init__(self) -> None:
        super().__init__()
        self.forward: str | None = None
        self.backward: str | None = None
        """The names of the stages that stand in for programs."""
        self.failure: Exception | None = None

    def is_listening(self, tap: Tap) -> bool:
        return self.forward is not None

    def stand_in(self, tap: Tap) -> Callable[..., Any]:
        return functools.partial(self.run, self._interpret, tap)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` without autograd and autocast, and notes what it raises."""
        try:
            with without_grad_or_autocast():
                return function(*args)
        except Exception as error:
            self.failure = error
            raise

    def _interpret(self, tap: Tap, inputs: list[Tensor | None], symbols: _core.Symbols) -> list[Tensor]:
        name, primitives = self.forward if tap.role == "forward" else self.backward, tap.stages["primitives"]
        if name in ("primitives", "fused", "program") and primitives.elements() > MOST_ELEMENTS:
            raise NotImplementedError("the tensors are too large to interpret")
        stage = primitives.fused() if name == "fused" else tap.stages.get(name or "") or tap.stages[tap.role]
        plain = [tensor.detach() if tensor is not None else None for tensor in inputs]
        return stage.stand_in(tap.stages["program"], plain, symbols)


def blame(case: Case, compile: Callable[[Case], Callable[..., Any]], raises: bool) -> tuple[str, str]:
    """The guilty stage, or all that may be, and a clause on it. With `raises`, the difference is an exception."""
    interpreter = _Interpreter()
    expected = {backward: case.eager(backward) for backward in (False, True)}

    def run_trace(*args: Any) -> Any:
        return interpreter.run(interpreter.taps[0].stages["trace"].call, args)

    def differs(forward: str, backward: str | None, must_run: bool) -> bool | None:
        forwards = sum(tap.role == "forward" for tap in interpreter.taps)
        is_flattened = any(map(_core.is_wrapper, case.args))
        if forward == "trace" and (forwards != 1 or is_flattened or needs_split(Block.of(case.module))):
            return None
        interpreter.forward, interpreter.backward, interpreter.failure = forward, backward, None
        actual = attempt(run_trace if forward == "trace" else compiled, case.args, backward=bool(backward))
        if isinstance(interpreter.failure, NotImplementedError) or (interpreter.failure and not must_run):
            return None
        return case.difference(actual, expected[bool(backward)], bool(backward)) is not None

    with watching(interpreter):
        compiled = compile(case)
        attempt(compiled, case.args)
        return _core.blame(differs, raises)
