"""Pooling is done by our own kernels, and chooses the elements that eager chooses."""

import pytest
import torch
import torch.nn.functional as F

from firesteel import _core
from firesteel._compile.variants import specialize

POOLS = [
    "F.max_pool2d(x, 2, return_indices=True)",
    "F.max_pool2d(x, 3, 2, 1, return_indices=True)",
    "F.max_pool2d(x, (2, 3), (1, 2), (1, 0), (2, 1), ceil_mode=True, return_indices=True)",
    "F.max_pool2d(x, 2, 3, 1, ceil_mode=True, return_indices=True)",
    "F.max_pool2d(x, 5, 1, 2, return_indices=True)",
    "F.max_pool2d(x[0], 3, 1, 1, return_indices=True)",
    "F.max_pool1d(x[:, :, 1], 3, 2, 1, 2, return_indices=True)",
    "F.adaptive_max_pool2d(x, (4, 5), return_indices=True)",
    "F.adaptive_max_pool2d(x, (1, 17), return_indices=True)",
    "F.adaptive_max_pool1d(x[0], 5, return_indices=True)",
    "F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1)",
    "F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, (2, 3), 3, 1, True, count_include_pad=False)",
    "F.avg_pool2d(x, (5, 4), (1, 3), 2, count_include_pad=False), F.avg_pool2d(x[0], 2, 3, divisor_override=-3)",
    "F.avg_pool1d(x[0], 4, 3, 2), F.adaptive_avg_pool1d(x[0], 4)",
    "F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_avg_pool2d(x, (11, 2))",
]


def pooling(expression):
    return eval(f"lambda x: ({expression})", {"F": F})


def images(*sizes, special=False, layout=torch.contiguous_format):
    """Has many ties."""
    x = torch.randint(-2, 3, sizes).float() * torch.randn(sizes).sign()
    if special:
        x[:, 0] = -torch.inf
        x[torch.rand(sizes) < 0.1] = torch.nan
        x[:, 1] = x[:, 1].nan_to_num().clamp(max=0)
    return x.contiguous(memory_format=layout).requires_grad_()


def assert_like_eager(compiled, function, x, tolerance=1e-5):
    got, want = compiled(x), function(x)
    torch.testing.assert_close(got, want, equal_nan=True, check_stride=True, rtol=tolerance, atol=tolerance)
    if x.is_cpu and not want[1].is_floating_point():
        assert torch.equal(got[0].nan_to_num().signbit(), want[0].nan_to_num().signbit())
    tangents = [torch.randint_like(y, -3, 4) for y in want if y.requires_grad]
    if x.is_cuda:
        # In torch 2.11 a GPU gets the gradient of a padded average wrong, if the images are channels-last.
        want = [y.to(like) for y, like in zip(function(x.cpu().double()), want, strict=True)]
    got, want = (torch.autograd.grad([y for y in ys if y.requires_grad], x, tangents) for ys in (got, want))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("expression", POOLS)
def test_values_indices_and_gradients(expression, layout):
    function = pooling(expression)
    compiled = specialize(function)
    _core._census()
    for special in False, True:
        x = images(2, 11, 9, 12, special=special, layout=layout)
        # Eager's channels-last kernel for GPUs gives index 0 for a window of minus infinities.
        if x.is_cpu or not special:
            assert_like_eager(compiled, function, x)
    assert not _core._census()[2]


@pytest.mark.parametrize("expression", [POOLS[at] for at in (1, 2, 7, 11, 14)])
def test_one_compile_serves_every_size(expression):
    function = pooling(expression)
    compiled = torch.compile(function, backend="firesteel", dynamic=True)
    _core._census()
    for sizes in (2, 6, 13, 16), (3, 7, 20, 9), (4, 9, 8, 31):
        assert_like_eager(compiled, function, images(*sizes))
    assert not _core._census()[2]


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 3e-2), (torch.float64, 1e-12)], ids=str)
def test_other_dtypes(dtype, tolerance):
    function = pooling("F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1)")
    assert_like_eager(specialize(function), function, images(2, 3, 7, 8).to(dtype), tolerance)


def test_second_derivatives():
    function = pooling("F.max_pool2d(x.sin(), 3, 2, 1).square().sum() + F.adaptive_avg_pool2d(x, 3).exp().sum()")
    x, results = torch.randn(2, 3, 7, 8, requires_grad=True), []
    for f in specialize(function), function:
        (gradient,) = torch.autograd.grad(f(x), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), x))
    torch.testing.assert_close(*results)
