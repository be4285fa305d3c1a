"""Runs a graph on `DTensor`s as one autograd node, whose forward and backward are compiled for the local tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from firesteel import _compat, _core
from firesteel._compile.arguments import Arguments, Description, by_value
from firesteel._compile.fallback import Fallback
from firesteel._compile.sharded.tracing import EntangledOutputError, LocalProgram
from firesteel._compile.sharded.wrappers import put_together, take_apart
from firesteel._compile.variants import specialize
from firesteel._core import Unsupported
from firesteel._options import Options
from firesteel._record.ambient import Ambient
from firesteel._record.block import Block
from firesteel._record.operators import describe
from firesteel._record.trace import Obstacle, leaves


def is_sharded(block: Block) -> bool:
    examples = leaves([node.meta.get("example_value") for node in (*block.inputs, *block.body)])
    return any(map(_compat.is_distributed, examples))


class Sharded(_core.Specializer):
    """`cut_at` gives the block with one node run in eager, which then keeps the ties that one autograd node cannot."""

    def __init__(self, block: Block, options: Options, cut_at: Callable[[Node], Callable[..., Any]]) -> None:
        self.block, self.options, self.cut_at = block, options, cut_at
        self.fallback: Fallback | None = None

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.block(*args) if _compat.under_transform() else self._specialize(_Call(self, args), args, kwargs)


class _Call:
    """A `variants.Call`. It is recorded in one way only, since the local programs are specialized in their turn."""

    is_hopeless = True

    def __init__(self, owner: Sharded, args: tuple[Any, ...]) -> None:
        self._owner, self._args, self._arguments = owner, args, Arguments(args, {}, {}, by_value)
        self.function: Callable[..., Any] = owner.block

    def values(self) -> list[Any]:
        return []

    def record(self, how: _core.How) -> _core.Entry:
        tensors = self._arguments.leaves
        program = LocalProgram(lambda *fakes: self.function(*self._arguments.rebuild(list(fakes))[0]), tensors)
        # There PyTorch moves the generator from Python around each draw, which a trace does not show.
        if not all(tensor.is_cpu for tensor in take_apart(tensors)[1]) and any(map(_draws, program.forward.body)):
            raise Unsupported("random numbers for distributed tensors are not compiled on a GPU")
        return self._entry(self._arguments.positional, _Variant(program, _describe(tensors)[0], self._owner.options))

    def give_up(self, cause: Exception) -> _core.Entry:
        owner = self._owner
        alike = "opened", lambda args: _describe(args)[0], ("equal", _describe(self._args)[0])
        culprit = owner.block.outputs[cause.position] if isinstance(cause, EntangledOutputError) else None
        if culprit is not None and culprit in owner.block.body:
            return self._entry(alike, owner.cut_at(culprit))
        owner.fallback = Fallback(owner.block, Obstacle(cause), owner.options, owner.fallback)
        return self._entry(alike, owner.fallback)

    def _entry(self, pattern: Description, function: Callable[..., Any]) -> _core.Entry:
        watched = [(("answer", ask), ("equal", ask())) for ask in (_compat.under_transform, Ambient.now)]
        outputs = [("output", at) for at in range(len(self._owner.block.outputs))]
        return _core.Entry(pattern, [], watched, function, ("tuple", outputs), False)


def _describe(args: Sequence[Any]) -> tuple[Hashable, list[torch.Tensor]]:
    """What a local program depends on, and its arguments."""
    forms, plain = take_apart(args)
    return (forms, tuple(getattr(arg, "requires_grad", False) for arg in args)), plain


def _draws(node: Node) -> bool:
    operator = describe(node.target) if isinstance(node.target, _compat.OpOverload) else None
    return operator is not None and operator.draws(operator.bind(node.args, node.kwargs))


class _Variant:
    def __init__(self, program: LocalProgram, described: Hashable, options: Options) -> None:
        self.program, self._described, self._options = program, described, options
        self._forward = specialize(program.forward, options)
        self._backwards: dict[Hashable, Any] = {}

    def __call__(self, *args: torch.Tensor) -> Any:
        program, (described, plain) = self.program, _describe(args)
        if described != self._described:
            return NotImplemented
        with _beneath_autograd():
            results = self._forward(*plain)
            # A view that an autograd node returns could not be written to.
            outputs = put_together(program.output_forms, (result.detach() for result in results))
        for arg, writes in zip(args, program.writes, strict=True):
            if writes and _compat.is_distributed(arg):
                torch.autograd.graph.increment_version([arg] * writes)
        if any(program.differentiable):
            with torch.enable_grad():
                outputs = ShardedFiresteel.apply((self, outputs, results[program.results :]), *args)
        torch.set_grad_enabled(program.grad_mode)
        return tuple(outputs)

    def gradients(self, saved: Sequence[torch.Tensor], tangents: Sequence[Any]) -> list[Any]:
        tangent_forms, plain = take_apart(tangents)
        if (key := (tangent_forms, Ambient.now())) not in self._backwards:
            block, forms = self.program.backward(saved, tangents)
            self._backwards[key] = specialize(block, self._options), forms
        backward, forms = self._backwards[key]
        with _beneath_autograd():
            return put_together(forms, backward(*saved, *plain))


class ShardedFiresteel(torch.autograd.Function):
    """Gives a history to outputs that are already computed."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[_Variant, list[Any], list[torch.Tensor]], *args: Any) -> tuple[Any, ...]:
        ctx.variant, outputs, saved = parts
        program, ends = ctx.variant.program, [*args, *outputs]
        constant = (output for output, flows in zip(outputs, program.differentiable, strict=True) if not flows)
        ctx.mark_non_differentiable(*(output for output in constant if isinstance(output, torch.Tensor)))
        ctx.set_materialize_grads(False)
        # A write to a distributed tensor moves its own version, which its local tensor does not share.
        ctx.save_for_backward(*(ends[at] for at in program.watched), *saved)
        return tuple(outputs)

    @staticmethod
    @_compat.hidden_from_dynamo
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("firesteel: create_graph=True does not pass through a compiled graph on DTensors")
        if all(tangent is None for tangent in tangents):
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.variant.gradients(ctx.saved_tensors[len(ctx.variant.program.watched) :], tangents)


@contextlib.contextmanager
def _beneath_autograd() -> Iterator[None]:
    """The local programs hold the effects of autograd and autocast already."""
    before = Ambient.now()
    before.without_autocast()._replace(grad_enabled=False).install()
    try:
        yield
    finally:
        before.install()
