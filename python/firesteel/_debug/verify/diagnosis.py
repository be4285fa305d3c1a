"""Turns a difference from eager into an error: shrinks the graph, blames a stage, and writes a script."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from firesteel import _core
from firesteel._core import Difference
from firesteel._debug.case import Case, copy_module, is_stateful, line_of, operator_name
from firesteel._debug.shrink import shrink
from firesteel._debug.trial import attempt
from firesteel._debug.verify.blame import blame
from firesteel._debug.verify.script import drawn, script
from firesteel._generators import keeping_random_state
from firesteel._options import Options
from firesteel._progress import showing_progress
from firesteel._record.nodes import picks_result

Compiler = Callable[[GraphModule, Sequence[Any], Options], Callable[..., Any]]

_SHRINKING_SECONDS = 120.0


class VerificationError(RuntimeError):
    """Compiled code gave another result than eager, by more than rounding explains."""

    stage: str | None = None
    """The first stage whose output disagrees. If only a range of stages is known, those joined by "or"."""
    operator: str | None = None
    line: str | None = None
    operators: int = 0
    """How many operators the script has."""
    script: Path | None = None


class _Reproduction:
    """Compiles cases afresh, and tells whether they show a difference of the kind that was found."""

    def __init__(self, compiler: Compiler, options: Options, found: Difference, dynamic: bool) -> None:
        self._compiler, self._options, self._found, self.dynamic = compiler, options, found, dynamic

    def compile(self, case: Case) -> Callable[..., Any]:
        def backend(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            return self._compiler(module, examples, self._options)

        module = copy_module(case.module)
        return torch.compile(module, backend=backend, dynamic=True) if self.dynamic else backend(module, case.args)

    def difference(self, case: Case) -> Difference | None:
        expected = case.eager()
        if "forward" in expected.errors and self._found.kind != "error":
            return None
        try:
            compiled = self.compile(case)
        except Exception:
            return None
        found = case.difference(attempt(compiled, case.args), expected, pairs=1)
        return found if found and found.kind == self._found.kind else None

    def shrunk(self, case: Case) -> Case:
        inlined = Case(copy_module(case.module, inline=True), case.args)
        if len(inlined.operators) != len(case.operators) and self.difference(inlined):
            case = inlined
        settings = set(filter(is_stateful, case.module.graph.nodes))
        return shrink(case, self.difference, settings, seconds=_SHRINKING_SECONDS)


def diagnose(case: Case, found: Difference, compiler: Compiler, options: Options) -> VerificationError:
    error, blamed, is_drawn, count = VerificationError(), None, False, len(case.operators)
    arguments = [node.name for node in case.module.graph.find_nodes(op="placeholder")]
    finding = {"difference": f"{found.name} {found.detail}", "arguments": arguments}
    options = dataclasses.replace(options, verify=0, fallback="error", cuda_graphs=False)
    with keeping_random_state(case.args, reseed=True), showing_progress("shrinking a difference from eager"):
        attempts = (_Reproduction(compiler, options, found, dynamic) for dynamic in (False, True))
        reproduction = next((it for it in attempts if it.difference(case)), None)
        if reproduction is not None:
            case = reproduction.shrunk(case)
            random = Case(case.module, drawn(case.args))
            if is_drawn := reproduction.difference(random) is not None:
                case = random
            found = reproduction.difference(case) or found
            blamed = blame(case, reproduction.compile, found.kind == "error")
    suspects = [(operator_name(node), line_of(node)) for node in _culprit_first(case, found)] if blamed else []
    error.stage, error.operators = blamed[0] if blamed else None, len(case.operators)
    error.operator, error.line = suspects[0] if suspects else (None, None)
    text = _core.finding_text({**finding, "blamed": blamed, "operators": suspects})
    settings: dict[str, Any] = {"dynamic": reproduction is None or reproduction.dynamic}
    settings["options"] = {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
        if getattr(options, field.name) != field.default or field.name == "verify"
    }
    try:
        error.script = _write(script(case, found, text, is_drawn, settings))
        text += f"\n  script:   {error.script} shows it with {error.operators} of the graph's {count} operators"
    except OSError as problem:
        text += f"\n  The script that shows it could not be written: {problem}"
    error.args = (text,)
    return error


def _culprit_first(case: Case, found: Difference) -> list[Node]:
    """The operators. The culprit gives the output that differs, or else is the last to use the argument."""
    nodes, (kind, _, position) = list(case.module.graph.nodes), found.name.rpartition(" ")
    near: list[Any] = []
    if kind.endswith("output"):
        near = [nodes[-1].args[0][int(position)]]
    elif kind.endswith("argument"):
        near = list(nodes[int(position)].users)
    near = [node.args[0] if isinstance(node, Node) and picks_result(node) else node for node in near]
    # Private functions are the plumbing of transforms.
    named = [node for node in case.operators if not operator_name(node).startswith("_")] or case.operators
    culprits = ([node for node in named if node in near] or named)[-1:]
    return culprits + [node for node in case.operators if node not in culprits]


def _write(text: str) -> Path:
    """To a new file in the working folder, or else among the temporary files."""

    def write_in(folder: str | None) -> Path:
        handle, name = tempfile.mkstemp(".py", "firesteel_repro_", folder)
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.write(text)
        return Path(name)

    with contextlib.suppress(OSError):
        return write_in(os.getcwd())
    return write_in(None)
