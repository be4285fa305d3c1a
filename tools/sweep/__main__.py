"""Compares compiled functions with eager. Exits 0 only if no case is wrong, fails or crashes."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import gc
import logging
import math
import os
import pickle
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from . import convolutions, functions, operators, table
from .generate import generate, shrink
from .observe import Backward
from .opinfo import database
from .program import Program
from .untraced import WAYS, judge_through
from .verdict import Kind, Verdict, hurry_dynamo, judge
from .workers import run_all

CRASH = Verdict(Kind.CRASHED, "the process died or hung")


def parse() -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--backend", default="firesteel")
    common.add_argument("--device", default="cpu")
    common.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use")
    common.add_argument("--shard", default="0/1", metavar="I/N", help="run every Nth item, from the Ith")
    common.add_argument("--seconds", type=float, default=math.inf, help="start no item after this long")
    common.add_argument("--verbose", action="store_true", help="also show the cases that Dynamo does not capture")
    kinds = argparse.ArgumentParser(add_help=False)
    kinds.add_argument("--backward", type=Backward, default="plain", metavar="plain|twice|batched")
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    commands = parser.add_subparsers(required=True)
    programs = commands.add_parser("programs", parents=[common, kinds], help="random programs")
    programs.add_argument("--count", type=int, default=20_000)
    programs.add_argument("--seed", type=int, default=0, help="the first seed")
    programs.add_argument("--breaks", action="store_true", help="break each program's graph in a few places")
    programs.add_argument("--no-shrink", action="store_true", help="show failing programs as generated")
    programs.add_argument("--through", choices=WAYS, help="use firesteel.functorch, and not torch.compile")
    programs.set_defaults(sweep=sweep_programs)
    opinfo = commands.add_parser("operators", parents=[common, kinds], help="the OpInfo database")
    opinfo.add_argument("-k", default="", metavar="REGEX", help="only the entries whose name matches")
    opinfo.add_argument("--dtypes", nargs="+", default=operators.DTYPES)
    opinfo.add_argument("--samples", type=int, default=2, help="for each entry and dtype")
    opinfo.add_argument("--direct", type=int, default=4, help="further cases of a native entry, without Dynamo")
    opinfo.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    opinfo.add_argument("--write", type=Path, metavar="PATH", help="where to write the table of operators")
    opinfo.add_argument("--resume", type=Path, metavar="PATH", help="keep results here, and skip those that passed")
    opinfo.set_defaults(sweep=sweep_operators)
    accuracy = commands.add_parser("functions", parents=[common], help="the error of float32 functions")
    accuracy.add_argument("-k", default="", metavar="REGEX", help="only the functions whose name matches")
    accuracy.add_argument("--stride", type=int, default=1, help="between the arguments that are very small or large")
    accuracy.set_defaults(sweep=sweep_functions)
    routes = commands.add_parser("convolutions", parents=[common], help="random convolutions, on each route")
    routes.add_argument("--count", type=int, default=2000, help="for each route")
    routes.add_argument("--seed", type=int, default=0, help="the first seed")
    routes.add_argument("--route", type=convolutions.Route, metavar="native|widened|channels-last|library")
    routes.add_argument("--threads", type=int, default=1, help="for each process: they decide how kernels cut the work")
    routes.set_defaults(sweep=sweep_convolutions)
    return parser.parse_args()


def shard(args: argparse.Namespace) -> slice:
    index, count = map(int, args.shard.split("/"))
    return slice(index, None, count)


def sweep_programs(args: argparse.Namespace) -> Iterator[tuple[str, Verdict]]:
    def try_out(program: Program) -> Verdict:
        if args.through:
            return judge_through(program, args.through, program.details)
        return judge(program, args.backend, program.details)

    def work(seed: int) -> Verdict:
        program = dataclasses.replace(generate(seed, args.device), backward=args.backward, breaks=args.breaks)
        verdict = try_out(program)
        if verdict.is_fault and not args.no_shrink:
            kind = verdict.kind
            program = shrink(program, lambda smaller: try_out(smaller).kind == kind)
            verdict = try_out(program)
        return Verdict(verdict.kind, f"{verdict.detail}\n{program}\n")

    hurry_dynamo()
    # Each case makes many short-lived objects, and a collection would walk all of torch's long-lived ones.
    gc.freeze()
    gc.set_threshold(50_000)
    for seed, verdict in run_all(work, range(args.seed, args.seed + args.count)[shard(args)], args.jobs, args.seconds):
        yield f"seed {seed}", verdict or CRASH


def sweep_operators(args: argparse.Namespace) -> Iterator[tuple[str, Verdict]]:
    def work(item: tuple[str, str]) -> operators.Report:
        return operators.sweep(*item, args.backend, args.device, args.samples, args.direct, args.dynamic)

    names = [name for name in database() if re.search(args.k, name)][shard(args)]
    if args.backward is not Backward.PLAIN:
        passes = functools.partial(
            operators.sweep_backward,
            backend=args.backend,
            device=args.device,
            count=args.samples,
            backward=args.backward,
        )
        for name, verdicts in run_all(passes, names, args.jobs, args.seconds):
            yield from [(name, CRASH)] if verdicts is None else verdicts
        return
    reports: dict[tuple[str, str], operators.Report] = {}
    if args.resume and args.resume.exists():
        reports = pickle.loads(args.resume.read_bytes())
    passed = {item for item, report in reports.items() if not any(verdict.is_fault for _, verdict in report.verdicts)}
    items = [(name, dtype) for dtype in args.dtypes for name in names if (name, dtype) not in passed]
    for item, report in run_all(work, sorted(items, key=reports.__contains__), args.jobs, args.seconds):
        reports[item] = report or operators.Report([(" ".join(item), CRASH)])
        yield from reports[item].verdicts
        if args.resume and len(reports) % 50 == 0:
            args.resume.write_bytes(pickle.dumps(reports))
    if args.resume:
        args.resume.write_bytes(pickle.dumps(reports))
    if args.write:
        command = f"python -m tools.sweep operators --dtypes {' '.join(args.dtypes)} --samples {args.samples}"
        command += f" --direct {args.direct} --device {args.device}{' --dynamic' * args.dynamic} --write {args.write}"
        args.write.write_text(table.render(reports, command), encoding="utf-8")


def sweep_functions(args: argparse.Namespace) -> Iterator[tuple[str, Verdict]]:
    def work(name: str) -> Verdict:
        return functions.measure(name, args.backend, args.device, args.stride)

    names = [name for name in functions.FUNCTIONS if re.search(args.k, name)][shard(args)]
    for name, verdict in run_all(work, names, args.jobs, args.seconds):
        if verdict and not verdict.is_fault:
            print(f"{name}: {verdict.detail}", flush=True)
        yield name, verdict or CRASH


def sweep_convolutions(args: argparse.Namespace) -> Iterator[tuple[str, Verdict]]:
    seeds = range(args.seed, args.seed + args.count)[shard(args)]
    for route in [args.route] if args.route else convolutions.routes(args.device):
        work = functools.partial(convolutions.sweep, route=route, device=args.device, threads=args.threads)
        agreed = 0
        for seed, verdict in run_all(work, seeds, args.jobs, args.seconds):
            agreed += verdict is not None and verdict.kind is Kind.OK
            yield f"--route {route.value} --seed {seed}", verdict or CRASH
        print(f"{route.value}: {agreed} of {len(seeds)} agree on this route", flush=True)


def main() -> int:
    args = parse()
    os.environ["FIRESTEEL_FALLBACK"] = "error"
    # Asking whether CUDA is there would otherwise start it, and it does not survive a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    tally: collections.Counter[Kind] = collections.Counter()
    for label, verdict in args.sweep(args):
        tally[verdict.kind] += 1
        if verdict.is_fault or (args.verbose and verdict.kind == Kind.SKIPPED):
            print(f"{verdict.kind.value.upper()} {label}: {verdict.detail}", flush=True)
    print(", ".join(f"{tally[kind]} {kind.value}" for kind in Kind))
    return 0 if tally[Kind.OK] and tally.keys() <= {Kind.OK, Kind.SKIPPED} else 1


if __name__ == "__main__":
    sys.exit(main())
