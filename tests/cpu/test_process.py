"""The process lives through a lack of memory, a fork and Ctrl-C wherever it does in eager."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel import _core

pytestmark = pytest.mark.cpu

MIB = 1 << 20
# More than one of our threads takes, and less than eager shares among its own.
BELOW_GRAIN = 30_000


def in_a_process(body):
    """Runs a function of this module in a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])
    process = context.Process(target=body)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def in_a_child(work):
    """Forks, and gives the exit status of a child that asserts `work()`. An alarm ends one that hangs."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            os._exit(int(not work()))
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1]


def compiled(function):
    return torch.compile(function, backend="firesteel", dynamic=False)


def mapped_bytes():
    with open("/proc/self/statm") as numbers:
        return int(numbers.read().split()[0]) * resource.getpagesize()


def allow_more(size):
    """Sets `ulimit -v` this far above what is mapped now."""
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes() + size, resource.getrlimit(resource.RLIMIT_AS)[1]))


def two_products(x):
    """It has temporaries as large as `x` four times over."""
    return (x.expand(4, -1, -1).exp() @ torch.ones(x.shape[1], x.shape[1])).sum()


def long_attention():
    torch.set_num_threads(1)
    query, key = torch.randn(1, 1, 96, 1, requires_grad=True), torch.randn(1, 1, 1 << 19, 1, requires_grad=True)

    def step(attend):
        output = attend(query, key, key)
        return output, torch.autograd.grad(output.sum(), (query, key))

    attend, expected = compiled(F.scaled_dot_product_attention), step(F.scaled_dot_product_attention)
    # A band of scores over all these keys would take 192 MiB.
    allow_more(128 * MIB)
    torch.testing.assert_close(step(attend), expected, rtol=1e-3, atol=1e-4)


def test_attention_needs_no_more_memory_for_long_keys():
    in_a_process(long_attention)


@pytest.mark.parametrize("mask", ["none", "causal", "infinite", "huge"])
def test_attention_over_several_tiles_of_keys(mask):
    queries = 4200 if mask == "causal" else 7
    query, key, value = (torch.randn(1, 1, length, 4, requires_grad=True) for length in (queries, 4200, 4200))
    added = torch.zeros(7, 4200)
    added[0], added[1, :3000], added[2, 1000:] = [-torch.inf if mask == "infinite" else torch.finfo().min] * 3

    def attend(query, key, value):
        given = added if mask in ("infinite", "huge") else None
        return F.scaled_dot_product_attention(query, key, value, given, is_causal=mask == "causal")

    def step(function):
        output = function(query, key, value)
        return output, torch.autograd.grad(output.square().sum(), (query, key, value))

    torch.testing.assert_close(step(compiled(attend)), step(attend), rtol=1e-4, atol=1e-4)


def refused_memory():
    torch.set_num_threads(1)
    # The first needs a buffer of its own, and the second scratch memory for its sums over columns.
    row = torch.ones(1, 1).expand(2, 16 * MIB)
    for function in (lambda x: x.exp().sum(0).cumsum(0)[-1], lambda x: (x / x.sum(1, keepdim=True)).sum(0)):
        run = compiled(function)
        expected = run(row).flatten()[0].item()
        for room in (16, 96):
            firesteel.empty_cache()
            allow_more(room * MIB)
            with pytest.raises(RuntimeError, match="can't allocate memory"):
                run(row)
        allow_more(4096 * MIB)
        assert run(row).flatten()[0].item() == expected


def test_a_lack_of_memory_is_an_exception():
    in_a_process(refused_memory)


def limited_address_space():
    torch.set_num_threads(1)
    x, before = torch.zeros(1 << 18, 8), mapped_bytes()
    run = compiled(two_products)
    run(x)
    held = _core.memory_statistics()[1]
    assert held >= 64 * MIB
    assert mapped_bytes() - before < held + 512 * MIB, "the pool reserves addresses"
    allow_more(32 * MIB)
    assert torch.empty(64 * MIB, dtype=torch.uint8).numel(), "idle memory makes way"


def test_the_pool_leaves_the_address_space_to_others():
    in_a_process(limited_address_space)


def heavy(x):
    return (x.sin() * x.cos()).tanh().exp()


def forks():
    torch.set_num_threads(2)
    small, run, large = torch.randn(BELOW_GRAIN), compiled(heavy), compiled(two_products)
    # This process is itself a child, and trusts its threads only once they have done large work.
    expected = run(small)
    large(torch.zeros(1 << 18, 8))
    assert in_a_child(lambda: run(small).equal(expected) and torch.get_num_threads() == 2) == 0
    assert in_a_child(lambda: torch.ones(MIB).sum() == MIB) == 0, "eager must not suffer from threads that we started"
    idle = _core.memory_statistics()[1]
    assert in_a_child(lambda: _core.memory_statistics()[1] < idle // 4) == 0
    assert _core.memory_statistics()[1] == idle
    assert run(small).equal(expected)


def test_a_forked_child_has_threads_and_no_idle_memory():
    in_a_process(forks)


def test_a_child_that_is_the_first_to_import_firesteel_does_not_hang():
    code = f"""
import os, signal, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
if (child := os.fork()) == 0:
    signal.alarm(100)
    f = torch.compile(lambda x: (x.sin() * x.cos()).tanh().exp(), backend="firesteel")
    os._exit(int(f(torch.zeros({BELOW_GRAIN})).min() != 1))
print(os.waitpid(child, 0)[1])
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert process.stdout == "0\n", process.stderr


def interrupted():
    torch.set_num_threads(1)

    def chain(x, weight, steps):
        for _ in range(24):
            x = (x @ weight).tanh()
        steps.add_(x.detach().sum() * 0 + 1)
        return x.sum()

    def interrupt(*_):
        with torch.enable_grad():
            assert (weight * 2).requires_grad, "a handler runs under the caller's settings"
        raise KeyboardInterrupt

    def timed(work):
        start = time.perf_counter()
        return work(), time.perf_counter() - start

    def cut_short(work, seconds):
        signal.setitimer(signal.ITIMER_REAL, seconds / 10)
        with pytest.raises(KeyboardInterrupt):
            work()

    signal.signal(signal.SIGALRM, interrupt)
    weight, steps = (torch.randn(512, 512) / 24).requires_grad_(), torch.zeros(())
    run = torch.compile(chain, backend="firesteel", dynamic=True)
    run(torch.randn(8, 512), weight, steps).backward()
    x, seconds = torch.randn(1024, 512), 0
    while seconds < 0.4:
        x = x.repeat(2, 1)
        loss, seconds = timed(lambda: run(x, weight, steps))  # noqa: B023
    steps.zero_()
    weight.grad = None
    cut_short(lambda: run(x, weight, steps), seconds)
    cut_short(loss.backward, seconds)
    assert (steps.item(), weight.grad) == (0, None)
    run(x[:8], weight, steps).backward()
    assert steps.item() == 1


def test_ctrl_c_arrives_between_kernels():
    in_a_process(interrupted)
