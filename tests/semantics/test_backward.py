"""The backward pass as the caller sees it: which gradients exist, what is saved, and what hooks observe."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from observations import refuses
from scenarios import as_in_eager, compile_with_firesteel, leaf, outcome, saved_by_nodes
from torch import Tensor, nn
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from firesteel import _core
from firesteel._compile.variants import specialize


def saved_by(function, *args):
    return saved_by_nodes(function(*args))


@as_in_eager
def test_an_unused_output_neither_runs_nor_gives_gradients(compile):
    def f(x, spare):
        shared = x * 1
        return shared * 2, shared.sqrt() * spare

    x, spare = torch.zeros(3, requires_grad=True), leaf(3)
    compile(f)(x, spare)[0].sum().backward()
    return x.grad, spare.grad


@as_in_eager
def test_each_result_of_one_operator_may_get_a_gradient_alone(compile):
    g, x = compile(lambda x: torch.var_mean(x.exp(), 1)), leaf(3, 4)
    return [grad(sum(g(x)[at].sum() for at in used), x) for used in ([0], [1], [0, 1])]


@as_in_eager
def test_a_recorded_formula_skips_the_terms_of_results_without_a_gradient(compile):
    # With equal eigenvalues, the terms of the vectors divide by zero.
    def f(x):
        return torch.linalg.eigh(x)[0].sum(), *torch.linalg.svd(x)

    x = torch.eye(3, requires_grad=True)
    trace, _, singular, _ = compile(f)(x)
    return grad(trace, x), grad(singular.sum(), x)


@as_in_eager
def test_heads_of_a_trunk_that_saves_nothing_take_a_backward_each(compile):
    def f(x, y):
        trunk = x + y
        return trunk.sin().sum(), trunk.cos().sum()

    x, y = leaf(4), leaf(4)
    for loss in compile(f)(x, y):
        loss.backward()
    return x.grad, y.grad


@as_in_eager
def test_a_second_backward_needs_retain_graph(compile):
    x, w = leaf(3, 4), leaf(4, 4)
    loss = compile(lambda x, w: (x @ w).tanh().sum())(x, w)
    return grad(loss, w, retain_graph=True), grad(loss, (x, w)), outcome(grad, loss, w)


@as_in_eager
def test_tangents_of_any_layout_are_left_alone_and_give_eager_strides(compile):
    g, x = compile(lambda x: x.sin() * 2), leaf(4, 6)
    tangents = torch.randn(4, 6), torch.randn(6, 4).t(), torch.randn(6).expand(4, 6), torch.randn(4, 12)[:, ::2]
    gradients = [grad(g(x), x, tangent)[0] for tangent in tangents]
    return tangents, gradients, [gradient.stride() for gradient in gradients]


def test_backward_is_compiled_once_for_each_layout_and_for_all_sizes():
    g = compile_with_firesteel(lambda x: x.sin(), dynamic=True)
    g(leaf(4, 6))
    _core._census()
    for rows, columns in [(4, 6), (5, 9), (7, 3)]:
        x = leaf(rows, columns)
        for tangent in torch.randn(rows, columns), torch.randn(()).expand(rows, columns):
            torch.testing.assert_close(grad(g(x), x, tangent)[0], x.cos() * tangent)
    assert _core._census() == (2, 2, {})


@as_in_eager
def test_a_gradient_that_is_the_tangent_is_not_copied(compile):
    x, y, tangent = leaf(4), leaf(4), torch.randn(4)
    return [
        gradient.data_ptr() == tangent.data_ptr()
        for gradient in grad(compile(lambda x, y: x + y)(x, y), (x, y), tangent)
    ]


def test_a_parameter_keeps_its_gradient_without_a_copy():
    w, arrived = nn.Parameter(torch.randn(6, 4).t()), []
    w.register_hook(lambda gradient: arrived.append(gradient.data_ptr()))
    compile_with_firesteel(lambda w, x: (w * x).sum())(w, torch.randn(4, 6)).backward()
    assert (w.grad.stride(), [w.grad.data_ptr()]) == (w.stride(), arrived)


@as_in_eager
def test_writing_to_a_saved_tensor_raises_in_backward(compile):
    g, seen = compile(lambda x, w: (x.t() * w).exp()), []
    for victim in range(2):
        x, w = torch.randn(3, 3), leaf(3, 3)
        y = g(x, w)
        (x, y)[victim].detach().add_(1)
        seen.append(outcome(grad, y.sum(), w))
    return seen


@as_in_eager
def test_a_written_argument_that_is_saved_may_not_be_written_again(compile):
    def f(own_result, operand, untracked, w):
        with torch.no_grad():
            untracked.add_(1)
        return own_result.mul_(w).relu_().sum(), operand.add_(w).sin().sum(), (untracked * w).sum()

    g, w, seen = compile(f), leaf(3), []
    for victim in range(3):
        arguments = [torch.randn(3) for _ in range(3)]
        losses = g(*arguments, w)
        arguments[victim].detach().mul_(2)
        seen.append([outcome(grad, loss, w) for loss in losses])
    return seen


@as_in_eager
def test_an_expanded_argument_may_come_back_from_a_hook_as_a_copy(compile):
    x = leaf(1, 3)
    with saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
        y = compile(lambda x: x.sin().sum())(x.expand(4, 3))
    return grad(y, x)


@as_in_eager
def test_a_write_inside_raises_only_on_the_branch_that_saved_the_tensor(compile):
    def f(x, w):
        scratch = x * 2
        spoiled = scratch.sin()
        scratch.add_(1)
        return spoiled + w.cos()

    g, x, w = compile(f), leaf(3), leaf(3)
    return outcome(grad, g(x, w).sum(), x), grad(g(x, w).sum(), w)


@as_in_eager
def test_tensors_that_eager_does_not_save_may_be_overwritten(compile):
    def f(x, bias):
        hidden = x + bias
        return hidden, (hidden * 3).sin() * (x + 1)

    x, bias = leaf(64, 64), leaf(64)
    hidden, y = compile(f)(x, bias)
    for tensor in x, bias, hidden:
        tensor.detach().zero_()
    return grad(y.sum(), (x, bias))


def test_backward_reads_what_the_unpack_hook_gives():
    x = leaf(5)
    with saved_tensors_hooks(lambda tensor: tensor.detach(), torch.zeros_like):
        y = compile_with_firesteel(lambda x: x.sin())(x)
    torch.testing.assert_close(grad(y.sum(), x)[0], torch.ones(5))


@as_in_eager
def test_hooks_on_returned_activations_and_their_views_see_the_whole_gradient(compile):
    def f(x):
        hidden = x.tanh()
        row = hidden[1]
        return hidden, row, row.exp().sum() + hidden.square().sum()

    x = leaf(3, 4)
    hidden, row, loss = compile(f)(x)
    hidden.retain_grad()
    row.retain_grad()
    row.register_hook(lambda gradient: gradient * 10)
    (loss + hidden.sum()).backward()
    return hidden.grad, row.grad, x.grad


@as_in_eager
def test_a_written_argument_is_an_ancestor_of_later_results_only(compile):
    def f(h, scale):
        before = (h * 2).sin()
        h.mul_(scale)
        return before + h.cos()

    x, scale = leaf(4), leaf(4)
    h = x * 1
    y = compile(f)(h, scale)
    return grad(y.sum(), (h, x, scale)), h._version


@as_in_eager
def test_hundreds_of_outputs_keep_their_ancestry(compile):
    def f(x):
        states = [x]
        for _ in range(100):
            states.append((states[-1] * 1.01).tanh() + 0.5)
        return states[1:]

    x = leaf(3, dtype=torch.float64)
    states = compile(f)(x)
    return grad(states[-1].sum() + states[40].sum(), (states[98], states[39], x))


class Tally(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.sum())
        return gradient * 2, None


@as_in_eager
def test_a_backward_function_writes_to_a_buffer_once(compile):
    x, total = leaf(4), torch.zeros(())
    y = compile(lambda x, total: Tally.apply(x, total).sin())(x, total)
    before = total.clone()
    return before, grad(y.sum(), x), total, total._version


@as_in_eager
def test_checkpointed_dropout_keeps_its_mask(compile):
    def f(x, w):
        return checkpoint(lambda t: F.dropout(t @ w, 0.5).tanh(), x, use_reentrant=False)

    x, w = leaf(8, 8), leaf(8, 8)
    y = compile(f)(x, w)
    return y, torch.rand(3), grad(y.sum(), (x, w))


def test_checkpointed_regions_save_only_what_passes_between_them():
    def block(x, w):
        return (((x @ w).tanh() @ w).tanh() @ w) + x

    def f(x, w):
        for _ in range(3):
            x = checkpoint(block, x, w, use_reentrant=False)
        return x.sum()

    saved = saved_by(compile_with_firesteel(f), leaf(256, 16), leaf(16, 16))
    assert [tensor.shape for tensor in saved].count((256, 16)) == 3


@as_in_eager
def test_backward_runs_under_the_autocast_state_of_its_own_call(compile):
    x, w = leaf(8, 8), leaf(8, 8)
    y = compile(lambda x, w: (x @ w).sin().sum())(x, w)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = grad(y, w, retain_graph=True)
    return rounded, grad(y, w)


@as_in_eager
def test_backward_called_from_compiled_code(compile):
    def step(x):
        x.sin().square().sum().backward()
        return x.grad * 2

    return compile(step)(leaf(4))


@pytest.mark.parametrize(
    ("function", "own_activations"),
    [
        (lambda x, w: (x * w).sin().exp().tanh().sum(), 0),
        (lambda x, w: F.layer_norm(F.gelu(x + w), (512,), w, w), 1),
        (lambda x, w: F.silu(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w) * x, 0),
    ],
)
def test_cheap_chains_are_computed_again_rather_than_saved(function, own_activations):
    x, w = leaf(256, 512), leaf(512)
    saved = saved_by(compile_with_firesteel(function), x, w)
    assert sum(tensor.numel() >= x.numel() // 2 and tensor is not x for tensor in saved) == own_activations


def test_eight_threads_interleave_forwards_and_backwards():
    def f(x, w):
        return (x @ w).tanh().square().sum()

    g, w = compile_with_firesteel(f), leaf(16, 16)
    g(leaf(8, 16), w)

    def work(seed):
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(seed)).to(w.device).requires_grad_()
        want = grad(f(x, w), (x, w))
        for _ in range(20):
            for loss in [g(x, w) for _ in range(3)]:
                torch.testing.assert_close(grad(loss, (x, w)), want)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(8)))) == 8


@pytest.mark.parametrize("create_graph", [None, False, True])
def test_a_finished_call_leaves_no_tensor_behind_without_the_collector(create_graph):
    g = compile_with_firesteel(lambda x, w: ((x * w).exp() @ w).sin(), dynamic=True)

    def step(rows):
        x, w = leaf(rows, 64), leaf(64, 64)
        y = g(x[:, None], w)
        if create_graph is not None:
            (slope,) = grad(y.sum(), x, create_graph=create_graph)
            if create_graph:
                grad(slope.square().sum(), w)
        return [weakref.ref(tensor) for tensor in (x, w, y)]

    sizes = (5, 9) if create_graph else range(5, 30)
    for rows in sizes:
        step(rows)
    gc.collect()
    gc.disable()
    try:
        in_use = _core.memory_statistics()[0]
        assert not any(reference() is not None for _ in range(4) for rows in sizes for reference in step(rows))
        assert _core.memory_statistics()[0] == in_use
    finally:
        gc.enable()


def test_dropout_saves_only_its_mask():
    x, w = leaf(256, 64), leaf(64, 64)
    saved = saved_by(compile_with_firesteel(lambda x, w: F.dropout(x @ w, 0.5) + torch.ones_like(x @ w) * x), x, w)
    assert [tensor.dtype for tensor in saved if tensor is not x and tensor is not w] == [torch.bool]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: x.sgn(),
        lambda x, y: x.floor().exp(),
        lambda x, y: (x * 1).zero_().relu_(),
        lambda x, y: x.prod(0),
        lambda x, y: x.cummax(0).values,
        lambda x, y: x ** y.detach(),
        lambda x, y: x**0,
        lambda x, y: 2**x,
        lambda x, y: x.detach().copysign(y),
        lambda x, y: x.div(y, rounding_mode="floor"),
        lambda x, y: x.div(y.detach(), rounding_mode="trunc"),
        lambda x, y: x.detach().div(y, rounding_mode="trunc"),
        lambda x, y: x.gather(0, (y > 0).long()),
        lambda x, y: x.index_add(0, torch.arange(3, device=x.device), y),
        lambda x, y: x.index_copy(0, torch.arange(3, device=x.device), y),
        lambda x, y: torch.std_mean(x, 0)[1],
        lambda x, y: torch.var_mean(x, 0)[1],
    ],
)
def test_what_eager_saves_is_checked_for_writes_although_no_gradient_reads_it(f):
    def is_refused(run, overwritten):
        leaves = leaf(3, 3), leaf(3, 3)
        tensors = [tensor * 1 for tensor in leaves]
        tensors.append(run(*tensors))
        tensors[overwritten].detach().mul_(2)
        return refuses("inplace operation", lambda: grad(tensors[-1].sum(), leaves, allow_unused=True))

    compiled = specialize(f)
    assert [is_refused(compiled, at) for at in range(3)] == [is_refused(f, at) for at in range(3)]


@pytest.mark.parametrize(
    "activate",
    [F.elu_, F.celu_, F.leaky_relu_, lambda x: F.leaky_relu_(x, -0.5), Tensor.acosh_, Tensor.asinh_, Tensor.atanh_],
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_an_operator_in_place_has_eagers_derivative_for_that_form(activate, overwrite):
    @as_in_eager
    def step(compile):
        x = leaf(9)
        y = compile(lambda x: activate(x * 0.25))(x)
        if overwrite:
            y.detach().zero_()
        return outcome(lambda: grad(y.sum(), x))

    step()


@as_in_eager
def test_a_branch_that_the_pass_does_not_need_neither_raises_nor_writes(compile):
    x, y, z, total = leaf(4), leaf(4), leaf(4), torch.zeros(())
    loss = compile(lambda x, y, z, total: (x // 2 + Tally.apply(y, total) + z.sin()).sum())(x, y, z, total)
    passes = [(grad(loss, wanted, retain_graph=True), total.clone()) for wanted in (z, y, z)]
    return passes, refuses("not implemented", grad, loss, x)
