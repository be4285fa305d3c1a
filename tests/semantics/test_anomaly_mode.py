"""Anomaly mode finds a NaN wherever eager does, and names the same node."""

import pytest
import torch
import torch.nn.functional as F
from scenarios import as_in_eager, compile_with_firesteel, leaf
from torch.autograd import grad, set_detect_anomaly

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def complaint(function, *args, **keywords):
    try:
        function(*args, **keywords)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


@pytest.mark.parametrize(
    ("function", "node"),
    [
        (lambda x: x.relu().sqrt() * 0, "SqrtBackward0"),
        (lambda x: x.floor().sqrt() * 0, "SqrtBackward0"),
        (lambda x: torch.where(x > 0, x.log(), 0), "LogBackward0"),
        (lambda x: torch.where(x > 0, (x + 1) / x.relu(), 0), "DivBackward0"),
        (lambda x: torch.where(x > 0, x.detach() / x.relu(), 0), "DivBackward0"),
        (lambda x: x.relu().pow(0.5) * 0, "PowBackward0"),
        (lambda x: x.relu().sum() * x.detach().sub(1).log(), "MulBackward0"),
        (lambda x: (x.relu() - torch.inf).log_softmax(0), "LogSoftmaxBackward0"),
        (lambda x: torch.special.ndtri(x.relu()) * 0, "SpecialNdtriBackward0"),
    ],
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_nan_that_is_masked_later_names_eagers_node(function, node, create_graph):
    @as_in_eager
    def step(compile):
        x = torch.zeros(3, requires_grad=True)
        with set_detect_anomaly(True):
            found = complaint(grad, compile(function)(x).sum(), x, create_graph=create_graph)
        assert node in found
        return found

    step()


def test_the_error_and_the_warning_give_the_users_line():
    def f(x):
        root = x.relu().sqrt()
        return (root * 0).sum()

    y = compile_with_firesteel(f)(torch.zeros(3, requires_grad=True))
    line = r"test_anomaly_mode.py:\d+, in f: root = x.relu\(\).sqrt\(\)"
    with set_detect_anomaly(True), pytest.warns(match=line), pytest.raises(RuntimeError, match=line):
        y.backward()


@as_in_eager
def test_nothing_is_raised_without_check_nan_or_for_a_branch_that_the_pass_does_not_need(compile):
    g, x, w = compile(lambda x, w: (x.sqrt() * 0 + w.sin()).sum()), torch.zeros(3, requires_grad=True), leaf(3)
    with set_detect_anomaly(True, check_nan=False):
        unchecked = grad(g(x, w), (x, w))
    with set_detect_anomaly(True):
        return unchecked, grad(g(x, w), w)


@as_in_eager
def test_a_sound_step_keeps_its_gradients_of_every_kind(compile):
    x, w = leaf(4, 6, dtype=torch.float64), leaf(6, dtype=torch.float64)
    with set_detect_anomaly(True):
        y = compile(lambda x, w: F.mish(F.group_norm(x, 2, w, w)).exp().lgamma().sum() * w)(x, w)
        batched = torch.vmap(lambda row: grad(y, w, row, retain_graph=True))(torch.eye(6, dtype=torch.float64))
        (slope,) = grad(y.sum(), x, create_graph=True)
        return batched, slope, grad(slope.square().sum(), w)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16])
def test_the_library_takes_the_statistics_of_a_norm_in_half_precision(parameters, trains):
    norm, x = torch.nn.BatchNorm2d(4).to(parameters).train(trains), leaf(2, 4, 3, 3, dtype=torch.bfloat16)
    with set_detect_anomaly(True):
        got, want = (grad(run(x).sin().sum(), x) for run in (compile_with_firesteel(norm), norm))
    torch.testing.assert_close(got, want, atol=0.05, rtol=0.02)


@as_in_eager
def test_a_nan_in_a_second_derivative_is_found_although_the_first_ran_outside_anomaly_mode(compile):
    x = torch.zeros(3, requires_grad=True)
    (slope,) = grad(compile(lambda x: x.relu().pow(1.5).sum())(x), x, create_graph=True)
    with set_detect_anomaly(True):
        return complaint(grad, (slope * 0).sum(), x)
