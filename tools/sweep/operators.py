"""Sweeps one OpInfo entry, and notes which ATen operators ran native and which as library calls.

Every entry gets some cases through `torch.compile`. Dynamo takes most of that time, so an entry that runs native gets
its further, *direct* cases recorded without it. A direct case that differs from eager is judged again with Dynamo.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel._compile.variants import specialize

from .observe import Backward, difference
from .opinfo import Sample, Source
from .verdict import Kind, Verdict, judge

DTYPES = ["float32", "float64", "bfloat16", "int64"]
STEPS = ("forward", "backward")
# Allocation, views that their schemas do not declare, and what a graph's boundary does to pass tensors and numbers.
_BOOKKEEPING = {
    *("empty", "empty_strided", "empty_like", "empty_permuted", "new_empty", "new_empty_strided", "set", "resize"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_efficientzerotensor"),
    *("_local_scalar_dense", "_assert_scalar"),
}


@dataclass
class Report:
    """What the cases of one entry and dtype showed."""

    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)
    direct: int = 0
    """How many of them agreed without Dynamo."""
    library: dict[str, set[str]] = field(default_factory=dict)
    """For `forward` and `backward`, if they ran: the ATen operators that were called."""
    native: set[str] = field(default_factory=set)
    """The ATen operators that eager called in a step where our plan did not."""
    declined: set[str] = field(default_factory=set)
    """The library calls whose tensors were all real and dense."""


def sweep(
    name: str, dtype: str, backend: str, device: str, count: int, direct: int = 0, dynamic: bool = False
) -> Report:
    report, source = Report(), Source(name, dtype, device, dynamic)
    for sample in source.samples(0, count, ["", "with gaps", "permuted"]):
        _add(report, sample, judge(sample, backend))
    if not (direct and report.native and backend == "firesteel" and not dynamic):
        return report
    # LAPACK may never return from a NaN.
    special = [] if report.declined or dtype == "int64" else ["with special values"]
    cases = source.samples(count, direct, [*special, "permuted", "", "with gaps"])
    if dtype in ("float32", "int64"):
        cases = itertools.chain(cases, source.references(direct), source.errors() if dtype == "float32" else [])
    for sample in filter(Sample.spares_the_gpu, cases):
        verdict = _judge_directly(sample)
        report.direct += verdict is not None and verdict.kind == Kind.OK
        _add(report, sample, verdict or judge(sample, backend))
    return report


def sweep_entry(entry: tuple[str, str], **settings: Any) -> Report:
    return sweep(*entry, **settings)


def sweep_backward(name: str, backend: str, device: str, count: int, backward: Backward) -> list[tuple[str, Verdict]]:
    """In float64, where a formula that is only nearly right shows."""
    cases = Source(name, "float64", device).differentiated(count, backward)
    return [(case.label, (backend == "firesteel" and _judge_directly(case)) or judge(case, backend)) for case in cases]


def _judge_directly(sample: Sample) -> Verdict | None:
    """`None` if there is a difference, which may not be ours."""
    [want], [got] = sample.run(sample.function()), sample.run(specialize(sample.function()))
    if want.error is None and got.error is None:
        return None if difference(got, want, sample.is_exact, lambda: sample.alternatives(0)) else Verdict(Kind.OK)
    return Verdict(Kind.OK) if type(got.error) is type(want.error) else None


def _add(report: Report, sample: Sample, verdict: Verdict) -> None:
    report.verdicts.append((sample.label, verdict))
    if verdict.kind != Kind.OK:
        return
    ours, eager = dict(sample.library), {step: _Listener() for step in STEPS}
    if sample.observe(sample.function(), eager.__getitem__).error is not None:
        return
    for step, listener in eager.items():
        if step in ours and (step == "forward" or listener.names):
            library = {computation(name) for name in ours[step]} - {""}
            report.library.setdefault(step, set()).update(library)
            report.declined |= set() if listener.is_exotic else library
            # A call that eager did not make may stand for any that it did.
            if library <= listener.names and not listener.is_exotic:
                report.native |= {name for name in listener.names - library if hasattr(torch.ops.aten, name)}


@functools.cache
def computation(qualified: str) -> str:
    """The operator's name without the mark of an in-place variant. Empty for a view, its copy, and bookkeeping."""
    namespace, name, *_ = qualified.split(".")
    name = name if name.endswith("__") else name.removesuffix("_")
    if namespace == "aten" and (name in _BOOKKEEPING or _is_view(name) or _is_view(name.removesuffix("_copy"))):
        return ""
    return name


def _is_view(name: str) -> bool:
    packets = [packet for own in (name, f"{name}_") if (packet := getattr(torch.ops.aten, own, None))]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return any(op.is_view or torch.Tag.inplace_view in op.tags for op in overloads)


class _Listener(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.is_exotic = False
        """Whether some tensor was complex or sparse."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.names |= {computation(str(func))} - {""}
        for leaf in pytree.tree_leaves((args, result)):
            is_tensor = isinstance(leaf, Tensor)
            self.is_exotic |= (
                (leaf.is_complex() or leaf.layout != torch.strided) if is_tensor else type(leaf) is complex
            )
        return result
