"""Runs one architecture compiled and in eager, compares the two, and times them."""

from __future__ import annotations

import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tools.zoo.architectures import Subject
from torch import Tensor

# The first is compiled for its sizes, the second makes them symbolic, and the third is served by that.
LENGTHS = (61, 48, 77)
FLOAT32_TOLERANCE = 2e-3
_ROUNDS = 7

Results = dict[str, Tensor | None]


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    graphs: int = 0
    cold_seconds: float = math.nan
    speed_up: float = math.nan
    native_share: float = math.nan
    library_seconds: dict[str, float] = field(default_factory=dict)
    """What each library operator takes in one step."""


class Runner:
    """A copy of the model, compiled or not, that is given the same batches and random numbers as any other."""

    def __init__(self, subject: Subject, compiled: bool) -> None:
        self._subject, self._model = subject, copy.deepcopy(subject.model)
        self._call: Callable[..., Any] = self._model
        if compiled:
            self._call = torch.compile(self._model, backend="firesteel", options={"fallback": "error"})

    def step(self, length: int, training: bool = True, half: bool = False) -> Callable[[], Tensor]:
        self._model.train(training)
        torch.manual_seed(length)
        batch = self._subject.batch(length)

        def run() -> Tensor:
            self._model.zero_grad()
            with torch.set_grad_enabled(training), torch.autocast("cpu", torch.bfloat16, enabled=half):
                loss = self._subject.loss(self._call(**batch))
            if training:
                loss.backward()
            return loss.detach()

        return run

    def results(self, length: int, training: bool, half: bool) -> Results:
        loss = self.step(length, training, half)()
        gradients = {f"gradient of {name}": parameter.grad for name, parameter in self._model.named_parameters()}
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        return {"loss": loss, **gradients, **buffers}


def try_out(subject: Subject, quick: bool = False, timed: bool = True) -> Outcome:
    """With `quick`, only float32 training at one length."""
    torch.compiler.reset()
    outcome, eager, ours, exact = Outcome(), Runner(subject, False), Runner(subject, True), Runner(subject, False)
    graphs, start = _graphs(), time.perf_counter()
    first = ours.results(LENGTHS[0], True, False)
    outcome.cold_seconds, outcome.graphs = time.perf_counter() - start, _graphs() - graphs
    outcome.problems += _differences("float32 training", first, eager.results(LENGTHS[0], True, False))
    exact.results(LENGTHS[0], True, False)
    if timed:
        _time(Runner(subject, False), Runner(subject, True), outcome)
    for half in () if quick else (False, True):
        for training in (True, False):
            label = f"{'bfloat16' if half else 'float32'} {'training' if training else 'inference'}"
            for length in LENGTHS[training and not half :]:
                got, want = ours.results(length, training, half), eager.results(length, training, half)
                truth = exact.results(length, training, False)
                outcome.problems += _differences(f"{label} at {length}", got, want, truth if half else None)
    return outcome


def _graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _differences(label: str, got: Results, want: Results, truth: Results | None = None) -> list[str]:
    """Given `truth` from float32, we may be as far from eager as three times eager's own distance from that."""
    present = {name: tensor.double() for name, tensor in want.items() if tensor is not None}
    # Some gradients are zero but for rounding, as is that of a bias before a norm.
    floor = 1e-2 * _typical([tensor for name, tensor in present.items() if name.startswith("gradient")])
    problems = [f"{label}: {name} is missing or extra" for name in want if (got[name] is None) != (want[name] is None)]
    for name, expected in present.items():
        if (actual := got[name]) is None:
            continue
        scale = float(expected.norm()) + (floor * math.sqrt(expected.numel()) if name.startswith("gradient") else 0)
        allowed = FLOAT32_TOLERANCE * scale
        if truth is not None and (exact := truth[name]) is not None:
            allowed = 3 * float((expected - exact).norm()) + 2**-7 * scale
        if not (error := float((actual.double() - expected).norm())) <= allowed:
            problems.append(f"{label}: {name} is off by {error:.2g}, of which {allowed:.2g} may be rounding")
    return problems


def _typical(tensors: Sequence[Tensor]) -> float:
    return statistics.median(float(tensor.square().mean().sqrt()) for tensor in tensors) if tensors else 0.0


def _time(eager: Runner, ours: Runner, outcome: Outcome) -> None:
    steps = [runner.step(LENGTHS[0]) for runner in (eager, ours)]
    rounds = [[_seconds(step) for step in steps] for _ in range(2 + _ROUNDS)][2:]
    theirs, own = map(statistics.median, zip(*rounds, strict=True))
    outcome.speed_up = theirs / own
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        steps[1]()
    native = 0.0
    for event in profile.events() or ():
        if event.name.startswith("firesteel::"):
            native += event.self_cpu_time_total / 1e6
        elif event.name.startswith("aten::") and not _is_inside_an_operator(event):
            spent = outcome.library_seconds.get(event.name, 0.0)
            outcome.library_seconds[event.name] = spent + event.cpu_time_total / 1e6
    outcome.native_share = native / (native + sum(outcome.library_seconds.values()))


def _is_inside_an_operator(event: Any) -> bool:
    while event := event.cpu_parent:
        if event.name.startswith("aten::"):
            return True
    return False


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
