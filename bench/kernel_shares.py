"""Measures this machine's peak and copy bandwidth, and the share of them that each family of CPU kernels reaches.

A case is timed as a whole compiled call, in turns with eager, and the best turn counts. A short case is repeated on
other operands within one call, so that the call itself hardly matters. Arithmetic counts a multiply-add as two, and
memory counts each operand and result once. Operands that stay in the last-level cache can beat the copy.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from digits import print_table, rounded
from meters import best_times
from torch import Tensor, nn

import firesteel
from firesteel import _core

SHORTEST_CALL = 1e8
"""In operations."""
MOST_REPEATS = 24
COPIED_BYTES = 64 << 20


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    function: Callable[..., Tensor]
    operands: Callable[[], Sequence[Tensor]]
    """Where any requires grad, the case includes the backward."""
    operations: float = 0
    bytes: float = 0
    """Given for a case that memory bounds."""


def random(*shapes: Sequence[int], grad: bool = False) -> Callable[[], list[Tensor]]:
    return lambda: [torch.randn(shape, requires_grad=grad) for shape in shapes]


def product(kind: str, rows: int, depth: int, columns: int, layout: str, batch: Sequence[int] = ()) -> Case:
    """`layout` has a letter for each factor: T if it is transposed, and N if not."""

    def operands() -> list[Tensor]:
        sides = zip([(rows, depth), (depth, columns)], layout, strict=True)
        return [torch.randn(*batch, b, a).mT if turn == "T" else torch.randn(*batch, a, b) for (a, b), turn in sides]

    name = f"{kind}, {' x '.join(map(str, (*batch, rows, depth, columns)))} {layout}"
    streamed = 4 * depth * max(rows, columns) if min(rows, columns) == 1 else 0
    return Case(
        "product", name, torch.matmul, operands, 2 * torch.Size(batch).numel() * rows * depth * columns, streamed
    )


def products() -> Iterator[Case]:
    yield product("large", 1024, 1024, 1024, "NN")
    yield product("layer", 256, 768, 3072, "NT")
    yield product("input gradient", 256, 3072, 768, "NN")
    yield product("weight gradient", 3072, 256, 768, "TN")
    yield product("odd", 197, 515, 1001, "TT")
    for rows in (1, 8, 32):
        yield from (product("few rows", rows, 768, 3072, layout) for layout in ("NT", "NN"))
    yield from (product("few columns", 3072, 768, columns, layout) for columns in (1, 4) for layout in ("NN", "TN"))
    yield product("deep", 64, 8192, 64, "TN")
    yield from (product("tiny", 32, 64, 64, layout) for layout in ("NT", "NN", "TN"))
    yield product("batched", 128, 64, 128, "NT", [24])
    yield product("batched", 128, 128, 64, "TN", [24])
    yield product("batched", 8, 8, 8, "NN", [512])

    def layer(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return F.linear(x, weight, bias).relu() + residual

    shapes = (4096, 256), (1024, 256), (1024,), (4096, 1024)
    yield Case("product", "bias, ReLU and residual, 4096 x 256 x 1024", layer, random(*shapes), 2 * 4096 * 256 * 1024)


def attention() -> Iterator[Case]:
    for name, batch, key_heads, queries, keys, grad, options in [
        ("plain", 2, 12, 197, 197, True, {}),
        ("causal", 2, 12, 128, 128, True, {"is_causal": True}),
        ("causal, grouped", 1, 1, 1024, 1024, True, {"is_causal": True, "enable_gqa": True}),
        ("masked", 2, 12, 256, 256, True, {"attn_mask": torch.rand(2, 1, 1, 256) > 0.1}),
        ("dropout", 2, 12, 128, 128, True, {"dropout_p": 0.1}),
        ("inference", 1, 12, 512, 512, False, {}),
        ("decoding", 1, 12, 1, 1024, False, {}),
    ]:
        function = functools.partial(F.scaled_dot_product_attention, **options)  # type: ignore[arg-type]
        operands = random((batch, 12, queries, 64), *[(batch, key_heads, keys, 64)] * 2, grad=grad)
        # The scores that a backward computes again are not counted, nor those above a causal diagonal.
        operations = (12 if grad else 4) * batch * 12 * queries * keys * 64 / (2 if "causal" in name else 1)
        streamed = 8 * batch * key_heads * keys * 64 if queries == 1 else 0
        yield Case("attention", f"{name}, {batch} x 12 x {queries} x {keys}", function, operands, operations, streamed)


def convolutions() -> Iterator[Case]:
    for name, channels, filters, side, taps, stride, groups in [
        ("3 x 3", 128, 128, 28, 3, 1, 1),
        ("3 x 3, stride 2", 128, 256, 28, 3, 2, 1),
        ("1 x 1", 256, 128, 28, 1, 1, 1),
        ("depthwise", 128, 128, 56, 3, 1, 128),
    ]:
        function = functools.partial(F.conv2d, stride=stride, padding=taps // 2, groups=groups)
        operands = random((8, channels, side, side), (filters, channels // groups, taps, taps), grad=True)
        # Taps over the padding are skipped, and so are not counted.
        inside = sum(0 <= at + tap - taps // 2 < side for at in range(0, side, stride) for tap in range(taps))
        operations = 6 * 8 * filters * channels // groups * inside**2
        streamed = 4 * 4 * 8 * channels * side**2 if groups > 1 else 0
        yield Case("convolution", f"{name}, 8 x {channels} x {side} x {side}", function, operands, operations, streamed)


def recurrent() -> Iterator[Case]:
    for kind, steps, batch, units, grad in [
        (nn.LSTM, 20, 64, 512, True),
        (nn.GRU, 20, 64, 512, True),
        (nn.LSTM, 100, 16, 128, True),
        (nn.LSTM, 100, 1, 256, False),
    ]:
        layer = kind(units, units).requires_grad_(grad)
        operations = (6 if grad else 2) * steps * batch * 2 * layer.weight_hh_l0.numel()  # type: ignore[operator]

        def run(x: Tensor, *_: Tensor, layer: nn.Module = layer) -> Tensor:
            return layer(x)[0]  # type: ignore[no-any-return]

        operands = [torch.randn(steps, batch, units, requires_grad=grad), *layer.parameters()]
        name = f"{kind.__name__}{'' if grad else ' inference'}, {steps} x {batch} x {units}"
        yield Case("recurrent", name, run, operands.copy, operations)


def memory_bound() -> Iterator[Case]:
    shape = 4096, 4096
    size = 4 * shape[0] * shape[1]
    yield Case("pointwise", "a * b + a", lambda a, b: a * b + a, random(shape, shape), bytes=3 * size)
    yield Case("pointwise", "GELU", lambda x: F.gelu(x), random(shape), bytes=2 * size)
    yield Case("row reduction", "sum", lambda x: x.sum(1), random(shape), bytes=size)
    yield Case("row reduction", "softmax", lambda x: x.softmax(1), random(shape), bytes=2 * size)
    yield Case("row reduction", "layer norm", lambda x: F.layer_norm(x, shape[1:]), random(shape), bytes=2 * size)


def measure(case: Case, seconds: float) -> list[float]:
    """The seconds of one run of the case, in eager and compiled."""
    is_short = case.family in ("product", "attention")
    count = int(min(SHORTEST_CALL // case.operations + 1, MOST_REPEATS if not case.bytes else 2)) if is_short else 1
    operands = [case.operands() for _ in range(count)]
    leaves = [tensor for tensors in operands for tensor in tensors if tensor.requires_grad]

    def repeat() -> list[Tensor]:
        return [case.function(*tensors) for tensors in operands]

    tangents = [torch.randn_like(output) for output in repeat()] if leaves else []

    def step(function: Callable[[], Any]) -> None:
        outputs = function()
        if leaves:
            torch.autograd.grad(outputs, leaves, tangents)

    torch.compiler.reset()
    compiled = firesteel.compile(repeat, fullgraph=True, dynamic=False, options={"fallback": "error"})
    step(compiled)
    return [time / count for time in best_times([lambda: step(repeat), lambda: step(compiled)], seconds)]


def peak_operations(seconds: float) -> float:
    """How many all threads do in a second, with nothing to load."""
    rounds = 1 << 20
    (spin,) = best_times([lambda: _core._spin(rounds)], seconds)
    return _core._spin(rounds) / spin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each case is timed")
    parser.add_argument("-k", default="", help="only the cases with this text in their family or name")
    arguments = parser.parse_args()
    source, target = torch.ones(COPIED_BYTES // 4), torch.ones(COPIED_BYTES // 4)
    (copy,) = best_times([lambda: target.copy_(source)], arguments.seconds)
    peak, bandwidth = peak_operations(arguments.seconds), 2 * COPIED_BYTES / copy
    if not peak:
        parser.error("firesteel has no vector code for this processor")
    print(f"The peak is {rounded(peak / 1e9)} GFLOP/s. A copy reads and writes {rounded(bandwidth / 1e9)} GB/s.\n")

    def line(case: Case) -> list[str]:
        times = measure(case, arguments.seconds)
        least = case.bytes / bandwidth if case.bytes else case.operations / peak
        cells = [rounded(times[1] * 1e6), *(f"{least / time:.0%}" for time in times)]
        return [case.family, case.name, *cells, "copy" if case.bytes else "peak"]

    cases = *products(), *attention(), *convolutions(), *recurrent(), *memory_bound()
    lines = (line(case) for case in cases if arguments.k in f"{case.family} {case.name}")
    print_table(["Family", "Case", "firesteel, µs", "Eager's share", "firesteel's share", "Of"], lines)


if __name__ == "__main__":
    main()
