"""Tensor subclasses: those that only tag a tensor, and wrappers around other tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel import _core


def compiled(function, **settings):
    return torch.compile(function, backend="firesteel", **settings)


def two(*sizes):
    return TwoTensor(torch.randn(sizes) / 2, torch.randn(sizes) / 2)


def opened(value):
    if isinstance(value, TwoTensor):
        return {"a": opened(value.a), "b": opened(value.b)}
    if isinstance(value, (list, tuple)):
        return [opened(item) for item in value]
    return value.values() if getattr(value, "is_nested", False) else value


def check(function, use, **settings):
    """`use` makes its arguments, calls what it is given, and returns all that is to be compared."""
    torch.manual_seed(0)
    expected, ours = opened(use(function)), compiled(function, **settings)
    _core._census()
    for _ in range(2):
        torch.manual_seed(0)
        torch.testing.assert_close(opened(use(ours)), expected)
    assert _core._census()[1] > 0


def trained(make):
    def use(function):
        args = [arg.requires_grad_() for arg in make()]
        result = function(*args)
        return result, torch.autograd.grad(result.square().mean(), args)

    return use


def layer(x, w):
    return F.dropout((x @ w).tanh() * 2, 0.25) + x.mean()


class Weight(nn.Parameter):
    pass


class Empty(torch.Tensor):
    pass


@pytest.mark.parametrize("tag", [Weight, lambda x: x.as_subclass(Empty)], ids=["parameter", "empty"])
def test_a_tag_compiles_and_results_have_the_class_that_eager_gives(tag):
    def use(function):
        x, w = torch.randn(3, 4, requires_grad=True), tag(torch.randn(4, 4))
        result = function(x, w.requires_grad_())
        gradients = torch.autograd.grad(result.square().sum(), (x, w))
        return type(result) is Empty, [it.as_subclass(torch.Tensor) for it in (result, *gradients)]

    check(layer, use)


def test_a_torchvision_image_compiles():
    images = pytest.importorskip("torchvision.tv_tensors")
    check(lambda x: (x * 2).sin().mean(0), lambda function: function(images.Image(torch.rand(3, 4, 4))))


def test_a_subclass_that_hides_its_contents_runs_eager_and_the_warning_names_it():
    class Rounded(nn.Parameter):
        def sum(self):
            return self.detach().round().sum()

    weight = Rounded(torch.randn(5))
    with pytest.warns(firesteel.FallbackWarning, match="weight.* is a Rounded.*override sum in __torch_function__"):
        result = compiled(lambda weight: weight.sum() * 2, options={"fallback": "warn"})(weight)
    assert result == weight.sum() * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: (two(3, 4), two(4, 4)),
        lambda: (torch.randn(3, 4), two(4, 4)),
        lambda: (TwoTensor(two(3, 4), two(3, 4)), TwoTensor(two(4, 4), two(4, 4))),
    ],
    ids=["both", "mixed", "nested"],
)
def test_wrappers_as_arguments_results_and_gradients(make):
    check(layer, trained(make))


def test_tangents_may_be_plain_wrapped_or_absent():
    def use(function):
        x = two(5).requires_grad_()
        outputs, tangents = function(x), (torch.randn(5), two(5))
        return [torch.autograd.grad(y, x, tangent, retain_graph=True) for y in outputs for tangent in tangents]

    check(lambda x: ((hidden := x.sin()).exp(), hidden.cos()), use)


def test_unrelated_outputs_have_backward_passes_of_their_own():
    def use(function):
        x, y = two(5).requires_grad_(), two(5).requires_grad_()
        for output in function(x * 2, y):
            output.sum().backward()
        return x.grad, y.grad

    check(lambda x, y: (x.sin().exp(), y.cos().exp()), use)


def test_writes_reach_wrappers_and_their_histories():
    def f(x, total):
        total.add_(x.detach().cos())
        return x.mul_(3).sin(), x[1:]

    def use(function):
        leaf, total = two(5).requires_grad_(), two(5)
        x = leaf * 2
        y, view = function(x, total)
        return x, y, total, total._version, view._base is x, torch.autograd.grad((x * y).sum() + view.sum(), leaf)

    check(f, use)


def test_a_saved_wrapper_may_not_be_overwritten():
    x, w = two(5).requires_grad_(), two(5)
    y = compiled(lambda x, w: (x * w).sin())(x, w)
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_second_and_third_derivatives():
    def use(function):
        x, w = two(3, 4).requires_grad_(), two(4, 4).requires_grad_()
        found = [function(x * 0.5, w)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sin().sum(), (x, w), create_graph=True)
        return found

    check(lambda x, w: (x @ w).mul(0.2).tanh(), use)


def test_new_sizes_need_no_compile():
    function = compiled(lambda x, w: (x @ w).tanh().view(x.shape[0] * 2, 2).sum(1), dynamic=True)
    for rows in range(5, 9):
        use = trained(lambda: (two(rows, 4), two(4, 4)))  # noqa: B023
        torch.manual_seed(0)
        expected = opened(use(function.__wrapped__))
        torch.manual_seed(0)
        _core._census()
        torch.testing.assert_close(opened(use(function)), expected)
        assert rows < 8 or _core._census()[0] == 0


def test_jagged_batches_train():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8))
    reference, function = copy.deepcopy(model), compiled(model, dynamic=True)
    for lengths in (2, 5, 3), (4, 1, 2, 6), (3, 3, 9):
        x = torch.nested.nested_tensor([torch.randn(length, 4) for length in lengths], layout=torch.jagged)
        ours, theirs = function(x), reference(x)
        assert ours.shape == theirs.shape
        for result in ours, theirs:
            result.values().sin().sum().backward()
        torch.testing.assert_close(ours.values(), theirs.values())
        torch.testing.assert_close(*([p.grad for p in it.parameters()] for it in (model, reference)))


@torch.compiler.allow_in_graph
class Paired(torch.autograd.Function):
    """As float8 training does, it makes its wrappers where Dynamo does not look."""

    @staticmethod
    def forward(ctx, x):
        ctx.noise = TwoTensor(torch.rand_like(x), x.cos())
        return (ctx.noise * x).a

    @staticmethod
    def backward(ctx, gradient):
        product = ctx.noise * gradient
        return product.a + product.b


def test_a_function_that_keeps_wrappers_on_its_context():
    check(lambda x: Paired.apply(x.sin()).exp(), trained(lambda: [torch.randn(6)]))


def test_the_backward_recomputes_what_is_cheap():
    def saved_bytes(function):
        sizes = {}

        def pack(tensor):
            for half in (tensor.a, tensor.b) if isinstance(tensor, TwoTensor) else (tensor,):
                sizes[half.untyped_storage().data_ptr()] = half.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            function(two(1000).requires_grad_())
        return sum(sizes.values())

    def chain(x):
        return x.sin().cos().sin().cos()

    assert saved_bytes(compiled(chain)) == saved_bytes(chain) // 4


def test_an_argument_that_eager_does_not_save_may_be_overwritten():
    def use(function):
        x, shift = two(5).requires_grad_(), two(5)
        result = function(x, shift)
        shift.zero_()
        return torch.autograd.grad(result.sum(), x)

    check(lambda x, shift: (x + shift).sin().cos(), use)


def test_overwriting_a_saved_intermediate_is_an_error_only_for_the_results_that_need_it():
    def f(x):
        hidden = x.sin()
        return hidden.cos(), hidden.exp().mul_(2)

    x = two(5).requires_grad_()
    sound, spoiled = compiled(f)(x)
    gradients = (torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (sound, f(x)[0]))
    torch.testing.assert_close(*map(opened, gradients))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.sum().backward()


def test_returned_logits_stay_ancestors_of_the_loss_at_the_price_of_one_cut():
    def f(x, w):
        hidden = x.sin()
        logits = hidden @ w
        return logits, (logits.tanh() + hidden).mean()

    def use(function):
        x, w = two(3, 4).requires_grad_(), two(4, 4).requires_grad_()
        logits, loss = function(x, w)
        return torch.autograd.grad(loss, (logits, x, w))

    check(f, use)
    torch.compiler.reset()
    compiled(f)(two(3, 4).requires_grad_(), two(4, 4))
    assert _core._census()[0] == 2


def test_a_returned_view_that_was_written_through():
    def f(x):
        flat = (x + 1).view(-1)
        flat[1:] *= 2
        return flat

    check(f, trained(lambda: [two(2, 3)]))


def test_floor_division_of_floats_is_pythons():
    check(lambda x, r: x * int(r // 0.1), lambda function: function(two(3), 1.5), dynamic=True)


def test_the_backward_keeps_the_default_dtype_of_its_forward():
    x = two().double().requires_grad_()
    function = compiled(lambda x: (x + torch.ones(1) / 3).exp())
    torch.set_default_dtype(torch.float64)
    try:
        y = function(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.autograd.grad(y.sum(), x)[0].b == y.b


def test_a_view_that_was_made_without_grad_passes_no_gradient_on():
    def f(x):
        with torch.no_grad():
            row, column = x.sin()[0], x.t()[0]
            returned = x[1]
        return row * x, column.cos(), returned

    def use(function):
        x = two(3, 3).requires_grad_()
        results = function(x * 2)
        return results, [it.requires_grad for it in results], torch.autograd.grad(results[0].sum(), x)

    check(f, use)


def test_a_write_reaches_an_argument_that_shares_its_memory():
    def f(x, row):
        before = row.exp()
        with torch.no_grad():
            x.mul_(2)
        return before * row.detach().sin()

    def use(function):
        x = two(3, 4).requires_grad_()
        result = function(x, row := x.detach()[0].requires_grad_())
        return result, x, torch.autograd.grad(result.sum(), row)

    check(f, use)


def test_views_of_a_hidden_tensor_have_it_as_their_base():
    flat, every_other = compiled(lambda x: (flat := (x + 1).view(-1), flat[::2]))(two(2, 3))
    assert flat._base is every_other._base is not None


def test_a_piece_of_a_split_is_returned_after_a_write_to_its_base():
    def f(x):
        row = (hidden := x * 2).unbind()[0]
        hidden.sigmoid_()
        return row

    check(f, lambda function: function(two(2, 3).requires_grad_()).detach())


def test_what_only_unused_results_save_may_be_overwritten():
    def f(x, unused):
        (unused * unused).sin()
        return x.sin()

    def use(function):
        x, unused = two(3).requires_grad_(), two(3).requires_grad_()
        result = function(x, unused)
        unused.detach().zero_()
        return torch.autograd.grad(result.sum(), x)

    check(f, use)


@pytest.mark.parametrize("make", [two, lambda *sizes: nn.Parameter(torch.randn(sizes))], ids=["wrapper", "parameter"])
def test_a_subclass_on_the_right_of_a_comparison_decides_the_strides(make):
    x, y = torch.randn(4, 4).t(), make(4, 4)
    ours, theirs = compiled(lambda x, y: x < y)(x, y), x < y
    assert ours.stride() == theirs.stride()
    torch.testing.assert_close(opened(ours), opened(theirs))


def saved_and_gradients(function, args):
    """The bytes that a call saves besides its arguments, and the gradients of its results."""
    storages = {}

    def pack(tensor):
        storages.update(
            (it.untyped_storage().data_ptr(), it.untyped_storage()) for it in _core.flatten([tensor], [])[2]
        )
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = function(*args)
    given = {it.untyped_storage().data_ptr() for it in _core.flatten(args, [])[2]}
    gradients = torch.autograd.grad([it.sum() for it in results], args)
    return sum(it.nbytes() for address, it in storages.items() if address not in given), opened(gradients)


def tower(x, w, bias):
    for _ in range(5):
        x = torch.addmm(bias, x, w).tanh()
    return [x.sum(0)]


def towers(x, w, bias, *others):
    return tower(x, w, bias) + tower(*others)


def tower_arguments(rows, count=1):
    return [it.requires_grad_() for _ in range(count) for it in (two(rows, 8), two(8, 8), two(8))]


@pytest.mark.parametrize(("function", "count"), [(tower, 1), (towers, 2)])
def test_a_budget_in_bytes_holds_and_is_spent(function, count):
    args = tower_arguments(64, count)
    usual, expected = saved_and_gradients(function, args)
    saved, gradients = saved_and_gradients(compiled(function, options={"memory_budget": usual // 2}), args)
    assert usual // 4 < saved <= usual // 2
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)


def test_a_budget_that_cannot_be_met_raises_before_any_write_and_names_the_smallest():
    def f(x, w, bias):
        calls.add_(1)
        return tower(x, w, bias)

    calls, args = torch.zeros(()), tower_arguments(64)
    # The caller may overwrite the bias, so both its halves are copied.
    with pytest.raises(RuntimeError, match="smallest that can be met here is 64 bytes"):
        compiled(f, options={"memory_budget": 63})(*args)
    assert calls == 0
    assert saved_and_gradients(compiled(f, options={"memory_budget": 64}), args)[0] == 64


def test_a_budget_holds_at_the_sizes_of_each_call():
    function = compiled(tower, options={"memory_budget": 10_000}, dynamic=True)
    for rows in 16, 24, 64, 200, 25:
        args = tower_arguments(rows)
        (usual, expected), (saved, gradients) = (saved_and_gradients(it, args) for it in (tower, function))
        assert saved <= 10_000
        assert saved == usual or rows > 25
        torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)


def test_results_with_separate_histories_each_save_a_minimum_cut():
    def f(x, y):
        return x.sin().cos().sin(), y.cos().sin().cos()

    args = [two(100).requires_grad_() for _ in range(2)]
    saved, gradients = saved_and_gradients(compiled(f), args)
    assert saved == 0
    torch.testing.assert_close(gradients, saved_and_gradients(f, args)[1])


def test_a_functional_gradient_compiles_unless_an_argument_requires_grad():
    def f(x):
        return torch.func.grad(lambda y: y.sin().square().sum())(x) * x

    check(f, lambda function: function(two(4)))
    with pytest.raises(firesteel.Unsupported, match="needs detached arguments"):
        compiled(f)(two(4).requires_grad_())


def test_a_ragged_size_passes_into_a_checkpoint_and_past_it():
    def f(x):
        batch, length, _ = x.shape
        inner = checkpoint(lambda x: (x @ w).view(batch, length, 2, 2).sin(), x.cos(), use_reentrant=False)
        return inner.view(batch, length, 4).softmax(-1)

    w, function = torch.randn(4, 4, requires_grad=True), compiled(f)
    for lengths in (2, 3), (4, 1), (3, 2):
        x = torch.nested.nested_tensor([torch.randn(length, 4) for length in lengths], layout=torch.jagged)
        _core._census()
        torch.testing.assert_close(*(torch.autograd.grad(it(x).values().square().sum(), w) for it in (function, f)))
    assert _core._census()[0] == 0
