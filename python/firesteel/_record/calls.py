"""Writes down the operators that make a view or a new tensor, or that change which memory a tensor shows."""

from __future__ import annotations

from typing import Any

import torch

from firesteel import _compat
from firesteel._compat import FakeTensorMode, aten
from firesteel._record.operators import Operator, describe
from firesteel._record.scalars import SYMBOLIC, Origins
from firesteel._record.trace import Compute, NeedsEager, Slot, View, leaves, slots_in, tensors_in
from firesteel._record.tracker import Origin, Tracker

_KEEP_OFFSET = {getattr(aten, f"{view}_scatter").default for view in ("select", "slice", "diagonal", "as_strided")}


class CallRecorder(Tracker):
    def __init__(self, fake_mode: FakeTensorMode, origins: Origins | None, symbolic: bool) -> None:
        super().__init__(fake_mode, symbolic)
        self.origins = origins or Origins()
        self.calls: dict[Compute, tuple[Operator, list[bool]]] = {}
        """For each statement that gradients may pass: its operator, and which of its operands require grad."""

    def _view(self, operator: Operator, values: list[Any], recorded: list[Any], result: Any) -> None:
        if operator.is_dual_view:
            operator, recorded = describe(aten.alias.default), recorded[:1]
        operands, grad_enabled = tensors_in(values), torch.is_grad_enabled()
        origin = Origin.VIEW if self.is_followed(operands[:1]) else Origin.UNFOLLOWED_VIEW
        base = slots_in(recorded)[0]
        views = [view for view in tensors_in(result) if view is not operands[0]]
        if views:
            results = [self.add_result(operator, view, origin, base) for view in views]
            self.recording.statements.append(View(operator.name, recorded, results, self.line, grad_enabled))
            if self.symbolic and operator.op in (aten.slice.Tensor, aten.select.int):
                self.origins.define_window(recorded, results[0])

    def _rebind(self, operator: Operator, values: list[Any], recorded: list[Any]) -> None:
        """An operator has changed which memory its first argument shows."""
        tensor, old = values[0], recorded[0]
        name = operator.op.overloadpacket.__name__
        if tensor.requires_grad and not torch.is_grad_enabled():
            # Its history stays, and goes on taking gradients in the old shape.
            raise NeedsEager(f"{operator.name} without grad, of a tensor that requires grad, is not compiled")
        if name in ("resize_", "resize_as_"):
            slot = self._resized(tensor, old)
        elif name in ("set_", "shallow_copy_data_") and len(recorded) == 2 and not old.requires_grad:
            slot = self.emit_detach(recorded[1], self.new_slot(tensor, recorded[1]))
        elif operator.twin and operator.twin.is_view:
            is_alone = not old.aliased and name != "as_strided_"
            slot = self.new_slot(tensor, old)
            slot.requires_grad = tensor.requires_grad
            self.recording.statements.append(View(operator.twin.name, recorded, [slot], self.line, True))
            if is_alone:
                # To the caller it is no view, so it gets memory of its own.
                view, slot = slot, self.new_slot(tensor)
                slot.requires_grad = view.requires_grad
                copy = self.emit(Compute("aten.clone.default", [view, None], [slot], self.line))
                if view.requires_grad:
                    self.calls[copy] = describe(aten.clone.default), [True]
        else:
            raise NeedsEager(f"{operator.name} is not compiled")
        if name == "shallow_copy_data_" or (name.startswith("resize") and tensor.shape == old.sizes):
            self.track(tensor, slot)
        else:
            self.retrack(tensor, old, slot)

    def _resized(self, tensor: torch.Tensor, old: Slot) -> Slot:
        if tensor.shape == old.sizes and tensor.stride() == old.strides:
            return old
        if old.sizes.numel() == 0 and old.base is None:
            slot = self.new_slot(tensor)
            args = [list(slot.sizes), list(slot.strides), slot.dtype, None, slot.device, None]
            self.emit(Compute("aten.empty_strided.default", args, [slot], self.line))
            return slot
        if tensor.numel() > old.sizes.numel():
            raise NeedsEager("a resize that grows a tensor is not compiled")
        slot = self.new_slot(tensor, old)
        args = [old, list(slot.sizes), list(slot.strides), None]
        self.recording.statements.append(View("aten.as_strided.default", args, [slot], self.line, True))
        return slot

    def _compute(self, operator: Operator, values: list[Any], recorded: list[Any], result: Any) -> Any:
        moved = _at_offset_of(values[0], result) if operator.op in _KEEP_OFFSET else result
        result = self._own(result) if moved is result else moved
        outcomes = self._outcomes(operator, values, leaves(result) if operator.has_results else [])
        is_query = operator.is_aten and operator.has_results and not any(outcomes)
        if operator.op is _compat.ZERO_TENSOR:
            # Kernels cannot read the real thing, which has no memory.
            self.calls[self.emit(Compute("aten.zeros.default", recorded, outcomes, self.line))] = operator, []
        elif not is_query:
            self._emit_call(operator, values, recorded, outcomes)
        return result

    def _own(self, result: Any) -> Any:
        """A fake kernel may return an operand, or a view, where the real one returns memory of its own."""
        if isinstance(result, (list, tuple)):
            return type(result)(self._own(item) for item in result)
        if not isinstance(result, torch.Tensor) or result.layout is not torch.strided:
            return result
        offset = result.storage_offset()
        # Some, such as that of padding, also copy `requires_grad`, which is autograd's to decide.
        is_fresh = not (self.knows(result) or result.requires_grad) and isinstance(offset, int) and not offset
        return result if is_fresh else torch.empty_like(result)

    def _outcomes(self, operator: Operator, values: list[Any], results: list[Any]) -> list[Any]:
        if operator.is_ours or not operator.is_aten:
            origin = Origin.CUSTOM_RESULT
        elif self.is_followed(values) or operator.op is _compat.ZERO_TENSOR:
            origin = Origin.RESULT
        else:
            origin = Origin.UNFOLLOWED_RESULT
        outcomes: list[Any] = []
        for result in results:
            if isinstance(result, torch.Tensor):
                outcomes.append(self.add_result(operator, result, origin))
            elif (
                isinstance(result, SYMBOLIC)
                and operator.reads_data
                and _compat.hint(result) is None
                and not self.origins.of(result)
            ):
                outcomes.append(self.origins.bind(result))
            else:
                outcomes.append(None)
        return outcomes

    def _emit_call(self, operator: Operator, values: list[Any], recorded: list[Any], outcomes: list[Any]) -> Compute:
        binds = any(outcome and not isinstance(outcome, Slot) for outcome in outcomes)
        if operator.reads_data:
            binds |= self.origins.bind_sizes(slots_in(outcomes))
        self.symbolic |= binds
        ordered = binds or not operator.is_aten or not outcomes or operator.draws(values)
        statement = self.emit(Compute(operator.name, recorded, outcomes, self.line, ordered))
        statement.grad_enabled = operator.is_custom and torch.is_grad_enabled()
        needs_grad = [self.needs_grad(tensor) for tensor in tensors_in(values)]
        if any(needs_grad):
            self.calls[statement] = operator, needs_grad
        return statement


def _at_offset_of(operand: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The real kernel copies its operand's storage, and so keeps its offset. The fake one keeps only the strides."""
    offset = operand.storage_offset()
    if offset == 0 or operand.numel() == 0 or result.stride() != operand.stride():
        return result
    last = sum((size - 1) * stride for size, stride in zip(result.shape, result.stride(), strict=True))
    return result.new_empty(offset + last + 1).as_strided(result.shape, result.stride(), offset)
