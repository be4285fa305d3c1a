"""What a user's compilers and partitioners are given, and the habits of code written for `functorch.compile`."""

import functools
import importlib
import inspect
import operator
import os
import pickle
import re
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import grads
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import firesteel
import firesteel.functorch as api
from firesteel.functorch import aot_function, aot_module, default_partition, nop
from firesteel.functorch import min_cut_rematerialization_partition as min_cut

aten = torch.ops.aten
PARTITIONERS = pytest.mark.parametrize("partition", [default_partition, min_cut])


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


class Keeping(list):
    """A compiler that keeps its graphs."""

    def __call__(self, module, examples):
        self.append(module)
        return api.make_boxed_func(module)


def inputs_of(module):
    return [node.name for node in module.graph.find_nodes(op="placeholder")]


def outputs_of(module):
    return list(module.graph.output_node().args[0])


def targets(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


def both_graphs(f, *args, **options):
    """Also compares the result and its gradients with eager's."""
    graphs = Keeping()
    leaves = [arg for arg in args if arg.requires_grad]
    got, want = aot_function(f, graphs, **options)(*args), f(*args)
    assert_close((got, grads(got, *leaves)), (want, grads(want, *leaves)))
    return graphs


ELSEWHERE = {
    "aot_autograd": "torch._dynamo.backends.common",
    "aot_autograd_check": "torch.testing._internal.optests.aot_autograd",
    "fx_graph_cse": "torch._functorch.compile_utils",
    "decomposition_table": "torch._decomp",
}


def test_every_name_has_pytorchs_parameters():
    def parameters(function):
        plain = lambda value: getattr(value, "__name__", value)  # noqa: E731
        return [(p.name, p.kind, plain(p.default)) for p in inspect.signature(function).parameters.values()]

    theirs = importlib.import_module("functorch.compile")
    assert {name for name in vars(theirs) if not name.startswith("_")} | ELSEWHERE.keys() == set(api.__all__)
    for name in api.__all__:
        original, ours = (
            getattr(importlib.import_module(ELSEWHERE.get(name, theirs.__name__)), name),
            getattr(api, name),
        )
        if not inspect.isfunction(original):
            assert ours is original or ours.keys() == original.keys(), name
        elif torch.__version__ >= "2.16":
            assert parameters(ours) == parameters(original), name
        else:
            assert parameters(ours)[:2] == parameters(original)[:2] or name == "fx_graph_cse", name


@PARTITIONERS
def test_graphs_have_names_values_and_lines(partition):
    model, seen = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.ReLU(inplace=True)), []

    def f(x):
        return model(x).sin().mul_(2)

    def compiler(module, examples):
        seen.append(module)
        assert isinstance(module, torch.fx.GraphModule) and all(isinstance(value, FakeTensor) for value in examples)
        module.graph.lint()
        for node in module.graph.nodes:
            assert node.op == "output" or "val" in node.meta
            if node.op == "call_function" and node.target is not operator.getitem:
                assert node.target.namespace == "aten" and not node.target._schema.is_mutable
                assert "return model(x).sin().mul_(2)" in node.stack_trace and __file__ in node.stack_trace
                assert "tensor_meta" in node.meta or isinstance(node.meta["val"], (tuple, list))
        expected = [None if value is None else value.meta["val"].shape for value in outputs_of(module)]
        assert [None if value is None else value.shape for value in module(*examples)] == expected
        return api.make_boxed_func(module)

    result = aot_function(f, compiler, partition_fn=partition)(leaf(5, 4))
    assert len(seen) == 1, "the backward is compiled on first use"
    result.sum().backward()
    forward, backward = seen
    assert inputs_of(forward) == [f"primals_{n}" for n in range(1, 9)]
    assert inputs_of(backward)[-1] == "tangents_1" and len(outputs_of(backward)) == 8
    assert model[1].num_batches_tracked == 1


def test_parameters_and_buffers_come_first():
    model, graphs = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval(), Keeping()
    compiled = aot_module(model, graphs)
    compiled(torch.randn(2, 4))
    shapes = [node.meta["val"].shape for node in graphs[0].graph.find_nodes(op="placeholder")]
    assert shapes == [*(tensor.shape for tensor in (*model.parameters(), *model.buffers())), (2, 4)]
    assert compiled.orig_module is model and list(compiled.parameters()) == list(model.parameters())


def test_batch_norm_in_evaluation_has_empty_statistics_which_the_cuda_kernel_needs():
    norm = nn.BatchNorm1d(3).eval()
    _, backward = both_graphs(norm, leaf(2, 3))
    (call,) = backward.graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default)
    assert [statistic.meta["val"].shape for statistic in call.args[5:7]] == [(0,), (0,)]


def test_each_role_has_its_compiler_and_its_name():
    names = []

    def named(role):
        def compiler(module, _):
            names.append((role, api.get_aot_graph_name(), api.get_aot_compilation_context()))
            return module

        return api.make_boxed_compiler(compiler)

    f = aot_function(torch.sin, named("forward"), named("backward"), inference_compiler=named("inference"))
    f(leaf(3)).sum().backward()
    f(torch.randn(3))
    assert [role for role, *_ in names] == ["forward", "backward", "inference"]
    for role, name, ([part], model, number) in names:
        assert re.fullmatch(rf"\d+_{role}", part) and name == f"{model}__{part}_{number}"


def test_boxed_and_unboxed_results_run():
    def boxed(module, _):
        def run(args):
            inputs = args[:]
            args.clear()
            return module(*inputs)

        run._boxed_call = True
        return run

    x = leaf(3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(grads(aot_function(torch.sin, boxed)(x), x), grads(x.sin(), x))
    for unboxed in (lambda module, _: module, lambda module, _: module.forward):
        with pytest.warns(UserWarning, match="doesn't take boxed arguments"):
            assert_close(grads(aot_function(torch.sin, unboxed)(x), x), grads(x.sin(), x))


def test_what_a_compiler_makes_of_a_graph_is_what_runs():
    def doubling(module, _):
        for node in module.graph.find_nodes(op="call_function", target=aten.cos.default):
            node.target = aten.exp.default
        module.recompile()
        return api.make_boxed_func(module)

    x = leaf(3)
    assert_close(aot_function(torch.cos, doubling)(x), x.exp())
    assert_close(torch.autograd.grad(aot_function(torch.sin, nop, doubling)(x).sum(), x)[0], x.exp())


def test_results_own_their_memory_whatever_a_compiler_returns():
    def aliasing(module, _):
        return api.make_boxed_func(lambda x: (x, x.t().contiguous().t()))

    x = torch.randn(2, 3)
    first, second = aot_function(lambda x: (x + 0, x * 1), aliasing)(x)
    assert first.data_ptr() != x.data_ptr() and second.is_contiguous()
    assert_close((first, second), (x, x))
    padded = aot_function(torch.neg, lambda module, _: api.make_boxed_func(lambda x: [torch.cat([-x, x])[:2]]))(x)
    assert padded.untyped_storage().nbytes() == x.nbytes


@pytest.mark.cpu
@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="Inductor needs a C++ compiler")
def test_inductors_inner_compiler_takes_our_graphs():
    from torch._inductor.compile_fx import compile_fx_inner

    def f(x, weight):
        return (x @ weight).sin().sum(0)

    inputs = leaf(3, 4), leaf(4, 5)
    with torch._inductor.config.patch(compile_threads=1):
        results = [function(*inputs) for function in (aot_function(f, compile_fx_inner, partition_fn=min_cut), f)]
        assert_close(*([result, torch.autograd.grad(result.sum(), inputs)] for result in results))


@pytest.mark.cpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_under_the_core_decompositions(dynamic):
    layer, x, graphs = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), leaf(3, 2, 4), Keeping()
    backend = api.aot_autograd(fw_compiler=graphs, decompositions=torch._decomp.core_aten_decompositions())
    compiled = torch.compile(lambda x: layer(x), backend=backend, dynamic=dynamic)
    assert_close(*(torch.autograd.grad(function(x).sin().sum(), x) for function in (compiled, layer)))
    with torch.no_grad():
        assert_close(compiled(x), layer(x))
    assert not any("attention" in str(node.target) for node in graphs[-1].graph.nodes if node.op == "call_function")


def test_decompositions_that_make_no_sense_are_named():
    with pytest.raises(TypeError, match="decompositions must map operators"):
        aot_function(torch.sin, nop, decompositions=[aten.sin])
    with pytest.raises(firesteel.Unsupported, match=r"decomposition of aten\.sin\.default gives 0 dimensions"):
        aot_function(torch.sin, nop, decompositions={aten.sin: torch.sum})(leaf(2))


@api.memory_efficient_fusion
def decorated(x):
    return x + 1


def test_a_decorated_function_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_compilers_exception_reaches_the_caller(monkeypatch):
    def failing(module, _):
        raise KeyError("no such kernel")

    monkeypatch.setenv("FIRESTEEL_FALLBACK", "warn")
    for options in ({"fw_compiler": failing}, {"fw_compiler": nop, "partition_fn": lambda *a, **k: failing(0, 0)}):
        with pytest.raises(KeyError, match="no such kernel"):
            aot_function(torch.sin, **options)(leaf(3))
    result = aot_function(torch.sin, nop, failing)(leaf(3)).sum()
    for _ in range(2):
        with pytest.raises(KeyError, match="no such kernel"):
            result.backward(retain_graph=True)
    with pytest.raises(TypeError, match="must return a callable"):
        aot_function(torch.sin, lambda module, _: None)(leaf(3))
    with pytest.raises(TypeError, match="fw_compiler must be callable"):
        aot_function(torch.sin, "inductor")
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no such kernel"):
        torch.compile(lambda x: x.sin(), backend=api.aot_autograd(fw_compiler=failing))(leaf(3))


def test_decompositions_apply_to_both_graphs():
    plain = both_graphs(lambda x: F.hardswish(x).tanh(), leaf(5))
    assert aten.hardswish.default in targets(plain[0]) and aten.tanh_backward.default in targets(plain[1])
    split = both_graphs(lambda x: F.hardswish(x).tanh(), leaf(5), decompositions=api.default_decompositions)
    assert aten.hardswish.default not in targets(split[0]) and aten.tanh_backward.default not in targets(split[1])
    own = {aten.sin: lambda x: torch.cos(x - torch.tensor(torch.pi / 2))}
    assert aten.sin.default not in targets(both_graphs(torch.sin, leaf(5), decompositions=own)[0])


def test_the_whole_table_of_decompositions_trains_a_layer():
    layer = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Softmax(1))
    graphs = both_graphs(layer, leaf(3, 4), decompositions=api.decomposition_table, partition_fn=min_cut)
    assert aten.native_layer_norm.default not in targets(graphs[0])


def test_pythonkey_decompose_swaps_the_table_for_a_block():
    def f(x):
        with api.pythonkey_decompose({aten.silu.default: api.decomposition_table[aten.silu.default]}):
            inside = F.silu(x)
        return F.silu(inside)

    assert targets(both_graphs(f, leaf(4))[0]).count(aten.silu.default) == 1


def test_inference_graphs_may_keep_their_writes():
    def f(x):
        return x.clone(), x.mul_(2) + 1

    for keeps in (False, True):
        graphs, x = Keeping(), torch.ones(3)
        before, after = aot_function(f, graphs, keep_inference_input_mutations=keeps)(x)
        assert (aten.copy_.default in targets(graphs[0])) == keeps
        assert (before.tolist(), x.tolist(), after.tolist(), x._version) == ([1] * 3, [2] * 3, [3] * 3, 1)


def test_the_min_cut_saves_less_than_eager():
    def sizes(f, count, partition):
        forward, backward = both_graphs(f, *(leaf(64) for _ in range(count)), partition_fn=partition)
        return [(len(inputs_of(graph)), len(outputs_of(graph))) for graph in (forward, backward)]

    assert sizes(lambda x: x.cos().cos().cos(), 1, default_partition) == [(1, 4), (4, 1)]
    assert sizes(lambda x: x.cos().cos().cos(), 1, min_cut) == [(1, 2), (2, 1)]
    assert sizes(lambda a, b, c, d: (a + b + c + d).cos().cos(), 4, min_cut) == [(4, 2), (2, 4)]


def test_the_default_partition_repeats_nothing_but_a_checkpoint():
    def block(x, w):
        return F.layer_norm(F.linear(x, w), (4,)).sin()

    forward, backward = both_graphs(block, leaf(3, 4), leaf(4, 4))
    ran = {node.name for node in forward.graph.nodes if node.op == "call_function"}
    assert ran.isdisjoint(node.name for node in backward.graph.nodes if node.op == "call_function")
    for reentrant in (False, True):
        f = functools.partial(checkpoint, block, use_reentrant=reentrant)
        graphs, x, w = Keeping(), leaf(3, 4), leaf(4, 4)
        assert_close(grads(aot_function(f, graphs)(x, w), x, w), grads(block(x, w), x, w))
        assert aten.native_layer_norm.default in targets(graphs[1])


def test_a_memory_budget_saves_less_and_less():
    def f(x, w):
        for _ in range(6):
            x = (x @ w).sin()
        return x

    saved = []
    for budget in (1.0, 0.5, 0.0):
        with api.config.patch(activation_memory_budget=budget):
            forward, _ = both_graphs(f, leaf(16, 8), (torch.randn(8, 8) / 3).requires_grad_(), partition_fn=min_cut)
        saved.append(sum(node.op != "placeholder" for node in outputs_of(forward)[1:]))
    assert saved[0] / 2 >= saved[1] > saved[2] == 0


def test_a_weight_is_saved_without_a_copy():
    packed, layer, x = [], nn.Linear(4, 3), leaf(2, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        aot_module(layer, nop)(x)
    assert {t.data_ptr() for t in packed if t.numel()} == {layer.weight.data_ptr(), x.data_ptr()}


def test_a_partitioner_of_ones_own_gets_the_joint_graph():
    joints = []

    def partition(joint, inputs, *, num_fwd_outputs):
        joints.append((inputs_of(joint), num_fwd_outputs))
        primals, tangents = ([torch.ones(value.shape) for value in values] for values in inputs)
        (result,), (gradient, nothing) = joint(primals, tangents)
        assert_close((result, gradient, nothing), (primals[0].sin(), primals[0].cos(), None))
        joint.graph = api.fx_graph_cse(joint.graph)
        return min_cut(joint, inputs, "any compiler", num_fwd_outputs=num_fwd_outputs)

    both_graphs(lambda x, y: x.sin() * y, leaf(3), torch.randn(3), partition_fn=partition)
    assert joints == [(["primals_1", "primals_2", "tangents_1"], 1)]


@pytest.mark.parametrize("name", ["default_partition", "min_cut_rematerialization_partition"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_partitioners_can_be_exchanged_with_pytorchs(name, dynamic):
    def f(x, w):
        return F.linear(x, w).tanh().flatten().cumsum(0)

    theirs, x, w = importlib.import_module("functorch.compile"), leaf(5, 4), leaf(3, 4)
    for front, partitioner in ((api, theirs), (theirs, api)):
        compiled = front.aot_function(f, nop, partition_fn=getattr(partitioner, name), dynamic=dynamic)
        assert_close(grads(compiled(x, w), x, w), grads(f(x, w), x, w))


@PARTITIONERS
@pytest.mark.parametrize("dynamic", [False, True])
def test_missing_tangents_and_second_derivatives_match_eager(partition, dynamic):
    def f(x, w):
        mean, root = (x @ w).exp().view(-1).chunk(2)
        return (*torch.var_mean(mean * root), root.sqrt())

    def observe(function):
        first = [grads(function(x, w)[at], x, w) for at in range(3)]
        slopes = grads(function(x, w), x, w, create_graph=True)
        return first, grads(slopes, x, w)

    x, w = leaf(4, 3), (torch.randn(3, 2) / 4).requires_grad_()
    assert_close(
        observe(aot_function(f, nop, partition_fn=partition, dynamic=dynamic)), observe(f), rtol=1e-4, atol=1e-4
    )


@PARTITIONERS
def test_sizes_are_saved_as_numbers(partition):
    graphs = Keeping()
    f = aot_function(lambda x: x.sum(1) * (x.shape[0] - 1.5), graphs, partition_fn=partition, dynamic=True)
    for rows, columns in ((4, 5), (7, 3)):
        x = leaf(rows, columns)
        assert_close(torch.autograd.grad(f(x).sum(), x)[0], torch.full_like(x, rows - 1.5))
    assert len(graphs) == 2
    assert all(isinstance(node.meta["val"], (torch.SymInt, torch.SymFloat)) for node in outputs_of(graphs[0])[1:])


@PARTITIONERS
def test_sizes_that_depend_on_data_reach_the_backward(partition):
    def f(x):
        return x[x > 0].sin() * x.sum().item()

    compiled = aot_function(f, nop, partition_fn=partition)
    for x in (leaf(9), leaf(9)):
        assert_close((compiled(x), grads(compiled(x), x)), (f(x), grads(f(x), x)))


@pytest.mark.cpu
def test_backward_pass_autocast_is_honoured():
    def gradient(function, autocast):
        result = function(x, w)
        with torch.autocast("cpu", enabled=autocast):
            return grads(result, w)

    x, w = torch.randn(5, 4), leaf(4, 3)
    for compile in (functools.partial(aot_function, fw_compiler=nop), api.memory_efficient_fusion):
        with api.config.patch(backward_pass_autocast="off"):
            assert_close(gradient(compile(torch.mm), True), gradient(torch.mm, False))
        with api.config.patch(backward_pass_autocast=[{"device_type": "cpu"}]):
            assert_close(gradient(compile(torch.mm), False), gradient(torch.mm, True))


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, y):
        hidden = self.linear(x)
        return (hidden + y,)


@pytest.mark.parametrize("fake", [False, True])
def test_aot_module_simplified_compiles_at_once(fake):
    model, graphs, inputs = Affine(), Keeping(), [leaf(5, 4), leaf(5, 3)]
    examples = list(map(FakeTensorMode(shape_env=ShapeEnv()).from_tensor, inputs)) if fake else inputs
    compiled = api.aot_module_simplified(model, examples, graphs)
    assert len(graphs) == 1 and dict(compiled.named_parameters()) == dict(model.named_parameters())
    leaves = (*inputs, *model.parameters())
    assert_close(grads(compiled(*inputs), *leaves), grads(model(*inputs), *leaves))
    assert len(graphs) == 2


def test_a_traced_module_keeps_the_lines_of_its_nodes():
    tracer, graphs = torch.fx.Tracer(), Keeping()
    tracer.record_stack_traces = True
    graph = tracer.trace(Affine())
    api.aot_module_simplified(torch.fx.GraphModule(tracer.root, graph), [leaf(5, 4), leaf(5, 3)], graphs)
    (product,) = graphs[0].graph.find_nodes(op="call_function", target=aten.addmm.default)
    assert "hidden = self.linear(x)" in product.stack_trace


def test_dynamo_backends_are_built_on_either_entry_point():
    def f(x):
        hidden = model(x)
        hidden.register_hook(lambda gradient: gradient * 2)
        return hidden.sin()

    model, x = nn.Linear(4, 3), leaf(5, 4)
    for make in (
        lambda graphs: api.aot_autograd(fw_compiler=graphs, decompositions=lambda: api.default_decompositions),
        lambda graphs: lambda module, examples: api.aot_module_simplified(module, examples, fw_compiler=graphs),
    ):
        torch._dynamo.reset()
        graphs = Keeping()
        assert_close(grads(torch.compile(f, backend=make(graphs))(x), x, model.weight), grads(f(x), x, model.weight))
        assert {aten.addmm.default, aten.sin.default, aten.cos.default} <= {op for g in graphs for op in targets(g)}
    with pytest.raises(TypeError, match="fw_compiler"):
        api.aot_autograd(bw_compiler=nop)


def test_the_torchscript_names_compile_with_firesteel(capsys):
    def f(x):
        return x.sin() * x

    x, graphs = leaf(8), Keeping()
    for compiled in (
        api.nnc_jit(f),
        aot_function(f, api.ts_compile),
        aot_function(f, lambda module, examples: api.ts_compile(module, examples), dynamic=True),
        aot_function(f, api.debug_compile),
        api.memory_efficient_fusion(f, bw_compiler=graphs),
    ):
        firesteel._core._census()
        assert_close((compiled(x), grads(compiled(x), x)), (f(x), grads(f(x), x)))
        assert firesteel._core._census()[1] > 0, "a kernel of ours was made"
    assert len(graphs) == 1 and "aten.sin.default" in capsys.readouterr().out


@pytest.mark.cpu
def test_aot_autograd_check_finds_what_tracing_gets_wrong():
    @torch.library.custom_op("functorch_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    def knows_dynamo(x):
        return x + (hasattr(x, "shape") and torch.compiler.is_dynamo_compiling())

    api.aot_autograd_check(F.dropout, (leaf(5),), {"p": 0.5}, dynamic=True, try_check_data_specialization=True)
    api.aot_autograd_check(torch.Tensor.neg_, (torch.randn(3),), {}, False, check_gradients="auto", copy_inputs=True)
    with pytest.raises(firesteel.Unsupported):
        api.aot_autograd_check(halve, (torch.randn(3),), {}, dynamic=False, check_gradients=False)
    with pytest.raises(AssertionError, match="Outputs of the operator are different"):
        api.aot_autograd_check(knows_dynamo, (leaf(3),), {}, dynamic=False)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        api.aot_autograd_check(lambda x: print(end="") or x + 1, (leaf(3),), {}, dynamic=False)
