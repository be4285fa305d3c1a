"""Measures `memory_efficient_fusion` against eager in the same run, on the CPU.

call      Microseconds for `x + 1` on 16 elements. The target is at most twice eager's.
tiny_mlp  Microseconds for a step of that workload. The target is 1.5 times as fast as eager.
plain_gpt Seconds from the first call of a 12-layer model of GPT-2's size to its first gradient, each in a process of
          its own and after the imports. The target is at most 2 s more than eager.
gpt2      The same for Transformers' GPT-2, which is not plain and so waits for Dynamo. It has no target.

The exit status is 1 if a target is missed or a result differs from eager's.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

import torch
from torch import nn
from workloads import WORKLOADS

from firesteel.functorch import memory_efficient_fusion

VOCABULARY, LENGTH = 50257, 128
COMPILERS = {"eager": lambda function: function, "firesteel": memory_efficient_fusion}


def in_turns(steps: list[Callable[[], object]], number: int, rounds: int) -> list[float]:
    """The median microseconds of each step. They take turns, so that noise meets all alike."""
    times = [[timeit.timeit(step, number=number) / number * 1e6 for step in steps] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def call(rounds: int) -> bool:
    x = torch.randn(16)
    functions = [compile(lambda x: x + 1) for compile in COMPILERS.values()]
    eager, ours = in_turns([lambda function=function: function(x) for function in functions], 2000, rounds)
    print(f"call      eager {eager:8.2f} us   firesteel {ours:8.2f} us   {ours / eager:.2f} times eager's cost")
    return ours <= 2 * eager and torch.equal(functions[1](x), x + 1)


def tiny_mlp(rounds: int) -> bool:
    steps = [WORKLOADS["tiny_mlp"].build(compile, "cpu") for compile in COMPILERS.values()]
    wanted, got = (step() for step in steps)
    agrees = all(torch.allclose(a, b, atol=1e-5) for a, b in zip(got, wanted, strict=True))
    eager, ours = in_turns(steps, 100, rounds)
    print(f"tiny_mlp  eager {eager:8.1f} us   firesteel {ours:8.1f} us   {eager / ours:.2f} times as fast")
    return eager >= 1.5 * ours and agrees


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


def transformers_gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=12, use_cache=False))


MODELS = {"plain_gpt": PlainGpt, "gpt2": transformers_gpt2}


def first_gradient(model_name: str, compiler: str) -> dict[str, float]:
    torch.manual_seed(0)
    model, ids = MODELS[model_name]().train(), torch.randint(VOCABULARY, (1, LENGTH))
    start = time.perf_counter()
    loss = COMPILERS[compiler](model)(input_ids=ids, labels=ids)["loss"]
    loss.backward()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "loss": loss.item(), "gradient": model.lm_head.weight.grad.norm().item()}


def starts_within(seconds: float, model: str) -> bool:
    commands = ([sys.executable, __file__, "--first-gradient", model, name] for name in COMPILERS)
    outputs = (subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout for command in commands)
    eager, ours = (json.loads(output.splitlines()[-1]) for output in outputs)
    extra = ours["seconds"] - eager["seconds"]
    print(f"{model:9} eager {eager['seconds']:8.2f} s    firesteel {ours['seconds']:8.2f} s    {extra:+.2f} s")
    return extra <= seconds and all(abs(ours[key] / eager[key] - 1) < 1e-3 for key in ("loss", "gradient"))


def plain_gpt(_rounds: int) -> bool:
    return starts_within(2, "plain_gpt")


def gpt2(_rounds: int) -> bool:
    return starts_within(math.inf, "gpt2")


FIGURES = {figure.__name__: figure for figure in (call, tiny_mlp, plain_gpt, gpt2)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", nargs="+", choices=FIGURES, default=list(FIGURES), help="only these figures")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--first-gradient", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    # A function that ran eager would tie with eager.
    os.environ["FIRESTEEL_FALLBACK"] = "error"
    if args.first_gradient:
        print(json.dumps(first_gradient(*args.first_gradient)))
        return 0
    missed = [name for name in args.k if not FIGURES[name](args.rounds)]
    if missed:
        print("missed:", ", ".join(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
