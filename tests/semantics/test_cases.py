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
ASSERT_ON_A_GPU = re.compile(r"errors\..*(out_of_range|outside_the_unit|a_bad_batch)")
# These have calls that we decline so that the library refuses them in its own words.
NOT_FOR_KERNELS = {
    "errors.integers_given_to_float_operators",
    "errors.result_that_the_dtype_cannot_hold",
}
# Under a default device Dynamo fails on this with any backend. Its function makes no tensor, so it needs none.
CALLED_WITHOUT_A_DEFAULT_DEVICE = {"shapes.size_as_int_and_as_float"}


# These need one operator to run on real tensors.
CUT = {
    "histories.detach_in_place_after_unsqueeze_in_place",
    "histories.transpose_in_place_under_no_grad_is_not_differentiated",
    "settings.a_custom_operator_runs_under_autocast",
}


def is_pointwise_or_reduction(name):
    overload = functools.reduce(getattr, name.split("."), torch.ops) if name.startswith("aten.") else None
    return overload is not None and not {torch.Tag.pointwise, torch.Tag.reduction}.isdisjoint(overload.tags)


def observe(name, device, backend=None):
    def compile(function, **keywords):
        compiled = torch.compile(function, backend=backend, **keywords)
        if device != "cpu" and name in CALLED_WITHOUT_A_DEFAULT_DEVICE:
            return torch.overrides._pop_mode_temporarily()(compiled)
        return compiled

    torch.manual_seed(0)
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        return CASES[name].body(compile if backend else lambda f, **_: f)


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
    may_be_cut = name.startswith("errors.") or "refused" in name or name in OVERLAPPING_RESULTS | CUT
    assert not cuts or may_be_cut, cuts
