"""Kernels load, store and round float8, and move the other floats that are packed in bytes."""

import pytest
import torch

from firesteel import _core

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def assert_same_bits(function, *args, library_calls=()):
    """But for those of a NaN that is wider than a byte."""
    _core._census()
    ours = torch.compile(function, backend="firesteel", fullgraph=True)(*args)
    assert set(_core._census()[2]) == set(library_calls)
    for our, their in zip(ours, function(*args), strict=True):
        assert (our.dtype, our.stride()) == (their.dtype, their.stride())
        if their.itemsize == 1:
            assert torch.equal(our.view(torch.uint8), their.view(torch.uint8))
        else:
            torch.testing.assert_close(our, their, rtol=0, atol=0, equal_nan=True)
            assert (our.signbit() == their.signbit())[~their.isnan()].all()


@pytest.mark.parametrize("narrow", FLOAT8, ids=str)
def test_conversions_round_saturate_and_overflow_as_eager(isa, narrow):
    def f(x, halves, codes):
        round_trip = x.to(narrow).t().contiguous().view(-1).float()
        widened = codes.float(), codes.half(), codes.double(), codes.bool()
        return x.to(narrow), round_trip, halves.to(narrow), *widened

    # Every bfloat16, which includes each tie, and the float32 on either side of it.
    bits = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16) + torch.tensor([[-1], [0], [1]], dtype=torch.int32)
    x = bits.view(torch.float32)
    assert_same_bits(f, x, x[1].nan_to_num().bfloat16(), torch.arange(256, dtype=torch.uint8).view(narrow))


@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2], ids=str)
def test_views_and_copies_need_no_library(narrow):
    def f(packed, codes):
        joined = torch.cat([packed[1:], (codes + 1).view(narrow)])
        return joined.t().contiguous(), packed.view(torch.uint8) >> 4

    codes = torch.randint(256, (6, 40), dtype=torch.uint8)
    assert_same_bits(f, codes.view(narrow), codes.flip(0))


def test_a_float8_cache_is_written_in_place():
    def f(cache, x):
        cache[:, 2:4] = (x * 3).to(cache.dtype)
        return cache.float().sum(1)

    x, caches = torch.randint(-4, 4, (5, 2)).float(), [torch.ones(5, 8).to(torch.float8_e5m2) for _ in range(2)]
    assert torch.equal(torch.compile(f, backend="firesteel", fullgraph=True)(caches[0], x), f(caches[1], x))
    assert torch.equal(caches[0].float(), caches[1].float())
