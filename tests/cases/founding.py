"""The five faults that this project was founded on, through `torch.compile`."""

import torch
from harness import aliases, case, grads
from torch import nn


class ViewThenRelu(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu((x * 2).view([1, 3, 128, 128]))


class Speaker(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.lstm = nn.LSTM(40, hidden, batch_first=True)
        self.project = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.project(self.lstm(x)[0])


def strided_writes(a, b):
    corner = a.as_strided([2, 2], [4, 2], 0)
    corner.add_(1.0)
    a.mul_(2.0)
    corner[2:-1] = 3.0
    return corner[1:-1:2], corner, b * 2


def constrained_objective():
    """A function of 17 free parameters, and a point where its value is 760.4707."""
    fixed = torch.zeros(4, 6, dtype=torch.float64)
    fixed[3, 0], fixed[3, 2], fixed[3, 4] = -1068.6385, 65.0, -torch.inf
    free = torch.ones(4, 6, dtype=torch.bool)
    free[0, 2] = free[1, 1] = free[3, :5] = False
    slots = free.nonzero(as_tuple=True)
    mixing = torch.eye(6, dtype=torch.float64).repeat(4, 1, 1)
    mixing[0, 2, 3], mixing[0, 3, 2] = 2.0, 0.5

    def objective(parameters):
        placed = torch.zeros_like(fixed)
        placed[slots] += parameters
        raw = fixed + placed
        table = torch.zeros_like(raw)
        table[:, 0] += 50 * (1 + torch.tensor(2 / torch.pi, dtype=raw.dtype) * (raw[:, 0] / 100).arctan())
        for column in (2, 3, 1):
            table[:, column] += raw[:, column].abs()
        table[:, 4] += raw[:, 4].exp()
        table[[2], 1] *= -1
        table[:, 5] += raw[:, 5].abs() / raw[:, 5].abs().sum()
        return (table.unsqueeze(-2) @ mixing).squeeze(-2).sum()

    point = [-218.5399, 3.1056, 21.8333, 4.1535, 0.2, 144.8986, 49.6429, 60.1429, 3.9028, 0.59]
    point += [126.218, -6.0392, 98.5, 35.5714, 4.8792, 0.2, 0.01]
    return objective, torch.tensor(point, dtype=torch.float64)


def resize(x, size):
    """`last` is an int and `scale` comes from the float of the same value: they are not one number."""
    last = x.shape[-1] - 1
    scale = (x.shape[-1] - 1.0) / (size - 1.0)
    source = (scale * torch.arange(size, device=x.device).float()).floor().long().clamp(0, last)
    return 0.5 * torch.ops.aten._unsafe_index(x, [None, source])


@case(source="functorch#514")
def view_then_inplace_relu(compile):
    """The gradient passes through a ReLU applied in place to a view."""
    x = torch.randn(1, 3, 128, 128, requires_grad=True)
    y = compile(ViewThenRelu(), fullgraph=True)(x)
    return y, grads(y, x)


@case(source="functorch#586", tolerance=1e-4)
def lstm_gives_every_gradient(compile):
    """Every LSTM parameter gets its gradient, whether or not the input wants one."""
    model = Speaker(24, 8)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = compile(model, fullgraph=True)
        x = torch.randn(4, 5, 40, requires_grad=True)
        return grads(compiled(x), x, *model.parameters()), grads(compiled(x.detach()), *model.parameters())


@case(source="PyTorch forum", exact=True)
def strided_writes_with_and_without_grad(compile):
    """Writes through as_strided mean the same whether or not some input requires grad."""
    seen = []
    for wants_grad in (True, False):
        a = torch.randn(2, 4)
        outs = compile(strided_writes, fullgraph=True)(a, torch.randn(2, 4, requires_grad=wants_grad))
        seen.append((outs, a, aliases(a, *outs)))
    return seen


@case(source="pytorch#136662")
def compile_of_func_grad(compile):
    """Column updates through views survive func.grad and buffer reuse."""
    objective, point = constrained_objective()
    assert abs(objective(point) - 760.4707) < 1e-4
    return compile(objective, fullgraph=True)(point), compile(torch.func.grad(objective), fullgraph=True)(point)


@case(source="pytorch#136662", exact=True)
def clone_of_view_outlives_a_write(compile):
    """A copy taken from a view keeps the old values after the view is overwritten."""

    def f(x):
        table = x.clone()
        column = table.as_strided([2], [3], 0)
        kept = column.clone()
        column.copy_(torch.zeros(2))
        other = torch.zeros(2, 3)
        other[:, 0].copy_(kept)
        return table + other

    return compile(f, fullgraph=True)(torch.randn(2, 3))


@case(source="CSE of symbolic sizes")
def int_and_float_sizes_stay_apart(compile):
    """`size - 1` and `size - 1.0` are different values under dynamic shapes."""
    compiled, seen = compile(resize, dynamic=True, fullgraph=True), []
    for width, size in [(100, 50), (37, 91), (8, 3)]:
        x = torch.rand(3, width, requires_grad=True)
        y = compiled(x, size)
        seen.append((y, grads(y, x)))
    return seen
