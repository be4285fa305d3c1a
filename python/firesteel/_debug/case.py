"""A graph with arguments, which can be compared with eager and cut down to some of its operators."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from firesteel import _compat
from firesteel._debug.compare import Difference, first_difference
from firesteel._debug.copies import copy_arguments
from firesteel._debug.rounding import probes
from firesteel._debug.trial import Outcome, attempt, held_by, unnoticed
from firesteel._record.block import Block, run, source_line
from firesteel._record.nodes import has_hidden_effects, higher_order_name

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_STATEFUL = ("ambient", "inference", "enter transform", "exit transform")
_WRAPPERS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")


@dataclass(frozen=True)
class Case:
    module: GraphModule
    args: Sequence[Any]

    def eager(self, backward: bool = True) -> Outcome:
        return attempt(Block.of(self.module), self.args, backward=backward)

    def difference(
        self, actual: Outcome, expected: Outcome, backward: bool = True, pairs: int = 3
    ) -> Difference | None:
        """`pairs` of disturbed runs are tried at most, to explain it as rounding."""
        samples = (attempt(Block.of(self.module), self.args, probe, backward) for probe in probes(pairs))
        return first_difference(actual, expected, samples)

    @property
    def operators(self) -> list[Node]:
        """The nodes that compute something, as opposed to changing a setting or picking one of several results."""
        calls = (node for node in self.module.graph.nodes if node.op.startswith("call"))
        return [node for node in calls if not is_stateful(node) and not picks_result(node)]


def is_stateful(node: Node) -> bool:
    return has_hidden_effects(node) or (node.op == "call_function" and _compat.role(node.target) in _STATEFUL)


def picks_result(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and isinstance(_example(source), (list, tuple))


def _example(node: Node) -> Any:
    """What it gave when Dynamo or `make_fx` traced it."""
    return node.meta.get("example_value", node.meta.get("val"))


def calls_user_code(module: GraphModule) -> bool:
    """Whether it has a custom operator, or a function that Dynamo left whole. Those may keep a state of their own."""
    targets = (node.target for node in module.graph.nodes if node.op == "call_function")
    homes = (getattr(target, "__module__", None) or "torch" for target in targets)
    return not all(
        re.fullmatch(r"_operator|builtins|math|torch(?!\._ops\.(?!aten|higher_order)).*", home) for home in homes
    )


def operator_name(node: Node) -> str:
    return str(
        node.target if isinstance(node.target, _compat.OpOverload) else getattr(node.target, "__name__", node.target)
    )


def line_of(node: Node) -> str:
    return str(source_line(node) or "an unknown line")


def copy_module(module: GraphModule, inline: bool = False) -> GraphModule:
    """A module with a graph of its own. The tensors that it held are further arguments, as `held_by` lists them.

    With `inline`, checkpointed regions become part of that graph.
    """
    graph, attributes = Graph(), dict[str, Any]()
    arguments = [graph.node_copy(node) for node in module.graph.nodes if node.op == "placeholder"]
    held = {name: graph.placeholder(re.sub(r"\W", "_", f"g_{name}")) for name in held_by(module)}

    def append(source: GraphModule, inputs: Sequence[Any]) -> Any:
        block = Block.of(source)
        copies: dict[Node, Any] = dict(zip(block.inputs, inputs, strict=True))
        for node in block.body:
            if source is module and node.op == "get_attr" and node.target in held:
                copies[node] = held[str(node.target)]
            elif inline and higher_order_name(node) in _WRAPPERS:
                body = run(node.all_input_nodes[0], (), {})
                copies[node] = append(body, map_arg(node.args[1:], copies.__getitem__))
            elif picks_result(node) and not isinstance(results := copies[node.all_input_nodes[0]], Node):
                copies[node] = results[node.args[1]]
            else:
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                if node.op in ("get_attr", "call_module"):
                    copy.target = f"held_{copy.name}"
                    attributes[copy.target] = operator.attrgetter(str(node.target))(source)
        return map_arg(block.outputs, copies.__getitem__)

    graph.output(append(module, arguments))
    return GraphModule(attributes, graph)


class _Unavailable(Exception):
    """An operator that stays needs a value that cannot be an argument."""


class Parts:
    """Makes cases from some of a case's nodes. What the others computed in eager becomes arguments and constants."""

    def __init__(self, case: Case) -> None:
        self._module, self._block = case.module, Block.of(case.module)
        self._values: dict[Node, Any] = dict(zip(self._block.inputs, case.args, strict=False))
        with unnoticed(case.args):
            live = dict(zip(self._block.inputs, copy_arguments(case.args)[0], strict=False))
            for node in self._block.body:
                try:
                    live[node] = run(node, *map_arg((node.args, node.kwargs), live.__getitem__))
                except Exception:
                    break
                self._values[node] = map_aggregate(live[node], _snapshot)

    def _with_picks(self, kept: Collection[Node]) -> dict[Node, None]:
        """In the order of the graph, and with the nodes that pick their results."""
        wanted, nodes = set(kept), dict[Node, None]()
        for node in (*self._block.inputs, *self._block.body):
            if node.all_input_nodes[0] in nodes if picks_result(node) else node in wanted:
                nodes[node] = None
        return nodes

    def results(self, kept: Collection[Node], settings: Collection[Node]) -> list[Node]:
        """What a case of these nodes returns: the whole graph's results, and then others that are not used up."""
        nodes = self._with_picks(kept)
        returned = [node for node in self._module.graph.output_node().all_input_nodes if node in nodes]
        escapes = (node for node in nodes if not node.users or any(user not in nodes for user in node.users))
        values = {node: self._values.get(node, node.meta.get("val")) for node in escapes if node not in settings}
        others = (node for node in reversed(values) if isinstance(values[node], (Tensor, int, float)))
        return list(dict.fromkeys([*returned, *others]))

    def case(self, kept: Collection[Node], results: Sequence[Node]) -> Case | None:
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
            if node not in copies and node not in self._values:
                raise _Unavailable
            if node not in copies and isinstance(self._values[node], torch.nn.Module):
                copies[node] = graph.node_copy(node)
            elif node not in copies:
                copies[node] = map_aggregate(self._values[node], lambda value: argument(node, value))
            return copies[node]

        try:
            for node in self._with_picks(kept):
                copies[node] = operand(node) if node.op == "placeholder" else graph.node_copy(node, operand)
        except _Unavailable:
            return None
        graph.erase_node(start)
        graph.output(tuple(copies[node] for node in results))
        return Case(GraphModule(self._module, graph), args)


_WRAPPED = object()
"""Stands for a tensor inside a `torch.func` transform, which means nothing outside it."""


def _snapshot(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if _compat.is_transformed(value) or value.layout is not torch.strided:
        return _WRAPPED
    with torch.inference_mode(False), torch.enable_grad():
        copy = value.detach().clone()
        # Not a leaf, so that it may be written to.
        return copy.requires_grad_().view_as(copy) if value.requires_grad else copy
