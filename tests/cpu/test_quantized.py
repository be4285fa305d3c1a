"""Matmuls that dequantize their weights as they read them, and int8 matmuls."""

import pytest
import torch
import torch.nn.functional as F

from firesteel import _core

pytestmark = pytest.mark.cpu

CODEBOOK, SHIFTS = torch.arange(-8, 8) / 4, torch.tensor([0, 4], dtype=torch.uint8)


def nibbles(packed):
    return packed & 15, packed >> 4


def in_groups(weight, scale, size):
    return (weight.unflatten(-1, (-1, size)) * scale[..., : weight.shape[-1] // size, None]).flatten(-2)


# Each takes bytes, and scales that are powers of two. So small integers times the weights have exact sums.
DEQUANTIZATIONS = {
    "int8": lambda q, s: q.view(torch.int8).to(s.dtype) * s[..., :1],
    "int4 pairs": lambda q, s: in_groups(torch.stack(nibbles(q), -1).flatten(-2).to(s.dtype) - 8, s, 32),
    "int4 halves": lambda q, s: (torch.cat(nibbles(q), -1).to(s.dtype) - 8) * s[..., :1],
    "int4 by shifts": lambda q, s: in_groups((q[..., None] >> SHIFTS & 15).flatten(-2), s, 128),
    "codebook": lambda q, s: in_groups(CODEBOOK.to(s.dtype)[torch.stack(nibbles(q), -1).flatten(-2).long()], s, 64),
    "float8": lambda q, s: (q & 0xC3 | 0x38).view(torch.float8_e4m3fn).to(s.dtype) * s[..., :1],
}


def quantized(*sizes, dtype=torch.float32):
    scales = torch.randint(-1, 2, (*sizes[:-1], 16)).exp2().to(dtype)
    return torch.randint(256, sizes, dtype=torch.uint8), scales


def integers(*sizes, dtype=torch.float32):
    return torch.randint(-3, 4, sizes).to(dtype)


def compiled(function, **options):
    return torch.compile(function, backend="firesteel", fullgraph=True, **options)


def allocated(function, *args):
    """The most bytes that any step allocates for one tensor."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    return max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("name", DEQUANTIZATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_number_of_rows_times_weights_in_either_layout(isa, name, dtype):
    def f(x, y, q, s, bias):
        weight = DEQUANTIZATIONS[name](q, s)
        return F.linear(x, weight, bias), y @ weight

    q, s = quantized(101, 192, dtype=dtype)
    depth, bias, ours = DEQUANTIZATIONS[name](q, s).shape[1], integers(101, dtype=dtype), compiled(f)
    for rows in 5, 1, 2, 4, 12, 27, 70, 300:
        x, y = integers(rows, depth, dtype=dtype), integers(rows, 101, dtype=dtype)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        torch._dynamo.maybe_mark_dynamic(y, 0)
        torch.testing.assert_close(ours(x, y, q, s, bias), f(x, y, q, s, bias), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_weights_on_the_left_in_batches_and_of_any_size(dtype, dynamic):
    def f(x, q, s):
        weight = DEQUANTIZATIONS["int8"]
        return weight(q[0], s[0]) @ x[0, 0], weight(q[1], s[1]) @ x[1, :3].t(), x @ weight(q, s).mT

    for outputs, depth in (67, 131), (50, 2100):
        args = integers(2, 18, depth, dtype=dtype), *quantized(2, outputs, depth, dtype=dtype)
        torch.testing.assert_close(compiled(f, dynamic=dynamic)(*args), f(*args), rtol=0, atol=0)


def test_each_weight_is_rounded_as_eager_rounds_it(isa):
    def f(x, q, s):
        return F.linear(x, in_groups(q.to(s.dtype) - 3.3, s, 16) / 7)

    q, s = quantized(64, 128)[0], torch.rand(64, 16).bfloat16()
    for rows in 1, 128:
        x = torch.eye(128, dtype=torch.bfloat16)[:rows]
        assert torch.equal(compiled(f, dynamic=False)(x, q, s), f(x, q, s))


def test_neither_pass_of_a_frozen_layer_stores_its_weights():
    def f(x, q, s):
        return F.linear(x, DEQUANTIZATIONS["codebook"](q, s)).relu()

    x, (q, s) = integers(40, 1024).requires_grad_(), quantized(1024, 512)
    ours = compiled(f)
    results = [(y := g(x, q, s), *torch.autograd.grad(y, x, y.sign())) for g in (ours, f)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    if _core.chosen_isa() != "portable":
        assert allocated(lambda: ours(x, q, s).sum().backward()) < 4 << 20


def test_weights_are_read_before_they_are_overwritten():
    def f(x, q):
        weight = q.float()
        q.add_(1)
        return F.linear(x.cumsum(1), weight)

    x, q = integers(2, 128), quantized(128, 128)[0]
    theirs = q.clone()
    torch.testing.assert_close((compiled(f)(x, q), q), (f(x, theirs), theirs), rtol=0, atol=0)


def test_a_code_beyond_the_codebook_is_an_error():
    def f(x, q, codebook):
        return F.linear(x, codebook[(q & 15).long()])

    with pytest.raises(IndexError, match="index 15 is out of bounds"):
        compiled(f)(integers(1, 128), torch.full((128, 128), 15, dtype=torch.uint8), CODEBOOK[:15])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_int8_matmuls_are_exact(isa, dtype):
    if dtype == torch.uint8 and torch.__version__ < "2.12":
        pytest.skip("eager takes only int8")

    def f(x, weight, other, scale):
        return torch._int_mm(x, weight.t()) * scale, torch._int_mm(x, other)

    ours = compiled(f, dynamic=True)
    for rows, depth, columns in (130, 515, 150), (3, 2052, 33), (300, 6, 17), (20, 4100, 290):
        x, weight = quantized(rows, depth)[0].view(dtype), quantized(columns, depth)[0].view(torch.int8)
        x[0], weight[0] = torch.iinfo(dtype).max, -128
        scale, exact = torch.rand(columns), (x.double() @ weight.double().t()).int()
        torch.testing.assert_close(
            ours(x, weight, weight.t().contiguous(), scale), (exact * scale, exact), rtol=0, atol=0
        )


def packed_int4(x, q, s, group):
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(q.int() & 15, 1)
    affine = torch.stack([s, s - 1], -1).transpose(0, 1)[: q.shape[1] // group].contiguous()
    return torch.ops.aten._weight_int4pack_mm_for_cpu, (x, packed, group, affine)


def scaled_float8(x, q, s):
    factors = x.to(torch.float8_e5m2), (q & 0xC3 | 0x38).view(torch.float8_e4m3fn).t()
    return torch._scaled_mm, (*factors, s[0, 0].float(), s[1, 0].float(), s[:, 2].contiguous(), None, x.dtype)


LIBRARY_PRODUCTS = {
    "int8": lambda x, q, s: (torch._weight_int8pack_mm, (x, q.view(torch.int8), s[:, 0] * 3)),
    "int4 in groups of 32": lambda x, q, s: packed_int4(x, q, s, 32),
    "int4 in groups of 128": lambda x, q, s: packed_int4(x, q, s, 128),
    "float8": scaled_float8,
}


@pytest.mark.parametrize("name", LIBRARY_PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_operators_for_packed_weights(name, dtype):
    for rows, columns in (1, 128), (40, 192), (20, 80):
        operator, args = LIBRARY_PRODUCTS[name](integers(rows, 256, dtype=dtype), *quantized(columns, 256, dtype=dtype))
        ours = compiled(lambda *args, operator=operator: operator(*args) + 1, dynamic=False)
        assert torch.equal(ours(*args), operator(*args) + 1)
