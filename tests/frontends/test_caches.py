"""Every cache of the call path has a limit. Calls beyond it, and those that come back, are as right as the first."""

import itertools

import torch
from scenarios import compile_with_firesteel, leaf
from torch.autograd import grad

from firesteel import _core
from firesteel._compile.variants import specialize

# More than a node keeps of anything.
MANY = 70


def test_a_node_compiles_again_for_tangents_that_it_has_forgotten():
    x = leaf(2, 2, 2, 2, 2)
    y = compile_with_firesteel(lambda x: x.sin())(x)
    orders = list(itertools.permutations(range(5)))[:MANY]
    for order in [*orders, orders[0]]:
        _core._census()
        tangent = torch.randn(x.shape).permute(order)
        torch.testing.assert_close(grad(y, x, tangent, retain_graph=True)[0], x.cos() * tangent)
        assert _core._census()[0] == 1


def test_passes_for_more_subsets_than_a_node_remembers():
    def f(weights):
        hidden = [weight.sin() for weight in weights]
        return sum(h.exp() for h in hidden).sum(), sum(hidden).sum()

    g, weights = compile_with_firesteel(f), [leaf(2, dtype=torch.float64) for _ in range(8)]
    for subset in itertools.combinations(weights, 4):
        rest = [weight for weight in weights if all(weight is not chosen for chosen in subset)]
        got, want = g(weights)[0], f(weights)[0]
        torch.testing.assert_close(grad(got, subset), grad(want, subset))
        # Batched, so that the formulas are not compiled for each subset.
        last = [grad(y, rest, torch.ones(2, dtype=y.dtype), is_grads_batched=True) for y in (got, want)]
        torch.testing.assert_close(*last)


def test_a_budget_serves_more_sizes_than_it_remembers_with_more_programs_than_it_keeps():
    def f(xs):
        return sum((x @ x.t()).sin().sum() for x in xs)

    # Only the product of the one short matrix fits, so each choice of it needs a program of its own.
    g = compile_with_firesteel(f, dynamic=True, options={"memory_budget": 2 * 3 * 3 * 8})
    choices = list(itertools.combinations(range(9), 2))
    programs = 0
    for columns, short in [*itertools.product((20, 21), choices), (20, choices[0])]:
        xs = [leaf(3 if at in short else 5, columns, dtype=torch.float64) for at in range(9)]
        for x in xs:
            torch._dynamo.mark_dynamic(x, 0)
        _core._census()
        y = g(xs)
        programs += _core._census()[0]
        torch.testing.assert_close(grad(y, xs), grad(f(xs), xs))
    assert programs > len(choices) > 32


def test_variants_beyond_the_limits():
    def f(x):
        # It is specialized for each size, so that even symbolic variants run out.
        return (x.sin() * len(x.unbind()),)

    compiled = specialize(f, limit=2)
    tensors = [torch.randn(size, dtype=dtype) for dtype in (torch.float32, torch.float64) for size in range(2, 7)]
    tensors += [torch.randn([2] * rank) for rank in range(2, 5)]
    for x in tensors * 2:
        torch.testing.assert_close(compiled(x), f(x))
    assert len(compiled._entries) <= 4
