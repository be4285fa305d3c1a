"""Every case in cases/ against eager. `cases/run.py` runs the same ones in separate processes, for any backend."""

import contextlib
import functools
import re

import pytest
import torch
from harness import compare, load_cases


def pytest_generate_tests(metafunc):
    cases = load_cases()
    if metafunc.config.getoption("--device") == "cuda":
        # In eager too, these end in a device-side assertion, after which the process cannot use the GPU.
        cases = [case for case in cases if not re.match(r"errors\..*(out_of_range|outside_the_unit)", case.name)]
    metafunc.parametrize("case", cases, ids=lambda case: case.name)


@pytest.mark.filterwarnings("ignore")
def test_case(case, device):
    def observe(compile):
        torch.manual_seed(0)
        with contextlib.nullcontext() if device == "cpu" else torch.device(device):
            return case.body(compile)

    want = observe(lambda f, **_: f)
    compare(observe(functools.partial(torch.compile, backend="firesteel")), want, case)
