"""Random expressions of Python numbers. `i` and `j` are integer arguments, and `r` is a float."""

from __future__ import annotations

import random
from collections.abc import Sequence

_INTEGERS = """
    {0} + {1}; {0} - {1}; {0} * {1}; {0} * {1}; {0} // {1}; {0} // {1}; {0} // {1}; {0} % {1}; {0} % {1}; -{0}; abs({0})
    min({0}, {1}); max({0}, {1}); {0} ** 2; {0} ** 3; {0} >> 1; {0} << 3; {0} & {1}; {0} | {1}; {0} ^ {1}
    -({0} // -{1}); ({0} + {1} - 1) // {1}; int({2}); round({2}); math.floor({2}); math.ceil({2})
"""
_FLOATS = """
    {2} + {3}; {2} - {3}; {2} * {3}; {2} / {3}; {0} / {1}; {0} * {2}; {2} + {0}; {0} / {2}; {2} // {3}; {2} % {3}; -{2}
    abs({2}); float({0}); min({2}, {3}); max({2}, {3}); {2} ** 2; 0.9 ** {0}; abs({0}) ** -0.5; {0} * {1} / 1e20
    math.sqrt(abs({2})); math.cos({2})
"""
_CONSTANTS = [1, 2, 2, 3, 3, 4, 6, 7, 97, -1, -2, -3, -4, 10**9 + 7, 6364136223846793005, 2**64]


def arguments(rng: random.Random) -> tuple[int, int, float]:
    """Values for `i`, `j` and `r`."""
    i, j = (rng.choice([rng.randint(2, 30), rng.randint(-30, 30), rng.randint(2, 5 * 10**9)]) for _ in range(2))
    return i, j, rng.choice([0.1, 0.5, -0.5, 0.7, 1.0, 1.5, 2.0, 3.0, -1.0, -2.0, 0.0, rng.uniform(-9, 9)])


def integer(rng: random.Random, sizes: Sequence[str] = (), depth: int = 3) -> str:
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["i", "j", *sizes, *(f"({number})" for number in rng.choices(_CONSTANTS, k=2))])
    return _apply(rng, _INTEGERS, sizes, depth)


def real(rng: random.Random, sizes: Sequence[str] = (), depth: int = 2) -> str:
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(["r", "r", "0.1", "0.7", "2.0", "(-1.5)"])
    return _apply(rng, _FLOATS, sizes, depth)


def _apply(rng: random.Random, table: str, sizes: Sequence[str], depth: int) -> str:
    template = rng.choice(table.strip().replace("\n", ";").split(";")).strip()
    makers = (integer, integer, real, real)
    operands = (make(rng, sizes, depth - 1) if f"{{{at}}}" in template else "" for at, make in enumerate(makers))
    return f"({template.format(*operands)})"
