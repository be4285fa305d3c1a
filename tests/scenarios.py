"""Turns a function of `compile` into a test that it observes the same with firesteel as with eager."""

import functools

import torch
from harness import Refusal
from torch.utils import _pytree as pytree

from firesteel import _core

IS_OLD_TORCH = torch.__version__ < "2.16"
# The cases in which an older torch returns a tensor whose elements overlap, which only eager can make.
OVERLAPPING_RESULTS = {"shapes.scatter_into_a_broadcast_tensor"} if IS_OLD_TORCH else set()


def compile_with_firesteel(function, **keywords):
    return torch.compile(function, backend="firesteel", **keywords)


def leaf(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def saved_by_nodes(*outputs):
    """What the nodes of compiled graphs behind `outputs` have saved, but for empty tensors. Hooks may see less."""
    nodes = dict.fromkeys(output.grad_fn for output in outputs)
    pending = list(nodes)
    while pending:
        found = dict.fromkeys(edge for edge, _ in pending.pop().next_functions if edge and edge not in nodes)
        nodes |= found
        pending += found
    return [tensor for node in nodes for tensor in getattr(node, "saved_tensors", ()) if tensor.numel()]


class WithTail(torch.autograd.Function):
    """Its two results share memory."""

    @staticmethod
    def forward(ctx, x):
        whole = x.exp()
        return whole, whole[1:]

    @staticmethod
    def backward(ctx, whole, tail):
        return whole * tail.sum()


def outcome(function, *args, **keywords):
    """What the call returns, or the type and the first words of what it raises."""
    try:
        return function(*args, **keywords)
    except Exception as error:
        refusal = Refusal(error)
        return refusal.type.__name__, refusal.message.split()[:6]


def as_in_eager(scenario):
    def test():
        torch.manual_seed(0)
        want, want_tree = pytree.tree_flatten(scenario(lambda function, **_: function))
        torch.manual_seed(0)
        _core._census()
        got, got_tree = pytree.tree_flatten(scenario(compile_with_firesteel))
        assert _core._census()[0] > 0, "nothing was compiled"
        assert got_tree == want_tree
        for position, (ours, eagers) in enumerate(zip(got, want, strict=True)):
            if isinstance(eagers, torch.Tensor):
                torch.testing.assert_close(ours, eagers, equal_nan=True, msg=lambda m, at=position: f"{at}: {m}")
                assert ours.requires_grad == eagers.requires_grad, position
            else:
                assert ours == eagers, position

    # Pytest must not see the scenario's parameter.
    del functools.update_wrapper(test, scenario).__wrapped__
    return test
