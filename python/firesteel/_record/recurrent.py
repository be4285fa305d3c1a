"""Keeps LSTMs, GRUs and plain recurrent layers in the graph: on the CPU as one operator for each layer and direction,
and on a GPU as one call of cuDNN.

To learn the types of such a call, Dynamo would run it on fake tensors a step at a time, which is slow and fixes the
length of the sequence. So, while it compiles for us, we answer in its place where the call can stay, and mark on its
node whether it does. The recording decides for a node without a mark. A call that cannot stay cuts the graph, and keeps
eager's autograd nodes.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from firesteel import _compat, _core
from firesteel._record.cudnn_layers import MODES, computing_dtype, cudnn_layers
from firesteel._record.obstacles import NeedsEager
from firesteel._record.recurrent_operators import GATES, recurrent

_MARK = "firesteel_recurrent"


def replacement_for_layers(node: Node) -> Callable[..., Any] | None:
    """What to record for a node whose role is "recurrent", unless it is known not to stay in the graph."""
    is_kept = _compat.role(node.target) == "recurrent" and node.meta.get(_MARK, True)
    return functools.partial(_recorded, node.target.__name__) if is_kept else None  # type: ignore[union-attr]


def _recorded(cell: str, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    if kwargs or not suits(cell, *args):
        raise NeedsEager(f"this {cell} is not compiled")
    return stack_of_layers(cell, *args)


def stack_of_layers(cell: str, *args: Any) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, with eager's draws, strides and views."""
    input, hx, params, (has_biases, num_layers, dropout, train, bidirectional, batch_first), sizes = _as_padded(args)
    states = list(hx) if cell == "lstm" else [hx]
    sequence = (input.transpose(0, 1) if batch_first else input).contiguous()
    if input.is_cuda:
        sequence, *weights = (tensor.to(computing_dtype(tensor)) for tensor in (sequence, *params))
        hidden, memory, *_ = *(state.to(sequence.dtype).contiguous() for state in states), None
        sequence, *finals = cudnn_layers(
            sequence, hidden, memory, weights, MODES[cell], num_layers, bidirectional, train
        )
    else:
        rate = dropout * train
        sequence, *finals = _layer_by_layer(cell, sequence, states, params, has_biases, num_layers, rate, sizes)
    if batch_first:
        is_view = cell == "lstm" and input.is_cpu
        sequence = sequence.transpose(0, 1) if is_view else sequence.clone().transpose_(0, 1)
    return sequence if sizes is None else sequence.squeeze(1).clone(), *finals[: len(states)]


def _as_padded(args: Sequence[Any]) -> tuple[Tensor, Any, Sequence[Tensor], list[Any], Tensor | None]:
    """The input, the states, the parameters, the options, and the batch sizes if the sequence is packed."""
    if isinstance(args[3], bool):
        return args[0], args[1], args[2], list(args[3:]), None
    return args[0].unsqueeze(1), args[2], args[3], [*args[4:], False], args[1]


def _layer_by_layer(
    cell: str,
    sequence: Tensor,
    states: list[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    rate: float,
    batch_sizes: Tensor | None,
) -> tuple[Tensor, ...]:
    directions, each = len(states[0]) // layers, len(params) // len(states[0])
    finals: list[list[Tensor]] = [[] for _ in states]
    for layer in range(layers):
        if layer and rate:
            sequence = torch.dropout(sequence, rate, True)
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            weights: list[Tensor | None] = [*params[at * each : (at + 1) * each], None]
            weights[2:2] = [] if has_biases else [None, None]
            hidden, memory, *_ = *(state[at] for state in states), None
            reverse = at > layer * directions
            output, *after = recurrent(sequence, hidden, memory, *weights[:5], cell, reverse, batch_sizes)
            outputs.append(output)
            for final, state in zip(finals, after, strict=False):
                final.append(state)
        sequence = torch.cat(outputs, 2) if directions > 1 else outputs[0]
    return sequence, *map(torch.stack, finals)


def suits(cell: str, *args: Any) -> bool:
    """Whether the call can stay in the graph. One that eager refuses is left for eager to explain."""
    input, hx, params, (has_biases, layers, dropout, train, bidirectional, batch_first), sizes = _as_padded(args)
    states = list(hx) if cell == "lstm" else [hx]
    tensors = [input, *states, *params]
    if _compat.under_transform() or not all(_is_plain(it) and it.device == input.device for it in tensors):
        return False
    if sizes is None:
        # A size that depends on data may be 0.
        if not all(_compat.hint(size) and size > 0 for tensor in tensors for size in tensor.shape):
            return False
    elif not (input.is_cpu and sizes.is_cpu and (sizes.dtype, sizes.dim()) == (torch.int64, 1)):
        return False
    if input.is_cuda:
        # cuDNN's dropout has a state of its own.
        if (dropout and train) or not torch.cudnn_is_acceptable(input) or len(set(map(computing_dtype, tensors))) > 1:
            return False
    elif not _has_kernels(input) or any(tensor.dtype is not input.dtype for tensor in tensors):
        return False
    if [tensor.dim() for tensor in (input, *states)] != [3] * (3 if cell == "lstm" else 2):
        return False
    directions, width, units = 2 if bidirectional else 1, states[0].shape[2], states[-1].shape[2]
    sums = GATES[cell] * units
    shapes: list[tuple[int, ...]] = [input.shape]
    batch = input.shape[0 if batch_first else 1] if sizes is None else states[0].shape[1]
    shapes += [(layers * directions, batch, state.shape[2]) for state in states]
    for at in range(layers * directions):
        shapes += [(sums, input.shape[2] if at < directions else directions * width), (sums, width)]
        shapes += [(sums,)] * (2 if has_biases else 0) + ([(width, units)] if width != units else [])
    return [tuple(tensor.shape) for tensor in tensors] == list(map(tuple, shapes))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is _compat.FakeTensor and not _compat.is_transformed(tensor) and tensor.layout is torch.strided


def _has_kernels(input: Tensor) -> bool:
    is_vectorized = (os.environ.get("FIRESTEEL_ISA") or _core.available_isas()[0]) != "portable"
    is_wide = input.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    return input.is_cpu and is_vectorized and is_wide


def answering_for_dynamo() -> Any:
    packets = [getattr(_compat.aten, cell) for cell in GATES]
    return _compat.answering_for_dynamo([op for it in packets for op in (it.input, it.data)], _answer_dynamo)


def _answer_dynamo(node: Node, *args: Any) -> Any:
    if _compat.role(node.target) != "recurrent":
        return NotImplemented
    cell = node.target.__name__  # type: ignore[union-attr]
    node.meta[_MARK] = suits(cell, *args)
    return stack_of_layers(cell, *args) if node.meta[_MARK] else NotImplemented
