"""Corners of numerics and refusals in which a natural lowering differs from eager."""

import pytest
import torch
import torch.nn.functional as F
from observations import gradients, refuses
from scenarios import as_in_eager, compile_with_firesteel, leaf
from torch import nn


@pytest.mark.parametrize(
    "function",
    [
        lambda x, value: x.masked_fill(x > 0, value),
        lambda x, value: x + torch.full((3,), value),
        lambda x, value: x.clamp(max=value),
    ],
)
def test_a_run_time_float_must_fit_float32(function):
    run, x = compile_with_firesteel(function, dynamic=True), torch.randn(3)
    for value in (1.5, 2.5, 3e38):
        torch.testing.assert_close(run(x, value), function(x, value))
    with pytest.raises(RuntimeError, match="without overflow"):
        run(x, 1e39)


@as_in_eager
def test_an_activation_refuses_an_option_that_overflows(compile):
    runs = [compile(lambda x, k, f=f: f(x, k), dynamic=False) for f in (F.elu, F.leaky_relu, F.softplus)]
    x = torch.randn(5)
    return [(run(x, 0.5), refuses("without overflow", run, x, 1e39)) for run in runs]


@as_in_eager
def test_index_select_refuses_an_overlapping_out(compile):
    run, index = compile(lambda x, index, out: torch.index_select(x, 0, index, out=out) + 1), torch.tensor([2, 0, 1])
    x = torch.randn(5)
    outs = (x[:3], x[2:], torch.zeros(1).expand(3))
    return run(x, index, torch.zeros(3)), [refuses("single memory location", run, x, index, out) for out in outs]


@pytest.mark.cpu
@as_in_eager
def test_moments_of_huge_and_tiny_floats_stay_in_range(compile):
    run, x = compile(lambda x: torch.std_mean(x)), torch.randn(37)
    return run(x * 1e30), run(x * 1e-30)[0] * 1e30, run(torch.full((37,), 1e30))


@pytest.mark.cpu
@as_in_eager
def test_equal_elements_normalize_to_zero(compile):
    run = compile(lambda x: (F.layer_norm(x, x.shape[1:]), F.group_norm(x, 2)))
    return [run(torch.full((2, 4, 6, 8), value)) for value in (12345.1, -0.7, 987654.3)]


@as_in_eager
def test_the_first_of_tied_zeros_is_the_extreme(compile):
    x = torch.tensor([[0.0, -0.0], [-0.0, 0.0]]).repeat(1, 19)
    results = compile(lambda x: (x.max(1), x.min(1), x.max(0), x.min(0)))(x)
    return [(values.signbit(), indices) for values, indices in results]


@as_in_eager
def test_scatter_add_rounds_half_precision_once(compile):
    run, index = compile(lambda x, index, source: x.scatter_add(0, index, source)), torch.zeros(600, dtype=torch.int64)
    return [
        run(torch.zeros(2, dtype=t), index, torch.full((600,), 16.5, dtype=t)) for t in (torch.half, torch.bfloat16)
    ]


@as_in_eager
def test_attention_gradients_of_a_row_under_a_huge_finite_mask(compile):
    operands, mask = [leaf(1, 2, 8, 16) for _ in range(3)], torch.zeros(8, 8)
    mask[:2] = torch.finfo(torch.float32).min
    output = compile(lambda *operands: F.scaled_dot_product_attention(*operands))(*operands, mask)
    return output, torch.autograd.grad(output, operands, torch.randn_like(output) / 8)


@as_in_eager
def test_an_integer_to_a_negative_symbolic_power_is_a_float(compile):
    run = compile(lambda x: x * 2 ** (x.shape[0] - 7), dynamic=True)
    return [run(torch.arange(size)) for size in (5, 4, 9)]


@as_in_eager
def test_an_integer_result_is_not_written_to_a_bool(compile):
    run, x = compile(lambda x, k: (x > 0).mul_(k), dynamic=False), torch.randn(3)
    return run(x, True), refuses("can't be cast", run, x, 2)


@as_in_eager
def test_what_is_padded_without_grad_passes_none_on(compile):
    def f(x):
        with torch.no_grad():
            padded = F.pad(x, (1, 2))
        return padded.double(), F.pad(x, (2, 0)).sin()

    x = leaf(4, 3)
    outputs = compile(f)(x)
    return outputs, torch.autograd.grad(outputs[1].sum(), x)


def test_a_symbolic_size_that_is_one_broadcasts():
    def f(x):
        odd = x[:, 1::2]
        return (odd if odd.shape[1] == 1 else odd[:, :1]).masked_fill(x > 0, 1.0) + x[:, 1::2].sum()

    compiled = compile_with_firesteel(f, dynamic=True)
    for width in (2, 3, 5):
        x = torch.randn(4, 2 * width)[:, ::2]
        torch.testing.assert_close(compiled(x), f(x))


def test_a_result_of_overlapping_windows_has_eagers_strides():
    def f(x, y):
        return x.unfold(0, 2, 1) < y

    x, y = torch.randn(5, 1, 1), torch.randn(4, 1, dtype=torch.bfloat16)
    torch.testing.assert_close(compile_with_firesteel(f)(x, y), f(x, y), check_stride=True)


def test_a_view_as_a_narrower_dtype_keeps_eagers_strides():
    def f(x):
        return (x + 0).view(torch.int16)

    x = (torch.randn(3, 3) > 0).expand(2, 3, 3).transpose(0, 2)
    torch.testing.assert_close(compile_with_firesteel(f)(x), f(x), check_stride=True)


def test_backward_refuses_a_write_to_an_expanded_view():
    def f(x):
        mean = x.mean()
        mean.expand_as(x).fill_(1)
        return mean

    for function in f, compile_with_firesteel(f):
        result = function(torch.randn(4, 3, requires_grad=True))
        with pytest.raises(RuntimeError, match="more than one element"):
            result.backward()


@pytest.mark.cpu
@pytest.mark.parametrize("norm", [nn.LayerNorm(50), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)])
def test_statistics_stay_in_float32_beside_float32_parameters(norm):
    def slope(function, dtype):
        x = given.to(dtype).requires_grad_()
        return torch.autograd.grad(function(x), x, tangent.to(dtype))[0].float()

    given, tangent = (torch.randn(16, 4, 50) + 20).bfloat16(), (torch.randn(16, 4, 50)).bfloat16()
    exact = slope(norm, torch.float32)
    ours, eager = ((slope(f, torch.bfloat16) - exact).norm() for f in (compile_with_firesteel(norm), norm))
    assert ours <= 1.2 * eager


@pytest.mark.parametrize("repeat", [lambda x: x.expand(2, 3, 9), lambda x: x.view(-1).unfold(0, 9, 2)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_argument_whose_elements_overlap_is_read_whole_before_it_is_filled(repeat, dynamic):
    def f(x):
        large = x >= 0.5
        x.zero_()
        return large

    x = torch.rand(3, 9)
    ours, eager = repeat(x.clone()), repeat(x.clone())
    torch.testing.assert_close((compile_with_firesteel(f, dynamic=dynamic)(ours), ours), (f(eager), eager))


@as_in_eager
def test_a_gradient_that_sums_a_views_and_ours_has_the_layout_of_the_later(compile):
    x = leaf(3, 3)
    functions = [
        lambda x: (x.t(), x.repeat(2, 1, 1)),
        lambda x: (x.repeat(2, 1, 1), x.t()),
        lambda x: (x.repeat(2, 1, 1), x.t(), x.view(-1))[:2],
    ]
    return [gradients(compile(function)(x), x)[0].stride() for function in functions]


@as_in_eager
def test_the_branch_taken_gives_zeros_to_an_operand_that_it_does_not_use(compile):
    run = compile(lambda p, x, y: torch.cond(p, lambda x, y: x.sin(), lambda x, y: y.cos(), (x * 2, y)) + 1)
    x, y = leaf(3), leaf(3)
    return [gradients(run(torch.tensor(p), x, y), x, y) for p in (True, False)]


@as_in_eager
def test_a_derivative_that_is_not_implemented_raises_only_in_the_backward(compile):
    x = (torch.rand(3) + 1).requires_grad_()
    y = compile(lambda x: torch.igamma(x, x.detach() + 1) * 2)(x)
    with pytest.raises(NotImplementedError):
        y.sum().backward()
    return y


class Penalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        return tangent + 0.25


class Stopped(Penalized):
    @staticmethod
    def backward(ctx, tangent):
        return None


@as_in_eager
def test_a_backward_behind_one_that_gives_none_gets_zeros(compile):
    x, y, z = leaf(3), leaf(3), leaf(3)
    run = compile(lambda x, y, z: Stopped.apply(Penalized.apply(x.sin()).exp() * z) + y, fullgraph=True)
    return gradients(run(x, y, z), x, y, z)


@as_in_eager
def test_the_gradient_of_a_copy_is_converted_before_it_is_summed(compile):
    x = leaf(37)
    return gradients(compile(lambda x: torch.empty(8, 37, dtype=torch.float16).copy_(x))(x), x)


@pytest.mark.cpu
@as_in_eager
def test_the_gradient_of_a_whole_maximum_is_contiguous(compile):
    x = leaf(3, 2).t()
    return gradients(compile(lambda x: x.max())(x), x)[0].stride()
