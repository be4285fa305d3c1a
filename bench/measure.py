"""Measures torch.compile backends on the workloads in workloads.py.

step     Median seconds a step. All backends share one process and take turns.
cold     Seconds in torch.compile() and the first step: a process of its own, with empty caches.
warm     The same in a second process, on the caches that the first one filled.
peak     Peak memory in steps 2 and 3 over the level before step 1, in the backend's own process.
         cuda: max_memory_allocated. cpu: resident set size (Linux), so that every allocator
         counts, as does whatever the compiler itself keeps.
matches  Whether step 4, without dropout, agrees with eager within the workload's tolerance.

`dynamo` is backend="eager": capture alone, the floor for cold starts. The exit status is 1 if
any backend but eager, dynamo and inductor fails or mismatches.
"""

import argparse
import contextlib
import ctypes
import gc
import importlib
import json
import math
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import WORKLOADS, Step

PEERS = ("eager", "dynamo", "inductor")
# Inductor keeps precompiled headers under TMPDIR; the CUDA driver caches compiled PTX.
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FIRESTEEL_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


def timed(step: Step, device: str, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats


def build(name: str, backend: str, device: str, dropout: bool = True) -> tuple[Step, float]:
    """Returns the step and the seconds spent in torch.compile(), which imports the backend."""
    compiler, _, mode = backend.partition(":")
    spent = []

    def compile(f, **options):
        start = time.perf_counter()
        if compiler == "firesteel" and WORKLOADS[name].captures_more:
            f = importlib.import_module("firesteel").compile(f, mode=mode or None, **options)
        elif compiler != "eager":
            f = torch.compile(f, backend="eager" if compiler == "dynamo" else compiler, mode=mode or None, **options)
        spent.append(time.perf_counter() - start)
        return f

    def marked_step():  # modes may use CUDA graphs, which must be told where a step begins
        torch.compiler.cudagraph_mark_step_begin()
        return step()

    step = WORKLOADS[name].build(compile, device, dropout)
    return marked_step if mode and device == "cuda" else step, sum(spent)


def graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def peak_memory(device: str, reset: bool = False) -> int:
    """The high-water mark in bytes; with `reset`, first lowers it to what is in use now."""
    if reset:
        gc.collect()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def alone(name: str, device: str, backend: str, reference: str | None = None, dropout: bool = True) -> dict:
    """Worker: the first step. Given `reference`, a file that eager writes, also memory and results."""
    step, setup_s = build(name, backend, device, dropout)
    floor = peak_memory(device, reset=True)
    result = {"cold_s": setup_s + timed(step, device), "graphs": graphs()}
    if reference is None:
        return result
    peak_memory(device, reset=True)
    timed(step, device, 2)
    result["peak_bytes"] = max(peak_memory(device) - floor, 0)
    actual = list(step())
    if not all(x.isfinite().all() for x in actual):
        raise RuntimeError("results are not finite")
    if dropout and WORKLOADS[name].has_dropout:
        return result
    if backend == "eager":
        torch.save(actual, reference)
    error = 0.0
    for x, y in zip(actual, torch.load(reference), strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise RuntimeError(f"got {x.dtype} {tuple(x.shape)}, eager has {y.dtype} {tuple(y.shape)}")
        error = max(error, float((x.double() - y.double()).norm() / y.double().norm().clamp(min=1e-30)))
    return result | {"relative_error": error, "matches": error <= WORKLOADS[name].tolerance[device]}


def together(name: str, device: str, backends: list[str], seconds: float) -> dict:
    """Worker: steady step times, from interleaved rounds."""
    # Backends share code objects, and so Dynamo's limit, past which it would silently run eager.
    torch._dynamo.config.recompile_limit *= len(backends)
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    steps, repeats, result = {}, {}, {}
    for backend in backends:
        torch._dynamo.pgo.reset_code_state()  # sizes seen for one backend must not affect the next
        before, steps[backend] = graphs(), build(name, backend, device)[0]
        timed(steps[backend], device)
        result[backend] = {"graphs": graphs() - before}
        timed(steps[backend], device, 2)
        repeats[backend] = math.ceil(0.02 / timed(steps[backend], device))
    samples = {backend: [] for backend in backends}
    before, deadline, rounds = graphs(), time.perf_counter() + seconds * len(backends), 0
    while rounds < 7 or time.perf_counter() < deadline:
        rounds += 1
        for backend in backends if rounds % 2 else reversed(backends):
            samples[backend].append(timed(steps[backend], device, repeats[backend]))
    if graphs() != before:
        raise RuntimeError("a backend recompiled during timing")
    return {b: result[b] | {"step_s": statistics.median(samples[b])} for b in backends}


def spawn(worker, cache: Path, timeout: float, **arguments) -> dict:
    """Runs a worker in a fresh process. A failure comes back as {"error": reason}."""
    env = os.environ | {variable: str(cache / variable) for variable in CACHES}
    for variable in CACHES:
        (cache / variable).mkdir(parents=True, exist_ok=True)
    answer = cache.with_name("answer.json")
    answer.unlink(missing_ok=True)
    command = [sys.executable, __file__, "--worker", json.dumps([worker.__name__, arguments, str(answer)])]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"timed out after {timeout:g} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):  # also ends any compiler it left running
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode == 0:
            return json.loads(answer.read_text())
        log.seek(0)
        output = log.read()
    print(f"{worker.__name__}({arguments}) failed:\n{output[-3000:]}", file=sys.stderr)
    reasons = re.findall(r"^[\w.]*(?:Error|Exception|Failed|Unsupported)\b.*", output, re.MULTILINE)
    return {"error": reasons[-1][:200] if reasons else f"exit status {process.returncode}"}


def measure(name: str, args: argparse.Namespace, scratch: Path) -> dict:
    cache, filled, row = scratch / "cache", scratch / "filled", {}
    reference = None if args.cold_only else str(scratch / "eager.pt")

    def run(worker, **arguments) -> dict:
        return spawn(worker, cache, args.timeout, name=name, device=args.device, **arguments)

    for backend in args.backends:
        cell = row[backend] = run(alone, backend=backend, reference=reference)
        if args.warm and "error" not in cell:
            again = run(alone, backend=backend)
            cell |= again if "error" in again else {"warm_s": again["cold_s"]}
        if reference and WORKLOADS[name].has_dropout and "error" not in cell:
            cell |= run(alone, backend=backend, reference=reference, dropout=False) | cell
        shutil.copytree(cache, filled, copy_function=os.replace, dirs_exist_ok=True)
        shutil.rmtree(cache)
    filled.rename(cache)  # every backend's caches, back at the path where they were made
    working = [backend for backend in args.backends if "error" not in row[backend]]
    if working and not args.cold_only:
        steady = run(together, backends=working, seconds=args.seconds)
        for backend in working:
            cell = steady.get(backend, steady)
            if "error" not in cell and cell["graphs"] != row[backend]["graphs"]:
                cell = {"error": f"{cell['graphs']} graphs when timed, {row[backend]['graphs']} alone"}
            row[backend] |= cell
    return row


def report(results: dict) -> None:
    backends = dict.fromkeys(b for row in results.values() for b in row if b != "group")
    print(
        "| workload | backend | step ms | speedup | cold s | cold / dynamo | warm s "
        "| peak MiB | peak / eager | graphs | matches |"
    )
    print("|---" * 11 + "|")

    def show(value: float | None, spec: str = ".2f", scale: float = 1) -> str:
        return "" if value is None else format(value * scale, spec)

    def ratios(row: dict, b: str) -> list[float | None]:
        pairs = [("step_s", "eager", b), ("cold_s", b, "dynamo"), ("peak_bytes", b, "eager")]
        values = [(row.get(top, {}).get(key), row.get(bottom, {}).get(key)) for key, top, bottom in pairs]
        return [x / y if x and y else None for x, y in values]

    for group in dict.fromkeys(row["group"] for row in results.values()):
        rows = {name: row for name, row in results.items() if row["group"] == group}
        for name, row in rows.items():
            for b in (b for b in backends if b in row):
                get, (speedup, cold, peak) = row[b].get, map(show, ratios(row, b))
                verdict = {True: "yes", False: f"MISMATCH {get('relative_error', 0):.1e}", None: ""}[get("matches")]
                print(
                    f"| {name} | {b} | {show(get('step_s'), '.4g', 1e3)} | {speedup} | {show(get('cold_s'))} | {cold} "
                    f"| {show(get('warm_s'))} | {show(get('peak_bytes'), '.0f', 2**-20)} | {peak} "
                    f"| {get('graphs', '')} | {'FAILED: ' + get('error') if get('error') else verdict} |"
                )
        for b in (b for b in backends if b != "eager"):
            table = [ratios(row, b) for row in rows.values()]
            columns = [[x for x in column if x] for column in zip(*table, strict=True)]
            speedup, cold, peak = (show(statistics.geometric_mean(c) if c else None) for c in columns)
            count = f"{max(map(len, columns))} of {len(rows)}"
            print(f"| **{group}** geomean ({count}) | {b} | | {speedup} | | {cold} | | | {peak} | | |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", default="eager,dynamo,inductor", help="NAME[:mode],...; eager always runs")
    parser.add_argument("-k", default="", metavar="WORDS", help="workloads whose name contains any of these")
    parser.add_argument("--group", choices=sorted({w.group for w in WORKLOADS.values()}))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="steady timing for each backend")
    parser.add_argument("--timeout", type=float, default=300, help="seconds allowed to each process")
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge results into this file")
    parser.add_argument("--warm", action="store_true", help="also measure the warm start")
    parser.add_argument("--cold-only", action="store_true", help="measure only the first step")
    parser.add_argument("--show", type=Path, metavar="FILE", help="print a saved file's table and exit")
    args = parser.parse_args()
    if args.show:
        report(json.loads(args.show.read_text()))
        return 0
    args.backends = list(dict.fromkeys(["eager", *args.backends.split(",")]))
    words = args.k.replace(",", " ").split() or [""]
    names = [n for n, w in WORKLOADS.items() if args.group in (None, w.group)]
    names = [n for n in names if any(n == word if word in WORKLOADS else word in n for word in words)]
    if not names:
        parser.error(f"no such workload; there are: {', '.join(WORKLOADS)}")
    if not Path(torch.__cached__).exists():
        print("warning: torch has no .pyc files, which inflates cold starts; see compileall", file=sys.stderr)
    results, failed = {}, False
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            row = measure(name, args, Path(scratch))
        failed |= any(
            b.partition(":")[0] not in PEERS and ("error" in c or c.get("matches") is False) for b, c in row.items()
        )
        results[name] = {"group": WORKLOADS[name].group, **row}
        if args.json:
            saved = json.loads(args.json.read_text()) if args.json.exists() else {}
            old = saved.setdefault(name, {"group": WORKLOADS[name].group})
            for b, cell in row.items():  # a partial run keeps the numbers that it did not measure
                old[b] = cell if "error" in cell or "error" in old.get(b, {}) else old.get(b, {}) | cell
            args.json.write_text(json.dumps(saved, indent=1) + "\n")
    report(results)
    return int(failed)


if __name__ == "__main__":
    if sys.argv[1:2] != ["--worker"]:
        sys.exit(main())
    import torch._dynamo.pgo  # before any clock starts: importing Dynamo costs every backend the same

    worker, arguments, answer = json.loads(sys.argv[2])
    Path(answer).write_text(json.dumps({"alone": alone, "together": together}[worker](**arguments)))
