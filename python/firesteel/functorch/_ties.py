"""What a recording does not hold: memory that an `autograd.Function` passes on, and history between arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel._core import Unsupported
from firesteel._record.recorder import Recorder
from firesteel._record.trace import Compute, Slot, Write, slots_in, tensors_in


class Aliases:
    """The results of `autograd.Function`s that show another tensor's memory. A recording gives each a copy."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._shown: dict[Slot, tuple[Tensor, int]] = {}
        """For each copy: a view of the real memory, and the number of statements when it was made."""
        self._returned: dict[int, int] = {}
        """For each output that is a copy: the position of that view among the extra outputs."""

    def add(self, output: Slot, view: Tensor) -> None:
        """`output` is what the `forward` of the function that was just recorded has returned."""
        statements = self._recorder.recording.statements
        call = next(done for done in reversed(statements) if isinstance(done, Compute))
        self._shown[call.results[call.args[0].index(output)]] = view, len(statements)

    def _memory(self, slot: Slot) -> Slot:
        shown = self._shown.get(slot.owner)
        return self._memory(self._recorder.use(shown[0])) if shown else slot.owner

    def extra_outputs(self, outputs: Sequence[Any]) -> list[Tensor]:
        """The views that `restoring` needs. Raises if a copy could be told from an alias in any other way."""
        recorder, extras = self._recorder, list[Tensor]()
        slots = [recorder.use(output) if isinstance(output, Tensor) else None for output in outputs]
        for copy, (view, start) in self._shown.items():
            memory, later = self._memory(copy), recorder.recording.statements[start:]
            is_written = any(isinstance(done, Write) and self._memory(done.target) is memory for done in later)
            others = (slot for slot in slots_in([slots, recorder.recording.arguments]) if slot.owner is not copy)
            returned = [at for at, slot in enumerate(slots) if slot and slot.owner is copy]
            is_seen = bool(returned) and any(self._memory(slot) is memory for slot in others)
            # A hook on the restored result would miss the gradient of its uses inside.
            is_used = any(copy in slots_in(done.source if isinstance(done, Write) else done.args) for done in later)
            if is_written or (is_seen and (is_used or recorder.use(view).owner is not memory)):
                recorder.line = recorder.recording.statements[start - 1].line
                raise Unsupported(
                    "an alias that an autograd.Function returns, and that is then written, or both used and returned,"
                    " is not traced without Dynamo"
                )
            if is_seen:
                self._returned |= dict.fromkeys(returned, len(outputs) + len(extras))
                extras.append(view)
        return extras

    def restoring(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled`, with the real memory under each copy that it returns."""
        return functools.partial(_restore, compiled, self._returned) if self._returned else compiled


class _Alias(torch.autograd.Function):
    """The memory of `view`, with the history of `copy`."""

    @staticmethod
    def forward(ctx: Any, copy: Tensor, view: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return view

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], None


def _restore(compiled: Callable[..., Any], views: dict[int, int], *flat: Any) -> Any:
    outputs = compiled(*flat)
    if outputs is NotImplemented:
        return outputs
    restored = {view: _Alias.apply(outputs[at], outputs[view]) for at, view in views.items()}
    return tuple(restored[views[at]] if at in views else output for at, output in enumerate(outputs))


def edges_behind(tensors: Sequence[Tensor], cut: Collection[tuple[Any, int]] = ()) -> Iterator[tuple[Any, int]]:
    """The autograd nodes that those of `tensors` lead to, each with the position of the output.

    The walk does not leave a node by an input that is in `cut`.
    """
    pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(pending)
    while pending:
        user = pending.pop()
        for node, output in (edge for at, edge in enumerate(user.next_functions) if (user, at) not in cut):
            yield node, output
            if node and node not in seen:
                seen.add(node)
                pending.append(node)


def has_descendants(flat: Sequence[Any], sources: Collection[int]) -> bool:
    """Whether any tensor of `flat` was computed from one at the positions `sources`."""
    computed = [tensor for tensor in tensors_in(list(flat)) if tensor.grad_fn]
    wanted = (flat[at] for at in sources if computed and flat[at].requires_grad)
    edges = {(edge.node, edge.output_nr) for edge in map(torch.autograd.graph.get_gradient_edge, wanted)}
    return not edges.isdisjoint(edges_behind(computed))


def unless_descended(compiled: Callable[..., Any], sources: Collection[int], *flat: Any) -> Any:
    """A traced `autograd.grad` for the arguments at `sources` misses the paths that lead through other arguments."""
    return NotImplemented if has_descendants(flat, sources) else compiled(*flat)
