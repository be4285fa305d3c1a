"""Cases from the OpInfo database of the installed torch: its own samples, and harder ones made from them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from firesteel import _core

from .observe import Backward, Observation, Region, jittered, observe, unchanged

_FOREACH = ("unary", "binary", "pointwise", "reduce", "other")
_SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0]
# Given an infinity, these give NaN or an infinity by the order of their arithmetic, so the two count as alike.
_MOMENTS = re.compile("(group|batch|instance)_norm|(var|std)_mean")
# Larger reference inputs repeat the small ones, and comparing them would take most of the time.
_MOST_ELEMENTS = 5000
_MOST_INPUTS = 1000


@functools.cache
def database() -> dict[str, Any]:
    from torch.testing._internal import common_methods_invocations as module

    # Dynamo cannot trace the wrapper that seeds random operators, and every observation is seeded anyway.
    module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    infos = [*module.op_db, *(info for kind in _FOREACH for info in getattr(module, f"foreach_{kind}_op_db"))]
    return {".".join(filter(None, [info.name, info.variant_test_name])): info for info in infos}


@dataclass
class Sample:
    info: Any
    leaves: list[Any]
    tree: Any
    dynamic: bool
    label: str
    backward: Backward = Backward.PLAIN
    is_one_graph: bool = True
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
        scope = {f"a{i}": leaf for i, leaf in enumerate(self.leaves)} | {"operator": operator}
        return eval(f"lambda {', '.join(parameters)}: operator({', '.join(arguments)})", scope)  # type: ignore[no-any-return]

    def observe(self, function: Callable[..., Any], region: Region, floats: torch.dtype | None = None) -> Observation:
        inputs = [_copy(leaf, floats) for leaf in self.leaves if isinstance(leaf, Tensor)]
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        # With AVX-512, oneDNN's GELU overflows where ATen's does not, and eager picks between them by layout.
        avoids_onednn = self.label.endswith("special values") and self.info.name == "nn.functional.gelu"
        with torch.backends.mkldnn.flags(enabled=False) if avoids_onednn else contextlib.nullcontext():
            seen = observe(function, inputs, leaves, region=region, backward=self.backward)
        is_arbitrary = getattr(self.info, "has_nondeterministic_output", False)
        if is_arbitrary or "empty" in self.info.name or "resize" in self.info.name:
            seen.values.clear()
        if self.label.endswith("special values") and _MOMENTS.search(self.info.name):
            seen.values = {name: value.where(value.isfinite(), math.nan) for name, value in seen.values.items()}
        # Where a new tensor's counter starts depends on how a composite operator happens to fill it.
        seen.facts = {fact: value for fact, value in seen.facts.items() if not fact.startswith("version of output")}
        return seen

    def run(self, function: Callable[..., Any]) -> list[Observation]:
        return [self.observe(function, self._counting)]

    @contextlib.contextmanager
    def _counting(self, step: str) -> Iterator[None]:
        _core._census()
        yield
        self.library[step] = set(_core._census()[2])

    def spares_the_gpu(self) -> bool:
        """Values that the CPU refuses are a device-side assertion on a GPU, after which the process cannot use it."""
        on_gpu = [isinstance(leaf, Tensor) and leaf.is_cuda for leaf in self.leaves]
        if not (any(on_gpu) and self.label.endswith("special values")):
            return True
        leaves = [leaf.cpu() if moves else leaf for leaf, moves in zip(self.leaves, on_gpu, strict=True)]
        return dataclasses.replace(self, leaves=leaves).observe(self.function(), unchanged).error is None

    def is_exact(self, name: str) -> bool:
        return False

    def alternatives(self, call: int) -> list[Observation]:
        plain = self.observe(self.function(), unchanged)
        # Nothing is more precise than float64, so there the error of float32 is scaled down to stand for its own.
        is_double = any(isinstance(leaf, Tensor) and leaf.dtype.to_real() == torch.float64 for leaf in self.leaves)
        region = unchanged if any(map(_is_float, self.leaves)) else _doubles_by_default
        other = self.observe(self.function(), region, torch.float32 if is_double else torch.float64)
        for name, value in plain.values.items():
            is_inexact = value.is_floating_point() or value.is_complex()
            if is_double and is_inexact and other.values.get(name, value[None]).shape == value.shape:
                other.values[name] = value + (other.values[name] - value) * 2.0**-29
        same_draws = other.facts.get("next random number") == plain.facts["next random number"]
        return [other] * same_draws + jittered(lambda region: self.observe(self.function(), region))


@contextlib.contextmanager
def _doubles_by_default(step: str) -> Iterator[None]:
    """A function of integers computes in the default dtype."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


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
    dtype = floats.to_complex() if floats and tensor.is_complex() else dtype
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        copy = tensor.detach().to(dtype, copy=True)
    else:
        whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(dtype, copy=True)
        copy = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    return copy.requires_grad_(tensor.requires_grad)


def _with_gaps(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, tensor], -1)[..., 1]


def _permuted(tensor: Tensor) -> Tensor:
    """Channels-last for an image, and otherwise with the dimensions in reverse order in memory."""
    rank = tensor.dim()
    order = [0, *range(2, rank), 1] if rank in (4, 5) else list(reversed(range(rank)))
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _with_special_values(tensor: Tensor) -> Tensor:
    """Few enough that some rows of a reduction stay finite."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return tensor
    flat = tensor.contiguous().view(-1).clone()
    places = torch.randperm(len(flat))[: min(len(flat) // 4 + 1, 2 * len(_SPECIAL))]
    flat[places] = flat.new_tensor(_SPECIAL)[torch.randint(len(_SPECIAL), places.shape)]
    return flat.view(tensor.shape)


_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda tensor: tensor,
    "with gaps": _with_gaps,
    "permuted": _permuted,
    "with special values": _with_special_values,
}


class Source:
    """The cases of one entry in one dtype. The same arguments give the same cases."""

    def __init__(self, name: str, dtype: str, device: str, dynamic: bool = False) -> None:
        self._info, self._label, self._dynamic = database()[name], f"{name} {dtype}", dynamic
        self._device, self._dtype, kind = device, getattr(torch, dtype), torch.device(device).type
        differentiable = self._info.supports_autograd and self._dtype in self._info.supported_backward_dtypes(kind)
        self._requires_grad = differentiable and (self._dtype.is_floating_point or self._dtype.is_complex)
        self._is_foreach = name.startswith("_foreach")
        is_supported = self._dtype in self._info.supported_dtypes(kind)
        self._samples = self._shuffled(
            "sample", self._info.sample_inputs_func if is_supported else None, self._requires_grad
        )

    def _shuffled(self, kind: str, make: Any, requires_grad: bool) -> list[tuple[str, Any]]:
        # The methods that wrap these functions search the call stack for a test, which costs more than a compile.
        torch.default_generator.manual_seed(0)
        if self._device != "cpu":
            torch.cuda.manual_seed_all(0)
        options = {"num_input_tensors": [2]} if self._is_foreach else {}
        made = make(self._info, self._device, self._dtype, requires_grad, **options) if make else []
        named = [(f"{kind} {at}", item) for at, item in enumerate(itertools.islice(made, _MOST_INPUTS))]
        random.Random(self._label).shuffle(named)
        return named

    def _case(self, label: str, given: Any, change: str = "") -> Sample:
        def changed(leaf: Any) -> Any:
            if not (change and isinstance(leaf, Tensor) and leaf.layout == torch.strided):
                return leaf
            return _CHANGES[change](leaf.detach()).detach().requires_grad_(leaf.requires_grad)

        torch.default_generator.manual_seed(len(label))
        leaves, tree = pytree.tree_flatten(([given.input, *given.args], given.kwargs))
        label = f"{self._label} {label} {change}".strip()
        case = Sample(self._info, [changed(leaf) for leaf in leaves], tree, self._dynamic, label)
        # Eager's own backward crashes on some lists, which leaves only their values to compare.
        if self._is_foreach and "failure of backward" in case.observe(case.function(), unchanged).facts:
            case.leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in case.leaves]
        return case

    def samples(self, first: int, count: int, changes: list[str]) -> Iterator[Sample]:
        """From place `first` in a shuffled order, taking `changes` in turn. No case comes twice."""
        total = len(self._samples)
        rounds = range(min(count, total * len(changes)))
        # The shift after each full cycle gives a sample a change that it has not had.
        cycle = math.lcm(total, len(changes))
        for at in rounds:
            yield self._case(*self._samples[(first + at) % total], changes[(at + at // cycle) % len(changes)])

    def differentiated(self, count: int, backward: Backward) -> Iterator[Sample]:
        """Samples under another kind of backward pass, where eager has one."""
        for case in self.samples(0, count * self._requires_grad, [""]):
            case.backward, case.label = backward, f"{case.label} {backward.value}"
            if "failure of backward" not in case.observe(case.function(), unchanged).facts:
                yield case

    def references(self, count: int) -> Iterator[Sample]:
        """The entry's extended inputs, which hold extreme values, mixed dtypes, Python numbers and odd layouts."""
        make = self._info.reference_inputs_func if self._samples and count else None
        # Some of these functions cannot ask for gradients themselves, since they make integers too.
        cases = (self._case(*item) for item in self._shuffled("reference", make, False))
        for case in itertools.islice(filter(_is_small, cases), count):
            wanted = self._requires_grad
            case.leaves = [leaf.detach().requires_grad_(wanted) if _is_float(leaf) else leaf for leaf in case.leaves]
            yield case

    def errors(self) -> Iterator[Sample]:
        """Calls that eager refuses. They choose their own dtypes."""
        make = self._info.error_inputs_func
        for at, error in enumerate(make(self._info, self._device) if make else []):
            yield self._case(f"error {at}", error.sample_input)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _is_small(sample: Sample) -> bool:
    return all(leaf.numel() <= _MOST_ELEMENTS for leaf in sample.leaves if isinstance(leaf, Tensor))
