"""Random programs with many outputs: gradients by any of them, to the second order, must be eager's."""

import random

import pytest
import torch
from torch.autograd import grad

from firesteel._compile.variants import specialize

STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a @ b / 3,
    lambda a, b: a.sin(),
    lambda a, b: a.tanh() * b.detach(),
    lambda a, b: a.t(),
    lambda a, b: a[1].expand(3, 3),
    lambda a, b: a.softmax(1),
    lambda a, b: a * b.sum(0),
    lambda a, b: (a + 1).mul_(b).sigmoid_(),
    lambda a, b: torch.var_mean(a, 1, keepdim=True)[1] + b,
    lambda a, b: torch.cat(a.split([1, 2])[::-1]),
]


def generate(rng):
    steps = [(rng.choice(STEPS), rng.randrange(1, 4), rng.randrange(1, 4)) for _ in range(rng.randrange(2, 12))]
    returned = [at for at in range(len(steps)) if rng.random() < 0.35 or at == len(steps) - 1]

    def program(*values):
        values = list(values)
        for step, a, b in steps:
            values.append(step(values[-a], values[-b]))
        return [values[3 + at] for at in returned]

    return program


def observe(program, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs = [torch.randn(3, 3, dtype=torch.float64, requires_grad=at == 2 or rng.random() < 0.7) for at in range(3)]
    outputs = program(*inputs)
    targets = [tensor for tensor in (*inputs, *outputs) if tensor.requires_grad]
    seen, roots = [[tensor.requires_grad for tensor in outputs]], outputs
    for _ in range(2):
        roots = [tensor for tensor in roots if tensor is not None and tensor.requires_grad and rng.random() < 0.7]
        if not roots:
            break
        loss = sum((root * torch.randn(3, 3, dtype=torch.float64)).sum() for root in roots)
        roots = grad(loss, targets, allow_unused=True, create_graph=True)
        seen.append(roots)
    return outputs, seen


@pytest.mark.parametrize("seed", range(25))
def test_gradients_by_inputs_and_outputs_match_eager(seed):
    program = generate(random.Random(seed))
    torch.testing.assert_close(observe(specialize(program), seed), observe(program, seed))
