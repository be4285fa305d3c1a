"""Runs one architecture compiled and in eager, compares the two, and profiles the compiled step."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from firesteel._core import Gap
from tools.zoo.architectures import Subject

# The first is compiled for its sizes, the second makes them symbolic, and the third is served by that.
LENGTHS = (61, 48, 77)
# Relative, in float32 and under autocast.
TOLERANCES = (1e-4, 2**-8)
NOISE_FACTOR = 4
_FURTHER_SAMPLES = 3

Results = dict[str, Tensor | None]


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    graphs: int = 0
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

    def nudged(self, last_bit: float) -> Runner:
        """Moves each parameter by about that fraction of itself."""
        for parameter in self._model.parameters():
            parameter.detach().mul_(1 + last_bit * torch.randn_like(parameter))
        return self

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


def try_out(subject: Subject, quick: bool = False, profiled: bool = True) -> Outcome:
    """With `quick`, only float32 training at one length."""
    torch.compiler.reset()
    outcome, ours, eager = Outcome(), Runner(subject, True), Runner(subject, False)
    nudged = Runner(subject, False).nudged(2**-22)
    trials = list(itertools.product((False, True), (True, False), LENGTHS))
    for half, training, length in trials[:1] if quick else trials:
        graphs = _graphs()
        got = ours.results(length, training, half)
        if (half, training, length) == trials[0]:
            outcome.graphs = _graphs() - graphs
            if profiled:
                _profile(Runner(subject, True).step(length), outcome)
        want, nearby = eager.results(length, training, half), nudged.results(length, training, False)
        label = f"{'bfloat16' if half else 'float32'} {'training' if training else 'inference'} at {length}"
        problems = dict(_differences(got, want, nearby, TOLERANCES[half]))
        # In bfloat16 one rounding may flip a ReLU, and a single sample of eager's noise may have no such flip.
        for seed in range(_FURTHER_SAMPLES if problems and half and training else 0):
            torch.manual_seed(seed)
            nearby = Runner(subject, False).nudged(2**-10).results(length, training, half)
            remaining = dict(_differences(got, want, nearby, TOLERANCES[half]))
            problems = {name: how for name, how in problems.items() if name in remaining or "gradient" not in name}
        outcome.problems += (f"{label}: {name} {how}" for name, how in problems.items())
    return outcome


def _graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _differences(got: Results, want: Results, nearby: Results, tolerance: float) -> Iterator[tuple[str, str]]:
    """`nearby` is from eager with other rounding, which shows how much of each result is noise.

    Some are nothing else, as is the gradient of a bias before a norm.
    """
    for name, expected in want.items():
        actual, other = got[name], nearby[name]
        if expected is None or actual is None or other is None:
            if (expected is None) != (actual is None):
                yield name, "is missing or extra"
            continue
        gap = Gap(
            actual.double(), expected.double(), peak_margin=None, norm_margin=NOISE_FACTOR, relative_norm=tolerance
        )
        if not expected.isfinite().all():
            yield name, "is not finite in eager"
        elif not gap.is_explained([other.double()]):
            yield name, str(gap)


def _profile(step: Callable[[], object], outcome: Outcome) -> None:
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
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
