"""Runs a case through `firesteel.functorch`, which traces without Dynamo."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from .observe import Detail
from .verdict import Case, Kind, Verdict, compare, judge

WAYS = ("nop", "min_cut", "memory_efficient_fusion")


def compile_through(way: str, function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    """`nop` is `aot_function(f, nop)`, and `min_cut` the same with the other partitioner."""
    api = importlib.import_module("firesteel.functorch")
    compile: Callable[..., Callable[..., Any]] = api.memory_efficient_fusion
    if way != "memory_efficient_fusion":
        partition = api.default_partition if way == "nop" else api.min_cut_rematerialization_partition
        compile = functools.partial(api.aot_function, fw_compiler=api.nop, partition_fn=partition)
    return compile(function, dynamic=dynamic)


def judge_through(case: Case, way: str, details: Detail = Detail.NONE) -> Verdict:
    """A case is not captured if one of its operators has to run eager between compiled pieces, which needs Dynamo."""
    wanted, observed = case.run(case.function()), case.run(compile_through(way, case.function(), case.dynamic))
    verdict = compare(case, observed, wanted, details)
    causes = (seen.error.__cause__ for seen in observed if seen.error)
    if verdict.is_fault and any(hasattr(cause, "firesteel_culprit") for cause in causes):
        return Verdict(Kind.SKIPPED, verdict.detail)
    # Fake tensors refuse a few calls that eager accepts.
    if verdict.kind == Kind.FAILED and judge(case, "eager").kind == Kind.SKIPPED:
        return Verdict(Kind.SKIPPED, verdict.detail)
    return verdict
