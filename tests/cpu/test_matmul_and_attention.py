"""Matrix products and attention on the CPU, which our own kernels run in place of the library."""

from pathlib import Path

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


def test_narrow_layers_on_many_rows(isa):
    def layers(x, first, second, shift):
        return torch.addmm(shift, x.t(), ((x @ first).tanh() @ second)).sin()

    x = torch.randn(2501, 3) / 8
    assert_as_accurate_as_eager(layers, x, torch.randn(3, 100), torch.randn(100, 20) / 10, torch.randn(20))


@pytest.mark.parametrize("dynamic", [False, True])
def test_products(isa, dynamic):
    def products(x, weight, bias, stacked):
        hidden = F.linear(x, weight, bias)
        return torch.baddbmm(hidden[:, :5], hidden.expand(3, -1, -1), stacked.transpose(1, 2))

    for rows, depth, columns in [(7, 3, 9), (131, 1030, 259)]:
        shapes = (rows, depth), (columns, depth), (columns,), (3, 5, columns)
        assert_as_accurate_as_eager(products, *map(torch.randn, shapes), dynamic=dynamic)


@pytest.mark.parametrize("poisoned", [None, 0, 1], ids=["finite", "input", "weight"])
def test_tokens_that_the_loss_ignores_are_skipped_but_pass_on_their_nans(isa, poisoned):
    def loss(x, weight, labels):
        hidden = F.linear(x, weight)
        return F.cross_entropy(hidden.where(labels[:, None] >= 0, 0), labels)

    operands = torch.randn(300, 400), torch.randn(500, 400) / 20
    labels = torch.randint(500, (300,)).masked_fill(torch.arange(300) % 7 != 3, -100)
    if poisoned is not None:
        operands[poisoned][5, 9] = torch.inf
    leaves = [operand.requires_grad_() for operand in operands]
    versions = torch.compile(loss, backend="firesteel"), loss
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves, labels), leaves) for f in versions), equal_nan=True)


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


@pytest.fixture
def steps():
    """Runs a call, and gives the names of the kernels and routines that it took."""

    def run(function, *args):
        with torch.profiler.profile() as profile:
            function(*args)
        return [event.name.removeprefix("firesteel::") for event in profile.events() if "firesteel::" in event.name]

    return run


EPILOGUES = {
    "activation": lambda x, w, b, r: F.relu(F.linear(x, w, b)),
    "two results": lambda x, w, b, r: ((y := x @ w.t() + b) * 2, y.abs().to(torch.bfloat16)),
    "residual": lambda x, w, b, r: r + F.linear(x, w) * x[:, :1],
    "sum of products": lambda x, w, b, r: x @ w.t() + (x + 1) @ w.t(),
    "batched": lambda x, w, b, r: torch.bmm(x.expand(3, -1, -1), w.t().expand(3, -1, -1)) * 0.5 + r,
    "into an input": lambda x, w, b, r: r.add_(x @ w.t()),
    "two walks": lambda x, w, b, r: r + F.linear(x, w) * r[:, :1],
    "by position": lambda x, w, b, r: (x @ w.t()).tril(),
    "by flat position": lambda x, w, b, r: ((x @ w.t()).flatten() + torch.arange(r.numel())).view(r.shape),
    "by batch": lambda x, w, b, r: (
        (x.expand(3, -1, -1) @ w.t().repeat(3, 1, 1)).triu() * torch.arange(3)[:, None, None]
    ),
}
HAZARDS = {
    "over an operand": lambda x, w, b, r: (y := r * 2) + y @ torch.ones_like(w @ w.t()),
    "into an operand": lambda x, w, b, r: r.add_(r @ (w @ w.t())),
    "across the product": lambda x, w, b, r: (y := x @ w.t()) + y[:1],
    "transposed": lambda x, w, b, r: (y := x @ x.t()) - 2 * y.t(),
    "over what another reads": lambda x, w, b, r: (y := x @ w.t(), (s := r * 2) @ w, y + s)[1:],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", [*EPILOGUES, *HAZARDS])
def test_epilogues(name, dynamic, steps):
    """Small whole numbers make every sum exact."""
    function = {**EPILOGUES, **HAZARDS}[name]
    compiled = torch.compile(function, backend="firesteel", dynamic=dynamic)
    for rows, depth, columns in [(151, 300, 421), (7, 33, 19)][: 1 + dynamic]:
        shapes = (rows, depth), (columns, depth), (columns,), (rows, columns)
        ours = [torch.randint(-2, 3, shape).float() for shape in shapes]
        theirs = [tensor.clone() for tensor in ours]
        torch.testing.assert_close((compiled(*ours), ours), (function(*theirs), theirs), rtol=0, atol=0)
    taken = steps(compiled, *ours)
    # Where the library is tuned, products this large are its own.
    if name in EPILOGUES and any("matrix_product" in step for step in taken):
        assert taken[-1] == "matrix_product_with_epilogue"


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_thin_products(isa, rows):
    def products(x, weight, vector):
        hidden = F.linear(x, weight) @ weight
        return torch.addmv(vector[:1], hidden.t(), x[:, 0]) + weight.t() @ (weight @ vector) + (x.t() @ x[:, :1])[:, 0]

    assert_as_accurate_as_eager(products, *map(torch.randn, [(rows, 2100), (67, 2100), (2100,)]))


@pytest.mark.parametrize(("queries", "threads"), [(1, 1), (130, 5)])
def test_attention_with_one_key_head(queries, threads):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=queries > 1, enable_gqa=True)

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_as_accurate_as_eager(attend, torch.randn(1, 3, queries, 32), *torch.randn(2, 1, 1, 150, 32))
    finally:
        torch.set_num_threads(before)


def test_half_precision_attention():
    mask = torch.rand(2, 1, 1, 37) > 0.3
    inputs = torch.randn(3, 2, 3, 37, 16, dtype=torch.bfloat16)
    assert_as_accurate_as_eager(lambda *inputs: F.scaled_dot_product_attention(*inputs, mask), *inputs)


@pytest.mark.parametrize(("rows", "depth"), [(1, 200), (3, 77), (12, 4200)])
def test_thin_bfloat16_products(isa, rows, depth):
    shapes = (rows, depth), (37, depth), (37,)
    assert_as_accurate_as_eager(F.linear, *(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes))


@pytest.mark.cpu
@pytest.mark.parametrize("beta, alpha", [(0, 0.25), (0.5, 1), (1, -3), (2, 0)])
def test_a_scaled_product_is_ours_and_ignores_a_bias_that_counts_for_nothing(beta, alpha):
    def scaled(bias, a, b):
        return torch.baddbmm(bias, a, b, beta=beta, alpha=alpha) + torch.addmm(bias, a[0], b[0], beta=beta, alpha=alpha)

    bias, a, b = torch.randn(45), torch.randn(2, 33, 20), torch.randn(2, 20, 45)
    bias[3] = torch.nan
    compiled = torch.compile(scaled, backend="firesteel")
    torch.testing.assert_close(compiled(bias, a, b), scaled(bias, a, b), equal_nan=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(bias, a, b)
    assert any("mm" in event.name and event.name.startswith("aten::") for event in profile.events()) == (alpha == 0)


@pytest.mark.parametrize("queries, keys, features", [(3, 6, 8), (33, 50, 64), (1, 70, 32)])
def test_attention_with_large_scores_is_on_average_as_accurate_as_eager(queries, keys, features):
    operands = [torch.rand(64, 4, length, features) * 18 - 9 for length in (queries, keys, keys)]
    eager, ours = errors(F.scaled_dot_product_attention, *operands)
    assert ours[0] <= 1.3 * eager[0]


@pytest.mark.cpu
@pytest.mark.skipif("GenuineIntel" in Path("/proc/cpuinfo").read_text(), reason="there, large products are MKL's")
def test_a_product_has_the_same_bits_however_the_threads_share_it():
    product = torch.compile(lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)), backend="firesteel")
    operands, before = (torch.randn(150, 600), torch.randn(500, 600), torch.randn(500)), torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(threads), product(*operands))[1] for threads in (1, 2, 2, 2, 3, 3, 7)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)
