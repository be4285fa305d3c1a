"""Every case in cases/ against eager. `cases/run.py` runs the same ones in separate processes, for any backend."""

import contextlib
import functools

import pytest
import torch
from harness import compare, load_cases


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case.name)
def test_case(case, device):
    def observe(compile):
        torch.manual_seed(0)
        with contextlib.nullcontext() if device == "cpu" else torch.device(device):
            return case.body(compile)

    want = observe(lambda f, **_: f)
    compare(observe(functools.partial(torch.compile, backend="firesteel")), want, case)
