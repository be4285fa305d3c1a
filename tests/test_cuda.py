"""What only a GPU can show: streams, CUDA graphs, device assertions and the layouts that NVIDIA's libraries get."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel


def randn(*sizes, **options):
    return torch.randn(*sizes, device="cuda", **options)


def kernels_of(step):
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return [event.name for event in profile.events()]


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def normed(x, weight):
    return F.layer_norm(F.gelu(x), x.shape[-1:], weight) @ weight.outer(weight)


def test_work_goes_to_the_current_stream_and_never_waits():
    f, x, weight = firesteel.compile(normed), randn(64, 256, requires_grad=True), randn(256, requires_grad=True)
    f(x, weight).sum().backward()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            late = x * 2
            y = f(late.detach().requires_grad_(), weight)
            y.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert relative_error(y, normed(x * 2, weight)) < 1e-5


def test_calls_can_be_captured_in_the_users_own_graph():
    def f(x):
        return x.sin() - x.sum()

    x, fast, graph = randn(1 << 20), firesteel.compile(f), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.uniform_()
    graph.replay()
    torch.testing.assert_close(y, f(x))


def test_a_graph_may_mix_devices():
    def f(x, on_cpu, scale):
        return (x * scale + on_cpu.exp().cuda()).cpu().sum(), on_cpu * 2

    args = randn(33), torch.randn(33), torch.tensor(2.5)
    torch.testing.assert_close(firesteel.compile(f)(*args), f(*args))


def test_replayed_outputs_are_never_overwritten_while_held():
    f, weight = firesteel.compile(normed, mode="reduce-overhead"), randn(32)
    inputs = [randn(8, 32) for _ in range(12)]
    held = [f(x, weight)[1:] for x in inputs]
    for x, y in zip(inputs, held, strict=True):
        assert relative_error(y, normed(x, weight)[1:]) < 1e-5
    del held, y
    assert any("GraphLaunch" in name for name in kernels_of(lambda: f(inputs[0], weight)))


def test_replayed_training_follows_eager_through_dropout_and_buffers():
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.3), nn.Linear(32, 4)).cuda()
    twin, batches = copy.deepcopy(model), [randn(8, 16) for _ in range(8)]
    for module, forward in [(model, model), (twin, firesteel.compile(twin, mode="reduce-overhead"))]:
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for x in batches:
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_bad_index_is_a_device_side_assertion():
    program = """
import torch, firesteel
firesteel.compile(lambda x, i: x[i] + 1)(torch.ones(4, device="cuda"), torch.tensor([1, 7], device="cuda"))
torch.cuda.synchronize()
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert "device-side assert" in errors
    assert "out of bounds" in errors


def test_the_deterministic_flag_is_read_at_each_launch():
    table, index = randn(3, 64, requires_grad=True), torch.randint(3, (4096,), device="cuda")
    y, tangent = firesteel.compile(lambda table: table[index] * 2)(table), randn(4096, 64)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (torch.autograd.grad(y, table, tangent, retain_graph=True)[0] for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)
    assert relative_error(first, torch.zeros_like(table).index_add(0, index, tangent * 2)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("sizes", [(7,), (33, 2), (64, 100), (4, 1024, 768)])
def test_dropout_draws_eagers_numbers(dtype, sizes):
    def f(x):
        return F.dropout(x * 2, 0.1) + F.dropout(x, 0.5), torch.rand_like(x)

    x, results = randn(*sizes, dtype=dtype), []
    for function in f, firesteel.compile(f):
        torch.manual_seed(3)
        results.append(function(x))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def gradients_under_autocast(model, forward, x):
    model.zero_grad()
    x = x.detach().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        y = forward(x)
    y.backward(torch.linspace(-1, 1, y.numel(), device="cuda").view_as(y).to(y.dtype))
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize(
    ("layers", "sizes"),
    [
        (lambda: [nn.Linear(515, 1021), nn.Tanh(), nn.Linear(1021, 2051)], (1027, 515)),
        (
            lambda: [
                *(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.Tanh(), nn.Dropout(0.2)),
                *(nn.Conv2d(16, 16, 3), nn.SiLU(), nn.AvgPool2d(2), nn.Conv2d(16, 8, 1)),
            ],
            (4, 3, 20, 20),
        ),
    ],
    ids=["padded products", "channels last"],
)
def test_the_layouts_of_libraries_do_not_show(layers, sizes):
    model, x, results = nn.Sequential(*layers()).cuda(), randn(*sizes), []
    for forward in model, firesteel.compile(model):
        torch.manual_seed(2)
        results.append(gradients_under_autocast(model, forward, x))
    for expected, actual in zip(*results, strict=True):
        assert actual.stride() == expected.stride()
        assert relative_error(actual, expected) < 3e-2


def test_float16_training_skips_the_same_steps_as_eager():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).cuda()
    twin, x, scales = copy.deepcopy(model), randn(8, 16), []
    for module, forward in [(model, model), (twin, firesteel.compile(twin))]:
        optimizer, scaler = torch.optim.SGD(module.parameters(), lr=0.1), torch.amp.GradScaler(init_scale=2.0**24)
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = forward(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1] < 2.0**24
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-2, atol=1e-3)


def test_an_optimizer_step_takes_few_launches():
    parameters = [nn.Parameter(randn(1 << 20)) for _ in range(24)]
    twins = copy.deepcopy(parameters)
    for parameter, twin in zip(parameters, twins, strict=True):
        parameter.grad = twin.grad = torch.randn_like(parameter)
    eager = torch.optim.AdamW(parameters)
    launched = kernels_of(firesteel.compile(torch.optim.AdamW(twins).step))
    eager.step()
    eager.step()
    assert 0 < sum(name.startswith("firesteel") for name in launched) <= 6
    torch.testing.assert_close(twins, parameters)
