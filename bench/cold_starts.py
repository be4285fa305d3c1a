"""How long a user waits for the first step, and how much memory a step takes, on the CPU.

A wait is `torch.compile` and the first step, less a later step. Each start has a process of its own, and nothing else
runs meanwhile. Inductor starts on empty caches, and then on those that it has filled. Dynamo's share is read from its
own timers, in firesteel's process. Memory is the peak resident size in a later step, over the level before the first.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from digits import print_table, rounded, with_spread
from measure import start
from workloads import WORKLOADS

TIMEOUT_S = 900


def one_round(name: str) -> list[dict]:
    """Inductor cold, Inductor warm, and firesteel."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        backends = "inductor", "inductor", "firesteel"
        cells = [start(name, "cpu", backend, Path(scratch, backend), TIMEOUT_S) for backend in backends]
    if errors := [cell["error"] for cell in cells if "error" in cell]:
        sys.exit(f"{name}: {errors[0]}")
    return cells


def line(name: str, rounds: int) -> list[str]:
    cold, warm, ours = zip(*(one_round(name) for _ in range(rounds)), strict=True)
    waits = [[cell["cold_s"] - cell["later_s"] for cell in cells] for cells in (cold, warm, ours)]
    share = statistics.median(cell["dynamo_s"] / wait for cell, wait in zip(ours, waits[-1], strict=True))
    peaks = (statistics.median(cell["peak_bytes"] for cell in cells) for cells in (warm, ours))
    return [f"`{name}`", *map(with_spread, waits), f"{share:.0%}", " / ".join(rounded(peak / 2**20) for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "-k", nargs="+", choices=WORKLOADS, default=["gpt2", "resnet18", "tiny_mlp"], metavar="WORKLOAD"
    )
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    waits = ["Inductor cold, s", "Inductor warm, s", "firesteel, s", "Dynamo's share of that"]
    lines = (line(name, args.rounds) for name in args.k)
    print_table(["Workload", *waits, "Peak MiB: Inductor / firesteel"], lines)


if __name__ == "__main__":
    main()
