"""Writes down an operator that overwrites tensors, as a pure call followed by a `Write` to each."""

from __future__ import annotations

import functools
from typing import Any

import torch

from firesteel import _compat
from firesteel._compat import aten
from firesteel._record.calls import CallRecorder
from firesteel._record.layouts import run_on_fakes
from firesteel._record.operators import Operator, describe
from firesteel._record.scalars import SYMBOLIC
from firesteel._record.trace import NeedsEager, Slot, Write, leaves, slots_in, tensors_in


class WriteRecorder(CallRecorder):
    def _overwrite(self, operator: Operator, values: list[Any], recorded: list[Any], result: Any) -> None:
        written = operator.written_in(values)
        for at in written:
            if operator.parameters[at].is_out and isinstance(values[at], torch.Tensor):
                recorded[at] = self.track(values[at], self._resized(values[at], recorded[at]))
        tracked = self.is_followed(values)
        if tracked and any(map(_is_expanded_view, slots_in([recorded[at] for at in written]))):
            raise NeedsEager("a write to an expanded view, whose backward eager may refuse, is not compiled")
        if any(
            slot.owner.requires_grad and _repeats(slot.owner) for slot in slots_in([recorded[at] for at in written])
        ):
            raise NeedsEager("a write to an expanded argument, which changes its views' gradients, is not compiled")
        if operator.op is aten.copy_.default:
            target, source = recorded[:2]
            if not isinstance(source, Slot):
                return self._overwrite(describe(aten.fill_.Scalar), values[:2], recorded[:2], result)
            return self.emit_write(Write(target, source, self.line, tracked, True, True, (source,)))
        if operator.op is aten.zero_.default and values[0].is_complex():
            # Autograd refuses the twin of this one.
            return self._overwrite(describe(aten.fill_.Scalar), [*values, 0], [*recorded, 0], result)
        if operator.is_foreach and _entries_interfere(values, written):
            if tracked:
                raise NeedsEager(f"the gradient of {operator.name} whose entries share memory is not compiled")
            for entry in range(len(values[0])):
                picked = _entry(values, entry)
                self._overwrite(operator, picked, self.convert(picked), result)
            return None
        targets = slots_in([recorded[at] for at in written])
        if _feeds_on_its_target(operator, recorded, targets):
            raise NeedsEager(f"a call of {operator.name} that reads its own target is not compiled")
        sources = self._emit_twin(operator, values, recorded, targets)
        if sources is None:
            sources = self._emit_on_copies(operator, values, recorded, result, written)
        # Autograd follows only the first argument of an in-place operator.
        followed = set(slots_in(recorded[0])) if tracked and operator.is_aten and 0 in written else set()
        exclusive = operator.is_aten and not operator.tolerates_overlap
        for entry, (target, source) in enumerate(zip(targets, sources, strict=True)):
            read = _entry(recorded, entry) if operator.is_foreach else recorded
            reads = tuple(slot for slot in slots_in(read) if slot is not target and operator.checks_overlap)
            follows = target in followed
            source.requires_grad = follows and source.is_inexact
            self.emit_write(Write(target, source, self.line, follows, operator.counts_writes, exclusive, reads))
        return None

    def _emit_twin(
        self, operator: Operator, values: list[Any], recorded: list[Any], targets: list[Slot]
    ) -> list[Slot] | None:
        """Records the functional twin and returns its results, if they are what the operator writes."""
        twin = operator.twin
        if twin is None or twin.composite:
            return None
        count = len(twin.names)
        values, recorded = values[:count], recorded[:count]
        if "dtype" in twin.names and values[at := twin.names.index("dtype")] is None:
            # The norm of a complex tensor is real, but its `dtype` names what the operand is converted to.
            is_complex = any(tensor.is_complex() for tensor in tensors_in(values))
            values[at] = recorded[at] = None if is_complex and not targets[0].dtype.is_complex else targets[0].dtype
        results = tensors_in(self._own(run_on_fakes(twin, values)))
        converts = twin.is_pointwise or twin.is_foreach
        for result, target in zip(results, targets, strict=True):
            fits = torch.can_cast(result.dtype, target.dtype) if converts else result.dtype is target.dtype
            if result.dim() != len(target.sizes) or not fits:
                return None
        sources = [self.new_slot(result) for result in results]
        statement = self._emit_call(twin, values, recorded, list(sources))
        if statement in self.calls and not operator.derives_like_twin:
            self.calls[statement] = operator, self.calls[statement][1]
        return sources

    def _emit_on_copies(
        self, operator: Operator, values: list[Any], recorded: list[Any], result: Any, written: list[int]
    ) -> list[Slot]:
        """Records the operator itself, working on private copies of what it writes, and returns those."""
        returned = result if len(operator.fresh_results) > 1 else [result]
        fresh = [item for item, is_fresh in zip(returned, operator.fresh_results, strict=False) if is_fresh]
        copies = [self.new_slot(torch.empty_like(tensor)) for tensor in tensors_in([values[at] for at in written])]
        statement = self._emit_call(
            operator, values, recorded, [*self._outcomes(operator, values, leaves(fresh)), *copies]
        )
        target = values[0]
        if (
            operator.op is aten.normal_.default
            and target.is_cpu
            and not (target.is_contiguous() or statement in self.calls)
        ):
            statement.op, statement.args = "firesteel.call", [functools.partial(_draw_with_gaps, operator), *recorded]
            return copies
        for at in written:
            first = len(slots_in(recorded[:at]))
            statement.writes += tuple(range(first, first + len(slots_in(recorded[at]))))
        return copies


def _draw_with_gaps(operator: Operator, target: torch.Tensor, *args: Any) -> torch.Tensor:
    """The CPU draws other normal numbers for a tensor with gaps, and a private copy has none."""
    spaced = torch.empty_strided(
        target.shape, [2 * stride for stride in target.stride()], dtype=target.dtype, device="cpu"
    )
    return torch.empty_like(target).copy_(operator.run([spaced, *args]))


def _is_expanded_view(slot: Slot) -> bool:
    return _repeats(slot) and slot.base is not None


def _repeats(slot: Slot) -> bool:
    sizes = (
        size for size, stride in zip(slot.sizes, slot.strides, strict=False) if isinstance(stride, int) and not stride
    )
    return any(isinstance(size, SYMBOLIC) or size > 1 for size in sizes)


def _feeds_on_its_target(operator: Operator, recorded: list[Any], targets: list[Slot]) -> bool:
    """Unless it works element by element, such a call may read what it has written, as `mm(a, b, out=a)` does."""
    if operator.twin is None or operator.twin.is_pointwise or operator.is_foreach:
        return False
    operands = slots_in(recorded)
    return any(operands.count(target) > 1 for target in targets)


def _entry(values: list[Any], entry: int) -> list[Any]:
    """The arguments of a `_foreach_` call, for one entry of its lists."""
    return [value[entry : entry + 1] if isinstance(value, list) else value for value in values]


def _entries_interfere(values: list[Any], written: list[int]) -> bool:
    """Whether one entry of a `_foreach_` call uses memory that another writes, so that their order matters."""
    if len(values[0]) < 2:
        return False
    entry_of = {_compat.storage_id(tensor): entry for at in written for entry, tensor in enumerate(values[at])}
    lists = (value if isinstance(value, list) else [value] * 2 for value in values)
    uses = (use for items in lists for use in enumerate(items) if isinstance(use[1], torch.Tensor))
    dense = ((entry, tensor) for entry, tensor in uses if tensor.layout is torch.strided)
    return any(entry_of.get(_compat.storage_id(tensor), entry) != entry for entry, tensor in dense)
