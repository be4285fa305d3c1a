"""What a flattened forward saves, and the backward that is made of it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from firesteel import _compat, _core
from firesteel._compat import FakeTensor, pytree
from firesteel._core import Forms
from firesteel._record.ambient import Ambient
from firesteel._record.block import Block
from firesteel._values import edges_behind, tensors_in


class Values(NamedTuple):
    """Some values, by where their parts are among the results of the flat function."""

    forms: Forms
    numbers: slice
    plain: slice

    def build(self, results: list[Any], known: list[Tensor]) -> list[Any]:
        # A view that an autograd node returns could not be written to.
        plain = [it if _compat.base_of(it) is None else it.detach() for it in results[self.plain]]
        return self.forms.build(results[self.numbers], plain, known)


@dataclasses.dataclass(eq=False)
class Part:
    """Outputs whose histories meet, and which one autograd node stands for. Tensors go by their positions."""

    forward: Any
    """The `Flattening`."""
    inputs: list[int]
    outputs: list[int]
    memory: set[int]
    """The storages that eager saves, and those that a budget has the backward read."""
    owned: list[bool]
    """For each tensor that the whole forward saves, whether it is for this part."""
    saved: Values
    watched: Sequence[int] = ()
    """The tensors in `memory`, which the caller may not overwrite."""
    recompute: Block = dataclasses.field(init=False)
    """From what is saved to what eager saves."""
    compiled: Any = None

    @property
    def is_freed(self) -> bool:
        """Whether a second pass needs `retain_graph`."""
        return any(self.owned) or self.saved.plain.stop > self.saved.plain.start

    def gradients(self, numbers: Any, plain: Any, saved_numbers: Any, saved: Any, tangents: Any, inputs: Any) -> Any:
        """The backward. It has `inputs` only under `create_graph`.

        The forward runs again, untraced, to make autograd's nodes. Those get the tensors that the real one saved.
        """
        forward, backward, is_real = self.forward, Ambient.now(), not isinstance(plain[0], FakeTensor)
        cut = [*saved_numbers, *saved]
        saved = self.recompute(*cut[len(cut) - len(self.recompute.inputs) :])
        tensors, attributes = self.saved.forms.build(saved_numbers, saved, list(plain))
        for node in _compat.traced_nodes():
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        values = dict(zip(itertools.compress(itertools.count(), self.owned), tensors, strict=True))
        # A second derivative reads them too, so they are among what this function saves.
        keep, fetch = (inputs and _compat.saving_hooks(False)) or (lambda it: it, lambda it: it)
        kept = {at: keep(tensor) for at, tensor in values.items()}
        known: list[Tensor] = []
        changes = zip(plain, forward.written, forward.needs_grad, strict=True)
        copies = [it.clone() if written else it.detach() if needs_grad else it for it, written, needs_grad in changes]
        args = forward.forms.build(numbers, copies, known, requires_grad=True)
        # The hooks of a real tensor are for the caller's pass alone.
        inputs = [it.view_as(it) if is_real else it for it in inputs]
        instead = {id(known[at]): tensor for at, tensor in zip(self.inputs, inputs, strict=False)}
        args, known = pytree.tree_map(lambda it: instead.get(id(it), it), (args, known))
        packed: list[bool] = []

        def pack(tensor: Tensor) -> int:
            real = values.get(len(packed), tensor)
            packed.append(real.dtype == tensor.dtype and (real.is_nested or real.shape == tensor.shape))
            return len(packed) - 1

        def unpack(at: int) -> Any:
            if at not in kept:
                raise RuntimeError("a tensor that autograd has saved has been modified by an inplace operation")
            return fetch(kept[at])

        with contextlib.ExitStack() as stack:
            stack.callback(backward.install)
            stack.enter_context(_compat.without_modes() if is_real else _compat.untraced())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
            stack.enter_context(torch.random.fork_rng({it.device for it in plain if it.is_cuda}, is_real))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(forward.default_dtype)
            forward.ambient.install()
            _core.flatten(forward.whole(*args), known)
            # Still untraced, since asking a written view for its node makes the view again.
            context_tensors([known[at] for at in self.outputs], attributes)
        if len(packed) != len(self.owned) or not all(packed):
            raise RuntimeError("firesteel: a tensor subclass has not saved the same tensors for the same arguments")
        ends = [known[at] for at, tangent in zip(self.outputs, tangents, strict=True) if tangent is not None]
        sources, given = [known[at] for at in self.inputs], tensors_in(tangents)
        return torch.autograd.grad(ends, sources, given, create_graph=bool(inputs), allow_unused=True)


def context_tensors(outputs: list[Tensor], instead: Sequence[Tensor] = ()) -> list[Tensor]:
    """The tensors that `autograd.Function`s behind `outputs` keep on their contexts. Puts others there, if given."""
    nodes = {*(output.grad_fn for output in outputs), *(node for node, _ in edges_behind(outputs))}
    contexts = [vars(it) for it in sorted((it for it in nodes if hasattr(it, "__dict__")), key=_compat.node_number)]
    others = iter(instead)
    for context in contexts if instead else ():
        context.update(pytree.tree_map_only(Tensor, lambda _: next(others), context))
    return tensors_in(pytree.tree_leaves(contexts))
