"""Branches and loops for generated programs.

Under Dynamo each is PyTorch's operator. Otherwise it is plain Python, because in eager those operators compile their
bodies on each call, and have no second derivative. A body maps `h` and `w` to anything that broadcasts to `h`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

Body = Callable[[Tensor, Tensor], Tensor]


class _OneNode(torch.autograd.Function):
    """As the operators do, gives the result a history if any operand has one, and each operand a gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *operands: Tensor) -> Tensor:
        ctx.zeros = [torch.zeros_like(operand) for operand in operands]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:
        return tangent, *ctx.zeros


def _own(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _turn(body: Body, h: Tensor, w: Tensor) -> Tensor:
    return _own((h * 0.5 + body(h, w).expand_as(h)).to(h.dtype))


def _reading(body: Body) -> Body:
    """Dynamo drops an operand that no body reads, and it then gets no gradient."""
    return lambda h, w: body(h, w) + (w * 0).sum().to(h.dtype)


def _tied(result: Tensor, *operands: Tensor) -> Tensor:
    return _OneNode.apply(result, *operands)  # type: ignore[no-any-return]


def _rehearse(body: Body, h: Tensor, w: Tensor) -> None:
    """Dynamo traces a body even if it never runs."""
    with torch.random.fork_rng([] if h.is_cpu else [h.device]), torch.no_grad():
        _turn(body, h, w)


def branch(chooser: Tensor, then: Body, otherwise: Body, h: Tensor, w: Tensor) -> Tensor:
    then, predicate, h, w = _reading(then), (chooser > 0).sum() % 2 == 0, h.clone(), w.clone()
    if torch.compiler.is_compiling():
        return torch.cond(predicate, lambda h, w: _turn(then, h, w), lambda h, w: _turn(otherwise, h, w), (h, w))  # type: ignore[no-any-return]
    _rehearse(otherwise if predicate else then, h, w)
    return _tied(_turn(then if predicate else otherwise, h, w), h, w)


def repeat(chooser: Tensor, body: Body, h: Tensor, w: Tensor) -> Tensor:
    """Up to five turns."""
    left, h, w = (chooser > 0).sum() % 6, _own(h), w.clone()
    if torch.compiler.is_compiling():
        return torch.while_loop(  # type: ignore[no-any-return]
            lambda left, _, w: left > 0, lambda left, h, w: (left - 1, _turn(body, h, w), w.clone()), (left, h, w)
        )[1]
    _rehearse(body, h, w)
    last = h
    for _ in range(int(left)):
        last = _turn(body, last, w)
    return _tied(last, h, w)


def fold(body: Body, rows: Tensor, w: Tensor, reverse: bool) -> Tensor:
    """The running values, and then the last again."""
    rows, w = rows.clone(), w.clone()
    first = _own(rows[0])

    def step(h: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        h = _turn(_reading(body), h + row, w)
        return h, h.clone()

    if torch.compiler.is_compiling():
        last, running = scan(step, first, rows, reverse=reverse)
        return torch.cat([running, last[None]])
    last, values = first, []
    for row in rows.flip(0) if reverse else rows:
        last, value = step(last, row)
        values.append(value)
    return _tied(torch.stack([*(values[::-1] if reverse else values), last]), rows, w)


def each(body: Body, rows: Tensor, w: Tensor) -> Tensor:
    body, rows, w = _reading(body), rows.clone(), w.clone()
    if torch.compiler.is_compiling():
        return map_rows(lambda row, w: _turn(body, row, w), rows, w)  # type: ignore[no-any-return, arg-type]
    return _tied(torch.stack([_turn(body, row, w) for row in rows]), rows, w)


CONTROL = {function.__name__: function for function in (branch, repeat, fold, each)}
