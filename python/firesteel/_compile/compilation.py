"""One compile: records a function on fake tensors, completes its derivatives, and hands the trace to Rust."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from firesteel import _compat, _core
from firesteel._compat import FakeTensorMode, pytree
from firesteel._core import ResultCache, Unsupported
from firesteel._options import Options
from firesteel._progress import showing_progress
from firesteel._record.ambient import Ambient, aside
from firesteel._record.derivatives import DISTRUSTED_RULES, record_formula
from firesteel._record.obstacles import NeedsEager, Obstacle
from firesteel._record.recorder import Recorder
from firesteel._values import NUMBERS, SYMBOLIC, why_not_plain

_log = logging.getLogger("firesteel")


def check_plain(args: Sequence[Any], names: Mapping[int, str] = {}) -> None:
    """`names` are by id."""
    for arg in args:
        if isinstance(arg, torch.Tensor) and (reason := why_not_plain(arg, names.get(id(arg), "an argument"))):
            raise Unsupported(reason)


@contextlib.contextmanager
def recording_state() -> Iterator[None]:
    """The state in which fakes are made and run. Whatever the program changes is put back afterwards."""
    inference = torch.is_inference_mode_enabled()
    # Inference mode is `no_grad` to the compiler; it is in force again when the results are allocated.
    with showing_progress(), aside() as before, torch.inference_mode(False):
        torch.set_grad_enabled(before.grad_enabled and not inference)
        torch.set_autocast_cache_enabled(before.autocast_cache and not inference)
        yield


class Recording(NamedTuple):
    """A finished trace, with what it assumes and changes of the thread's settings."""

    trace: _core.Trace
    constants: list[Any]
    attention: tuple[Any, ...] | None
    """The attention backends that were enabled, if they matter. Dynamo does not guard them."""
    before: Ambient
    after: Ambient

    def compile(self, options: Options, **request: Any) -> _core.Compiled:
        # The caller may be under `torch.compile`, which would take up any Python frame.
        assumed = self.attention and (torch.compiler.disable(_compat.attention_switches), self.attention)
        request |= {"constants": self.constants, "assumed": assumed, "leave": self.after.since(self.before)}
        return _core.compile(self.trace, budget=options.memory_budget, replay=options.cuda_graphs, **request)


class Compilation:
    """Made and used under `recording_state`. Each of its two steps gives an `Obstacle` if it cannot be done."""

    def __init__(self, fakes: Sequence[Any], fake_mode: FakeTensorMode) -> None:
        self._recorder, self._fakes, self._results = Recorder(fake_mode), fakes, ResultCache(fake_mode)
        if any(isinstance(number, SYMBOLIC) for fake in fakes for number in _numbers_of(fake)):
            self._recorder.become_symbolic()
        for fake in fakes:
            self._recorder.add_argument(fake)
        self._before, self._attention = Ambient.now(), _compat.attention_switches()

    def record(self, function: Callable[..., Any]) -> Obstacle | None:
        try:
            with self._faking():
                with self._recorder:
                    self.results, self.structure = pytree.tree_flatten(function(*self._fakes))
                    self._recorder.end(list(map(self._output, self.results)), self._fakes)
                self._after = Ambient.now()
                self._after.without_autocast().install()
                for work in self._recorder.deferred:
                    work()
        except Exception as error:
            return self._stopped_by(error)
        return None

    def _output(self, result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            self._recorder.check_returnable(fake := self._recorder.as_fake(result))
            return fake
        return result if isinstance(result, NUMBERS) else None

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        mode = self._recorder.fake_mode
        with _compat.faking(mode), patch.object(mode, "dispatch", self._results):
            yield

    def _stopped_by(self, error: Exception) -> Obstacle:
        _log.debug("a recording has failed", exc_info=True)
        if isinstance(error, NeedsEager):
            line = error.line or self._recorder.line
            return Obstacle(error, line, culprit=line)
        return Obstacle(error, self._recorder.line)

    def compile(
        self,
        options: Options,
        guard: Callable[[], Callable[[Sequence[Any]], bool]] | None = None,
        keep: Callable[[Recording], None] | None = None,
        **request: Any,
    ) -> _core.Compiled | Obstacle:
        """A function of the recording's arguments that returns its outputs.

        It holds only for calls that pass what `guard` makes. `request` has further keywords for `_core.compile`.
        """
        recorder = self._recorder
        try:
            trace = self.derived_trace()
        except Exception as error:
            return self._stopped_by(error)

        def compilers(extras: list[torch.Tensor]) -> Any:
            added = len(extras) + len(recorder.literals)
            return options.delegate and options.delegate(recorder.examples(extras), added, recorder.fake_mode)

        attention = self._attention if recorder.chose_attention else None
        recording = Recording(trace, recorder.literals, attention, self._before, self._after)
        try:
            if keep:
                keep(recording)
            accepts = guard and torch.compiler.disable(guard())
            return recording.compile(options, delegate=options.delegate and compilers, accepts=accepts, **request)
        except Exception as error:
            return Obstacle(error, culprit=None if trace.culprit is None else recorder.culprit(trace.culprit))

    @property
    def literals(self) -> list[torch.Tensor]:
        """The real tensors that the program holds, which are the trace's first arguments."""
        return self._recorder.literals

    def mask_pattern(self) -> str | None:
        """In the place of `compile`: what the recording's one result does as an attention mask."""
        with self._faking():
            return self._recorder.finish(())[0].mask_pattern()

    def derived_trace(self) -> _core.Trace:
        """The trace, with PyTorch's own derivative for each call that needs one."""
        with self._faking():
            trace, underived = self._recorder.finish(DISTRUSTED_RULES)
            for call in underived:
                record_formula(self._recorder, call)
            return self._recorder.finish(DISTRUSTED_RULES)[0] if underived else trace


def _numbers_of(fake: Any) -> Sequence[Any]:
    return (*fake.shape, *fake.stride(), fake.storage_offset()) if isinstance(fake, torch.Tensor) else (fake,)
