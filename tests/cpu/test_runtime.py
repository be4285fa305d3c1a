"""Running compiled graphs inside torch: the tensors that come out, the memory pool, threads and errors."""

import concurrent.futures
import copy
import gc
import os
import pickle
import subprocess
import sys

import pytest
import torch
from harness import refuses
from torch.multiprocessing.reductions import StorageWeakRef

import firesteel
from firesteel import _core
from firesteel.functorch import memory_efficient_fusion

POOLED = 1 << 18


def compiled(function, **options):
    return torch.compile(function, backend="firesteel", **options)


def in_use():
    gc.collect()
    return _core.memory_statistics()[0]


def held():
    return _core.memory_statistics()[1]


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: x @ x, lambda x: torch.special.bessel_j0(x)])
def test_outputs_are_ordinary_tensors(function):
    x = torch.randint(-3, 4, (256, 256)).float()  # so that sums are exact in any order
    expected, f = function(x), compiled(function)
    y = f(x)
    assert not y._is_view() and y._version == 0 and not y.is_inference()
    torch.testing.assert_close(pickle.loads(pickle.dumps(y)), expected)
    torch.testing.assert_close(copy.deepcopy(y), expected)
    torch.testing.assert_close(y.resize_(512, 256)[:256], expected)
    torch.testing.assert_close(f(x).share_memory_(), expected)
    torch.testing.assert_close(torch._lazy_clone(f(x)).add_(0), expected)
    with torch.inference_mode():
        assert f(x).is_inference()


@pytest.mark.cpu
@pytest.mark.parametrize(
    "keep, restore",
    [
        (lambda y: y[1:], lambda kept: kept),
        (lambda y: y.numpy(), torch.from_numpy),
        (lambda y: y.untyped_storage(), lambda kept: torch.empty(0).set_(kept)),
        (torch.to_dlpack, torch.from_dlpack),
    ],
)
def test_memory_that_is_still_reachable_is_not_reused(keep, restore):
    f = compiled(lambda x: x + 1)
    kept = keep(f(torch.zeros(POOLED)))
    f(torch.ones(POOLED))
    firesteel.empty_cache()
    assert (restore(kept) == 1).all()


@pytest.mark.cpu
def test_memory_is_reused_once_its_storage_is_dead():
    f, x = compiled(lambda x: x + 1), torch.zeros(POOLED)
    y = f(x)
    address, weak = y.data_ptr(), StorageWeakRef(y.untyped_storage())
    del y
    assert weak.expired()
    assert f(x).data_ptr() == address
    assert weak.expired()


@pytest.mark.cpu
def test_only_compiled_calls_use_the_pool():
    f, x = compiled(lambda x: torch.special.bessel_j0(x)), torch.zeros(POOLED)
    f(x)
    before = in_use()
    eager = x + 1
    assert in_use() == before
    result = f(eager)
    assert in_use() >= before + result.nbytes
    del result
    assert in_use() == before


@pytest.mark.cpu
def test_the_pool_does_not_grow_with_changing_sizes():
    f = compiled(lambda x: (x.sin() - x.mean()).cos(), dynamic=True)
    f(torch.zeros(POOLED, requires_grad=True))
    firesteel.empty_cache()
    before, idle = in_use(), held()
    for size in range(POOLED, 8 * POOLED, 20_011):
        y = f(torch.zeros(size, requires_grad=True))
        if size % 2:
            y.sum().backward()
    del y
    assert in_use() == before
    assert idle < held() <= idle + 8 * (8 * POOLED * 4)
    firesteel.empty_cache()
    assert held() <= idle


def test_threads_share_one_compiled_function():
    def function(x, weight):
        return (x @ weight).tanh().cumsum(0).softmax(1).square().sum()

    def gradient(f, x):
        return torch.autograd.grad(f(x, weight), weight)[0]

    f, weight = compiled(function), torch.randn(96, 96).div(10).requires_grad_()
    inputs = list(torch.randn(64, 300, 96))
    expected = [gradient(f, x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(lambda x: gradient(f, x), inputs)), expected)


@pytest.mark.cpu
def test_a_fresh_process_finds_the_backend_logs_and_forks():
    code = """
import os, torch
torch.set_num_threads(1)
f, x = torch.compile(torch.exp, backend="firesteel"), torch.zeros(1 << 16)
y = f(x)
if (child := os.fork()) == 0:
    y.zero_()
    os._exit(int((f(x) != 1).any()))
print(os.waitpid(child, 0)[1], int(y.min()))
"""
    environment = os.environ | {"FIRESTEEL_LOG": "firesteel_runtime=trace"}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert process.stdout == "0 1\n", process.stderr
    assert "kernel=exp" in process.stderr


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.float64])
def test_coin_flips_and_the_generator_after_them_are_eagers(dtype):
    def function(x):
        # An odd number of words comes first, so that a flip's two words straddle the generator's blocks.
        return torch.rand(1), [torch.empty_like(x).bernoulli_(p) for p in (0.0, 0.1, 0.5, 1.0)]

    def observe(f):
        torch.manual_seed(7)
        return [f(torch.empty(rows, 33, dtype=dtype).t()) for rows in (0, 1, 19, 2000)], torch.get_rng_state()

    torch.testing.assert_close(observe(compiled(function)), observe(function), rtol=0, atol=0)


def test_a_copy_on_write_input_is_not_written_through():
    original = torch.zeros(64)
    clone = torch._lazy_clone(original)
    compiled(lambda x: x.add_(1))(clone)
    assert (original == 0).all() and (clone == 1).all()


def test_an_input_whose_storage_was_freed_is_refused():
    f, x = compiled(lambda x: x + 1), torch.zeros(64)
    f(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        f(x)


def test_a_result_that_its_operator_still_holds_is_not_overwritten():
    table = torch.arange(64.0)

    @torch.library.custom_op("firesteel_test::table", mutates_args=())
    def lookup(x: torch.Tensor) -> torch.Tensor:
        return table

    lookup.register_fake(torch.empty_like)
    assert torch.equal(compiled(lambda x: lookup(x) * 2 + x)(torch.ones(64)), torch.arange(64.0) * 2 + 1)
    assert torch.equal(table, torch.arange(64.0))


def test_a_result_that_contradicts_its_fake_is_refused():
    @torch.library.custom_op("firesteel_test::short", mutates_args=())
    def short(x: torch.Tensor) -> torch.Tensor:
        return x[:2].clone()

    short.register_fake(torch.empty_like)
    with pytest.raises(RuntimeError, match=r"short.* is f32\[2\].*compiled as f32\[64\]"):
        compiled(lambda x: short(x) + x)(torch.ones(64))


def test_a_library_error_keeps_its_type_and_the_threads_state():
    f = compiled(lambda x: torch.linalg.cholesky(x * 2))
    with pytest.raises(torch.linalg.LinAlgError), torch.device("cpu"):
        f(-torch.eye(3))
    assert (torch.ones(1, requires_grad=True) * 2).grad_fn is not None
    torch.testing.assert_close(f(torch.eye(3) * 2), torch.eye(3) * 2)


def test_a_kernels_error_names_the_users_line(isa):
    def pick(x, index):
        return x[index] + 1

    with pytest.raises(IndexError, match=r"(?s)\b9\b.*test_runtime.py.*x\[index\]"):
        compiled(pick)(torch.ones(4), torch.tensor([1, 9]))


@pytest.mark.cpu
def test_running_out_of_memory_is_an_exception():
    f = compiled(lambda x, count: x.expand(count) + 1, dynamic=True)
    with pytest.raises(RuntimeError, match="allocate"):
        f(torch.ones(1), 1 << 50)
    assert torch.equal(f(torch.ones(1), 5), torch.full((5,), 2.0))


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_ISA", "sse9")
    monkeypatch.setenv("FIRESTEEL_FALLBACK", "warn")
    for compile in firesteel.compile, memory_efficient_fusion:
        with pytest.raises(ValueError, match=r"FIRESTEEL_ISA.*sse9.*portable"):
            compile(lambda x: x + 1)(torch.ones(4))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"ValueError: FIRESTEEL_ISA"):
        compiled(lambda x: x + 1)(torch.ones(4))


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x @ x.double(),
        lambda x: x.bool() @ x.bool(),
        lambda x: torch.addmm(x[0].double(), x, x),
        lambda x: torch.addmm(x, x[:1], x),
    ],
)
def test_a_refused_product_prints_nothing_of_libtorchs(product, capfd):
    x = torch.ones(80, 80)
    refusal = refuses(product, x)
    assert refusal and refuses(compiled(product), x) == refusal
    assert "aoti_torch" not in capfd.readouterr().err


@pytest.mark.cpu
def test_backward_overwrites_only_saved_tensors_that_nothing_else_holds():
    def f(x):
        return (x + 1).sin()

    def gradient(y, **options):
        return torch.autograd.grad(y, x, torch.ones_like(x), **options)[0]

    compiled, x = torch.compile(f, backend="firesteel"), torch.randn(512, 512, requires_grad=True)
    want, y = gradient(f(x)), compiled(x)
    address = y.grad_fn.saved_tensors[0].data_ptr()
    retained, last = gradient(y, retain_graph=True), gradient(y)
    torch.testing.assert_close((retained, last), (want, want))
    assert retained.data_ptr() != address
    assert last.data_ptr() == address

    arrays = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: arrays.append(t.numpy().copy()) or arrays[-1], torch.from_numpy
    ):
        y = compiled(x)
    before = torch.tensor(arrays[0])
    torch.testing.assert_close(gradient(y), want)
    assert torch.equal(torch.tensor(arrays[0]), before)
