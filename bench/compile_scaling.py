"""Measures how compile time grows with the length of a graph.

Each program is compiled at one length and at ten times that length. The time is what the backend takes to compile,
plus the first forward and backward, so Dynamo's own capture is left out.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from digits import print_table, ratio, with_spread
from torch import Tensor


def chain(x: Tensor, length: int) -> Tensor:
    for step in range(length):
        x = (x * 0.5 + step / length).sin()
    return x


def diamonds(x: Tensor, length: int) -> Tensor:
    """Each value has two users, so a pass that follows paths takes exponential time."""
    for _ in range(length):
        x = x.sin() * 0.5 + x.cos() * 0.5
    return x


def row_writes(x: Tensor, length: int) -> Tensor:
    """Each write makes a new version of the whole tensor, and reads the last."""
    table = x.clone()
    for row in range(length):
        table[row + 1] = table[row].tanh() + x[row + 1]
    return table


def compile_seconds(program: Callable[[Tensor, int], Tensor], length: int, backend: str) -> float:
    spent = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal spent
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent += time.perf_counter() - start
            return result

        return call

    def timed_backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        return timed(timed(torch._dynamo.lookup_backend(backend))(graph, inputs))

    torch._dynamo.reset()
    gc.collect()
    x = torch.randn(length + 1, 16, requires_grad=True)
    result = torch.compile(program, backend=timed_backend, fullgraph=True, dynamic=False)(x, length)
    (gradient,) = timed(torch.autograd.grad)(result.sum(), x)
    expected = program(x, length)
    torch.testing.assert_close(
        (result, gradient), (expected, *torch.autograd.grad(expected.sum(), x)), atol=1e-4, rtol=1e-3
    )
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="firesteel")
    parser.add_argument("--length", type=int, default=30, help="of the short graphs")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    lengths = args.length, 10 * args.length
    compile_seconds(chain, 2, args.backend)  # pays for imports

    def line(program: Callable[[Tensor, int], Tensor]) -> list[str]:
        short, long = ([compile_seconds(program, n, args.backend) for _ in range(args.repeats)] for n in lengths)
        growth = ratio(statistics.median(long), statistics.median(short))
        return [f"`{program.__name__}`", with_spread(short, 1e3), with_spread(long, 1e3), growth]

    print_table(["Program", *(f"{n} long, ms" for n in lengths), "Growth"], map(line, (chain, diamonds, row_writes)))


if __name__ == "__main__":
    main()
