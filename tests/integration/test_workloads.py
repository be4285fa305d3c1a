"""The benchmark's workloads and the demo give eager's results, dropout included."""

import functools
import time

import finetune
import pytest
import torch
from compile_scaling import chain, compile_seconds, diamonds, row_writes
from digits import rounded, with_spread
from tables import report, summarize
from workers import Comparison
from workloads import WORKLOADS

import firesteel

# The other jobs take seconds each to compile. The benchmark itself compares them with eager.
QUICK_JOBS = ("small_gpt", "lora", "decode", "experts", "message_passing", "residual_of_a_pde")
NAMES = [name for name, it in WORKLOADS.items() if it.group not in ("jobs", "formats") or name in QUICK_JOBS]


@pytest.mark.parametrize("name", NAMES)
def test_workload_matches_eager(name, device):
    workload = WORKLOADS[name]

    def second_step(compile):
        step = workload.build(compile, device, **workload.miniature)
        step()
        return step()

    expected = second_step(lambda f, **_: f)
    compile = firesteel.compile if workload.captures_more else functools.partial(torch.compile, backend="firesteel")
    actual = second_step(compile)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got.double() - want.double()).norm() <= workload.tolerance[device] * want.double().norm()


def test_backends_that_share_a_model_each_run_their_own_code_and_are_judged_by_eager(device):
    def doubling(module, _examples):
        return lambda *inputs: [2 * output for output in module(*inputs)]

    torch._dynamo.register_backend(doubling, name=(wrong := f"doubling_{id(doubling)}"))
    with torch._dynamo.config.patch(recompile_limit=8, fail_on_recompile_limit_hit=False):
        comparison = Comparison(WORKLOADS["per_sample_grads"], device, ["eager", "firesteel", wrong, "absent"])
        comparison.each(lambda backend: comparison.first_step(backend, deadline=time.monotonic() + 100))
        comparison.each(comparison.settle)
        comparison.take_turns(seconds=0)
    cells = list(comparison.row.values())
    assert [(cell.get("matches"), cell.get("graphs")) for cell in cells] == [
        (True, 0),
        (True, 1),
        (False, 1),
        (None, None),
    ]
    assert cells[2]["relative_error"] == pytest.approx(1)
    assert "absent" in cells[3]["error"]


def test_the_table_compares_with_inductors_quicker_mode(capsys):
    times = {"gpt2": (8, 4, 2, 1), "llama": (8, 8, 16, 1), "gradient_penalty": (8, None, None, 1)}
    backends = "eager", "inductor", "inductor:reduce-overhead", "firesteel"
    cells = {name: [{"step_s": s} if s else {"error": "refused"} for s in row] for name, row in times.items()}
    report({name: {"group": "all", **dict(zip(backends, row, strict=True))} for name, row in cells.items()})
    assert "| **all**, geometric mean | firesteel |  | 8.00 | 4.00 (2 of 3) |" in capsys.readouterr().out


def test_the_summary_compares_with_the_quicker_peer_and_marks_flaws(capsys):
    def cell(seconds, **more):
        return {"step_s": seconds, "samples": [seconds] * 5, "fallbacks": [], **more}

    slow = {"group": "g", "eager": cell(0.002), "inductor": cell(0.004), "firesteel": cell(0.001, matches=False)}
    refused = {"group": "g", "eager": cell(0.008), "inductor": {"error": "no"}, "firesteel": cell(0.001)}
    summarize({"slow": slow, "refused": refused})
    lines = capsys.readouterr().out.replace("\N{MULTIPLICATION SIGN}", "x").splitlines()
    assert lines[2] == "| `slow` | 2.00 ± 1% | 4.00 ± 1% | 1.00 ± 1%, differs | 2.0x | 2.0x |"
    assert lines[3] == "| `refused` | 8.00 ± 1% | fails | 1.00 ± 1% | 8.0x | 8.0x |"
    assert lines[4].endswith("| **4.0x** | **4.0x** |")


def test_a_figure_has_no_more_digits_than_its_spread_allows():
    assert [rounded(value) for value in (1234, 9.96, 0.01234, 0)] == ["1,200", "10", "0.012", "0.0"]
    assert with_spread([123, 123.4, 124]) == "123 ± 1%"
    assert with_spread([100, 110, 123, 135, 900]) == "120 ± 11%"


@pytest.mark.parametrize("program", [chain, diamonds, row_writes])
def test_long_graph_compiles_quickly(program):
    assert compile_seconds(program, 100, "firesteel") < 10


def test_demo_trains_without_a_network(monkeypatch, capsys):
    monkeypatch.setattr(finetune, "can_reach_hub", lambda name: False)
    assert finetune.main(["--model", "nobody/nothing", "--steps", "4", "--length", "32"]) == 0
    printed = capsys.readouterr().out
    assert "no network" in printed
    assert "The losses agree" in printed


def test_demo_names_a_missing_text(tmp_path, capsys):
    with pytest.raises(SystemExit):
        finetune.main(["--text", str(tmp_path / "absent.txt")])
    assert "absent.txt" in capsys.readouterr().err
