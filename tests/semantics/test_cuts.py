"""Operators that a pure graph cannot express. Each runs on real tensors, and the rest of its graph stays compiled."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from observations import gradients, observe
from scenarios import WithTail, as_in_eager, compile_with_firesteel, leaf, outcome
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.utils.checkpoint import checkpoint

# On a GPU, a write over what it reads is a race.
pytestmark = pytest.mark.cpu


@torch.library.custom_op("test_cuts::shift", mutates_args=("target",))
def shift(target: torch.Tensor, source: torch.Tensor) -> None:
    for row in range(1, len(target)):
        target[row] += source[row - 1]


def divide_a_column_by_its_first_element(x, y):
    x = x.detach()
    x[:, 1] /= x[0, 1]
    return x * y


def write_to_overlapping_windows(x, y):
    x.unfold(0, 2, 1).add_(1)
    return x * y


def copy_overlapping_windows_onto_themselves(x, y):
    windows = x.unfold(0, 2, 1)
    return windows.copy_(windows) * 2


def multiply_into_an_operand(x, y):
    x = x.detach()
    return torch.mm(x, y.detach(), out=x) * y


def write_through_data_after_saving(x, y):
    saved = x.exp()
    saved.data.mul_(2)
    return saved + y


def overwrite_what_was_saved_through_data(x, y):
    product = x.data * y
    x.add_(1)
    return product


def return_two_histories_of_one_storage(x, y):
    doubled = x * 2
    return doubled, doubled.detach().mul_(y)


def return_a_piece_whose_base_was_written(x, y):
    doubled = x * 2
    piece = doubled.chunk(2)[0]
    doubled.mul_(y)
    return piece


def return_a_view_without_grad_whose_base_was_written(x, y):
    doubled = x * 2
    with torch.no_grad():
        transposed = doubled.t()
    doubled.copy_(y)
    return transposed


def transpose_in_place_what_has_a_view(x, y):
    doubled = x * 2
    doubled[0].zero_()
    return doubled.t_()


def restride_a_conjugate(x, y):
    return torch.complex(x, y).conj().as_strided((2,), (3,), 1).imag * 2


def return_overlapping_elements(x, y):
    return x.new_empty_strided((2, 3), (1, 1)).fill_(1), x * y


def add_lists_that_share_entries(x, y):
    torch._foreach_add_([x, y], [y, x])
    return x * y


def call_a_custom_operator_on_one_tensor_twice(x, y):
    x = x.detach()
    shift(x, x)
    return x * y


def scatter_with_a_gradient_that_eager_refuses(x, y):
    return x.scatter(1, torch.tensor([[0, 2]]), y) * 2


def write_over_what_is_read_in_a_checkpoint(x, y):
    def block(hidden):
        return F.dropout(write_to_overlapping_windows(hidden * 2, y), 0.5)

    return checkpoint(block, x, use_reentrant=False) * 3


def add_disjoint_columns(x, y):
    x[:, 0].add_(x[:, 1])
    x[1:, ::2].mul_(x[:-1, 1::2].detach().clone())
    x[:, : x.shape[1] // 2].copy_(x[:, -(x.shape[1] // 2) :])
    return x * y


def fill_with_an_own_element(x, y):
    return x.fill_(x[0, 0]) * y


def write_through_data(x, y):
    product = x * y
    data = product.data
    return product, data.add_(1), data[1:]


def write_to_results_that_count_for_themselves(x, y):
    return (x * 2).unsafe_chunk(2)[0].add_(1), x[:, 1:].select_scatter(y[0, 1:], 0, 1).add_(1), (x + y).sin_().t_()


def overwrite_a_result_that_eager_saves_and_may_not_read(x, y):
    return x.prod(0) * y, x.prod(1).add_(1)


def reuse_a_factorization(x, y):
    return torch.linalg.det(x) * y


def take_both_branches_for_each_sample(x, y):
    return torch.vmap(lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,)))(x * y)


def window_frames_that_overlap(x, y):
    return torch.stft(x, 2, 1, window=y[0, :2], return_complex=True), x[(y.t()[None] > 0).long()]


def scenario_of(function, **keywords):
    def scenario(compile):
        run, seen = compile(function, **keywords), []
        for size in (4, 6) if keywords else (4,):
            leaves = leaf(size, size), leaf(size, size)
            arguments = [tensor * 1 for tensor in leaves]
            outputs = run(*arguments)
            seen.append((outcome(observe, outputs, arguments), outcome(gradients, (outputs, arguments), *leaves)))
        return seen

    return scenario


@pytest.mark.parametrize(
    "function",
    [
        divide_a_column_by_its_first_element,
        write_to_overlapping_windows,
        copy_overlapping_windows_onto_themselves,
        multiply_into_an_operand,
        write_through_data_after_saving,
        overwrite_what_was_saved_through_data,
        return_two_histories_of_one_storage,
        return_a_piece_whose_base_was_written,
        return_a_view_without_grad_whose_base_was_written,
        transpose_in_place_what_has_a_view,
        restride_a_conjugate,
        add_lists_that_share_entries,
        call_a_custom_operator_on_one_tensor_twice,
        scatter_with_a_gradient_that_eager_refuses,
        write_over_what_is_read_in_a_checkpoint,
        reuse_a_factorization,
    ],
)
def test_only_the_awkward_operator_is_left_to_eager(function, cuts):
    as_in_eager(scenario_of(function))()
    assert 1 <= len(cuts) <= 2, cuts


@pytest.mark.parametrize(
    "function",
    [
        add_disjoint_columns,
        fill_with_an_own_element,
        return_overlapping_elements,
        write_through_data,
        write_to_results_that_count_for_themselves,
        overwrite_a_result_that_eager_saves_and_may_not_read,
        take_both_branches_for_each_sample,
        window_frames_that_overlap,
    ],
)
def test_its_harmless_neighbours_stay_in_one_piece(function, cuts):
    as_in_eager(scenario_of(function))()
    assert not cuts


def test_columns_are_known_to_be_disjoint_at_every_size(cuts):
    as_in_eager(scenario_of(add_disjoint_columns, dynamic=True))()
    assert not cuts


def test_every_repeat_of_a_line_is_cut_at_once(cuts):
    def f(x):
        for column in range(4):
            x[:, column] /= x[0, column]
            x.sin_()

    x = torch.randn(4, 4)
    want = x.clone()
    compile_with_firesteel(f)(x), f(want)
    torch.testing.assert_close(x, want)
    assert len(cuts) == len(set(cuts)) == 4


@as_in_eager
def test_a_row_of_an_expanded_argument_is_written_with_gradients(compile):
    x = leaf(3)
    rows = (x * 1).expand(2, 3)
    y = compile(lambda rows: rows[0].mul_(2).sin())(rows)
    return observe(y, rows), gradients((y, rows), x)


@as_in_eager
def test_a_returned_view_of_a_view_argument_takes_the_history_of_the_written_base(compile):
    def f(base, view):
        column = view.unsqueeze(-1).mul_(2)
        return column.sin(), column, base + 1

    x = leaf(3)
    base = x * 1
    y, column, _ = compile(f)(base, base.view(3))
    return gradients((y, column), x)


@as_in_eager
def test_a_write_to_one_argument_spoils_another_that_shares_its_version(compile):
    def f(saved, written, w):
        product = saved * w
        written.add_(1)
        return product

    run, w, rows = compile(f), leaf(3), torch.randn(2, 3)
    pairs = (rows[0], rows[1]), (rows[0], rows[0].detach()), (rows[0], rows[0].data)
    return [outcome(gradients, run(*pair, w), w) for pair in ((torch.randn(3), torch.randn(3)), *pairs)]


@as_in_eager
def test_the_caller_overwrites_what_was_saved_without_a_version_check(compile):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor, None

    state, w = torch.randn(3), leaf(3)
    outputs = [compile(f)(state, w) for f in (lambda s, w: (s.data * w).sin(), lambda s, w: Scale.apply(w, s).sin())]
    state.add_(1)
    return [gradients(y, w) for y in outputs]


@as_in_eager
def test_two_storages_over_one_array(compile):
    run, array = compile(lambda written, read: written.mul_(2)[:4] + read), numpy.arange(6, dtype=numpy.float32)
    return run(torch.randn(6), torch.randn(4)), run(torch.from_numpy(array), torch.from_numpy(array[2:]))


@as_in_eager
def test_a_storage_is_regrown_and_freed_between_kernels(compile):
    def f(shard, values):
        shard.untyped_storage().resize_(16)
        doubled = shard.copy_(values) * 2
        shard.untyped_storage().resize_(0)
        return doubled + values

    shard = torch.empty(4)
    shard.untyped_storage().resize_(0)
    return compile(f)(shard, torch.randn(4)), shard.untyped_storage().nbytes()


@as_in_eager
def test_a_checkpoint_updates_statistics_again_in_the_backward(compile):
    norm, x = nn.BatchNorm1d(3), leaf(4, 3)
    y = compile(lambda x: checkpoint(lambda hidden: norm(hidden).sin(), x, use_reentrant=False))(x)
    return y, gradients(y, x), list(norm.buffers())


@as_in_eager
def test_a_changing_float_is_rounded_to_some_digits(compile):
    run = compile(lambda x, factor: x * round(factor * 3, 2))
    return [run(torch.ones(2), factor) for factor in (0.1234, 0.5678, 2.675)]


def test_map_and_scan_run_their_compiled_bodies():
    def f(x):
        return map_rows(torch.sin, x), scan(lambda total, row: (total + row, total * row), torch.zeros(2), x)

    x = leaf(3, 2)
    got, want = compile_with_firesteel(f, fullgraph=True)(x), (x.sin(), (x.sum(0), (x.cumsum(0) - x) * x))
    torch.testing.assert_close((got, gradients(got, x)), (want, gradients(want, x)))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@as_in_eager
def test_an_alias_from_an_autograd_function_shows_later_writes_and_shares_memory(compile):
    def overwrite(x):
        a = x * 1
        Reverse.apply(a).detach().mul_(2)
        return a + 0

    return compile(overwrite)(leaf(3)), observe(compile(lambda x: WithTail.apply(x * 2))(leaf(3)))


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@as_in_eager
def test_gradients_pass_through_the_kernel_of_an_operator_without_a_derivative(compile):
    with torch.library._scoped_library("cuts_test", "FRAGMENT") as library:
        library.define("underived(Tensor x) -> Tensor")
        library.impl("underived", lambda x: x.sin() * 2, "CompositeExplicitAutograd")
        x = leaf(3)
        return gradients(compile(lambda x: torch.ops.cuts_test.underived(x) * x)(x), x)


@as_in_eager
def test_a_spoiled_view_may_pass_from_one_piece_to_the_next(compile):
    def f(x):
        half = x.chunk(2, 1)[-1]
        x.add_(x)
        with torch.no_grad():
            twice = half.expand(2, *half.shape)
        half.data.add_(1)
        x[0].add_(x[1])
        return twice

    x = leaf(4, 4).clone()
    return compile(f)(x).detach(), x


@as_in_eager
def test_a_write_to_an_expanded_argument_spreads_the_gradient_of_an_earlier_view(compile):
    def f(x):
        windows = x.unfold(1, 2, 2)
        x.detach()[-1] = 0.1
        return windows

    x = torch.randn(4, 1).expand(2, 4, 1).requires_grad_()
    return gradients(compile(f)(x), x)


@as_in_eager
def test_a_view_keeps_its_own_history_beside_a_write_to_its_base(compile):
    def read_then_write(view, base):
        total = view.sum()
        base.mul_(-3)
        return total + base.sum()

    run, x, results = compile(read_then_write), leaf(3, 4), []
    for make in (lambda base: base[:], torch.no_grad()(lambda base: base[:]), Reverse.apply):
        base = x.clone()
        results.append(gradients(run(make(base), base), x))
    return results


@as_in_eager
def test_a_view_that_is_a_leaf_gets_its_own_gradient_beside_a_write_to_its_base(compile):
    def write_then_read(view, base):
        base.mul_(-3)
        return view.sin()

    base = torch.randn(3, 4)
    view = base[1].requires_grad_()
    return gradients(compile(write_then_read)(view, base), view)


@as_in_eager
def test_a_write_through_data_reaches_what_an_earlier_piece_has_saved(compile):
    def write_after_a_cut(x):
        y = x.exp()
        y.clone().untyped_storage().resize_(0)
        y.data.add_(1)
        return y, x * 2

    x = leaf(3)
    return gradients(compile(write_after_a_cut)(x)[0], x)


@as_in_eager
def test_a_write_to_a_detached_argument_spoils_a_returned_split(compile):
    def split_then_write(x, detached):
        half = x.chunk(2)[1]
        detached.mul_(2)
        return half

    x = leaf(4)
    return outcome(lambda: compile(split_then_write)(x, x.detach()).sum().backward())


@as_in_eager
def test_a_write_through_as_strided_beyond_its_operand_takes_both_of_eagers_paths(compile):
    def double_the_storage(first):
        window = first.as_strided((2, 2), (1, 2))
        return window.add_(window).sin()

    x = leaf(4)
    return gradients(compile(double_the_storage)(x.clone()[0]), x)


@as_in_eager
def test_empty_arguments_share_a_version_too(compile):
    def save_then_write(x, other):
        y = x.sin()
        other.add_(1)
        return y

    run, x = compile(save_then_write), leaf(0, 3)
    return [outcome(lambda it=it: run(x, it).sum().backward()) for it in (torch.ones(0, 3), x.detach())]


def test_a_leaf_that_is_made_before_a_cut_has_a_history_after_it():
    def f(x):
        copy = (x + 1).requires_grad_().clone()
        torch.set_warn_always(False)
        return copy.mul_(3).detach()

    x = torch.randn(3)
    torch.testing.assert_close(torch.compile(f, backend="firesteel")(x), f(x))
