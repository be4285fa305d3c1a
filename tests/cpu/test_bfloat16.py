"""Products, attention and convolution in bfloat16, which run on the processor's dot products where it has them."""

import functools

import pytest
import torch
import torch.nn.functional as F
from test_convolution import assert_exact
from test_matmul_and_attention import assert_as_accurate_as_eager

from firesteel._compile.variants import specialize

pytestmark = pytest.mark.cpu
randn = functools.partial(torch.randn, dtype=torch.bfloat16)


def signs(*sizes):
    """Sums of a few hundred of these are exact."""
    return torch.randint(-1, 2, sizes).bfloat16().requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_dozen_rows(isa, dtype):
    def layers(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    compiled = torch.compile(layers, backend="firesteel", dynamic=True)
    for rows, depth, columns in [(32, 520, 700), (13, 1000, 99), (77, 334, 601), (40, 201, 300)]:
        operands = [signs(*sizes).to(dtype) for sizes in [(rows, depth), (columns, depth), (columns,)]]
        assert_exact(compiled, layers, *operands, tangent=signs(rows, columns).to(dtype))


def test_a_product_has_the_same_bits_wherever_its_operands_begin():
    compiled, x, weight = specialize(F.linear), randn(20, 600), randn(300, 600)
    shifted = [torch.cat([randn(1), it.flatten()])[1:].view_as(it) for it in (x, weight)]
    assert torch.equal(compiled(*shifted), compiled(x, weight))


def test_a_small_product_keeps_its_subnormals(isa):
    x, weight = torch.full((5, 16), 2.0**-130).bfloat16(), torch.full((7, 16), 2.0**100).bfloat16()
    weight[0, 0] = torch.inf
    assert torch.equal(specialize(F.linear)(x, weight), F.linear(x, weight))


@pytest.mark.parametrize(
    ("queries", "keys", "form"),
    [(130, 131, "causal"), (37, 200, "masked"), (20, 40, "float32 mask"), (1, 333, "masked"), (5, 4200, "plain")],
)
def test_attention(isa, queries, keys, form):
    masks = {"masked": torch.rand(2, 1, queries, keys) > 0.3, "float32 mask": torch.randn(queries, keys)}

    def attend(query, key, value):
        mask = masks.get(form)
        mask = mask.double() if form == "float32 mask" and query.dtype is torch.float64 else mask
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=form == "causal", enable_gqa=True)

    assert_as_accurate_as_eager(attend, randn(2, 4, queries, 32), *randn(2, 2, keys, 2, 32).transpose(2, 3))


def test_attention_over_equal_values_gives_that_value():
    query, value = torch.zeros(1, 2, 9, 16).bfloat16(), randn(1, 2, 1, 16).repeat(1, 1, 9, 1)
    attend = specialize(functools.partial(F.scaled_dot_product_attention, is_causal=True))
    assert torch.equal(attend(query, randn(1, 2, 9, 16), value), value)


def test_a_nan_in_attention_stays_in_its_row_or_its_feature():
    query, key, value = randn(3, 1, 2, 33, 16)
    query[0, 0, 5, 2] = value[0, 1, 32, 3] = torch.nan
    attend = F.scaled_dot_product_attention
    got, want = specialize(attend)(query, key, value), attend(query, key, value)
    assert torch.equal(got.isnan(), want.isnan())


@pytest.mark.parametrize(
    ("function", "channels", "weight", "options"),
    [
        (F.conv2d, 12, (22, 12, 3, 3), {"padding": 1}),
        (F.conv2d, 3, (9, 3, 5, 5), {"padding": 2, "stride": 2}),
        (F.conv2d, 10, (14, 5, 2, 3), {"groups": 2, "dilation": 2}),
        (F.conv2d, 6, (24, 1, 3, 3), {"groups": 6}),
        (F.conv2d, 300, (70, 300, 3, 3), {"stride": 3}),
        (F.conv1d, 12, (7, 12, 1), {}),
        (F.conv_transpose2d, 12, (12, 7, 3, 4), {"stride": 2, "padding": 1}),
    ],
)
def test_convolution_and_its_gradients_are_exact(function, channels, weight, options):
    def convolve(x, weight, bias):
        return function(x, weight, bias, **options)

    def exactly(*operands):
        return convolve(*(operand.double() for operand in operands)).bfloat16()

    x, weight = signs(*(3, channels, 9, 11)[: len(weight)]), signs(*weight)
    output = convolve(x, weight, None)
    assert_exact(specialize(convolve), exactly, x, weight, signs(output.shape[1]), tangent=signs(*output.shape))


def test_a_volume_that_the_library_gets_wrong_in_float32_is_not_widened():
    def convolve(x, weight):
        return F.conv3d(x, weight, stride=2, padding=(3, 0, 0))

    x, weight = signs(3, 20, 7, 7, 7), signs(30, 20, 7, 1, 3)
    assert_exact(specialize(convolve), convolve, x, weight, tangent=signs(3, 30, 4, 4, 3))


@pytest.mark.parametrize(("beta", "alpha"), [(0, 77 / 256), (-1223 / 256, 2081 / 1024), (881 / 256, 1)])
def test_alpha_and_beta_come_before_the_rounding(isa, beta, alpha):
    def scaled(addend, left, right):
        return torch.addmm(addend, left, right, beta=beta, alpha=alpha)

    addend, left, right = (signs(*sizes).detach() for sizes in [(70, 50), (70, 90), (90, 50)])
    addend[3, 4] = torch.nan
    want = scaled(addend.float(), left.float(), right.float()).bfloat16()
    torch.testing.assert_close(specialize(scaled)(addend, left, right), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_times_its_own_transpose(isa, dtype):
    def grams(x, stacked):
        return (x @ x.T).relu() - 1, x.T @ x, stacked @ stacked.mT

    x, stacked = (signs(*sizes).detach().to(dtype) for sizes in [(531, 300), (2, 257, 260)])
    torch.testing.assert_close(specialize(grams)(x, stacked), grams(x, stacked), rtol=0, atol=0)
