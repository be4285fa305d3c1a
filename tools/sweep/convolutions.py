"""Random convolutions and their gradients, on each of the routes that may run one.

Values are judged against float64, with eager's own error as the yardstick. The route is not predicted but observed,
from the calls that reach PyTorch's kernels, and so is the rule that those get eager's layout.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from firesteel import _compat
from firesteel._compile.variants import specialize
from firesteel._core import Gap

from .verdict import Kind, Verdict

# The range of multiplications. From 2**24 on, half precision is worth a library call.
_LIGHT, _HEAVY = (0, 2**23), (2**24, 2**26)
_MOST_ELEMENTS = 2**21
_ATTEMPTS = 12
_LAYOUTS = ["contiguous"] * 4 + ["channels last"] * 2 + ["permuted", "permuted", "sliced", "sliced", "expanded"]


class Route(enum.Enum):
    NATIVE = "native"
    """Our kernels: in float32 on the CPU, and for depthwise and patch convolutions in half precision on a GPU."""
    WIDENED = "widened"
    """Half precision on the CPU that the library never sees: widened to float32, or on our bfloat16 kernels."""
    CHANNELS_LAST = "channels-last"
    """The library on a GPU, in a layout that we chose."""
    LIBRARY = "library"
    """The library, in eager's layout."""


def routes(device: str) -> list[Route]:
    return [Route.NATIVE, Route.WIDENED if device == "cpu" else Route.CHANNELS_LAST, Route.LIBRARY]


@dataclass(frozen=True)
class Convolution:
    seed: int
    dtype: torch.dtype
    autocast: bool
    groups: int
    channels: int
    """These two count those of one group."""
    filters: int
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...] | None
    """`None` unless it is transposed."""
    calls: tuple[tuple[int, ...], ...]
    """The batch size and the image's sides of each call. From the second on, they are symbolic."""
    before: str
    """What computes the input, which decides the layout in which it arrives."""
    operands: tuple[str, ...]
    wanted: tuple[str, ...]
    twice: bool

    @property
    def weight_sizes(self) -> tuple[int, ...]:
        outer, inner = (self.filters, self.channels) if self.output_padding is None else (self.channels, self.filters)
        return self.groups * outer, inner, *self.taps

    def output_sides(self, sides: tuple[int, ...]) -> list[int]:
        each = zip(sides, self.taps, self.stride, self.padding, self.dilation, strict=True)
        reaches = [(side, by, apart * (taps - 1) + 1 - 2 * padding) for side, taps, by, padding, apart in each]
        if self.output_padding is None:
            return [(side - reach) // by + 1 for side, by, reach in reaches]
        extras = zip(reaches, self.output_padding, strict=True)
        return [(side - 1) * by + reach + extra for (side, by, reach), extra in extras]

    def multiplications(self, call: tuple[int, ...]) -> int:
        positions = self.output_sides(call[1:]) if self.output_padding is None else call[1:]
        return call[0] * math.prod(positions) * math.prod(self.weight_sizes)

    def fits(self, call: tuple[int, ...], work: tuple[int, int]) -> bool:
        sides = self.output_sides(call[1:])
        elements = max(self.channels * math.prod(call), self.filters * call[0] * math.prod(sides)) * self.groups
        return min(sides) > 0 and elements <= _MOST_ELEMENTS and work[0] <= self.multiplications(call) < work[1]

    @property
    def overruns_in_eager(self) -> bool:
        """Whether oneDNN's gradient of the weight may write out of bounds, for a volume no deeper than its padding."""
        is_shallow = len(self.taps) == 3 and any(max(call[1], 2) <= self.padding[0] for call in self.calls)
        return is_shallow and self.dtype is torch.bfloat16 and "weight" in self.wanted

    def function(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rank = len(self.taps)
        if "convolution" in self.before:
            # It doubles each channel, which is exact in any dtype.
            twos = x.new_full((x.shape[1], 1, *[1] * rank), 2)
            x = getattr(F, f"conv{rank}d")(x, twos, groups=x.shape[1])
        x = x.relu() if "relu" in self.before else x
        x = x[:, 1:] if "slice" in self.before else x
        if self.output_padding is None:
            name, rest = f"conv{rank}d", (self.dilation, self.groups)
        else:
            name, rest = f"conv_transpose{rank}d", (self.output_padding, self.groups, self.dilation)  # type: ignore[assignment]
        result: Tensor = getattr(F, name)(x, weight, bias, self.stride, self.padding, *rest)
        return result

    def run(
        self, function: Callable[..., Tensor], call: tuple[int, ...], device: str, exact: bool
    ) -> dict[str, Tensor]:
        """The output and the gradients, in float64 if `exact`. Every run has the same numbers in the same strides."""
        tensors = _Tensors(self.seed, self.dtype, device, exact)
        sizes = {
            "input": (call[0], self.groups * self.channels + ("slice" in self.before), *call[1:]),
            "weight": self.weight_sizes,
            "bias": (self.groups * self.filters,),
        }
        stored = torch.float32 if self.autocast else self.dtype
        operands = {
            name: tensors.draw(sizes[name], stored).requires_grad_(name in self.wanted) for name in self.operands
        }
        with torch.autocast(torch.device(device).type, self.dtype) if self.autocast else contextlib.nullcontext():
            results = {"output": function(*operands.values())}
        if not self.wanted:
            return results
        tangent = tensors.draw(results["output"].shape, self.dtype).requires_grad_(self.twice)
        leaves = {name: operands[name] for name in self.wanted}
        first = torch.autograd.grad(results["output"], [*leaves.values()], tangent, create_graph=self.twice)
        results |= {f"gradient of the {name}": gradient for name, gradient in zip(leaves, first, strict=True)}
        if self.twice:
            leaves = {name: leaf for name, leaf in leaves.items() if name != "bias"} | {"tangent": tangent}
            tangents = [tensors.draw(gradient.shape, stored) for gradient in first]
            second = torch.autograd.grad(first, [*leaves.values()], tangents, allow_unused=True)
            named = zip(leaves, second, strict=True)
            results |= {f"second gradient of the {name}": found for name, found in named if found is not None}
        return results


class _Tensors:
    """Draws tensors in random layouts, from numbers that `precision` holds exactly."""

    def __init__(self, seed: int, precision: torch.dtype, device: str, exact: bool) -> None:
        self._random, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self._precision, self._device, self._exact = precision, device, exact

    def draw(self, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        rng, rank = self._random, len(sizes)
        layout, dim, order = rng.choice(_LAYOUTS), rng.randrange(rank), list(range(rank))
        if layout == "permuted":
            rng.shuffle(order)
        elif layout != "contiguous" and rank > 1 and (layout == "channels last" or rng.random() < 0.5):
            order.append(order.pop(1))
        step, whole = rng.choice([1, 2]), list(sizes)
        whole[dim] = {"sliced": step * sizes[dim] + 1, "expanded": 1}.get(layout, sizes[dim])
        numbers = torch.randn([whole[own] for own in order], generator=self._generator).to(self._precision)
        numbers = numbers.to(self._device, torch.float64 if self._exact else dtype)
        tensor = numbers.permute([order.index(own) for own in range(rank)])
        if layout == "sliced":
            tensor = tensor[(*[slice(None)] * dim, slice(1, None, step))]
        tensor = tensor.expand(sizes)
        return (tensor.contiguous() if self._exact else tensor).detach()


def generate(seed: int, route: Route, device: str = "cpu") -> Convolution:
    """A convolution that is likely to take `route`."""
    rng = random.Random(f"{route.value} {seed}")
    halves = [torch.bfloat16] * 3 + [torch.float16]
    dtypes = {Route.NATIVE: [torch.float32], Route.WIDENED: halves, Route.CHANNELS_LAST: [torch.bfloat16]}
    is_ours_on_gpu = device != "cpu" and route is Route.NATIVE
    if device != "cpu":
        dtypes = dict.fromkeys(dtypes, halves)
    dtype = rng.choice(dtypes.get(route, [*halves, *[torch.float32] * 3, torch.float64]))
    ranks = {Route.NATIVE: [1, 2, 2], Route.WIDENED: [1, 2, 2, 2, 3], Route.CHANNELS_LAST: [2]}
    rank = 2 if is_ours_on_gpu else rng.choice(ranks.get(route, [1, 2, 3]))
    is_plain = route is Route.CHANNELS_LAST or is_ours_on_gpu or rng.random() < 0.15
    is_ungrouped = is_plain
    if route is Route.CHANNELS_LAST:
        is_plain = rng.random() < 0.3
    # On the CPU, only narrow images are left to the library in float32, and only much work in half precision.
    is_narrow = route is Route.LIBRARY and device == "cpu" and rank < 3 and dtype is torch.float32
    needs_work = device == "cpu" and route is Route.LIBRARY and dtype is torch.bfloat16
    # Without instructions for it, eager's float16 is too slow for much work.
    work = _HEAVY if needs_work or (rng.random() < 0.3 and dtype is not torch.float16) else _LIGHT

    def each(*choices: int) -> tuple[int, ...]:
        return (rng.choice(choices),) * rank if rng.random() < 0.6 else tuple(rng.choices(choices, k=rank))

    def count(most: int) -> int:
        return rng.choice([1, 3, 8 * 2 ** rng.randrange(5), rng.randint(1, 40), rng.randint(1, most)])

    def sizes() -> tuple[int, ...]:
        sides = [int([8192, 160, 32][rank - 1] ** rng.random() ** 0.6) for _ in range(4)]
        return rng.choice([1, 1, 2, 2, 3, 4, 8, 17]), *each(*sides, rng.randint(1, 4))

    while True:
        groups = 1 if is_ungrouped else rng.choice([1, 1, 1, 2, 3, 4, 8, count(96)])
        channels, filters = (rng.randint(1, 3), rng.randint(1, 3)) if is_narrow else (count(300), count(300))
        if groups > 1 and rng.random() < 0.3:
            channels, filters = 1, rng.choice([1, 1, 2, 4])
        stride, dilation = each(1, 1, 1, 2, 2, 3, 4, rng.randint(1, 16)), each(1, 1, 2, 2, 3, 4, 6)
        dilation = (1,) * rank if is_plain else dilation
        taps = each(1, 1, 2, 3, 3, 3, 4, 5, 7, rng.randint(1, 16))
        padding = tuple(rng.choice([own // 2, rng.randint(0, own // 2)]) for own in taps)
        if route is Route.CHANNELS_LAST and rng.random() < 0.6:
            stride, padding = (1,) * rank, tuple(min(own, 1) for own in padding)
        call = None
        if is_ours_on_gpu and rng.random() < 0.7:
            groups, channels, filters, stride = 8 * count(40), 1, 1, each(1, 1, 2)
        elif is_ours_on_gpu:
            images, *places = sizes()
            stride, padding, call = taps, (0, 0), (images, *map(math.prod, zip(places, taps, strict=True)))
        room = tuple(rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
        operands = ("input", "weight", "bias")[: rng.choice([2, 3])]
        case = Convolution(
            seed,
            dtype,
            dtype in halves and rng.random() < 0.5,
            groups,
            channels,
            filters,
            taps,
            stride,
            padding if is_plain else each(0, 0, 1, 1, 2, 3, 5),
            dilation,
            room if not is_plain and rng.random() < 0.3 else None,
            (call or sizes(),),
            rng.choice(["", "", "", "relu", "convolution", "convolution, relu", "convolution, slice"]),
            operands,
            tuple(name for name in operands if rng.random() < 0.8),
            rng.random() < 0.1,
        )
        if case.fits(case.calls[0], work):
            break
    if rng.random() < 0.85:
        return case
    # The middle call chooses the route, which must then serve sizes that would not have taken it.
    others = [call for call in (sizes() for _ in range(30)) if case.fits(call, _LIGHT)]
    return dataclasses.replace(case, calls=(*others[:1], *case.calls, *others[1:2]))


class _Call(NamedTuple):
    """One that reached PyTorch's kernels."""

    problem: tuple[Any, ...]
    """The sizes of the input and the weight, and the settings from the stride to the groups."""
    dtype: torch.dtype
    on_gpu: bool
    formats: tuple[torch.memory_format, ...]
    """What their strides suggest, which is all that chooses a kernel."""

    @property
    def may_be_channels_last(self) -> bool:
        """Whether it is in the one class for which we choose the library's layout."""
        _, weight, _, padding, dilation, transposed, _, groups = self.problem
        pads_little = all(2 * own <= taps for own, taps in zip(padding, weight[2:], strict=False))
        is_regular = (set(dilation), transposed) == ({1}, False) and pads_little
        is_ours = groups == 1 or (is_regular and weight[:2] == (groups, 1))
        return self.on_gpu and is_ours and self.dtype in (torch.bfloat16, torch.float16) and len(weight) == 4


@contextlib.contextmanager
def _library_calls(device: str) -> Iterator[list[_Call]]:
    """Listens below the dispatch modes, which would change how a compiled function runs."""
    calls: list[_Call] = []

    def listen(kernel: Any, first: int, keys: Any, *args: Any) -> Any:
        operands = args[first : first + 2]
        settings = [tuple(value) if isinstance(value, list) else value for value in args[first + 3 : first + 9]]
        problem = (*(tuple(operand.shape) for operand in operands), *settings)
        formats = tuple(map(_compat.suggested_memory_format, operands))
        calls.append(_Call(problem, operands[0].dtype, operands[0].is_cuda, formats))
        return kernel.call_boxed(keys, *args)

    key, library = torch.device(device).type.upper(), torch.library.Library("aten", "IMPL")
    try:
        for first, name in enumerate(["convolution", "convolution_backward"]):
            kernel = torch.library.get_kernel(f"aten::{name}", key)
            library.impl(name, functools.partial(listen, kernel, first), key, with_keyset=True)
        yield calls
    finally:
        library._destroy()


def _route(case: Convolution, ours: list[_Call], eagers: list[_Call]) -> Route:
    own = [call for call in ours if call.problem[1] == case.weight_sizes]
    if all(call.dtype is not case.dtype for call in own):
        return Route.NATIVE if case.dtype is torch.float32 or any(call.on_gpu for call in eagers) else Route.WIDENED
    return Route.LIBRARY if all(call in eagers for call in own) else Route.CHANNELS_LAST


def _stray_layout(ours: list[_Call], eagers: list[_Call]) -> str:
    for call in ours:
        formats = [other.formats for other in eagers if other.problem == call.problem]
        if formats and call.formats not in formats and not call.may_be_channels_last:
            return f"the library got {call.formats} for {call.problem}, and from eager {formats[0]}"
    return ""


def _without_overflows(tensor: Tensor, exact: Tensor) -> Tensor:
    overflows = tensor.isinf() & (exact.abs() > torch.finfo(torch.float16).max / 2)
    return torch.where(overflows, exact, tensor.double())


def _compare(case: Convolution, call: tuple[int, ...], route: Route, *runs: dict[str, Tensor]) -> Verdict:
    ours, eagers, exact = runs
    if ours.keys() != eagers.keys():
        return Verdict(Kind.WRONG, f"we give {[*ours]}, and eager {[*eagers]}")
    summed = torch.float64 if case.dtype is torch.float64 else torch.float32
    for name, want in exact.items():
        # A few sums may all happen to cancel, so their scale is at least that of as many random terms.
        terms = (exact["output"].numel() if want.dim() == 1 else case.multiplications(call)) / want.numel()
        scale = max(float(want.abs().max()), math.sqrt(terms))
        rounding = scale * (torch.finfo(case.dtype).eps + 100 * torch.finfo(summed).eps)
        own, eager = (_without_overflows(run[name], want) for run in (ours, eagers))
        # Eager's faults excuse ours only where it is the same call.
        excused = scale / 8 if route is Route.LIBRARY else rounding
        noise = (eager - want).nan_to_num(excused).clamp(-excused, excused)
        if not (gap := Gap(own, want, absolute=rounding, peak_margin=2.0)).is_explained([want + noise]):
            is_eagers = route is Route.LIBRARY and not Gap(eager, want, absolute=excused).is_explained()
            return Verdict(Kind.SKIPPED if is_eagers else Kind.WRONG, f"the {name}, of scale {scale:.2g}, {gap}")
        got, wanted = (_layout(run[name]) for run in (ours, eagers))
        # Eager's second gradients are often views with gaps, into the result of a larger convolution.
        if got != wanted and not name.startswith("second"):
            return Verdict(Kind.WRONG, f"the {name} has the dtype and strides {got}, and eager's {wanted}")
    return Verdict(Kind.OK)


def _layout(tensor: Tensor) -> tuple[torch.dtype, list[int]]:
    return tensor.dtype, [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def judge(case: Convolution, device: str = "cpu", compile: Callable[..., Any] = specialize) -> tuple[Route, Verdict]:
    """The route is that of the call for which the case was drawn, or of the one that went wrong."""
    compiled, routes = compile(case.function), []
    for call in case.calls:
        with _library_calls(device) as calls:
            try:
                eager = case.run(case.function, call, device, exact=False)
            except RuntimeError as error:
                return Route.LIBRARY, Verdict(Kind.SKIPPED, f"eager raises {error}")
            eagers_calls = calls[:]
            calls.clear()
            try:
                ours = case.run(compiled, call, device, exact=False)
            except Exception as error:
                return _route(case, calls, eagers_calls), Verdict(Kind.FAILED, f"{type(error).__name__}: {error}")
        routes.append(_route(case, calls, eagers_calls))
        exact = case.run(case.function, call, device, exact=True)
        with torch.no_grad():
            verdict = _compare(case, call, routes[-1], ours, eager, exact)
        if verdict.kind is Kind.OK and (stray := _stray_layout(calls, eagers_calls)):
            verdict = Verdict(Kind.WRONG, stray)
        if verdict.kind is not Kind.OK:
            return routes[-1], verdict
    return routes[:2][-1], Verdict(Kind.OK)


def sweep(seed: int, route: Route, device: str = "cpu", threads: int | None = None) -> Verdict:
    """Draws until a convolution agrees on `route`, or one is at fault on any."""
    if threads:
        torch.set_num_threads(threads)
    for attempt in range(_ATTEMPTS):
        case = generate(seed * _ATTEMPTS + attempt, route, device)
        if device == "cpu" and case.overruns_in_eager:
            continue
        taken, verdict = judge(case, device)
        if verdict.is_fault:
            return Verdict(verdict.kind, f"{verdict.detail}\non the route {taken.value}: {case}\n")
        if taken is route and verdict.kind is Kind.OK:
            return verdict
    return Verdict(Kind.SKIPPED, f"none of {_ATTEMPTS} convolutions could be judged on this route")
