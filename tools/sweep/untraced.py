"""Runs a case through `firesteel.functorch`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from .observe import Detail
from .verdict import Case, Kind, Verdict, compare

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
    """A case is not captured if Dynamo alone differs from eager, and it has needed Dynamo or failed on fake tensors."""
    compiled: Any = compile_through(way, case.function(), case.dynamic)
    wanted = case.run(case.function())
    verdict = compare(case, case.run(compiled), wanted, details)
    if verdict.is_fault and (compiled.uses_dynamo or verdict.kind == Kind.FAILED):
        traced = case.run(torch.compile(case.function(), backend="eager", dynamic=case.dynamic))
        if compare(case, traced, wanted, details).is_fault:
            return Verdict(Kind.SKIPPED, verdict.detail)
    return verdict
