"""Records `cond`, `while_loop`, `scan`, `map` and `nested_compile_region` as calls that hold their bodies.

`firesteel_ir::control` says what those calls mean. Each body is recorded once, on stand-ins for its operands. One that
a region cannot express raises `NeedsEager`, and the graph is then cut around the operator.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _compat
from firesteel._record.ambient import Ambient
from firesteel._record.associative_scan import associative_scan
from firesteel._record.obstacles import NeedsEager, SourceLine
from firesteel._record.recorder import Recorder
from firesteel._values import SYMBOLIC, Form, is_inexact, tensors_in

Function = Callable[..., Any]

_CPU = torch.device("cpu")


class _Body:
    """`function`, recorded on `args`. The tensors among those are stand-ins that no recorder knows."""

    def __init__(self, outer: Recorder, function: Function, args: Sequence[Any]) -> None:
        self.recorder, before = Recorder(outer), Ambient.now()
        for tensor in tensors_in(args):
            self.recorder.add_argument(tensor)
        with _compat.without_modes(), outer.fake_mode:
            with self.recorder:
                self.results = list(function(*args))
                self.tensors = tensors_in(self.results)
                self.recorder.end(self.tensors, tensors_in(args))
            with _compat.without_autocast():
                for work in self.recorder.deferred:
                    work()
        _require(not (fault := self.recorder.why_no_region()), str(fault))
        _require(Ambient.now() == before, "changes a setting")
        _require(all(map(_is_plain, self.tensors)), "gives a sparse, conjugate or negative tensor")
        outer.chose_attention |= self.recorder.chose_attention

    def require_own_memory(self, count: int | None = None) -> None:
        """Results of a region alias nothing and are dense, so eager's first `count` must be so too."""
        own = self.tensors[:count]
        is_dense = all(_same_layout(tensor, _dense_like(tensor)) for tensor in own)
        _require(is_dense and self.recorder.has_separate_outputs(len(own)), "gives views")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NeedsEager(f"a body that {otherwise} is not compiled as a region")


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _dense_like(tensor: Tensor) -> Tensor:
    with _compat.without_modes(), tensor.fake_mode, _compat.python_dispatcher():  # type: ignore[attr-defined]
        return torch.empty_like(tensor)


def _same_type(a: Tensor, b: Tensor) -> bool:
    return Form.of(a) == Form.of(b)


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
    return [_stand_in(recorder, _dense_like(first), is_followed and is_inexact(first)) for first in carried]


def _as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    """A number or a tensor of one element, as a CPU tensor with no dimensions."""
    if isinstance(number, Tensor):
        return number.detach().reshape(()).to(_CPU, dtype)
    return _current().new_scalar("aten.full.default", [[], number, dtype, None, _CPU, None], dtype, _CPU)


def _as_integer(tensor: Tensor) -> Any:
    recorder = _current()
    recorder.become_symbolic()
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
    likes: Sequence[Tensor],
    followed: Sequence[bool] | None = None,
    turns: Any = None,
) -> list[Tensor]:
    """A call with results of the types of `likes`. The constants that the bodies in `rest` read become operands."""
    recorder = _current()
    literals = (literal for body in rest if isinstance(body, Recorder) for literal in body.literals)
    tensors = [*tensors_in(operands), *map(recorder.capture, literals)]

    def make() -> tuple[Tensor, ...]:
        return tuple(_stand_in(recorder, like, requires_grad=False) for like in likes)

    results = list(_Results.apply(make, followed or list(map(is_inexact, likes)), recorder.line, *tensors))
    versions = list(zip(results, map(_compat.version_of, likes), strict=True))
    recorder.call_regions(op, [tensors, 0, *rest], versions, turns)
    return results


def _in_places(body: _Body, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The body's results, with these in place of its tensors."""
    _require(not any(isinstance(result, SYMBOLIC) for result in body.results), "gives a number")
    given = iter(tensors)
    return tuple(next(given) if isinstance(result, Tensor) else result for result in body.results)


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    recorder = _current()
    flag = _as_tensor(predicate, torch.bool)
    then, otherwise = (_Body(recorder, branch, _stand_ins(recorder, operands)) for branch in (if_true, if_false))
    for body in (then, otherwise):
        body.require_own_memory()
    for a, b in zip(then.results, otherwise.results, strict=True):
        _require(_same_layout(a, b) if isinstance(a, Tensor) else a == b, "gives another type than the other branch")
    return _in_places(then, _emit("firesteel.if", operands, [flag, then.recorder, otherwise.recorder], then.tensors))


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
    rest, likes = [body.recorder, len(carried), len(xs), count, False], [*body.tensors[: len(carried)], *stacks]
    return _in_places(body, _emit("firesteel.scan", [*carried, *xs, *captured], rest, likes))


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
    turns = _compat.new_integer(recorder.fake_mode)
    results = _emit("firesteel.while", [*first, *captured], [body.recorder, len(first)], body.tensors, turns=turns)
    return tuple(unpack(results[1:]))


def invoke(function: Any, name: Hashable, *operands: Any, accepts: Callable[[Recorder], bool] = bool) -> Any:
    """A body that is better off among its neighbors, or that a region cannot express, is inlined.

    So is one whose recording `accepts` turns down.
    """
    recorder, tensors = _current(), tensors_in(operands)
    if recorder.checkpointed or len(set(map(id, tensors))) < len(tensors):
        return function(*operands)
    key = (function.graph, name, Ambient.now(), *(_signature(recorder, operand) for operand in operands))
    if key not in recorder.invoked:
        recorder.invoked[key] = _invoked_body(recorder, function, operands)
    if (body := recorder.invoked[key]) is None or not accepts(body.recorder):
        return function(*operands)
    results = _emit("firesteel.invoke", operands, [body.recorder], body.tensors, body.recorder.outputs_require_grad())
    pairs = zip(results, body.tensors, strict=True)
    return _in_places(body, [it if _compat.base_of(own) is None else it.view_as(it) for it, own in pairs])


def _signature(recorder: Recorder, operand: Any) -> Hashable:
    if isinstance(operand, Tensor):
        return operand.dtype, operand.device, str((operand.shape, operand.stride())), recorder.is_followed([operand])
    goes_by_identity = isinstance(operand, (torch.SymFloat, torch.SymBool))
    return type(operand).__name__, _compat.identity(operand) if goes_by_identity else str(operand)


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
    return body if body.recorder.is_worth_sharing() else None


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
    "invoke_subgraph": invoke,
}
