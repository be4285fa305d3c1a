"""`explain` says whether compiling helped and what would help most, and folds repeated layers.

No test depends on a real time: where one matters, the stopwatch's samples are given.
"""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import firesteel
from firesteel._debug import explain
from firesteel._debug.explain import stopwatch

pytestmark = pytest.mark.cpu


def samples(*runs, device_work=()):
    return {"runs": list(runs), "device_work": list(device_work)}


def explained_with(monkeypatch, ours, eager):
    monkeypatch.setattr(explain, "compare", lambda *_, **__: {"firesteel": ours, "eager": eager})
    return firesteel.explain(lambda x: x.sin(), torch.ones(3))


def test_steps_to_repay_follow_from_the_medians_of_warm_runs(monkeypatch):
    ours = samples([9.0, 9.0], [0.001, 0.001], [0.001, 0.005], [0.0005, 0.0005])
    report = explained_with(monkeypatch, ours, samples([9.0], [0.006]))
    timing, compile_seconds = report.data["timing"], sum(report.data["compile_seconds"].values())
    assert (timing["firesteel"]["seconds"], timing["eager"]["seconds"]) == (0.002, 0.006)
    assert timing["speedup"] == pytest.approx(3) and 0 <= timing["steps_to_repay"] - compile_seconds / 0.004 < 1
    assert "2 ms, and 6 ms in eager: 3.0x as fast as eager" in str(report) and "the compile of" in str(report)
    assert timing["firesteel"]["device_seconds"] is None and "GPU" not in str(report)


@pytest.mark.parametrize(("seconds", "verdict"), [(2.0, "2.0x as slow as eager"), (0.99, "about as fast as eager")])
def test_no_gain_is_never_repaid(monkeypatch, seconds, verdict):
    report = explained_with(monkeypatch, samples([seconds]), samples([1.0]))
    assert report.data["timing"]["steps_to_repay"] is None
    assert verdict in str(report) and "no number of steps repays the compile" in str(report)


def test_gpu_waits_whenever_no_stream_has_work(monkeypatch):
    forward, backward = [(100.0, 300.0), (0.0, 150.0), (120.0, 130.0), (900.0, 1000.0)], [(0.0, 600.0)]
    ours = samples([0.001, 0.003], device_work=[forward, backward])
    report = explained_with(monkeypatch, ours, samples([0.005], device_work=[[(0.0, 5100.0)]]))
    assert report.data["timing"]["firesteel"] == pytest.approx(
        {"seconds": 0.004, "fastest_seconds": 0.004, "device_seconds": 0.001, "waiting_seconds": 0.003}
    )
    assert "1 ms on the device and 3 ms waiting for the host; in eager 5 ms and 0 us" in str(report)
    assert [(advice["kind"], advice["seconds"]) for advice in report.data["advice"]] == [("host", pytest.approx(0.003))]


@pytest.mark.filterwarnings("ignore:.*CUDA")
def test_stopwatch_waits_for_the_gpu_and_drops_a_step_that_raises(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "synchronize", calls.append)
    monkeypatch.setattr(stopwatch, "ProfilerActivity", type("OnlyCpu", (), {"CUDA": stopwatch.ProfilerActivity.CPU}))

    def step(lap):
        with lap():
            calls.append("step")

    times = stopwatch.compare(["gpu"], firesteel=step, eager=lambda lap: 1 / 0)
    assert calls == ["gpu", "step", "gpu"] * (len(times["firesteel"]["runs"]) + 1)
    assert times["firesteel"]["device_work"] == [[]] and times["eager"] == samples()


def test_eager_runs_forward_and_backward_with_no_compiled_code():
    seen, inner = [], torch.compile(lambda x: x * (2 if torch.compiler.is_compiling() else 3), backend="firesteel")
    x = torch.ones(1, requires_grad=True)

    @torch.compiler.disable
    def note(y):
        y.register_hook(lambda _: seen.append(y.item()))
        return y

    report = firesteel.explain(lambda x: note(inner(x)), x)
    assert set(seen) == {2, 3} and report.data["timing"]["scope"] == "function"
    assert str(firesteel.Report(json.loads(json.dumps(report.data)))) == str(report)


def test_function_that_eager_cannot_run_still_has_a_report():
    def compiled_only(x):
        assert torch.compiler.is_compiling()
        return x + 1

    report = firesteel.explain(compiled_only, torch.ones(1))
    assert report.data["timing"]["eager"] is None and "eager could not be timed" in str(report)


class Hidden:
    counts = torch.zeros(2)


def test_eager_runs_leave_no_write_to_a_tensor_that_only_the_graph_showed_or_to_a_wrapper():
    model = nn.Module()
    model.register_buffer("total", TwoTensor(torch.zeros(2), torch.ones(2)))

    def step(x):
        Hidden.counts.add_(x)
        model.total.add_(torch.rand(2))

    before = copy.deepcopy((Hidden.counts, model.total.b, torch.get_rng_state()))
    assert firesteel.explain(step, torch.ones(2)).data["timing"]["eager"]
    torch.testing.assert_close((Hidden.counts, model.total.b, torch.get_rng_state()), before, rtol=0, atol=0)


def narrowed(x):
    torch._dynamo.graph_break()
    return x.cos()


def troubled(x):
    y = torch.special.bessel_j0(x)
    y = narrowed(y) + narrowed(y.double())
    torch._dynamo.graph_break()
    return y, torch.ones(2, device="meta") + 1


def test_each_obstacle_has_its_line_its_cause_and_a_remedy(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_FALLBACK", "warn")
    with pytest.warns(firesteel.FallbackWarning):
        report = firesteel.explain(troubled, torch.randn(4))
    advice = {it["kind"]: it for it in reversed(report.data["advice"])}
    lines = {kind: dict(report.data["sources"][it["line"][0]])[it["line"][1]] for kind, it in advice.items()}
    assert "bessel_j0" in lines["library_call"] and "no kernel" in advice["library_call"]["cause"]
    assert "graph_break" in lines["graph_break"] and "Remove" in advice["graph_break"]["remedy"]
    assert "meta" in lines["fallback"] and "meta" in advice["fallback"]["cause"]
    assert advice["recompile"]["line"][0] == __file__ and advice["recompile"]["cause"].startswith("tensor '")
    assert "same kind of tensor" in advice["recompile"]["remedy"] and len(report.data["advice"]) <= 5
    assert str(report).splitlines()[-1].strip() == report.data["advice"][-1]["remedy"]


def looping(x):
    for _ in range(3):
        print(end="")
        x = x * 2
    return x


def test_break_that_leaves_a_whole_function_to_eager_has_its_line():
    (advice,) = firesteel.explain(looping, torch.ones(2)).data["advice"]
    assert advice["line"] == (__file__, looping.__code__.co_firstlineno + 2) and "print" in advice["remedy"]
    assert advice["title"] == "graph break that leaves looping to eager"


def test_control_flow_is_timed_in_eager_too():
    report = firesteel.explain(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.ones(2))
    assert report.data["timing"]["eager"] and not report.data["graph_breaks"]


def test_graph_on_wrappers_has_its_backward():
    x = TwoTensor(torch.randn(8), torch.randn(8)).requires_grad_()
    programs = firesteel.explain(lambda x: x.sin(), x).data["graphs"][0]["programs"]
    assert [(program["role"], program["calls"]) for program in programs] == [("forward", 1), ("backward", 1)]


def test_every_call_starts_from_the_same_state():
    position, cache = torch.zeros(1, dtype=torch.long), torch.zeros(1)

    def decode(x):
        cache.index_copy_(0, position, x)
        position.add_(1)

    assert firesteel.explain(decode, torch.ones(1)).data["timing"]["eager"] and position == cache == 0


def test_library_product_is_rated_by_its_flops():
    # It uses each number of the matrix only twice, so the memory limit is the nearer one.
    report = firesteel.explain(torch.mm, torch.ones(2, 256, dtype=torch.long), torch.ones(256, 256, dtype=torch.long))
    (step,) = report.data["graphs"][0]["programs"][0]["steps"]
    assert (step["kind"], step["flops"], step["limit"]) == ("library", 2 * 2 * 256 * 256, "arithmetic")


def layer(x, w):
    for _ in range(6):
        x = F.layer_norm(x + torch.tanh(x @ w), (64,))
    return x


@pytest.mark.parametrize("wrap", [lambda it: it, torch.compiler.nested_compile_region], ids=["inline", "region"])
def test_repeated_layers_count_together(wrap):
    block = wrap(layer)

    def model(x, weights):
        for w in weights:
            x = block(x, w)
        return x

    weights = [torch.randn(64, 64, requires_grad=True) for _ in range(5)]
    report = firesteel.explain(model, torch.randn(64, 64, requires_grad=True), weights)
    forward, backward = report.data["graphs"][0]["programs"]
    products = [step for step in forward["steps"] if step["name"] == "aten.mm.default"]
    assert [step["same_as"] for step in products] == [None] + [0] * 29
    assert all(step["seconds"] and step["after"] for step in products[1:])
    assert {it["line"] for step in products for it in step["operators"]} == {
        (__file__, layer.__code__.co_firstlineno + 2)
    }
    assert sum(step["flops"] for step in backward["steps"] if step["name"] == "aten.mm.default") == 60 * 2 * 64**3
    assert all(
        str(step["kernel"]) in it["kernels"] for it in (forward, backward) for step in it["steps"] if step["kernel"]
    )
    assert "60 x mm" in str(report)
    saved = [value for value in report.data["graphs"][0]["saved"] if not value["is_borrowed"]]
    assert {value["line"] for value in saved} == {(__file__, layer.__code__.co_firstlineno + 2)}
