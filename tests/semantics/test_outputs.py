"""What a compiled function returns: which objects, over which memory, with which history."""

import torch
from observations import gradients, observe, refuses
from scenarios import as_in_eager, leaf


def in_both_modes(compiled, *shape):
    """What `compiled` gives for a plain tensor, and for one that requires grad."""
    plain, x = torch.randn(shape), leaf(*shape)
    h = x * 1
    outputs = compiled(h)
    return observe(compiled(plain), plain), observe(outputs, h), gradients((outputs, h), x)


@as_in_eager
def test_fresh_values_have_memory_of_their_own(compile):
    g = compile(lambda x: (x.clone(), x + 0, x * 1, x.exp(), x.exp(), torch.tensor([1.0, 2.0])))
    x = torch.randn(3)
    return in_both_modes(g, 3), observe(g(x), g(x))


@as_in_eager
def test_strides_follow_each_operator(compile):
    def f(x):
        last = x.contiguous(memory_format=torch.channels_last)
        written = last * 2
        written[:, 1].add_(x[:, 0])
        return (
            last.relu(),
            x.permute(2, 0, 3, 1) + 1,
            written,
            x[..., ::2].clone(),
            x.mT.clone().mul_(x.mT.contiguous()),
        )

    return in_both_modes(compile(f), 2, 3, 4, 5)


@as_in_eager
def test_a_result_with_gaps_keeps_them(compile):
    def f(x):
        gapped = torch.empty_strided((2, 3), (8, 2)).copy_(x)
        gapped[1].mul_(2)
        return gapped

    x = leaf(2, 3)
    y = compile(f)(x)
    return y, y.stride(), y._base, gradients(y, x)


@as_in_eager
def test_an_argument_comes_back_as_itself(compile):
    return in_both_modes(compile(lambda x: (x.contiguous(), x.float(), x.mul_(2), x.sum())), 3)


@as_in_eager
def test_views_of_an_argument(compile):
    def f(x):
        return x[1:].t(), x.diagonal(), x.unfold(1, 2, 1), x[0].expand(2, 4), x.view(torch.int32), x.sum()

    return in_both_modes(compile(f), 3, 4)


@as_in_eager
def test_views_taken_before_a_write_to_the_argument(compile):
    def f(x):
        row, column = x[1], x[:, 2]
        row.sin_()
        return row, column, column * 2

    return in_both_modes(compile(f), 3, 4)


@as_in_eager
def test_a_lone_view_of_an_intermediate_is_a_view(compile):
    return in_both_modes(compile(lambda x: (x.exp()[1:, 2], x.sin().view(-1).relu_())), 3, 4)


@as_in_eager
def test_a_product_of_batches_is_no_view(compile):
    return in_both_modes(compile(lambda x: ((x @ x[0]).relu_(), x.mT.reshape(-1))), 2, 3, 3)


@as_in_eager
def test_outputs_that_alias_share_writes_versions_and_gradients(compile):
    def f(x):
        y = x * 3
        y[0] += 1
        return y[1:], y.t(), y

    x = leaf(3, 4)
    outputs = compile(f)(x)
    outputs[0].sin_()
    return observe(outputs), gradients(outputs[1], x)


@as_in_eager
def test_identity_of_outputs(compile):
    def f(x):
        y = x.exp()
        detached = y.detach()
        return y, y, y.view(3), detached, detached[1:], y.data

    x = leaf(3)
    outputs = compile(f)(x)
    return observe(outputs), gradients(outputs, x)


@as_in_eager
def test_one_of_several_views_is_not_written_if_it_requires_grad(compile):
    g = compile(lambda x: (*x.unbind(0), *(x * 2).split(2, 1)))
    pieces = g(leaf(2, 3) * 1)
    return in_both_modes(g, 2, 3), [refuses("multiple views", piece.mul_, 2) for piece in pieces]


@as_in_eager
def test_a_view_made_without_grad_passes_none(compile):
    def f(x):
        y = x.exp()
        with torch.no_grad():
            inner, outer = y[1:], x[:2]
        return inner, outer, inner * y[:2], y.detach()

    x = leaf(3)
    outputs = compile(f)(x)
    return observe(outputs, x), gradients(outputs[2], x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


@as_in_eager
def test_a_view_from_a_custom_function_runs_its_backward(compile):
    x = leaf(3)
    outputs = compile(lambda x: (Reverse.apply(x), Reverse.apply(x.exp()).sin()))(x)
    return outputs, gradients(outputs, x)


@as_in_eager
def test_numbers_pass_through_and_each_output_decides_on_grad(compile):
    def f(x, plain):
        return x.sin(), plain.sin(), x.argmax(), x > 0, None, x.shape[0] * 2, 1.5

    g = compile(f, dynamic=True)
    return [g(leaf(size), torch.randn(2)) for size in (3, 5)]


@as_in_eager
def test_gates_written_in_place_after_an_unsafe_split(compile):
    def f(x):
        keep, new, spare = (x * 2).unsafe_chunk(3, 1)
        return keep.sigmoid_() * new.tanh_(), spare.relu_()

    x = leaf(2, 6)
    outputs = compile(f)(x)
    return outputs, outputs[1].stride(), outputs[1].storage_offset(), gradients(outputs, x)


@as_in_eager
def test_writes_through_complex_views(compile):
    def f(x):
        z = torch.view_as_complex(x * 2)
        z[1:].mul_(2j)
        z.conj().imag[:2].add_(x[0])
        return z.real, z.abs()

    return in_both_modes(compile(f), 3, 2)


@as_in_eager
def test_writes_through_windows_and_expansions(compile):
    def f(x):
        y = x * 2
        windows = y.unfold(0, 3, 2)
        windows[1].sin_()
        y.expand(2, 7)[1, 4:].mul_(3)
        y.unfold(0, 2, 3).neg_()
        return windows + 1, y

    return in_both_modes(compile(f), 7)


@as_in_eager
def test_writes_along_a_long_chain_of_views(compile):
    def f(x):
        y = view = x * 1
        for _ in range(20):
            view = view[1:]
            view.mul_(1.1)
        return y, view

    return in_both_modes(compile(f), 24)


@as_in_eager
def test_views_and_writes_at_symbolic_sizes(compile):
    def f(x):
        y = x.t() * 2
        y[1:, ::2].sin_()
        y.unfold(0, 2, 2).mul_(3)
        y.as_strided((x.shape[0],), (x.shape[1],), 1).add_(x[:, 0])
        x[-1].zero_()
        return y[1:], y.sum(0)

    g = compile(f, dynamic=True)
    return [in_both_modes(g, *shape) for shape in ((3, 4), (6, 5))]


@as_in_eager
def test_parts_of_parts_are_written_at_symbolic_positions(compile):
    def f(cache, x, at):
        cache[1, :, at] = x[0, :, 0].sin()
        cache.detach()[0, 1:, at:].mul_(2)
        cache.transpose(0, 2)[at:, 1, 0].add_(x[1, 0, at:])
        return cache[1, :, :at].cos()

    g, seen = compile(f, dynamic=True), []
    for length, at in ((5, 2), (7, 4), (7, 3)):
        x = leaf(2, 3, length)
        cache = x * 1
        y = g(cache, x, at)
        seen.append((observe(y, cache), gradients((y, cache), x)))
    return seen


@as_in_eager
def test_backward_raises_only_for_what_was_saved_and_then_written(compile):
    def f(x):
        saved, copied, cloned = x.exp(), x * 1, x * 1
        copied.copy_(x.exp())
        squared = x * 1
        return saved.add_(1), copied.add_(1), cloned.sin_().add_(1), squared.mul_(squared)

    x = leaf(3)
    return [refuses("modified by an inplace operation", gradients, y, x) for y in compile(f)(x)]


@as_in_eager
def test_the_pure_forms_of_as_strided_see_the_storage(compile):
    def f(x):
        y = x * 2
        operands = y.t(), y[1:], x[1:].clone()
        copies = [torch.as_strided_copy(operand, (2, 2), (3, 1), 1) for operand in operands]
        operands = y.t().detach(), *operands[1:]
        return copies, [operand.as_strided_scatter(x[0, :2], (2,), (2,), 5) + 0 for operand in operands]

    plain, x = torch.randn(3, 4), leaf(3, 4)
    copies, scattered = compile(f)(x)
    return compile(f)(plain), copies, scattered, gradients(copies, x), gradients(scattered[2], x)
