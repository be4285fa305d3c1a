"""Readings of time, memory and kernels, and the backends by name."""

import collections
import ctypes
import gc
import importlib
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from workloads import Compile, Step, Workload

PEERS = ("eager", "dynamo", "inductor")
# The first that matches a kernel's name gives its kind.
KINDS = {
    "generated": r"^(triton_(?!tem)|firesteel_)",
    "attention": r"flash|fmha|sdpa|attention|cudnn::fusion",
    "convolution": r"conv|fprop|dgrad|wgrad|nchw|nhwc|cudnn",
    "product": r"nvjet|gemm|gemv|cutlass|cublas|splitK|triton_tem",
    "aten": r"at::|at_cuda|cub::|Memcpy|Memset",
}


def compiler_of(backend: str) -> str:
    """A backend is written `NAME` or `NAME:mode`."""
    return backend.partition(":")[0]


def compile_with(backend: str, workload: Workload) -> Compile:
    compiler, _, mode = backend.partition(":")

    def compile(f, **options):
        if compiler == "eager":
            return f
        if compiler == "firesteel" and workload.captures_more:
            return importlib.import_module("firesteel").compile(f, mode=mode or None, **options)
        return torch.compile(f, backend="eager" if compiler == "dynamo" else compiler, mode=mode or None, **options)

    return compile


def marked(step: Step, backend: str, device: str) -> Step:
    """Modes may use CUDA graphs, which must be told where a step begins."""

    def marked_step():
        torch.compiler.cudagraph_mark_step_begin()
        return step()

    return marked_step if ":" in backend and device == "cuda" else step


def timed(step: Step, device: str, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats


def best_times(steps: Sequence[Callable[[], object]], seconds: float, fewest_turns: int = 3) -> list[float]:
    """The steps take turns on the CPU for about so long, and the best turn of each counts."""
    best, end, turns = [math.inf] * len(steps), time.perf_counter() + seconds, 0
    while turns < fewest_turns or time.perf_counter() < end:
        turns += 1
        for at, step in enumerate(steps):
            start = time.perf_counter()
            step()
            best[at] = min(best[at], time.perf_counter() - start)
    return best


def graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def seconds_in_dynamo() -> float:
    """What Dynamo has spent on compiling in this process, without the backends that it called."""
    spent = torch._dynamo.utils.compilation_time_metrics
    return sum(spent.get("_compile.compile_inner", [])) - sum(spent.get("OutputGraph.call_user_compiler", []))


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


def gpu_memory_held() -> int:
    """The bytes that nothing else can use: tensors, and all of the pools that CUDA graphs own."""
    segments = torch.cuda.memory_snapshot()
    return sum(s["allocated_size" if s["segment_pool_id"] == (0, 0) else "total_size"] for s in segments)


def kernels(step: Step) -> dict:
    """One step's launches on the GPU: their count, milliseconds by kind, and the kernels that take longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        timed(step, "cuda")
    events = [event for event in trace.key_averages() if event.self_device_time_total > 0]
    events.sort(key=lambda event: -event.self_device_time_total)
    kinds = collections.Counter()
    for event in events:
        kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, event.key)), "generated")
        kinds[kind] += event.self_device_time_total / 1e3
    return {
        "launches": sum(event.count for event in events),
        "gpu_ms": {kind: round(ms, 3) for kind, ms in kinds.most_common()},
        "kernels": [f"{e.self_device_time_total / 1e3:.3f} ms x{e.count} {e.key[:150]}" for e in events[:30]],
    }
