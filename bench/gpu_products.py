"""A compiled product and its epilogue on a GPU, beside cuBLAS followed by the compiled epilogue alone.

Times are the GPU's: the least of several replays of a CUDA graph. Its launches take turns over enough operands that
they come from memory, and not from the L2 cache.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from digits import rounded
from torch import Tensor

import firesteel

EPILOGUES: dict[str, Callable[[Tensor, Tensor], Sequence[Tensor]]] = {
    "none": lambda y, other: [y],
    "residual": lambda y, other: [y + other],
    "relu": lambda y, other: [y.relu()],
    "relu_backward": lambda y, other: [torch.ops.aten.threshold_backward(y, other, 0)],
    "gelu": lambda y, other: [F.gelu(y), y],
    "gelu_backward": lambda y, other: [torch.ops.aten.gelu_backward(y, other)],
    "gate": lambda y, other: [F.silu(other) * y],
    "cast": lambda y, other: [y.float()],
}
# Whether the left and the right factor are contiguous along K.
LAYOUTS = {"forward": (True, True), "input gradient": (True, False), "weight gradient": (False, False)}


class Case(NamedTuple):
    dtype: torch.dtype
    m: int
    n: int
    k: int
    layout: str
    has_bias: bool
    epilogue: str


CASES = [
    Case(torch.bfloat16, 1, 3072, 1024, "forward", False, "gate"),
    Case(torch.bfloat16, 1, 14336, 4096, "forward", False, "none"),
    Case(torch.bfloat16, 8, 1024, 3072, "forward", False, "residual"),
    Case(torch.float32, 32, 768, 768, "forward", True, "none"),
    Case(torch.float32, 32, 3072, 768, "forward", True, "gelu"),
    Case(torch.float32, 128, 2048, 512, "input gradient", False, "residual"),
    Case(torch.float32, 64, 64, 16384, "weight gradient", False, "residual"),
    Case(torch.bfloat16, 8192, 3072, 768, "input gradient", False, "relu_backward"),
    Case(torch.bfloat16, 8192, 3072, 768, "forward", True, "gelu"),
    Case(torch.bfloat16, 8192, 3072, 768, "input gradient", False, "gelu_backward"),
    Case(torch.bfloat16, 8192, 2048, 2048, "input gradient", False, "residual"),
    Case(torch.bfloat16, 4096, 4096, 4096, "weight gradient", False, "cast"),
    Case(torch.bfloat16, 100000, 128, 128, "forward", True, "relu"),
]


def operands(case: Case) -> tuple[Tensor, ...]:
    random = functools.partial(torch.randn, dtype=case.dtype, device="cuda")
    left, right = (
        random(lines, case.k) if is_k_major else random(case.k, lines).T
        for lines, is_k_major in zip((case.m, case.n), LAYOUTS[case.layout], strict=True)
    )
    return left, right.T * case.k**-0.5, random(case.n), random(case.m, case.n)


def captured(f: Callable[..., Any], sets: Sequence[tuple[Tensor, ...]]) -> Callable[[], float]:
    """A function that replays `f` on all of `sets`, and gives the microseconds for one."""
    f(*sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for args in sets:
            f(*args)

    def microseconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the GPU busy while the host launches the second.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(sets)  # This also keeps the operands alive.

    return microseconds


def timers(case: Case) -> list[Callable[[], float]]:
    """For cuBLAS and a pass, and for the two compiled together."""
    torch.compiler.reset()
    first, epilogue = operands(case), EPILOGUES[case.epilogue]
    count = min(max((128 << 20) // sum(x.nbytes for x in first), 2), 32)
    sets = [first, *(operands(case) for _ in range(count - 1))]

    def then(finish: Callable[..., Any]) -> Callable[..., Any]:
        return lambda a, b, bias, other: finish(torch.addmm(bias, a, b) if case.has_bias else a @ b, other)

    apart, together = then(firesteel.compile(epilogue)), firesteel.compile(then(epilogue))
    return [captured(f, sets) for f in (apart, together)]


def row(case: Case, pair: Sequence[Callable[[], float]]) -> str:
    times = [min(samples) for samples in zip(*([timer() for timer in pair] for _ in range(7)), strict=True)]
    epilogue = "bias, " * case.has_bias + case.epilogue
    cells = [str(case.dtype).removeprefix("torch."), f"{case.m} x {case.n} x {case.k}", case.layout, epilogue]
    return "| " + " | ".join([*cells, *(rounded(time) for time in times)]) + " |"


if __name__ == "__main__":
    print("| Type | M x N x K | Layout | Epilogue | cuBLAS and a pass, µs | Compiled, µs |\n|---|---|---|---|--:|--:|")
    for case in CASES:
        print(row(case, timers(case)), flush=True)
