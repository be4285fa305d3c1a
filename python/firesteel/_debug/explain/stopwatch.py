"""Times the same step in eager and compiled. The extension does the arithmetic."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from firesteel import _compat

_MOST_RUNS = 9
_PATIENCE_SECONDS = 2.0

Lap = Callable[[], contextlib.AbstractContextManager[object]]


def compare(gpus: Collection[torch.device], **steps: Callable[[Lap], object]) -> dict[str, Any]:
    """Each of the `steps` does its forward inside one `Lap`, and any backward inside another.

    A step that raises is not run again, and keeps the times that it has.
    """
    watches = {name: _Stopwatch(gpus) for name in steps}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sound = [name for name, step in steps.items() if watches[name].repeat(step)]
        # Last, as tracing slows the launches after it. There can be only one profiler at a time.
        for name in sound if gpus and not _compat.is_profiling() else ():
            with contextlib.suppress(Exception):
                steps[name](watches[name].traced_lap)
    return {name: {"runs": watch.runs, "device_work": watch.device_work} for name, watch in watches.items()}


class _Stopwatch:
    def __init__(self, gpus: Collection[torch.device]) -> None:
        self._gpus = gpus
        self.runs: list[list[float]] = []
        self.device_work: list[list[tuple[float, float]]] = []

    def repeat(self, step: Callable[[Lap], object]) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(self.runs) < (_MOST_RUNS if time.monotonic() < deadline else 2):
            self.runs.append([])
            try:
                step(self._lap)
            except Exception:
                self.runs.pop()
                return False
        return True

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)

    @contextlib.contextmanager
    def _lap(self) -> Iterator[None]:
        self._synchronize()
        start = time.perf_counter()
        yield
        self._synchronize()
        self.runs[-1].append(time.perf_counter() - start)

    @contextlib.contextmanager
    def traced_lap(self) -> Iterator[None]:
        self._synchronize()
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
            yield
            self._synchronize()
        work = (it for it in trace.events() if it.device_type.name == "CUDA" and not it.is_user_annotation)
        self.device_work.append([(event.time_range.start, event.time_range.end) for event in work])
