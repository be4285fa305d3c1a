"""A backend that compiles as firesteel does, and tells a profile of each graph and each run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pkgutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel import _backend, _compat, _core
from firesteel._compile.fallback import FallbackWarning
from firesteel._debug.explain.memory import measure_eager
from firesteel._debug.explain.report import Report
from firesteel._debug.explain.stopwatch import Lap, compare
from firesteel._debug.observer import watching
from firesteel._debug.trial import attempt, held_by, why_no_trial
from firesteel._record.block import Block
from firesteel._values import tensors_in


@contextlib.contextmanager
def _noting_fallbacks(graph: _core.GraphProfile) -> Iterator[None]:
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            yield
    finally:
        for warning in caught:
            if warning.category is FallbackWarning:
                graph.fell_back(str(warning.message))
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _watching_backward(graph: _core.GraphProfile, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The backward of a graph on wrapper subclasses is compiled like a forward, when its node first runs."""
    stack = contextlib.ExitStack()

    def begin(*_: Any) -> None:
        stack.enter_context(watching(graph))
        graph.set_in_backward(True)
        stack.callback(graph.set_in_backward, False)

    def call(*args: Any) -> Any:
        first, results = _compat.next_node_number(), compiled(*args)
        for node in {result.grad_fn for result in tensors_in(results)}:
            if node and _compat.node_number(node) >= first:
                node.register_prehook(begin)
                node.register_hook(lambda *_: stack.close())
        return results

    return call


class Session:
    """The backend itself. A copy of a compiled module shares it, and a saved one gets the ordinary backend."""

    def __init__(
        self, on_arguments: Callable[[Sequence[Any]], None] | None = None, finds_iterations: bool = True
    ) -> None:
        """`on_arguments` sees those of graphs. Unless it `finds_iterations`, the caller begins and times each."""
        self.profile, self.is_paused = _core.Profile(), False
        self.gpus: set[torch.device] = set()
        self._on_arguments, self._finds_iterations = on_arguments, finds_iterations
        self._failures_seen: dict[Any, int] = {}
        self._breaks_mark, self._breaks = _compat.graph_break_mark(), dict[Any, Any]()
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

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Graphs run as they do without a report."""
        self.profile.set_paused(True)
        self.is_paused = True
        try:
            yield
        finally:
            self.profile.set_paused(False)
            self.is_paused = False

    def _note_breaks(self) -> None:
        self._breaks |= {it.line or it.reason: it for it in _compat.graph_breaks_since(self._breaks_mark)}

    def _dynamo_starts(self, _: Any) -> None:
        self._note_breaks()
        self._dynamo_start = time.perf_counter()

    def _dynamo_ends(self, _: Any) -> None:
        self.profile.dynamo_took(time.perf_counter() - self._dynamo_start)

    def __call__(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        examples = _backend.drop_size_arguments(module, examples, _compat.backend_being_served())
        held, calls = list(held_by(module).values()), itertools.count()
        values = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
        self.gpus |= {value.device for value in values if value.device.type == "cuda"}
        graph, start = self.profile.add_graph(self._facts(module)), time.perf_counter()
        with watching(graph):
            compiled = _backend.compile_graph(module, examples, _backend.settings_for(module, mode, options))
        self._dynamo_start += time.perf_counter() - start

        if any(map(_core.is_wrapper, examples)):
            compiled = _watching_backward(graph, compiled)

        def timed(args: Sequence[Any]) -> Any:
            start = time.perf_counter()
            result = compiled(*args)
            graph.called(time.perf_counter() - start)
            return result

        def call(*args: Any) -> Any:
            if self.is_paused:
                return timed(args)
            if self._on_arguments:
                self._on_arguments([*args, *held])
            is_first = next(calls) == 0
            with _noting_fallbacks(graph) if is_first else contextlib.nullcontext():
                if is_first and not why_no_trial(module, [*args, *held]):
                    self._measure(graph, Block.of(module), compiled, args, held)
                # A call during a backward is a recomputation.
                graph.calling(self._finds_iterations and _compat.current_pass() < 0)
                with watching(graph):
                    return timed(args)

        return call

    def _measure(self, graph: _core.GraphProfile, eager: Block, compiled: Any, args: Any, held: Any) -> None:
        """Runs a graph on copies for eager's memory, and for both times if there is no whole function to time."""
        if memory := measure_eager(eager, args, held):
            graph.measured_eager(*memory)

        def step(function: Callable[..., Any], lap: Lap) -> None:
            for error in attempt(function, args, prefers_loss=True, held=held, lap=lap).errors.values():
                raise error

        if self._finds_iterations:
            with self.paused(), watching(graph):
                steps = {"firesteel": functools.partial(step, compiled), "eager": functools.partial(step, eager)}
                graph.compared(compare(self.gpus, **steps))

    def __deepcopy__(self, memo: object) -> Session:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{_backend.__name__}:backend",)

    def _facts(self, module: GraphModule) -> dict[str, Any]:
        code, ending = _compat.code_being_compiled(), _compat.graph_break_of(module)
        failures = _compat.guard_failures(code)
        seen, self._failures_seen[code] = self._failures_seen.get(code, 0), len(failures)
        return {
            "function": code.co_name if code else "?",
            "line": (code.co_filename, code.co_firstlineno) if code else None,
            "operators": sum(node.op.startswith("call") for node in module.graph.nodes),
            "graph_break": ending and ending._asdict(),
            "recompile_reasons": list(dict.fromkeys(failures[seen:])),
        }

    def report(self, title: str) -> Report:
        self._note_breaks()
        facts = {
            "title": title,
            "versions": {"firesteel": _core.__version__, "torch": str(torch.__version__)},
            "threads": torch.get_num_threads(),
            "graph_breaks": [found._asdict() for found in self._breaks.values()],
        }
        return Report(self.profile.report(facts))
