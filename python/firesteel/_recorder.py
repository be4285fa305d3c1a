"""Watches the ATen operators that a program runs on fake tensors, and writes them down as a `Recording`.

The recorder sits below autograd, autocast and `torch.func`, so those have been applied to what it sees.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from firesteel import _torch
from firesteel._budget import policy_keeps
from firesteel._core import Unsupported
from firesteel._layouts import run_on_fakes
from firesteel._operators import Operator, describe
from firesteel._scalars import SYMBOLIC, Formula, Origins
from firesteel._torch import FakeTensor, FakeTensorMode, OpOverload, aten
from firesteel._trace import Compute, GraphLine, NeedsEager, Slot, View, Write, leaves, slots_in, tensors_in
from firesteel._tracker import Origin, Tracker

T = TypeVar("T")

_DEVICE = torch.ops.prim.device.default
_KEEP_OFFSET = {getattr(aten, f"{view}_scatter").default for view in ("select", "slice", "diagonal", "as_strided")}
_EMPTY_STRIDED = {aten.empty_strided.default, aten.new_empty_strided.default}
# A formula with more operations than this is computed once and named, or one that reuses its parts grows exponentially.
_HEAVIEST_FORMULA = 64


class Recorder(Tracker, _torch.DispatchMode):
    def __init__(self, fake_mode: FakeTensorMode, origins: Origins | None = None, symbolic: bool = False) -> None:
        super().__init__(fake_mode, symbolic)
        self.origins = origins or Origins()
        self.calls: dict[Compute, tuple[Operator, list[bool]]] = {}
        """For each statement that gradients may pass: its operator, and which of its operands require grad."""
        self.deferred: list[Callable[[], None]] = []
        """Work that waits until it is known which results are used."""
        self.is_in_transform = False
        """Whether a `torch.func` transform surrounds the current step. Below the dispatcher that does not show."""
        self.policy: Callable[..., Any] | None = None
        """That of the selective checkpoint that is being recorded."""

    @staticmethod
    def current() -> Recorder | None:
        mode = _torch.current_mode()
        return mode if isinstance(mode, Recorder) else None

    def nested(self) -> Recorder:
        """A recorder for a region that shares this one's symbols."""
        return Recorder(self.fake_mode, self.origins, self.symbolic)

    def new_slot(self, tensor: torch.Tensor, view_of: Slot | None = None) -> Slot:
        slot = super().new_slot(tensor, view_of)
        for size in slot.sizes if self.symbolic else ():
            # Sizes 0 and 1 change what broadcasts and what is dense, so each gets a guard and its own compile.
            if isinstance(size, torch.SymInt) and _torch.hint(size) in (0, 1) and size == _torch.hint(size):
                self.origins.guarded.append(size)
        return slot

    # What the interpreter reports

    def attempt(self, step: Callable[[], T]) -> T:
        """Runs a step of the program with eager's own composite operators if they keep sizes symbolic.

        PyTorch's Python versions of them all do, but some differ from eager: in what they draw, alias or round.
        """
        self.carriers.clear()
        self.is_in_transform = _torch.under_transform()
        statements = self.recording.statements
        start = len(statements)

        def can_repeat() -> bool:
            return not any(isinstance(done, Write) or getattr(done, "ordered", False) for done in statements[start:])

        try:
            with _torch.refusing_to_specialize(self.fake_mode, can_repeat):
                return step()
        except RuntimeError as error:
            # Any other error may be eager's own, which the Python version would let pass.
            if not (_torch.is_about_symbols(error) and can_repeat()):
                raise
        self.symbolic = True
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

    # Operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].device
        if not isinstance(func, OpOverload):
            raise Unsupported(f"the higher-order operator {func} is not compiled")
        if self.policy is not None and func is not aten.detach.default:
            return self._dispatch_under(self.policy, func, args, kwargs or {})
        if self.symbolic:
            with _torch.python_dispatcher():
                return self.dispatch(describe(func), args, kwargs or {})
        return self.dispatch(describe(func), args, kwargs or {})

    def _dispatch_under(self, policy: Callable[..., Any], op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """A policy may count its calls, so it is not asked about the operators that this one is made of."""
        start, self.policy = len(self.recording.statements), None
        try:
            result = self.__torch_dispatch__(op, (), args, kwargs)
        finally:
            self.policy = policy
        if policy_keeps(policy, op, args, kwargs, result):
            for statement in self.recording.statements[start:]:
                if isinstance(statement, Compute):
                    statement.checkpointed = False
        return result

    def dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op = operator.op
        if op is aten.detach.default and self.knows(args[0]):
            return self.detach(args[0])
        if op is aten.lift_fresh.default or op is aten.lift_fresh_copy.default:
            return self._literal(args[0])
        if op is _torch.CONJUGATE and isinstance(args[0], complex):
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
        args, kwargs = self.as_fake(list(args)), {name: self.as_fake(value) for name, value in kwargs.items()}
        values = operator.bind(args, kwargs)
        if op is aten.bernoulli_.float and _draws_through_a_mask(args[0]):
            with self:
                return args[0].copy_(torch.empty_like(args[0], dtype=torch.bool).bernoulli_(*args[1:], **kwargs))
        if op in _EMPTY_STRIDED and (span := _span_if_overlapping(*args[-2:])):
            # A result of its own never overlaps itself, but a view may.
            with self:
                return _torch.UNSAFE_VIEW(op(*args[:-2], [span], [1], **kwargs).as_strided(*args[-2:]), args[-2])
        if operator.is_nondeterministic(values) and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"eager has no deterministic form of {operator.name}")
        if self._is_bookkeeping(operator, values):
            return op(*args, **kwargs)
        if (operator.hides_derivative or operator.reuses_factors) and self.is_followed(values):
            self._leave_derivative_to_eager(operator)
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

    def _leave_derivative_to_eager(self, operator: Operator) -> None:
        if operator.hides_derivative and (operator.has_results or operator.written):
            raise NeedsEager(f"{operator.name} has no registered derivative, and gradients may pass through it")
        if operator.reuses_factors and isinstance(self.line, GraphLine) and not self.is_in_transform:
            raise NeedsEager(f"{operator.name} chooses its derivative by the kind of backward pass")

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

    def _literal(self, literal: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(data)`, which is a new tensor on every call."""
        if isinstance(literal, FakeTensor):
            return literal
        result: torch.Tensor = aten.lift_fresh.default(literal)
        slot = self.track(result, self.new_slot(result), Origin.UNFOLLOWED_RESULT)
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
        # Some, such as that of padding, also copy `requires_grad`, which is autograd's to decide.
        is_fresh = not (self.knows(result) or result.requires_grad) and isinstance(offset, int) and not offset
        return result if is_fresh else torch.empty_like(result)

    def _outcomes(self, operator: Operator, values: list[Any], results: list[Any]) -> list[Any]:
        if operator.is_ours or not operator.is_aten:
            origin = Origin.CUSTOM_RESULT
        elif self.is_followed(values) or operator.op is _torch.ZERO_TENSOR:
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
        ordered = binds or not operator.is_aten or not outcomes or operator.draws(values)
        statement = self.emit(Compute(operator.name, recorded, outcomes, self.line, ordered))
        needs_grad = [self.needs_grad(tensor) for tensor in tensors_in(values)]
        if any(needs_grad):
            self.calls[statement] = operator, needs_grad
        return statement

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
            values[at] = recorded[at] = targets[0].dtype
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


def _span_if_overlapping(sizes: Sequence[Any], strides: Sequence[Any]) -> int:
    """How many places a layout of constants reaches, if its dimensions do not nest. Otherwise 0."""
    if len(sizes) != len(strides) or not all(type(number) is int for number in (*sizes, *strides)) or 0 in sizes:
        return 0
    span, nests = 1, True
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        nests, span = nests and (size == 1 or stride >= span), span + (size - 1) * stride
    return 0 if nests else span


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


def _draws_through_a_mask(target: torch.Tensor) -> bool:
    """On the CPU a mask of bools takes the same draws, and it is a quarter of the size for backward to save."""
    return target.device.type == "cpu" and target.is_floating_point() and target.is_contiguous()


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
    entry_of = {_torch.storage_id(tensor): entry for at in written for entry, tensor in enumerate(values[at])}
    lists = (value if isinstance(value, list) else [value] * 2 for value in values)
    uses = (use for items in lists for use in enumerate(items) if isinstance(use[1], torch.Tensor))
    dense = ((entry, tensor) for entry, tensor in uses if tensor.layout is torch.strided)
    return any(entry_of.get(_torch.storage_id(tensor), entry) != entry for entry, tensor in dense)


def _at_offset_of(operand: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The real kernel copies its operand's storage, and so keeps its offset. The fake one keeps only the strides."""
    offset = operand.storage_offset()
    if offset == 0 or operand.numel() == 0 or result.stride() != operand.stride():
        return result
    last = sum((size - 1) * stride for size, stride in zip(result.shape, result.stride(), strict=True))
    return result.new_empty(offset + last + 1).as_strided(result.shape, result.stride(), offset)
