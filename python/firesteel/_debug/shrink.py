"""Finds a few of a graph's operators that still fail, for verify mode and the minifier."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from torch.fx import Node

from firesteel import _compat, _core
from firesteel._debug.case import Case, Parts


def shrink(
    case: Case,
    fails: Callable[[Case], object],
    operators: Sequence[Node],
    settings: Sequence[Node] = (),
    longest: int | None = None,
    seconds: float = math.inf,
) -> Case:
    """`case` must fail. The result does too, and has none of the `operators`, and no result, that it could do without.

    At most `longest` are dropped at once. The `settings` begin and end in pairs, so they are not dropped one by one.
    After so many `seconds`, the smallest case so far has to do.
    """
    deadline, parts, smallest = time.monotonic() + seconds, Parts(case), case

    def suffices(nodes: Sequence[Node], results: Sequence[Node] | None = None) -> bool:
        nonlocal smallest
        if time.monotonic() > deadline:
            return False
        candidate = parts.case(nodes, parts.results(nodes, settings) if results is None else results)
        if candidate is None or not fails(candidate):
            return False
        smallest = candidate
        return True

    operators = _core.minimize(operators, lambda some: bool(some) and suffices([*some, *settings]), longest)
    # Even if nothing is dropped, there may be arguments that nothing uses.
    choices = ([], _without_empty_regions(sorted([*operators, *settings]), settings), settings) if settings else ([],)
    kept = next(filter(suffices, ([*operators, *some] for some in choices)), None)
    if kept is not None:
        _core.minimize(parts.results(kept, settings), lambda results: bool(results) and suffices(kept, results))
    return smallest


def _without_empty_regions(nodes: list[Node], settings: Sequence[Node]) -> list[Node]:
    """The `settings` among `nodes`, but for those that are undone before any operator runs."""
    kept: list[Node] = []
    for node in nodes:
        is_ambient = node in settings and _compat.role(node.target) == "ambient"
        if is_ambient and kept and kept[-1] in node.all_input_nodes:
            kept.pop()
        elif is_ambient and kept and kept[-1].target is node.target and kept[-1].args[:-1] == node.args[:-1]:
            kept[-1] = node
        else:
            kept.append(node)
    return [node for node in kept if node in settings]
