"""One direction of one recurrent layer as an operator, with derivatives of every order.

Compiled programs run `recurrent` and `recurrent_backward` on our own kernels, in `crates/cpu-linalg/src/recurrent`.
What is written here defines them, and runs the higher derivatives. A tensor with no elements stands for an absent
result. With `batch_sizes`, the input and the output are a packed sequence's data, with a second dimension of size 1.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

NAMESPACE = "firesteel_dense"
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

_OPERANDS = (
    "Tensor input, Tensor hidden, Tensor? memory, Tensor input_weight, Tensor hidden_weight, "
    "Tensor? input_bias, Tensor? hidden_bias, Tensor? projection"
)
_COUNT = _OPERANDS.count("Tensor")
_TANGENTS = "Tensor? of_output, Tensor? of_hidden, Tensor? of_memory"
_OPTIONS, _PACKING = "str cell, bool reverse", "Tensor? batch_sizes=None"

_library = torch.library.Library(NAMESPACE, "DEF")
operators = getattr(torch.ops, NAMESPACE)


def _step(cell: str, from_input: Tensor, from_hidden: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    """The new hidden state and memory, and then what the reserve holds of the step."""
    if cell == "gru":
        (*sums, offered), (*others, recalled) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
        reset, update = ((one + other).sigmoid() for one, other in zip(sums, others, strict=True))
        candidate = (offered + recalled * reset).tanh()
        return [(hidden - candidate) * update + candidate, memory, reset, update, candidate, recalled]
    total = from_input + from_hidden
    if cell != "lstm":
        output = total.tanh() if cell == "rnn_tanh" else total.relu()
        return [output, memory, output]
    enter, forget, candidate, leave = (
        gate.tanh() if at == 2 else gate.sigmoid() for at, gate in enumerate(total.chunk(4, 1))
    )
    remembered = forget * memory + enter * candidate
    return [leave * remembered.tanh(), remembered, enter, forget, candidate, leave, memory]


def _layer(operands: Sequence[Tensor], cell: str, reverse: bool, batch_sizes: Tensor | None = None) -> list[Tensor]:
    input, hidden, memory, input_weight, hidden_weight, input_bias, hidden_bias, projection = operands

    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias if bias.numel() else None)

    order = -1 if reverse else 1
    outputs, reserve, shares = [], [], linear(input, input_weight, input_bias)
    sizes = [len(hidden)] * len(input) if batch_sizes is None else batch_sizes.tolist()
    for from_input in shares.flatten(0, 1).split(sizes)[::order]:
        rows = len(from_input)
        from_hidden = linear(hidden[:rows], hidden_weight, hidden_bias)
        output, remembered, *kept = _step(cell, from_input, from_hidden, hidden[:rows], memory[:rows])
        reserve.append(torch.cat([hidden[:rows], *kept, *([output] if projection.numel() else [])], 1))
        outputs.append(output @ projection.t() if projection.numel() else output)
        hidden, memory = torch.cat([outputs[-1], hidden[rows:]]), torch.cat([remembered, memory[rows:]])
    output, kept_rows = (torch.cat(steps[::order]).unflatten(0, input.shape[:2]) for steps in (outputs, reserve))
    return [output, hidden, memory, kept_rows]


def _filled(tensors: Sequence[Tensor | None], like: Tensor) -> list[Tensor]:
    return [like.new_empty(0) if tensor is None else tensor for tensor in tensors]


def _owned(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _nested_gradients(tensors: Sequence[Tensor], counts: Sequence[int], *options: Any) -> Sequence[Tensor]:
    if not counts:
        return _layer(tensors, *options)[:3]
    operands, tangents = tensors[: counts[-1]], tensors[counts[-1] :]
    pairs = zip(_nested_gradients(operands, counts[:-1], *options), tangents, strict=True)
    terms = [(result * tangent).sum() for result, tangent in pairs if result.requires_grad and tangent.numel()]
    if not terms:
        return [torch.zeros_like(operand) for operand in operands]
    return torch.autograd.grad(terms, operands, create_graph=True, materialize_grads=True)


def _derivative(tensors: Sequence[Tensor], counts: Sequence[int], *options: Any) -> list[Tensor]:
    """The gradients of the first `counts[-1]` tensors, given the rest as tangents, for the derivative that is one order
    lower. That of order 0 is the layer."""
    # Kernels are called below autograd, and this turns it on again.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return _owned(_nested_gradients(leaves, counts, *options))


def _forward(*args: Any) -> tuple[Tensor, ...]:
    with torch.autocast(args[0].device.type, enabled=False):
        return tuple(_owned(_layer(_filled(args[:_COUNT], args[0]), *args[_COUNT:])))


def _of_backward(args: Sequence[Any]) -> tuple[list[Tensor | None], Sequence[bool], list[Any]]:
    """The operands and tangents, which gradients are wanted, and the options. The reserve only spares work."""
    cell, reverse, wanted, *packing = args[_COUNT + 4 :]
    return [*args[:_COUNT], *args[_COUNT + 1 : _COUNT + 4]], wanted, [cell, reverse, *packing]


def _backward(*args: Any) -> tuple[Tensor, ...]:
    tensors, wanted, options = _of_backward(args)
    gradients = _derivative(_filled(tensors, args[0]), [_COUNT], *options)
    return tuple(_filled(_only(gradients, wanted), args[0]))


def _only(tensors: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [tensor if keep else None for tensor, keep in zip(tensors, wanted, strict=False)]


def _forward_types(*args: Any) -> tuple[Tensor, ...]:
    input, hidden, memory, _, weight, _, _, projection, cell, *_ = args
    (steps, batch, _), (sums, width) = input.shape, weight.shape
    kept = sums + sums // GATES[cell] * ((GATES[cell] > 1) + (projection is not None))
    shapes = (steps, batch, width), hidden.shape, (0,) if memory is None else memory.shape, (steps, batch, width + kept)
    return tuple(map(input.new_empty, shapes))


def _backward_types(*args: Any) -> tuple[Tensor, ...]:
    return tuple(args[0].new_empty(tensor.shape) for tensor in _filled(_only(args, _of_backward(args)[1]), args[0]))


def _derivative_types(tensors: Sequence[Tensor], counts: Sequence[int], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[: counts[-1]]]


def _save_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[2 if inputs[2] is None else 3 :])
    ctx.save_for_backward(*inputs[:_COUNT], output[3])
    ctx.options = inputs[_COUNT:]


def _differentiate_forward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:_COUNT])
    cell, reverse, batch_sizes = ctx.options
    gradients = operators.recurrent_backward(*ctx.saved_tensors, *tangents[:3], cell, reverse, wanted, batch_sizes)
    return (*_only(gradients, wanted), None, None, None)


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, wanted, ctx.options = _of_backward(inputs)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(gradient for gradient, keep in zip(output, wanted, strict=True) if not keep))
    ctx.save_for_backward(*tensors)


def _differentiate_backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    gradients = operators.recurrent_derivative(
        _filled([*saved, *tangents], saved[0]), [_COUNT, len(saved)], *ctx.options
    )
    return (*_only([*gradients[:_COUNT], None, *gradients[_COUNT:]], ctx.needs_input_grad), *[None] * 4)


def _save_derivative(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, counts, *options = inputs
    ctx.save_for_backward(*tensors)
    ctx.options = [*counts, len(tensors)], *options


def _differentiate_derivative(ctx: Any, tangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    gradients = operators.recurrent_derivative(_filled([*saved, *tangents], saved[0]), *ctx.options)
    return gradients, *[None] * (len(ctx.needs_input_grad) - 1)


def define(
    name: str, schema: str, run: Any, types: Any, save: Any, differentiate: Any, key: str = "CompositeExplicitAutograd"
) -> Any:
    _library.define(name + schema)
    _library.impl(name, run, key)
    operator = getattr(operators, name).default
    torch.library.register_fake(operator, types, lib=_library)
    if differentiate:
        torch.library.register_autograd(operator, differentiate, setup_context=save, lib=_library)
    return operator


recurrent = define(
    "recurrent",
    f"({_OPERANDS}, {_OPTIONS}, {_PACKING}) -> (Tensor output, Tensor hidden, Tensor memory, Tensor reserve)",
    _forward,
    _forward_types,
    _save_forward,
    _differentiate_forward,
)
define(
    "recurrent_backward",
    f"({_OPERANDS}, Tensor reserve, {_TANGENTS}, {_OPTIONS}, bool[] wanted, {_PACKING}) "
    f"-> ({', '.join(['Tensor'] * _COUNT)})",
    _backward,
    _backward_types,
    _save_backward,
    _differentiate_backward,
)
define(
    "recurrent_derivative",
    f"(Tensor[] tensors, int[] counts, {_OPTIONS}, {_PACKING}) -> Tensor[]",
    _derivative,
    _derivative_types,
    _save_derivative,
    _differentiate_derivative,
)
