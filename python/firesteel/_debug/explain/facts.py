"""Gathers what a session saw into the plain data of a report. `docs/guide/debugging.md` lists its fields."""

from __future__ import annotations

import linecache
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from firesteel import _compat, _core
from firesteel._debug.explain import machine
from firesteel._debug.explain.memory import Curve, compiled_curve, eager_curve
from firesteel._debug.explain.session import CompiledGraph, Session, Step
from firesteel._debug.observer import Tap

Facts = dict[str, Any]

_STAGES = ("record", "functionalize", "differentiate", "lower", "schedule", "emit")
_CONTEXT_LINES = 6
_INTERNAL = ("timed", "held", "drops")
_TERSE_REASONS = {
    "step_unsupported": "Something in this statement cannot be traced, and Dynamo cannot resume after it",
    "generic_jump": "Python branches on a tensor's value; torch.where or torch.cond would stay in the graph",
}


def gather(session: Session, title: str) -> Facts:
    step = session.typical_step()
    plans = _Plans()
    graphs = [_graph(graph, step, plans) for graph in session.graphs]
    _rate([item for graph in graphs for program in graph["programs"] for item in program["steps"]])
    breaks = [_graph_break(found) for found in session.graph_breaks()]
    seconds = {stage: sum(graph.seconds[stage] for graph in session.graphs) for stage in _STAGES}
    return {
        "title": title,
        "versions": {"firesteel": _core.__version__, "torch": str(torch.__version__)},
        "threads": torch.get_num_threads(),
        "compile_seconds": {"dynamo": session.dynamo_seconds, **seconds},
        "graph_breaks": breaks,
        "graphs": graphs,
        "memory": _memory(step, plans),
        "sources": _sources(_lines(graphs, breaks)),
    }


class _Plans:
    """Describes a program once for each set of sizes."""

    def __init__(self) -> None:
        self._known: dict[Tap, list[tuple[_core.Run, Facts]]] = defaultdict(list)

    def of(self, tap: Tap, run: _core.Run) -> Facts:
        known = next((facts for other, facts in self._known[tap] if other.has_sizes_of(run)), None)
        if known is None:
            known = _core.describe_steps(tap.stages["layouts"], tap.stages["program"], run)
            self._known[tap].append((run, known))
        return known


def _graph_break(found: _compat.GraphBreak) -> Facts:
    reason = found.reason.strip()
    return {"reason": _TERSE_REASONS.get(reason.partition(" ")[0], reason), "line": found.line}


def _function_name(name: str) -> str:
    """Dynamo makes a function of its own from what follows a graph break."""
    return re.sub(r"^(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)*_at_(\d+)$", r"\1 from line \2", name)


def _graph(graph: CompiledGraph, step: Step, plans: _Plans) -> Facts:
    taps = [tap for tap in graph.taps if graph.runs[tap]]
    in_step = dict(step.runs)
    shown = {tap: in_step.get(tap) or graph.runs[tap][-1] for tap in taps}
    calls = Counter(tap for tap, _ in step.runs)
    decided = (tap for tap in taps if tap.decisions is not None)
    return {
        "function": _function_name(graph.code.co_name) if graph.code else "?",
        "line": (graph.code.co_filename, graph.code.co_firstlineno) if graph.code else None,
        "operators": graph.operators,
        "graph_break": graph.ending and _graph_break(graph.ending),
        "recompile_reasons": graph.recompiles,
        "fallback": graph.fallback,
        "compile_seconds": sum(graph.seconds.values()),
        "programs": [_program(tap, shown[tap], graph.runs[tap], calls[tap], plans) for tap in taps],
        "saved": [value for tap in decided for value in _core.describe_decisions(tap.decisions, shown[tap])],
    }


def _program(tap: Tap, shown: _core.Run, runs: Iterable[_core.Run], calls: int, plans: _Plans) -> Facts:
    alike = [run.seconds for run in runs if run.has_sizes_of(shown)] or [shown.seconds]
    # The first run pays for fresh memory and cold caches.
    times = [statistics.median(samples) for samples in zip(*(alike[1:] or alike), strict=True)]
    steps, kernels = [], {}
    for planned in plans.of(tap, shown)["steps"]:
        step = {name: value for name, value in planned.items() if name not in _INTERNAL}
        steps.append({**step, "seconds": None if planned["timed"] is None else times[planned["timed"]]})
        if step["kernel"] is not None and str(step["kernel"]) not in kernels:
            code = _core.kernel_code(tap.stages["program"], step["kernel"])
            kernels[str(step["kernel"])] = dict(zip(("loops", "target", "code"), code, strict=True))
    return {"role": tap.role, "calls": calls, "seconds": sum(times), "steps": steps, "kernels": kernels}


def _rate(steps: list[Facts]) -> None:
    """Gives each step the share that it reaches of whichever limit it is nearer to."""
    products: dict[tuple[str, str], float] = defaultdict(float)
    for step in steps:
        if step["seconds"] and step["flops"] and step["kind"] != "kernel" and "mm." in step["name"]:
            key = step["device"], step["dtype"]
            products[key] = max(products[key], step["flops"] / step["seconds"])
    for step in steps:
        step["limit"] = step["share_of_limit"] = None
        if step["seconds"] and (step["flops"] is not None or step["kind"] == "library"):
            least = {"memory": step["bytes"] / machine.bandwidth(step["device"], step["bytes"])}
            if step["flops"]:
                # One of the step's own products may have been faster than the one that is measured.
                key = step["device"], step["dtype"]
                least["arithmetic"] = step["flops"] / max(machine.flop_rate(*key), products[key])
            step["limit"] = max(least, key=least.__getitem__)
            step["share_of_limit"] = min(1.0, least[step["limit"]] / step["seconds"])


def _memory(step: Step, plans: _Plans) -> Facts:
    def described(curve: Curve) -> Facts:
        return {**curve._asdict(), "peak": max([0, *curve.forward, *curve.backward])}

    ours = compiled_curve((tap.role, run, plans.of(tap, run)) for tap, run in step.runs)
    measured = [graph.eager for graph in step.calls if graph.eager]
    is_whole = measured and len(measured) == len(step.calls)
    return {
        "firesteel": described(ours),
        "eager": described(eager_curve(measured, step.has_backward)) if is_whole else None,
    }


def _lines(graphs: list[Facts], breaks: list[Facts]) -> Iterator[Any]:
    yield from (found["line"] for found in breaks)
    for graph in graphs:
        yield from (value["line"] for value in graph["saved"])
        for program in graph["programs"]:
            yield from (operator["line"] for step in program["steps"] for operator in step["operators"])


def _sources(lines: Iterable[Any]) -> dict[str, list[tuple[int, str]]]:
    """By file, the lines that are mentioned and some around them, each with its number."""
    wanted: dict[str, set[int]] = defaultdict(set)
    for file, line in dict.fromkeys(filter(None, lines)):
        last = max(line, min(line + _CONTEXT_LINES, len(linecache.getlines(file))))
        wanted[file].update(range(max(1, line - _CONTEXT_LINES), last + 1) if linecache.getlines(file) else [line])
    return {
        file: [(at, linecache.getline(file, at).rstrip()) for at in sorted(numbers)] for file, numbers in wanted.items()
    }
