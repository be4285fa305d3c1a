"""A short run of each sweep, and a check that the sweeps can tell a wrong compiler. `make sweep` is the long run."""

import dataclasses
import os

import pytest
import torch
from tools.sweep import operators
from tools.sweep.generate import generate, shrink
from tools.sweep.observe import Backward
from tools.sweep.opinfo import Source
from tools.sweep.verdict import Kind, judge
from tools.sweep.workers import run_all

BATCH = 20
# Random programs stray into corners that eager warns about.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("first", range(0, 240, BATCH))
def test_random_programs_match_eager(first, device):
    kinds = []
    for seed in range(first, first + BATCH):
        program = generate(seed, device)
        verdict = judge(program, "firesteel", program.details)
        assert not verdict.is_fault, f"seed {seed}: {verdict.detail}\n{program}"
        kinds.append(verdict.kind)
    assert kinds.count(Kind.OK) >= 0.8 * BATCH


@pytest.mark.parametrize(
    ("first", "changes"),
    [(50_460, {"backward": Backward.TWICE}), (60_000, {"backward": Backward.BATCHED}), (70_000, {"breaks": True})],
)
def test_random_programs_match_eager_with_breaks_and_in_other_kinds_of_backward(first, changes, device):
    for seed in range(first, first + BATCH):
        program = dataclasses.replace(generate(seed, device), **changes)
        verdict = judge(program, "firesteel", program.details)
        assert not verdict.is_fault, f"seed {seed}: {verdict.detail}\n{program}"


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "library"), [("tanh", set()), ("softmax", set()), ("kthvalue", {"kthvalue"})])
def test_opinfo_samples_match_eager_and_show_their_library_calls(name, library):
    report = operators.sweep(name, "float32", "firesteel", "cpu", count=2)
    assert [verdict.kind for _, verdict in report.verdicts] == [Kind.OK] * 2, report.verdicts
    assert report.library["forward"] == library


@pytest.mark.cpu
def test_a_compiler_that_ignores_detach_is_caught_and_the_program_shrunk():
    def forgetful(graph, _inputs):
        for node in graph.graph.find_nodes(op="call_method", target="detach"):
            node.replace_all_uses_with(node.args[0])
        graph.recompile()
        return graph

    def is_wrong(program):
        return "detach" in program.source() and judge(program, forgetful).kind == Kind.WRONG

    program = next(p for p in map(generate, range(200)) if len(p.body) > 2 and is_wrong(p))
    assert len(shrink(program, is_wrong).body) == 1


@pytest.mark.cpu
def test_an_error_of_a_few_parts_in_a_million_is_caught():
    def careless(graph, _inputs):
        return lambda *inputs: [output * (1 + 4e-6) for output in graph(*inputs)]

    [sample] = Source("tanh", "float32", "cpu").samples(0, 1, [""])
    verdict = judge(sample, careless)
    assert verdict.kind == Kind.WRONG
    assert verdict.detail.startswith("output 0[")


def tenfold_or_crash(item):
    return os._exit(1) if item == 1 or torch.get_default_dtype() != torch.float32 else item * 10


@pytest.mark.cpu
def test_workers_outlive_a_crash_and_inherit_nothing(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    results = run_all(tenfold_or_crash, range(4), jobs=2)
    assert dict(results) == {0: 0, 1: None, 2: 20, 3: 30}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scatter_into_a_slice_keeps_its_offset(dynamic):
    def f(x):
        return x[:, 1:].select_scatter(x[0, 1:] * 2, 0, 1)

    x = torch.randn(3, 5)
    got, want = torch.compile(f, backend="firesteel", dynamic=dynamic)(x), f(x)
    torch.testing.assert_close(got, want, check_stride=True)
    assert (got.storage_offset(), got._base) == (want.storage_offset(), None)


def test_gradient_passes_a_complex_tensor_squeezed_in_place():
    def f(x):
        return torch.fft.rfft(x).squeeze_(0).abs().sum()

    x = torch.randn(1, 6, requires_grad=True)
    got, want = (torch.autograd.grad(g(x), x) for g in (torch.compile(f, backend="firesteel"), f))
    torch.testing.assert_close(got, want)
