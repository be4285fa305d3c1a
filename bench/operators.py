"""Lists, for every native operator, the shapes, layouts and dtypes at which we are slower than `backend="eager"`.

Each expression of `expressions.py` is compiled alone, so nothing is gained by fusion. The two compiled functions are
called in turns, and the best turn of each counts. One that seems slower is timed again, for longer.
"""

import argparse
import functools
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import expressions as catalogue
import torch
from digits import print_table, ratio
from meters import best_times
from torch import Tensor

import firesteel  # noqa: F401  (registers the backend)

SLOWER = 0.9
"""A case is listed if our speed is under this share of eager's."""
FIRST_LOOK, SECOND_LOOK = 0.004, 0.1
"""In seconds."""
REAL = catalogue.EXACT, catalogue.POINTWISE, catalogue.ORDINARY, catalogue.IMAGES, catalogue.ROUTINES
COMPLEX = catalogue.COMPLEX_EXACT, catalogue.COMPLEX_ORDINARY
# Where neither the shape nor the layout can matter to one operator more than to `x + y`.
SHAPED = tuple(text for text in REAL if text is not catalogue.POINTWISE)


@dataclass(frozen=True)
class Setting:
    name: str
    dtype: torch.dtype = torch.float32
    shape: tuple[int, int] = (384, 512)
    texts: Sequence[str] = REAL
    column_major: bool = False
    backward: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({self.shape[0]} x {self.shape[1]})"

    def operands(self) -> list[Tensor]:
        (height, width), is_float = self.shape, self.dtype.is_floating_point or self.dtype.is_complex
        values = torch.randn(3, height, width, dtype=self.dtype if is_float else None) * (2 if is_float else 40)
        tensors = [value.to(self.dtype) if is_float else value.long().to(self.dtype) for value in values]
        tensors.append(torch.rand(height, width) > 0.5)
        tensors = [(it.t().contiguous().t() if self.column_major else it).clone() for it in tensors]
        for tensor in tensors[:3]:
            tensor.requires_grad_(self.backward)
        return [*tensors, torch.randint(min(self.shape), (height * 7 // 12,))]


SETTINGS = (
    Setting("float32"),
    Setting("backward", backward=True),
    Setting("column-major", texts=SHAPED, column_major=True),
    Setting("tall", shape=(12288, 16), texts=SHAPED),
    Setting("wide", shape=(12, 16384), texts=SHAPED),
    Setting("large", shape=(1536, 2048), texts=SHAPED),
    Setting("bfloat16", torch.bfloat16),
    Setting("float16", torch.float16, texts=SHAPED),
    Setting("float64", torch.float64),
    Setting("int64", torch.int64, texts=SHAPED),
    Setting("uint8", torch.uint8, texts=SHAPED),
    Setting("complex64", torch.complex64, texts=COMPLEX),
    Setting("complex128", torch.complex128, texts=COMPLEX),
)


@dataclass(frozen=True)
class Result:
    expression: str
    setting: Setting
    eager: float
    ours: float
    """Both in seconds."""

    @property
    def speedup(self) -> float:
        return self.eager / self.ours


def step_of(function: Callable[..., Any], operands: Sequence[Tensor], backward: bool) -> Callable[[], object] | None:
    """It has been run once. `None` if a backward is wanted and there is no gradient."""
    results = function(*operands)
    if not backward:
        return functools.partial(function, *operands)

    def differentiable(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
        return [it for it in ([results] if isinstance(results, Tensor) else results) if it.requires_grad]

    tangents = [torch.randn_like(result) for result in differentiable(results)]
    if not tangents:
        return None

    def step() -> None:
        for operand in operands:
            operand.grad = None
        torch.autograd.backward(differentiable(function(*operands)), tangents)

    step()
    return step


def measure(expression: str, setting: Setting, operands: Sequence[Tensor]) -> Result | None:
    """`None` if eager refuses the case, or there is nothing to time."""
    try:
        if not step_of(catalogue.function_of(expression, *setting.shape), operands, setting.backward):
            return None
    except (RuntimeError, TypeError):
        return None
    steps = []
    for backend in ("eager", "firesteel"):
        compiled = torch.compile(catalogue.function_of(expression, *setting.shape), backend=backend, dynamic=False)
        step = step_of(compiled, operands, setting.backward)
        assert step is not None
        steps.append(step)
    eager, ours = best_times(steps, FIRST_LOOK, fewest_turns=2)
    if eager / ours < SLOWER:
        eager, ours = best_times(steps, SECOND_LOOK, fewest_turns=2)
    return Result(expression, setting, eager, ours)


def measure_all(settings: Iterable[Setting] = SETTINGS, words: Sequence[str] = ("",)) -> Iterator[Result]:
    """Of the expressions that contain one of `words`."""
    for setting in settings:
        print(setting, file=sys.stderr)
        torch.manual_seed(0)
        operands = setting.operands()
        for expression in catalogue.expressions("\n".join(text.strip() for text in setting.texts)):
            if any(word in expression for word in words) and (result := measure(expression, setting, operands)):
                yield result
        torch.compiler.reset()


def print_report(results: Sequence[Result]) -> None:
    by_setting, slower = defaultdict(list), defaultdict(list)
    for result in sorted(results, key=lambda result: result.speedup):
        by_setting[result.setting].append(result.speedup)
        if result.speedup < SLOWER:
            slower[result.expression].append(f"{result.setting.name} {ratio(result.eager, result.ours)}")
    summaries = []
    for setting in dict.fromkeys(result.setting for result in results):
        speedups = by_setting[setting]
        counts = len(speedups), sum(speedup < SLOWER for speedup in speedups)
        summaries.append([str(setting), *map(str, counts), ratio(statistics.geometric_mean(speedups), 1)])
    print_table(["Setting", "Expressions", f"Under {ratio(SLOWER, 1)}", "Geometric mean, against eager"], summaries)
    if slower:
        print()
        lines = ([f"`{text}`".replace("|", r"\|"), ", ".join(cases)] for text, cases in slower.items())
        print_table(["Slower than eager", "Settings"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", nargs="+", default=[""], help="only the expressions that contain one of these texts")
    names = [setting.name for setting in SETTINGS]
    parser.add_argument("--settings", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_report(list(measure_all((it for it in SETTINGS if it.name in arguments.settings), arguments.k)))


if __name__ == "__main__":
    main()
