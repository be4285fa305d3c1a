"""Runs a graph as compiled pieces with eager calls between them.

A recurrent layer that our kernels do not run keeps eager's autograd node; control flow that is no region runs its
compiled bodies from Python; a hook goes on a real tensor; and inference mode and the like are read as operators run.
What a recorder would not see, such as a wait for a stream, runs for real, and a piece ends where the stream changes.
Only eager can pair one tensor's memory with another history, as a view returned by an `autograd.Function` and an
assignment to `.data` do.

`crates/driver/src/split.rs` finds those in the graph. For others a compile gives an `Obstacle`, which names one
operator that a pure graph cannot express, such as a write whose result depends on the order of eager's loops. Then the
graph is cut there.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from firesteel import _compat, _core
from firesteel._budget import UNLIMITED
from firesteel._compile.fallback import Fallback
from firesteel._compile.variants import Cut, specialize
from firesteel._compile.wrappers import Flattened
from firesteel._options import Options
from firesteel._record.ambient import Ambient
from firesteel._record.block import (
    CONTROL_FLOW,
    FUNCTION,
    IS_REGION,
    WITH_BODIES,
    Block,
    TracedFunction,
    run,
    source_line,
    why_not_compiled,
    with_bodies,
)
from firesteel._record.nodes import bodies, has_hidden_effects, higher_order_name, is_opaque, on_stream, picks_result
from firesteel._record.obstacles import EndsPiece, GraphLine, MakesWrappers, NotCompiled, Obstacle
from firesteel._record.recurrent import replacement_for_layers
from firesteel._record.regions import RECORDED
from firesteel._values import leaves


class _Step(NamedTuple):
    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    stream: int | None
    dead: Sequence[Node]


def prepare(block: Block, options: Options) -> Callable[..., Any]:
    """`block`, compiled when it is called."""
    return Split(block, options) if needs_split(block) else specialize_block(block, options)


def specialize_block(block: Block, options: Options) -> Callable[..., Any]:
    """`block`, compiled for the arguments of each call, and cut at any operator that stands in the way."""

    splits: dict[Node, Split] = {}

    def cut_at(node: Node, cause: Obstacle | None = None) -> Split:
        if node not in splits:
            # A loop repeats its line, and finding each repeat by a failed compile would take quadratic time.
            line = source_line(node)
            repeats = (like for like in block.body if line and like.target == node.target and source_line(like) == line)
            splits[node] = Split(block, options, dict.fromkeys([node, *repeats], cause))
        return splits[node]

    def cut(obstacle: Obstacle) -> Split | None:
        nodes: Sequence[Node] = obstacle.culprit.nodes if isinstance(obstacle.culprit, GraphLine) else ()
        if (at := obstacle.argument) is not None:
            nodes = [node for node in block.body if not set(block.inputs[at : at + 1]).isdisjoint(node.all_input_nodes)]
        if not nodes or nodes[0] not in _cuts_of(block).outermost():
            return None
        if isinstance(obstacle.cause, EndsPiece) and nodes[0] is not block.body[-1]:
            return Split(block, options, end=nodes[0])
        is_left_out = is_opaque(nodes[0]) or (isinstance(obstacle.cause, NotCompiled) and not any(bodies(nodes[0])))
        return cut_at(nodes[0], obstacle if is_left_out else None)

    def flatten_or_cut(obstacle: Obstacle) -> Callable[..., Any] | None:
        return _flattened(block, options, cut) if isinstance(obstacle.cause, MakesWrappers) else cut(obstacle)

    return _flattened(block, options, cut) if has_wrappers(block) else specialize(block, options, flatten_or_cut)


def _flattened(block: Block, options: Options, cut: Cut) -> Callable[..., Any]:
    # Python's floats come as tensors. Read first, they are numbers to one piece.
    if floats := dict.fromkeys(node for node in block.body if _compat.unspecialized_float(node) is not None):
        rest = (node for node in block.body if node not in floats)
        return Split(Block(block.inputs, [*floats, *rest], block.outputs), options, floats)
    # A trace of the backward could not see what a checkpoint has captured, so each stays around its compiled body.
    outermost = _cuts_of(block).outermost()
    checkpoints = dict.fromkeys(node for node in outermost if higher_order_name(node).endswith("checkpoint"))
    return Split(block, options, checkpoints) if checkpoints else Flattened(block, options, cut)


def has_wrappers(block: Block) -> bool:
    inner = (Block.of(body) for node in block.body for body in bodies(node))
    examples = leaves([node.meta.get("example_value") for node in (*block.inputs, *block.body)])
    return any(map(_core.is_wrapper, examples)) or any(map(has_wrappers, inner))


def choose_regions(module: GraphModule, options: Options) -> None:
    """Marks the control flow that is to stay in one program, and the bodies that several calls may share."""
    nodes = [node for node in module.graph.nodes if higher_order_name(node)]
    if not nodes or options.delegate or has_wrappers(Block.of(module)):
        return
    calls = collections.Counter(body for node in nodes for body in bodies(node))
    for body in calls:
        choose_regions(body, options)
    is_whole = {body: not needs_split(Block.of(body)) for body in calls}
    for node in (node for node in nodes if higher_order_name(node) in RECORDED):
        node.meta[IS_REGION] = all(is_whole[body] for body in bodies(node))
        if higher_order_name(node) == "invoke_subgraph":
            # A budget could save all that a region does, or nothing.
            node.meta[IS_REGION] &= options.memory_budget == UNLIMITED and calls[next(bodies(node))] > 1


def needs_split(block: Block) -> bool:
    return _cuts_of(block).are_needed()


def _cuts_of(block: Block) -> _core.Cuts:
    outputs = [node for node in leaves(block.outputs) if isinstance(node, Node)]
    return _core.Cuts(block.inputs, block.body, outputs, _describe)


def _describe(node: Node) -> tuple[str | None, bool, int | None]:
    """Its role, whether it has to run on real tensors, and its stream."""
    role, name = _compat.role(node.target), higher_order_name(node)
    is_real = role in ("inference", "rebind", "uncount") or name == "print" or _is_beyond_recording(node)
    is_real |= role == "recurrent" and not replacement_for_layers(node)
    is_real |= name in CONTROL_FLOW and not node.meta.get(IS_REGION)
    if name == FUNCTION and not node.kwargs.get("dirty_idx"):
        role = "function"
    elif node.op == "get_attr":
        role = "lookup"
    elif picks_result(node):
        role = "pick"
    elif node.target is torch.autograd.grad:
        role = "pass"
    elif node.target == "requires_grad_":
        role = "leaf"
    return role, is_real, _compat.stream_index(node)


def _is_beyond_recording(node: Node) -> bool:
    """Whether it, or a node of its bodies, has effects that no recorder sees or is not compiled."""
    inner = (inner for body in bodies(node) for inner in body.graph.nodes if inner.op.startswith("call_"))
    stream = _compat.stream_index(node)
    is_in_a_body = any(_is_beyond_recording(it) or _compat.stream_index(it) not in (None, stream) for it in inner)
    return has_hidden_effects(node) or why_not_compiled(node) is not None or is_in_a_body


class Split:
    def __init__(
        self,
        block: Block,
        options: Options,
        cuts: Mapping[Node, Obstacle | None] | None = None,
        end: Node | None = None,
    ) -> None:
        """A node of `cuts` has the cause to report, if running it in eager is no detail. `end` ends its piece."""
        self._block, self._options, cuts = block, options, cuts or {}
        self._bodies: dict[GraphModule, Callable[..., Any]] = {}
        self._changes_ambient = any(_compat.role(node.target) == "ambient" for node in block.body)
        self._steps: list[_Step] = []
        for is_compiled, nodes, inputs, outputs, dead in _cuts_of(block).plan(list(cuts), end):
            node, part = nodes[0], Block(inputs, nodes, outputs)
            if is_compiled:
                function = specialize_block(part, options)
            elif cause := cuts.get(node) or why_not_compiled(node):
                obstacle = Obstacle.of(cause)
                obstacle = dataclasses.replace(obstacle, line=obstacle.line or source_line(node))
                function = Fallback(part, obstacle, options, what="one operator")
            else:
                function = self._call_of(node)
            self._steps.append(_Step(function, inputs, outputs, _compat.stream_index(node), dead))

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._block.inputs, args, strict=True))
        before = Ambient.now() if self._changes_ambient else None
        try:
            for function, inputs, outputs, stream, dead in self._steps:
                with on_stream(stream):
                    values.update(zip(outputs, function(*(values[node] for node in inputs)), strict=True))
                for node in dead:
                    del values[node]
        except BaseException:
            # In eager, the `with` blocks around the failure would have ended.
            if before:
                before.install()
            raise
        return map_arg(self._block.outputs, values.__getitem__)

    def _call_of(self, node: Node) -> Callable[..., Any]:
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

        return call

    def _compiled(self, module: GraphModule) -> Callable[..., Any]:
        if module not in self._bodies:
            self._bodies[module] = prepare(Block.of(module), self._options)
        return self._bodies[module]
