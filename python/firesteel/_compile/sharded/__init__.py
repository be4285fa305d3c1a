"""Runs a graph on `DTensor`s as one autograd node, whose forward and backward are compiled for the local tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from firesteel import _compat
from firesteel._compile.fallback import Fallback
from firesteel._compile.sharded.tracing import EntangledOutputError, LocalProgram
from firesteel._compile.sharded.wrappers import put_together, take_apart
from firesteel._compile.variants import cached, specialize
from firesteel._core import Unsupported
from firesteel._options import Options
from firesteel._record.ambient import Ambient
from firesteel._record.block import Block
from firesteel._record.operators import describe
from firesteel._record.trace import leaves


def is_sharded(block: Block) -> bool:
    examples = leaves([node.meta.get("example_value") for node in (*block.inputs, *block.body)])
    return any(map(_compat.is_distributed, examples))


class Sharded:
    """`cut_at` gives the block with one node run in eager, which then keeps the ties that one autograd node cannot."""

    def __init__(self, block: Block, options: Options, cut_at: Callable[[Node], Callable[..., Any]]) -> None:
        self._block, self._options, self._cut_at = block, options, cut_at
        self._variants: dict[Hashable, Any] = {}
        self._fallback: Fallback | None = None

    def __call__(self, *args: Any) -> Any:
        if _compat.under_transform():
            return self._block(*args)
        distinct = list({id(arg): arg for arg in args}.values())
        numbers = {id(arg): at for at, arg in enumerate(distinct)}
        places = tuple(numbers[id(arg)] for arg in args)
        forms, plain = take_apart(distinct)
        key = forms, places, tuple(getattr(arg, "requires_grad", False) for arg in distinct), Ambient.now()
        variant = cached(self._variants, key, lambda: self._compile(distinct, places))
        return variant(distinct, plain) if isinstance(variant, _Variant) else variant(*args)

    def _compile(self, distinct: Sequence[Any], places: Sequence[int]) -> Callable[..., Any]:
        try:
            program = LocalProgram(lambda *args: self._block(*(args[at] for at in places)), distinct)
            # There PyTorch moves the generator from Python around each draw, which a trace does not show.
            if not all(tensor.is_cpu for tensor in take_apart(distinct)[1]) and any(map(_draws, program.forward.body)):
                raise Unsupported("random numbers for distributed tensors are not compiled on a GPU")
        except Exception as error:
            culprit = self._block.outputs[error.position] if isinstance(error, EntangledOutputError) else None
            if culprit is not None and culprit in self._block.body:
                return self._cut_at(culprit)
            self._fallback = Fallback(self._block, error, self._options, self._fallback)
            return self._fallback
        return _Variant(program, self._options)


def _draws(node: Node) -> bool:
    operator = describe(node.target) if isinstance(node.target, _compat.OpOverload) else None
    return operator is not None and operator.draws(operator.bind(node.args, node.kwargs))


class _Variant:
    def __init__(self, program: LocalProgram, options: Options) -> None:
        self.program, self._options = program, options
        self._forward = specialize(program.forward, options)
        self._backwards: dict[Hashable, Any] = {}

    def __call__(self, args: Sequence[Any], plain: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        program = self.program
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
        def compile_backward() -> Any:
            block, forms = self.program.backward(saved, tangents)
            return specialize(block, self._options), forms

        tangent_forms, plain = take_apart(tangents)
        backward, forms = cached(self._backwards, (tangent_forms, Ambient.now()), compile_backward)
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
