"""What the extension shows of a compile and its runs, to a report or to verify mode.

Nothing is kept or measured for code that is compiled outside `watching`.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from firesteel import _core

_PROGRAMS = ("forward", "backward", "recall")


class Tap:
    """One loaded program. While it is open, its runs are timed or left to `stand_in`."""

    def __init__(self, observer: Observer, role: str, stages: dict[str, _core.Stage], decisions: Any) -> None:
        self.observer, self.role, self.stages, self.decisions = observer, role, stages, decisions

    @property
    def is_open(self) -> bool:
        return self.observer.is_listening(self)

    @property
    def stand_in(self) -> Callable[..., Any] | None:
        return self.observer.stand_in(self)

    def ran(self, run: _core.Run) -> None:
        self.observer.ran(self, run)


class Observer:
    """Collects the stages that lead to each program. Subclasses decide what happens to its runs."""

    def __init__(self) -> None:
        self.taps: list[Tap] = []
        self.seconds: dict[str, float] = defaultdict(float)
        self._stages: dict[str, _core.Stage] = {}
        self._role, self._decisions = "forward", None

    def made(self, name: str, stage: _core.Stage) -> _core.Stage:
        """The compile goes on with what this returns."""
        self._stages[name] = stage
        if name in _PROGRAMS:
            self._role = name
        return stage

    def took(self, stage: str, seconds: float) -> None:
        self.seconds[stage] += seconds

    def decided(self, decisions: Any) -> None:
        self._decisions = decisions

    def loaded(self) -> Tap:
        self.taps.append(Tap(self, self._role, self._stages, self._decisions))
        self._stages, self._decisions = {}, None
        return self.taps[-1]

    def is_listening(self, tap: Tap) -> bool:
        return False

    def stand_in(self, tap: Tap) -> Callable[..., Any] | None:
        """A function of a run's inputs and symbols that gives its outputs."""
        return None

    def ran(self, tap: Tap, run: _core.Run) -> None:
        pass


@contextlib.contextmanager
def watching(observer: Observer | None) -> Iterator[None]:
    """Shows this thread's compiles to `observer`."""
    before = _core.swap_observer(observer)
    try:
        yield
    finally:
        _core.swap_observer(before)
