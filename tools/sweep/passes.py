"""Generated programs under the backward passes that one plain `backward()` does not try.

python -m tools.sweep.passes [--kinds subsets hooks anomaly sizes] [--seed N] [--count N]
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import logging
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import _pytree as pytree

from .generate import generate, shrink
from .observe import Backward, Observation, Region, unchanged
from .program import Call, Program
from .verdict import Kind, Verdict, hurry_dynamo, judge
from .workers import run_all


class Trial(enum.Enum):
    SUBSETS = "subsets"
    """Several passes, each from some outputs to some leaves, that may free the graph. The caller writes in between."""
    HOOKS = "hooks"
    """Under saved-tensor hooks that refuse any kind of tensor that they do not get in eager."""
    ANOMALY = "anomaly"
    """In anomaly mode, with a NaN in the tangent half of the time."""
    SIZES = "sizes"
    """Second derivatives at a dozen sizes."""


@dataclasses.dataclass(frozen=True)
class Passes(Program):
    trial: Trial = Trial.SUBSETS
    seed: int = 0

    def __str__(self) -> str:
        return f"# {self.trial.value} with seed {self.seed}\n{super().__str__()}"

    def _observe(self, function: Callable[..., Any], call: Call, region: Region = unchanged) -> Observation:
        if self.trial is Trial.SIZES:
            return super()._observe(function, call, region)
        if self.trial is Trial.HOOKS:
            with saved_tensors_hooks(functools.partial(_copy_if_among, self._eager_kinds), lambda tensor: tensor):
                return super()._observe(function, call, region)
        variables = self._variables(call, self.device)
        made = [variables[line.target] for line in self.setup if line.target]
        leaves = list({id(t): t for t in made if t.is_leaf and t.requires_grad}.values())
        inputs = [variables[name] for name in self.arguments]
        torch.manual_seed(0)
        try:
            with torch.enable_grad(), region("forward"):
                outputs = [t for t in pytree.tree_leaves(function(*inputs)) if isinstance(t, Tensor)]
            roots = [output for output in outputs if output.requires_grad]
        except Exception as error:
            return Observation(error=error)
        seen, rng = Observation(), random.Random(self.seed)
        with region("backward"):
            if roots and leaves and self.trial is Trial.SUBSETS:
                # A write that no version counter shows also reaches the values that a backward computes again.
                writable = [] if ".data" in self.source() else [*inputs, *outputs]
                _take_passes(seen, rng, roots, leaves, writable, may_free=self._is_pure)
            elif roots and leaves:
                _look_for_nan(seen, rng, rng.choice(roots), leaves, names=self._is_pure)
        return seen

    @property
    def _is_pure(self) -> bool:
        """Eager's node for a write to a view has a name of its own, and runs only once although it saves nothing."""
        return all(line.target for line in self.body)

    @functools.cached_property
    def _eager_kinds(self) -> set[Any]:
        kinds: set[Any] = set()

        def note(tensor: Tensor) -> Tensor:
            kinds.update({_kind(tensor), _kind(tensor.contiguous())})
            return tensor.detach()

        with saved_tensors_hooks(note, lambda tensor: tensor):
            for call in self.calls:
                Program._observe(self, self.function(), call)
        return kinds


def _kind(tensor: Tensor) -> Any:
    is_expanded = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.dtype, tensor.dim() == 0, tensor.numel() == 0, is_expanded


def _copy_if_among(kinds: set[Any], tensor: Tensor) -> Tensor:
    assert _kind(tensor) in kinds, f"a hook got {tensor.dtype}{list(tensor.shape)} with strides {tensor.stride()}"
    return tensor.detach().clone()


def _some(rng: random.Random, tensors: Sequence[Tensor]) -> list[Tensor]:
    return rng.sample(tensors, rng.randint(1, max(1, len(tensors) - 1)))


def _note_gradients(seen: Observation, gradients: Sequence[Tensor | None]) -> None:
    for gradient in gradients:
        name = f"gradient {len(seen.facts)}"
        seen.facts[f"dtype of {name}"] = None if gradient is None else gradient.dtype
        if gradient is not None:
            seen.values[name] = gradient.detach().to("cpu", copy=True)


def _take_passes(
    seen: Observation,
    rng: random.Random,
    roots: list[Tensor],
    leaves: list[Tensor],
    writable: list[Tensor],
    may_free: bool,
) -> None:
    for index in range(3):
        starts, targets, retains = _some(rng, roots), _some(rng, leaves), rng.random() < 0.5 or not may_free
        try:
            if writable and rng.random() < 0.4:
                rng.choice(writable).detach().fill_(1)
            tangents = [torch.full_like(start, index + 0.5) for start in starts]
            gradients = torch.autograd.grad(starts, targets, tangents, retain_graph=retains, allow_unused=True)
        except RuntimeError:
            seen.facts[f"failure of pass {index}"] = RuntimeError
            return
        _note_gradients(seen, gradients)


def _look_for_nan(seen: Observation, rng: random.Random, root: Tensor, leaves: list[Tensor], names: bool) -> None:
    tangent = torch.ones(root.shape, dtype=root.dtype, device=root.device)
    if rng.random() < 0.5:
        tangent.view(-1)[-1:] = torch.nan
    try:
        with torch.autograd.set_detect_anomaly(True):
            _note_gradients(seen, torch.autograd.grad(root, _some(rng, leaves), tangent, allow_unused=True))
    except RuntimeError as error:
        found = re.match(r"Function '.*' returned nan values in its \d+th output", str(error))
        seen.facts["failure in anomaly mode"] = found[0] if found and names else RuntimeError


def case(seed: int, trial: Trial, device: str = "cpu") -> Passes:
    """A program with gradients, from the seeds that begin at `100 * seed`."""
    for candidate in range(100 * seed, sys.maxsize):
        program = generate(candidate, device)
        if sum("requires_grad_()" in line.text for line in program.setup) < 1 + (trial is Trial.SUBSETS):
            continue
        fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(program)}
        passes = dataclasses.replace(Passes(**fields), overwritten=(), trial=trial, seed=seed)
        if trial is Trial.SIZES:
            calls = tuple(dataclasses.replace(program.calls[0], sizes=(n, 3, 4)) for n in range(5, 17))
            passes = dataclasses.replace(passes, calls=calls, dynamic=True, backward=Backward.TWICE)
        if passes.replays is not None and not any(replay.raised for replay in passes.replays):
            return passes
    raise AssertionError("the seeds ran out")


def _try_out(item: tuple[int, Trial], device: str) -> Verdict:
    program: Program = case(*item, device)
    verdict = judge(program, "firesteel")
    if verdict.is_fault:
        program = shrink(program, lambda smaller: judge(smaller, "firesteel").kind == verdict.kind)
        return Verdict(verdict.kind, f"{judge(program, 'firesteel').detail}\n{program}\n")
    return verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kinds", nargs="+", type=Trial, default=list(Trial))
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="programs of each kind")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["FIRESTEEL_FALLBACK"] = "error"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    hurry_dynamo()
    items = [(seed, trial) for trial in args.kinds for seed in range(args.seed, args.seed + args.count)]
    verdicts = []
    for (seed, trial), verdict in run_all(functools.partial(_try_out, device=args.device), items, args.jobs):
        verdicts.append(verdict or Verdict(Kind.CRASHED))
        if verdicts[-1].is_fault:
            print(f"{verdicts[-1].kind.value.upper()} {trial.value} {seed}: {verdicts[-1].detail}", flush=True)
    print(", ".join(f"{sum(verdict.kind is kind for verdict in verdicts)} {kind.value}" for kind in Kind))
    return any(verdict.is_fault for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
