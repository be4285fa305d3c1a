"""Ways to use a model that the other groups leave out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from workloads.models import SHALLOW, llama, lstm
from workloads.registry import Compile, Step, workload


@workload("other", cuda=0.1, captures_more=True)
def lstm_in_graph(compile: Compile, device: str) -> Step:
    return lstm(compile, device)


def inference_step(compile: Compile, device: str, batch: int) -> Step:
    from transformers import BertConfig, BertModel

    compiled = compile(BertModel(BertConfig(num_hidden_layers=12 if device == "cuda" else 2, vocab_size=8192)).eval())
    ids = torch.randint(8192, (batch, 32))

    def step() -> Sequence[Tensor]:
        with torch.inference_mode():
            return [compiled(input_ids=ids).last_hidden_state]

    return step


@workload("other")
def inference_1(compile: Compile, device: str) -> Step:
    return inference_step(compile, device, 1)


@workload("other")
def inference_32(compile: Compile, device: str) -> Step:
    return inference_step(compile, device, 32)


@workload("other", captures_more=True)
def physics_loss(compile: Compile, device: str) -> Step:
    """The residual of Burgers' equation, with its second derivatives inside the graph. Inductor refuses it."""
    model = nn.Sequential(nn.Linear(2, 64))
    for width in (64, 64, 64, 64, 1):
        model.extend([nn.Tanh(), nn.Linear(64, width)])
    points = torch.rand(16384 if device == "cuda" else 4096, 2, requires_grad=True)

    def residual(points: Tensor) -> Tensor:
        u = model(points)
        (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return (first[:, 1] + u[:, 0] * first[:, 0] - 0.01 * second[:, 0]).square().mean()

    compiled = compile(residual)

    def step() -> Sequence[Tensor]:
        model.zero_grad()
        loss = compiled(points)
        loss.backward(inputs=list(model.parameters()))
        return [loss.detach(), model[2].weight.grad]

    return step


@workload("other")
def gradient_penalty(compile: Compile, device: str) -> Step:
    """Inductor refuses the second backward."""
    hidden = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.LayerNorm(512), nn.SiLU())]
    critic, samples = nn.Sequential(*hidden, nn.Linear(512, 1)), torch.randn(512, 512, requires_grad=True)
    compiled = compile(critic)

    def step() -> Sequence[Tensor]:
        critic.zero_grad()
        scores = compiled(samples)
        (slopes,) = torch.autograd.grad(scores.sum(), samples, create_graph=True)
        loss = scores.mean() + 10 * (slopes.norm(dim=1) - 1).square().mean()
        loss.backward(inputs=list(critic.parameters()))
        return [loss.detach(), critic[0].weight.grad, critic[4].weight.grad]

    return step


@workload("other", cpu=0.1, cuda=0.1)
def llama_bfloat16(compile: Compile, device: str) -> Step:
    return llama(compile, device, half=True, **({} if device == "cuda" else SHALLOW))
