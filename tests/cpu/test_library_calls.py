"""Library operators, called through libtorch's dispatcher: their arguments, results, errors and warnings."""

import platform
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel import _compat

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors call through Python"),
]


@pytest.fixture
def python_calls(monkeypatch):
    """The operators whose Python bindings have been called."""
    calls, binding = [], _compat.binding

    def counted(op):
        def call(*args, **kwargs):
            calls.append(str(op))
            return binding(op)(*args, **kwargs)

        return call

    monkeypatch.setattr(_compat, "binding", counted)
    return calls


def compiled(function, **options):
    return torch.compile(function, backend="firesteel", fullgraph=True, **options)


def foreign(x):
    """Our kernels take no part in what is done with it."""
    return (x.abs() * 9).to(torch.uint16)


ARGUMENTS = {
    "scalars": lambda x: torch.histc(x, 5, -1, 1.5),
    "a number for a float": lambda x: torch.cdist(x, x, p=1),
    "several results": lambda x: x.kthvalue(2, dim=0, keepdim=True),
    "a string": lambda x: torch.linalg.qr(x, mode="complete"),
    "lists and None": lambda x: torch.fft.rfftn(x, dim=(0, 1)),
    "a dtype and a device": lambda x: torch.randperm(x.shape[0], dtype=torch.int32, device="cpu"),
    "a list of tensors": lambda x: torch.cat([foreign(x), foreign(x + 1)]),
    "optional tensors": lambda x: foreign(x)[:, x[0].argsort()],
    "a memory format": lambda x: foreign(x)[None, None].clone(memory_format=torch.channels_last),
    "a wrapped number": lambda x: foreign(x) * 3,
    "a complex number": lambda x: torch.fft.fft(x) ** 2j,
    "a size": lambda x: torch.fft.irfft(torch.fft.fft(x), x.shape[1] + 1),
    "sizes in a list": lambda x: torch.rand(x.shape[0] + 1, 3),
    "a write": lambda x: x.clone().exponential_(2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_arguments_need_no_python(kind, dynamic, python_calls):
    function = ARGUMENTS[kind]
    f = compiled(function, dynamic=dynamic)
    for shape in [(4, 6), (5, 7)][: 1 + dynamic]:
        x = torch.randn(shape)
        f(x)
        python_calls.clear()
        torch.manual_seed(0)
        actual = f(x)
        assert not python_calls
        torch.manual_seed(0)
        torch.testing.assert_close(actual, function(x), rtol=0, atol=0, check_stride=True)


def test_undefined_results_are_absent_gradients(python_calls):
    x, weight = torch.randn(1, 2, 4, 4, 4).double(), torch.randn(3, 2, 2, 2, 2).double().requires_grad_()
    y = compiled(F.conv_transpose3d)(x.repeat(1, 2, 1, 1, 1)[:, :3], weight)
    python_calls.clear()
    actual = torch.autograd.grad(y.sum(), weight)
    assert not python_calls
    expected = torch.autograd.grad(F.conv_transpose3d(x.repeat(1, 2, 1, 1, 1)[:, :3], weight).sum(), weight)
    torch.testing.assert_close(actual, expected)


def test_numbers_come_back(python_calls):
    def function(x, y):
        return torch.ones(x.item()) * y.item()

    f, args = compiled(function), (torch.tensor(3, dtype=torch.uint16), torch.tensor(0.5, dtype=torch.float8_e5m2))
    f(*args)
    python_calls.clear()
    torch.testing.assert_close(f(*args), torch.full((3,), 0.5))
    assert not python_calls


FAILURES = {
    "LinAlgError": (lambda x: torch.linalg.cholesky(x), torch.eye(3), -torch.eye(3)),
    "IndexError": (lambda x: foreign(x)[x.long()], torch.ones(3), torch.full((3,), 7.0)),
    "a draw": (lambda x: torch.multinomial(x, 2), torch.ones(3), -torch.ones(3)),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_failure_is_eagers_and_quiet_and_runs_once(kind, python_calls, capfd):
    function, good, bad = FAILURES[kind]
    f = compiled(function)
    f(good)
    python_calls.clear()
    capfd.readouterr()
    outcomes = []
    for run in (function, f):
        torch.manual_seed(0)
        with pytest.raises(Exception) as raised:
            run(bad)
        outcomes.append((raised.type, str(raised.value), torch.rand(()).item()))
    assert outcomes[0] == outcomes[1]
    assert "test_library_calls.py" in "".join(getattr(raised.value, "__notes__", [__file__]))
    assert not python_calls
    assert capfd.readouterr().err == ""
    f(good)


def test_warnings_reach_python_and_may_be_errors(python_calls):
    f, x = compiled(lambda x: torch.fft.fft(x).var(correction=4)), torch.randn(4)
    with warnings.catch_warnings(record=True):
        f(x)
    python_calls.clear()
    with pytest.warns(UserWarning, match="degrees of freedom"):
        f(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="degrees of freedom"):
            f(x)
    assert not python_calls


def test_profiler_sees_the_operator():
    f, x = compiled(lambda x: x.kthvalue(2).values), torch.randn(5)
    f(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        f(x)
    assert [[5], [], [], []] in [event.input_shapes for event in profile.events() if event.name == "aten::kthvalue"]


def test_dispatch_mode_sees_the_operator_and_may_raise():
    class Refusing(TorchDispatchMode):
        is_on = False

        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if self.is_on and op.overloadpacket is torch.ops.aten.kthvalue:
                raise KeyError("refused")
            return op(*args, **(kwargs or {}))

    f, x = compiled(lambda x: x.kthvalue(2).values), torch.randn(5)
    with Refusing() as mode:
        torch.testing.assert_close(f(x), x.kthvalue(2).values)
        mode.is_on = True
        with pytest.raises(KeyError, match="refused"):
            f(x)


def test_operands_and_results_are_released():
    f, x = compiled(lambda x: torch.cat([x, x]).index_select(0, x.long().argsort())), foreign(torch.randn(5))
    f(x)
    before = x._use_count(), torch._C._storage_Use_Count(x.untyped_storage()._cdata)
    y = f(x)
    assert (x._use_count(), torch._C._storage_Use_Count(x.untyped_storage()._cdata)) == before
    assert y._use_count() == 1


def test_changing_number_for_a_tensor_goes_through_python(python_calls):
    def function(x):
        return foreign(x) * x.shape[0]

    f, x = compiled(function, dynamic=True), torch.randn(5)
    f(torch.randn(4))
    python_calls.clear()
    torch.testing.assert_close(f(x), function(x), rtol=0, atol=0)
    assert python_calls == ["aten.mul.Tensor"]
