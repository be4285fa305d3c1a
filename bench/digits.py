"""Figures with no more digits than their spread allows, and tables of them."""

import math
import statistics
from collections.abc import Iterable, Sequence

TIMES = "\N{MULTIPLICATION SIGN}"


def spread(samples: Sequence[float]) -> float:
    """Half the distance between the quartiles, or between the extremes of fewer than four samples."""
    low, *_, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 3 else sorted([*samples] * 2)
    return (high - low) / 2


def rounded(value: float, digits: int = 2) -> str:
    """To so many significant digits, and with no exponent."""
    value = float(f"{value:.{digits}g}")
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value) or 1)), 0)}f}"


def with_spread(samples: Sequence[float], scale: float = 1) -> str:
    """The median times `scale`, and the spread as a share of it. Only a spread under 1% earns a third digit."""
    median = statistics.median(samples)
    share = spread(samples) / median
    return f"{rounded(median * scale, 3 if share < 0.01 else 2)} ± {math.ceil(100 * share) or 1}%"


def ratio(top: float, bottom: float) -> str:
    return rounded(top / bottom) + TIMES


def print_table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> None:
    """As Markdown, with each line as soon as it is known."""
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for cells in lines:
        print(f"| {' | '.join(cells)} |", flush=True)
