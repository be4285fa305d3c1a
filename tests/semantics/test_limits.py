"""Tensors that are huge or of an unusual kind, long runs, and the types of errors that only the data reveals."""

import gc
import os
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from scenarios import compile_with_firesteel, leaf
from torch.testing._internal.two_tensor import TwoTensor

import firesteel
from firesteel import _core
from firesteel._compile.variants import specialize


def test_more_than_two_to_the_31_elements():
    """It takes 2 GiB."""

    def f(x, index):
        x.add_(1)
        x[index] = 7
        return x.argmax(), x[-3:] * 2, x[index - 1]

    count = 2**31 + 6
    x = torch.zeros(count, dtype=torch.int8)
    _core._census()
    largest, tail, before = compile_with_firesteel(f)(x, torch.tensor([count - 2]))
    assert (largest.item(), tail.tolist(), before.tolist()) == (count - 2, [2, 14, 2], [1])
    assert x[:: 2**28].tolist() == [1] * 9 and not _core._census()[2]


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_stays_flat_over_thousands_of_calls_of_changing_size():
    run, w = compile_with_firesteel(lambda x, w: (x @ w).tanh().softmax(1).square().sum(), dynamic=True), leaf(32, 32)

    def resident_after_calls():
        for call in range(1500):
            loss = run(torch.ones(33 + call * 7 % 600, 32), w)
            if call % 2:
                loss.backward()
        gc.collect()
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    settled = resident_after_calls()
    # One activation a call would be 60 MB.
    assert resident_after_calls() - settled < 4 << 20


def quantized(x):
    return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("make", "function", "plain"),
    [
        (torch.Tensor.to_sparse, lambda x: (x * 2).to_dense().sin(), torch.clone),
        (torch.Tensor.to_sparse_csr, lambda x: (x @ torch.ones(3, 2)).sin(), torch.clone),
        (quantized, lambda x: x.dequantize().sin(), torch.clone),
        (torch.clone, lambda x: quantized(x.sin()), torch.dequantize),
        (lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged), torch.sin, lambda y: y.values()),
        (lambda x: torch.nested.nested_tensor([x, x[:1]]), torch.sin, lambda y: y.unbind()),
        (lambda x: TwoTensor(x, x + 1), lambda x: torch.cond(True, torch.sin, torch.cos, (x * 2,)) + 1, lambda y: y.b),
    ],
)
def test_unusual_tensors_give_eagers_results_with_at_most_one_warning(make, function, plain):
    x, run = make(torch.randn(3, 3)), compile_with_firesteel(lambda x: function(x), options={"fallback": "warn"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = run(x), run(x)
    torch.testing.assert_close([plain(y) for y in results], [plain(function(x))] * 2)
    assert sum(warning.category is firesteel.FallbackWarning for warning in caught) <= 1


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: x[i], 9),
        (lambda x, i: x[i][:0], 9),
        (lambda x, i: x.index_select(0, i), 9),
        (lambda x, i: x.gather(0, i[None]), 9),
        (lambda x, i: x.take(i), 99),
        (lambda x, i: F.embedding(i, x), 9),
        (lambda x, i: F.cross_entropy(x[:1], i), 9),
        (lambda x, i: x.index_put((i,), x[0]), 9),
        (lambda x, i: x.index_fill(0, i, 1), 9),
        (lambda x, i: x.index_add(0, i, x[:1]), 9),
        (lambda x, i: x.index_copy(0, i, x[:1]), 9),
        (lambda x, i: x.scatter_add(0, i[None], x), 9),
        (lambda x, i: 7 // i, 0),
        (lambda x, i: i.fmod(i), 0),
        (lambda x, i: torch.linalg.inv(i[None].float()), 0),
    ],
)
def test_an_error_has_eagers_type_and_the_next_call_works(function, bad):
    run, x, good = specialize(function), torch.randn(4, 3), torch.tensor([1])
    errors = []
    for f in (function, run):
        with pytest.raises((RuntimeError, IndexError)) as raised:
            f(x, torch.tensor([bad]))
        errors.append(raised.type)
    assert errors[0] is errors[1]
    torch.testing.assert_close(run(x, good), function(x, good))
