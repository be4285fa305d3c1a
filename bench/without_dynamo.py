"""Measures `memory_efficient_fusion` against eager in the same run, on the CPU.

call       A call of `x + 1` on 16 elements.
tiny_mlp   A step of that workload.
plain_gpt  From the first call of a 12-layer model of GPT-2's size to its first gradient, each in a process of its own
           and after the imports.

It fails if a result differs from eager's.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

import torch
from digits import print_table, with_spread
from torch import nn
from workloads import WORKLOADS

from firesteel.functorch import memory_efficient_fusion

VOCABULARY, LENGTH = 50257, 128
COMPILERS = {"eager": lambda function: function, "firesteel": memory_efficient_fusion}


def in_turns(steps: list[Callable[[], object]], number: int, rounds: int) -> list[float]:
    """For each round, the time of the second step over that of the first. Noise meets both alike."""
    torch.testing.assert_close(*(step() for step in steps), rtol=1e-5, atol=1e-5)
    times = [[timeit.timeit(step, number=number) for step in steps] for _ in range(rounds + 1)]
    return [ours / eager for eager, ours in times[1:]]


def call(rounds: int) -> list[float]:
    x = torch.randn(16)
    functions = [compile(lambda x: x + 1) for compile in COMPILERS.values()]
    return in_turns([lambda function=function: function(x) for function in functions], 2000, rounds)


def tiny_mlp(rounds: int) -> list[float]:
    return in_turns([WORKLOADS["tiny_mlp"].build(compile, "cpu") for compile in COMPILERS.values()], 100, rounds)


class PlainGpt(nn.Module):
    """The sizes of GPT-2, in torch's own layers."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.lm_head = nn.Embedding(VOCABULARY, 768), nn.Linear(768, VOCABULARY, bias=False)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768), enable_nested_tensor=False)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        logits = self.lm_head(self.layers(self.tokens(input_ids), mask, is_causal=True))
        return {"loss": nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])}


def first_gradient(compiler: str) -> dict[str, float]:
    torch.manual_seed(0)
    model, ids = PlainGpt().train(), torch.randint(VOCABULARY, (1, LENGTH))
    start = time.perf_counter()
    loss = COMPILERS[compiler](model)(input_ids=ids, labels=ids)["loss"]
    loss.backward()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "loss": loss.item(), "gradient": model.lm_head.weight.grad.norm().item()}


def plain_gpt(_rounds: int) -> list[float]:
    def start(compiler: str) -> dict[str, float]:
        return json.loads(subprocess.check_output([sys.executable, __file__, "--first-gradient", compiler]))

    ratios = []
    for _ in range(2):
        eager, ours = map(start, COMPILERS)
        ratios.append(ours.pop("seconds") / eager.pop("seconds"))
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=0)
    return ratios


FIGURES = {
    "call": ("A call of `x + 1` on 16 elements", call),
    "tiny_mlp": ("A step of `tiny_mlp`", tiny_mlp),
    "plain_gpt": ("The first step of 12 plain layers of GPT-2's size, compiling included", plain_gpt),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", nargs="+", choices=FIGURES, default=list(FIGURES), help="only these figures")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--first-gradient", help=argparse.SUPPRESS)
    args = parser.parse_args()
    # A function that ran eager would tie with eager.
    os.environ["FIRESTEEL_FALLBACK"] = "error"
    if args.first_gradient:
        print(json.dumps(first_gradient(args.first_gradient)))
        return
    figures = (FIGURES[name] for name in args.k)
    lines = ([title, with_spread(measure(args.rounds))] for title, measure in figures)
    print_table(["Measure", "firesteel's time ÷ eager's"], lines)


if __name__ == "__main__":
    main()
