"""Interprets Dynamo's FX graphs, on real tensors or under a recorder.

Dynamo's higher-order operators are made for AOTAutograd: called as they are, they hide their meaning from a recorder,
and a checkpoint redraws its random numbers. Each that we know has its own implementation here.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from firesteel import _compat, _core
from firesteel._numbers import OPERATIONS
from firesteel._record.associative_scan import associative_scan
from firesteel._record.attention import flex_attention
from firesteel._record.composites import replacement_for
from firesteel._record.derivatives import apply_function
from firesteel._record.nodes import (
    example,
    has_hidden_effects,
    higher_order_name,
    is_opaque,
    on_stream,
    refusing_effects,
)
from firesteel._record.obstacles import GraphLine, NeedsEager, NotCompiled, SourceLine
from firesteel._record.recorder import Recorder
from firesteel._record.recurrent import replacement_for_layers
from firesteel._record.regions import RECORDED
from firesteel._values import SYMBOLIC, Form, tensors_in

FUNCTION = "autograd_function_apply"
# Among the notes of a node that is recorded with its bodies as regions.
IS_REGION = "firesteel_is_region"

_OTHERS_KNOWN = ("print", "flex_attention", _compat.TRITON_LAUNCH)
_REFLECTED = {operator.eq: operator.eq, operator.ne: operator.ne, operator.lt: operator.gt, operator.gt: operator.lt}
_REFLECTED |= {operator.le: operator.ge, operator.ge: operator.le}
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n(?: {4}(.*))?')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_UNKNOWN_LINE = SourceLine("<unknown>", 0, "<unknown>", "")


class Block:
    """Consecutive nodes of an FX graph, as a function from the values of `inputs` to those of `outputs`."""

    def __init__(self, inputs: Sequence[Node], body: Sequence[Node], outputs: Any) -> None:
        self.inputs, self.body, self.outputs = inputs, body, outputs
        self.graph = body[0].graph if body else None
        last_use = {used: node for node in body for used in node.all_input_nodes}
        map_arg(outputs, lambda node: last_use.pop(node, None))
        self._dead_after: dict[Node, list[Node]] = {}
        self.switches_streams = any(_compat.stream_index(node) is not None for node in body)
        # The program may hold a tensor until a stream is done with it, which its last use does not show.
        for used, node in () if self.switches_streams else last_use.items():
            self._dead_after.setdefault(node, []).append(used)

    @staticmethod
    def of(module: GraphModule) -> Block:
        *nodes, output = module.graph.nodes
        inputs = [node for node in nodes if node.op == "placeholder"]
        return Block(inputs, [node for node in nodes if node.op != "placeholder"], output.args[0])

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self.inputs, args, strict=True))
        recorder = Recorder.current()
        enclosing = recorder.line.nodes if recorder and isinstance(recorder.line, GraphLine) else ()
        for stream, nodes in itertools.groupby(self.body, _compat.stream_index):
            with on_stream(None if recorder else stream):
                for node in nodes:
                    operands, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
                    if recorder:
                        _move_to(recorder, (*enclosing, node))
                    values[node] = (functools.partial(_record, recorder) if recorder else run)(node, operands, keywords)
                    for dead in self._dead_after.get(node, ()):
                        del values[dead]
        return map_arg(self.outputs, values.__getitem__)


def run(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target: Any = node.target
    if (number := _compat.unspecialized_float(node)) is not None and _compat.expression(number).is_number:
        return _compat.hint(number)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if node.op == "call_function":
        if target in _REFLECTED and _is_reflected(*node.args):
            return _REFLECTED[target](*reversed(args))
        return _HIGHER_ORDER.get(higher_order_name(node), target)(*args, **kwargs)
    attribute = operator.attrgetter(target)(node.graph.owning_module)
    return attribute if node.op == "get_attr" else attribute(*args, **kwargs)


def _is_reflected(*operands: Any) -> bool:
    """Whether the right one is of a subclass, and so compares first. That decides the strides, and fakes hide it."""
    left, right = (example(it) if isinstance(it, Node) else it for it in operands)
    is_plain = torch.is_tensor(left) and not (isinstance(left, torch.nn.Parameter) or _core.is_wrapper(left))
    return is_plain and (isinstance(right, torch.nn.Parameter) or _core.is_wrapper(right))


def why_not_compiled(node: Node) -> NotCompiled | None:
    name = higher_order_name(node)
    if (name and name not in _HIGHER_ORDER and name not in _OTHERS_KNOWN) or node.op == "call_module":
        return NotCompiled(f"the {'higher-order operator' if name else 'module'} {name or node.name} is not compiled")
    return None


def _move_to(recorder: Recorder, nodes: tuple[Node, ...]) -> None:
    previous = recorder.line.nodes[-1] if isinstance(recorder.line, GraphLine) else nodes[-1]
    recorder.line = GraphLine(*(source_line(nodes[-1]) or recorder.line or _UNKNOWN_LINE))
    recorder.line.nodes = nodes
    if _compat.stream_index(previous) != _compat.stream_index(nodes[-1]):
        raise NeedsEager("a change of stream is not compiled inside a transform")


def _record(recorder: Recorder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, role = higher_order_name(node), _compat.role(node.target)
    if refusal := why_not_compiled(node):
        raise refusal
    if node.meta.get(IS_REGION) and not _compat.under_transform():
        return with_bodies(RECORDED[name], Block.of)(*args, **kwargs)
    if name == "cond" and _compat.is_batched(args[0]):
        # As in eager, each sample takes both branches.
        if_true, if_false = (Block.of(branch)(*args[3]) for branch in args[1:3])
        return tuple(torch.where(args[0], *pair) for pair in zip(if_true, if_false, strict=True))
    is_eager_layer = role == "recurrent" and not replacement_for_layers(node)
    if is_eager_layer or has_hidden_effects(node) or name in ("cond", "while_loop", "print"):
        raise NeedsEager(f"{node.name} is not compiled inside a transform")
    if (number := _compat.unspecialized_float(node)) is not None and _compat.belongs_to(number, recorder.fake_mode):
        return recorder.read_number(args[0], number)
    if role == "uncount":
        return args[0]
    if role == "backward" and recorder.symbolic:
        # It frees what it has used, so it cannot be tried twice.
        with _compat.python_dispatcher():
            return run(node, args, kwargs)
    try:
        if replacement := replacement_for(node.target) or replacement_for_layers(node):
            result = recorder.attempt(lambda: replacement(*args, **kwargs))
        elif name:
            result = flex_attention(*args, **kwargs) if name == "flex_attention" else run(node, args, kwargs)
        else:
            with refusing_effects() if is_opaque(node) else contextlib.nullcontext():
                result = recorder.attempt(lambda: run(node, args, kwargs))
    except _compat.data_dependence() as error:
        raise NeedsEager(f"{node.name} needs a number that depends on data") from error
    if isinstance(result, SYMBOLIC):
        recorder.note_number(OPERATIONS.get(node.target, ""), args, result)
    elif role == "data":
        recorder.note_data(result)
    elif node.op == "get_attr" and isinstance(result, torch.Tensor):
        return recorder.capture(result)
    return result


def source_line(node: Node) -> SourceLine | None:
    return _innermost_line(node.meta.get("stack_trace") or "") or _module_line(node)


def _module_line(node: Node) -> SourceLine | None:
    """Dynamo keeps no stack for a model that is made of torch's own modules alone, but it knows the module."""
    path, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", None))
    code = getattr(getattr(kind, "forward", None), "__code__", None)
    name = path.partition(".")[2] or "the model"
    return code and SourceLine(
        code.co_filename, code.co_firstlineno, "forward", f"{name}, a {getattr(kind, '__name__', '')}"
    )


@functools.lru_cache(maxsize=1024)
def _innermost_line(stack: str) -> SourceLine | None:
    """The last frame outside torch, or else the last."""
    frames = _FRAME.findall(stack)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    if not frames:
        return None
    file, line, function, code = frames[-1]
    return SourceLine(file, int(line), function, code.strip())


def _checkpoint(body: Callable[..., Any], *args: Any, **settings: Any) -> Any:
    recorder = Recorder.current()
    if recorder is None:
        # Dynamo lists the buffers that the region captures too, and a checkpoint would refuse a write to those.
        checked = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
        keywords = {"use_reentrant": False, "preserve_rng_state": settings.get("preserve_rng_state", True)}
        body = _compat.keeping_external_objects(body)
        return torch.utils.checkpoint.checkpoint(lambda *_: body(*args), *checked, **keywords)
    enclosed, recorder.checkpointed = recorder.checkpointed, True
    start = recorder.position
    nodes = body.body if isinstance(body, Block) and not enclosed else ()
    outer_policy, recorder.policy = recorder.policy, _compat.checkpoint_policy(nodes)
    try:
        outputs = body(*args)
    finally:
        recorder.checkpointed, recorder.policy = enclosed, outer_policy
    if recorder.is_followed(outputs) and recorder.writes_older_memory(start):
        raise NeedsEager("a checkpoint whose writes happen again in the backward is not compiled")
    if recorder.is_followed(outputs) and any(_compat.is_gather(node.target) for node in nodes):
        # A program runs each collective once, and would save what sharding is meant to free.
        raise NeedsEager("a checkpoint that gathers again in the backward is not compiled")
    if not enclosed:
        recorder.keep(outputs)
    return outputs


class TracedFunction:
    """An `autograd.Function` as Dynamo traced it. `prepare` makes each of its two graphs callable."""

    def __init__(
        self, forward: GraphModule, backward: GraphModule, prepare: Callable[[Block], Any] = lambda block: block
    ) -> None:
        block = Block.of(backward)
        # Dynamo traces it under `no_grad`, and eager runs it with gradients when a second derivative is wanted.
        if block.body and all(_compat.role(block.body[end].target) == "ambient" for end in (0, -1)):
            block = Block(block.inputs, block.body[1:-1], block.outputs)
        self._forward, self._backward = prepare(Block.of(forward)), prepare(block)
        self._is_read = [bool(tangent.users) for tangent in block.inputs]

    def __call__(self, *args: Any, **marks: Any) -> Any:
        twins: dict[int, int] = {}

        def without_twins(*inputs: Any) -> Any:
            # Dynamo may list an output again under each name that it had, and the last would take its gradient.
            outputs, saved = self._forward(*inputs)
            read = {id(output): at for at, output in enumerate(outputs) if self._is_read[at]}
            repeated = (at for at, output in enumerate(outputs) if id(output) in read and not self._is_read[at])
            twins.update((at, read[id(outputs[at])]) for at in repeated)
            return tuple(None if at in twins else output for at, output in enumerate(outputs)), saved

        results = apply_function(without_twins, _compat.keeping_external_objects(self._backward), args, marks)
        return tuple(results[twins.get(at, at)] for at in range(len(results)))


def register_hook(tensor: torch.Tensor, hook: Callable[..., Any], *captured: Any) -> torch.Tensor:
    if Recorder.current() and not _compat.is_grad_transformed(tensor):
        raise NeedsEager("a tensor hook is not compiled inside vmap")
    hook = _compat.keeping_external_objects(hook)
    tensor.register_hook(lambda gradient: hook(gradient, *captured))
    return tensor


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]) -> Any:
    results = (if_true if predicate else if_false)(*operands)
    sources = [tensor for tensor in tensors_in(operands) if tensor.requires_grad]
    if not (sources and torch.is_grad_enabled()) or _compat.transform_depth() > 0:
        return results
    return _EitherBranch.apply(len(results), *results, *sources)


class _EitherBranch(torch.autograd.Function):
    """As in eager, an operand of `cond` that the branch taken does not use gets a gradient of zeros, and not `None`."""

    @staticmethod
    def forward(ctx: Any, count: int, *values: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.types = list(map(Form.of, values[count:]))
        return tuple(result.detach() if isinstance(result, torch.Tensor) else result for result in values[:count])

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        zeros = (torch.zeros((), dtype=dtype, device=device).expand(sizes) for sizes, dtype, device in ctx.types)
        return None, *tangents, *zeros

    @staticmethod
    def jvp(ctx: Any, _count: None, *tangents: Any) -> tuple[Any, ...]:
        return tangents[: -len(ctx.types)]


def while_loop(
    proceed: Callable[..., Any], step: Callable[..., Any], carried: Sequence[Any], captured: Sequence[Any]
) -> Any:
    if not proceed(*carried, *captured):
        return tuple(value.clone() if isinstance(value, torch.Tensor) else value for value in carried)
    carried = step(*carried, *captured)
    while proceed(*carried, *captured):
        carried = step(*carried, *captured)
    return carried


def scan(step: Callable[..., Any], carried: Sequence[Any], xs: Sequence[Any], captured: Sequence[Any]) -> Any:
    """The last values that are carried, and then the other results of the steps, stacked."""
    rows = []
    for row in zip(*(x.unbind() for x in xs), strict=True):
        results = step(*carried, *row, *captured)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return *carried, *map(torch.stack, zip(*rows, strict=True))


def with_bodies(function: Callable[..., Any], prepare: Callable[[GraphModule], Any]) -> Callable[..., Any]:
    """`function`, given `prepare(graph)` for each graph among its arguments."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(prepare(arg) if isinstance(arg, GraphModule) else arg for arg in args), **kwargs)

    return call


# These take their bodies as any callables.
CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": lambda step, xs, captured: scan(step, (), xs, captured),
    "register_hook": register_hook,
}
WITH_BODIES: dict[str, Callable[..., Any]] = {
    **CONTROL_FLOW,
    "tag_activation_checkpoint": _checkpoint,
    "wrap_activation_checkpoint": _checkpoint,
    "associative_scan": associative_scan,
    "wrap": lambda body, *args: body(*args),
    "invoke_subgraph": lambda body, _name, *args: body(*args),
    "hints_wrapper": lambda body, args, _kwargs, hints: body(*args),
}
_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    **{name: with_bodies(function, Block.of) for name, function in WITH_BODIES.items()},
    FUNCTION: lambda forward, backward, *args, **marks: TracedFunction(forward, backward)(*args, **marks),
}
