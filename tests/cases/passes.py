"""Backward passes, saved-tensor hooks and anomaly mode."""

import torch
import torch.nn.functional as F
from harness import case, refuses
from torch import nn

SOURCE = "tried as a user would"


def mlp(width=8):
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, width))


@case(SOURCE)
def generator_steps_before_the_discriminators_backward(compile):
    generator, critic = mlp(), mlp(1)

    def losses(z, x):
        score = critic(generator(z))
        return F.softplus(-score).mean(), F.softplus(score).mean() + F.softplus(-critic(x)).mean()

    of_generator, of_critic = compile(losses)(*torch.randn(2, 4, 8))
    of_generator.backward(inputs=list(generator.parameters()), retain_graph=True)
    torch.optim.SGD(generator.parameters(), 0.1).step()
    of_critic.backward(inputs=list(critic.parameters()))
    return critic[0].weight.grad


@case(SOURCE, tolerance=0.1)
def a_hook_quantizes_what_is_saved(compile):
    def pack(t):
        scale = t.abs().max() / 127
        return (t / scale).round().to(torch.int8), scale

    model = mlp()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0] * packed[1]):
        y = compile(model)(torch.randn(4, 8))
    y.sum().backward()
    return model[0].weight.grad


@case(SOURCE)
def anomaly_mode_sees_a_nan_inside_the_backward(compile):
    x = torch.zeros(3, requires_grad=True)
    with torch.autograd.detect_anomaly():
        return refuses(compile(lambda x: (x.relu().sqrt() * 0).sum())(x).backward)


def second_derivatives_at_many_sizes(compile, activation):
    model = nn.Sequential(nn.Linear(3, 16), activation, nn.Linear(16, 1))
    f, seen = compile(model, dynamic=True), []
    for rows in range(20, 32):
        x = torch.randn(rows, 3, requires_grad=True)
        (force,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        seen += torch.autograd.grad(force.square().mean(), model[0].weight)
    return seen


@case(SOURCE, tolerance=1e-4)
def forces_through_silu_at_twelve_sizes(compile):
    return second_derivatives_at_many_sizes(compile, nn.SiLU())
