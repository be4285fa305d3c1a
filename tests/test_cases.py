"""Every case in cases/ against eager. `cases/run.py` runs the same ones in separate processes, for any backend."""

import contextlib
import functools
import re

import pytest
import torch
from harness import compare, load_cases
from isolation import ends_in_a_device_assertion
from scenarios import IS_OLD_TORCH, OVERLAPPING_RESULTS

from firesteel import _core

CASES = {case.name: case for case in load_cases()}
ASSERT_ON_A_GPU = re.compile(r"errors\..*(out_of_range|outside_the_unit)")
# These have complex numbers, or calls that we decline so that the library refuses them in its own words.
NOT_FOR_KERNELS = {
    "aliasing.lazy_conjugate_and_negation_are_honoured",
    "errors.integers_given_to_float_operators",
    "errors.result_that_the_dtype_cannot_hold",
}


def is_pointwise_or_reduction(name):
    overload = functools.reduce(getattr, name.split("."), torch.ops) if name.startswith("aten.") else None
    return overload is not None and not {torch.Tag.pointwise, torch.Tag.reduction}.isdisjoint(overload.tags)


def observe(name, device, backend=None):
    torch.manual_seed(0)
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        return CASES[name].body(functools.partial(torch.compile, backend=backend) if backend else lambda f, **_: f)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_case(name, device, cuts):
    if device == "cuda" and ASSERT_ON_A_GPU.match(name):
        assert ends_in_a_device_assertion(observe, name, device)
        assert ends_in_a_device_assertion(observe, name, device, "firesteel")
        return
    try:
        want = observe(name, device)
    except RuntimeError as error:
        if (device == "cuda" or IS_OLD_TORCH) and "without overflow" in str(error):
            pytest.skip("on a GPU or in an older torch, eager refuses a bound that the dtype cannot hold")
        raise
    _core._census()
    compare(observe(name, device, "firesteel"), want, CASES[name])
    left_to_aten = list(filter(is_pointwise_or_reduction, _core._census()[2]))
    assert not left_to_aten or name in NOT_FOR_KERNELS, left_to_aten
    may_be_cut = name.startswith("errors.") or "refused" in name or name in OVERLAPPING_RESULTS
    assert not cuts or may_be_cut, cuts
