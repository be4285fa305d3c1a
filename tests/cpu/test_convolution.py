"""Convolutions that our own kernels take over, and the layout that they bring. Small whole numbers make sums exact."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from firesteel._compile.variants import specialize

pytestmark = pytest.mark.cpu


def whole_numbers(*sizes, requires_grad=True):
    return torch.randint(-3, 4, sizes).float().requires_grad_(requires_grad)


def assert_exact(compiled, function, *inputs, tangent=None):
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    got, want = compiled(*inputs), function(*inputs)
    tangent = whole_numbers(*want.shape) if tangent is None else tangent
    got, want = ((y, *torch.autograd.grad(y, leaves, tangent)) for y in (got, want))
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True, equal_nan=True)


@pytest.mark.parametrize(
    "function, weight, options, frozen",
    [
        (F.conv2d, (21, 12, 3, 3), {"padding": 1}, None),
        (F.conv2d, (21, 12, 1, 1), {"stride": 2}, "input"),
        (F.conv2d, (5, 12, 2, 5), {"stride": (2, 1), "padding": (0, 3), "dilation": (3, 1)}, "weight"),
        (F.conv2d, (9, 12, 4, 1), {"stride": 4}, None),
        (F.conv2d, (10, 6, 3, 3), {"groups": 2}, "bias"),
        (F.conv2d, (12, 1, 5, 5), {"groups": 12, "padding": 2, "stride": 2}, None),
        (F.conv2d, (24, 1, 3, 3), {"groups": 12}, None),
        (F.conv1d, (7, 12, 3), {"padding": 1, "stride": 2}, None),
        (F.conv1d, (12, 1, 4), {"groups": 12, "padding": 3}, None),
        (F.conv_transpose2d, (12, 7, 3, 4), {"stride": 2, "padding": 1, "output_padding": (1, 0)}, None),
        (F.conv_transpose1d, (12, 5, 3), {"groups": 3, "dilation": 3, "output_padding": 2}, None),
    ],
)
def test_convolution_and_its_gradients_are_exact(function, weight, options, frozen):
    def convolve(x, weight, bias):
        return function(x, weight, bias, **options)

    weight = whole_numbers(*weight, requires_grad=frozen != "weight")
    x = whole_numbers(*(3, 12, 17, 23)[: weight.ndim], requires_grad=frozen != "input")
    bias = None if frozen == "bias" else whole_numbers(convolve(x, weight, None).shape[1])
    compiled = specialize(convolve)
    assert_exact(compiled, convolve, x, weight, bias)
    if weight.ndim == 4:
        x, weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
        assert_exact(compiled, convolve, x, weight, bias)


def test_one_compile_serves_every_size():
    def convolve(x, dense, depthwise):
        return F.conv2d(F.conv2d(x, dense, stride=2, padding=1).relu(), depthwise, padding=1, groups=20)

    compiled = torch.compile(convolve, backend="firesteel", dynamic=True)
    weights = nn.Parameter(whole_numbers(20, 6, 3, 3)), nn.Parameter(whole_numbers(20, 1, 3, 3))
    for images, height, width in (3, 17, 23), (2, 40, 31), (5, 4, 9):
        assert_exact(compiled, convolve, whole_numbers(images, 6, height, width), *weights)


# Eager skips the padding, except that it multiplies that of a lone small image.
@pytest.mark.parametrize("images, groups", [(2, 1), (1, 1), (1, 16)])
def test_nan_reaches_through_padding_only_where_it_does_in_eager(images, groups):
    def convolve(x, weight):
        return F.conv2d(x, weight, padding=1, groups=groups)

    x, weight = whole_numbers(images, 16, 6, 7), whole_numbers(16, 16 // groups, 3, 3)
    tangent = whole_numbers(*x.shape, requires_grad=False)
    weight.data[0, 0, 0, 0] = tangent[0, 1, 0, 0] = torch.nan
    assert_exact(specialize(convolve), convolve, x, weight, tangent=tangent)


class Network(nn.Module):
    """Has many ways to notice a layout."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ELU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.Dropout(), nn.Conv2d(8, 8, 1)
        )

    def forward(self, x):
        features = self.stem(x)
        kept, changed = features.chunk(2, 1)
        joined = torch.cat([kept.cumsum(2), self.block(changed) + torch.rand_like(changed)], 1)
        return features, F.avg_pool2d(joined, 2).view(len(x), -1)


@pytest.mark.parametrize("training", [True, False])
def test_the_layout_of_a_graph_does_not_show(training):
    model, x, results = Network().train(training), torch.randn(3, 3, 30, 27, requires_grad=True), []
    for compile in specialize, lambda f: f:
        own = copy.deepcopy(model)
        state = {**dict(own.named_parameters()), **dict(own.named_buffers())}
        torch.manual_seed(1)
        outputs = compile(lambda state, x, own=own: torch.func.functional_call(own, state, x))(state, x)
        gradients = torch.autograd.grad(sum(y.sin().mean() for y in outputs), [x, *own.parameters()])
        results.append((outputs, gradients, list(own.buffers())))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, check_stride=True)


def test_a_gradient_penalty_reads_what_was_saved_channels_last():
    def critic(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).tanh(), second, stride=2).square().sum()

    inputs = [torch.randn(sizes, requires_grad=True) for sizes in [(2, 3, 8, 7), (8, 3, 3, 3), (5, 8, 2, 2)]]
    results = []
    for f in specialize(critic), critic:
        (gradient,) = torch.autograd.grad(f(*inputs), inputs[0], create_graph=True)
        results.append(torch.autograd.grad(gradient.square().mean(), inputs))
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() <= 1e-5 * want.norm()


def test_inference_normalizes_and_activates_in_the_epilogue():
    def block(x, weight, mean, variance, shortcut):
        y = F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance, mean, variance)
        return F.conv2d((y + shortcut).relu(), weight)

    sizes = (3, 24, 30, 31)
    shortcut = torch.randn(sizes).contiguous(memory_format=torch.channels_last)
    inputs = torch.randn(sizes), torch.randn(24, 24, 3, 3) / 16, torch.randn(24), torch.rand(24) + 1, shortcut
    compiled = specialize(block)
    torch.testing.assert_close(compiled(*inputs), block(*inputs), rtol=1e-4, atol=1e-4, check_stride=True)
    with torch.profiler.profile() as profile:
        compiled(*inputs)
    assert "firesteel::convolution_with_epilogue" in {event.name for event in profile.events()}


def assert_close_to_exact(function, *inputs):
    """The values and gradients are those of eager in float64."""
    results = []
    for f, own in (specialize(function), inputs), (function, [x.double() for x in inputs]):
        own = [x.detach().requires_grad_() for x in own]
        y = f(*own)
        tangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        results.append((y, *torch.autograd.grad(y, own, tangent.to(y))))
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() <= 2e-5 * want.norm()


@pytest.mark.parametrize("groups", [None, 3, 6, 24])
def test_norms_of_channels_last_images(groups):
    def normalize(x, weight, bias):
        return F.group_norm(x, groups, weight, bias) if groups else F.batch_norm(x, None, None, weight, bias, True)

    x = torch.randn(9, 24, 5, 7) + 20
    # The images that a first estimate of the mean looks at are unlike the rest.
    x[:2] += 100 * (groups is None)
    assert_close_to_exact(normalize, x.contiguous(memory_format=torch.channels_last), torch.randn(24), torch.randn(24))


def test_statistics_of_channels_that_are_constant_or_not_finite():
    def normalize(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)

    x = torch.full((16, 4, 3, 3), 1234.567).contiguous(memory_format=torch.channels_last)
    x[0, 1, 0, 0], x[-1, 2, 0, 0], x[-1, 3, 0, 0] = torch.inf, -torch.inf, torch.nan
    y, mean, _ = specialize(normalize)(x)
    assert not y[:, 0].any() and y[:, 1:].isnan().all()
    torch.testing.assert_close(mean, x.double().mean((0, 2, 3)).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_padding_with_the_border_is_exact(mode, layout):
    def pad(x):
        return F.pad(x, (3, 10, 0, 4), mode)

    assert_exact(specialize(pad), pad, whole_numbers(2, 9, 5, 11).contiguous(memory_format=layout))


@pytest.mark.parametrize(
    "function, x, weight",
    [
        (F.conv1d, lambda: whole_numbers(2, 4, 9), lambda: whole_numbers(5, 3, 4).mT),
        (F.conv2d, lambda: whole_numbers(1, 4, 5, 6).expand(3, -1, -1, -1), lambda: whole_numbers(5, 4, 3, 2).mT),
        (F.conv2d, lambda: whole_numbers(2, 4, 5, 6), lambda: whole_numbers(5, 8, 1, 1)[:, :4]),
    ],
)
def test_gradients_of_oddly_strided_operands_have_eagers_strides(function, x, weight, isa):
    assert_exact(specialize(function), function, x().detach().requires_grad_(), weight().detach().requires_grad_())
