"""What the recorder has to notice: ambient state, scalars, hidden writes, custom derivatives and control flow."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import refuses
from scenarios import as_in_eager, compile_with_firesteel, leaf, outcome
from torch import func, nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel import _core
from firesteel._compile.variants import specialize

CALLS = []


@torch.library.custom_op("recording::noted_sin", mutates_args=())
def noted_sin(x: torch.Tensor, label: str) -> torch.Tensor:
    CALLS.append(label)
    return x.sin()


noted_sin.register_fake(lambda x, label: torch.empty_like(x))
noted_sin.register_autograd(
    lambda ctx, gradient: (gradient * ctx.saved_tensors[0] * 3, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


class Scaled(torch.autograd.Function):
    """Its backward is not the derivative of its forward, and reads an input, an output and an intermediate."""

    @staticmethod
    def forward(x, bias, factor):
        inner = x.cos()
        return (x + bias).exp() * factor, inner

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], *output)
        ctx.factor = inputs[2]

    @staticmethod
    def backward(ctx, first, second):
        x, result, inner = ctx.saved_tensors
        weights = torch.tensor([1.0, 2.0, 3.0], device=x.device)
        return first * x * inner + second * weights, first * result * ctx.factor, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def gradients(output, *inputs, **keywords):
    return torch.autograd.grad(output.sum(), inputs, allow_unused=True, **keywords)


def programs_compiled():
    return _core._census()[0]


# Ambient state


@as_in_eager
def test_grad_mode_applies_op_by_op_and_outlives_the_call(compile):
    def f(x):
        tracked = x * 2
        torch.set_grad_enabled(False)
        return tracked, x * 3

    run, seen = compile(f), []
    for _ in range(2):
        with torch.enable_grad():
            seen.append((run(leaf(3)), torch.is_grad_enabled()))
    return seen


@pytest.mark.cpu
def test_autocast_that_is_not_undone_outlives_the_call():
    def f(x):
        before = x @ x
        torch.set_autocast_enabled("cpu", True)
        return before, x @ x

    with torch.autocast("cpu", enabled=False):
        assert [output.dtype for output in specialize(f)(torch.eye(3))] == [torch.float32, torch.bfloat16]
        assert torch.is_autocast_enabled("cpu")


@as_in_eager
def test_autocast_region_casts_the_current_weight_on_every_call(compile):
    layer = nn.Linear(4, 4, bias=False)

    def f(x):
        with torch.autocast("cpu"):
            return layer(x)

    run, x = compile(f), torch.eye(4)
    first = run(x)
    with torch.no_grad():
        layer.weight.mul_(2)
    second = run(x)
    return first, second, gradients(second, layer.weight), torch.is_autocast_enabled("cpu")


@as_in_eager
def test_inference_mode_inside_and_around(compile):
    def f(x):
        with torch.inference_mode():
            inner = F.linear(x, x).relu()
        return inner, x * 2

    outputs = compile(f)(leaf(3, 3))
    with torch.inference_mode():
        around = compile(lambda x: F.linear(x, x).reshape(-1) + 1)(leaf(3, 3))
    refusal = outcome(compile(lambda x: x.add_(1)), around.view(3, 3))
    return outputs, [tensor.is_inference() for tensor in (*outputs, around)], refusal


@as_in_eager
def test_compiling_draws_nothing_and_unused_draws_happen(compile):
    def f(x):
        torch.randn(5)
        return x.clone().uniform_() + F.dropout(x, 0.5)

    return compile(f, dynamic=True)(torch.ones(4, 6).t()), torch.rand(3)


@as_in_eager
def test_deterministic_flag_is_read_as_the_operator_runs(compile):
    run = compile(lambda x, index: x.put(index, x[:2]) + 1)
    args = torch.arange(4.0), torch.tensor([3, 2])
    before = run(*args)
    torch.use_deterministic_algorithms(True)
    try:
        return before, outcome(run, *args)
    finally:
        torch.use_deterministic_algorithms(False)


@as_in_eager
def test_default_dtype_is_read_on_each_call(compile):
    run, counts = compile(lambda counts: (counts / 2, torch.ones(2) + 1)), torch.arange(3)
    single = run(counts)
    torch.set_default_dtype(torch.float64)
    try:
        return single, run(counts)
    finally:
        torch.set_default_dtype(torch.float32)


@as_in_eager
def test_custom_operator_runs_in_order_with_its_derivative(compile):
    def f(x):
        noted_sin(x, "unused")
        return noted_sin(x, "twice") + noted_sin(x, "twice") + noted_sin(x * 2, "last")

    CALLS.clear()
    x = leaf(3)
    y = compile(f)(x)
    return y, gradients(y, x), list(CALLS)


def test_prints_happen_once_each_in_program_order(capfd):
    def f(x):
        torch.ops.aten._print("first")
        torch._higher_order_ops.print("second {}", x.sum().long())
        torch.ops.aten._print("third")
        return x * 2

    run = compile_with_firesteel(f, fullgraph=True)
    for value in (1, 2):
        run(torch.full((3,), value))
        assert capfd.readouterr().out.split() == ["first", "second", f"{3 * value}", "third"]


# Sizes and scalars


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: F.layer_norm(F.linear(x, w).relu(), (w.shape[0],)).softmax(-1),
        lambda x, w: (x @ w.t()).flatten(1)[:, 1:].mean(1),
        lambda x, w: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True) * x.shape[1] ** -0.5,
        lambda x, w: F.interpolate(F.dropout(x, 0.0), scale_factor=2.0).cumsum(1),
        lambda x, w: F.interpolate(x[None], scale_factor=(1.3, 2.1), mode="bilinear") + F.interpolate(x, 1).sum(),
        lambda x, w: F.adaptive_avg_pool2d(F.max_pool2d(F.conv2d(x[:, None], w[None, None, :2, :3]), 2, 1), 1),
        lambda x, w: (F.batch_norm(x.mT, None, None, training=True) + F.group_norm(x.mT, 3)).mT + F.normalize(x),
        lambda x, w: torch.einsum("blk,ok->bol", x, w).repeat_interleave(2, 1).flip(2).roll(1, 2).tril(),
        lambda x, w: x.relu().cumprod(1) + x.mT.cumprod(2).mT,
        lambda x, w: F.cross_entropy(x.flatten(0, 1), (x[..., 0] > 0).long().flatten()),
    ],
)
def test_dynamic_sizes_compile_once(f):
    run, w, counts = compile_with_firesteel(f, dynamic=True), leaf(7, 9, dtype=torch.float64), []
    for batch, length in ((3, 5), (4, 11), (6, 4)):
        x = leaf(batch, length, 9, dtype=torch.float64)
        programs_compiled()
        got = run(x, w)
        observed = [(y, gradients(y.square(), x)) for y in (got, f(x, w))]
        torch.testing.assert_close(*observed)
        counts.append(programs_compiled())
    assert counts[0] > 0 and counts[1:] == [0, 0]


def test_float_arithmetic_keeps_the_order_of_the_program():
    def f(x, a, b):
        return x * ((a + 1e16) + b - 1e16), x * (a / 3 * b / 7), x + math.sqrt(a) * b, x + int(a * b) + (a > b)

    run, x = compile_with_firesteel(f, dynamic=True), torch.ones(3, dtype=torch.float64)
    for a, b in ((0.3, 0.1), (2.7, 1.9), (5.1, 0.7)):
        torch.testing.assert_close(run(x, a, b), f(x, a, b), rtol=0, atol=0)


def test_changing_float_compiles_once():
    run, x = compile_with_firesteel(lambda x, rate: x * (1 - rate) + rate, dynamic=True), torch.randn(5)
    run(x, 0.5)
    programs_compiled()
    for rate in (0.25, 3.0, -1.5):
        torch.testing.assert_close(run(x, rate), x * (1 - rate) + rate)
    assert programs_compiled() == 0


def test_long_float_formula_is_computed_in_steps():
    def f(x):
        value = x[0].item()
        for _ in range(40):
            value = value * 0.5 + 0.25
        return x * value

    x = torch.tensor([0.3, 2.0], dtype=torch.float64)
    assert torch.equal(firesteel.compile(f, fullgraph=True)(x), f(x))


def test_checks_on_numbers_read_from_data_run_on_every_call():
    def f(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 4)
        return x[:n] * 2

    run, x = firesteel.compile(f, fullgraph=True), torch.arange(4.0)
    assert [run(x, torch.tensor(n)).tolist() for n in (2, 3)] == [[0, 2], [0, 2, 4]]
    assert refuses(run, x, torch.tensor(0))


def test_slices_whose_bounds_depend_on_data():
    def f(x, bounds):
        start, end = bounds.tolist()
        return x[start:end:2] * 2, x.select(0, start) + 1, x[x[:, 0] > start][-2:].sum(0)

    run, x = firesteel.compile(f, fullgraph=True), torch.arange(18.0).view(6, 3)
    for bounds in map(torch.tensor, ([1, 4], [-3, 99], [5, -4])):
        torch.testing.assert_close(run(x, bounds), f(x, bounds))


@pytest.mark.cpu
def test_split_at_indices_read_from_a_tensor():
    run, x = firesteel.compile(lambda x, at: [part * 2 for part in x.tensor_split(at)], fullgraph=True), torch.arange(6)
    for at in map(torch.tensor, ([1, 4], [2, 3])):
        torch.testing.assert_close(run(x, at), [part * 2 for part in x.tensor_split(at)])


# Writes and layouts


@as_in_eager
def test_literal_is_fresh_on_every_call(compile):
    run = compile(lambda x: (torch.tensor([1.0, 2.0]).add_(x), torch.tensor([5, 6]), torch.tensor(7.5)))
    for output in run(torch.ones(2)):
        output.zero_()
    return run(torch.ones(2))


@as_in_eager
def test_versions_move_for_writes_but_not_through_data_or_for_statistics(compile):
    def f(counted, uncounted, mean, variance):
        counted.add_(1).mul_(2)
        uncounted.data[0].add_(1)
        return F.batch_norm(counted, mean, variance, training=True)

    args = torch.randn(4, 3), torch.randn(2, 2), torch.zeros(3), torch.ones(3)
    return compile(f)(*args), args, [arg._version for arg in args]


@pytest.mark.cpu
@as_in_eager
def test_foreach_entries_run_in_order(compile):
    def f(a, b, c):
        torch._foreach_mul_([a, b], 2.0)
        torch._foreach_add_([a, b, c], [c, a, b])

    args = torch.randn(3), torch.randn(3), torch.randn(3)
    compile(f)(*args)
    return args


@as_in_eager
def test_metadata_changes_and_detach_in_place(compile):
    def f(x):
        turned, cut = (x * 2).t_().unsqueeze_(0), x * 3
        kept = cut + 1
        return turned, kept + cut.detach_()

    x = leaf(2, 3)
    turned, total = compile(f)(x)
    return turned, turned.stride(), turned._base is None, gradients(turned.sum() + total.sum(), x)


@as_in_eager
def test_view_argument_is_used_after_an_untracked_write(compile):
    def f(view):
        with torch.no_grad():
            view.mul_(2)
        return view.view(-1).sin()

    x = leaf(3, 2)
    y = compile(f)((x * 1)[1:])
    return y, gradients(y, x)


@as_in_eager
def test_overlapping_views_share_one_history(compile):
    def f(written, read, w):
        written.mul_(w)
        return read.sin()

    x, w = leaf(6), leaf(4)
    base = x * 1
    y = compile(f)(base[:4], base[2:], w)
    return y, base, gradients(y.sum() + base.sum(), x, w)


@as_in_eager
def test_layouts_that_fake_kernels_get_wrong(compile):
    def f(x):
        return x.roll(1, 2), 2**x, F.logsigmoid(x), F.batch_norm(x, None, None, training=True), x.xlogy(x[0].abs())

    run, x = compile(f), torch.randn(2, 3, 4, 5)
    outputs = *run(x.contiguous(memory_format=torch.channels_last)), *run(x.transpose(1, 2))
    return outputs, [output.stride() for output in outputs]


@as_in_eager
def test_what_changed_between_versions_of_torch(compile):
    x = torch.tensor([-0.0, 0.0, 1.0, -2.0], requires_grad=True)
    angles, clamped = compile(lambda x: (x.angle(), x.clamp(0, 1)))(x)
    return angles, gradients(clamped, x)


# Derivatives


@as_in_eager
def test_formulas_of_operators_without_a_rule(compile):
    def f(x, y):
        return torch.linalg.inv(x).lgamma().sum() + x.sort(1).values.polygamma(1).sum() + torch.cdist(x, y).sum()

    x, y = (torch.eye(3, dtype=torch.float64) * 3 + 0.4).requires_grad_(), leaf(2, 3, dtype=torch.float64)
    return gradients(compile(f, dynamic=True)(x, y), x, y)


@as_in_eager
def test_gradient_passes_a_conjugate_that_is_made_real_beneath_autograd(compile):
    z, w = leaf(4, dtype=torch.complex64), leaf(4, dtype=torch.complex64)
    y = compile(lambda z, w: (z.conj() * w).real + torch.fft.hfft(z, 4) + z.real.clone().detach_())(z, w)
    return y, gradients(y.square(), z, w)


@as_in_eager
def test_gradient_passes_forward_mode_with_a_constant_operand(compile):
    def f(x, w):
        return func.jvp(lambda t: (w + t.sin()) * w - (w - t), (x,), (x * w,))[1]

    x, w = leaf(3), leaf(2, 3)[0]
    y = compile(f)(x, w)
    return y, gradients(y, x, w)


@as_in_eager
def test_missing_derivative_raises_only_if_backward_reaches_it(compile):
    x = leaf(4)
    floored, doubled = compile(lambda x: (x // 2, x * 2))(x)
    return floored, gradients(doubled, x), outcome(gradients, floored, x)


@as_in_eager
def test_custom_function_uses_its_own_backward(compile):
    def f(x, bias):
        first, second = Scaled.apply(x, bias, x.shape[0])
        return first.sin() + second + Scaled.apply(x, bias, 0.5)[0] + Reversed.apply(x * 2)

    x, bias = leaf(2, 3), leaf(3)
    y = compile(f, dynamic=True, fullgraph=True)(x, bias)
    return y, gradients(y, x, bias)


@as_in_eager
def test_custom_function_under_func_grad(compile):
    def energy(x, bias):
        return Scaled.apply(x * 1, bias, 2)[0].square().sum()

    x, bias = torch.randn(2, 3) / 4, leaf(3)
    slope = compile(func.grad(energy))(x, bias)
    return slope, gradients(slope, bias)


@as_in_eager
def test_hook_sees_uses_that_precede_it(compile):
    def f(x):
        hidden = x * 2
        early = hidden.sin()
        hidden.register_hook(lambda gradient: gradient * 3)
        return early + hidden.square()

    x = leaf(4)
    return gradients(compile(f)(x), x)


@as_in_eager
def test_checkpoint_with_dropout(compile):
    def f(x, w):
        return checkpoint(lambda t: F.dropout((t @ w).tanh(), 0.5), x, use_reentrant=False).sin()

    x, w = leaf(6, 4), leaf(4, 4)
    y = compile(f)(x, w)
    return y, gradients(y, x, w), torch.rand(2)


@as_in_eager
def test_in_place_draw_that_also_writes_its_noise(compile):
    x = leaf(9)
    y = compile(lambda x: F.rrelu(x * 1, training=True, inplace=True))(x)
    return y, gradients(y, x)


# Graphs that are split


@as_in_eager
def test_view_returned_by_a_function_shares_memory_and_keeps_its_backward(compile):
    x = leaf(3)
    view, other = compile(lambda x: (Reversed.apply(x), x.sin()))(x)
    return view, view.data_ptr() == x.data_ptr(), gradients(view + other, x)


@as_in_eager
def test_parameter_is_given_other_data(compile):
    def f(parameter, values):
        parameter.data = values * 2
        return parameter.sin()

    parameter = nn.Parameter(torch.randn(3))
    y = compile(f)(parameter, torch.randn(3))
    return y, parameter, parameter._version, gradients(y, parameter)


@as_in_eager
def test_cond_takes_either_branch_with_gradients(compile):
    def f(x, w):
        return torch.cond(x.sum() > 0, lambda t: (t * w).sin(), lambda t: t.exp() + w, (x * 2,)) + 1

    run, w, seen = compile(f), leaf(3), []
    for sign in (1.0, -1.0, 1.0):
        x = (torch.rand(3) * sign).requires_grad_()
        y = run(x, w)
        seen.append((y, gradients(y, x, w)))
    return seen


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layer_stays_in_one_graph_and_serves_every_length(kind):
    before, layer, after = nn.Linear(3, 4), kind(4, 5, batch_first=True), nn.Linear(5, 2)

    def f(x):
        hidden = layer(before(x).tanh())[0]
        with torch.no_grad():
            scale = hidden.abs().max()
        return after(hidden[:, -1]) / scale

    run, weights, counts = firesteel.compile(f, fullgraph=True), [before.weight, layer.weight_hh_l0], []
    for batch in (2, 6, 7, 8, 9):
        x = torch.randn(batch, 3, 3)
        programs_compiled()
        got, want = run(x), f(x)
        torch.testing.assert_close((got, gradients(got, *weights)), (want, gradients(want, *weights)))
        counts.append(programs_compiled())
    assert counts[0] > 0 and counts[-2:] == [0, 0]


@as_in_eager
def test_a_weight_is_cast_once_in_an_autocast_region(compile):
    """Its gradients are then summed in half precision, and a later write does not reach the cast."""

    def f(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            first = x @ w
            with torch.no_grad():
                w.mul_(2)
            return first, x.t() @ w, (x * 3) @ w

    w = leaf(4, 4)
    outputs = compile(f)(torch.randn(4, 4), w)
    return outputs, torch.autograd.grad(sum(y.float().sum() for y in outputs), w)
