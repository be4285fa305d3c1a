"""A backend that compiles as firesteel does, and tells a profile of each graph and each run."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import re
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
from firesteel._debug.observer import Observer, Tap, watching
from firesteel._debug.trial import held_by

_TERSE_REASONS = {
    "step_unsupported": "Something in this statement cannot be traced, and Dynamo cannot resume after it",
    "generic_jump": "Python branches on a tensor's value; torch.where or torch.cond would stay in the graph",
}


class _ProfiledGraph(Observer):
    """One of Dynamo's graphs. `facts` are the fields of its report that Dynamo knows."""

    def __init__(self, profile: _core.Profile, module: GraphModule, facts: dict[str, Any]) -> None:
        super().__init__()
        self._profile, self._module, self._number = profile, module, profile.add_graph(facts)
        self._programs: dict[Tap, int] = {}
        self._is_new, self._since = True, time.perf_counter()

    def made(self, name: str, stage: _core.Stage) -> _core.Stage:
        if name == "trace":
            self.took("record", time.perf_counter() - self._since)
        return super().made(name, stage)

    def took(self, stage: str, seconds: float) -> None:
        self._profile.took(self._number, stage, seconds)

    def loaded(self) -> Tap:
        tap = super().loaded()
        layouts, program = tap.stages["layouts"], tap.stages["program"]
        self._programs[tap] = self._profile.add_program(self._number, tap.role, layouts, program, tap.decisions)
        return tap

    def is_listening(self, tap: Tap) -> bool:
        return self._profile.wants_run(self._programs[tap])

    def ran(self, tap: Tap, run: _core.Run) -> None:
        self._profile.ran(self._programs[tap], run)
        self._since = time.perf_counter()

    def call(self, compiled: Callable[..., Any], args: Sequence[Any], may_begin_iteration: bool) -> Any:
        self._profile.calling(self._number, may_begin_iteration)
        is_new, self._is_new = self._is_new, False
        with self._noting_fallbacks() if is_new else contextlib.nullcontext():
            if is_new and (memory := measure_eager(self._module, args)):
                self._profile.measured_eager(self._number, *memory)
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
                    self._profile.fell_back(self._number, str(warning.message))
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


class Session:
    """The backend itself. A copy of a compiled module shares it, and a saved one gets the ordinary backend."""

    def __init__(
        self, on_arguments: Callable[[Sequence[Any]], None] | None = None, finds_iterations: bool = True
    ) -> None:
        """`on_arguments` sees those of every call of a graph. Unless it `finds_iterations`, the caller begins each."""
        self.profile = _core.Profile()
        self._on_arguments, self._finds_iterations = on_arguments, finds_iterations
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
        self.profile.took(None, "dynamo", time.perf_counter() - self._dynamo_start)

    def __call__(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        held = list(held_by(module).values())
        graph, start = _ProfiledGraph(self.profile, module, self._facts(module)), time.perf_counter()
        with watching(graph):
            compiled = _backend.compile_graph(module, examples, _backend.settings_for(module, mode, options))
        self._dynamo_start += time.perf_counter() - start

        def call(*args: Any) -> Any:
            if self._on_arguments:
                self._on_arguments([*args, *held])
            # A call during a backward is a recomputation.
            return graph.call(compiled, args, self._finds_iterations and _compat.current_pass() < 0)

        return call

    def __deepcopy__(self, memo: object) -> Session:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{_backend.__name__}:backend",)

    def _facts(self, module: GraphModule) -> dict[str, Any]:
        code, ending = _compat.code_being_compiled(), _compat.graph_break_of(module)
        failures = _compat.guard_failures(code)
        seen, self._failures_seen[code] = self._failures_seen.get(code, 0), len(failures)
        return {
            "function": _function_name(code.co_name) if code else "?",
            "line": (code.co_filename, code.co_firstlineno) if code else None,
            "operators": sum(node.op.startswith("call") for node in module.graph.nodes),
            "graph_break": ending and _graph_break(ending),
            "recompile_reasons": list(dict.fromkeys(failures[seen:])),
        }

    def report(self, title: str) -> Report:
        facts = {
            "title": title,
            "versions": {"firesteel": _core.__version__, "torch": str(torch.__version__)},
            "threads": torch.get_num_threads(),
            "graph_breaks": list(map(_graph_break, _compat.graph_breaks_since(self._breaks_before))),
        }
        return Report(self.profile.report(facts))


def _graph_break(found: _compat.GraphBreak) -> dict[str, Any]:
    reason = found.reason.strip()
    return {"reason": _TERSE_REASONS.get(reason.partition(" ")[0], reason), "line": found.line}


def _function_name(name: str) -> str:
    """Dynamo makes a function of its own from what follows a graph break."""
    return re.sub(r"^(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)*_at_(\d+)$", r"\1 from line \2", name)
