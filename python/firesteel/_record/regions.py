"""Records `cond`, `while_loop`, `scan`, `map` and `nested_compile_region` as calls that hold their bodies.

`firesteel_ir::control` says what those calls mean. Each body is recorded once, on stand-ins for its operands. One that
a region cannot express raises `NeedsEager`, and the graph is then cut around the operator.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._record.ambient import Ambient
from firesteel._record.associative_scan import associative_scan
from firesteel._record.recorder import Recorder
from firesteel._record.scalars import SYMBOLIC
from firesteel._record.trace import Compute, NeedsEager, Slot, SourceLine, View, Write, slots_in, tensors_in
from firesteel._record.tracker import Origin

Function = Callable[..., Any]

_CPU = torch.device("cpu")
_PRODUCTS = {f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm")}
# A body below both compiles in no time, and the microseconds of a call would show.
_LEAST_STATEMENTS = 16
_LEAST_WORK = 1 << 23


class _Body:
    """`function`, recorded on `args`. The tensors among those are stand-ins that no recorder knows."""

    def __init__(self, outer: Recorder, function: Function, args: Sequence[Any]) -> None:
        inner = outer.nested()
        inner.line, inner.calls = outer.line, outer.calls
        self.recording, before, sizes = inner.recording, Ambient.now(), len(outer.origins.sizes)
        self.recording.arguments = [inner.add_argument(arg) for arg in args if isinstance(arg, Tensor)]
        with _compat.without_modes(), outer.fake_mode:
            with inner:
                self.results = list(function(*args))
                self.tensors = tensors_in(self.results)
                self.recording.outputs = [inner.use(tensor) for tensor in self.tensors]
                now = [inner.use(arg) for arg in args if isinstance(arg, Tensor)]
            with _compat.without_autocast():
                for work in inner.deferred:
                    work()
        _require(now == self.recording.arguments and not inner.writes_older_memory(0), "writes to its operands")
        _require(Ambient.now() == before, "changes a setting")
        _require(all(map(_is_plain, self.tensors)), "gives a sparse, conjugate or negative tensor")
        _require(not any(map(self._reaches_storage, self.recording.statements)), "takes an operand as a storage")
        self.is_followed = any(output.requires_grad for output in self.recording.outputs)
        _require(self.is_followed <= any(arg.requires_grad for arg in now), "makes a tensor require grad")
        _require(not (self.is_followed and len(outer.origins.sizes) > sizes), "has sizes that depend on data")
        self.literals = inner.literals
        self.regions = [*inner.regions, self.recording]
        outer.chose_attention |= inner.chose_attention

    def _reaches_storage(self, statement: object) -> bool:
        is_strided = isinstance(statement, (Compute, View)) and "as_strided" in statement.op
        return is_strided and statement.args[0].owner in self.recording.arguments  # type: ignore[attr-defined]

    def require_own_memory(self, count: int | None = None) -> None:
        """Results of a region alias nothing and are dense, so eager's first `count` must be so too."""
        owners = [output.owner for output in self.recording.outputs[:count]]
        is_dense = all(_same_layout(tensor, _dense_like(tensor)) for tensor in self.tensors[:count])
        is_apart = len({*owners, *self.recording.arguments}) == len(owners) + len(self.recording.arguments)
        _require(is_dense and is_apart, "gives views")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NeedsEager(f"a body that {otherwise} is not compiled as a region")


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _dense_like(tensor: Tensor) -> Tensor:
    with _compat.without_modes(), tensor.fake_mode, _compat.python_dispatcher():  # type: ignore[attr-defined]
        return torch.empty_like(tensor)


def _same_type(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device, a.shape) == (b.dtype, b.device, b.shape)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return _same_type(a, b) and (all(x == y or size == 1 for size, x, y in strides) or 0 in a.shape)


def _stand_in(recorder: Recorder, value: Any, requires_grad: bool | None = None, *, row: bool = False) -> Any:
    if not isinstance(value, Tensor):
        return value
    _require(_is_plain(value), "takes a sparse, conjugate or negative tensor")
    fake = _compat.empty_fake(recorder.fake_mode, value.dtype, value.device, value.shape[row:], value.stride()[row:])
    if not (recorder.is_followed([value]) if requires_grad is None else requires_grad):
        return fake
    with _compat.without_modes():
        return _compat.with_unknown_history(fake, recorder.fake_mode)


def _stand_ins(recorder: Recorder, values: Sequence[Any], *, row: bool = False) -> list[Any]:
    return [_stand_in(recorder, value, row=row) for value in values]


def _carried_stand_ins(recorder: Recorder, carried: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    """What is carried may come to require grad in any turn."""
    is_followed = recorder.is_followed([*carried, *others])
    return [_stand_in(recorder, _dense_like(first), is_followed and _is_inexact(first)) for first in carried]


def _as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    """A number or a tensor of one element, as a CPU tensor with no dimensions."""
    if isinstance(number, Tensor):
        return number.detach().reshape(()).to(_CPU, dtype)
    recorder = _current()
    tensor = _compat.empty_fake(recorder.fake_mode, dtype, _CPU, (), ())
    slot = recorder.track(tensor, recorder.new_slot(tensor))
    recorder.emit(Compute("aten.full.default", [[], number, dtype, None, _CPU, None], [slot], recorder.line))
    return tensor


def _as_integer(tensor: Tensor) -> Any:
    recorder = _current()
    recorder.symbolic = True
    return recorder.read_number(tensor, _compat.new_integer(recorder.fake_mode))


def _current() -> Recorder:
    recorder = Recorder.current()
    assert recorder is not None
    return recorder


class _Results(torch.autograd.Function):
    """Gives a region's results a history, as eager's one node for the operator does."""

    @staticmethod
    def forward(ctx: Any, make: Function, followed: Sequence[bool], line: SourceLine | None, *_operands: Tensor) -> Any:
        results, ctx.line = make(), line
        ctx.mark_non_differentiable(*(result for result, flows in zip(results, followed, strict=True) if not flows))
        return results

    @staticmethod
    def backward(ctx: Any, *_tangents: Any) -> Any:
        raise NeedsEager("a backward pass through a region is not compiled inside a graph", ctx.line)


def _emit(
    op: str,
    operands: Sequence[Any],
    rest: Sequence[Any],
    bodies: Sequence[_Body],
    likes: Sequence[Tensor],
    followed: Sequence[bool] | None = None,
) -> tuple[Compute, list[Tensor]]:
    """A call with results of the types of `likes`. The constants that its bodies read become further operands."""
    recorder = _current()
    tensors = [*tensors_in(operands), *(recorder.capture(real) for body in bodies for real, _ in body.literals)]
    if bodies[0].recording not in recorder.regions:
        for body in bodies:
            pairs = ((owner, slot) for owner in bodies for _, slot in owner.literals)
            body.recording.arguments += [
                slot if owner is body else Slot(recorder.empty_like(slot)) for owner, slot in pairs
            ]
            recorder.regions += body.regions
    args = [recorder.convert(tensors), 0, *rest]

    def make() -> tuple[Tensor, ...]:
        return tuple(recorder.empty_like(Slot(like)) for like in likes)

    flows = list(map(_is_inexact, likes)) if followed is None else followed
    results = list(_Results.apply(make, flows, recorder.line, *tensors))
    slots = [recorder.track(result, recorder.new_slot(result), Origin.RESULT) for result in results]
    call = recorder.emit(Compute(op, args, slots, recorder.line))
    for slot, like in zip(slots, likes, strict=True):
        # In eager the result is the body's own tensor, whose version has counted the body's writes.
        recorder.recording.statements += [Write(slot, slot, recorder.line, False, True)] * _compat.version_of(like)
    return call, results


def _in_places(body: _Body, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The body's results, with these in place of its tensors."""
    _require(not any(isinstance(result, SYMBOLIC) for result in body.results), "gives a number")
    given = iter(tensors)
    return tuple(next(given) if isinstance(result, Tensor) else result for result in body.results)


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    recorder = _current()
    flag = recorder.use(_as_tensor(predicate, torch.bool))
    then, otherwise = (_Body(recorder, branch, _stand_ins(recorder, operands)) for branch in (if_true, if_false))
    for body in (then, otherwise):
        body.require_own_memory()
    for a, b in zip(then.results, otherwise.results, strict=True):
        _require(_same_layout(a, b) if isinstance(a, Tensor) else a == b, "gives another type than the other branch")
    rest = [flag, then.recording, otherwise.recording]
    return _in_places(then, _emit("firesteel.if", operands, rest, [then, otherwise], then.tensors)[1])


def _loop_body(step: Function, carried: Sequence[Tensor], xs: Sequence[Tensor], captured: Sequence[Any]) -> _Body:
    recorder = _current()
    _require(all(map(_is_plain, carried)), "carries a sparse, conjugate or negative tensor")
    args = _carried_stand_ins(recorder, carried, [*xs, *captured])
    body = _Body(recorder, step, [*args, *_stand_ins(recorder, xs, row=True), *_stand_ins(recorder, captured)])
    body.require_own_memory(len(carried))
    _require(all(map(_same_type, carried, body.results)), "changes the type of what it carries")
    return body


def _scan(step: Function, carried: Sequence[Tensor], xs: Sequence[Tensor], captured: Sequence[Any]) -> Any:
    body, count = _loop_body(step, carried, xs, captured), xs[0].shape[0]
    _require(all(x.shape[0] == count for x in xs), "takes tensors of different lengths")
    fake_mode = _current().fake_mode
    with _compat.without_modes(), fake_mode:
        rows = body.tensors[len(carried) :]
        stacks = [torch.empty((count, *row.shape), dtype=row.dtype, device=row.device) for row in rows]
    rest, likes = [body.recording, len(carried), len(xs), count, False], [*body.tensors[: len(carried)], *stacks]
    return _in_places(body, _emit("firesteel.scan", [*carried, *xs, *captured], rest, [body], likes)[1])


def _associative_scan(combine: Function, xs: Sequence[Tensor], captured: Sequence[Any]) -> Any:
    """A tree of steps holds for one length only, so any length is a loop."""
    if isinstance(xs[0].shape[0], int):
        return associative_scan(combine, xs, captured)

    def step(*args: Any) -> list[Tensor]:
        batches = combine(*(arg[None] for arg in args[: 2 * len(xs)]), *args[2 * len(xs) :])
        return [batch[0].clone() for batch in batches] * 2

    rest = _scan(step, [x[0] for x in xs], [x[1:] for x in xs], captured)[len(xs) :]
    return tuple(torch.cat([x[:1], others]) for x, others in zip(xs, rest, strict=True))


def _while_loop(proceed: Function, step: Function, carried: Sequence[Any], captured: Sequence[Any]) -> Any:
    """The condition is tested once ahead of the loop, and at the end of each turn. Integers travel as tensors."""
    is_integer = [not isinstance(value, Tensor) for value in carried]

    def pack(values: Sequence[Any], others: Sequence[Any]) -> list[Tensor]:
        with torch.no_grad():
            flag = _as_tensor(proceed(*values, *others), torch.bool).clone()
        return [flag, *(_as_tensor(it, torch.int64) if was else it for it, was in zip(values, is_integer, strict=True))]

    def unpack(tensors: Sequence[Tensor]) -> list[Any]:
        return [_as_integer(it) if was else it for it, was in zip(tensors, is_integer, strict=True)]

    def turn(_flag: Tensor, *args: Any) -> list[Tensor]:
        values, others = unpack(args[: len(carried)]), args[len(carried) :]
        return pack(step(*values, *others), others)

    _require(all(isinstance(it, (Tensor, torch.SymInt)) or type(it) is int for it in carried), "carries a float")
    first = pack(carried, captured)
    body, recorder = _loop_body(turn, first, (), captured), _current()
    # After no turn at all, eager's results are laid out as its operands are.
    _require(all(map(_same_layout, map(_dense_like, first), body.tensors)), "changes the layout of what it carries")
    call, results = _emit("firesteel.while", [*first, *captured], [body.recording, len(first)], [body], body.tensors)
    call.results.append(recorder.origins.bind(_compat.new_integer(recorder.fake_mode)))
    call.ordered = True
    return tuple(unpack(results[1:]))


def _invoke(function: Any, _name: str, *operands: Any) -> Any:
    """A body that is better off among its neighbors, or that a region cannot express, is inlined."""
    recorder, tensors = _current(), tensors_in(operands)
    if recorder.checkpointed or len(set(map(id, tensors))) < len(tensors):
        return function(*operands)
    key = (function.graph, Ambient.now(), *(_signature(recorder, operand) for operand in operands))
    if key not in recorder.invoked:
        recorder.invoked[key] = _invoked_body(recorder, function, operands)
    if (body := recorder.invoked[key]) is None:
        return function(*operands)
    followed = [output.requires_grad for output in body.recording.outputs]
    _, results = _emit("firesteel.invoke", operands, [body.recording], [body], body.tensors, followed)
    pairs = zip(results, body.tensors, strict=True)
    return _in_places(body, [it if _compat.base_of(own) is None else it.view_as(it) for it, own in pairs])


def _signature(recorder: Recorder, operand: Any) -> Hashable:
    if isinstance(operand, Tensor):
        return operand.dtype, operand.device, str((operand.shape, operand.stride())), recorder.is_followed([operand])
    is_inexact = isinstance(operand, (torch.SymFloat, torch.SymBool))
    return type(operand).__name__, _compat.identity(operand) if is_inexact else str(operand)


def _invoked_body(recorder: Recorder, function: Function, operands: Sequence[Any]) -> _Body | None:
    # Inline, a GPU's kernels can be replayed as one CUDA graph, and a view needs no copy.
    if not all(it.is_cpu and _is_plain(it) and _same_layout(it, _dense_like(it)) for it in tensors_in(operands)):
        return None
    try:
        body = _Body(recorder, function, _stand_ins(recorder, operands))
        body.require_own_memory()
        _in_places(body, body.tensors)
    except NeedsEager:
        return None
    statements = body.recording.statements
    calls = [statement for statement in statements if isinstance(statement, Compute)]
    work = sum(_multiplications(call) for call in calls if call.op in _PRODUCTS)
    is_large = work >= _LEAST_WORK or (work > 0 and len(statements) >= _LEAST_STATEMENTS)
    # Images stay channels-last from one convolution to the next only within a graph.
    return body if is_large and all(call.op != "aten.convolution.default" for call in calls) else None


def _multiplications(product: Compute) -> int:
    left, right = slots_in(product.args)[-2:]
    return math.prod(
        size if isinstance(size, int) else _compat.hint(size) or 1 for size in (*left.sizes, right.sizes[-1])
    )


@contextlib.contextmanager
def _cutting_on_failure() -> Iterator[None]:
    """Whatever fails in a body may be in a turn that never comes, or a branch that is never taken."""
    try:
        yield
    except NeedsEager:
        raise
    except Exception as error:
        raise NeedsEager(f"a body cannot be recorded as a region: {error}") from error


RECORDED: dict[str, Function] = {
    "cond": _cutting_on_failure()(_cond),
    "while_loop": _cutting_on_failure()(_while_loop),
    "scan": _cutting_on_failure()(_scan),
    "map_impl": _cutting_on_failure()(lambda step, xs, captured: _scan(step, (), xs, captured)),
    "associative_scan": _cutting_on_failure()(_associative_scan),
    "invoke_subgraph": _invoke,
}
