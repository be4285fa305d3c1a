"""What a trace cannot see in its arguments alone: memory passed on, outer history, and Python state."""

import collections

import pytest
import torch
from harness import aliases, grads
from scenarios import IS_OLD_TORCH, WithTail, leaf
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from firesteel.functorch import aot_function, memory_efficient_fusion, nop

pytestmark = pytest.mark.cpu
SETTINGS = {"strength": 3.0}


@pytest.fixture(params=["nop", "fusion"])
def compile(request):
    return (lambda f, **options: aot_function(f, nop, **options)) if request.param == "nop" else memory_efficient_fusion


class Reverse(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -SETTINGS["strength"] * gradient

    @staticmethod
    def jvp(ctx, tangent):
        return tangent.view_as(tangent)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: (Reverse.apply(x), x.sin()),
        lambda x: (Reverse.apply(x[1:]),) * 2,
        lambda x: (Reverse.apply(hidden := x * 2), hidden),
        lambda x: WithTail.apply(x),
    ],
)
def test_an_alias_that_a_function_returns_shares_memory(compile, f, dynamic):
    compiled = compile(f, dynamic=dynamic)
    for x in (leaf(3), leaf(5)):
        got, want = compiled(x), f(x)
        assert aliases(x, *got) == aliases(x, *want) and (got[0] is got[1]) == (want[0] is want[1])
        assert [y.storage_offset() for y in got] == [y.storage_offset() for y in want]
        assert_close((got, grads(got, x)), (want, grads(want, x)))


def test_such_an_alias_shares_the_version_and_refuses_writes(compile):
    x = leaf(3) * 1
    y = compile(Reverse.apply)(x)
    with pytest.raises(RuntimeError, match="is a view"):
        y.mul_(2)
    x.detach().add_(1)
    assert y._base is x and y._version == x._version


def written_afterwards(x):
    hidden = x * 1
    alias = Reverse.apply(hidden)
    hidden.detach().mul_(2)
    return alias.detach() + x


def used_and_returned(x):
    return (alias := Reverse.apply(x)), alias.sin()


def new_leaf(x):
    start = (x.detach() * 2).requires_grad_()
    return start, start * x


def with_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda saved: saved):
        return x.sin()


@pytest.mark.parametrize("f", [written_afterwards, used_and_returned, new_leaf, with_hooks])
def test_what_a_direct_trace_would_change_is_kept(compile, f):
    x = leaf(3)
    got = compile(f)(x)
    assert_close((got, grads(got, x)), (f(x), grads(f(x), x)))


def test_a_checkpoint_updates_statistics_again(compile):
    norm = nn.BatchNorm1d(3)
    compile(lambda x: checkpoint(norm, x, use_reentrant=False))(leaf(4, 3)).sum().backward()
    assert norm.num_batches_tracked == 2


def test_a_packed_sequence_and_a_generator_go_in_and_out(compile):
    layer, packed = nn.GRU(3, 2), nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 3), [3, 1])
    assert_close(compile(layer)(packed)[1], layer(packed)[1])
    assert_close(list(compile(lambda x: (row * 2 for row in x))(packed.data)), list(packed.data * 2))


def test_a_users_compiler_does_not_miss_a_change_of_the_default_dtype():
    def f(x):
        torch.set_default_dtype(torch.float64)
        try:
            return x / 3
        finally:
            torch.set_default_dtype(torch.float32)

    assert aot_function(f, nop)(torch.tensor(1)).item() == 1 / 3


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.func.vmap(Reverse.apply)(x * 2).sin(),
        lambda x: torch.func.grad(lambda y: Reverse.apply(y * 2).sin().sum())(x),
        lambda x: torch.func.jvp(lambda y: Reverse.apply(y * 2).sin(), (x,), (x,)),
        lambda x: torch.func.vmap(torch.func.grad(lambda y: Reverse.apply(y * 2).sin().sum()))(x),
    ],
)
def test_a_function_keeps_its_backward_inside_a_transform(compile, f):
    x = leaf(2, 3)
    got, want = compile(f)(x), f(x)
    assert_close((got, grads(got, x)), (want, grads(want, x)))


def test_an_inner_gradient_follows_the_history_of_the_arguments(compile):
    compiled, w, other = compile(lambda h, w: torch.autograd.grad((h * w).sum(), w)[0]), leaf(3), leaf(3)
    assert_close(compiled(other.sin(), w), other.sin())
    assert_close(compiled(w.sin(), w), w.sin() + w * w.cos())


def test_offsets_and_leaves_are_checked_if_they_are_read(compile):
    compiled, x = compile(lambda x: (x.storage_offset(), x.is_leaf)), leaf(4)
    assert [compiled(y) for y in (x, x * 1, x[1:3], x[2:])] == [(0, True), (0, False), (1, False), (2, False)]


def test_what_a_backward_function_names_is_checked(compile, monkeypatch):
    compiled, x = compile(lambda x: Reverse.apply(x).sum()), leaf(1)
    for strength in (1.0, 2.0):
        monkeypatch.setitem(SETTINGS, "strength", strength)
        assert torch.autograd.grad(compiled(x), x)[0] == -strength


@pytest.mark.parametrize("make", [list, lambda: collections.deque(maxlen=None if IS_OLD_TORCH else 2)])
def test_a_cache_that_starts_empty_is_read(compile, make):
    def stepper(cache):
        return lambda x: cache.append(x * 2) or torch.cat(list(cache))

    compiled, eager = compile(stepper(make())), stepper(make())
    for x in torch.randn(5, 2):
        assert_close(compiled(x), eager(x))


def test_sets_keyword_defaults_and_class_attributes_are_checked(compile):
    class Table:
        sizes = (1,)

    names, scale, x = {"a"}, [1], torch.ones(())

    def f(x, *, scale=scale):
        return x * len(names) * scale[0] * Table.sizes[0]

    compiled = compile(f)
    assert compiled(x) == 1
    names.add("b")
    assert compiled(x) == 2
    scale[0] = 3
    assert compiled(x) == 6
    Table.sizes = (5,)
    assert compiled(x) == 30


def test_a_returned_view_that_a_write_has_spoiled_is_refused_on_use():
    def f(x):
        base = x * 2
        with torch.no_grad():
            view = base[1:]
        base.add_(1)
        return view

    view = memory_efficient_fusion(f)(torch.randn(3, requires_grad=True))
    with pytest.raises(RuntimeError, match="created in no_grad mode"):
        view.sum()
