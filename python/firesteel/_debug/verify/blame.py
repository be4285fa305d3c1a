"""Finds the first stage of the compiler whose output disagrees with eager.

The case is compiled once more and called again and again. Each time, the output of a later stage is interpreted in
place of every program: graphs on PyTorch's operators, and primitives and kernels on the reference interpreters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firesteel import _core
from firesteel._compile.split import needs_split
from firesteel._debug.case import Case
from firesteel._debug.observer import Observer, Tap, watching
from firesteel._debug.trial import attempt
from firesteel._record.ambient import Ambient
from firesteel._record.block import Block

MOST_ELEMENTS = 20_000_000
"""The reference interpreters compute a few million elements a second."""

DUTIES = {
    "record": "records the ATen operators",
    "functionalize": "removes views and writes",
    "simplify": "merges equal work",
    "differentiate": "applies the derivative rules and chooses what to save",
    "layout": "chooses memory layouts",
    "lower": "turns operators into primitives",
    "fuse": "forms kernels",
    "plan": "lets results share buffers",
    "emit": "generates machine code and runs it, beside the matrix routines",
}


class _Level(NamedTuple):
    stage: str
    forward: str
    backward: str | None
    """`None` where gradients are not compared yet."""


_LEVELS = [
    _Level("functionalize", "pure graph", None),
    _Level("simplify", "forward", None),
    _Level("differentiate", "forward", "derivatives"),
    _Level("simplify", "forward", "backward"),
    _Level("layout", "layouts", "layouts"),
    _Level("lower", "primitives", "primitives"),
    _Level("fuse", "fused", "fused"),
    _Level("plan", "program", "program"),
]


class _Interpreter(Observer):
    def __init__(self) -> None:
        super().__init__()
        self.level: _Level | None = None
        self.failure: Exception | None = None

    def is_listening(self, tap: Tap) -> bool:
        return self.level is not None

    def stand_in(self, tap: Tap) -> Callable[..., Any]:
        def interpret(inputs: list[torch.Tensor], symbols: _core.Symbols) -> list[torch.Tensor]:
            before = Ambient.now()
            try:
                before._replace(grad_enabled=False).without_autocast().install()
                plain = [tensor.detach() if tensor is not None else None for tensor in inputs]
                return self._stage(tap).stand_in(tap.stages["program"], plain, symbols)
            except Exception as error:
                self.failure = error
                raise
            finally:
                before.install()

        return interpret

    def _stage(self, tap: Tap) -> _core.Stage:
        assert self.level is not None
        name = self.level.forward if tap.role == "forward" else self.level.backward
        primitives = tap.stages["primitives"]
        if name in ("primitives", "fused", "program") and primitives.elements() > MOST_ELEMENTS:
            raise NotImplementedError("the tensors are too large to interpret")
        return primitives.fused() if name == "fused" else tap.stages.get(name or "") or tap.stages[tap.role]


def blame(case: Case, compile: Callable[[Case], Callable[..., Any]], raises: bool) -> list[str]:
    """The guilty stage, after those just before it whose output could not be interpreted.

    With `raises`, the difference is an exception, so a stage that raises is guilty.
    """
    interpreter, suspects = _Interpreter(), ["record"]
    expected = {backward: case.eager(backward) for backward in (False, True)}

    def disagrees(function: Callable[..., Any], backward: bool) -> bool | None:
        interpreter.failure = None
        actual = attempt(function, case.args, backward=backward)
        # Only its memory differs from the level before, so a plan has no excuse for failing where that one ran.
        may_fail = raises or (interpreter.level is _LEVELS[-1] and not suspects)
        if isinstance(interpreter.failure, NotImplementedError) or (interpreter.failure and not may_fail):
            return None
        return case.difference(actual, expected[backward], backward) is not None

    def replay(*args: Any) -> Any:
        try:
            if len(interpreter.taps) == 0 or needs_split(Block.of(case.module)):
                raise NotImplementedError("the graph has no one trace")
            Ambient.now()._replace(grad_enabled=False).without_autocast().install()
            return interpreter.taps[0].stages["trace"].call(list(args))
        except Exception as error:
            interpreter.failure = error
            raise

    with watching(interpreter):
        compiled = compile(case)
        attempt(compiled, case.args)
        verdict = disagrees(replay, False) if sum(tap.role == "forward" for tap in interpreter.taps) == 1 else None
        suspects = [] if verdict is False else suspects
        for level in _LEVELS:
            if verdict:
                break
            interpreter.level = level
            verdict = disagrees(compiled, level.backward is not None)
            suspects = [] if verdict is False else [*suspects, level.stage]
    return list(dict.fromkeys(suspects if verdict else [*suspects, "emit"]))
