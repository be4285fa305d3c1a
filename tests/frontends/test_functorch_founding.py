"""The faults that the project began with, through the interface in which they were reported."""

import operator

import founding
import pytest
import torch
from harness import grads
from torch.testing import assert_close

import firesteel.functorch as api

pytestmark = pytest.mark.cpu


def keeping(graphs):
    return lambda module, _: graphs.append(module) or api.make_boxed_func(module)


def test_a_view_is_overwritten_by_relu(capsys):
    model, x = founding.ViewThenRelu(), torch.randn(1, 3, 128, 128, requires_grad=True)
    compiled = api.aot_module(torch.fx.symbolic_trace(model), api.print_compile)
    assert_close(grads(compiled(x), x), grads(model(x), x))
    assert capsys.readouterr().out.count("def forward") == 2


@pytest.mark.parametrize("compile", [lambda model: api.aot_module(model, api.nop), api.memory_efficient_fusion])
def test_an_lstm_gives_every_gradient(compile):
    model, x = founding.Speaker(48, 16), torch.randn(4, 6, 40, requires_grad=True)
    got, want = (torch.autograd.grad(f(x).sigmoid().sum(), [x, *f.parameters()]) for f in (compile(model), model))
    for gradient, expected in zip(got, want, strict=True):
        assert (gradient - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("wants_grad", [True, False])
def test_graphs_are_functional_with_and_without_grad(wants_grad):
    graphs, a, b = [], torch.randn(2, 4), torch.randn(2, 4, requires_grad=wants_grad)
    twin = a.clone()
    got = api.aot_function(founding.strided_writes, keeping(graphs), api.nop)(a, b)
    assert_close((got, a), (founding.strided_writes(twin, b), twin))
    schemas = [node.target._schema for node in graphs[0].graph.nodes if hasattr(node.target, "_schema")]
    assert schemas and not any(schema.is_mutable for schema in schemas)


def test_func_grad_is_compiled():
    objective, point = founding.constrained_objective()
    gradient = torch.func.grad(objective)
    assert_close(api.memory_efficient_fusion(gradient)(point), gradient(point))


def test_cse_keeps_an_int_and_a_float_apart():
    graph = api.fx_graph_cse(torch.fx.symbolic_trace(lambda n: (n - 1, n - 1.0, n - 1)).graph)
    assert [repr(node.args[1]) for node in graph.nodes if node.target is operator.sub] == ["1", "1.0"]


def test_a_backend_with_the_min_cut_serves_every_size_with_two_graphs():
    graphs = []
    backend = api.aot_autograd(fw_compiler=keeping(graphs), partition_fn=api.min_cut_rematerialization_partition)
    compiled = torch.compile(founding.resize, backend=backend, dynamic=True, fullgraph=True)
    for width, size in [(100, 50), (37, 91)]:
        x = torch.rand(3, width, requires_grad=True)
        got, want = compiled(x, size), founding.resize(x, size)
        assert_close((got, grads(got, x)), (want, grads(want, x)))
    assert len(graphs) == 2
