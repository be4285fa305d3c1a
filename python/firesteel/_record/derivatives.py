"""Records derivatives that firesteel has no rule for: PyTorch's own formulas, and the user's `autograd.Function`s."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from firesteel import _compat
from firesteel._core import Unsupported
from firesteel._options import torch_version
from firesteel._record.operators import Operator
from firesteel._record.recorder import Recorder
from firesteel._record.trace import (
    Compute,
    Derivative,
    DerivativeInput,
    NeedsEager,
    Recording,
    Slot,
    Write,
    leaves,
    slots_in,
    tensors_in,
)

# Our rules follow the newest torch. Older ones pass a gradient at the very bound of a clamp.
_CLAMPS = ["aten.clamp.default", "aten.clamp_min.default", "aten.clamp_max.default"]
DISTRUSTED_RULES = _CLAMPS if torch_version() < (2, 16) else []
_NO_DERIVATIVE = re.compile("derivative for .* is not implemented|no autograd formula was registered")


class _Replay(Recorder):
    """Records a backward formula. The forward call runs only to make autograd's node, and its results are inputs."""

    def __init__(self, outer: Recorder, statement: Compute, operator: Operator) -> None:
        super().__init__(outer.fake_mode, outer.origins, outer.symbolic)
        self.line = statement.line
        self._statement = statement
        self._awaited: Operator | None = operator
        self.results: dict[int, torch.Tensor] = {}
        self.inputs: dict[Slot, DerivativeInput] = {}

    def dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator is not self._awaited:
            return super().dispatch(operator, args, kwargs)
        self._awaited = None
        outcomes, writes = self._statement.results, self._statement.writes
        operands = tensors_in(operator.bind(args, kwargs))
        overwritten = dict(enumerate((operands[at] for at in writes), len(outcomes) - len(writes)))
        positions = iter(range(len(outcomes)))

        def replace(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return type(value)(replace(item) for item in value)
            if any(value is tensor for tensor in overwritten.values()):
                return value
            at = next(positions)
            if isinstance(outcomes[at], Slot):
                # The forward's own types: another run would invent new symbols for sizes that depend on data.
                value = self.results[at] = self.empty_like(outcomes[at])
            return value if outcomes[at] is None or isinstance(outcomes[at], Slot) else outcomes[at].number

        result = replace(operator.op(*args, **kwargs))
        self.results |= overwritten
        for at, tensor in self.results.items():
            self.inputs[self.track(tensor, self.new_slot(tensor))] = ("result", at)
        return result


def record_formula(outer: Recorder, statement: Compute) -> Derivative:
    """The derivative that eager's autograd would run for the call."""
    operator, needs_grad = outer.calls[statement]
    if statement.op == "aten.cumprod.default" and statement.args[0].dtype is statement.results[0].dtype:
        return _cumprod_formula(outer, statement)
    if not operator.derives_like_twin:
        statement = dataclasses.replace(statement, writes=(0,))
    recorder = _Replay(outer, statement, operator)
    operands: list[torch.Tensor] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, list):
            return [stand_in(item) for item in value]
        if not isinstance(value, Slot):
            return value
        at = len(operands)
        operands.append(outer.empty_like(value).requires_grad_(needs_grad[at]))
        recorder.inputs[recorder.add_argument(operands[at])] = ("operand", at)
        # A leaf cannot be written.
        return operands[at].clone() if at in statement.writes else operands[at]

    with recorder, torch.enable_grad():
        operator.run(stand_in(statement.args))
        used = [at for at, result in recorder.results.items() if result.requires_grad]
        used = [at for at in used if statement.results[at].requires_grad]
        tangents = [_add_tangent(recorder, recorder.inputs, statement, at) for at in used]
        wanted = [at for at, needed in enumerate(needs_grad) if needed]
        _check_phases(statement.op, recorder.results, dict(zip(used, tangents, strict=True)))
        gradients: Sequence[torch.Tensor | None] = [None] * len(wanted)
        held: list[Slot] = []
        if used:
            results, leaves_wanted = [recorder.results[at] for at in used], [operands[at] for at in wanted]
            saved = tensors_in([_compat.saved_by(node) for node in {result.grad_fn for result in results}])
            held = [recorder.use(tensor).owner for tensor in saved if recorder.knows(tensor)]
            # Some of ATen's formulas take a shortcut that has no derivative, or a wrong one, unless asked for a graph.
            gradients = _differentiate(recorder, results, leaves_wanted, tangents, create_graph=operator.is_aten)
        derivative = _finish(recorder, recorder.inputs, dict(zip(wanted, gradients, strict=True)), held)
    if recorder.literals:
        raise NeedsEager(f"the derivative of {operator.name} reads a constant tensor")
    return derivative


def _check_phases(op: str, results: Mapping[int, torch.Tensor], tangents: Mapping[int, torch.Tensor]) -> None:
    """Eager refuses a loss that depends on the phase of a complex eigenvector. On fakes it skips the check."""
    if op in ("aten.linalg_eig.default", "aten._linalg_eigh.default") and 1 in tangents and results[1].is_complex():
        turn = (results[1].detach().conj() * tangents[1]).sum(-2).imag
        _compat.ASSERT_ASYNC((turn.abs() <= 1e-2).all(), "the loss depends on the phase of an eigenvector")


def _cumprod_formula(outer: Recorder, statement: Compute) -> Derivative:
    """Kept as one call: on fakes it unrolls to a graph that grows with the length of the dimension."""
    (source, dim, _), (product,) = statement.args, statement.results
    operand, result, tangent = (Slot(outer.empty_like(slot)) for slot in (source, product, product))
    gradient = Slot(outer.empty_like(product))
    call = Compute("aten.cumprod_backward.default", [tangent, operand, dim, result], [gradient], statement.line)
    body = Recording(arguments=[operand, result, tangent], statements=[call], outputs=[gradient])
    return Derivative(body, [("operand", 0), ("result", 0), ("tangent", 0)], [0])


def _differentiate(
    recorder: Recorder,
    results: list[torch.Tensor],
    operands: list[torch.Tensor],
    tangents: list[torch.Tensor],
    create_graph: bool,
) -> Sequence[torch.Tensor | None]:
    options = {"allow_unused": True, "retain_graph": True, "create_graph": create_graph}
    try:
        # Fake gradients have no values in which to look for NaN.
        with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled(), check_nan=False):
            return recorder.attempt(lambda: torch.autograd.grad(results, operands, tangents, **options))
    except RuntimeError as error:
        if not _NO_DERIVATIVE.search(str(error)):
            raise NeedsEager(f"a derivative cannot be recorded: {error}") from error
        # Eager runs such a call, and raises only if a backward pass reaches it.
        if type(error) is RuntimeError:
            _compat.ASSERT_SCALAR(False, str(error))
        else:
            refusal = functools.partial(_refuse, type(error), str(error))
            recorder.emit(Compute("firesteel.call", [refusal], [], recorder.line, ordered=True))
        return [torch.zeros_like(operand) for operand in operands]


def _refuse(kind: type[Exception], message: str) -> None:
    raise kind(message)


def _add_tangent(recorder: Recorder, inputs: dict[Slot, DerivativeInput], statement: Compute, at: int) -> torch.Tensor:
    slot = statement.results[at]
    with _compat.without_modes(), recorder.fake_mode:
        tangent = torch.empty_like(recorder.empty_like(slot))
    inputs[recorder.add_argument(tangent)] = ("tangent", at)
    return tangent


def _finish(
    recorder: Recorder,
    inputs: Mapping[Slot, DerivativeInput],
    gradients: Mapping[int, torch.Tensor | None],
    held: Sequence[Slot] = (),
) -> Derivative:
    """Keeps the inputs that the body reads, and those `held`, which eager saves and checks for writes all the same."""
    present = {at: recorder.use(gradient) for at, gradient in gradients.items() if gradient is not None}
    body = recorder.recording
    body.outputs = list(present.values())
    read = {*body.outputs, *held}
    for statement in body.statements:
        read.update([statement.target, statement.source] if isinstance(statement, Write) else slots_in(statement.args))
    body.arguments = [slot for slot, (kind, _) in inputs.items() if slot in read or kind == "tangent"]
    for slot in (*read, *body.arguments):
        slot.requires_grad = False
    return Derivative(body, [inputs[slot] for slot in body.arguments], list(present))


def apply_function(
    forward: Callable[..., Any], backward: Callable[..., Any], args: Sequence[Any], marks: Mapping[str, Any]
) -> Any:
    """Applies an `autograd.Function` that Dynamo has traced, in eager or under a recorder.

    `forward` returns the outputs and the saved values; `backward` takes the tangents and the saved values.
    """
    saved: list[Any] = []
    places: list[int | None] = []
    grad_enabled = torch.is_grad_enabled() or _compat.transform_depth() > 0
    dirty, constant = marks.get("dirty_idx") or (), marks["non_differentiable_idx"]

    # `torch.func` applies this class once for each of its levels, and calls `forward` on the innermost tensors.
    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(*inputs: Any) -> Any:
            with torch.no_grad():
                outputs, saved[:] = forward(*inputs)
            ends = [*inputs, *leaves(outputs)]
            position = {id(end): at for at, end in enumerate(ends) if isinstance(end, torch.Tensor)}
            places[:] = [position.get(id(value)) for value in saved]
            # A tensor kept as an attribute of the context may be overwritten, and the backward then reads that.
            checked = marks.get("saved_for_backward_idx", range(len(saved)))
            loose = [at for at, place in enumerate(places) if at not in checked and place in range(len(inputs))]
            for at in loose:
                places[at] = None
            recorder = Recorder.current()
            if recorder and grad_enabled and any(tensor.requires_grad for tensor in tensors_in(inputs)):
                if _compat.transform_depth() == 0 and any(map(recorder.is_state, (saved[at] for at in loose))):
                    raise NeedsEager("an autograd.Function that keeps a buffer on its context is not compiled")
                record_function(recorder, inputs, leaves(outputs), list(saved), backward, dirty, constant)
            # The context holds these, and a reference from here would be a cycle through the outputs.
            saved[:] = [value if place is None else None for value, place in zip(saved, places, strict=True)]
            return outputs

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            outputs = leaves(output)
            ctx.mark_dirty(*(outputs[at] for at in dirty))
            ctx.mark_non_differentiable(*(outputs[at] for at in constant))
            if marks.get("output_grad_dtypes") is not None:
                ctx.set_output_grad_dtype(*marks["output_grad_dtypes"])
            ends = [*inputs, *outputs]
            ctx.save_for_backward(*(None if place is None else ends[place] for place in places))

        @staticmethod
        def backward(ctx: Any, *tangents: Any) -> Any:
            values = [value if kept is None else kept for value, kept in zip(saved, ctx.saved_tensors, strict=True)]
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                return tuple(leaves(backward(*tangents, *values)))

    if marks.get("output_grad_dtypes") is not None and Recorder.current():
        raise Unsupported("an autograd.Function that sets the dtypes of its tangents is not compiled")
    return Traced.apply(*args)


def record_function(
    outer: Recorder,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    saved: Sequence[Any],
    backward: Callable[..., Any],
    dirty: Sequence[int],
    constant: Sequence[int],
) -> None:
    """Passes the outputs through `firesteel.custom`, whose derivative is `backward`."""
    carried = [at for at, output in enumerate(outputs) if _is_differentiable(output) and at not in constant]
    values = [outer.use(outputs[at]) for at in carried]
    others = [outer.use(tensor) for tensor in tensors_in([inputs, saved])]
    results = [outer.new_slot(outputs[at]) for at in carried]
    statement = outer.emit(Compute("firesteel.custom", [values, others], list(results), outer.line))
    for at, slot, result in zip(carried, values, results, strict=True):
        if at in dirty:
            result.requires_grad = True
            outer.emit_write(Write(slot, result, outer.line, tracked=True, counted=False))
        else:
            result.offset = 0
            outer.replace(outputs[at], result)

    # From here on only slots and positions are kept, because the tensors change as the program goes on.
    operand_at = iter(range(len(values), len(values) + len(others)))
    receivers = [(next(operand_at), value.requires_grad) if torch.is_tensor(value) else None for value in inputs]
    result_at = {id(outputs[at]): position for position, at in enumerate(carried)}
    sources: list[Any] = []
    for value in saved:
        if isinstance(value, torch.Tensor):
            at = next(operand_at)
            sources.append(_Saved(("result", result_at[id(value)]) if id(value) in result_at else ("operand", at)))
        else:
            sources.append(value)
    types = [Slot(output) if isinstance(output, torch.Tensor) else None for output in outputs]

    def record_backward() -> None:
        if not any(result.requires_grad for result in results):
            return
        recorder, operands = outer.nested(), [*values, *others]
        recorder.line = statement.line
        body_inputs: dict[Slot, DerivativeInput] = {}

        def tangent(at: int, like: Slot | None) -> torch.Tensor | None:
            if at in carried and results[carried.index(at)].requires_grad:
                return _add_tangent(recorder, body_inputs, statement, carried.index(at))
            return None if like is None else torch.zeros(like.sizes, dtype=like.dtype, device=like.device)

        def restore(source: Any) -> Any:
            if not isinstance(source, _Saved):
                return source
            tensor = outer.empty_like((results if source.place[0] == "result" else operands)[source.place[1]])
            body_inputs[recorder.add_argument(tensor)] = source.place
            return tensor

        with recorder, torch.no_grad():
            returned = leaves(backward(*(tangent(*item) for item in enumerate(types)), *map(restore, sources)))
            gradients = {
                receiver[0]: _fitted(gradient, operands[receiver[0]])
                for receiver, gradient in zip(receivers, returned, strict=False)
                if receiver and receiver[1] and gradient is not None
            }
            for literal, slot in recorder.literals:
                body_inputs[slot] = ("operand", len(values) + len(others))
                others.append(outer.use(outer.capture(literal)))
            statement.derivative = _finish(recorder, body_inputs, gradients)

    outer.deferred.append(record_backward)


@dataclasses.dataclass
class _Saved:
    """A saved tensor, by its place in the call."""

    place: DerivativeInput


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _fitted(gradient: torch.Tensor, operand: Slot) -> torch.Tensor:
    """Autograd sums a gradient over what was broadcast, and converts it."""
    return gradient.sum_to_size(operand.sizes).to(operand.device, operand.dtype)
