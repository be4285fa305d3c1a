"""Each native operator against eager: values, dtypes, strides, gradients and refusals, with no library call.

The expressions are those of `bench/expressions.py`, on 12 by 16 tensors. Where eager refuses a dtype, the compiled
function must refuse it too.
"""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from expressions import EXACT, IMAGES, ORDINARY, POINTWISE, expressions, function_of
from harness import Refusal
from scenarios import IS_OLD_TORCH

import firesteel
from firesteel import _core
from firesteel._compile.variants import specialize

DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.bool]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0, math.inf, -math.inf, math.nan]
SCOPE = {"torch": torch, "F": F}

# An older eager gives NaN at infinity, overflows early, or has no kernel. We follow the newest.
MENDED_IN_NEWER_TORCH = {
    ("S.i1(x)", torch.float32),
    ("S.i1e(x * 9)", torch.float32),
    ("x.cosh()", torch.int8),
    ("x.trace()", torch.bfloat16),
}


def operands(dtype, special):
    x, y, z = torch.randn(3, 12, 16) * (2 if dtype.is_floating_point else 40)
    if dtype == torch.bool:
        x, y, z = x > 0, y > 0, z > 0
    elif special and dtype.is_floating_point:
        pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)
        x.view(-1)[: len(pairs)], y.view(-1)[: len(pairs)] = pairs.unbind(1)
    tensors = [(t if dtype.is_floating_point else t.long()).to(dtype, copy=True) for t in (x, y, z)]
    return [*tensors, torch.rand(12, 16) > 0.5, torch.tensor([3, 0, 11, 3, 7, 5, 3])]


def outcome(function, inputs, differentiate):
    """The results and then the gradients, or the refusal."""
    inputs = [t.clone().requires_grad_(differentiate and t.is_floating_point()) for t in inputs]
    try:
        results = function(*inputs)
    except (RuntimeError, TypeError, IndexError) as error:
        return Refusal(error)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    live = [t for t in results if t.requires_grad]
    tangents = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t.dtype) for t in live]
    return results, torch.autograd.grad(live, inputs[:3], tangents, allow_unused=True) if live else ()


def compare(expression, dtype, special, exact):
    function, inputs = function_of(expression, 12, 16), operands(dtype, special)
    differentiate = dtype == torch.float32 and "//" not in expression and "heaviside" not in expression
    want = outcome(function, inputs, differentiate)
    _core._census()
    if isinstance(want, Refusal):
        assert dtype != torch.float32 or re.search("[&|^~<>]|gcd|lcm", expression), "the expression is wrong"
        got = outcome(specialize(function), inputs, differentiate)
        assert got == want, f"eager raises {want}, and we give {got}"
        return
    got = outcome(specialize(function), inputs, differentiate)
    assert not isinstance(got, Refusal), got
    assert not _core._census()[2]
    tolerance = 3e-2 if dtype == torch.bfloat16 else 2e-5
    for mine, theirs in zip(got[0], want[0], strict=True):
        slack = 0 if exact or not theirs.is_floating_point() else tolerance
        torch.testing.assert_close(mine, theirs, rtol=slack, atol=slack, equal_nan=True, check_stride=True)
    torch.testing.assert_close(got[1], want[1], rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("text", "special", "exact"),
    [(EXACT, True, True), (POINTWISE, True, False), (ORDINARY, False, False)],
    ids=["exact", "pointwise", "ordinary"],
)
def test_operators_match_eager(text, special, exact, dtype):
    faults = []
    for expression in expressions(text):
        if IS_OLD_TORCH and (expression, dtype) in MENDED_IN_NEWER_TORCH:
            continue
        # Only the CPU's kernel refuses it, so it is left to the library.
        if (expression, dtype) == ("x.trace()", torch.bool) and torch.empty(0).is_cuda:
            continue
        try:
            compare(expression, dtype, special, exact)
        except Exception as error:
            faults.append(f"{expression}: {' '.join(str(error).split())[:200]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.cfloat, torch.cdouble]
)
def test_large_moves_match_eager(isa, dtype):
    """At these sizes loads are transposed in tiles, and concatenations are written piece by piece."""

    def function(x):
        padded = F.pad(x, (2, -1, 0, 3)), F.pad(x[None], (2, 1, 1, 0), "reflect")
        return x.t().contiguous(), x.roll((5, -1), (0, 1)), x.roll(7), x.flip(1), x[:, :1].t() * x.t(), *padded

    x = (torch.randn(150, 261, dtype=torch.cdouble if dtype.is_complex else None) * 50).to(dtype)
    torch.testing.assert_close(specialize(function)(x), function(x), rtol=0, atol=0, check_stride=True)


@pytest.mark.cpu
def test_inverse_error_functions_are_within_a_few_ulps():
    y = torch.cat([torch.linspace(-1, 1, 4001), 1 - torch.logspace(-7, -1, 999), torch.logspace(-37, -1, 999)])
    for function in (torch.erfinv, torch.special.ndtri):
        got = specialize(lambda y, function=function: function(y))(y)
        torch.testing.assert_close(got, function(y.double()).float(), rtol=4e-7, atol=0, equal_nan=True)


@pytest.mark.cpu
def test_image_operators_match_eager():
    for expression in expressions(IMAGES):
        compare(expression, torch.float32, special=False, exact=False)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "expression",
    expressions(
        """
x[bad], x[:, bad], x[0].take(bad), F.embedding(bad, x), x.gather(0, bad[:, None]), x.index_select(0, bad)
x.index_select(1, bad), x[0].index_add(0, bad, x[1, :2]), x.index_add(0, bad, x[:2]), x.index_copy(0, bad, x[:2])
x.index_fill(0, bad, 1), x.scatter(0, bad[:, None], 1), x.index_put((bad,), x[0]), F.nll_loss(x[:2], bad)
bad // (bad - 1), F.binary_cross_entropy(x + 2, x)
"""
    ),
)
def test_bad_data_raises_what_eager_raises(expression):
    function, inputs = eval(f"lambda x, bad: {expression}", SCOPE), (torch.rand(3, 4), torch.tensor([1, 4]))
    with pytest.raises((RuntimeError, IndexError)) as eager:
        function(*inputs)
    _core._census()
    with pytest.raises(eager.type) as compiled:
        specialize(function)(*inputs)
    assert Refusal(compiled.value) == Refusal(eager.value)
    assert str(eager.value) in str(compiled.value)
    assert not _core._census()[2]


def compile_dynamic(expression, *calls):
    """Compares one compile with eager on each of `calls`, and returns the library calls that it makes."""
    function = eval(f"lambda x, y, k: [{expression}]", SCOPE)
    compiled = firesteel.compile(function, dynamic=True, fullgraph=True)
    _core._census()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for *tensors, k in calls:
            got, want = (outcome(lambda *t, f=f, k=k: f(*t, k), tensors, True) for f in (compiled, function))
            assert not isinstance(want, Refusal), want
            torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5)
    return set(_core._census()[2]) - {"aten._local_scalar_dense.default"}


@pytest.mark.parametrize(
    "expression",
    [
        "x[1:-1, ::2] * 2, x[:, -3:] + y[:, :3], x[-1] * y[0], x.unfold(1, 3, 2).sum(2), x.diagonal(1) * 2",
        "torch.cat([x, y[1:]]).flip(0), x.roll(2, 1), x.repeat(2, 3), F.pad(x, (1, 2)), x.t().flatten() * 2, x.tril()",
        "x.mean(0), x.var(1), x.max(1)[0], x.argmin(), x.softmax(1), F.layer_norm(x, y.shape[1:], y[0], y[1])",
        "F.cross_entropy(x, y.argmax(1)), x[y.argmin(0)], x.gather(1, y.argmax(1, True)), F.mse_loss(x, y)",
    ],
)
def test_one_compile_serves_every_size(expression):
    calls = [(*(torch.randn(shape) for _ in "xy"), 0) for shape in [(7, 10), (9, 14), (12, 37)]]
    assert not compile_dynamic(expression, *calls)


def test_one_compile_serves_every_number():
    expression = "x * k, k - x, x / k, x.add(y, alpha=k), x.lerp(y, k), x.abs() ** k, x.clamp(-k, k), x > k, x % k"
    x, y = torch.randn(2, 5, 7).unbind()
    assert not compile_dynamic(expression, *[(x, y, k) for k in (0.3, 0.8, 2.5)])
