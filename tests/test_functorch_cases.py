"""The cases in cases/, and generated programs, through `firesteel.functorch` instead of `torch.compile`."""

import pytest
import torch
from harness import compare, load_cases
from scenarios import IS_OLD_TORCH, OVERLAPPING_RESULTS
from tools.sweep.generate import generate
from tools.sweep.untraced import WAYS, judge_through

import firesteel
from firesteel.functorch import aot_function, memory_efficient_fusion, nop

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore")]

# docs/functorch.md lists these. Each runs eager, with a warning.
NEED_DYNAMO = {
    "modules.batch_norm_updates_statistics_once_per_use": "needs the value of a tensor",
    "modules.optimizer_steps_follow_the_learning_rate": "the use of .grad",
    "transforms.while_loop_carries_start_equal_and_stay_separate": "torch.while_loop",
    **dict.fromkeys(OVERLAPPING_RESULTS, "own elements overlap"),
}
COMPILES = {
    "nop": lambda f, dynamic=False, fullgraph=True: aot_function(f, nop, dynamic=dynamic),
    "fusion": lambda f, dynamic=False, fullgraph=True: memory_efficient_fusion(f, dynamic=dynamic),
}


@pytest.mark.parametrize("way", COMPILES)
@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case.name)
def test_case(case, way, monkeypatch):
    def observe(compile):
        torch.manual_seed(0)
        return case.body(compile)

    if IS_OLD_TORCH and case.name == "numerics.clamp_bounds_wider_than_the_dtype":
        pytest.skip("in an older torch, eager refuses a bound that the dtype cannot hold")
    want = observe(lambda f, **_: f)
    if cause := NEED_DYNAMO.get(case.name):
        monkeypatch.setenv("FIRESTEEL_FALLBACK", "warn")
        with pytest.warns(firesteel.FallbackWarning, match=cause):
            compare(observe(COMPILES[way]), want, case)
    else:
        compare(observe(COMPILES[way]), want, case)


def test_the_cases_that_need_dynamo_exist():
    assert NEED_DYNAMO.keys() <= {case.name for case in load_cases()}


@pytest.mark.parametrize("way", WAYS)
def test_generated_programs(way):
    first = 4 * WAYS.index(way)
    programs = {seed: generate(seed) for seed in range(first, first + 4)}
    verdicts = {seed: judge_through(program, way, program.details) for seed, program in programs.items()}
    assert {seed: verdict.detail for seed, verdict in verdicts.items() if verdict.is_fault} == {}
