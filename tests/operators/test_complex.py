"""Complex arithmetic in fused kernels, against eager: values, strides and gradients, with no library call."""

import math

import pytest
import torch
import torch.nn.functional as F
from expressions import COMPLEX_EXACT, COMPLEX_ORDINARY, expressions, function_of

import firesteel
from firesteel import _core
from firesteel._compile.variants import specialize

SPECIAL = [0.0, -0.0, 1.0, -2.5, 89.0, 1e-30, 1e30, math.inf, -math.inf, math.nan]
PRODUCTS = {"aten.mm.default", "aten.bmm.default"}
# Eager's loops are those of x86's vector units.
HAS_VECTOR_LOOPS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def special_values():
    return torch.view_as_complex(torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2))


def outcome(function, *inputs):
    """The results, and then the gradients of the inputs that require one."""
    inputs = [t.detach().clone().requires_grad_(t.requires_grad) for t in inputs]
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    live = [t for t in results if t.requires_grad]
    torch.manual_seed(1)
    tangents = [torch.randn(t.shape, dtype=t.dtype) for t in live]
    wanted = [t for t in inputs if t.requires_grad]
    return results, torch.autograd.grad(live, wanted, tangents, allow_unused=True) if live else ()


def compare(function, *inputs, compiled=None, exact=False, tolerance=2e-5):
    """Gives the library calls."""
    want = outcome(function, *inputs)
    _core._census()
    got = outcome(compiled or specialize(function), *inputs)
    slack = 0 if exact else tolerance
    torch.testing.assert_close(got[0], want[0], rtol=slack, atol=slack, equal_nan=True, check_stride=True)
    torch.testing.assert_close(got[1], want[1], rtol=tolerance, atol=tolerance, equal_nan=True)
    return set(_core._census()[2])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("text", "exact"), [(COMPLEX_EXACT, True), (COMPLEX_ORDINARY, False)], ids=["exact", "ordinary"]
)
def test_operators_match_eager(text, exact, dtype):
    inputs = [*(torch.randn(12, 16, dtype=dtype, requires_grad=True) for _ in "xyz"), torch.rand(12, 16) > 0.5]
    exact = exact and HAS_VECTOR_LOOPS and inputs[0].is_cpu
    faults = []
    # A GPU leaves these to the library, whose rounding there is another.
    declined = () if inputs[0].is_cpu else ("x.reciprocal()", "x**3", "x**-1")
    for expression in (expression for expression in expressions(text) if expression not in declined):
        try:
            assert not compare(function_of(expression, 12, 16), *inputs, torch.arange(7), exact=exact)
        except Exception as error:
            faults.append(f"{expression}: {' '.join(str(error).split())[:200]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("length", [3, 33, 101])
def test_rows_with_a_tail_on_every_path(isa, dtype, length):
    def function(x, y):
        return F.pad(x[:, 1:] * y[:, :-1].conj(), (2, 1)), x.imag[:, 1:] * 2, (x * y).sum(1), x.t() + 1

    assert not compare(function, *(torch.randn(20, length, dtype=dtype, requires_grad=True) for _ in "xy"))


@pytest.mark.cpu
@pytest.mark.parametrize(
    "expression", expressions("x + y, x - y, x / y, x.reciprocal(), x.abs(), x.angle(), x.exp(), x.log()")
)
def test_special_values(expression):
    x, y = special_values().expand(100, 100).contiguous(), special_values()[:, None].expand(100, 100).contiguous()
    function = eval(f"lambda x, y: {expression}")
    got, want = (torch.view_as_real(f(x, y).to(x.dtype)) for f in (specialize(function), function))
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-37, equal_nan=True)


@pytest.mark.cpu
@pytest.mark.skipif(not HAS_VECTOR_LOOPS, reason="eager has other loops")
@pytest.mark.parametrize("step", [1, 2])
def test_both_of_eagers_loops_are_followed(step):
    """A negated zero decides the side of a branch cut."""
    assert not compare(lambda z: (-z[::step]).angle(), torch.ones(64, dtype=torch.cfloat))
    assert not compare(lambda x, y: x[::step] * y[::step], *torch.randn(2, 64, dtype=torch.cfloat), exact=True)


def test_a_complex_rotary_embedding_is_one_kernel_in_each_direction():
    def rotate(q, turns):
        pairs = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(q)

    q = torch.randn(2, 9, 3, 64, dtype=torch.bfloat16, requires_grad=True)
    turns = torch.polar(torch.ones(9, 32), torch.randn(9, 32))
    assert not compare(rotate, q, turns, tolerance=1e-2)
    _core._census()
    outcome(specialize(rotate), q, turns)
    assert _core._census()[1] == 2


@pytest.mark.parametrize(
    "expression",
    expressions(
        """
a @ b, a[0] @ b[0].conj(), b.mH @ a.mT, a[0] @ b[0, :, 0], a[..., :1] @ b[:, :1], a[0, :1] @ b[0]
torch.addmm(b[0, 0], a[0], b[0]), torch.baddbmm(b[:, :1], a, b, alpha=2j), torch.einsum("bik,bkj->jbi", a, b)
"""
    ),
)
def test_products(expression):
    a, b = (torch.randn(shape, dtype=torch.cfloat, requires_grad=True) for shape in [(3, 5, 7), (3, 7, 19)])
    compare(eval(f"lambda a, b: {expression}"), a, b)


def test_a_fourier_layer_leaves_only_its_transforms_and_products_to_the_library():
    def layer(x, weight):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros_like(spectrum)
        kept[..., :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :3, :3], weight)
        return torch.fft.irfft2(kept * torch.exp(-spectrum.abs() / 10), s=x.shape[2:])

    weight = torch.randn(4, 4, 3, 3, dtype=torch.cfloat, requires_grad=True)
    compiled = firesteel.compile(layer, dynamic=True)
    for side in (8, 14):
        calls = compare(layer, torch.randn(2, 4, side, side, requires_grad=True), weight, compiled=compiled)
        assert all("_fft_" in call for call in calls - PRODUCTS), calls


def test_writes_reach_the_caller_through_real_and_conjugate_views():
    def update(z, w):
        z.imag.mul_(2)
        z.conj()[1:].add_(w[1:])
        torch.view_as_real(w).sub_(1)
        return z.conj(), z * w

    ours, eagers = (
        [torch.arange(40.0) * (1 + 2j), (torch.arange(40.0) * (3 - 1j)).conj().resolve_conj()] for _ in "ab"
    )
    got, want = firesteel.compile(update)(*ours), update(*eagers)
    torch.testing.assert_close((got, ours), (want, eagers))
    assert got[0].is_conj()


def test_second_derivatives():
    z = torch.randn(5, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        firesteel.compile(lambda z: (z * z.conj().exp() / (z + 3j)).abs()), z, fast_mode=True
    )
