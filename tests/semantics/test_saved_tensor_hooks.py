"""Saved-tensor hooks get the kinds of tensor that they get in eager."""

import pytest
import torch
import torch.nn.functional as F
from scenarios import as_in_eager, compile_with_firesteel, leaf, saved_by_nodes
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def quantize(tensor):
    scale = tensor.abs().max() / 32767
    return (tensor.view(-1) if tensor.dim() == 4 else tensor).div(scale).round().short(), scale, tensor.shape


HOOKS = {
    "quantize": lambda: saved_tensors_hooks(quantize, lambda packed: (packed[0] * packed[1]).view(packed[2])),
    "half": lambda: saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float),
    "copy": lambda: saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor),
    "offload": save_on_cpu,
}


def masked_attention(x, w):
    scores = x @ w + torch.where(x.detach() > 1, -torch.inf, 0).index_fill(1, torch.tensor([0]), 0)
    return scores.softmax(1) * x


PROGRAMS = {
    "dropout": lambda x, w: F.dropout((x @ w).tanh(), 0.5) @ w,
    "scalar": lambda x, w: (x @ w) * (x.sum() / 64).expand(8, 8),
    "attention": masked_attention,
    "convolutions": lambda x, w: F.conv2d(
        F.conv2d(x.repeat(2, 16, 1, 1), w.repeat(4, 18).view(32, 16, 3, 3) / 9).tanh(), w.repeat(4, 4)[..., None, None]
    ),
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("hooks", HOOKS)
def test_a_hook_that_works_in_eager_works_compiled(hooks, program, device):
    if device != "cpu" and program == "dropout" and hooks in ("quantize", "half"):
        pytest.skip("on a GPU eager saves a mask of bools too")

    def gradients(function):
        torch.manual_seed(0)
        with torch.device(device):
            x, w = leaf(8, 8), leaf(8, 8)
            with HOOKS[hooks]():
                y = function(x, w)
            return grad(y.mean(), (x, w))

    function = PROGRAMS[program]
    torch.testing.assert_close(gradients(compile_with_firesteel(function)), gradients(function), atol=5e-3, rtol=1e-2)


def test_a_copy_of_a_mask_that_eager_does_not_save_is_kept_from_the_hooks():
    x, w, mask, given = (
        leaf(64, 64),
        leaf(64, 64),
        torch.full((64,), -torch.inf).index_fill(0, torch.tensor([0]), 0),
        [],
    )
    with saved_tensors_hooks(lambda tensor: given.append(tensor) or tensor.detach(), lambda tensor: tensor):
        y = compile_with_firesteel(lambda x, w, mask: ((x @ w + mask).exp() * x).sum())(x, w, mask)
    assert not all(tensor.isfinite().all() for tensor in saved_by_nodes(y))
    assert given and all(tensor.isfinite().all() for tensor in given)


@pytest.mark.parametrize("hooks", ["copy", "offload"])
def test_second_derivatives_pass_through_hooks(hooks):
    @as_in_eager
    def step(compile):
        x = leaf(6, dtype=torch.float64)
        with HOOKS[hooks]():
            y = compile(lambda x: F.dropout((x + 1).exp(), 0.5).sin().sum())(x)
            (slope,) = grad(y, x, create_graph=True)
        return grad(slope.square().sum(), x)

    step()


@as_in_eager
def test_what_a_hook_has_copied_may_be_overwritten(compile):
    x = leaf(4)
    h = x * 1
    with HOOKS["copy"]():
        y = compile(lambda h: h.sin() * h.cos())(h)
    h.mul_(2)
    return grad(y.sum(), x)


@as_in_eager
def test_under_hooks_the_program_itself_may_overwrite_what_it_saved(compile):
    def f(x):
        h = x * 2
        y = h.sin()
        return y + h.add_(1)

    x = leaf(4)
    with HOOKS["copy"]():
        y = compile(f)(x)
    return grad(y.sum(), x)


@as_in_eager
def test_a_checkpoint_around_a_compiled_function_inside_a_users_hooks(compile):
    block, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.GELU(), nn.Linear(8, 8)), leaf(4, 8)
    g = compile(block)
    with HOOKS["copy"]():
        y = g(checkpoint(g, x, use_reentrant=False))
    return grad(y.sum(), (x, *block.parameters()))


@pytest.mark.cpu
def test_a_checkpoint_frees_the_masks_too():
    x, g = leaf(64), compile_with_firesteel(lambda x: F.dropout(x, 0.5).sum())
    calls = []
    y = checkpoint(lambda x: calls.append(None) or g(x), x, use_reentrant=False)
    y.backward()
    assert len(calls) == 2
