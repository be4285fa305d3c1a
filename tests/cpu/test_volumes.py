"""Convolutions of three dimensions, which run as those of two where that is quicker than eager's."""

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel import _core
from firesteel._compile.variants import specialize

pytestmark = pytest.mark.cpu


def check(compiled, function, *inputs):
    def outcome(function):
        result = function(*inputs)
        tangent = torch.linspace(-1, 1, result.numel()).view(result.shape)
        return result, *torch.autograd.grad(result, inputs, tangent)

    got, want = outcome(compiled), outcome(function)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert got[0].stride() == want[0].stride()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["planar", "channels-last"])
@pytest.mark.parametrize(
    ("sizes", "taps", "options"),
    [
        ((1, 6, 5, 7, 9), (3, 3, 3), {"padding": 1}),
        ((1, 3, 8, 9, 6), (2, 4, 3), {"stride": (2, 3, 1)}),
        ((1, 1, 9, 6, 6), (3, 1, 2), {"stride": 3, "padding": (4, 0, 1), "dilation": (2, 1, 2)}),
        ((1, 8, 1, 5, 5), (1, 3, 3), {"padding": (0, 1, 1)}),
        ((1, 3, 2, 6, 6), (2, 3, 3), {"stride": (2, 3, 3)}),
    ],
)
def test_values_and_gradients(sizes, taps, options, layout):
    def function(x, weight, bias):
        return F.conv3d(x, weight, bias, **options).tanh()

    x, weight = torch.randn(sizes).contiguous(memory_format=layout), torch.randn(7, sizes[1], *taps) / 8
    check(specialize(function), function, *(it.requires_grad_() for it in (x, weight, torch.randn(7))))


def test_one_compile_serves_every_size():
    def function(x, weight):
        return F.conv3d(F.conv3d(x, weight, None, 2, 1).relu(), weight, None, 1, 1)

    compiled, weight = firesteel.compile(function, dynamic=True), torch.nn.Parameter(torch.randn(4, 4, 3, 3, 3) / 8)
    for sizes in [(1, 4, 7, 8, 9), (1, 4, 10, 6, 11)]:
        check(compiled, function, torch.randn(sizes, requires_grad=True), weight)


@pytest.mark.skipif(_core.available_isas() == ["portable"], reason="needs our kernels")
def test_the_library_is_not_called():
    x, weight = torch.randn(1, 4, 5, 6, 7, requires_grad=True), torch.randn(8, 4, 3, 3, 3, requires_grad=True)
    compiled = specialize(lambda x, weight: F.conv3d(x, weight, padding=1))
    compiled(x, weight).sum().backward()
    with torch.profiler.profile() as profile:
        compiled(x, weight).sum().backward()
    assert not [event.name for event in profile.events() if "slow_conv" in event.name or "mkldnn" in event.name]
