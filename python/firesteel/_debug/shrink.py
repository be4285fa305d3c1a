"""Finds a few of a graph's operators that still differ from eager, by delta debugging."""

from __future__ import annotations

import time
from collections.abc import Callable

from torch.fx import Node

from firesteel import _compat
from firesteel._debug.case import Case, Parts, copy_module, is_stateful

SECONDS = 120.0
"""After this long, the smallest case so far has to do."""


def shrink(case: Case, differs: Callable[[Case], bool]) -> Case:
    """`case` must differ. Unless time runs out, the result has no operator that it could do without."""
    deadline = time.monotonic() + SECONDS
    inlined = Case(copy_module(case.module, inline=True), case.args)
    if len(inlined.operators) != len(case.operators) and differs(inlined):
        case = inlined
    parts, smallest = Parts(case), case

    def suffices(nodes: list[Node]) -> bool:
        nonlocal smallest
        candidate = parts.case(set(nodes)) if time.monotonic() < deadline else None
        if candidate is None or not differs(candidate):
            return False
        smallest = candidate
        return True

    # Settings and transforms begin and end in pairs, so they are not dropped one by one.
    settings = [node for node in case.module.graph.nodes if is_stateful(node)]
    operators = case.operators
    operators = _minimal(operators, lambda some: suffices(some + settings))
    if smallest is case:
        # It may still have arguments that nothing uses.
        suffices(operators + settings)
    if settings and not suffices(operators):
        position = {node: at for at, node in enumerate(case.module.graph.nodes)}
        suffices(operators + _without_empty_regions(sorted(operators + settings, key=position.__getitem__)))
    return smallest


def _minimal(nodes: list[Node], suffices: Callable[[list[Node]], bool]) -> list[Node]:
    """Drops ever shorter runs of `nodes`, the latest first, so that of two faults the earlier one is left."""
    length = (len(nodes) + 1) // 2
    while len(nodes) > 1:
        count, end = len(nodes), len(nodes)
        while end > 0:
            start = max(end - length, 0)
            rest = nodes[:start] + nodes[end:]
            if rest and suffices(rest):
                nodes = rest
            end = start
        if length == 1 and len(nodes) == count:
            break
        length = (min(length, len(nodes)) + 1) // 2
    return nodes


def _without_empty_regions(nodes: list[Node]) -> list[Node]:
    """The settings among `nodes`, but for those that are undone before any operator runs."""
    kept: list[Node] = []
    for node in nodes:
        is_setting = is_stateful(node) and _compat.role(node.target) == "ambient"
        if is_setting and kept and kept[-1] in node.all_input_nodes:
            kept.pop()
        elif is_setting and kept and kept[-1].target is node.target and kept[-1].args[:-1] == node.args[:-1]:
            kept[-1] = node
        else:
            kept.append(node)
    return [node for node in kept if is_stateful(node)]
