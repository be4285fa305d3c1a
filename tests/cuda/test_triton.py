"""A user's Triton kernels, as steps of a compiled program. `test_triton_interpreted.py` runs these on the CPU."""

import io

import pytest
import torch
from scenarios import as_in_eager, compile_with_firesteel, leaf

import firesteel
from firesteel.functorch import aot_function, nop

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def axpy(x, y, out, a, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, a * tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def double_rows(x, out, x_row, x_column, out_row, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row * out_row + at, 2 * tl.load(x + row * x_row + at * x_column, at < width), at < width)


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 16})], key=[], reset_to_zero=["total"])
@triton.jit
def add_to(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + at, tl.load(x + at, at < n), at < n)


def launch_axpy(x, y, out, a=2, kernel=axpy):
    kernel[(triton.cdiv(x.numel(), 32),)](x, y, out, a, x.numel(), BLOCK=32)
    return out


def doubled(x, out):
    double_rows[(x.shape[0],)](x, out, x.stride(0), x.stride(1), out.stride(0), x.shape[1], BLOCK=16)
    return out


class Square(torch.autograd.Function):
    """As Liger's kernels do, its backward writes over a tensor that it has."""

    @staticmethod
    def forward(ctx, x):
        twice = doubled(x, x.new_empty(x.shape))
        ctx.save_for_backward(twice)
        return twice * x / 2

    @staticmethod
    def backward(ctx, tangent):
        (twice,) = ctx.saved_tensors
        half = doubled(tangent, torch.empty_like(twice)) * twice / 4
        return launch_axpy(half, half, half, 1)


@torch.library.triton_op("firesteel_tests::axpy", mutates_args={})
def axpy_op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return launch_axpy(x, y, torch.empty_like(x), 2, torch.library.wrap_triton(axpy))


def axpy_backward(ctx, tangent):
    tangent = tangent.contiguous()
    return launch_axpy(tangent, tangent, torch.empty_like(tangent), 1, torch.library.wrap_triton(axpy)), tangent


axpy_op.register_autograd(axpy_backward)


def test_a_kernel_is_a_step_of_one_program(cuts):
    def f(x, y):
        return launch_axpy(x.sin(), y, torch.empty_like(x)).cos() + 1

    compiled = compile_with_firesteel(f, fullgraph=True)
    # On a GPU, later calls replay the steps around it.
    for _ in range(6):
        x, y = torch.randn(100), torch.randn(100)
        torch.testing.assert_close(compiled(x, y), f(x, y))
    assert not cuts


@as_in_eager
def test_sizes_and_the_grid_are_symbolic(compile):
    f = compile(lambda x: launch_axpy(x + 1, x, torch.empty_like(x), x.shape[0]) * 2, dynamic=True, fullgraph=True)
    return [f(torch.randn(size)) for size in (5, 70, 33)]


@as_in_eager
def test_a_write_to_an_argument_lands_between_its_readers_and_moves_no_version(compile):
    def f(x, state):
        before = state * 2
        launch_axpy(x, state, state)
        return before, state * 2

    state, f = torch.randn(40), compile(f, fullgraph=True)
    return [f(torch.randn(40), state) for _ in range(5)], state, state._version


@as_in_eager
def test_views_keep_their_strides_and_their_memory(compile):
    def f(x):
        wide, base = x.new_zeros(6, 20), x + 1
        doubled(base.t()[1:], wide[:, 3:9])
        # The kernel is given one element, and goes on from there.
        beyond = torch.empty(8)
        axpy[(1,)](base[1, :1], base[2, :1], beyond, 3, 8, BLOCK=8)
        doubled(x[:1].expand(6, 7), wide[:, 10:17])
        return wide * 2, beyond

    return compile(f, fullgraph=True)(torch.randn(6, 7))


@as_in_eager
def test_an_argument_with_gaps_is_written(compile):
    whole = torch.randn(6, 20)
    return compile(lambda x, out: doubled(x.cos(), out).sum(0), fullgraph=True)(torch.randn(6, 7), whole[:, 2:9]), whole


@as_in_eager
def test_an_autotuned_kernel_gets_the_grid_of_its_configuration(compile):
    def f(x):
        total = torch.zeros_like(x)
        add_to[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.exp(), total, x.numel())
        return total + 1

    f = compile(f, fullgraph=True)
    return [f(torch.randn(size)) for size in (150, 150, 200)]


@as_in_eager
def test_kernels_in_an_autograd_function(compile):
    def f(x):
        y = Square.apply(x.sin())
        return y.sum(), Square.apply(x).t()

    x, f, seen = leaf(6, 7), compile(f, fullgraph=True), []
    for _ in range(5):
        total, other = f(x)
        seen += total, other, *torch.autograd.grad((total, other), x, (torch.ones(()), torch.randn(7, 6)))
    return seen


@as_in_eager
def test_a_backward_with_kernels_creates_a_graph(compile):
    f, seen = compile(lambda x: Square.apply(x.sin()).sum(), fullgraph=True), []
    for rows in (4, 5, 6):
        x = leaf(rows, 3)
        (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
        seen += slope, torch.autograd.grad(slope.sum(), x)
    return seen


def test_a_kernel_in_the_graph_of_a_users_compiler():
    def f(x):
        return launch_axpy(x.sin(), x, torch.empty_like(x)) + 1

    x = torch.randn(40)
    torch.testing.assert_close(aot_function(f, nop)(x), f(x))


@as_in_eager
def test_a_triton_op_and_a_kernel_in_its_derivative(compile):
    x, y = leaf(50), leaf(50)
    loss = compile(lambda x, y: axpy_op(x.sin(), y).square().sum(), fullgraph=True)(x, y)
    return loss, torch.autograd.grad(loss, (x, y))


@as_in_eager
def test_a_backward_reads_what_a_kernel_wrote_over_a_saved_tensor(compile):
    def f(x):
        y = x.exp()
        launch_axpy(x, x, y)
        return y * 3

    x = leaf(40)
    y = compile(f, fullgraph=True)(x)
    return y, torch.autograd.grad(y.sum(), x)


def test_a_view_of_another_width_runs_eager_with_a_warning():
    def f(x):
        bytes_ = (x + 1).view(torch.int8)
        return launch_axpy(bytes_, bytes_, torch.empty_like(bytes_))

    x, compiled = torch.randn(8), compile_with_firesteel(f, fullgraph=True, options={"fallback": "warn"})
    with pytest.warns(firesteel.FallbackWarning, match=r"(?s)clone the view.*in launch_axpy"):
        torch.testing.assert_close(compiled(x), f(x))


def test_a_saved_function_finds_its_kernels_by_name():
    def f(x):
        return launch_axpy(x.sin(), x, torch.empty_like(x)).cos()

    x = torch.randn(70)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        made = torch.compile(f, backend="firesteel", fullgraph=True).aot_compile(((x,), {}))
    data = type(made).serialize(made).serialized_data
    torch.compiler.reset()
    torch.testing.assert_close(torch.compiler.load_compiled_function(io.BytesIO(data))(x), (2 * x.sin() + x).cos())
