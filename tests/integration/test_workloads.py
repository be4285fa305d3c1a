"""The benchmark's workloads and the demo give eager's results, dropout included."""

import functools

import finetune
import pytest
import torch
from compile_scaling import chain, compile_seconds, diamonds, row_writes
from workloads import WORKLOADS

import firesteel


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_matches_eager(name, device):
    workload = WORKLOADS[name]

    def second_step(compile):
        step = workload.build(compile, device)
        step()
        return step()

    expected = second_step(lambda f, **_: f)
    compile = firesteel.compile if workload.captures_more else functools.partial(torch.compile, backend="firesteel")
    actual = second_step(compile)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got.double() - want.double()).norm() <= workload.tolerance[device] * want.double().norm()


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
