"""`flex_attention` against eager, with its scores fused away in the forward and in the backward."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel import _core
from firesteel._run import trials

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def blocks(mask, queries, keys, batch=None, heads=None):
    return mask and flex.create_block_mask(mask, batch, heads, queries, keys, torch.empty(0).device)


def results_and_gradients(function, inputs, wanted):
    results = tree_leaves(function(*inputs))
    loss = sum(result.nan_to_num(neginf=0).sin().sum() for result in results if result.requires_grad)
    return [*results, *(torch.autograd.grad(loss, wanted) if wanted else ())]


def check(function, inputs, captured=(), compiled=None, **tolerances):
    wanted = [tensor for tensor in (*inputs, *captured) if tensor.requires_grad]
    _core._census()
    got = results_and_gradients(compiled or firesteel.compile(function, fullgraph=True), inputs, wanted)
    unfused = [name for name in _core._census()[2] if name.startswith("firesteel_dense")]
    torch.testing.assert_close(got, results_and_gradients(function, inputs, wanted), check_stride=True, **tolerances)
    assert not (unfused and (inputs[0].is_cpu or inputs[0].dtype != torch.float64))


def documents(length):
    document = torch.arange(length) // 70
    return lambda b, h, q, k: (q >= k) & (document[q] == document[k])


def table(length):
    seen = torch.rand(length, length) < 0.5
    seen[:, 64:128] = False
    return lambda b, h, q, k: seen[q, k]


def lengths(_):
    ends = torch.tensor([0, 150])
    return lambda b, h, q, k: k < ends[b] + h


MASKS = {
    "none": lambda _: None,
    "causal": lambda _: lambda b, h, q, k: q >= k,
    "window": lambda _: lambda b, h, q, k: (q - k).abs() <= 20,
    "prefix or strided": lambda _: lambda b, h, q, k: (k < 5) | ~((q - k) % 128 != 0),
    "wrapping": lambda _: lambda b, h, q, k: (q + (2**63 - 100)) + k < 0,
    "documents": documents,
    "table": table,
    "rows that see nothing": lengths,
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    mask = blocks(MASKS[name](200), 200, 200, 2, 3)

    def f(q, k, v):
        return firesteel.flex_attention(q, k, v, block_mask=mask, return_lse=True)

    check(f, leaves(*[(2, 3, 200, 8)] * 3))


def test_a_mask_is_its_function_whatever_its_blocks_say():
    end = torch.tensor(10)
    mask = blocks(lambda b, h, q, k: k < end, 300, 300)
    end.fill_(290)
    check(lambda *args: firesteel.flex_attention(*args, block_mask=mask), leaves(*[(1, 1, 300, 4)] * 3))


@pytest.mark.parametrize(
    ("sizes", "score"),
    [
        ((), lambda it: lambda s, b, h, q, k: it * torch.tanh(s / it)),
        ((4,), lambda it: lambda s, b, h, q, k: s + it[h] * (k - q) / 50),
        ((2, 90), lambda it: lambda s, b, h, q, k: s * it[b, k]),
        ((70,), lambda it: lambda s, b, h, q, k: s * it[q] + (q - k + 1).log()),
        ((4, 70, 90), lambda it: lambda s, b, h, q, k: s + it[h, q, k]),
        ((4, 160), lambda it: lambda s, b, h, q, k: s + it[h, q - k]),
    ],
    ids=["cap", "slopes", "by key", "by query", "bias", "relative"],
)
def test_captured_tensors_and_their_gradients(sizes, score):
    if not sizes and torch.__version__ < "2.16":
        pytest.skip("older versions of eager fail on the gradient of a captured number")
    (captured,), mask = leaves(sizes), blocks(lambda b, h, q, k: q >= k, 70, 90)
    modify = score(captured)

    def f(q, k, v):
        return firesteel.flex_attention(q, k, v, modify, mask)

    check(f, leaves((2, 4, 70, 8), (2, 4, 90, 8), (2, 4, 90, 8)), [captured], equal_nan=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 6, 33, 5), (2, 2, 700, 5), (2, 2, 700, 19)],
        [(3, 4, 1, 16), (3, 1, 130, 16), (3, 1, 130, 16)],
        [(2, 2, 65, 8), (1, 2, 1, 8), (1, 2, 1, 8)],
    ],
    ids=["odd and long", "decoding", "one key for all batches"],
)
def test_grouped_queries_and_odd_sizes(shapes):
    mask = blocks(flex.noop_mask, shapes[0][2], shapes[1][2], shapes[0][0])
    check(lambda *args: firesteel.flex_attention(*args, block_mask=mask, enable_gqa=True, scale=0.3), leaves(*shapes))


def test_one_program_serves_any_length_in_the_layout_of_the_queries():
    def f(x):
        q, k, v = x.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return firesteel.flex_attention(q, k, v, lambda s, b, h, q, k: torch.where(q >= k, s, -torch.inf))

    compiled = firesteel.compile(f, dynamic=True)
    for length in 70, 131:
        with torch.compiler.set_stance("default" if length == 70 else "fail_on_recompile"):
            compiled(*leaves((2, length, 48)))
        check(f, leaves((2, length, 48)), compiled=compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_results_are_as_near_to_the_truth_as_eagers(dtype):
    mask, inputs = blocks(documents(300), 300, 300), leaves(*[(2, 2, 300, 64)] * 3, dtype=dtype)

    def f(*args):
        return firesteel.flex_attention(*args, lambda s, *_: 30 * torch.tanh(s / 30), mask)

    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    runs = (results_and_gradients(g, it, it) for g, it in [(firesteel.compile(f), inputs), (f, inputs), (f, exact)])
    for ours, eager, truth in zip(*runs, strict=True):
        assert ours.dtype == dtype
        assert (ours - truth).norm() <= 1.5 * (eager - truth).norm()


def test_pytorchs_own_function_compiles_and_saves_no_scores():
    inputs, mask, sizes = leaves(*[(1, 2, 512, 8)] * 3), blocks(documents(512), 512, 512), []
    check(lambda *args: flex.flex_attention(*args, block_mask=mask), [tensor.detach() for tensor in inputs])
    compiled = firesteel.compile(lambda *args: firesteel.flex_attention(*args, lambda s, *_: s.tanh(), mask))
    with torch.autograd.graph.saved_tensors_hooks(lambda it: sizes.append(it.numel()) or it, lambda it: it):
        compiled(*inputs)
    assert max(sizes) == inputs[0].numel()
    output = compiled(*inputs)
    assert max(tensor.numel() for tensor in output.grad_fn.saved_tensors) == inputs[0].numel()


def test_a_bad_index_in_a_score_function_raises(device):
    if device != "cpu":
        pytest.skip("it ends a GPU's context, as in eager")
    bias, x = torch.randn(5), torch.randn(1, 1, 8, 4)
    with pytest.raises(IndexError):
        firesteel.compile(lambda x: flex.flex_attention(x, x, x, lambda s, b, h, q, k: s + bias[q + k]))(x)


def test_a_graph_with_it_also_runs_in_eager_mode():
    mask, inputs = blocks(documents(100), 100, 100), leaves(*[(1, 2, 100, 8)] * 3)

    def f(*args):
        return firesteel.flex_attention(*args, lambda s, *_: s.tanh(), mask)

    check(f, inputs, compiled=firesteel.compile(f, options={"verify": 1}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_trial_at_first_use_accepts_our_kernels_and_no_others(dtype, monkeypatch):
    device, ours = torch.empty(0).device, _core.run_attention
    assert trials.attention_agrees(device, dtype)
    for spoil in (lambda it: it * 1.02), (lambda it: it.index_fill(2, torch.tensor([129]), torch.nan)):
        monkeypatch.setattr(_core, "run_attention", lambda *inputs, spoil=spoil: spoil(ours(*inputs)))
        assert not trials.attention_agrees(device, dtype)


def test_a_score_function_may_read_float8():
    bias, operands = torch.randn(128, 128).to(torch.float8_e4m3fn), torch.randn(3, 1, 2, 128, 16)

    def attend(query, key, value):
        return firesteel.flex_attention(query, key, value, lambda score, b, h, q, k: score + bias[q, k].float())

    expected = torch.nn.functional.scaled_dot_product_attention(*operands, bias.float())
    torch.testing.assert_close(firesteel.compile(attend)(*operands), expected, rtol=1e-4, atol=1e-4)
