"""Sweeps one generated program, and shrinks it if it shows a fault."""

from __future__ import annotations

import dataclasses

from .generate import generate, shrink
from .observe import Backward
from .program import Program
from .untraced import judge_through
from .verdict import Kind, Verdict, judge


def sweep(
    seed: int,
    backend: str,
    device: str,
    backward: Backward,
    breaks: bool,
    through: str | None,
    shrinks: bool,
    wrapped: bool = False,
) -> Verdict:
    def try_out(program: Program) -> Verdict:
        if through:
            return judge_through(program, through, program.details)
        return judge(program, backend, program.details)

    program = dataclasses.replace(generate(seed, device), backward=backward, breaks=breaks, wrapped=wrapped)
    if program.crashes_eager():
        return Verdict(Kind.SKIPPED, f"eager would give a plain tensor the empty storage of a wrapper\n{program}\n")
    verdict = try_out(program)
    if verdict.is_fault and shrinks:
        kind = verdict.kind
        program = shrink(program, lambda smaller: try_out(smaller).kind == kind)
        verdict = try_out(program)
    return Verdict(verdict.kind, f"{verdict.detail}\n{program}\n")
