"""Grouped products, as a mixture of experts has them, and both their gradients."""

import pytest
import torch
import torch.nn.functional as F
from scenarios import IS_OLD_TORCH

import firesteel

pytestmark = pytest.mark.cpu

# Before torch 2.15, its fake kernel refuses float32.
DTYPES = [torch.bfloat16] if IS_OLD_TORCH else [torch.float32, torch.bfloat16]
ENDS = {
    "even": [48, 96, 144, 192],
    "uneven and empty": [0, 1, 1, 192],
    "one large": [3, 170, 185, 192],
}


def factors(ragged, dtype, transposed=False):
    shapes = {"rows": [(192, 40), (4, 40, 72)], "columns": [(4, 24, 40), (40, 192)], "depth": [(24, 192), (192, 72)]}
    left, right = (torch.randn(shape, dtype=dtype) for shape in shapes[ragged])
    return left.requires_grad_(), (right.mT.contiguous().mT if transposed else right).requires_grad_()


def multiply(left, right, ends):
    return F.grouped_mm(left, right, offs=ends)


def assert_close(actual, expected):
    tolerance = 1e-5 if expected.dtype is torch.float32 else 1e-2
    assert actual.stride() == expected.stride()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=10 * tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("ragged", ["rows", "columns", "depth"])
def test_a_grouped_product_and_its_gradients_match_eager(ragged, transposed, dtype):
    compiled = torch.compile(multiply, backend="firesteel", fullgraph=True)
    for ends in ENDS.values():
        operands, ends = factors(ragged, dtype, transposed), torch.tensor(ends, dtype=torch.int32)
        results = [f(*operands, ends) for f in (compiled, multiply)]
        tangent = torch.randn_like(results[0])
        assert_close(*results)
        for pair in zip(*(torch.autograd.grad(result, operands, tangent) for result in results), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("ends", [[10, 20, 30, 100], [100, 50, 150, 192], [-100, 120, 500, 900]])
def test_ends_out_of_order_or_range_count_as_in_a_slice(ends):
    left, right = (factor.detach() for factor in factors("rows", DTYPES[0]))
    is_reached = torch.zeros(192, dtype=torch.bool)
    for start, end in zip([0, *ends], ends, strict=False):
        is_reached[start:end] = True
    operands = left, right, torch.tensor(ends, dtype=torch.int32)
    actual = torch.compile(multiply, backend="firesteel")(*operands)
    assert_close(actual[is_reached], multiply(*operands)[is_reached])


@pytest.mark.skipif(IS_OLD_TORCH, reason="its fake kernel refuses float32")
def test_the_experts_of_transformers_run_on_our_routine_at_any_length():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=2, vocab_size=64)
    model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=1, num_local_experts=4, use_cache=False, **sizes))

    def gradients(f, ids):
        return torch.autograd.grad(f(input_ids=ids, labels=ids).loss, list(model.parameters()))

    compiled = firesteel.compile(model, dynamic=True)
    for length in (9, 31):
        ids = torch.randint(64, (2, length))
        with torch.profiler.profile() as profile:
            actual = gradients(compiled, ids)
        torch.testing.assert_close(actual, gradients(model, ids), rtol=1e-4, atol=1e-5)
    names = [event.name for event in profile.events()]
    assert not any("grouped_mm_fallback" in name for name in names)
    assert names.count("firesteel::grouped_product") == (0 if firesteel._core.chosen_isa() == "portable" else 6)
