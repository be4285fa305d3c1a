"""Shows on a terminal that a long compile is getting on, in one line that is erased when it ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from firesteel import _compat

QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25
_ERASE = "\r\x1b[K"


class _Ticker(threading.Thread):
    """Looks at what another thread is doing, which therefore has nothing to report and pays nothing."""

    def __init__(self, activity: str | None) -> None:
        super().__init__(name="firesteel progress", daemon=True)
        self._activity, self._worker, self._start = activity, threading.get_ident(), time.monotonic()
        self._stream, self._done = sys.stderr, threading.Event()

    def run(self) -> None:
        if self._done.wait(QUIET_SECONDS):
            return
        with contextlib.suppress(OSError, ValueError):
            while not self._done.is_set():
                activity = self._activity or _activity(sys._current_frames().get(self._worker))
                line = f"firesteel: {time.monotonic() - self._start:.0f} s, {activity}"
                printable = "".join(char if char.isprintable() else "?" for char in line)
                self._write(_ERASE + printable[: shutil.get_terminal_size().columns - 1])
                self._done.wait(_TICK_SECONDS)
            self._write(_ERASE)

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()

    def finish(self) -> None:
        self._done.set()
        self.join()


def _activity(frame: FrameType | None) -> str:
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "firesteel._compile.compilation":
            return "compiling: recording operators" if function == "__init__" else "compiling: generating kernels"
        if place := _compat.line_being_traced(frame):
            return f"compiling: Dynamo is at {os.path.basename(place[0])}:{place[1]}"
        frame = frame.f_back
    return "compiling"


class _State(threading.local):
    ticker: _Ticker | None = None


_state = _State()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


@contextlib.contextmanager
def showing_progress(activity: str | None = None) -> Iterator[None]:
    """Only the outermost use counts. Without `activity`, the line says where the compile is."""
    if _state.ticker or not _is_terminal():
        yield
        return
    _state.ticker = ticker = _Ticker(activity)
    ticker.start()
    try:
        yield
    finally:
        _state.ticker = None
        ticker.finish()


def follow_dynamo() -> None:
    """Makes the line cover Dynamo's tracing, which comes before the backend is called and takes longest.

    `torch.compiler.reset()` undoes it, so it is asked for again with each graph.
    """
    if _is_terminal():
        _compat.while_serving_us(showing_progress)
