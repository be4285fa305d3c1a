"""Cases from the OpInfo database of the installed torch, and which ATen operators ran as library calls in each."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel import _core

from .observe import Observation, Region, jittered, observe, unchanged
from .verdict import Kind, Verdict, judge

DTYPES = ["float32", "float64", "bfloat16", "int64"]
# Allocation, and what the boundary of a graph does to hand back its results.
_BOOKKEEPING = {
    "empty",
    "empty_strided",
    "empty_like",
    "new_empty",
    "new_empty_strided",
    "set",
    "resize",
    "_unsafe_view",
}


@functools.cache
def database() -> dict[str, Any]:
    from torch.testing._internal import common_methods_invocations as module

    # Dynamo cannot trace the wrapper that seeds random operators, and every observation is seeded anyway.
    module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {".".join(filter(None, [info.name, info.variant_test_name])): info for info in module.op_db}


@dataclass
class Sample:
    info: Any
    leaves: list[Any]
    tree: Any
    dynamic: bool
    label: str
    library: dict[str, set[str]] = field(default_factory=dict)
    """The library calls that were compiled in each step of the latest run."""

    def function(self) -> Callable[..., Any]:
        operator = self.info.op
        args, kwargs = pytree.tree_unflatten(self.leaves, self.tree)
        places = itertools.count()
        arguments = [_spell(value, places) for value in args]
        arguments += [f"{key}={_spell(value, places)}" for key, value in kwargs.items()]
        # Source text keeps pytrees out of what Dynamo has to trace.
        parameters = [f"a{i}" for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        scope = {f"a{i}": leaf for i, leaf in enumerate(self.leaves)} | {"operator": operator, "__name__": "sample"}
        return eval(f"lambda {', '.join(parameters)}: operator({', '.join(arguments)})", scope)  # type: ignore[no-any-return]

    def observe(self, function: Callable[..., Any], region: Region, floats: torch.dtype | None = None) -> Observation:
        inputs = [_copy(leaf, floats) for leaf in self.leaves if isinstance(leaf, Tensor)]
        seen = observe(function, inputs, [tensor for tensor in inputs if tensor.requires_grad], region=region)
        if self.info.has_nondeterministic_output or "empty" in self.info.name or "resize" in self.info.name:
            seen.values.clear()
        # Where a new tensor's counter starts depends on how a composite operator happens to fill it.
        seen.facts = {fact: value for fact, value in seen.facts.items() if not fact.startswith("version of output")}
        return seen

    def run(self, function: Callable[..., Any]) -> list[Observation]:
        return [self.observe(function, self._counting)]

    @contextlib.contextmanager
    def _counting(self, step: str) -> Iterator[None]:
        _core._census()
        yield
        self.library[step] = {_computation(name) for name in _core._census()[2]} - {""}

    def is_exact(self, name: str) -> bool:
        return False

    def alternatives(self, call: int) -> list[Observation]:
        plain = self.observe(self.function(), unchanged)
        # Nothing is more precise than float64, so there the error of float32 is scaled down to stand for its own.
        is_double = any(isinstance(leaf, Tensor) and leaf.dtype == torch.float64 for leaf in self.leaves)
        other = self.observe(self.function(), unchanged, torch.float32 if is_double else torch.float64)
        for name, value in plain.values.items():
            if is_double and value.is_floating_point() and other.values.get(name, value[None]).shape == value.shape:
                other.values[name] = value + (other.values[name] - value) * 2.0**-29
        same_draws = other.facts.get("next random number") == plain.facts["next random number"]
        return [other] * same_draws + jittered(lambda region: self.observe(self.function(), region))


def _spell(value: Any, places: Iterator[int]) -> str:
    """An expression for `value`, in which each leaf of the pytree is a variable."""
    if pytree.tree_is_leaf(value):
        return f"a{next(places)}"
    if isinstance(value, dict):
        return "{" + "".join(f"{key!r}: {_spell(item, places)}, " for key, item in value.items()) + "}"
    items = "".join(f"{_spell(item, places)}, " for item in value)
    return f"[{items}]" if isinstance(value, list) else f"({items})"


def _copy(tensor: Tensor, floats: torch.dtype | None) -> Tensor:
    """The same layout in new memory, since an operator may write to its inputs."""
    dtype = floats if floats and tensor.is_floating_point() else tensor.dtype
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        copy = tensor.detach().to(dtype, copy=True)
    else:
        whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(dtype, copy=True)
        copy = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    return copy.requires_grad_(tensor.requires_grad)


def samples(name: str, dtype_name: str, device: str, count: int, dynamic: bool) -> Iterator[Sample]:
    """Up to `count` of the operator's samples, spread over them all. Every other one is not contiguous."""
    info, dtype, kind = database()[name], getattr(torch, dtype_name), torch.device(device).type
    if dtype not in info.supported_dtypes(kind):
        return
    requires_grad = info.supports_autograd and dtype.is_floating_point and dtype in info.supported_backward_dtypes(kind)
    torch.manual_seed(0)
    available = list(info.sample_inputs(device, dtype, requires_grad=requires_grad))
    # Each dtype starts elsewhere, so that together they see more of the samples.
    start = DTYPES.index(dtype_name) if dtype_name in DTYPES else 0
    chosen = [
        (i % 2 == 1, (start + 1 + i * len(available) // count) % len(available)) for i in range(count) if available
    ]
    for scattered, index in dict.fromkeys(chosen):
        sample = available[index]
        with contextlib.suppress(RuntimeError):
            sample = sample.noncontiguous() if scattered else sample
        leaves, tree = pytree.tree_flatten(([sample.input, *sample.args], sample.kwargs))
        label = f"{name} {dtype_name} sample {index}{' (not contiguous)' * scattered}"
        yield Sample(info, leaves, tree, dynamic, label)


@dataclass
class Report:
    """What the samples of one operator and dtype showed."""

    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)
    library: dict[str, set[str]] = field(default_factory=dict)
    """For `forward` and `backward`, if they ran: the ATen operators that were called."""
    native: set[str] = field(default_factory=set)
    """The ATen operators that eager called in a step which we ran without any library call."""


def sweep(name: str, dtype: str, backend: str, device: str, count: int, dynamic: bool = False) -> Report:
    report = Report()
    for sample in samples(name, dtype, device, count, dynamic):
        verdict = judge(sample, backend)
        report.verdicts.append((sample.label, verdict))
        if verdict.kind == Kind.OK:
            _note_calls(report, sample)
    return report


def _note_calls(report: Report, sample: Sample) -> None:
    eager = {step: _Listener() for step in ("forward", "backward")}
    if sample.observe(sample.function(), eager.__getitem__).error is not None:
        return
    for step, listener in eager.items():
        if step == "forward" or listener.names:
            report.library.setdefault(step, set()).update(sample.library[step])
            report.native.update([] if sample.library[step] else listener.names - {""})


@functools.cache
def _computation(qualified: str) -> str:
    """The operator's name without the mark of an in-place variant. Empty if it computes nothing."""
    namespace, name, *_ = qualified.split(".")
    packet = getattr(torch.ops.aten, name, None) if namespace == "aten" else None
    name = name if name.endswith("__") else name.removesuffix("_")
    if packet is None:
        return name
    if name in _BOOKKEEPING:
        return ""
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return "" if any(op.is_view or torch.Tag.inplace_view in op.tags for op in overloads) else name


class _Listener(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(_computation(str(func)))
        return func(*args, **(kwargs or {}))
