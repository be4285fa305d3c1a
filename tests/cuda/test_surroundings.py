"""Streams, events, copies, flags and contexts around a compiled call.

Each program may leave its process changed, so it gets one of its own. It must hold in eager and compiled.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from isolation import run_alone

CHECKS = {}


def check(body):
    CHECKS[body.__name__] = body
    return body


def sees_late_writes(f, event=None, stream=None):
    """`f` adds one to a tensor that `stream` fills only after a long wait."""
    x = torch.zeros(1 << 16, device="cuda")
    for step in range(1, 5):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            x.fill_(step)
            if event:
                event.record()
        y = f(x)
        torch.cuda.synchronize()
        assert (y == step + 1).all(), f"step {step} read stale memory"


@check
def synchronize_before_reading_a_copy(compile):
    def f(x):
        host = x.to("cpu", non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return host + 1

    sees_late_writes(compile(f))


@check
def wait_for_another_stream(compile):
    side = torch.cuda.Stream()

    def f(x):
        torch.cuda.current_stream().wait_stream(side)
        return x + 1

    sees_late_writes(compile(f), stream=side)


@check
def wait_for_an_event(compile):
    event = torch.cuda.Event()

    def f(x):
        event.synchronize()
        return x + 1

    sees_late_writes(compile(f), event, torch.cuda.Stream())


@check
def work_on_another_stream(compile):
    side = torch.cuda.Stream()

    def f(x):
        with torch.cuda.stream(side):
            return x + 1

    sees_late_writes(compile(f), stream=side)


@check
def kernels_follow_a_green_context(compile):
    from torch.cuda.green_contexts import GreenContext

    weight = torch.eye(256, device="cuda")
    f, green = compile(lambda x: ((x + 1).view(256, 256) @ weight) * 1), GreenContext.create(num_sms=16, device_id=0)
    f(torch.zeros(1 << 16, device="cuda"))
    green.set_context()
    sees_late_writes(f)


@check
def a_copy_that_does_not_block_does_not_wait(compile):
    f, pair = (
        compile(lambda to, source: to.copy_(source, non_blocking=True)),
        [torch.zeros(4096).cuda(), torch.ones(4096).pin_memory()],
    )
    for _ in range(2):
        f(*pair), f(*pair[::-1])
        torch.cuda.set_sync_debug_mode("error")


@check
def pinned_memory_stays_pinned(compile):
    assert compile(lambda x: torch.empty(8, pin_memory=True).copy_(x))(torch.ones(8)).is_pinned()


@check
def a_captured_copy_reads_its_source_again(compile):
    f = compile(lambda to, source: to.copy_(source, non_blocking=True))
    to, source = torch.zeros((), device="cuda"), torch.ones(()).pin_memory()
    f(to, source)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        f(to, source)
    source.fill_(7)
    graph.replay()
    assert to.item() == 7


@check
def a_flag_set_inside_the_function_holds(compile):
    def exact(a, b):
        torch.backends.cuda.matmul.allow_tf32 = False
        y = a @ b
        torch.backends.cuda.matmul.allow_tf32 = True
        return y

    torch.backends.cuda.matmul.allow_tf32 = True
    f, (a, b) = compile(exact), torch.randn(2, 1024, 1024, device="cuda")
    for _ in range(2):
        assert (f(a, b) - a.double() @ b.double()).abs().max() < 2e-3, "the product ran in TF32"


@check
def gradient_of_index_fill_with_a_tensor(compile):
    x, value = (torch.randn(shape, device="cuda", requires_grad=True) for shape in [(5, 5), ()])
    index = torch.tensor([0, 2, 4], device="cuda")
    compile(lambda x, i, v: x.index_fill(0, i, v))(x, index, value).sum().backward()
    assert value.grad == 15


@check
def batch_norm_in_evaluation_through_a_users_compiler(compile):
    from firesteel.functorch import aot_module, nop

    norm, x = torch.nn.BatchNorm1d(4).cuda().eval(), torch.randn(8, 4, device="cuda", requires_grad=True)
    (norm if compile(norm) is norm else aot_module(norm, nop))(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x), rtol=1e-4, atol=1e-4)


@check
def a_graph_that_is_cut_is_still_replayed(compile):
    def f(x):
        for _ in range(20):
            x = F.gelu(x @ x)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    fast, x = compile(f, mode="reduce-overhead"), torch.eye(256, device="cuda")
    for _ in range(4):
        fast(x)
    with torch.profiler.profile() as profile:
        fast(x)
    assert fast is f or any("GraphLaunch" in event.name for event in profile.events())


@check
def a_graph_that_is_specialized_again_is_still_replayed(compile):
    def f(x, y):
        return x.add_(1) * y

    fast, x = compile(f, mode="reduce-overhead"), torch.zeros(300, device="cuda")
    fast(x[:100], torch.ones(100, device="cuda"))
    for _ in range(4):
        fast(x[100:200], x[150:250])
    with torch.profiler.profile() as profile:
        y = fast(x[100:200], x[150:250])
    assert y.tolist() == [25] * 50 + [0] * 50
    assert fast is f or any("GraphLaunch" in event.name for event in profile.events())


@check
def graphs_for_many_lengths_hold_little_memory(compile):
    layers = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)).cuda()
    fast = compile(layers, mode="reduce-overhead", dynamic=True)
    for length in [*range(512, 452, -1)] * 3:
        layers.zero_grad()
        fast(torch.randn(8, length, 512, device="cuda")).square().mean().backward()
    assert torch.cuda.max_memory_reserved() < 2 << 30


def hold(name, backend):
    CHECKS[name](functools.partial(torch.compile, backend=backend) if backend else lambda f, **_: f)


@pytest.mark.parametrize("name", CHECKS)
def test_holds_as_in_eager(name):
    for backend in None, "firesteel":
        run_alone(hold, name, backend)
