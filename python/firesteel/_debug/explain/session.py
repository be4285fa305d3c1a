"""A backend that compiles as firesteel does, and keeps what a report needs of each graph and each run."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from firesteel import _backend, _compat, _core
from firesteel._compile.fallback import FallbackWarning
from firesteel._debug.explain.memory import EagerMemory, measure_eager
from firesteel._debug.observer import Observer, Tap, watching
from firesteel._debug.trial import held_by

TIMED_STEPS = 12
"""Later steps run unwatched, but for the first few runs of anything new."""
_RUNS_OF_NEWCOMERS = 3
_RUNS_KEPT = 32


@dataclass
class Step:
    """The calls of graphs in one step of training or inference, and the runs of their programs."""

    calls: list[CompiledGraph] = field(default_factory=list)
    runs: list[tuple[Tap, _core.Run]] = field(default_factory=list)
    has_backward: bool = False


class CompiledGraph(Observer):
    """One of Dynamo's graphs."""

    def __init__(self, session: Session, module: GraphModule) -> None:
        super().__init__()
        self._session, self._module = session, module
        self._held = list(held_by(module).values())
        self.code = _compat.code_being_compiled()
        self.operators = sum(node.op.startswith("call") for node in module.graph.nodes)
        self.ending = _compat.graph_break_of(module)
        self.recompiles = session.new_guard_failures(self.code)
        self.fallback: str | None = None
        self.eager: EagerMemory | None = None
        self.runs: dict[Tap, deque[_core.Run]] = defaultdict(lambda: deque(maxlen=_RUNS_KEPT))
        self._is_new, self._since = True, time.perf_counter()

    def made(self, name: str, stage: _core.Stage) -> _core.Stage:
        if name == "trace":
            self.took("record", time.perf_counter() - self._since)
        return super().made(name, stage)

    def is_listening(self, tap: Tap) -> bool:
        return self._session.is_timing or len(self.runs[tap]) < _RUNS_OF_NEWCOMERS

    def ran(self, tap: Tap, run: _core.Run) -> None:
        self.runs[tap].append(run)
        self._session.ran(tap, run)
        self._since = time.perf_counter()

    def call(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        self._session.calling(self, [*args, *self._held])
        with self._noting_fallbacks() if self._is_new else contextlib.nullcontext():
            if self._is_new:
                self._is_new, self.eager = False, measure_eager(self._module, args)
            self._since = time.perf_counter()
            with watching(self):
                return compiled(*args)

    @contextlib.contextmanager
    def _noting_fallbacks(self) -> Iterator[None]:
        caught: list[warnings.WarningMessage] = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", FallbackWarning)
                yield
        finally:
            for warning in caught:
                if warning.category is FallbackWarning:
                    self.fallback = str(warning.message)
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


class Session:
    """The backend itself. A copy of a compiled module shares it, and a saved one gets the ordinary backend."""

    def __init__(self, on_arguments: Callable[[Sequence[Any]], None] | None = None, finds_steps: bool = True) -> None:
        """`on_arguments` sees those of every call of a graph. Unless it `finds_steps`, call `begin_step`."""
        self.graphs: list[CompiledGraph] = []
        self.steps = [Step()]
        self.dynamo_seconds = 0.0
        self.is_timing = True
        self._on_arguments, self._finds_steps = on_arguments, finds_steps
        self._failures_seen: dict[Any, int] = {}
        self._breaks_before = _compat.graph_break_counts()
        self._dynamo_start = time.perf_counter()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        listen = functools.partial(_compat.listen_to_dynamo, self._dynamo_starts, self._dynamo_ends)
        listen()
        # A script's `torch.compiler.reset()` drops the listeners.
        _compat.on_choosing(self, listen)
        try:
            yield
        finally:
            _compat.stop_listening_to_dynamo(self._dynamo_starts, self._dynamo_ends)

    def _dynamo_starts(self, _: Any) -> None:
        self._dynamo_start = time.perf_counter()

    def _dynamo_ends(self, _: Any) -> None:
        self.dynamo_seconds += time.perf_counter() - self._dynamo_start

    def __call__(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        graph, start = CompiledGraph(self, module), time.perf_counter()
        self.graphs.append(graph)
        with watching(graph):
            compiled = _backend.compile_graph(module, examples, _backend.settings_for(module, mode, options))
        self._dynamo_start += time.perf_counter() - start
        return lambda *args: graph.call(compiled, args)

    def __deepcopy__(self, memo: object) -> Session:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{_backend.__name__}:backend",)

    def new_guard_failures(self, code: Any) -> list[str]:
        failures = _compat.guard_failures(code)
        seen, self._failures_seen[code] = self._failures_seen.get(code, 0), len(failures)
        return list(dict.fromkeys(failures[seen:]))

    def graph_breaks(self) -> list[_compat.GraphBreak]:
        return _compat.graph_breaks_since(self._breaks_before)

    def begin_step(self) -> None:
        self.is_timing = len(self.steps) < TIMED_STEPS
        if self.is_timing and self.steps[-1].calls:
            self.steps.append(Step())

    def calling(self, graph: CompiledGraph, args: Sequence[Any]) -> None:
        if self._on_arguments:
            self._on_arguments(args)
        if self._finds_steps and self.is_timing and self._begins_step(graph):
            self.begin_step()
        if self.is_timing:
            self.steps[-1].calls.append(graph)

    def _begins_step(self, graph: CompiledGraph) -> bool:
        """A graph that comes again does, unless it may be a layer that a step of training uses twice or recomputes."""
        step, trains = self.steps[-1], any(step.has_backward for step in self.steps)
        return graph in step.calls and (step.has_backward or not trains) and _compat.current_pass() < 0

    def ran(self, tap: Tap, run: _core.Run) -> None:
        if self.is_timing:
            self.steps[-1].runs.append((tap, run))
            self.steps[-1].has_backward |= tap.role == "backward"

    def typical_step(self) -> Step:
        """The last of those with the commonest calls, and one with a backward if there is any.

        A step that was found may have taken in what followed it, such as an evaluation.
        """
        steps = [step for step in self.steps if step.has_backward] or self.steps
        counts = Counter(tuple(step.calls) for step in steps)
        return max(reversed(steps), key=lambda step: counts[tuple(step.calls)])
