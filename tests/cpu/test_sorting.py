"""`sort` and `topk` on our routine give eager's values and positions, also among equal elements and NaNs."""

import math

import pytest
import torch

import firesteel
from firesteel import _core
from firesteel._compile.variants import specialize

pytestmark = pytest.mark.cpu
DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.uint8,
]


def lines(dtype, length):
    """Distinct elements, a few values that repeat, special values, and orders that are hard for a quicksort."""
    ramp = torch.arange(length)
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1.0, -1e-40])
    rows = [torch.randn(length) * 40, *(torch.randint(-few, few, (length,)) for few in (2, 9, 90)), ramp * 0, ramp // 3]
    rows += [torch.minimum(ramp, length - ramp), -ramp % 7]
    rows += [special[torch.randint(8, (length,))]] if dtype.is_floating_point else []
    return torch.stack([(row if dtype.is_floating_point else row.long()).to(dtype) for row in rows])


def check(function, *inputs, compiled=None):
    _core._census()
    got, want = (compiled or specialize(function))(*inputs), function(*inputs)
    assert not _core._census()[2]
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bool], ids=str)
@pytest.mark.parametrize("length", [1, 37, 700])
def test_sort(dtype, length):
    check(lambda x: (*x.sort(), *x.t().sort(dim=0, descending=True, stable=True), x.argsort(0)), lines(dtype, length))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("length", "counts"), [(8, (0, 1, 2, 8)), (64, (1, 2, 8, 30)), (700, (1, 10, 11, 300, 700)), (5000, (3, 70))]
)
def test_topk(dtype, length, counts):
    def function(x):
        picks = [(x.topk(k), x.t().topk(k, 0, largest=False), x.topk(k, sorted=False)) for k in counts]
        return [tensor for results in picks for result in results for tensor in result]

    check(function, lines(dtype, length))


@pytest.mark.parametrize("length", [32767, 32768])
def test_sorts_that_eager_happens_to_keep_stable(length):
    def function(x):
        return *x.sort(), x.argsort(descending=True), x.float().argsort(), x[:3].expand(40, 3).argsort(0)

    check(function, torch.randint(-500, 500, (length,)))


def test_every_path_and_several_threads(isa):
    check(lambda x: (*x.topk(3), *x.topk(20, 0), *x[:, ::2].sort(1)), torch.randint(99, (130, 400)).float())


def test_top_p_sampling_has_eagers_gradient_at_any_size():
    def nucleus(logits, k):
        ordered, places = logits.topk(k).values.sort()
        return ordered.masked_fill(ordered.softmax(-1).cumsum(-1) < 0.2, 0).scatter(-1, places, ordered * ordered)

    compiled = firesteel.compile(nucleus, dynamic=True)
    for shape, k in [((3, 50), 7), ((5, 900), 12)]:
        x = torch.randn(shape, requires_grad=True)
        got, want = ((y, torch.autograd.grad(y.sum(), x)) for y in (compiled(x, k), nucleus(x, k)))
        torch.testing.assert_close(got, want)
