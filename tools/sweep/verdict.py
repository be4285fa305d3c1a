"""Runs one case eagerly and compiled, and says whose fault a difference is."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch._dynamo

from .observe import Detail, Observation, difference


class Kind(enum.Enum):
    OK = "ok"
    SKIPPED = "not captured"
    """Dynamo refuses the case, or differs from eager by itself, or eager has no way to run it."""
    WRONG = "wrong"
    FAILED = "failed"
    """It raised where eager does not, which includes a graph that would have run eager."""
    CRASHED = "crashed"


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.kind not in (Kind.OK, Kind.SKIPPED)


class Case(Protocol):
    @property
    def dynamic(self) -> bool: ...

    @property
    def is_one_graph(self) -> bool: ...

    def function(self) -> Callable[..., Any]: ...

    def run(self, function: Callable[..., Any]) -> list[Observation]:
        """Makes each of the case's calls, on fresh inputs."""

    def is_exact(self, name: str) -> bool: ...

    def alternatives(self, call: int) -> list[Observation]: ...


def hurry_dynamo() -> None:
    """After each compile it flushes the processor's cache to time its guards, collects garbage, and gathers metrics."""
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._dynamo.config.run_gc_after_compile = False
    torch._dynamo.config.log_compilation_metrics = False


def judge(case: Case, backend: Any, details: Detail = Detail.NONE) -> Verdict:
    wanted = case.run(case.function())
    observed = case.run(_compile(case, backend))
    verdict = compare(case, observed, wanted, details)
    if not verdict.is_fault:
        return verdict
    # Dynamo alone sets the standard where it raises first, or already differs from eager.
    traced = case.run(_compile(case, "eager"))
    baseline = compare(case, traced, wanted, details)
    if not baseline.is_fault and verdict.kind == Kind.FAILED and case.dynamic:
        # A guard of ours may have made it trace a later call, which it could not have traced for any backend.
        afresh = compare(case, case.run(lambda *args: _compile(case, "eager")(*args)), wanted, details)
        return Verdict(Kind.SKIPPED, afresh.detail) if afresh.kind == Kind.FAILED else verdict
    if not baseline.is_fault:
        return verdict
    refused = all((a.error is None) == (b.error is None) for a, b in zip(observed, wanted, strict=True))
    if refused and any(want.error for want in wanted) and not compare(case, observed, traced, details).is_fault:
        return Verdict(Kind.OK)
    return Verdict(Kind.SKIPPED, baseline.detail)


def _compile(case: Case, backend: Any) -> Callable[..., Any]:
    torch._dynamo.reset()
    return torch.compile(case.function(), backend=backend, fullgraph=case.is_one_graph, dynamic=case.dynamic)


def compare(case: Case, observed: list[Observation], wanted: list[Observation], details: Detail) -> Verdict:
    for call, (got, want) in enumerate(zip(observed, wanted, strict=True)):
        prefix = f"call {call}: " if call else ""
        # Dynamo wraps what a backend raises while it compiles.
        error = getattr(got.error, "inner_exception", got.error)
        if want.error is not None:
            if type(error) is not type(want.error):
                return Verdict(Kind.WRONG, f"{prefix}eager raises {_summary(want.error)}; we gave {_summary(error)}")
        elif error is not None:
            return Verdict(Kind.FAILED, prefix + _summary(error))
        elif getattr(want.facts.get("failure of backward"), "message", "").startswith("vmap:"):
            return Verdict(Kind.SKIPPED, "eager cannot batch this backward, so there is no gradient to compare with")
        elif found := difference(got, want, case.is_exact, functools.partial(case.alternatives, call), details):
            raised = "failure of backward" in got.facts and "failure of backward" not in want.facts
            return Verdict(Kind.FAILED if raised else Kind.WRONG, prefix + " ".join(found.split())[:400])
    return Verdict(Kind.OK)


def _summary(error: BaseException | None) -> str:
    return "a result" if error is None else " ".join(f"{type(error).__name__}: {error}".split())[:300]
