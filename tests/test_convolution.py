"""Convolutions that our own kernels may take over. Small whole numbers make every sum exact."""

import pytest
import torch
import torch.nn.functional as F


def whole_numbers(*sizes, requires_grad=True):
    return torch.randint(-3, 4, sizes).float().requires_grad_(requires_grad)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "taps, options, frozen",
    [
        ((3, 3), {"padding": 1}, None),
        ((1, 1), {"stride": 2}, "input"),
        ((2, 5), {"stride": (2, 1), "padding": (0, 3), "dilation": (3, 1)}, "weight"),
        ((3, 3), {"groups": 2}, "bias"),
    ],
)
def test_convolution_and_its_gradients_are_exact(taps, options, frozen, dynamic):
    def convolve(x, weight, bias):
        return F.conv2d(x, weight, bias, **options)

    compiled = torch.compile(convolve, backend="firesteel", dynamic=dynamic)
    weight = whole_numbers(130, 6 // options.get("groups", 1), *taps, requires_grad=frozen != "weight")
    bias = None if frozen == "bias" else whole_numbers(130)
    for images, height, width in [(3, 17, 23), (2, 40, 31)][: 1 + dynamic]:
        inputs = whole_numbers(images, 6, height, width, requires_grad=frozen != "input"), weight, bias
        leaves = [x for x in inputs if x is not None and x.requires_grad]
        got, want = compiled(*inputs), convolve(*inputs)
        tangent = whole_numbers(*want.shape)
        got, want = ((y, *torch.autograd.grad(y, leaves, tangent)) for y in (got, want))
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)
