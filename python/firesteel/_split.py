"""Runs a graph as compiled pieces with eager calls between them.

A recurrent layer keeps eager's autograd node; `cond` and `while_loop` choose on the host which compiled body runs; a
hook goes on a real tensor; and inference mode and the like are read as the operators run.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from firesteel import _torch
from firesteel._block import CONTROL_FLOW, Block, higher_order_name, run, with_bodies
from firesteel._options import Options
from firesteel._variants import specialize

Step = tuple[Callable[..., Sequence[Any]], Sequence[Node], Sequence[Node]]


def needs_split(block: Block) -> bool:
    return any(_is_eager(node) for node, outermost in _with_nesting(block) if outermost)


def _is_eager(node: Node) -> bool:
    is_stateful = _torch.role(node.target) in ("recurrent", "run-time state")
    return is_stateful or higher_order_name(node) in CONTROL_FLOW


def _with_nesting(block: Block) -> Iterator[tuple[Node, bool]]:
    """Each node, and whether it is outside every `torch.func` transform."""
    depth = 0
    for node in block.body:
        role = _torch.role(node.target)
        depth += role == "enter transform"
        yield node, depth == 0
        depth -= role == "exit transform"


class Split:
    def __init__(self, block: Block, options: Options) -> None:
        self._block, self._options = block, options
        self._bodies: dict[GraphModule, Callable[..., Any]] = {}
        self._steps: list[Step] = []
        piece: list[Node] = []
        for node, outermost in _with_nesting(block):
            # An ambient setting may be changed in one piece and restored in another.
            if outermost and (_is_eager(node) or _torch.role(node.target) == "ambient"):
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
            self._steps.append((specialize(Block(inputs, body, outputs), self._options), inputs, outputs))

    def _add_call(self, node: Node) -> None:
        inputs = node.all_input_nodes
        control = CONTROL_FLOW.get(higher_order_name(node))

        def call(*values: Any) -> list[Any]:
            args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
            return [with_bodies(control, self._compiled)(*args) if control else run(node, args, kwargs)]

        self._steps.append((call, inputs, [node]))

    def _compiled(self, module: GraphModule) -> Callable[..., Any]:
        if module not in self._bodies:
            block = Block.of(module)
            self._bodies[module] = (Split if needs_split(block) else specialize)(block, self._options)
        return self._bodies[module]


def _picks_item(node: Node) -> bool:
    """Whether it only takes one of the results of an eager call."""
    return getattr(node.target, "__name__", "") == "getitem" and isinstance(
        node.all_input_nodes[0].meta.get("example_value"), (list, tuple)
    )
