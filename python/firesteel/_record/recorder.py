"""Watches the ATen operators that a program runs on fake tensors, and writes them down as a `Recording`.

The recorder sits below autograd, autocast and `torch.func`, so those have been applied to what it sees.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from firesteel import _compat
from firesteel._budget import policy_keeps
from firesteel._compat import FakeTensor, FakeTensorMode, OpOverload, aten
from firesteel._record.layouts import run_on_fakes
from firesteel._record.operators import Operator, describe
from firesteel._record.scalars import Formula, Origins
from firesteel._record.trace import Compute, NeedsEager, NotCompiled, Recording, Slot, Write, tensors_in
from firesteel._record.tracker import Origin
from firesteel._record.writes import WriteRecorder

T = TypeVar("T")

_DEVICE = torch.ops.prim.device.default
_EMPTY_STRIDED = {aten.empty_strided.default, aten.new_empty_strided.default}
# A formula with more operations than this is computed once and named, or one that reuses its parts grows exponentially.
_HEAVIEST_FORMULA = 64


class Recorder(WriteRecorder, _compat.DispatchMode):
    def __init__(self, fake_mode: FakeTensorMode, origins: Origins | None = None, symbolic: bool = False) -> None:
        super().__init__(fake_mode, origins, symbolic)
        self.deferred: list[Callable[[], None]] = []
        """Work that waits until it is known which results are used."""
        self.is_in_transform = False
        """Whether a `torch.func` transform surrounds the current step. Below the dispatcher that does not show."""
        self.chose_attention = False
        """Whether the recording depends on which attention backends are enabled."""
        self.policy: Callable[..., Any] | None = None
        """That of the selective checkpoint that is being recorded."""
        self.regions: list[Recording] = []
        """The bodies that its calls hold, at any depth."""
        self.invoked: dict[Hashable, Any] = {}
        """Those that further calls may share."""

    @staticmethod
    def current() -> Recorder | None:
        mode = _compat.current_mode()
        return mode if isinstance(mode, Recorder) else None

    def nested(self) -> Recorder:
        """A recorder for a region that shares this one's symbols."""
        return Recorder(self.fake_mode, self.origins, self.symbolic)

    def new_slot(self, tensor: torch.Tensor, view_of: Slot | None = None) -> Slot:
        slot = super().new_slot(tensor, view_of)
        for size in slot.sizes if self.symbolic else ():
            # Sizes 0 and 1 change what broadcasts and what is dense, so each gets a guard and its own compile.
            if isinstance(size, torch.SymInt) and _compat.hint(size) in (0, 1) and size == _compat.hint(size):
                self.origins.guarded.append(size)
        return slot

    # What the interpreter reports

    def attempt(self, step: Callable[[], T]) -> T:
        """Runs a step of the program with eager's own composite operators if they keep sizes symbolic.

        PyTorch's Python versions of them all do, but some differ from eager: in what they draw, alias or round.
        """
        self.carriers.clear()
        self.is_in_transform = _compat.under_transform()
        statements = self.recording.statements
        start = len(statements)

        def can_repeat() -> bool:
            return not any(isinstance(done, Write) or getattr(done, "ordered", False) for done in statements[start:])

        try:
            with _compat.refusing_to_specialize(self.fake_mode, can_repeat):
                return step()
        except RuntimeError as error:
            # Any other error may be eager's own, which the Python version would let pass.
            if not (_compat.is_about_symbols(error) and can_repeat()):
                raise
        self.symbolic = True
        with _compat.python_dispatcher():
            return step()

    def note_scalar(self, function: object, operands: Sequence[Any], result: Any) -> None:
        formula = self.origins.note(function, operands, result, self.line)
        if formula is not None and formula.weight > _HEAVIEST_FORMULA:
            self._name(formula)

    def _name(self, formula: Formula) -> None:
        dtype = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}.get(type(formula.number), torch.bool)
        cpu = torch.device("cpu")
        slot = Slot(_compat.empty_fake(self.fake_mode, dtype, cpu, (), ()))
        self.recording.statements += [
            Compute("aten.full.default", [[], formula, dtype, None, cpu, None], [slot], self.line),
            Compute(_compat.ITEM, [slot], [self.origins.bind(formula.number)], self.line, ordered=True),
        ]

    def read_number(self, tensor: torch.Tensor, number: Any) -> Any:
        """Records that `tensor.item()` gives the symbolic `number`."""
        if not self.origins.of(number):
            results = [self.origins.bind(number)]
            self.recording.statements.append(
                Compute(_compat.ITEM, [self.use(tensor)], results, self.line, ordered=True)
            )
        return number

    # Operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].device
        if not isinstance(func, OpOverload):
            raise NotCompiled(f"the higher-order operator {func} is not compiled")
        if self.policy is not None and func is not aten.detach.default:
            return self._dispatch_under(self.policy, func, args, kwargs or {})
        if self.symbolic:
            with _compat.python_dispatcher():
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
        if op is _compat.CONJUGATE and isinstance(args[0], complex):
            # The gradient of `z * 2j` conjugates a Python number.
            with self:
                return torch.full((), args[0].conjugate(), dtype=torch.complex128)
        if op is _compat.ASSERT_SCALAR:
            return self._assert(*operator.bind(args, kwargs))
        if operator.composite and torch.is_inference_mode_enabled():
            with self:
                return operator.composite(*args, **kwargs)
        args, kwargs = self.as_fake(list(args)), {name: self.as_fake(value) for name, value in kwargs.items()}
        values = operator.bind(args, kwargs)
        if operator.is_asynchronous(values):
            raise NeedsEager(f"{operator.name} with streams, pinned memory or non_blocking=True is not compiled")
        if operator.is_custom and _compat.was_autocast_enabled() and not _compat.has_autocast(op):
            # Autocast reaches into its body, and its fake kernel does not tell the dtypes that result.
            raise NeedsEager(f"{operator.name} has no rule for autocast, and is not compiled under it")
        self.chose_attention |= operator.is_attention
        if op is aten.bernoulli_.float and _draws_through_a_mask(args[0]):
            with self:
                return args[0].copy_(torch.empty_like(args[0], dtype=torch.bool).bernoulli_(*args[1:], **kwargs))
        if op in _EMPTY_STRIDED and (span := _span_if_overlapping(*args[-2:])):
            # A result of its own never overlaps itself, but a view may.
            with self:
                return _compat.UNSAFE_VIEW(op(*args[:-2], [span], [1], **kwargs).as_strided(*args[-2:]), args[-2])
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
        # Only a line of the user's can be cut out. A backward that is being compiled has none.
        if operator.reuses_factors and self.line and not self.is_in_transform:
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
            self.emit(Compute(str(_compat.ASSERT_SCALAR), [condition, message], [], self.line, ordered=True))
        if isinstance(condition, torch.SymBool):
            _compat.assume(condition)

    def _literal(self, literal: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(data)`, which is a new tensor on every call."""
        if isinstance(literal, FakeTensor):
            return literal
        result: torch.Tensor = aten.lift_fresh.default(literal)
        slot = self.track(result, self.new_slot(result), Origin.UNFOLLOWED_RESULT)
        with _compat.without_modes():
            number = literal.item() if literal.numel() == 1 and literal.is_cpu else None
        if number is not None and literal.dtype is not torch.uint64:
            args = [list(slot.sizes), number, slot.dtype, None, slot.device, None]
            self.emit(Compute("aten.full.default", args, [slot], self.line))
        else:
            source = self.new_slot(result)
            self.literals.append((literal, source))
            self.emit(Compute("aten.clone.default", [source, None], [slot], self.line))
        return result


def _span_if_overlapping(sizes: Sequence[Any], strides: Sequence[Any]) -> int:
    """How many places a layout of constants reaches, if its dimensions do not nest. Otherwise 0."""
    if len(sizes) != len(strides) or not all(type(number) is int for number in (*sizes, *strides)) or 0 in sizes:
        return 0
    span, nests = 1, True
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        nests, span = nests and (size == 1 or stride >= span), span + (size - 1) * stride
    return 0 if nests else span


def _draws_through_a_mask(target: torch.Tensor) -> bool:
    """On the CPU a mask of bools takes the same draws, and it is a quarter of the size for backward to save."""
    return target.device.type == "cpu" and target.is_floating_point() and target.is_contiguous()
