"""Compiles a graph on wrapper subclasses, such as `DTensor`s, jagged tensors and quantized weights.

Autograd sits above a subclass, so the gradient of the program on the inner tensors is not the one that is wanted: it
would lack a `DTensor`'s collectives, and pass through a quantizer's rounding. What a gradient is made of shows only as
the backward runs on the tangents that arrive. So the forward is flattened with what autograd saves as further results,
and its backward is one more function on wrappers, which is flattened in the same way.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat, _core
from firesteel._compile.arguments import Recorded
from firesteel._compile.fallback import Fallback
from firesteel._compile.variants import Cut, Specialized
from firesteel._compile.wrappers.flattening import Flattening, NotSaved
from firesteel._compile.wrappers.ties import ORIGIN
from firesteel._options import Options
from firesteel._record.ambient import Ambient, without_grad_or_autocast
from firesteel._record.obstacles import GraphLine, Obstacle
from firesteel._values import is_inexact, tensors_in


class Flattened(Specialized):
    """`whole` compiled on demand. What is specialized is a function of the plain tensors inside its arguments."""

    def __init__(self, whole: Callable[..., Sequence[Any]], options: Options, cut: Cut | None = None) -> None:
        super().__init__(self._record_flat, options, cut)
        self._whole = whole

    def _record_flat(self, forms: _core.Forms, ambient: Ambient, numbers: list[Any], plain: list[Tensor]) -> Any:
        return Flattening(self._whole, forms, ambient).record(numbers, plain, self._options.memory_budget)

    def __call__(self, *args: Any) -> Any:
        if _compat.under_transform() or _compat.counts_flops():
            return self._whole(*args)
        known: list[Tensor] = []
        (forms, numbers, plain), ambient = _core.flatten(args, known), Ambient.now()
        with without_grad_or_autocast(), _compat.without_overrides():
            versions = list(map(_compat.version_of, plain))
            flattening, *results = super().__call__(forms, ambient, numbers, plain)
        if not isinstance(flattening, Flattening):
            return flattening(*args)
        if flattening.is_over_budget:
            _core.FlatGraph.check_budget(self._options.memory_budget.bytes, *results)
        outputs = flattening.outputs.build(results, known)
        for tensor, version in itertools.compress(zip(plain, versions, strict=True), flattening.written):
            _compat.set_version(tensor, version)
        torch.autograd.graph.increment_version([known[at] for at in flattening.writes])
        for part in flattening.parts:
            part.compiled = part.compiled or Flattened(part.gradients, self._options)
            call = part, known, numbers, plain, results
            with torch.enable_grad():
                FiresteelWrappers.apply(call, *(known[at] for at in part.inputs))
        torch.set_grad_enabled(flattening.grad_mode)
        return tuple(outputs)

    def give_up(self, cause: Obstacle | Exception, args: tuple[Any, ...]) -> Recorded:
        obstacle = Obstacle.of(cause)
        if isinstance(obstacle.cause, NotSaved) and not self._cut:
            raise obstacle.cause
        if isinstance(line := obstacle.culprit, GraphLine):
            obstacle = dataclasses.replace(obstacle, culprit=line.nodes[0].meta.get(ORIGIN, line))
        if not (instead := self._cut and self._cut(obstacle)):
            instead = self._fallback = Fallback(self._whole, obstacle, self._options, self._fallback)
        return Recorded(lambda *_: [instead])


class FiresteelWrappers(torch.autograd.Function):
    """Gives a history to the outputs of a `Part`, which are already computed."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> Any:
        ctx.part, known, numbers, plain, results = call
        ctx.set_materialize_grads(False)
        # An argument that is written later may get this node in its history, and would then keep itself alive. So a
        # second derivative reaches one that is no leaf through a further output, which passes its gradient on.
        ctx.leaves = [tensor if tensor.is_leaf else None for tensor in inputs]
        relays = [tensor.data for tensor in inputs if not tensor.is_leaf]
        plain = [tensor.data if is_inexact(tensor) else tensor for tensor in plain]
        ctx.flat, saved = (numbers, plain, results[ctx.part.saved.numbers]), results[ctx.part.saved.plain]
        ctx.count = len(saved)
        ctx.save_for_backward(*relays, *saved, *(known[at] for at in ctx.part.watched))
        return *(known[at] for at in ctx.part.outputs), *relays

    @staticmethod
    @_compat.hidden_from_dynamo
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        part, count = ctx.part, len(ctx.part.outputs)
        gradients = [None] * len(part.inputs)
        if tensors_in(tangents[:count]):
            kept = iter(ctx.saved_tensors if part.is_freed or torch.is_grad_enabled() else ())
            inputs = [next(kept, None) if leaf is None else leaf for leaf in ctx.leaves]
            saved = [it.detach() if it.requires_grad else it for it in itertools.islice(kept, ctx.count)]
            gradients = list(part.compiled(*ctx.flat, saved, tangents[:count], inputs * torch.is_grad_enabled()))
            if part.is_freed and not _compat.keeps_graph():
                del ctx.flat
        relayed = (at for at, leaf in enumerate(ctx.leaves) if leaf is None)
        for at, tangent in zip(relayed, tangents[count:], strict=True):
            if tangent is not None:
                gradients[at] = tangent if gradients[at] is None else gradients[at] + tangent
        return None, *gradients
