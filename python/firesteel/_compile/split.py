"""Runs a graph as compiled pieces with eager calls between them.

A recurrent layer that our kernels do not run keeps eager's autograd node; `cond` and `while_loop` choose on the host
which compiled body runs; a hook goes on a real tensor; and inference mode and the like are read as the operators run.
Only eager can pair one tensor's memory with another history, as a view returned by an `autograd.Function` and an
assignment to `.data` do.

Those are known from the graph. Others show when a compile fails on one operator that a pure graph cannot express, such
as a write whose result depends on the order of eager's loops. Then the graph is cut there.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from firesteel import _compat
from firesteel._compile.sharded import Sharded, is_sharded
from firesteel._compile.variants import specialize
from firesteel._options import Options
from firesteel._record.block import (
    CONTROL_FLOW,
    FUNCTION,
    WITH_BODIES,
    Block,
    TracedFunction,
    higher_order_name,
    run,
    source_line,
    with_bodies,
)
from firesteel._record.recurrent import replacement_for_layers
from firesteel._record.trace import leaves, tensors_in

Step = tuple[Callable[..., Sequence[Any]], Sequence[Node], Sequence[Node]]


def prepare(block: Block, options: Options) -> Callable[..., Any]:
    """`block`, compiled when it is called."""
    return Split(block, options) if needs_split(block) else specialize_block(block, options)


def specialize_block(block: Block, options: Options) -> Callable[..., Any]:
    """`block`, compiled for the arguments of each call, and cut at any operator that stands in the way."""

    @functools.cache
    def cut_at(node: Node) -> Split:
        # A loop repeats its line, and finding each repeat by a failed compile would take quadratic time.
        line = source_line(node)
        repeats = {like for like in block.body if line and like.target == node.target and source_line(like) == line}
        return Split(block, options, {node, *repeats})

    def cut(error: Exception) -> Split | None:
        nodes: Sequence[Node] = getattr(getattr(error, "firesteel_culprit", None), "nodes", ())
        if (at := getattr(error, "firesteel_argument", None)) is not None:
            nodes = [node for node in block.body if not set(block.inputs[at : at + 1]).isdisjoint(node.all_input_nodes)]
        is_outermost = bool(nodes) and (nodes[0], True) in _with_nesting(block)
        return cut_at(nodes[0]) if is_outermost and _is_one_operator(nodes[0]) else None

    if not is_sharded(block):
        return specialize(block, options, cut)
    # A trace of the backward could not see what a checkpoint has captured, so each stays around its compiled body.
    nested = ((node, higher_order_name(node)) for node, outermost in _with_nesting(block) if outermost)
    checkpoints = {node for node, name in nested if name.endswith("checkpoint")}
    return Split(block, options, checkpoints) if checkpoints else Sharded(block, options, cut_at)


def _is_one_operator(node: Node) -> bool:
    """Whether it is torch's or Python's own. A function of the user's that Dynamo left whole may hold a whole model."""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return package in ("torch", "_operator", "builtins")


def needs_split(block: Block) -> bool:
    returned = _returned_storages(block)
    return any(_is_eager(node, returned) for node, outermost in _with_nesting(block) if outermost)


def _is_eager(node: Node, returned: set[int]) -> bool:
    role, name = _compat.role(node.target), higher_order_name(node)
    if name == FUNCTION and not node.kwargs.get("dirty_idx"):
        return any(_compat.storage_id(alias) in returned or _compat.version_of(alias) for alias in _aliases(node))
    if role == "recurrent":
        return not replacement_for_layers(node)
    return role in ("run-time state", "rebind", "uncount") or name in (*CONTROL_FLOW, "print")


def _examples(nodes: Sequence[Node]) -> list[torch.Tensor]:
    """The fakes with which Dynamo traced these nodes."""
    return tensors_in([node.meta.get("example_value") for node in nodes])


def _plain(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.layout is torch.strided and not _compat.is_transformed(tensor)]


def _storages(tensors: Sequence[torch.Tensor]) -> set[int]:
    return set(map(_compat.storage_id, _plain(tensors)))


def _aliases(node: Node) -> Iterator[torch.Tensor]:
    """The results of a node that share memory with an operand or with each other."""
    taken = _storages(_examples(node.all_input_nodes))
    for result in {id(result): result for result in _plain(_examples([node]))}.values():
        if _compat.storage_id(result) in taken:
            yield result
        taken.add(_compat.storage_id(result))


def _returned_storages(block: Block) -> set[int]:
    return _storages(_examples([node for node in leaves(block.outputs) if isinstance(node, Node)]))


def _with_nesting(block: Block) -> Iterator[tuple[Node, bool]]:
    """Each node, and whether it is outside every `torch.func` transform."""
    depth = 0
    for node in block.body:
        role = _compat.role(node.target)
        depth += role == "enter transform"
        yield node, depth == 0
        depth -= role == "exit transform"


class Split:
    def __init__(self, block: Block, options: Options, cuts: Collection[Node] = ()) -> None:
        self._block, self._options = block, options
        self._bodies: dict[GraphModule, Callable[..., Any]] = {}
        self._steps: list[Step] = []
        piece: list[Node] = []
        returned = _returned_storages(block)
        for node, outermost in _with_nesting(block):
            # An ambient setting may be changed in one piece and restored in another.
            if outermost and (node in cuts or _is_eager(node, returned) or _compat.role(node.target) == "ambient"):
                self._add_piece(piece)
                self._add_call(node)
                piece = []
            elif node.op == "get_attr" or (not piece and _picks_item(node)):
                self._add_call(node)
            else:
                piece.append(node)
        self._add_piece(piece)
        last_step = {node: at for at, (_, inputs, _) in enumerate(self._steps) for node in inputs}
        map_arg(block.outputs, lambda node: last_step.pop(node, None))
        self._dead_after = [
            [node for node in step[1] if last_step.get(node) == at] for at, step in enumerate(self._steps)
        ]

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._block.inputs, args, strict=True))
        for (function, inputs, outputs), dead in zip(self._steps, self._dead_after, strict=True):
            values.update(zip(outputs, function(*(values[node] for node in inputs)), strict=True))
            for node in dead:
                del values[node]
        return map_arg(self._block.outputs, values.__getitem__)

    def _add_piece(self, body: list[Node]) -> None:
        if body:
            inside = set(body)
            inputs = list({used: None for node in body for used in node.all_input_nodes if used not in inside})
            outputs = [node for node in body if not inside.issuperset(node.users)]
            self._steps.append((specialize_block(Block(inputs, body, outputs), self._options), inputs, outputs))

    def _add_call(self, node: Node) -> None:
        inputs = node.all_input_nodes
        function: Callable[..., Any] | None = None
        if control := WITH_BODIES.get(higher_order_name(node)):
            function = with_bodies(control, self._compiled)
        elif higher_order_name(node) == FUNCTION:
            forward, backward = (run(body, (), {}) for body in inputs[:2])
            traced = TracedFunction(forward, backward, lambda block: prepare(block, self._options))

            def function(_forward: GraphModule, _backward: GraphModule, *args: Any, **marks: Any) -> Any:
                return traced(*args, **marks)

        def call(*values: Any) -> list[Any]:
            args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
            return [function(*args, **kwargs) if function else run(node, args, kwargs)]

        self._steps.append((call, inputs, [node]))

    def _compiled(self, module: GraphModule) -> Callable[..., Any]:
        if module not in self._bodies:
            self._bodies[module] = prepare(Block.of(module), self._options)
        return self._bodies[module]


def _picks_item(node: Node) -> bool:
    """Whether it only takes one of the results of an eager call."""
    return getattr(node.target, "__name__", "") == "getitem" and isinstance(
        node.all_input_nodes[0].meta.get("example_value"), (list, tuple)
    )
