"""Finds the operators of a graph on wrappers that have to run in eager, between its compiled pieces."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from firesteel import _compat, _core
from firesteel._core import Unsupported
from firesteel._record.block import Block, run, source_line
from firesteel._record.nodes import example, has_hidden_effects, higher_order_name, picks_result
from firesteel._record.obstacles import EndsPiece, GraphLine, NeedsEager
from firesteel._record.recorder import Recorder
from firesteel._values import SYMBOLIC, edges_behind, leaves, storages, tensors_in

# Among the notes of a flat graph's node: the line of the node that it comes from.
ORIGIN = "firesteel_origin"


def run_untied(function: Callable[..., Any], args: list[Any], recorder: Recorder, starts: list[int]) -> Any:
    """Raises `NeedsEager` at a node of a graph that ties two of the caller's tensors, as only eager can.

    `starts` gets the number of the first autograd node of each operator.
    """
    if not isinstance(function, Block):
        return function(*args)
    values, passed = dict(zip(function.inputs, args, strict=True)), set(map(id, tensors_in(args)))
    for node in function.body:
        recorder.line = _line(node)
        starts.append(_compat.next_node_number())
        operands, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        tensors = tensors_in([operands, list(keywords.values())])
        arguments = [it for it in (*tensors, *map(_compat.base_of, tensors)) if id(it) in passed]
        before = _identity(arguments)
        has_autograd = torch.is_grad_enabled() and not _compat.under_transform()
        is_rootless = has_autograd and not any(it.requires_grad and _is_rooted(it, passed) for it in tensors)
        if not tensors and _may_round_otherwise(node, operands):
            raise Unsupported(f"{node.name} needs the values of its operands")
        try:
            values[node] = run(node, operands, keywords)
        except _compat.data_dependence() as error:
            raise NeedsEager(f"{node.name} needs a number that depends on data") from error
        except RuntimeError as error:
            if "support saved tensor hooks" in str(error):
                raise Unsupported("torch.func.grad on tensor subclasses needs detached arguments to compile") from error
            if "leaf Variable" not in str(error):
                raise
            raise NeedsEager("a write changes the history of an argument") from error
        # The backward runs the forward again, and could not tell that such a number is the same.
        if torch.is_grad_enabled() and tensors and any(map(_depends_on_data, leaves(values[node]))):
            raise NeedsEager(f"{node.name} gives a number that depends on data")
        if is_rootless and any(it.requires_grad and not it.is_leaf for it in tensors_in(values[node])):
            raise NeedsEager("a history begins inside the graph")
        if _identity(arguments) != before:
            raise NeedsEager("a write changes the layout or history of an argument")
        for made in itertools.takewhile(lambda made: ORIGIN not in made.meta, reversed(_compat.traced_nodes())):
            made.meta |= {ORIGIN: _line(node), "stack_trace": node.stack_trace}
    recorder.line = None
    returned: list[Node] = []
    map_arg(function.outputs, returned.append)
    # The first node to give a tensor has made it, and any other has written to it.
    makers = {id(it): node for node in reversed(function.body) for it in tensors_in(values[node])}
    outputs = {id(it): it for it in tensors_in([values[node] for node in returned]) if id(it) not in passed}
    for output in outputs.values():
        maker, base = makers[id(output)], _compat.base_of(output)
        if _compat.is_spoiled_view(output) or (output.requires_grad and output.is_leaf):
            raise NeedsEager("a result has no history that leads to the arguments", _line(maker))
        if base is not None and _is_viewed_later(maker, values):
            raise NeedsEager("a later view needs the base of a result", _line(maker))
    ancestors, seen = {node for node, _ in edges_behind(list(outputs.values()))}, memory_of(args)
    for output in outputs.values():
        own = memory_of([output], _holds_values)
        if seen & own:
            raise NeedsEager("a result shares memory with another tensor of the caller's", _line(makers[id(output)]))
        if output.grad_fn and output.grad_fn in ancestors and _is_observable(makers[id(output)]):
            raise EndsPiece("a result is an ancestor of another", _line(makers[id(output)]))
        seen |= own
    return map_arg(function.outputs, values.__getitem__)


def _is_rooted(tensor: Tensor, passed: Container[int]) -> bool:
    """A view that was made without grad requires it all the same, and passes none on."""
    return id(tensor) in passed or _compat.is_spoiled_view(tensor) or not tensor.is_leaf


def _is_viewed_later(node: Node, own: Container[Node]) -> bool:
    """Whether a node outside this piece takes a view of what it gives, which is a view itself."""
    bases = {id(base) for it in tensors_in(example(node)) if (base := _compat.base_of(it)) is not None}
    later = tensors_in([example(user) for user in node.users if user not in own and example(user) is not example(node)])
    return any(id(_compat.base_of(it)) in bases for it in later)


def _is_observable(node: Node) -> bool:
    """Whether the user may ask for the gradient of what it gives, which otherwise only passes between two pieces."""
    for user in node.users:
        if user.op == "output" or has_hidden_effects(user) or higher_order_name(user) == "register_hook":
            return True
        passes_on = example(user) is example(node) or picks_result(user)
        if user.target is torch.autograd.grad or _compat.role(user.target) or (passes_on and _is_observable(user)):
            return True
    return False


def _line(node: Node) -> GraphLine:
    line = GraphLine(*(source_line(node) or ("<unknown>", 0, "<unknown>", "")))
    line.nodes = (node,)
    return line


def _may_round_otherwise(node: Node, operands: Sequence[Any]) -> bool:
    """On symbols, PyTorch takes some of Python's operations apart: `1.5 // 0.1` becomes `floor(1.5 / 0.1)`."""
    has_floats = any(isinstance(it, (float, torch.SymFloat)) for it in operands)
    has_symbols = any(isinstance(it, SYMBOLIC) for it in operands)
    return has_floats and has_symbols and node.target in (operator.floordiv, operator.mod)


def _depends_on_data(value: Any) -> bool:
    numbers = value.shape if isinstance(value, Tensor) and not value.is_nested else [value]
    return any(isinstance(number, SYMBOLIC) and _compat.hint(number) is None for number in numbers)


def memory_of(values: Sequence[Any], counts: Callable[[Any, Tensor], bool] = lambda *_: True) -> set[int]:
    return storages([it for value in values for it in _core.flatten([value], [])[2] if counts(value, it)])


def _holds_values(outer: Tensor, inner: Tensor) -> bool:
    """Jagged tensors share their offsets and bounds without being views of each other."""
    return not outer.is_nested or inner is _core.flatten([outer], [])[2][0]


def _identity(args: Sequence[Any]) -> Any:
    forms, numbers, plain = _core.flatten(args, [])
    return (
        forms,
        numbers,
        [(id(it), it.shape, it.stride(), _compat.storage_id(it)) for it in plain],
        [it.grad_fn for it in args],
    )
