"""A backward pass checks and frees only what eager's would, and generated programs take passes of every kind."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from scenarios import as_in_eager, compile_with_firesteel, leaf, outcome
from tools.sweep.passes import Trial, case
from tools.sweep.verdict import judge
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from firesteel import _core
from firesteel.functorch import aot_function, nop


def two_branches(x, w):
    return (x.exp() + w.sin()).sum()


@as_in_eager
def test_each_branch_takes_one_pass_without_retain_graph(compile):
    g, seen = compile(two_branches), []
    for order in "xww", "wxx", "xb", "bw":
        x, w = leaf(3), leaf(3)
        y, targets = g(x, w), {"x": x, "w": w, "b": (x, w)}
        seen.append([outcome(grad, y, targets[name]) for name in order])
    return seen


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x.exp() + w.sin()).tanh().sum(),
        lambda x, w: (x.exp() + w.sin()).sum() * 2,
        lambda x, w: (x.exp() + w).sum(),
        lambda x, w: (x + w).sum() / 2,
        lambda x, w: (x + w).sum(),
    ],
)
def test_a_second_pass_is_refused_only_if_it_meets_an_operator_that_was_freed(function):
    @as_in_eager
    def passes(compile):
        x, w = leaf(3), leaf(3)
        y = compile(function)(x, w)
        return grad(y, x), outcome(grad, y, w)

    passes()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_write_concerns_only_the_branch_that_saved_the_tensor(create_graph):
    @as_in_eager
    def passes(compile):
        x, w = leaf(3), leaf(3)
        y = compile(lambda x, w: ((x + 1).exp() * x + w.sin()).sum())(x, w)
        w.detach().add_(1)
        (slope,) = grad(y, x, create_graph=create_graph, retain_graph=True)
        curvature = grad(slope.sum(), x, retain_graph=True) if create_graph else None
        return slope, curvature, outcome(grad, y, w), outcome(y.backward), grad(y, x)

    passes()


@as_in_eager
def test_an_operator_checks_all_that_it_saved_whichever_gradient_is_wanted(compile):
    x, w = leaf(3), leaf(3)
    y = compile(lambda x, w: (x * w).sum())(x, w)
    w.detach().add_(1)
    return outcome(grad, y, w)


@as_in_eager
def test_a_write_after_the_first_pass_is_still_noticed(compile):
    x, w = leaf(3), leaf(3)
    y = compile(two_branches)(x, w)
    first = grad(y, x)
    w.detach().add_(1)
    return first, outcome(grad, y, w)


@as_in_eager
def test_a_written_argument_is_watched_only_for_the_branch_that_saved_it(compile):
    x, w, h = leaf(3), leaf(3), torch.randn(3)
    y = compile(lambda x, w, h: (h.add_(w).sin() + x.exp()).sum())(x, w, h)
    h.detach().zero_()
    return grad(y, x, retain_graph=True), outcome(grad, y, w)


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_a_value_is_never_computed_again_from_a_tensor_that_was_overwritten(size):
    def gradient(compile):
        torch.manual_seed(0)
        x, w = leaf(size), leaf(size)
        y = compile(lambda x, w: (x * w.sin()).sum())(x, w)
        w.detach().add_(1)
        return grad(y, x)

    if size > 1000:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(compile_with_firesteel)
    else:
        torch.testing.assert_close(gradient(compile_with_firesteel), gradient(lambda function: function))


@pytest.mark.parametrize("around", [None, "hooks", "checkpoint", "functorch", "budget"])
def test_the_first_pass_leaves_the_large_tensors_of_the_second_alone(around):
    def f(x, w, matrix):
        return (x @ matrix).sin().sum() + F.dropout(w @ matrix).tanh().sum()

    def gradients(function):
        torch.manual_seed(0)
        x, w, matrix = (leaf(rows, 32, dtype=torch.float64) for rows in (2048, 2048, 32))
        with saved_tensors_hooks(torch.clone, torch.detach) if around == "hooks" else contextlib.nullcontext():
            y = (
                checkpoint(function, x, w, matrix, use_reentrant=False)
                if around == "checkpoint"
                else function(x, w, matrix)
            )
        return grad(y, x), grad(y, w)

    options = {"memory_budget": "100kB"} if around == "budget" else {}
    compiled = aot_function(f, nop) if around == "functorch" else compile_with_firesteel(f, options=options)
    torch.testing.assert_close(gradients(compiled), gradients(f))


@as_in_eager
def test_two_heads_on_two_trunks_that_share_a_node(compile):
    def f(x, w):
        a, b = x.sin(), w.cos()
        return (a.exp() + b.exp()).sum(), (a.tanh() + b.tanh()).sum()

    x, w = leaf(3), leaf(3)
    first, second = compile(f)(x, w)
    return grad(first, x), grad(first, w), outcome(grad, second, x)


@pytest.mark.parametrize("penalty", [False, True])
def test_two_optimizers_take_turns_on_one_forward(penalty):
    @as_in_eager
    def train(compile):
        generator = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU(), nn.RMSNorm(8)).double()
        critic = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 1)).double()

        @compile
        def losses(z, x):
            score = critic(generator(z))
            return F.softplus(-score).mean(), F.softplus(score).mean() + F.softplus(-critic(x)).mean()

        for _ in range(2):
            x = leaf(4, 8, dtype=torch.float64)
            for model, loss in zip((generator, critic), losses(torch.randn_like(x), x), strict=True):
                if penalty and model is critic:
                    loss = loss + grad(loss, x, create_graph=True)[0].square().sum()
                model.zero_grad()
                loss.backward(inputs=list(model.parameters()), retain_graph=model is generator)
                torch.optim.SGD(model.parameters(), 0.1).step()
        return [*generator.parameters(), *critic.parameters()]

    train()


def test_a_partial_pass_frees_its_own_branch_and_the_rest_goes_with_the_graph():
    g = compile_with_firesteel(lambda x, w: (x.sin() + w.sin()).sum())
    x, w = leaf(3), leaf(3)
    arguments = x * 1, w * 1
    y, alive = g(*arguments), [weakref.ref(argument) for argument in arguments]
    del arguments
    gc.collect()
    gc.disable()
    try:
        grad(y, x)
        assert [reference() is not None for reference in alive] == [False, True]
        del y
        assert alive[1]() is None
    finally:
        gc.enable()


def test_create_graph_after_a_pass_that_freed_a_part_is_refused_rather_than_wrong():
    x, w = leaf(3), leaf(3)
    y = compile_with_firesteel(lambda x, w: (x.exp() + w.exp()).sum())(x, w)
    grad(y, x)
    with pytest.raises(RuntimeError, match="retain_graph"):
        grad(y, w, create_graph=True)


def test_passes_for_any_subset_share_one_program():
    weights = [leaf(3) for _ in range(40)]
    g = compile_with_firesteel(lambda weights: sum(weight.sin() for weight in weights).sum())
    grad(g(weights), weights)
    _core._census()
    for weight in weights:
        torch.testing.assert_close(grad(g(weights), weight)[0], weight.cos())
    assert _core._census()[0] == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("trial", "count"), [(Trial.SUBSETS, 25), (Trial.HOOKS, 15), (Trial.ANOMALY, 15), (Trial.SIZES, 3)]
)
def test_generated_programs_match_eager(trial, count, device):
    for seed in range(count):
        program = case(seed, trial, device)
        verdict = judge(program, "firesteel")
        assert not verdict.is_fault, f"{verdict.detail}\n{program}"
