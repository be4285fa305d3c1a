"""Knows which slot each fake tensor is, and whether gradients flow through it.

Autograd marks a result only after the recorder has returned it, so whether a tensor requires grad is read when it is
first used. A result that is never used therefore needs no derivative.
"""

from __future__ import annotations

import enum
from typing import Any

import torch

from firesteel import _compat
from firesteel._compat import FakeTensor, FakeTensorMode, aten
from firesteel._core import Unsupported
from firesteel._record.operators import Operator
from firesteel._record.trace import (
    Compute,
    NeedsEager,
    NotCompiled,
    Recording,
    Slot,
    SourceLine,
    View,
    Write,
    slots_in,
    tensors_in,
)

# Autograd does not see the calls by which conjugate, negative and zero tensors are made real beneath it. Their results
# pass gradients on without saying so.
_ALWAYS_DIFFERENTIABLE = {
    aten.clone.default,
    _compat.TO_COPY,
    aten.expand.default,
    aten.neg.default,
    aten.mul.Tensor,
}


class Origin(enum.Enum):
    """How a tensor was made, as far as autograd is concerned."""

    DETACH = enum.auto()
    VIEW = enum.auto()
    RESULT = enum.auto()
    CUSTOM_RESULT = enum.auto()
    """Of a custom operator, which runs with gradients off and gets its history afterwards."""
    UNFOLLOWED_VIEW = enum.auto()
    UNFOLLOWED_RESULT = enum.auto()


class _Tracked:
    """What the recorder knows of a tensor. The tensor holds it: a reference the other way makes autograd detach."""

    __slots__ = ("detached", "had_grad", "is_disguised", "line", "origin", "slot")

    def __init__(self, slot: Slot, line: SourceLine | None, origin: Origin | None, detached: Slot | None) -> None:
        self.slot, self.line = slot, line
        self.origin = origin
        """Until its first use: how it was made."""
        self.detached = detached
        """Until its first use: what it is a `detach` of."""
        self.had_grad = False
        self.is_disguised = False
        """Whether its slot is a view although the tensor is none, because its metadata was changed in place."""


class Tracker:
    def __init__(self, fake_mode: FakeTensorMode, symbolic: bool) -> None:
        super().__init__()
        self.fake_mode, self.symbolic = fake_mode, symbolic
        self.recording = Recording()
        self.literals: list[tuple[torch.Tensor, Slot]] = []
        """Real tensors that the program reads. They are extra arguments."""
        self.line: SourceLine | None = None
        self.checkpointed = False
        self.carriers: set[Slot] = set()
        """The results of `_ALWAYS_DIFFERENTIABLE` operators that pass gradients, in the current step of the program."""
        self._key = f"firesteel_{id(self)}"
        self._arguments: set[int] = set()
        self._captured: dict[int, torch.Tensor] = {}
        self._last_written_by: dict[Slot, Compute] = {}

    def track(
        self, tensor: torch.Tensor, slot: Slot, origin: Origin | None = None, detached: Slot | None = None
    ) -> Slot:
        tensor.__dict__[self._key] = _Tracked(slot, self.line, origin, detached)
        return slot

    def add_argument(self, tensor: torch.Tensor) -> Slot:
        slot = self.track(tensor, self.new_slot(tensor))
        slot.requires_grad, slot.aliased = tensor.requires_grad, True
        tensor.__dict__[self._key].had_grad = tensor.requires_grad
        self._arguments.add(id(tensor))
        return slot

    def is_state(self, tensor: torch.Tensor) -> bool:
        """Whether it is an argument that gets no gradient, such as a buffer of a module."""
        return id(tensor) in self._arguments and not tensor.requires_grad

    def knows(self, tensor: torch.Tensor) -> bool:
        return self._key in tensor.__dict__

    def new_slot(self, tensor: torch.Tensor, view_of: Slot | None = None) -> Slot:
        if tensor.is_nested or tensor.is_quantized:
            raise Unsupported("nested and quantized tensors are not compiled")
        return Slot(tensor, view_of)

    def empty_like(self, slot: Slot) -> torch.Tensor:
        """A fake tensor of the slot's type that no recorder knows."""
        return _compat.empty_fake(self.fake_mode, slot.dtype, slot.device, slot.sizes, slot.strides)

    def capture(self, real: torch.Tensor) -> torch.Tensor:
        """The fake for a real tensor that the program holds."""
        if id(real) not in self._captured:
            with _compat.without_modes():
                fake = self._captured[id(real)] = self.fake_mode.from_tensor(real, static_shapes=True)
            self.literals.append((real, self.add_argument(fake)))
        return self._captured[id(real)]

    def use(self, tensor: torch.Tensor) -> Slot:
        tracked: _Tracked | None = tensor.__dict__.get(self._key)
        if tracked is None:
            raise Unsupported(f"a tensor on the device {tensor.device} comes from no operator that is compiled")
        has_grad = tensor.requires_grad
        if tracked.origin is not None:
            self._settle(tensor, tracked, has_grad)
        elif tracked.had_grad and not has_grad:
            # Neither `detach_` nor `requires_grad_` reaches the dispatcher.
            raise NotCompiled("a tensor's history is dropped where Dynamo does not see it", self.line)
        if has_grad and _compat.has_hooks(tensor):
            raise Unsupported("a tensor hook is registered where Dynamo does not see it")
        tracked.had_grad = has_grad
        return tracked.slot

    def is_fresh(self, tensor: torch.Tensor) -> bool:
        """Whether it is a result that nothing has used yet, so that its history is still open."""
        tracked: _Tracked | None = tensor.__dict__.get(self._key)
        return tracked is not None and tracked.origin is not None

    def _settle(self, tensor: torch.Tensor, tracked: _Tracked, has_grad: bool) -> None:
        origin, tracked.origin = tracked.origin, None
        if origin is Origin.DETACH:
            assert tracked.detached is not None
            # Autograd saves a result by detaching it, and gives it its history back when it is needed.
            restored = has_grad and tensor.grad_fn is not None
            if restored:
                tracked.slot = tracked.detached
            else:
                self.emit_detach(tracked.detached, tracked.slot, tracked.line)
        elif not has_grad:
            tracked.slot.requires_grad = tracked.slot in self.carriers
        elif origin is Origin.VIEW:
            tracked.slot.requires_grad = True
        elif not _compat.is_spoiled_view(tensor) and tensor.grad_fn is not None:
            if origin is not Origin.RESULT and _compat.made_by_python_function(tensor):
                raise Unsupported("an autograd.Function is applied where Dynamo does not see it")
            if origin is Origin.UNFOLLOWED_RESULT:
                raise Unsupported(f"the gradient of {tensor.grad_fn.name()} takes a path that cannot be recorded")
            tracked.slot.requires_grad = origin is not Origin.UNFOLLOWED_VIEW

    def needs_grad(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad or tensor.__dict__[self._key].slot in self.carriers

    def is_followed(self, values: list[Any]) -> bool:
        """Whether gradients pass through a call with these arguments."""
        return torch.is_grad_enabled() and any(map(self.needs_grad, tensors_in(values)))

    def add_result(self, operator: Operator, tensor: torch.Tensor, origin: Origin, view_of: Slot | None = None) -> Slot:
        slot = self.track(tensor, self.new_slot(tensor, view_of), origin)
        if operator.op in _ALWAYS_DIFFERENTIABLE and origin in (Origin.VIEW, Origin.RESULT) and slot.is_inexact:
            self.carriers.add(slot)
        return slot

    def replace(self, tensor: torch.Tensor, slot: Slot) -> None:
        """From now on `tensor` is `slot`, a result that autograd is about to give a history."""
        self.track(tensor, slot, Origin.RESULT)

    def emit_detach(self, source: Slot, result: Slot, line: SourceLine | None = None) -> Slot:
        self.recording.statements.append(View("aten.detach.default", [source], [result], line or self.line, False))
        return result

    def note_data(self, tensor: torch.Tensor) -> None:
        """`tensor` was just made by `.data`, which the dispatcher shows as a `detach`. It has its own version."""
        tracked: _Tracked | None = tensor.__dict__.get(self._key)
        if tracked and tracked.origin is Origin.DETACH:
            tracked.origin = None
            tracked.slot.data_view = View("aten.data.default", [tracked.detached], [tracked.slot], self.line, False)
            self.recording.statements.append(tracked.slot.data_view)

    def check_returnable(self, tensor: torch.Tensor) -> None:
        """Raises if the view that is rebuilt for the caller, after all writes, could be told from eager's tensor."""
        tracked: _Tracked = tensor.__dict__[self._key]
        if tracked.is_disguised or (tracked.line and self._may_be_spoiled(tensor, tracked.slot)):
            raise NeedsEager("a returned tensor whose standing as a view has changed is not compiled", tracked.line)

    def _may_be_spoiled(self, tensor: torch.Tensor, slot: Slot) -> bool:
        if not (tensor.requires_grad and _compat.has_own_history(tensor)):
            return _compat.is_spoiled_view(tensor)
        # Two arguments may share a version counter, which their fakes do not.
        arguments = slots_in(self.recording.arguments)
        owners = arguments if slot.owner in arguments else []
        for statement in reversed(self.recording.statements):
            if isinstance(statement, View) and slot in slots_in(statement.results):
                break
            if isinstance(statement, Write) and statement.target.owner in owners:
                return True
        return _compat.is_spoiled_view(tensor)

    def retrack(self, tensor: torch.Tensor, old: Slot, new: Slot) -> None:
        """An operator has changed the metadata of `tensor` in place, and is about to move its version."""
        self.track(tensor, new)
        tensor.__dict__[self._key].had_grad = tensor.requires_grad
        # A slot with memory of its own counts from zero.
        for slot in [old, *[new] * (_compat.version_of(tensor) + 1 if new.base is None else 0)]:
            self.recording.statements.append(Write(slot, slot, self.line, tracked=False, counted=True))
        is_view = _compat.base_of(tensor) is not None
        tensor.__dict__[self._key].is_disguised = bool(new.base) and not is_view and id(tensor) not in self._arguments

    def writes_older_memory(self, start: int) -> bool:
        """Whether the statements from `start` on write to a tensor that they did not make."""
        statements = self.recording.statements[start:]
        made = {slot for done in statements if isinstance(done, Compute) for slot in slots_in(done.results)}
        return any(isinstance(done, Write) and done.target.owner not in made for done in statements)

    def convert(self, value: Any) -> Any:
        """`value` with slots in place of its tensors."""
        if isinstance(value, torch.Tensor):
            return self.use(value)
        if isinstance(value, (list, tuple)):
            return [self.convert(item) for item in value]
        if isinstance(value, torch.UntypedStorage):
            raise Unsupported("operators on storages are not compiled")
        return value

    def as_fake(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if isinstance(value, FakeTensor) else self.capture(value)
        return [self.as_fake(item) for item in value] if isinstance(value, list) else value

    def detach(self, tensor: torch.Tensor) -> torch.Tensor:
        tracked: _Tracked = tensor.__dict__[self._key]
        unused = tracked.origin is Origin.DETACH and not tensor.requires_grad
        source = tracked.detached if unused else self.use(tensor)
        result: torch.Tensor = aten.detach.default(tensor)
        self.track(result, Slot(result, tracked.slot), Origin.DETACH, source)
        return result

    def keep(self, outputs: Any) -> None:
        """Marks the end of a checkpointed region, whose outputs are saved as any others."""
        for tensor in tensors_in(outputs):
            if self.knows(tensor) and (statement := self._last_written_by.get(self.use(tensor).owner)):
                statement.checkpointed = False

    def emit(self, statement: Compute) -> Compute:
        statement.checkpointed = self.checkpointed
        if self.checkpointed:
            self._last_written_by.update(dict.fromkeys(slots_in(statement.results), statement))
        self.recording.statements.append(statement)
        return statement

    def emit_write(self, write: Write) -> None:
        if statement := self._last_written_by.get(write.source):
            self._last_written_by[write.target.owner] = statement
        self.recording.statements.append(write)
