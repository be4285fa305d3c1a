"""Fits the polynomials of the vector math functions, and writes them to `crates/cpu/src/math/coefficients.rs`.

Each is the minimax approximation, by Remez exchange on a grid, under a weight that turns its error into the relative
error of the function that uses it. It gets the fewest terms that bring this error under its budget.
"""

from __future__ import annotations

import itertools
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp  # type: ignore[import-untyped]

Real = Any  # mpmath has no type hints.
OUTPUT = Path(__file__).parent.parent / "crates/cpu/src/math/coefficients.rs"
GRID = 600
mp.mp.dps = 80


@dataclass(frozen=True)
class Fit:
    name: str
    doc: str
    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    low: Real
    high: Real
    budget: float = 0.15
    """The largest weighted error, in units of 2^-precision."""


def of_square(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda z: function(mp.sqrt(z))


def odd(name: str, text: str, function: Callable[[Real], Real], high: Real) -> Fit:
    return Fit(
        name,
        f"`{text}(x) = x + x³·P(x²)` for `|x| ≤ {float(high):.3f}`.",
        of_square(lambda x: (function(x) - x) / x**3),
        of_square(lambda x: x**3 / function(x)),
        0,
        high**2,
    )


def even(name: str, text: str, function: Callable[[Real], Real], high: Real) -> Fit:
    return Fit(
        name,
        f"`{text}(x) = 1 + x²·P(x²)` for `|x| ≤ {float(high):.3f}`.",
        of_square(lambda x: (function(x) - 1) / x**2),
        of_square(lambda x: x**2 / function(x)),
        0,
        high**2,
    )


def erfc_exponent(x: Real) -> Real:
    return mp.log(mp.erfc(x) * (1 + 2 * x)) + x**2


def fits(precision: int) -> list[Fit]:
    # Argument reductions round their quotient inexactly, so each range has a little slack.
    half_ln2 = mp.log(2) / 2 * 1.001
    quarter_pi = mp.pi / 4 * 1.01
    erf_limit = mp.findroot(lambda x: mp.log(mp.erfc(x), 2) + precision + 2, 4)
    return [
        Fit(
            "EXP",
            "`exp(x) = 1 + x + x²·P(x)` for `|x| ≤ ln(2)/2`.",
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: x**2 / abs(mp.expm1(x)),
            -half_ln2,
            half_ln2,
            budget=0.3,
        ),
        Fit(
            "EXP2",
            "`2^x = 1 + x·P(x)` for `|x| ≤ 1/2`.",
            lambda x: (2**x - 1) / x,
            lambda x: abs(x) / 2**x,
            -0.5,
            0.5,
        ),
        Fit(
            "LOG",
            "`ln(1 + x) = x + x²·P(x)` for `√½ ≤ 1 + x ≤ √2`.",
            lambda x: (mp.log1p(x) - x) / x**2,
            lambda x: x**2 / abs(mp.log1p(x)),
            mp.sqrt(0.5) - 1,
            mp.sqrt(2) - 1,
        ),
        Fit(
            "ATANH",
            "`atanh(x) = x + x³/3 + x⁵·P(x²)` for `|x| ≤ 3 - √8`, with ten bits to spare.",
            of_square(lambda x: (mp.atanh(x) - x - x**3 / 3) / x**5),
            lambda z: z**2,
            0,
            (3 - mp.sqrt(8)) ** 2,
            budget=2**-12,
        ),
        Fit(
            "ERF",
            "`erf(x) = 1 - exp(-x - x·P(x))` from 0 to where it rounds to 1.",
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            lambda x: x * mp.erfc(x) / mp.erf(x),
            0,
            erf_limit,
            budget=0.3,
        ),
        Fit(
            "ERFC",
            "`erfc(x) = exp(t·P(t - ½) - x²) / (1 + 2x)` for `t = x / (x + 2)`, from 0 to where it underflows.",
            lambda u: erfc_exponent((2 * u + 1) / (0.5 - u)) / (u + 0.5),
            lambda u: u + 0.5,
            -0.5,
            0.34 if precision == 24 else 0.435,
        ),
        odd("TANH", "tanh", mp.tanh, half_ln2),
        odd("SINH", "sinh", mp.sinh, half_ln2),
        even("COSH", "cosh", mp.cosh, half_ln2),
        odd("SIN", "sin", mp.sin, quarter_pi),
        even("COS", "cos", mp.cos, quarter_pi),
        odd("ATAN", "atan", mp.atan, mp.mpf(1)),
        odd("ASIN", "asin", mp.asin, mp.mpf(0.5)),
    ]


def remez(points: list[tuple[Real, Real, Real]], terms: int) -> tuple[list[Real], Real]:
    """The coefficients, lowest first, and the largest weighted error on `(x, value, weight)` points."""
    nodes = [(2 * k + 1) * len(points) // (2 * terms + 3) for k in range(terms + 1)]
    for _ in range(40):
        chosen = [points[node] for node in nodes]
        rows = [[x**k for k in range(terms)] + [(-1) ** i / weight] for i, (x, _, weight) in enumerate(chosen)]
        *coefficients, level = mp.lu_solve(rows, [value for _, value, _ in chosen])
        errors = [(value - mp.polyval(coefficients[::-1], x)) * weight for x, value, weight in points]
        sizes = [abs(error) for error in errors]
        if max(sizes) < abs(level) * 1.01:
            break
        runs = itertools.groupby(range(len(points)), key=[error > 0 for error in errors].__getitem__)
        nodes = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)
    return coefficients, max(sizes)


def shortest(fit: Fit, precision: int) -> list[float]:
    grid = [fit.low + (fit.high - fit.low) * mp.sin(mp.pi * (k + 0.5) / (2 * GRID)) ** 2 for k in range(GRID)]
    points = [(x, fit.function(x), fit.weight(x)) for x in grid]
    for terms in itertools.count(2):
        coefficients, error = remez(points, terms)
        if error * 2**precision <= fit.budget:
            break
    print(f"{fit.name} at {precision} bits: {terms} terms, error {float(error * 2**precision):.3g}")
    with mp.workprec(precision):
        return [float(+coefficient) for coefficient in coefficients]


def main() -> None:
    lines = [
        "//! Minimax polynomials, lowest term first. Written by `tools/fit_polynomials.py`: change that, not this.",
        "#![allow(clippy::approx_constant)]",
        "",
        "use super::value::Polynomial;",
    ]
    for single, double in zip(fits(24), fits(53), strict=True):
        fields = f"single: &{shortest(single, 24)}, double: &{shortest(double, 53)}"
        lines += ["", f"/// {single.doc}", f"pub(super) const {single.name}: Polynomial = Polynomial {{ {fields} }};"]
    OUTPUT.write_text("\n".join(lines) + "\n", encoding="utf-8")
    subprocess.run(["rustfmt", OUTPUT], check=True)


if __name__ == "__main__":
    main()
