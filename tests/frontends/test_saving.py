"""`aot_compile`, `save_compiled_function` and `load_compiled_function`."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import firesteel
from firesteel import _core
from firesteel._compile.compilation import Compilation
from firesteel._saving import SavedGraph


@pytest.fixture(autouse=True)
def aot_compile_is_enabled():
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], Compilation.record
    monkeypatch.setattr(Compilation, "record", lambda self, function: made.append(function) or record(self, function))
    return made


def compiled(function, *args, **keywords):
    return torch.compile(function, backend="firesteel", fullgraph=True, **keywords).aot_compile((args, {}))


def saved(function, *args, **keywords):
    made = compiled(function, *args, **keywords)
    return type(made).serialize(made).serialized_data


def load(data):
    torch._dynamo.reset()
    return torch.compiler.load_compiled_function(io.BytesIO(data), f_globals=globals())


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def outcome(function, args):
    """Results, gradients, and the arguments afterwards."""
    torch.manual_seed(1)
    args = [it.detach().clone().requires_grad_(it.requires_grad) if torch.is_tensor(it) else it for it in args]
    results = torch.utils._pytree.tree_leaves(function(*args))
    if losses := [it.sin().sum() for it in results if it.requires_grad]:
        sum(losses).backward()
    tensors = [it for it in args if torch.is_tensor(it)]
    return results, [it.stride() for it in results], tensors, [it.grad for it in tensors]


def assert_like_eager(loaded, function, *args):
    torch.testing.assert_close(outcome(loaded, args), outcome(function, args))


def two_results(x, w):
    hidden = (x @ w).tanh()
    return hidden, F.layer_norm(hidden, hidden.shape[-1:]).square().mean(0) * x.shape[0]


def writes(x, buffer):
    buffer[1:].add_(x.detach()[:-1])
    return F.dropout(x, 0.5) * torch.tensor([1.0, 2.0, 3.0]) + buffer, buffer.t()


def pools(x, w):
    return F.max_pool2d(F.conv2d(x, w).relu(), 2)


def attends(q, k):
    with torch.autocast(q.device.type, torch.bfloat16):
        low = (q @ k.mT).float()
    return F.scaled_dot_product_attention(q, k, k, is_causal=True), low.detach()


def branches(x, w):
    return torch.cond(x.sum() > 0, lambda x, w: (x @ w).sin(), lambda x, w: (x @ w).cos(), (x, w))


def keeps_products(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


def selective():
    return create_selective_checkpoint_contexts(keeps_products)


def checkpointed(x, w):
    return checkpoint(lambda x: F.dropout((x @ w).sigmoid(), 0.25), x, use_reentrant=False)


def selectively_checkpointed(x, w):
    return checkpoint(lambda x: (x @ w).sigmoid(), x, use_reentrant=False, context_fn=selective)


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, tangent):
        return tangent * ctx.saved_tensors[0]


def own_gradient(x, w):
    return Steep.apply(x * 3) @ w


def per_sample(x, w):
    return torch.func.vmap(torch.func.grad(lambda w, row: (row @ w).sin().sum()), (None, 0))(w, x)


def hooked(x, w):
    hidden = x @ w
    hidden.register_hook(lambda gradient: gradient * 2)
    return hidden.cos()


def uncounted(x, w):
    hidden = x @ w
    result = hidden.sin()
    hidden.data.mul_(2)
    return result


def complex_numbers(x, w):
    return (torch.complex(x, x.cos()) * 2j).abs() @ w


MATRICES = (4, 3), (3, 5)
PROGRAMS = {
    two_results: lambda: leaves(*MATRICES),
    writes: lambda: [*leaves((4, 3)), torch.randn(4, 3)],
    pools: lambda: leaves((2, 3, 8, 8), (4, 3, 3, 3)),
    attends: lambda: leaves((1, 2, 8, 16), (1, 2, 8, 16)),
    **dict.fromkeys((branches, checkpointed, selectively_checkpointed), lambda: leaves(*MATRICES)),
    **dict.fromkeys((own_gradient, per_sample, complex_numbers), lambda: leaves(*MATRICES)),
}


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda it: it.__name__)
def test_a_loaded_function_trains_from_its_trace_or_else_from_its_graph(function, recordings, monkeypatch):
    if function in (branches, per_sample) and torch.__version__ < "2.12":
        pytest.skip("PyTorch cannot save its own guards for it")
    args = PROGRAMS[function]()
    data = saved(function, *args)
    recordings.clear()
    assert_like_eager(load(data), function, *args)
    assert not recordings
    monkeypatch.setattr(_core, "cpu_target", lambda: "another processor")
    assert_like_eager(load(data), function, *args)
    assert recordings


@pytest.mark.parametrize("function", [hooked, uncounted], ids=lambda it: it.__name__)
def test_a_graph_is_cut_as_before_it_was_saved(function):
    args = leaves(*MATRICES)
    assert_like_eager(load(saved(function, *args)), function, *args)


def test_the_function_works_before_it_is_saved_and_after_it_is_saved_twice():
    args = leaves(*MATRICES)
    assert_like_eager(compiled(two_results, *args), two_results, *args)
    loaded = load(saved(two_results, *args))
    assert_like_eager(load(type(loaded).serialize(loaded).serialized_data), two_results, *args)


def test_other_sets_of_gradients_and_higher_orders():
    x, w = leaves(*MATRICES)

    def passes(function):
        hidden, loss = function(x, w)
        partial = torch.autograd.grad(hidden.sum(), w, retain_graph=True)
        (first,) = torch.autograd.grad(loss.sin().sum(), x, create_graph=True)
        return partial, torch.autograd.grad(first.square().sum(), (x, w))

    torch.testing.assert_close(passes(load(saved(two_results, x, w))), passes(two_results), rtol=1e-4, atol=1e-4)


def by_length(x, scale, count):
    return (x.cumsum(0) if x.shape[0] > 4 else x.flip(0)) * scale + count


def test_dynamic_sizes_and_numbers_take_no_recording(recordings):
    loaded = load(saved(by_length, *leaves((6, 3)), 0.5, 3, dynamic=True))
    recordings.clear()
    for rows, scale, count in [(6, 0.5, 3), (9, 0.25, 4), (33, 1.5, 7)]:
        assert_like_eager(loaded, by_length, *leaves((rows, 3)), scale, count)
    assert not recordings
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        loaded(*leaves((3, 3)), 0.5, 3)


def test_arguments_that_overlap_are_compiled_for_after_the_load():
    def accumulate(a, b):
        a.add_(1)
        return a * b

    def overlapping(function):
        base = torch.arange(5.0)
        return function(base[:4], base[1:]), base

    loaded = load(saved(accumulate, torch.ones(4), torch.ones(4)))
    torch.testing.assert_close(overlapping(loaded), overlapping(accumulate))


SETTINGS = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast(torch.empty(0).device.type, torch.bfloat16),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_other_settings_than_at_the_save_give_eagers_result_or_an_error(setting):
    args = leaves(*MATRICES)
    loaded = load(saved(two_results, *args))
    loaded(*args)
    with SETTINGS[setting](), pytest.raises(RuntimeError, match="GuardManager check failed"):
        loaded(*args)


def test_the_choice_of_attention_kernels_is_that_of_the_call(recordings):
    args = PROGRAMS[attends]()
    loaded = load(saved(attends, *args))
    recordings.clear()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_like_eager(loaded, attends, *args)
    assert recordings


def test_wrapper_subclasses():
    def scaled(x):
        return x.sin() * 2

    x = TwoTensor(torch.randn(3), torch.randn(3))
    result = load(saved(scaled, x))(x)
    torch.testing.assert_close((result.a, result.b), (scaled(x.a), scaled(x.b)))


def last_state(layer, x):
    return layer(x)[0][-1]


def test_a_recurrent_layer_is_saved_for_any_length(recordings):
    layer, x = nn.GRU(3, 4), torch.randn(7, 2, 3)
    made = firesteel.compile(last_state, fullgraph=True, dynamic=True).aot_compile(((layer, x), {}))
    loaded = load(type(made).serialize(made).serialized_data)
    recordings.clear()
    for length in (7, 11):
        x = torch.randn(length, 2, 3)
        torch.testing.assert_close(loaded(layer, x), last_state(layer, x))
    assert len(recordings) <= 2


@pytest.mark.cpu
def test_a_recurrent_layer_that_dynamo_has_unrolled_is_compiled_whole(cuts):
    layer, x = nn.GRU(3, 4), torch.randn(3, 2, 3)
    with torch._dynamo.config.patch(allow_rnn=True):
        loaded = load(saved(last_state, layer, x))
    result = loaded(layer, x)
    torch.testing.assert_close(result, last_state(layer, x))
    assert "Firesteel" in result._base.grad_fn.name()
    assert not cuts


def test_options_are_saved():
    def wide(x):
        return (x @ x.t()).sin().matmul(x).cos().sum()

    def saved_bytes(**options):
        sizes = []
        loaded = load(saved(wide, x, options=options))
        with torch.autograd.graph.saved_tensors_hooks(lambda it: sizes.append(it.nbytes) or it, lambda it: it):
            loaded(x)
        return sum(sizes)

    (x,) = leaves((64, 4))
    assert saved_bytes(memory_budget=0) < 64 * 64 * 4 <= saved_bytes()


def test_a_loaded_function_can_be_verified(monkeypatch):
    args = leaves(*MATRICES)
    data, checks = saved(two_results, *args), firesteel._debug.verify.Verified.checks
    monkeypatch.setenv("FIRESTEEL_VERIFY", "1")
    load(data)(*args)
    assert firesteel._debug.verify.Verified.checks == checks + 1


def test_an_error_names_the_users_line(device):
    def pick(x, index):
        return x[index] * 2

    if device != "cpu":
        pytest.skip("a bad index ends the process's use of a GPU")
    loaded = load(saved(pick, torch.ones(3), torch.tensor([1])))
    with pytest.raises(IndexError, match=r"in pick: return x\[index\] \* 2"):
        loaded(torch.ones(3), torch.tensor([7]))


OFFSET = 1.0


@torch.compiler.allow_in_graph
def shifted(x):
    return x + OFFSET


def test_an_opaque_function_is_that_of_the_process_that_loads(monkeypatch):
    def calls(x):
        return shifted(x).exp()

    data = saved(calls, x := torch.randn(3))
    monkeypatch.setitem(globals(), "OFFSET", OFFSET + 1)
    assert_like_eager(load(data), calls, x)


def test_a_missing_custom_operator_is_named():
    def doubled(x):
        return torch.ops.saving_test.double(x)

    with torch.library._scoped_library("saving_test", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: x * 2, "CompositeExplicitAutograd")
        data = saved(doubled, x := torch.randn(3))
        assert_like_eager(load(data), doubled, x)
    with pytest.raises(RuntimeError, match=r"the operator saving_test\.double is not defined; import or define it"):
        load(data)


def test_a_damaged_newer_or_foreign_part_is_refused():
    part = SavedGraph.serialize_compile_artifacts(
        compiled(torch.nn.functional.softsign, torch.ones(2))._artifacts.compiled_fn
    )
    start = part.index(b"\n") + 1
    for at in [0, *range(start + 4, len(part), 97)]:
        for damaged in (part[:at], part[:at] + bytes([part[at] ^ 1]) + part[at + 1 :]):
            with pytest.raises(RuntimeError, match="the file is damaged"):
                SavedGraph.deserialize_compile_artifacts(damaged)
    with pytest.raises(RuntimeError, match="its format is version 2, and this firesteel reads up to 1"):
        SavedGraph.deserialize_compile_artifacts(part[:start] + b"\x02" + part[start + 1 :])
    foreign = _core.seal(pickle.dumps(("2.0.0", *pickle.loads(_core.unseal(part))[1:])))
    with pytest.raises(RuntimeError, match=r"it was saved with torch 2\.0\.0"):
        SavedGraph.deserialize_compile_artifacts(foreign)


def network():
    torch.manual_seed(2)
    model = nn.Sequential(nn.Linear(3, 8, device="cpu"), nn.BatchNorm1d(8, device="cpu"), nn.GELU(), nn.Dropout(0.25))
    return model, torch.randn(6, 3, device="cpu")


def loss_of(model, x):
    return model(x).square().mean()


def trained(loss):
    model, x = network()
    for rows in (6, 4, 5):
        loss(model, x[:rows]).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return model.state_dict()


# Dynamo guards settings that an earlier test in this process may have touched, so both sides get a fresh one.
SAVING = """
import sys, torch, test_saving
torch._dynamo.config.enable_aot_compile = True
model, x = test_saving.network()
torch._dynamo.mark_dynamic(x, 0)
test_saving.compiled(test_saving.loss_of, model, x).save_compiled_function(sys.argv[1])
"""
LOADING = """
import sys, torch, test_saving
with open(sys.argv[1], "rb") as file:
    loaded = torch.compiler.load_compiled_function(file)
torch.testing.assert_close(test_saving.trained(loaded), test_saving.trained(test_saving.loss_of))
assert test_saving._core._census()[0] and not torch._dynamo.utils.counters["stats"]
"""


@pytest.mark.cpu
def test_a_module_trains_in_a_fresh_process(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    for script in SAVING, LOADING:
        command = [sys.executable, "-c", script, tmp_path / "loss.bin"]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})
