"""The cases in cases/, and generated programs, through `firesteel.functorch` instead of `torch.compile`."""

import pytest
import torch
from harness import compare, load_cases
from scenarios import IS_OLD_TORCH
from tools.sweep.generate import generate
from tools.sweep.untraced import WAYS, judge_through

from firesteel.functorch import aot_function, memory_efficient_fusion, nop

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore")]

COMPILES = {
    "nop": lambda f, dynamic=False, fullgraph=True: aot_function(f, nop, dynamic=dynamic),
    "fusion": lambda f, dynamic=False, fullgraph=True: memory_efficient_fusion(f, dynamic=dynamic),
}


@pytest.mark.parametrize("way", COMPILES)
@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case.name)
def test_case(case, way):
    def observe(compile):
        torch.manual_seed(0)
        return case.body(compile)

    if IS_OLD_TORCH and case.name == "numerics.clamp_bounds_wider_than_the_dtype":
        pytest.skip("in an older torch, eager refuses a bound that the dtype cannot hold")
    if way == "nop" and case.name == "errors.a_bad_batch_is_skipped":
        pytest.skip("a user's compiler gets a functional graph, so a failure in it comes before every write")
    want = observe(lambda f, **_: f)
    compare(observe(COMPILES[way]), want, case)


@pytest.mark.parametrize("way", WAYS)
def test_generated_programs(way):
    first = 4 * WAYS.index(way)
    programs = {seed: generate(seed) for seed in range(first, first + 4)}
    verdicts = {seed: judge_through(program, way, program.details) for seed, program in programs.items()}
    assert {seed: verdict.detail for seed, verdict in verdicts.items() if verdict.is_fault} == {}
