"""When collectives start and are waited for, on the benchmark's simulated link."""

import re

import overlap
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.utils.checkpoint import checkpoint

from firesteel._debug.observer import Observer, watching

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.fixture
def link():
    with overlap.simulated_link() as link:
        yield link


class Programs(Observer):
    text = ""

    def made(self, name, stage):
        self.text += stage.text() if name == "program" else ""
        return super().made(name, stage)


def events(function, link, *args):
    compiled = torch.compile(function, backend="firesteel", fullgraph=True)
    torch.testing.assert_close(compiled(*args), function(*args), rtol=1e-4, atol=1e-4)
    link.reset(0)
    compiled(*args)
    return ", ".join(link.events)


def test_sharded_weights_are_gathered_one_layer_ahead(link):
    x, weights = torch.randn(2, 512), [torch.randn(512, 512) / 20 for _ in range(4)]
    expected = "start 0, start 1, wait 0, start 2, wait 1, start 3, wait 2, wait 3"
    assert events(overlap.sharded_layers, link, x, weights) == expected


@pytest.mark.parametrize("function", [overlap.used_at_once, overlap.written_last, overlap.beside_one_matmul])
def test_every_matmul_runs_between_the_start_and_the_wait(function, link):
    x, weights = torch.randn(64, 64), [torch.randn(64, 64) / 8 for _ in range(2)]
    with watching(observer := Programs()):
        assert events(function, link, x, weights) == "start 0, wait 0"
    steps = re.findall(r"= start |^wait |aten\.mm", observer.text, re.MULTILINE)
    assert steps == ["= start ", *["aten.mm"] * (1 if function is overlap.beside_one_matmul else 2), "wait "]


def test_a_collective_does_not_start_before_a_check_that_fails(link):
    def f(x, index):
        return x[index].sin(), collectives.all_reduce(x, "sum", dist.group.WORLD)

    with pytest.raises(IndexError):
        torch.compile(f, backend="firesteel", fullgraph=True)(torch.zeros(4), torch.tensor([7]))
    assert not link.events


def test_a_checkpoint_gathers_its_weight_again_and_does_not_save_it(link):
    def layer(x):
        return (x @ collectives.all_gather_tensor(shard, 0, dist.group.WORLD)).tanh()

    def f(x):
        return checkpoint(layer, x.sin(), use_reentrant=False).sum()

    x, shard = torch.randn(2, 8, requires_grad=True), torch.randn(4, 8)
    loss = torch.compile(f, backend="firesteel", fullgraph=True)(x)
    link.reset(0)
    gradient = torch.autograd.grad(loss, x)
    assert link.events == ["start 0", "wait 0"]
    torch.testing.assert_close(gradient, torch.autograd.grad(f(x), x))
