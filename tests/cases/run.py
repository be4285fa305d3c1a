"""Run the cases against eager, each in a process of its own. Exits 0 only if every one is ok.

ok: same as eager. WRONG: silently different. ERROR: raised. CRASH: died or hung. BAD: fails in eager.
"""

import argparse
import collections
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import torch
import torch._dynamo
import torch._inductor.config
from harness import HERE, Case, compare, load_cases


def judge(case: Case, backend: str) -> tuple[str, str]:
    graphs = torch._dynamo.utils.counters["stats"]
    verdict = "BAD"
    try:
        torch.manual_seed(0)
        want = case.body(lambda f, **_: f)
        verdict = "ERROR"
        torch._dynamo.reset()
        before = graphs["calls_captured"]
        torch.manual_seed(0)
        got = case.body(lambda f, **keywords: torch.compile(f, backend=backend, **keywords))
        verdict = "WRONG"
        compare(got, want, case)
    except Exception as error:
        return verdict, " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return "ok", "" if graphs["calls_captured"] > before else "no graph was captured"


def isolated(case: Case, backend: str, verbose: bool) -> tuple[str, str]:
    reader, writer = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        if not verbose:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        torch.set_num_threads(1)  # rebuilds the pool; after a fork, autograd threads race to do so and abort
        writer.send(judge(case, backend))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(180) else ("CRASH", "no answer in 180 s")
    except EOFError:
        return "CRASH", "the process died"
    finally:
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="firesteel")
    parser.add_argument("--dir", type=Path, default=HERE, help="folder of case files")
    parser.add_argument("-k", nargs="*", default=[""], help="only cases whose name has one of these words")
    parser.add_argument("--tsv", type=Path, help="append a row for each case")
    parser.add_argument("--verbose", action="store_true", help="keep the cases' standard error")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    torch._inductor.config.compile_threads = 1  # its worker pool does not survive a fork
    torch.set_num_threads(1)
    cases = load_cases(args.dir)
    # Pay for imports once. No autograd here: its threads do not survive a fork.
    torch.compile(lambda t: t.sin(), backend=args.backend)(torch.ones(32))

    tally: collections.Counter[str] = collections.Counter()
    for case in cases:
        if not any(word in case.name for word in args.k):
            continue
        verdict, detail = isolated(case, args.backend, args.verbose)
        tally[verdict] += 1
        if detail:
            print(verdict, case.name, detail, flush=True)
        if args.tsv:
            with args.tsv.open("a") as rows:
                print(args.backend, case.name, case.source, verdict, detail, sep="\t", file=rows)
    print(f"{args.backend}: {dict(tally)}")
    return 0 if set(tally) == {"ok"} else 1


if __name__ == "__main__":
    sys.exit(main())
