"""Makes cases from parts of a failing graph, as `_core.shrink_graph` chooses them, for verify mode and the minifier."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from firesteel import _compat, _core
from firesteel._debug.case import Case
from firesteel._debug.copies import copy_arguments
from firesteel._debug.trial import unnoticed
from firesteel._record.block import Block, run
from firesteel._record.nodes import picks_result

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_ROLES = {"placeholder": "input", "get_attr": "attribute", "output": "output"}


def shrink(
    case: Case,
    fails: Callable[[Case], object],
    settings: Collection[Node] = (),
    longest: int | None = None,
    seconds: float = math.inf,
) -> Case:
    """`case` must fail. The result does too, and has no operator that it could do without, unless time runs out.

    At most `longest` are dropped at once. The `settings` begin and end in pairs, so they are not dropped one by one.
    """
    nodes, values, smallest = list(case.module.graph.nodes), _eager_values(case), case
    positions = {node: at for at, node in enumerate(nodes)}

    def outline(node: Node) -> dict[str, Any]:
        is_ambient = node in settings and _compat.role(node.target) == "ambient"
        return {
            "role": "setting"
            if node in settings
            else "pick"
            if picks_result(node)
            else _ROLES.get(node.op, "operator"),
            "operands": [positions[operand] for operand in node.all_input_nodes],
            "is_value": isinstance(values.get(node, node.meta.get("val")), (Tensor, int, float)),
            "variable": repr((node.target, node.args[:-1])) if is_ambient else None,
        }

    def part_fails(kept: list[int], results: list[int]) -> bool:
        nonlocal smallest
        candidate = _part(case.module, values, [nodes[at] for at in kept], [nodes[at] for at in results])
        if candidate is None or not fails(candidate):
            return False
        smallest = candidate
        return True

    _core.shrink_graph(list(map(outline, nodes)), part_fails, longest, seconds)
    return smallest


class _Unavailable(Exception):
    """An operator that stays needs a value that cannot be an argument."""


def _part(module: GraphModule, values: dict[Node, Any], kept: Sequence[Node], results: Sequence[Node]) -> Case | None:
    """The `values` of the nodes that are not kept become arguments and constants."""
    graph, args = Graph(), list[Any]()
    copies: dict[Node, Any] = {}
    start = graph.call_function(tuple)

    def argument(node: Node, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return value
        if not isinstance(value, (Tensor, torch.Generator)):
            raise _Unavailable
        with graph.inserting_before(start):
            placeholder = graph.placeholder(f"x{len(args)}")
        placeholder.meta.update(node.meta if node.op == "placeholder" else {})
        args.append(value)
        return placeholder

    def operand(node: Node) -> Any:
        if node not in copies and node not in values:
            raise _Unavailable
        if node not in copies and isinstance(values[node], torch.nn.Module):
            copies[node] = graph.node_copy(node)
        elif node not in copies:
            copies[node] = map_aggregate(values[node], lambda value: argument(node, value))
        return copies[node]

    try:
        for node in kept:
            copies[node] = operand(node) if node.op == "placeholder" else graph.node_copy(node, operand)
    except _Unavailable:
        return None
    graph.erase_node(start)
    graph.output(tuple(copies[node] for node in results))
    return Case(GraphModule(module, graph), args)


def _eager_values(case: Case) -> dict[Node, Any]:
    """What each node gave when it ran, whatever was written to that later. They end where eager raises."""
    block = Block.of(case.module)
    values = dict(zip(block.inputs, case.args, strict=False))
    with unnoticed(case.args):
        live = dict(zip(block.inputs, copy_arguments(case.args)[0], strict=False))
        for node in block.body:
            try:
                live[node] = run(node, *map_arg((node.args, node.kwargs), live.__getitem__))
            except Exception:
                break
            values[node] = map_aggregate(live[node], _snapshot)
    return values


_WRAPPED = object()
"""Stands for a tensor inside a `torch.func` transform, which means nothing outside it."""


def _snapshot(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if _compat.is_transformed(value) or not (value.layout is torch.strided or _core.is_wrapper(value)):
        return _WRAPPED
    with torch.inference_mode(False), torch.enable_grad():
        copy = value.detach().clone()
        # Not a leaf, so that it may be written to.
        return copy.requires_grad_().clone() if value.requires_grad else copy
