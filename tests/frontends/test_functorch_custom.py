"""What an `autograd.Function` says about absent gradients and second derivatives holds on either route."""

import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from firesteel.functorch import aot_function, make_boxed_func, memory_efficient_fusion, nop


@pytest.fixture(params=["nop", "fusion", "dynamic", "dynamo"])
def compile(request):
    if request.param == "nop":
        return lambda f: aot_function(f, nop)
    if request.param == "dynamo":
        # `getattr` is not plain.
        return lambda f: memory_efficient_fusion(lambda *args: getattr(f, "inner", f)(*args))
    return lambda f: memory_efficient_fusion(f, dynamic=request.param == "dynamic")


class Unfilled(torch.autograd.Function):
    """Its gradient tells which tangents were `None`."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.set_materialize_grads(False)
        return x * 2, y * 3, x > 0

    @staticmethod
    def backward(ctx, first, second, mask):
        absent = 10 * (first is None) + 100 * (second is None) + 1000 * (mask is None)
        return None if first is None else first + absent, None if second is None else second + absent


class SetUpApart(Unfilled):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y):
        return x * 2, y * 3, x > 0

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.set_materialize_grads(False)


class Withholding(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: None)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class Overwriting(Doubling):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x.mul_(3))
        return x


def each_gradient(function):
    x, y = (torch.ones(3, requires_grad=True) for _ in range(2))
    outputs = function(x, y)
    return [torch.autograd.grad(output.sum(), (x, y), allow_unused=True, retain_graph=True) for output in outputs]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: [Unfilled.apply(x, y)[0]],
        lambda x, y: [Unfilled.apply(x, y)[1].sin(), x * y],
        lambda x, y: [(both := Unfilled.apply(x, y))[0] * both[1].detach()],
        lambda x, y: [product := (both := Unfilled.apply(x, y))[0] * both[1], product.sin()],
        lambda x, y: [SetUpApart.apply(x, y)[1]],
        lambda x, y: [torch.vmap(SetUpApart.apply)(x, y)[0]],
        lambda x, y: [Unfilled.apply(*Unfilled.apply(x, y)[:2])[0]],
        lambda x, y: [(both := Unfilled.apply(x, y))[0] + Withholding.apply(both[1])],
        lambda x, y: Unfilled.apply(x, y)[:2],
        lambda x, y: [Withholding.apply(Cube.apply(x)) + y],
        lambda x, y: [Withholding.apply(Doubling.apply(x)) + y],
        lambda x, y: [Withholding.apply(x.sin()) + y],
        lambda x, y: [Overwriting.apply(hidden := x * y), hidden],
    ],
)
def test_absent_tangents_stay_none(compile, f):
    assert_close(each_gradient(compile(f)), each_gradient(f))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0].square()


class PartlyConstant(Cube):
    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        with torch.no_grad():
            factor, _ = torch.stack([x * 3, x * 2]).max(0)
        return gradient * factor * x


class Recomputing(Cube):
    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            cube = x**3
        return torch.autograd.grad(cube, x, gradient)


class Switching(Cube):
    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        with torch.set_grad_enabled(False):
            factor = torch.full_like(x, 3).mul_(x)
        return gradient * factor * (x if torch.is_grad_enabled() else x.detach())


class Nesting(Cube):
    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 3 * Cube.apply(x) / x


def two_derivatives(function):
    x = torch.tensor([0.5, 2.0], requires_grad=True)
    (plain,) = torch.autograd.grad(function(x).sum(), x)
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    slope.sum().backward()
    return plain, slope, x.grad


@pytest.mark.parametrize("kind", [Cube, PartlyConstant, Recomputing, Switching, Nesting])
def test_what_a_backward_computes_without_gradients_is_constant(compile, kind):
    def f(x):
        return kind.apply(x) + x * x

    assert_close(two_derivatives(compile(f)), two_derivatives(f))


def test_once_differentiable_refuses_a_second_derivative(compile):
    def f(x):
        return Cube.apply(x).sin()

    for function in (f, compile(f)):
        with pytest.raises(RuntimeError, match="marked with @once_differentiable"):
            two_derivatives(function)


class Refusing(Cube):
    @staticmethod
    def backward(ctx, gradient):
        if torch.is_grad_enabled():
            raise RuntimeError("no second derivative")
        return gradient * 3 * ctx.saved_tensors[0].square()


def test_a_backward_that_refuses_create_graph_is_compiled(compile):
    def f(x, y):
        return [Refusing.apply(x).sin() * y]

    assert_close(each_gradient(compile(f)), each_gradient(f))
    with pytest.raises(RuntimeError, match=r"differentiate twice|no second derivative"):
        two_derivatives(compile(lambda x: Refusing.apply(x).sin()))


def test_a_compiler_gets_only_operators_for_once_differentiable():
    def compiler(module, _):
        kinds.update(type(node.target) for node in module.graph.nodes if node.op == "call_function")
        return make_boxed_func(module)

    kinds, x = set(), torch.ones(2, requires_grad=True)
    aot_function(Cube.apply, compiler)(x).sum().backward()
    assert kinds == {type(torch.ops.aten.mul.Tensor)} and x.grad.tolist() == [3, 3]
