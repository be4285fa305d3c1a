"""The interpreters compute structured primitives from their parameters, which must mean what eager's arguments do."""

import pytest
import torch
import torch.nn.functional as F

from firesteel._debug.observer import Observer, watching

MASK = torch.tensor([[0, -torch.inf, 1, 0, -2.0], [-torch.inf] * 5, [0] * 5], dtype=torch.float64)

CASES = {
    "product": (
        lambda a, b, c: torch.addmv(c[:, 0], torch.baddbmm(c[0], a, b)[1], b[0, 0]),
        (2, 3, 4),
        (2, 4, 5),
        (3, 5),
    ),
    "attention": (
        lambda q, k, v: (
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            + F.scaled_dot_product_attention(q[:, :2], k, v, MASK, scale=0.3).repeat(1, 2, 1, 1)
        ),
        *[(2, 4, 3, 6), (2, 2, 5, 6), (2, 2, 5, 6)],
    ),
    "convolution": (
        lambda x, w, b: F.conv_transpose2d(F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2), 2), w, None, 2, 1, (1, 0), 2),
        *[(2, 4, 6, 7), (6, 2, 3, 2), (6,)],
    ),
    "cumulative": (lambda x: x.cumsum(0) * x.logcumsumexp(1) + x.cummin(1).values + x.cumprod(0).detach(), (20, 21)),
}


class Interpreting(Observer):
    def __init__(self, stage):
        super().__init__()
        self.stage = stage

    def is_listening(self, tap):
        return True

    def stand_in(self, tap):
        def run(inputs, symbols):
            with torch.no_grad():
                return tap.stages[self.stage].stand_in(tap.stages["program"], [x.detach() for x in inputs], symbols)

        return run


@pytest.mark.parametrize("stage", ["primitives", "program"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, stage):
    function, *shapes = CASES[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def outcome(function):
        output = function(*inputs)
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    observer = Interpreting(stage)
    with watching(observer):
        ours = outcome(torch.compile(function, backend="firesteel"))
    torch.testing.assert_close(ours, outcome(function))
    assert len(observer.taps) == 2 and all(f" = {name} " in tap.stages["primitives"].text() for tap in observer.taps)
