"""The processes that `measure.py` starts. Each writes what it has measured to a JSON file."""

import contextlib
import fcntl
import functools
import gc
import importlib
import json
import math
import os
import random
import re
import signal
import statistics
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch
import torch._dynamo.pgo  # Before any clock starts: importing Dynamo costs every backend the same.
from meters import (
    compile_with,
    compiler_of,
    gpu_memory_held,
    graphs,
    kernels,
    marked,
    peak_memory,
    seconds_in_dynamo,
    timed,
)
from torch import Tensor
from workloads import WORKLOADS, Step, Workload

T = TypeVar("T")

FEWEST_ROUNDS = 5
SHORTEST_TURN_S = 0.02


def alone(name: str, device: str, backend: str) -> Iterator[dict]:
    """A true start, and the resident memory of a process that has one backend in it."""
    setup_s = 0.0

    def compile(f, **options):  # `torch.compile` itself imports the backend.
        nonlocal setup_s
        start = time.perf_counter()
        compiled = compile_with(backend, WORKLOADS[name])(f, **options)
        setup_s += time.perf_counter() - start
        return compiled

    step = marked(WORKLOADS[name].build(compile, device), backend, device)
    floor = peak_memory(device, reset=True)
    cell = {"cold_s": setup_s + timed(step, device), "dynamo_s": seconds_in_dynamo(), "graphs": graphs()}
    peak_memory(device, reset=True)
    cell["later_s"] = min(timed(step, device) for _ in range(2))
    yield cell | ({"peak_bytes": max(peak_memory(device) - floor, 0)} if device == "cpu" else {})


def together(name: str, device: str, backends: list[str], seconds: float, timeout: float, lock: int) -> Iterator[dict]:
    """All backends on one workload. It shares `lock` with other workers while it compiles, and then takes it alone."""
    deadline = time.monotonic() + timeout
    comparison = Comparison(WORKLOADS[name], device, backends)
    comparison.each(lambda backend: comparison.first_step(backend, deadline))
    gc.freeze()  # Or each collection would walk all that the compilers have left, while the others wait.
    yield comparison.row
    fcntl.flock(lock, fcntl.LOCK_EX)
    comparison.each(comparison.settle)
    comparison.take_turns(seconds)
    yield comparison.row
    if device == "cuda":  # Last, as the profiler slows all later launches.
        comparison.each(comparison.profile)
        yield comparison.row


class Comparison:
    """The backends of one workload, of which eager is the first. `row` has what is known of each."""

    def __init__(self, workload: Workload, device: str, backends: list[str]) -> None:
        self.workload, self.device = workload, device
        self.row: dict[str, dict] = {backend: {} for backend in backends}
        self._kept = dict.fromkeys(backends, 0)
        self._repeats: dict[str, int] = {}
        self._expected: list[Tensor] = []
        # Backends share code objects, and so Dynamo's limit, past which it would silently run eager.
        torch._dynamo.config.recompile_limit *= len(backends)
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        # Or the first backend to compile would pay for Dynamo's own start.
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        self._parameters: list[weakref.ref] = []
        with torch.nn.modules.module.register_module_parameter_registration_hook(self._note_parameter):
            steps, _ = patiently(lambda: build(workload, device, backends))
        self._steps = {backend: marked(step, backend, device) for backend, step in steps.items()}

    def _note_parameter(self, _module: torch.nn.Module, _name: str, parameter: Tensor) -> None:
        self._parameters.append(weakref.ref(parameter))

    def each(self, measure: Callable[[str], dict]) -> None:
        """Adds to the row what `measure` gives for each backend that has not failed."""
        for backend in self._working():
            try:
                self.row[backend] |= measure(backend)
            except Exception as error:
                self.row[backend]["error"] = " ".join(f"{type(error).__name__}: {error}".split())[:200]

    def _working(self) -> list[str]:
        return [backend for backend, cell in self.row.items() if "error" not in cell]

    def first_step(self, backend: str, deadline: float) -> dict:
        torch._dynamo.pgo.reset_code_state()  # Sizes seen for one backend must not affect the next.
        before = graphs()
        with (
            self._keeping(backend),
            ending_at(deadline),
            without_inductors_graphs(backend, self.device),
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            _, first_s = patiently(lambda: timed(self._steps[backend], self.device))
        torch.cuda.empty_cache()  # The other workers need the memory.
        fallbacks = [str(w.message).splitlines()[0] for w in said if w.category.__name__ == "FallbackWarning"]
        return {"first_s": first_s, "graphs": graphs() - before, "fallbacks": fallbacks}

    def settle(self, backend: str) -> dict:
        """Takes the steps in which a backend may still record or grow, then measures memory and checks results."""
        step, cell = self._steps[backend], {}
        with self._keeping(backend):
            timed(step, self.device, 4 if self.device == "cuda" else 1)
        if self.device == "cuda":
            floor = peak_memory("cuda", reset=True)
            timed(step, "cuda")
            cell["peak_bytes"] = max(peak_memory("cuda") - floor + self._kept[backend], 0)
        torch.manual_seed(1)
        cell |= self._check(backend, step())
        self._repeats[backend] = math.ceil(SHORTEST_TURN_S / timed(step, self.device))
        return cell

    def _check(self, backend: str, results: Sequence[Tensor]) -> dict:
        if not all(result.isfinite().all() for result in results):
            raise RuntimeError("results are not finite")
        if backend == "eager":
            self._expected = [result.detach().clone() for result in results]
        if not self._expected or (self.workload.has_dropout and compiler_of(backend) == "inductor"):
            return {}
        error = max(relative_error(*pair) for pair in zip(results, self._expected, strict=True))
        return {"relative_error": error, "matches": error <= self.workload.tolerance[self.device]}

    def take_turns(self, seconds: float) -> None:
        samples: dict[str, list[float]] = {backend: [] for backend in self._working()}
        if self.device == "cuda":  # What a later backend has freed may make an earlier one record again.
            for backend in samples:
                timed(self._steps[backend], self.device, 3)
        before, deadline, rounds = graphs(), time.perf_counter() + seconds * len(samples), 0
        while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
            rounds += 1
            for backend in samples if rounds % 2 else reversed(samples):
                samples[backend].append(timed(self._steps[backend], self.device, self._repeats[backend]))
        if graphs() != before:
            raise RuntimeError("a backend recompiled during timing")
        self.each(lambda backend: {"step_s": statistics.median(samples[backend]), "samples": samples[backend]})

    def profile(self, backend: str) -> dict:
        # Dynamo alone runs eager's kernels, and Inductor's graphs replay those of its default mode.
        return {} if backend in ("dynamo", "inductor:reduce-overhead") else kernels(self._steps[backend])

    @contextlib.contextmanager
    def _keeping(self, backend: str) -> Iterator[None]:
        """Charges to `backend` the GPU memory that is still held after the block, apart from gradients."""
        before = self._at_rest()
        try:
            yield
        finally:
            self._kept[backend] += self._at_rest() - before

    def _at_rest(self) -> int:
        if self.device != "cuda":
            return 0
        for parameter in (reference() for reference in self._parameters):
            if parameter is not None:
                parameter.grad = None
        # The workspaces of cuBLAS, for this thread and the backward's, are no backend's. Inductor's graphs free them.
        square = torch.ones(16, 16, device="cuda", requires_grad=True)
        torch.nn.functional.linear(square, square, square[0]).sum().backward()
        del square
        gc.collect()
        return gpu_memory_held()


def build(workload: Workload, device: str, backends: list[str]) -> dict[str, Step]:
    """A step for each backend. They share one model if they can, so that many workloads fit in memory together."""
    if workload.updates_weights:
        return {backend: workload.build(compile_with(backend, workload), device) for backend in backends}
    current = backends[0]

    def compile(f, **options):
        # Made in a backend's first step, so that one which cannot even be loaded fails alone.
        version = functools.cache(lambda backend: compile_with(backend, workload)(f, **options))
        return lambda *args, **keywords: version(current)(*args, **keywords)

    def step_with(backend: str) -> Sequence[Tensor]:
        nonlocal current
        current = backend
        return step()

    step = workload.build(compile, device)
    return {backend: functools.partial(step_with, backend) for backend in backends}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise RuntimeError(f"got {actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)}")
    wide = expected.to(torch.promote_types(expected.dtype, torch.float64))
    return float((actual.detach() - wide).norm() / wide.norm().clamp(min=1e-30))


def patiently(work: Callable[[], T], attempts: int = 20) -> tuple[T, float]:
    """Its result, and the seconds of all attempts. The first steps of other workers may fill the GPU for a while."""
    start = time.perf_counter()
    try:
        return work(), time.perf_counter() - start
    except RuntimeError as error:  # A compiler may have wrapped the allocator's own.
        if attempts == 1 or not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
    wasted = time.perf_counter() - start
    gc.collect()
    torch.cuda.empty_cache()
    time.sleep(random.uniform(2, 8))
    result, seconds = patiently(work, attempts - 1)
    return result, wasted + seconds


@contextlib.contextmanager
def without_inductors_graphs(backend: str, device: str) -> Iterator[None]:
    """Their pools are never given back, and those of all workers would not fit. So they are recorded later."""
    if (backend, device) != ("inductor:reduce-overhead", "cuda"):
        yield
        return
    # A backward that cannot be captured expects its forward to have made this.
    importlib.import_module("torch._inductor.cudagraph_trees").get_manager(torch.cuda.current_device())
    # The setting may hold for this thread alone, so the backward has to run here.
    only_this_thread = torch.autograd.set_multithreading_enabled(False)
    with only_this_thread, torch._inductor.config.patch({"triton.cudagraph_capture_sizes": ()}):
        yield


@contextlib.contextmanager
def ending_at(deadline: float) -> Iterator[None]:
    def give_up(*_):
        raise TimeoutError("the time for compiling has run out")

    if time.monotonic() >= deadline:
        give_up()
    signal.signal(signal.SIGALRM, give_up)
    # It goes on ringing, as a compiler may swallow an exception.
    signal.setitimer(signal.ITIMER_REAL, deadline - time.monotonic(), 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    worker, arguments, answer = json.loads(sys.argv[1])
    for result in {"alone": alone, "together": together}[worker](**arguments):
        Path(answer).write_text(json.dumps(result))
    os._exit(0)  # The next worker is waiting for the GPU, and a compiler may take seconds to shut down.
