"""Libraries get eager's layout, whatever ours is, and results have the strides of the real kernels."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from tools.sweep import convolutions, strides
from tools.sweep.convolutions import Convolution, Route
from tools.sweep.verdict import Kind

from firesteel._compile.variants import specialize
from firesteel._core import describe
from firesteel._record import fakes

PLAIN = Convolution(
    seed=0,
    dtype=torch.bfloat16,
    autocast=True,
    groups=1,
    channels=24,
    filters=64,
    taps=(3, 3),
    stride=(1, 1),
    padding=(1, 1),
    dilation=(1, 1),
    output_padding=None,
    calls=((2, 32, 32),),
    before="convolution",
    operands=("input", "weight", "bias"),
    wanted=("input", "weight", "bias"),
    twice=False,
)


def channels_last(*sizes):
    return torch.rand(sizes).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("route", Route, ids=lambda route: route.value)
def test_random_convolutions_match_eager(route, device):
    if route not in convolutions.routes(device):
        pytest.skip("it is a route of the other device")
    for seed in range(12):
        case = convolutions.generate(seed, route, device)
        _, verdict = convolutions.judge(case, device)
        assert not verdict.is_fault, f"{verdict.detail}\n{case}"


@pytest.mark.cpu
@pytest.mark.parametrize(
    "changes",
    [
        {"dilation": (2, 2), "padding": (2, 2), "calls": ((1, 128, 128),)},
        {"dilation": (2, 2), "twice": True},
        {"stride": (4, 4), "calls": ((2, 5, 5), (8, 64, 64), (2, 3, 3))},
        {"taps": (1, 1), "stride": (2, 1), "padding": (0, 0), "channels": 3, "calls": ((8, 160, 160),)},
        {"taps": (7, 7), "padding": (3, 3), "channels": 221, "calls": ((8, 2, 4),)},
        {"taps": (1, 1), "stride": (2, 4), "padding": (2, 3), "channels": 4, "calls": ((8, 500, 120),)},
        {"dtype": torch.float32, "autocast": False, "output_padding": (0, 0), "calls": ((4, 8, 8), (2, 19, 19))},
    ],
    ids=[
        "dilated",
        "dilated, twice",
        "narrower than the stride",
        "strided 1 x 1",
        "padded beyond the image",
        "padded beyond the filter",
        "symbolic and transposed",
    ],
)
def test_convolutions_that_the_library_gets_wrong_channels_last(changes):
    # With this seed eager's operands are contiguous, or it would overrun its own memory.
    _, verdict = convolutions.judge(dataclasses.replace(PLAIN, seed=1, **changes))
    assert verdict.kind is Kind.OK, verdict.detail


def strided(sizes, strides, dtype):
    numbers = torch.randint(-3, 4, (512,), dtype=dtype)
    return numbers.as_strided(sizes, strides).requires_grad_()


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("function", "x", "weight"),
    [
        (F.conv_transpose1d, ((1, 1, 9), (18, 1, 2)), ((1, 3, 5), (3, 1, 3))),
        (F.conv_transpose1d, ((2, 1, 9), (9, 1, 1)), ((1, 3, 7), (21, 7, 1))),
        (lambda x, w: F.conv1d(x, w, padding=2), ((4, 32, 1), (32, 1, 32)), ((3, 32, 3), (96, 3, 1))),
        (F.conv2d, ((2, 8, 3, 3), (72, 9, 3, 1)), ((2, 8, 3, 3), (72, 1, 24, 8))),
        (lambda x, w: F.conv2d(x, w, groups=2), ((2, 8, 3, 3), (72, 9, 3, 1)), ((2, 4, 3, 3), (36, 1, 12, 4))),
        (lambda x, w: F.conv2d(x, w, groups=3), ((2, 3, 5, 5), (75, 25, 5, 1)), ((3, 1, 1, 1), (3, 1, 2, 1))),
    ],
    ids=["signal with gaps", "one channel", "one sample", "one pixel", "one pixel, grouped", "told by its gaps"],
)
def test_a_convolution_whose_layout_hangs_on_a_size_of_one(function, x, weight, dtype):
    operands, runs = [strided(*x, dtype), strided(*weight, dtype)], []
    for g in specialize(function), function:
        output = g(*operands)
        runs.append([output, *torch.autograd.grad(output, operands, torch.ones_like(output))])
    for ours, eagers in zip(*runs, strict=True):
        torch.testing.assert_close(ours.squeeze(), eagers.squeeze(), check_stride=True)


@pytest.mark.cpu
def test_a_second_derivative_convolves_in_the_layout_of_the_first():
    # With this seed the input is expanded, which hides that it lies channels-last.
    _, verdict = convolutions.judge(convolutions.generate(8376, Route.WIDENED))
    assert verdict.kind is Kind.OK, verdict.detail


@pytest.mark.cpu
def test_our_kernels_take_a_convolution_or_the_library_gets_eagers_layout(isa):
    for seed in range(6):
        route, verdict = convolutions.judge(dataclasses.replace(PLAIN, seed=seed, dtype=torch.float32, autocast=False))
        assert (route, verdict.detail) == (Route.LIBRARY if isa == "portable" else Route.NATIVE, "")


@pytest.mark.cpu
def test_the_sweep_notices_a_wrong_value_and_a_stray_layout():
    def careless(function):
        return lambda x, *rest: function(x * (1 + 1e-4), *rest)

    def meddling(function):
        def convolve(x, *rest):
            return function(x.contiguous(memory_format=torch.channels_last), *rest).contiguous()

        return convolve

    # With this seed the input and the weight are contiguous.
    case = dataclasses.replace(PLAIN, seed=1, dtype=torch.float32, autocast=False, before="", wanted=())
    assert "the output, of scale" in convolutions.judge(case, compile=careless)[1].detail
    assert "the library got (torch.channels_last" in convolutions.judge(case, compile=meddling)[1].detail


@torch.library.custom_op("test_layouts::strides_of", mutates_args=())
def strides_of(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride())


strides_of.register_fake(lambda x: x.new_empty(x.dim(), dtype=torch.int64))


@pytest.mark.cpu
def test_a_library_gets_eagers_strides_for_any_view_of_a_convolved_image():
    def f(x, weight):
        y = F.conv2d(x, weight).relu()
        views = y, y[:, 2:], y[..., ::2], y[:, 1][:, 1:], y.chunk(2, 1)[1].mT, y[:1].expand_as(y), y.unfold(2, 3, 1)
        return [strides_of(view) for view in views]

    inputs = torch.randn(2, 4, 8, 9), torch.randn(6, 4, 3, 3)
    torch.testing.assert_close(specialize(f)(*inputs), f(*inputs))


@pytest.mark.cpu
def test_a_loss_that_minds_its_layout_follows_a_convolution():
    def f(x, weight, target):
        return F.cross_entropy(F.conv2d(x, weight), target)

    inputs = torch.randn(2, 4, 8, 9), torch.randn(6, 4, 1, 1, requires_grad=True), torch.randint(6, (2, 8, 9))
    torch.testing.assert_close(*(torch.autograd.grad(g(*inputs), inputs[1]) for g in (specialize(f), f)))


@pytest.mark.cpu
@pytest.mark.parametrize("sizes", [(2, 4, 6, 6), (3, 40, 33, 33)], ids=["small", "shrunk"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.rrelu(x, training=True),
        torch.poisson,
        lambda x: F.binary_cross_entropy(x, x * x, reduction="none"),
        lambda x: x.roll((20, 3), (1, 2)),
        lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x)),
        lambda x: F.conv2d(x[:, :1].clone(memory_format=torch.channels_last).relu(), x.new_ones(2, 1, 1, 1)),
        lambda x: F.conv_transpose2d(F.conv2d(x, x[:2]), x.new_ones(2, 3, 2, 2)),
    ],
    ids=["rrelu", "poisson", "bce", "roll", "pad", "fft", "one channel", "one pixel"],
)
def test_what_follows_an_operator_sees_the_real_kernels_strides(function, sizes):
    def f(x):
        # A mask is drawn in the order of memory.
        return F.dropout(function(x)), torch.rand(3)

    x, results = channels_last(*sizes), []
    for g in specialize(f), f:
        torch.manual_seed(0)
        results.append(g(x))
    torch.testing.assert_close(*results, check_stride=True)


@pytest.mark.cpu
def test_a_probe_of_a_huge_operand_is_small(monkeypatch):
    spans, run = [], fakes._probe

    def measured(operator, values):
        spans.append(values[0].span)
        return run(operator, values)

    monkeypatch.setattr(fakes, "_probe", measured)
    with torch._subclasses.FakeTensorMode():
        huge = torch.empty(4096, 512, 2048, 2048, memory_format=torch.channels_last)
        poisson = fakes.run_on_fakes(describe(torch.ops.aten.poisson.default), [huge, None])
    assert poisson.is_contiguous() and 0 < max(spans) < 2**18


@pytest.mark.parametrize("name", ["aten.poisson.default", "aten.rrelu_with_noise.default", "nn.functional.layer_norm"])
def test_recorded_strides_are_the_real_ones_and_the_sweep_can_tell(name, device, monkeypatch):
    assert {verdict.kind for _, verdict in strides.sweep(name, device)} == {Kind.OK}
    if device == "cpu" and name == "aten.poisson.default":
        monkeypatch.setattr(fakes, "_probe", lambda *_: None)
        assert any(verdict.is_fault for _, verdict in strides.sweep(name, device))


@pytest.mark.cpu
def test_a_convolution_is_probed_at_the_sizes_that_choose_its_kernel():
    def spread(x, weight):
        return torch.nn.functional.conv_transpose1d(x, weight, groups=4, dilation=2)

    x, weight = torch.randn(2, 4, 4080), torch.randn(12).as_strided((4, 1, 1), (3, 2, 3))
    assert specialize(spread)(x, weight).stride() == spread(x, weight).stride()


@pytest.mark.cpu
@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 2, 3, 1)], ids=["transposed", "channels-last"])
def test_the_gradient_of_a_roll_has_eagers_strides(order):
    def f(x):
        return x.roll(1, 2).permute(order)

    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    tangent = torch.randn(f(x).shape)
    ours, eagers = (torch.autograd.grad(g(x), x, tangent)[0] for g in (torch.compile(f, backend="firesteel"), f))
    assert torch.equal(ours, eagers) and ours.stride() == eagers.stride()
