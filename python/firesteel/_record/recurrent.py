"""Keeps LSTMs, GRUs and plain recurrent layers in the graph, as one operator for each layer and direction.

To learn the types of such a call, Dynamo would run it on fake tensors a step at a time, which is slow and fixes the
length of the sequence. So, for our backend alone, we answer in its place where our kernels suit the call, and mark its
node. Any other call cuts the graph, and keeps eager's autograd nodes.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel import _compat, _core
from firesteel._record.recurrent_operators import GATES, recurrent

_MARK = "firesteel_recurrent"


def replacement_for_layers(node: Node) -> Callable[..., Any] | None:
    """What to record for a node whose role is "recurrent", if it can stay in the graph."""
    cell = node.meta.get(_MARK)
    return functools.partial(stack_of_layers, cell) if cell else None


def stack_of_layers(
    cell: str,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, with eager's draws, strides and views."""
    states = list(hx) if cell == "lstm" else [hx]
    directions = 2 if bidirectional else 1
    each = len(params) // (num_layers * directions)
    sequence = (input.transpose(0, 1) if batch_first else input).contiguous()
    finals: list[list[Tensor]] = [[] for _ in states]
    for layer in range(num_layers):
        if layer and train:
            sequence = torch.dropout(sequence, dropout, True)
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            weights: list[Tensor | None] = [*params[at * each : (at + 1) * each], None]
            weights[2:2] = [] if has_biases else [None, None]
            hidden, memory, *_ = *(state[at] for state in states), None
            output, *after = recurrent(sequence, hidden, memory, *weights[:5], cell, at > layer * directions)
            outputs.append(output)
            for final, state in zip(finals, after, strict=False):
                final.append(state)
        sequence = torch.cat(outputs, 2) if bidirectional else outputs[0]
    if batch_first:
        sequence = sequence.transpose(0, 1) if cell == "lstm" else sequence.transpose_(0, 1)
    return sequence, *map(torch.stack, finals)


def suits(cell: str, input: Tensor, hx: Any, params: Sequence[Tensor], *options: Any) -> bool:
    """Whether our kernels can run the call. One that eager refuses is left for eager to explain."""
    has_biases, layers, _, _, bidirectional, batch_first = options
    states = list(hx) if cell == "lstm" else [hx]
    tensors = [input, *states, *params]
    if not _has_kernels() or torch.is_autocast_enabled("cpu") or _compat.under_transform():
        return False
    if not all(_is_plain(tensor) and tensor.dtype is input.dtype for tensor in tensors):
        return False
    if [tensor.dim() for tensor in (input, *states)] != [3] * (3 if cell == "lstm" else 2):
        return False
    directions, width, units = 2 if bidirectional else 1, states[0].shape[2], states[-1].shape[2]
    sums = GATES[cell] * units
    shapes: list[tuple[int, ...]] = [input.shape]
    shapes += [(layers * directions, input.shape[0 if batch_first else 1], state.shape[2]) for state in states]
    for at in range(layers * directions):
        shapes += [(sums, input.shape[2] if at < directions else directions * width), (sums, width)]
        shapes += [(sums,)] * (2 if has_biases else 0) + ([(width, units)] if width != units else [])
    return [tuple(tensor.shape) for tensor in tensors] == list(map(tuple, shapes))


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) is not _compat.FakeTensor or _compat.is_transformed(tensor) or tensor.layout is not torch.strided:
        return False
    # A size that depends on data may be 0.
    is_filled = all((isinstance(size, int) or _compat.hint(size)) and size > 0 for size in tensor.shape)
    return is_filled and tensor.device.type == "cpu" and tensor.dtype in (torch.float32, torch.float64)


def _has_kernels() -> bool:
    return (os.environ.get("FIRESTEEL_ISA") or _core.available_isas()[0]) != "portable"


def _answer_dynamo(cell: str, node: Node, *args: Any) -> Any:
    if _compat.role(node.target) != "recurrent" or not _compat.is_serving_us() or not suits(cell, *args):
        return NotImplemented
    node.meta[_MARK] = cell
    return stack_of_layers(cell, *args)


for _cell in GATES:
    _compat.answer_for_dynamo(getattr(_compat.aten, _cell).input, functools.partial(_answer_dynamo, _cell))
