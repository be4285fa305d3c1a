"""Running sums, products and extremes on the CPU, which are ours at any size and give eager's bits."""

import pytest
import torch

from firesteel import _core

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def assert_native_and_equal(function, *samples, dynamic=False):
    compiled = torch.compile(function, backend="firesteel", dynamic=dynamic, fullgraph=True)
    _core._census()
    for sample in samples:
        torch.testing.assert_close(
            compiled(sample), function(sample), rtol=0, atol=0, equal_nan=True, check_stride=True
        )
    assert not _core._census()[2]


def every_scan(x):
    dims = range(x.ndim)
    scans = [(x.cumsum(dim), x.cumprod(dim), *x.cummax(dim), *x.cummin(dim)) for dim in dims]
    return scans, [x.logcumsumexp(dim) for dim in dims if x.is_floating_point()]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.int16, torch.uint8, torch.bool], ids=str)
def test_every_dtype_along_every_dimension(dtype):
    x = (torch.randn(7, 70, 37) * 2).to(dtype if dtype.is_floating_point else torch.int64).to(dtype)
    if dtype.is_floating_point:
        x[1, 5, 3], x[1, 9, 3], x[2, :3], x[3, 4:6, 5], x[0, 0] = torch.nan, torch.nan, -torch.inf, torch.inf, -0.0
    assert_native_and_equal(every_scan, x)


def test_symbolic_sizes():
    assert_native_and_equal(every_scan, *map(torch.randn, [(3, 5), (2, 2500), (2100, 19)]), dynamic=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_layouts_and_threads(threads):
    def scans(x):
        views = x, x.permute(2, 0, 1), x[1:, ::2, 3:], x[:1].expand(4, -1, -1), x.flatten(), x.view(2, -1), x[:0]
        return [(view.cumsum(dim), *view.cummax(dim)) for view in views for dim in range(view.ndim)]

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_native_and_equal(scans, torch.randn(6, 45, 331))
    finally:
        torch.set_num_threads(before)


def test_the_operand_is_converted_first():
    def scans(x):
        return (
            x.cumsum(1, dtype=torch.float64),
            x.cumsum(0, dtype=torch.int8),
            (x > 0).cumsum(1),
            x.cumprod(0, dtype=torch.half),
        )

    assert_native_and_equal(scans, torch.randn(90, 100) * 3)


def test_gradients():
    def loss(x):
        return (x.cumsum(1).sin() + x.logcumsumexp(0) * x.cummin(1).values).sum()

    x = torch.randn(80, 90, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x), x) for f in (torch.compile(loss, backend="firesteel"), loss))
    )
