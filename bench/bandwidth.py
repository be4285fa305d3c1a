"""How near the memory-bound workloads come to the GPU's own copy bandwidth.

least    The bytes of a step that reads each argument once in each direction and writes each result once.
saved    With them, the one tensor that the forward must store because eager does not save the argument itself, which
         the caller may therefore overwrite before the backward.

A share is those bytes over the time of a whole step, host included, against a copy of 1 GiB.
"""

import argparse
import statistics

import torch
from meters import timed
from workloads import WORKLOADS, Step


def seconds(step: Step) -> float:
    timed(step, "cuda", 3)
    return statistics.median(timed(step, "cuda", 50) for _ in range(7))


def unavoidable_bytes(name: str, step: Step, compiled) -> tuple[int, int]:
    """The least, and what is saved besides."""
    if name == "adamw":  # Reads a parameter, its gradient and two moments, and writes all but the gradient.
        return 7 * sum(p.nbytes for group in compiled.__self__.param_groups for p in group["params"]), 0
    results = step()
    if name == "rotary":  # Each result is made from one tensor of its own size.
        return 2 * sum(result.nbytes for result in results), 0
    output, gradient = results[0].nbytes, results[1].nbytes
    return 2 * output + 3 * gradient, gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="firesteel")
    backend = parser.parse_args().backend
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds(lambda: [target.copy_(source)])
    print(f"A copy moves {bandwidth / 1e12:.1f} TB/s.\n")
    print("| Workload | Least MB | Share | With saved MB | Share |\n" + "|---" * 5 + "|")
    functions = []

    def compile(f):
        functions.append(f)
        return torch.compile(f, backend=backend)

    for name in ("bias_gelu_layernorm", "rmsnorm_swiglu", "cross_entropy", "rotary", "adamw"):
        step = WORKLOADS[name].build(compile, "cuda")
        spent, (least, saved) = seconds(step), unavoidable_bytes(name, step, functions[-1])
        cells = (f"{moved / 1e6:.0f} | {moved / spent / bandwidth:.0%}" for moved in (least, least + saved))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
