"""Matrix products and attention on the CPU, which our own kernels run in place of the library."""

import pytest
import torch
import torch.nn.functional as F


def errors(function, *inputs, **options):
    """How far eager's and our outputs and gradients are from those in float64."""

    def run(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        output = function(*leaves)
        tangent = torch.linspace(-1, 2, output.numel()).to(inputs[0].dtype).to(dtype).view(output.shape)
        return [output.detach(), *torch.autograd.grad(output, leaves, tangent)]

    exact, eager = run(function, torch.float64), run(function, inputs[0].dtype)
    ours = run(torch.compile(function, backend="firesteel", **options), inputs[0].dtype)
    assert [x.stride() for x in ours] == [x.stride() for x in eager]
    return [
        [float((x.double() - y).norm() / y.norm()) for x, y in zip(got, exact, strict=True)] for got in (eager, ours)
    ]


def assert_as_accurate_as_eager(function, *inputs, **options):
    eager, ours = errors(function, *inputs, **options)
    assert all(mine <= 2 * theirs + 2e-7 for theirs, mine in zip(eager, ours, strict=True)), (eager, ours)


@pytest.mark.parametrize("dynamic", [False, True])
def test_products(isa, dynamic):
    def products(x, weight, bias, stacked):
        hidden = F.linear(x, weight, bias)
        return torch.baddbmm(hidden[:, :5], hidden.expand(3, -1, -1), stacked.transpose(1, 2))

    for rows, depth, columns in [(7, 3, 9), (131, 1030, 259)]:
        shapes = (rows, depth), (columns, depth), (columns,), (3, 5, columns)
        assert_as_accurate_as_eager(products, *map(torch.randn, shapes), dynamic=dynamic)


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (197, 197), (300, 290)])
@pytest.mark.parametrize("form", ["plain", "causal", "masked", "grouped"])
def test_attention(isa, form, queries, keys):
    mask = torch.rand(2, 1, queries, keys) > 0.3
    mask[0, 0, 1] = False
    options = {
        "plain": {"scale": 0.3},
        "causal": {"is_causal": True},
        "masked": {"attn_mask": mask},
        "grouped": {"is_causal": True, "enable_gqa": True},
    }[form]

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query.transpose(1, 2), key, value, **options)

    key_heads = 2 if form == "grouped" else 4
    key, value = torch.randn(2, 2, key_heads, keys, 24)
    assert_as_accurate_as_eager(attend, torch.randn(2, queries, 4, 24), key, value, dynamic=queries == 300)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    def layers(image, kernel, weight, bias):
        return F.linear(F.conv2d(image, kernel).flatten(1), weight, bias)

    shapes = (5, 8, 6, 7), (4, 8, 3, 3), (9, 80), (9,)
    assert_as_accurate_as_eager(layers, *(torch.randn(shape, dtype=dtype) for shape in shapes))
