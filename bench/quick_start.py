"""How soon a deep model gives its first gradient, and how long a short LoRA run takes with its compiles, on the CPU.

Each figure comes from a process of its own, which has first compiled a one-line function, so that no import is timed.
The decoders have 32 layers. "Whole graph" is `torch.compile(backend="firesteel")`, which traces every layer. The LoRA
run is twenty steps of changing lengths on SmolLM2-135M, with random weights.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable

import torch
from digits import print_table, ratio, rounded
from torch import nn
from torch.nn import functional as F

import firesteel

DEPTH, WIDTH, HEADS, VOCABULARY = 32, 128, 4, 1000
SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
COMPILERS: dict[str, Callable] = {
    "eager": lambda model: model,
    "dynamo": functools.partial(torch.compile, backend="eager"),
    "whole graph": functools.partial(torch.compile, backend="firesteel"),
    "firesteel": firesteel.compile,
}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def hand_written() -> tuple[nn.Module, Callable]:
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), *(Layer() for _ in range(DEPTH)), nn.Linear(WIDTH, VOCABULARY)
    )
    return model, lambda call, ids: F.cross_entropy(call(ids).flatten(0, 1), ids.flatten())


def llama(use_cache: bool) -> tuple[nn.Module, Callable]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": HEADS}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=DEPTH, use_cache=use_cache, **sizes)
    return LlamaForCausalLM(config), lambda call, ids: call(ids, labels=ids).loss


DECODERS = {
    "Hand-written": hand_written,
    "Llama": functools.partial(llama, use_cache=False),
    "Llama that fills a KV cache": functools.partial(llama, use_cache=True),
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def warm_up(compiler: str) -> None:
    COMPILERS[compiler](lambda x: x.sin().sum())(torch.ones(4, requires_grad=True)).backward()


def first_gradient(name: str, compiler: str) -> dict[str, float]:
    """For firesteel also its later steps, taken in turns with those of the whole graph."""
    (model, loss), ids = DECODERS[name](), torch.randint(VOCABULARY, (2, 64))

    def step(call: Callable) -> float:
        model.zero_grad()
        return seconds(lambda: loss(call, ids).backward())

    warm_up(compiler)
    compiled = COMPILERS[compiler](model)
    figures = {f"{compiler}_first_s": step(compiled)}
    if compiler == "firesteel":
        whole = COMPILERS["whole graph"](model)
        ours, theirs = zip(*((step(compiled), step(whole)) for _ in range(30)), strict=True)
        figures |= {"step_s": statistics.median(ours), "whole_graph_step_s": statistics.median(theirs)}
    return figures


def lora_run(compiler: str) -> float:
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(LlamaForCausalLM(LlamaConfig(**SMOLLM2)), adapters).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])

    def train() -> None:
        call = COMPILERS[compiler](model)
        for length in random.Random(0).sample(range(32, 96), 20):
            ids = torch.randint(SMOLLM2["vocab_size"], (2, length))
            call(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    warm_up(compiler)
    return seconds(train)


def in_new_process(function: Callable, *args: object):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(names: list[str]) -> dict[str, dict[str, float]]:
    """Seconds, for each of `names`: keys of `DECODERS`, and "LoRA"."""
    results = {}
    for name in names:
        if name == "LoRA":
            results[name] = {f"{it}_s": in_new_process(lora_run, it) for it in ("eager", "firesteel")}
        else:
            theirs, ours = (in_new_process(first_gradient, name, it) for it in ("dynamo", "firesteel"))
            results[name] = theirs | ours
    return results


def lines(name: str, figures: dict[str, float]) -> list[list[str]]:
    def line(what: str, baseline: str, theirs: float, ours: float, digits: int = 2) -> list[str]:
        return [what, baseline, rounded(theirs, digits), rounded(ours, digits), ratio(theirs, ours)]

    if name == "LoRA":
        return [line("Twenty LoRA steps", "Eager", figures["eager_s"], figures["firesteel_s"])]
    return [
        line(f"{name}: first gradient", '`backend="eager"`', figures["dynamo_first_s"], figures["firesteel_first_s"]),
        line(f"{name}: later step", "Whole graph", figures["whole_graph_step_s"], figures["step_s"], digits=3),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", nargs="+", choices=[*DECODERS, "LoRA"], default=[*DECODERS, "LoRA"], metavar="NAME")
    rows = (row for name in parser.parse_args().k for row in lines(name, measure([name])[name]))
    print_table(["Job", "Baseline", "Baseline, s", "`firesteel.compile`, s", "Speed-up"], rows)


if __name__ == "__main__":
    main()
