"""Watches the ATen operators that a program runs on fake tensors, and writes them down as a `Recording`.

The recorder sits below autograd, autocast and `torch.func`, so those have been applied to what it sees. Autograd marks
a result only after the recorder has returned it, so whether a tensor requires grad is read when it is first used.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from firesteel import _torch
from firesteel._core import Unsupported
from firesteel._layouts import run_on_fakes
from firesteel._operators import Operator, describe
from firesteel._scalars import SYMBOLIC, Formula, Origins
from firesteel._torch import FakeTensor, FakeTensorMode, OpOverload, aten
from firesteel._trace import Compute, Recording, Slot, SourceLine, View, Write, leaves, slots_in, tensors_in

T = TypeVar("T")

_DEVICE = torch.ops.prim.device.default
# A formula with more operations than this is computed once and named, or one that reuses its parts grows exponentially.
_HEAVIEST_FORMULA = 64


# Autograd does not see the calls by which conjugate, negative and zero tensors are made real beneath it. Their results
# pass gradients on without saying so.
_ALWAYS_DIFFERENTIABLE = {
    aten.clone.default,
    _torch.TO_COPY,
    aten.expand.default,
    aten.neg.default,
    aten.mul.Tensor,
}


class _Origin(enum.Enum):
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

    __slots__ = ("detached", "had_grad", "origin", "slot")

    def __init__(self, slot: Slot, origin: _Origin | None, detached: Slot | None = None) -> None:
        self.slot = slot
        self.origin = origin
        """Until its first use: how it was made."""
        self.detached = detached
        """Until its first use: what it is a `detach` of."""
        self.had_grad = False


class Recorder(_torch.DispatchMode):
    def __init__(self, fake_mode: FakeTensorMode, origins: Origins | None = None, symbolic: bool = False) -> None:
        super().__init__()
        self.fake_mode, self.origins, self.symbolic = fake_mode, origins or Origins(), symbolic
        self.recording = Recording()
        self.literals: list[tuple[torch.Tensor, Slot]] = []
        """Real tensors that the program reads. They are extra arguments."""
        self.line: SourceLine | None = None
        self.checkpointed = False
        self.calls: dict[Compute, tuple[Operator, list[bool]]] = {}
        """For each statement that gradients may pass: its operator, and which of its operands require grad."""
        self.deferred: list[Callable[[], None]] = []
        """Work that waits until it is known which results are used."""
        self._carriers: set[Slot] = set()
        """The results of `_ALWAYS_DIFFERENTIABLE` operators that pass gradients, in the current step of the program."""
        self._key = f"firesteel_{id(self)}"
        self._captured: dict[int, torch.Tensor] = {}
        self._last_written_by: dict[Slot, Compute] = {}

    @staticmethod
    def current() -> Recorder | None:
        mode = _torch.current_mode()
        return mode if isinstance(mode, Recorder) else None

    def nested(self) -> Recorder:
        """A recorder for a region that shares this one's symbols."""
        return Recorder(self.fake_mode, self.origins, self.symbolic)

    # Tensors

    def track(
        self, tensor: torch.Tensor, slot: Slot, origin: _Origin | None = None, detached: Slot | None = None
    ) -> Slot:
        tensor.__dict__[self._key] = _Tracked(slot, origin, detached)
        return slot

    def add_argument(self, tensor: torch.Tensor) -> Slot:
        slot = self.track(tensor, self.new_slot(tensor))
        slot.requires_grad = tensor.requires_grad
        return slot

    def knows(self, tensor: torch.Tensor) -> bool:
        return self._key in tensor.__dict__

    def new_slot(self, tensor: torch.Tensor, view_of: Slot | None = None) -> Slot:
        if tensor.is_nested or tensor.is_quantized:
            raise Unsupported("nested and quantized tensors are not compiled")
        slot = Slot(tensor, view_of)
        if self.symbolic:
            for size in slot.sizes:
                # Sizes 0 and 1 change what broadcasts and what is dense, so each gets a guard and its own compile.
                if isinstance(size, torch.SymInt) and _torch.hint(size) in (0, 1):
                    bool(size == _torch.hint(size))
        return slot

    def empty_like(self, slot: Slot) -> torch.Tensor:
        """A fake tensor of the slot's type that no recorder knows."""
        return _torch.empty_fake(self.fake_mode, slot.dtype, slot.device, slot.sizes, slot.strides)

    def capture(self, real: torch.Tensor) -> torch.Tensor:
        """The fake for a real tensor that the program holds."""
        if id(real) not in self._captured:
            with _torch.without_modes():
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
            # `detach_` never reaches the dispatcher.
            tracked.slot = self._emit_detach(tracked.slot, self.new_slot(tensor, tracked.slot))
        if has_grad and _torch.has_hooks(tensor):
            raise Unsupported("a tensor hook is registered where Dynamo does not see it")
        tracked.had_grad = has_grad
        return tracked.slot

    def _settle(self, tensor: torch.Tensor, tracked: _Tracked, has_grad: bool) -> None:
        origin, tracked.origin = tracked.origin, None
        if origin is _Origin.DETACH:
            assert tracked.detached is not None
            # Autograd saves a result by detaching it, and gives it its history back when it is needed.
            restored = has_grad and tensor.grad_fn is not None
            tracked.slot = tracked.detached if restored else self._emit_detach(tracked.detached, tracked.slot)
        elif not has_grad:
            tracked.slot.requires_grad = tracked.slot in self._carriers
        elif origin is _Origin.VIEW:
            tracked.slot.requires_grad = True
        elif tensor.grad_fn is not None:
            if origin is not _Origin.RESULT and _torch.made_by_python_function(tensor):
                raise Unsupported("an autograd.Function is applied where Dynamo does not see it")
            if origin is _Origin.UNFOLLOWED_RESULT:
                raise Unsupported(f"the gradient of {tensor.grad_fn.name()} takes a path that cannot be recorded")
            tracked.slot.requires_grad = origin is not _Origin.UNFOLLOWED_VIEW

    def _needs_grad(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad or tensor.__dict__[self._key].slot in self._carriers

    def _is_followed(self, values: list[Any]) -> bool:
        """Whether gradients pass through a call with these arguments."""
        return torch.is_grad_enabled() and any(map(self._needs_grad, tensors_in(values)))

    def _add_result(
        self, operator: Operator, tensor: torch.Tensor, origin: _Origin, view_of: Slot | None = None
    ) -> Slot:
        slot = self.track(tensor, self.new_slot(tensor, view_of), origin)
        if operator.op in _ALWAYS_DIFFERENTIABLE and origin in (_Origin.VIEW, _Origin.RESULT) and slot.is_inexact:
            self._carriers.add(slot)
        return slot

    def replace(self, tensor: torch.Tensor, slot: Slot) -> None:
        """From now on `tensor` is `slot`, a result that autograd is about to give a history."""
        self.track(tensor, slot, _Origin.RESULT)

    def _emit_detach(self, source: Slot, result: Slot) -> Slot:
        self.recording.statements.append(View("aten.detach.default", [source], [result], self.line, False))
        return result

    def convert(self, value: Any) -> Any:
        """`value` with slots in place of its tensors."""
        if isinstance(value, torch.Tensor):
            return self.use(value)
        if isinstance(value, (list, tuple)):
            return [self.convert(item) for item in value]
        if isinstance(value, torch.UntypedStorage):
            raise Unsupported("operators on storages are not compiled")
        return value

    def _fake(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if isinstance(value, FakeTensor) else self.capture(value)
        return [self._fake(item) for item in value] if isinstance(value, list) else value

    # What the interpreter reports

    def attempt(self, step: Callable[[], T]) -> T:
        """Runs a step of the program with eager's own composite operators if they keep sizes symbolic.

        PyTorch's Python versions of them all do, but some differ from eager: in what they draw, alias or round.
        """
        self._carriers.clear()
        if not self.symbolic:
            return step()
        statements = self.recording.statements
        start = len(statements)

        def can_repeat() -> bool:
            return not any(isinstance(done, Write) or getattr(done, "ordered", False) for done in statements[start:])

        try:
            with _torch.refusing_to_specialize(self.fake_mode, can_repeat):
                return step()
        except RuntimeError as error:
            if isinstance(error, Unsupported) or not can_repeat():
                raise
        with _torch.python_dispatcher():
            return step()

    def note_scalar(self, function: object, operands: Sequence[Any], result: Any) -> None:
        formula = self.origins.note(function, operands, result)
        if formula is not None and formula.weight > _HEAVIEST_FORMULA:
            self._name(formula)

    def _name(self, formula: Formula) -> None:
        dtype = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}.get(type(formula.number), torch.bool)
        cpu = torch.device("cpu")
        slot = Slot(_torch.empty_fake(self.fake_mode, dtype, cpu, (), ()))
        self.recording.statements += [
            Compute("aten.full.default", [[], formula, dtype, None, cpu, None], [slot], self.line),
            Compute(_torch.ITEM, [slot], [self.origins.bind(formula.number)], self.line, ordered=True),
        ]

    def read_number(self, tensor: torch.Tensor, number: Any) -> Any:
        """Records that `tensor.item()` gives the symbolic `number`."""
        if not self.origins.of(number):
            results = [self.origins.bind(number)]
            self.recording.statements.append(Compute(_torch.ITEM, [self.use(tensor)], results, self.line, ordered=True))
        return number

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

    # Operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].device
        if not isinstance(func, OpOverload):
            raise Unsupported(f"the higher-order operator {func} is not compiled")
        if self.symbolic:
            with _torch.python_dispatcher():
                return self.dispatch(describe(func), args, kwargs or {})
        return self.dispatch(describe(func), args, kwargs or {})

    def dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op = operator.op
        if op is aten.detach.default and self.knows(args[0]):
            return self._detach(args[0])
        if op is aten.lift_fresh.default or op is aten.lift_fresh_copy.default:
            return self._literal(args[0])
        if op is aten._conj.default and isinstance(args[0], complex):
            # The gradient of `z * 2j` conjugates a Python number.
            with self:
                return torch.full((), args[0].conjugate(), dtype=torch.complex128)
        if op is _torch.ASSERT_SCALAR:
            return self._assert(*operator.bind(args, kwargs))
        if op.namespace == "streams":
            raise Unsupported("a change of CUDA stream is not compiled")
        if operator.composite and torch.is_inference_mode_enabled():
            with self:
                return operator.composite(*args, **kwargs)
        args, kwargs = self._fake(list(args)), {name: self._fake(value) for name, value in kwargs.items()}
        values = operator.bind(args, kwargs)
        if op is aten.bernoulli_.float and _draws_through_a_mask(args[0]):
            with self:
                return args[0].copy_(torch.empty_like(args[0], dtype=torch.bool).bernoulli_(*args[1:], **kwargs))
        if self._is_bookkeeping(operator, values):
            return op(*args, **kwargs)
        recorded = self.convert(values)
        result = run_on_fakes(operator, values)
        if operator.changes_metadata or op.name() == "aten::shallow_copy_data_":
            self._rebind(operator, values, recorded)
        elif operator.is_view:
            self._view(operator, values, recorded, result)
        elif operator.written or operator.hides_writes:
            self._overwrite(operator, values, recorded, result)
        else:
            return self._compute(operator, values, recorded, result)
        return result

    def _is_bookkeeping(self, operator: Operator, values: list[Any]) -> bool:
        """Autograd takes a written argument from its base again, and finds the type of a zero on the meta device."""
        operands = tensors_in(values)
        if operator.is_view and not self.knows(operands[0]):
            return True
        devices = [value for value in values if isinstance(value, torch.device)] or [t.device for t in operands[:1]]
        return any(device.type == "meta" for device in devices)

    def _assert(self, condition: Any, message: str) -> None:
        if condition is not True:
            self.emit(Compute(str(_torch.ASSERT_SCALAR), [condition, message], [], self.line, ordered=True))
        if isinstance(condition, torch.SymBool):
            _torch.assume(condition)

    def _detach(self, tensor: torch.Tensor) -> torch.Tensor:
        tracked: _Tracked = tensor.__dict__[self._key]
        unused = tracked.origin is _Origin.DETACH and not tensor.requires_grad
        source = tracked.detached if unused else self.use(tensor)
        result: torch.Tensor = aten.detach.default(tensor)
        self.track(result, Slot(result, tracked.slot), _Origin.DETACH, source)
        return result

    def _literal(self, literal: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(data)`, which is a new tensor on every call."""
        if isinstance(literal, FakeTensor):
            return literal
        result: torch.Tensor = aten.lift_fresh.default(literal)
        slot = self.track(result, self.new_slot(result), _Origin.UNFOLLOWED_RESULT)
        with _torch.without_modes():
            number = literal.item() if literal.numel() == 1 and literal.is_cpu else None
        if number is not None and literal.dtype is not torch.uint64:
            args = [list(slot.sizes), number, slot.dtype, None, slot.device, None]
            self.emit(Compute("aten.full.default", args, [slot], self.line))
        else:
            source = self.new_slot(result)
            self.literals.append((literal, source))
            self.emit(Compute("aten.clone.default", [source, None], [slot], self.line))
        return result

    def _view(self, operator: Operator, values: list[Any], recorded: list[Any], result: Any) -> None:
        if operator.is_dual_view:
            operator, recorded = describe(aten.alias.default), recorded[:1]
        operands, grad_enabled = tensors_in(values), torch.is_grad_enabled()
        origin = _Origin.VIEW if self._is_followed(operands[:1]) else _Origin.UNFOLLOWED_VIEW
        base = slots_in(recorded)[0]
        views = [view for view in tensors_in(result) if view is not operands[0]]
        if views:
            results = [self._add_result(operator, view, origin, base) for view in views]
            self.recording.statements.append(View(operator.name, recorded, results, self.line, grad_enabled))
            if self.symbolic and operator.op in (aten.slice.Tensor, aten.select.int):
                self.origins.define_window(recorded, results[0])

    def _rebind(self, operator: Operator, values: list[Any], recorded: list[Any]) -> None:
        """An operator has changed which memory its first argument shows."""
        tensor, old = values[0], recorded[0]
        name = operator.op.overloadpacket.__name__
        if name in ("resize_", "resize_as_"):
            slot = self._resized(tensor, old)
        elif name in ("set_", "shallow_copy_data_") and len(recorded) == 2 and not old.requires_grad:
            slot = self._emit_detach(recorded[1], self.new_slot(tensor, recorded[1]))
        elif operator.twin and operator.twin.is_view:
            slot = self.new_slot(tensor, old)
            slot.requires_grad = tensor.requires_grad
            self.recording.statements.append(View(operator.twin.name, recorded, [slot], self.line, True))
        else:
            raise Unsupported(f"{operator.name} is not compiled")
        self.track(tensor, slot)

    def _resized(self, tensor: torch.Tensor, old: Slot) -> Slot:
        if tensor.shape == old.sizes and tensor.stride() == old.strides:
            return old
        if old.sizes.numel() == 0 and old.base is None:
            slot = self.new_slot(tensor)
            args = [list(slot.sizes), list(slot.strides), slot.dtype, None, slot.device, None]
            self.emit(Compute("aten.empty_strided.default", args, [slot], self.line))
            return slot
        if tensor.numel() > old.sizes.numel():
            raise Unsupported("a resize that grows a tensor is not compiled")
        slot = self.new_slot(tensor, old)
        args = [old, list(slot.sizes), list(slot.strides), None]
        self.recording.statements.append(View("aten.as_strided.default", args, [slot], self.line, True))
        return slot

    def _compute(self, operator: Operator, values: list[Any], recorded: list[Any], result: Any) -> Any:
        result = self._own(result)
        outcomes = self._outcomes(operator, values, leaves(result) if operator.has_results else [])
        is_query = operator.is_aten and operator.has_results and not any(outcomes)
        if operator.op is _torch.ZERO_TENSOR:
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
        return torch.empty_like(result) if self.knows(result) or not isinstance(offset, int) or offset else result

    def _outcomes(self, operator: Operator, values: list[Any], results: list[Any]) -> list[Any]:
        if not operator.is_aten:
            origin = _Origin.CUSTOM_RESULT
        elif self._is_followed(values) or operator.op is _torch.ZERO_TENSOR:
            origin = _Origin.RESULT
        else:
            origin = _Origin.UNFOLLOWED_RESULT
        outcomes: list[Any] = []
        for result in results:
            if isinstance(result, torch.Tensor):
                outcomes.append(self._add_result(operator, result, origin))
            elif (
                isinstance(result, SYMBOLIC)
                and operator.reads_data
                and _torch.hint(result) is None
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
        ordered = binds or not operator.is_aten or not outcomes or _draws(operator, values)
        statement = self.emit(Compute(operator.name, recorded, outcomes, self.line, ordered))
        needs_grad = [self._needs_grad(tensor) for tensor in tensors_in(values)]
        if any(needs_grad):
            self.calls[statement] = operator, needs_grad
        return statement

    def _overwrite(self, operator: Operator, values: list[Any], recorded: list[Any], result: Any) -> None:
        written = operator.written_in(values)
        for at in written:
            if operator.parameters[at].is_out and isinstance(values[at], torch.Tensor):
                recorded[at] = self.track(values[at], self._resized(values[at], recorded[at]))
        tracked = self._is_followed(values)
        if operator.op is aten.copy_.default:
            target, source = recorded[:2]
            if not isinstance(source, Slot):
                return self._overwrite(describe(aten.fill_.Scalar), values[:2], recorded[:2], result)
            return self.emit_write(Write(target, source, self.line, tracked, target.counted, True, (source,)))
        if operator.is_foreach and _entries_interfere(recorded, written):
            for entry in range(len(values[0])):
                picked = _entry(values, entry)
                self._overwrite(operator, picked, self.convert(picked), result)
            return None
        targets = slots_in([recorded[at] for at in written])
        sources = self._emit_twin(operator, values, recorded, targets)
        if sources is None:
            sources = self._emit_on_copies(operator, values, recorded, result, written)
        exclusive = operator.is_aten and not operator.tolerates_overlap
        for entry, (target, source) in enumerate(zip(targets, sources, strict=True)):
            read = _entry(recorded, entry) if operator.is_foreach else recorded
            reads = tuple(slot for slot in slots_in(read) if slot is not target and operator.is_aten)
            # Autograd follows only the first argument of an in-place operator.
            follows = tracked and operator.is_aten and written == [0]
            source.requires_grad = follows and source.is_inexact
            self.emit_write(
                Write(target, source, self.line, follows, operator.counts_writes and target.counted, exclusive, reads)
            )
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
            values[at] = recorded[at] = targets[0].dtype
        results = tensors_in(self._own(run_on_fakes(twin, values)))
        converts = twin.is_pointwise or twin.is_foreach
        for result, target in zip(results, targets, strict=True):
            if result.dim() != len(target.sizes) or not (converts or result.dtype is target.dtype):
                return None
        sources = [self.new_slot(result) for result in results]
        self._emit_call(twin, values, recorded, list(sources))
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
        for at in written:
            first = len(slots_in(recorded[:at]))
            statement.writes += tuple(range(first, first + len(slots_in(recorded[at]))))
        return copies


def _draws(operator: Operator, values: list[Any]) -> bool:
    """Attention is tagged as random whether or not it drops anything."""
    if not operator.is_random:
        return False
    rate = dict(zip(operator.names, values, strict=True)).get("dropout_p")
    return not (isinstance(rate, float) and rate == 0)


def _draws_through_a_mask(target: torch.Tensor) -> bool:
    """On the CPU a mask of bools takes the same draws, and it is a quarter of the size for backward to save."""
    return target.device.type == "cpu" and target.is_floating_point() and target.is_contiguous()


def _entry(values: list[Any], entry: int) -> list[Any]:
    """The arguments of a `_foreach_` call, for one entry of its lists."""
    return [value[entry : entry + 1] if isinstance(value, list) else value for value in values]


def _entries_interfere(recorded: list[Any], written: list[int]) -> bool:
    """Whether one entry of a `_foreach_` call uses memory that another writes, so that their order matters."""
    if len(recorded[0]) < 2:
        return False
    entry_of = {slot.owner: entry for at in written for entry, slot in enumerate(recorded[at])}
    lists = (value if isinstance(value, list) else [value] * 2 for value in recorded)
    uses = (use for items in lists for use in enumerate(items) if isinstance(use[1], Slot))
    return any(entry_of.get(slot.owner, entry) != entry for entry, slot in uses)
