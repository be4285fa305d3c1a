"""Traces a function on wrappers down to a graph on the plain tensors inside them."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from firesteel import _compat, _core
from firesteel._budget import Budget
from firesteel._compat import FakeTensor
from firesteel._compile.wrappers import saving
from firesteel._compile.wrappers.backward import Part, Values, context_tensors
from firesteel._compile.wrappers.ties import ORIGIN, memory_of, run_untied
from firesteel._core import Forms, Unsupported, describe
from firesteel._record.ambient import Ambient
from firesteel._record.block import Block
from firesteel._record.nodes import example
from firesteel._record.obstacles import NeedsEager
from firesteel._record.recorder import Recorder
from firesteel._values import SYMBOLIC, edges_behind, tensors_in


class NotSaved(Unsupported):
    """A backward reads a tensor that its forward has hidden from autograd. Not even eager could run it now."""


class Flattening:
    """`whole`, for arguments of these forms. A position is one among the tensors of the arguments and outputs."""

    def __init__(self, whole: Callable[..., Any], forms: Forms, ambient: Ambient) -> None:
        self.whole, self.forms, self.ambient, self.default_dtype = whole, forms, ambient, torch.get_default_dtype()
        self._results: list[Any] = []
        self._holders: dict[int, list[int]] = {}
        """The tensors in each storage."""

    def record(self, numbers: list[Any], plain: list[Tensor], budget: Budget) -> tuple[Any, ...]:
        """Under a recorder: this object, and the results of the flat function or the bytes that exceed the budget."""
        recorder: Any = Recorder.current()
        mode, before = recorder.fake_mode, Ambient.now()
        if any(it.is_conj() or it.is_neg() for it in plain):
            raise Unsupported("a lazily conjugated or negated tensor is not compiled beside tensor subclasses")
        mode.allow_non_fake_inputs = True
        fakes = [_compat.empty_fake(mode, t.dtype, t.device, t.shape, t.stride(), t.storage_offset()) for t in plain]
        with _compat.without_modes(), _compat.with_functions(), _compat.without_outer_saving_hooks(), mode:
            module = make_fx(lambda *flat: self._trace(recorder, flat[: len(numbers)], fakes))(*numbers, *fakes)
        before.install()
        module.graph.eliminate_dead_code(lambda it: it.op != "call_function" or not isinstance(example(it), SYMBOLIC))
        flat, whole, recorder.line = saving.read(module.graph), Block.of(module), None
        block = Block(whole.inputs, flat.body(), whole.outputs)
        if any(isinstance(held, FakeTensor) for held in (*vars(module).values(), *module.buffers())):
            raise NotSaved("a backward on tensor subclasses reads a tensor that was not given to save_for_backward")
        writers = [flat.last_writer(_compat.storage_id(fake)) for fake in fakes]
        self.written, sharers = list(map(bool, writers)), collections.Counter(map(_compat.storage_id, plain))
        for tensor, writer in zip(plain, writers, strict=True):
            # The trace has taken them to be separate, and so does what it saves.
            if self.parts and writer and sharers[_compat.storage_id(tensor)] > 1:
                raise NeedsEager("a write reaches two arguments that share memory", writer.meta.get(ORIGIN))
        # There a `DTensor` moves the generator from Python around each draw, which a trace does not show.
        if self._is_distributed and not all(tensor.is_cpu for tensor in plain) and any(map(_draws, block.body)):
            raise Unsupported("random numbers for distributed tensors are not compiled on a GPU")
        # The comparisons become guards. With an eighth to spare, sizes that grow take few recordings.
        limit, is_symbolic = budget.bytes, any(isinstance(it, SYMBOLIC) for fake in fakes for it in fake.shape)
        aim = budget._replace(bytes=limit - limit // 8) if limit and is_symbolic else budget
        block, spent = saving.save_less(flat, block, self.outputs.plain.stop, self.parts, aim)
        self.is_over_budget = limit is not None and bool(2 * spent > limit) and bool(spent > limit)
        for part in self.parts:
            part.watched = sorted({at for storage in part.memory for at in self._holders.get(storage, ())})
        return (self, spent) if self.is_over_budget else (self, *block(*numbers, *plain))

    def _trace(self, recorder: Recorder, numbers: Sequence[Any], plain: list[Tensor]) -> list[Any]:
        self.ambient.install()
        known: list[Tensor] = []
        args = self.forms.build(numbers, plain, known, requires_grad=True)
        self.needs_grad, versions = [it.requires_grad for it in plain], list(map(_compat.version_of, known))
        saved: list[tuple[Tensor, int, int]] = []
        starts: list[int] = []

        def pack(tensor: Tensor) -> Tensor:
            saved.append((tensor, _compat.version_of(tensor), _compat.next_node_number() - 1))
            return tensor

        # `torch.func.grad` refuses to run under hooks.
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        with hooks if any(it.requires_grad for it in known) else contextlib.nullcontext():
            outputs = run_untied(self.whole, args, recorder, starts)
        self.grad_mode = torch.is_grad_enabled()
        """As the function leaves it."""
        if Ambient.now()._replace(grad_enabled=self.ambient.grad_enabled) != self.ambient:
            raise Unsupported("a graph on tensor subclasses that leaves autocast changed is not compiled")
        if any(it.grad_fn or it.grad is not None for it in known):
            raise Unsupported("a graph on tensor subclasses changes the history or the gradient of an argument")
        self._is_distributed = any(map(_compat.is_distributed, known))
        given, self.outputs = len(known), self._returning(outputs, known)
        versions += [0] * (len(known) - given)
        moved = (at for at, tensor in enumerate(known) if at < given or _core.is_wrapper(tensor))
        self.writes = [at for at in moved for _ in range(versions[at], _compat.version_of(known[at]))]
        """The tensors whose versions move, once for each write. Those beneath a wrapper do not count."""
        self.parts = self._parts(args, outputs, known, given, plain, saved, starts)
        results, self._results = self._results, []
        return results

    def _returning(self, values: Sequence[Any], known: list[Tensor]) -> Values:
        """Makes their parts results of the flat function."""
        (forms, numbers, plain), start = _core.flatten(values, known), len(self._results)
        self._results += [*numbers, *plain]
        return Values(forms, slice(start, start + len(numbers)), slice(start + len(numbers), len(self._results)))

    def _parts(
        self, args: Any, outputs: Any, known: list[Tensor], given: int, plain: list[Tensor], saved: Any, starts: Any
    ) -> list[Part]:
        at, passed = {id(tensor): at for at, tensor in enumerate(known)}, set(map(id, tensors_in(args)))
        groups: list[tuple[list[int], set[Any], set[int]]] = []
        for output in {id(it): it for it in tensors_in(outputs) if it.requires_grad and at[id(it)] >= given}.values():
            nodes = {output.grad_fn, *(node for node, _ in edges_behind([output]) if node)}
            ends = [node.variable for node in nodes if isinstance(node, _compat.AccumulateGrad)]
            inputs = {at[id(it)] for it in ends if id(it) in passed}
            if not inputs or any(id(it) not in passed and not isinstance(it, FakeTensor) for it in ends):
                raise Unsupported("a graph on tensor subclasses has gradients for a tensor that is no argument")
            nodes = {node for node in nodes if not isinstance(node, _compat.AccumulateGrad)}
            group = [at[id(output)]], nodes, inputs
            for other in [other for other in groups if not nodes.isdisjoint(other[1])]:
                groups.remove(other)
                group = other[0] + group[0], other[1] | group[1], other[2] | group[2]
            groups.append(group)
        owners = {_compat.node_number(node): nodes for _, nodes, _ in groups for node in nodes}
        for position, tensor in enumerate(known if groups else ()):
            for storage in memory_of([tensor]):
                self._holders.setdefault(storage, []).append(position)
        parts = []
        for results, nodes, inputs in groups:
            # A `Function` or a write through a view saves under another number, but within the same operator.
            steps = {bisect.bisect(starts, _compat.node_number(node)) for node in nodes}
            owned = [owners[by] is nodes if by in owners else bisect.bisect(starts, by) in steps for *_, by in saved]
            # What has been overwritten is left out, and is an error only if the backward asks for it.
            owned = [owns and _compat.version_of(it) == then for owns, (it, then, _) in zip(owned, saved, strict=True)]
            own = [tensor for tensor, *_ in itertools.compress(saved, owned)]
            values = self._returning([own, context_tensors([known[at] for at in results])], list(plain))
            parts.append(Part(self, sorted(inputs), results, memory_of(own), owned, values))
        return parts


def _draws(node: Node) -> bool:
    operator = describe(node.target) if isinstance(node.target, _compat.OpOverload) else None
    return operator is not None and operator.draws(operator.bind(node.args, node.kwargs))
