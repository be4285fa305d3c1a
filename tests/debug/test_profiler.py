"""`torch.profiler` sees the names, shapes and FLOPs of compiled code, and `FlopCounterMode` sees its backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import firesteel
from firesteel import _core

pytestmark = pytest.mark.cpu


def events_of(step, **settings):
    step()
    with profile(activities=[ProfilerActivity.CPU], **settings) as trace:
        step()
    return trace.events()


def test_kernels_show_by_name():
    compiled = torch.compile(lambda x: torch.special.bessel_j0(x.detach()) + x.sin(), backend="firesteel")
    x = torch.randn(9, requires_grad=True)
    names = [event.name for event in events_of(lambda: compiled(x).sum().backward())]
    assert [name for name in names if name.startswith("firesteel::")] == ["firesteel::add", "firesteel::mul"]
    assert names.count("aten::special_bessel_j0") == 1


def test_ranges_have_the_shapes_of_this_call_only_if_asked():
    compiled = torch.compile(lambda x, w: (x @ w).softmax(1), backend="firesteel", dynamic=True)
    w = torch.randn(48, 80)
    compiled(torch.randn(64, 48), w)
    x = torch.randn(72, 48)
    events = events_of(lambda: compiled(x, w), record_shapes=True)
    (kernel,) = (event for event in events if event.name == "firesteel::softmax")
    assert kernel.input_shapes[0] == [72, 80]
    assert next(event for event in events if event.name == "aten::mm").input_shapes[:2] == [[72, 48], [48, 80]]
    plain = [event for event in events_of(lambda: compiled(x, w)) if event.name.startswith("firesteel::")]
    assert plain and all(not event.input_shapes and event.cpu_parent.name != "aten::mm" for event in plain)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.up, self.down = nn.Conv2d(16, 64, 3, 2, 1), nn.Linear(64, 96), nn.Linear(96, 64, bias=False)

    def forward(self, images):
        x = self.stem(images).flatten(2).mT.contiguous()
        x = x + self.down(F.gelu(self.up(x)))
        return (x @ x.mT).tanh().mean()


def test_products_and_convolutions_have_eagers_flops():
    model, images = Mixer(), torch.randn(2, 16, 16, 16)

    def flops(function):
        events = events_of(lambda: function(images).backward(), with_flops=True)
        products = sum(event.flops for event in events if event.name.endswith("mm"))
        has_library_convolution = function is not model and any(it.name == "aten::convolution" for it in events)
        return products, has_library_convolution or sum(it.flops for it in events if it.name == "aten::conv2d")

    (products, convolutions), expected = flops(torch.compile(model, backend="firesteel")), flops(model)
    assert products == expected[0] > 0 and convolutions in (True, expected[1])


def attention(x, w):
    heads = (x @ w).view(2, 2, 16, 32)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads, is_causal=True).square().sum()


def loss_of_logits(x, w):
    return F.cross_entropy(F.gelu(x @ w) @ w, torch.arange(32))


def leaf(*sizes):
    return (torch.randn(sizes) / 4).requires_grad_()


COUNTED = {
    "module": lambda: (model := Mixer(), [torch.randn(2, 16, 16, 16)], list(model.parameters())),
    "attention": lambda: (attention, args := [leaf(32, 64), leaf(64, 64)], args),
    "one gradient of two": lambda: (loss_of_logits, args := [leaf(32, 64), leaf(64, 64)], args[:1]),
    "subclass": lambda: (
        lambda x, w: (x @ w).tanh().sum(),
        args := [TwoTensor(torch.randn(64, 64), torch.randn(64, 64)).requires_grad_(), leaf(64, 64)],
        args,
    ),
}


@pytest.mark.parametrize("name", COUNTED)
def test_flop_counter_sees_a_compiled_backward(name):
    function, args, leaves = COUNTED[name]()

    def counted(loss):
        with FlopCounterMode(display=False) as counter:
            gradients = torch.autograd.grad(loss, leaves)
        return counter.get_total_flops(), gradients

    compiled = firesteel.compile(function)
    (count, gradients), (expected_count, expected) = counted(compiled(*args)), counted(function(*args))
    assert count == expected_count > 0
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)
    loss = compiled(*args)
    _core._census()
    torch.autograd.grad(loss, leaves)
    assert _core._census()[1] > 0
