"""Trains and runs public architectures, compiled and in eager, and fails if they differ or a graph runs eager."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import traceback
from pathlib import Path

import torch

from tools.zoo.architectures import ARCHITECTURES
from tools.zoo.exporting import NOT_EXPORTED, try_export
from tools.zoo.trial import LENGTHS, Outcome, try_out

_PAGE = """# Models

`{command}` writes this page. It builds each architecture with **one or two layers** and random weights, and compares
it with eager {coverage}.
Losses, gradients and buffers must agree, with dropout on, and no graph may run eager.

*Native* is the share of all operator time that our own kernels take in a float32 training step, on {threads} threads of
{processor} with torch {torch}. The library operator that takes most of the rest follows it.
[Performance](performance.md) has the speed of models at their real depth.

| Model | Kind | From | Equals eager | Graphs | Native | Largest library call |
|---|---|---|---|---|---|---|
{rows}

In `fcos`, Dynamo leaves some convolutions to eager. `detach`, `ones_like`, `arange` and the classifiers' loss run
outside the compiled graphs.
"""
_COVERAGE = {
    False: f"in training and inference, in float32 and under bfloat16 autocast, on padded batches of lengths {LENGTHS}",
    True: "in float32 training. Plain `make zoo` adds inference, bfloat16 autocast and changing lengths",
}


def _row(name: str, outcome: Outcome) -> str:
    architecture, library = ARCHITECTURES[name], outcome.library_seconds
    largest = f"`{max(library, key=library.__getitem__).removeprefix('aten::')}`" if library else ""
    cells = [name, architecture.kind, architecture.source, "NO" if outcome.problems else "yes", str(outcome.graphs)]
    cells += f"{outcome.native_share:.0%}", largest
    return f"| {' | '.join(cells)} |"


def _page(outcomes: dict[str, Outcome], quick: bool) -> str:
    names = (line.partition(":")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    return _PAGE.format(
        command="make zoo" + " ARGS=--quick" * quick,
        coverage=_COVERAGE[quick],
        threads=torch.get_num_threads(),
        processor=next(names, "an unknown processor").strip(),
        torch=torch.__version__,
        rows="\n".join(_row(name, outcomes[name]) for name in ARCHITECTURES if name in outcomes),
    )


def _attempt(name: str, quick: bool, profiled: bool) -> Outcome:
    torch.manual_seed(0)
    try:
        return try_out(ARCHITECTURES[name].build(), quick, profiled)
    except Exception:
        return Outcome(problems=[traceback.format_exc(limit=-6)])


def _export(names: list[str], command: Path) -> int:
    """Fails for a model that does not run as in eager, unless it is known to lack something."""
    failed = []
    for name in names:
        torch.manual_seed(0)
        try:
            problem = try_export(ARCHITECTURES[name].build(), command)
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
        print(f"{name}: {problem or 'equals eager'}", flush=True)
        failed += [name] * bool(problem)
    print(f"{len(names) - len(failed)} of {len(names)} run in {command.name}")
    return int(not NOT_EXPORTED.issuperset(failed))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.zoo", description=__doc__)
    parser.add_argument(
        "-k", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES, metavar="NAME", help="only these"
    )
    parser.add_argument("--quick", action="store_true", help="only float32 training, at one length")
    parser.add_argument("--untimed", action="store_true", help="only compare")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep outcomes here, and skip those that agreed")
    parser.add_argument("--write", type=Path, metavar="FILE", help="write the table as a page")
    parser.add_argument("--export", type=Path, metavar="COMMAND", help="export each, and run it in this firesteel-run")
    args = parser.parse_args()
    if args.export:
        return _export(list(args.k), args.export)
    # Past its limit Dynamo would run a frame in eager, and the comparison would prove nothing.
    torch._dynamo.config.recompile_limit = 64
    kept = json.loads(args.resume.read_text()) if args.resume and args.resume.exists() else {}
    outcomes = {name: Outcome(**fields) for name, fields in kept.items()}
    for name in args.k:
        if name not in outcomes or outcomes[name].problems:
            outcomes[name] = _attempt(name, args.quick, not args.untimed)
            print(_row(name, outcomes[name]), *outcomes[name].problems[:4], sep="\n    ", flush=True)
        if args.resume:
            args.resume.write_text(json.dumps({name: dataclasses.asdict(done) for name, done in outcomes.items()}))
    if args.write:
        args.write.write_text(_page(outcomes, args.quick))
    return int(any(outcome.problems for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
